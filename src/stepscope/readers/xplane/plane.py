"""One plane's events as a frame, with a column for each stat that is asked for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl
from google.protobuf.message import DecodeError

from stepscope.common.errors import InputError
from stepscope.readers.protos import Layout, Message, decode, message_class, whole_bytes
from stepscope.readers.source import Progress, Source
from stepscope.readers.xplane.wire import Field, Ints, Messages
from stepscope.trace.beside import in_pairs
from stepscope.trace.columns import by_distinct_rows
from stepscope.trace.schema import nulls

Stats = Mapping[str, type[pl.DataType]]  # a stat's name, and Int64, Float64 or Categorical
Piece = TypeVar("Piece")
_Batch = list[tuple[Message, slice]]  # parts of lines
UNIX_TIME_FROM_NS = 10**17  # earlier timestamps count from the start of the capture
_EVENTS_AT_ONCE = 1 << 16
_STORED_AS = {"scope": "name"}  # this stat's own name is taken by the event's
# Field numbers of xplane.proto.
_KEY, _VALUE = 1, 2  # of a map's entry
_NAME, _DISPLAY_NAME, _METADATA_STATS = 2, 4, 5
_METADATA_ID, _OFFSET_PS, _DURATION_PS, _EVENT_STATS, _OCCURRENCES = 1, 2, 3, 4, 5
_DOUBLE, _UNSIGNED, _SIGNED, _STRING, _REFERENCE = 2, 3, 4, 5, 7
# Of xplane.proto, what we use. The numerous messages stay bytes, for `wire` to decode in bulk.
_LAYOUT: Layout = {
    "Line": {1: "int64 id", 2: "bytes name", 3: "int64 timestamp_ns", 4: "repeated bytes events"},
    "Plane": {
        2: "bytes name",
        3: "repeated Line lines",
        4: "repeated bytes event_metadata",
        5: "repeated bytes stat_metadata",
        6: "repeated bytes stats",
    },
    "Space": {
        1: "repeated Plane planes",
        2: "repeated bytes errors",
        3: "repeated bytes warnings",
        4: "repeated bytes hostnames",
    },
}


class Plane:
    def __init__(self, message: Message, origin_ns: int = 0) -> None:
        self.name = decode(message.name)
        self.lines: list[Message] = [line for line in message.lines if line.events]
        self.event_count = sum(len(line.events) for line in self.lines)
        self.dropped: list[int] = []  # of each batch: events with no proper start and end
        self._message = message
        self._origin_ns = origin_ns

    def lines_named(self, *names: str) -> list[Message]:
        return [line for line in self.lines if decode(line.name) in names]

    def stats(self, wanted: Stats) -> dict[str, Message]:
        """The plane's own stats; None for those that it lacks."""
        stats = Messages.join(list(self._message.stats))
        columns = self._spread(np.zeros(stats.count, np.int64), stats, 1, wanted)
        return {column.name: column.item() for column in columns}

    def events(self, lines: Sequence[Message], wanted: Stats) -> pl.DataFrame:
        """`line` (its id), `name`, `display_name`, `start`, `end` and the stats."""
        events = pl.concat(self._decode_events(batch, wanted) for batch in _batches(lines))
        used = np.unique(events["id"].to_numpy()) if len(events) < _EVENTS_AT_ONCE else None
        return self._with_metadata(events, self._metadata(wanted, used), wanted)

    def pieces(self, wanted: Stats, then: Callable[[pl.DataFrame], Piece]) -> Iterator[Piece]:
        """What `then` makes of the events of all lines, a few at a time."""
        metadata = self._metadata(wanted)

        def piece(batch: _Batch) -> Piece:
            return then(self._with_metadata(self._decode_events(batch, wanted), metadata, wanted))

        return in_pairs(self.event_count, piece, list(_batches(self.lines)))

    def _with_metadata(
        self, events: pl.DataFrame, metadata: pl.DataFrame, wanted: Stats
    ) -> pl.DataFrame:
        """A stat that all events of a name share is stored once, beside the name."""
        rows = _find(events["id"].to_numpy(), metadata["id"].to_numpy()[:-1])
        shared = [name for name in wanted if metadata[name].count()]
        found = metadata[["name", "display_name", *shared]][pl.Series(rows.astype(np.uint32))]
        own = [name for name in shared if events[name].count()]
        merged = (events[name].fill_null(found[name]) for name in own)
        return pl.DataFrame({c.name: c for c in (*events.drop("id"), *found, *merged)})

    def _decode_events(self, batch: _Batch, wanted: Stats) -> pl.DataFrame:
        raw = [line.events[part] for line, part in batch]
        events, counts = Messages.join(list(chain.from_iterable(raw))), list(map(len, raw))
        lines = np.array([line.id for line, _ in batch], np.int64)
        stamps = np.array([line.timestamp_ns for line, _ in batch], np.int64)
        timestamps = (stamps - self._origin_ns * (stamps >= UNIX_TIME_FROM_NS)).repeat(counts)
        offsets = events.column(_OFFSET_PS)
        columns = {
            "line": lines.repeat(counts),
            "id": events.column(_METADATA_ID),
            "start": timestamps + offsets // 1000,
            "end": timestamps + (offsets + events.column(_DURATION_PS)) // 1000,
        }
        stats = self._spread(
            *events.inner(_EVENT_STATS, self._stat_names.ids_of(wanted)), events.count, wanted
        )
        # An event with a number of occurrences is a total, and has no start.
        timed = (events.column(_OCCURRENCES) == 0) & (columns["end"] >= columns["start"])
        self.dropped.append(int(np.count_nonzero(~timed)))
        frame = pl.DataFrame(columns).hstack(stats)
        return frame if timed.all() else frame.filter(pl.Series(timed))

    @cached_property
    def _event_entries(self) -> tuple[list[bytes], Ints]:
        entries = list(self._message.event_metadata)
        return entries, Messages.join(entries).column(_KEY)

    def _metadata(self, wanted: Stats, ids: Ints | None = None) -> pl.DataFrame:
        entries, keys = self._event_entries
        used = np.flatnonzero(np.isin(keys, keys if ids is None else ids))
        owners, values = Messages.join(list(map(entries.__getitem__, used.tolist()))).inner(_VALUE)
        ids, firsts = np.unique(keys[used][owners], return_index=True)
        columns = {
            "name": values.text_column(_NAME).cast(pl.Categorical),
            "display_name": values.text_column(_DISPLAY_NAME).cast(pl.Categorical),
        }
        stats = self._spread(
            *values.inner(_METADATA_STATS, self._stat_names.ids_of(wanted)), values.count, wanted
        )
        known = pl.DataFrame(columns).hstack(stats)[firsts].hstack([pl.Series("id", ids)])
        unknown = pl.DataFrame(
            {"name": ["(unnamed)"], "id": [0]}, {"name": pl.Categorical, "id": pl.Int64}
        )
        return pl.concat([known, unknown], how="diagonal", rechunk=True)

    @cached_property
    def _stat_names(self) -> "_StatNames":
        return _StatNames(Messages.join(list(self._message.stat_metadata)))

    def _spread(self, owners: Ints, stats: Messages, rows: int, wanted: Stats) -> list[pl.Series]:
        """A column for each wanted stat, with a row for each message that can hold stats."""
        names = self._stat_names
        slot = names.positions_in(wanted)[names.find(stats.column(_METADATA_ID))]
        fields = {number: stats.integers(number) for number in (_UNSIGNED, _SIGNED, _REFERENCE)}
        fields |= {_DOUBLE: stats.doubles(_DOUBLE), _STRING: stats.sized(_STRING)}
        # Values go into one pool for each type, whose first entry is null.
        pools = {dtype: pl.Series([None], dtype=dtype) for dtype in wanted.values()}
        places = np.zeros((len(wanted), rows), np.uint32)
        for dtype, pool in pools.items():
            has_type = np.array([*(other is dtype for other in wanted.values()), False])[slot]
            for number, field in fields.items():
                found = field.where(has_type)
                if count := len(found.owner):
                    places[slot[found.owner], owners[found.owner]] = len(pool) + np.arange(count)
                    pool.extend(_convert(self._values(stats, number, found), dtype))
        return [
            pools[dtype][pl.Series(place)].alias(name) if place.any() else nulls(name, dtype, rows)
            for (name, dtype), place in zip(wanted.items(), places, strict=True)
        ]

    def _values(self, stats: Messages, number: int, field: Field) -> pl.Series:
        if number == _STRING:
            return stats.texts(field.value, field.end)
        if number == _REFERENCE:
            return self._stat_names.texts.gather(self._stat_names.find(field.value))
        return pl.Series(field.value.view(np.float64) if number == _DOUBLE else field.value)


