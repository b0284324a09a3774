"""The solver and Sinkhorn beside stronger peers: ``python -m benchmarks.peers [PEER ...]``.

It needs ``pip install torch gpytorch pykeops ott-jax``, and a C++ compiler for KeOps. The systems
are those of `benchmarks.solver`, on every core, and the bags those of `benchmarks.embeddings`.
"""

import argparse
import sys
from functools import cache, partial

import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline

from benchmarks import embeddings
from benchmarks.instruments import Row, comparison, print_comparisons
from benchmarks.solver import BAGS, GAMMA, RESIDUAL, RIDGE, Fit, residual, timed
from distreg_dask.core.arrays import Array
from distreg_dask.core.embeddings import Sinkhorn

_LANDMARK_BAGS, _LANDMARKS = 100_000, 2048
_KEOPS_ROWS = 2000  # A pass of KeOps is timed on this many rows, and scaled up to all.


def gpytorch() -> list[Row]:
    """Time its conjugate gradients at the best of three ranks, and its dense Cholesky solve."""
    import torch
    from gpytorch import kernels, settings

    fit = Fit.of(BAGS, 3, tolerance=RESIDUAL)
    features, labels = (torch.tensor(each).float() for each in (fit.features, fit.labels))
    kernel = kernels.RBFKernel().initialize(lengthscale=(2 * GAMMA) ** -0.5)
    matrix = rbf_kernel(fit.features.astype(np.float32), gamma=GAMMA)

    def solve(rank: int | None) -> Array:
        with (
            torch.no_grad(),
            settings.max_cholesky_size(BAGS if rank is None else 0),
            settings.max_preconditioner_size(rank or 0),
            settings.cg_tolerance(RESIDUAL),
        ):
            shifted = kernel(features).evaluate_kernel().add_diagonal(torch.tensor(BAGS * RIDGE))
            return np.asarray(shifted.solve(labels[:, None])[:, 0], float)

    runs = {rank: timed(partial(solve, rank)) for rank in (15, 100, 400, None)}
    print({rank: round(seconds, 1) for rank, (seconds, _) in runs.items()}, file=sys.stderr)
    best = min((rank for rank in runs if rank), key=lambda rank: runs[rank][0])
    return [
        comparison(
            f"Gram and solve, {BAGS:,} × 512",
            fit.seconds,
            f"GPyTorch's {peer}, float32",
            runs[rank][0],
            f"residual {fit.solver['residual']:.0e}; "
            f"peer {residual(matrix, fit.labels, runs[rank][1]):.0e}",
        )
        for rank, peer in ((best, f"CG at rank {best}"), (None, "Cholesky"))
    ]


def keops() -> list[Row]:
    """Time one pass that stores no tile, which is all that KeOps does."""
    from pykeops.numpy import LazyTensor

    fit = Fit.of(BAGS, 1, tolerance=0.5, gram="recompute")
    features, vector = fit.features.astype(np.float32), fit.labels.astype(np.float32)[:, None]

    def multiply(rows: Array) -> Array:
        squared = LazyTensor(rows[:, None]).sqdist(LazyTensor(features[None]))
        return np.asarray((-GAMMA * squared).exp() @ vector)

    multiply(features[:10])  # This compiles it.
    seconds, product = timed(partial(multiply, features[:_KEOPS_ROWS]), 3)
    truth = rbf_kernel(fit.features[:_KEOPS_ROWS], fit.features, gamma=GAMMA) @ vector
    note = f"peer's relative error {np.linalg.norm(product - truth) / np.linalg.norm(truth):.0e}"
    work, ours = f"a pass with no stored tiles, {BAGS:,} × 512", fit.solver["pass_seconds"]
    return [comparison(work, np.median(ours), "KeOps", seconds * BAGS / _KEOPS_ROWS, note)]


