"""Accuracy, calibration and the cost of the search, all with default settings.

    DISTREG_DATA=FOLDER python -m benchmarks.accuracy [PART ...] [--quick]

Each figure is printed as a row of a Markdown table as soon as it is known. `--quick` shrinks every
part to check that it runs; its figures mean nothing. The data sets are credited in
docs/accuracy.md.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.kernel_approximation import RBFSampler
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from distreg_dask import Bags, DistributionClassifier, Study

MODE_TASKS = [(2, 2), (2, 10), (10, 2), (10, 10)]  # The dimension d and the most modes C.
CHEM97_FEATURES = ["gender", "age", "gcsescore"]


@dataclass(frozen=True)
class Figure:
    """A measurement, with an optional remark that is printed in brackets after it."""

    name: str
    value: float
    remark: str = ""

    def row(self) -> str:
        """Format the figure as a row of a Markdown table."""
        remark = f" ({self.remark})" if self.remark else ""
        return f"| {self.name} | {self.value:.3f}{remark} |"


class NoData(Exception):
    """A public data set is not where it should be."""


@dataclass(frozen=True)
class Bench:
    """A scratch folder, and the size of the run."""

    folder: Path
    quick: bool

    def size(self, full: int, quick: int) -> int:
        """Return the count for a full run or for a quick one, whichever this is."""
        return quick if self.quick else full

    def data(self, name: str) -> Path:
        """Return the path of a file of the public data sets, or raise `NoData`."""
        path = Path(os.environ.get("DISTREG_DATA", ""), name)
        if not path.is_file():
            raise NoData(f"set DISTREG_DATA to a folder that holds {name}")
        return path

    def study(self, *files: Any, **options: Any) -> Study:
        """Make a study that works in this process, and add any `files` to it."""
        study = Study(Path(tempfile.mkdtemp(dir=self.folder), "study"), workers=0)
        if files:
            study.add(*files, **options)
        return study


def modes(bench: Bench) -> Iterator[Figure]:
    """Score mode counting, by fitting each half of 2,048 bags and predicting the other."""
    size, seeds = bench.size(2048, 128), range(bench.size(3, 1))
    for dim, max_modes in MODE_TASKS:
        scores = []
        for seed in seeds:
            study = bench.study()
            study.simulate("modes", size, size, dim, max_modes, seed)
            scores.append(study.evaluate(folds=2).scores["y"]["model"]["explained_variance"])
        name = f"Mode counting, d = {dim}, C = {max_modes}: explained variance"
        yield Figure(name, float(np.mean(scores)), remark=_span(scores))


def musk1(bench: Bench) -> Iterator[Figure]:
    study = bench.study(_molecules(bench), target="musk")
    runs = [
        study.evaluate(folds=bench.size(10, 2), seed=seed, task="classify").scores["musk"]
        for seed in range(bench.size(5, 1))
    ]
    model, means = (
        np.mean([run[key]["accuracy"] for run in runs]) for key in ("model", "bag_mean")
    )
    yield Figure("MUSK1, 5 × 10-fold: accuracy", model, remark=f"bag means {means:.3f}")


def freesolv(bench: Bench) -> Iterator[Figure]:
    labels = pd.read_csv(bench.data("freesolv/targets.csv"))[:: bench.size(1, 6)]
    study = bench.study(bench.data("freesolv/atoms.csv"), bag="molecule", targets=labels)
    scores = study.evaluate(folds=bench.size(5, 2)).scores["hydration_energy"]
    remark = f"bag means {scores['bag_mean']['rmse']:.3f}"
    yield Figure("FreeSolv, 5-fold: RMSE", scores["model"]["rmse"], remark=remark)


def mnist(bench: Bench) -> Iterator[Figure]:
    rows, step = pd.read_csv(bench.data("mnist/mnist_5k.csv.gz"), header=None), bench.size(5, 40)
    train, test = rows.to_numpy()[::step], rows.to_numpy()[4::step]
    seen, unseen = (Bags.from_images(part[:, :-1].reshape(-1, 28, 28)) for part in (train, test))
    accuracy = DistributionClassifier().fit(seen, train[:, -1]).score(unseen, test[:, -1])
    yield Figure("MNIST from 1,000 images: accuracy", accuracy)


def chem97(bench: Bench) -> Iterator[Figure]:
    output = bench.folder / "chem97.parquet"
    scores = _schools(bench)[0].evaluate(folds=bench.size(5, 2), output=output).scores["score"]
    yield _beside_means("Chem97, 5-fold", [scores])
    yield from _coverage("Chem97", pd.read_parquet(output), "score")


def us_states(bench: Bench) -> Iterator[Figure]:
    study = _states(bench)
    runs = [study.evaluate(seed=seed).scores["repvote"] for seed in range(bench.size(20, 1))]
    yield _beside_means("US states, 20 × 5-fold", runs)


def shuffled(bench: Bench) -> Iterator[Figure]:
    """Score shuffled labels in a small study, where the search is most likely to fit noise."""
    study, labels, count = _states(bench), _votes(bench), bench.size(20, 2)
    scores, claims = [], []
    for seed in range(count):
        votes = np.random.default_rng(seed).permutation(labels.repvote)
        study.add(targets=labels.assign(repvote=votes))
        result = study.evaluate()
        scores.append(result.scores["repvote"]["model"]["r2"])
        claims.append(result.comparisons["repvote"]["constant"].outcome == "better")
    name = "US states, labels shuffled 20 times"
    yield Figure(f"{name}: R²", float(np.mean(scores)), remark=_span(scores))
    yield Figure(f"{name}: share said to beat a constant", float(np.mean(claims)))


def subgroups(bench: Bench) -> Iterator[Figure]:
    """Score predictions for subgroups, whose true values follow from each person's own outcome."""
    study, pupils = _schools(bench)
    study.fit()
    grade = pupils.gcsescore
    band = np.select([grade < 6, grade >= 7], ["low", "high"], "middle")
    pupils = pupils[["school", *CHEM97_FEATURES, "score"]].assign(band=band, weight=1)
    yield from _subgroups("Chem97", study, pupils, ("school", "score"), ["gender", "band"], 20)

    voters, columns = (
        pd.read_csv(bench.data("ces/voters.csv.gz")),
        ["race", "degree", "sex", "urban"],
    )
    for name, ignored in (("CES", []), ("CES without religion", ["relig"])):
        roles = {"bag": "state", "weight": "weight", "target": "dem", "aggregate": "mean"}
        (study := bench.study(voters, **roles, ignore=ignored)).fit(range=(0, 1))
        yield from _subgroups(name, study, voters, ("state", "dem"), columns, 50)

    study = _states(bench)
    study.fit()
    sexes = study.predict(by="male")
    sound = sexes.repvote.between(0, 1) | sexes.extrapolation
    remark = f"{_span(sexes.repvote)}; {sexes.extrapolation.mean():.0%} flagged"
    yield Figure("US states by sex: share in [0, 1] or flagged", sound.mean(), remark=remark)


