"""What the files may hold, for msgspec to check, and the migrations from earlier versions.

A field that is added to a version needs a default, which the files without it then get.
"""

import re
import sys
from dataclasses import MISSING, fields
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypedDict,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import msgspec
from msgspec import Meta, field

from parerm._columns import Kind
from parerm._data.formula_schema import MOST_COLUMNS
from parerm._files.libsvm import MAX_FEATURES
from parerm._formula.algebra import MOST_ORDER
from parerm._formula.variables import VariableKind
from parerm._results.report import UNRECORDED_ROUTE, Report
from parerm._text import printable

FORMAT = "parerm-model"
# Among the parameters, this stands for the model's loss where it was given as an object.
THE_LOSS = {"loss": None}

R = TypeVar("R")

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Role = Literal[
    "y",
    "sample_weight",
    "offset",
    "exposure",
    "clusters",
    "clusters[1]",
    "clusters[2]",
    "clusters[3]",
    "clusters[4]",
    "clusters[5]",
]
Block = Annotated[tuple[tuple[str, bool], ...], Meta(min_length=1, max_length=MOST_ORDER)]


class DamageError(ValueError):
    """The document breaks the format."""


def require(condition: object, place: str, expected: str) -> None:
    """For a rule that ties fields together, which their types cannot state."""
    if not condition:
        raise DamageError(f"{place} must be {expected}")


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """To pass over an unknown key might change what the model means."""


class Estimator(Record):
    class_name: str = field(name="class")
    parameters: dict[str, Any]
    n_iter: Count


class Loss(Record):
    name: str
    built_in: bool
    parameters: dict[str, Any]


class Libsvm(Record):
    n_features: Annotated[int, Meta(ge=0, le=MAX_FEATURES)]
    zero_based: bool


class Search(Record):
    C: Finite
    Cs: list[Finite]
    l1_ratios: list[Finite]
    scores: Annotated[list[list[list[Finite]]], Meta(min_length=1)]


class ReadOptions(TypedDict, total=False):
    default_na: bool
    decimal: Literal[".", ","]
    thousands: Annotated[str, Meta(max_length=1)]
    encoding: str
    shown_decimal: Literal[".", ","]
    delimiter: str


class Fit(Record):
    """Each field is copied to and from the attribute of ``Fitted`` that has its name."""

    alpha: Annotated[float, Meta(ge=0, le=sys.float_info.max)]
    l1_ratio: Annotated[float, Meta(ge=0, le=1)]
    fit_intercept: bool = field(name="intercept")
    cov_type: str | None
    named: dict[Role, str] = field(name="columns")
    has_offset: bool
    is_frequency: bool = field(name="frequency_weights")
    numbering: Libsvm | None = field(name="libsvm")
    na_values: tuple[str, ...]
    read_options: ReadOptions = {}
    has_weights: bool = False
    binary: tuple[str, ...] = ()
    is_assigned: bool = field(name="assigned", default=False)
    is_repaired: bool = field(name="repaired_covariance", default=False)
    is_exact: bool = field(name="exact_fit", default=False)
    is_stale: bool = field(name="stale_errors", default=False)
    has_default_errors: bool = field(name="default_errors", default=False)
    clustered_by: str | None = None
    penalty_factor: dict[str, Annotated[float, Meta(ge=0, le=sys.float_info.max)]] = {}
    search: Search | None = None


def _as_stored(hint: Any) -> Any:
    if arguments := get_args(hint):
        origin: Any = Union if isinstance(hint, UnionType) else get_origin(hint)
        return origin[tuple(map(_as_stored, arguments))]
    return {int: Count, float: float | Literal["inf", "-inf", "nan"]}.get(hint, hint)


# The report's fields are public, and the file has them under the same names.
StoredReport: Any = msgspec.defstruct(
    "StoredReport",
    [
        (f.name, _as_stored(hint), msgspec.NODEFAULT if f.default is MISSING else f.default)
        for f, hint in zip(fields(Report), get_type_hints(Report).values(), strict=True)
    ],
    bases=(Record,),
)


