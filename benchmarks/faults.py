"""Send SIGKILL at seeded random moments of each kind of work, and check what is left each time.

    python -m benchmarks.faults --trials 200

The work is `add`, `fit`, `gc`, a scheduled run and the migration of a study of format 1.
After each kill the study must open, pass `verify` and hold every acknowledged row. A rerun must
then give the predictions of a run that was never killed, and write no finished shard, embedding
or tile again. Each victim is forked from this process, so no kill is wasted on imports.
"""

import argparse
import json
import os
import shutil
import signal
import tempfile
import time
import traceback
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from distreg_dask import DistregWarning, Study
from distreg_dask.artifacts import catalogs, shards
from distreg_dask.config import Config
from distreg_dask.pipeline.fit.driver import FitResult
from distreg_storage import ZarrStore
from distreg_storage.root import FORMAT_VERSION

Step = Callable[[Study], object]
SETTINGS = {"kernel": "gaussian", "length_scale": 2.0, "ridge": 1e-2, "block_size": 16}
FINISHED = ("shards/*/zarr.json", "embeddings/*/*/zarr.json", "tiles/*/*/zarr.json")
FORMAT_1 = Path(__file__).parents[1] / "tests/compatibility/format-1.zip"
SHARD_BYTES = 6000  # So that a few dozen bags take several shards.


def draw(seed: int, start: int, stop: int) -> pd.DataFrame:
    """Return eight rows for each of a range of bags."""
    numbers = np.repeat(np.arange(start, stop), 8)
    u, v = np.random.default_rng(seed).normal(np.sin(numbers), 1, (2, len(numbers)))
    return pd.DataFrame({"bag": numbers.astype(str), "u": u, "v": v, "y": np.sin(numbers)})


def adding(seed: int, start: int, stop: int, **mode: bool) -> Step:
    """Return a step that adds rows to a range of bags."""
    rows = draw(seed, start, stop)
    return lambda study: study.add(rows, target="y", **mode)


def running(sync: str, **files: pd.DataFrame) -> Step:
    """Return a step that is a scheduled run, of an inbox that holds just these files."""

    def run(study: Study) -> None:
        top, inbox = folder_of(study).parent, folder_of(study).parent / "inbox"
        shutil.rmtree(inbox, ignore_errors=True)
        inbox.mkdir()
        for name, rows in files.items():
            rows.to_parquet(inbox / f"{name}.parquet")
            os.utime(inbox / f"{name}.parquet", (len(rows), rows["u"].abs().sum()))
        config = {
            "data": {"study": str(folder_of(study)), "files": f"{inbox}/*", "target": "y"}
            | {"sync": sync, "keep_models": 2},
            "embedding": {"name": "sliced", "n_directions": 4, "n_quantiles": 4},
            "regression": SETTINGS,
            "checks": {"max_prediction_shift": 5, "max_rmse": 5},
            "predict": {"output": str(top / "served.csv")},
        }
        with warnings.catch_warnings(action="ignore", category=DistregWarning):
            result = study.refresh(Config.load(None, config))
        require(not result.breaches and not result.skipped_files, "the run is in breach")
        require(result.model == study.status().models[-1]["model"], "an old model is in service")
        served = pd.read_csv(top / "served.csv")
        require(set(served["model"]) == {result.model}, "the output is from an old model")

    return run


def folder_of(study: Study) -> Path:
    return Path(study.location)


def fit(study: Study) -> FitResult:
    return study.fit("sliced", n_directions=4, n_quantiles=4, **SETTINGS)


def unpack_format_1(study: Study) -> None:
    with zipfile.ZipFile(FORMAT_1) as archive:
        archive.extractall(folder_of(study).parent)
    (folder_of(study).parent / "study").rename(folder_of(study))


def fit_format_1(study: Study) -> FitResult:
    expected = json.loads((folder_of(study).parent / "expected.json").read_text())
    return study.fit("sliced", **expected["settings"])


def migrate(study: Study) -> object:
    """Open the study for writing, which migrates it, and change no bag."""
    return study.remove([])


def add_to_format_1(study: Study) -> object:
    expected = json.loads((folder_of(study).parent / "expected.json").read_text())
    return study.add(pd.DataFrame(expected["new"]))


def remove(study: Study) -> object:
    return study.remove([str(number) for number in range(0, 48, 3)])


def collect(study: Study) -> object:
    return study.gc(keep=2)


FIRST = adding(0, 0, 48)
CHANGES = [adding(1, 48, 72), adding(2, 10, 36, append=True), adding(3, 30, 40, replace=True)]
A, B, C = draw(5, 0, 30), draw(6, 20, 48), draw(7, 40, 60)
# From the first day to the second, files are compacted, corrected, cut short and delivered.
DAY_1 = {"a": A, "b": B, "c": C}
DAY_2 = {
    "ab": pd.concat([A, B]),
    "c": C[:-20].assign(y=C["y"] + (C.index >= 96)),
    "d": draw(8, 60, 72),
}
# For each command: the steps that set the scene, and those during which the kill comes.
SCENES: list[tuple[str, list[Step], list[Step]]] = [
    ("add", [FIRST, fit], CHANGES),
    ("fit", [FIRST, fit, *CHANGES, remove], [fit]),
    ("gc", [FIRST, fit, *CHANGES, fit, remove, fit], [collect]),
    ("add", [adding(4, 100, 101)], [FIRST]),
    ("fit", [FIRST], [fit]),
    ("gc", [FIRST, fit, CHANGES[0], fit, remove, CHANGES[1], fit], [collect]),
    ("run", [running("inbox", **DAY_1)], [running("inbox", **DAY_2)]),
    ("migration", [unpack_format_1], [migrate]),
    ("run", [running("mirror", **DAY_1)], [running("mirror", **DAY_2)]),
    ("migration", [unpack_format_1], [add_to_format_1]),
]


