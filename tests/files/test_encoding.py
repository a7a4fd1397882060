import gzip
import random

import pytest

from parerm import GLM, read

WESTERN = ["Zürich", "é", "€", "£5", "°C", "m²", "“x”", "½", "ÉTÉ", "±3", "©2020", "€ü", "„Fuß“"]
OTHERS = ["Жди", "東京上", "😀", "Łódź", "≥5", "→", "✓", "₹", "الع", "Việt"]
LABELS = {"utf-8-sig": "UTF-8", "cp1252": "Windows-1252"}
ASCII_ROWS = b"plain,1\n" * 200_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_short_tables_of_symbols(write, load, encoding):
    words, rng = WESTERN if encoding == "cp1252" else WESTERN + OTHERS, random.Random(0)
    for cells in [*([word] for word in words), rng.choices(words, k=5), rng.choices(words, k=900)]:
        path = write("".join(f"{cell},1\n" for cell in ["t", *cells]).encode(encoding))
        assert load(path, ["t"], skip_rows=0, text="t") == {"t": cells}
        label = LABELS.get(encoding, encoding.upper())
        assert read(path, skip_rows=0, text="t").notes == (f"data.csv: comma-separated {label}.",)


@pytest.mark.parametrize("padding", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_sample_may_end_inside_a_character(write, load, encoding, padding):
    cells = ["a" * (padding + 1), *["😀" * 40] * 4000]
    assert load(write("\n".join(["t", *cells]).encode(encoding))) == {"t": cells}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_accent_beyond_the_sample_is_utf_8_or_asks_for_the_encoding(write, load, pack):
    def late(encoding):
        return write(pack(b"t,x\n" + ASCII_ROWS + "£5 é,1\n".encode(encoding) + ASCII_ROWS))

    assert load(late("utf-8"), ["t"])["t"][200_000] == "£5 é"
    with pytest.raises(ValueError, match=r'row 200,002, column "t".*cp1252.*--encoding'):
        load(late("cp1252"), ["t"])
    assert load(late("cp1252"), ["t"], encoding="cp1252")["t"][200_000] == "£5 é"


def test_a_stray_zero_byte_does_not_make_utf_16(write, load):
    assert load(write(b"a;b\nplain\0;19\n")) == {"a": ["plain"], "b": [19]}


@pytest.mark.parametrize("n_rows", [1, 1000])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_asks_for_the_encoding(write, load, encoding, n_rows):
    path = write(("t,x\n" + "Zürich,1\n" * n_rows).encode(encoding))
    with pytest.raises(ValueError, match="name its encoding with --encoding"):
        read(path)
    assert load(path, encoding=encoding)["t"] == ["Zürich"] * n_rows


def test_a_marked_big_endian_file(write, load):
    assert load(write("\ufefft,x\nZürich,1\n".encode("utf-16-be"))) == {"t": ["Zürich"], "x": [1]}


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


ELSEWHERE = {
    "cp1251": ["Москва", "Уфа"],
    "koi8-r": ["да", "нет"],
    "cp1250": ["Łódź", "Kraków"],
    "iso8859-2": ["Wrocław", "Opole"],
    "cp1253": ["Αθήνα", "Πάτρα"],
    "gbk": ["北京", "上海"],
    "shift_jis": ["東京", "大阪"],
    "euc_kr": ["서울", "부산"],
}


def cities(write, encoding, names, heading="city"):
    rows = "".join(f"{names[k % 2]},{k}\n" for k in range(10))
    return write(f"{heading},y\n{rows}".encode(encoding))


@pytest.mark.parametrize(("encoding", "names"), ELSEWHERE.items())
def test_other_alphabets_ask_for_the_encoding(write, load, encoding, names):
    path, where = cities(write, encoding, names), f"city != '{names[0]}'"
    for options in ({}, {"where": where}):
        with pytest.raises(ValueError, match="encoding="):
            load(path, **options)
    assert load(path, ["y"])["y"] == list(range(10))
    assert load(path, where=where, encoding=encoding)["y"] == [1, 3, 5, 7, 9]
    path = cities(write, encoding, ["a", "b"], heading=names[0])
    for formula in ("y ~ .", f"y ~ `{names[0]}`"):
        with pytest.raises(ValueError, match="encoding="):
            GLM(formula=formula).fit(read(path))


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1250", "Plzeň"), ("cp1254", "Muğla"), ("big5", "台北")]
)
def test_a_typed_text_that_the_guess_cannot_give(write, encoding, name):
    path = cities(write, encoding, [name, "Brno"])
    for attempt in (
        lambda: read(path, where=f"city not in ['{name}']"),
        lambda: read(path, na_values=name),
        lambda: GLM(formula=f"y ~ I(city == '{name}')").fit(read(path)),
        lambda: GLM(reference={"city": name}).fit(read(path), "y"),
        lambda: GLM("binomial", pos_label=name).fit(read(path), "city"),
    ):
        with pytest.raises(ValueError, match=f'has no "{name}".*encoding='):
            attempt()


def test_a_western_text_is_looked_for_in_the_whole_file(write, load):
    path = write("t,x\nKöln,1\n".encode("cp1252") + ASCII_ROWS + "Bad Tölz,7\n".encode("cp1252"))
    assert load(path, where="t == 'Bad Tölz'")["x"] == [7]
    with pytest.raises(ValueError, match=r'has no "Köln".*encoding='):
        read(cities(write, "mac_roman", ["Köln", "Bonn"]), where="city != 'Köln'")
