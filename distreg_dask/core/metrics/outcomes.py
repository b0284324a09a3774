"""From a model's raw scores to what people asked for: numbers, intervals, classes, and a grade."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, Target, spans
from distreg_dask.core.metrics.calibration import Intervals, Novelty, Probabilities
from distreg_dask.core.metrics.scores import classification_scores, regression_scores
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, listing


@dataclass(frozen=True, eq=False)
class Outcomes:
    """How to read the (n, width) scores of some targets.

    Attributes
    ----------
    calibrations : one for each target: `Probabilities` if it has classes, else `Intervals`
    ranges : the lowest and highest possible value of those targets that have them
    """

    targets: tuple[Target, ...]
    calibrations: tuple[Intervals | Probabilities, ...]
    ranges: Mapping[str, tuple[float, float]]
    novelty: Novelty

    @classmethod
    def fit(
        cls,
        labels: Labels,
        scores: Array,
        effective_sizes: Array,
        nearest: Array,
        ranges: Mapping[str, tuple[float, float]],
    ) -> Outcomes:
        """Calibrate on the `scores` of bags that were held out, and their `nearest` distances."""
        calibrations: list[Intervals | Probabilities] = []
        for target, columns in spans(labels.targets):
            given = ~np.isnan(labels.matrix[:, columns.start])
            actual, predicted = labels.matrix[given, columns], scores[given, columns]
            if target.classes:
                calibrations.append(Probabilities.fit(predicted, actual.argmax(axis=1)))
            else:
                calibrations.append(
                    Intervals.fit((actual - predicted)[:, 0], effective_sizes[given])
                )
        return cls(labels.targets, tuple(calibrations), ranges, Novelty.fit(nearest))

    def columns(self, scores: Array, effective_sizes: Array, level: float | None = None) -> Table:
        """A column per target, then its interval at `level` or its class probabilities."""
        named: list[tuple[str, Array]] = []
        for (target, columns), calibration in zip(
            spans(self.targets), self.calibrations, strict=True
        ):
            name = target.name
            if isinstance(calibration, Probabilities):
                chances = calibration.predict(scores[:, columns])
                named.append((name, np.array(target.classes, object)[chances.argmax(axis=1)]))
                named += zip((f"{name}_p_{c}" for c in target.classes), chances.T, strict=True)
                continue
            value, limits = scores[:, columns.start], self.ranges.get(name, (-np.inf, np.inf))
            named.append((name, value.clip(*limits)))
            if level is not None:
                width = calibration.half_width(effective_sizes, level)
                named.append((f"{name}_lower", (value - width).clip(*limits)))
                named.append((f"{name}_upper", (value + width).clip(*limits)))
        if twice := [name for name, uses in Counter(name for name, _ in named).items() if uses > 1]:
            raise InputError(
                f"Two columns of the output would be called {listing(twice)}. Rename that target."
            )
        return Table(named)

    def calibrated(self, scores: Array) -> Array:
        """The (n, width) predicted numbers and class probabilities."""
        table = self.columns(scores, np.ones(len(scores)))
        names = [
            name
            for target in self.targets
            for name in [f"{target.name}_p_{c}" for c in target.classes] or [target.name]
        ]
        return np.column_stack([table[name] for name in names])


def grades(labels: Labels, calibrated: Array) -> dict[str, dict[str, Any]]:
    """The scores of each target that some of the bags have, from `Outcomes.calibrated`."""
    result: dict[str, dict[str, Any]] = {}
    for target, columns in spans(labels.targets):
        given = ~np.isnan(labels.matrix[:, columns.start])
        actual, predicted = labels.matrix[given, columns], calibrated[given, columns]
        if target.classes and given.any():
            result[target.name] = classification_scores(
                actual.argmax(axis=1), predicted, target.classes
            )
        elif given.any():
            result[target.name] = regression_scores(actual[:, 0], predicted[:, 0])
    return result
