import io
import json
import os
import shlex
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from sklearn import metrics

import parerm
from parerm._cli import main, streaming
from parerm._files import Piece, blocks, delimited
from parerm._postfit import scores
from tests.support import dummies, make_table, pooled

TABLE = make_table()


def run(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def as_frame(result):
    return pd.read_csv(io.StringIO(result.stdout))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """In a folder that has rows.csv and model.json."""
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("rows.csv", index=False)
    model = parerm.GLM("binomial").fit(TABLE, "y")
    model.save("model.json")
    return model


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 4000)
    monkeypatch.setattr(blocks, "_STREAM_BYTES", 4000)
    monkeypatch.setattr(blocks, "_REACH", 500)


def test_summary_prints_what_fit_printed():
    for flags in ("--exponentiate --level 0.9", "--format json", "--format csv"):
        fitted = run(f"fit rows.csv --target y --family binomial --output new.json {flags}")
        assert run(f"summary new.json {flags}").stdout == fitted.stdout


def test_formula_where_and_the_readers_flags():
    odd = TABLE.assign(size=TABLE["size"].mask(TABLE.index == 2, -999))
    odd.to_csv("odd.txt", sep="!", decimal=",", index=False, header=False, encoding="cp500")
    result = run(
        "fit odd.txt --formula 'I(y > 0) ~ size + colour + count + flag' --family binomial "
        "--where 'count < 6' --delimiter ! --decimal , --encoding cp500 --na-values -999 "
        "--names size,colour,count,flag,y --input-format csv --format csv"
    )
    used = TABLE.drop(2).query("count < 6")
    assert_allclose(as_frame(result).estimate, pooled(dummies(used), used.y).coef, rtol=1e-8)
    assert "Target:   I(y > 0)\nNumbers:  size, count, flag\nFactors:  colour" in result.stderr


@pytest.mark.parametrize("name", ["new.csv", "new.csv.gz"])
@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_predict_keeps_every_row_in_order(model, small_pieces, name, output):
    new = TABLE.drop(columns="y").assign(key=[f"{k:05}" for k in range(len(TABLE))])
    new.loc[[0, 700, len(new) - 1], "size"] = np.nan
    new.to_csv(name, index=False)
    result = run(
        f"predict model.json {name} --keep key,count --where 'count != 4' --output {output}"
    )
    found = (
        pd.read_csv(output, dtype={"key": str})
        if output.endswith("csv")
        else pd.read_parquet(output)
    )
    new = new[new["count"] != 4]
    assert found.columns.tolist() == ["key", "count", "probability"]
    assert found.key.tolist() == new.key.tolist()
    assert found["count"].tolist() == new["count"].tolist()
    assert_allclose(found.probability, model.set_params(missing="drop").predict(new), rtol=1e-12)
    assert f"{new['size'].isna().sum()} of them empty" in result.stderr


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz"])
def test_predict_holds_only_a_few_pieces(model, small_pieces, monkeypatch, name):
    TABLE.to_csv(name, index=False)
    loaded, load = [], Piece.load
    monkeypatch.setattr(Piece, "load", lambda piece: loaded.append(1) or load(piece))
    tables = streaming.predicted_tables(model._predictor, parerm.read(name), None, (), False)
    ahead = [len(loaded) - k for k, _ in enumerate(tables)]
    assert len(ahead) > 10
    assert max(ahead) <= 5


@pytest.mark.filterwarnings("default")
def test_predict_counts_the_rows_that_the_fit_does_not_determine(small_pieces):
    TABLE.assign(leak=TABLE.y * (TABLE.index % 100 == 0)).to_csv("rows.csv", index=False)
    run("fit rows.csv --target y --family binomial --output new.json")
    assert f"predictions of {TABLE.y[::100].sum()} rows" in run("predict new.json rows.csv").stderr


def test_a_lone_missing_prediction_is_no_blank_line():
    Path("new.csv").write_text("size,colour,count,flag\n1,red,2,true\n,red,2,true\n3,red,1,true\n")
    assert as_frame(run("predict model.json new.csv")).probability.isna().tolist() == [0, 1, 0]
    assert "row 3" in run("predict model.json new.csv --missing raise", 2).stderr
    assert run("predict model.json new.csv --where 'size > 9'").stdout == "probability\n"


