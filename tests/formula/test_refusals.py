import builtins
import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from parerm import GLM
from parerm._formula.algebra import Formula


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ print(x)", "print is not allowed. The functions are C, I, abs"),
        ("y ~ I(x.mean())", "x.mean depends on other rows"),
        ("y ~ I(x[0])", "only columns, constants"),
        ("y ~ bs(x, knots=sorted([1]))", "expected a constant"),
        ("y ~ bs(x, df=2)", "df must be a whole number from 3"),
        ("y ~ ns(x, df=4, knots=[1])", "Give df= or knots=, not both"),
        ("y ~ ns(scale(x), df=4)", "center and scale change nothing"),
        ("y ~ poly(x, 2)", "poly's orthogonal columns cannot be made exact"),
        ("y ~ lag(x)", "lag depends on other rows"),
        ("y ~ scale(I(center(x)**2))", "center needs all rows, so inside scale"),
        ("scale(z) ~ x", "scale needs all rows, so in the target"),
        ("y ~ log(C(x))", "C makes terms"),
        ("y ~ C(g, Sum)", "the only coding is against a baseline"),
        ("y ~ C(g, levels=['a'])", "C takes the arguments x, contrasts"),
        ("y ~ isna(x)", "isna is constant"),
        ("y ~ bs(x, knots=[20])", "strictly between the bounds"),
        ("y ~ x**2", r"Write a square as I\(x\*\*2\)"),
        ("y ~ x > 3", r"> is not allowed between terms"),
        ("y ~ x / 100", r"100 is not allowed between terms"),
        ("y ~ x + (1 | g)", "random effects"),
        ("y ~ x z", "not well formed"),
        ("y ~ x +", "not well formed"),
        ("y ~ log(x", r"a closing \) is missing"),
        ("y ~ x ~ z", "one ~"),
        ("y ~", "it has no terms"),
        ("y ~ 0", "The model has no terms"),
        ("y ~ x + y", "the target cannot be a feature"),
        ("y ~ g:offset(x)", "offset cannot be part of an interaction"),
        ("y ~ x - monht", 'no column "monht" .* Did you mean "month"'),
        ("y ~ log(g)", "arithmetic needs numbers, not text"),
        ("y ~ center(g)", '"g" holds text'),
        ("y ~ scale(x * 0)", "is constant"),
        ("x + z", "requires y to be passed"),
        ("y ~ (.)**8", "would form over 200,000 products"),
        ("y ~ " + " * ".join(f"I(x + {k})" for k in range(30)), "would form over"),
        ("y ~ " + ":".join(f"I(x + {k})" for k in range(9)), "8 variables at most"),
        ("y ~ " + "(" * 99 + "x" + ")" * 99, "nested more than 50 deep"),
        ("y ~ " + "x + " * 30_000, "limit of 100,000 characters"),
        ("y ~ C(x):C(z):C(delay)", "its levels make 1,728,000,000 terms"),
    ],
    ids=lambda text: text[:30],
)
def test_what_a_formula_may_not_hold(rows, formula, message):
    with pytest.raises(ValueError, match=message):
        GLM(formula=formula).fit(rows)


def test_arguments_that_do_not_go_with_the_formula(rows):
    with pytest.raises(ValueError, match=r"so y .* must be left out"):
        GLM(formula="y ~ x").fit(rows, rows.z)
    with pytest.raises(TypeError, match="X must be a table"):
        GLM(formula="~ x0").fit(np.ones((3, 1)), np.ones(3))
    with pytest.raises(TypeError, match="formula must be text"):
        GLM(formula=["x"]).fit(rows, "y")
    with pytest.raises(ValueError, match='categorical names "month"'):
        GLM(formula="y ~ log(month)", categorical=["month"]).fit(rows)
    with pytest.raises(ValueError, match='reference names "h", which is no factor'):
        GLM(formula="y ~ g", reference={"h": "u"}).fit(rows)
    with pytest.raises(ValueError, match='"day" holds dates'):
        GLM(formula="y ~ .").fit(rows.assign(day=pd.Timestamp("2020-01-01")))


def test_no_part_of_a_formula_reaches_eval(rows, monkeypatch):
    model = GLM(formula="y ~ g * log(x) + {delay + 1} + bs(z, knots=[3]):h")
    expected = model.fit(rows).coef_
    for name in ("eval", "exec"):
        monkeypatch.setattr(builtins, name, lambda *_: pytest.fail("code was run"))
    found = model.fit(rows).coef_
    monkeypatch.undo()
    assert found.tolist() == expected.tolist()


def test_any_text_is_parsed_or_refused():
    words = "x g ( ) ( ) + + - * : / ** 2 0 1 . , ~ C( I( bs( scale( knots= [ ] 'a' { } %in%"
    rng, n_parsed = random.Random(0), 0
    for _ in range(3000):
        text = "y ~ " + " ".join(rng.choices(words.split(), k=rng.randint(1, 6)))
        try:
            Formula.parse(text).terms(["x", "g"])
            n_parsed += 1
        except ValueError as error:
            assert str(error).startswith("Cannot use"), text  # noqa: PT017
    assert n_parsed > 50


@pytest.mark.parametrize(
    ("formula", "problem"),
    [
        ("y ~ bs(a, df=150):bs(b, df=150):bs(c, df=150)", "3,375,000 numbers of each row"),
        ("y ~ C(a) * C(b) * C(c)", "8,000,000 terms, and the limit is 2,000,000 for 200 rows"),
        ("y ~ C(a):C(b):bs(c, df=100)", "4,000,001 terms"),
    ],
)
def test_too_large_a_model_is_refused_before_it_is_built(formula, problem):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=list("abcy"))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=problem):
            GLM(formula=formula).fit(rows)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
