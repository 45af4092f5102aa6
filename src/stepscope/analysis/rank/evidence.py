"""When each cause loses time in the counted steps, and what the host was in meanwhile.

A row of evidence says that `ns` of a `cause`, over `count` events, goes to the `name` of a `level`.
Each cause has a "total" level; the usual others are operator, range, line and work. Some causes
have levels of their own, and in that of `bytes` the count is of bytes.
"""

import re
from functools import cached_property
from typing import cast

import numpy as np
import polars as pl

from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, in_blocks, ints, named, of_kind
from stepscope.trace.derived.breakdown import idle_until_launch
from stepscope.trace.derived.loading import LONG_GAP_NS, producing_time
from stepscope.trace.derived.overheads import ALLOCATING
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask, places_of
from stepscope.trace.links import blocking_calls, busy_time, launch_times
from stepscope.trace.nesting import enclosed_by, innermost_of, own_share, sum_into
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import Trace

SCHEMA = {
    "cause": pl.String(),
    "level": pl.String(),
    "name": pl.String(),
    "ns": pl.Int64(),
    "count": pl.Int64(),
}
_NAMES_A_LEVEL = 8
_SLIGHT_SHARE = 0.015  # of the steps' time: half of what a finding needs
_OFFLOADING = re.compile(r"^FSDP::(pre_|all_gather)|^FullyShardedDataParallel\._pre|(?i:offload)")
_LONGEST_CALL_NS = 50_000  # that does not wait
_LARGE_BYTES = 1 << 20
_MODEL_BYTES = 1 << 30  # a step
_LAYERS = 8
_Row = tuple[str, str, str, int, int]


def time_by_cause(trace: RankTrace) -> dict[str, Intervals]:
    """Returns the lost time by cause or part. `host` is without the causes within it."""
    assert trace.breakdown.parts is not None
    lost = {part: time & trace.steps.on_device for part, time in trace.breakdown.parts.items()}
    collecting = Intervals.of_rows(trace.host, named(trace.host, vocabulary.GC))
    overheads = trace.overheads
    # With no device, the compiler's own ranges pass for operators.
    idle = (lost["host"] if len(trace.device) else lost["host"] | lost["compute"]) - collecting
    return lost | {
        "host": lost["host"] - collecting - overheads.time,
        "gc": lost["host"] & collecting,
        "startup": Intervals.union(
            [overheads.startup & t for t in (idle, lost["other"], lost["input"], lost["copy"])]
        ),
        "copy": lost["copy"] - overheads.startup,
        "allocator": idle & overheads.allocating,
        "compiling": idle & overheads.compiling,
        "graph_breaks": idle & overheads.graph_breaks,
        "read_loops": idle & overheads.read_loops,
    }


def sync_time(trace: RankTrace, lost: dict[str, Intervals]) -> tuple[Intervals, Ints, Ints]:
    """The time that blocking calls cost, their host rows, and how much of it is each one's.

    A sync costs the idle time after it, up to the lead that the host gave up in it.
    """
    idle, in_loops = lost["host"], lost["read_loops"]
    calls = np.flatnonzero(blocking_calls(trace))
    calls = calls[trace.steps.on_host.holds(ints(trace.host, "start")[calls])]
    calls = calls[np.argsort(ints(trace.host, "end")[calls], kind="stable")]
    starts, ends = ints(trace.host, "start")[calls], ints(trace.host, "end")[calls]
    leads = busy_time(trace.device).time_within(starts, ends)
    idle_after = idle.time_within(ends, np.r_[ends[1:], NEVER][: len(ends)])
    # A lead that is not used up before the next sync would have served after that one.
    costs, lead = np.zeros(len(calls), np.int64), 0
    for index, (gained, wanted) in enumerate(zip(leads.tolist(), idle_after.tolist(), strict=True)):
        costs[index] = cost = min(lead + gained, wanted)
        lead += gained - cost
    time = _first_after(idle, ends[costs > 0], costs[costs > 0]) | in_loops
    return time, calls, costs + in_loops.time_within(np.r_[-NEVER, ends[:-1]][: len(ends)], ends)


