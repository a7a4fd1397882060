"""A workbook's sheet as CSV, through ``python-calamine``.

Titles, headers, totals, missing values and stray words are then found as in any CSV file. Each
line is one row of the sheet, so that errors give the row's own number.
"""

import csv
import io
from datetime import datetime
from typing import Any

from parerm._text import listed, printable, quoted

ERROR_CELLS = ("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!")
_CHOOSE = "--sheet (sheet= in Python)"


class WorkbookError(Exception):
    """What is wrong, before the file's name is added."""


def sheet_as_csv(content: bytes, wanted: str) -> tuple[str, bytes]:
    """The sheet's name and its rows. If none is wanted, there must be just one to take."""
    try:
        import python_calamine as calamine
    except ImportError:
        raise WorkbookError(
            "this is a spreadsheet or a document. For spreadsheets, install the extra "
            "parerm[excel], or run: pip install python-calamine"
        ) from None
    try:
        with calamine.CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
            sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
            if wanted and wanted not in (names := [sheet.name for sheet in sheets]):
                raise WorkbookError(f"it has no sheet {quoted(wanted)}, but {listed(names)}.")
            shown = [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible]
            opened = (
                book.get_sheet_by_name(name, load_merged_cells=_has_merged_cells(content))
                for name in ([wanted] if wanted else shown)
            )
            filled = [sheet for sheet in opened if sheet.height]
            if len(filled) > 1:
                names = [sheet.name for sheet in filled]
                raise WorkbookError(
                    f"it has the sheets {listed(names)}. Choose one with {_CHOOSE}."
                )
            if not filled:
                raise WorkbookError("the sheet is empty." if wanted else "it shows no cells.")
            return filled[0].name, _as_csv(filled[0], _has_merged_cells(content))
    except calamine.PasswordError:
        raise WorkbookError("the workbook has a password. Save a copy without it.") from None
    except calamine.CalamineError as error:
        raise WorkbookError(
            f"it is another kind of document than a spreadsheet, or is damaged "
            f"({printable(error)[:200]}). Save the sheet as CSV or .xlsx."
        ) from None


def _has_merged_cells(content: bytes) -> bool:
    """Whether the library can tell them, which in OpenDocument it cannot."""
    return b"application/vnd.oasis" not in content[:200]


def _as_csv(sheet: Any, has_merged_cells: bool) -> bytes:
    text, left = io.StringIO(), sheet.start[1]
    writer = csv.writer(text, lineterminator="\n")
    # A cell that is merged down several rows holds its value for each.
    merged: dict[int, list[int]] = {}
    for (top, column), (bottom, last) in sheet.merged_cell_ranges if has_merged_cells else ():
        for number in range(top + 1, min(bottom, sheet.end[0]) + 1) if column == last else ():
            merged.setdefault(number, []).append(column - left)
    above: list[str] = []
    for number, row in enumerate(sheet.iter_rows(preserve_errors=True)):
        own = [_as_cell(value) for value in row]
        for column in merged.get(number, ()):
            if 0 <= column < len(above):
                own[column] = above[column]
        writer.writerow(own if any(own) else ())
        above = own
    return text.getvalue().encode()


def _as_cell(value: Any) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 2**53 else repr(value)
    if isinstance(value, str):
        return " ".join(value.splitlines())
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(getattr(value, "value", value))  # which an error cell has, such as #DIV/0!
