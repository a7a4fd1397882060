"""Read new files as the model's own were read.

A file's kinds come from its cells. So the codes 01 and 02, which were text beside A3 when the
model was fitted, would be the numbers 1 and 2 in a file that has no A3.
"""

from __future__ import annotations

from collections.abc import Iterable

from parerm._data.columns import is_numeral, level_name
from parerm._data.files import FileTable
from parerm._inference.fitted import Fitted


def read_as_fitted(table: FileTable, fitted: Fitted, target: object) -> FileTable:
    if table.is_sparse:
        return table
    schema, plan = fitted.schema, fitted.formula
    if plan is None:
        text = [name for name, factor in schema.factors.items() if _are_text(factor.levels)]
    else:
        alone = {v.name: name for name, v in plan.inputs("factor").items() if not v.expression}
        compared = {
            column
            for value in [*plan.inputs("number", "boolean", "factor").values(), plan.response]
            if value is not None and value.expression is not None
            for column in value.columns
        }
        text = [name for name in compared if plan.kinds[name] == "text"]
        text += [column for column, name in alone.items() if _are_text(schema.factors[name].levels)]
    if isinstance(target, str) and any(isinstance(label, str) for label in schema.classes or ()):
        text.append(target)
    changed = [name for name in text if table.kinds.get(name) in ("number", "boolean")]
    return table.with_text(changed) if changed else table


def _are_text(levels: Iterable[str]) -> bool:
    """Whether some level is not the name that a number or a truth value would have."""
    return not all(
        level in ("False", "True")
        or (
            is_numeral(level)
            and level == level_name(int(level) if level.isdecimal() else float(level))
        )
        for level in levels
    )