def test_kept_columns_whose_type_drifts(small_pieces):
    late = TABLE.assign(part=TABLE.index.astype(object), code=TABLE.index.astype(object), note=None)
    late.loc[1400, ["part", "code", "note"]] = [0.5, "007", "late"]
    late.to_csv("late.csv", index=False)
    run("predict model.json late.csv --keep part,code,note,flag --output out.parquet")
    found = pq.read_table("out.parquet")
    assert found.schema.types[:4] == [pa.float64(), pa.string(), pa.string(), pa.bool_()]
    assert found["part"].to_pylist() == late.part.tolist()
    assert found["code"].to_pylist() == late.code.astype(str).tolist()
    assert found["note"].to_pylist() == late.note.tolist()


def test_kept_columns_of_parquet_files():
    os.makedirs("data/year=2020")
    keys = pa.array([None, *range(2**60, 2**60 + len(TABLE) - 1)])
    times = pa.array(pd.date_range("2020-01-01", periods=len(TABLE), tz="UTC"))
    table = pa.table(TABLE).append_column("key", keys).append_column("time", times)
    pq.write_table(table, "data/year=2020/rows.parquet")
    run("predict model.json data --keep key,time,year --output out.parquet")
    found = pq.read_table("out.parquet")
    assert found.select(["key", "time"]).equals(table.select(["key", "time"]))
    assert set(found["year"].to_pylist()) == {2020}
    assert f"\n{2**60},2020-01-02" in run("predict model.json data --keep key,time").stdout


def test_a_failure_leaves_the_output_as_it_was(model, small_pieces):
    new = TABLE.assign(colour=TABLE.colour.mask(TABLE.index == 1400, "mauve"))
    new.to_csv("new.csv", index=False)
    for output in ("out.csv", "out.parquet"):
        Path(output).write_text("old")
        before = sorted(os.listdir())
        assert '"mauve"' in run(f"predict model.json new.csv --output {output}", 2).stderr
        run(f"fit rows.csv --target colour --family binomial --positive ? --output {output}", 2)
        assert (Path(output).read_text(), sorted(os.listdir())) == ("old", before)
    found = as_frame(run("predict model.json new.csv --handle-unknown baseline"))
    assert_allclose(found.probability, model.predict(new.replace("mauve", "blue")), rtol=1e-12)


def test_a_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    lines = []
    reader = threading.Thread(target=lambda: lines.extend(open("pipe")), daemon=True)  # noqa: SIM115
    reader.start()
    run("predict model.json rows.csv --output pipe")
    reader.join(10)
    assert len(lines) == len(TABLE) + 1
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("terms", ["", "--formula '~ code + I(code == \"01\"):size'"])
def test_codes_that_look_like_numbers_in_a_new_file(terms):
    codes = TABLE.colour.map({"red": "01", "green": "A2", "blue": "B3"})
    frame = TABLE[["size", "y"]].assign(code=codes)
    frame.to_csv("rows.csv", index=False)
    frame[codes == "01"].to_csv("new.csv", index=False)
    run(f"fit rows.csv --target y --output model.json {terms} --alpha 0.01")
    expected = parerm.load("model.json").predict(frame[codes == "01"])
    assert_allclose(as_frame(run("predict model.json new.csv")).prediction, expected, rtol=1e-12)


@pytest.mark.filterwarnings("default")
def test_a_code_for_missing_values_is_not_forgotten():
    TABLE.assign(size=TABLE["size"].mask(TABLE.index == 2, -999)).to_csv("rows.csv", index=False)
    run("fit rows.csv --target y --na-values -999 --output new.json")
    for command in ("score", "predict", "effects", "anova"):
        line = f"{command} new.json rows.csv"
        assert run(line).stdout == run(f"{line} --na-values -999").stdout != ""


def test_names_and_keys_stay_text():
    name, cells = "=cmd()\x1b[31m", ["=1+1", "@a", "-5", "-2+3", 'a,"b"', "x;=1", "\x1b[2J", "é"]
    TABLE[:8].assign(**{name: cells}).to_parquet("new.parquet")
    found = as_frame(run(f"predict model.json new.parquet --keep '{name}'"))
    assert found.columns[0] == "'=cmd()\\x1b[31m"
    assert found.iloc[:, 0].tolist() == [
        *("'=1+1", "'@a", "-5", "'-2+3", 'a,"b"', "x;=1", "\\x1b[2J", "é")
    ]
    frame = TABLE.rename(columns={"size": "<b>\x1b[31m[red]"})
    model = parerm.GLM(formula="y ~ log1p(abs(`<b>\x1b[31m[red]`))").fit(frame)
    model.save("odd.json")
    assert "`<b>\\x1b[31m[red]`" in run("summary odd.json").stdout
    assert "<b>\x1b" not in model.summary()._repr_html_()


