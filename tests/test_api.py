"""docs/reference.md must name all that is public."""

import inspect
import re
from collections import Counter
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator

import parerm
from parerm import bounds, losses
from parerm._cli import main
from parerm._estimators.declaration import declared
from parerm._estimators.parameters import (
    FAMILIES,
    BorrowedByLinear,
    BorrowedByLogistic,
    BorrowedByRidge,
    SharedParameters,
)
from parerm._files.table import FileTable, SparseTable
from parerm._pooling.site_sums import Share
from parerm._postfit.calibration import Calibration
from parerm._postfit.wald import WaldTest
from parerm._reporting.summary import Summary
from parerm._results.report import Report
from parerm._studies.comparison import Comparison
from parerm._studies.coverage import Coverage

PAGE = (Path(__file__).parent.parent / "docs" / "reference.md").read_text(encoding="utf-8")
PUBLIC = {name: getattr(home, name) for home in (parerm, losses, bounds) for name in home.__all__}
ESTIMATORS = [c for c in PUBLIC.values() if inspect.isclass(c) and issubclass(c, BaseEstimator)]
SHARED = inspect.signature(SharedParameters).parameters
BORROWED = {
    n for kind in (BorrowedByLinear, BorrowedByRidge, BorrowedByLogistic) for n in declared(kind)
}


def code_in(text):
    return set(re.findall(r"`([^`]+)`", text.replace('"', "'")))


def bare(parameter):
    return parameter.replace(annotation=parameter.empty)


def as_call(name, function, without=("self",)):
    parameters = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature([bare(p) for p in parameters if p.name not in without])}"


def members(kind):
    """Its attributes by name and its methods as calls, apart from scikit-learn's."""
    names = {*dir(kind), *(field.name for field in (fields(kind) if is_dataclass(kind) else ()))}
    return {
        as_call(name, member) if inspect.isfunction(member := getattr(kind, name, None)) else name
        for name in names - set(dir(BaseEstimator))
        if not re.fullmatch(r"_.*|set_\w+_request", name)
    }


@pytest.mark.parametrize("name", [name for name in PUBLIC if PUBLIC[name] not in ESTIMATORS])
def test_a_public_name_is_there_with_its_signature(name):
    item = PUBLIC[name]
    if inspect.ismodule(item):
        name = item.__name__
    elif inspect.isfunction(item) or is_dataclass(item):
        name = as_call(name, item)
    assert name in code_in(PAGE)


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_an_estimator_is_there_with_its_parameters_methods_and_attributes(kind):
    own = as_call(kind.__name__, kind, without={*SHARED, *BORROWED}).removesuffix(")")
    own += ", ...)" if "*" in own else "*, ...)" if own.endswith("(") else ", *, ...)"
    table = pd.DataFrame({"x": np.sin(np.arange(30)), "y": np.arange(30) % 2})
    model = kind().fit(table, "y")
    attributes = {name for name in vars(model) if not name.startswith("_")}
    expected = {own, *(str(bare(p)) for p in SHARED.values()), *members(kind), *attributes}
    assert expected - set(model.get_params()) <= code_in(PAGE)


@pytest.mark.parametrize(
    "kind", [Report, Summary, WaldTest, Calibration, Share, FileTable, Comparison, Coverage]
)
def test_a_result_has_the_attributes_in_its_entry_and_no_others(kind):
    (entry,) = re.findall(rf"^- `{kind.__name__}`(.*(?:\n  .*)*)", PAGE, re.MULTILINE)
    assert members(kind) == code_in(entry)


def test_the_parameters_borrowed_from_scikit_learn_are_there():
    assert code_in(PAGE) >= BORROWED


def test_subclasses_add_only_their_parameters():
    assert members(losses.Loss) <= code_in(PAGE)
    assert members(SparseTable) == members(FileTable)
    for kind in (getattr(losses, name) for name in losses.__all__):
        assert members(kind) == members(losses.Loss) | set(inspect.signature(kind).parameters)


def test_no_two_modules_share_a_name():
    names = Counter(path.name for path in Path(parerm.__file__).parent.rglob("*.py"))
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_every_parameter_is_declared_and_in_the_docstring(kind):
    assert declared(kind).keys() == kind().get_params().keys()
    assert all(f" {name} : " in f" {kind.__doc__}".replace("\n", " ") for name in declared(kind))


def test_every_parameter_of_a_family_model_has_a_flag():
    flags = {flag.name for flag in main.commands["fit"].params}
    assert flags >= {*parerm.GLM().get_params(), *parerm.GLMCV().get_params()}


def test_every_loss_can_be_named():
    named = {kind.__name__ for links in FAMILIES.values() for kind in links.values()}
    assert named == set(losses.__all__) - {"Loss"}
