import gzip
import re

import numpy as np
import pyarrow as pa
import pytest

from parerm._files import blocks, delimited, read

CLEAN = {"city": ["Zürich", "Bern"], "x": [1234.5, -0.25], "y": [1, 0]}
# Enough rows that what follows them, or lies in their middle, is in no sample.
FILLER = 60_000


@pytest.mark.parametrize(
    "content",
    [
        "city,x,y\nZürich,1234.5,1\nBern,-0.25,0",
        "\ufeffcity;x;y\r\nZürich;1.234,5;1\r\nBern;-0,25;0\r\n",
        "city\tx\ty\rZürich\t1 234,5\t1\rBern\t\u22120,25\t0\r",
        "city|x|y\nZu\u0308rich|1'234.5|+1\nBern\0|-2.5E-1|0\n\x1a",
        'sep=;\ncity;x;y\n"Zürich";1234,5;1\nBern;-,25;0\n',
        'Sales, by city,\n\ncity,x,y\n\nZürich,"1,234.5",1\n,,\n   \nBern,-0.25,0\n,,\n',
        "Sales;;\nDate:;2024;\n;;\ncity;x;y\nZürich;1234,5;1\nBern;-0,25;0\n",
        "# a, b, c\n# d\ncity,x,y\nZürich,1234.5,1\nBern,-0.25,0\n",
        ' city , "x" , y\n "Zürich" , 1234.5 , 1\n Bern\u00a0, "-0.25",0 \n',
        "city,x,y,\nZürich,1234.5,1,\nBern,-0.25,0,\n",
        "city,x,y\nZürich,1234.5,1,\nBern,-0.25,0,\n",
        "city,x,y,\nZürich,1234.5,1\nBern,-0.25,0\n",
        ",city,x,y\n,Zürich,1234.5,1\n,Bern,-0.25,0\n",
        "'city','x','y'\n'Zürich',1234.5,1\n'Bern',-0.25,0\n",
        " city       x  y\nZürich 1234.5  1 \n  Bern  -0.25  0\n",
        *(
            "city,x,y\nZürich,1234.5,1\nBern,-0.25,0\n".encode(encoding)
            for encoding in ("cp1252", "utf-16", "utf-32")
        ),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_values(write, load, content):
    assert load(write(content)) == CLEAN


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x\n1,5\n2,25\n", {}, {"x": [1.5, 2.25]}),
        ('x\n1.5\n""\n2\n', {}, {"x": [1.5, None, 2]}),
        ("home town\nNew York\nLos Angeles\n", {}, {"home town": ["New York", "Los Angeles"]}),
        ("a, m;b, kg\n1,5;2,5\n3,5;4,5\n", {}, {"a, m": [1.5, 3.5], "b, kg": [2.5, 4.5]}),
        ("n,tags\n1,a;b;c\n2,d;e;f\n", {}, {"n": [1, 2], "tags": ["a;b;c", "d;e;f"]}),
        ("a,b\nu,v|w\nx,y|z\n", {}, {"a": ["u", "x"], "b": ["v|w", "y|z"]}),
        ("a,b\n\nu,v\nw,x\n", {}, {"a": ["u", "w"], "b": ["v", "x"]}),
        ("a,2019,2020\nu,5,7\n", {}, {"a": ["u"], "2019": [5], "2020": [7]}),
        ('a,b\n"12,34,567",1.5\n', {}, {"a": [1234567], "b": [1.5]}),
        ("a;b\n1.234;0,5\n", {}, {"a": [1234], "b": [0.5]}),
        ("a;b\n1.234;0.5\n", {}, {"a": [1.234], "b": [0.5]}),
        ("a,b\n1.234,5\n", {}, {"a": [1.234], "b": [5]}),
        ("a;b\n1,234;5\n", {"decimal": ","}, {"a": [1.234], "b": [5]}),
        ("a;b\n1,234;5\n", {"thousands": ","}, {"a": [1234], "b": [5]}),
        ("a:b\n1:2\n", {"delimiter": ":"}, {"a": [1], "b": [2]}),
        ("u,v\na,b\n1,2\n", {"skip_rows": 1}, {"a": [1], "b": [2]}),
        ("1,5\n3,4\n", {"names": ["a", "b"]}, {"a": [1, 3], "b": [5, 4]}),
        ("a,b\n1,2\nSource: x\n\nEnd\n", {"skip_footer": 2}, {"a": [1], "b": [2]}),
        ("a,b\nu,2\nTotal,2\n", {"skip_footer": 0}, {"a": ["u", "Total"], "b": [2, 2]}),
        ('a\tb\n"u\t1\nv\t2\n', {"quote": "none"}, {"a": ['"u', "v"], "b": [1, 2]}),
        ('a,b\n12" pipe,1\nv,2\n', {}, {"a": ['12" pipe', "v"], "b": [1, 2]}),
        ("a,b\nЖди,1\n".encode("cp1251"), {"encoding": "cp1251"}, {"a": ["Жди"], "b": [1]}),
        ("a|b\nポ表|1\n".encode("sjis"), {"encoding": "sjis"}, {"a": ["ポ表"], "b": [1]}),
        ("a,b\n007,1\n7,2\n", {"text": "a"}, {"a": ["007", "7"], "b": [1, 2]}),
        ("a,b\n-99.0,u\n1,-99\n", {"na_values": [-99]}, {"a": [None, 1], "b": ["u", None]}),
        ("a,b\nNA,1\n,2\n", {"default_na": False}, {"a": ["NA", None], "b": [1, 2]}),
        ("a,b\nNone,None\nNA, n/a\nu,1\n", {}, {"a": ["None", None, "u"], "b": [None, None, 1]}),
        ("a,b\nTRUE,T\n,F\nfalse,T\n", {}, {"a": [True, None, False], "b": [True, False, True]}),
        ("a,b\nF,yes\nF,no\n", {}, {"a": ["F", "F"], "b": ["yes", "no"]}),
        ("a,b\n9007199254740993,1.5\n", {}, {"a": [9007199254740993], "b": [1.5]}),
        ("a,b\n12345678901234567890,1\n", {}, {"a": ["12345678901234567890"], "b": [1]}),
    ],
)
def test_values(write, load, content, options, expected):
    assert load(write(content), **options) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            'Title\n\nx,y\n1,"a\nb"\n\n2,c\nn/a*,d\n',
            'data.csv, row 8, column "x": expected a number, found "n/a*". Pass --na-values '
            '"n/a*" (na_values="n/a*" in Python)',
        ),
        ("a;b\n5;1\n1,234;2\n", 'row 3, column "a": "1,234" may be 1234 or a fraction'),
        ("a;b\n1.234;2\n", '"1.234" may be 1234 or a fraction'),
        ("a;b\n1,5;1\n2,5;1\n3.5;1\n", 'row 4, column "a": expected a number, found "3.5", but'),
        ("a,b\n" + "1.752,1\n" * 9 + '"1,75",1\n', 'row 11, column "a": expected a number'),
        ("a;b\n" + "1,752;1\n" * 9 + "1.75;1\n", '"1,752" may be 1752 or a fraction'),
        ("a,b\n5%,1\n7%,2\n", 'found "5%". Save the column as plain numbers'),
        ("a,b\ntrue,1\nfalse,1\nmaybe,1\n", 'row 4, column "a": expected true or false'),
        (
            "a,b\n1,2\n3,4\na,b\n5,6\n",
            'row 4, column "a": expected a number, found "a": the header',
        ),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3: expected 2 cells, found 3"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "row 4: expected 3 cells, found 2"),
        ('a,b\n1,u\n2,"v\n3,w\n4,x\n', "row 3: a quote opens here"),
        ('a,b\n1,"u\n2,v\n3,"w"\n', "row 2: a quote opens here"),
        ('a,b\n1,u\n2,"v\n', "row 3: a quote opens here"),
        ("a,b\nu,1\nv,2\nTotal,3\n", "row 4: the last row looks like a total"),
        ("1.5,2\n3,4\n", "it seems to have no header"),
        ("a,a,b\n1,2,3\n", '2 columns are named "a"'),
        ("a,b\n9007199254740993,1\n,2\n1,1\n", 'column "a" has integers above 2**53'),
        ("a,b\n1,2\n".encode("utf-16")[:-1], "cut short"),
        ('[{"a": 1},\n{"a": 2}]', "it is JSON"),
        (np.random.default_rng(0).bytes(999), "not Parquet, delimited text or another"),
        ("", "the file is empty"),
        ("\n\n", "the file is empty"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_errors_name_the_place_and_the_cause(write, load, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(write(content))


def test_columns_that_are_not_used_cause_no_error(write, load):
    path = write(b'y,x,b,d,d,m,t\n1,1,true,1,2,"1,234",\xff\n2,oops,true,1,2,5,u\n3,3,eh,1,2,6,v\n')
    assert load(path, ["y"], encoding="utf-8") == {"y": [1, 2, 3]}
    with pytest.raises(ValueError, match='row 2, column "t": the cell is not utf-8'):
        load(path, ["t"], encoding="utf-8")


@pytest.mark.parametrize(
    ("delimiter", "late", "expected"),
    [(",", "1.5", 1.5), (",", "", None), (";", "1,5", 1.5), (";", "1.5", 1.5), (",", " NA", None)],
)
def test_a_late_fraction_or_blank(write, delimiter, late, expected):
    rows = [f"10{delimiter}20"] * FILLER
    rows[50_000] = f"{late}{delimiter}20"
    (piece,) = read(write(f"x{delimiter}y\n" + "\n".join(rows)))._pieces(["x", "y"])
    frame = piece.load()
    assert frame.dtypes.tolist() == [np.float64, np.int64]
    np.testing.assert_equal(frame.x[49_999:50_002].to_numpy(), [10, expected or np.nan, 10])


@pytest.mark.parametrize("late", ["1,234", "1.234", "oops"])
def test_a_late_doubtful_cell_in_a_compressed_file(write, load, late):
    path = write(gzip.compress(("x;y\n" + "100;200\n" * 2 * FILLER + f"{late};1\n").encode()))
    with pytest.raises(ValueError, match=f'row 120,002, column "x".*"{late}"'):
        load(path)


def test_numbers_after_a_long_run_of_words_never_become_a_factor(write, load):
    rows = "unknown,1\n" * FILLER + "".join(f"{i}.5,1\n" for i in range(500))
    path = write(gzip.compress(f"x,y\n{rows}".encode()))
    with pytest.raises(ValueError, match='row 2, column "x": expected a number, found "unknown"'):
        load(path)
    assert load(path, na_values="unknown")["x"][-1] == 499.5


def test_a_column_that_begins_empty_takes_its_kind_from_further_on(write):
    table = read(write("a,b\n" + ",100000\n" * FILLER + "u,1\n" * 10))
    assert table.kinds["a"] == "text"


def test_notes_say_what_was_detected_and_what_is_ambiguous(write):
    table = read(write("Title\né;x\nNA;1,5\nu;-\n".encode("cp1252")))
    assert table.notes == (
        "data.csv: semicolon-separated Windows-1252, decimal comma, 1 row skipped above the "
        'header, "-", "NA" read as missing.',
    )
    assert '"1,234" may be 1234 or a fraction' in read(write("a;b\n1,234;2\n")).notes[1]


def test_files_are_matched_by_name_whatever_their_dialect(write, load, tmp_path):
    for i in range(20):
        write(f"a;b\n{i},5;u\n", f"part-{i}.csv")
    write("b\ta\nv\t1.25\n", "part-1.csv")
    write("a;b\n1,234;w\n", "part-19.csv")
    write("a;b\n", "part-20.csv")
    expected = [0.5, 1.25, *(i + 0.5 for i in range(2, 19)), 1.234]
    assert load(tmp_path) == {"a": expected, "b": ["u", "v", *"u" * 17, "w"]}
    (piece,) = read(tmp_path)._pieces(["a"])
    assert piece.locate(12) == "part-12.csv, row 2"


@pytest.mark.parametrize("header", [",x,y", '"","x","y"', "x,y", "Unnamed: 0,x,y"])
def test_an_unnamed_index_is_no_feature(write, load, header):
    path = write(f"{header}\n0,5,6\n1,7,8\n")
    assert list(read(path)._unsuitable(read(path).columns)) == ["Unnamed: 0"]
    assert load(path, ["x", "y"]) == {"x": [5, 7], "y": [6, 8]}


def test_dates_and_identifiers_are_no_features(write):
    poor = {
        "iso": "2024-01-{i:02}T10:00:00Z",
        "local": "{i}.01.2024",
        "named": "{i} Jan 2024",
        "compact": "202401{i:02}",
        "start_date": "453{i:02}",
        "customer_id": "{i}",
        "zip": "021{i:02}",
        "email": "u{i}@example.org",
    }
    good = {"year": "19{i:02}", "month": "{i:02}", "paid": "{i}", "level": "a", "x": "{i}.5"}
    forms = poor | good
    rows = [",".join(forms.values()).format(i=i) for i in range(1, 21)]
    table = read(write("\n".join([",".join(forms), *rows])))
    assert list(table._unsuitable(table.columns)) == list(poor)


def test_limits(write, load):
    with pytest.raises(ValueError, match="longer than the limit of 8 MB"):
        read(write("a" * (10 << 20)))
    with pytest.raises(ValueError, match="100,002 columns, and the limit is 100,000"):
        read(write("a," * 100_001 + "b\n"))
    assert load(write(f"a,b\n1,{'u' * (3 << 20)}\n2,v\n"), ["a"]) == {"a": [1, 2]}


def test_a_large_file_is_split_and_rows_are_located(write, monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 4000)
    table = read(write("line,text\n" + "".join(f'{2 * i + 2},"a\nb"\n' for i in range(1000))))
    pieces = table._pieces(["line"])
    assert len(pieces) == 3
    assert [p.segments for p in pieces] == [p.segments for p in table._pieces(["text"])]
    for piece in pieces:
        lines = piece.load()["line"]
        for position in (0, len(lines) - 1):
            assert piece.locate(position) == f"data.csv, row {lines[position]:,}"


@pytest.mark.parametrize("compression", ["gzip", "zstd", "bz2", "lz4"])
def test_a_stream_is_read_in_blocks(tmp_path, load, monkeypatch, compression):
    monkeypatch.setattr(blocks, "_STREAM_BYTES", 500)
    monkeypatch.setattr(blocks, "_REACH", 200)
    path = tmp_path / "packed"
    with pa.output_stream(path, compression=compression) as file:
        file.write(b"x,t\n" + b"".join(b'%d,"a\n%d,b"\n' % (i, i % 3) for i in range(300)))
        file.write(b"0.5,c\n")
    assert load(path) == {
        "x": [*range(300), 0.5],
        "t": ["a\n0,b", "a\n1,b", "a\n2,b"] * 100 + ["c"],
    }
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="packed: cannot be read"):
        load(path)


@pytest.mark.parametrize("n_members", [1, 7])
@pytest.mark.parametrize("piece_bytes", [50, 900])
def test_a_large_gzip_file_is_read_in_pieces(write, load, monkeypatch, piece_bytes, n_members):
    monkeypatch.setattr(delimited, "PIECE_BYTES", piece_bytes)
    rows = b"".join(b'%d,"a\n%d,b"\n' % (i, i % 3) for i in range(300))
    text = b"A title\n\nx,t\n" + rows + b"0.5,c\n"
    size = len(text) // n_members + 1
    packed = b"".join(gzip.compress(text[k : k + size]) for k in range(0, len(text), size))
    path = write(packed)
    pieces = read(path)._pieces(["x"])
    backwards = [piece.load()["x"].tolist() for piece in pieces[::-1]]
    assert max(map(len, backwards)) < 150
    assert [x for part in backwards[::-1] for x in part] == [*range(300), 0.5]
    assert load(path)["t"] == ["a\n0,b", "a\n1,b", "a\n2,b"] * 100 + ["c"]
    last = next(k for k, part in enumerate(backwards) if part)
    assert pieces[-1 - last].locate(len(backwards[last]) - 1) == "data.csv, row 604"


@pytest.mark.parametrize("damage", ["cut", "checksum", "total"])
def test_the_end_of_a_gzip_file_in_pieces_is_checked(write, load, monkeypatch, damage):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 300_000)
    text = b"t,x\n" + b"".join(b"a,%d\n" % i for i in range(200_000))
    packed = gzip.compress(text + b"Total,1\n" * (damage == "total"), 1)
    damaged = {"cut": packed[:-20], "checksum": packed[:-8] + bytes(4) + packed[-4:]}
    table = read(write(damaged.get(damage, packed), f"{damage}.gz"))
    _, *_, last = table._pieces(["x"])
    with pytest.raises(ValueError, match="a total" if damage == "total" else "cannot be read"):
        last.load()


