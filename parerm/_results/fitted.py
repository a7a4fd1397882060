"""A fitted model, in the user's coordinates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parerm._absorb.effects import Effects
from parerm._data.formula_schema import FormulaSchema
from parerm._data.penalty_names import term_factors
from parerm._data.schema import Schema
from parerm._design import Design
from parerm._files.libsvm import Numbering
from parerm._files.seen import SeenFile
from parerm._formula.variables import FormulaPlan
from parerm._random import stream
from parerm._results.report import Report
from parerm._solvers.objective import Objective
from parerm._solvers.sufficient import PredictorShift, SufficientStatistics
from parerm._typing import Array
from parerm.losses import Loss
from parerm.losses._ordinal import with_thresholds

REFIT = "fit all rows again with warm_start=True (parerm fit --start MODEL.json)"
NEXT_ROUND = (
    "have each site share again at this model (at=, or parerm share FILE... --at MODEL.json "
    "--output SHARE.json), and combine those shares"
)
NEEDS_WEIGHTS = (
    "The model was fitted with weights that were given as values, so these rows need theirs too. "
    "Pass sample_weight= (ones, to count the rows equally), or name their column with --weights."
)
# In standard errors, about the furthest that a fit's other estimates lie from their minimiser.
NEAR_DISTANCE = 0.1
_N_PROBES = 3
# Far above the share of its norm at which a column counts as aliased.
_TOLERANCE = 1e-4


def groups_of(schema: Schema) -> list[Array]:
    """The terms that each feature, or each term of a formula, makes."""
    names = list(schema.groups) if isinstance(schema, FormulaSchema) else schema.features
    return [schema.terms_of(name) for name in names]


@dataclass(frozen=True)
class Batch:
    """Rows that were added together, as much as is needed to know them again.

    Attributes
    ----------
    moments : two sums over the columns, of their sizes and of their means
    coef, loss : a model, if one is known at which this is the rows' exact mean loss
    is_shared : whether they came from a site
    """

    n_rows: int
    moments: tuple[float, float]
    coef: tuple[float, ...] | None
    loss: float
    is_shared: bool = False


@dataclass(frozen=True)
class RunningSums:
    """Sums over all rows at the fit.

    Attributes
    ----------
    shift : None if all sums were taken at this fit
    batches : empty if all rows came in one. Model files of format 2 have a digest of each.
    last_distance : for combined shares, the exact distance of the point that they were made at
    files : those that rows came from
    witnesses : of each batch, but of no site
    """

    sufficient: SufficientStatistics
    shift: PredictorShift | None = None
    batches: tuple[Batch | str, ...] = ()
    last_distance: float | None = None
    files: tuple[SeenFile, ...] = ()
    witnesses: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class Estimates:
    """Flat arrays over all coefficients, the intercept first even if it was not fitted.

    With several outputs, those of one term lie side by side.

    Attributes
    ----------
    covariance_root : L with covariance L L', or None if no covariance was asked for
    aliased, separated : masks
    is_complete : whether the separation predicts every row perfectly
    effective_counts : the rows or clusters that each sandwich error rests on, or infinity
    probes : a row's prediction is undetermined if its product with a column is over 1 in size
    df : each coefficient's degrees of freedom, or None where the normal distribution is used
    has_error : a mask of the coefficients that the covariance covers, unless it covers all
    loadings : for joint tests, the table's terms as mixtures of orthonormal axes
    covariations : the variance of each entry of those axes' estimated covariance
    unseen : a root of the variance that no residual shows, since one row or cluster decides it
    negative_root : N, if several clusterings make the covariance L L' - N N'
    alias_probes : as ``probes``, for the rows that get no prediction. Separated ones have a limit.
    aliases : for each aliased coefficient, a direction in the slopes that leaves the fit as it is
    held : a mask of the coefficients that are at a bound, if any is. Errors take them as fixed.
    """

    coef: Array
    covariance_root: Array | None
    aliased: Array
    separated: Array
    is_complete: bool
    effective_counts: Array | None = None
    probes: Array | None = None
    df: Array | None = None
    has_error: Array | None = None
    loadings: Array | None = None
    covariations: Array | None = None
    unseen: Array | None = None
    negative_root: Array | None = None
    alias_probes: Array | None = None
    aliases: Array | None = None
    held: Array | None = None

    @property
    def at_bound(self) -> Array:
        return np.zeros(len(self.coef), dtype=bool) if self.held is None else self.held

    @property
    def undetermined(self) -> Array:
        return np.asarray(self.aliased | self.separated)


@dataclass(frozen=True, kw_only=True)
class Unpenalised:
    """What a ridge fit would be without its penalty, or else why that is not known."""

    estimates: Estimates | None = None
    cov_type: str | None = None
    is_exact: bool = False
    dispersion: float | None = None
    effects: Effects | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Selection:
    """The cross-validation that chose alpha.

    Attributes
    ----------
    losses : the mean held-out loss, of shape (n_alphas, n_folds)
    fold_shares : each fold's share of the weight
    """

    alphas: Array
    losses: Array
    fold_shares: Array

    @property
    def mean_loss(self) -> Array:
        return np.asarray(self.losses @ self.fold_shares)


@dataclass(frozen=True)
class Search:
    """The cross-validation that chose C. ``scores`` is by fold, share of L1 and C."""

    C: float
    Cs: list[float]
    l1_ratios: list[float]
    scores: list[list[list[float]]]


@dataclass(frozen=True)
class Fitted:
    """All that prediction and inference need.

    Attributes
    ----------
    alpha : the penalty on the scale of the mean loss
    penalty_factor : what multiplies it, by the names that the user gave
    cov_type : the covariance that was formed, or None
    named : the column of each argument, such as "y" or "offset", that was given by name
    numbering : that of the LIBSVM files, if the fit read any
    is_assigned : whether the user has changed the coefficients since the fit
    is_repaired : whether negative eigenvalues were set to 0, as they were up to format version 2
    is_exact : whether the model fits the target but for rounding
    is_stale : whether errors are withheld because their residuals were summed at another point
    has_default_errors : whether cov_type was chosen by the fit, with each term's degrees of freedom
    clustered_by : the absorbed factor that the default errors chose as the clusters
    na_values : the user's own spellings of a missing value in the files that the fit read
    read_options : how else those files wrote their values, as in ``Options.like``
    has_weights : whether the rows had weights, by name or as values
    binary : the columns of numbers that held only 0 and 1
    effects : of absorbed factors. Their mean is the first coefficient, which is then no term.
    running_sums : the sums to which ``partial_fit`` adds, if the fit formed them
    unpenalised : what tests and intervals are of, unless they are of ``estimates``
    """

    schema: Schema
    loss: Loss
    estimates: Estimates
    report: Report
    alpha: float
    fit_intercept: bool
    cov_type: str | None
    named: Mapping[str, str]
    has_offset: bool
    l1_ratio: float = 0.0
    is_frequency: bool = False
    selection: Selection | None = None
    numbering: Numbering | None = None
    na_values: tuple[str, ...] = ()
    read_options: Mapping[str, Any] = field(default_factory=dict)
    has_weights: bool = False
    binary: tuple[str, ...] = ()
    is_assigned: bool = False
    is_repaired: bool = False
    is_exact: bool = False
    is_stale: bool = False
    has_default_errors: bool = False
    clustered_by: str | None = None
    effects: Effects | None = None
    running_sums: RunningSums | None = None
    penalty_factor: Mapping[str, float] = field(default_factory=dict)
    search: Search | None = None
    unpenalised: Unpenalised | None = None

    def __post_init__(self) -> None:
        # Whatever changes the estimates, an ordinal loss has their thresholds.
        object.__setattr__(self, "loss", with_thresholds(self.loss, self.thresholds))

    @property
    def thresholds(self) -> Array:
        return self.estimates.coef[1 : self.schema.n_constant_terms]

    @property
    def n_means(self) -> int:
        """Those of one row: one for each class of a multinomial or an ordinal model."""
        return self.n_outputs * self.schema.n_constant_terms

    @property
    def tested(self) -> Fitted:
        """The model that tests and intervals are of, unless ``why_untested`` has a reason."""
        if (found := self.unpenalised) is None or found.estimates is None:
            return self
        distance = max(self.report.distance, NEAR_DISTANCE)
        return replace(
            self,
            estimates=found.estimates,
            report=replace(self.report, dispersion=found.dispersion, distance=distance),
            alpha=0.0,
            cov_type=found.cov_type,
            is_exact=found.is_exact,
            effects=found.effects,
        )

    @property
    def averaged(self) -> Fitted:
        """The model for averages over the rows: that without a correction of its slopes' bias.

        Noisy effects flatten the mean's slope by as much as they steepen the coefficients, and the
        two cancel (Fernández-Val, 2009). Corrected slopes alone would leave it short by 1 / T.
        """
        if self.effects is None or self.effects.uncorrected is None or self.is_assigned:
            return self
        distance = max(self.report.distance, NEAR_DISTANCE)
        return replace(
            self,
            estimates=replace(self.estimates, coef=self.effects.uncorrected),
            effects=self.effects.plain,
            report=replace(self.report, bias_correction=None, distance=distance),
        )

    @property
    def why_untested(self) -> str | None:
        if self.unpenalised is None or self.unpenalised.failure is None:
            return None
        return (
            "Tests and intervals are of the unpenalised coefficients, which are not known: "
            f"{self.unpenalised.failure}."
        )

    @property
    def is_penalised(self) -> Array:
        """A mask of the terms."""
        return np.asarray(self.alpha * term_factors(self.schema, self.penalty_factor) > 0)

    @property
    def has_unnamed_weights(self) -> bool:
        return (self.has_weights or self.is_frequency) and "sample_weight" not in self.named

    @property
    def n_folds(self) -> int | None:
        if self.search is not None:
            return len(self.search.scores)
        return None if self.selection is None else len(self.selection.fold_shares)

    @property
    def formula(self) -> FormulaPlan | None:
        return self.schema.plan if isinstance(self.schema, FormulaSchema) else None

    @property
    def target(self) -> str | None:
        """The target's column or expression, unless the fit was given its values."""
        response = None if self.formula is None else self.formula.response
        return self.named.get("y") if response is None else response.name

    @property
    def n_outputs(self) -> int:
        return len(self.estimates.coef) // self.schema.n_terms

    @property
    def coef(self) -> Array:
        """The coefficients, of shape (n_terms,) or (n_terms, n_outputs)."""
        flat = self.estimates.coef
        return flat if self.n_outputs == 1 else flat.reshape(-1, self.n_outputs)

    @property
    def centred(self) -> Array:
        """``coef``, summing to 0 across classes unless an L1 penalty has chosen the constant."""
        coef = self.coef
        if coef.ndim == 1 or self.is_assigned:
            return coef
        is_arbitrary = ~(self.is_penalised[:, None] & (self.l1_ratio > 0))
        return np.asarray(coef - is_arbitrary * coef.mean(axis=1, keepdims=True))


