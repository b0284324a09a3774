"""Gains, offsets, channels' names and compensation, against FlowIO and FlowUtils."""

import io
import struct
from dataclasses import replace

import flowio
import numpy as np
import pandas as pd
import pytest
from flowutils import compensate

from distreg_dask import DistregWarning, DistributionRegressor, SlicedWasserstein, Study
from distreg_dask.errors import InputError
from distreg_dask.readers import Schema

EVENTS = np.array([[8, 20], [4, 40], [12, 60]], "<f4")
FLOATS = EVENTS.tobytes()
DETECTORS = ["FSC-A", "FL1-A", "FL2-A", "FL3-A"]


@pytest.fixture
def tube(save, fcs):
    """Save a file with the detectors FL1 and FL2, which have these further keywords."""

    def tube(name, first=None, second=None, data=FLOATS, **keywords):
        channels = [("FL1", first or {}), ("FL2", second or {})]
        return save(fcs(data, channels, **keywords), f"{name}.fcs")

    return tube


def written_by_flowio(rng, keyword="spillover"):
    """A file with gains, and a matrix of its own whose channels are in another order."""
    matrix = np.where(np.eye(3), 1, rng.uniform(0, 0.4, (3, 3)))
    text = ",".join(map(str, [3, "FL3-A", "FL1-A", "FL2-A", *matrix.ravel()]))
    events, file = rng.uniform(10, 1000, 80).tolist(), io.BytesIO()
    words = {keyword: text, "p2g": str(rng.uniform(1, 4))}
    flowio.create_fcs(file, events, DETECTORS, ["", "CD3", "CD4", "CD8"], metadata_dict=words)
    return file.getvalue()


def compensated_by_flowutils(path):
    data = flowio.FlowData(path)
    matrix, names = compensate.get_spill(data.text.get("spillover") or data.text["spill"])
    return compensate.compensate(data.as_array(), matrix, [DETECTORS.index(n) for n in names])


def test_gains_are_divided_out(read, tube):
    louder = tube("b", {"G": 4}, {"G": "0,5"}, (EVENTS * np.float32([4, 0.5])).tobytes())
    result = read([tube("a", {"G": 1}, {"G": 0}), louder])
    np.testing.assert_array_equal(result.bags.points, [*EVENTS, *EVENTS])
    assert (result.bags.points.dtype, result.notes) == (np.float32, [])
    with pytest.raises(InputError, match=r"c\.fcs: the gain .* 'FL2'"):
        read(tube("c", {}, {"G": "high"}))


def test_a_gain_applies_to_neither_a_logarithmic_channel_nor_the_time(read, save, fcs):
    channels = [("a", {"G": 2}), ("b", {"G": 2, "E": "4,1"}), ("Time", {"G": 0.01})]
    path = save(fcs(struct.pack("<3I", 10, 512, 7), channels, DATATYPE="I"), "p.fcs")
    assert read(path, features=["*", "Time"]).rows == [("p", 5, 100, 7)]


def test_a_study_that_took_values_as_stored_goes_on_so_with_a_warning(read, tube):
    old = Schema.from_json({"numeric": ["FL1", "FL2"], "bag_from": "file"})
    result = read(tube("a", {"G": 4}), old)
    np.testing.assert_array_equal(result.bags.points, EVENTS)
    assert "gain ($PnG) of 'FL1' is not divided out" in result.warnings
    assert result.schema.to_json() == old.to_json()
    assert not {"compensate", "channels", "detectors", "divides_gains"} & {*old.to_json()}


@pytest.mark.parametrize(
    ("slack", "tail"), [(-23, b""), (-8, b""), (-8, b"0" * 8), (500, b""), (64, bytes(64))]
)
def test_a_wrong_end_offset_does_not_matter(read, save, fcs, slack, tail):
    content = fcs(FLOATS, [("a", {}), ("b", {})], slack=slack, TOT=3) + tail
    np.testing.assert_array_equal(read(save(content, "p.fcs")).bags.points, EVENTS)


