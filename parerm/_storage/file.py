"""Writing and opening the files of models and shares, with their format marks and versions."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict

from parerm._atomic import local_path
from parerm._columns import level_name
from parerm._data.uniting import with_every_level
from parerm._files.libsvm import Numbering
from parerm._results.fitted import Fitted, SharedPoint, SiteSums
from parerm._storage import records
from parerm._storage.records import (
    FORMAT,
    VERSION,
    DamageError,
    Estimator,
    Record,
    checked,
    require,
)
from parerm._storage.sections import (
    count_outputs,
    from_document,
    read_estimator,
    read_files,
    read_loss,
    read_sufficient,
    to_document,
    write_estimator,
    write_files,
    write_loss,
    write_sufficient,
)
from parerm._storage.terms import read_schema, write_schema
from parerm._storage.values import read_value, write_value
from parerm._text import counted, printable
from parerm._version import __version__
from parerm.losses import Loss

_START_BYTES = 4096
MOST_FILE_BYTES = 2_000_000_000
# Each takes up to a hundred bytes in Python. A matrix is one value.
MOST_FILE_VALUES = 20_000_000
_EDITED = "it was changed after it was written, as its checksum shows"


@dataclass(frozen=True)
class _FileKind:
    """A kind of file, with what to say of one that is something else, or is damaged."""

    noun: str
    mark: str
    version: int
    source: str
    remedy: str

    @property
    def wrong_file(self) -> str:
        return f"this is no parerm {self.noun}. Give a file from {self.source}."


_MODEL = _FileKind(
    "model",
    FORMAT,
    VERSION,
    "save() or parerm fit --output",
    "Restore it from a copy, or fit the model again.",
)
_SHARE = _FileKind(
    "share", "parerm-share", 2, "a share's save() or parerm share", "Have the site send it again."
)
_MODELS = replace(_MODEL, mark="parerm-models", version=1)


class SavedModel(NamedTuple):
    estimator: Estimator
    fitted: Fitted


class SavedModels(NamedTuple):
    """Those of ``fit_many``, by the positions of their targets and groups."""

    targets: Sequence[Any] | None
    by: Sequence[tuple[str, bool]]
    labels: Sequence[tuple[Any, ...]]
    models: Mapping[tuple[int, int], SavedModel]
    failures: Mapping[tuple[int, int], str]
    is_joint: bool


def write_models(saved: SavedModels, file: IO[bytes]) -> None:
    members = [
        records.Member(*k, _as_plain(to_document(*m)), None) for k, m in saved.models.items()
    ]
    members += [records.Member(*place, None, reason) for place, reason in saved.failures.items()]
    document = records.Models(
        format=_MODELS.mark,
        version=_MODELS.version,
        written_by=f"parerm {__version__}",
        targets=None if saved.targets is None else list(map(_write_label, saved.targets)),
        by=list(saved.by),
        groups=[list(map(_write_label, labels)) for labels in saved.labels],
        is_joint=saved.is_joint,
        models=members,
        checksum="",
    )
    plain = _as_plain(document)
    _write_json({**plain, "checksum": _model_checksum(plain)}, file)


def _write_label(label: Any) -> Any:
    """One of a type that the file lacks is still found by its name."""
    with suppress(TypeError):
        if not isinstance(label, tuple):
            return write_value(label, "a label")
    return level_name(label)


def _read_models(plain: dict[str, Any], family: Loss | None) -> SavedModels:
    document = records.converted(plain, records.Models)
    targets, by = read_value(document.targets, "targets"), document.by
    labels = list(map(tuple, read_value(document.groups, "groups")))
    require(all(len(own) == len(by) for own in labels), "groups", "a label for each of by")
    models, failures = {}, {}
    for member in document.models:
        place = member.target, member.group
        is_known = member.target < len(targets or [0]) and member.group < len(labels)
        require(is_known, "models", "of the targets and groups that are listed")
        if member.model is None:
            failures[place] = member.failure or ""
            continue
        is_readable = member.model.get("version") in range(1, VERSION + 1)
        require(is_readable, "each model's version", f"at most {VERSION}. Upgrade parerm")
        models[place] = SavedModel(*from_document(checked(dict(member.model)), family))
    is_whole = not by and targets is not None and len(models) == len(targets)
    require(is_whole or not document.is_joint, "models", "one for each target")
    return SavedModels(targets, by, labels, models, failures, document.is_joint)


def write(estimator: Estimator, fitted: Fitted, file: IO[bytes]) -> None:
    plain = _as_plain(to_document(estimator, fitted))
    _write_json({**plain, "checksum": _model_checksum(plain)}, file)


def _write_json(plain: dict[str, Any], file: IO[bytes]) -> None:
    content = f"{_as_json(plain, 0)}\n".encode()
    _refuse_too_large(content)
    file.write(content)


def _refuse_too_large(content: bytes, size: int = 0) -> None:
    if max(size, len(content)) > MOST_FILE_BYTES:
        limit = f"{MOST_FILE_BYTES:,} bytes"
    elif sum(map(content.count, b",:[{")) > MOST_FILE_VALUES:
        limit = f"{MOST_FILE_VALUES:,} numbers and names"
    else:
        return
    raise ValueError(
        f"the file has over {limit}, which is the limit. Fit fewer terms or absorbed levels, or "
        "keep the model with pickle."
    )


def _as_plain(document: Record) -> Any:
    return msgspec.to_builtins(document, enc_hook=_as_builtin)


def _as_builtin(value: Any) -> Any:
    """For subclasses of the built-in types, such as NumPy's scalars."""
    return str(value) if isinstance(value, str) else value.item()


