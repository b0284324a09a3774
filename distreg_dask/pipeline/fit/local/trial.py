"""Whether local solves would predict better than a model on landmarks, from a few of the patches.

The patches' bags have leave-one-out predictions. The landmarks were fitted on those bags, so their
errors there are widened by as much as holding out widens them on the bags that they did hold out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from distreg_dask.artifacts.embeddings import Block
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.kernels import Kernel
from distreg_dask.core.table import positions
from distreg_dask.pipeline.fit.local.cover import EmbeddedBags
from distreg_dask.pipeline.fit.local.solve import PatchSolver
from distreg_storage import Store

_PATCHES, _BAGS_PER_PATCH = 48, 256
# A local model is larger, so it must lower the squared error by this share and by two standard
# errors, and must raise that of no target by the second share.
_LEAST_GAIN, _RISKED_LOSS = 0.02, 0.05


@dataclass(frozen=True)
class TrialResult:
    """The ratio of the local solves' root mean square error to the landmarks', and the outcome."""

    ratio: float
    local_wins: bool


def try_local_solves(solver: PatchSolver, landmarks: Model) -> TrialResult:
    """Solve a few patches, and compare the two kinds of model on some of their bags."""
    bags, cover, labels = solver.bags, solver.cover, solver.bags.labels.matrix
    rank, bag_weights = np.argsort(bags.shuffled), bags.labels.design.relative_weights(len(bags))
    drawn = []
    for patch, solution in solver.solve(cover.sample(_PATCHES)):
        members = cover.members[patch]
        own = np.argsort(rank[members])[:_BAGS_PER_PATCH]
        weights = cover.shares[patch][own] * bag_weights[members[own]] * len(members) / len(own)
        drawn.append((members[own], weights, solution.held_out[own]))

    held = positions(landmarks.held_out["bag_keys"], bags.bag_keys)
    scored = np.unique(np.concatenate([held, *(rows for rows, _, _ in drawn)]))
    fitted = _fitted_values(bags, landmarks, scored)

    def squares(rows: Array) -> Array:
        return np.asarray((fitted[np.searchsorted(scored, rows)] - labels[rows]) ** 2)

    unseen = np.nansum((landmarks.held_out["scores"] - labels[held]) ** 2, axis=0)
    seen = np.nansum(squares(held), axis=0)
    widening = np.divide(unseen, seen, out=np.ones(len(seen)), where=seen > 0)
    losses = np.zeros((2, len(drawn), labels.shape[1]))
    for place, (rows, weights, held_out) in enumerate(drawn):
        local = np.where(np.isnan(held_out), landmarks.intercept, held_out) - labels[rows]
        losses[:, place] = weights @ np.nan_to_num([local**2, widening * squares(rows)])
    variances = np.where(bags.labels.classify, 1.0, np.nanvar(labels, axis=0))
    return _judge(*losses / np.where(variances > 0, variances, np.inf))


def _judge(local: Array, landmarks: Array) -> TrialResult:
    """Compare the two models' (patches, width) sums of squared errors."""
    if not landmarks.sum() > 0:
        return TrialResult(1.0, False)
    ratio = local.sum() / landmarks.sum()
    # Among the squares, the few patches that have most of the error would hide a steady gain.
    gains = np.sqrt(landmarks.sum(axis=1)) - np.sqrt(local.sum(axis=1))
    is_clear = ratio < 1 - _LEAST_GAIN and gains.mean() > 2 * gains.std() / np.sqrt(len(gains))
    harms = local.sum(axis=0) > (1 + _RISKED_LOSS) * landmarks.sum(axis=0)
    return TrialResult(float(np.sqrt(ratio)), bool(is_clear and not harms.any()))


def _fitted_values(bags: EmbeddedBags, model: Model, rows: Array) -> Array:
    support, tasks = bags.index.blocks(model.bag_keys), bags.tasks(rows)
    function = (model.kernel, support, model.coefficients)
    work = partial(_evaluate, bags.run.store, bags.space.geometry, *function)
    parts = bags.run.map("Comparing", work, tasks, map(len, tasks))
    return np.asarray(model.intercept + np.concatenate(list(parts)))


def _evaluate(
    store: Store,
    geometry: Geometry,
    kernel: Kernel,
    support: Sequence[Block],
    coefficients: Array,
    blocks: Sequence[Block],
) -> Array:
    queries = [geometry.join(block.read(store)) for block in blocks]
    total, start = np.zeros((sum(map(len, blocks)), coefficients.shape[1])), 0
    for block in support:
        columns, own = geometry.join(block.read(store)), coefficients[start : start + len(block)]
        total += np.concatenate([kernel.between(q, columns, np.float64) @ own for q in queries])
        start += len(block)
    return total
