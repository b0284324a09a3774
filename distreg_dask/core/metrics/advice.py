"""From a grid of held-out scores to advice: how many points suffice, and what to collect next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.metrics.curves import Score
from distreg_dask.errors import counted

TOLERANCE = 0.01  # A loss of score that does not matter.
FEW_BAGS = 16  # With fewer, a standard error is itself too uncertain to act on.

_CLEAR = 2.0  # Standard errors.
_SMALLEST_GROUP = 8
_MOST_COUNTS, _MOST_SIZES = 4, 8


@dataclass(frozen=True)
class Advice:
    """What more bags or more points would be worth. Every field is a JSON value.

    Attributes
    ----------
    sufficient_points : the smallest size at which cutting the bags loses at most 0.01 of the
        score, with a standard error to spare. None while the score still rises, or may
    curve : for each cell of the grid, the ``bags`` in a fit, the most ``points`` in a bag, the
        held-out ``score`` and its ``se``; and the ``loss`` from the largest size at that number
        of bags, with the paired ``loss_se``
    metric : the name of the score, which is 0 for a constant prediction and 1 for a perfect one
    sentences : the conclusions, for a person
    gains : under ``bags`` and ``points``, the ``gain`` from half of them to all, and its paired
        ``se``; or None if there are too few to halve
    """

    sufficient_points: int | None
    curve: list[dict[str, Any]]
    metric: str
    sentences: list[str]
    gains: dict[str, dict[str, float] | None]


@dataclass(frozen=True)
class Grid:
    """What to measure on a sample of a study's labelled bags.

    Attributes
    ----------
    n_bags, n_labelled : the bags in the sample, and in the study
    groups : the numbers of groups to deal the sample into, increasing from 1
    sizes : the sizes to cut bags to, increasing. The last is the yardstick for the others
    truncated : whether even the last cuts some bags
    """

    n_bags: int
    n_labelled: int
    groups: tuple[int, ...]
    sizes: tuple[int, ...]
    truncated: bool

    @classmethod
    def of(cls, sizes: Array, n_labelled: int, budget: int) -> Grid:
        """The grid for bags of these `sizes`, which at its largest keeps `budget` points."""
        top = longest = int(sizes.max())
        while top > 1 and np.minimum(sizes, top).sum() > budget:
            top = 1 << (top - 1).bit_length() - 1
        # A size that spares nearly every point loses nothing, and so shows nothing. Beside a
        # yardstick that is itself a cut, a size must be far smaller still.
        limit = min(float(np.quantile(sizes, 0.75)) / 1.5, top if top == longest else top / 4)
        smaller = [1 << power for power in range(int(limit).bit_length())][-_MOST_SIZES:]
        groups = [1 << power for power in range(1, _MOST_COUNTS)]
        groups = [count for count in groups if len(sizes) >= count * _SMALLEST_GROUP]
        return cls(len(sizes), n_labelled, (1, *groups), (*smaller, top), top < longest)


def conclude(
    grid: Grid, scores: Mapping[tuple[int, int], Score], halved: Score | None, metric: str
) -> Advice:
    """Read the `scores` by (groups, size), and the score with each bag's points `halved`."""
    top = grid.sizes[-1]
    full, curve = scores[1, top], []
    for groups in reversed(grid.groups):
        for size in grid.sizes:
            score = scores[groups, size]
            loss = scores[groups, top] - score
            cell = {"bags": grid.n_bags // groups, "points": size}
            curve.append(
                cell
                | {"score": score.value, "se": score.se, "loss": loss.value, "loss_se": loss.se}
            )

    sentences = [_opening(grid, full, metric)]
    if grid.n_bags < FEW_BAGS:
        sentences.append(f"That is too few to advise on: label at least {FEW_BAGS} bags.")
        return Advice(None, curve, metric, sentences, {"bags": None, "points": None})

    losses = {size: full - scores[1, size] for size in grid.sizes[:-1]}
    sufficient = None
    for size in reversed(losses):
        if losses[size].value + losses[size].se > TOLERANCE:
            break
        sufficient = size
    from_bags, from_points = full - scores[2, top], None if halved is None else full - halved
    if full.value <= _CLEAR * full.se:
        # A curve that is flat at zero says nothing of the points that a working model would need.
        sufficient = None
        sentences.append(
            "That is not clearly better than a constant, so no bag size can be called sufficient."
        )
    else:
        sentences.append(_on_size(losses, sufficient))
    sentences += _on_gains(from_bags, from_points)
    if grid.n_labelled > grid.n_bags:
        sentences.append(
            "This holds for the sample. On all the bags, further bags are likely to gain less, "
            "and each may need more points."
        )
    gains = {"bags": _gain(from_bags), "points": _gain(from_points)}
    return Advice(sufficient, curve, metric, sentences, gains)


def _gain(score: Score | None) -> dict[str, float] | None:
    return None if score is None else {"gain": score.value, "se": score.se}


def _shown(score: Score) -> str:
    return f"{round(score.value, 3) + 0.0:.3f} ± {score.se:.3f}"


def _is_clear(difference: Score) -> bool:
    return difference.value > _CLEAR * difference.se and difference.value > TOLERANCE / 10


def _opening(grid: Grid, full: Score, metric: str) -> str:
    bags = counted(grid.n_labelled, "labelled bag")
    bags = f"{grid.n_bags:,} of the {bags}" if grid.n_labelled > grid.n_bags else bags
    cut = f", cut to {counted(grid.sizes[-1], 'point')} to bound the cost" if grid.truncated else ""
    return f"On {bags}{cut}, held-out {metric} is {_shown(full)}."


def _on_size(losses: Mapping[int, Score], sufficient: int | None) -> str:
    if not losses:
        return "The bags are too small to cut, so no sufficient size can be measured."
    size = sufficient or max(losses)
    cost = f"cutting bags to {counted(size, 'point')} loses {_shown(losses[size])}"
    if sufficient:
        return f"The score has levelled off: {cost}, so embedding.max_points = {size} is enough."
    if _is_clear(losses[size]):
        return f"The score still rises with bag size: {cost}. Keep every point."
    return f"It is not certain that the score has levelled off: {cost}. Keep every point."


def _on_gains(from_bags: Score, from_points: Score | None) -> list[str]:
    measured = f"Going from half of the bags to all gains {_shown(from_bags)}"
    if from_points is None:
        verdict = "should help" if _is_clear(from_bags) else "bring no clear gain"
        return [f"{measured}.", f"More bags {verdict}. What more points would add is unknown."]

    if _is_clear(from_bags) and _is_clear(from_bags - from_points):
        verdict = "More bags should help more than more points."
    elif _is_clear(from_points) and _is_clear(from_points - from_bags):
        verdict = "More points in each bag should help more than more bags."
    elif _is_clear(from_bags) and _is_clear(from_points):
        verdict = "Both should help, about equally."
    elif _is_clear(from_bags) or _is_clear(from_points):
        clear, other = ("bags", "points") if _is_clear(from_bags) else ("points", "bags")
        verdict = f"More {clear} should help. More {other} may help as much, or not at all."
    else:
        verdict = "Neither gain is clear."
    return [
        f"{measured}, and from half of each bag's points to all {_shown(from_points)}.",
        verdict,
    ]
