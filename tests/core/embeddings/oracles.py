"""Slow reference implementations of the embeddings, which share no code with the package."""

from decimal import Decimal, localcontext

import numpy as np
from scipy.special import logsumexp

from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import Sample


def make_bags(arrays, weights=None):
    arrays = [np.asarray(array, float).reshape(len(array), -1) for array in arrays]
    return BagArray(
        np.concatenate(arrays),
        np.cumsum([0, *map(len, arrays)]),
        np.array([f"bag{index}" for index in range(len(arrays))], object),
        None if weights is None else np.concatenate(weights).astype(float),
    )


def sample_of(bags):
    points = bags.points[:: max(1, len(bags.points) // 2000)]
    return Sample(points, points.mean(0), points.var(0), np.zeros(bags.dim), np.ones(bags.dim))


def fit(embedding, bags, seed=0):
    return embedding.fit(sample_of(bags), np.random.default_rng(seed))


def embed(embedding, bags):
    return embedding.transform(bags, fit(embedding, bags))


def pairwise(left, right):
    left, right = np.asarray(left, float), np.asarray(right, float)
    return np.array([((row - right) ** 2).sum(axis=1) for row in left])


def mmd_squared(x, a, y, b, kernel, bandwidth):
    def product(s, u, t, v):
        distances = np.sqrt(pairwise(s, t)) / bandwidth
        values = np.exp(-distances if kernel == "laplace" else -(distances**2) / 2)
        return u @ values @ v / (u.sum() * v.sum())

    return product(x, a, x, a) + product(y, b, y, b) - 2 * product(x, a, y, b)


def cell_averages(values, weights, cells):
    """Average the quantile function over equal cells, from its piecewise linear integral."""
    order = np.argsort(values)
    shares = weights[order] / weights.sum()
    knots, integral = np.r_[0, shares.cumsum()], np.r_[0, (shares * values[order]).cumsum()]
    return np.diff(np.interp(np.linspace(0, 1, cells + 1), knots, integral)) * cells


def newton_potential(x, a, y, b, epsilon):
    """Compute the centred potential by dense Newton steps, with ε-scaling and a line search."""
    a, cost = a / a.sum(), pairwise(x, y) / 2

    def dual(g, stage):
        logits = np.log(b) + (g - cost) / stage
        norms = logsumexp(logits, axis=1)
        return b @ g - stage * a @ norms, np.exp(logits - norms[:, None])

    g = np.zeros(len(y))
    halvings = max(0, int(np.log2(np.ptp(cost) / epsilon)))
    for stage in epsilon * 2.0 ** np.arange(halvings, -1, -1):
        for _ in range(200):
            value, plan = dual(g, stage)
            hessian = np.diag(a @ plan) - plan.T @ (a[:, None] * plan) + np.outer(b, b)
            step = stage * np.linalg.solve(hessian, b - a @ plan)
            size = np.abs(step).max() / stage
            step /= max(1, size / 5)
            while dual(g + step, stage)[0] < value - 1e-13 * (1 + abs(value)):
                step /= 2
            g = g + step
            if size < (1e-7 if stage == epsilon else 1e-1):
                break
        else:
            raise AssertionError("the oracle cannot determine this potential")
    return g - b @ g


def decimal_potential(x, y, epsilon, start):
    """Compute the centred potential between two uniform measures, by Newton steps in 200 digits.

    The solution is unique, so `start` only saves steps.
    """
    with localcontext(prec=200):
        exact = np.vectorize(Decimal, otypes=[object])
        logits, u = exact(-pairwise(x, y) / (2 * epsilon)), exact(start / epsilon)
        for _ in range(50):
            plan = np.exp(logits + u)
            plan /= plan.sum(axis=1, keepdims=True)
            residual = Decimal(len(x)) / len(y) - plan.sum(axis=0)
            system = np.column_stack([np.diag(plan.sum(axis=0)) - plan.T @ plan + 1, residual])
            for j in range(len(y)):
                system[j] /= system[j, j]
                others = np.arange(len(y)) != j
                system[others] -= np.outer(system[others, j], system[j])
            u += system[:, -1]
            if np.abs(system[:, -1]).max() < 1e-12:
                return epsilon * (u - u.sum() / len(y)).astype(float)
    raise AssertionError("the start is far from the potential")