def test_score_has_scikit_learns_figures(model, small_pieces, monkeypatch):
    new = make_table(seed=1).round().assign(w=lambda frame: frame["count"] / 2)
    new.loc[:4, "size"] = np.nan
    new.to_csv("new.csv", index=False)
    found = json.loads(run("score model.json new.csv --weights w --format json").stdout)
    new = new.dropna().query("w > 0")
    p, mean = model.predict(new).round(12), np.average(new.y, weights=new.w)
    loss = metrics.log_loss(new.y, p, sample_weight=new.w)
    null = metrics.log_loss(new.y, np.full(len(p), mean), sample_weight=new.w)
    assert found == pytest.approx(
        {
            "n_rows": len(new),
            "n_dropped": 5,
            "mean_loss": loss,
            "null_loss": null,
            "deviance_explained": 1 - loss / null,
            "predicted_mean": np.average(p, weights=new.w),
            "observed_mean": mean,
            "auc": metrics.roc_auc_score(new.y, p, sample_weight=new.w),
        },
        rel=1e-9,
    )
    exact = as_frame(run("score model.json rows.csv --format csv")).auc[0]
    monkeypatch.setattr(scores, "MOST_RANKED_ROWS", 0)
    assert as_frame(run("score model.json rows.csv --format csv")).auc[0] == pytest.approx(
        exact, 1e-5
    )
    assert "undefined" in run("score model.json rows.csv --where 'y == 1'").stdout


def test_more_than_two_classes():
    run("fit rows.csv --target colour --family multinomial --output new.json")
    found, classes = as_frame(run("predict new.json rows.csv")), ["blue", "green", "red"]
    assert found.columns.tolist() == [f"probability[{name}]" for name in classes]
    assert_allclose(found, parerm.load("new.json").predict(TABLE), rtol=1e-12)
    score = json.loads(run("score new.json rows.csv --format json").stdout)
    assert score["mean_loss"] == pytest.approx(metrics.log_loss(TABLE.colour, found))
    assert score["observed_mean"] == pytest.approx(dict(TABLE.colour.value_counts(normalize=True)))
    assert 'Predicted mean of "red"' in run("score new.json rows.csv").stdout


def test_a_rate_model_predicts_the_observed_total():
    TABLE.assign(years=1 + TABLE.index % 5).to_csv("rows.csv", index=False)
    for rate in ("size' --exposure years", "size + offset(log(years))'"):
        run(f"fit rows.csv --family poisson --output new.json --formula 'count ~ {rate}")
        total = as_frame(run("predict new.json rows.csv")).prediction.sum()
        assert total == pytest.approx(TABLE["count"].sum())


def test_score_uses_the_fits_weights_and_offset(cluster):
    run("fit rows.csv --target size --weights count --offset y --output new.json")
    result = run(f"score new.json rows.csv --format csv --scheduler {cluster.scheduler_address}")
    found, mean = as_frame(result).iloc[0], np.average(TABLE["size"], weights=TABLE["count"])
    assert_allclose([found.predicted_mean, found.observed_mean], mean)
    assert 'Weighted by "count"' in result.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("summary rows.csv", "no parerm model"),
        ("predict rows.csv model.json", "no parerm model"),
        ("predict model.json rows.csv --keep sise", 'Did you mean "size"'),
        ("predict model.json rows.csv --output out.xlsx", "must end in .csv or .parquet"),
        ("predict model.json . --output rows.csv", "is an input too"),
        ("fit rows.csv --target y --output rows.csv", "is an input too"),
        ("fit rows.csv --target y --output absent/model.json", "its folder does not exist"),
        ("fit rows.csv --formula 'y ~ size' --target y", "must be left out"),
        ("fit rows.csv --formula 'y ~ size' --exclude flag", "leave out --features"),
        ("fit rows.csv --formula '~ size'", "Name the column to predict"),
        ("fit rows.csv --formula 'colour ~ size'", "holds text"),
        ("score model.json rows.csv --where 'size > 99'", "no complete rows"),
        ("score model.json rows.csv --target colour", "the model's classes are"),
    ],
)
def test_bad_input(command, message):
    result = run(command, 2)
    assert message in result.stderr
    assert not result.stdout
    assert pd.read_csv("rows.csv").shape == TABLE.shape
