"""Linked studies, against studies that copied the same store."""

import os
import re
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import zarr

from distreg_dask import DistregWarning, InputError, RunError, Study
from distreg_dask.readers import limits
from tests.zarr_layouts import (
    IGNORE_ZARR_WARNINGS,
    LAYOUTS,
    assert_holds,
    catalog_of,
    chunks_read,
    make_bags,
    stored_bags,
    write_arrays,
)

pytestmark = IGNORE_ZARR_WARNINGS
FIT = {"n_directions": 2, "n_quantiles": 4, "kernel": "laplace", "length_scale": 3.0, "ridge": 0.01}
write_store = LAYOUTS["offsets"]


@pytest.fixture(autouse=True)
def small_links(monkeypatch):
    monkeypatch.setattr(limits, "portion_rows", lambda columns: 50)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "site" / "bags.zarr"


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path / "site" / "study", workers=0)


@pytest.fixture
def fitted(study, source):
    write_store(source, make_bags(9))
    study.add(source, link=True, target="y")
    study.fit("sliced", **FIT)
    return study


def files_of(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_ctime_ns for path in files}


@pytest.mark.parametrize(
    ("layout", "zarr_format"),
    [("sharded", 3), ("counts", 2), ("lengths", 3), ("long", 3), ("members", 2), ("xarray", 2)],
)
def test_a_store_grows_and_changes(study, source, layout, zarr_format):
    write = partial(LAYOUTS[layout], zarr_format=zarr_format)
    bags, folder = make_bags(10), source.with_name("study")
    write(source, make_bags(7))
    assert study.add(source, link=True, target="y").added == 7
    before = files_of(source)

    write(source, bags)
    assert study.verify().ok
    with chunks_read() as read:
        result = study.add(source, link=True)
    assert (result.added, result.unchanged) == (3, 7)
    # A bag that lies partly in a rewritten chunk is read whole, and the first ones lie in none.
    untouched = {key for key, _ in before.items() & files_of(source).items()}
    assert read
    assert not [key for key in read & untouched if re.match(r"(?!column)\w+/(c/)?0", key)]
    assert_holds(folder, bags)

    bags["b02"][-1, 1] += 1
    write(source, bags)
    assert study.verify().damaged_bags == ["b02"]
    with pytest.raises(InputError, match=r"1 bag \('b02'\).*--replace"):
        study.add(source, link=True)
    assert study.add(source, link=True, replace=True).replaced == 1
    assert_holds(folder, bags)
    assert catalog_of(folder).fields["y"].tolist() == [
        bags[b][0, 0] for b in catalog_of(folder).ids
    ]


def test_a_linked_study_predicts_as_a_copied_one(study, source, tmp_path):
    bags, random = make_bags(12), np.random.default_rng(0)
    LAYOUTS["columns"](source, bags)
    count = sum(map(len, bags.values()))
    arrays = {
        "w": random.uniform(size=count),
        "kind": random.choice(["p", "q"], count),
        "z": np.where(random.uniform(size=count) < 0.1, np.nan, random.uniform(size=count)),
        "age": np.where(np.arange(12) == 4, np.nan, np.arange(12.0)),
    }
    write_arrays(source, arrays, chunks=16)
    options = {"weight": "w", "covariate": "age", "missing": "drop", "transform": "z=sqrt"}
    copy = Study(tmp_path / "copy", workers=0)
    for each in (study, copy):
        with pytest.warns(match="dropped|no row is left of 1 bag: .b04"):
            assert each.add(source, link=each is study, target="y", **options).added == 11
        each.fit("sliced", **FIT)
    pd.testing.assert_frame_equal(study.predict(), copy.predict())
    pd.testing.assert_frame_equal(study.predict(by="kind"), copy.predict(by="kind"))
    linked, copied = catalog_of(source.with_name("study")), catalog_of(tmp_path / "copy")
    for name in ("size", "effective", "digest", "field:age"):
        np.testing.assert_array_equal(linked.bags[name], copied.bags[name])


def test_a_refresh_reads_only_what_has_changed(fitted, source):
    with chunks_read() as read:
        assert fitted.add(source, link=True).version == 1
        assert fitted.fit("sliced", **FIT).created is False
    assert read <= {"offsets/c/2"}

    zarr.open_array(source / "y")[1] = 7.0
    with pytest.raises(RunError, match=r"1 bag \('b01'\) changed"):
        fitted.fit("sliced", **FIT)
    with chunks_read() as read:
        assert fitted.add(source, link=True).relabelled == 1
    assert read <= {"offsets/c/2", "y/c/0", "ids/c/0"}
    assert fitted.fit("sliced", **FIT).computed["bags_embedded"] == 0


