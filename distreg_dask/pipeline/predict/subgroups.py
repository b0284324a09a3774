"""Predicting the subgroups of bags, anchored to the bags' known labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.labels import Target, target_columns
from distreg_dask.core.subgroups import (
    AdditiveModel,
    ObservedMeans,
    Subgroups,
    split_into_subgroups,
)
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import InputError, counted, listing
from distreg_dask.pipeline.predict.scorer import ScoredBatch, Scorer
from distreg_dask.pipeline.run import Run

_FEWEST_BAGS = 3


@dataclass(frozen=True, eq=False)
class BagSummary:
    """Some bags' `observed` means and effective `sizes`, and any encoded `sample` of them."""

    observed: ObservedMeans
    sizes: Array
    sample: BagArray | None


def summarise(encoder: Encoder, sampled: bool, bags: BagArray, limits: Array) -> BagSummary:
    """Measure some bags and, if they are to be `sampled`, draw up to some `limits` of points."""
    scaling = encoder.points
    observed = reduce(or_, (ObservedMeans.of(scaling.encode(bags[c])) for c in scaling.cuts(bags)))
    sample = encoder.encode(encoder.draw(bags, limits)) if sampled else None
    return BagSummary(observed, bags.effective_sizes(), sample)


@dataclass(frozen=True, eq=False)
class SubgroupScorer:
    """Scores the subgroups `by` some columns. A target that has an `additive` model uses it."""

    by: tuple[str, ...]
    observed: ObservedMeans
    additive: Mapping[str, AdditiveModel]

    @classmethod
    def fit(
        cls,
        model: Model,
        by: tuple[str, ...],
        summaries: Sequence[BagSummary],
        labels: Table,
        weights: Array,
        ranges: Mapping[str, tuple[float, float]],
    ) -> SubgroupScorer:
        """Fit an additive model for each of the `labels` of some bags with these `weights`."""
        additive, n_numeric = {}, len(model.space.encoder.points.numeric)
        samples = [each.sample for each in summaries if each.sample is not None]
        sizes = np.concatenate([each.sizes for each in summaries])
        for name, values in labels.items():
            if len(rows := np.flatnonzero(~np.isnan(values) & (weights > 0))) < _FEWEST_BAGS:
                raise InputError(
                    f"--additive is fitted to the points of labelled bags, and finds "
                    f"{counted(len(rows), 'bag')} with a {name}. Use the model's study, or give at "
                    f"least {_FEWEST_BAGS} bags with their labels."
                )
            given = values[rows], weights[rows], sizes[rows], ranges.get(name)
            additive[name] = AdditiveModel.fit(
                BagArray.concatenate(samples)[rows], n_numeric, *given
            )
        return cls(by, reduce(or_, (each.observed for each in summaries)), additive)

    def score(self, scorer: Scorer, bags: BagArray, labels: Table) -> ScoredBatch:
        """Score the subgroups of bags that have these numeric `labels`, with NaN for none.

        The rows also have their ``values`` of the columns, whether they are ``anchored`` and lie
        ``outside`` the observed means, and a column ``additive.<target>`` for each additive model.
        """
        model, whole = scorer.model, scorer.score_bags(bags)
        groups = split_into_subgroups(bags, self.by)
        rows, scaling = scorer.score_bags(groups.bags).rows, model.space.encoder.points
        offsets = rows["scores"] - whole.rows["scores"][groups.parents]
        anchored, predicted = np.zeros(len(offsets), bool), model.outcomes.columns(whole.rows)
        for target, columns in target_columns(model.targets):
            if target.name in self.additive:
                given, limits = ~np.isnan(labels[target.name]), self.additive[target.name].limits
                limits = limits or (-np.inf, np.inf)
                means = np.where(given, labels[target.name], predicted[target.name].clip(*limits))
                rows[f"additive.{target.name}"] = self._add_up(model, target, bags, groups, means)
                anchored |= given[groups.parents]
            elif target.name in labels:
                label = target.transformed(labels[target.name][groups.parents])
                given, column = ~np.isnan(label), columns.start
                rows["scores"][given, column] = label[given] + offsets[given, column]
                anchored |= given
        encoded = (scaling.encode(groups.bags[cut]) for cut in scaling.cuts(groups.bags))
        outside = np.concatenate([self.observed.are_exceeded_by(each) for each in encoded])
        rows |= {"values": groups.values, "anchored": anchored, "outside": outside}
        return ScoredBatch(rows, whole.unseen)

    def _add_up(
        self, model: Model, target: Target, bags: BagArray, groups: Subgroups, means: Array
    ) -> Array:
        """Return each subgroup's mean outcome, if its bag's is to be among the `means`."""
        additive, encoder = self.additive[target.name], model.space.encoder
        if additive.limits and (outside := means != means.clip(*additive.limits)).any():
            raise InputError(
                f"The {target.name} of {listing(bags.ids[outside])} lies outside regression.range, "
                "so no subgroups within the range add up to it. Correct the label or the range."
            )
        outcomes = np.zeros(len(bags.points))
        outcomes[bags.point_weights() > 0] = np.concatenate(
            [
                additive.outcomes(encoder.encode(bags[c]), means[c])
                for c in encoder.points.cuts(bags)
            ]
        )
        weighted = outcomes[groups.rows] * groups.bags.shares()
        return np.add.reduceat(weighted, groups.bags.offsets[:-1])


def outcome_ranges(run: Run, model: Model, labels: Table) -> dict[str, tuple[float, float]]:
    """Return the range of each target that has one, or whose `labels` all look like shares."""
    ranges = dict(model.outcomes.ranges)
    for name, values in labels.items():
        if name not in ranges and not ((values < 0) | (values > 1)).any():
            ranges[name] = (0.0, 1.0)
            run.note(
                f"Every {name} lies between 0 and 1, so its subgroups are kept there too. If it is "
                "not a share, fit with its own regression.range."
            )
    return ranges


def known_labels(
    ids: Array, targets: tuple[Target, ...], known: Sequence[tuple[Array, Mapping[str, Array]]]
) -> Table:
    """Return the numeric labels of some bags, with NaN for none.

    Each entry of `known` has the ids of some bags and their fields, and a later entry wins.
    """
    labels = Table({t.name: np.full(len(ids), np.nan) for t in targets if not t.classes})
    for known_ids, fields in known:
        bags = positions(ids, known_ids)
        for name in labels.keys() & fields.keys():
            given = np.append(fields[name], np.nan)[bags]
            labels[name] = np.where(np.isnan(given), labels[name], given)
    return labels


def warn_of_other_points(run: Run, catalog: Catalog, ids: Array, masses: Array) -> None:
    """Warn of bags that would be anchored to the label of a different bag with the same id."""
    catalog_rows = positions(ids, catalog.ids)
    shared = np.flatnonzero(catalog_rows >= 0)
    shared = shared[catalog.labelled[catalog_rows[shared]]]
    differs = ~np.isclose(masses[shared], catalog.masses[catalog_rows[shared]])
    if differs.any():
        run.warn(
            f"The subgroups of {listing(ids[shared[differs]])} are anchored to the study's "
            "labels, but the study has other points under those ids. If these are other bags, "
            "rename them."
        )
