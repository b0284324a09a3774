"""Ids that are paths, and labels that name their bags' files."""

import pytest

from distreg_dask import DistregWarning, Study
from distreg_dask.errors import InputError
from distreg_dask.readers import Schema


@pytest.fixture
def wells(save):
    return lambda *names: [save(f"x\n{n}\n{len(name)}\n", name) for n, name in enumerate(names)]


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path / "study", workers=0)


def labels(study):
    return study.bags().set_index("bag")["y"].dropna().to_dict()


def test_one_name_in_two_folders_is_refused_with_the_flag_that_reads_it(read, wells, tmp_path):
    wells("in/plate1/A01.csv", "in/plate2/A01.csv", "in/plate2/again/A01.tsv", "in/blank.csv")
    with pytest.raises(InputError, match=r"both be bag 'A01'\. Give --bag-from path"):
        read(tmp_path / "in")
    ids = read(tmp_path / "in", bag_from="path").parts.ids.tolist()
    assert ids == ["blank", "plate1/A01", "plate2/A01", "plate2/again/A01"]
    with pytest.raises(InputError, match="Rename one"):
        read(wells("in/a.csv", "in/a.tsv"))


@pytest.mark.parametrize("first", ["in", "in/plate1", "in/plate1/A01.csv", "in/*/*.csv"])
def test_ids_stay_as_files_are_added_and_moved(read, wells, tmp_path, first):
    wells("in/plate1/A01.csv")
    result = read(tmp_path / first, bag_from="path")
    assert result.parts.ids.tolist() == ["plate1/A01"]
    later = {
        "in/plate2/A01.csv": "plate2/A01",
        "in/plate2/again/A01.csv": "plate2/again/A01",
        "moved/in/blank.csv": "blank",
        "to/predict/plate3/A01.csv": "plate3/A01",
    }
    schema = Schema.from_json(result.schema.to_json())
    assert [read(path, schema).parts.ids[0] for path in wells(*later)] == [*later.values()]


def test_labels_match_paths_however_they_are_written(study, wells, save, tmp_path):
    paths = wells(*(f"in/plate{n}/A01.csv" for n in range(5)))
    ids = ["plate0/A01", "./in/plate1/A01.csv", str(paths[2]), "D:\\runs\\plate3\\A01.csv"]
    study.add(tmp_path / "in", bag_from="path", targets={"file": ids, "y": [0.0, 1, 2, 3]})
    assert labels(study) == {f"plate{n}/A01": n for n in range(4)}
    save("x\n8\n9\n", "out/plate4/A01.csv")
    for other in ("A01.csv", "out/plate4/A01.csv", str(tmp_path / "out/plate4/A01.csv")):
        with pytest.raises(InputError, match="there is no bag"):
            study.add(targets={"bag": [other], "y": [9.0]})


@pytest.mark.parametrize(
    ("bag_from", "own", "other"),
    [
        ("file", "plate1/A01.csv", "plate2/A01.csv"),
        ("file", "C:\\runs\\plate1\\A01.csv", "C:\\runs\\plate2\\A01.csv"),
        ("folder", "site1/plate1", "site2/plate1"),
        ("folder", "plate1/A01.csv", "site2/plate1/A01.csv"),
    ],
)
def test_a_label_never_attaches_to_a_file_of_another_folder(study, wells, bag_from, own, other):
    (path,) = wells("site1/plate1/A01.csv")
    wrong = {"file": [other], "y": [9.0]}
    with pytest.raises(InputError, match=r"there is no bag .*another folder: .*site1/plate1"):
        study.add(path, bag_from=bag_from, targets=wrong)
    study.add(path, bag_from=bag_from)
    with pytest.raises(InputError, match="there is no bag"):
        study.add(targets=wrong)
    with pytest.warns(DistregWarning, match="Skipped 1 row"):
        study.add(targets={"file": [other, own], "y": [9.0, 1.0]}, unmatched="skip")
    assert [*labels(study).values()] == [1.0]


def test_a_later_file_of_a_known_name_can_be_added_under_its_path(study, wells):
    first, second = wells("plate1/A01.csv", "plate2/A01.csv")
    study.add(first, bag_from="file")
    with pytest.raises(InputError, match="--bag-from path"):
        study.add(second)
    both = {"bag": ["plate1/A01.csv", "plate2/A01.csv"], "y": [1.0, 2.0]}
    study.add(second, bag_from="path", targets=both)
    assert labels(study) == {"A01": 1, "plate2/A01": 2}


def test_paths_start_in_the_folder_that_was_given(read, wells, tmp_path):
    wells("in/site1/plate1/A01.csv")
    schema = read(tmp_path / "in", bag_from="path").schema
    wells("in/site2/plate1/A01.csv")
    ids = read(tmp_path / "in", schema).parts.ids.tolist()
    assert ids == ["site1/plate1/A01", "site2/plate1/A01"]


def test_labels_may_spell_the_folders_that_all_files_share_otherwise(study, wells, tmp_path):
    study.add(wells(*(f"data/tubes/p{n}.csv" for n in range(4))))
    (tmp_path / "data").rename(tmp_path / "done")
    with pytest.raises(InputError, match="write the bare name, 'p0'"):
        study.add(targets={"file": ["raw/p0.csv"], "y": [9.0]})
    ids = ["Tubes/p0.csv", str(tmp_path / "x/tubes/p1.csv"), str(tmp_path / "done/tubes/p2.csv")]
    ids += ["/elsewhere/tubes/p3.csv", "data/tubes/p3.csv"]
    with pytest.warns(DistregWarning):
        study.add(targets={"file": ids, "y": [0.0, 1, 2, 9, 3]}, unmatched="skip")
    assert labels(study) == {f"p{n}": n for n in range(4)}


def test_the_folders_that_tell_files_apart_must_agree(study, wells):
    study.add(wells("site1/tubes/a.csv", "site2/tubes/b.csv"))
    with pytest.raises(InputError, match="another folder"):
        study.add(targets={"file": ["D:/site2/tubes/a.csv"], "y": [9.0]})
    study.add(targets={"file": ["D:/site1/tubes/a.csv", "D:/site2/tubes/b.csv"], "y": [1.0, 2.0]})
    assert labels(study) == {"a": 1, "b": 2}
