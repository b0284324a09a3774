"""The embeddings beside what a user would otherwise write: ``python -m benchmarks.embeddings``.

Both sides run on one thread and are timed in process CPU time, per bag of 1,000 points. Each
row's accuracy is checked first, and its note gives the errors.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import ot
from scipy.spatial.distance import cdist, pdist
from sklearn.kernel_approximation import RBFSampler
from threadpoolctl import threadpool_limits

from benchmarks.instruments import Row, comparison, print_comparisons
from distreg_dask.core.arrays import Array
from distreg_dask.core.bags import BagArray
from distreg_dask.core.embeddings import (
    Embedding,
    MeanEmbedding,
    Sample,
    Sinkhorn,
    SlicedWasserstein,
    State,
)
from distreg_dask.core.hilbert import L1Coordinates

POINTS = 1000
SLICED_ACCURACY = 1e-2  # Relative to SW₂ along the same directions.
SINKHORN_ACCURACY = 1e-4  # In L²(U).


def measure() -> list[Row]:
    """Return one row per comparison, with times in seconds per bag."""
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        return [
            _sliced(weighted=False),
            _sliced(weighted=True),
            _l1_tile(),
            _mean(),
            *_sinkhorn(2, ["ot.sinkhorn"]),
            *_sinkhorn(16, ["ot.sinkhorn", "POT log-domain", "ot.solve_batch"]),
        ]


def workload(embedding: Embedding, count: int, dim: int, weighted: bool) -> tuple[BagArray, State]:
    """Draw Gaussian bags of differing means and spreads, and fit the embedding to them."""
    rng = np.random.default_rng(0)
    stack = rng.normal(size=(count, POINTS, dim)) * rng.uniform(0.7, 1.3, (count, 1, dim))
    points = (stack + rng.normal(0, 0.3, (count, 1, dim))).reshape(-1, dim)
    points = (points - points.mean(axis=0)) / points.std(axis=0)
    weights = rng.uniform(0.5, 2, len(points)) if weighted else None
    ids = np.arange(count).astype(str).astype(object)
    zeros, ones = np.zeros(dim), np.ones(dim)
    sample = Sample(rng.choice(points, 2048, replace=False), zeros, ones, zeros, ones)
    return BagArray(points, POINTS * np.arange(count + 1), ids, weights), embedding.fit(sample, rng)


def least_cpu_time(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Run `work` several times, and return the least CPU time and the last result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return min(times), result


def _row(work: str, peer: str, times: tuple[float, float], count: int, note: str) -> Row:
    peer_seconds, seconds = times
    return comparison(work, seconds / count, peer, peer_seconds / count, note)


def _require(condition: bool, note: str) -> str:
    if not condition:
        raise AssertionError(f"The two sides are not equally accurate: {note}")
    return note


def _sliced(weighted: bool) -> Row:
    embedding = SlicedWasserstein(n_directions=64, n_quantiles=64)
    bags, state = workload(embedding, 64, 16, weighted)
    levels = (np.arange(64) + 0.5) / 64
    weights = bags.point_weights().reshape(len(bags), POINTS)

    def loop() -> Array:
        rows = []
        for points, own in zip(bags, weights, strict=True):
            options: Row = {"weights": own, "method": "inverted_cdf"} if weighted else {}
            rows.append(np.quantile(points @ state["directions"].T, levels, axis=0, **options).T)
        return np.reshape(rows, (len(bags), -1)) / 64

    peer_seconds, theirs = least_cpu_time(loop, 3)
    seconds, ours = least_cpu_time(partial(embedding.transform, bags, state), 10)
    some = bags[:6]
    truth = [
        ot.sliced_wasserstein_distance(
            some[i],
            some[j],
            weights[i] / weights[i].sum(),
            weights[j] / weights[j].sum(),
            projections=state["directions"].T,
        )
        for i, j in zip(*np.triu_indices(len(some), 1), strict=True)
    ]
    error, peer_error = (np.abs(pdist(side[:6]) / truth - 1).mean() for side in (ours, theirs))
    # Cell averages and midpoint quantiles are two discretisations of SW₂, on the same grid.
    note = f"SW₂ off by {error:.2%}; peer {peer_error:.2%}"
    _require(max(error, peer_error) < SLICED_ACCURACY, note)
    work = f"sliced, d=16, 64×64, {'weighted' if weighted else 'unweighted'}"
    return _row(work, "np.quantile loop", (peer_seconds, seconds), len(bags), note)


def _l1_tile() -> Row:
    """Time one tile of L¹ distances as a whole, and not per bag."""
    rows, columns = np.random.default_rng(0).normal(size=(2, 2048, 256)).astype(np.float32)
    peer_seconds, theirs = least_cpu_time(partial(cdist, rows, columns, "cityblock"), 2)
    tile = partial(L1Coordinates(rows).squared_distances, L1Coordinates(columns), np.float32)
    seconds, ours = least_cpu_time(tile, 5)
    error = np.abs(ours / theirs - 1).max()
    note = _require(error < 1e-5, f"relative error {error:.0e}")
    work = "a float32 tile of L¹ distances, 2,048² × 256"
    return comparison(work, seconds, "SciPy's cdist, float64", peer_seconds, note)


def _mean() -> Row:
    embedding = MeanEmbedding(n_features=1024)
    bags, state = workload(embedding, 64, 16, False)
    gamma = 0.5 / state["bandwidth"].item() ** 2
    singles = [points.astype(np.float32) for points in bags]
    sampler = RBFSampler(gamma=gamma, n_components=1024, random_state=0).fit(singles[0])

    peer_seconds, theirs = least_cpu_time(
        lambda: [sampler.transform(x).mean(axis=0) for x in singles], 3
    )
    seconds, ours = least_cpu_time(partial(embedding.transform, bags, state), 10)
    some = bags[:6]
    products = np.array(
        [[np.exp(-gamma * cdist(x, y, "sqeuclidean")).mean() for y in some] for x in some]
    )
    truth = (products.diagonal()[:, None] + products.diagonal() - 2 * products) ** 0.5
    truth = truth[np.triu_indices(len(some), 1)]
    error, peer_error = (np.abs(pdist(side[:6]) / truth - 1).mean() for side in (ours, theirs))
    note = _require(error < 1.2 * peer_error, f"MMD off by {error:.2%}; peer {peer_error:.2%}")
    times = peer_seconds, seconds
    return _row("mean, d=16, 1,024 features", "RBFSampler, float32", times, len(bags), note)


def _pot(peer: str, costs: Array, shares: Array, epsilon: float, threshold: float) -> Array:
    """Embed bags from their (n, N, m) costs with one of POT's solvers."""
    weights = np.full(POINTS, 1 / POINTS)
    if peer == "ot.solve_batch":
        sides = np.tile(weights, (len(costs), 1)), np.tile(shares, (len(costs), 1))
        result = ot.solve_batch(
            costs, reg=epsilon, a=sides[0], b=sides[1], max_iter=10**5, tol=threshold
        )
        scalings = result.potentials[1]
    else:
        method = "sinkhorn" if peer == "ot.sinkhorn" else "sinkhorn_log"
        solve = partial(ot.sinkhorn, method=method, numItermax=10**5, stopThr=threshold, log=True)
        scalings = np.log([solve(weights, shares, cost, epsilon)[1]["v"] for cost in costs])
    potentials = epsilon * (scalings - np.log(shares))
    vectors: Array = np.sqrt(shares) * (potentials - (potentials @ shares)[:, None])
    return vectors


