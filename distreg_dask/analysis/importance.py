"""What a model relies on: how much worse it does when one part of a held-out bag is replaced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from distreg_dask.analysis.verdict import losses
from distreg_dask.artifacts import shards
from distreg_dask.artifacts.catalogs import Catalog, in_random_order
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray, Categorical
from distreg_dask.core.encoder import Encoder
from distreg_dask.core.hilbert import Embedded
from distreg_dask.core.labels import Labels
from distreg_dask.pipeline.predict.scorer import Scorer
from distreg_dask.pipeline.run import Run

# Over all folds: the bags that each trial scores, and the points that all trials embed.
_BAGS = 500
_POINTS = 20_000_000
_FEWEST_BAGS = 30
_MOST_DONORS = 5
_MOST_COLUMNS = 200


@dataclass(frozen=True)
class Importance:
    """The squared error that losing something adds, as a share of the constant baseline's.

    Attributes
    ----------
    kind : a column of the points (or a run of them, in wide data), a covariate, or a view
    importance, se : when it is taken from another bag
    joint, joint_se : for a column, when it is only shuffled within its bag. That keeps the
        column's own distribution, and breaks its relation to the other columns
    n_bags : the held-out bags that it was measured on
    """

    name: str
    kind: Literal["column", "covariate", "view"]
    importance: float
    se: float
    joint: float | None
    joint_se: float | None
    n_bags: int


@dataclass(frozen=True)
class Trial:
    """One way of altering bags: some `members` are taken from a donor, or shuffled `within`."""

    kind: Literal["column", "covariate", "view"]
    members: tuple[str, ...]
    within: bool = False


@dataclass(frozen=True, eq=False)
class Rises:
    """For the bags at `catalog_rows`, the (n, targets) rise in loss under each trial."""

    catalog_rows: Array
    by_trial: dict[Trial, Array]


def measure(
    run: Run, catalog: Catalog, labels: Labels, scorer: Scorer, test: Array, share: float, seed: int
) -> Rises:
    """Try every trial on a sample of the bags at `test`, within a `share` of the whole budget."""
    trials = _trials(scorer.model.space.encoder)
    embeddings = sum(trial.kind == "column" for trial in trials) + 2
    affordable = _POINTS / embeddings / catalog.bags["size"].mean()
    budget = math.ceil(share * np.clip(affordable, _FEWEST_BAGS, _BAGS))
    catalog_rows = in_random_order(catalog, test, seed)[:budget]
    repeats = min(budget // len(catalog_rows), _MOST_DONORS)

    # Donors lend no label, so any bag may be one.
    rng = np.random.default_rng([seed, int(catalog.bags["digest"][catalog_rows[0], 0])])
    everyone = in_random_order(catalog, np.arange(len(catalog)), seed)
    donors = np.resize(rng.permutation(everyone), repeats * len(catalog_rows))
    recipients = np.tile(catalog_rows, repeats)
    needed, rows = np.unique(np.r_[recipients, donors], return_inverse=True)
    bags = shards.read(run.store, catalog, needed)
    taking, giving = np.split(rows, 2)
    bench = _Bench(scorer, bags[taking], bags[giving], labels[recipients], seed)

    intact = bench.losses(bench.views)
    results = run.map("Permuting", bench.attempt, trials, [1] * len(trials))
    rises = [
        (loss - intact).reshape(repeats, len(catalog_rows), -1).mean(axis=0) for loss in results
    ]
    return Rises(catalog_rows, dict(zip(trials, rises, strict=True)))


def summarise(folds: Sequence[Rises], target: int, constant_loss: float) -> list[Importance]:
    """The importances for one target, largest first. A view that a fold did not use adds 0."""
    trials = dict.fromkeys(trial for fold in folds for trial in fold.by_trial)
    first = next(iter(trials))
    given = np.concatenate([~np.isnan(fold.by_trial[first][:, target]) for fold in folds])
    count = int(given.sum())
    if count < 2 or not constant_loss > 0:
        return []

    def estimate(trial: Trial) -> tuple[float, float]:
        parts = [f.by_trial.get(trial, 0 * f.by_trial[first])[:, target] for f in folds]
        rises = np.concatenate(parts)[given] / constant_loss
        return float(rises.mean()), float(rises.std(ddof=1) / len(rises) ** 0.5)

    entries = []
    for trial in (trial for trial in trials if not trial.within):
        shuffled = replace(trial, within=True)
        importance, se = estimate(trial)
        joint, joint_se = estimate(shuffled) if shuffled in trials else (None, None)
        name = " to ".join(dict.fromkeys([trial.members[0], trial.members[-1]]))
        entries.append(Importance(name, trial.kind, importance, se, joint, joint_se, count))
    return sorted(entries, key=lambda entry: -entry.importance)


def _trials(encoder: Encoder) -> list[Trial]:
    columns = (*encoder.points.numeric, *encoder.points.levels)
    step = math.ceil(len(columns) / _MOST_COLUMNS)
    runs = [columns[start : start + step] for start in range(0, len(columns), step)]
    covariates = (*encoder.covariates.numeric, *encoder.covariates.levels)
    return [
        *(Trial("column", names) for names in runs),
        *(Trial("column", names, within=True) for names in runs if len(runs) > 1),
        *(Trial("covariate", (name,)) for name in covariates),
        *(Trial("view", (view_name,)) for view_name in encoder.views),
    ]


@dataclass(frozen=True, eq=False)
class _Bench:
    """A model, some held-out bags with their labels, and a donor for each."""

    scorer: Scorer
    bags: BagArray
    donors: BagArray
    labels: Labels
    seed: int

    @cached_property
    def views(self) -> dict[str, Embedded]:
        return self.scorer.model.space.encoder.embed(self.bags)

    def losses(self, views: dict[str, Embedded]) -> Array:
        scores = self.scorer.embedded(views)["scores"]
        return losses(self.labels, self.scorer.model.outcomes.calibrated(scores))

    def attempt(self, trial: Trial) -> Array:
        encoder, bags, donors = self.scorer.model.space.encoder, self.bags, self.donors
        if trial.kind == "view":
            return self.losses(self.views | encoder.subset(trial.members).embed(donors))
        if trial.kind == "covariate":
            taken = {name: donors.covariates[name] for name in trial.members}
            altered = replace(bags, covariates={**bags.covariates, **taken})
        else:
            rng = np.random.default_rng(self.seed)
            altered = transplanted(bags, bags if trial.within else donors, trial.members, rng)
        return self.losses(encoder.embed(altered))


def transplanted(
    bags: BagArray, donors: BagArray, names: Sequence[str], rng: np.random.Generator
) -> BagArray:
    """Bags whose named columns are distributed as their donors' are, independently of the rest.

    A bag's points, in random order, take the donor's weighted quantiles. So sizes and weights need
    not match, and an unweighted bag that is its own donor is exactly shuffled.
    """
    numeric = [bags.columns.index(name) for name in names if name in bags.columns]
    key = donors.points[:, numeric[0]] if numeric else donors.categories[names[0]].codes
    ranked = np.lexsort((key, np.repeat(np.arange(len(donors)), donors.sizes)))
    owners = np.repeat(np.arange(len(bags)), bags.sizes)
    order = np.lexsort((rng.random(len(owners)), owners))

    # Each bag's shares sum to 1, so bag i and its donor both span i to i + 1.
    shares = bags.shares()[order]
    levels = np.cumsum(shares) - shares * rng.random(len(shares))
    found = np.searchsorted(np.cumsum(donors.shares()[ranked]), levels)
    source = np.empty_like(order)
    source[order] = ranked[found.clip(donors.offsets[owners], donors.offsets[owners + 1] - 1)]

    points = bags.points.copy()
    points[:, numeric] = donors.points[:, numeric][source]
    text: dict[str, Categorical] = {
        name: donors.categories[name][source] for name in names if name in donors.categories
    }
    return replace(bags, points=points, categories={**bags.categories, **text})
