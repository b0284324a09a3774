"""Public data sets, read as they are published, against pandas and plain byte arithmetic."""

import numpy as np
import pandas as pd

from distreg_dask.readers import ReadOptions, read_targets


def read_target_table(result, **options):
    return read_targets(ReadOptions.of(**options), result.schema, result.parts.ids)


def test_musk1(read, real_data):
    path = real_data / "musk1/clean1.data"
    result = read(path, no_header=True, bag="c1", ignore="c2", target="c169")
    np.testing.assert_array_equal(result.bags.points, pd.read_csv(path, header=None).iloc[:, 2:-1])
    assert (len(result.parts), sum(result.field("c169"))) == (92, 47)


def test_freesolv(read, real_data):
    result = read(real_data / "freesolv/atoms.csv", bag="molecule")
    assert (result.schema.features, len(result.rows)) == (("charge", "atom_type"), 11_613)
    assert len(read_target_table(result, targets=real_data / "freesolv/targets.csv").ids) == 642


def test_chem97(read, real_data):
    path = real_data / "chem97/Chem97.csv"
    features = ["gender", "age", "gcsescore"]
    result = read(path, bag="school", features=features, target="score", aggregate="mean")
    means = pd.read_csv(path).groupby("school", sort=False).score.mean()
    np.testing.assert_allclose(result.field("score"), means)
    assert result.schema.extras == ("lea",)


def test_us_states(read, real_data):
    result = read(real_data / "us_states/poststrat_df.csv", bag="state", weight="n")
    assert (result.bags.weights == 0).sum() == 153
    assert result.schema.categorical == ("eth", "age", "educ")


def test_a_cohort_of_fcs_files(read, real_data):
    options = {"targets": real_data / "aml/fcs_info.csv", "target": "Label"}
    result = read(real_data / "aml", transform=["log10", "FS Lin=none"], **options)
    assert result.bags.points.shape == (10_000, 7)
    assert "CD45-ECD" in result.schema.numeric
    table = read_target_table(result, **options)
    assert sorted(table.ids) == sorted(result.parts.ids)
    assert set(table.fields["dataset"]) == {"train", "test"}


def test_24_bit_fcs(read, real_data):
    path = real_data / "fcs_instruments/Cytek_xP5.fcs"
    points = read(path).bags.points
    counts = np.frombuffer(path.read_bytes(), np.uint8, 23_126 * 24, 4096).reshape(-1, 8, 3)
    counts = counts @ [2**16, 2**8, 1]
    np.testing.assert_array_equal(points[:, :2], counts[:, 1:3])
    np.testing.assert_allclose(points[:, 2:], 10 ** (4 * counts[:, 3:] / 1024))