def _as_json(item: Any, depth: int) -> str:
    """A line for each key of the outer objects, but none for each number of a long list."""
    if depth == 2 or not isinstance(item, dict):
        return json.dumps(item, allow_nan=False)
    indent = "  " * depth
    lines = (f'{indent}  "{key}": {_as_json(value, depth + 1)}' for key, value in item.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


@contextmanager
def opened(path: str | os.PathLike[str], family: Loss | None) -> Iterator[SavedModel]:
    """The file's one model."""
    with opened_any(path, family) as saved:
        yield only_model(saved)


def only_model(saved: SavedModel | SavedModels) -> SavedModel:
    if isinstance(saved, SavedModel):
        return saved
    one = ".estimators_[k]" if saved.is_joint else "[key]"
    raise ValueError(
        f"it holds {counted(len(saved.models), 'model')}, for targets, classes or groups, and this "
        f"needs one. Save that one alone: in Python, parerm.load(path){one}.save(...)."
    )


@contextmanager
def opened_any(
    path: str | os.PathLike[str], family: Loss | None
) -> Iterator[SavedModel | SavedModels]:
    """The file's contents. Errors get its name, also those of the block that uses them."""
    with _opened_json(path, _MODEL) as document:
        are_many = document["format"] == _MODELS.mark
        # A changed version must not switch the check off.
        has_checksum = are_many or document["version"] > 2 or "checksum" in document
        if are_many:
            yield _read_models(document, family)
        else:
            yield SavedModel(*from_document(checked(document), family))
        # Last, so that damage is described if it can be.
        if has_checksum and document.get("checksum") != _model_checksum(document):
            raise DamageError(_EDITED)


def _model_checksum(plain: dict[str, Any]) -> str:
    """The same however a JSON tool rewrites the file. For speed, lists are hashed as arrays."""
    total = hashlib.sha256()

    def add(item: Any) -> None:
        kinds = set(map(type, item)) if isinstance(item, list | tuple) else None
        if isinstance(item, dict):
            total.update(json.dumps({"keys": sorted(item)}).encode())
            for key in sorted(item):
                add(item[key])
        elif type(item) in (int, float):
            total.update(repr(_number(str(item))).encode() + b",")
        elif kinds is None or kinds <= {str, type(None)}:
            total.update(json.dumps(item).encode())
        elif kinds <= {int, float}:
            total.update(b"[%d]" % len(item) + (np.array(item, "<f8") + 0.0).tobytes())
        else:
            total.update(b"[%d]" % len(item))
            for inner in item:
                add(inner)

    add({**plain, "checksum": ""})
    return total.hexdigest()[:16]


@contextmanager
def _opened_json(path: str | os.PathLike[str], kind: _FileKind) -> Iterator[dict[str, Any]]:
    location = local_path(path)
    try:
        with location.open("rb") as file:
            document = _parse(file, kind)
        yield document
    except OSError as error:
        raise type(error)(
            f"Cannot open the {kind.noun} {printable(path)}: {error.strerror}."
        ) from None
    except (DamageError, RecursionError, OverflowError) as error:
        message = f"{path}: the {kind.noun} is damaged: {error}. {kind.remedy}"
        raise ValueError(printable(message)) from None
    except ValueError as error:
        raise ValueError(f"{printable(path)}: {error}") from None


def _parse(file: IO[bytes], kind: _FileKind) -> dict[str, Any]:
    start = file.read(_START_BYTES)
    if not start.strip():
        raise ValueError(f"the file is empty. {kind.remedy}")
    # A data file given by mistake may be huge, so it is not read to its end.
    if not start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        raise ValueError(kind.wrong_file)
    _refuse_too_large(start, os.fstat(file.fileno()).st_size)
    _refuse_too_large(content := start + file.read())
    try:
        document: dict[str, Any] = json.loads(content)
    except (ValueError, RecursionError):
        if kind.mark.encode() in start or len(start) < 30:
            raise ValueError(
                f"the {kind.noun} is cut short, or no valid JSON. {kind.remedy}"
            ) from None
        raise ValueError(kind.wrong_file) from None
    if kind is _MODEL and document.get("format") == _SHARE.mark:
        raise ValueError("this is a share, and no parerm model. Combine the shares to get one.")
    if kind is _MODEL and document.get("format") == _MODELS.mark:
        kind = _MODELS
    if document.get("format") != kind.mark:
        raise ValueError(kind.wrong_file)
    version: Any = document.get("version")
    require(type(version) is int and version > 0, "version", "a whole number, 1 or more")
    if version > kind.version:
        raise ValueError(
            f"the {kind.noun} has format version {version}, written by "
            f"{printable(document.get('written_by', 'a later release'))[:40]}, and parerm "
            f"{__version__} reads up to version {kind.version}. Upgrade parerm."
        )
    return document


def write_share(estimator: records.Estimator, sums: SiteSums, file: IO[bytes]) -> None:
    numbering: Any = sums.numbering
    document = records.Share(
        format=_SHARE.mark,
        version=_SHARE.version,
        written_by=f"parerm {__version__}",
        estimator=write_estimator(estimator, sums.loss),
        loss=write_loss(sums.loss),
        coding=write_schema(sums.schema),
        site=records.Site(
            n_dropped=sums.n_dropped,
            missing_by_column=dict(sums.missing_by_column),
            named=dict(sums.named),  # type: ignore[arg-type]
            has_offset=sums.has_offset,
            numbering=numbering,
            na_values=sums.na_values,
            read_options=dict(sums.read_options),  # type: ignore[arg-type]
            has_weights=sums.has_weights,
            binary=sums.binary,
            peaks=sums.peaks,
            files=write_files(sums.files),
        ),
        at=None if sums.shared_point is None else records.SharedPoint(**vars(sums.shared_point)),
        sums=write_sufficient(sums.sufficient),
        checksum="",
    )
    plain = _as_plain(document)
    _write_json({**plain, "checksum": _share_checksum(plain)}, file)


def opened_share(
    path: str | os.PathLike[str], family: Loss | None
) -> tuple[records.Estimator, SiteSums]:
    with _opened_json(path, _SHARE) as plain:
        document = records.converted(plain, records.Share)
        loss, schema = read_loss(document.loss, family), read_schema(document.coding)
        n_outputs, site = count_outputs(loss, schema), asdict(document.site)
        if site["numbering"] is not None:
            site["numbering"] = Numbering(**asdict(site["numbering"]))
        site["files"] = read_files(site["files"])
        shared_point = None if document.at is None else SharedPoint(**asdict(document.at))
        for values in shared_point.coefficients.values() if shared_point else ():
            require(len(values) == n_outputs, "at.coefficients", f"lists of {n_outputs}")
        sufficient = read_sufficient(
            document.sums, with_every_level(schema).n_terms, n_outputs, "sums"
        )
        require(
            len(site["peaks"]) in (0, len(sufficient.centre)), "site.peaks", "one for each term"
        )
        sums = SiteSums(
            schema=schema, loss=loss, sufficient=sufficient, shared_point=shared_point, **site
        )
        if document.version == 1:
            document.estimator.parameters = dict(document.estimator.parameters)
            records.keep_delta(document.estimator.parameters)
        estimator = read_estimator(document.estimator, loss)
        if document.checksum != _share_checksum(plain):
            raise DamageError(_EDITED)
        return estimator, sums


def _share_checksum(plain: dict[str, Any]) -> str:
    """The same however a JSON tool rewrites the file. Shares of format 1 fix this scheme."""
    content = json.dumps({**plain, "checksum": ""})
    canonical = json.loads(content, parse_int=_number, parse_float=_number)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()[:16]


def _number(text: str) -> float:
    return float(text) + 0.0  # without the sign of a zero
