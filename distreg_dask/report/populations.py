"""The report's sections on the points that drive a prediction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distreg_dask.analysis.stability import ONLY_A_SAMPLE
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.influence.populations import InfluenceSample
from distreg_dask.pipeline.embed.bags import embeddable
from distreg_dask.pipeline.explain.driver import explain
from distreg_dask.pipeline.explain.populations import FoundPopulation, Population, in_own_units
from distreg_dask.pipeline.predict.predictor import Predictor
from distreg_dask.pipeline.run import Run
from distreg_dask.report import plots
from distreg_dask.report.headlines import MAX_TARGETS

_MAPPED_POINTS = 20_000


def sample_influences(run: Run, catalog: Catalog, model: Model) -> InfluenceSample | None:
    """Return a sample of the study's points with their influences, or None if it has none."""
    rows = embeddable(catalog, model.space.encoder)
    return explain(Predictor(run, model, catalog), ONLY_A_SAMPLE, True, rows).sample


def population_sections(
    model: Model,
    sample: InfluenceSample | None,
    found: Sequence[FoundPopulation],
    judged: Sequence[Population],
) -> dict[str, dict[str, Any]]:
    """Return, by target, its `judged` populations and a map of the first one's columns."""
    sections = {}
    for target in model.targets[:MAX_TARGETS]:
        own = [index for index, each in enumerate(judged) if each.target == target.name]
        if own and sample is not None:
            sections[target.name] = {
                "populations": [judged[index] for index in own],
                "n_bags": len(sample.ids),
                **_map(model, sample, found[own[0]]),
            }
    return sections


def _map(model: Model, sample: InfluenceSample, first: FoundPopulation) -> dict[str, Any]:
    scaling = model.space.encoder.points
    traits = [scaling.names.index(trait.column) for trait in first.population.traits]
    columns = np.array([*dict.fromkeys([*traits, *first.clustering.columns])][:2])
    rows = np.random.default_rng(0).permutation(len(sample.points))[:_MAPPED_POINTS]
    names = [scaling.names[column] for column in columns]
    points = in_own_units(scaling, sample.points[:, columns][rows], columns)
    picture = plots.influence_map(points, sample.influences[rows, first.output], names)
    return {"picture": picture, "columns": names, "n_points": len(rows)}
