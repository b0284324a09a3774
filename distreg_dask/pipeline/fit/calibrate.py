"""Calibrating a model's intervals, class probabilities and novelty on held-out predictions."""

from collections.abc import Mapping, Sequence

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.encoder import Geometry
from distreg_dask.core.labels import Labels
from distreg_dask.core.metrics.outcomes import OutputCalibration
from distreg_dask.errors import InputError, suggestion
from distreg_dask.pipeline.fit.holdout import Holdout
from distreg_dask.pipeline.fit.solve import RidgeSolution
from distreg_dask.pipeline.fit.training_set import TrainingSet
from distreg_dask.settings import RegressionSettings


def target_ranges(settings: RegressionSettings, labels: Labels) -> dict[str, tuple[float, float]]:
    """Check ``regression.range``, and return the limits of each target that it covers."""
    numeric = [target.name for target in labels.targets if not target.classes]
    given = settings.range or {}
    ranges = given if isinstance(given, dict) else dict.fromkeys(numeric, given)
    for name, (low, high) in ranges.items():
        if name not in numeric:
            raise InputError(
                f"regression.range names {name!r}, which is not a numeric target. "
                f"{suggestion(name, numeric)}"
            )
        if not -np.inf < low < high < np.inf:
            raise InputError(
                f"regression.range is {low} to {high}. Give two finite numbers, the lower first."
            )
    return ranges


def calibrate(
    training: TrainingSet,
    holdout: Holdout,
    ridge: float,
    solutions: Sequence[RidgeSolution],
    ranges: Mapping[str, tuple[float, float]],
    geometry: Geometry,
) -> tuple[OutputCalibration, dict[str, Array]]:
    """Return a model's calibration, and the record that it keeps as `Model.held_out`.

    `solutions` are those of the holdout's problems at this `ridge`.
    """
    rows, (scores,) = holdout.rows, holdout.predictions([ridge], solutions)
    labels, nearest = training.labels[rows], training.nearest(rows)
    record = {"bag_keys": training.bag_keys[rows], "actual": labels.matrix, "scores": scores}
    record["nearest"] = nearest
    if solutions:
        record["coefficients"] = solutions[0].coefficients[training.support]
    sizes = training.effective_sizes(rows)
    return OutputCalibration.fit(labels, scores, sizes, nearest, ranges, geometry.optimism), record
