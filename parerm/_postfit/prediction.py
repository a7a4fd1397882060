"""Predictions for new rows, and their intervals: lazy where the rows are."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from parerm._absorb.levels import roles_of
from parerm._compatibility import refuse_conflicts
from parerm._data.batch import Batch, clean
from parerm._data.chunks import Chunk, pair
from parerm._data.coding import NOT_FITTED_WITH_INDICATORS
from parerm._data.inputs import Input, open_input
from parerm._data.loading import reader_for
from parerm._data.row_order import warn_of_unknown_order
from parerm._data.source import Roles, Source, is_call, split_arguments
from parerm._design import Design
from parerm._engine.graph import as_lazy_frame, concatenate_lazily
from parerm._engine.meter import Meter
from parerm._engine.tasks import Runner, Task
from parerm._engine.threads import single_blas_thread
from parerm._fitting.new_files import read_as_fitted
from parerm._fitting.refusals import check_exposure
from parerm._fitting.settings import Settings
from parerm._formula.variables import FormulaPlan
from parerm._results import diagnoses
from parerm._results.caveats import (
    errors_of_mixtures,
    thin_coefficients,
    why_unseen,
    withheld_errors,
)
from parerm._results.coefficients import critical_value, degrees_of_freedom
from parerm._results.diagnoses import no_covariance
from parerm._results.fitted import NEEDS_WEIGHTS, Fitted, term_names, undetermined_rows
from parerm._shard.rows import Shard
from parerm._text import counted, listed, quoted
from parerm._typing import Array
from parerm._warnings import PredictionWarning, StandardErrorWarning, warn
from parerm.losses import Loss
from parerm.losses._family import family_of
from parerm.losses._links import LOGIT
from parerm.losses._ordinal import is_ordinal

_COLUMNS = ["mean", "ci_lower", "ci_upper"]
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Predictor:
    """A fitted model, with what to do about rows that it cannot code."""

    fitted: Fitted
    owner: str
    drop_missing: bool
    allow_unseen: bool
    settings: Settings | None = None  # with absorbed factors, whose errors take a refit
    on_undetermined: Callable[[int], None] | None = None  # is told each batch's count of such rows
    keeps_arbitrary: bool = False  # as scikit-learn does, where the fit determines no prediction
    keeps_missing: bool = False

    def without_weights(self) -> "Predictor":
        """For rows that are to count equally, whatever the fit's did."""
        named = {role: c for role, c in self.fitted.named.items() if role != "sample_weight"}
        fitted = replace(self.fitted, named=named, has_weights=False, is_frequency=False)
        return replace(self, fitted=fitted)

    def open(
        self, X: Any, arguments: Mapping[str, Any], *, every_row: bool | None = None
    ) -> Source:
        """New rows, with their columns matched to the model's features.

        ``every_row`` keeps those that a fit takes for blank lines: by default, unless y is wanted.
        """
        fitted, schema = self.fitted, self.fitted.schema
        if self.keeps_missing and schema.filling is None:
            raise ValueError(NOT_FITTED_WITH_INDICATORS)
        table = open_input(read_as_fitted(X, fitted, arguments.get("y"), self.allow_unseen))
        if "y" not in arguments if every_row is None else every_row:
            table = table.with_every_row()
        arguments = {
            **arguments,
            **self._offset(table, arguments.get("offset"), arguments.get("exposure")),
        }
        named, vectors = split_arguments(table, arguments)
        if fitted.effects is not None:
            if not table.is_table:
                raise TypeError("The model has absorbed factors, so X must be a table.")
            absorbed = roles_of(factor.spec for factor in fitted.effects.factors)
            _require(list(absorbed.values()), table)
            named |= absorbed
        has_labels = "y" in arguments and fitted.schema.classes is not None
        roles = Roles((), frozenset(), named, has_labels, self.drop_missing, loss=fitted.loss)
        roles = replace(roles, keeps_missing=self.keeps_missing)
        if fitted.formula is not None:
            plan = _plan_for(table, fitted.formula, wants_target=arguments.get("y", "") is None)
            return Source(table, replace(roles, features=plan.features, formula=plan), vectors)
        columns = self._match_columns(table, set(named.values()))
        renamed = dict(zip(schema.features, columns, strict=True)) if schema.factors else {}
        factors = frozenset(renamed[name] for name in schema.factors)
        return Source(table, replace(roles, features=columns, factors=factors), vectors)

    def _offset(self, table: Input, offset: Any, exposure: Any) -> dict[str, Any]:
        for column, given, role in (offset, "offset", "exposure"), (exposure, "exposure", "offset"):
            if isinstance(column, str) and column == self.fitted.named.get(role):
                warn(
                    f"Column {quoted(column)} is given as the {given}, but was the fit's {role}. "
                    f"An offset is the logarithm of an exposure. Did you mean {role}=?",
                    PredictionWarning,
                )
        if exposure is not None:
            if offset is not None:
                raise ValueError("Give offset= or exposure=, not both.")
            check_exposure(self.fitted.loss)
            return {}
        if offset is not None and self.fitted.n_outputs > 1:
            raise ValueError("A multinomial model takes no offset.")
        if offset is not None or not self.fitted.has_offset:
            return {"offset": offset}
        role = "exposure" if "exposure" in self.fitted.named else "offset"
        column = self.fitted.named.get(role)
        if column is not None and table.is_table and column in table.columns:
            return {role: column}
        where = "" if column is None else f", and X has no column {quoted(column)}"
        if role == "exposure":
            raise ValueError(
                f"The model was fitted with an exposure{where}. Pass exposure= (ones, for rates), "
                "or name its column with --exposure."
            )
        raise ValueError(
            f"The model was fitted with an offset{where}. Pass offset= (zeros, to leave it out), "
            "or exposure= if that is what the fit was given."
        )

    def _match_columns(self, table: Input, taken: set[str]) -> tuple[str, ...]:
        schema = self.fitted.schema
        were_named = schema.has_names or self.fitted.numbering is not None
        if (were_named and table.has_names) or table.numbering is not None:
            _require(schema.features, table)
            return schema.features
        columns = tuple(n for n in table.columns if n not in taken) if taken else table.columns
        if table.is_table and set(columns) >= set(schema.features) and table.has_names:
            return schema.features
        if len(columns) != len(schema.features):
            raise ValueError(
                f"X has {len(columns)} features, but {self.owner} is expecting "
                f"{len(schema.features)} features as input."
            )
        if table.is_table and set(columns) == set(schema.features):
            return schema.features
        if table.has_names:
            warn(
                f"X has feature names, but {self.owner} was fitted without feature names. Its "
                f"columns {listed(columns)} are matched by position."
            )
        if schema.has_names:
            warn(
                f"X does not have valid feature names, but {self.owner} was fitted with feature "
                "names. Its columns are matched by position."
            )
        return columns

    def linear(self, batch: Batch) -> Array:
        """``X coef`` and any effects, without the offset. NaN where there is no prediction."""
        design = self.fitted.schema.design(batch, allow_unseen=self.allow_unseen)
        rows = Shard(design, np.empty(len(batch)))
        coef = self.fitted.coef
        parts = [block.predictor(coef) for block in rows.blocks()]
        eta = np.concatenate(parts) if parts else np.empty((0, *coef.shape[1:]))
        if self.fitted.effects is not None:
            eta += self.fitted.effects.of_rows(batch, allow_unseen=self.allow_unseen)
        if self._alias_probes is not None:
            eta[self.has_no_prediction(batch)] = np.nan
        return eta

    def has_dropped_level(self, batch: Batch) -> Array:
        """A mask of the rows that get no prediction, because the fit dropped their level."""
        if self.fitted.effects is None or not self._gives_gaps:
            return np.zeros(len(batch), dtype=bool)
        return np.asarray(np.isnan(self.fitted.effects.of_rows(batch, allow_unseen=False)))

    @property
    def _gives_gaps(self) -> bool:
        effects = self.fitted.effects
        return effects is not None and not self.allow_unseen and effects.has_dropped_levels

    @property
    def _may_be_undetermined(self) -> bool:
        return self.fitted.estimates.probes is not None or self._gives_gaps

    @property
    def _alias_probes(self) -> Array | None:
        fitted = self.fitted
        return None if self.keeps_arbitrary or fitted.is_assigned else fitted.estimates.alias_probes

    def undetermined(self, batch: Batch) -> Array:
        """A mask of the rows whose predictions the fit does not determine."""
        is_moved = self._moved(batch, self.fitted.estimates.probes)
        return np.asarray(is_moved | self.has_dropped_level(batch))

    def has_no_prediction(self, batch: Batch) -> Array:
        is_moved, effects = self._moved(batch, self._alias_probes), self.fitted.effects
        if effects is not None and self.allow_unseen and is_moved.any():
            is_moved &= (effects.positions(batch) >= 0).all(axis=0)  # others were to get no effect
        return np.asarray(is_moved | self.has_dropped_level(batch))

    def _moved(self, batch: Batch, probes: Array | None) -> Array:
        if probes is None or not len(batch):
            return np.zeros(len(batch), dtype=bool)
        design = self.fitted.schema.design(batch, allow_unseen=self.allow_unseen)
        blocks = Shard(design, np.empty(len(batch))).blocks()
        if (effects := self.fitted.effects) is not None:
            changes = np.concatenate([block.predictor(probes[:, 0]) for block in blocks])
            return np.asarray(np.abs(changes + effects.probed(batch)) > 1.0)
        return np.concatenate([undetermined_rows(block.design, probes) for block in blocks])

    def warn_of_undetermined(self, n_rows: int | None) -> None:
        if n_rows != 0 and self._may_be_undetermined:
            are_missing = self._alias_probes is not None
            message = diagnoses.undetermined_predictions(self.fitted, n_rows, are_missing)
            warn(message, PredictionWarning)

    def warn_of_left_out(self, subject: str, n_rows: int) -> None:
        causes = [
            'of absorbed levels that the fit dropped. Pass handle_unknown="baseline" '
            "(--handle-unknown baseline) to give those levels no effect instead" * self._gives_gaps,
            "whose predictions the fit does not determine" * (self._alias_probes is not None),
        ]
        if n_rows:
            rows = counted(n_rows, "row")
            cause = ", or ".join(filter(None, causes[::-1]))
            warn(f"{subject} leaves out {rows} {cause}.", PredictionWarning)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.fitted.coef.shape[1:]

    def predict(self, batch: Batch) -> Array:
        if self.on_undetermined is not None and self._may_be_undetermined:
            self.on_undetermined(int(self.undetermined(batch).sum()))
        eta = self.linear(batch)
        return eta + batch.vectors["offset"] if "offset" in batch.vectors else eta

    def apply(
        self, X: Any, offset: Any, finish: Callable[[Array], Array], exposure: Any = None
    ) -> Any:
        """``finish(eta)`` for every row of X, with NaN for ``eta`` where a row is incomplete."""
        source = self.open(X, {"offset": offset, "exposure": exposure})
        # An incomplete row may change the type of the result, as it does for labels.
        has_gaps = self.drop_missing or self._gives_gaps
        eta = np.full((1, *self.row_shape), np.nan if has_gaps else 0.0)
        return self.for_each_row(source, predict_chunk, finish, lambda: finish(eta))

    def for_each_row(
        self,
        source: Source,
        function: Callable[..., Array],
        argument: Any,
        example: Callable[[], Array],
    ) -> Any:
        """``function(chunk, roles, predictor, argument)``, end to end, and lazy where the rows are.

        ``example`` gives one row of a lazy result, for its shape and type.
        """
        warn_of_unknown_order(source.table.reorderings())
        meter = Meter()
        runner = reader_for(source, meter)
        chunks, lengths = pair(source, runner)
        counts: list[int] = []
        predictor = self if source.is_lazy else replace(self, on_undetermined=counts.append)
        task = Task(function, source.roles, predictor, argument)
        with single_blas_thread():
            pieces = [runner.defer(task, chunk) for chunk in chunks]
        self.warn_of_undetermined(None if source.is_lazy else sum(counts))
        return end_to_end(source, runner, meter, pieces, lengths, example)


