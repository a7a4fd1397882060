"""A site's sums."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from parerm._atomic import replacing
from parerm._data.formula_schema import FormulaSchema
from parerm._data.schema import Schema
from parerm._data.source import Source
from parerm._data.uniting import AT_ONE_MODEL, with_every_level
from parerm._engine.meter import metered
from parerm._engine.threads import single_blas_thread
from parerm._files import FileTable
from parerm._files.seen import SECRET_FILTER
from parerm._fitting import refusals
from parerm._fitting.modelling import objective_of
from parerm._fitting.new_files import files_read
from parerm._fitting.opening import Call, open_like, open_source
from parerm._fitting.settings import Settings
from parerm._formula.variables import columns_of
from parerm._pooling import disclosure, pooling
from parerm._results.fitted import Fitted, SharedPoint, SiteSums
from parerm._solvers.problem import Problem
from parerm._solvers.refine import fit_ridged
from parerm._solvers.sufficient import SufficientStatistics
from parerm._storage import records
from parerm._storage.file import write_share
from parerm._text import counted, listed


@dataclass(frozen=True, repr=False, eq=False)
class Share:
    """A site's sums, from an estimator's ``share``, for ``parerm.combine``. It holds no rows."""

    _estimator: records.Estimator
    _sums: SiteSums

    @property
    def n_rows(self) -> int:
        return self._sums.sufficient.moments.n_rows

    @property
    def round(self) -> int:
        """1 at the site's own fit, and else one more than that of the model given as ``at``."""
        return 1 if self._sums.shared_point is None else self._sums.shared_point.round

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. An existing file is replaced only once the new one is whole."""
        with replacing(path) as file:
            write_share(self._estimator, self._sums, file)

    def __repr__(self) -> str:
        terms = counted(self._sums.schema.n_terms, "term")
        return f"<Share of {counted(self.n_rows, 'row')} and {terms}, round {self.round}>"


def site_sums(
    settings: Settings, call: Call, at: Fitted | None, min_count: int, min_rows_per_term: float
) -> SiteSums:
    refusals.check_features_agree(settings, refusals.given_roles(call.arguments), task="share")
    settings = replace(settings, earlier=None)
    with single_blas_thread(), metered(settings.progress, "share") as meter:
        if settings.min_frequency and at is None:
            raise ValueError(
                "There is no share under min_frequency without a model that lists the levels, "
                f"because each site would find other levels rare. {AT_ONE_MODEL}"
            )
        source, coding = open_like(at, settings, call) if at else open_source(settings, call)
        named = _named_columns(settings, source, call, at)
        decided: list[Schema] = []

        def recoded(schema: Schema) -> Schema:
            disclosure.refuse_identifiers(schema, named | coding.asked_factors)
            decided.append(schema)
            return with_every_level(schema)

        coding = replace(coding, is_partial=True, recoded=recoded)
        dataset, moments, peaks = pooling.load_rows(settings, source, coding, meter)
        schema, full, engine = decided[-1], dataset.schema, dataset.engine
        if at is None:
            _refuse_own_constants(schema)
        tallies = disclosure.count_values(engine, full, min_count)
        present = set(compress(full.terms, tallies.is_present)) & {*schema.terms}
        n_terms = (len(present - {full.terms[0]}) + settings.fit_intercept) * max(
            moments.target.mean.size - 1, 1
        )
        disclosure.refuse_small_groups(engine, full, moments, tallies, min_count)
        disclosure.refuse_many_terms(tallies, n_terms, min_rows_per_term)
        # Means, unlike a fit's usual centres, give the same share for any order of the rows.
        can_centre = (moments.is_dense | (moments.typical != 0)) & settings.fit_intercept
        centre = np.where(can_centre, moments.terms.mean, 0.0)
        # The penalty only chooses the point, and its factors may name levels that are not here.
        objective = objective_of(replace(settings, penalty_factor={}), full, moments, centre)
        problem = Problem.pooled(objective, engine)
        if at is None:
            refusals.check_moments(moments, source, schema)
            try:
                refusals.check_start(objective, source)
            except ValueError as error:
                raise ValueError(f"{error} {AT_ONE_MODEL}") from None
            # Any point near the site's minimiser will do, and this one exists under separation too.
            theta, shared_point = fit_ridged(problem).point.theta, None
        else:
            shared_point = _shared_point(at)
            theta = shared_point.theta(full.terms, objective)
        sufficient = SufficientStatistics.of_rows(problem, theta)
    if not np.isfinite([sufficient.loss, sufficient.means.slope_square]).all():
        raise ValueError(
            "The loss of some rows overflows at the model given as at (--at). Look for extreme "
            "values, or for columns in other units than the other sites'."
        )
    return SiteSums(
        schema=schema,
        loss=objective.model.loss,
        sufficient=sufficient,
        shared_point=shared_point,
        n_dropped=dataset.census.n_dropped,
        missing_by_column=dict(dataset.census.missing_by_column),
        named=dict(source.roles.named),
        has_offset=source.has_offset,
        numbering=source.table.numbering,
        na_values=source.table.na_values,
        read_options=source.table.read_options,
        files=tuple(replace(f, where=f.where and SECRET_FILTER) for f in files_read(source)),
        has_weights=source.has("sample_weight"),
        binary=tuple(sorted(dataset.census.binary)),
        # As powers of 2, since an exact peak would give away an outlier's value.
        peaks=tuple(np.where(peaks > 0, np.ldexp(1.0, np.frexp(peaks)[1]), 0.0).tolist()),
    )


def _shared_point(at: Fitted) -> SharedPoint:
    coef, report = at.estimates.coef, at.report
    content = repr(at.schema.terms).encode() + coef.astype("<f8").tobytes()
    is_combined = report.method == "combine"
    return SharedPoint(
        hashlib.sha256(content).hexdigest()[:16],
        dict(zip(at.schema.terms, coef.reshape(-1, at.n_outputs).tolist(), strict=True)),
        report.rounds + 1 if is_combined else 1,
        report.n_rows if is_combined else None,
        at.running_sums.last_distance if at.running_sums else None,
    )


def _refuse_own_constants(schema: Schema) -> None:
    if schema.indicators:
        raise ValueError(
            f"Missing values of {listed(schema.indicators)} would get this site's mean, and so "
            f"mean something else at each site. {AT_ONE_MODEL}"
        )
    if isinstance(schema, FormulaSchema) and schema.constants:
        raise ValueError(
            f"{listed(schema.constants)} would take its centre, scale or range from this site's "
            "rows, and so mean something else at each site. Write those numbers into the formula, "
            "or have every site pass one site's fitted model as at= (--at)."
        )


def _named_columns(settings: Settings, source: Source, call: Call, at: Fitted | None) -> set[str]:
    """Those that the user chose, and that are no features merely by default."""
    named = set(call.listed)
    if isinstance(call.X, FileTable):
        named.update(call.X._chosen or ())
    if at is not None and at.report.method == "combine":  # as the first round's sites did
        named.update(at.schema.factors)
    if settings.formula is not None and (plan := source.roles.formula) is not None:
        written = columns_of([value for v in settings.formula.variables for value in v.inputs])
        named.update(n for n, v in plan.inputs("factor").items() if {*v.columns} <= {*written})
    return named
