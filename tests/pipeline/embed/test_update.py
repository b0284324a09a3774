"""`distreg embed`: comparable vectors with no labels, for the cost of the new bags."""

import shutil
from contextlib import suppress

import dask.array
import duckdb
import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

from distreg_dask import DistregWarning, InputError, SlicedWasserstein, Study
from distreg_dask.artifacts import catalogs, frozen_encoders
from distreg_dask.config import Config
from distreg_dask.pipeline.embed import freezing, vector_output
from distreg_storage import ZarrStore
from tests.commands import distreg, refusal
from tests.services import FIXED, deliver, long_table, s3_server, write_config
from tests.snapshots import snapshots
from tests.world import files_in

LEVELS = np.array([0.21, 0.52, 0.83])
AXES = SlicedWasserstein(directions=np.eye(2), levels=LEVELS)


def points(first, count, shift=0.0):
    return long_table(first, count, shift).drop(columns="y")


def labels(count):
    return long_table(0, count).groupby("bag", as_index=False)["y"].first()


def expected(table, scaled_by):
    """Return each bag's quantiles along the axes, in the units of the bags `scaled_by`."""
    columns = scaled_by[["x1", "x2"]]
    scaled = (table[["x1", "x2"]] - columns.mean()) / columns.std(ddof=0)
    return {
        bag: np.quantile(rows, LEVELS, axis=0, method="inverted_cdf").T.ravel() / np.sqrt(6)
        for bag, rows in scaled.groupby(table["bag"], sort=False)
    }


def read(location):
    if str(location).endswith(".zarr"):
        stored = xarray.open_zarr(location)["embedding"]
        return dict(zip(stored["bag"].values, stored.values, strict=True))
    table = pd.read_parquet(location).set_index("bag")
    return dict(zip(table.index, table.to_numpy(), strict=True))