def end_to_end(
    source: Source,
    runner: Runner,
    meter: Meter,
    pieces: Sequence[Any],
    lengths: Sequence[int] | None,
    example: Callable[[], Array],
) -> Any:
    """The results for X's pieces as one array. How large a query is does not decide its type."""
    if not source.is_lazy:
        return pieces[0]
    if not source.table.is_query:
        return concatenate_lazily(pieces, lengths, example())
    with meter:
        return np.concatenate(runner.compute(pieces))


def fitted_weights(fitted: Fitted, X: Any, *, allow_equal: bool = False) -> str | None:
    """The fit's column of weights, for rows that are given none."""
    if fitted.has_unnamed_weights and not allow_equal:
        raise ValueError(NEEDS_WEIGHTS)
    if (column := fitted.named.get("sample_weight")) is None or column in open_input(X).columns:
        return column
    if allow_equal:
        return None
    if is_call(column):  # such weights undo a sampling, which other rows may not have had
        cause = f"{quoted(column)}, which is applied to no other rows"
    else:
        cause = f"column {quoted(column)}, which X lacks"
    warn(
        f"The fit was weighted by {cause}, so these rows count equally. Pass sample_weight= "
        "(--weights) to weight them."
    )
    return None


def _require(columns: Sequence[str], table: Input) -> None:
    present = set(table.columns)
    if absent := [name for name in columns if name not in present]:
        raise ValueError(f"X lacks columns that the model was fitted on: {listed(absent)}.")


