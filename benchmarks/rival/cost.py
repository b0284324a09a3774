"""The CPU time of a default add and fit, over that of aggregates and LightGBM.

DISTREG_DATA=FOLDER python -m benchmarks.rival.cost [TASK ...]

Both sides start from Parquet files of the training bags. distreg runs as two commands, whose time
includes starting Python and any cluster.
"""

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from benchmarks.instruments import cpu_seconds_of_children, distreg, hardware
from benchmarks.rival import trees
from benchmarks.rival.tasks import TASKS, Task


def measure(task: Task) -> list[str]:
    """Return the cells of a task's row."""
    labels = task.labels[task.splits[0][0]]
    with tempfile.TemporaryDirectory() as folder:
        points, targets, study = (Path(folder, name) for name in ("x.parquet", "y.parquet", "s"))
        task.points[task.points.bag.isin(labels.bag)].to_parquet(points, index=False)
        labels.to_parquet(targets, index=False)

        start = time.process_time()
        table = trees.aggregates(pd.read_parquet(points)).loc[labels.bag].to_numpy(float)
        trees.predict(table, labels.y.to_numpy(), table[:1])
        theirs = time.process_time() - start

        start, weight = (
            cpu_seconds_of_children(),
            ["--weight", "weight"] * ("weight" in task.points),
        )
        distreg(
            "add", study, points, "--bag", "bag", *weight, "--targets", targets, "--target", "y"
        )
        fit, seconds, _ = distreg("fit", study)
        ours = cpu_seconds_of_children() - start
    times = [f"{ours:.0f} s", f"{theirs:.0f} s", f"{ours / theirs:.2f}×", f"{seconds:.0f} s"]
    return [f"{len(labels):,}", *times, str(fit["solver"]["passes"])]


if __name__ == "__main__":
    print(hardware())
    print("| task | bags | distreg | the trees | ratio | `fit`, by the clock | passes |")
    for name in sys.argv[1:] or ("bulk_modulus", "band_gap", "formation_energy"):
        print(f"| `{name}` |", " | ".join(measure(TASKS[name]())), "|", flush=True)
