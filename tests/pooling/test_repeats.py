"""No row is counted twice."""

import base64
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable, write_deltalake
from numpy.testing import assert_allclose
from scipy import sparse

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
    with pytest.warns(UserWarning, match="one pass is enough"):
        assert_has(model.partial_fit(read("rows", where="day == 1")), DAYS)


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
    with pytest.raises(ValueError, match="Compaction"):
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
        with pytest.raises(ValueError, match="The model already has"):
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
        with pytest.warns(UserWarning, match="one pass is enough"):
            found = parerm.load("model.json").partial_fit(again)
        assert found.coef_table().equals(model.coef_table())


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


def draw(seed, n_rows=500, decimals=None):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(n_rows, 3)), columns=list("xzy"))
    return table if decimals is None else table.round(decimals)


def answers(seed, n_rows=500):
    rng = np.random.default_rng(seed)
    levels = {name: rng.choice(list("abc"), n_rows) for name in "gh"}
    return pd.DataFrame({**levels, "y": rng.integers(0, 2, n_rows)})


def rounded(seed, n_rows=500):
    return draw(seed, n_rows, 2)


RESAVED = {
    "fewer digits": lambda t, path: t.to_csv(path, index=False, float_format="%.5f"),
    "more columns": lambda t, path: t.assign(note="a")[["note", *t.columns[::-1]]].to_csv(path),
    "sorted": lambda t, path: t.sort_values("z").to_csv(path, index=False),
}


@pytest.mark.parametrize("make", [draw, rounded])
@pytest.mark.parametrize("form", RESAVED)
@pytest.mark.parametrize("path", ["old.csv", "rows/new.csv.gz"])
def test_old_rows_among_new_ones_are_refused(make, form, path):
    save(make(0), "old.csv")
    model = fitted("old.csv")
    RESAVED[form](pool([make(1, 100), make(0)]), path)
    with pytest.raises(ValueError, match="count twice"):
        model.partial_fit(read(path))
    assert_has(model, [make(0)])


@pytest.mark.parametrize("make", [draw, rounded, answers])
@pytest.mark.parametrize("cache", [True, False])
def test_rows_are_known_between_memory_and_files(make, cache):
    save(make(0), "old.parquet")
    save(both := pool([make(1), make(0)[200:]]), "both.parquet")
    for old, new in ((read("old.parquet"), both), (make(0), read("both.parquet"))):
        with pytest.raises(ValueError, match="already has some of these rows"):
            GLM(cache=cache).fit(old, "y").partial_fit(new, "y")


def test_rows_are_known_between_sparse_and_dense(anywhere):
    X = np.random.default_rng(0).normal(size=(600, 30)).clip(min=0)
    model = GLM(**EXACT).fit(X[:300, 1:], X[:300, 0])
    with pytest.raises(ValueError, match="already has some of these rows"):
        model.partial_fit(sparse.csr_array(X[150:, 1:]), X[150:, 0])
    assert model.partial_fit(sparse.csr_array(X[300:, 1:]), X[300:, 0]).report_.n_rows == 600


@pytest.mark.parametrize("make", [draw, rounded, answers])
@pytest.mark.parametrize("name", ["batch.csv", "{}.csv"])
def test_an_inbox_may_be_emptied_or_overwritten(make, name):
    model = GLM(**EXACT)
    for seed in range(6):
        shutil.rmtree("rows")
        save(make(seed), f"rows/{name.format(seed)}")
        model.partial_fit(read("rows"), "y")
    assert_has(model, [make(seed) for seed in range(6)])


def test_a_changed_file_is_refused_if_its_rows_cannot_be_told_from_others():
    save(answers(0).sort_values(["g", "h", "y"]), "all.csv")
    model = fitted("all.csv")
    save(pool([answers(0), answers(1)]).sort_values(["g", "h", "y"]), "all.csv")
    with pytest.raises(ValueError, match="changed since"):
        model.partial_fit(read("all.csv"))


@pytest.mark.parametrize("decimals", [1, 2, 3])
def test_a_changed_file_is_refused_if_it_may_hold_old_rows_rounded(decimals):
    save(draw(0), "all.csv")
    model = fitted("all.csv")
    save(pool([draw(0), draw(1, 100)]).round(decimals), "all.csv")
    with pytest.raises(ValueError, match="changed since"):
        model.partial_fit(read("all.csv"))