def _plan_for(table: Input, plan: FormulaPlan, wants_target: bool) -> FormulaPlan:
    if not table.is_table:
        raise TypeError("The model has a formula, so X must be a table, not an array.")
    plan = plan if wants_target else replace(plan, response=None)
    _require(plan.columns, table)
    return plan


def predict_chunk(
    chunk: Chunk, roles: Roles, predictor: Predictor, finish: Callable[[Array], Array]
) -> Array:
    batch = clean(chunk, roles)
    eta = predictor.predict(batch)
    if batch.complete is not None:
        complete, eta = eta, np.full((len(batch.complete), *eta.shape[1:]), np.nan)
        eta[batch.complete] = complete
    return finish(eta)


@dataclass(frozen=True)
class _WithErrors(Predictor):
    """Gives each row's linear predictor, and the centre and the margin of its interval."""

    level: float = 0.95

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (3,)

    def predict(self, batch: Batch) -> Array:
        design = self.fitted.schema.design(batch, allow_unseen=self.allow_unseen)
        runs = Shard(design, np.empty(len(batch))).runs(_ROWS_AT_ONCE)
        tested = replace(self, fitted=self.fitted.tested, on_undetermined=None)
        margins = np.concatenate([np.empty(0), *(tested._margins(run.design) for run in runs)])
        margins[tested.undetermined(batch) | bool(self.fitted.why_untested)] = np.nan
        eta = super().predict(batch)
        centre = eta if tested.fitted is self.fitted else Predictor.predict(tested, batch)
        return np.column_stack([eta, centre, margins])

    def _margins(self, design: Design) -> Array:
        fitted, estimates = self.fitted, self.fitted.estimates
        errors = errors_of_mixtures(estimates, design.matvec)
        if estimates.df is None or not fitted.has_default_errors:
            # A row mixes the terms, so under CR2 it gets the fewest that any has.
            fewest = degrees_of_freedom(fitted, np.ones((1, design.n_terms)))
            return np.asarray(errors * critical_value(self.level, fewest))
        df = degrees_of_freedom(fitted, design.columns(np.arange(design.n_terms)))
        assert df is not None
        # Student's quantile is slow, and changes little with the third digit of df.
        distinct, codes = np.unique(np.round(np.log(df), 3), return_inverse=True)
        return np.asarray(errors * critical_value(self.level, np.exp(distinct))[codes])


