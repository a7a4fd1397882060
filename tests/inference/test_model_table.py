import io
import json
import re
from xml.etree import ElementTree

import pandas as pd
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import parerm
from parerm import GLM, model_table
from parerm._cli import main
from tests.support import make_table

NAMES = ["a|b *c* _d_", "<b>&amp;</b>", "[x](http://y.z)", "$1\\over 2$ 5%", "`#{~^}`"]


@pytest.fixture(scope="module")
def models():
    table = make_table()
    formulas = {"small": "y ~ size", "large": "y ~ size + colour"}
    return {name: GLM("binomial", formula=f).fit(table) for name, f in formulas.items()}


@pytest.fixture(scope="module")
def oddly_named():
    table = make_table().assign(colour=lambda t: t["size"] ** 2).set_axis(NAMES, axis=1)
    return {
        "<i>m_1</i>": GLM().fit(
            table.iloc[:, :4].assign(**{NAMES[4]: table.index}), table[NAMES[4]]
        )
    }


def cells_of(html):
    rows = ElementTree.fromstring(f"<div>{html}</div>").iter("tr")
    return [[cell.text or "" for cell in row] for row in rows]


def test_each_model_has_a_column_of_its_own_numbers(models):
    rows = cells_of(model_table(models, format="html"))
    assert rows[0] == ["term", "small", "large"]
    at = [row[0] for row in rows].index("colour[red]")
    red = models["large"].coef_table().loc["colour[red]"]
    assert rows[at : at + 2] == [
        ["colour[red]", "", f"{red.estimate:#.5g}***"],
        ["", "", f"({red.std_error:#.5g})"],
    ]
    assert ["AIC", *(f"{model.report_.aic:,.2f}" for model in models.values())] in rows
    ratios = cells_of(model_table(models, format="html", exponentiate=True, level=0.9))
    red = models["large"].coef_table(0.9, exponentiate=True).loc["colour[red]"]
    assert ratios[at + 1][2] == f"[{red.ci_lower:#.5g}, {red.ci_upper:#.5g}]"


def test_names_stay_text_in_html_and_markdown(oddly_named):
    markdown = (
        MarkdownIt("commonmark").enable("table").render(model_table(oddly_named, format="markdown"))
    )
    for html in (model_table(oddly_named, format="html"), markdown):
        rows = cells_of(html)
        assert rows[0] == ["term", "<i>m_1</i>"]
        assert [row[0] for row in rows[3:13:2]] == NAMES


def test_names_stay_text_in_latex(oddly_named):
    latex = model_table(oddly_named, format="latex")
    assert r"\$1\textbackslash{}over 2\$ 5\% &" in latex
    assert r"{[}x{]}(http://y.z) &" in latex
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    assert all(len(re.findall(r"(?<!\\)[&%$#_^~]", row)) == 1 for row in rows)


def test_what_is_no_estimate_is_marked_and_not_printed():
    table = make_table().assign(rare=lambda t: t.y * (t.index < 40), twice=lambda t: 2 * t["size"])
    with pytest.warns((parerm.SeparationWarning, parerm.CollinearityWarning)):
        model = GLM("binomial").fit(table, "y")
    for text in (str(model.summary(exponentiate=True)), model_table([model])):
        lines = [line.split() for line in text.splitlines()]
        assert ["rare", "separated"] in lines
        assert ["twice", "aliased"] in lines
    assert ">separated<" in model.summary()._repr_html_()


@pytest.mark.parametrize(
    ("family", "heading"),
    [("binomial", "odds ratio"), ("poisson", "rate ratio"), ("gaussian", "exp(estimate)")],
)
def test_the_heading_names_the_ratio_and_p_values_have_one_format(family, heading):
    summary = GLM(family).fit(make_table(), "y").summary(exponentiate=True)
    lines = str(summary).splitlines()
    at = next(k for k, line in enumerate(lines) if line.startswith("term"))
    assert heading in lines[at]
    for line, p in zip(lines[at + 2 :], summary.table.p_value, strict=False):
        assert line.split()[4] == ("<0.0001" if p < 1e-4 else f"{p:.4f}")