def _first_after(time: Intervals, instants: Ints, amounts: Ints) -> Intervals:
    """The first so much of `time` after each instant."""
    running, wanted = np.cumsum(time.ends - time.starts), time.time_before(instants) + amounts
    last = np.searchsorted(running, wanted)
    return time & Intervals.of(instants, time.ends[last] - (running[last] - wanted))


def find_evidence(trace: RankTrace) -> pl.DataFrame:
    if trace.breakdown.parts is None:
        return pl.DataFrame(schema=SCHEMA)
    lost, places = time_by_cause(trace), _Places(trace)
    collecting = Intervals.of_rows(trace.host, named(trace.host, vocabulary.GC))
    host_time = lost["host"]
    long = host_time.ends - host_time.starts >= LONG_GAP_NS
    launched = trace.steps.on_host.holds(launch_times(trace, "start", -NEVER))
    rows = [
        _total("gc", lost["gc"].total, len((collecting & trace.steps.on_host).starts)),
        _total("host", host_time.total, trace.device["launch"].filter(launched).n_unique()),
        _total("work", lost["compute"].total, int(launched.sum())),
        _total("startup", lost["startup"].total, 1),
        ("host", "long_gaps", "", int((host_time.ends - host_time.starts)[long].sum()), 1),
        ("host", "own", "", _own_time(trace), 1),
        ("input", "producing", "", producing_time(trace), 1),
        ("host", "before_uploads", "", _before_uploads(trace, host_time).total, 1),
        *_host_evidence(trace, host_time, places),
        *_allocator_evidence(trace, lost["allocator"], places),
        *_compile_evidence(trace, lost, places),
        *_input_evidence(trace, lost["input"], places),
        *_sync_evidence(trace, lost, places),
        *_work_evidence(trace, "copy", lost["copy"], places),
        *_copy_evidence(trace, lost["copy"]),
        *_work_evidence(trace, "communication", lost["communication"], places),
    ]
    return pl.DataFrame(rows, schema=SCHEMA, orient="row")


class _Places:
    """For each host row: the operator, the range and the line of user code that it is in."""

    def __init__(self, trace: RankTrace) -> None:
        self._trace, self._host = trace, trace.host
        self._least_ns = _SLIGHT_SHARE * trace.steps.on_device.total

    def matters(self, ns: int) -> bool:
        """A slight loss will be no finding, so the search for its evidence is spared."""
        return ns > self._least_ns

    @cached_property
    def _levels(self) -> dict[str, Mask]:
        host = self._host
        parents = cast(Ints, ints(host, "parent").astype(np.int32))  # to halve the memory
        operators = of_kind(host, "operator")
        lines = of_kind(host, "python") & named(host, vocabulary.USER_FRAME)
        # The engine's wrapper says less than the node in it, unless the time is its own.
        operators &= ~enclosed_by(parents, operators & ~named(host, vocabulary.BACKWARD_NODE))
        levels = {"operator": operators, "range": self._trace.inner_ranges, "line": lines}
        return {level: rows for level, rows in levels.items() if rows.any()}

    def tally(self, cause: str, rows: Ints, amounts: Ints) -> list[_Row]:
        if not self.matters(int(amounts.sum())):
            return []
        rows, amounts = rows[amounts > 0], amounts[amounts > 0]
        found = []
        for level, chosen in self._levels.items():
            places = innermost_of(rows, ints(self._host, "parent"), chosen)
            found += _ranked(cause, level, self._host["name"], places, amounts)
        return found


def _total(cause: str, ns: int, count: int) -> _Row:
    return cause, "total", "", ns, count


