"""The files of a folder that bring no rows are named, and do not stop the others."""

import numpy as np
import pandas as pd
import pytest

from distreg_dask.errors import InputError

FRAME = pd.DataFrame({"bag": ["a", "b"], "x": [1.5, 2.0], "y": [1, 2]})
WRITERS = {
    "snappy.parquet": lambda frame, path: frame.to_parquet(path),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: path.write_text(
        frame.to_json(orient="records", lines=True).strip()
    ),
}


@pytest.mark.parametrize("extension", WRITERS)
def test_empty_parts_among_others_are_passed_over(read, tmp_path, extension):
    for number, part in enumerate([FRAME[:0], FRAME[:1], FRAME[:0], FRAME[1:], FRAME[:0]]):
        WRITERS[extension](part, tmp_path / f"part-{number}.{extension}")
    result = read(tmp_path, target="y")
    assert (result.rows, result.field("y")) == ([("a", 1.5), ("b", 2)], [1, 2])
    assert "3 files with no rows" in result.warnings
    empty = tmp_path / f"part-[02].{extension}"
    assert read(empty, result.schema, skip_bad=True).skipped == []
    for schema in (None, result.schema):
        with pytest.raises(InputError, match=r"part-0.* (has no rows|is empty)"):
            read(empty, schema)


def test_an_empty_file_that_is_a_bag_is_refused(read, tmp_path):
    FRAME[["x"]].to_parquet(tmp_path / "a.parquet")
    FRAME[["x"]][:0].to_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match=r"b\.parquet has no rows"):
        read(tmp_path)


def test_files_that_are_passed_over_are_named_except_the_targets(read, save, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 2)))
    labels = save("bag,y\na,1\n", "labels.csv")
    assert read(tmp_path, targets=labels).notes == []
    save("x1,x2\n1,2\n", "b.csv")
    save("x1,x2\n1,2\n", "000001_0")
    (note,) = read(tmp_path, targets=labels).notes
    assert all(part in note for part in ("2 files", "b.csv", "000001_0"))
