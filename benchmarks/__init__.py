"""Measurements of speed. The tests hold none."""