def test_stored_embeddings_do_not_hide_a_change(fitted, source):
    expected, chunk = fitted.predict(), source / "points/c/0/0"
    content, status = chunk.read_bytes(), chunk.stat()
    zarr.open_array(source / "points")[0, 0] = 9.0
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))
    commands = [
        fitted.predict,
        fitted.embeddings,
        fitted.gram,
        lambda: fitted.fit("sliced", **FIT),
        lambda: fitted.evaluate("sliced", **FIT),
        lambda: fitted.embed("sliced"),
        lambda: stored_bags(source.with_name("study")),
    ]
    for command in commands:
        with pytest.raises(RunError, match=r"1 bag \('b00'\) changed.*bags.zarr.*--link --replace"):
            command()
    assert len(fitted.predict({"bag": ["new"], "x1": [0.0], "x2": [1.0]})) == 1

    chunk.write_bytes(content)
    pd.testing.assert_frame_equal(fitted.predict(), expected)


@pytest.mark.parametrize("fault", ["deleted", "cut short"])
def test_a_lost_chunk_names_its_bags_until_they_are_removed(fitted, source, fault):
    chunk = source / "points/c/0/0"
    chunk.unlink() if fault == "deleted" else chunk.write_bytes(chunk.read_bytes()[:9])
    with pytest.raises(RunError, match=r"1 bag \('b00'\) changed or vanished"):
        fitted.predict()
    with pytest.raises(InputError, match=r"has lost.*'b00'" if fault == "deleted" else "be read"):
        fitted.add(source, link=True, replace=True)
    fitted.remove("b00")
    assert len(fitted.predict()) == 8


def test_changes_of_metadata_and_of_size_are_noticed(fitted, source):
    points = zarr.open_array(source / "points")
    points.attrs["scale_factor"] = 2.0
    with pytest.raises(RunError, match="9 bags"):
        fitted.predict()
    del points.attrs["scale_factor"]
    points.resize((points.shape[0] + 20, 2))  # A writer has begun to append.
    assert len(fitted.predict()) == 9
    points.resize((points.shape[0] - 21, 2))
    with pytest.raises(RunError, match=r"1 bag \('b08'\)"):
        fitted.predict()
    shutil.rmtree(source)
    with pytest.raises(RunError, match="9 bags"):
        fitted.predict()
    (damage, *_) = fitted.verify().damaged
    assert (damage.kind, "distreg remove" in damage.remedy) == ("source", True)


def test_upkeep_never_touches_or_copies_the_source(fitted, source):
    before, folder = files_of(source), source.with_name("study")
    fitted.remove([f"b0{bag}" for bag in range(1, 8)])
    fitted.gc()
    assert not list(folder.glob("shards/*/points"))
    assert_holds(folder, {bag: make_bags(9)[bag] for bag in ("b00", "b08")})
    fitted.remove("b00", "b08")
    fitted.gc()
    assert not list(folder.glob("shards/link-*"))
    assert files_of(source) == before


@pytest.mark.parametrize("file", ["zarr.json", "digest/c/0/0"])
def test_a_damaged_link_is_mended_by_adding_the_store_again(fitted, source, file):
    folder = source.with_name("study")
    (folder / catalog_of(folder).shards[0] / file).write_bytes(b"damage")
    assert [damage.kind for damage in fitted.verify().damaged] == ["points"]
    assert fitted.add(source, link=True).unchanged == 9
    assert fitted.verify().ok


def test_a_study_and_its_source_can_move(fitted, source, tmp_path):
    expected = fitted.predict()
    source.parent.rename(tmp_path / "moved")
    together = Study(tmp_path / "moved/study", workers=0)
    with chunks_read() as read:
        pd.testing.assert_frame_equal(together.predict(), expected)
        together.add(tmp_path / "moved/bags.zarr", link=True)
    assert read <= {"offsets/c/2"}

    (tmp_path / "moved/study").rename(tmp_path / "alone")
    alone = Study(tmp_path / "alone", workers=0)
    assert alone.verify().ok

    (tmp_path / "moved/bags.zarr").rename(tmp_path / "elsewhere.zarr")
    assert len(alone.verify().damaged_bags) == 9
    assert alone.add(tmp_path / "elsewhere.zarr", link=True).unchanged == 9
    assert alone.fit("sliced", **FIT).computed["bags_embedded"] == 0


