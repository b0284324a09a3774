"""Turning learning curves into advice: how many points suffice, and what to collect next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distreg_dask.core.arrays import Array
from distreg_dask.core.metrics.curves import PairedScore
from distreg_dask.errors import counted

TOLERANCE = 0.01  # A loss of score up to this is taken not to matter.
FEW_BAGS = 16  # With fewer, a standard error is itself too uncertain to act on.

_CLEAR_ERRORS = 2.0  # A gain is called clear above this many standard errors.
_SMALLEST_PART = 8
_MAX_BAG_COUNTS, _MAX_SIZES = 4, 8


@dataclass(frozen=True)
class Advice:
    """The result of `Study.advise`: what more bags, or more points in each, would be worth.

    Every field is a JSON value, and is a key of ``distreg advise --json``.

    Attributes
    ----------
    sufficient_points : int or None
        The smallest bag size at which subsampling loses at most 0.01 of the score, with one
        standard error to spare. None if the score still rises with the size, or might.
    curve : list of dict
        One entry per measurement. ``bags`` is the number of bags in a fit, and ``points`` the most
        points in a bag. ``score`` is the held-out score, with the standard error ``se``. ``loss``
        is how far it lies below that of the largest size, with the paired error ``loss_se``.
    metric : str
        The name of the score, which is 0 for a constant prediction and 1 for a perfect one.
    sentences : list of str
        The conclusions in words.
    gains : dict
        Under ``bags`` and ``points``, the ``gain`` in score from half of them to all, and its
        paired ``se``. An entry is None if there are too few to halve.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import pandas as pd
    >>> from distreg_dask import Study
    >>> rng = np.random.default_rng(0)
    >>> y = np.repeat(rng.normal(size=200), 8)  # Each bag has 8 noisy measurements of its label.
    >>> frame = pd.DataFrame({"bag": np.arange(1600) // 8, "x": rng.normal(y, 2), "y": y})
    >>> with tempfile.TemporaryDirectory() as folder, Study(folder, workers=0) as study:
    ...     _ = study.add(frame, bag="bag", target="y")
    ...     advice = study.advise("mean")
    >>> advice.metric, advice.sufficient_points
    ('R²', None)
    >>> advice.sentences[-1]
    'More points in each bag should help more than more bags.'
    """

    sufficient_points: int | None
    curve: list[dict[str, Any]]
    metric: str
    sentences: list[str]
    gains: dict[str, dict[str, float] | None]


@dataclass(frozen=True)
class CurveGrid:
    """The numbers of bags and of points at which a sample of a study's labelled bags is scored.

    Attributes
    ----------
    n_bags, n_labelled : int
        The number of labelled bags in the sample, and in the study.
    parts : tuple of int
        The numbers of parts to split the sample into, increasing from 1. Each fit uses one part.
    sizes : tuple of int
        The sizes to subsample the bags to, increasing. The others are compared with the last.
    truncated : bool
        Whether some bags are larger than even the last size.
    """

    n_bags: int
    n_labelled: int
    parts: tuple[int, ...]
    sizes: tuple[int, ...]
    truncated: bool

    @classmethod
    def of(cls, sizes: Array, n_labelled: int, budget: int) -> CurveGrid:
        """Plan the grid for bags of these `sizes`, keeping at most `budget` points in all."""
        largest = longest = int(sizes.max())
        while largest > 1 and np.minimum(sizes, largest).sum() > budget:
            largest = 1 << (largest - 1).bit_length() - 1
        # A size that keeps nearly every point cannot lose much, so it would be called sufficient
        # for no reason. If the largest size is itself a subsample, the others must be far below it.
        limit = min(
            float(np.quantile(sizes, 0.75)) / 1.5, largest if largest == longest else largest / 4
        )
        smaller = [1 << power for power in range(int(limit).bit_length())][-_MAX_SIZES:]
        parts = [1 << power for power in range(1, _MAX_BAG_COUNTS)]
        parts = [count for count in parts if len(sizes) >= count * _SMALLEST_PART]
        return cls(len(sizes), n_labelled, (1, *parts), (*smaller, largest), largest < longest)


def make_advice(
    grid: CurveGrid,
    scores: Mapping[tuple[int, int], PairedScore],
    halved: PairedScore | None,
    metric: str,
) -> Advice:
    """Draw the advice from the `scores`, which are keyed by (number of parts, size).

    `halved` is the score with half of each bag's points, or None if no bag can be halved.
    """
    largest = grid.sizes[-1]
    full, curve = scores[1, largest], []
    for parts in reversed(grid.parts):
        for size in grid.sizes:
            score = scores[parts, size]
            loss = scores[parts, largest] - score
            cell = {"bags": grid.n_bags // parts, "points": size}
            curve.append(
                cell
                | {"score": score.value, "se": score.se, "loss": loss.value, "loss_se": loss.se}
            )

    sentences = [_describe_score(grid, full, metric)]
    if grid.n_bags < FEW_BAGS:
        sentences.append(f"That is too few to advise on: label at least {FEW_BAGS} bags.")
        return Advice(None, curve, metric, sentences, {"bags": None, "points": None})

    losses = {size: full - scores[1, size] for size in grid.sizes[:-1]}
    sufficient = None
    for size in reversed(losses):
        if losses[size].value + losses[size].se > TOLERANCE:
            break
        sufficient = size
    from_bags, from_points = full - scores[2, largest], None if halved is None else full - halved
    if full.value <= _CLEAR_ERRORS * full.se:
        # A curve that is flat at zero says nothing of the points that a working model would need.
        sufficient = None
        sentences.append(
            "That is not clearly better than a constant, so no bag size can be called sufficient."
        )
    else:
        sentences.append(_describe_size(losses, sufficient))
    sentences += _describe_gains(from_bags, from_points)
    if grid.n_labelled > grid.n_bags:
        sentences.append(
            "This holds for the sample. On all the bags, further bags are likely to gain less, "
            "and each may need more points."
        )
    gains = {"bags": _gain(from_bags), "points": _gain(from_points)}
    return Advice(sufficient, curve, metric, sentences, gains)


def _gain(score: PairedScore | None) -> dict[str, float] | None:
    return None if score is None else {"gain": score.value, "se": score.se}


def _format_score(score: PairedScore) -> str:
    return f"{round(score.value, 3) + 0.0:.3f} ± {score.se:.3f}"


def _is_clear(difference: PairedScore) -> bool:
    """Return whether a gain is both statistically clear and large enough to mention."""
    return difference.value > _CLEAR_ERRORS * difference.se and difference.value > TOLERANCE / 10


def _describe_score(grid: CurveGrid, full: PairedScore, metric: str) -> str:
    bags = counted(grid.n_labelled, "labelled bag")
    bags = f"{grid.n_bags:,} of the {bags}" if grid.n_labelled > grid.n_bags else bags
    cut = f", cut to {counted(grid.sizes[-1], 'point')} to bound the cost" if grid.truncated else ""
    return f"On {bags}{cut}, held-out {metric} is {_format_score(full)}."


def _describe_size(losses: Mapping[int, PairedScore], sufficient: int | None) -> str:
    if not losses:
        return "The bags are too small to cut, so no sufficient size can be measured."
    size = sufficient or max(losses)
    cost = f"cutting bags to {counted(size, 'point')} loses {_format_score(losses[size])}"
    if sufficient:
        return f"The score has levelled off: {cost}, so embedding.max_points = {size} is enough."
    if _is_clear(losses[size]):
        return f"The score still rises with bag size: {cost}. Keep every point."
    return f"It is not certain that the score has levelled off: {cost}. Keep every point."


def _describe_gains(from_bags: PairedScore, from_points: PairedScore | None) -> list[str]:
    measured = f"Going from half of the bags to all gains {_format_score(from_bags)}"
    if from_points is None:
        conclusion = "should help" if _is_clear(from_bags) else "bring no clear gain"
        return [f"{measured}.", f"More bags {conclusion}. What more points would add is unknown."]

    if _is_clear(from_bags) and _is_clear(from_bags - from_points):
        conclusion = "More bags should help more than more points."
    elif _is_clear(from_points) and _is_clear(from_points - from_bags):
        conclusion = "More points in each bag should help more than more bags."
    elif _is_clear(from_bags) and _is_clear(from_points):
        conclusion = "Both should help, about equally."
    elif _is_clear(from_bags) or _is_clear(from_points):
        clear, other = ("bags", "points") if _is_clear(from_bags) else ("points", "bags")
        conclusion = f"More {clear} should help. More {other} may help as much, or not at all."
    else:
        conclusion = "Neither gain is clear."
    return [
        f"{measured}, and from half of each bag's points to all {_format_score(from_points)}.",
        conclusion,
    ]
