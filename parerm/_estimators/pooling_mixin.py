"""The estimators' methods for rows that are never in one place."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Self

from parerm._checks import number, whole_number
from parerm._fitting.opening import Call
from parerm._fitting.settings import Settings
from parerm._pooling import pooling
from parerm._pooling.site_sums import Share, site_sums
from parerm._pooling.updating import add_rows
from parerm._results.fitted import Fitted
from parerm._storage import records
from parerm._storage.file import opened
from parerm._text import listed
from parerm.losses._family import family_of


class PoolingMixin:
    if TYPE_CHECKING:

        def _settings(self, **fixed: Any) -> Settings: ...
        def _fit(self, call: Call) -> Self: ...
        def _set_fitted(self, fitted: Fitted, n_iter: int) -> Self: ...
        def _record(self, n_iter: int) -> records.Estimator: ...
        @property
        def _model(self) -> Fitted: ...

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        classes: Any = None,
        offset: Any = None,
        exposure: Any = None,
        clusters: Any = None,
    ) -> Self:
        """Add rows to the fitted or loaded model, without its earlier rows, or else fit them.

        The errors count all rows, so give each row once. Least squares has the pooled fit's
        coefficients. Other models estimate their drift from it, as ``report_.distance``, and warn
        when that passes 0.1 standard errors. If the call fails, the model stays as it was.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            As in ``fit``. Columns that the model was given by name are used again. Factors may
            have new levels.
        classes : list, optional
            Not needed: the classes are those of the first rows. If given, they must be the same.
        clusters : None
            Refused, because clustered errors need all rows.

        Returns
        -------
        self

        Examples
        --------
        >>> from parerm import LinearRegression
        >>> model = LinearRegression().fit([[0.0], [1.0], [2.0]] * 9, [1.0, 3.5, 5.0] * 9)
        >>> model.partial_fit([[1.0], [2.0], [3.0]] * 9, [3.0, 5.5, 7.0] * 9).coef_.round(2)
        array([2.])
        >>> model.report_.n_rows
        54
        """
        roles = {"offset": offset, "exposure": exposure, "clusters": clusters}
        return self._add_rows(Call.of(X, y, sample_weight=sample_weight, **roles), classes)

    def _add_rows(self, call: Call, classes: Any = None) -> Self:
        settings, earlier = self._settings(), self._model if hasattr(self, "_fitted") else None
        if cause := pooling.obstacle(settings):
            raise ValueError(f"Rows cannot be added to this model, because {cause}.")
        if settings.varies_alpha and earlier is None:
            return self._fit(call)
        fitted, n_iter = add_rows(settings, earlier, call, type(self).__name__)
        known = fitted.schema.classes
        if classes is not None and known is not None and set(classes) != set(known):
            raise ValueError(
                f"classes has {listed(classes)}, but the model's first rows have {listed(known)}. "
                "They must hold every class."
            )
        return self._set_fitted(fitted, n_iter)

    def share(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        exposure: Any = None,
        clusters: Any = None,
        at: Any = None,
        min_count: int = 5,
        min_rows_per_term: float = 3.0,
    ) -> Share:
        """Sums over one site's rows, for ``parerm.combine``. The estimator is left as it is.

        A share holds no rows, but it is not private in any formal sense: it has the levels, the
        means, and sums of products of the columns.

        Parameters
        ----------
        X, y, sample_weight, offset, exposure
            As in ``fit``.
        clusters : None
            Refused, because clustered errors need all rows.
        at : fitted estimator or path, optional
            The last round's model, at which to take the sums. By default, the site's own fit.
        min_count : int, default=5
            Refuse if fewer rows have some level, class or value other than 0 in some term.
        min_rows_per_term : float, default=3
            Refuse if there are fewer rows for each term.

        Returns
        -------
        Share
            With ``save(path)``, ``n_rows`` and ``round``.
        """
        roles = {"offset": offset, "exposure": exposure, "clusters": clusters}
        limits = (
            whole_number("min_count", min_count, 0),
            number("min_rows_per_term", min_rows_per_term),
        )
        return self._share(Call.of(X, y, sample_weight=sample_weight, **roles), at, *limits)

    def _share(self, call: Call, at: Any, min_count: int, min_rows_per_term: float) -> Share:
        settings, record, model = self._settings(), self._record(0), None
        if isinstance(at, str | os.PathLike):
            own = None if family_of(settings.loss).is_built_in else settings.loss
            with opened(at, own) as (_, model):
                pass
        elif isinstance(at, PoolingMixin):
            model = at._model
        elif at is not None:
            raise TypeError(
                f"at must be a fitted model or its file's path, not a {type(at).__name__}."
            )
        return Share(record, site_sums(settings, call, model, min_count, min_rows_per_term))
