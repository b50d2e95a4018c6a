"""Each command's defaults, flags and help. Nothing here imports JAX, so that mistakes are reported at once."""
