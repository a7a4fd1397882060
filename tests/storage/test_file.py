import contextlib
import copy
import datetime
import json
import os
import stat
from dataclasses import dataclass, fields, is_dataclass, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import parerm
from parerm import GLM, GLMCV, LinearRegression, LogisticRegression, Ridge
from parerm.losses import Loss, Tweedie
from tests.support import dummies, make_table, peak_bytes

TABLE = make_table(300)
FORMULA = "I(y > 0) ~ colour * scale(size) + ns(count, knots=[3]) + flag + offset(size / 9)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def assert_same(first, second):
    """Field by field, so that one which the file forgets cannot go unnoticed."""
    assert type(first) is type(second) or isinstance(first, np.generic)
    if is_dataclass(first):
        for field in fields(first):
            if field.compare:
                assert_same(getattr(first, field.name), getattr(second, field.name))
    else:
        np.testing.assert_equal(first, second)


# The models have every kind of flaw, so that the file must hold its diagnosis.
@pytest.mark.filterwarnings(
    "ignore::parerm.CollinearityWarning",
    "ignore::parerm.SeparationWarning",
    "ignore::parerm.PredictionWarning",
    "ignore::parerm.StandardErrorWarning",
)
@pytest.mark.parametrize(
    ("model", "X", "arguments"),
    [
        (LinearRegression(), TABLE.assign(twice=2 * TABLE["size"]), {"y": "y"}),
        (Ridge(np.float32(3), cov_type=None), dummies(TABLE), {"y": TABLE.y}),
        (LogisticRegression(np.inf), TABLE.assign(leak=TABLE.y * TABLE.flag), {"y": "y"}),
        (LogisticRegression(fit_intercept=False), TABLE, {"y": "flag", "sample_weight": "count"}),
        (GLM(categorical=["count"], reference={"count": 3}), TABLE, {"y": "y", "offset": "size"}),
        (GLM(parerm.losses.Binomial(), method="average", n_shards=1), TABLE, {"y": "y"}),
        (
            GLM("binomial", formula=FORMULA, weight_type="frequency"),
            TABLE,
            {"sample_weight": "count"},
        ),
        (GLM(Tweedie(power=1.2), method="admm", n_shards=2), TABLE, {"y": "count"}),
        (GLM("poisson"), TABLE, {"y": "count", "clusters": "colour"}),
        (GLM("binomial", link="probit"), TABLE.assign(y=TABLE.y / 2), {"y": "y"}),
        (GLM("multinomial", formula="colour ~ flag * size"), TABLE, {}),
        (LogisticRegression(class_weight={"red": 2.0}), TABLE, {"y": "colour"}),
        (GLMCV(l1_ratio=0.5, alphas=[0.1, 0.01], cv=3), TABLE, {"y": "y"}),
    ],
)
def test_a_loaded_model_is_the_same_to_the_last_bit(model, X, arguments, path):
    model = clone(model).fit(X, **arguments)
    model.save(path)
    loaded = parerm.load(path)
    assert type(loaded) is type(model)
    assert loaded.get_params() == model.get_params()
    assert vars(loaded).keys() == vars(model).keys()
    assert_same(model._fitted, loaded._fitted)
    assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    scored = (X, arguments.get("y"), arguments.get("sample_weight"))
    assert loaded.score(*scored) == model.score(*scored)
    pd.testing.assert_frame_equal(loaded.coef_table(), model.coef_table(), check_exact=True)
    assert str(loaded.summary()) == str(model.summary())
    written = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == written


def test_every_statistic_stays_with_its_name(path):
    table = TABLE.assign(area=np.where(TABLE.index % 2, "north", "south"))
    model = GLM("binomial").fit(table, "y")
    reordered = table[table.columns[::-1]]
    GLM("binomial").fit(reordered, "y").save(path)
    # As a tool that tidies JSON would leave it.
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), encoding="utf-16")
    path.write_text(path.read_text("utf-16").replace(", ", ",\r\n"), encoding="utf-8-sig")
    loaded, terms = parerm.load(path), model.coef_table().index
    pd.testing.assert_frame_equal(loaded.coef_table().loc[terms], model.coef_table(), rtol=1e-8)
    pd.testing.assert_frame_equal(loaded.covariance_.loc[terms, terms], model.covariance_)
    np.testing.assert_allclose(loaded.predict(table), model.predict(reordered), rtol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        [-1, 1],
        [1.0, 2.0],
        ["1", "é\n\ud800"],
        [b"a", b"\xff"],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
    ],
)
def test_labels_keep_their_type(labels, path):
    X = dummies(TABLE)
    model = LogisticRegression().fit(X, np.array(labels, dtype=object)[TABLE.y])
    model.save(path)
    assert_array_equal(parerm.load(path).predict(X), model.predict(X), strict=True)
    assert parerm.load(path).classes_.tolist() == labels


