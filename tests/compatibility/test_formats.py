"""Studies and model files of every format open, and those of a later one are refused."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from distreg_dask import DistributionRegressor, Study
from distreg_dask.cli import execute
from distreg_dask.errors import InputError
from distreg_dask.pipeline.predict.driver import predict_with_file
from distreg_dask.runtime.monitor import Monitor
from distreg_storage import ZarrStore
from distreg_storage.root import FORMAT_VERSION
from tests.compatibility.generate import generate
from tests.world import files_in

HERE = Path(__file__).parent


def unpack(version, folder):
    with zipfile.ZipFile(HERE / f"format-{version}.zip") as archive:
        archive.extractall(folder)
    return json.loads((folder / "expected.json").read_text())


def assert_matches(table, columns):
    expected = pd.DataFrame(columns)
    pd.testing.assert_frame_equal(table[list(columns)], expected, check_dtype=False, atol=1e-7)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def expected(request, tmp_path):
    return unpack(request.param, tmp_path)


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    """What this version writes."""
    folder = tmp_path_factory.mktemp("current")
    generate(folder)
    return folder


def test_a_stored_study_predicts_as_it_did(expected, tmp_path):
    study, new = Study(tmp_path / "study", 0), pd.DataFrame(expected["new"])
    assert study.verify().ok
    assert_matches(study.predict(), expected["own"])
    for number, columns in expected["models"].items():
        assert_matches(study.predict(new, model=int(number), interval=0.8), columns)


def test_a_stored_study_goes_on_from_where_it_was(expected, tmp_path):
    study = Study(tmp_path / "study", 0)
    assert study.add(pd.DataFrame(expected["rows"])).unchanged == 19
    assert study.add(pd.DataFrame(expected["new"])).added == 4
    result = study.fit("sliced", **expected["settings"])
    assert (result.model, result.computed["bags_embedded"]) == (3, 4)
    assert study.gc().kept_models == [1, 2, 3]
    assert study.verify().ok


def test_a_stored_model_file_predicts_as_it_did(expected, tmp_path):
    new = [pd.DataFrame(expected["new"])]
    table = predict_with_file(tmp_path / "model.zip", new, Monitor(), interval=0.8).frame()
    assert_matches(table, expected["models"]["2"])


def test_the_documented_readers_need_only_zarr(current):
    text = (HERE.parents[1] / "storage/FORMAT.md").read_text()
    assert f"format **{FORMAT_VERSION}**" in text
    readers, expected = {}, json.loads((current / "expected.json").read_text())
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], readers)
    bags = readers["read_bags"](current / "study")
    rows = dict(list(pd.DataFrame(expected["rows"]).groupby("bag")))
    assert bags.keys() == rows.keys()
    for name, points in bags.items():
        np.testing.assert_array_equal(points, rows[name][["u", "v"]])
    fitted = readers["fitted_values"](current / "model.zip")
    np.testing.assert_allclose(fitted[:, 0], expected["own"]["y"], atol=1e-9)


def test_plain_zarr_opens_every_object_of_a_study(current):
    study = current / "study"
    store, seen = ZarrStore.at(study), set()
    assert zarr.open_group(study, mode="r").attrs["format"] == FORMAT_VERSION
    for record in study.glob("*/**/zarr.json"):
        if "arrays" in json.loads(record.read_text()).get("attributes", {}):
            key = record.parent.relative_to(study).as_posix()
            theirs = {name: a[...] for name, a in zarr.open_group(record.parent, mode="r").arrays()}
            ours = store.get(key)
            assert theirs.keys() == ours.keys()
            assert all(theirs[name].tolist() == ours[name].tolist() for name in ours)
            seen.add(key.partition("/")[0])
    derived = {"embeddings", "spaces", "evidence", "layouts", "tiles"}
    assert seen == {"catalogs", "shards", "fits", *derived}


def newer(root):
    metadata = json.loads(root)
    metadata["attributes"]["format"] += 1
    return json.dumps(metadata).encode()


def test_a_study_of_a_newer_format_is_refused_and_left_alone(tmp_path, capsys):
    pd.DataFrame(unpack(FORMAT_VERSION, tmp_path)["new"]).to_csv(tmp_path / "new.csv", index=False)
    study = tmp_path / "study"
    (study / "zarr.json").write_bytes(newer((study / "zarr.json").read_bytes()))
    before = files_in(study)
    for command, *rest in (
        *([name] for name in ("status", "fit", "gc", "verify")),
        ["pin", "1"],
        ["remove", "001"],
        ["add", str(tmp_path / "new.csv")],
        ["predict", "-o", str(tmp_path / "out.csv")],
    ):
        assert execute([command, str(study), *rest]) == 2
        assert "Upgrade distreg" in capsys.readouterr().err
    assert files_in(study) == before


def test_a_model_file_of_a_newer_format_is_refused(current, tmp_path):
    path = tmp_path / "newer.zip"
    with zipfile.ZipFile(current / "model.zip") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, newer(old.read(name)) if name == "zarr.json" else old.read(name))
    with pytest.raises(InputError, match="Upgrade distreg"):
        DistributionRegressor.load(path)
