"""A 20,000-bag fit beside scikit-learn and himalaya: ``python -m benchmarks.solver``.

All sides solve the same Gaussian system on the same 512 features, at λ = 1e-5, on every core.
distreg works through a running Dask cluster and writes its checkpoints; the peers are handed the
features in memory. Each side's predictions for fresh bags are compared with the float64 solve.
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from himalaya.kernel_ridge import solve_kernel_ridge_conjugate_gradient
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.instruments import Row, comparison, print_comparisons
from distreg_dask import SlicedWasserstein, Study
from distreg_dask.core.arrays import Array
from distreg_dask.core.simulate import modes
from distreg_dask.runtime.cluster import connect
from distreg_dask.runtime.memory import cores

BAGS, POINTS, DIM, MAX_MODES = 20_000, 100, 16, 5
RIDGE, RESIDUAL, LENGTH_SCALE = 1e-5, 1e-4, 1.0
GAMMA = LENGTH_SCALE**-2
EMBEDDING = SlicedWasserstein(n_directions=32, n_quantiles=16)
SETTINGS = {"kernel": "gaussian", "length_scale": LENGTH_SCALE, "ridge": RIDGE}
RUNS, FRESH = 5, 2000


@dataclass(frozen=True, eq=False)
class Fit:
    """What distreg did with some simulated bags, and all that a peer needs to do the same.

    Attributes
    ----------
    features, labels : of the training bags. All labels and predictions are less the labels' mean
    fresh, fresh_labels, predicted : the same for fresh bags, and distreg's predictions for them
    seconds, whole_seconds : the median times of the Gram matrix with the solve, and of the fit
    solver : the solver's report of the last run
    """

    features: Array
    labels: Array
    fresh: Array
    fresh_labels: Array
    predicted: Array
    seconds: float
    whole_seconds: float
    solver: Row

    @classmethod
    def of(cls, count: int, runs: int, **settings: Any) -> "Fit":
        """Fit `count` bags several times, after a smaller fit that loads the compiled loops."""
        fresh, fresh_labels = modes(np.arange(count, count + FRESH), POINTS, DIM, MAX_MODES)
        labels, times = modes(np.arange(count), POINTS, DIM, MAX_MODES)[1], []
        with tempfile.TemporaryDirectory() as folder, connect(cores(), None, None) as client:
            for size in (9000, *[count] * runs):
                shutil.rmtree(path := Path(folder, "study"), ignore_errors=True)
                study = Study(path, client=client)
                study.simulate("modes", size, POINTS, DIM, MAX_MODES)
                whole, result = timed(partial(study.fit, EMBEDDING, **SETTINGS, **settings))
                times.append([result.seconds["gram"] + result.seconds["solve"], whole])
            predicted = study.predict(fresh)["y"].to_numpy()
            study.add(replace(fresh, ids=fresh.ids + "-fresh"))
            features, new = np.split(study.embeddings().compute(), [count])
        mean, medians = labels.mean(), np.median(times[1:], axis=0)
        centre = features.mean(axis=0)
        sides = features - centre, labels - mean, new - centre, fresh_labels - mean
        return cls(*sides, predicted - mean, *medians, result.solver)

    def error(self, predicted: Array, truth: Array) -> float:
        """Return the root mean square difference of two predictions, in the labels' deviations."""
        return float(np.sqrt(np.mean((predicted - truth) ** 2)) / self.labels.std())


def timed(work: Callable[[], Any], runs: int = 1) -> tuple[float, Any]:
    """Return the median seconds that some runs of `work` take, and the last one's result."""
    times = []
    for _ in range(runs):
        result, start = None, time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def residual(matrix: Array, labels: Array, coefficients: Array) -> float:
    """Return the relative residual of some coefficients, summed in float64."""
    fitted = np.concatenate([rows @ coefficients for rows in np.array_split(matrix, 100)])
    gap = labels - fitted - len(labels) * RIDGE * coefficients
    return float(np.linalg.norm(gap) / np.linalg.norm(labels))


def measure(count: int = BAGS) -> list[Row]:
    """Return one row per comparison. Each time is the median of five runs."""
    fit = Fit.of(count, RUNS, tolerance=RESIDUAL)
    dense = KernelRidge(alpha=count * RIDGE, kernel="rbf", gamma=GAMMA)
    dense_seconds, _ = timed(partial(dense.fit, fit.features, fit.labels), RUNS)
    truth = dense.predict(fit.fresh)

    singles = fit.features.astype(np.float32)
    forming, matrix = timed(partial(rbf_kernel, singles, gamma=GAMMA), RUNS)
    steps = _himalayas_steps(matrix, fit.labels)
    solving, coefficients = timed(partial(_himalaya, matrix, fit.labels, steps), RUNS)
    theirs = rbf_kernel(fit.fresh, fit.features, gamma=GAMMA) @ coefficients

    def accuracy(predicted: Array, residual: float) -> str:
        return f"residual {residual:.0e}, error {fit.error(predicted, truth):.0e} sd"

    ours_note = accuracy(fit.predicted, fit.solver["residual"])
    theirs_note = accuracy(theirs, residual(matrix, fit.labels, coefficients))
    work, peer = f"Gram and solve, {count:,} × 512", "float64 KernelRidge"
    return [
        comparison(work, fit.seconds, peer, dense_seconds, ours_note),
        comparison(
            work,
            fit.seconds,
            "himalaya's CG",
            forming + solving,
            f"peer: {steps} iterations, {theirs_note}",
        ),
        comparison("the whole fit, embedding included", fit.whole_seconds, peer, dense_seconds),
    ]


def _himalaya(matrix: Array, labels: Array, steps: int) -> Array:
    right, alpha = labels.astype(np.float32)[:, None], len(labels) * RIDGE
    solved = solve_kernel_ridge_conjugate_gradient(
        matrix, right, alpha=alpha, max_iter=steps, tol=None
    )
    return np.asarray(solved[:, 0], float)


def _himalayas_steps(matrix: Array, labels: Array) -> int:
    """Return the last count of iterations at which himalaya's residual is above `RESIDUAL`.

    himalaya stops on a count of steps, not on its residual, so it is run with more and more steps,
    beginning with as many as SciPy's CG needs.
    """
    alpha, needed = len(labels) * RIDGE, []
    shifted = LinearOperator(matrix.shape, lambda v: matrix @ v + alpha * v, dtype=np.float32)
    right = labels.astype(np.float32)
    cg(shifted, right, rtol=RESIDUAL, maxiter=2000, callback=lambda _: needed.append(None))
    runs: list[tuple[int, float]] = []
    while True:
        steps = round(len(needed) * 1.2 ** len(runs))
        gap = residual(matrix, labels, _himalaya(matrix, labels, steps))
        print(f"himalaya: {steps} iterations, residual {gap:.1e}", file=sys.stderr)
        if runs and not RESIDUAL < gap < 0.9 * runs[-1][1]:  # It got there, or has stalled.
            return runs[-1][0]
        runs.append((steps, gap))


if __name__ == "__main__":
    print_comparisons(measure())
