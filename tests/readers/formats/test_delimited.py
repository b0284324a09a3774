import bz2
import gzip
import lzma
import re
import unicodedata

import numpy as np
import pytest

from distreg_dask.errors import InputError
from distreg_dask.readers import limits
from distreg_dask.readers.formats import delimited, text

CLEAN = """\
bag,x,total income,kind,y
007,1.5,12345.5,café,2.5
007,-0.25,2300,tea,2.5
Zürich,2.125,1000000,tea,-3
"""
ROWS = [
    ("007", 1.5, 12345.5, "café"),
    ("007", -0.25, 2300, "tea"),
    ("Zürich", 2.125, 1e6, "tea"),
]
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")
DECIMAL_COMMAS = SEMICOLONS.replace(".", ",")
QUOTED = re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN)

SAME_TABLE = {
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace("total income", "total_income").replace(",", "   "),
    "declared separator": "sep=;\n" + SEMICOLONS,
    "decimal commas": DECIMAL_COMMAS,
    "quoted decimal commas": QUOTED.replace(".", ","),
    "thousands commas": CLEAN.replace("12345.5", '"12,345.5"').replace("2300", '"2,300"'),
    "thousands points": DECIMAL_COMMAS.replace("12345", "12.345").replace("2300", "2.300"),
    "thousands spaces": DECIMAL_COMMAS.replace("1000000", "1\u202f000\u00a0000"),
    "thousands apostrophes": SEMICOLONS.replace("12345", "12'345"),
    "exponents": CLEAN.replace("2300", "2.3E+03"),
    "typographic minus": CLEAN.replace("-", "−"),
    "accountants' minus": CLEAN.replace("-0.25", "(0.25)").replace("-3", "3-"),
    "currency": CLEAN.replace("2.5\n", "$2.5\n").replace("-3", "-$3"),
    "percentages": CLEAN.replace("2.5\n", "250%\n").replace("-3", "-300 %"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "title": "Survey of 2020, all sites\n\n" + CLEAN,
    "padded title": "Survey,,,,\nExported:,2020-01-01,,,\n,,,,\n" + CLEAN,
    "group names above the header": "Place,Measures,Measures,Measures,Outcome\n" + CLEAN,
    "units": f"{HEADER}\n,kg,EUR,,%\n{BODY}",
    "units in brackets": f"{HEADER}\n(text),(kg),[EUR],-,\n{BODY}",
    "dashes for units": f"{HEADER}\n-,-,-,-,-\n{BODY}",
    "comments": '# 5" pots, by bag\n' + CLEAN.replace("Zürich", "# a, b, c, d, e\nZürich") + "#end",
    "header in a comment": "# " + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n  \n"),
    "rows of bare separators": CLEAN + ",,,,\n,,,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",,\n"),
    "trailing separator in the header": HEADER + ",\n" + BODY,
    "spaces around cells": CLEAN.replace(",", " , "),
    "quotes": QUOTED,
    "spaces around quotes": QUOTED.replace(",", " , "),
    "header in capitals": HEADER.upper() + "\n" + BODY,
    "unnamed index": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode("utf-16")),
}


@pytest.fixture(autouse=True, params=["Arrow", "Python"])
def parser(request, monkeypatch):
    """Small files go to Python's parser, and large ones to Arrow's. The two must agree."""
    if request.param == "Arrow":
        monkeypatch.setattr(delimited, "ARROW_CHARACTERS", 0)


@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_way_of_saving_a_table_gives_the_same_bags(read, save, form):
    clean = read(save(CLEAN), target="y")
    path = save(SAME_TABLE[form], "saved.csv")
    for result in (read(path, target="y"), read(path, clean.schema)):
        assert result.rows == ROWS
        assert result.field("y") == [2.5, -3]
        assert result.sources[0].digest == clean.sources[0].digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "has no rows"),
        (BODY, "no header.*--no-header"),
        (CLEAN.replace("-0.25", "about 3"), "row 3, column 'x': 'about 3' is not a number"),
        (CLEAN.replace("-0.25", "#DIV/0!"), "row 3, column 'x'.*not a number"),
        (CLEAN.replace("-0.25", "1$2"), "row 3, column 'x'.*not a number"),
        (CLEAN.replace("-0.25", "inf"), r"row 3, column 'x' \(bag '007'\).*infinite"),
        (CLEAN.replace("-0.25", "25%"), "row 3, column 'x'.*another unit"),
        (CLEAN.replace("-0.25", '"0,25"'), "row 3, column 'x'.*decimal mark"),
        ("Title\n\n" + CLEAN.replace("\nZ", "\n\nZ").replace("2.125", "x"), "row 7, column 'x'"),
        (CLEAN.replace("café", '"two\nlines"').replace("2.125", "x"), "row 5, column 'x'"),
        (CLEAN.replace("2300,", ""), "row 3 has 4 cells"),
        (CLEAN.replace("2300", "2,300"), "row 3 has 6 cells"),
        (CLEAN.replace(",2.5\nZ", ',"2.5\nZ'), "row 3: a quoted cell is not closed"),
        (f"{HEADER}\nid,kg,EUR,,%\n{BODY}", "'kg' is not a number. If row 2 gives units"),
        (f"{HEADER}\n007,low,low,tea,\n{BODY}", "row 2, column 'x': 'low' is not a number"),
        (CLEAN + CLEAN, "row 5, column 'x': 'x' is not a number"),
        (CLEAN + "Total,3.375,1014645.5,,\n", "row 5.*totals"),
        (CLEAN.replace("Zürich", ""), "row 4, column 'bag': the bag's id is empty"),
        (CLEAN.replace("kind", "x"), "more than one column named 'x'"),
        (CLEAN.replace("tea", "t\0a"), "zero bytes"),
        ("bag,x,y\na,3 kg,1\na,4.5 kg,1\n", "row 2, column 'x': '3 kg' is not a number"),
    ],
)
def test_a_faulty_table_is_refused_with_its_row_and_column(read, save, content, message):
    with pytest.raises(InputError, match=message):
        read(save(content), target="y")


