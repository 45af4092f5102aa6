"""When a host thread was blocked, and by which work."""

import re

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.graph import Edge
from stepscope.analysis.replay.work import Work, recorded_waits
from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.intervals import NEVER, Ints, Mask, places_of
from stepscope.trace.links import blocking_calls
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import Trace

_WHOLE_DEVICE = re.compile(r"(Device|Ctx|Thread)Synchronize|^(cuda|hip)Free(Host)?$")
_STREAM = re.compile("StreamSynchronize")
_QUEUE_DEPTH = 1024  # launches that the CUDA driver takes ahead of the device
_SHALLOWEST_QUEUE = 200
_STALL_NS = 10_000
_LONG_STALL_NS = 1_000_000
_CLOCK_SLACK_NS = 2_000


class Waits(Struct, frozen=True):
    """From `begin` to `until` the thread waits for `awaited`. One wait may have several entries."""

    kind: Edge
    thread: Ints
    begin: Ints
    until: Ints
    awaited: Ints


def find_waits(trace: RankTrace, work: Work, opens: int, closes: int) -> list[Waits]:
    if trace.device.is_empty():
        begin, until, rows = trace.collective_waits
        index = np.full(len(trace.host), -1)
        index[work.row] = np.arange(len(work.row))
        inline = np.flatnonzero(work.stream == trace.steps.thread)  # run by the thread itself
        awaited = np.r_[index[rows], inline]
        begin, until = np.r_[begin, work.start[inline]], np.r_[until, work.end[inline]]
        begin = np.maximum(begin, follow(work.issued, awaited))
        kept = (awaited >= 0) & (begin >= opens) & (until <= closes)
        kept &= follow(work.issued, awaited) < until
        thread = np.full(kept.sum(), trace.steps.thread)
        return [Waits(Edge.FIXED, thread, begin[kept], until[kept], awaited[kept])]
    starts = ints(trace.host, "start")
    calls = of_kind(trace.host, "api") & (starts >= opens) & (starts < closes)
    blocking = calls & (blocking_calls(trace) | named(trace.host, _WHOLE_DEVICE))
    copying = np.zeros_like(blocking)
    copying[work.call[work.submitted > -NEVER]] = True
    return [
        _syncs(trace, work, np.flatnonzero(blocking & ~copying)),
        _copies(trace, work, blocking),
        _stalls(trace, work, np.flatnonzero(calls & ~blocking)),
        _queue_limit(work),
    ]


def _syncs(trace: Trace, work: Work, calls: Ints) -> Waits:
    host = trace.host
    begins, ends, threads = (ints(host, column)[calls] for column in ("start", "end", "thread"))
    whole_device = named(host, _WHOLE_DEVICE)[calls]
    record = pl.DataFrame({"row": calls}).join(
        recorded_waits(trace).cast({"row": pl.Int64}).unique("row"),
        on="row",
        how="left",
        maintain_order="left",
    )
    on_event = record["recorded"].is_not_null().to_numpy()
    issued_before = np.where(on_event, ints(record, "recorded"), begins + 1)
    stream = np.where(on_event, ints(record, "on_stream"), ints(record, "stream"))
    guessed = named(host, _STREAM)[calls] & (stream < 0)
    stream[guessed] = _current_streams(work, threads[guessed], begins[guessed])
    entries, awaited = [], []
    last_to_end = np.full(len(calls), -1)
    for candidate in work.streams:
        found = work.last(candidate, issued_before, ends + _CLOCK_SLACK_NS)
        all_done = found == work.last(candidate, issued_before)
        certain = np.flatnonzero((whole_device | (stream == candidate)) & all_done & (found >= 0))
        entries.append(certain)
        awaited.append(found[certain])
        last_to_end = np.where(work.ends(found) > work.ends(last_to_end), found, last_to_end)
    # Whatever it was told to wait for, a call that blocked was released by what ended last.
    blocked = np.flatnonzero(work.ends(last_to_end) > begins)
    entry, target = np.r_[*entries, blocked], np.r_[*awaited, last_to_end[blocked]]
    until = np.clip(work.ends(last_to_end), begins, ends)
    return Waits(Edge.SYNC, threads[entry], begins[entry], until[entry], target)