def test_numpy_scalars_and_numbers_that_json_lacks(path):
    table = TABLE.set_axis(list(np.array(TABLE.columns, dtype=str)), axis=1)
    model = GLM(method=np.str_("refine"), tol=np.float64(0.1)).fit(table, np.str_("y"))
    report = replace(model.report_, distance=np.float64("inf"), dual_residuals=(1.0, -np.inf))
    model._fitted = replace(model._fitted, report=report)
    model.save(path)
    assert parerm.load(path).report_ == report


def test_a_subclass_with_another_default_is_checked_and_saved(path):
    @dataclass(kw_only=True, eq=False, repr=False)
    class Shrunk(GLM):
        alpha: float = 0.5
        label: str = ""

    with pytest.raises(ValueError, match="alpha must be"):
        Shrunk(alpha=-1).fit(TABLE, "y")
    Shrunk().fit(TABLE, "y").save(path)
    assert parerm.load(path).get_params() == GLM(alpha=0.5).get_params()


def test_the_file_does_not_grow_with_the_rows(path):
    sizes = []
    for n_rows in (100, 10_000):
        GLM("binomial").fit(make_table(n_rows), "y").save(path)
        sizes.append(path.stat().st_size)
    assert sizes[1] < sizes[0] + 100


@dataclass(frozen=True)
class Smooth(Loss):
    width: float

    def value(self, y, eta):
        return np.hypot(self.width, eta - y)

    def gradient(self, y, eta):
        return (eta - y) / self.value(y, eta)

    def hessian(self, y, eta):
        return self.width**2 / self.value(y, eta) ** 3


def test_a_loss_of_ones_own_is_passed_in_again(path):
    model = GLM(Smooth(2.0)).fit(TABLE, "size")
    model.save(path)
    with pytest.raises(ValueError, match=r"parerm.load\(path, family=Smooth\(width=2.0\)\)"):
        parerm.load(path)
    with pytest.raises(ValueError, match="family= is another"):
        parerm.load(path, family=Smooth(3.0))
    with pytest.raises(TypeError, match="an instance"):
        parerm.load(path, family=Smooth)
    loaded = parerm.load(path, family=Smooth(2.0))
    assert loaded.family == Smooth(2.0)
    assert loaded.score(TABLE) == model.score(TABLE)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.json"
    GLM("binomial", formula=FORMULA).fit(TABLE).save(path)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: b"", "the file is empty"),
        (lambda text: text[:9], "cut short"),
        (lambda text: text[:-3], "cut short"),
        (lambda text: b"size,y\n1,2\n", "no parerm model"),
        (lambda text: b"\x80\x04\x95 a pickle", "no parerm model"),
        (lambda text: b'{"terms": [], "report": {}}', "no parerm model"),
        (lambda text: b'{"a":' * 100_000, "no parerm model"),
        (lambda text: text.replace(b'"version": 3', b'"version": 4'), "version 4.*Upgrade"),
        (lambda text: text.replace(b'"fit": {', b'"fit": {"new": 1,'), 'fit must .* without "new"'),
        (lambda text: text.replace(b'"GLM"', b'"load"'), "estimator.class must be one of"),
        (lambda text: text.replace(b'"text": "scale(', b'"text": "open('), "open is not allowed"),
        (lambda text: text.replace(b'"blue", ', b"", 1), "baseline must be one of"),
        (lambda text: text.replace(b'"green", ', b"", 1), "coefficients must be 7 finite"),
        (lambda text: text.replace(b'"n_rows": 300', b'"n_rows": -1'), "report.n_rows: .*>= 0"),
        (lambda text: text.replace(b'"has_names": true,', b""), 'coding: .*missing.*"has_names"'),
        (lambda text: text.replace(b'"float64": "', b'"float64": "?'), "root.float64: .*base64"),
        (lambda text: text.replace(b'cients": [', b'cients": [NaN, '), r"coefficients\[0\]"),
    ],
)
def test_a_file_that_cannot_be_used(saved, path, change, message):
    path.write_bytes(change(saved))
    with pytest.raises(ValueError, match=f"model.json: .*{message}"):
        parerm.load(path)


