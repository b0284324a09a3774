"""Out-of-sample predictions for training bags, for refining the ridge and calibrating the model.

A small exact fit predicts every bag by leave-one-out, from one dense factorisation. Any other sets
some bags aside, and solves for the rest in the same passes as the full fit. So does a fit of bags
with times, which sets aside the latest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.labels import Labels
from distreg_dask.core.search import leave_one_out
from distreg_dask.pipeline.fit.solve import RidgeProblem, RidgeSolution
from distreg_dask.pipeline.fit.training_set import TrainingSet

_LEAVE_ONE_OUT_BAGS = 2048
_HELD_OUT_BAGS = 2000
_FEW_BAGS = 50  # To calibrate on this many, up to half of the bags are set aside from the end.
_TOLERANCE = 1e-3


class Holdout(Protocol):
    """A way of predicting the bags at some increasing `rows` without their own labels."""

    @property
    def rows(self) -> Array: ...

    def problems(self, ridges: Sequence[float], start: Array | None = None) -> list[RidgeProblem]:
        """Return what must be solved on the operator: a problem for each ridge, or none at all."""

    def predictions(
        self, ridges: Sequence[float], solutions: Sequence[RidgeSolution]
    ) -> list[Array]:
        """Return the (len(rows), width) predictions at each ridge, given the solved problems."""


def choose_holdout(training: TrainingSet, fit_intercept: bool) -> Holdout:
    """Return the way of holding bags out that a fit can afford."""
    is_small = len(training.rows) <= _LEAVE_ONE_OUT_BAGS and not training.operator.approximate
    if is_small and training.labels.design.times is None:
        return LeaveOneOut(training, np.sort(training.rows), fit_intercept)
    return ValidationSplit(training, *validation_rows(training.labels, training.rows))


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """A `Holdout` that predicts each bag from all the other groups."""

    training: TrainingSet
    rows: Array
    fit_intercept: bool

    def problems(self, ridges: Sequence[float], start: Array | None = None) -> list[RidgeProblem]:
        return []

    def predictions(
        self, ridges: Sequence[float], solutions: Sequence[RidgeSolution]
    ) -> list[Array]:
        matrix = self.training.operator.columns(self.rows)[:, self.rows].astype(np.float64)
        labels = self.training.labels[self.rows]
        return [
            leave_one_out(matrix, labels.matrix, ridge, self.fit_intercept, labels.design)
            for ridge in ridges
        ]


@dataclass(frozen=True, eq=False)
class ValidationSplit:
    """A `Holdout` that predicts some of the bags that are set `aside`, from a fit to the rest."""

    training: TrainingSet
    rows: Array
    aside: Array

    def problems(self, ridges: Sequence[float], start: Array | None = None) -> list[RidgeProblem]:
        labels = self.training.labels.without_labels(self.aside)
        return [RidgeProblem(labels, ridge, _TOLERANCE, start) for ridge in ridges]

    def predictions(
        self, ridges: Sequence[float], solutions: Sequence[RidgeSolution]
    ) -> list[Array]:
        return [solution.predictions_at(self.rows) for solution in solutions]


def validation_rows(labels: Labels, shuffled: Array) -> tuple[Array, Array]:
    """Return the rows to predict, and those to set aside for that, of some `shuffled` rows."""
    labels = labels[shuffled]
    if labels.design.times is None:
        rows = np.sort(shuffled[_at_random(labels)])
        return rows, rows
    aside, scored = _latest(labels, labels.design.times), np.zeros(len(shuffled), bool)
    for given, _ in labels.patterns():
        scored[given[aside[given]][: 2 * _HELD_OUT_BAGS]] = True
    return np.sort(shuffled[scored]), np.sort(shuffled[aside])


def _latest(labels: Labels, times: Array) -> Array:
    """Mask the latest fifth of the bags that have each target, up to a limit.

    Bags of one time or one group stay together, and a group is as late as its first bag.
    """
    groups = labels.design.groups
    units = np.unique(times if groups is None else groups, return_inverse=True)[1]
    starts = np.full(units.max() + 1, np.inf)
    np.minimum.at(starts, units, times)
    first_seen = np.unique(units, return_index=True)[1]
    rank, held = np.argsort(np.lexsort((first_seen, -starts)))[units], np.zeros(len(starts), bool)
    for given, _ in labels.patterns():
        ranks = np.sort(rank[given])
        wanted = max(min(len(given) // 5 + 1, _HELD_OUT_BAGS), min(len(given) // 2, _FEW_BAGS))
        held[units[given[rank[given] <= min(ranks[wanted - 1], ranks[-1] - 1)]]] = True
    return np.asarray(held[units])


def _at_random(labels: Labels) -> Array:
    """Mask a fifth of the bags that have each target, up to a limit.

    Groups are taken whole and in the order in which they appear, except that those too large to
    leave room for others come last.
    """
    units = labels.design.units(len(labels.matrix))
    held = np.zeros(units.max() + 1, bool)
    for given, _ in sorted(labels.patterns(), key=lambda pattern: -len(pattern[0])):
        sizes = np.bincount(units[given], minlength=len(held))
        wanted = min(len(given) // 5 + 1, _HELD_OUT_BAGS) - sizes[held].sum()
        free = np.flatnonzero((sizes > 0) & ~held)
        free = free[np.argsort(sizes[free].clip(min=wanted), kind="stable")][: max(0, wanted)]
        taken = np.cumsum(sizes[free])
        held[free[(taken - sizes[free] < wanted) & (taken - wanted < len(given) / 2)]] = True
    return np.asarray(held[units])
