"""Tables of targets are followed one by one."""

import pandas as pd
import pytest

from tests.refresh.deliveries.inbox import ids


@pytest.fixture
def labelled(either):
    either.set("data", targets="inbox/labels/*.csv")
    either.put("a.csv", either.draw(ids(0, 4)).drop(columns="y"))
    label(either, "m.csv", b0=0, b1=1)
    either.run()
    return either


def label(inbox, name, **values):
    inbox.put(f"labels/{name}", pd.DataFrame({"bag": list(values), "y": list(values.values())}))


def test_a_corrupt_table_hides_no_other(labelled):
    labelled.path("labels/bad.csv").write_bytes(b'bag,y\nb2,1,2,3\n"')
    label(labelled, "n.csv", b3=3)
    for _ in range(2):
        labelled.run()
        assert (labelled.labels(), labelled.skipped) == ({"b0": 0, "b1": 1, "b3": 3}, ["bad.csv"])
    label(labelled, "bad.csv", b2=2)
    assert labelled.run().relabelled == 1


@pytest.mark.parametrize("together", [False, True])
def test_the_latest_table_wins_whatever_its_name(labelled, together):
    label(labelled, "z.csv", b1=5, b2=5)
    if not together:
        labelled.run()
    label(labelled, "a.csv", b1=7, b2=7)
    labelled.run()
    assert labelled.labels() == {"b0": 0, "b1": 7, "b2": 7}


def test_an_old_table_that_is_touched_renamed_or_extended_undoes_no_correction(labelled):
    label(labelled, "n.csv", b1=7)
    labelled.run()
    labelled.study.add(targets=pd.DataFrame({"bag": ["b0"], "y": [9.0]}))
    for change in (
        lambda: labelled.touch("labels/m.csv"),
        lambda: label(labelled, "m.csv", b0=0, b1=1, b2=2),
        lambda: labelled.path("labels/m.csv").rename(labelled.path("labels/z.csv")),
        lambda: labelled.put("b.csv", labelled.draw([f"b{labelled.clock}"]).drop(columns="y")),
    ):
        change()
        labelled.run()
        assert (labelled.labels()["b0"], labelled.labels()["b1"]) == (9, 7)
    assert labelled.labels()["b2"] == 2


def test_a_label_waits_for_its_bag(labelled):
    labelled.set("data", unmatched="skip")
    label(labelled, "n.csv", b4=4)
    labelled.run()
    labelled.put("b.csv", labelled.draw(["b4"]).drop(columns="y"))
    labelled.run()
    assert labelled.labels()["b4"] == 4


def test_a_table_with_an_unknown_bag_is_taken_once_the_bag_has_come(labelled):
    label(labelled, "n.csv", b3=3, b4=4)
    labelled.run()
    assert (labelled.skipped, len(labelled.labels())) == (["n.csv"], 2)
    labelled.put("b.csv", labelled.draw(["b4"]).drop(columns="y"))
    labelled.run()
    assert (labelled.skipped, len(labelled.labels())) == ([], 4)


def test_a_deleted_table_takes_its_labels_only_out_of_a_mirror(labelled):
    label(labelled, "n.csv", b1=7, b2=2)
    labelled.run()
    labelled.delete("labels/n.csv")
    labelled.run()
    is_mirror = labelled.config.data.sync == "mirror"
    assert labelled.labels() == ({"b0": 0, "b1": 1} if is_mirror else {"b0": 0, "b1": 7, "b2": 2})


def test_withdrawing_a_file_leaves_the_labels_that_another_gives_too(inbox):
    kept = inbox.draw(ids(0, 3))
    inbox.put("a.csv", kept)
    inbox.put("b.csv", inbox.draw(ids(0, 4)))
    inbox.run()
    inbox.study.reject("b.csv")
    inbox.assert_holds(kept)
    assert inbox.labels() == {"b0": 0, "b1": 1, "b2": 2}
