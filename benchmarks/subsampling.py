"""What `max_points = "auto"` saves in embedding time, and costs in explained variance.

    python -m benchmarks.subsampling [--bags 1000] [--points 20000] [--fresh 5000] [--embedding E]

The task is mode counting at d = 2 and C = 10. One study is fitted on whole bags and then on
subsamples, and both models predict the same fresh bags. The advice is timed apart.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from distreg_dask import Study
from distreg_dask.core import simulate
from distreg_dask.core.arrays import Array, batches
from distreg_dask.core.labels import Labels
from distreg_dask.core.metrics.curves import PairedScore, explained_share

DIM, MAX_MODES = 2, 10
BATCH_POINTS = 10_000_000


def fresh_scores(study: Study, models: list[int], count: int, points: int) -> list[PairedScore]:
    """Return each model's explained variance on the same new bags."""
    labels, predicted = [], []
    for run in batches(np.full(count, points), BATCH_POINTS):
        bags, actual = simulate.modes(
            np.arange(run.start, run.stop), points, DIM, MAX_MODES, seed=1
        )
        frames = [study.predict(bags, model=model).set_index("bag") for model in models]
        predicted.append([frame.loc[bags.ids, "y"].to_numpy() for frame in frames])
        labels.append(actual)
    return [explained_variance(np.concatenate(labels), row) for row in np.hstack(predicted)]


def explained_variance(actual: Array, predicted: Array) -> PairedScore:
    """Return R² once the mean error is removed."""
    unbiased = predicted + np.mean(actual - predicted)
    return explained_share(Labels.of({"y": actual}, "regress"), unbiased[:, None])


def warm_up(folder: Path, embedding: str) -> None:
    """Load every compiled loop, so that neither fit pays for that."""
    with Study(folder, workers=0) as study:
        study.simulate("modes", 40, 2048, DIM, MAX_MODES)
        study.fit(embedding, max_points=1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bags", type=int, default=1000)
    parser.add_argument("--points", type=int, default=20_000)
    parser.add_argument("--fresh", type=int, default=5000, help="bags to score on")
    parser.add_argument("--embedding", default="auto")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="distreg-subsampling-") as scratch:
        warm_up(Path(scratch, "warm-up"), arguments.embedding)
        with Study(Path(scratch, "study"), workers=0) as study:
            study.simulate("modes", arguments.bags, arguments.points, DIM, MAX_MODES)
            whole = study.fit(arguments.embedding)
            started = time.perf_counter()
            advice = study.advise(arguments.embedding, max_points="auto")
            print(f"advise: {time.perf_counter() - started:.1f} s", *advice.sentences, sep="\n  ")
            cut = study.fit(arguments.embedding, max_points="auto")
            scores = fresh_scores(
                study, [whole.model, cut.model], arguments.fresh, arguments.points
            )

    for fit, score in zip((whole, cut), scores, strict=True):
        print(
            f"max_points = {fit.settings['max_points']}: embedding {fit.seconds['embed']:.2f} s, "
            f"explained variance {score.value:.4f} ± {score.se:.4f}"
        )
    loss, speedup = scores[0] - scores[1], whole.seconds["embed"] / cut.seconds["embed"]
    print(f"{speedup:.1f}× faster, for a paired loss of {loss.value:.4f} ± {loss.se:.4f}")


if __name__ == "__main__":
    main()