def _batches(lines: Sequence[Message]) -> Iterator[_Batch]:
    """Long lines are cut up, and short ones share a batch."""
    batch, count = _Batch(), 0
    for line in lines:
        for first in range(0, len(line.events), _EVENTS_AT_ONCE):
            batch.append((line, slice(first, first + _EVENTS_AT_ONCE)))
            if (count := count + len(line.events) - first) >= _EVENTS_AT_ONCE:
                yield batch
                batch, count = _Batch(), 0
    yield batch


class _StatNames:
    """The names of a plane's stats, and the strings that stats refer to."""

    def __init__(self, entries: Messages) -> None:
        owners, values = entries.inner(_VALUE)
        self._ids, order = np.unique(entries.column(_KEY)[owners], return_index=True)
        texts = values.text_column(_NAME).gather(order).extend_constant(None, 1)
        self.texts = texts.cast(pl.Categorical).rechunk()  # the last stands for unknown ids
        self._positions: dict[tuple[str, ...], Ints] = {}

    def find(self, ids: Ints) -> Ints:
        """Rows of `texts`."""
        return _find(ids, self._ids)

    def ids_of(self, stats: Stats) -> Ints:
        return self._ids[self.positions_in(stats)[:-1] >= 0]

    def positions_in(self, stats: Stats) -> Ints:
        """For each row of `texts`, where it is among the wanted names, or -1."""
        wanted = tuple(stats)
        if wanted not in self._positions:
            known = {_STORED_AS.get(name, name): index for index, name in enumerate(wanted)}
            self._positions[wanted] = np.array([known.get(text, -1) for text in self.texts])
        return self._positions[wanted]


