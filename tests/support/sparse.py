"""Observations like those of JAX's grid worlds: nearly all 0 and 1."""

import numpy as np

ODD_BITS = np.array([0x8000_0000, 0x7FC0_1234, 0xFF80_0001, 0x0000_0001], np.uint32)  # -0.0, two NaNs, a subnormal


def segment(seed, steps=6, envs=8):
    """Each packs in its own way. From seed 1 on, some rows of each do not fit what seed 0 leads to."""
    random = np.random.default_rng(seed)
    grid = (random.random((steps, envs, 10, 10, 3)) < 0.1).astype(np.float32)
    view = (random.random((steps, envs, 2501)) < 0.05).astype(np.float32)
    view[..., -9:] = random.integers(0, 10, (steps, envs, 9)) / 10
    counts = random.integers(-5, 6, (steps, envs, 70)).astype(np.int32)
    if seed:
        grid[0, 0, 0, 0, 0] = view[1, 1, 5] = -0.0
        grid[-1, -1] = np.resize(ODD_BITS, grid.shape[2:]).view(np.float32)
        view[1, 0] = random.integers(0, 2**32, 2501, np.uint32).view(np.float32)
        counts[0, -1] = random.integers(-(2**31), 2**31, 70)
    noise = random.standard_normal((steps, envs, 80)).astype(np.float32)
    return {"counts": counts, "grid": grid, "noise": noise, "reward": noise[..., 0].copy(), "view": view}


def packed_names(dataset):
    return [field["name"] for field in dataset.info()["fields"] if "packing" in field]