def test_numbers_aligned_by_spaces_before_a_tab_and_a_quoted_name(write, load):
    rows = '18.0   8   307.0      3504.   1\t"ford\ttorino gt"\n'
    rows += '9.0    4   ?          2130.   3\t"a b"\n'
    names = ["mpg", "cylinders", "size", "weight", "origin", "name"]
    values = [[18, 9], [8, 4], [307, None], [3504, 2130], [1, 3], ["ford\ttorino gt", "a b"]]
    expected = dict(zip(names, values, strict=True))
    assert load(write(rows), names=names) == expected
    assert load(write(rows), names=names, delimiter="space") == expected
    assert load(write(" ".join(names) + "\n" + rows)) == expected


@pytest.mark.parametrize("first", [10**19, 2**63, 10**30])
def test_identifiers_too_long_for_integers_stay_apart(write, load, first):
    codes = ["12345", *(str(first + k) for k in range(300))]
    assert load(write("\n".join(["id", *codes]))) == {"id": codes}


def test_zstd_that_starts_with_a_skippable_frame(write, load):
    packed = b"\x50\x2a\x4d\x18\x04\0\0\0skip" + pa.compress(b"x\n1\n", "zstd", asbytes=True)
    assert load(write(packed, "data.csv.zst")) == {"x": [1]}


@pytest.mark.parametrize("titles", ["Report\n\nSpring\n\n", "sep=,\r\nReport\r\n,\r\n", '"A\nB"\n'])
def test_the_note_counts_skipped_lines_as_skip_rows_does(write, load, titles):
    path, n_lines = write(f"{titles}x,y\n1,2\n3,4\n"), titles.count("\n")
    assert f"{n_lines} rows skipped" in read(path).notes[0]
    assert load(path, skip_rows=n_lines) == load(path) == {"x": [1, 3], "y": [2, 4]}


def test_guesses_that_could_change_a_result_warn(write, load):
    with pytest.warns(UserWarning, match='skipped, but looks like data: "7", "9"'):
        read(write("7,9\nx,y\n1,2\n3,4\n"))
    path = write("land,y\nDE,1\nNA,2\nZA,3\n")
    with pytest.warns(UserWarning, match='"land": "NA" is read as missing.*default_na=False'):
        read(path)
    assert load(path, default_na=False)["land"] == ["DE", "NA", "ZA"]
    assert load(path, na_values="NA")["land"] == ["DE", None, "ZA"]