def _ranked(cause: str, level: str, names: pl.Series, events: Ints, amounts: Ints) -> list[_Row]:
    """Adds up the amounts by the name of their event, a row of `names` or -1."""
    totals = sum_into(events, amounts, len(names))
    events = np.flatnonzero(totals)
    if not len(events):
        return []
    codes = names.to_physical().to_numpy()[events]
    _, examples, groups, counts = np.unique(codes, True, True, True)
    sums = sum_into(groups, totals[events], len(counts))
    found = zip(names[events[examples]].to_list(), sums.tolist(), counts.tolist(), strict=True)
    largest = sorted(found, key=lambda entry: (-entry[1], entry[0]))[:_NAMES_A_LEVEL]
    return [(cause, level, *entry) for entry in largest]


def _rows_of(trace: Trace, thread: int) -> slice:
    return slice(*np.searchsorted(ints(trace.host, "thread"), [thread, thread + 1]))


def _holders(trace: Trace, times: dict[int | None, Intervals]) -> tuple[Ints, Ints]:
    """The rows that hold some of their thread's time outside their children, and how much."""
    held = np.zeros(len(trace.host), np.int64)
    starts, ends = ints(trace.host, "start"), ints(trace.host, "end")
    for thread, time in times.items():
        rows = slice(0, 0) if thread is None else _rows_of(trace, thread)
        for block in in_blocks(rows.stop - rows.start):
            held[rows][block] = time.time_within(starts[rows][block], ends[rows][block])
    held = own_share(ints(trace.host, "parent"), held)
    return (holders := np.flatnonzero(held)), held[holders]


def _host_evidence(trace: RankTrace, idle: Intervals, places: _Places) -> list[_Row]:
    """Idle time goes to the thread that launches next while it is busy, else to the main one."""
    if not places.matters(idle.total):
        return []
    launchers = follow(ints(trace.host, "thread"), ints(trace.device, "launch"))
    idle_from, until = idle_until_launch(trace)
    helped = np.flatnonzero((until > idle_from) & (launchers != trace.steps.thread))
    gaps = idle & Intervals.of(idle_from[helped], until[helped])
    awaited = launchers[helped[np.searchsorted(idle_from[helped], gaps.starts, side="right") - 1]]
    busy: dict[int | None, Intervals] = {
        thread: Intervals(gaps.starts[own], gaps.ends[own])
        & Intervals.of_rows(trace.host, _rows_of(trace, thread))
        for thread, own in places_of(awaited)
    }
    idle -= Intervals.union(list(busy.values()))
    return places.tally("host", *_holders(trace, busy | {trace.steps.thread: idle}))


def _own_time(trace: RankTrace) -> int:
    """Returns the host's time in the steps, less the calls in which it may have waited."""
    host, calls = trace.host, of_kind(trace.host, "api")
    if not (trace.steps.on_host_clock and (trace.device["launch"] >= 0).any()):
        return 0
    waits = calls & (ints(host, "end") - ints(host, "start") > _LONGEST_CALL_NS)
    others = trace.loading | trace.overheads.time
    return (trace.steps.on_host - Intervals.of_rows(host, waits) - others).total


def _before_uploads(trace: RankTrace, idle: Intervals) -> Intervals:
    """The gaps that end with a copy to the device, as those in which a batch is made do."""
    idle_from, until = idle_until_launch(trace)
    uploads = np.flatnonzero(named(trace.device, vocabulary.UPLOAD))
    return idle & Intervals.of(idle_from[uploads], until[uploads])


def _input_evidence(trace: RankTrace, idle: Intervals, places: _Places) -> list[_Row]:
    if not idle.total:
        return []
    total = _total("input", idle.total, len((trace.loading & trace.steps.on_host).starts))
    return [total, *places.tally("input", *_holders(trace, {trace.steps.thread: idle}))]


def _allocator_evidence(trace: RankTrace, idle: Intervals, places: _Places) -> list[_Row]:
    if not places.matters(idle.total):
        return []
    host = trace.host
    calls = np.flatnonzero(named(host, ALLOCATING) & of_kind(host, "api"))
    starts, ends = ints(host, "start")[calls], ints(host, "end")[calls]
    amounts = idle.time_within(starts, ends)
    return [
        _total("allocator", idle.total, int(trace.steps.on_host.holds(starts).sum())),
        *_ranked("allocator", "work", host["name"], calls, amounts),
        *places.tally("allocator", calls, amounts),
    ]


