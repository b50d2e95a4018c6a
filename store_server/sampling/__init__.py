"""Which rows a read returns."""