def _sinkhorn(dim: int, peers: list[str]) -> list[Row]:
    """Compare with each peer, at the loosest power-of-ten threshold that is accurate enough."""
    epsilon = 0.01 * dim
    embedding = Sinkhorn(epsilon=epsilon, n_reference=128)
    bags, state = workload(embedding, 64, dim, False)
    bags, shares = bags[:4], state["reference_weights"]

    def run(peer: str, threshold: float) -> Array:
        costs = np.array([ot.dist(points, state["reference"]) / 2 for points in bags])
        return _pot(peer, costs, shares, epsilon, threshold)

    truth = run("ot.sinkhorn", 1e-11)
    seconds, ours = least_cpu_time(partial(embedding.transform, bags, state), 10)
    error = np.linalg.norm(ours - truth, axis=1).max()
    rows, exponent = [], 4
    for peer in peers:
        while True:
            repeats = 3 if peer == "ot.sinkhorn" else 1
            peer_seconds, theirs = least_cpu_time(partial(run, peer, 10.0**-exponent), repeats)
            peer_error = np.linalg.norm(theirs - truth, axis=1).max()
            if peer_error < SINKHORN_ACCURACY or exponent == 9:
                break
            exponent += 1
        note = f"error {error:.0e}; peer {peer_error:.0e} at threshold 1e-{exponent}"
        _require(max(error, peer_error) < SINKHORN_ACCURACY, note)
        work = f"sinkhorn, d={dim}, 128 reference points, ε=1%"
        rows.append(_row(work, peer, (peer_seconds, seconds), len(bags), note))
    return rows


if __name__ == "__main__":
    print_comparisons(measure())
