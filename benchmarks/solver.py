"""A 20,000-bag fit beside scikit-learn and himalaya: ``python -m benchmarks.solver``.

All sides solve the same Gaussian system on the same 512 features, at λ = 1e-5, on every core.
distreg works through a running Dask cluster and writes its checkpoints; the peers are handed the
features in memory. Each side's predictions for fresh bags are compared with the float64 solve.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from himalaya.kernel_ridge import solve_kernel_ridge_conjugate_gradient
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel

from benchmarks.instruments import Row, comparison, print_comparisons
from distreg_dask import SlicedWasserstein, Study
from distreg_dask.core.simulate import modes
from distreg_dask.runtime.cluster import connect
from distreg_dask.runtime.memory import cores

BAGS, POINTS, DIM, MAX_MODES = 20_000, 100, 16, 5
RIDGE, RESIDUAL, LENGTH_SCALE = 1e-5, 1e-4, 1.0
EMBEDDING = SlicedWasserstein(n_directions=32, n_quantiles=16)
SETTINGS = {
    "kernel": "gaussian",
    "length_scale": LENGTH_SCALE,
    "ridge": RIDGE,
    "tolerance": RESIDUAL,
}


def measure(count: int = BAGS) -> list[Row]:
    """Return one row per comparison."""
    fresh, _ = modes(np.arange(count, count + 500), POINTS, DIM, MAX_MODES)
    labels = modes(np.arange(count), POINTS, DIM, MAX_MODES)[1]
    with tempfile.TemporaryDirectory() as folder, connect(cores(), None, None) as client:
        for name, size in (("warm-up", 5000), ("timed", count)):  # Loads the compiled loops.
            study = Study(Path(folder, name), client=client)
            study.simulate("modes", size, POINTS, DIM, MAX_MODES)
            start = time.perf_counter()
            result = study.fit(EMBEDDING, **SETTINGS)
            whole = time.perf_counter() - start
        ours = study.predict(fresh)["y"].to_numpy()
        study.add(replace(fresh, ids=fresh.ids + "-fresh"))
        features, new = np.split(study.embeddings().compute(), [count])

    centred, gamma = labels - labels.mean(), LENGTH_SCALE**-2
    start = time.perf_counter()
    dense = KernelRidge(alpha=count * RIDGE, kernel="rbf", gamma=gamma).fit(features, centred)
    dense_seconds = time.perf_counter() - start
    truth = dense.predict(new)

    start = time.perf_counter()
    matrix = rbf_kernel((features - features.mean(axis=0)).astype(np.float32), gamma=gamma)
    forming = time.perf_counter() - start
    coefficients, residual, steps, solving = _himalaya(matrix, centred)
    theirs = rbf_kernel(new, features, gamma=gamma) @ coefficients

    def accuracy(predicted: np.ndarray, residual: float) -> str:
        error = np.sqrt(np.mean((predicted - truth) ** 2)) / labels.std()
        return f"residual {residual:.0e}, error {error:.0e} sd"

    ours_note = accuracy(ours - labels.mean(), result.solver["residual"])
    theirs_note = f"peer: {steps} iterations, {accuracy(theirs, residual)}"
    work, seconds = (
        f"Gram and solve, {count:,} × 512",
        result.seconds["gram"] + result.seconds["solve"],
    )
    return [
        comparison(work, seconds, "float64 KernelRidge", dense_seconds, ours_note),
        comparison(work, seconds, "himalaya's CG", forming + solving, theirs_note),
        comparison(
            "the whole fit, embedding included", whole, "float64 KernelRidge", dense_seconds
        ),
    ]


def _himalaya(matrix: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float, int, float]:
    """Time himalaya's CG, and return its coefficients, residual, iterations and seconds.

    himalaya stops on a count of steps, not on its residual, so it is run with more and more steps,
    beginning with as many as SciPy's CG needs. Only one run is timed: the last whose residual is
    still above `RESIDUAL`.
    """
    right, alpha, needed = labels.astype(np.float32), len(labels) * RIDGE, []
    shifted = LinearOperator(matrix.shape, lambda v: matrix @ v + alpha * v, dtype=np.float32)
    cg(shifted, right, rtol=RESIDUAL, maxiter=2000, callback=lambda _: needed.append(None))
    runs: list[tuple[np.ndarray, float, int, float]] = []
    while True:
        steps, start = round(len(needed) * 1.2 ** len(runs)), time.perf_counter()
        coefficients = solve_kernel_ridge_conjugate_gradient(
            matrix, right[:, None], alpha=alpha, max_iter=steps, tol=None
        )[:, 0].astype(float)
        seconds = time.perf_counter() - start
        fitted = np.concatenate([rows @ coefficients for rows in np.array_split(matrix, 100)])
        gap = np.linalg.norm(labels - fitted - alpha * coefficients) / np.linalg.norm(labels)
        print(f"himalaya: {steps} iterations, residual {gap:.1e}, {seconds:.1f} s", file=sys.stderr)
        if runs and not RESIDUAL < gap < 0.9 * runs[-1][1]:  # It got there, or has stalled.
            return runs[-1]
        runs.append((coefficients, float(gap), steps, seconds))


if __name__ == "__main__":
    print_comparisons(measure())
