"""Every pair of features is either in the table of conflicts, and refused, or else works."""

import itertools
import re
import runpy
import warnings
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import parerm
from parerm._compatibility import CONFLICTS, FEATURES
from parerm.losses import Huber, NegativeBinomial

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "x": RNG.normal(size=400),
        "z": RNG.normal(size=400),
        "shift": RNG.normal(0, 0.1, 400),
        **{name: RNG.integers(n, size=400) for name, n in [("f", 5), ("g", 25), ("h", 30)]},
    }
).assign(y=lambda t: RNG.negative_binomial(2, 2 / (2 + np.exp(t.x / 2))).clip(max=8))
ROWS = ROWS.assign(label=ROWS.y.clip(upper=2), event=ROWS.y > 0)

# What each feature sets, and the others that it brings with it.
USES = {
    "absorb": ({"absorb": ["f"]}, ()),
    "admm": ({"method": "admm"}, ()),
    "averaging": ({"method": "average"}, ()),
    "balanced": ({"family": None, "class_weight": "balanced"}, ()),
    "bounds": ({"upper_bounds": {"x": 0.1}}, ()),
    "by cluster leverage": ({"cov_type": "CR2", "clusters": "g"}, ("clusters", "named errors")),
    "by row leverage": ({"cov_type": "HC3"}, ("named errors",)),
    "checkpoint": ({"checkpoint": "fit.checkpoint"}, ()),
    "clusters": ({"clusters": "g"}, ()),
    "cv": ({"alpha": "cv"}, ("penalty",)),
    "delta": ({"family": "huber"}, ("no likelihood",)),
    "dispersion": ({"family": NegativeBinomial("estimate")}, ()),
    "errors_for": ({"errors_for": ["x"]}, ()),
    "kink": ({"family": "quantile"}, ("no likelihood",)),
    "lasso": ({"l1_ratio": 1.0}, ("penalty", "no errors")),
    "lr": ({"task": "lr"}, ()),
    "mean_interval": ({"task": "mean_interval"}, ()),
    "model errors": ({"cov_type": "model"}, ("named errors",)),
    "multinomial": ({"family": "multinomial"}, ()),
    "multiway": ({"clusters": ["g", "h"]}, ("clusters",)),
    "named errors": ({"cov_type": "HC1"}, ()),
    "no errors": ({"cov_type": None}, ()),
    "no likelihood": ({"family": Huber(1.345)}, ()),
    "offset": ({"offset": "shift"}, ()),
    "ordinal": ({"family": "ordinal"}, ()),
    "path": ({"alpha": 1.0, "task": "path"}, ()),
    "penalty": ({"alpha": 0.01}, ()),
    "share": ({"task": "share"}, ()),
    "sql": ({"task": "sql"}, ()),
    "study": ({"task": "study"}, ()),
    "update": ({"task": "update"}, ()),
    "use_t": ({"use_t": True}, ()),
}
# In test_chosen_terms.py, test_wide_methods.py and test_checkpoint.py.
TESTED_ELSEWHERE = {"wide", "wide without penalty", "debiased", "many"}


def can_be_asked(first, second):
    one, another = USES[first][0], USES[second][0]
    both = one | another
    if any(one[key] != another[key] for key in one.keys() & another.keys() - {"clusters"}):
        return False
    if both.get("task") == "path":  # a method of GLM, which takes no clusters
        return not both.keys() & {"clusters", "class_weight"}
    return True


def use(options):
    task, family = options.pop("task", "fit"), options.pop("family", "poisson")
    roles = {role: options.pop(role) for role in ("clusters", "offset") if role in options}
    alpha = options.pop("alpha", 0.01 * ("l1_ratio" in options))
    target = {None: "event", "multinomial": "label", "ordinal": "label"}.get(family, "y")
    options |= {"formula": f"{target} ~ x + z"} | ({} if task == "study" else {"n_shards": 2})
    if family is None and alpha == "cv":
        ratios = [options.pop("l1_ratio", 0.0)]
        model = parerm.LogisticRegressionCV(Cs=2, cv=2, l1_ratios=ratios, **options)
    elif family is None:
        model = parerm.LogisticRegression(1 / alpha if alpha else np.inf, **options)
    elif alpha == "cv":
        model = parerm.GLMCV(family, alphas=2, cv=2, **options)
    else:
        model = parerm.GLM(family, alpha=alpha, **options)
    match task:
        case "path":
            return model.path(ROWS, alphas=2, **roles)
        case "share":
            return parerm.combine([model.share(ROWS, **roles)]).coef_
        case "update":
            return model.partial_fit(ROWS[:200], **roles).partial_fit(ROWS[200:], **roles).coef_
        case "study":
            return parerm.compare(model, ROWS, n_shards=[2], **roles).table["distance"].dropna()
        case "lr":
            return model.fit(ROWS, **roles).anova(ROWS, test="lr")
        case "sql":
            query = model.fit(ROWS, **roles).to_sql("ROWS")
            return duckdb.from_df(ROWS).query("ROWS", query).df()["prediction"]
        case "mean_interval":
            return model.fit(ROWS, **roles).mean_interval(ROWS)
    return model.fit(ROWS, **roles).coef_


def test_the_features_are_those_of_the_table():
    assert USES.keys() == FEATURES.keys() - TESTED_ELSEWHERE
    assert {f for c in CONFLICTS for f in (c.feature, *c.others)} == FEATURES.keys()


@pytest.mark.parametrize(
    "pair", [p for p in itertools.combinations(USES, 2) if can_be_asked(*p)], ids=" + ".join
)
def test_a_pair_works_unless_it_is_listed(pair, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    features = {implied for name in pair for implied in (name, *USES[name][1])}
    options = USES[pair[0]][0] | USES[pair[1]][0]
    listed = [c for c in CONFLICTS if c.feature in features and features.intersection(c.others)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if listed:
            with pytest.raises(ValueError, match="|".join(map(pattern_of, listed))):
                use(options)
        else:
            found = np.asarray(use(options))
            assert found.size
            assert np.isfinite(found).all()


def pattern_of(conflict):
    message = conflict.message.replace("{reason}", conflict.reason)
    return ".*".join(map(re.escape, re.split(r"{.*?}", message)))


def test_the_manual_has_the_table():
    script = runpy.run_path(str(Path(__file__).parent.parent / "docs" / "conflicts.py"))
    (written,) = script["TABLE"].findall(script["PAGE"].read_text("utf-8"))
    assert written == script["table"](), "run python docs/conflicts.py"