def test_a_wrong_count_of_events_is_not_taken_for_a_wrong_offset(read, save, fcs):
    channels = [("a", {}), ("b", {})]
    whole = fcs(FLOATS, channels, TOT=4, NEXTDATA=999)
    for content in (
        fcs(FLOATS, channels, TOT=4) + b"00000000",
        fcs(FLOATS, channels, TOT=4, NEXTDATA=len(whole)) + whole,
        fcs(FLOATS, channels, TOT=0),
        fcs(FLOATS, channels, TOT=2, slack=500),
        fcs(FLOATS, channels, TOT=3, BEGINDATA=60),
    ):
        with pytest.raises(InputError, match="cut short or inconsistent"):
            read(save(content, "p.fcs"))


@pytest.mark.parametrize(
    ("given", "channels", "names"),
    [
        ([("a", ""), ("a", ""), ("a-1", "")], None, ("a", "a-2", "a-1")),
        ([("a", "x"), ("a", "x"), ("b", "x")], None, ("x (a)", "x (a)-1", "x (b)")),
        ([("a", "x"), ("a", "y"), ("b", "z")], "detector", ("a", "a-1", "b")),
    ],
)
def test_a_repeated_channel_gets_a_suffix(read, save, fcs, given, channels, names):
    content = fcs(FLOATS, [(name, {"S": marker} if marker else {}) for name, marker in given])
    result = read([save(content, "p.fcs"), save(content, "q.fcs")], channels=channels)
    assert result.schema.numeric == names
    np.testing.assert_array_equal(result.bags.points.ravel(), [*EVENTS.ravel()] * 2)


def test_blank_and_respelled_markers_are_matched_by_detector(read, save, fcs, tube):
    first = tube("a", {"S": "HLA-DR"})
    swapped = fcs(EVENTS[:, ::-1].tobytes(), [("FL2", {"S": "CD4"}), ("FL1", {"S": "hladr"})])
    result = read([first, tube("b"), save(swapped, "c.fcs")])
    assert result.schema.numeric == ("HLA-DR", "FL2")
    np.testing.assert_array_equal(result.bags.points, [*EVENTS] * 3)
    assert "matched to 'HLA-DR' by detector" in result.warnings


def test_another_marker_on_a_detector_needs_the_flag(read, tube):
    first, other = tube("a", {"S": "CD4"}, {"S": "CD3"}), tube("b", {"S": "CD8"}, {"S": "CD3"})
    schema = read(first).schema
    with pytest.raises(InputError, match=r"b\.fcs has no marker 'CD4'.*--channels detector"):
        read(other, schema)
    later = read(other, schema, channels="detector")
    assert (later.schema, later.rows[0], later.notes) == (schema, ("b", 8, 20), [])
    with pytest.raises(InputError, match="start one with --channels detector"):
        read(other, replace(schema, detectors={}), channels="detector")

    by_detector = Schema.from_json(read(first, channels="detector").schema.to_json())
    assert by_detector.numeric == ("FL1", "FL2")
    assert read(other, by_detector).notes == []
    with pytest.raises(InputError, match="--channels marker contradicts"):
        read(other, by_detector, channels="marker")


def test_a_marker_that_moves_to_another_detector_is_followed(read, tube):
    result = read([tube("a", {"S": "u"}, {"S": "v"}), tube("b", {"S": "v"}, {"S": "u"})])
    np.testing.assert_array_equal(result.bags.points, [*EVENTS, *EVENTS[:, ::-1]])
    with pytest.raises(InputError, match="no marker 'u'"):
        read(tube("c", {"S": "v"}), result.schema)


@pytest.mark.parametrize(("order", "keyword"), [("<", "1,2,3,4"), (">", "4,3,2,1")])
def test_version_3_2_has_a_data_type_for_each_channel(read, save, fcs, order, keyword):
    channels = [
        ("T", {"DATATYPE": "I", "R": 2**32, "TYPE": "Time"}),
        ("a", {}),
        ("b", {"DATATYPE": "I", "R": 2**32}),
        ("c", {"DATATYPE": "D", "B": 64}),
    ]
    data = struct.pack(f"{order}IfId", 5, 1.5, 2**24 + 1, 0.1)
    content = fcs(data, channels, "3.2", BYTEORD=keyword, TOT=1).replace(b"$MODE/L", b"$CYT/ab")
    assert read(save(content, "p.fcs")).rows == [("p", 1.5, 2**24 + 1, 0.1)]


