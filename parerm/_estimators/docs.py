"""The part of the docstring that all estimators share."""

from __future__ import annotations

from typing import TypeVar

T = TypeVar("T", bound=type)

_SHARED = """method : {"refine", "average", "admm"}, default="refine"
        "refine" reaches the pooled fit to within ``tol``. "average" gives the weighted mean of
        the shards' own minimisers, and nothing else. "admm" is consensus ADMM, to ``tol``.
    n_shards : int, optional
        The number of shards, at most one for each row. By default, one for each partition of
        lazy input, or a number that depends on the shape of input in memory.
    shuffle : bool or "auto", default="auto"
        Deal rows to shards at random; "auto" does so only to average rows in memory.
    admm_rho : float or "auto", default="auto"
        A number gives textbook ADMM, with this weight on the squared gap to the consensus.
    tol : float, default=0.01
        The distance from the pooled fit to reach, in standard errors.
    max_iter : int, default=100
        The limit on global updates.
    cov_type : {"auto", "HC0", "HC1", "HC2", "HC3", "cluster", "model"} or None, default="auto"
        The covariance; None saves its cost. "auto" is "cluster" if the fit is given clusters,
        None under L1 or above 4,096 terms, and otherwise "HC0".
    fit_intercept : bool, default=True
        The intercept is never penalised.
    random_state : int, generator or None, default=0
        Seeds the shuffle and the pilot sample.
    progress : bool, default=False
        Show a progress bar on standard error.
    cache : bool or "auto", default="auto"
        Hold the shards in memory, or read them again in every round and take a route with few
        rounds. "auto" holds them if they fit in 40% of the workers' or this machine's memory.
    weight_type : {"sampling", "frequency"}, default="sampling"
        A frequency weight counts its row that many times. The two differ in their errors only.
    missing : {"raise", "drop"}, default="raise"
        "drop" leaves incomplete rows out of a fit, and predicts a missing value for them.
    formula : str, optional
        The target and the terms, as in ``"I(delay > 15) ~ C(month) + carrier * log(distance)"``.
    categorical : list of str or int, optional
        Columns to treat as factors, besides those of text and categories.
    reference : dict, optional
        The baseline level of a factor, by column. By default, its first level.
    drop_first : bool or "auto", default="auto"
        Whether the baseline goes without a term; "auto" means only without a penalty.
    handle_unknown : {"error", "baseline"}, default="error"
        "baseline" gives a level that the fit did not see no effect in predictions.

    Attributes
    ----------
    coef_ : ndarray
        A coefficient for each term but the intercept, in the order of ``coef_table``.
    intercept_ : float or ndarray
    covariance_ : DataFrame of shape (n_terms, n_terms)
    report_ : Report
        The rows used, the cost, the distance from the pooled fit, and whether it converged.
    n_iter_ : int or ndarray
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
    classes_ : ndarray
        The labels, if the target has labels. Of two, the second is the positive one."""


def with_shared_docs(estimator: T) -> T:
    estimator.__doc__ = (estimator.__doc__ or "").replace("{shared}", _SHARED)
    return estimator
