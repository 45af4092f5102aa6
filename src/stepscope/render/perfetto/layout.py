"""Lays captures out as one Chrome trace. trace/export_schema.py has what it adds."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import polars as pl
from isal import isal_zlib

from stepscope.analysis.documents.export import Exhibit
from stepscope.common import markers
from stepscope.common.causes import PARTS
from stepscope.render.perfetto import events
from stepscope.trace import export_schema, vocabulary
from stepscope.trace.columns import ints, named
from stepscope.trace.intervals import Ints

Writer = Callable[[pl.DataFrame], pl.Series]
_EVENTS_A_CHUNK = 20_000
_MARK_TRACKS = {"steps": "XLA steps", "annotation": "XLA annotations", "module": "XLA modules"}


def find_lanes(starts: Ints, ends: Ints, may_nest: bool) -> Ints:
    """Returns the first lane that fits each slice. They are sorted by start, longest first.

    Perfetto drops or hides slices that cross others on their track.
    """
    # Most slices meet no other, and take the first lane without a turn of the loop.
    is_apart = np.maximum.accumulate(ends)[:-1] <= starts[1:]
    crowded = ~(np.r_[True, is_apart] & np.r_[is_apart, True])[: len(starts)]
    lanes = []
    stacks: list[list[int]] = []  # for each lane, the ends of its open slices
    for start, end in zip(starts[crowded].tolist(), ends[crowded].tolist(), strict=True):
        for lane, stack in enumerate(stacks):  # noqa: B007 - the lane is used after the loop
            while stack and stack[-1] <= start:
                stack.pop()
            if not stack or (may_nest and end <= stack[-1]):
                break
        else:
            lane = len(stacks)
            stacks.append([])
        stacks[lane].append(end)
        lanes.append(lane)
    found = np.zeros(len(starts), np.int64)
    found[crowded] = lanes
    return found


class Tracks:
    """Numbers a file's processes and tracks in the order in which they are shown."""

    def __init__(self) -> None:
        self.metadata: list[dict[str, Any]] = []
        self._ids = itertools.count(1)

    def process(self, name: str) -> int:
        pid = next(self._ids)
        self._describe("process", pid, pid, name)
        return pid

    def track(self, pid: int, name: str) -> int:
        tid = next(self._ids)
        self._describe("thread", pid, tid, name)
        return tid

    def place(self, slices: pl.DataFrame, pid: int, name: str, may_nest: bool) -> pl.DataFrame:
        """Adds `pid` and `tid`. Of slices with equal times, the earlier row encloses the later."""
        slices = slices.sort("start", "end", descending=[False, True], maintain_order=True)
        tids = self.lanes(ints(slices, "start"), ints(slices, "end"), pid, name, may_nest)
        return slices.with_columns(pid=pl.lit(pid, pl.Int64), tid=tids)

    def lanes(self, starts: Ints, ends: Ints, pid: int, name: str, may_nest: bool) -> Ints:
        """Each slice's `tid`, on as many new tracks as `find_lanes` needs."""
        lanes = find_lanes(starts, ends, may_nest)
        names = [f"{name} (overlap {n})" if n else name for n in range(lanes.max(initial=-1) + 1)]
        return np.array([self.track(pid, each) for each in names], np.int64)[lanes]

    def _describe(self, what: str, pid: int, tid: int, name: str) -> None:
        for key, value in (("name", name), ("sort_index", tid)):
            event = {"ph": "M", "name": f"{what}_{key}", "pid": pid, "tid": tid}
            self.metadata.append({**event, "args": {key: value}})


def chrome_trace(exhibits: Sequence[Exhibit]) -> Iterator[bytes]:
    base_ns, tracks = min(exhibit.first_ns for exhibit in exhibits), Tracks()
    layouts = [_Layout(exhibit, exhibit.origin_ns - base_ns, tracks) for exhibit in exhibits]
    head = {
        export_schema.VERSION_KEY: export_schema.VERSION,
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": base_ns,
        export_schema.CAPTURES_KEY: [layout.describe() for layout in layouts],
    }
    encode, arrow_ids = msgspec.json.Encoder().encode, itertools.count(1)
    yield encode(head)[:-1] + b',\n"traceEvents":[\n'
    yield events.SEPARATOR.encode().join(map(encode, tracks.metadata))
    for layout in layouts:
        for rows, write in layout.tables(arrow_ids):
            for chunk in rows.iter_slices(_EVENTS_A_CHUNK):
                yield events.SEPARATOR.encode()
                yield write(chunk).str.join(events.SEPARATOR).cast(pl.Binary).item()
    yield b"\n]}\n"