def _subgroups(
    name: str, study: Study, people: Any, roles: tuple[str, str], columns: list[str], least: int
) -> Iterator[Figure]:
    """Score the subgroups of at least so many people, given the bag's column and the target."""
    bag, target = roles
    people = people.astype({bag: str}).assign(total=people[target] * people.weight)
    whole = people.groupby(bag)[["total", "weight"]].sum().eval("total / weight")
    for kind in ("anchored", "additive"):
        errors, naive = [], []
        for column in columns:
            truth = people.groupby([bag, column])[["total", "weight"]].sum().eval("total / weight")
            cells = study.predict(people, by=column, additive=kind == "additive")
            cells = cells.join(truth.rename("truth"), on=[bag, column])
            cells = cells[(cells.n_points >= least) & (cells[column] != "middle")]
            errors += list(cells[target] - cells.truth)
            naive += list(cells[bag].map(whole) - cells.truth)
        remark = f"{len(errors)} subgroups; the {bag}'s label gives {_root_mean_square(naive):.3f}"
        yield Figure(f"{name}, {kind} subgroups: RMSE", _root_mean_square(errors), remark=remark)


def coverage(bench: Bench) -> Iterator[Figure]:
    rng, output = np.random.default_rng(0), bench.folder / "coverage.parquet"
    sizes = np.geomspace(5, 500, bench.size(5000, 150)).round().astype(int)
    bags, labels = _gaussians(rng.permutation(sizes), rng)
    bench.study(bags, targets=labels).evaluate(folds=bench.size(5, 2), output=output)
    yield from _coverage("5,000 simulated bags of 5 to 500 points", pd.read_parquet(output), "y")