def test_bags_pass_between_links_and_copies(fitted, source):
    folder, bags = source.with_name("study"), make_bags(9)
    fitted.add({"bag": ["b03"], "x1": np.float32([1]), "x2": np.float32([2])}, append=True)
    bags["b03"] = np.vstack([bags["b03"], [[1, 2]]])
    assert fitted.add(source, link=True).unchanged == 9
    assert_holds(folder, bags)

    assert fitted.add(source).unchanged == 9
    source.rename(source.with_name("aside"))
    assert_holds(folder, bags)

    source.with_name("aside").rename(source)
    assert fitted.add(source, link=True, replace=True).replaced == 1
    fitted.gc()
    assert not list(folder.glob("shards/*/points"))
    assert_holds(folder, make_bags(9))


def test_stores_of_one_bag_each(study, source):
    bags = make_bags(3)
    for bag, points in bags.items():
        zarr.create_array(source.parent / "in" / f"{bag}.zarr", data=points)
    assert study.add(source.parent / "in", link=True).added == 3
    assert_holds(source.with_name("study"), bags)
    zarr.open_array(source.parent / "in/b01.zarr").append(np.ones((1, 2)))
    assert study.verify().damaged_bags == ["b01"]


def test_a_dry_run_writes_nothing(study, source):
    write_store(source, make_bags(3))
    assert study.add(source, link=True, dry_run=True).added == 3
    assert not source.with_name("study").exists()


def test_what_cannot_be_linked_is_refused(study, source, tmp_path):
    (tmp_path / "a.csv").write_text("bag,x\na,1\n")
    with pytest.raises(InputError, match=r"not a Zarr store.*Leave out --link"):
        study.add(tmp_path / "a.csv", link=True)
    write_arrays(source, {"points": np.ones((6, 2)), "ids": np.array(list("aabbaa"))})
    with pytest.raises(InputError, match=r"rows of bag 'a' are scattered.*leave out --link"):
        study.add(source, link=True)
    with pytest.raises(InputError, match="--link or --append"):
        study.add(source, link=True, append=True)

    bags = make_bags(12)
    for name, ids in (("first", list(bags)), ("repeated", [*list(bags)[:-1], "b00"])):
        write_store(tmp_path / f"{name}.zarr", bags)
        write_arrays(tmp_path / f"{name}.zarr", {"ids": np.array(ids)})
    with pytest.raises(InputError, match="'b00' is repeated"):
        study.add(tmp_path / "repeated.zarr", link=True)
    write_store(tmp_path / "second.zarr", {"b00": bags["b01"]})
    with pytest.raises(InputError, match=r"'b00'.*one store"):
        study.add(tmp_path / "first.zarr", tmp_path / "second.zarr", link=True)
    assert not source.with_name("study").exists()


def test_a_lost_chunk_of_labels_is_not_taken_for_zeros_in_silence(study, source):
    write_store(source, make_bags(14))
    study.add(source, link=True, target="y")
    (source / "y/c/0").unlink()
    with pytest.warns(match="'y' lacks 1 chunk, read as 0"):
        study.add(source, link=True)


@pytest.mark.filterwarnings("ignore::distreg_dask.DistregWarning")
@pytest.mark.parametrize("layout", ["offsets", "members"])
def test_missing_codes_are_left_out_of_linked_bags(study, source, layout):
    bags, folder = make_bags(4), source.with_name("study")
    bags["b01"][0, 0] = bags["b03"][2, 1] = -9999  # The first is also its bag's label.
    LAYOUTS[layout](source, {bag: bags[bag] for bag in ("b00", "b01", "b02")})
    with pytest.raises(InputError, match=r"bag 'b01'.*missing"):
        study.add(source, link=True, target="y", missing_code=-9999)
    study.add(source, link=True, target="y", missing_code=-9999, missing="drop")
    LAYOUTS[layout](source, bags)
    assert study.add(source, link=True).added == 1
    assert_holds(folder, {bag: rows[(rows != -9999).all(axis=1)] for bag, rows in bags.items()})
    catalog = catalog_of(folder)
    assert catalog.ids[np.isnan(catalog.fields["y"])].tolist() == ["b01"]


def test_a_linked_store_has_its_missing_codes_matched_before_it_is_unpacked(study, source):
    stored = np.int16([[2, 4], [-9999, 6], [8, 10], [12, 14]])
    arrays = {"points": stored, "offsets": np.array([0, 3, 4]), "ids": np.array(["a", "b"])}
    write_arrays(source, arrays)["points"].attrs["scale_factor"] = 0.5
    with pytest.warns(DistregWarning, match="dropped 1 row"):
        study.add(source, link=True, missing_code=-9999, missing="drop")
    assert_holds(source.with_name("study"), {"a": [[1, 2], [4, 5]], "b": [[6, 7]]})
