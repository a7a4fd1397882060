"""No row is counted twice."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable, write_deltalake
from numpy.testing import assert_allclose

import parerm
from parerm import GLM, combine, read
from parerm._cli import main
from tests.pooling.sites import make_site, pool, rounds

pytestmark = pytest.mark.filterwarnings("ignore:The model may have drifted")
DAYS = [make_site(k, "gaussian", 900, unlike=0) for k in range(4)]
EXACT = {"cov_type": "model"}


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows").mkdir()


def save(table, path):
    Path(path).parent.mkdir(exist_ok=True)
    (table.to_parquet if path.endswith("parquet") else table.to_csv)(path, index=False)


def fitted(paths, **options):
    GLM(**EXACT).fit(read(paths, **options), "y").save("model.json")
    return parerm.load("model.json")


def assert_has(model, tables):
    assert model.report_.n_rows == sum(map(len, tables))
    assert_allclose(model.coef_table(), GLM(**EXACT).fit(pool(tables), "y").coef_table(), 1e-6)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "csv.gz", "csv.zip"])
def test_an_update_from_a_folder_adds_only_its_new_files(suffix):
    def run(*words):
        return CliRunner().invoke(main, words)

    for k in range(2):
        save(DAYS[k], f"rows/{k}.{suffix}")
    run("fit", "rows/", "--target", "y", "--cov-type", "model", "--output", "model.json")
    os.utime(f"rows/0.{suffix}", (1, 1))
    Path("link").symlink_to("rows")
    for k, path in ((2, "rows/"), (3, "link/../link/*")):
        save(DAYS[k], f"rows/{k}.{suffix}")
        assert "Added 900 rows" in run("update", "model.json", path).stderr
    for flags in ([], ["--output", "other.json"]):
        result = run("update", "model.json", "rows", *flags)
        assert (result.exit_code, "count twice" in result.stderr) == (2, True)
    assert_has(parerm.load("model.json"), DAYS)
    assert os.getcwd() not in Path("model.json").read_text()


def test_globs_that_overlap(anywhere):
    for k, day in enumerate(DAYS):
        save(day, f"rows/{k}.csv")
    model = fitted("rows/[01].csv").partial_fit(read("rows/[12].csv"))
    assert_has(model.partial_fit(read("rows/3*")), DAYS)
    Path("link.csv").symlink_to("rows/0.csv")
    for paths in (["rows/[01].csv", "rows/[12].csv"], ["rows", "link.csv"]):
        with pytest.raises(ValueError, match="more than once"):
            read(paths)


def test_filters_that_overlap():
    table = pool(DAYS).assign(day=np.resize([1, 2, 3, 4, None], 3600))
    save(table, "rows/all.parquet")
    columns = list(DAYS[0])
    model = fitted("rows", columns=columns, where="day <= 2")
    model.partial_fit(read("rows", columns, where="day in [2, 3]"))
    assert_has(model, [table.loc[table.day <= 3, columns]])
    assert_has(model.partial_fit(read("rows")), DAYS)
    with pytest.raises(ValueError, match="already"):
        model.partial_fit(read("rows", where="day == 1"))


def moved(suffix):
    shutil.move("rows", "archive")
    return "archive"


def copied(suffix):
    shutil.copy(f"rows/0.{suffix}", f"rows/copy.{suffix}")
    return "rows"


def grown(suffix):
    save(pool([DAYS[0], DAYS[3]]), f"rows/0.{suffix}")
    return "rows"


def rolled_on(suffix):
    save(pool([DAYS[0][450:], DAYS[3][:450]]), f"rows/0.{suffix}")
    return "rows"


def sorted_anew(suffix):
    save(DAYS[0].sort_values("y"), f"rows/0.{suffix}")
    return f"rows/[02].{suffix}"


def compacted(suffix):
    for k in range(2):
        os.remove(f"rows/{k}.{suffix}")
    save(pool(DAYS[:2]).sort_values("y"), f"rows/both.{suffix}")
    return f"rows/*.{suffix}"


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("change", [moved, copied, grown, rolled_on, sorted_anew, compacted])
def test_files_whose_rows_may_be_old_are_refused(change, suffix):
    for k in range(2):
        save(DAYS[k], f"rows/{k}.{suffix}")
    model = fitted("rows")
    save(DAYS[2], f"rows/2.{suffix}")
    path = change(suffix)
    with pytest.raises(ValueError, match="count twice"):
        model.partial_fit(read(path))
    assert_has(model.partial_fit(read(f"{path.split('/')[0]}/2.{suffix}")), DAYS[:3])


@pytest.mark.parametrize("path", ["day.csv", "day.parquet"])
def test_one_name_may_serve_each_batch_in_turn(path):
    save(DAYS[0], path)
    model = fitted(path)
    for day in DAYS[1:3]:
        save(day, path)
        model.partial_fit(read(path))
    for old in (DAYS[1], DAYS[2][450:]):
        save(pool([DAYS[3], old]), path)
        with pytest.raises(ValueError, match="count twice"):
            model.partial_fit(read(path))
    assert_has(model, DAYS[:3])


def test_a_delta_table_gives_what_was_appended_until_it_is_compacted():
    write_deltalake("table", DAYS[0])
    model = fitted("table")
    write_deltalake("table", DAYS[1], mode="append")
    assert_has(model.partial_fit(read("table")), DAYS[:2])
    write_deltalake("table", DAYS[2], mode="append")
    DeltaTable("table").optimize.compact()
    with pytest.raises(ValueError, match="compaction"):
        model.partial_fit(read("table"))


def test_files_that_only_start_alike_or_have_no_rows_are_no_copies():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    days = [pd.DataFrame({"x": x, "y": x + rng.normal(size=5000)}) for _ in range(2)]
    save(days[0], "rows/0.parquet")
    save(days[0][:0], "rows/none.csv")
    model = fitted("rows")
    save(days[1], "rows/1.parquet")
    save(days[0][:0], "rows/none again.csv")
    assert_has(model.partial_fit(read("rows")), days)


def test_values_beside_files_that_the_model_has_are_refused():
    save(DAYS[0], "rows/0.csv")
    model = fitted("rows")
    save(DAYS[1], "rows/1.csv")
    with pytest.raises(ValueError, match='values of "y"'):
        model.partial_fit(read("rows"), pool(DAYS[:2]).y)


def stored_otherwise(table):
    single = table.astype(dict.fromkeys(table.select_dtypes(float), "float32"))
    return [table, single, table.sample(frac=1, random_state=0)[table.columns[::-1]]]


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "multinomial"])
def test_a_sites_rows_are_known_however_they_are_stored(family):
    estimator, tables = GLM(family), [make_site(k, family) for k in range(3)]
    rounds(estimator, tables, 1, y="y").save("model.json")
    shares = [estimator.share(table, "y") for table in tables]
    for again in stored_otherwise(tables[1]):
        with pytest.raises(ValueError, match="given twice, in share 2 and in share 4"):
            combine([*shares, estimator.share(again, "y")])
        with pytest.raises(ValueError, match="the model already has"):
            parerm.load("model.json").partial_fit(again)
    with pytest.raises(ValueError, match="count twice"):
        parerm.load("model.json").partial_fit(pool(tables))


def test_a_file_of_a_site_is_known():
    for k, day in enumerate(DAYS):
        save(day, f"rows/{k}.csv")
    for name in ("01", "12", "2"):
        GLM(**EXACT).share(read(f"rows/[{name}].csv"), "y").save(f"{name}.json")
    with pytest.raises(ValueError, match="given twice"):
        combine(["01.json", "12.json"])
    assert_has(combine(["01.json", "2.json"]).partial_fit(read("rows")), DAYS)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial"])
def test_any_earlier_batch_is_known_however_it_is_stored(family):
    tables = [make_site(k, family) for k in (0, 1, 4)]
    model = GLM(family, **EXACT).fit(tables[0], "y").partial_fit(tables[1]).partial_fit(tables[2])
    model.save("model.json")
    for again in (again for table in tables for again in stored_otherwise(table)):
        with pytest.raises(ValueError, match="count twice"):
            parerm.load("model.json").partial_fit(again)


def test_another_pass_over_all_rows_changes_nothing():
    model = GLM(**EXACT).fit(DAYS[0], "y")
    with pytest.warns(UserWarning, match="one pass is enough"):
        assert_has(model.partial_fit(DAYS[0]), DAYS[:1])


def test_other_rows_with_the_same_moments_are_added():
    table = make_site(0)
    model = GLM("binomial").fit(table, "y")
    for seed in range(3):
        model.partial_fit(table.assign(y=np.random.default_rng(seed).permutation(table.y)))
    assert model.report_.n_rows == 4 * len(table)
    X, y = np.repeat([[0], [1]], 20, axis=0), np.repeat([0, 1, 0, 1], [12, 8, 7, 13])
    with pytest.warns(UserWarning, match="may be chance"):
        assert GLM("binomial").fit(X, y).partial_fit(X, y).report_.n_rows == 80
