"""Permutation importance: how much worse a model does when part of a held-out bag is replaced.

The replacement comes from another bag, drawn at random from the study.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from distreg_dask.analysis.comparison import bag_losses
from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.hilbert import Embedded
from distreg_dask.core.labels import Labels
from distreg_dask.pipeline.predict.scorer import Scorer
from distreg_dask.pipeline.run import Run

# The budget, over all folds together.
_MAX_BAGS = 500  # The bags that each permutation is scored on.
_MAX_POINTS = 20_000_000  # The points that all permutations embed.
_MIN_BAGS = 30  # This many bags are scored even if they exceed the budget of points.

_MAX_REPEATS = 5  # In a small study each bag is altered several times, each from another bag.
_MAX_COLUMNS = 200  # With more columns, neighbouring ones are permuted together.


@dataclass(frozen=True)
class Importance:
    """The permutation importance of a column, covariate or view.

    It is the squared error that permuting adds, as a share of the constant baseline's.

    Attributes
    ----------
    name : str
        In wide data, where neighbouring columns are permuted together, it is ``"x2 to x3"``.
    kind : {"column", "covariate", "view"}
    importance, se : float
        The added error when the values come from another bag, and its standard error.
    joint, joint_se : float or None
        For a column, the same when it is only shuffled within its bag. That keeps the column's own
        distribution, and breaks its relation to the other columns.
    n_bags : int
        The number of held-out bags that it was measured on.
    """

    name: str
    kind: Literal["column", "covariate", "view"]
    importance: float
    se: float
    joint: float | None
    joint_se: float | None
    n_bags: int


@dataclass(frozen=True)
class Permutation:
    """One way of altering bags: `members` come from another bag, or are shuffled `within` bags."""

    kind: Literal["column", "covariate", "view"]
    members: tuple[str, ...]
    within: bool = False


@dataclass(frozen=True, eq=False)
class LossIncreases:
    """The (n, targets) increase in loss under each permutation, for the bags at `catalog_rows`."""

    catalog_rows: Array
    by_permutation: dict[Permutation, Array]


def measure_loss_increases(
    run: Run, catalog: Catalog, labels: Labels, scorer: Scorer, test: Array, share: float, seed: int
) -> LossIncreases:
    """Apply every permutation to a sample of the held-out bags, whose catalog rows are `test`.

    `share` is the part of the whole budget that this fold may use.
    """
    permutations = _list_permutations(scorer.model.space.encoder)
    embeddings = sum(permutation.kind == "column" for permutation in permutations) + 2
    affordable = _MAX_POINTS / embeddings / catalog.bags["size"].mean()
    budget = math.ceil(share * np.clip(affordable, _MIN_BAGS, _MAX_BAGS))
    catalog_rows = in_random_order(catalog, test, seed)[:budget]
    repeats = min(budget // len(catalog_rows), _MAX_REPEATS)

    # The other bags' labels are never used, so they may be training bags.
    rng = np.random.default_rng([seed, int(catalog.bags["digest"][catalog_rows[0], 0])])
    all_rows = in_random_order(catalog, np.arange(len(catalog)), seed)
    others = np.resize(rng.permutation(all_rows), repeats * len(catalog_rows))
    recipients = np.tile(catalog_rows, repeats)
    needed, rows = np.unique(np.r_[recipients, others], return_inverse=True)
    bags = shards.read(run.store, catalog, needed)
    recipient_rows, other_rows = np.split(rows, 2)
    permuter = _PermutationScorer(
        scorer, bags[recipient_rows], bags[other_rows], labels[recipients], seed
    )

    intact = permuter.losses(permuter.views)
    results = run.map("Permuting", permuter.permuted_losses, permutations, [1] * len(permutations))
    increases = [
        (loss - intact).reshape(repeats, len(catalog_rows), -1).mean(axis=0) for loss in results
    ]
    return LossIncreases(catalog_rows, dict(zip(permutations, increases, strict=True)))


def summarise_importance(
    folds: Sequence[LossIncreases], target: int, constant_loss: float
) -> list[Importance]:
    """Return the importances for the target at index `target`, largest first.

    A view counts as 0 in a fold whose model did not use it.
    """
    permutations = dict.fromkeys(key for fold in folds for key in fold.by_permutation)
    first = next(iter(permutations))
    given = np.concatenate([~np.isnan(fold.by_permutation[first][:, target]) for fold in folds])
    count = int(given.sum())
    if count < 2 or not constant_loss > 0:
        return []

    def estimate(permutation: Permutation) -> tuple[float, float]:
        parts = [
            f.by_permutation.get(permutation, 0 * f.by_permutation[first])[:, target] for f in folds
        ]
        increases = np.concatenate(parts)[given] / constant_loss
        return float(increases.mean()), float(increases.std(ddof=1) / len(increases) ** 0.5)

    entries = []
    for permutation in (permutation for permutation in permutations if not permutation.within):
        within_bag = replace(permutation, within=True)
        importance, se = estimate(permutation)
        joint, joint_se = estimate(within_bag) if within_bag in permutations else (None, None)
        name = " to ".join(dict.fromkeys([permutation.members[0], permutation.members[-1]]))
        entries.append(Importance(name, permutation.kind, importance, se, joint, joint_se, count))
    return sorted(entries, key=lambda entry: -entry.importance)


def _list_permutations(encoder: Encoder) -> list[Permutation]:
    """List the permutations of every column, covariate and view that the encoder uses."""
    columns = (*encoder.points.numeric, *encoder.points.levels)
    step = math.ceil(len(columns) / _MAX_COLUMNS)
    groups = [columns[start : start + step] for start in range(0, len(columns), step)]
    covariates = (*encoder.covariates.numeric, *encoder.covariates.levels)
    return [
        *(Permutation("column", names) for names in groups),
        *(Permutation("column", names, within=True) for names in groups if len(groups) > 1),
        *(Permutation("covariate", (name,)) for name in covariates),
        *(Permutation("view", (view_name,)) for view_name in encoder.views),
    ]


@dataclass(frozen=True, eq=False)
class _PermutationScorer:
    """A model and some held-out `bags`, of which bag i takes its new values from ``others[i]``."""

    scorer: Scorer
    bags: BagArray
    others: BagArray
    labels: Labels
    seed: int

    @cached_property
    def views(self) -> dict[str, Embedded]:
        return self.scorer.model.space.encoder.embed(self.bags)

    def losses(self, views: dict[str, Embedded]) -> Array:
        """Return the (n, targets) losses of the model's predictions from these embeddings."""
        scores = self.scorer.score_views(views)["scores"]
        return bag_losses(self.labels, self.scorer.model.outcomes.calibrated(scores))

    def permuted_losses(self, permutation: Permutation) -> Array:
        """Return the (n, targets) losses after applying `permutation` to the bags."""
        encoder, bags, others = self.scorer.model.space.encoder, self.bags, self.others
        if permutation.kind == "view":
            return self.losses(self.views | encoder.subset(permutation.members).embed(others))
        if permutation.kind == "covariate":
            taken = {name: others.covariates[name] for name in permutation.members}
            altered = replace(bags, covariates={**bags.covariates, **taken})
        else:
            rng = np.random.default_rng(self.seed)
            altered = replace_columns(
                bags, bags if permutation.within else others, permutation.members, rng
            )
        return self.losses(encoder.embed(altered))


