"""Formulas that R reads otherwise than formulaic does."""

import numpy as np
import pandas as pd
import pytest

from parerm import GLM

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.normal(size=(60, 3)), columns=["y", "a", "b"]).assign(g=[2, 3, 4] * 20)


def terms(formula):
    return list(GLM(formula=f"y ~ {formula}").fit(ROWS).coef_table().index)


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        *((f, "g / a") for f in ["a %in% g", "b + a %in% g", "b + g + a %in% (b + g)"]),
        *((f, "outside") for f in ["a + (b - 1)", "a + (0 + b)", "a + (b + 0)"]),
        *((f"C(g, contr.treatment({n}))", "Name the baseline") for n in ["3", "base=2"]),
    ],
)
def test_another_meaning_is_refused(formula, remedy):
    with pytest.raises(ValueError, match=remedy):
        terms(formula)


def test_the_same_meaning_is_kept():
    assert terms("b + a %in% b") == terms("b / a")
    assert terms("(1 + a) + b") == terms("a + b")
    assert terms("(a + b)**2 - 1") == ["a", "b", "a:b"]
    assert terms("C(g, contr.treatment(base='3'))") == terms("C(g, Treatment(3))")
