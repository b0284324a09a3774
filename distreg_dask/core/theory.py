"""How many points a bag needs, by Bachoc, Béthune, González-Sanz and Loubes (arXiv:2308.14335).

Write f_n for the fit on the true distributions, and f_{n,N} for the fit on n bags of N points.
Every formula holds up to an unknown constant, so it gives a rate and never a number of points.

The results assume the Gaussian outer kernel, no intercept, compact support, independent points,
a nearly unbiased embedding, and bounded E‖f_n‖² and E max Y². They do not cover the Laplace kernel.

A problem is described by its effective dimension ``b > 1`` and its smoothness ``1 < c ≤ 2``.
"""

import math

from distreg_dask.errors import InputError


def sampling_bound(n_bags: float, n_points: float, ridge: float, magnitude: float = 1.0) -> float:
    """Bound the distance between the fit on samples and the fit on the true distributions.

    The distance is the root mean square of ‖f_n − f_{n,N}‖ in the outer RKHS, and the bound is::

        M/(λN) + M/(λ√(nN)) + (M/(λn) + M/(λ²n√N)) / (1 + √(N/n))

    which is O(1/(λ√(nN))) when 1/λ = O(√N) and n = O(N).

    Parameters
    ----------
    n_bags : float
        n, the number of bags.
    n_points : float
        N, the number of points in each bag.
    ridge : float
        λ, as in K + nλI.
    magnitude : float, default 1.0
        M = max|Y| + ‖f_n‖.

    Returns
    -------
    float
        The bound, with its unknown constant set to 1.

    Examples
    --------
    >>> from distreg_dask import theory
    >>> round(theory.sampling_bound(n_bags=100, n_points=10_000, ridge=0.1), 3)
    0.021
    """
    _check_positive(n_bags=n_bags, n_points=n_points, ridge=ridge)
    bias = 1 / n_points
    noise = 1 / math.sqrt(n_bags * n_points)
    interaction = (1 + 1 / (ridge * math.sqrt(n_points))) / n_bags
    return magnitude / ridge * (bias + noise + interaction / (1 + math.sqrt(n_points / n_bags)))


def earlier_bound(n_points: float, ridge: float, magnitude: float = 1.0) -> float:
    """Return M/(λ√N), which earlier work gave for the distance in `sampling_bound`.

    Unlike `sampling_bound`, it does not fall as bags are added.

    Parameters
    ----------
    n_points : float
        N, the number of points in each bag.
    ridge : float
        λ, as in K + nλI.
    magnitude : float, default 1.0
        M = max|Y| + ‖f_n‖.

    Returns
    -------
    float
        The bound, with its unknown constant set to 1.

    Examples
    --------
    >>> from distreg_dask import theory
    >>> theory.earlier_bound(n_points=10_000, ridge=0.1)
    0.1
    """
    _check_positive(n_points=n_points, ridge=ridge)
    return magnitude / (ridge * math.sqrt(n_points))


def minimax_rate(n_bags: float, b: float, c: float) -> float:
    """Return the lowest error that any method can guarantee, given the true distributions.

    Parameters
    ----------
    n_bags : float
        n, the number of bags.
    b : float
        The effective dimension, above 1.
    c : float
        The smoothness of the regression function, above 1 and at most 2.

    Returns
    -------
    float
        n^(−bc/(2(bc+1))).

    Examples
    --------
    >>> from distreg_dask import theory
    >>> round(theory.minimax_rate(n_bags=100_000, b=2, c=2), 6)
    0.01
    """
    return math.pow(minimax_ridge(n_bags, b, c), c / 2)


def minimax_ridge(n_bags: float, b: float, c: float) -> float:
    """Return the ridge at which kernel ridge regression reaches `minimax_rate`.

    Parameters
    ----------
    n_bags : float
        n, the number of bags.
    b : float
        The effective dimension, above 1.
    c : float
        The smoothness of the regression function, above 1 and at most 2.

    Returns
    -------
    float
        λ = n^(−b/(bc+1)).

    Examples
    --------
    >>> from distreg_dask import theory
    >>> round(theory.minimax_ridge(n_bags=32, b=2, c=2), 6)
    0.25
    """
    _check_positive(n_bags=n_bags)
    _check_problem(b, c)
    return math.pow(n_bags, -b / (b * c + 1))


def sufficient_exponent(b: float, c: float) -> float:
    """Return the exponent a for which n bags of N = n^a points reach `minimax_rate`.

    Parameters
    ----------
    b : float
        The effective dimension, above 1.
    c : float
        The smoothness of the regression function, above 1 and at most 2.

    Returns
    -------
    float
        The exponent, which is always below `earlier_exponent`.

    Examples
    --------
    >>> from distreg_dask import theory
    >>> theory.sufficient_exponent(b=2, c=2)
    0.8
    """
    _check_problem(b, c)
    if b * (1 - c / 2) <= 3 / 4:
        return max(b + b * c / 2, 2 * b - 1, 4 * b - b * c - 2) / (b * c + 1)
    return max(b + b * c / 2, 2 * b - 1 / 2) / (b * c + 1)


def earlier_exponent(b: float, c: float) -> float:
    """Return the exponent a in N = n^a that the analysis of Szabó et al. (2016) needs.

    Parameters
    ----------
    b : float
        The effective dimension, above 1.
    c : float
        The smoothness of the regression function, above 1 and at most 2.

    Returns
    -------
    float
        b(c+1)/(bc+1).

    Examples
    --------
    >>> from distreg_dask import theory
    >>> theory.earlier_exponent(b=2, c=2)
    1.2
    """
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