def _find(ids: Ints, known: Ints) -> Ints:
    """Where each id is among the sorted known ones; one past their end if it is not."""
    if len(known) and int(known[-1]) - int(known[0]) == len(known) - 1:  # as writers number them
        return np.asarray(np.minimum((ids - known[0]).view(np.uint64), len(known)), np.int64)
    rows = np.searchsorted(known, ids)
    return np.where(np.append(known, 0)[rows] == ids, rows, len(known))


def _convert(values: pl.Series, dtype: type[pl.DataType]) -> pl.Series:
    """Writers are free to store a number as text, or a name as a number."""
    if values.dtype != dtype and pl.Categorical in (values.dtype, dtype):
        values = values.cast(pl.String)
    return values.cast(dtype, strict=False)


def by_name(names: pl.Series, **columns: pl.Expr) -> list[pl.Series]:
    """Evaluates expressions over the column `name` once for each distinct name, not each event."""
    keys = names.alias("name").to_frame()
    return by_distinct_rows(keys, lambda distinct: distinct.select(**columns)).get_columns()


def read_space(path: Path, progress: Progress | None) -> Message:
    if ".riegeli" in path.suffixes:
        raise InputError(
            f"{path}: is a continuous profile, which stepscope cannot read; record a window "
            "with jax.profiler.trace"
        )
    if not (data := whole_bytes(Source(path, progress))):
        raise InputError(
            f"{path}: is empty, which is what XLA leaves when a capture is over 2 GB; "
            "record fewer steps"
        )
    try:
        return message_class(_LAYOUT, "Space").FromString(memoryview(data))
    except DecodeError:
        cause = "is cut short, damaged, or no XPlane profile; copy it again in binary mode"
        raise InputError(f"{path}: {cause}") from None
