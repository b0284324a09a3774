"""The analyses that the report runs: cross-validation and advice, each on a bounded sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.analysis.advise import Advice, advise
from distreg_dask.analysis.backtest import Backtest
from distreg_dask.analysis.evaluate import CrossValidation, Evaluation
from distreg_dask.analysis.splits import make_folds, require_training_labels
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.models import Model
from distreg_dask.errors import InputError
from distreg_dask.pipeline.fit.inputs import labels_of, settings_of
from distreg_dask.pipeline.run import Run

_FOLDS = 5
_MAX_BAGS = 1000
_MAX_POINTS = 10_000_000
_MIN_BAGS = 100  # This many bags are used even if they exceed the limit on points.


@dataclass(frozen=True)
class Diagnostics:
    """The cross-validation of a model's settings, and the advice, on the study's present data.

    The study has `n_labelled` labelled bags, of which the analyses may have used a sample. If they
    could not be run, `skip_reason` says why.
    """

    n_labelled: int = 0
    evaluation: Evaluation | None = None
    advice: Advice | None = None
    skip_reason: str = ""


def run_diagnostics(run: Run, catalog: Catalog, model: Model) -> Diagnostics:
    """Cross-validate the model's settings with importances, and measure the learning curves."""
    asked = settings_of(run.store, model)
    targets = {"target": tuple(target.name for target in model.targets)}
    settings = asked.model_copy(update={"regression": asked.regression.model_copy(update=targets)})
    try:
        labels = labels_of(catalog, settings)
        order = in_random_order(catalog, np.flatnonzero(labels.labelled), 0)[:_MAX_BAGS]
        affordable = int(np.searchsorted(np.cumsum(catalog.bags["size"][order]), _MAX_POINTS))
        rows = np.sort(order[: max(affordable, _MIN_BAGS)])
        sample = catalog.subset(rows), labels[rows]
        if labels.design.times is None:
            n_groups = labels.design[rows].units(len(rows)).max() + 1
            split = make_folds(run, *sample, min(_FOLDS, n_groups), None, None, 0)
        else:
            split = Backtest().folds(sample[0], _FOLDS)
        require_training_labels(split, sample[1])
    except InputError as error:
        return Diagnostics(skip_reason=str(error))
    evaluation = CrossValidation(run, *sample, settings, split).evaluate(importance=True)
    return Diagnostics(int(labels.labelled.sum()), evaluation, advise(run, settings))
