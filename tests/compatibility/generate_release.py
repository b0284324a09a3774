"""Write the studies and model files of a release, which every later version must go on with.

    python -m tests.compatibility.generate_release

Run it on a checkout of the release, since the point is that the release's own code wrote them.
The archive of a release is never written again. Only the public interface is used.
"""

import json
import tempfile
import zipfile
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd

from distreg_dask import Study
from distreg_dask.config import Config

# Each case's arguments to `add`, `fit` and `predict`. Small blocks make several tiles.
CASES = {
    "auto": {
        "n_bags": 20,
        "columns": ["bag", "u", "v", "colour", "w", "age", "y"],
        "add": {"weight": "w", "covariate": "age", "target": "y"},
        "fit": {},
        "predict": {"interval": 0.8},
    },
    "sinkhorn": {
        "n_bags": 40,
        "columns": ["bag", "u", "v", "kind"],
        "add": {"target": "kind"},
        "fit": {
            "embedding": "sinkhorn",
            "n_reference": 12,
            "precision": "float32",
            "block_size": 16,
        },
        "predict": {},
    },
    "landmarks": {
        "n_bags": 40,
        "columns": ["bag", "u", "v", "colour", "y"],
        "add": {"target": "y"},
        "fit": {
            "embedding": "sliced",
            "n_directions": 4,
            "n_quantiles": 4,
            "landmarks": 16,
            "block_size": 16,
        },
        "predict": {"interval": 0.8},
    },
}

# A study stores the names of the files that it has read, so these are URLs of no machine.
SITE = "memory://distreg-release"
CONFIG = f"""\
[data]
study = "study"
files = "{SITE}/inbox/*.csv"
targets = "{SITE}/labels.csv"
target = "y"
covariate = "age"
weight = "w"

[embedding]
name = "sliced"
n_directions = 4
n_quantiles = 4

[compute]
workers = 0
block_size = 16

[predict]
files = "{SITE}/to-score/*.csv"
targets = "{SITE}/ages.csv"
output = "{SITE}/predictions.csv"
interval = 0.8

[checks]
max_skipped_files = 1
max_rmse = 1.0
max_distance = 5
"""
POINTS = ["bag", "u", "v", "colour", "w"]


def draw(numbers, seed):
    """Draw ragged, weighted bags with a categorical column, a covariate, a number and a class."""
    rng = np.random.default_rng(seed)
    owners = np.repeat(numbers, rng.integers(8, 17, len(numbers)))
    centres, spreads = np.sin(owners), 0.4 + 0.2 * np.cos(3 * owners)
    u, v = rng.normal(centres, spreads, (2, len(owners)))
    return pd.DataFrame(
        {
            "bag": [f"b{owner:03d}" for owner in owners],
            "u": u,
            "v": v,
            "colour": rng.choice(["red", "grün"], len(owners)),
            "w": rng.uniform(0.5, 2, len(owners)),
            "age": 20.0 + owners % 5,
            "y": centres + spreads + 0.1 * (owners % 5),
            "kind": np.select([centres < -0.5, centres > 0.5], ["low", "high"], "middle"),
        }
    ).round(4)


def write_case(folder, case):
    """Write a study, its model file, its inputs, and what it predicts before and after it grows."""
    folder.mkdir()
    for seed, (name, numbers) in enumerate(
        {"rows": range(case["n_bags"]), "more": range(40, 44), "new": range(100, 108)}.items()
    ):
        rows = draw(numbers, seed)[case["columns"]]
        if name == "new":
            rows = rows.drop(columns=case["add"]["target"])
        rows.to_csv(folder / f"{name}.csv", index=False)
    # A frame has no name for the study to store.
    rows, more, new = (pd.read_csv(folder / f"{name}.csv") for name in ("rows", "more", "new"))

    study = Study(folder / "study", 0)
    study.add(rows, **case["add"])
    result = study.fit(**case["fit"])
    study.export(folder / "model.zip")
    expected = {
        **case,
        "settings": result.settings,
        "own": study.predict(**case["predict"]).to_dict("list"),
        "new": study.predict(new, **case["predict"]).to_dict("list"),
    }
    with tempfile.TemporaryDirectory() as other:
        twin = Study(other, 0)
        twin.add(rows, **case["add"])
        twin.fit(**case["fit"])
        twin.add(more)
        twin.fit(**case["fit"])
        expected["grown"] = twin.predict(new, **case["predict"]).to_dict("list")
    (folder / "expected.json").write_text(json.dumps(expected))