def replace_columns(
    bags: BagArray, others: BagArray, names: Sequence[str], rng: np.random.Generator
) -> BagArray:
    """Give the named columns of bag i their distribution in ``others[i]``.

    The new values are independent of the bag's remaining columns: its points, in random order,
    take the other bag's weighted quantiles. Sizes and weights therefore need not match, and an
    unweighted bag that is paired with itself is exactly shuffled.
    """
    numeric = [bags.columns.index(name) for name in names if name in bags.columns]
    key = others.points[:, numeric[0]] if numeric else others.categories[names[0]].codes
    ranked = np.lexsort((key, np.repeat(np.arange(len(others)), others.sizes)))
    owners = np.repeat(np.arange(len(bags)), bags.sizes)
    order = np.lexsort((rng.random(len(owners)), owners))

    # Each bag's shares sum to 1, so on both sides bag i has the cumulative shares i to i + 1.
    shares = bags.shares()[order]
    levels = np.cumsum(shares) - shares * rng.random(len(shares))
    found = np.searchsorted(np.cumsum(others.shares()[ranked]), levels)
    taken = np.empty_like(order)
    taken[order] = ranked[found.clip(others.offsets[owners], others.offsets[owners + 1] - 1)]

    points = bags.points.copy()
    points[:, numeric] = others.points[:, numeric][taken]
    text: dict[str, Categorical] = {
        name: others.categories[name][taken] for name in names if name in others.categories
    }
    return replace(bags, points=points, categories={**bags.categories, **text})
