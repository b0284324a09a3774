"""The stage that checks, on a few patches, the hyperparameters that were chosen on a sample."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from distreg_dask.artifacts.embeddings import Block
from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.search.inputs import standardise_targets
from distreg_dask.core.search.local_check import Hyperparameters, SampledPatch, descend
from distreg_dask.pipeline.fit.local.cover import EmbeddedBags
from distreg_dask.settings import RegressionSettings
from distreg_storage import Store

_PATCHES, _PATCH_BAGS = 12, 768


def check_hyperparameters(
    bags: EmbeddedBags, settings: RegressionSettings, start: Hyperparameters, least_ridge: float
) -> Hyperparameters:
    """Return the best hyperparameters near `start`. Those that the user gave stay as they are."""
    run, cover = bags.run, bags.cover(_PATCH_BAGS)
    labels = bags.labels
    targets = standardise_targets(
        labels.matrix, labels.classify, settings.fit_intercept, labels.design
    )
    numbers = cover.sample(_PATCHES)
    # A patch of bags that cannot be told apart may have any size.
    cuts = [slice(None, None, -(-len(cover.members[p]) // (2 * _PATCH_BAGS))) for p in numbers]
    members = [cover.members[patch][cut] for patch, cut in zip(numbers, cuts, strict=True)]
    union = np.unique(np.concatenate(members))
    work = partial(_distances_within, run.store, bags.space.geometry, bags.block(union))
    distances = run.call("Checking", work, [np.searchsorted(union, rows) for rows in members])
    patches = [
        SampledPatch(matrix, targets[rows], cover.shares[patch][cut], labels.design[rows])
        for matrix, rows, patch, cut in zip(distances, members, numbers, cuts, strict=True)
    ]

    def errors(candidates: list[Hyperparameters]) -> Array:
        work = partial(
            SampledPatch.errors,
            candidates=candidates,
            total_weight=labels.design.total_weight(len(bags)),
            fit_intercept=settings.fit_intercept,
        )
        return np.asarray(sum(run.map("Checking", work, patches, [1] * len(patches))))

    free = [name for name in vars(start) if getattr(settings, name) is None]
    return descend(start, free, errors, least_ridge)


def _distances_within(
    store: Store, geometry: Geometry, block: Block, patches: Sequence[Array]
) -> list[Array]:
    views = block.read(store)
    joined = (geometry.join({name: view[rows] for name, view in views.items()}) for rows in patches)
    return [bags.squared_distances(bags, np.float64) for bags in joined]
