"""Predicting the subgroups of bags, anchored to the bags' known labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from distreg_dask.artifacts.catalogs import Catalog
from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.labels import Target, target_columns
from distreg_dask.core.subgroups import (
    AdditiveModel,
    Subgroups,
    split_into_subgroups,
)
from distreg_dask.core.table import Table, positions
from distreg_dask.errors import InputError, listing
from distreg_dask.pipeline.predict.scorer import ScoredBatch, Scorer
from distreg_dask.pipeline.run import Run


@dataclass(frozen=True, eq=False)
class SubgroupScorer:
    """Scores the subgroups `by` some columns. A target that has an `additive` model uses it."""

    by: tuple[str, ...]
    additive: Mapping[str, AdditiveModel]

    def score(self, scorer: Scorer, bags: BagArray, labels: Table) -> ScoredBatch:
        """Score the subgroups of bags that have these numeric `labels`, with NaN for none.

        The rows also have their ``values`` of the columns, whether they are ``anchored`` and lie
        ``outside`` the observed means, and a column ``additive.<target>`` for each additive model.
        """
        model, whole = scorer.model, scorer.score_bags(bags)
        groups = split_into_subgroups(bags, self.by)
        rows, encoder = scorer.score_bags(groups.bags).rows, model.space.encoder
        offsets = rows["scores"] - whole.rows["scores"][groups.parents]
        anchored, predicted = np.zeros(len(offsets), bool), model.outcomes.columns(whole.rows)
        for target, columns in target_columns(model.targets):
            if target.name in self.additive:
                own = labels[target.name], predicted[target.name]
                rows[f"additive.{target.name}"] = self._add_up(model, target, bags, groups, *own)
                anchored |= ~np.isnan(own[0][groups.parents])
            elif target.name in labels:
                label = target.transformed(labels[target.name][groups.parents])
                given, column = ~np.isnan(label), columns.start
                rows["scores"][given, column] = label[given] + offsets[given, column]
                anchored |= given
        outside = np.zeros(len(offsets), bool)
        if encoder.observed:
            outside = encoder.observed.are_exceeded_by(groups.bags, encoder.points)
        rows |= {"values": groups.values, "anchored": anchored, "outside": outside}
        return ScoredBatch(rows, whole.unseen)

    def _add_up(
        self,
        model: Model,
        target: Target,
        bags: BagArray,
        groups: Subgroups,
        labels: Array,
        predicted: Array,
    ) -> Array:
        """Return the subgroups' mean outcomes, which meet their bags' labels or predictions."""
        additive, encoder = self.additive[target.name], model.space.encoder
        low, high = additive.limits or (-np.inf, np.inf)
        if (outside := (labels < low) | (labels > high)).any():
            raise InputError(
                f"The {target.name} of {listing(bags.ids[outside])} lies outside {low:g} to "
                f"{high:g}, so no subgroups in that range add up to it. Correct the label, or fit "
                "with another regression.range."
            )
        means = np.where(np.isnan(labels), predicted.clip(low, high), labels)
        outcomes = np.zeros(len(bags.points))
        outcomes[bags.point_weights() > 0] = np.concatenate(
            [
                additive.outcomes(encoder.encode(bags[c]), means[c])
                for c in encoder.points.cuts(bags)
            ]
        )
        weighted = outcomes[groups.rows] * groups.bags.shares()
        return np.add.reduceat(weighted, groups.bags.offsets[:-1]).clip(low, high)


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