def _current_streams(work: Work, threads: Ints, times: Ints) -> Ints:
    """The stream of each thread's latest launch, collectives aside."""
    streams = np.full(len(times), -1)
    launched = np.flatnonzero(~of_kind(work.table, "communication"))
    launched = launched[np.argsort(work.issued[launched], kind="stable")]
    by_thread = dict(places_of(work.thread[launched]))
    for thread, calls in places_of(threads):
        own = launched[by_thread.get(thread, slice(0))]
        streams[calls] = follow(
            work.stream[own], np.searchsorted(work.issued[own], times[calls]) - 1
        )
    return streams


def _copies(trace: Trace, work: Work, blocking: Mask) -> Waits:
    """A blocking copy's call waits for the copy itself."""
    returned = follow(ints(trace.host, "end"), work.call)
    until = np.minimum(returned, work.end)
    blocked = np.append(blocking, False)[work.call] & (work.submitted > -NEVER)
    own = np.flatnonzero(blocked & (work.start < returned) & (until > work.submitted))
    # Of several copies under one call, the last stands for all.
    own = own[::-1][np.unique(work.call[own][::-1], return_index=True)[1]]
    return Waits(Edge.SYNC, work.thread[own], work.submitted[own], until[own], own)


def _pending(work: Work, times: Ints) -> Ints:
    issued = np.searchsorted(np.sort(work.issued), times)
    return np.asarray(issued - np.searchsorted(np.sort(work.end), times))


def _stalls(trace: Trace, work: Work, calls: Ints) -> Waits:
    """Calls that took far longer than usual while the launch queue was about at its fullest.

    A very long call counts whatever the queue held, since not all work has its launch in the file.
    """
    rows = trace.host.select("name", "thread", "start", "end")[calls]
    rows = rows.with_columns(pending=_pending(work, ints(rows, "start")))
    duration = pl.col("end") - pl.col("start")
    rows = rows.with_columns(usual=duration.quantile(0.25, "lower").over("name").cast(pl.Int64))
    full = pl.col("pending") >= pl.max_horizontal(_SHALLOWEST_QUEUE, 0.5 * pl.col("pending").max())
    beyond = duration - 3 * pl.col("usual")
    rows = rows.with_columns(full=full).filter(
        (full & (beyond > _STALL_NS)) | ((pl.col("pending") > 0) & (beyond > _LONG_STALL_NS))
    )
    begins, ends = ints(rows, "start"), ints(rows, "end")
    released = np.where(rows["full"], begins, ends - _LONG_STALL_NS // 2)
    by_end = np.argsort(work.end, kind="stable")
    until = ends - ints(rows, "usual")
    awaited = follow(by_end, np.searchsorted(work.end[by_end], ends, side="right") - 1)
    kept = (work.ends(awaited) > released) & (follow(work.issued, awaited) < begins)
    return Waits(Edge.FIXED, ints(rows, "thread")[kept], begins[kept], until[kept], awaited[kept])


def _queue_limit(work: Work) -> Waits:
    """No launch is taken while the queue is full. A graph is one entry."""
    launched = np.flatnonzero(work.submitted > -NEVER)
    launched = launched[np.unique(work.call[launched], return_index=True)[1]]
    launched = launched[np.argsort(work.issued[launched], kind="stable")]
    depth = max(_QUEUE_DEPTH, int(_pending(work, work.issued[launched]).max(initial=0)) + 1)
    waiting, awaited = launched[depth:], launched[: max(len(launched) - depth, 0)]
    kept = work.end[awaited] <= work.submitted[waiting]
    at = work.submitted[waiting[kept]]
    return Waits(Edge.FIXED, work.thread[waiting[kept]], at, at, awaited[kept])
