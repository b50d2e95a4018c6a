"""Proximal policy optimisation on `offload.scan`."""
