"""Figures show the tables' numbers, and users' names as they are."""

import numpy as np
import pytest

from parerm import GLM, SeparationWarning, StandardErrorWarning, plot_intervals
from tests.inference.test_effects import ROWS

# As maths it is not well formed, so drawing it that way would raise.
NAME = r"_$\frac{$"


def test_coefficients_are_drawn_with_their_intervals(tmp_path):
    model = GLM("binomial", formula="y ~ x + g").fit(ROWS)
    table = model.coef_table(0.9, exponentiate=True).iloc[1:]
    for figure in (
        plot_intervals(model, tmp_path / "a.png", level=0.9, exponentiate=True),
        plot_intervals(table, tmp_path / "b.svg"),
    ):
        (axes,) = figure.axes
        assert [label.get_text() for label in axes.get_yticklabels()] == table.index.tolist()
        np.testing.assert_allclose(axes.lines[0].get_xdata(), table.estimate)
        ends = np.array(axes.collections[0].get_segments())[:, :, 0]
        np.testing.assert_allclose(ends, table[["ci_lower", "ci_upper"]])
        assert (axes.get_xscale(), axes.lines[1].get_xdata()[0]) == ("log", 1)


def test_a_separated_term_is_marked_and_not_drawn(tmp_path):
    with pytest.warns(SeparationWarning):
        model = GLM("binomial", formula="y ~ g").fit(ROWS.assign(y=ROWS.y * (ROWS.g != "c")))
    (axes,) = plot_intervals(model, tmp_path / "a.png").axes
    assert np.isnan(axes.lines[0].get_xdata()).tolist() == [False, True]
    assert [text.get_text() for text in axes.texts] == ["no estimate"]


def test_names_stay_text(tmp_path):
    rows = ROWS[["g", "pick"]].replace({"b": NAME, "q": NAME}).rename(columns={"g": NAME})
    model, path = GLM("multinomial").fit(rows, "pick"), tmp_path / "a.png"
    figure = plot_intervals({NAME: model, "b": model}, path)
    assert figure.legends[0].get_texts()[0].get_text() == NAME
    plot_intervals(model.average_prediction(rows, by=NAME), path)
    result = model.calibration(rows, by=NAME)
    axes = result.plot(path).axes[0]
    assert (axes.get_title(), axes.get_xlabel()) == (f"Class {NAME}", NAME)
    np.testing.assert_allclose(axes.lines[1].get_ydata(), result.table.loc[NAME].observed)


def test_what_cannot_be_drawn_is_refused(tmp_path):
    model, path = GLM("binomial", formula="y ~ x").fit(ROWS), tmp_path / "a.png"
    with pytest.raises(TypeError, match="not str"):
        plot_intervals("model.json", path)
    with pytest.raises(ValueError, match="some are not"):
        plot_intervals([model.coef_table(), model.coef_table(exponentiate=True)], path)
    with pytest.raises(ValueError, match="drawn as it is"):
        plot_intervals(model.marginal_effects(ROWS), path, exponentiate=True)
    with pytest.raises(ValueError, match="lacks the columns"):
        plot_intervals(model.anova(), path)


def test_effects_without_errors_keep_the_line_at_zero(tmp_path):
    with pytest.warns(StandardErrorWarning):
        effects = GLM(formula="y ~ x", cov_type=None).fit(ROWS).marginal_effects(ROWS)
    (axes,) = plot_intervals(effects, tmp_path / "a.png").axes
    assert (axes.get_xlabel(), axes.lines[1].get_xdata()[0]) == ("Average marginal effect", 0)


def test_a_far_value_does_not_move_its_bin(tmp_path):
    by = np.r_[np.arange(899) + 0.5, 1e6]
    result = GLM(formula="y ~ x").fit(ROWS).calibration(ROWS, by=by, n_bins=3)
    (axes,) = result.plot(tmp_path / "a.png").axes
    assert axes.lines[1].get_xdata().tolist() == [0, 1, 2]
    assert axes.get_xticklabels()[1].get_text() == "300.50 to 599.50"
