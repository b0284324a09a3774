"""Batches of bags in which each bag has the near neighbours that it has in a far larger set.

In a random batch bags lie far apart, so settings that suit it are too smooth for a large study.
"""

import math

import numpy as np

from distreg_dask.core.arrays import Array

_BATCH_BAGS = 768
_CELLS_PER_BATCH = 4  # One cell alone might have hardly any variation in its labels.
_POWER_STEPS = 4


def batches_of_neighbours(coordinates: Array, most: int) -> list[Array]:
    """Deal the (n, D) bags into disjoint batches, and return the rows of at `most` so many.

    The bags are cut into compact cells of equal size, and a batch is a few cells drawn at random.
    So every bag is equally likely to be in some batch, however far it lies from the others.
    """
    n_batches = math.ceil(len(coordinates) / _BATCH_BAGS)
    if n_batches == 1:
        return [np.arange(len(coordinates))]
    cells = _split(coordinates, np.arange(len(coordinates)), n_batches * _CELLS_PER_BATCH)
    dealt = np.random.default_rng(0).permutation(len(cells)).reshape(n_batches, -1)
    return [np.sort(np.concatenate([cells[cell] for cell in batch])) for batch in dealt[:most]]


def _split(coordinates: Array, rows: Array, count: int) -> list[Array]:
    """Cut the bags at `rows` into `count` cells, each time across their principal direction."""
    if count == 1:
        return [rows]
    centred = coordinates[rows] - coordinates[rows].mean(axis=0)
    scores = centred @ centred[0]
    for _ in range(_POWER_STEPS):
        scores = centred @ (scores @ centred / (np.linalg.norm(scores) or 1))
    order, left = rows[np.argsort(scores, kind="stable")], count // 2
    first, second = map(np.sort, np.split(order, [len(rows) * left // count]))
    return [*_split(coordinates, first, left), *_split(coordinates, second, count - left)]
