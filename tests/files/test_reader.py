import lzma
import os
import pickle
import zipfile

import fsspec
import pandas as pd
import pytest
from distributed import Client

from parerm._files import read


def test_folders_globs_and_lists(write, load, tmp_path):
    paths = [write(f"x\n{i}\n", f"part-{i}.csv") for i in (10, 2)]
    for name in ("README.md", "notes.txt", "_SUCCESS", ".part-2.csv.crc", "_tmp/part-3.csv"):
        write("words", name)
    write("", "part-4.csv")
    assert load(tmp_path) == load(f"{tmp_path}/*.csv") == {"x": [2, 10]}
    assert load(paths) == {"x": [10, 2]}
    assert '"README.md", "notes.txt", "part-4.csv"' in read(tmp_path).notes[1]
    assert load(write("x\n1\n", "odd [1].csv")) == {"x": [1]}


def test_linked_files_and_folders(write, load, tmp_path):
    write("x\n1\n", "store/a.csv")
    (tmp_path / "view").mkdir()
    (tmp_path / "view/a.csv").symlink_to(write("x\n2\n", "b.csv"))
    (tmp_path / "view/more").symlink_to(tmp_path / "store")
    assert load(tmp_path / "view") == {"x": [2, 1]}
    assert load(tmp_path / "view/a.csv") == load(f"{tmp_path}/view/*.csv") == {"x": [2]}


def test_zip_and_xz(write, load, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._1.csv", "\0")
        archive.writestr("readme.txt", "words")
        archive.writestr("1.csv", "x\n1\n")
        archive.writestr("2.parquet", pd.DataFrame({"x": [2.5]}).to_parquet())
    packed = write(lzma.compress(b"x\n3\n"), "b.csv.xz")
    assert load([tmp_path / "a.zip", packed]) == {"x": [1, 2.5, 3]}


def test_a_folder_s_archives_are_read_but_never_beside_their_contents(write, load, tmp_path):
    write("x\n1\n", "a.csv")
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("b.csv", "x\n2\n")
    assert load(tmp_path) == {"x": [1, 2]}
    write("x\n2\n", "b.csv")
    with pytest.raises(ValueError, match="the same table in two forms"):
        read(tmp_path)


def test_an_fsspec_url(load, tmp_path):
    url = f"memory://{tmp_path.name}"
    with fsspec.open(f"{url}/1.csv", "w") as file:
        file.write("x\n1\n")
    pd.DataFrame({"x": [2]}).to_parquet(f"{url}/2.parquet")
    assert load(url) == {"x": [1, 2]}


def test_where_keeps_true_rows_under_their_positions(write):
    path = write("x,t,day\n1,a,2024-01-31\n,b,2024-02-01\n3,c,2024-02-02\n4,a,\n")
    table = read(path, ["t"], where="not x < 2 and day >= '2024-02-01'")
    assert table.columns == ("t",)
    (piece,) = table._pieces(["t"])
    expected = pd.DataFrame({"t": pd.Categorical(["c"])}, index=[2])
    pd.testing.assert_frame_equal(piece.load(), expected)
    assert piece.locate(2) == "data.csv, row 4"
    assert len(read(path)._pieces([])[0].load()) == 4


def test_with_text(write):
    table = read(write("a,b\n01,2\n"), text="b")._with_text(["a"])
    assert table._pieces(["a", "b"])[0].load().iloc[0].tolist() == ["01", "2"]


def test_a_file_that_changes_or_goes_is_noticed(write):
    path = write("x\n1\n")
    (piece,) = read(path)._pieces(["x"])
    for content in ("x\n2\n", "x\nword\n"):
        write(content)
        os.utime(path, (0, 0))
        with pytest.raises(ValueError, match=r"data\.csv: the file has changed"):
            piece.load()
    path.unlink()
    with pytest.raises(ValueError, match="is gone, or this machine cannot see it"):
        piece.load()


def test_pieces_load_on_a_worker(write):
    table = pickle.loads(pickle.dumps(read(write("x;t\n1,5;a\n2;b\n"), where="t == 'a'")))
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, set_as_default=False, **local) as client:
        frame = client.submit(table._pieces(["x"])[0].load, pure=False).result()
    assert frame.x.tolist() == [1.5]


def test_repr(write):
    assert repr(read(write("x,t\n1,a\n"), where="x > 0")).split("\n  ") == [
        "FileTable: 1 file, about 8 bytes",
        'number: "x"',
        'text: "t"',
        'where: "x > 0"',
        "data.csv: comma-separated UTF-8.",
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": ["pric"]}, ValueError, 'Did you mean "price"'),
        ({"columns": []}, ValueError, "columns is empty"),
        ({"text": "pric"}, ValueError, 'Did you mean "price"'),
        ({"where": "pric > 1"}, ValueError, 'Did you mean "price"'),
        ({"where": "price == 'a'"}, ValueError, "compares numbers with text"),
        ({"where": "price"}, ValueError, "not true or false"),
        ({"where": 1}, TypeError, "as text"),
        ({"format": "xls"}, ValueError, "format must be one of"),
        ({"format": "parquet"}, ValueError, "cannot be read"),
        ({"n_features": 3}, ValueError, "--n-features .* does not apply to csv files"),
        ({"delimiter": "::"}, ValueError, "must be one sign"),
        ({"decimal": ",", "thousands": ","}, ValueError, "must differ"),
        ({"encoding": "klingon"}, ValueError, "must name a text encoding"),
        ({"skip_rows": -1}, ValueError, "must be at least 0"),
        ({"skip_rows": 9}, ValueError, "leaves no row for the header"),
        ({"skip_rows": "1"}, TypeError, "must be a whole number"),
        ({"names": ["a"]}, ValueError, "2 cells, but --names .* gives 1 name"),
    ],
)
def test_bad_arguments(write, options, error, message):
    with pytest.raises(error, match=message):
        read(write("price,t\n1,a\n"), **options)


def test_bad_paths(write, tmp_path):
    path = write("x\n1\n")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("[Content_Types].xml", "")
    for paths, message in [
        (tmp_path / "absent.csv", "There is no file or folder"),
        (f"{tmp_path}/*.tsv", "matches no data files"),
        ([path, tmp_path], "more than once"),
        ([], "No path was given"),
        (tmp_path / "a.xlsx", "Save the sheet as CSV"),
        ([path, write("1 1:1\n", "sparse")], "it is not LIBSVM"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(paths)
    with pytest.raises(TypeError, match="not DataFrame"):
        read(pd.DataFrame({"x": [1]}))
