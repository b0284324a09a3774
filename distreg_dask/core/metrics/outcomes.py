"""Turning a model's raw scores into predicted numbers, intervals, classes and probabilities."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, Target, target_columns
from distreg_dask.core.metrics.calibration import Novelty, Probabilities
from distreg_dask.core.metrics.intervals import Intervals
from distreg_dask.core.metrics.scores import classification_scores, regression_scores
from distreg_dask.core.table import Table
from distreg_dask.errors import InputError, listing


@dataclass(frozen=True, eq=False)
class OutputCalibration:
    """The calibration that turns a model's (n, width) raw scores into its output columns.

    Attributes
    ----------
    calibrations : tuple
        One for each target: `Probabilities` if it has classes, and otherwise `Intervals`.
    ranges : mapping of str to (float, float)
        The lowest and highest possible values, for the targets that have them.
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
        optimism: float = 1.0,
    ) -> OutputCalibration:
        """Calibrate on the raw `scores` of held-out bags.

        `nearest` holds each one's squared distance to its nearest training bag. The errors are
        multiplied by `optimism`, since learned weights have seen these labels.
        """
        calibrations: list[Intervals | Probabilities] = []
        novelty = Novelty.fit(nearest)
        for target, columns in target_columns(labels.targets):
            given = ~np.isnan(labels.matrix[:, columns.start])
            actual, predicted = labels.matrix[given, columns], scores[given, columns]
            design = labels.design[given]
            if target.classes:
                classes, widened = actual.argmax(axis=1), actual + optimism * (predicted - actual)
                calibrations.append(Probabilities.fit(widened, classes, design.weights))
            else:
                residuals = optimism * (actual - predicted)[:, 0]
                bags = effective_sizes[given], predicted[:, 0], novelty.ratio(nearest[given])
                calibrations.append(Intervals.fit(residuals, *bags, design))
        return cls(labels.targets, tuple(calibrations), ranges, novelty)

    def columns(self, rows: Mapping[str, Array], level: float | None = None) -> Table:
        """Return a column per target, followed by its interval at `level` or its probabilities.

        `rows` has the bags' ``scores``. Intervals also need their ``effective`` sizes, and their
        squared distances to the ``nearest`` training bag.
        """
        named, scores = list[tuple[str, Array]](), rows["scores"]
        for (target, columns), calibration in zip(
            target_columns(self.targets), self.calibrations, strict=True
        ):
            name = target.name
            if isinstance(calibration, Probabilities):
                probabilities = calibration.predict(scores[:, columns])
                named.append((name, np.array(target.classes, object)[probabilities.argmax(axis=1)]))
                named += zip(
                    (f"{name}_p_{c}" for c in target.classes), probabilities.T, strict=True
                )
                continue
            values, limits = (
                {name: scores[:, columns.start]},
                self.ranges.get(name, (-np.inf, np.inf)),
            )
            if level is not None:
                bags = rows["effective"], values[name], self.novelty.ratio(rows["nearest"])
                width = calibration.quantile(level) * calibration.scale(*bags)
                values[f"{name}_lower"] = values[name] - width
                values[f"{name}_upper"] = values[name] + width
            named += ((key, target.in_own_units(v).clip(*limits)) for key, v in values.items())
        uses = Counter(name for name, _ in named)
        if twice := [name for name, count in uses.items() if count > 1]:
            raise InputError(
                f"Two columns of the output would be called {listing(twice)}. Rename that target."
            )
        return Table(named)

    def calibrated(self, scores: Array) -> Array:
        """Return the predicted numbers and class probabilities as one (n, width) array."""
        table = self.columns({"scores": scores})
        names = [
            name
            for target in self.targets
            for name in [f"{target.name}_p_{c}" for c in target.classes] or [target.name]
        ]
        return np.column_stack([table[name] for name in names])

    def contrasts(self) -> Array:
        """Return the (width, K) matrix that gives all that the predictions take from the scores.

        Those are each numeric score, and each class's score less that of its target's first class.
        """
        identity, kept = np.eye(sum(target.width for target in self.targets)), []
        for target, columns in target_columns(self.targets):
            own = identity[:, columns]
            kept.append(own[:, 1:] - own[:, :1] if target.width > 1 else own)
        return np.hstack(kept)

    def derivatives(self, scores: Array, changes: Array, counts: Array) -> Array:
        """Turn (P, K) derivatives of the `contrasts` into those of `calibrated`, as (P, width).

        The first ``counts[0]`` are of the first row of `scores`, and so on.
        """
        result, start = np.zeros((len(changes), scores.shape[1])), 0
        for (target, columns), calibration in zip(
            target_columns(self.targets), self.calibrations, strict=True
        ):
            own, count = result[:, columns], max(1, target.width - 1)
            own[:, -count:] = changes[:, start : (start := start + count)]
            if isinstance(calibration, Probabilities):
                probabilities = calibration.predict(scores[:, columns]).repeat(counts, axis=0)
                own -= np.einsum("pc,pc->p", own, probabilities)[:, None]
                own *= calibration.sharpness * probabilities
                continue
            low, high = self.ranges.get(target.name, (-np.inf, np.inf))
            values = target.in_own_units(scores[:, columns])
            slopes = target.slopes(scores[:, columns]) * ((low <= values) & (values <= high))
            own *= slopes.repeat(counts, axis=0)
        return result


def score_targets(labels: Labels, calibrated: Array) -> dict[str, dict[str, Any]]:
    """Score the result of `OutputCalibration.calibrated`, for each target that has any label."""
    result: dict[str, dict[str, Any]] = {}
    labels = labels.in_own_units()
    for target, columns in target_columns(labels.targets):
        given = ~np.isnan(labels.matrix[:, columns.start])
        actual, predicted = labels.matrix[given, columns], calibrated[given, columns]
        if target.classes and given.any():
            result[target.name] = classification_scores(
                actual.argmax(axis=1), predicted, target.classes, labels.design[given]
            )
        elif given.any():
            result[target.name] = regression_scores(
                actual[:, 0], predicted[:, 0], labels.design[given]
            )
    return result
