"""Text is read as it was written, in every encoding that needs no flag."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distreg_dask.errors import InputError
from distreg_dask.readers import ReadOptions, expand
from distreg_dask.readers.formats import open_table, text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
WINDOWS_1252 = bytes(range(128, 256)).decode("cp1252", "ignore")


@pytest.fixture(scope="module")
def read_cells(tmp_path_factory):
    """Return a function that gives the cells of a file's column "word", and the warnings."""
    path = tmp_path_factory.mktemp("text") / "points.csv"

    def read_cells(content):
        path.write_bytes(content)
        with open_table(expand(path)[0], ReadOptions(), None) as table:
            batches = table.read(["word"])
            cells = [cell for batch in batches for cell in batch.columns["word"].to_pylist()]
            return cells, " ".join(table.notes)

    return read_cells


def table_with(words):
    return "bag,word\n" + "".join(f"a,{word}\n" for word in words)


@pytest.mark.parametrize("encoding", UNICODE)
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", min_codepoint=128, exclude_characters="\ufeff")),
        min_size=1,
    )
)
def test_any_unicode_is_read_exactly_and_without_a_warning(read_cells, encoding, words):
    assert read_cells(table_with(words).encode(encoding)) == (words, "")


@pytest.mark.parametrize("word", ["→★✓€±°", "東京", "서울", "Ã©", "😀"])
def test_utf8_that_looks_unlike_prose_is_still_utf8(read_cells, word):
    assert read_cells(table_with([word] * 200).encode()) == ([word] * 200, "")


def test_a_single_windows_1252_character_is_read_with_a_warning(read_cells):
    for character in WINDOWS_1252:
        cells, warnings = read_cells(table_with([character]).encode("cp1252"))
        assert cells == [character]
        assert "read as Windows-1252" in warnings


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_the_first_accent_may_come_in_a_later_block(read_cells, monkeypatch, encoding, compress):
    words = ["tea"] * 30 + ["café"]
    for size in range(50, 56):  # Some of these sizes cut the block inside a character.
        monkeypatch.setattr(text, "BLOCK_CHARACTERS", size)
        cells, warnings = read_cells(compress(table_with(words + ["éé"] * 30).encode(encoding)))
        assert cells == words + ["éé"] * 30
        assert ("Windows-1252" in warnings) == (encoding == "cp1252")


@pytest.mark.parametrize("start", ["utf-8", "utf-8-sig"])
def test_windows_1252_rows_may_follow_utf8_rows(read_cells, start):
    content = table_with(["Zürich", "東京"]).encode(start) + "a,Zürich\n".encode("cp1252")
    cells, warnings = read_cells(content)
    assert cells == ["Zürich", "東京", "Zürich"]
    assert "Windows-1252" in warnings


def test_both_encodings_may_meet_in_one_cell(read_cells):
    cells, warnings = read_cells(b"bag,word\na," + "é".encode() + "è\n".encode("cp1252"))
    assert cells == ["éè"]
    assert "Windows-1252" in warnings


def test_bytes_that_fit_no_known_encoding_are_refused_with_their_row(read, save):
    path = save("bag,x\na,1\nŤuk,2\n".encode("cp1250"))
    with pytest.raises(InputError, match=r"row 3 is neither UTF-8 nor Windows-1252.*--encoding"):
        read(path)
    assert read(path, encoding="cp1250").rows == [("a", 1), ("Ťuk", 2)]


@pytest.mark.parametrize("content", [bytes(range(256)), bytes(range(1, 256)), bytes(64)])
def test_binary_data_is_refused(read, save, content):
    with pytest.raises(InputError, match="--encoding"):
        read(save(content))
