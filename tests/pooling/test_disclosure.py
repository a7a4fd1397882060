"""What a share must not reveal. In each design, its sums pick out ``count`` rows."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import sparse

from parerm import GLM, read
from parerm._cli import main

N = 600


def patients():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.integers(0, 2, N) for name in "uvw"})
    return table.assign(
        sex=rng.choice(["f", "m"], N),
        ward=rng.choice(list("abc"), N),
        age=rng.normal(50, 10, N),
        cost=rng.gamma(3, 100, N),
    )


def only(table, count, rows, column, value, other):
    """Of these rows, only ``count`` have the value."""
    table.loc[rows, column] = other
    table.loc[table.index[rows][:count], column] = value
    return table


def crossed_factors(t, count):
    return "cost ~ sex + ward + age", only(t, count, t.ward == "c", "sex", "m", "f")


def coded_one_and_two(t, count):
    return "cost ~ u + age", only(t, count, t.age > 0, "u", 2, 1)


def rare_middle_value(t, count):
    return "cost ~ u + age", only(t.assign(u=t.u * 2 + 1), count, t.ward == "a", "u", 2, 1)


def nearly_constant(t, count):
    return "cost ~ u + age", t.assign(u=[*range(count), *[2.5] * (N - count)])


def coded_within_a_level(t, count):
    return "cost ~ u + ward", only(t.assign(u=t.u + 1), count, t.ward == "b", "u", 1, 2)


def neither_of_two(t, count):
    return "cost ~ u + v", only(t, count, t.u == 0, "v", 0, 1)


def cell_of_an_interaction_and_a_factor(t, count):
    t = only(t, count, (t.u == 0) & (t.ward == "a"), "v", 1, 0)
    return "cost ~ u * v + ward", t.assign(u=t.u + 1, v=3 * t.v - 1)


def amounts_within_a_level(t, count):
    return "cost ~ age + ward", t.assign(
        age=t.age.where((t.ward != "a") | ((t.ward == "a").cumsum() <= count), 0.0)
    )


def difference_of_amounts(t, count):
    return "cost ~ age + later", t.assign(later=t.age + (np.arange(N) < count))


def difference_of_counts(t, count):
    return "cost ~ u + v + w + n", t.assign(n=t.u + t.v + t.w + (np.arange(N) < count))


def outcome_within_a_level(t, count):
    return "u ~ ward + age", only(t, count, t.ward == "a", "u", 1, 0)


def outcome_within_a_cell(t, count):
    return "u ~ ward + sex", only(t, count, (t.ward == "a") & (t.sex == "m"), "u", 0, 1)


def cost_within_a_level(t, count):
    return "cost ~ ward", only(t, count, t.ward == "a", "cost", 70.0, 0.0)


def tariff(t, count):
    fee = t.ward.map({"a": 100.0, "b": 200.0, "c": 300.0}) + 77 * (np.arange(N) < count)
    return "fee ~ ward + age", t.assign(fee=fee + 2 * t.age)


def paid_as_billed(t, count):
    return "paid ~ cost + age", t.assign(paid=t.cost + 77 * (np.arange(N) < count))


def grade_within_a_level(t, count):
    return "cost ~ n + sex", only(t.assign(n=1 + t.u + t.v), count, t.sex == "m", "n", 3, 1)


def graded_target_within_a_level(t, count):
    return "n ~ age + sex", only(t.assign(n=1 + t.u + t.v), count, t.sex == "m", "n", 1, 3)


def rare_value_and_its_square(t, count):
    t = t.assign(n=(1 + t.u + t.v).where(np.arange(N) >= count, 4))
    return "cost ~ n + I(n**2)", t


DESIGNS = [
    (tariff, 'mixture of .*"the target"'),
    (paid_as_billed, 'mixture of "cost", "the target"'),
    (grade_within_a_level, r'"sex\[m\]" and other than "n" = 1'),
    (graded_target_within_a_level, r'"sex\[m\]" and other than the target 3'),
    (rare_value_and_its_square, '"n" = 4'),
    (crossed_factors, r'"sex\[m\]" and "ward\[c\]"'),
    (coded_one_and_two, '"u" = 2'),
    (rare_middle_value, '"u" = 2'),
    (nearly_constant, '"u" = '),
    (coded_within_a_level, r'"u" = 1 and "ward\[b\]"'),
    (neither_of_two, 'not "u" and not "v"'),
    (cell_of_an_interaction_and_a_factor, r'"ward\[a\]" and "u" = 1 and "v" = 2'),
    (amounts_within_a_level, r'"age" and "ward\[a\]"'),
    (difference_of_amounts, 'mixture of "age", "later"'),
    (difference_of_counts, 'mixture of "u", "v", "w", "n"'),
    (outcome_within_a_level, r'"ward\[a\]" and the target 1'),
    (outcome_within_a_cell, r'"ward\[a\]" and "sex\[m\]" and the target 0'),
    (cost_within_a_level, r'"ward\[a\]" and a target other than 0'),
]


@pytest.mark.parametrize(("design", "named"), DESIGNS)
def test_min_count_holds_for_every_group_that_the_sums_pick_out(design, named):
    def share(count, **limits):
        formula, table = design(patients(), count)
        return GLM(formula=formula, n_shards=3).share(table, **limits)

    for count in (1, 4):
        with pytest.raises(ValueError, match=rf"fewer than 5 rows have .*{named}.* \({count}\)"):
            share(count)
    assert share(4, min_count=4).n_rows == share(5).n_rows == N


def test_classes_count_within_levels_on_any_workers(anywhere):
    _, table = outcome_within_a_level(patients(), 2)
    with pytest.raises(ValueError, match=r'"ward\[a\]" and the class "1" \(2\)'):
        GLM("binomial", formula="u ~ ward + age", n_shards=3).share(table)


@pytest.mark.parametrize("store", [np.asarray, np.float32, sparse.csr_array])
def test_cells_count_however_the_columns_are_stored(store):
    def share(count):
        _, table = neither_of_two(patients(), count)
        return GLM().share(store(table[["u", "v"]].to_numpy() + 0.1), table.cost)

    with pytest.raises(ValueError, match=r'"x0" = 0.1 and "x1" = 0.1 \(3\)'):
        share(3)
    assert share(5).n_rows == N


def test_rows_count_by_frequency_weights_and_by_no_others():
    formula, table = crossed_factors(patients(), 2)
    assert GLM(formula=formula, weight_type="frequency").share(table, None, np.full(N, 3)).n_rows
    with pytest.raises(ValueError, match=r"\(2\)"):
        GLM(formula=formula).share(table, None, np.full(N, 3))
    formula, table = crossed_factors(patients(), 6)
    weights = np.ones(N)
    weights[np.flatnonzero((table.sex == "m") & (table.ward == "c"))[:5]] = 0
    with pytest.raises(ValueError, match=r"\(1\)"):
        GLM(formula=formula).share(table, None, weights)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("who", [f"Name {k}" for k in range(60)]),
        ("who", [f"P{k:04}" for k in range(12)]),
        (
            "who",
            [
                f"{first} {last}"
                for first in ("Ann", "Bo", "Cy")
                for last in ("Lee", "Roy", "Poe", "Fox")
            ],
        ),
        ("patient_id", list("abcd")),
        ("name", list("abcd")),
        ("subject", [f"S{k}" for k in range(25)]),
    ],
)
def test_identifiers_are_written_only_if_asked_for_by_name(tmp_path, name, labels):
    table = patients()[["age", "cost"]].assign(**{name: np.resize(labels, N)})
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    at = GLM().fit(table, "cost")
    for unnamed in (
        lambda: GLM().share(table, "cost", min_count=0),
        lambda: GLM().share(table.astype({name: "category"}), "cost"),
        lambda: GLM().share(table, at=at),
        lambda: GLM(formula="cost ~ .").share(table),
        lambda: GLM().share(read(path), "cost"),
    ):
        with pytest.raises(ValueError, match=f'"{name}" may hold identifiers'):
            unnamed()
    assert GLM(categorical=[name]).share(table, "cost").n_rows == N
    assert GLM(formula=f"cost ~ {name}").share(table).n_rows == N
    assert GLM().share(read(path, list(table)), "cost").n_rows == N
    output = tmp_path / "share.json"
    command = ["share", str(path), "--target", "cost", "--output", str(output)]
    assert "identifiers" in CliRunner().invoke(main, [*command, "--exclude", "age"]).stderr
    assert not output.exists()
    assert CliRunner().invoke(main, [*command, "--features", name]).exit_code == 0
    assert set(json.loads(output.read_text())["coding"]["factors"][name]["levels"]) == set(labels)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("arm_id", list("ab")),
        ("month", [f"Jan {year}" for year in range(2010, 2023)]),
        ("state", [a + b for a in "ABCDEFG" for b in "ABCDEFG"]),
    ],
)
def test_ordinary_factors_are_no_identifiers(name, labels):
    table = patients()[["age", "cost"]].assign(**{name: np.resize(labels, N)})
    assert GLM().share(table, "cost").n_rows == N


def test_a_row_that_outweighs_its_level_counts_as_one():
    table, weights = patients(), np.random.default_rng(0).uniform(1, 3, N)
    assert GLM(formula="cost ~ ward + age").share(table, None, weights).n_rows == N
    weights[np.flatnonzero(table.ward == "c")[0]] = 1e6
    with pytest.raises(ValueError, match=r'"ward\[c\]" \(1\)'):
        GLM(formula="cost ~ ward + age").share(table, None, weights)
    formula, table = difference_of_amounts(table, 6)
    with pytest.raises(ValueError, match=r'mixture of "age", "later" \(1\)'):
        GLM(formula=formula).share(table, None, np.where(np.arange(N) < 5, 1e-9, 1))


def test_cells_of_an_outcome_count_only_where_the_sums_can_be_solved_for_them():
    table = only(t := patients(), 2, (t.ward == "a") & (t.sex == "m"), "u", 1, 0)
    assert GLM("binomial", formula="u ~ ward + sex + v + w").share(table).n_rows == N
    with pytest.raises(ValueError, match=r'"ward\[a\]" and "sex\[m\]" and the class "1" \(2\)'):
        GLM("binomial", formula="u ~ ward + sex + v").share(table)
