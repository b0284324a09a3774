"""Warnings and notes about labels that can be fitted, but perhaps not as the user means."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels, target_columns
from distreg_dask.core.tails import clip_wild_labels
from distreg_dask.errors import counted, listing
from distreg_dask.pipeline.fit.labelling.design import twins
from distreg_dask.pipeline.run import Run
from distreg_dask.settings import Settings

_NOTABLE_TWINS = 0.01  # A smaller share of the bags is grouped without a word.
_LOW_RECALL = 0.2


def warn_of_labels(run: Run, catalog: Catalog, labels: Labels, settings: Settings) -> None:
    """Speak of wild labels, of bags with the same points, and of numbers that may be classes."""
    _warn_of_wild_labels(run, catalog, labels)
    if labels.design.groups is not None or labels.design.times is not None:
        _warn_of_twins(run, catalog, labels)
    for target, columns in target_columns(labels.targets):
        values = labels.matrix[:, columns.start]
        if settings.regression.task == "auto" and not target.classes and _is_binary(values):
            run.note(
                f"The target {target.name!r} is always 0 or 1, and is fitted as a number. For "
                "classes and their probabilities, give --task classify."
            )


def note_missed_classes(run: Run, scores: Mapping[str, Any], settings: Settings) -> None:
    """Offer weights for the classes if the held-out `scores` show that one is hardly predicted."""
    for name, each in scores.items() if settings.regression.class_weight is None else ():
        recalls = each.get("recall", {}).items()
        missed = [label for label, share in recalls if share is not None and share < _LOW_RECALL]
        if missed and (each["auc"] or 0) - 2 * (each["auc_se"] or 0) > 0.5:
            run.note(
                f"The class {listing(missed)} of {name!r} is seldom or never predicted, although "
                f"the AUC is {each['auc']:.2f}. To count every class alike, give --class-weight "
                "balanced."
            )


def _is_binary(values: Array) -> bool:
    zeros, ones = values == 0, values == 1
    return bool(zeros.any() and ones.any() and (zeros | ones | np.isnan(values)).all())


def _warn_of_twins(run: Run, catalog: Catalog, labels: Labels) -> None:
    if (first := twins(catalog, labels.labelled)) is None:
        return
    copies = np.flatnonzero(first != np.arange(len(first)))
    if len(copies) >= _NOTABLE_TWINS * labels.labelled.sum():
        pair = catalog.ids[[first[copies[0]], copies[0]]]
        run.warn(
            f"The points of {counted(len(copies), 'labelled bag')} are those of another, as with "
            f"{listing(pair)}. Such bags are held out together, and each counts in the fit. If "
            "they are copies, remove them."
        )


def _warn_of_wild_labels(run: Run, catalog: Catalog, labels: Labels) -> None:
    """Name the bags whose labels lie so far from the rest that they may be mistakes."""
    for target, columns in target_columns(labels.targets):
        column = labels.matrix[:, columns.start]
        if (wild := np.abs(column - clip_wild_labels(column)) > 0).any():
            values = target.in_own_units(column)
            rest = values[~wild & ~np.isnan(column)]
            run.warn(
                f"The target {target.name!r} lies far outside its usual range, of {rest.min():.4g} "
                f"to {rest.max():.4g}, in {counted(int(wild.sum()), 'bag')} "
                f"({listing(catalog.ids[wild])}). The search clips those labels, but the "
                "model is fitted to them. Correct them, or if they are right try "
                "--target-transform."
            )
