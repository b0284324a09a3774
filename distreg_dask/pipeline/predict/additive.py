"""Fitting the models of individuals that ``--additive`` predicts with."""

from __future__ import annotations

from functools import partial

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.labels import Target
from distreg_dask.core.subgroups import (
    AdditiveModel,
)
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, counted
from distreg_dask.pipeline.embed.bags import embeddable
from distreg_dask.pipeline.ingest.links.checks import require_unchanged
from distreg_dask.pipeline.predict.batches import PointBatch
from distreg_dask.pipeline.predict.workload import (
    Workload,
    map_sample,
    sample_sizes,
    stored_workload,
)
from distreg_dask.pipeline.run import Run

_FEWEST_BAGS = 3
_SAMPLED_BAGS, _SAMPLED_NUMBERS = 4096, 1 << 23
# A positive target's range ends this many times above its labels, where a logistic is exponential.
_HEADROOM = 1e4


def fit_additive(
    run: Run, model: Model, catalog: Catalog, given: Workload[PointBatch], ids: Array, labels: Table
) -> dict[str, AdditiveModel]:
    """Fit a model of individuals for each target, to a sample of the study's labelled bags.

    If the study has too few, it is fitted to the `given` bags, which have these `ids` and `labels`.
    """
    encoder, weights, source = model.space.encoder, np.ones(len(ids)), "input"
    rows = embeddable(catalog, encoder) if len(catalog) else np.empty(0, int)
    stored = Table({name: catalog.fields.get(name, np.empty(0))[rows] for name in labels})
    if all((~np.isnan(values)).sum() >= _FEWEST_BAGS for values in stored.values()):
        require_unchanged(run, catalog)
        ids, sizes, labels, source = catalog.ids[rows], catalog.bags["size"][rows], stored, "study"
        name = catalog.roles.bag_weight
        weights = catalog.fields[name][rows] if name else np.ones(len(rows))
    else:
        sizes = given.sizes
    usable = np.any([~np.isnan(values) for values in labels.values()], axis=0) & (weights > 0)
    limits, budget = np.zeros(len(ids), np.int64), _SAMPLED_NUMBERS // len(encoder.points.names)
    limits[usable] = sample_sizes(ids[usable], sizes[usable], budget, _SAMPLED_BAGS)
    known, labels, weights = labels, labels.take(chosen := limits > 0), weights[chosen]
    for name, values in labels.items():
        if (count := int((~np.isnan(values)).sum())) < _FEWEST_BAGS:
            raise InputError(
                f"--additive is fitted to the points of labelled bags, and finds "
                f"{counted(count, 'bag')} with a {name}. Use a study that has at least "
                f"{_FEWEST_BAGS}, or give so many with their labels."
            )
    if source == "study":
        given, limits = stored_workload(run, catalog, rows[chosen]), limits[chosen]
    samples, effective = zip(*map_sample(run, partial(_draw, encoder), given, limits), strict=True)
    sample, sizes, fitted = BagArray.concatenate(samples), np.concatenate(effective), {}
    run.note(f"The additive model is fitted to {counted(len(sample), 'bag')} of the {source}.")
    for target in (target for target in model.targets if target.name in labels):
        own = np.flatnonzero(~np.isnan(values := labels[target.name]))
        about = (
            values[own],
            weights[own],
            sizes[own],
            _range(run, model, target, known[target.name]),
        )
        fitted[target.name] = AdditiveModel.fit(sample[own], len(encoder.points.numeric), *about)
    return fitted


def _draw(encoder: Encoder, bags: BagArray, limits: Array) -> tuple[BagArray, Array]:
    return encoder.encode(encoder.draw(bags, limits)), bags.effective_sizes()


def _range(run: Run, model: Model, target: Target, labels: Array) -> tuple[float, float] | None:
    """Return the range of a target's outcomes: its own, or the one that its `labels` suggest."""
    if target.name in model.outcomes.ranges:
        return model.outcomes.ranges[target.name]
    if (labels < 0).any():
        return None
    if target.transform in ("log", "log1p", "sqrt") and (labels > 0).any():
        return 0.0, _HEADROOM * float(np.nanmax(labels))
    if (labels > 1).any():
        return None
    run.note(
        f"Every {target.name} lies between 0 and 1, so its subgroups are kept there too. If it is "
        "not a share, fit with its own regression.range."
    )
    return 0.0, 1.0
