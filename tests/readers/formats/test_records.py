"""Arrays of records whose fields are not single numbers or texts."""

import numpy as np
import pytest

from distreg_dask.errors import InputError


@pytest.mark.parametrize("dtype", ["S2", "V2"])
def test_a_field_of_bytes_does_no_harm_if_it_is_left_out(read, tmp_path, dtype):
    rows = [("a", 1.5, b"\xff\xfe"), ("b", 2.5, b"\x80\x01")]
    np.save(tmp_path / "t", np.array(rows, [("bag", "U1"), ("x", "f8"), ("digest", dtype)]))
    assert read(tmp_path / "t.npy", ignore="digest").rows == [("a", 1.5), ("b", 2.5)]
    with pytest.raises(InputError, match=r"'digest'.*bytes"):
        read(tmp_path / "t.npy")


def test_a_field_of_vectors_is_that_many_features(read, tmp_path):
    rows = [("a", [1, 2]), ("b", [3, 4])]
    np.save(tmp_path / "t", np.array(rows, [("bag", "U1"), ("vector", "f4", (2,))]))
    assert read(tmp_path / "t.npy").rows == [("a", 1, 2), ("b", 3, 4)]
