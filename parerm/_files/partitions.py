"""Hive partitions: columns whose values are in folder names, as in year=2024/part-0.parquet."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import unquote

from parerm._columns import Kind
from parerm._files.layout import Column, FileLayout
from parerm._text import quoted

_NULL = "__HIVE_DEFAULT_PARTITION__"
_KIND_PATTERNS: dict[Kind, str] = {
    "number": r"-?(?:[0-9]{1,18}|[0-9]+\.[0-9]+)(?:[eE][-+]?[0-9]+)?",
    "boolean": "(?i)true|false",
    "date": r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9:.]+Z?)?",
    "text": "(?s).*",
}


def with_partitions(files: Sequence[FileLayout]) -> list[FileLayout]:
    """The files with a column for each key=value folder directly above them."""
    values = [_folder_values(file) for file in files]
    columns = {}
    for key in {key for found in values for key in found}:
        seen = {value for found in values if (value := found.get(key)) is not None}
        fitting = (k for k, p in _KIND_PATTERNS.items() if all(re.fullmatch(p, v) for v in seen))
        columns[key] = Column(next(fitting))
    return [
        replace(
            file,
            source=replace(file.source, partition=found),
            columns={**file.columns, **{key: columns[key] for key in found}},
            description=f"{file.description}, partitioned by {', '.join(map(quoted, found))}",
        )
        if found
        else file
        for file, found in zip(files, values, strict=True)
    ]


def _folder_values(file: FileLayout) -> dict[str, str | None]:
    upwards = reversed(file.source.path.split("/")[:-1])
    folders = list(itertools.takewhile(lambda folder: folder.find("=") > 0, upwards))
    pairs = (map(unquote, folder.split("=", 1)) for folder in reversed(folders))
    return {key: None if v in (_NULL, "") else v for key, v in pairs if key not in file.columns}
