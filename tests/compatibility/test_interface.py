"""A program written against release 0.1.0 keeps working: additions pass, and removals fail."""

import inspect
import json
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import yaml

import distreg_dask
from distreg_dask import Bags, BagTransformer, DistributionRegressor, Study
from distreg_dask.cli import execute
from distreg_dask.config import Config
from distreg_dask.core.embeddings import BUILT_IN, Settings, UnsettledBags, embedding_class
from distreg_dask.experiments import EXPERIMENTS
from distreg_dask.pipeline.run import Monitor
from tests.compatibility.interface import describe_commands, members, observe, parameters

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface-0.1.0.json").read_text(encoding="utf-8"))

# Every config key, with values that it takes.
READING = {
    "bag": ["id"],
    "bag_from": ["file", "folder"],
    "target": ["y", ["y", "z"]],
    "weight": ["w"],
    "covariate": ["age", ["age"]],
    "targets": ["labels.csv"],
    "targets_id": ["id"],
    "unmatched": ["error", "skip"],
    "aggregate": ["mean"],
    "features": ["x*", ["x*"]],
    "ignore": ["x*", ["x*"]],
    "categorical": ["x*", ["x*"]],
    "missing": ["error", "drop", "impute"],
    "transform": ["arcsinh:150", ["log", "log2", "log10", "log1p", "sqrt", "x*=none"]],
    "no_header": [True],
    "delimiter": [";", "tab", "space"],
    "decimal": [".", ","],
    "encoding": ["cp1250"],
    "skip_rows": [2],
    "sheet": ["points"],
    "targets_sheet": ["labels"],
    "points": ["x"],
    "offsets": ["ends"],
    "ids": ["names"],
    "obsm": ["X_pca"],
}
CONFIG = {
    "data": {"study": ["study"], "files": ["*.csv", ["*.csv"]], "keep_models": [2], **READING},
    "embedding": {
        "name": ["auto", "sliced", "sinkhorn", "mean", "exact"],
        "standardize": [False],
        "ignore": ["x*", ["x*"]],
        "max_points": [64, "auto"],
        "random_state": [1],
    },
    "regression": {
        "task": ["auto", "regress", "classify"],
        "target": ["y", ["y"]],
        "range": [[0, 1], {"y": [0, 1]}],
        "kernel": ["auto", "gaussian", "laplace", "matern32", "matern52", "cauchy", "linear"],
        "length_scale": ["auto", 2.0],
        "ridge": ["auto", 0.01],
        "fit_intercept": [False],
        "effort": [0.5, 2],
        "solver": ["auto", "exact", "landmarks"],
        "landmarks": ["auto", 100],
        "precision": ["auto", "float32", "float64"],
        "tolerance": ["auto", 1e-6],
        "max_iterations": [50],
        "preconditioner_rank": ["auto", 0],
        # The release also takes these here, although they belong to other sections.
        "standardize": [False],
        "random_state": [1],
        "gram": ["disk"],
        "block_size": [256],
    },
    "compute": {
        "workers": [0, 2],
        "scheduler": ["tcp://127.0.0.1:8786"],
        "memory": ["4GB", "512MiB", 10**9],
        "gram": ["auto", "memory", "disk", "recompute"],
        "block_size": ["auto", 256],
    },
    "predict": {
        "output": ["out.csv", "out.parquet"],
        "files": ["*.csv", ["*.csv"]],
        "unlabelled": [True],
        "targets": ["ages.csv"],
        "interval": [0.9],
        "by": ["colour"],
        "model": [1],
    },
    "checks": {
        "max_skipped_files": [0],
        "max_rmse": [0.8],
        "min_r2": [0.5],
        "min_accuracy": [0.9],
        "max_distance": [3],
        "max_unusual": [0.1],
    },
}
EMBEDDINGS = {
    "sliced": ["n_directions", "n_quantiles", "directions", "levels"],
    "mean": ["kernel", "bandwidth", "n_features"],
    "exact": ["kernel", "bandwidth"],
    "sinkhorn": ["epsilon", "reference", "n_reference", "reference_weights", "max_iterations"],
    "location": [],
    "spread": ["n_directions"],
    "shape": ["n_directions", "n_quantiles"],
    "size": [],
    "covariates": [],
}
FITTING = [
    *(key for key in CONFIG["embedding"] if key != "name"),
    *CONFIG["regression"],
    *(key for arguments in EMBEDDINGS.values() for key in arguments),
]
# The keywords that each `**` parameter took. A later version may spell them out instead.
KEYWORDS = {
    "Study.add": READING,
    "Study.predict": READING,
    "Study.fit": FITTING,
    "Study.plan": FITTING,
    "Study.evaluate": FITTING,
    "Study.advise": FITTING,
    "Bags.from_frame": READING,
    "ReadOptions.of": READING,
    "run_experiment": ["embedding", "bags", "points", "dim", "max_modes"],
}


