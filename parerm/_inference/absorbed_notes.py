"""What to say of a fit with absorbed factors. Each note is None where it does not apply."""

import numpy as np

from parerm._inference.fitted import Fitted, term_names, unit_rows
from parerm._text import counted, listed, quoted
from parerm.losses._family import family_of

# With T rows a level, a logit's slopes are too large by about one part in T.
_FEWEST_ROWS_A_LEVEL = 20


def facts(fitted: Fitted) -> list[tuple[str, str]]:
    report = fitted.report
    if report.absorbed_levels is None:
        return []
    sizes = (f"{name} ({counted(n, 'level')})" for name, n in report.absorbed_levels.items())
    dropped = [counted(report.n_singletons, "singleton")] * (report.n_singletons > 0)
    if report.n_uninformative:
        alike = "of one class" if family_of(fitted.loss).takes_labels else "0"
        rows = counted(report.n_uninformative, "row")
        dropped.append(f"{rows} of levels whose targets are all {alike}")
    return [("Absorbed", ", ".join(sizes)), *[("Dropped", "; ".join(dropped))] * bool(dropped)]


def disconnected(fitted: Fitted) -> str | None:
    if not (groups := fitted.report.connected_groups):
        return None
    found = "; ".join(f"those of {pair} into {count:,}" for pair, count in groups.items())
    return (
        f"The levels fall into groups that share no rows: {found}. The slopes are sound, but "
        "effects can be compared only within a group."
    )


def diverging(fitted: Fitted) -> str | None:
    if fitted.effects is None or fitted.estimates.separated.any():
        return None
    if fitted.estimates.is_complete:
        return "Complete separation: the absorbed factors predict the target perfectly."
    if not (counts := fitted.effects.n_diverging):
        return None
    levels = " and ".join(f"{counted(n, 'level')} of {quoted(f)}" for f, n in counts.items())
    return (
        f"Separation: the absorbed factors together predict some rows perfectly, or all but so. "
        f"The effects of {levels} are arbitrary. The slopes are sound, but those rows are counted "
        "as if they informed them."
    )


def incidental_parameters(fitted: Fitted) -> str | None:
    report, estimates = fitted.report, fitted.estimates
    is_sound = ~estimates.undetermined[1:]
    if fitted.effects is None or fitted.effects.trials is None or not is_sound.any():
        return None
    per_level, in_errors = fitted.effects.trials / report.n_absorbed, 0.0
    if estimates.covariance_root is not None:
        errors = unit_rows(estimates.covariance_root[1:][is_sound])[1]
        sizes = np.abs(estimates.coef[1:][is_sound])
        in_errors = (
            np.divide(sizes, errors, np.zeros(len(sizes)), where=errors > 0).max() / per_level
        )
    if per_level >= _FEWEST_ROWS_A_LEVEL and in_errors < 1.0:
        return None
    return (
        f"With {per_level:,.1f} rows for each absorbed effect, a binomial model's slopes are "
        f"biased away from 0, by about {1 / per_level:.1%} or more, and more levels do not help "
        "(the incidental parameter problem). The intervals do not allow for that. Absorb coarser "
        'factors, or use the family "gaussian" or "poisson", which have no such bias.'
    )


def undetermined_predictions(fitted: Fitted, n_rows: int | None) -> str:
    assert fitted.effects is not None
    terms = term_names(fitted.schema, fitted.estimates.undetermined)
    causes = [
        "have a level that the fit dropped, and get no prediction"
        * fitted.effects.has_dropped_levels,
        "join levels of two connected groups" * bool(fitted.report.connected_groups),
        "depend on separated effects" * bool(fitted.effects.n_diverging),
        f"depend on aliased or separated terms ({listed(terms)})" * bool(terms),
    ]
    lead = (
        "The fit may not determine the predictions of some of these lazy rows: those that"
        if n_rows is None
        else f"The fit does not determine the predictions of {counted(n_rows, 'row')}, which"
    )
    return f"{lead} {', or '.join(filter(None, causes))}."
