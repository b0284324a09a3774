"""The analyses that the report runs: cross-validation and advice, each on a bounded sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from distreg_dask.analysis.advise import Advice, advise
from distreg_dask.analysis.evaluate import Evaluation
from distreg_dask.analysis.stability import FOLDS, FoldInfluences, cross_validation_of
from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.errors import InputError
from distreg_dask.pipeline.explain.populations import FoundPopulation, Population
from distreg_dask.pipeline.fit.inputs import labels_of
from distreg_dask.pipeline.run import Run


@dataclass(frozen=True)
class Diagnostics:
    """The cross-validation of a model's settings, and the advice, on the study's present data.

    The study has `n_labelled` labelled bags, of which the analyses may have used a sample. If they
    could not be run, `skip_reason` says why, and the `populations` have not been tested.
    """

    populations: list[Population]
    n_labelled: int = 0
    evaluation: Evaluation | None = None
    advice: Advice | None = None
    skip_reason: str = ""


def run_diagnostics(
    run: Run, catalog: Catalog, model: Model, found: Sequence[FoundPopulation]
) -> Diagnostics:
    """Cross-validate the model's settings, columns and populations, and measure learning curves."""
    try:
        validation = cross_validation_of(run, catalog, model, FOLDS)
    except InputError as error:
        return Diagnostics([each.population for each in found], skip_reason=str(error))
    influences, settings = FoldInfluences(validation), validation.settings
    evaluation = validation.evaluate(importance=True, visit=influences if found else None)
    populations = influences.judge(found, evaluation) if found else []
    n_labelled = int(labels_of(catalog, settings).labelled.sum())
    return Diagnostics(populations, n_labelled, evaluation, advise(run, settings))
