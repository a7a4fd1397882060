"""A fitted model as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from parerm._data.schema import Schema
from parerm._estimators.settings import COV_TYPES
from parerm._files.libsvm import MAX_FEATURES, Numbering
from parerm._inference.fitted import Fitted
from parerm._storage import estimates
from parerm._storage.coding import read_schema, write_schema
from parerm._storage.losses import read_loss, write_loss
from parerm._storage.node import Node
from parerm.losses import Loss
from parerm.losses._family import family_of

SECTIONS = ("loss", "fit", "report", "coding", "estimates", "cross_validation")
_FIT_KEYS = (
    *("alpha", "l1_ratio", "intercept", "cov_type"),
    *("columns", "has_offset", "frequency_weights", "libsvm", "na_values"),
)
_ROLES = ("y", "sample_weight", "offset", "exposure", "clusters")


def write_fitted(fitted: Fitted) -> dict[str, Any]:
    selection = fitted.selection
    return {
        "loss": write_loss(fitted.loss),
        "fit": {
            "alpha": float(fitted.alpha),
            "l1_ratio": fitted.l1_ratio,
            "intercept": fitted.fit_intercept,
            "cov_type": fitted.cov_type,
            "columns": dict(fitted.named),
            "has_offset": fitted.has_offset,
            "frequency_weights": fitted.is_frequency,
            "libsvm": None if fitted.numbering is None else asdict(fitted.numbering),
            "na_values": list(fitted.na_values),
        },
        "report": estimates.write_report(fitted.report),
        "coding": write_schema(fitted.schema),
        "estimates": estimates.write_estimates(fitted.estimates),
        "cross_validation": None if selection is None else estimates.write_selection(selection),
    }


def read_fitted(sections: dict[str, Node], family: Loss | None) -> Fitted:
    fit, selection = sections["fit"].fields(*_FIT_KEYS), sections["cross_validation"]
    loss, schema = read_loss(sections["loss"], family), read_schema(sections["coding"])
    size = schema.n_terms * _count_outputs(sections["coding"], schema, loss)
    found = estimates.read_estimates(sections["estimates"], size)
    cov_types = [None] if found.covariance_root is None else [t for t in COV_TYPES[1:] if t]
    fit["alpha"].require(fit["alpha"].finite() >= 0, "0 or more")
    fit["l1_ratio"].require(0 <= fit["l1_ratio"].real() <= 1, "from 0 to 1")
    named = {role: column.text() for role, column in fit["columns"].entries().items()}
    fit["columns"].require(set(named) <= set(_ROLES), f"columns for {', '.join(_ROLES)}")
    names_offset = bool(named.keys() & {"offset", "exposure"})
    fit["has_offset"].require(fit["has_offset"].flag() or not names_offset, "true")
    return Fitted(
        schema=schema,
        loss=loss,
        estimates=found,
        report=estimates.read_report(sections["report"]),
        alpha=fit["alpha"].real(),
        fit_intercept=fit["intercept"].flag(),
        cov_type=fit["cov_type"].one_of(cov_types),
        named=named,
        has_offset=fit["has_offset"].flag(),
        l1_ratio=fit["l1_ratio"].real(),
        is_frequency=fit["frequency_weights"].flag(),
        selection=None if selection.is_null else estimates.read_selection(selection),
        numbering=None if fit["libsvm"].is_null else _read_numbering(fit["libsvm"]),
        na_values=tuple(item.text() for item in fit["na_values"].items()),
    )


def _count_outputs(node: Node, schema: Schema, loss: Loss) -> int:
    n_classes = len(schema.classes or ())
    if family_of(loss).has_output_per_class:
        node.require(n_classes, "a coding with classes")
        return n_classes
    # A binomial target may hold proportions, and then has no classes.
    node.require(
        n_classes in (0, 2 * family_of(loss).takes_labels), "a coding whose classes suit the loss"
    )
    return 1


def _read_numbering(node: Node) -> Numbering:
    parts = node.fields("n_features", "zero_based")
    parts["n_features"].require(parts["n_features"].count() <= MAX_FEATURES, "a smaller count")
    return Numbering(parts["n_features"].count(), parts["zero_based"].flag())
