"""Record the results and costs of every kind of fit, to show that a change leaves them alone.

Usage: python -m benchmarks.agreement record OUT.json [--checkout FOLDER] [--only REGEX]
       python -m benchmarks.agreement compare BEFORE [AFTER] [--only REGEX] [--rtol 1e-7]

BEFORE and AFTER are records, or checkouts whose C loops are built. AFTER is by default this
checkout. The script uses only the public interface, so it runs against any release.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special
from sklearn.base import clone

import parerm
from parerm import GLM, GLMCV, LinearRegression, LogisticRegression, LogisticRegressionCV, Ridge
from parerm.losses import NegativeBinomial

Cases = Iterator[tuple[str, Callable[[], Any]]]

TARGETS = {
    "gaussian": "y",
    "binomial": "sold",
    "poisson": "count",
    "gamma": "cost",
    "tweedie": "count",
    "huber": "y",
    "multinomial": "grade",
}
COSTS = ("rounds", "data_reads", "bytes_read", "bytes_sent")
# These are near 0 at a fit, where rounding is all of their digits.
RESIDUALS = ("distance", "primal_residuals", "dual_residuals")


def make_rows(n_rows: int, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    levels = {"firm": 60, "year": 12, "state": 25, "user": 5000}
    rows = pd.DataFrame({name: rng.integers(n, size=n_rows) for name, n in levels.items()})
    rows["x"] = rng.normal(size=n_rows) + np.sin(rows.firm)
    rows["z"] = rng.gamma(2, size=n_rows)
    rows["shop"] = rng.choice(["north", "east", "south"], n_rows)
    rows["w"] = rng.integers(1, 4, n_rows)
    rows["time"] = rng.uniform(0.5, 2, n_rows)
    eta = 0.4 * rows.x - 0.2 * rows.z + 0.5 * (rows.shop == "east")
    eta += 0.3 * np.cos(rows.firm) + 0.2 * np.sin(rows.year)
    return rows.assign(
        y=eta + rng.normal(size=n_rows) * (0.5 + 0.3 * rows.z),
        sold=(rng.random(n_rows) < special.expit(eta)) * 1,
        count=rng.poisson(rng.gamma(2, np.exp(eta) / 2)),
        cost=rng.gamma(3, np.exp(eta) / 3),
        grade=np.array(["a", "b", "c"])[np.digitize(eta + rng.logistic(size=n_rows), [-1, 1])],
    )


def write_files(rows: pd.DataFrame, folder: Path) -> Any:
    folder.mkdir()
    for k, part in enumerate(np.array_split(np.arange(len(rows)), 4)):
        rows.iloc[part].to_parquet(folder / f"{k}.parquet", index=False)
    return parerm.read(folder)


def glm(family: str, terms: str = "x + z + shop", **parameters: Any) -> GLM:
    return GLM(family, formula=f"{TARGETS[family]} ~ {terms}", **parameters)


def fit(estimator: Any, *arguments: Any, **roles: Any) -> Callable[[], Any]:
    return lambda: clone(estimator).fit(*arguments, **roles)


def dense_cases(rows: pd.DataFrame, files: Any, many: pd.DataFrame, large_files: Any) -> Cases:
    for family in TARGETS:
        yield f"{family}/memory", fit(glm(family), rows)
        yield f"{family}/uncached", fit(glm(family, cache=False), files)
    for link in ("probit", "cloglog"):
        yield link, fit(glm("binomial", link=link), rows)
    for family in ("gaussian", "binomial", "poisson"):
        yield f"large/{family}/memory", fit(glm(family), many)
        yield f"large/{family}/uncached", fit(glm(family, cache=False), large_files)
    yield "large/clustered", fit(glm("binomial", cache=False), large_files, clusters="user")
    for kind in ("sampling", "frequency"):
        estimator = glm("poisson", weight_type=kind)
        yield f"weights/{kind}", fit(estimator, rows, sample_weight="w", exposure="time")
    X = rows[["x", "z", "w"]].to_numpy()
    yield "array/ridge", fit(Ridge(alpha=50.0), X, rows.y)
    yield "array/no intercept", fit(LinearRegression(fit_intercept=False), X, rows.y)
    yield "array/balanced", fit(LogisticRegression(class_weight="balanced"), X, rows.sold)
    yield "array/sparse", fit(LogisticRegression(), sparse.csr_array(X), rows.sold)
    yield "splines", fit(glm("binomial", "bs(x, df=5) + shop * scale(z) + ns(time, df=2)"), rows)
    yield "collinear", fit(glm("gaussian", "x + z + I(x + z)"), rows)
    yield "separated", fit(glm("binomial", "x + I(sold * (firm == 0))"), rows)
    yield "thin term", fit(glm("gaussian", "x + I(firm + year == 0)"), rows)
    yield "missing", fit(glm("gaussian", missing="drop"), rows.assign(x=rows.x.where(rows.w > 1)))


def covariance_cases(rows: pd.DataFrame, files: Any) -> Cases:
    for family in ("gaussian", "binomial", "multinomial"):
        for cov_type in ("HC0", "HC1", "HC2", "HC3", "model", None, "cluster", "CR2", "CR3"):
            roles = {"clusters": "state"} if cov_type in ("cluster", "CR2", "CR3") else {}
            name, estimator = f"errors/{family}/{cov_type}", glm(family, cov_type=cov_type)
            yield name, fit(estimator, rows, **roles)
            if family == "binomial":
                estimator = glm(family, cov_type=cov_type, cache=False)
                yield f"{name}/weighted files", fit(estimator, files, sample_weight="w", **roles)
        yield f"errors/{family}/two-way", fit(glm(family), rows, clusters=["firm", "state"])
    three = ["firm", "state", "year"]
    yield "errors/three-way files", fit(glm("poisson", cache=False), files, clusters=three)
    yield "errors/few clusters", fit(glm("gaussian"), rows, clusters="w")
    yield "errors/ridge", fit(glm("binomial", alpha=0.05, use_t=True), rows, clusters="firm")


def penalty_cases(rows: pd.DataFrame, files: Any, many: pd.DataFrame) -> Cases:
    for family in ("gaussian", "binomial"):
        wide = glm(family, "x + z + C(user)", alpha=1e-3)
        yield f"wide/{family}", fit(wide, many[:30_000])
        chosen = clone(wide).set_params(errors_for=["x", "z"])
        yield f"wide/{family}/errors_for", fit(chosen, many[:30_000])
        yield f"wide/{family}/clustered", fit(chosen, many[:30_000], clusters="firm")
        yield f"lasso/{family}", fit(glm(family, "x + z + C(firm)", alpha=3e-3, l1_ratio=1.0), rows)
    net = glm("poisson", alpha=0.02, l1_ratio=0.5, penalty_factor={"x": 0}, cache=False)
    yield "lasso/elastic net files", fit(net, files)
    yield "lasso/path", lambda: glm("binomial", l1_ratio=1.0).path(rows, alphas=6)
    for ratio in (0.0, 1.0):
        search = GLMCV("binomial", formula="sold ~ x + z + shop", l1_ratio=ratio, alphas=6, cv=3)
        yield f"cv/alpha/{ratio}", fit(search, rows)
    yield "cv/C", fit(LogisticRegressionCV(formula="sold ~ x + z + shop", Cs=4, cv=3), rows)


def absorbed_cases(rows: pd.DataFrame, files: Any) -> Cases:
    for family in ("gaussian", "poisson", "binomial"):
        for n_factors in (1, 2, 3):
            name, absorb = f"absorbed/{family}/{n_factors}", ["firm", "year", "state"][:n_factors]
            yield name, fit(glm(family, absorb=absorb), rows)
            uncached = glm(family, absorb=absorb, cache=False)
            yield f"{name}/uncached", fit(uncached, files, clusters="firm")
        two = glm(family, absorb=["firm", "year:shop"], terms="x + z")
        yield f"absorbed/{family}/two-way", fit(two, rows, None, "w", clusters=["firm", "state"])
        yield f"absorbed/{family}/singletons", fit(glm(family, absorb=["user"]), rows)
    for cov_type in ("HC0", "HC1", "HC2", "HC3", "model", "CR2", "CR3"):
        roles = {"clusters": "firm"} if cov_type.startswith("CR") else {}
        estimator = glm("gaussian", absorb=["firm"], cov_type=cov_type)
        yield f"absorbed/{cov_type}", fit(estimator, rows, **roles)


def method_cases(rows: pd.DataFrame, files: Any) -> Cases:
    counts = partial(GLM, NegativeBinomial("estimate"), formula="count ~ x + z + shop")
    yield "dispersion/memory", fit(counts(), rows, exposure="time")
    yield "dispersion/uncached", fit(counts(cache=False), files, clusters="firm")
    yield "dispersion/model", fit(counts(cov_type="model"), rows, sample_weight="w")
    yield "dispersion/none", fit(counts(formula="sold ~ x + z"), rows)
    yield "dispersion/fixed", fit(GLM(NegativeBinomial(0.5), formula="count ~ x + z"), rows)
    for method in ("average", "debiased", "admm"):
        for family in ("gaussian", "binomial"):
            yield f"{method}/{family}", fit(glm(family, method=method, n_shards=6), rows)
        yield f"{method}/files", fit(glm("poisson", method=method, cache=False), files)


def combined(estimator: Any, sites: list[pd.DataFrame], n_rounds: int) -> Any:
    model = None
    for _ in range(n_rounds):
        model = parerm.combine([estimator.share(site, at=model) for site in sites])
    return model


def updated(estimator: Any, batches: list[pd.DataFrame]) -> Any:
    model = clone(estimator).fit(batches[0])
    for batch in batches[1:]:
        model.partial_fit(batch)
    return model


def pooling_cases() -> Cases:
    sites = [make_rows(1500, seed) for seed in (1, 2, 3)]
    estimators = {family: glm(family) for family in ("gaussian", "binomial", "multinomial")}
    estimators["ridge"] = glm("poisson", alpha=0.01, cov_type="HC1")
    for name, estimator in estimators.items():
        for n_rounds in (1, 3):
            yield f"combine/{name}/{n_rounds}", partial(combined, estimator, sites, n_rounds)
        yield f"partial_fit/{name}", partial(updated, estimator, sites)


def after_fit_cases(rows: pd.DataFrame, files: Any) -> Cases:
    uses: dict[str, Callable[[Any], Any]] = {
        "marginal_effects": lambda model: model.marginal_effects(rows),
        "marginal_effects by": lambda model: model.marginal_effects(files, ["x"], by="shop"),
        "average_prediction": lambda model: model.average_prediction(rows, at={"z": [1, 2]}),
        "anova": lambda model: model.anova(),
        "anova lr": lambda model: model.anova(rows, test="lr"),
        "wald_test": lambda model: model.wald_test("shop").p_value,
        "calibration": lambda model: model.calibration(rows, n_bins=4).table,
        "mean_interval": lambda model: model.mean_interval(rows[:5]),
        "residuals": lambda model: model.residuals(rows[:5], kind="deviance"),
        "predict": lambda model: model.predict(rows[:5]),
        "score": lambda model: model.score(rows),
    }
    fits = {
        "binomial": fit(glm("binomial", "x * shop + log(z)"), rows),
        "CR2": fit(glm("gaussian", cov_type="CR2"), rows, clusters="state"),
        "absorbed": fit(glm("poisson", absorb=["firm"]), rows),
    }
    for kind, fitted in fits.items():
        for name, use in uses.items():
            yield f"after/{kind}/{name}", lambda use=use, fitted=fitted: use(fitted())


def all_cases(folder: Path) -> Cases:
    rows, many = make_rows(3000), make_rows(400_000)
    files, large_files = write_files(rows, folder / "small"), write_files(many, folder / "large")
    yield from dense_cases(rows, files, many, large_files)
    yield from covariance_cases(rows, files)
    yield from penalty_cases(rows, files, many)
    yield from absorbed_cases(rows, files)
    yield from method_cases(rows, files)
    yield from pooling_cases()
    yield from after_fit_cases(rows, files)


def describe(result: Any) -> dict[str, Any]:
    """A model, a table or an array as a flat mapping of plain values."""
    if isinstance(result, pd.DataFrame):
        columns = {str(name): result[name].tolist() for name in result}
        return {"index": [str(label) for label in result.index], **columns}
    if not hasattr(result, "report_"):
        return {"values": np.ravel(result).tolist()}
    found = describe(result.coef_table()[:40]) | dataclasses.asdict(result.report_)
    del found["seconds"]
    found["notes"] = list(result.summary().notes)
    for name in ("covariance_", "alpha_", "C_"):
        if hasattr(result, name):
            found[name] = np.ravel(getattr(result, name))[:400].tolist()
    for factor, effects in getattr(result, "effects_", {}).items():
        found[f"effects of {factor}"] = effects[:40].tolist()
    return found


def record(only: str) -> dict[str, Any]:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, run in all_cases(Path(folder)):
            if not re.search(only, name):
                continue
            start = time.perf_counter()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    found = describe(run())
                except Exception as error:
                    found = {"error": f"{type(error).__name__}: {error}"}
            found["warnings"] = [f"{w.category.__name__}: {w.message}" for w in caught]
            results[name] = found | {"seconds": time.perf_counter() - start}
    return json.loads(json.dumps(results))  # type: ignore[no-any-return]


def results_of(source: Path | None, only: str) -> dict[str, Any]:
    """Those of a record, of another checkout, or of the package that is imported here."""
    if source is None:
        return record(only)
    if source.is_file():
        return {k: v for k, v in json.loads(source.read_text()).items() if re.search(only, k)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "record.json")
        command = [sys.executable, __file__, "record", str(path), "--only", only]
        subprocess.run(command, env={**os.environ, "PYTHONPATH": str(source)}, check=True)
        return results_of(path, only)


def difference(key: str, before: Any, after: Any, rtol: float) -> str | None:
    if before == after or key == "seconds":
        return None
    old, new = np.asarray(before), np.asarray(after)
    if key in COSTS or old.shape != new.shape or {old.dtype.kind, new.dtype.kind} - set("if"):
        return f"{before!r:.400} -> {after!r:.400}"
    # Against the largest entry, since one near 0 has no relative accuracy.
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    atol = 1e-5 if key in RESIDUALS else rtol * (1 if key == "p_value" else scale)
    is_off = ~np.isclose(new, old, rtol=rtol, atol=atol, equal_nan=True)
    if not is_off.any():
        return None
    worst = np.argmax(np.where(is_off, np.nan_to_num(np.abs(new - old), nan=np.inf), 0))
    return f"{is_off.sum()} of {old.size} differ, at worst {old.flat[worst]} -> {new.flat[worst]}"


def compare(before: dict[str, Any], after: dict[str, Any], rtol: float) -> int:
    """Print the differences, and return the number of cases that have any."""
    n_changed = 0
    for name in before | after:
        old, new = before.get(name, {"error": "not run"}), after.get(name, {"error": "not run"})
        keys = ["error"] if "error" in old or "error" in new else old | new
        changes = {key: difference(key, old.get(key), new.get(key), rtol) for key in keys}
        lines = [f"    {key}: {change}" for key, change in changes.items() if change]
        if lines:
            print(name, *lines, sep="\n")
            n_changed += 1
    seconds = [sum(case["seconds"] for case in side.values()) for side in (before, after)]
    print(f"{n_changed} of {len(after)} cases differ. {seconds[0]:.0f} s -> {seconds[1]:.0f} s")
    return n_changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("out", type=Path)
    recording.add_argument("--checkout", type=Path)
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path, nargs="?")
    comparing.add_argument("--rtol", type=float, default=1e-7)
    for command in (recording, comparing):
        command.add_argument("--only", default="", help="the cases whose names match")
    arguments = parser.parse_args()
    if arguments.command == "record":
        arguments.out.write_text(json.dumps(results_of(arguments.checkout, arguments.only)))
    else:
        sides = [results_of(side, arguments.only) for side in (arguments.before, arguments.after)]
        sys.exit(compare(sides[0], sides[1], arguments.rtol) > 0)


if __name__ == "__main__":
    main()
