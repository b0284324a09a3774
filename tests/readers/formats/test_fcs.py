import numpy as np
import pytest

from distreg_dask.errors import InputError

EVENTS = np.array([[1, 10.5, 20], [2, 30, -40]])
CHANNELS = [("Time", {}), ("FSC-A", {}), ("FL1-A", {"S": "CD4/FITC"})]
FLOATS = EVENTS.astype("<f4").tobytes()


@pytest.mark.parametrize("version", ["2.0", "3.0", "3.1"])
def test_markers_name_the_channels_and_time_is_left_out(read, save, fcs, version):
    result = read(save(fcs(FLOATS, CHANNELS, version, TOT=2), "p1.fcs"))
    assert result.schema.numeric == ("FSC-A", "CD4/FITC")
    assert result.rows == [("p1", 10.5, 20), ("p1", 30, -40)]
    assert (result.bags.points.dtype, result.notes) == (np.float32, [])


def test_time_is_used_when_it_is_named(read, save, fcs):
    result = read(save(fcs(FLOATS, CHANNELS), "p1.fcs"), features=["*", "time"])
    np.testing.assert_array_equal(result.bags.points, EVENTS)


def test_big_endian_doubles_and_an_end_that_is_off_by_one(read, save, fcs):
    channels = [(name, {"B": 64}) for name in "abc"]
    content = fcs(
        EVENTS.astype(">f8").tobytes(), channels, slack=1, DATATYPE="D", BYTEORD="4,3,2,1"
    )
    np.testing.assert_array_equal(read(save(content, "p.fcs")).bags.points, EVENTS)


@pytest.mark.parametrize(("order", "keyword"), [("little", "1,2,3,4"), ("big", "4,3,2,1")])
def test_integers_of_mixed_widths_are_masked_and_scaled(read, save, fcs, order, keyword):
    channels = [("a", {"B": 24, "R": 2**24}), ("b", {"B": 16}), ("c", {"B": 24, "E": "4,0"})]
    data = (70000).to_bytes(3, order) + (0x8000 + 5).to_bytes(2, order) + (512).to_bytes(3, order)
    result = read(save(fcs(data, channels, DATATYPE="I", BYTEORD=keyword), "p.fcs"))
    assert result.rows == [("p", 70000, 5, 100)]


def test_a_spillover_matrix_gets_one_warning_unless_it_is_the_identity(read, save, fcs):
    for overlap, count in ((0.1, 1), (0, 0)):
        content = fcs(FLOATS, CHANNELS, SPILLOVER=f"2,FSC-A,FL1-A,1,{overlap},0,1")
        result = read([save(content, "a.fcs"), save(content, "b.fcs")])
        assert result.warnings.count("spillover") == count


def test_faulty_files_are_refused(read, save, fcs):
    faults = {
        "cut short": fcs(FLOATS, CHANNELS, TOT=2)[:-1],
        "inconsistent": fcs(FLOATS, CHANNELS, TOT=1),
        "DATATYPE 'A'": fcs(FLOATS, CHANNELS, DATATYPE="A"),
        "BYTEORD": fcs(FLOATS, CHANNELS, BYTEORD="3,4,1,2"),
        "does not start as FCS": b"bag,x\na,1\n",
    }
    for message, content in faults.items():
        with pytest.raises(InputError, match=message):
            read(save(content, "p.fcs"))