@pytest.mark.parametrize(
    ("cell", "point", "comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)]
)
def test_an_ambiguous_decimal_mark_needs_the_flag(read, save, cell, point, comma):
    path = save(f"bag;x\na;{cell}\na;7\n")
    with pytest.raises(InputError, match=r"row 2, column 'x'.*--decimal"):
        read(path)
    assert read(path, decimal=".").rows[0] == ("a", point)
    assert read(path, decimal=",").rows[0] == ("a", comma)


def test_the_decimal_mark_is_inferred_from_another_column(read, save):
    assert read(save("bag;x;z\na;1.234;0,5\n")).rows == [("a", 1234, 0.5)]
    assert read(save("bag;x;z\na;1,234;0.5\n")).rows == [("a", 1234, 0.5)]


def test_a_column_cannot_change_its_decimal_mark_between_blocks(read, save, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 40)
    with pytest.raises(InputError, match=r"row 22.*decimal mark"):
        read(save("bag\tx\n" + "a\t1.234\n" * 20 + "a\t0,5\n"))


def test_blocks_do_not_cut_a_quoted_cell(read, save, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 50)
    path = save("bag,x,note\n" + "".join(f'a,{n},"one\ntwo, three"\n' for n in range(30)))
    assert read(path).rows == [("a", n, "one\ntwo, three") for n in range(30)]


def test_an_id_may_start_with_a_hash_or_look_missing(read, save):
    assert read(save("bag,x\n#1,1\nNA,2\n1.0,3\n")).rows == [("#1", 1), ("NA", 2), ("1.0", 3)]


def test_ids_that_a_spreadsheet_rounded_get_a_warning(read, save):
    assert "'1.23457E+11'" in read(save("bag,x\n1.23457E+11,1\n1.23457E+11,2\n")).warnings


def test_another_encoding_is_named_by_flag(read, save):
    path = save("bag,x\nŁódź,1\n".encode("cp1250"))
    assert "--encoding" in read(path).warnings
    assert read(path, encoding="cp1250").rows == [("Łódź", 1)]


def test_a_file_without_a_header_keeps_its_first_row(read, save):
    options = {"no_header": True, "bag": "c1", "target": "c5"}
    assert read(save("# made by hand\n" + BODY), **options).rows == ROWS
    assert read(save(BODY.replace(",", ";").replace(".", ",")), **options).rows == ROWS
    sparse = read(save("a,,,,\na,1,2,3,4\na,5,6,7,4\n"), missing="impute", **options)
    assert sparse.bags.sizes.tolist() == [3]


def test_only_final_targets_may_be_absent_without_a_header(read, save):
    last = read(save("a,1,2,9\n"), no_header=True, bag="c1", target="c4").schema
    assert read(save("b,3,4\n"), last).rows == [("b", 3, 4)]
    inner = read(save("a,9,1,5\n"), no_header=True, bag="c1", target="c2", ignore="c4").schema
    with pytest.raises(InputError, match="3 columns"):
        read(save("b,1,5\n"), inner)


def test_a_row_of_units_is_skipped_in_a_file_that_is_one_bag(read, save):
    result = read(save("x,z\n(kg),-\n1,2\n"), bag_from="file")
    assert result.rows == [("points", 1, 2)]
    assert "row 2 as a row of units" in result.warnings
    assert read(save("x,z\n-,-\n1,2\n"), bag_from="file", missing="impute").bags.sizes == [2]


def test_column_names_may_be_numbers(read, save):
    assert read(save("bag,400,402\na,1,2\n")).schema.numeric == ("400", "402")
    assert read(save("400,402\n1,2\n"), bag_from="file", skip_rows=0).rows == [("points", 1, 2)]


def test_the_commented_header_of_numpy_savetxt_is_read(read, tmp_path):
    np.savetxt(tmp_path / "a.txt", [[1, 2], [3, 4]], header="u v")
    result = read(tmp_path)
    assert (result.schema.numeric, result.rows) == (("u", "v"), [("a", 1, 2), ("a", 3, 4)])


def test_long_lines_wide_tables_and_many_categories_are_refused(read, save):
    with pytest.raises(InputError, match="row 2 is longer than the limit"):
        read(save("bag,x\na," + "1" * (limits.LINE_CHARACTERS + 9)))
    with pytest.raises(InputError, match="columns, and the limit"):
        read(save("bag" + ",x" * limits.COLUMNS + "\na" + ",1" * limits.COLUMNS))
    with pytest.raises(InputError, match="limit of 10,000 categories"):
        read(save("bag,x\n" + "".join(f"a,v{n}\n" for n in range(limits.CATEGORY_LEVELS + 1))))


def test_a_decompression_bomb_is_refused(read, save, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE", 2**20)
    with pytest.raises(InputError, match="unpacks to more than"):
        read(save(gzip.compress(b"bag,x\n" + b"a,1\n" * 2**21)))
