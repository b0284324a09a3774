import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from distreg_dask.cli import execute
from tests.examples import gaussian_bags, long_table

BAGS, Y = gaussian_bags(30)
FRAME = long_table(BAGS, y=Y)
FRESH = FRAME.assign(bag="new" + FRAME["bag"])


@pytest.fixture
def distreg(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a study, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = execute(line.split())
        return status, *capsys.readouterr()

    FRAME.to_csv("bags.csv", index=False)
    assert run("add study bags.csv --target y")[0] == 0
    return run


def contents():
    return {path: path.read_bytes() for path in Path("study").rglob("*") if path.is_file()}


def changed(frame, column, value, row=2):
    frame = frame.astype({column: object})
    frame.loc[row, column] = value
    return frame


def test_json_has_the_promised_keys(distreg):
    def result(line):
        return json.loads(distreg(f"{line} --json")[1])

    counts = ["added", "replaced", "unchanged", "removed"]
    assert [result("add study bags.csv")[key] for key in counts] == [0, 0, 30, 0]
    removed = result("remove study b0 b1")
    assert [removed[key] for key in counts] == [0, 0, 0, 2]
    fit = result("fit study --embedding sliced --ridge 0.01 --length-scale 3 --gram disk")
    assert (fit["model"], fit["n_bags"], fit["solver"]["converged"]) == (1, 28, True)
    assert {"ridge": 0.01, "length_scale": 3, "gram": "disk"}.items() <= fit["settings"].items()
    assert {"bags_embedded": 28, "tiles": 1}.items() <= fit["computed"].items()
    assert {"embed", "gram", "solve"} <= fit["seconds"].keys()
    status = result("status study")
    assert (status["n_bags"], status["n_points"], len(status["models"])) == (
        28,
        BAGS.sizes[2:].sum(),
        1,
    )
    assert result("fit study --dry-run")["stages"]["solve"]["memory"] > 0


@pytest.mark.parametrize(
    ("table", "flags", "words"),
    [
        (changed(FRESH, "x1", np.nan), "", ["bad.csv", "row 4", "x1"]),
        (changed(FRESH, "x2", np.inf), "", ["bad.csv", "row 4", "x2"]),
        (changed(FRESH, "y", 99.0), "", ["newb0", "--aggregate mean"]),
        (FRESH.drop(columns="x2"), "", ["bad.csv", "x2"]),
        (FRESH[:0], "", ["bad.csv", "no rows"]),
        (changed(FRAME, "x1", 0.0), "", ["b0", "--replace", "--append"]),
        (FRESH, "--weight x1", ["--weight"]),
        (FRESH, "--replace --append", ["not both"]),
        (FRESH, "--targets twice.csv", ["twice.csv", "'b1'", "repeated"]),
        (FRESH, "--targets unknown.csv", ["unknown.csv", "'zz'", "--unmatched skip"]),
        (FRESH, "absent.csv", ["absent.csv"]),
    ],
)
def test_bad_files_leave_the_study_as_it_was(distreg, table, flags, words):
    table.to_csv("bad.csv", index=False)
    Path("twice.csv").write_text("bag,y\nb1,1\nb1,2\n")
    Path("unknown.csv").write_text("bag,y\nb1,1\nzz,2\n")
    before = contents()
    status, out, err = distreg(f"add study bad.csv {flags}")
    assert (status, out) == (2, "")
    assert [word for word in words if word not in err] == []
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fit study --ridge -1", ["regression.ridge", "greater than 0"]),
        ("fit study --ridge nan", ["regression.ridge"]),
        ("fit study --length-scale wide", ["regression.length_scale", "wide"]),
        ("fit study --embedding slice", ["'sliced'"]),
        ("fit study --kernel rbf", ["regression.kernel", "gaussian"]),
        ("fit study --set regression.rigde=1", ["'ridge'"]),
        ("fit study --set embeding.name=mean", ["'embedding'"]),
        ("fit study --embedding sliced --set embedding.n_directions=0", ["n_directions"]),
        ("fit study --set embedding.n_directions=4", ["name that embedding"]),
        ("fit study --ignore z*", ["z*"]),
        ("fit study --memory lots", ["compute.memory", "4GB"]),
        ("fit study --workers -1", ["compute.workers"]),
        ("fit study --config none.toml", ["none.toml"]),
        ("fit study --nonsense", ["--nonsense", "`distreg fit --help`"]),
        ("fit study --ignore x1 x2", ["'x2'", "repeat the flag"]),
        ("predict study bags.csv out.csv", ["needs --output"]),
        ("predict bags.csv -o out.csv", ["my-study bags.csv"]),
        ("add bags.csv --target y", ["my-study bags.csv"]),
        ("export study -o vectors.csv", ["--embeddings"]),
        ("simulate modes bags.xlsx --bags 3 --points 3", [".csv or .parquet"]),
        ("fit elsewhere", ["elsewhere", "distreg add"]),
        ("predict study -o out.csv", ["distreg fit"]),
        ("predict bags.csv bags.csv -o out.csv", ["not a distreg model"]),
        ("remove study b1 zz", ["'zz'"]),
        ("add bags.csv bags.csv", ["is a file"]),
        ("simulate modes study --bags 3 --points 3", ["other data"]),
        ("simulate modes new --bags 0 --points 3", ["--bags"]),
    ],
)
def test_bad_settings_are_usage_errors(distreg, line, words):
    before = contents()
    status, out, err = distreg(line)
    assert (status, out) == (2, "")
    assert [word for word in words if word not in err] == []
    assert contents() == before