def test_models_that_cannot_be_compared_say_so(models):
    with pytest.warns(Warning, match="did not converge"):
        other = GLM("binomial", max_iter=1).fit(make_table()[:900], "y")
    text = model_table([models["small"], other])
    assert "cannot be compared" in text
    assert 'Did not converge: "(2)"' in text
    assert "cannot be compared" not in model_table(models)


def test_bad_arguments(models):
    with pytest.raises(ValueError, match="format"):
        model_table(models, format="rtf")
    with pytest.raises(TypeError, match=r"parerm\.load"):
        model_table(["model.json"])
    with pytest.raises(ValueError, match="at least one"):
        model_table([])


def test_the_command_takes_several_models(models, tmp_path):
    paths = [str(tmp_path / f"{name}.json") for name in models]
    for path, model in zip(paths, models.values(), strict=True):
        model.save(path)

    def run(*flags):
        return CliRunner().invoke(main, ["summary", *paths, *flags]).stdout

    assert run() == model_table(models) + "\n"
    assert run("--format", "latex") == model_table(models, format="latex") + "\n"
    assert (
        pd.read_csv(io.StringIO(run("--format", "csv"))).model.tolist()
        == ["small"] * 2 + ["large"] * 4
    )
    assert list(json.loads(run("--format", "json"))["models"]) == ["small", "large"]


def test_an_interaction_has_one_row_in_either_order():
    table = make_table()
    models = [GLM(formula=f"y ~ {f}").fit(table) for f in ("size * colour", "colour * size")]
    rows = {row[0]: row[1:] for row in cells_of(model_table(models, format="html"))}
    estimate = models[0].coef_table().estimate["size:colour[red]"]
    assert [cell.rstrip("*") for cell in rows["size:colour[red]"]] == [f"{estimate:#.5g}"] * 2
    assert "colour[red]:size" not in rows
    assert rows["Baselines"] == ["colour[blue]"] * 2


def test_exposures_and_offsets_are_shown():
    table = make_table().assign(time=2.0)
    calls = [{}, {"exposure": "time"}, {"offset": table.time.to_numpy()}]
    models = [GLM("poisson", formula="count ~ size").fit(table, **call) for call in calls]
    rows = cells_of(model_table(models, format="html"))
    assert ["Exposure", "", "time", ""] in rows
    assert ["Offset", "", "", "yes"] in rows


def test_other_weights_or_targets_are_noted_even_without_names():
    table = make_table()
    X, y = table[["size"]].to_numpy(), table["count"].to_numpy()
    first, same = GLM().fit(X, y), GLM().fit(X**2, table["count"])
    assert "cannot be compared" not in model_table([first, same])
    for other in (GLM().fit(X, y**2), GLM().fit(X, y, 1 + table.y.to_numpy())):
        assert "cannot be compared" in model_table([first, other])


def test_a_name_keeps_the_sign_that_rules_are_drawn_with():
    table = make_table()
    model = GLM().fit(table[["size"]].set_axis(["a─b"], axis=1), table.y)
    assert "a─b" in model_table(model)
    assert "a─b" in str(model.summary())


def test_wide_characters_keep_the_columns_in_line():
    rows = pd.DataFrame({"東京": [0.0, 1.0, 0.0, 1.0], "kyoto": [0.0, 0.0, 1.0, 1.0]})
    model = GLM(fit_intercept=False, cov_type=None).fit(rows, rows @ [2.0, 30.0])
    header, rule, first, second = model_table([model]).splitlines()[:4]
    assert len(header) == len(rule) == len(first) + 2 == len(second)
    assert (first.split(), second.split()) == (["東京", "2.0000"], ["kyoto", "30.000"])
