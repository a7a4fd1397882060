"""The files that a model has, and the rows of a table that are not among them.

A model keeps only digests of paths and contents, since it may be sent to others.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from parerm._files.file_source import FileSource, digest
from parerm._files.listing import place_of
from parerm._files.parquet import ParquetFile, has_witness
from parerm._files.table import FileTable
from parerm._text import counted, listed

_BLOCK_BYTES = 8 << 20
_REMEDY = "Name only the files whose rows are new"


@dataclass(frozen=True)
class SeenFile:
    """``stamp`` is of its size and version, and ``where`` chose its rows. See `FileSource`."""

    place: str
    stamp: str
    content: str
    size: int
    witnesses: tuple[str, ...]
    found_in: tuple[str, ...]
    where: str | None = None

    @classmethod
    def of(cls, source: FileSource, where: str | None = None) -> "SeenFile":
        place = digest(place_of(source.filesystem, source.path), source.member)
        stamp = digest(source.size, source.version)
        return cls(
            place, stamp, source.content, source.size, source.witnesses, source.found_in, where
        )

    def is_unchanged_in(self, later: "SeenFile") -> bool:
        is_alike = bool(self.content) and (self.content, self.size) == (later.content, later.size)
        return is_alike or self.stamp == later.stamp


def files_of(table: FileTable) -> tuple[SeenFile, ...]:
    where = None if table._where is None else table._where.text
    return tuple(SeenFile.of(source, where) for source in table._sources)


def without_seen(table: FileTable, seen: Sequence[SeenFile]) -> FileTable:
    """The rows that the model lacks. Where those cannot be told from the others, an error."""
    by_place: dict[str, list[SeenFile]] = defaultdict(list)
    for file in seen:
        by_place[file.place].append(file)
    given = dict(zip(table._sources, files_of(table), strict=True))
    known, changed = {}, []
    for source, file in given.items():
        if same := [old for old in by_place[file.place] if old.is_unchanged_in(file)]:
            known[source] = same
        elif by_place[file.place] and _may_have_rows_of(table, source, by_place[file.place]):
            changed.append(source.name)
    if changed:
        raise ValueError(
            f"The model has rows from {listed(changed)}, which changed since, so some could count "
            f"twice. {_REMEDY}, under names that the model has not seen, or fit all rows again."
        )
    new = [source for source in given if source not in known]
    contents = {file.content for file in seen} - {""}
    if copies := [source.name for source in new if source.content in contents]:
        raise ValueError(
            f"The model has rows of {listed(copies)} from another path, so they would count "
            f"twice. {_REMEDY}."
        )
    searched = {scope for source in new for scope in source.searched}
    places = {file.place for file in given.values()}
    if gone := {f.place for f in seen if searched.intersection(f.found_in)} - places:
        raise ValueError(
            f"The paths no longer hold {counted(len(gone), 'file')} that the model has rows from. "
            f"If those were rewritten as {listed(s.name for s in new)}, as by compaction, their "
            f"rows would count twice. {_REMEDY}, or fit all rows again."
        )
    if not known:
        return table
    filters = {source: tuple(file.where for file in old) for source, old in known.items()}
    taken = {s: (None,) if given[s].where in own else own for s, own in filters.items()}
    rest = replace(table, _taken=taken)
    if not rest._sources:
        raise ValueError(
            f"The model has the rows of {listed(source.name for source in known)} already, and "
            "they would count twice. Give it new files."
        )
    return rest


def _may_have_rows_of(table: FileTable, source: FileSource, earlier: Sequence[SeenFile]) -> bool:
    """One name may be used for each batch in turn, or for a file that grows or is corrected."""
    # Witnesses miss rows that were written in another form, so a folder's files get no such trust.
    if not all(
        file.witnesses and len(file.found_in) == 1 for file in (SeenFile.of(source), *earlier)
    ):
        return True
    witnesses = {witness for file in earlier for witness in file.witnesses}
    if any(isinstance(file, ParquetFile) and file.source == source for file in table._files):
        return has_witness(source, witnesses)
    with source.open() as file:
        rest = b""
        while block := file.read(_BLOCK_BYTES):
            *lines, rest = (rest + block).splitlines(keepends=True)
            if any(digest(line.rstrip(b"\r\n")) in witnesses for line in lines):
                return True
    return digest(rest.rstrip(b"\r\n")) in witnesses
