"""The coefficients, their covariance and the report as JSON."""

from __future__ import annotations

import base64
from dataclasses import fields
from typing import Any, get_args, get_type_hints

import numpy as np

from parerm._inference.fitted import Estimates, Selection
from parerm._inference.report import Report
from parerm._storage.node import Node, write_real
from parerm._typing import Array


def write_estimates(estimates: Estimates) -> dict[str, Any]:
    root = estimates.covariance_root
    return {
        "coefficients": estimates.coef.tolist(),
        "aliased": np.flatnonzero(estimates.aliased).tolist(),
        "separated": np.flatnonzero(estimates.separated).tolist(),
        "complete_separation": bool(estimates.is_complete),
        "covariance_root": None if root is None else _write_matrix(root),
    }


def read_estimates(node: Node, size: int) -> Estimates:
    parts = node.fields(
        "coefficients", "aliased", "separated", "complete_separation", "covariance_root"
    )
    expected = f"{size:,} finite numbers"
    try:
        coef = np.array(parts["coefficients"].values({float, int}, expected), dtype=np.float64)
    except OverflowError:
        raise parts["coefficients"].error(expected) from None
    parts["coefficients"].require(len(coef) == size and np.isfinite(coef).all(), expected)
    root = parts["covariance_root"]
    return Estimates(
        coef=coef,
        covariance_root=None if root.is_null else _read_matrix(root, size),
        aliased=_read_mask(parts["aliased"], size),
        separated=_read_mask(parts["separated"], size),
        is_complete=parts["complete_separation"].flag(),
    )


def _read_mask(node: Node, size: int) -> Array:
    positions = node.values({int}, "a list of positions")
    node.require(all(0 <= j < size for j in positions), f"positions below {size:,}")
    mask = np.zeros(size, dtype=bool)
    mask[positions] = True
    return mask


def _write_matrix(matrix: Array) -> dict[str, Any]:
    # The order is kept, since it decides how sums are rounded.
    order: Any = "F" if abs(matrix.strides[0]) < abs(matrix.strides[1]) else "C"
    data = base64.b64encode(matrix.astype("<f8", copy=False).tobytes(order)).decode()
    return {"columns": matrix.shape[1], "order": order, "float64": data}


def _read_matrix(node: Node, n_rows: int) -> Array:
    parts = node.fields("columns", "order", "float64")
    shape, order = (n_rows, parts["columns"].count()), parts["order"].one_of(["C", "F"])
    try:
        data = base64.b64decode(parts["float64"].text(), validate=True)
        matrix = np.frombuffer(data, "<f8").reshape(shape, order=order)
    except ValueError:
        raise parts["float64"].error(f"{shape[0]:,} x {shape[1]:,} numbers in base64") from None
    return matrix.astype(np.float64)


def write_selection(selection: Selection) -> dict[str, Any]:
    return {
        "alphas": selection.alphas.tolist(),
        "fold_shares": selection.fold_shares.tolist(),
        "losses": _write_matrix(selection.losses),
    }


def read_selection(node: Node) -> Selection:
    parts = node.fields("alphas", "fold_shares", "losses")
    alphas, shares = (
        np.array([item.finite() for item in parts[key].items()])
        for key in ("alphas", "fold_shares")
    )
    losses = _read_matrix(parts["losses"], len(alphas))
    parts["fold_shares"].require(len(shares) == losses.shape[1] > 1, "a share for each fold")
    return Selection(alphas=alphas, losses=losses, fold_shares=shares)


def write_report(report: Report) -> dict[str, Any]:
    return {field.name: _plain(getattr(report, field.name)) for field in fields(report)}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return write_real(value) if isinstance(value, float) else value


def read_report(node: Node) -> Report:
    """The report's fields are public, and the file has them under the same names."""
    hints = get_type_hints(Report)
    return Report(**{name: _typed(part, hints[name]) for name, part in node.fields(*hints).items()})


def _typed(node: Node, hint: Any) -> Any:
    if type(None) in get_args(hint):
        return None if node.is_null else _typed(node, get_args(hint)[0])
    if hint == tuple[float, ...]:
        return tuple(item.real() for item in node.items())
    if hint == dict[str, int]:
        return {key: part.count() for key, part in node.entries().items()}
    return {str: node.text, int: node.count, float: node.real, bool: node.flag}[hint]()
