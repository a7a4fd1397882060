import gzip
import random

import pytest

from parerm._files import read

WESTERN = ["Zürich", "é", "€", "£5", "°C", "m²", "“x”", "½", "ÉTÉ", "±3", "©2020", "€ü", "„Fuß“"]
OTHERS = ["Жди", "東京上", "😀", "Łódź", "≥5", "→", "✓", "₹", "الع", "Việt"]
LABELS = {"utf-8-sig": "UTF-8", "cp1252": "Windows-1252"}
ASCII_ROWS = b"plain,1\n" * 200_000


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_short_tables_of_symbols(write, load, encoding):
    words, rng = WESTERN if encoding == "cp1252" else WESTERN + OTHERS, random.Random(0)
    for cells in [*([word] for word in words), rng.choices(words, k=5), rng.choices(words, k=900)]:
        path = write("".join(f"{cell},1\n" for cell in ["t", *cells]).encode(encoding))
        assert load(path, ["t"], skip_rows=0, text="t") == {"t": cells}
        label = LABELS.get(encoding, encoding.upper())
        assert read(path, skip_rows=0, text="t").notes == (f"data.csv: comma-separated {label}.",)


@pytest.mark.parametrize("padding", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_a_sample_may_end_inside_a_character(write, load, encoding, padding):
    cells = ["a" * (padding + 1), *["😀" * 40] * 4000]
    assert load(write("\n".join(["t", *cells]).encode(encoding))) == {"t": cells}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_lies_beyond_the_sample(write, load, encoding, pack):
    path = write(pack(b"t,x\n" + ASCII_ROWS + "£5 é,1\n".encode(encoding) + ASCII_ROWS))
    assert load(path, ["t"])["t"][200_000] == "£5 é"
    assert "not UTF-8 is read as Windows-1252" in read(path).notes[1]
    assert len(read(path, ["x"]).notes) == len(read(path, encoding=encoding).notes) == 1


def test_a_stray_zero_byte_does_not_make_utf_16(write, load):
    assert load(write(b"a;b\nplain\0;19\n")) == {"a": ["plain"], "b": [19]}


def test_an_accent_in_the_last_row_is_sampled(write):
    table = read(write(b"t,x\n" + ASCII_ROWS + "é,1\n".encode("cp1252")))
    assert table.notes == ("data.csv: comma-separated Windows-1252.",)


def test_files_with_one_header_may_differ_in_encoding(write, load, tmp_path):
    for i in range(20):
        write("t,x\nZürich,1\n".encode("cp1252" if i % 2 else "utf-8"), f"part-{i}.csv")
    assert load(tmp_path)["t"] == ["Zürich"] * 20
    assert read(tmp_path).notes == (
        "part-0.csv and 9 more: comma-separated UTF-8.",
        "part-1.csv and 9 more: comma-separated Windows-1252.",
    )


@pytest.mark.parametrize("between", [b"", ASCII_ROWS], ids=["near", "far"])
@pytest.mark.parametrize(("first", "second"), [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_a_column_in_two_encodings_is_refused(write, load, first, second, between):
    row = "Zürich,1\n"
    path = write(b"t,x\n" + row.encode(first) + between + row.encode(second) + between)
    with pytest.raises(ValueError, match=r'row [\d,]+, column "t": the cell is not .*--encoding'):
        load(path)
    assert set(load(path, ["x"])["x"]) == {1}


def test_a_byte_that_fits_no_candidate_asks_for_the_encoding(write, load):
    path = write("t,x\nZürich,1\n".encode("cp850"))
    with pytest.raises(ValueError, match=r'row 2, column "t".*--encoding'):
        load(path)
    assert load(path, encoding="cp850")["t"] == ["Zürich"]
