"""The commands of `spillway-store`. Each loads its libraries only when it is run, so that `serve` starts quickly."""
