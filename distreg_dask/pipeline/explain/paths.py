"""The influence of sampled points on the way from low bags to high ones.

A model that is sure of a bag is flat around it, so there even the points that decide the matter
have little influence. Along the mixtures of a low bag and a high one, the derivative integrates to
the whole gap between their predictions. Populations are therefore found from those mixtures.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from distreg_dask.core.arrays import Array, ranges
from distreg_dask.core.bags import BagArray
from distreg_dask.core.influence.populations import InfluenceSample
from distreg_dask.core.table import slices
from distreg_dask.pipeline.explain.influence import influences
from distreg_dask.pipeline.predict.scorer import Scorer
from distreg_dask.pipeline.run import Run

# If there are few pairs, each is mixed in several proportions, to make about this many mixtures.
_MIXTURES, _MOST_STEPS = 32, 4
_GOLDEN = (5**0.5 - 1) / 2


def sample_along_paths(
    run: Run, scorer: Scorer, bags: BagArray, predicted: Array
) -> InfluenceSample:
    """Pair off sampled bags by their (n, width) predictions, and explain each pair's mixtures."""
    standard = (predicted - predicted.mean(axis=0)) / (predicted.std(axis=0) + np.finfo(float).tiny)
    axis = np.linalg.svd(standard, full_matrices=False)[2][0]
    order = np.argsort(standard @ axis * (1 if axis[0] >= 0 else -1), kind="stable")
    count = (len(bags) + 1) // 2
    steps = int(np.clip(_MIXTURES // count, 1, _MOST_STEPS))
    pairs = np.column_stack([order[:count], order[-count:]]).repeat(steps, axis=0)
    phases = (0.5 + _GOLDEN * np.arange(count)) % 1
    proportions = (np.add.outer(phases, np.arange(steps)) / steps).ravel()

    cuts = list(slices(len(pairs), -(-len(pairs) // run.executor.slots)))
    mixtures = (_mixtures(bags, pairs[cut], proportions[cut]) for cut in cuts)
    found = run.map("Mixing", partial(influences, scorer), mixtures, [1] * len(cuts))
    rows = ranges(bags.offsets[pairs.ravel()], bags.sizes[pairs.ravel()])
    values = np.concatenate([each.values for each in found])
    means = (
        np.column_stack([np.bincount(rows, each) for each in values.T]) / np.bincount(rows)[:, None]
    )
    scaling = replace(scorer.model.space.encoder.points, tails=None)
    points = scaling.encode(bags).points.astype(np.float32)
    return InfluenceSample(bags.ids, bags.sizes, predicted, points, bags.shares(), means)


def _mixtures(bags: BagArray, pairs: Array, proportions: Array) -> BagArray:
    """Mix (m, 2) `pairs`. Each mixture has the covariates and total weight of its greater part."""
    members, sizes = pairs.ravel(), bags.sizes[pairs]
    rows = ranges(bags.offsets[members], sizes.ravel())
    greater = np.where(proportions > 0.5, pairs[:, 1], pairs[:, 0])
    masses = np.column_stack([1 - proportions, proportions]) * bags.masses()[greater, None]
    weights = bags.shares()[rows] * masses.ravel().repeat(sizes.ravel())
    return replace(bags.regroup(rows, sizes.sum(axis=1), greater), weights=weights)