def terms_in(schema: Schema, mask: Array) -> Array:
    """A mask of coefficients as a mask of terms."""
    return np.asarray(mask.reshape(schema.n_terms, -1).any(axis=1))


def term_names(schema: Schema, mask: Array) -> list[str]:
    return schema.terms_at(np.flatnonzero(terms_in(schema, mask)))


def likeliest(eta: Array) -> Array:
    """The position of each row's likeliest class."""
    return np.asarray(eta > 0 if eta.ndim == 1 else eta.argmax(axis=1), dtype=np.intp)


# Which predictions the fit does not determine. Aliased and separated terms leave directions along
# which the coefficients could move without changing the fit. A row whose predictor would change has
# no prediction that the data support. A few random mixtures of those directions, the probes, find
# such rows as surely as all would.


def probes_of(objective: Objective, directions: tuple[Array, ...]) -> Array | None:
    """From null directions in centred coordinates, scaled so that a change of 1 is no rounding."""
    if not any(matrix.shape[1] for matrix in directions):
        return None
    moments, joined = objective.moments, np.hstack(directions)
    rms = np.repeat(moments.terms.rms(), objective.model.n_outputs)
    varies = objective.term_sizes > 1e-12 * rms
    sizes = np.where(varies, objective.term_sizes, np.where(rms > 0, rms, 1.0))
    precision = np.where(moments.is_single, np.finfo(np.float32).eps, 16 * np.finfo(float).eps)
    rounding = np.repeat(precision, objective.model.n_outputs) * rms
    noise = _TOLERANCE * (np.abs(joined) * sizes[:, None]).max(axis=0) + 10 * rounding @ abs(joined)
    probes = mixed(objective.model.uncentred(joined / noise))
    if objective.model.n_thresholds:
        # The thresholds have no columns, so the intercept's stands for their move.
        probes[0] = -probes[1]
    return probes


