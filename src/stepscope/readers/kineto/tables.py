"""Gathers a document's batches of events into a frame for each group.

Each batch is packed at once, while its objects are still in the CPU's cache, and they are freed.
"""

import itertools
import re
import struct
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stepscope.readers.kineto.events import NO_NUMBER, Coded, Values
from stepscope.readers.kineto.groups import BEGUN, Grouped
from stepscope.trace.columns import ints
from stepscope.trace.intervals import NEVER, Ints

SEPARATOR = b"\0"
_LISTS = {"shapes", "dtypes", "arguments"}
_TEXTS = _LISTS | {"name", "labels", "collective", "dtype", "group", "group_ranks", "task"}
_TEXTS |= {"flow", "phase"}
_LIST_SPACING = re.compile(r"(?<=[\[,])\s+|\s+(?=\])")
_MOST_PENDING = 150_000  # events
_MOST_DIGITS = 19  # of nanoseconds; an unsigned 64-bit integer holds any such number


class _PendingGroup:
    """The events of one group that are not yet in a frame."""

    def __init__(self) -> None:
        self.size = 0
        self.starts: list[Any] = []  # nanoseconds, or text that waits until there is much of it
        # By column, each batch's numbers by their first row. A batch may lack an optional column.
        self.parts: defaultdict[str, dict[int, NDArray[Any]]] = defaultdict(dict)
        # By column of texts, the number that stands for each distinct one.
        self.codes: defaultdict[str, defaultdict[str | None, int]] = defaultdict(
            lambda: defaultdict(itertools.count(1).__next__, {None: 0})
        )

    def coded(self, name: str, values: Values) -> NDArray[Any]:
        listed = values.distinct if isinstance(values, Coded) else values
        codes = np.fromiter(map(self.codes[name].__getitem__, listed), np.uint32, len(listed))
        return codes.take(values.codes) if isinstance(values, Coded) else codes

    def column(self, name: str) -> pl.Series:
        parts = self.parts.pop(name)
        dtype = next(iter(parts.values())).dtype
        numbers = np.full(self.size, 0 if name in _TEXTS else NO_NUMBER, dtype)
        for row, part in parts.items():
            numbers[row : row + len(part)] = part
        if name not in _TEXTS:
            series, absent = pl.Series(name, numbers), numbers == NO_NUMBER
            return series.set(pl.Series(absent), None) if absent.any() else series
        texts = list(self.codes[name])
        if name in _LISTS:
            texts = [_LIST_SPACING.sub("", text) if text else None for text in texts]
        return pl.Series(name, texts, pl.Categorical).gather(numbers)


class Document:
    """What one JSON document holds. A file has several if traces were concatenated."""

    def __init__(self) -> None:
        self.groups: dict[str, pl.DataFrame] = {}
        self.counts: Counter[str] = Counter()  # of what was mended
        self.unread: Counter[str] = Counter()  # spans, by category
        self.labels: dict[int, str] = {}  # the text of ids that are no numbers
        self.properties: dict[str, object] = {}  # the top-level keys beside the events
        self.events_ended = False  # the array's closing bracket was reached
        self.whole = False  # and so was the end of the document
        self.damage: str | None = None
        self._ids: dict[object, int] = {}
        self._pending: defaultdict[str, _PendingGroup] = defaultdict(_PendingGroup)

    def add(self, batch: Grouped) -> None:
        self.unread.update(batch.unread)
        self.counts["repaired"] += batch.repaired
        for group, columns in batch.columns.items():
            pending, starts = self._pending[group], columns.pop("start")
            pending.starts.append(SEPARATOR.join(starts) if isinstance(starts, list) else starts)
            for name, values in columns.items():
                pack = pending.coded if name in _TEXTS else self._numbers
                pending.parts[name][pending.size] = pack(name, values)
            pending.size += len(starts)
        if sum(pending.size for pending in self._pending.values()) > _MOST_PENDING:
            self.flush()

    def flush(self) -> None:
        """Moves all events so far into `groups`."""
        for group, pending in self._pending.items():
            columns = [self._times(pending.starts), *map(pending.column, list(pending.parts))]
            frame = _timed(pl.DataFrame(columns))
            self.counts["untimed"] += 0 if group.startswith(BEGUN) else pending.size - len(frame)
            frames = [self.groups[group], frame] if group in self.groups else [frame]
            self.groups[group] = pl.concat(frames, how="diagonal", rechunk=False)
        self._pending.clear()

    def _times(self, batches: list[Any]) -> pl.Series:
        parts = []
        for kind, run in itertools.groupby(batches, type):
            if kind is bytes:
                text = SEPARATOR.join(run)
                self.counts["quoted"] += text.count(b'"') // 2
                parts.append(to_nanoseconds(text.replace(b'"', b"")))
            else:
                parts.append(pl.Series(np.hstack([*run])))
        return pl.concat(parts).alias("start")

    def _numbers(self, name: str, values: Any) -> NDArray[Any]:
        code = "d" if name == "dur" else "q"
        if isinstance(values, np.ndarray):
            return np.ascontiguousarray(values, code)
        with suppress(struct.error):
            return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)
        mend = self._id_number if name in ("process", "thread") else self._number
        return np.array(list(map(mend, values)), code)

    def _id_number(self, key: int | float | str) -> int:
        """Process and thread ids as numbers: 7, "7" and "stream 7" are the same one."""
        if key not in self._ids:
            digits = re.fullmatch(r"(?:stream )?(-?\d{1,18})(?:\.0)?\s*", str(key))
            self._ids[key] = int(digits[1]) if digits else -2 - zlib.crc32(str(key).encode())
            if not digits:
                self.labels[self._ids[key]] = str(key)
        return self._ids[key]

    def _number(self, value: object) -> float:
        """What a value that should have been a number stands for."""
        number = value
        if isinstance(value, str):
            with suppress(ValueError):
                number = int(value) if value.isdigit() else float(value)
        if not (isinstance(number, int | float) and -NO_NUMBER > number >= NO_NUMBER):
            return NO_NUMBER
        self.counts["quoted"] += isinstance(value, str)
        return number


def _timed(events: pl.DataFrame) -> pl.DataFrame:
    """Those with a valid time, and an `end` in place of `dur`."""
    starts = ints(events, "start", NEVER)
    is_timed = (starts >= -NEVER) & (starts < NEVER)
    if "dur" not in events.columns:
        return events.filter(is_timed)
    nanoseconds = np.rint(events.drop_in_place("dur").to_numpy() * 1000)
    is_timed &= (nanoseconds >= 0) & (nanoseconds < NEVER)
    ends = starts + np.where(is_timed, nanoseconds, 0).astype(np.int64)
    # Always a copy: Polars gives its memory back once it is freed, and the C library may not.
    return events.hstack([pl.Series("end", ends)])[np.flatnonzero(is_timed)]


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