def assert_same(actual, wanted):
    assert list(actual) == list(wanted)
    np.testing.assert_allclose([*actual.values()], [*wanted.values()], atol=1e-6)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A study of 20 bags with no target, whose outputs have 8 bags in a file."""
    monkeypatch.setattr(vector_output, "CHUNK_BYTES", 8 * 6 * 8)
    monkeypatch.chdir(tmp_path)
    study = Study("study", workers=0)
    study.add(points(0, 20))
    return study


@pytest.mark.parametrize("output", ["vectors.zarr", "vectors/", "vectors.parquet"])
def test_each_run_embeds_only_new_bags_in_the_first_runs_units(study, output):
    def run():
        result = study.embed(AXES, output=output)
        return result.computed["bags_embedded"], result.written, result.encoder

    *first, encoder = run()
    assert first == [20, True]
    assert run() == (0, False, encoder)
    later = points(20, 25, shift=3.0)
    study.add(later)
    assert run() == (25, True, encoder)
    study.remove([f"b{number}" for number in range(3, 14)])
    study.gc(keep=1)
    assert run() == (0, True, encoder)
    table = pd.concat([points(0, 3), points(14, 6), later], ignore_index=True)
    assert_same(read(output), expected(table, scaled_by=points(0, 20)))
    assert study.verify().ok

    assert study.embed(AXES, output=output, retune=True).encoder != encoder
    assert_same(read(output), expected(table, scaled_by=table))


def test_only_files_that_changed_or_were_lost_or_altered_are_written_again(study, tmp_path):
    def inodes():
        return [(tmp_path / f"v.zarr/embedding/c/{n}/0").stat().st_ino for n in range(3)]

    study.embed(AXES, output="v.zarr")
    before = inodes()
    study.add(points(20, 2))
    study.embed(AXES, output="v.zarr")
    assert np.equal(inodes(), before).tolist() == [True, True, False]
    (tmp_path / "v.zarr/embedding/c/0/0").unlink()
    assert np.isnan(read("v.zarr")["b0"]).all()
    assert study.embed(AXES, output="v.zarr").written
    assert_same(read("v.zarr"), expected(points(0, 22), points(0, 20)))
    zarr.open_array("v.zarr/embedding", mode="r+")[9] = 0
    assert [study.embed(AXES, output="v.zarr").written for _ in range(2)] == [True, False]
    assert_same(read("v.zarr"), expected(points(0, 22), points(0, 20)))


def test_workers_write_what_xarray_dask_and_duckdb_read(study, client):
    wanted = expected(points(0, 20), points(0, 20))
    with Study("study", client=client) as remote:
        results = [remote.embed(AXES, output=name) for name in ("v.zarr", "parts/")]
    assert not any("cannot write" in note for result in results for note in result.notes)
    dataset = xarray.open_zarr("v.zarr")
    assert dataset.attrs["encoder"] == results[0].encoder
    assert dataset["view"].values.tolist() == ["sliced"] * 6
    np.testing.assert_allclose(dataset["embedding"].sel(bag="b17"), wanted["b17"], atol=1e-6)
    array = dask.array.from_zarr("v.zarr", component="embedding")
    assert array.chunks == ((8, 8, 4), (6,))
    np.testing.assert_allclose(array.compute(scheduler="sync"), [*wanted.values()], atol=1e-6)
    assert duckdb.sql("select bag from 'parts/*.parquet'").df()["bag"].tolist() == list(wanted)


def test_an_output_on_s3_is_kept_up_to_date(study):
    with s3_server() as s3, s3.bucket() as bucket:
        for first, count in [(20, 1), (21, 9)]:
            study.add(points(first, count))
            for name in ("v.zarr", "parts/"):
                assert study.embed(AXES, output=f"{bucket}/{name}").written
        for name in ("v.zarr", "parts/"):
            assert_same(read(f"{bucket}/{name}"), expected(points(0, 30), points(0, 21)))
        assert not study.embed(AXES, output=f"{bucket}/v.zarr").written
        with pytest.raises(InputError, match="did not write"):
            study.embed(AXES, output=f"{bucket}/")
        with pytest.raises(InputError, match="no bucket"):
            study.embed(AXES, output=f"{bucket}-not/v.zarr")


def test_a_zarr_store_that_opens_after_a_kill_is_the_old_one_or_the_new(study, tmp_path):
    out = tmp_path / "v.zarr"
    study.embed(AXES, output=out)
    old = read(out)
    study.remove("b0")
    with snapshots(out, tmp_path / "copies") as copies:
        study.embed(AXES, output=out)
    whole, seen = {20: old, 19: read(out)}, set()
    for copy in copies:
        values = []
        with suppress(FileNotFoundError):
            values = dask.array.from_zarr(copy, component="embedding").compute(scheduler="sync")
            np.testing.assert_array_equal(values, [*whole[len(values)].values()])
            assert_same(read(copy), whole[len(values)])
        seen.add(len(values))
    assert seen == {20, 0, 19}
    middle = next(copy for copy in copies if not (copy / "zarr.json").exists())
    shutil.rmtree(middle / "_distreg/leases")  # Its holder is not dead.
    assert study.embed(AXES, output=middle).written
    assert not study.embed(AXES, output=middle).written
    times = {"_distreg/files.json": None}  # It holds the files' times.
    assert files_in(middle) | times == files_in(out) | times


@pytest.mark.parametrize(
    "settings", [{}, {"embedding": "sliced", "max_points": 10}], ids=["auto", "named"]
)
def test_a_later_fit_embeds_nothing_and_is_the_fit_that_it_would_have_been(study, settings):
    study.embed(**settings)
    study.gc(keep=1)
    alone = Study("alone", workers=0)
    alone.add(points(0, 20))
    for each in (study, alone):
        each.add(targets=labels(20))
    assert study.plan(**settings).stages["embed"]["disk"] == 0
    counts = [each.fit(**settings).computed["bags_embedded"] for each in (study, alone)]
    assert counts == [0, 20]
    np.testing.assert_allclose(study.predict()["y"], alone.predict()["y"], atol=1e-8)


def test_auto_gives_balanced_vectors_and_a_fit_reuses_them_after_the_study_has_grown(study):
    first = study.embed(output="v.zarr")
    dataset = xarray.open_zarr("v.zarr").load()
    shares = 2 * dataset["embedding"].var("bag").groupby("view").sum()
    np.testing.assert_allclose(shares, 1 / len(first.views))
    study.add(points(20, 30))
    assert study.embed().computed["bags_embedded"] == 30
    study.add(targets=labels(40))
    fitted = study.fit()
    assert fitted.computed["bags_embedded"] == 0
    assert fitted.settings["views"].keys() <= first.views.keys()


def test_a_fit_does_not_use_an_encoder_whose_scaling_no_longer_suits(study):
    study.embed(AXES)
    study.add(points(20, 20, shift=100.0))
    study.embed(AXES)
    study.add(targets=labels(40))
    fitted = study.fit(AXES, **FIXED)
    assert fitted.computed["bags_embedded"] == 40
    assert "are not used" in " ".join(fitted.notes)
    study.gc(keep=1)
    assert study.embed(AXES).computed["bags_embedded"] == 0


def test_embed_after_a_fit_reuses_its_embeddings(study):
    study.add(targets=labels(12))
    study.fit(AXES, **FIXED)
    assert study.embed(like=1, output="v/").computed["bags_embedded"] == 0
    assert_same(read("v/"), expected(points(0, 20), points(0, 12)))


def test_two_first_runs_that_race_agree_on_one_encoder(study, monkeypatch):
    write, rival = frozen_encoders.write, []

    def write_after_a_rival(*arguments):
        monkeypatch.setattr(frozen_encoders, "write", write)
        study.add(points(20, 5))
        rival.append(Study("study", workers=0).embed(AXES))
        return write(*arguments)

    monkeypatch.setattr(frozen_encoders, "write", write_after_a_rival)
    assert study.embed(AXES, output="v/").encoder == rival[0].encoder
    assert_same(read("v/"), expected(points(0, 20), points(0, 25)))


def test_damaged_embeddings_are_computed_again(study, tmp_path):
    study.embed(AXES)
    (chunk,) = (tmp_path / "study/embeddings").glob("*/*/values/c/0/0")
    chunk.write_bytes(b"\0" + chunk.read_bytes()[:-1])
    with pytest.warns(DistregWarning, match="computed again"):
        study.embed(AXES, output="v/")
    assert_same(read("v/"), expected(points(0, 20), points(0, 20)))


def test_a_bag_waits_for_its_covariate(tmp_path):
    study = Study(tmp_path / "study", workers=0)
    ages = pd.DataFrame({"bag": [f"b{n}" for n in range(6)], "age": np.arange(6.0), "y": 1.0})
    study.add(points(0, 6), targets=ages[:5], target="y", covariate="age")
    with pytest.warns(DistregWarning, match="'b5'"):
        first = study.embed(AXES)
    assert (first.n_bags, first.n_waiting, first.views) == (5, 1, {"sliced": 6, "covariates": 1})
    study.add(targets=ages)
    assert study.embed(AXES).computed["bags_embedded"] == 1


def test_the_command(study, tmp_path):
    line = "embed study --embedding sliced --set embedding.n_directions=2 --ignore x2"
    (tmp_path / "c.toml").write_text('[embed]\noutput = "v.zarr"')
    result = distreg(f"{line} --config c.toml")
    assert (result["n_bags"], result["written"], len(read("v.zarr"))) == (20, True, 20)
    before = files_in(tmp_path)
    assert "did not write" in refusal(f"{line} -o study")
    assert "of the study itself" in refusal(f"{line} -o study/tiles/mine")
    assert "end the output's name in .zarr" in refusal(f"{line} -o v.txt")
    assert "needs labels" in refusal("embed study --set embedding.max_points=auto -o w.zarr")
    assert files_in(tmp_path) == before
    assert "no vectors" in refusal("embed study --embedding exact -o v.zarr")
    assert len(read("v.zarr")) == 20
    assert not distreg("embed study --embedding exact --forget")["forgotten"]
    distreg("embed study --embedding exact")
    assert "no vectors" in refusal("embed study --embedding exact -o v.zarr")

    store, settings = ZarrStore.at("study"), Config.load(None, {"embedding": {"name": "exact"}})
    key = freezing.frozen_key(catalogs.load(store), settings.settings.embedding)
    assert [distreg(f"{line} --forget")["forgotten"] for _ in range(2)] == [True, False]
    study.gc()
    assert (store.children("frozen"), len(store.children("embeddings"))) == ([key], 1)


def test_no_output_overwrites_a_file_that_was_added(study, tmp_path):
    points(20, 2).to_parquet("more.parquet")
    study.add("more.parquet", targets=labels(22), target="y")
    study.fit(AXES, **FIXED)
    before = files_in(tmp_path)
    for command in ("embed study", "predict study", "export study --embeddings"):
        assert "was added to the study" in refusal(f"{command} -o more.parquet")
    assert files_in(tmp_path) == before
    (tmp_path / "more.parquet").unlink()
    for _ in range(2):
        assert study.write_predictions(output="more.parquet").n_predictions == 22


def test_a_scheduled_run_needs_no_target_and_never_takes_in_its_own_output(tmp_path):
    sections = {"data": {"target": None, "files": "**/*.parquet"}, "embed": {"output": "vectors/"}}
    path = write_config(tmp_path, regression=dict.fromkeys(FIXED), **sections)
    config = Config.load(path)
    study, counts = Study(config.study, workers=0), []
    for day in (0, 1, 1):
        if not (file := tmp_path / f"{day}.parquet").exists():
            points(10 * day, 10).to_parquet(file)
        result = study.refresh(config)
        counts.append((result.embed.computed["bags_embedded"], result.embed.written))
        assert (result.fit, result.skipped_files) == (None, [])
    assert counts == [(10, True), (10, True), (0, False)]
    assert len(read(tmp_path / "vectors")) == 20
    assert [bool(entry.output) for entry in study.history().runs] == [True, True, False]


def test_a_scheduled_run_that_embeds_and_fits_embeds_each_bag_once(tmp_path):
    deliver(tmp_path, "inbox/a.csv", long_table(0, 12))
    result = Study(tmp_path / "study", workers=0).refresh(write_config(tmp_path, embed={}))
    assert [step.computed["bags_embedded"] for step in (result.embed, result.fit)] == [12, 0]