def test_a_refused_first_add_and_a_dry_run_create_nothing(distreg):
    assert distreg("add other bags.csv --target nothing")[0] == 2
    assert "30 added" in distreg("add other bags.csv --target y --dry-run")[1]
    assert not Path("other").exists()


def test_a_report_is_not_written_under_the_name_of_another_format(distreg):
    distreg("fit study --embedding sliced")
    status, _, err = distreg("report study -o report.pdf")
    assert (status, ".html" in err, Path("report.pdf").exists()) == (2, True, False)


def test_help_is_wrapped_to_the_terminal_and_keeps_its_patterns(distreg, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = distreg("add --help")[1]
    assert "By default, only large jobs" in text
    assert "'CD*=arcsinh:150'" in text


def test_a_failed_run_exits_with_one(distreg):
    limits = "--set regression.max_iterations=1 --set regression.preconditioner_rank=0"
    status, _, err = distreg(f"fit study --embedding sliced {limits}")
    assert (status, "did not converge" in err) == (1, True)


def test_flags_override_the_config_file(distreg):
    Path("fit.toml").write_text(
        '[embedding]\nname = "mean"\nn_features = 8\n[regression]\nridge = 0.5\nkernel = "cauchy"\n'
    )
    settings = json.loads(distreg("fit study --config fit.toml --ridge 0.1 --json")[1])["settings"]
    assert (settings["ridge"], settings["kernel"], settings["arguments"]["n_features"]) == (
        0.1,
        "cauchy",
        8,
    )


def test_predictions_have_the_promised_columns_and_ids_stay_text(distreg):
    distreg("fit study --embedding sliced")
    ids = ["007", "=1+1", "-2", "-2+3", "@x"]
    pd.DataFrame({"bag": ids, "x2": 0.0, "x1": 0.0}).to_csv("new.csv", index=False)
    distreg("predict study new.csv -o out.csv --interval 0.8")
    distreg("predict study new.csv -o out.parquet")
    out = pd.read_csv("out.csv", dtype={"bag": str})
    assert list(out) == ["bag", "y", "y_lower", "y_upper", "n_points", "model", "unusual"]
    assert out["bag"].tolist() == ["007", "'=1+1", "-2", "'-2+3", "'@x"]
    assert pd.read_parquet("out.parquet")["bag"].tolist() == ids


def test_only_the_unlabelled_bags_can_be_predicted(distreg):
    distreg("fit study --embedding sliced")
    distreg("predict study -o none.csv --unlabelled")
    FRESH.drop(columns="y").to_csv("later.csv", index=False)
    distreg("add study later.csv")
    distreg("predict study -o some.csv --unlabelled")
    distreg("predict study -o all.csv")
    none, some, every = (pd.read_csv(f"{name}.csv") for name in ("none", "some", "all"))
    assert (len(none), list(none)) == (0, list(some))
    assert some["bag"].tolist() == [f"new{bag}" for bag in BAGS.ids]
    np.testing.assert_allclose(some["y"], every["y"][:30])


@pytest.mark.parametrize("name", ["modes", "entropy"])
def test_a_simulated_table_and_study_hold_the_same_bags(distreg, name):
    for out in ("sim.parquet", "sim", "sim"):
        assert distreg(f"simulate {name} {out} --bags 12 --points 7 --seed 3")[0] == 0
    assert list(pd.read_parquet("sim.parquet")) == ["bag", "x1", "x2", "y"]
    result = json.loads(distreg("add sim sim.parquet --json")[1])
    assert (result["unchanged"], result["relabelled"]) == (12, 0)


@pytest.mark.parametrize(
    ("code", "heavy"),
    [
        ("from distreg_dask.cli import execute; execute(['--help'])", "numpy numba pydantic"),
        ("from distreg_dask import Study, DistributionRegressor", "dask distributed prefect"),
    ],
)
def test_heavy_libraries_load_only_when_needed(code, heavy):
    script = f"{code}; import sys; sys.exit(str({set(heavy.split())} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
        == "set()\n"
    )
