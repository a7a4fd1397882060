"""A site's sums as a file."""

import hashlib
import json
import os
from typing import IO, Any

from msgspec.structs import asdict

from parerm._data.uniting import with_every_level
from parerm._files.libsvm import Numbering
from parerm._results.share import Meeting, SiteSums
from parerm._storage import records
from parerm._storage.digests import read_digest, write_digest
from parerm._storage.file import SHARE, as_plain, opened_json, write_json
from parerm._storage.records import require
from parerm._storage.sections import (
    count_outputs,
    read_estimator,
    read_loss,
    write_estimator,
    write_loss,
)
from parerm._storage.terms import read_schema, write_schema
from parerm._version import __version__
from parerm.losses import Loss


def write_share(estimator: records.Estimator, sums: SiteSums, file: IO[bytes]) -> None:
    numbering: Any = sums.numbering
    document = records.Share(
        format=SHARE.mark,
        version=SHARE.version,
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
        ),
        at=None if sums.meeting is None else records.Meeting(**vars(sums.meeting)),
        sums=write_digest(sums.digest),
        checksum="",
    )
    document.checksum = _checksum(as_plain(document))
    write_json(document, file)


def opened_share(
    path: str | os.PathLike[str], family: Loss | None
) -> tuple[records.Estimator, SiteSums]:
    with opened_json(path, SHARE) as plain:
        document = records.converted(plain, records.Share)
        loss, schema = read_loss(document.loss, family), read_schema(document.coding)
        n_outputs, site = count_outputs(loss, schema), asdict(document.site)
        if site["numbering"] is not None:
            site["numbering"] = Numbering(**asdict(site["numbering"]))
        meeting = None if document.at is None else Meeting(**asdict(document.at))
        for values in meeting.coefficients.values() if meeting else ():
            require(len(values) == n_outputs, "at.coefficients", f"lists of {n_outputs}")
        digest = read_digest(document.sums, with_every_level(schema).n_terms, n_outputs, "sums")
        sums = SiteSums(schema=schema, loss=loss, digest=digest, meeting=meeting, **site)
        estimator = read_estimator(document.estimator, loss)
        if document.checksum != _checksum(plain):
            raise records.DamageError("it was changed after it was written, as its checksum shows")
        return estimator, sums


def _checksum(plain: dict[str, Any]) -> str:
    """The same however a JSON tool lays the file out, orders its keys or writes whole numbers."""
    content = json.dumps({**plain, "checksum": ""})
    canonical = json.loads(content, parse_int=_number, parse_float=_number)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()[:16]


def _number(text: str) -> float:
    return float(text) + 0.0  # without the sign of a zero
