"""What the summary of a count model says of its dispersion."""

from parerm._inference.fitted import Fitted


def facts(fitted: Fitted) -> list[tuple[str, str]]:
    report, parts = fitted.report, []
    if (estimate := report.estimated_dispersion) is not None:
        error = report.dispersion_std_error
        parts.append(
            f"estimated at {estimate:.6g}"
            + ("" if error is None else f" (standard error {error:.4g})")
            + ("" if estimate else ", so the fit is Poisson's")
        )
    if report.pearson_dispersion is not None:
        parts.append(f"Pearson's {report.pearson_dispersion:,.4g} (1 if the variance is right)")
    return [("Dispersion", "; ".join(parts))] if parts else []


def overdispersion(fitted: Fitted) -> str | None:
    pearson = fitted.report.pearson_dispersion or 1.0
    # Chance alone moves it by about the root of 2 over the rows.
    if fitted.cov_type != "model" or pearson < 1.2 + 4.0 * fitted.report.n_rows**-0.5:
        return None
    return (
        f"The counts are over-dispersed, so model-based errors are about {pearson**0.5:.2g} times "
        'too small. Use a sandwich (cov_type="HC0"), which allows for that.'
    )
