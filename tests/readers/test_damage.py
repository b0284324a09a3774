"""Truncated and mangled files give a short `InputError` or valid bags, and never a traceback."""

import gzip
import io

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distreg_dask import Study
from distreg_dask.errors import InputError

POINTS = np.random.default_rng(0).normal(size=(12, 2)).round(4)
FRAME = pd.DataFrame({"bag": list("abc") * 4, "x1": POINTS[:, 0], "x2": POINTS[:, 1]})
BINARY_FORMATS = ["csv.gz", "parquet", "feather", "xlsx", "npy", "npz", "fcs", "h5ad"]


def bytes_written_by(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def write_h5ad(buffer):
    with h5py.File(buffer, "w") as root:
        root["X"], root["obs/bag"], root["var/names"] = POINTS, list(FRAME.bag), ["x1", "x2"]
        root["obs"].attrs["column-order"], root["var"].attrs["_index"] = ["bag"], "names"


@pytest.fixture(scope="module")
def attempt(read, fcs, tmp_path_factory):
    """Read a file of some format after changing its bytes: the result, or None if it is refused."""
    folder = tmp_path_factory.mktemp("damage")
    text = FRAME.to_csv(index=False).encode()
    files = {
        "csv": text,
        "csv.gz": gzip.compress(text, mtime=0),
        "jsonl": FRAME.to_json(orient="records", lines=True).encode(),
        "parquet": bytes_written_by(FRAME.to_parquet),
        "feather": bytes_written_by(FRAME.to_feather),
        "xlsx": bytes_written_by(lambda buffer: FRAME.to_excel(buffer, index=False)),
        "npy": bytes_written_by(lambda buffer: np.save(buffer, POINTS)),
        "npz": bytes_written_by(lambda buffer: np.savez(buffer, points=POINTS, offsets=[0, 5, 12])),
        "fcs": fcs(POINTS.astype("<f4").tobytes(), [("x1", {}), ("x2", {})], TOT=12),
        "h5ad": bytes_written_by(write_h5ad),
    }

    def attempt(extension, change, read=read):
        path = folder / f"points.{extension}"
        path.write_bytes(change(bytearray(files[extension])))
        try:
            return read(path)
        except InputError as error:
            message = str(error)
        assert path.name in message
        assert len(message) < 600
        return None

    assert all(len(attempt(extension, bytes).rows) == 12 for extension in files)
    return attempt


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    Study(folder).add(FRAME.assign(bag="old"))
    return folder


@pytest.mark.parametrize("extension", BINARY_FORMATS)
@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_always_refused(attempt, extension, fraction):
    assert attempt(extension, lambda content: content[: int(fraction * len(content))]) is None


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
@given(st.floats(0, 1))
def test_truncated_text_keeps_its_complete_rows_right(attempt, extension, fraction):
    result = attempt(extension, lambda content: content[: int(fraction * len(content))])
    if result is not None:
        assert len(set(result.rows) - set(FRAME.itertuples(index=False))) <= 1


@pytest.mark.parametrize("extension", ["csv", "jsonl", *BINARY_FORMATS])
@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_a_mangled_file_is_refused_or_gives_finite_points(attempt, extension, seed):
    random = np.random.default_rng(seed)

    def mangle(content):
        for position in random.integers(len(content), size=random.integers(1, 5)):
            content[position] = random.integers(256)
        return content

    if (result := attempt(extension, mangle)) is not None:
        assert np.isfinite(result.bags.points).all()
        assert result.bags.sizes.all()


@pytest.mark.parametrize("extension", BINARY_FORMATS)
@settings(max_examples=5)
@given(st.floats(0, 1, exclude_max=True))
def test_a_refused_file_leaves_the_study_as_it_was(attempt, study, extension, fraction):
    def content():
        return {file: file.read_bytes() for file in study.rglob("*") if file.is_file()}

    def add(path):
        return Study(study).add(FRAME.assign(bag="new"), path)

    before = content()
    assert attempt(extension, lambda whole: whole[: int(fraction * len(whole))], add) is None
    assert content() == before
