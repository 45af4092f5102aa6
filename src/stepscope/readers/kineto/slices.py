"""Works on many slices of one text at once."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stepscope.trace.intervals import Ints, distinct

Bytes = NDArray[np.uint8]
WORD = 8
MOST_WHOLE, MOST_DECIMALS = 2 * WORD, WORD - 1  # digits
MARGIN = MOST_WHOLE  # round a text, since words are read past a number's ends
_VALUES = 0x0F0F0F0F0F0F0F0F  # of eight digits
# By count: the masks of so many digits at the end of a word, and after a point at its start.
_LAST = np.array([_VALUES >> 8 * n << 8 * n for n in range(WORD, -1, -1)], np.uint64)
_AFTER_POINT = np.array([_VALUES % (1 << 8 * n) << 8 for n in range(WORD)], np.uint64)
# Each step joins neighbours: digits to pairs, those to fours, and those to one number.
_JOINS = np.array([(10 << 8 | 1, 8, 0x00FF00FF00FF00FF), (100 << 16 | 1, 16, 0xFFFF0000FFFF)], "u8")


def words(text: Bytes, starts: Ints, count: int = 1) -> NDArray[np.uint64]:
    """A row of `count` words from each start."""
    windows = np.ndarray(len(text) - count * WORD + 1, f"V{count * WORD}", text, strides=(1,))
    return windows[starts].view("<u8").reshape(-1, count)


def numbers(
    text: Bytes, points: Ints, codes: Ints, whole: Ints, decimals: Ints
) -> tuple[Ints, Ints | None]:
    """The numbers of `whole[codes]` digits before each point, and their decimals, if any has some.

    The decimals count as if there were `MOST_DECIMALS` of them.
    """
    masks = [_LAST[np.maximum(whole - WORD, 0)]] if whole.max() > WORD else []
    masks.append(_LAST[np.minimum(whole, WORD)])
    before = len(masks)
    masks += [_AFTER_POINT[decimals]] if decimals.any() else []
    found = words(text, points - before * WORD, len(masks))
    found &= np.column_stack(masks).take(codes, axis=0)
    for factor, bits, mask in _JOINS:
        found *= factor
        found >>= bits
        found &= mask
    found *= np.uint64(10_000 << 32 | 1)
    found >>= np.uint64(32)
    parts = found.view(np.int64).T
    joined = parts[0] * 10**WORD + parts[1] if before > 1 else parts[0]
    return joined, parts[-1] if len(masks) > before else None


def hashes(text: Bytes, bounds: Ints, step: int = 1) -> Ints:
    """Of each `step`th slice between the bounds. Arrow lets Polars see them without a copy."""
    import nanoarrow  # small files need not wait for it

    buffers: list[Any] = [None, bounds, text]
    slices = nanoarrow.c_array_from_buffers(nanoarrow.large_binary(), len(bounds) - 1, buffers)
    return pl.Series(slices).gather_every(step).hash().to_numpy().view(np.int64)


def factorised(keys: Ints) -> tuple[Ints, Ints]:
    """A row of each distinct key, and for every row the place of its key among those."""
    ordered = distinct(keys)
    codes, rows = np.searchsorted(ordered, keys), np.empty(len(ordered), np.int64)
    rows[codes] = np.arange(len(keys))
    return rows, codes