class Factor(Record, omit_defaults=True):
    """A hash has only the number of its levels."""

    levels: Annotated[tuple[str, ...], Meta(min_length=1)] | Count
    baseline: str | None
    is_pooled: bool = field(name="pooled", default=False)


class Filling(Record):
    means: dict[str, Finite]
    indicators: tuple[str, ...]


class Cross(Record):
    """``cells`` has, as int32, the position of each factor's level in each combination."""

    cells: bytes
    has_rare: bool = field(name="rare")


class Variable(Record):
    name: str
    text: str | None
    column: str | None
    kind: VariableKind
    constants: tuple[Finite, ...]


class Term(Record, omit_defaults=True):
    variables: tuple[str, ...]
    blocks: tuple[Block, ...]
    cross: Cross | None = None


class Formula(Record):
    text: str
    response: str | None
    columns: dict[str, Kind]
    variables: list[Variable]
    terms: list[Term]


class Coding(Record):
    features: tuple[str, ...] | Annotated[int, Meta(ge=0, le=MOST_COLUMNS)]
    has_names: bool
    factors: dict[str, Factor]
    classes: Annotated[list[Any], Meta(min_length=2)] | None
    formula: Formula | None
    filling: Filling | None = None
    is_ordered: bool = False


class Matrix(Record):
    columns: Count
    order: Literal["C", "F"]
    float64: bytes


class LongVector(Record):
    """The entries that are not 0, and their positions as uint32 unless they are all there."""

    positions: bytes | None
    float64: bytes


class Estimates(Record):
    coefficients: list[Finite] | LongVector
    aliased: list[Count]
    separated: list[Count]
    complete_separation: bool
    covariance_root: Matrix | None
    effective_counts: list[Annotated[float, Meta(ge=0)] | None] | None = None
    probes: Matrix | None = None
    degrees_of_freedom: list[Positive] | None = None
    with_errors: list[Count] | None = None
    loadings: Matrix | None = None
    covariations: Matrix | None = None
    unseen_root: Matrix | None = None
    negative_root: Matrix | None = None
    at_bound: list[Count] | None = None
    alias_probes: Matrix | None = None
    aliases: Matrix | None = None


class CrossValidation(Record):
    alphas: list[Finite]
    fold_shares: Annotated[list[Finite], Meta(min_length=1)]
    losses: Matrix


class AbsorbedFactor(Record):
    """For each column the levels' labels. Whole numbers are int64, limits int8, others float64."""

    columns: Annotated[tuple[str, ...], Meta(min_length=1)]
    levels: list[bytes | list[Any]]
    effects: bytes
    probe: bytes | None
    limits: bytes | None = None
    uncorrected: bytes | None = None


class Absorbed(Record):
    factors: Annotated[list[AbsorbedFactor], Meta(min_length=1)]
    diverging: dict[str, Count]
    trials: Positive | None
    uncorrected: list[Finite] | None = None


class Unpenalised(Record):
    estimates: Estimates | None
    cov_type: str | None
    is_exact: bool = field(name="exact_fit")
    dispersion: Finite | None
    absorbed: Absorbed | None
    failure: str | None


class Spread(Record):
    mean: list[Finite]
    variance: list[Annotated[float, Meta(ge=0, le=sys.float_info.max)]]


class SufficientStatistics(Record):
    n_rows: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    weight: Positive
    n_effective: Positive
    least_weight: Positive
    terms: Spread
    target: Spread
    offset: Spread
    single_precision: list[Count]
    target_sums: dict[str, Finite | None]
    is_centred: bool
    axes: Matrix
    origin: list[Finite]
    loss: Finite
    gradient: list[Finite]
    hessian: Matrix | None
    meat: Matrix
    meat_gradient: list[Finite]
    means: dict[str, Finite | None]


class PredictorShift(Record):
    first: list[Finite]
    second: Finite | None
    by_level: list[Finite]
    by_baseline: list[Finite]


class Batch(Record):
    n_rows: Count
    moments: tuple[Finite, Finite]
    coef: tuple[Finite, ...] | None
    loss: Finite
    is_shared: bool


