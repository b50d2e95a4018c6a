"""What the store and its client agree on. Nothing here imports the rest of the store, or JAX."""
