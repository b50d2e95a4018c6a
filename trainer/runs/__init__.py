"""Everything around an algorithm: its folder, its loop, checkpoints, metrics and evaluation."""