class SeenFile(Record, array_like=True):
    place: str
    stamp: str
    content: str
    found_in: tuple[str, ...]
    where: str | None
    n_witnesses: Finite


class RunningSums(Record):
    sums: SufficientStatistics
    travel: PredictorShift | None
    batches: tuple[Batch | str, ...]
    last_distance: Finite | None
    files: tuple[SeenFile, ...] = ()
    witnesses: tuple[bytes, ...] = ()


class Site(Record):
    n_dropped: Count
    missing_by_column: dict[str, Count]
    named: dict[Role, str] = field(name="columns")
    has_offset: bool
    numbering: Libsvm | None = field(name="libsvm")
    na_values: tuple[str, ...]
    read_options: ReadOptions = {}
    has_weights: bool = False
    binary: tuple[str, ...] = ()
    peaks: tuple[Annotated[float, Meta(ge=0, le=sys.float_info.max)], ...] = ()
    files: tuple[SeenFile, ...] = ()


class SharedPoint(Record):
    fingerprint: str
    coefficients: dict[str, list[Finite]]
    round: Count
    n_rows: Count | None
    last_distance: Finite | None


class Share(Record):
    format: str
    version: int
    written_by: str
    estimator: Estimator
    loss: Loss
    coding: Coding
    site: Site
    at: SharedPoint | None
    sums: SufficientStatistics
    checksum: str


class Document(Record):
    format: str
    version: int
    written_by: str
    estimator: Estimator
    loss: Loss
    fit: Fit
    report: StoredReport
    coding: Coding
    estimates: Estimates
    cross_validation: CrossValidation | None
    absorbed: Absorbed | None = None
    ledger: RunningSums | None = None
    unpenalised: Unpenalised | None = None
    checksum: str = ""


class Member(Record):
    """``model`` is a whole document, so that it has its own version and migrations."""

    target: Count
    group: Count
    model: dict[str, Any] | None
    failure: str | None


class Models(Record):
    """``is_joint`` says that they are one estimator's, which was fitted to a 2-D y."""

    format: str
    version: int
    written_by: str
    targets: Annotated[list[Any], Meta(min_length=1)] | None
    by: list[tuple[str, bool]]
    groups: list[list[Any]]
    is_joint: bool = field(name="one_estimator")
    models: list[Member]
    checksum: str


def _from_version_1(document: dict[str, Any]) -> None:
    if isinstance(document.get("report"), dict):
        document["report"]["route"] = UNRECORDED_ROUTE


def _from_version_2(document: dict[str, Any]) -> None:
    """The defaults of version 3's new fields are what such a model meant, but for parameters."""
    estimator = document.get("estimator")
    if isinstance(estimator, dict) and isinstance(parameters := estimator.get("parameters"), dict):
        keep_delta(parameters)
        if document.get("absorbed"):
            parameters["bias_correction"] = None


def keep_delta(parameters: dict[str, Any]) -> None:
    """The name "huber" once meant a delta of 1.345, which the file's loss has."""
    if parameters.get("family") == "huber":
        parameters.update(family=THE_LOSS, link=None)


# Each turns the unchecked JSON of its version into that of the next.
_MIGRATIONS = {1: _from_version_1, 2: _from_version_2}
VERSION = len(_MIGRATIONS) + 1


def checked(document: dict[str, Any]) -> Document:
    for version in range(document["version"], VERSION):
        _MIGRATIONS[version](document)
    return converted(document, Document)


def converted(document: dict[str, Any], kind: type[R]) -> R:
    try:
        return msgspec.convert(document, kind)
    except UnicodeError as error:
        raise DamageError(f"a key or a word is no valid text ({error})") from None
    except msgspec.ValidationError as error:
        cause, _, place = printable(error).replace("`", '"').partition(" - at ")
        place = re.sub(r'^"\$\.?|"$', "", place.replace('"key" in ', "")) or "the file"
        key = cause.removeprefix("Object contains unknown field ")
        require(key == cause, place, f"an object without {key}")
        raise DamageError(f"{place}: {cause[0].lower()}{cause[1:].replace(' enum', '')}") from None