class _Layout:
    """One capture's tables on the file's clock, with a process and a track for every row."""

    def __init__(self, exhibit: Exhibit, shift_ns: int, tracks: Tracks) -> None:
        self._exhibit, self._shift_ns, self._tracks = exhibit, shift_ns, tracks
        trace = exhibit.trace
        self._host_pid = tracks.process(f"{exhibit.title} host")
        self._device_pid = None
        if len(trace.device):
            self._device_pid = tracks.process(
                f"{exhibit.title} {trace.identity.device or 'device'}"
            )
        self._lanes: dict[int, int | None] = {}
        self._derived: list[tuple[pl.DataFrame, str]] = []
        self._add_steps()
        self._host = self._place_host(self._moved(trace.host).with_row_index("row"))
        self._work = self._place_work(self._moved(trace.device))
        self._waits = self._place_waits(trace.waits)
        self._memory = self._place_memory(self._moved(trace.memory))

    def describe(self) -> export_schema.ExportedWindow:
        trace, steps = self._exhibit.trace, self._exhibit.trace.steps
        rows = self._moved(steps.table).select(export_schema.ExportedStep.__struct_fields__)
        return export_schema.ExportedWindow(
            rank=self._exhibit.rank,
            host_pid=self._host_pid,
            device_pid=self._device_pid,
            lanes=self._lanes,
            steps=export_schema.ExportedSteps(
                marker=steps.marker,
                pattern=self._exhibit.pattern,
                thread=steps.thread,
                function=steps.function,
                numbered=steps.numbered,
                on_host_clock=steps.on_host_clock,
                rows=[export_schema.ExportedStep(*row) for row in rows.iter_rows()],
            ),
            marks=[export_schema.MarkedRange(**row) for row in self._moved(trace.marks).to_dicts()],
            device_lost=trace.device_lost,
            clock_offset_ns=self._exhibit.clock_offset_ns,
            **{name: getattr(trace.identity, name) for name in export_schema.IDENTITY},
        )

    def tables(self, arrow_ids: Iterator[int]) -> Iterator[tuple[pl.DataFrame, Writer]]:
        for rows, category in self._derived:
            yield rows, partial(events.derived_events, category=category)
        yield self._host, events.host_events
        yield self._work, events.work_events
        yield self._waits, events.wait_events
        yield self._memory, events.memory_events
        arrows = self._arrows()
        ids = pl.Series(list(itertools.islice(arrow_ids, len(arrows))), dtype=pl.Int64)
        yield arrows.with_columns(id=ids), events.arrow_events

    def _moved(self, table: pl.DataFrame) -> pl.DataFrame:
        return table.with_columns(pl.col("^(start|end|opens|closes|time)$") + self._shift_ns)

    def _derive(self, rows: pl.DataFrame, pid: int, track: str, category: str) -> None:
        if len(rows):
            self._derived.append((self._tracks.place(rows, pid, track, may_nest=False), category))

    def _add_steps(self) -> None:
        trace, pid = self._exhibit.trace, self._device_pid or self._host_pid
        noun = "call" if trace.steps.function else "step"
        note = pl.when("excluded").then(pl.lit(" (excluded)")).otherwise(pl.lit(""))
        name = pl.format(f"{noun} {{}}{{}}", "step", note)
        steps = self._moved(self._exhibit.breakdowns).select(
            "start",
            "end",
            (pl.col(PARTS) / 1e6).name.suffix("_ms"),
            name=name if trace.steps.marker else pl.lit("whole capture"),
        )
        self._derive(steps, pid, "steps", "step")
        for kind, track in _MARK_TRACKS.items():
            self._derive(self._moved(trace.marks).filter(kind=kind), pid, track, "mark")

    def _place(
        self, rows: pl.DataFrame, pid: int, name: str, source_id: int | None
    ) -> pl.DataFrame:
        placed = self._tracks.place(rows, pid, name, may_nest=pid == self._host_pid)
        self._lanes |= dict.fromkeys(placed["tid"].unique().sort(), source_id)
        return placed

    def _place_host(self, host: pl.DataFrame) -> pl.DataFrame:
        pid, training = self._host_pid, self._exhibit.trace.steps.thread
        is_node = pl.col("backward") | pl.Series(named(host, vocabulary.BACKWARD_NODE))
        host = host.with_columns(is_node=is_node, is_frame=pl.col("kind") == "python")
        # Sorted once, since a host can have hundreds of threads.
        order = pl.col("thread").ne_missing(training), "thread", "is_frame", "start", -pl.col("end")
        host = host.sort(order, maintain_order=True)
        threads = host.group_by("thread", maintain_order=True).agg(
            pl.len(), pl.sum("is_frame"), pl.any("is_node")
        )
        starts, ends = ints(host, "start"), ints(host, "end")
        tids, first = np.zeros(len(host), np.int64), 0
        for thread, count, frames, has_nodes in threads.rows():
            name = f"thread {thread}{' (training)' if thread == training else ''}"
            # A range starts and ends inside different stack frames, so they cannot share a track.
            middle, stop = first + count - frames, first + count
            tracks = {name: slice(first, middle), f"{name} Python": slice(middle, stop)}
            for track, rows in tracks.items():
                tids[rows] = self._tracks.lanes(starts[rows], ends[rows], pid, track, may_nest=True)
                self._lanes |= dict.fromkeys(np.unique(tids[rows]).tolist(), thread)
            if has_nodes:
                nodes = host[first:stop].filter("is_node")
                self._derive(_region_runs(nodes), pid, f"{name} regions", "region")
            first = stop
        return host.with_columns(pid=pl.lit(pid, pl.Int64), tid=tids)

    def _place_work(self, work: pl.DataFrame) -> pl.DataFrame:
        pid = self._device_pid or self._host_pid
        placed = [self._place(work.clear(), pid, "", None)]
        for stream in work["stream"].unique().sort():
            rows = work.filter(pl.col("stream").eq_missing(stream))
            placed.append(self._place(rows, pid, f"stream {stream}", stream))
            self._derive(_region_runs(rows), pid, f"stream {stream} regions", "region")
        return pl.concat(placed)

    def _place_waits(self, waits: pl.DataFrame) -> pl.DataFrame:
        """A dependency has no time of its own, so it is an instant at its call."""
        calls = self._host.filter(kind="api").select("correlation", "name", "start", end="start")
        calls = calls.unique("correlation", keep="first", maintain_order=True)
        waits = waits.join(calls, on="correlation", maintain_order="left")
        if self._device_pid is None:
            return waits.clear()
        return self._tracks.place(waits, self._device_pid, "stream waits", may_nest=True)

    def _place_memory(self, memory: pl.DataFrame) -> pl.DataFrame:
        threads = memory["thread"].unique().sort().to_list()
        tids = [
            self._tracks.track(self._host_pid, f"thread {each} allocations") for each in threads
        ]
        self._lanes |= dict(zip(tids, threads, strict=True))
        tid = pl.col("thread").replace_strict(threads, tids, return_dtype=pl.Int64)
        return memory.with_columns(pid=self._host_pid, tid=tid) if threads else memory

    def _arrows(self) -> pl.DataFrame:
        """Links a launch to only its first work on each stream, as a graph has thousands."""
        place = ("pid", "tid", "start")
        first = self._work.unique(["launch", "stream"], keep="first", maintain_order=True)
        calls = self._host.select(*place, launch=pl.col("row").cast(pl.Int64))
        arrows = first.select(*place, "launch").join(
            calls, on="launch", suffix="_launch", maintain_order="left"
        )
        return arrows.filter(pl.col("start") >= pl.col("start_launch"))  # none can point back


def _region_runs(rows: pl.DataFrame) -> pl.DataFrame:
    """A slice for each run of consecutive rows with one region and phase."""
    rows = rows.select("start", "end", "region", "phase").sort("start", maintain_order=True)
    run = pl.col("region").rle_id() + pl.col("phase").rle_id()
    runs = rows.group_by(run.alias("run"), maintain_order=True).agg(
        pl.col("region", "phase").first().cast(pl.String), pl.min("start"), pl.max("end")
    )
    suffixes = {"forward": "", "backward": markers.BACKWARD, "recompute": " (recompute)"}
    name = pl.col("region") + pl.col("phase").replace(suffixes)
    return runs.select("start", "end", name=name).drop_nulls("name")


def gzipped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    packer = isal_zlib.compressobj(wbits=31)
    yield from map(packer.compress, chunks)
    yield packer.flush()