class FourierMeans(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """The mean of 1,024 random Fourier features over each bag, as scikit-learn's parts give it."""

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    def fit(self, bags: list[Any], y: Any = None) -> "FourierMeans":
        sampler = RBFSampler(gamma=self.gamma, n_components=1024, random_state=0)
        self.features_ = make_pipeline(StandardScaler(), sampler).fit(np.vstack(bags))
        return self

    def transform(self, bags: list[Any]) -> Any:
        ends = np.cumsum([len(bag) for bag in bags])[:-1]
        features = np.split(self.features_.transform(np.vstack(bags)), ends)
        return np.array([rows.mean(axis=0) for rows in features])


def small_cost(bench: Bench) -> Iterator[Figure]:
    """Time a fit and a grid search. Each takes its best run, to leave out loading its code."""
    molecules = [rows.iloc[:, 1:].to_numpy(float) for _, rows in _molecules(bench).groupby("bag")]
    bags, labels = [rows[:, :-1] for rows in molecules], [rows[0, -1] for rows in molecules]
    side = bench.size(5, 2)
    grid = GridSearchCV(
        make_pipeline(FourierMeans(), KernelRidge()),
        {
            "fouriermeans__gamma": np.logspace(-4, -1, side),
            "kernelridge__alpha": np.logspace(-4, 0, side),
        },
        cv=KFold(5, shuffle=True, random_state=0),
    )
    ours, theirs = (
        min(_timed(partial(estimator.fit, bags, labels))[0] for _ in range(bench.size(3, 1)))
        for estimator in (DistributionClassifier(), grid)
    )
    name = "MUSK1: time of a fit over that of a 25-point, 5-fold grid search"
    yield Figure(name, ours / theirs, remark=f"{ours:.1f} s and {theirs:.1f} s")


def large_cost(bench: Bench) -> Iterator[Figure]:
    return (_search_cost(bench, points) for points in (1000, 100))


def _search_cost(bench: Bench, points: int) -> Figure:
    """Time a default fit, and a fit of 512 sliced features that has nothing to choose."""
    fixed = {"n_directions": 32, "n_quantiles": 16, "kernel": "gaussian", "length_scale": 1.0}
    for count in (50, bench.size(20_000, 200)):  # The first round loads the compiled loops.
        bags, labels = _gaussians(np.full(count, points), np.random.default_rng(0))
        default = _timed(bench.study(bags, targets=labels).fit)
        plain = _timed(
            partial(bench.study(bags, targets=labels).fit, "sliced", ridge=1e-5, **fixed)
        )
    for _, fit in (default, plain):
        print(", ".join(f"{stage} {s:.1f} s" for stage, s in fit.seconds.items()), file=sys.stderr)
    name = f"20,000 bags of {points:,} points: time of a default fit over that of a fixed one"
    return Figure(name, default[0] / plain[0], remark=f"{default[0]:.0f} s and {plain[0]:.0f} s")


def _molecules(bench: Bench) -> pd.DataFrame:
    rows = pd.read_csv(bench.data("musk1/clean1.data"), header=None).drop(columns=1)
    return rows.rename(columns={0: "bag", 168: "musk"}).rename(columns=str)


def _schools(bench: Bench) -> tuple[Study, pd.DataFrame]:
    pupils = pd.read_csv(bench.data("chem97/Chem97.csv"))
    pupils = pupils[pupils.school % bench.size(1, 12) == 0].astype({"school": str})
    roles = {"bag": "school", "features": CHEM97_FEATURES, "target": "score", "aggregate": "mean"}
    return bench.study(pupils, **roles), pupils


def _votes(bench: Bench) -> pd.DataFrame:
    return pd.read_csv(bench.data("us_states/statelevel_predictors.csv"))[["state", "repvote"]]


def _states(bench: Bench) -> Study:
    census = bench.data("us_states/poststrat_df.csv")
    return bench.study(census, bag="state", weight="n", targets=_votes(bench))


def _gaussians(sizes: Any, rng: np.random.Generator) -> tuple[Bags, pd.DataFrame]:
    """Draw bags in four dimensions, with noisy labels that depend on their centre and spread."""
    centres, spreads = rng.normal(size=(len(sizes), 4)), rng.uniform(0.5, 2, len(sizes))
    bags = Bags.from_arrays(
        rng.normal(centre, spread, (size, 4))
        for centre, spread, size in zip(centres, spreads, sizes, strict=True)
    )
    labels = np.sin(centres[:, 0]) + spreads + rng.normal(0, 0.1, len(sizes))
    return bags, pd.DataFrame({"bag": bags.ids, "y": labels})


def _beside_means(name: str, runs: list[dict[str, Any]]) -> Figure:
    model, means = (
        _root_mean_square([run[key]["rmse"] for run in runs]) for key in ("model", "bag_mean")
    )
    remark = f"{model:.4g} and {means:.4g}"
    return Figure(f"{name}: RMSE over the bag means'", model / means, remark=remark)


def _coverage(name: str, table: pd.DataFrame, target: str) -> Iterator[Figure]:
    inside = table[f"{target}_actual"].between(table[f"{target}_lower"], table[f"{target}_upper"])
    smallest = table.n_points <= table.n_points.quantile(1 / 3)
    yield Figure(f"{name}: coverage of 90% intervals", inside.mean())
    yield Figure(f"{name}: the same in the smallest third", inside[smallest].mean())


def _root_mean_square(values: list[float]) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _span(values: Any) -> str:
    return f"{min(values):.3f} to {max(values):.3f}"


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


PARTS = {
    part.__name__: part
    for part in (
        *(modes, musk1, freesolv, mnist, chem97, us_states),
        *(shuffled, subgroups, coverage, small_cost, large_cost),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="only check that each part runs")
    arguments = parser.parse_args()
    for name in set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {name!r}; choose from {', '.join(PARTS)}")

    print("| Figure | Measured |\n| --- | --- |", flush=True)
    for name in arguments.parts or PARTS:
        start = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            try:
                for figure in PARTS[name](Bench(Path(folder), arguments.quick)):
                    print(figure.row(), flush=True)
            except NoData as lack:
                print(f"| {name} | not run: {lack} |", flush=True)
        print(f"{name}: {time.process_time() - start:.0f} CPU seconds", file=sys.stderr)


if __name__ == "__main__":
    main()