def breaks(old, function, keywords=()):
    """List the ways in which a call that suited the `old` parameters no longer suits."""
    new, faults = parameters(function), []
    named = {name: (place, *rest) for place, (name, *rest) in enumerate(new)}
    for place, (name, kind, *default) in enumerate(old):
        if kind == "VAR_POSITIONAL":
            if [entry[1] for entry in new[place : place + 1]] != [kind]:
                faults.append(f"*{name} is gone or has moved")
        elif kind != "VAR_KEYWORD":
            now_place, now_kind, *now_default = named.get(name, (None, None))
            if now_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                faults.append(f"{name} is gone or of another kind")
            elif kind != "KEYWORD_ONLY" and now_place != place:
                faults.append(f"{name} has moved")
            elif default and now_default != default:
                faults.append(f"{name} has another default")
    known = {entry[0] for entry in old}
    for name, kind, *default in new:
        if name not in known and not default and not kind.startswith("VAR_"):
            faults.append(f"{name} is new and required")
    for keyword in keywords:
        try:
            inspect.signature(function).bind_partial(**{keyword: None})
        except TypeError:
            faults.append(f"{keyword} is refused")
    return faults


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return observe(tmp_path_factory.mktemp("interface"))


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_name_is_there_with_its_members(path):
    thing, (module, name) = resolve_name(path), path.split(":")
    if module.endswith(("distreg_dask", "embeddings", "experiments", "theory")):
        assert name in resolve_name(module).__all__
    if RELEASED["names"][path]:
        assert set(RELEASED["names"][path]) - {*members(thing), *dir(thing)} == set()


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_a_call_takes_its_parameters(path):
    thing, keywords = resolve_name(path), KEYWORDS.get(path.partition(":")[2], ())
    assert breaks(RELEASED["signatures"][path], getattr(thing, "fn", thing), keywords) == []


@pytest.mark.parametrize(
    ("function", "sound"),
    [
        (lambda a, b=1, *, c=2, **options: None, True),
        (lambda a, b=1, more=0, *, d=None, c=2: None, True),
        (lambda a, *, c=2, **options: None, False),
        (lambda a, more=0, b=1, *, c=2, **options: None, False),
        (lambda a, *, b=1, c=2, **options: None, False),
        (lambda a, b=1, *, c=3, **options: None, False),
        (lambda a, b=1, *, c=2, more, **options: None, False),
        (lambda a, b=1, *, c=2: None, False),
    ],
)
def test_only_additions_to_a_signature_pass(function, sound):
    old = parameters(lambda a, b=1, *, c=2, **options: None)
    assert (breaks(old, function, ["d"]) == []) == sound


def test_estimators_keep_the_methods_that_they_inherit():
    for estimator, method in (
        (DistributionRegressor, "score"),
        (distreg_dask.DistributionClassifier, "score"),
        (BagTransformer, "fit_transform"),
    ):
        assert hasattr(estimator, method)
        assert "embedding" in estimator().get_params()


def test_errors_keep_their_bases():
    d = distreg_dask
    for error, *bases in (
        (d.DistregError, Exception),
        (d.InputError, d.DistregError, ValueError),
        (d.RunError, d.DistregError, RuntimeError),
        (d.ConvergenceError, d.RunError),
        (d.DistregWarning, UserWarning),
        (UnsettledBags, d.ConvergenceError),
        (resolve_name("distreg_flows.flows:ChecksFailed"), d.RunError),
        (resolve_name("distreg_dask.errors:InputError"), d.InputError),
    ):
        assert all(issubclass(error, base) for base in bases), error
    assert list(UnsettledBags(["a"], 0.1, 10).ids) == ["a"]


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_takes_its_arguments_and_flags(command):
    old, new = RELEASED["commands"][command], describe_commands()[command]
    assert old.keys() - new.keys() == set()
    for name, now in new.items():
        was = old.get(name)
        assert not now["required"] or (was and was["required"]), name
        if was:
            # A flag takes as many words as it did, and may have become repeatable.
            assert now["takes"] in (was["takes"], [was["takes"][0], True]), name
            assert now["several"] >= was["several"], name
            assert was["default"] in (None, now["default"]), name
            assert not now["choices"] or set(was["choices"]) <= set(now["choices"]), name


def test_the_command_starts_as_a_script_and_as_a_module():
    assert callable(entry_points(group="console_scripts")["distreg"].load())
    subprocess.run([sys.executable, "-m", "distreg_dask", "--version"], check=True)
    assert [execute([flag]) for flag in ("--help", "-h", "--no-such-flag")] == [0, 0, 2]