def contents(path: Path) -> dict[str, tuple[bytes, float]]:
    """Each bag's points, as read from its shard, and its label."""
    store = ZarrStore.at(path)
    catalog = catalogs.load(store)
    bags = shards.read(store, catalog, np.arange(len(catalog)))
    pairs = zip(bags, catalog.fields["y"], strict=True)
    return {name: (bag.tobytes(), y) for name, (bag, y) in zip(catalog.ids, pairs, strict=True)}


def finished(path: Path) -> dict[Path, tuple[int, int]]:
    """What tells each complete object from another that is written in its place."""
    records = {record: record.stat() for pattern in FINISHED for record in path.glob(pattern)}
    return {record: (stat.st_ino, stat.st_mtime_ns) for record, stat in records.items()}


def predictions(study: Study) -> np.ndarray:
    """Those of the two newest models, end to end."""
    numbers = [entry["model"] for entry in study.status().models[-2:]]
    return np.concatenate([study.predict(model=n).sort_values("bag")["y"] for n in numbers])


def perform(path: Path, steps: Sequence[Step], kill_after: float | None) -> tuple[int, float]:
    """Take steps in a child. Returns how many it acknowledged, and the seconds that it had."""
    listening, telling = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(telling, b".")
            for step in steps:
                step(Study(path, workers=0))
                os.write(telling, b".")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(telling)
    with os.fdopen(listening, "rb", buffering=0) as pipe:
        pipe.read(1)
        start = time.perf_counter()
        if kill_after is not None:
            time.sleep(kill_after)
            os.kill(child, signal.SIGKILL)
        acknowledged, seconds = len(pipe.readall()), time.perf_counter() - start
    require(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) <= 0, "a step failed by itself")
    return acknowledged, seconds


def require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


@dataclass
class Scene:
    """A study that is ready for some steps, and what those steps give when left alone."""

    command: str
    template: Path
    steps: list[Step]

    def __post_init__(self) -> None:
        self.fit = fit_format_1 if self.command == "migration" else fit
        path = self.copy()
        study, self.states = Study(path, workers=0), [contents(path)]
        for step in self.steps:
            step(study)
            self.states.append(contents(path))
        self.n_embedded = self.fit(study).computed["bags_embedded"]
        self.expected = predictions(study)
        self.seconds = perform(self.copy(), self.steps, None)[1]

    def copy(self) -> Path:
        path = self.template.with_name("trial")
        shutil.rmtree(path, ignore_errors=True)
        return Path(shutil.copytree(self.template, path))

    def trial(self, rng: np.random.Generator) -> int:
        """Kill, check and rerun. Returns how many finished objects the rerun was spared."""
        while True:
            path = self.copy()
            done, _ = perform(path, self.steps, rng.uniform(0, self.seconds))
            if done < len(self.steps):
                break
            self.seconds *= 0.95  # It finished first, so the estimate may be from a busier moment.
        study, kept = Study(path, workers=0), finished(path)
        require(study.verify().ok, "the study is damaged")
        require(contents(path) in self.states[done : done + 2], "an acknowledged row is lost")
        if self.command == "run" and contents(path) == self.states[-1]:
            # The kill may have come in the collection, which first frees uncommitted copies.
            live = catalogs.load(ZarrStore.at(path)).shards
            copies = set(path.glob(FINISHED[0])) - {path / key / "zarr.json" for key in live}
            kept = {record: stamp for record, stamp in kept.items() if record not in copies}

        for step in self.steps[done:]:
            step(study)
        result = self.fit(study)
        require(contents(path) == self.states[-1], "the rerun gives other bags")
        require(np.allclose(predictions(study), self.expected, 0, 1e-6), "predictions differ")
        root = json.loads((path / "zarr.json").read_text())
        require(root["attributes"]["format"] == FORMAT_VERSION, "the study is not migrated")
        if self.command == "gc":
            require(not any(result.computed.values()), "the collection lost finished work")
            return 0
        if self.command == "run":  # It ends with a collection, which frees some objects.
            kept = {record: stamp for record, stamp in kept.items() if record.exists()}
        again = [str(record) for record, _ in kept.items() - finished(path).items()]
        require(not again, f"{self.command} did finished work again: {again}")
        require(result.computed["bags_embedded"] <= self.n_embedded, "a bag was embedded again")
        older = {path / record.relative_to(self.template) for record in finished(self.template)}
        return len(kept.keys() - older)


def measure(trials: int = 200, seed: int = 0, folder: str | None = None) -> list[dict[str, object]]:
    """A row per command. Raises `AssertionError` at the first trial that goes wrong."""
    rng, usual = np.random.default_rng(seed), shards.SHARD_BYTES
    spared: dict[str, list[int]] = {}
    shards.SHARD_BYTES = SHARD_BYTES
    try:
        with tempfile.TemporaryDirectory(dir=folder) as top:
            for index, (command, setting, steps) in enumerate(SCENES[:trials]):
                template = Path(top, str(index), "template")
                template.parent.mkdir()
                for step in setting:
                    step(Study(template, workers=0))
                scene = Scene(command, template, steps)
                share = range(index, trials, len(SCENES))
                spared.setdefault(command, []).extend(scene.trial(rng) for _ in share)
    finally:
        shards.SHARD_BYTES = usual
    return [
        {"command": command, "kills": len(counts), "objects_reused": sum(counts)}
        for command, counts in spared.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to keep the studies meanwhile")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    rows = measure(flags.trials, flags.seed, flags.folder)
    print(json.dumps(rows) if flags.json else pd.DataFrame(rows).to_string(index=False))
