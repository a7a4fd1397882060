"""A loss, by its name and its parameters. A user's own is never imported."""

from __future__ import annotations

import contextlib
import inspect
from dataclasses import fields, is_dataclass
from typing import Any

from parerm import losses
from parerm._storage.node import Node
from parerm._storage.values import read_value, write_value
from parerm._text import printable, quoted
from parerm.losses import Loss


def _built_in() -> dict[str, Any]:
    found = {name: getattr(losses, name) for name in losses.__all__}
    return {name: c for name, c in found.items() if inspect.isclass(c) and is_dataclass(c)}


def write_loss(loss: Loss) -> dict[str, Any]:
    name = type(loss).__name__
    is_built_in = _built_in().get(name) is type(loss)
    if is_dataclass(loss):
        given = {field.name: getattr(loss, field.name) for field in fields(loss) if field.init}
    else:
        given = {k: v for k, v in getattr(loss, "__dict__", {}).items() if not k.startswith("_")}
    parameters = {}
    for key, value in given.items():
        if is_built_in:
            parameters[key] = write_value(value, f"the loss's {key}")
        elif isinstance(value, str | int | float):
            # Only kept to tell whether the same loss is passed in again.
            with contextlib.suppress(TypeError):
                parameters[key] = write_value(value, key)
    return {"name": name, "built_in": is_built_in, "parameters": parameters}


def read_loss(node: Node, family: Loss | None) -> Loss:
    parts = node.fields("name", "built_in", "parameters")
    parameters = {key: read_value(value) for key, value in parts["parameters"].entries().items()}
    call = f"{parts['name'].text()}({', '.join(f'{k}={v!r}' for k, v in parameters.items())})"
    is_built_in = parts["built_in"].flag()
    if family is not None:
        if write_loss(family) != node.value:
            raise ValueError(
                f"the model was fitted with the loss {printable(call)}, and family= is another: "
                f"{family!r}. {'Leave family out' if is_built_in else 'Pass the same one'}."
            )
        return family
    if not is_built_in:
        raise ValueError(
            f"the model was fitted with a loss of your own, {quoted(parts['name'].text())}, and a "
            f"model file holds no code. In Python: parerm.load(path, family={printable(call)})."
        )
    known = _built_in()
    kind: Any = known[parts["name"].one_of(known)]
    try:
        loss: Loss = kind(**parameters)
    except (TypeError, ValueError) as error:
        raise parts["parameters"].error(f"valid for the loss ({error})") from None
    return loss
