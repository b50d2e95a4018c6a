"""The store: a service that keeps trajectory segments as compressed Zarr and serves their rows."""
