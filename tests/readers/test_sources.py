import os

import fsspec
import numpy as np
import pytest
import zarr

from distreg_dask.errors import InputError, without_secrets
from distreg_dask.readers import expand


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
        ("no 's3://bucket/a.csv?versionId=1' there", "no 's3://bucket/a.csv' there"),
    ],
)
def test_secrets_are_cut_out_of_urls(url, clean):
    assert without_secrets(url) == clean
