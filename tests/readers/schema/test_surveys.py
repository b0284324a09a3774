"""Codes for missing values, replicate weights, and other columns that deserve a warning."""

import h5py
import numpy as np
import pandas as pd
import pytest

from distreg_dask import Bags, Study
from distreg_dask.cli import execute
from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, read_targets

COUNT = 120


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    columns = {
        "bag": np.repeat(["a", "b", "c", "d"], COUNT // 4),
        "age": rng.integers(18, 100, COUNT).astype(float),
        "income": rng.lognormal(10, 1, COUNT).round(),
        "height": rng.normal(1.7, 0.1, COUNT),
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize(
    ("column", "codes", "dtype"),
    [
        ("height", ["-9999"], "f8"),
        ("height", ["-999.9"], "f4"),
        ("height", ["-9", "-8"], "f8"),
        ("height", ["9.96921e+36"], "f4"),
        ("age", ["998", "999"], "i2"),
        ("income", ["-9999"], "f8"),
        ("income", ["9999999"], "i8"),
    ],
)
def test_far_out_codes_get_a_warning_whose_advice_works(read, people, column, codes, dtype):
    people.loc[:3, column] = np.resize(np.array(codes, float), 4)
    people = people.astype({column: dtype})
    (note,) = read(people).notes
    assert repr(column) in note
    assert note.endswith(" ".join(f"--missing-code={code}" for code in codes) + ".")
    result = read(people, missing_code=codes, missing="drop")
    np.testing.assert_array_equal(result.bags.points, people.iloc[4:, 1:].to_numpy(float))
    assert "--missing-code" not in result.warnings


def test_zeros_top_codes_and_long_tails_get_no_warning(read, people):
    people.loc[:9, ["age", "height"]] = [99, 0]
    people.loc[:1, "income"] = 31_415_926
    assert read(people).notes == []


def test_codes_are_noticed_in_arrays_weights_and_fields(read, people):
    points = people[["age", "height"]].to_numpy(copy=True)
    points[:2, 1] = -9999
    assert "-9999" in read(Bags.from_arrays([points])).warnings
    people.loc[:1, "age"] = 9999
    assert "'age'" in read(people, weight="age").warnings
    assert "'age'" in read(people, target="age", aggregate="mean").warnings
    people["y"] = people.bag.map({"a": 1.5, "b": 2.5, "c": 2.0, "d": -999})
    assert "'y'" in read(people, target="y", ignore="age").warnings


def test_a_code_is_missing_in_any_spelling_and_before_a_transform(read, save):
    path = save('bag,x\na,1\na,-9999\na,-9999.00\na,-9.999e3\na,"-9,999.0"\na,−9999\na,100\n')
    options = {"missing_code": -9999, "transform": "log10"}
    with pytest.raises(InputError, match=r"row 3, column 'x'.*5 missing values"):
        read(path, **options)
    assert read(path, missing="drop", **options).rows == [("a", 0), ("a", 2)]
    assert read(path, missing="impute", **options).counts["imputed_values"] == 5


def test_a_code_is_found_after_rounding_to_float32_and_its_neighbours_are_kept(read):
    rounded = np.array([-999.9, 99_999_999, 1], np.float32)
    options = {"missing_code": [-999.9, 99_999_999], "missing": "drop"}
    assert read({"bag": [*"aaa"], "x": rounded}, **options).rows == [("a", 1)]
    widened = [float(rounded[0]), 99_999_999, 1e8, -999.91]
    assert read({"bag": [*"aaaa"], "x": widened}, **options).rows == [("a", 1e8), ("a", -999.91)]


def test_codes_are_missing_in_weights_covariates_and_targets_but_not_in_ids(read, save):
    path = save(
        "bag,x,w,c,y,state,site\n"
        "-9,1,1,5,2,-9,-9\n-9,2,3,5,-9,-9.0,-9\n-9,3,-9,5,8,-9,-9\n"
        "b,4,1,-9,3,1,1\nb,5,1,6,-9,1,1\n"
    )
    roles = {"weight": "w", "covariate": "c", "target": ["y", "state"], "group": "site"}
    result = read(
        path, missing_code=-9, missing="drop", aggregate="mean", categorical="state", **roles
    )
    assert result.rows == [("-9", 1), ("-9", 2), ("b", 5)]
    np.testing.assert_array_equal(result.field("y"), [2, np.nan])
    assert [result.field(name) for name in ("c", "state", "site")] == [
        [5, 6],
        ["", "1"],
        ["-9", "1"],
    ]


def test_later_files_and_bags_in_memory_keep_the_codes(read, save):
    schema = read(save("bag,x1\na,1\n"), missing_code=-9999, missing="drop").schema
    later = save("bag,x1\nb,-9999\nb,-8\nb,2\n")
    assert read(later, schema).rows == [("b", -8), ("b", 2)]
    assert read(Bags.from_arrays([[-9999.0, 3.0]], ids=["c"]), schema).rows == [("c", 3)]


def test_a_negative_code_parses_on_the_command_line(save, tmp_path):
    path, study = save("bag,x\na,1\na,-9999\na,-99.9\nb,2\n"), tmp_path / "study"
    codes = ["--missing-code", "-9999", "--missing-code", "-99.9"]
    assert execute(["add", str(study), str(path), *codes, "--missing", "drop"]) == 0
    assert Study(study).status().n_points == 2


@pytest.mark.parametrize(
    ("weight", "replicate", "is_named"),
    [("PWGTP", "PWGTP{}", True), ("W_FSTUWT", "W_FSTR{}", True), ("perwt", "repwtp{:02}", False)],
)
def test_replicate_weights_get_a_warning_whose_advice_works(
    read, people, weight, replicate, is_named
):
    rng = np.random.default_rng(1)
    people[weight] = rng.uniform(20, 200, COUNT)
    for number in range(1, 21):
        people[replicate.format(number)] = people[weight] * rng.choice([0.5, 1.5], COUNT)
    options = {"weight": weight} if is_named else {}
    (note,) = read(people, **options).notes
    assert "20 columns" in note
    assert "replicate weights" in note
    result = read(people, ignore=note.split("'")[-2], **options)
    assert result.schema.features == ("age", "income", "height", *[weight] * (not is_named))


def test_other_numbered_columns_are_not_replicate_weights(read, people):
    rng = np.random.default_rng(1)
    for number in range(1, 21):
        people[f"weight{number}"] = rng.normal(60, 5, COUNT)
        people[f"spent{number}"] = people.age * rng.uniform(0, 0.1, COUNT)
    assert read(people, weight="age").notes == []


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_durations_are_said_to_be_seconds_and_are_not_taken_for_codes(read, people, tmp_path, form):
    people["wait"] = pd.to_timedelta(np.arange(COUNT) % 5, "s")
    getattr(people, f"to_{form}")(path := tmp_path / f"points.{form}")
    (note,) = (result := read(path)).notes
    assert "'wait' hold durations" in note
    assert result.bags.points[:5, 3].tolist() == [0, 1, 2, 3, 4]
    assert read(path, features=["age", "wait"]).notes == []


@pytest.mark.parametrize("form", ["{} days", "1h {}m", "2h{}m30s"])
def test_durations_that_become_categories_get_a_warning(read, people, form):
    people["wait"] = [form.format(row % 9) for row in range(COUNT)]
    assert "'wait' look like durations" in read(people).warnings
    assert read(people, categorical="wait").notes == []


def test_a_covariate_of_dates_gets_a_warning(read, people):
    people["seen"] = pd.date_range("2024-01-01", periods=4).repeat(COUNT // 4)
    assert "'seen' hold dates" in read(people, covariate="seen").warnings


def test_spellings_of_a_covariate_get_a_warning_in_either_table(read, people):
    labels = {"bag": [*"abcd"], "y": [1, 2, 3, 4], "region": ["north", "NORTH", "south", "south"]}
    said = "Column 'region' has the separate categories 'NORTH', 'north'"
    options = ReadOptions.of(targets=labels, covariate="region")
    assert said in " ".join(read_targets(options, None, "abcd").notes)
    assert said in read(people.merge(pd.DataFrame(labels)), covariate="region").warnings


def test_ids_that_differ_in_case_are_separate_bags_with_a_warning(read, save):
    together = save("bag,x\nAshby,1\nBourne,2\nashby,3\n")
    apart = [save("bag,x\nÉze,1\nBourne,2\n", "a.csv"), save("bag,x\nBourne,3\nÉZE,4\n", "b.csv")]
    assert read(together).rows == [("Ashby", 1), ("Bourne", 2), ("ashby", 3)]
    assert "separate bags: 'Ashby', 'ashby'." in read(together).warnings
    assert "separate bags: 'ÉZE', 'Éze'." in read(apart).warnings
    assert read([apart[0], together], where="x < 3").notes == []


def test_a_code_is_matched_as_it_is_stored(read, save, fcs, tmp_path):
    stored = np.array([[-9999, 2], [4, 6]], "<f4")
    options = {"missing_code": -9999, "missing": "drop"}
    amplified = save(fcs(stored.tobytes(), [("A", {"G": 2}), ("B", {})]), "a.fcs")
    assert read(amplified, **options).rows == [("a", 2, 6)]
    spilled = fcs(stored.tobytes(), [("A", {}), ("B", {})], SPILLOVER="2,A,B,1,0,0.5,1")
    assert read(save(spilled, "a.fcs"), compensate=True, **options).rows == [("a", 1, 6)]
    np.save(tmp_path / "a.npy", stored.astype(np.float16))
    assert read(tmp_path / "a.npy", **options).rows == [("a", 4, 6)]
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root.create_dataset("points", data=stored.astype("i2")).attrs["scale_factor"] = 0.5
    first = read(tmp_path / "a.h5", **options)
    assert first.rows == read(tmp_path / "a.h5", first.schema).rows == [("a", 2, 3)]


def test_prices_and_reported_weights_raise_no_alarm(read, people):
    rng = np.random.default_rng(1)
    people["price"] = rng.choice([9.99, 19.99, 29.99, 99.99], COUNT)
    for number in range(4):
        people[f"reported_weight_{number}"] = rng.normal(60, 5, COUNT)
    assert read(people).notes == []
    people["rain"] = rng.choice([0.1, 0.25, 1.3, 99.99], COUNT)
    assert "In 'rain', far" in read(people).warnings


@pytest.mark.parametrize(
    ("cell", "is_vector"),
    [("[0.1, 0.2, 0.3]", True), ("[ 1.  -2.e-3]", True), ("{1,2}", True), ("(0, 10]", False)],
)
def test_a_vector_written_as_text_gets_a_warning(read, save, cell, is_vector):
    assert ("vectors" in read(save(f'bag,x,v\na,1,"{cell}"\n')).warnings) == is_vector
