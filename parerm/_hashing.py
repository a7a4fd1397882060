"""Hashes of labels. Saved models and exported queries rely on them, so they must never change.

A label's words are those of the MD5 digest of its name in UTF-8, read as hexadecimal text is:
the first is its first eight digits. MD5 is used because most databases have it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from parerm._columns import MISSING, Labels, names_in_arrow
from parerm._packed import taken
from parerm._typing import Array

DEFAULT_BITS, MOST_BITS = 18, 24
PRIME = 2**31 - 1

# A longer text takes a second block of MD5.
_LONGEST_IN_A_BLOCK = 55
_TEXTS_AT_ONCE, _FEW_TEXTS = 32_768, 1_000
_START = (0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476)
_SHIFTS = ((7, 12, 17, 22), (5, 9, 14, 20), (4, 11, 16, 23), (6, 10, 15, 21))
# In each of MD5's four rounds, step i takes the word (a * i + b) % 16.
_WORD_ORDERS = ((1, 0), (5, 1), (3, 5), (7, 0))


def buckets(columns: Sequence[Any], bits: int) -> Array:
    """Each row's joint level, as a number below ``2**bits``. A missing label is a label.

    Examples
    --------
    >>> buckets([pd.Series(["a", "b"]), pd.Series([1.0, None])], 18).tolist()
    [6364, 11837]
    """
    state: Any = 0
    for column in columns:
        codes, words = _words(column)
        state = (state + 1) * words[:, 0].take(codes) % PRIME
    return np.asarray(state & (2**bits - 1))


def shares(column: Any) -> Array:
    """A number from 0 up to 1 for each row's label, or NaN. It is unrelated to its bucket."""
    codes, words = _words(column)
    return np.where(codes < 0, np.nan, words[:, 1].take(codes) / 2**32)


def _words(column: Any) -> tuple[Array, Array]:
    """The rows' codes, and two words for each label. The last are those of a missing one."""
    coded = Labels.of(column)
    codes, labels = coded.codes, coded.values
    if len(labels) > len(codes):  # a piece of a file may have the whole file's dictionary
        own, used = pd.factorize(codes)
        codes, labels = np.where(codes < 0, -1, own), taken(labels, used.clip(min=0))
    names = pa.concat_arrays([names_in_arrow(labels), pa.array([MISSING], pa.large_string())])
    return codes, md5_words(names).astype(np.int64)


def md5_words(texts: pa.LargeStringArray) -> Array:
    """The first two words of each text's digest."""
    _, ends, data = texts.buffers()
    ends = np.frombuffer(ends, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    data = np.frombuffer(data or b"", np.uint8)
    words = np.empty((len(texts), 2), np.uint32)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        own = ends[start : start + _TEXTS_AT_ONCE + 1]
        lengths, run = np.diff(own), words[start : start + _TEXTS_AT_ONCE]
        content = data[own[0] : own[-1]]
        is_short = (lengths <= _LONGEST_IN_A_BLOCK) & (len(run) > _FEW_TEXTS)
        if is_short.all():
            run[:] = _short_words(content, lengths)
            continue
        if is_short.any():
            run[is_short] = _short_words(content[np.repeat(is_short, lengths)], lengths[is_short])
        view, bounds = content.tobytes(), (own - own[0]).tolist()
        digests = [
            hashlib.md5(view[bounds[k] : bounds[k + 1]], usedforsecurity=False).digest()
            for k in np.flatnonzero(~is_short).tolist()
        ]
        run[~is_short] = np.frombuffer(b"".join(digests), ">u4").reshape(-1, 4)[:, :2]
    return words


def _short_words(content: Array, lengths: Array) -> Array:
    """MD5 (RFC 1321) of many texts side by side, which is several times faster than one by one."""
    width = int(lengths.max()) // 4 * 4 + 4
    padded = np.zeros((len(lengths), width), np.uint8)
    padded[np.arange(width, dtype=np.uint8) < lengths.astype(np.uint8)[:, None]] = content
    padded[np.arange(len(lengths)), lengths] = 0x80
    block = dict(enumerate(np.ascontiguousarray(padded.view("<u4").T)))
    block[14] = (8 * lengths).astype(np.uint32)
    a, b, c, d = (np.full(len(lengths), word, np.uint32) for word in _START)
    mixed = np.empty_like(a)
    for step in range(64):
        turn = step // 16
        if turn == 3:
            np.bitwise_or(np.invert(d, out=mixed), b, out=mixed)
            mixed ^= c
        else:
            np.bitwise_xor(c, b if turn else d, out=mixed)
            if turn < 2:
                mixed &= d if turn else b
            mixed ^= c if turn == 1 else d
        a += mixed
        a += np.uint32(int(abs(math.sin(step + 1)) * 2**32))
        times, plus = _WORD_ORDERS[turn]
        if (word := block.get((times * step + plus) % 16)) is not None:
            a += word
        shift = _SHIFTS[turn][step % 4]
        np.right_shift(a, 32 - shift, out=mixed)
        a <<= shift
        a |= mixed
        a += b
        a, b, c, d = d, a, b, c
    return np.column_stack([a + np.uint32(_START[0]), b + np.uint32(_START[1])]).byteswap()
