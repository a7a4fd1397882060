"""A fitted model as JSON."""

from __future__ import annotations

from typing import Any

from parerm._inference.fitted import Fitted
from parerm._storage.coding import read_schema, write_schema
from parerm._storage.estimates import read_estimates, read_report, write_estimates, write_report
from parerm._storage.losses import read_loss, write_loss
from parerm._storage.node import Node
from parerm.losses import Loss

SECTIONS = ("loss", "fit", "report", "coding", "estimates")
_ROLES = ("y", "sample_weight", "offset")


def write_fitted(fitted: Fitted) -> dict[str, Any]:
    return {
        "loss": write_loss(fitted.loss),
        "fit": {
            "alpha": fitted.alpha,
            "intercept": fitted.fit_intercept,
            "cov_type": fitted.cov_type,
            "columns": dict(fitted.named),
            "has_offset": fitted.has_offset,
        },
        "report": write_report(fitted.report),
        "coding": write_schema(fitted.schema),
        "estimates": write_estimates(fitted.estimates),
    }


def read_fitted(sections: dict[str, Node], family: Loss | None) -> Fitted:
    fit = sections["fit"].fields("alpha", "intercept", "cov_type", "columns", "has_offset")
    loss, schema = read_loss(sections["loss"], family), read_schema(sections["coding"])
    has_classes = schema.classes is not None
    sections["coding"].require(
        has_classes == loss._takes_labels and len(schema.classes or "ab") == 2,
        "a coding whose classes suit the loss",
    )
    estimates = read_estimates(sections["estimates"], schema.n_terms)
    has_covariance = estimates.covariance_root is not None
    fit["cov_type"].require(fit["cov_type"].is_null != has_covariance, "null just if the root is")
    fit["alpha"].require(fit["alpha"].finite() >= 0, "0 or more")
    named = {role: column.text() for role, column in fit["columns"].entries().items()}
    fit["columns"].require(set(named) <= set(_ROLES), f"columns for {', '.join(_ROLES)}")
    fit["has_offset"].require(fit["has_offset"].flag() or "offset" not in named, "true")
    return Fitted(
        schema=schema,
        loss=loss,
        estimates=estimates,
        report=read_report(sections["report"]),
        alpha=fit["alpha"].finite(),
        fit_intercept=fit["intercept"].flag(),
        cov_type=fit["cov_type"].text() if has_covariance else None,
        named=named,
        has_offset=fit["has_offset"].flag(),
    )