@pytest.mark.parametrize("keyword", ["spillover", "spill"])
def test_each_file_is_compensated_by_its_own_matrix_and_then_transformed(read, save, keyword):
    rng = np.random.default_rng(0)
    paths = [save(written_by_flowio(rng, keyword), f"{name}.fcs") for name in "ab"]
    result = read(paths, compensate=True, transform="arcsinh:150")
    wanted = np.arcsinh(np.vstack([*map(compensated_by_flowutils, paths)]) / 150)
    np.testing.assert_allclose(result.bags.points, wanted, atol=1e-5)
    assert result.notes == []
    without = read(paths, compensate=True, features="CD4").bags.points[:, 0]
    np.testing.assert_allclose(without, 150 * np.sinh(wanted[:, 2]), atol=1e-3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"COMP": "2,FL1,FL2,1,0.5,0,1"},
        {"SPILL": "2, 2, 1, 1, 0, 0.5, 1"},
        {"SPILLOVER": "2,u,fl2,100,50,0,100", "COMP": "2,1,0,0,1"},
    ],
)
def test_other_spellings_of_a_matrix(read, tube, keywords):
    points = read(tube("a", {"S": "u"}, **keywords), compensate=True).bags.points
    np.testing.assert_allclose(points, [[8, 16], [4, 38], [12, 54]])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "has no spillover matrix"),
        ({"SPILLOVER": "0"}, "has no spillover matrix"),
        ({"SPILLOVER": "2,FL1,FL2,1,1,1,1"}, "is singular"),
        ({"SPILLOVER": "2,FL1,FL2,0,0,0,0"}, "is singular"),
        ({"SPILLOVER": "2,FL1,FL2,1,0,1"}, "is not a count"),
        ({"SPILLOVER": "2,FL1,FL9,1,0,0,1"}, "'FL9', which fits no channels"),
        ({"SPILLOVER": "2,FL1,FL1,1,0,0,1"}, "'FL1' twice"),
        ({"COMP": "2,0,-12.5,-1,0"}, r"\(\$COMP\) names no channels"),
    ],
)
def test_a_file_that_cannot_be_compensated_is_refused_by_name(read, tube, keywords, message):
    files = [tube("good", SPILLOVER="2,FL1,FL2,1,0,0,1"), tube("bad", **keywords)]
    with pytest.raises(InputError, match=rf"bad\.fcs .*{message}"):
        read(files, compensate=True)


def test_compensated_and_other_points_are_never_mixed_in_silence(read, save, tube):
    path, table = tube("a", SPILLOVER="2,FL1,FL2,1,0.5,0,1"), save("bag,FL1,FL2\nb,1,2\n")
    with pytest.raises(InputError, match="--compensate contradicts"):
        read(path, read(path).schema, compensate=True)
    schema = read(path, compensate=True).schema
    for earlier in (None, schema):
        with pytest.raises(InputError, match=r"points\.csv has no spillover matrix"):
            read(table, earlier, compensate=True)
    assert "taken as compensated" in read(pd.read_csv(table), schema).warnings


def test_a_model_file_compensates_what_it_predicts_and_explains(save, tmp_path):
    rng = np.random.default_rng(1)
    paths = [save(written_by_flowio(rng), f"{name}.fcs") for name in "abcdef"]
    study = Study(tmp_path / "study", workers=0)
    study.add(paths[:5], compensate=True, targets={"bag": [*"abcde"], "y": [1.0, 4, 2, 8, 5]})
    settings = {"kernel": "laplace", "length_scale": 3.0, "ridge": 0.01}
    study.fit(SlicedWasserstein(n_directions=4, n_quantiles=4), **settings)
    study.export(tmp_path / "model.zip")
    model = DistributionRegressor.load(tmp_path / "model.zip")
    right = pd.DataFrame(compensated_by_flowutils(paths[5]), columns=["FSC-A", "CD3", "CD4", "CD8"])
    for method, column in ((model.predict_table, "y"), (model.explain_table, "y_influence")):
        with pytest.warns(DistregWarning, match="taken as compensated"):
            wanted = method(right.assign(bag="f"))[column]
        np.testing.assert_allclose(method(paths[5])[column], wanted, atol=1e-3)