def why_no_errors(fitted: Fitted) -> str | None:
    """Why a mixture of all the coefficients has no error, if it has none."""
    if fitted.cov_type is None:
        return no_covariance(fitted)
    if fitted.is_exact and fitted.estimates.unseen is not None:
        return why_unseen(fitted)
    if fitted.estimates.has_error is not None:
        return "They need the errors of all terms, and only those in errors_for have any."
    return None


def with_intervals(predictor: Predictor, level: float, purpose: str) -> tuple[Predictor, Task]:
    """A predictor, and the step that turns its rows into a mean and the ends of its interval."""
    fitted = predictor.fitted
    features = {
        "no errors": fitted.cov_type is None,
        "mean_interval": True,
        "absorb": fitted.effects,
        "multinomial": fitted.n_outputs > 1,
        "ordinal": fitted.schema.is_ordered,
        "wide": fitted.estimates.has_error is not None,
    }
    refuse_conflicts(features, task=purpose, cause=no_covariance(fitted))
    critical_value(level)  # refuses a bad level before the rows are read
    if fitted.why_untested:
        warn(f"These means have no intervals. {fitted.why_untested}", StandardErrorWarning)
    elif withheld := withheld_errors(fitted):
        warn(f"Some means may have no interval. {withheld}", StandardErrorWarning)
    if thin := term_names(predictor.fitted.schema, thin_coefficients(predictor.fitted)):
        warn(
            f"The intervals of rows that depend on {listed(thin)} are too narrow, because those "
            "terms rest on too few rows or clusters. The summary has the remedy.",
            StandardErrorWarning,
        )
    return _WithErrors(**vars(predictor), level=level), Task(_interval, fitted.loss)


def mean_interval(predictor: Predictor, X: Any, offset: Any, exposure: Any, level: float) -> Any:
    predictor, finish = with_intervals(predictor, level, "mean_interval")
    columns = predictor.apply(X, offset, finish, exposure)
    if isinstance(columns, np.ndarray):
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame(columns, index=index, columns=_COLUMNS)
    return as_lazy_frame(columns, _COLUMNS)


def _interval(rows: Array, loss: Loss) -> Array:
    eta, centre, margin = rows.T
    with np.errstate(over="ignore"):
        ends = loss.mean(centre - margin), loss.mean(centre + margin)
    return np.column_stack([loss.mean(eta), np.minimum(*ends), np.maximum(*ends)])


def interval_of_mean(loss: Loss, mean: Array, margin: Array) -> tuple[Array, Array]:
    """The interval whose margin on the link's scale is this one, by the delta method."""
    family = family_of(loss)
    link = LOGIT if family.has_output_per_class or is_ordinal(loss) else family.link
    if link.closed_form is None or link.name == "identity":
        return mean - margin, mean + margin
    with np.errstate(all="ignore"):
        eta = link.function(mean)
        # A mean at the end of its range has no such scale.
        spread = np.where(np.isfinite(eta), margin / link.derivatives(eta)[0], np.nan)
        return link.inverse(eta - spread), link.inverse(eta + spread)
