"""Headers that give no name to a first column of row names, as R and pandas write them."""

import pandas as pd
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, read_targets

POINTS = pd.DataFrame({"bag": ["a", "a", "b"], "u": [1.5, 2.5, 3.5], "v": [4, 5, 6]})
ROWS = list(POINTS.itertuples(index=False, name=None))
R_TABLE = '"bag" "u" "v"\n"1" "a" 1.5 4\n"2" "a" 2.5 5\n"7" "b" 3.5 6\n'
BAGS = ["a", "b", "c"]


def labels_in(path, **options):
    table = read_targets(ReadOptions.of(targets=path, **options), None, BAGS)
    return table.ids.tolist(), {name: table.fields[name].tolist() for name in table.targets}


@pytest.mark.parametrize(
    "content",
    [
        R_TABLE,
        R_TABLE.replace(" ", "\t").replace('"', "").replace("7", "3"),
        R_TABLE.replace(" ", ";").replace(".", ","),
        "Exported from R\n" + R_TABLE,
        R_TABLE.replace(" ", ","),
        POINTS.set_axis(["AAC", "AAG", "ACT"]).to_csv(sep="\t", index_label=False, quoting=2),
        POINTS.to_string(),
    ],
)
def test_a_header_that_is_one_cell_short_has_row_names_below_it(read, save, content):
    first = read(path := save(content))
    for result in (first, read(path, first.schema)):
        assert (result.schema.features, result.rows) == (("u", "v"), ROWS)
        assert "row names" in result.warnings


def test_row_names_are_found_without_a_column_of_ids_and_below_skipped_rows(read, save):
    path = save(POINTS[["u", "v"]].to_csv(sep=" ", index_label=False))
    for options in ({}, {"skip_rows": 0}):
        assert read(path, bag_from="file", **options).bags.points[:, 0].tolist() == [1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    "content",
    ["bag,u\na,1,5\nb,2,5\n", "bag\tu\na\t1\t5\na\t2\t5\n", "bag,u\n1,1,5\n1,2,5\n2,3,5\n"],
)
def test_decimal_commas_and_a_forgotten_name_are_not_taken_for_row_names(read, save, content):
    with pytest.raises(InputError, match=r"row 2"):
        read(save(content))


@pytest.mark.parametrize(
    ("content", "cause", "mended", "options", "points"),
    [
        ("x\n1,5\n2,5\n3,25\n", "--delimiter ';'", None, {"delimiter": ";"}, [1.5, 2.5, 3.25]),
        ("bag,x\n1,8,5\n2,7,5\n", "in quotes", 'bag,x\n1,"8,5"\n2,"7,5"\n', {}, [8.5, 7.5]),
        ('"bag","x"\n"a",8,5\n"b",7,5\n', "in quotes", 'bag,x\na,"8,5"\n', {}, [8.5]),
        ("bag\tx\na\t1\tnote\nb\t2\tnote\n", "every column", "bag\tx\tn\na\t1\tnote\n", {}, [1]),
        ("bag x\nAC a 1\nAG a 2\n", "row names", '"" bag x\nAC a 1\nAG a 2\n', {}, [1, 2]),
        ("S1\n1.5\t2\n3.5\t4\n", "title", None, {"skip_rows": 1, "no_header": True}, [1.5, 3.5]),
    ],
)
def test_a_short_header_in_doubt_is_refused_with_advice_that_works(
    read, save, content, cause, mended, options, points
):
    by_file = {} if "bag" in content else {"bag_from": "file"}
    with pytest.raises(InputError, match=f"row 2 has . cells.*{cause}"):
        read(save(content), **by_file)
    assert read(save(mended or content), **by_file, **options).bags.points[:, 0].tolist() == points


def test_decimal_commas_beside_numbered_bags_are_not_taken_for_row_names(save):
    with pytest.raises(InputError, match="row 2 has 3 cells"):
        read_targets(ReadOptions(targets=save("bag,y\n1,2,5\n2,1,5\n")), None, ["1", "2"])


@pytest.mark.parametrize("values", [[8.5, 2.0, 7.5], ["ill", "well", "ill"]])
@pytest.mark.parametrize("name", ["y", None])
def test_the_ids_of_labels_may_be_an_index_without_a_name(tmp_path, values, name):
    labels, right = pd.Series(values, BAGS, name=name), (BAGS, {name or "0": values})
    labels.to_csv(tmp_path / "labels.csv")
    labels.to_excel(tmp_path / "labels.xlsx")
    labels.to_csv(tmp_path / "labels.txt", sep=" ", index_label=False, quoting=2)
    for path in tmp_path.iterdir():
        assert labels_in(path) == right, path.name


def test_a_title_in_the_second_column_is_no_header(save):
    path = save(",Outcomes\nid,state\na,ill\nb,well\nc,ill\n")
    assert labels_in(path) == (BAGS, {"state": ["ill", "well", "ill"]})