def places(item, place=()):
    if isinstance(item, dict | list):
        for key in item if isinstance(item, dict) else range(min(len(item), 2)):
            yield (*place, key)
            yield from places(item[key], (*place, key))


def test_any_damaged_field_is_refused_or_harmless(saved, path):
    document, n_refused = json.loads(saved), 0
    document["estimator"]["parameters"] = {"family": "binomial"}
    for *parents, key in places(document):
        for wrong in (None, -1, "?", [[]], {"?": 1}):
            damaged = part = copy.deepcopy(document)
            for parent in parents:
                part = part[parent]
            part[key] = wrong
            path.write_text(json.dumps(damaged))
            try:
                model = parerm.load(path)
            except ValueError as error:
                n_refused += 1
                assert str(error).startswith(str(path))  # noqa: PT017
            else:
                assert len(model.coef_table()) == 9
                assert np.isfinite(
                    model.set_params(handle_unknown="baseline").predict(TABLE[:3])
                ).all()
    assert n_refused > 400


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    model = GLM().fit(TABLE, "y")
    path.write_text("old")
    with pytest.raises(NotFittedError):
        GLM().save(path)
    with pytest.raises(ValueError, match="tol must be"):
        copy.copy(model).set_params(tol=-1).save(path)

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert (path.read_text(), os.listdir(path.parent)) == ("old", [path.name])


def test_where_a_model_can_be_saved(path):
    model = GLM().fit(TABLE, "y")
    path.touch(0o600)
    link = path.with_name("latest.json")
    link.symlink_to(path)
    model.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert_array_equal(parerm.load(str(path)).coef_, model.coef_)
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        model.save(path.parent / "absent" / "model.json")
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        model.save(path.parent)
    with pytest.raises(ValueError, match="is a URL"):
        model.save("memory://models/model.json")
    with pytest.raises(FileNotFoundError, match="Cannot open the model"):
        parerm.load(path.with_name("absent.json"))


def test_one_changed_digit_is_refused(path):
    GLM("binomial", formula=FORMULA).fit(TABLE).save(path)
    text, rng = path.read_text(), np.random.default_rng(0)
    original = json.loads(text)
    places = [k for k, sign in enumerate(text) if sign.isdigit()]
    edits = [(k, (int(text[k]) + rng.integers(1, 10)) % 10) for k in rng.choice(places, 300)]
    for place, digit in [(places[0], 1), (places[0], 2), *edits]:
        path.write_text(edited := f"{text[:place]}{digit}{text[place + 1 :]}")
        with contextlib.suppress(json.JSONDecodeError):
            if json.loads(edited) == original:  # a 17th digit may not change the number
                continue
        with pytest.raises(ValueError, match=r"model\.json"):
            parerm.load(path)
    path.write_text(json.dumps({k: v for k, v in original.items() if k != "checksum"}))
    with pytest.raises(ValueError, match="changed after it was written"):
        parerm.load(path)


def test_a_file_beyond_the_limits_is_neither_parsed_nor_written(path, monkeypatch):
    model = GLM().fit(TABLE, "y")
    path.write_text('{"format": "parerm-model", "version": 3, "a": [' + "[]," * 10_000_001 + "0]}")

    def refused():
        with pytest.raises(ValueError, match="over 20,000,000 numbers and names"):
            parerm.load(path)

    assert peak_bytes(refused) < 3 * path.stat().st_size
    os.truncate(path, 2_000_000_001)
    with pytest.raises(ValueError, match="over 2,000,000,000 bytes"):
        parerm.load(path)
    path.unlink()
    monkeypatch.setattr("parerm._storage.file.MOST_FILE_VALUES", 100)
    with pytest.raises(ValueError, match="over 100 numbers"):
        model.save(path)
    assert not path.exists()
