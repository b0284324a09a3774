import numpy as np
import pandas as pd
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, Schema, read_targets

BAGS = ["007", "b", "c"]


def read_table(source, schema=None, bags=BAGS, **options):
    return read_targets(ReadOptions.of(targets=source, **options), schema, bags)


@pytest.mark.parametrize(
    "content",
    [
        "bag,y,class\n007,1.5,é\nb,,NA\n",
        "Results\n\n BAG ;y;class;\r\n007;1,5;é;\r\nb;n/a;;\r\n".encode("cp1252"),
        "y\tname\tclass\n1.5\t007\té\n-\tb\t\n".encode("utf-16"),
        "name,y,class\n,kg,\n007,1.5,é\nb,,\n",
        '{"bag": "007", "y": 1.5, "class": "é"}\n{"bag": "b", "y": null}\n',
    ],
)
def test_every_other_column_is_a_target_and_an_empty_cell_is_unlabelled(save, content):
    table = read_table(save(content))
    assert (table.ids.tolist(), table.targets) == (["007", "b"], ("y", "class"))
    np.testing.assert_array_equal(table.fields["y"], [1.5, np.nan])
    assert table.fields["class"].tolist() == ["é", ""]
    assert table.extend(Schema()).kinds == {"y": "number", "class": "text"}


def test_picking_columns_keeps_the_rest_as_fields(save):
    path = save("bag,Y,size,fold\nb,1,10,1\nc,2,20,spare\n")
    table = read_table(path, target="y", covariate="size")
    assert (table.targets, table.covariates) == (("y",), ("size",))
    assert table.fields["fold"].tolist() == ["1", "spare"]
    later = read_table(path, table.extend(Schema()))
    assert (later.targets, later.covariates) == (("y",), ("size",))


@pytest.mark.parametrize(
    ("name", "first", "second"), [("dataset", "Train", "test"), ("CV_fold", 1, 2), ("split", *"ab")]
)
def test_a_split_is_a_target_only_if_it_is_named_as_one(save, name, first, second):
    alone = save(f"bag,{name}\nb,{first}\nc,{second}\n")
    table = read_table(alone, Schema(targets=("y",)))
    assert (table.targets, table.fields[name].tolist()) == ((), [first, second])
    assert "evaluate --split" in table.notes[0]
    assert read_table(alone, target=name).targets == (name,)
    assert read_table(save(f"bag,y,{name}\nb,1,{first}\nc,2,{second}\n")).targets == ("y",)


def test_columns_that_only_resemble_a_split_are_targets(save):
    table = read_table(save("bag,fold,arm\nb,1.5,test\nc,2,control\n"))
    assert table.targets == ("fold", "arm")


def test_a_further_target_gets_a_warning_unless_it_is_ignored(save):
    path, schema = save("bag,site\nb,north\n"), Schema(targets=("y",))
    assert "adds 'site'" in read_table(path, schema).notes[0]
    table = read_table(path, schema, ignore="site")
    assert (table.targets, list(table.fields), table.notes) == ((), ["site"], ())


def test_a_split_among_the_features_gets_a_warning(read, save):
    assert "looks like a split" in read(save("bag,x,set\na,1,train\nb,2,test\n")).warnings


def test_a_folder_of_parquet_parts_is_one_table(read, save, tmp_path):
    (folder := tmp_path / "labels").mkdir()
    for y, bag in enumerate(BAGS):
        pd.DataFrame({"bag": [bag], "y": y}).to_parquet(folder / f"part.{y}.parquet")
    assert read_table(folder).fields["y"].tolist() == [0, 1, 2]
    save("bag,x\nb,1\n")
    assert read(tmp_path, targets=folder).rows == [("b", 1)]
    with pytest.raises(InputError, match="Give one table"):
        read_table(folder / "part.[01].parquet")


def test_a_categorical_target_stays_text_in_later_tables(save):
    schema = read_table(save("bag,y\nb,1\n"), categorical="y").extend(Schema())
    assert read_table(save("bag,y\nc,2.0\n"), schema).fields["y"].tolist() == ["2"]


def test_the_decimal_flag_applies_to_targets_only_where_they_are_ambiguous(save):
    assert read_table(save("bag,y\nb,1.234\n"), decimal=",").fields["y"] == [1.234]
    assert read_table(save("bag;y\nb;1.234\n"), decimal=",").fields["y"] == [1234]


def test_targets_may_be_a_frame_or_a_series():
    series = pd.Series([1, 2], index=["b", "c"], name="y")
    for source in (series, series.to_frame(), series.rename_axis("bag").reset_index()):
        table = read_table(source)
        assert (table.ids.tolist(), table.targets) == (["b", "c"], ("y",))


def test_a_table_without_a_header(save):
    table = read_table(save("b,1\nc,2\n"), targets_id="c1")
    assert table.fields["c2"].tolist() == [1, 2]


def test_unknown_ids_can_be_skipped(save):
    table = read_table(save("bag,y\nb,1\nz,2\n"), unmatched="skip")
    assert (table.ids.tolist(), table.unmatched) == (["b"], ("z",))


def test_bags_made_from_files_are_matched_by_their_paths(save):
    path = save("file,y\n007.fcs,1\nC:\\data\\b.csv.gz,2\nc,3\n")
    assert read_table(path, Schema(bag_from="file")).ids.tolist() == BAGS


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("bag,y\nb,1\nb,1\n", {}, "row 3.*'b' is repeated from row 2"),
        ("bag,y\nb,1\nz,2\n", {}, "row 3.*no bag 'z'.*--unmatched skip"),
        ("bag,y\n7,1\n", {}, "written as in the points: '007'"),
        ("bag,y\n,1\nb,2\n", {}, "row 2.*id is empty"),
        ("bag,y\nb,1\nc,high\n", {}, "row 3, column 'y': 'high' is not a number"),
        ("bag,y\nb,inf\n", {}, "infinite"),
        ("bag,y\nb,1\n", {"target": "z"}, "no column 'z'"),
        ("bag,y,v\nb,1,2\nc,1,\n", {"covariate": "v"}, "row 3.*covariate is missing"),
        ("bag,y\nb,1\n", {"target": "y", "covariate": "y"}, "both a target and a covariate"),
        ("one,two,y\nb,c,1\nc,b,2\n", {}, "'one', 'two' with --targets-id"),
        ("b,good\nc,bad\n", {}, "no header"),
        ("b,1\nc,2\n", {}, "no header"),
        ("bag\nb\n", {}, "no column beside its ids"),
    ],
)
def test_a_faulty_table_of_targets_is_refused(save, content, options, message):
    with pytest.raises(InputError, match=message):
        read_table(save(content), **options)


def test_a_target_that_is_also_among_the_points_is_not_a_feature(read, save):
    targets = save("bag,y,size\na,1,5\n", "targets.csv")
    result = read(save("bag,x,y\na,1,0\na,2,2\n"), targets=targets, covariate="size")
    assert (result.schema.numeric, result.schema.covariates) == (("x",), ())
    assert "'y'" in result.warnings


def test_a_later_target_that_is_already_a_feature_gets_a_warning(save):
    (note,) = read_table(save("bag,y\nb,1\n"), Schema(numeric=("x", "Y"))).notes
    assert "named like a target: 'Y'" in note
