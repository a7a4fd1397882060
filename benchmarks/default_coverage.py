"""How often default intervals cover, and default tests reject, beside statsmodels and pyfixest.

Usage: python -m benchmarks.default_coverage [--replicates N] [--peer-replicates N] [--only REGEX]

It prints the two tables of docs/benchmarks.md. The designs are in tests/designs.py. A peer gets the
same formula, weights and clusters, and no other option. It has no penalty, and statsmodels has
dummies in place of absorbed factors. A dash marks a model that it does not offer.
"""

import argparse
import re
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing import Pool
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from tests.designs import INTERVALS, TESTS, Case, cases

Answer = tuple[float, float] | None
# statsmodels takes seconds for each fit beyond this.
MOST_DUMMIES = 250


def by_statsmodels(case: Case) -> Answer:
    import statsmodels.api as sm
    import statsmodels.formula.api as smf

    table, (formula, _, absorbed) = case.table, case.formula.partition(" | ")
    factors = absorbed.split(" + ") if absorbed else []
    if "^" in absorbed or sum(table[name].nunique() for name in factors) > MOST_DUMMIES:
        return None
    formula += "".join(f" + C({name})" for name in factors)
    options: dict[str, Any] = {}
    if (clusters := case.roles.get("clusters")) is not None:
        options = {"cov_type": "cluster", "cov_kwds": {"groups": table[clusters].to_numpy()}}
    weights = table.get(case.roles.get("sample_weight"))
    links, kinds = sm.families.links, sm.families
    families = {
        "binomial": kinds.Binomial(),
        "probit": kinds.Binomial(links.Probit()),
        "cloglog": kinds.Binomial(links.CLogLog()),
        "poisson": kinds.Poisson(),
        "gamma": kinds.Gamma(links.Log()),
        "Tweedie": kinds.Tweedie(var_power=1.5),
    }
    name = case.family if isinstance(case.family, str) else type(case.family).__name__
    if name == "gaussian":
        fit = smf.wls(formula, table, weights=1.0 if weights is None else weights).fit(**options)
    elif name == "huber":
        fit = smf.rlm(formula, table).fit()
    elif name == "NegativeBinomial":
        fit = smf.negativebinomial(formula, table).fit(disp=0)
    elif name == "multinomial":
        return tuple(smf.mnlogit(formula, table).fit(disp=0).conf_int().loc[("1", "x")])
    else:
        exposure = table.get(case.roles.get("exposure"))
        model = smf.glm(
            formula, table, family=families[name], var_weights=weights, exposure=exposure
        )
        fit = model.fit(**options)
    if case.at is not None:
        return tuple(fit.get_prediction(case.at).conf_int()[0])
    if isinstance(case.term, list):
        return (float(fit.wald_test(_selection(case, fit.params.index), scalar=True).pvalue),) * 2
    return tuple(fit.conf_int().loc[_peer_name(case.term)])


def by_pyfixest(case: Case) -> Answer:
    import pyfixest as pf

    fits: dict[Any, Callable[..., Any]] = {
        "gaussian": pf.feols,
        "poisson": pf.fepois,
        "binomial": partial(pf.feglm, family="logit"),
        "probit": partial(pf.feglm, family="probit"),
    }
    weights, clusters = case.roles.get("sample_weight"), case.roles.get("clusters")
    is_offered = case.at is None and not (weights and case.family == "binomial")
    if not (isinstance(case.family, str) and case.family in fits and is_offered):
        return None
    table, options = case.table, {"weights": weights} if weights else {}
    if clusters is not None:
        options["vcov"] = {"CRV1": clusters if isinstance(clusters, str) else "+".join(clusters)}
    if (exposure := case.roles.get("exposure")) is not None:
        table, options["offset"] = table.assign(offset=np.log(table[exposure])), "offset"
    fit = fits[case.family](case.formula, table, **options)
    if isinstance(case.term, list):
        return (float(fit.wald_test(_selection(case, fit.coef().index))["pvalue"]),) * 2
    return tuple(fit.confint().loc[_peer_name(case.term)])


def _peer_name(term: str) -> str:
    return term.replace("[", "[T.")


def _selection(case: Case, names: Any) -> np.ndarray:
    return np.eye(len(names))[[name.partition("[")[0] in case.term for name in names]]


def measured(name: str, answer: Callable[[Case], Answer], n_replicates: int) -> list[str]:
    """Coverage, or a test's rejections, among the answers; the median width; and the missing."""
    rows = []
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        for case in cases((INTERVALS | TESTS)[name], n_replicates):
            if (ends := answer(case)) is None:
                return ["-", "-", "-"]
            rows.append((*ends, case.truth))
    lower, upper, truth = np.array(rows)[np.isfinite(rows).all(axis=1)].T
    missing = f"{100 * (1 - len(truth) / n_replicates):.3g}"
    if not len(truth):
        return ["none", "", missing]
    hits = lower < 0.05 if name in TESTS else (lower <= truth) & (truth <= upper)
    return [f"{100 * hits.mean():.1f}", f"{np.median(upper - lower):.3g}", missing]


def row_of(name: str, n_replicates: int, n_of_peers: int) -> str:
    share, width, missing = measured(name, Case.answer, n_replicates)
    cells = [name, share, missing] if name in TESTS else [name, share, width, missing]
    for peer in (by_statsmodels, by_pyfixest) if n_of_peers else ():
        share, width, _ = measured(name, peer, n_of_peers)
        cells.append(share if name in TESTS or width in ("-", "") else f"{share} ({width})")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=400)
    parser.add_argument("--peer-replicates", type=int, default=100)
    parser.add_argument("--only", default="")
    parser.add_argument("--processes", type=int, default=2)
    flags = parser.parse_args()
    row = partial(row_of, n_replicates=flags.replicates, n_of_peers=flags.peer_replicates)
    peers = ["statsmodels", "pyfixest"] * bool(flags.peer_replicates)
    for designs, headings in (
        (INTERVALS, ["Design", "Covers, %", "Width", "None, %", *peers]),
        (TESTS, ["True hypothesis", "Rejects, %", "None, %", *peers]),
    ):
        print(f"\n| {' | '.join(headings)} |\n| --- |{' ---: |' * (len(headings) - 1)}")
        with Pool(flags.processes) as pool:
            for line in pool.imap(row, [name for name in designs if re.search(flags.only, name)]):
                print(line, flush=True)


if __name__ == "__main__":
    main()
