import errno
import os

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr

from distreg_dask.errors import InputError, without_secrets
from distreg_dask.readers import ReadOptions, expand, gather, list_sources


def names(patterns, **keywords):
    return [os.path.basename(source.name) for source in expand(patterns, **keywords)]


def test_folders_and_patterns(save, tmp_path):
    for name in ("b.csv", "_c.csv", "a[1].CSV.gz", "sub/d.tsv", ".a.csv", "_SUCCESS", "README.txt"):
        save("x\n1\n", name)
    assert names(tmp_path) == ["_c.csv", "a[1].CSV.gz", "b.csv", "d.tsv"]
    assert names([tmp_path / "a[1].CSV.gz", tmp_path / "b*", tmp_path / "b.csv"]) == [
        "a[1].CSV.gz",
        "b.csv",
    ]
    assert names(tmp_path / "*.fcs", allow_empty=True) == []
    with pytest.raises(InputError, match="no such file"):
        expand(tmp_path / "*.fcs")


@pytest.mark.parametrize(
    "pattern", ["*.csv", "*/*.csv", "**/*.csv", "s*/**/?.csv", "*/deep/*.csv", "[ab].csv"]
)
def test_patterns_match_what_the_standard_library_matches(save, tmp_path, pattern):
    for name in ("a.csv", "c.csv", "sub/d.csv", "sub/deep/e.csv", "other/deep/f.csv", "sub/g.tsv"):
        save("x\n1\n", name)
    found = [source.name for source in expand(tmp_path / pattern)]
    assert found == sorted(map(str, tmp_path.glob(pattern)))


@pytest.mark.parametrize("pattern", ["", "*", "*.csv", "**/*.csv"])
def test_a_dangling_link_is_a_fault_that_hides_no_other_file(save, tmp_path, pattern):
    files = [save("x\n1\n", name) for name in ("a.csv", "c.csv")]
    (tmp_path / "b.csv").symlink_to("nowhere")
    listing = list_sources(tmp_path / pattern)
    assert [source.name for source in listing.sources] == list(map(str, files))
    assert (list(listing.faults), listing.root) == ([f"{tmp_path}/b.csv"], str(tmp_path))
    with pytest.raises(InputError, match=r"b\.csv cannot be opened.*leads to nothing"):
        expand(tmp_path / pattern, allow_empty=True)


@pytest.mark.parametrize("pattern", ["", "*.csv", "a.csv"])
def test_an_inbox_behind_a_dangling_link_is_not_an_empty_one(tmp_path, pattern):
    assert list_sources(tmp_path / "mount/inbox" / pattern).faults == {}
    (tmp_path / "mount").symlink_to("nowhere")
    (fault,) = list_sources(tmp_path / "mount/inbox" / pattern).faults.values()
    assert "the link mount leads to nothing" in fault


def deny(monkeypatch, function, denied, code=errno.EACCES):
    """Make a function of `os` fail for one path. File modes would not stop root."""
    original = getattr(os, function)

    def guarded(path, *arguments, **options):
        if str(path) == str(denied):
            raise OSError(code, os.strerror(code), str(path))
        return original(path, *arguments, **options)

    monkeypatch.setattr(os, function, guarded)


@pytest.mark.parametrize("pattern", ["", "*", "*/*.csv", "**/*.csv", "**"])
@pytest.mark.parametrize(
    ("function", "name", "code"), [("scandir", "b", errno.EACCES), ("stat", "b/2.csv", errno.EIO)]
)
def test_what_cannot_be_examined_is_a_fault(
    save, tmp_path, monkeypatch, pattern, function, name, code
):
    first, _, last = (save("x\n1\n", name) for name in ("a/1.csv", "b/2.csv", "c/3.csv"))
    deny(monkeypatch, function, tmp_path / name, code)
    listing = list_sources([tmp_path / pattern])
    assert [source.name for source in listing.sources] == [str(first), str(last)]
    assert list(listing.faults) == [str(tmp_path / name)]
    with pytest.raises(InputError, match=os.strerror(code)):
        expand(tmp_path / pattern)


def test_a_folder_that_can_hold_no_match_is_no_fault(save, tmp_path, monkeypatch):
    save("x\n1\n", "day1/a.csv")
    save("x\n1\n", "private/b.csv")
    deny(monkeypatch, "scandir", tmp_path / "private")
    assert names(tmp_path / "day*/*.csv") == ["a.csv"]


