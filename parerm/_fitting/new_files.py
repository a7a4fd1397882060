"""Read new files as the model's own were read.

A file's kinds come from its cells. So the codes 01 and 02, which were text beside A3 when the
model was fitted, would be the numbers 1 and 2 in a file that has no A3.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from parerm._columns import are_text, level_name
from parerm._data.inputs import FileInput
from parerm._data.source import Source
from parerm._data.witnesses import count_witnesses
from parerm._files import FileTable
from parerm._files.file_source import FileSource
from parerm._files.libsvm import Numbering, width_needed
from parerm._files.seen import Recognised, SeenFile, copies_among, recognise
from parerm._files.table import SparseTable
from parerm._formula.variables import Variable, columns_of
from parerm._results.fitted import Fitted
from parerm._text import counted, listed
from parerm._warnings import warn

_PADDED = re.compile(r"0\d")
_IGNORE = 'Pass handle_unknown="baseline" (--handle-unknown baseline) to give the others no effect.'


class RepeatWarning(UserWarning):
    """New rows look like earlier ones."""


def read_as_fitted(
    table: object, fitted: Fitted, target: object, allow_unseen: bool, if_wider: str = _IGNORE
) -> object:
    if not isinstance(table, FileTable):
        return table
    if isinstance(table, SparseTable):
        return _numbered_alike(table, fitted, allow_unseen, if_wider)
    table = table._like(fitted.na_values, fitted.read_options)
    schema, plan = fitted.schema, fitted.formula
    if schema.has_names:  # a model fitted on all partitions may be given one of them
        table = table._with_outer_keys()
    if plan is None:
        text = [name for name, factor in schema.factors.items() if are_text(factor.levels)]
    else:
        alone = {v.name: name for name, v in plan.inputs("factor").items() if not v.expression}
        compared = {
            column
            for value in [*plan.inputs("number", "boolean", "factor").values(), plan.response]
            if value is not None and value.expression is not None
            for column in value.columns
        }
        text = [name for name in compared if plan.kinds[name] == "text"]
        text += [column for column, name in alone.items() if are_text(schema.factors[name].levels)]
    for factor in fitted.effects.factors if fitted.effects else ():
        labels = zip(factor.spec, factor.levels.columns, strict=True)
        text += [n for n, own in labels if own.dtype == object and are_text(map(level_name, own))]
    if isinstance(target, str) and any(isinstance(label, str) for label in schema.classes or ()):
        text.append(target)
    changed = [name for name in text if table.kinds.get(name) in ("number", "boolean")]
    table = table._with_text(changed) if changed else table
    return with_padded_ids(table, plan.variables.values()) if plan else table


def with_padded_ids(table: object, variables: Collection[Variable]) -> object:
    """Ids such as 007 stay text where they are only hashed, as they would in any other format."""
    if not isinstance(table, FileTable) or table._options is None:  # no file is delimited text
        return table
    values = [value for variable in variables for value in variable.inputs]
    expressions = [e for e in (table._where, *(value.expression for value in values)) if e]
    others = {value.name for value in values}.union(*(e.operands for e in expressions))
    hashed = columns_of(variable.value for variable in variables if variable.bits)
    numbers = [name for name in hashed if table.kinds.get(name) == "number" and name not in others]
    first = FileInput(table).first_cells(numbers)
    padded = [name for name, cells in first.items() if any(map(_PADDED.match, cells))]
    return table._with_text(padded) if padded else table


def _numbered_alike(
    table: SparseTable, fitted: Fitted, allow_unseen: bool, if_wider: str
) -> FileTable:
    """A file that happens not to use the first or the last index must not shift its columns."""
    if fitted.numbering is None and fitted.schema.has_names:
        return table
    numbering = fitted.numbering or Numbering(len(fitted.schema.features), table.zero_based)
    zero_based = table.zero_based if table._is_base_given else numbering.zero_based
    needed = width_needed(table._rows, zero_based, None)
    if needed > numbering.n_features and not allow_unseen:
        raise ValueError(
            f"The files use the index {needed - zero_based:,}, but the model was fitted on "
            f"{counted(numbering.n_features, 'feature')}. {if_wider}"
        )
    return table._with_width(max(needed, numbering.n_features), zero_based)


def _files_and_filter(source: Source) -> tuple[list[FileSource], str | None]:
    if not isinstance(source.table, FileInput):
        return [], None
    table = source.table.files
    return table._sources, None if table._where is None else table._where.text


def files_read(source: Source, witnesses: bytes = b"") -> tuple[SeenFile, ...]:
    files, where = _files_and_filter(source)
    if copies := copies_among(files):
        warn(f"{copies} seem to be copies, whose rows count twice. Leave one out.", RepeatWarning)
    per_byte = count_witnesses(witnesses) / max(sum(file.n_bytes for file in files), 1)
    return tuple(SeenFile.of(file, where, round(per_byte * file.n_bytes, 3)) for file in files)


def without_files(source: Source, seen: Sequence[SeenFile]) -> tuple[Source | None, Recognised]:
    """Without the rows that a model has from these files, or None if it has them all."""
    if not isinstance(source.table, FileInput):
        return source, Recognised()
    known = recognise(*_files_and_filter(source), seen, source.table.files._skipped)
    rest = replace(source.table.files, _taken=known.taken)
    if known.taken and not rest._sources:
        return None, known
    if known.taken and source.vectors:
        raise ValueError(
            "The model has rows of some of these files already, and those cannot be taken out of "
            f"the values of {listed(source.vectors)}. Name columns instead, or only the new files."
        )
    if copies := copies_among(rest._sources):
        raise ValueError(
            f"{copies} seem to be copies, whose rows would count twice. Leave one out."
        )
    return replace(source, table=FileInput(rest)), known