@pytest.mark.parametrize("command", RELEASED["json"])
def test_a_command_prints_its_json_keys(command, observed):
    assert set(RELEASED["json"][command]) - set(observed["json"][command]) == set()


@pytest.mark.parametrize("command", RELEASED["columns"])
def test_a_table_has_its_columns_in_order(command, observed):
    old = RELEASED["columns"][command]
    assert [name for name in observed["columns"][command] if name in old] == old


@pytest.mark.parametrize("result", RELEASED["attributes"])
def test_a_result_has_its_attributes(result, observed):
    assert set(RELEASED["attributes"][result]) - set(observed["attributes"][result]) == set()


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def load(folder, section, values):
    lines = [f"[{section}]", *(f"{key} = {toml(value)}" for key, value in values.items())]
    (folder / "config.toml").write_text("\n".join(lines))
    return Config.load(folder / "config.toml")


@pytest.mark.parametrize("section", CONFIG)
def test_every_config_key_loads(section, tmp_path):
    needed = {"output": "out.csv"} if section == "predict" else {}
    for key, values in CONFIG[section].items():
        for value in values:
            load(tmp_path, section, {**needed, key: value})
    with pytest.raises(distreg_dask.InputError, match="no_such_key"):
        load(tmp_path, section, {"no_such_key": 1})


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_an_embedding_keeps_its_name_and_its_config_keys(name, tmp_path):
    assert embedding_class(name) in BUILT_IN
    arrays = {"directions": [[1.0, 0.0]], "levels": [0.5], "reference_weights": [1.0]}
    defaults = embedding_class(name)().get_params()
    for key in EMBEDDINGS[name]:
        load(tmp_path, "embedding", {"name": name, key: arrays.get(key, defaults[key])})


def test_a_config_has_the_attributes_that_the_deployment_scripts_read(tmp_path):
    config = load(tmp_path, "data", {"study": "study"})
    assert config.study == config.data.study == str(tmp_path / "study")
    assert Config.load(None, {"compute": {"workers": 3}}).settings.compute.workers == 3


def test_flows_deployments_and_experiments_keep_their_names():
    flows = resolve_name("distreg_flows.flows")
    names = [flow.name for flow in (flows.refresh, flows.score, flows.count_modes)]
    assert names == ["distreg-refresh", "distreg-score", "distreg-count-modes"]
    text = (HERE.parents[1] / "deploy/prefect.yaml").read_text()
    deployments = {entry["name"]: entry for entry in yaml.safe_load(text)["deployments"]}
    for name in ("refresh", "score"):
        assert deployments[name]["entrypoint"] == f"distreg_flows.flows.{name}"
        assert deployments[name]["work_pool"]["name"] == "distreg"
        assert "$DISTREG_CONFIG" in deployments[name]["parameters"]["config"]
        assert "$DISTREG_SCHEDULER" in deployments[name]["parameters"]["scheduler"]
    assert {"modes", "rates", "bias", "entropy"} <= set(EXPERIMENTS)


@dataclass
class Moments(Settings):
    """The embedding that the release's documentation shows."""

    name = "moments"

    order: int = 3

    def fit(self, sample, rng):
        return {"centre": sample.mean}

    def transform(self, bags, state):
        centred = bags.points - state["centre"]
        powers = np.hstack([centred**power for power in range(1, self.order + 1)])
        return np.add.reduceat(bags.shares()[:, None] * powers, bags.offsets[:-1])


def test_a_users_embedding_is_found_in_its_entry_point_group(tmp_path, monkeypatch):
    package = tmp_path / "moments-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: moments\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[distreg.embeddings]\nmoments={__name__}:Moments\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert embedding_class("moments") is Moments
    assert Moments().set_params(order=2).get_params() == {"order": 2}

    bags = np.random.default_rng(0).normal(size=(12, 10, 2))
    assert BagTransformer(Moments(2)).fit_transform(bags).shape == (12, 4)
    model = DistributionRegressor("moments").fit(bags, bags.mean(axis=(1, 2)))
    model.save(tmp_path / "model.zip")
    loaded = DistributionRegressor.load(tmp_path / "model.zip")
    np.testing.assert_allclose(loaded.predict(bags), model.predict(bags))


def test_a_users_monitor_sees_the_stages(tmp_path):
    seen = []

    class Watcher(Monitor):
        def stage(self, name, work):
            seen.append(name)
            return work()

    with Study(tmp_path / "study", progress=Watcher()) as study:
        study.add(Bags.from_arrays([np.eye(2), np.ones((3, 2))]))
    assert "add" in seen