def test_a_partitioned_folder_is_never_read_in_part(save, tmp_path, monkeypatch):
    for name in ("lake/day=1/a.parquet", "lake/day=2/a.parquet"):
        pd.DataFrame({"x": [1]}).to_parquet(save("", name))
    deny(monkeypatch, "scandir", tmp_path / "lake/day=2")
    listing = list_sources(tmp_path)
    (lake,) = listing.sources
    assert [file.name for file in lake.members] == [f"{tmp_path}/lake/day=1/a.parquet"]
    assert list(listing.faults) == [f"{tmp_path}/lake/day=2"]
    with pytest.raises(InputError, match="permissions"), gather([lake], ReadOptions(bag="day")):
        pass


@pytest.mark.parametrize(
    ("patterns", "root"),
    [
        (["in"], "in"),
        (["in/"], "in"),
        (["in/a.csv"], "in"),
        (["in/day*/x/*.csv"], "in"),
        (["in/x/**/*.csv", "in/xy"], "in"),
    ],
)
def test_the_root_is_the_same_before_and_after_files_arrive(save, tmp_path, patterns, root):
    patterns = [f"{tmp_path}/{pattern}" for pattern in patterns]
    assert list_sources(patterns).root == f"{tmp_path}/{root}"
    save("x\n1\n", "in/a.csv")
    assert list_sources(patterns).root == f"{tmp_path}/{root}"
    assert list_sources([*patterns, "memory://elsewhere"]).root == ""


def test_a_source_knows_when_its_newest_file_changed(save, tmp_path):
    for name, time in {"a.csv": 1e9, "lake/k=1/a.parquet": 3e9, "lake/k=2/a.parquet": 2e9}.items():
        os.utime(save("x\n1\n", name), (0, time))
    assert [source.modified() for source in expand([tmp_path, {"x": [1]}])] == [1e9, 3e9, 0]


def test_a_stamp_changes_when_the_content_does(save, tmp_path):
    array = zarr.create_array(tmp_path / "bags.zarr", data=np.ones((2, 2, 2)))
    save("bag,x\na,1\n")
    before = expand(tmp_path)
    assert expand(tmp_path) == before
    array[0] = np.arange(4).reshape(2, 2)
    save("bag,x\na,10\n")
    assert all(old.stamp != new.stamp for old, new in zip(before, expand(tmp_path), strict=True))


def test_one_file_per_bag(read, save, tmp_path):
    save("x\n1\n2\n", "007.csv")
    save("X\n3\n", "p.1.csv")
    targets = save("file,y\n007.csv,1\n", "labels.csv")
    result = read(tmp_path, targets=targets)
    assert result.rows == [("007", 1), ("007", 2), ("p.1", 3)]
    assert read(save("x\n4\n", "later.csv"), result.schema).rows == [("later", 4)]


def test_files_of_one_name_are_not_merged_by_accident(read, save, tmp_path):
    save("x\n1\n", "p1/cells.csv")
    save("x\n2\n", "p2/cells.csv")
    with pytest.raises(InputError, match=r"both be bag 'cells'.*--bag-from folder"):
        read(tmp_path)
    assert read(tmp_path, bag_from="folder").rows == [("p1", 1), ("p2", 2)]


def test_urls(read):
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe("/inbox/a.csv", b"bag,x1\na,1\n")
    zarr.create_array("memory://inbox/b.zarr", data=np.full((1, 1, 1), 2.0))
    try:
        result = read("memory://inbox")
    finally:
        filesystem.rm("/inbox", recursive=True)
    assert result.rows == [("a", 1), ("0", 2)]
    assert result.sources[0].name.startswith("memory://")


@pytest.mark.parametrize(
    ("url", "clean"),
    [
        ("s3://key:se/cret@bucket/a?.csv", "s3://bucket/a?.csv"),
        ("https://token@host.invalid:80/a@b.csv?token", "https://host.invalid:80/a@b.csv"),
        ("abfss://data@lake.dfs.invalid/a.csv?sig=1", "abfss://data@lake.dfs.invalid/a.csv"),
        ("abfss://user:key@lake.dfs.invalid/a.csv", "abfss://lake.dfs.invalid/a.csv"),
        ("abfss://key@data@lake.dfs.invalid/a.csv", "abfss://lake.dfs.invalid/a.csv"),
        ("no 's3://bucket/a.csv?versionId=1' there", "no 's3://bucket/a.csv' there"),
    ],
)
def test_secrets_are_cut_out_of_urls(url, clean):
    assert without_secrets(url) == clean
