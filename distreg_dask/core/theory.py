"""How many points a bag needs, by Bachoc, Béthune, González-Sanz and Loubes (arXiv:2308.14335).

Write f_n for the fit on the true distributions, and f_{n,N} for the fit on n bags of N points.
Every formula holds up to an unknown constant: it gives growth, never a number of points.

The results assume the Gaussian outer kernel, no intercept, compact support, independent points,
a nearly unbiased embedding, and bounded E‖f_n‖² and E max Y². They do not cover the Laplace kernel.

A problem is described by its effective dimension ``b > 1`` and its smoothness ``1 < c ≤ 2``.
"""

import math

from distreg_dask.errors import InputError


def sampling_bound(n_bags: float, n_points: float, ridge: float, magnitude: float = 1.0) -> float:
    """A bound on the root mean square of ‖f_n − f_{n,N}‖ in the outer RKHS.

    With M = `magnitude` = max|Y| + ‖f_n‖ it is::

        M/(λN) + M/(λ√(nN)) + (M/(λn) + M/(λ²n√N)) / (1 + √(N/n))

    which is O(1/(λ√(nN))) when 1/λ = O(√N) and n = O(N).
    """
    _check_positive(n_bags=n_bags, n_points=n_points, ridge=ridge)
    bias = 1 / n_points
    noise = 1 / math.sqrt(n_bags * n_points)
    interaction = (1 + 1 / (ridge * math.sqrt(n_points))) / n_bags
    return magnitude / ridge * (bias + noise + interaction / (1 + math.sqrt(n_points / n_bags)))


def earlier_bound(n_points: float, ridge: float, magnitude: float = 1.0) -> float:
    """M/(λ√N), the bound of earlier work, which more bags do not improve."""
    _check_positive(n_points=n_points, ridge=ridge)
    return magnitude / (ridge * math.sqrt(n_points))


def minimax_rate(n_bags: float, b: float, c: float) -> float:
    """n^(−bc/(2(bc+1))), the best error that any method reaches on the true distributions."""
    return math.pow(minimax_ridge(n_bags, b, c), c / 2)


def minimax_ridge(n_bags: float, b: float, c: float) -> float:
    """λ = n^(−b/(bc+1)), the ridge that reaches `minimax_rate`."""
    _check_positive(n_bags=n_bags)
    _check_problem(b, c)
    return math.pow(n_bags, -b / (b * c + 1))


def sufficient_exponent(b: float, c: float) -> float:
    """The exponent a for which bags of N = n^a points reach `minimax_rate`."""
    _check_problem(b, c)
    if b * (1 - c / 2) <= 3 / 4:
        return max(b + b * c / 2, 2 * b - 1, 4 * b - b * c - 2) / (b * c + 1)
    return max(b + b * c / 2, 2 * b - 1 / 2) / (b * c + 1)


def earlier_exponent(b: float, c: float) -> float:
    """b(c+1)/(bc+1), the exponent that the analysis of Szabó et al. (2016) needs."""
    _check_problem(b, c)
    return b * (c + 1) / (b * c + 1)


def _check_problem(b: float, c: float) -> None:
    if not 1 < b < math.inf:
        raise InputError(f"The effective dimension b must be finite and above 1, not {b}.")
    if not 1 < c <= 2:
        raise InputError(f"The smoothness c must be above 1 and at most 2, not {c}.")


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise InputError(f"{name} must be positive, not {value}.")
