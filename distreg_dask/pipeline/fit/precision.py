"""Choosing between float32 and float64 tiles, and checking the choice in float64 afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts import keys, layouts
from distreg_dask.artifacts.choices import Space, Tuning
from distreg_dask.core.arrays import Array
from distreg_dask.core.search.prior import LOWEST_RIDGE
from distreg_dask.pipeline.embed.bags import SMALL_STUDY
from distreg_dask.pipeline.fit.solve import RidgeSolution
from distreg_dask.pipeline.fit.training_set import TrainingSet
from distreg_dask.settings import RegressionSettings
from distreg_storage import Store

# The most that rounding may move the product of the tiles with the coefficients, in a target's
# standard deviations. The solve smooths that error, so predictions move by less.
MAX_ROUNDING = 1e-3
_CHECKED_BAGS = 256


class Float64Needed(Exception):
    """Float32 tiles round too much for a fit with this `tuning`, which is to be run again."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning


def default_dtype(n_bags: int) -> str:
    """Return the precision in which a Gram matrix of this size is tried first."""
    return "float32" if n_bags > SMALL_STUDY else "float64"


def initial_dtype(store: Store, space: Space, tuning: Tuning, n_bags: int) -> str:
    """Return the precision of the stored tiles, or else the one that the ridge should allow."""
    for dtype in ("float64", "float32"):
        if layouts.newest(store, keys.gram_name(space.name, dtype)):
            return dtype
    return default_dtype(n_bags) if tuning.ridge >= LOWEST_RIDGE else "float64"


@dataclass(frozen=True, eq=False)
class PrecisionCheck:
    """Compares what the tiles gave for a sample of bags with a float64 prediction of them."""

    training: TrainingSet
    settings: RegressionSettings

    @property
    def may_upgrade(self) -> bool:
        """Whether the tiles are float32, and the user has left the precision open."""
        return self.training.operator.dtype == "float32" and self.settings.precision is None

    @property
    def rows(self) -> Array:
        """The increasing rows of the sample, which the solver must watch."""
        return np.sort(self.training.rows[:_CHECKED_BAGS])

    def measure(self, solutions: Sequence[RidgeSolution]) -> Array:
        """Return each solution's rounding error, in the units of `MAX_ROUNDING`."""
        training, sample = self.training, self.rows
        coefficients = np.hstack([solution.coefficients for solution in solutions])
        exact = training.operator.predict_in_float64(sample, coefficients)
        fitted = np.hstack([each.predictions_at(sample) - each.intercept for each in solutions])
        errors = np.sqrt(np.mean((exact - fitted) ** 2, axis=0)).reshape(len(solutions), -1)
        return np.asarray((errors / training.label_scales).max(axis=1))

    def too_coarse(self, solutions: Sequence[RidgeSolution]) -> Array:
        """Return the mask of trial solutions for which the full fit would need float64."""
        # The margin is there because the full fit must pass `require` too.
        return self.measure(solutions) > 0.8 * MAX_ROUNDING

    def require(self, rounding: float, tuning: Tuning) -> None:
        """Raise `Float64Needed` for too large a rounding error or, if that cannot help, warn."""
        if rounding > MAX_ROUNDING:
            if self.may_upgrade:
                raise Float64Needed(tuning)
            self.training.operator.run.warn(
                f"Rounding moves the fitted values by about {rounding:.1g} of a target's standard "
                "deviation. Raise --ridge, and leave regression.precision at auto."
            )
