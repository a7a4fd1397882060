"""The files that a model has, and the rows of a table that are not among them.

A model keeps only digests of paths and contents, since it may be sent to others.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from parerm._files.file_source import FileSource, digest
from parerm._files.listing import place_of
from parerm._text import counted, listed

# What a share says in place of a filter, which could name a person.
SECRET_FILTER = ""
REMEDY = "Name only the files whose rows are new"


@dataclass(frozen=True)
class SeenFile:
    """A file that rows came from. ``content`` and ``found_in`` are as in `FileSource`.

    Attributes
    ----------
    place, stamp : digests of its path, and of its size and version
    where : the filter that chose its rows, or None if they were all taken
    n_witnesses : how many of the model's witnesses are from it, as judged by its size
    """

    place: str
    stamp: str
    content: str
    found_in: tuple[str, ...]
    where: str | None
    n_witnesses: float = 0.0

    @classmethod
    def of(cls, source: FileSource, where: str | None, n_witnesses: float = 0.0) -> "SeenFile":
        sheet = () if source.sheet is None else (source.sheet,)
        place = digest(place_of(source.filesystem, source.path), source.member, *sheet)
        stamp = digest(source.size, source.version)
        where = None if source.keeps == "all" else where
        return cls(place, stamp, source.content, source.found_in, where, n_witnesses)

    @property
    def identity(self) -> str:
        """The same for copies, if the file has enough in it to tell."""
        return self.content or self.place + self.stamp


@dataclass(frozen=True)
class Recognised:
    """What a model knows of some files.

    Attributes
    ----------
    taken : by file, the filters whose rows it has. None stands for all rows.
    doubts : why some rows may be old, each with the number of witnesses that would show it
    shared : the files of which a site has shared rows that may or may not be these
    """

    taken: dict[FileSource, tuple[str | None, ...]] = field(default_factory=dict)
    doubts: dict[str, float] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)


def copies_among(sources: Sequence[FileSource]) -> str | None:
    """The names of some files that have the same contents, in the same partition."""
    names = defaultdict(list)
    for source in sources:
        names[source.content, *source.partition.items()].append(source.name)
    return next((listed(own) for key, own in names.items() if key[0] and len(own) > 1), None)


def recognise(
    sources: Sequence[FileSource],
    where: str | None,
    seen: Sequence[SeenFile],
    skipped: Sequence[FileSource],
) -> Recognised:
    """``skipped`` are the files that the filter rules out. They are not gone, but give no rows."""
    by_place, by_content = defaultdict(list), defaultdict(list)
    for file in seen:
        by_place[file.place].append(file)
        by_content[file.content].append(file)
    given, found, new = {s: SeenFile.of(s, where) for s in sources}, Recognised(), []
    for source, file in given.items():
        earlier = by_place[file.place]
        same = [old for old in earlier if old.identity == file.identity or old.stamp == file.stamp]
        copies = by_content[file.content] if file.content else []
        filters = tuple(old.where for old in same or copies)
        if file.where is not None and {*filters} == {SECRET_FILTER}:
            found.shared.append(source.name)
        elif SECRET_FILTER in filters or (copies and not same):
            raise ValueError(
                f"The model has rows of {listed([source.name])} from "
                f"{'a site' if same else 'another path'}, so they would count twice. {REMEDY}."
            )
        elif same:
            found.taken[source] = (None,) if where in filters else filters
        else:
            new.append(source)
            if earlier:
                doubt = f"The model has rows from {listed([source.name])}, which changed since"
                found.doubts[doubt] = earlier[-1].n_witnesses
    searched = {scope for source in new for scope in source.searched}
    places = {file.place for file in (*given.values(), *(SeenFile.of(s, where) for s in skipped))}
    if gone := [f for f in seen if f.place not in places and searched.intersection(f.found_in)]:
        doubt = (
            f"The paths no longer hold {counted(len({f.place for f in gone}), 'file')} that the "
            f"model has rows from. Compaction may have moved those to {listed(s.name for s in new)}"
        )
        found.doubts[doubt] = sum(file.n_witnesses for file in gone)
    return found
