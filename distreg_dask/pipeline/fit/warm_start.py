"""Starting the solver from the coefficients of an earlier model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts.choices import Space
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.table import positions
from distreg_dask.pipeline.fit.training_set import TrainingSet


@dataclass(frozen=True, eq=False)
class WarmStart:
    """The initial coefficients of the full fit, and of the fit that holds bags out."""

    full: Array | None = None
    holdout: Array | None = None

    @classmethod
    def from_model(cls, model: Model | None, space: Space, training: TrainingSet) -> WarmStart:
        """Start from a global model of the same space and targets. New bags start from 0."""
        same = (space.name, training.labels.targets)
        if model is None or model.patches or (model.space.name, model.targets) != same:
            return cls()
        rows = positions(training.bag_keys[: training.operator.support_size], model.bag_keys)
        starts = (model.coefficients, model.held_out.get("coefficients", model.coefficients))
        return cls(*(np.where((rows >= 0)[:, None], start[rows], 0.0) for start in starts))
