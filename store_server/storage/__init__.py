"""Datasets on disk: shards in a Zarr tree, and the catalog that says which of them count."""