@contextmanager
def site():
    """Yield the file system in memory, and remove the scheduled study's files from it after."""
    memory = fsspec.filesystem("memory")
    try:
        yield memory
    finally:
        if memory.exists(SITE):
            memory.rm(SITE, recursive=True)


def deliver(memory, name, content, time=None):
    """Put a file under `SITE`. With its old time, it is the very file that a run has seen."""
    memory.pipe_file(f"{SITE}/{name}", content)
    if time is not None:
        memory.open(f"{SITE}/{name}").created = datetime.fromisoformat(time)


def write_scheduled(folder):
    """Write a study of three deliveries, one with a bad file, and a fourth that is yet to come."""
    folder.mkdir()
    (folder / "config.toml").write_text(CONFIG)
    config, study = Config.load(folder / "config.toml"), Study(folder / "study", 0)
    days = [draw(range(*ends), n) for n, ends in enumerate([(0, 30), (30, 36), (36, 41), (41, 45)])]
    new = draw(range(100, 108), 9)

    def csv(frame):
        return frame.to_csv(index=False).encode()

    def delivery(day):
        points = days[day - 1][POINTS]
        if day == 3:  # One bag spans two files.
            points = pd.concat([points, draw([0], 7)[POINTS]])
        labels = pd.concat(days[:day]).drop_duplicates("bag")[["bag", "age", "y"]]
        return {f"inbox/day-{day}.csv": csv(points), "labels.csv": csv(labels)}

    extras = {
        1: {
            "to-score/batch.csv": csv(new[POINTS]),
            "ages.csv": csv(new.drop_duplicates("bag")[["bag", "age"]]),
        },
        2: {"inbox/broken.csv": b"bag,u,v,colour,w\nb900,0.5,oops,red,1\n"},
    }
    with site() as memory:
        for day in (1, 2, 3):
            for name, content in (delivery(day) | extras.get(day, {})).items():
                deliver(memory, name, content, datetime(2026, 1, day, tzinfo=UTC).isoformat())
            result = study.refresh(config)
            assert (result.model, result.breaches) == (day, [])

        times = {}
        for path in memory.find(SITE):
            name = path.split("/", 2)[2]
            times[name] = memory.created(path).isoformat()
            write(folder / "site" / name, memory.cat_file(path))
        for name, content in delivery(4).items():
            write(folder / "next" / name, content)
    status = study.status()
    expected = {
        "times": times,
        "version": status.version,
        "n_bags": status.n_bags,
        "n_points": status.n_points,
        "own": study.predict(interval=0.8).to_dict("list"),
    }
    (folder / "expected.json").write_text(json.dumps(expected))


def write(path, content):
    """Write a file, and any folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def main():
    """Write the archive, unless this version has one."""
    target = Path(__file__).with_name(f"release-{version('distreg-dask')}.zip")
    if target.exists():
        raise SystemExit(f"{target.name} exists, and a release's archive is never written again.")
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        for kind, case in CASES.items():
            write_case(top / kind, case)
        write_scheduled(top / "scheduled")
        with zipfile.ZipFile(target, "x") as archive:
            for path in sorted(path for path in top.rglob("*") if path.is_file()):
                member = zipfile.ZipInfo(path.relative_to(top).as_posix())
                archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
    print(f"Wrote {target.name}: {target.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main()
