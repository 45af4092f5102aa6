"""Parses a trace's text, and gathers its batches into a frame for each group of events."""

import re
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from stepscope.readers.kineto.builders import Builder, Numbers, Repeated, TimeColumn, number_in
from stepscope.readers.kineto.groups import BEGUN, Grouped
from stepscope.readers.kineto.text.chunks import Chunks
from stepscope.readers.kineto.text.stream import EventStream
from stepscope.readers.limits import check_traces
from stepscope.readers.source import Progress, Source
from stepscope.trace.columns import ints
from stepscope.trace.intervals import NEVER

_TEXTS = {"name", "labels", "collective", "dtype", "group", "group_ranks", "task", "flow"}
_LISTS = {"shapes", "dtypes", "arguments"}
_LIST_SPACING = re.compile(r"(?<=[\[,])\s+|\s+(?=\])")
_MOST_PENDING = 150_000  # events


@dataclass
class _Pending:
    """The events of one group that are not yet in a frame."""

    size: int = 0
    columns: dict[str, Builder] = field(default_factory=dict)


class Tables:
    """Takes batches of events and gives a frame a group. `counts` tallies what was mended."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.unread: Counter[str] = Counter()  # spans, by category
        self.labels: dict[int, str] = {}  # the text of ids that are no numbers
        self._ids: dict[object, int] = {}
        self._pending: defaultdict[str, _Pending] = defaultdict(_Pending)
        self._frames: defaultdict[str, list[pl.DataFrame]] = defaultdict(list)

    def add(self, batch: Grouped) -> None:
        self.unread.update(batch.unread)
        for group, columns in batch.columns.items():
            pending = self._pending[group]
            for name, values in columns.items():
                if name not in pending.columns:  # an optional one starts when a batch has it
                    pending.columns[name] = self._builder(name)
                pending.columns[name].put(pending.size, values)
            pending.size += len(columns["start"])
        if sum(pending.size for pending in self._pending.values()) > _MOST_PENDING:
            self._flush()

    def finish(self) -> dict[str, pl.DataFrame]:
        self._flush()
        return {
            group: pl.concat(self._frames.pop(group), how="diagonal", rechunk=False)
            for group in list(self._frames)
        }

    def _builder(self, column: str) -> Builder:
        if column == "start":
            return TimeColumn(self.counts)
        if column in _LISTS:
            return Repeated(pl.Categorical, lambda text: _LIST_SPACING.sub("", text) or None)
        if column in _TEXTS:
            return Repeated(pl.Categorical, str)
        if column == "begins":
            return Repeated(pl.Boolean, bool)
        if column in ("process", "thread"):
            return Numbers("q", self._id_number)
        return Numbers("d" if column == "dur" else "q", self._number)

    def _id_number(self, key: int | float | str) -> int:
        """Process and thread ids as numbers: 7, "7" and "stream 7" are the same one."""
        if key not in self._ids:
            digits = re.fullmatch(r"(?:stream )?(-?\d{1,18})(?:\.0)?\s*", str(key))
            self._ids[key] = int(digits[1]) if digits else -2 - zlib.crc32(str(key).encode())
            if not digits:
                self.labels[self._ids[key]] = str(key)
        return self._ids[key]

    def _number(self, value: object) -> int | float | None:
        number = number_in(value)
        self.counts["quoted"] += isinstance(value, str) and number is not None
        return number

    def _flush(self) -> None:
        for group, pending in self._pending.items():
            size, columns = pending.size, pending.columns
            frame = _timed(pl.DataFrame({name: columns[name].finish(size) for name in columns}))
            self.counts["untimed"] += 0 if group.startswith(BEGUN) else size - len(frame)
            self._frames[group].append(frame)
        self._pending.clear()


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


@dataclass(frozen=True)
class Parsed:
    """One JSON document. A file has several if traces were concatenated."""

    groups: dict[str, pl.DataFrame]
    counts: Counter[str]
    unread: Counter[str]
    labels: dict[int, str]
    properties: dict[str, object]
    events_ended: bool  # the array's closing bracket was reached
    whole: bool  # and so was the end of the document
    damage: str | None


def parse(path: Path, progress: Progress | None) -> list[Parsed]:
    source = Source(path, progress)
    with ThreadPoolExecutor(1) as reading, ThreadPoolExecutor(1) as matching:
        stream = EventStream(source, Chunks(source, reading, matching))
        documents = [_parse_document(stream, source)]
        while stream.next_document():
            documents.append(_parse_document(stream, source))
            check_traces(path, len(documents))
    return documents


def _parse_document(stream: EventStream, source: Source) -> Parsed:
    tables = Tables()
    for events in stream:
        tables.add(events)
    groups = tables.finish()
    tables.counts.update(repaired=stream.repaired, skipped=stream.skipped)
    return Parsed(
        groups=groups,
        counts=tables.counts,
        unread=tables.unread,
        labels=tables.labels,
        properties=stream.properties,
        events_ended=stream.events_ended,
        whole=stream.whole,
        damage=None if stream.has_next_document else source.damage,
    )