def nystroem() -> list[Row]:
    """Time scikit-learn's features with its ridge regression, on as many landmarks."""
    fit, rows = Fit.of(_LANDMARK_BAGS, 1, landmarks=_LANDMARKS), []
    model = make_pipeline(
        Nystroem(gamma=GAMMA, n_components=_LANDMARKS, random_state=0),
        Ridge(_LANDMARK_BAGS * RIDGE, fit_intercept=False, copy_X=False),
    )
    for dtype in ("float32", "float64"):
        seconds, _ = timed(partial(model.fit, fit.features.astype(dtype), fit.labels.astype(dtype)))
        both = fit.predicted, model.predict(fit.fresh.astype(dtype))
        ours, theirs = (fit.error(each, fit.fresh_labels) for each in both)
        work = f"{_LANDMARKS:,} landmarks, {_LANDMARK_BAGS:,} × 512"
        note = f"RMSE {ours:.4f} sd; peer {theirs:.4f}"
        rows.append(comparison(work, fit.seconds, f"Nystroem and Ridge, {dtype}", seconds, note))
    return rows


def ott() -> list[Row]:
    """Time its compiled and batched Sinkhorn, in the fastest setting that is accurate enough."""
    return [_ott(dim) for dim in (2, 16)]


def _ott(dim: int) -> Row:
    import jax
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear
    from ott.solvers.linear.acceleration import Momentum

    embedding = Sinkhorn(epsilon=0.01 * dim, n_reference=128)
    bags, state = embeddings.workload(embedding, 64, dim, False)
    bags, reference, shares = bags[:4], state["reference"], state["reference_weights"]
    stack = bags.points.reshape(len(bags), -1, dim)

    @cache
    def compiled(threshold: float, accelerated: bool) -> object:
        def potential(points: jax.Array) -> jax.Array:
            costs = ((points[:, None] - reference.astype(points.dtype)) ** 2).sum(axis=2) / 2
            options = {"momentum": Momentum(start=20)} if accelerated else {}
            options |= {"threshold": threshold, "max_iterations": 10_000, "lse_mode": False}
            geometry = Geometry(costs, epsilon=0.01 * dim)
            return linear.solve(geometry, b=shares.astype(points.dtype), **options).g

        return jax.jit(jax.vmap(potential))

    def run(dtype: str, *setting: object) -> Array:
        with jax.enable_x64(dtype == "float64"):
            potentials = np.asarray(compiled(*setting)(stack.astype(dtype)), float)
        potentials = potentials - 0.01 * dim * np.log(shares)
        return np.sqrt(shares) * (potentials - (potentials @ shares)[:, None])

    truth, accurate = run("float64", 1e-11, False), {}
    for dtype in ("float32", "float64"):
        for accelerated in (False, True):
            for threshold in (1e-3, 1e-4, 1e-5, 1e-6):
                work = partial(run, dtype, threshold, accelerated)
                error = np.linalg.norm(work() - truth, axis=1).max()
                if error < embeddings.SINKHORN_ACCURACY:
                    name = f"ott-jax, {dtype}{', with momentum' * accelerated}"
                    accurate[name] = embeddings.least_cpu_time(work, 3)[0], error
                    break
    seconds, ours = embeddings.least_cpu_time(partial(embedding.transform, bags, state), 10)
    peer = min(accurate, key=accurate.__getitem__)
    note = f"error {np.linalg.norm(ours - truth, axis=1).max():.0e}; peer {accurate[peer][1]:.0e}"
    work_name = f"sinkhorn, d={dim}, 128 reference points, ε=1%"
    return comparison(work_name, seconds / len(bags), peer, accurate[peer][0] / len(bags), note)


def main() -> None:
    """Print the rows of the peers that are named, or of all."""
    peers = {peer.__name__: peer for peer in (gpytorch, keops, nystroem, ott)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peers", nargs="*", choices=[[], *peers], default=[])
    for name in parser.parse_args().peers or peers:
        print_comparisons(peers[name]())


if __name__ == "__main__":
    main()
