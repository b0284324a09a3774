import re

import pytest

from distreg_dask import InputError
from distreg_dask.config import Config, compute_overrides, parse_assignments
from distreg_dask.readers import expand
from tests.services import ROOT


def load(folder, text, *flags):
    (folder / "config.toml").write_text(text)
    return Config.load(folder / "config.toml", parse_assignments(flags))


def test_paths_start_from_the_file_and_those_of_flags_from_the_working_folder(
    tmp_path, monkeypatch
):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    text = '[data]\nstudy = "s"\nfiles = ["in/*.csv", "s3://b/in"]\ntargets = "../y.csv"'
    config = load(tmp_path, text, "predict.output=out.csv")
    assert config.study == str(tmp_path / "s")
    assert config.data.files == (str(tmp_path / "in/*.csv"), "s3://b/in")
    assert config.reading.targets == str(tmp_path.parent / "y.csv")
    assert config.predict.output == str(tmp_path / "elsewhere/out.csv")


def test_brackets_in_the_folders_name_are_matched_literally(tmp_path):
    folder = tmp_path / "run [2]"
    folder.mkdir()
    (folder / "a.csv").write_text("bag,x\n")
    config = load(folder, '[data]\nfiles = "*.csv"')
    assert [source.name for source in expand(config.data.files)] == [str(folder / "a.csv")]


def test_flags_override_the_file_and_are_read_as_toml_or_text(tmp_path):
    text = '[regression]\nridge = 1.0\nkernel = "cauchy"\n[compute]\nmemory = "2GB"'
    settings = load(tmp_path, text, "regression.ridge=1e-3", "regression.kernel=laplace").settings
    assert (settings.regression.ridge, settings.regression.kernel) == (1e-3, "laplace")
    assert settings.compute.memory == 2_000_000_000


@pytest.mark.parametrize(
    ("written", "flags", "expected"),
    [
        ("workers = 2", {"scheduler": "tcp://127.0.0.1:1"}, (None, "tcp://127.0.0.1:1")),
        ('scheduler = "tcp://127.0.0.1:1"', {"workers": 0}, (0, None)),
        ("workers = 2", {"memory": "1GB"}, (2, None)),
    ],
)
def test_one_kind_of_cluster_overrides_the_other(tmp_path, written, flags, expected):
    (tmp_path / "config.toml").write_text(f"[compute]\n{written}")
    config = Config.load(tmp_path / "config.toml", {"compute": compute_overrides(**flags)})
    assert (config.settings.compute.workers, config.settings.compute.scheduler) == expected


def test_files_to_predict_are_read_in_the_same_format_without_the_roles(tmp_path):
    reading = load(tmp_path, '[data]\ndelimiter = ";"\ntarget = "y"\ntargets = "y.csv"')
    options = reading.reading_to_predict
    assert (options.delimiter, options.target, options.targets) == (";", (), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[data]\nstudi = 's'", "Did you mean 'study'?"),
        ("[data]\ntargit = 'y'", "Did you mean 'target'?"),
        ("[check]", "Did you mean 'checks'?"),
        ("[checks]\nmax_rsme = 1.0", "Did you mean 'max_rmse'?"),
        ("[checks]\nmax_unusual = 2", "checks.max_unusual is 2"),
        ("[data]\nkeep_models = 0", "data.keep_models is 0"),
        ("[data]\nfiles = 3", "data.files is 3"),
        ("study = 's'", "outside any section"),
        ("[data", "not valid TOML"),
        ("[predict]\nfiles = 'a.csv'", "has no output"),
        ("[predict]\noutput = 'a.txt'", ".csv or .parquet"),
        ("[data]\nfiles = 'in/*.csv'\n[embed]\noutput = 'in'", "the same as data.files"),
        ("[predict]\nfiles = 'new'\noutput = 'new/'", "the same as predict.files"),
        ("[embed]\noutput = 'o/'\n[predict]\noutput = 'o/{run}.csv'", "same as predict.output"),
        ("[embed]\noutput = '{date}.zarr'", "a fixed name"),
        ("[predict]\noutput = 'o.csv'\nfiles = 'a.csv'\nunlabelled = true", "own bags"),
        ("[predict]\noutput = 'o.csv'\nby = 'sex'\ninterval = 0.9", "no intervals for subgroups"),
        ("[data]\nfiles = 'a.csv'", "names no study"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        _ = load(tmp_path, text).study


def test_a_missing_file_and_a_malformed_flag_are_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.toml cannot be read"):
        Config.load(tmp_path / "absent.toml")
    with pytest.raises(InputError, match=r"SECTION\.KEY=VALUE"):
        parse_assignments(["ridge=1"])


@pytest.mark.parametrize("example", ["demo", "scheduled"])
def test_the_examples_configs_load(example):
    folder = ROOT / "examples" / example
    assert Config.load(folder / "config.toml").study == str(folder / "study")