def test_a_growing_file_or_zip_gives_its_new_rows():
    save(draw(0).assign(month=1), "all.csv")
    model = fitted("all.csv", columns=list("xzy"), where="month == 1")
    save(pool([draw(0).assign(month=1), draw(1).assign(month=2)]), "all.csv")
    model.partial_fit(read("all.csv", where="month == 2"))
    for seed in (2, 3):
        with zipfile.ZipFile("all.zip", "a") as archive:
            archive.writestr(f"{seed}.csv", draw(seed).to_csv(index=False))
        model.partial_fit(read("all.zip"))
    assert_has(model, [draw(seed) for seed in range(4)])


@pytest.mark.parametrize("rate", [0.01, 0.5])
def test_the_same_people_with_other_outcomes_are_new_rows(rate):
    X, rng = draw(0, 5000), np.random.default_rng(0)
    model = GLM("binomial")
    for _ in range(5):
        model.partial_fit(X, rng.random(5000) < rate)
    assert model.report_.n_rows == 25_000


def test_a_second_epoch_changes_nothing_and_the_command_refuses_it():
    batches = [draw(seed, n_rows) for seed, n_rows in enumerate([100, 100, 15])]
    model = GLM(**EXACT)
    for batch in batches:
        model.partial_fit(batch, "y")
    for batch in batches:
        with pytest.warns(UserWarning, match="one pass is enough"):
            assert_has(model.partial_fit(batch, "y"), batches)
    model.save("model.json")
    save(batches[1], "again.csv")
    result = CliRunner().invoke(main, ["update", "model.json", "again.csv", "--output", "new.json"])
    assert (result.exit_code, "count twice" in result.stderr) == (2, True)
    assert not Path("new.json").exists()


def test_copies_in_one_folder():
    save(DAYS[0], "rows/0.csv")
    model = fitted("rows")
    for name in ("1.csv", "1 (1).csv"):
        save(DAYS[1], f"rows/{name}")
    with pytest.raises(ValueError, match="seem to be copies"):
        model.partial_fit(read("rows"))
    with pytest.warns(UserWarning, match="seem to be copies"):
        GLM().fit(read("rows"), "y")


def test_a_file_that_was_corrected_near_its_end_has_changed():
    save(table := draw(0, 2000).assign(k=np.arange(2000) % 2), "rows/0.csv")
    model = fitted("rows")
    save(table.assign(k=table.k.where(table.index < 1990, 2)), "rows/0.csv")
    os.utime("rows/0.csv", (1, 1))
    with pytest.raises(ValueError, match="changed since"):
        model.partial_fit(read("rows"))


def test_sites_that_filter_one_file():
    def share(where):
        return GLM(**EXACT).share(read("all.csv", where=where), "y")

    save(draw(0), "all.csv")
    with pytest.warns(UserWarning, match="both filters keep"):
        assert_has(combine([share("z > 0.123"), share("z <= 0.123")]), [draw(0)])
    with pytest.raises(ValueError, match="given twice"):
        combine([share("z > 0.123"), share(None)])
    share("z > 0.123").save("share.json")
    assert "z > 0.123" not in Path("share.json").read_text()
    with pytest.raises(ValueError, match="from a site"):
        combine(["share.json"]).partial_fit(read("all.csv"))
    with pytest.warns(UserWarning, match="A site has shared"):
        model = combine(["share.json"]).partial_fit(read("all.csv", where="z <= 0.123"))
    assert_has(model, [draw(0)])


def test_sites_that_only_look_alike_are_combined():
    def shares(tables):
        return [GLM(**EXACT).share(table, "y") for table in tables]

    scores = [(table - table.mean()) / table.std() + 1 for table in map(draw, range(3))]
    assert_has(combine(shares(scores[:2])).partial_fit(scores[2]), scores)
    y = np.repeat([0, 1, 0, 1], [60, 40, 40, 60])
    trial = pd.DataFrame({"treated": np.repeat([0, 1], 100), "y": y})
    with pytest.warns(UserWarning, match="may be chance"):
        assert_has(combine(shares([trial, trial[::-1]])), [trial, trial])
    with pytest.raises(ValueError, match="given twice"):
        combine(2 * shares([trial]))
    tables = [pd.DataFrame({"x": range(5000), "y": [0] * 3000 + [k, 5] * 1000}) for k in (1, 2)]
    for k, table in enumerate(tables):
        save(table, f"{k}.csv")
    assert_has(combine(shares([read("0.csv"), read("1.csv")])), tables)


def test_digests_of_rows_never_change():
    """Saved models hold them."""
    table = answers(0).assign(x=np.arange(500) / 7)
    GLM(**EXACT).fit(table, "y").save("model.json")
    (witnesses,) = json.loads(Path("model.json").read_text())["ledger"]["witnesses"]
    assert base64.b64decode(witnesses)[:16].hex() == "02201c0548b88c00010e0a0500000803"
