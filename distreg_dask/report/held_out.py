"""What a model predicted for the bags that its fit held out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distreg_dask.analysis.evaluate import INTERVAL_LEVEL, has_intervals
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Target, in_own_units, target_columns
from distreg_dask.core.table import positions
from distreg_dask.report import plots


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """The predictions of one target for n held-out bags, in random order.

    Attributes
    ----------
    catalog_rows : (n,) int array
    actual, predicted : (n,) arrays
        Numbers, or indices of classes.
    errors : (n,) array
        The absolute errors, or the probability given to the wrong classes.
    bounds : pair of (n,) arrays, optional
        The lower and upper ends of the prediction intervals.
    """

    target: Target
    catalog_rows: Array
    actual: Array
    predicted: Array
    errors: Array
    bounds: tuple[Array, Array] | None = None

    def plot(self) -> bytes:
        """Draw predicted against actual values, or the confusion matrix, as a PNG."""
        classes = self.target.classes
        if not classes:
            return plots.predicted_against_actual(self.actual, self.predicted, self.bounds)
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (self.actual, self.predicted), 1)
        return plots.confusion(counts, classes)


def held_out_predictions(model: Model, catalog: Catalog) -> list[HeldOutPredictions]:
    """Return the model's held-out predictions for the bags that are still in the catalog.

    There is an entry for each target for which any of those bags has a label.
    """
    found = positions(model.held_out["bag_keys"], catalog.bag_keys)
    catalog_rows = in_random_order(catalog, found[found >= 0], 0)
    rows = positions(catalog_rows, found)
    labels = in_own_units(model.targets, model.held_out["actual"][rows])
    scores = model.held_out["scores"][rows]
    level = INTERVAL_LEVEL if has_intervals(model.outcomes) else None
    nearest = model.held_out.get("nearest", np.zeros(len(found)))[rows]
    bags = {"effective": catalog.bags["effective"][catalog_rows], "nearest": nearest}
    table = model.outcomes.columns({"scores": scores, **bags}, level)
    calibrated = model.outcomes.calibrated(scores)

    entries = []
    for target, columns in target_columns(model.targets):
        given = ~np.isnan(labels[:, columns.start])
        actual, predicted = labels[given, columns], calibrated[given, columns]
        if target.classes:
            wrong_probability = 1 - (actual * predicted).sum(axis=1)
            classes = actual.argmax(axis=1), predicted.argmax(axis=1)
            entries.append(
                HeldOutPredictions(target, catalog_rows[given], *classes, wrong_probability)
            )
            continue
        bounds = None
        if level is not None:
            bounds = table[f"{target.name}_lower"][given], table[f"{target.name}_upper"][given]
        errors = np.abs(actual - predicted)[:, 0]
        entries.append(
            HeldOutPredictions(
                target, catalog_rows[given], actual[:, 0], predicted[:, 0], errors, bounds
            )
        )
    return [entry for entry in entries if len(entry.catalog_rows)]