def _compile_evidence(trace: RankTrace, lost: dict[str, Intervals], places: _Places) -> list[_Row]:
    overheads, in_steps = trace.overheads, trace.steps.on_host
    compiling, between = lost["compiling"], lost["graph_breaks"]
    if not places.matters(total := compiling.total + between.total):
        return []
    compiles = int(in_steps.holds(overheads.compiling.starts).sum())
    breaks = int(in_steps.holds(ints(trace.host, "start")[overheads.breaks]).sum())
    return [
        _total("compile", total, compiles + breaks),
        ("compile", "compiling", "", compiling.total, compiles),
        ("compile", "graph_breaks", "", between.total, breaks),
        *places.tally("compile", *_holders(trace, {trace.steps.thread: between})),
    ]


def _copy_evidence(trace: RankTrace, exposed: Intervals) -> list[_Row]:
    """The bytes of the copies in the steps, and how much exposed time is in parameters' uploads."""
    device, steps = trace.device, trace.steps
    starts, ends, sizes = (ints(device, column) for column in ("start", "end", "bytes"))
    copies = of_kind(device, "copy") & (sizes > 0) & steps.on_device.holds(starts)
    if not (exposed.total and copies.any()):
        return []
    moved = device[["name", "bytes"]].hstack([pl.Series("ns", ends - starts)]).filter(copies)
    sums = moved.group_by("name").agg(pl.sum("ns", "bytes")).rows()
    uploads = np.flatnonzero(copies & named(device, vocabulary.UPLOAD) & (sizes >= _LARGE_BYTES))
    # Batches come a few times a step and in one size; parameters layer by layer, in several.
    turns = len(np.unique(np.cumsum(of_kind(device, "compute"))[uploads]))
    count = len(steps.counted)
    by_layer = turns >= _LAYERS * count and sizes[uploads].sum() >= _MODEL_BYTES * count
    if len(uploads) and not (by_layer and len(np.unique(sizes[uploads])) > 2):
        offloading = Intervals.of_rows(trace.host, named(trace.host, _OFFLOADING))
        uploads = uploads[offloading.holds(launch_times(trace, "start", -NEVER)[uploads])]
    ns = int(exposed.time_within(starts[uploads], ends[uploads]).sum())
    return [
        ("copy", "parameters", "", ns, len(uploads)),
        *(("copy", "bytes", name, time, size) for name, time, size in sums),
    ]


def _sync_evidence(trace: RankTrace, lost: dict[str, Intervals], places: _Places) -> list[_Row]:
    _, calls, costs = sync_time(trace, lost)
    # A sync that follows a copy at once is part of that: of .item(), or of a blocking upload.
    launches, device = ints(trace.device, "launch"), trace.device
    made = np.full(len(trace.host) + 1, -1)
    made[launches] = np.where(of_kind(device, "copy"), np.arange(len(device)), -1)
    made[-1] = -1
    is_stream_sync = named(trace.host, vocabulary.STREAM_SYNCHRONIZE)[calls]
    copies = made[calls - is_stream_sync]
    return [
        ("sync", "loops", "", lost["read_loops"].total, 1),
        _total("sync", int(costs.sum()), len(calls)),
        *_ranked("sync", "work", trace.host["name"], calls, costs),
        *_ranked("sync", "copy", device["name"], copies, costs),
        *places.tally("sync", calls, costs),
    ]


def _work_evidence(trace: Trace, kind: str, exposed: Intervals, places: _Places) -> list[_Row]:
    device, work = trace.device, np.flatnonzero(of_kind(trace.device, kind))
    amounts = exposed.time_within(ints(device, "start")[work], ints(device, "end")[work])
    return [
        _total(kind, exposed.total, int(np.count_nonzero(amounts))),
        *_ranked(kind, "work", device["name"], work, amounts),
        *places.tally(kind, ints(device, "launch")[work], amounts),
    ]
