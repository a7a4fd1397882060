import gzip
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from parerm import GLM, LogisticRegression
from parerm._data.inputs import read_piece
from parerm._files import libsvm, read


def stacked(table, columns=None):
    parts = [piece.load_sparse() for piece in table._pieces(columns or table.columns)]
    assert all(isinstance(part.matrix, sparse.csr_array) for part in parts)
    matrices, labels = [part.matrix for part in parts], [part.labels for part in parts]
    return sparse.vstack(matrices).toarray().tolist(), np.concatenate(labels).tolist()


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_all_pieces_share_one_width_and_base(tmp_path, monkeypatch, zero_based, pack):
    rng = np.random.default_rng(0)
    X, y = rng.integers(1, 9, (100, 12)) * (rng.random((100, 12)) < 0.2), rng.integers(0, 2, 100)
    X[:, [0, -1]] = 0
    X[50, [0, -1]] = 1
    path = tmp_path / "train"
    dump_svmlight_file(X, y, str(path), zero_based=zero_based, comment="made 12:30")
    path.write_bytes(pack(path.read_bytes()))
    monkeypatch.setattr(libsvm, "PIECE_BYTES", 300)
    table = read(path)
    assert (table.is_sparse, table.zero_based) == (True, zero_based)
    assert len(table._pieces(table.columns)) > 3
    assert stacked(table) == (X.tolist(), y.tolist())
    assert [v for piece in table._pieces(["label"]) for v in piece.load().label] == y.tolist()


def test_a_test_file_takes_the_model_s_width_and_base(write):
    table = read(write("1 1:5 2:6\n", "test"))
    assert stacked(table._with_width(3))[0] == [[5, 6, 0]]
    assert stacked(table._with_width(3, zero_based=True))[0] == [[0, 5, 6]]
    assert table._with_width(3).columns == ("label", "x0", "x1", "x2")
    with pytest.raises(ValueError, match=r"test: it uses the index 2.*--n-features"):
        table._with_width(1)
    with pytest.raises(ValueError, match="it uses the index 0"):
        read(write("1 0:5\n", "zero"))._with_width(3, zero_based=False)


def test_columns_and_where(write):
    table = read(write("+1 qid:3 1:1 3:2 # 9:9\r\n\r\n-1 qid:3\r\n1 2:4\r\n", "a"), where="x0 == 0")
    assert stacked(table, ["x1", "x0"]) == ([[0, 0], [4, 0]], [-1, 1])
    assert read_piece(table._pieces(["x1"])[0]).locate(1) == "a, row 4"


def test_a_wide_table_and_its_pieces_stay_small(write):
    table = read(write("1 1:1\n", "a"), n_features=50_000)
    assert len(pickle.dumps([table, table._pieces(table.columns)])) < 3000


@pytest.mark.parametrize("line", ["1 2:x", "1 3:1 2:1", "1,2 1:1", "1 a:1", "one 1:1", "1 2"])
def test_a_bad_line_is_located(write, line):
    with pytest.raises(ValueError, match=f'a, row 3: expected one label.*"{line}"'):
        stacked(read(write(f"1 1:1\n\n{line}\n0 3:1\n", "a")))


def test_few_rows_cannot_ask_for_millions_of_features(write, monkeypatch):
    with pytest.raises(ValueError, match=r"a: .*9,999,999 features.*2,000,000 for 2 rows"):
        GLM(alpha=1).fit(read(write("1 1:1 9999999:2\n0 2:1\n", "a")))
    # A model that many rows gave still takes few.
    monkeypatch.setattr("parerm._columns.MOST_TERMS_FOR_FEW_ROWS", 10)
    rows = "1 1:1 2500:2\n0 2:1\n"
    model = LogisticRegression().fit(read(write(2 * rows, "a")), "label")
    assert model.score(read(write(rows, "b")), "label") == 1


def test_a_huge_index_is_refused(write):
    with pytest.raises(ValueError, match="the limit is 10,000,000"):
        read(write("1 99999999999:1\n", "a"))
