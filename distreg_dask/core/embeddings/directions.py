"""Random directions that cover the sphere more evenly than independent ones."""

import numpy as np

from distreg_dask.core.arrays import Array


def draw_directions(count: int, dim: int, rng: np.random.Generator) -> Array:
    """Draw a (count, dim) array of unit vectors, each uniform on the sphere.

    In the plane they are evenly spaced. Otherwise each consecutive set of `dim` is orthonormal.
    """
    if dim == 2:
        angles = rng.uniform(0, 2 * np.pi) + np.pi * np.arange(count) / count
        return np.column_stack([np.cos(angles), np.sin(angles)])
    frames, triangles = np.linalg.qr(rng.standard_normal((-(-count // dim), dim, min(count, dim))))
    frames *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None, :]
    return np.ascontiguousarray(frames.transpose(0, 2, 1).reshape(-1, dim)[:count])
