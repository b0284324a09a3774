"""The influential populations of a sample of points, in the user's own columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from distreg_dask.artifacts.models import Model
from distreg_dask.core.arrays import Array
from distreg_dask.core.influence.populations import Clustering, InfluenceSample
from distreg_dask.core.labels import Target
from distreg_dask.core.scaling import Scaling

_MOST_OUTPUTS = 12  # Populations are sought for the first numbers and classes, up to this many.
_MOST_POPULATIONS = 5  # For each target.
_NEGLIGIBLE = 0.03  # A population is left out if its importance is this share of the first one's.
_MOST_COLUMNS = 3
# A column describes a population if their means are this many standard deviations apart, and if
# that is this share of the most telling column's distance.
_DISTINCT, _COMPARABLE = 0.5, 0.35


@dataclass(frozen=True)
class Trait:
    """A column in which a population stands out.

    Attributes
    ----------
    column : str
        A numeric column, or a category as ``column=value``.
    mean, overall : float
        The mean of the population and that of all the points. For a category, they are its shares.
    deviations : float
        Their difference, in standard deviations of all the points.
    """

    column: str
    mean: float
    overall: float
    deviations: float


@dataclass(frozen=True)
class Population:
    """Points that are alike, and that move a prediction the same way.

    It describes the model, and not a cause.

    Attributes
    ----------
    target : str
    of_class : str or None
        For a target with classes, the one whose probability the population raises.
    name : str
        Its traits in words, such as ``CD34 high, CD117 high``. If an earlier population of the
        target has the same words, a number follows them, as in ``CD34 high (2)``.
    traits : list of Trait
    influence : float
        The mean influence of its points.
    share : float
        Its share of the average bag.
    share_high, share_low : float or None
        Its share of the bags that are predicted above the model's average, and of the others.
        It is None if there are no such bags.
    folds, folds_found : int or None
        The folds of a cross-validation, and how many of their models also find it influential.
    stable : bool or None
        Whether every fold finds it, its share follows the labels, and the folds' models beat a
        constant. It is None if that was not tested, or if there are too few bags to tell.
    """

    target: str
    of_class: str | None
    name: str
    traits: list[Trait]
    influence: float
    share: float
    share_high: float | None
    share_low: float | None
    folds: int | None = None
    folds_found: int | None = None
    stable: bool | None = None


@dataclass(frozen=True, eq=False)
class FoundPopulation:
    """A `Population` for the predictions' column `output`, and its `number` in a `clustering`."""

    population: Population
    output: int
    clustering: Clustering = field(repr=False)
    number: int

    def members(self, sample: InfluenceSample) -> Array:
        """Return the mask of the points of a sample that belong to it."""
        return np.asarray(self.clustering.assign(sample.points) == self.number)


def outputs_of(targets: Sequence[Target]) -> list[tuple[Target, str | None]]:
    """Return the target, and any class, of each column of the predictions."""
    return [(target, name) for target in targets for name in target.classes or [None]]


def average_prediction(model: Model) -> Array:
    """Return the (width,) predictions above which a bag counts as high."""
    return np.asarray(model.outcomes.calibrated(model.held_out["scores"]).mean(axis=0))


def importance(influence: Array, share: Array, high: Array, low: Array) -> Array:
    """Return how much of the gap between high and low bags some points account for, to rank them.

    If the bags are all high or all low, it is the size of the points' summed influence instead.
    """
    return np.where(np.isnan(high - low), np.abs(influence) * share, influence * (high - low))


def find_populations(model: Model, sample: InfluenceSample) -> list[FoundPopulation]:
    """Return the populations of each target in turn, with the most important first."""
    ranked: dict[str, list[tuple[float, FoundPopulation]]] = {}
    for output, (target, _) in islice(enumerate(outputs_of(model.targets)), _MOST_OUTPUTS):
        if sample.influences[:, output].any():
            ranked.setdefault(target.name, []).extend(_of_output(model, sample, output))
    kept = []
    for entries in filter(None, ranked.values()):
        first, *others = sorted(entries, key=lambda entry: -entry[0])[:_MOST_POPULATIONS]
        kept += [first[1], *(found for rank, found in others if rank > _NEGLIGIBLE * abs(first[0]))]
    return list(_with_distinct_names(kept))


def in_own_units(scaling: Scaling, points: Array, columns: Array) -> Array:
    """Undo the standardising of `points` that have only some `columns` of a sample."""
    indicators = len(scaling.names) - len(scaling.numeric)
    scale, shift = (
        np.r_[scaling.scale, np.ones(indicators)],
        np.r_[scaling.shift, np.zeros(indicators)],
    )
    return np.asarray(points * scale[columns] + shift[columns])


def _of_output(
    model: Model, sample: InfluenceSample, output: int
) -> Iterator[tuple[float, FoundPopulation]]:
    (target, of_class), clustering = (
        outputs_of(model.targets)[output],
        Clustering.fit(sample, output),
    )
    is_high = sample.predicted[:, output] > average_prediction(model)[output]
    assigned = clustering.assign(sample.points)
    for number in range(len(clustering)):
        members = assigned == number
        influence, shares = sample.mean_influence(members, output), sample.shares_of(members)
        if of_class is not None and influence < 0:  # It raises some other class.
            continue
        high, low = (float(shares[b].mean()) if b.any() else None for b in (is_high, ~is_high))
        scaling = model.space.encoder.points
        traits = _traits(scaling, sample, clustering, members)
        figures = influence, float(shares.mean()), high, low
        found = Population(target.name, of_class, _name(scaling, traits), traits, *figures)
        rank = float(importance(*np.array(figures, float)))
        yield rank, FoundPopulation(found, output, clustering, number)


def _with_distinct_names(populations: Iterable[FoundPopulation]) -> Iterator[FoundPopulation]:
    seen = Counter[tuple[str, str]]()
    for found in populations:
        name = found.population.name
        key = found.population.target, name
        seen[key] += 1
        name = f"{name} ({seen[key]})" if seen[key] > 1 else name
        yield replace(found, population=replace(found.population, name=name))


def _traits(
    scaling: Scaling, sample: InfluenceSample, clustering: Clustering, members: Array
) -> list[Trait]:
    columns, names = clustering.columns, scaling.names
    means = np.average(sample.points[members][:, columns], axis=0, weights=sample.weights[members])
    deviations = (means - clustering.mean) / clustering.deviation
    # That a category is rare in it says less than which ones are common.
    sizes = np.abs(deviations) * ((columns < len(scaling.numeric)) | (deviations > 0))
    chosen = np.argsort(-sizes, kind="stable")[:_MOST_COLUMNS]
    chosen = chosen[sizes[chosen] >= max(_DISTINCT, _COMPARABLE * sizes.max())]
    figures = (
        in_own_units(scaling, m[chosen], columns[chosen]).tolist() for m in (means, clustering.mean)
    )
    rows = zip(columns[chosen], *figures, deviations[chosen].tolist(), strict=True)
    return [Trait(names[column], *rest) for column, *rest in rows]


def _name(scaling: Scaling, traits: list[Trait]) -> str:
    words = (
        f"{trait.column} {'high' if trait.deviations > 0 else 'low'}"
        if trait.column in scaling.numeric
        else trait.column
        for trait in traits
    )
    return ", ".join(words) or "near the mean of every column"
