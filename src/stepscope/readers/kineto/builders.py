"""Builds columns from batches of Python values.

Each batch is packed at once, while its objects are still in the CPU's cache, and they are freed.
"""

import itertools
import math
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stepscope.readers.kineto.batches import Coded
from stepscope.readers.kineto.events import NO_NUMBER
from stepscope.trace.intervals import Ints

SEPARATOR = b"\0"
_MOST_DIGITS = 19  # of nanoseconds; an unsigned 64-bit integer holds any such number


class Builder(Protocol):
    def put(self, row: int, values: Any) -> None:
        """Sets the rows from `row` on. Those that were passed over are null."""

    def finish(self, size: int) -> pl.Series: ...


class Numbers:
    """`code` is the struct module's. `mend` is asked for the number of any other value."""

    def __init__(self, code: str, mend: Callable[[Any], float | None]) -> None:
        self._code, self._mend = code, mend
        self._packed = bytearray()

    def put(self, row: int, values: list[Any] | NDArray[Any]) -> None:
        if skipped := row - len(self._packed) // 8:
            self._packed += struct.pack(self._code, NO_NUMBER) * skipped
        if isinstance(values, np.ndarray):
            self._packed += np.ascontiguousarray(values, self._code).data
            return
        layout = f"{len(values)}{self._code}"
        try:
            self._packed += struct.pack(layout, *values)
        except struct.error:
            kind, numbers = int if self._code == "q" else float, map(self._mend, values)
            self._packed += struct.pack(
                layout, *[NO_NUMBER if n is None else kind(n) for n in numbers]
            )

    def finish(self, size: int) -> pl.Series:
        self.put(size, [])
        numbers = np.frombuffer(self._packed, np.int64 if self._code == "q" else np.float64)
        series, absent = pl.Series(numbers), numbers == NO_NUMBER
        return series.set(pl.Series(absent), None) if absent.any() else series


class Repeated:
    """A column of few distinct values, each of which is converted once."""

    def __init__(self, dtype: type[pl.DataType], convert: Callable[[Any], object]) -> None:
        self._dtype, self._convert = dtype, convert
        self._codes: defaultdict[Hashable, int] = defaultdict(itertools.count(1).__next__)
        self._codes[None] = 0
        self._packed = bytearray()

    def put(self, row: int, values: list[Any] | Coded) -> None:
        listed = values.distinct if isinstance(values, Coded) else values
        codes = np.fromiter(map(self._codes.__getitem__, listed), "I", len(listed))
        self._packed += bytes(4 * row - len(self._packed))
        self._packed += (codes.take(values.codes) if isinstance(values, Coded) else codes).data

    def finish(self, size: int) -> pl.Series:
        self.put(size, [])
        distinct = [None if value is None else self._convert(value) for value in self._codes]
        return pl.Series(distinct, dtype=self._dtype).gather(np.frombuffer(self._packed, "I"))


class TimeColumn:
    """Nanoseconds. Their text is converted once there is much of it."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._batches: list[Any] = []

    def put(self, row: int, values: list[Any] | NDArray[Any]) -> None:
        self._batches.append(SEPARATOR.join(values) if isinstance(values, list) else values)

    def finish(self, size: int) -> pl.Series:
        runs = itertools.groupby(self._batches, type)
        return pl.concat(
            self._of_text(SEPARATOR.join(run)) if kind is bytes else pl.Series(np.hstack([*run]))
            for kind, run in runs
        )

    def _of_text(self, joined: bytes) -> pl.Series:
        if b'"' in joined:
            self._counts["quoted"] += joined.count(b'"') // 2
            joined = joined.replace(b'"', b"")
        return to_nanoseconds(joined)


def number_in(value: object) -> int | float | None:
    """What a value that should have been a number stands for."""
    if isinstance(value, str):
        try:
            value = int(value) if value.isdigit() else float(value)
        except ValueError:
            return None
    if isinstance(value, int | float) and -NO_NUMBER > value >= NO_NUMBER:
        return value if math.isfinite(value) else None
    return None


def to_nanoseconds(joined: bytes) -> pl.Series:
    """Null for a text that is no number, or too large a one."""
    if (aligned := _of_aligned(joined + SEPARATOR)) is not None:
        return pl.Series(aligned)
    texts = pl.Series([joined.decode(errors="replace")]).str.split(SEPARATOR.decode())[0]
    micros: pl.Series = texts.cast(pl.Decimal(38, 3), strict=False)
    return micros.to_physical().cast(pl.Int64, strict=False)


def _of_aligned(text: bytes) -> Ints | None:
    """Neighbouring times nearly always have the same shape, and then form a matrix of digits."""
    first = text[: text.index(SEPARATOR)]
    whole, _, decimals = first.partition(b".")
    if len(text) % (len(first) + 1) or not 0 < len(whole) <= _MOST_DIGITS - 3 or decimals[3:]:
        return None
    columns = np.frombuffer(text, np.uint8).reshape(-1, len(first) + 1).T.copy()
    total = np.zeros(columns.shape[1], np.uint64)
    for index, column in enumerate(columns):
        if index in (len(whole), len(first)):  # the point and the separator
            if (column != column[0]).any():
                return None
        elif (digits := column - np.uint8(ord("0"))).max() > 9:
            return None
        else:
            total *= np.uint64(10)
            total += digits
    total *= np.uint64(10 ** (3 - len(decimals)))
    return total.astype(np.int64) if total.max() < 1 << 63 else None