def aliases_of(objective: Objective, directions: Array) -> Array:
    """Null directions, without the entries that are only rounding."""
    sizes = np.abs(directions) * objective.term_sizes[:, None]
    rounding = np.repeat(objective.moments.rounding, objective.model.n_outputs) @ np.abs(directions)
    return np.where(sizes > np.maximum(1e-6 * sizes.max(axis=0), rounding), directions, 0.0)


def mixed(directions: Array) -> Array:
    count = directions.shape[1]
    if count <= _N_PROBES:
        return directions
    return np.asarray(directions @ stream(0, "probes").normal(size=(count, _N_PROBES)) / count**0.5)


def undetermined_rows(design: Design, probes: Array) -> Array:
    changes = design.matvec(probes.reshape(design.n_terms, -1))
    return np.asarray((np.abs(changes) > 1.0).any(axis=1))


@dataclass(frozen=True)
class SharedPoint:
    """The model at which all sites of one round take their sums.

    Attributes
    ----------
    fingerprint : of its terms and coefficients
    coefficients : by term, with an entry for each output
    round : that of the shares which are made at it
    n_rows : of the shares that it was combined from, if it was
    last_distance : as in its ``RunningSums``
    """

    fingerprint: str
    coefficients: Mapping[str, list[float]]
    round: int
    n_rows: int | None
    last_distance: float | None

    def theta(self, terms: Sequence[str], objective: Objective) -> Array:
        """The model in an objective's coordinates. A term that it lacks is at 0."""
        zeros = [0.0] * objective.model.n_outputs
        coef = np.array([self.coefficients.get(term, zeros) for term in terms])
        return np.asarray(objective.starting_from(coef).warm)


@dataclass(frozen=True, kw_only=True)
class SiteSums:
    """``sufficient`` has a term for every level of ``schema``, its baselines too.

    Attributes
    ----------
    shared_point : None if the sums are at the site's own fit
    files : those that rows came from, without their filters, which could name a person
    peaks : of each term, as in ``is_peaked``. A share of format version 1 has none.
    named, has_offset, numbering, na_values, read_options, has_weights, binary : as in ``Fitted``
    """

    schema: Schema
    loss: Loss
    sufficient: SufficientStatistics
    shared_point: SharedPoint | None
    n_dropped: int
    missing_by_column: Mapping[str, int]
    named: Mapping[str, str]
    has_offset: bool
    numbering: Numbering | None
    na_values: tuple[str, ...]
    read_options: Mapping[str, Any]
    has_weights: bool
    binary: tuple[str, ...]
    peaks: tuple[float, ...]
    files: tuple[SeenFile, ...]
