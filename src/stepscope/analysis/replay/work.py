"""The work that runs beside the host threads, and what each piece waits for before it starts."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.derived.collectives import collective_rows
from stepscope.trace.intervals import NEVER, Ints
from stepscope.trace.links import blocking_calls, launch_times
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import WORK_KIND, Trace

Pairs = tuple[Ints, Ints]  # work that waits, and the work that it waits for
_SUSPICIOUS_DELAY_NS = 10_000
_GATHER = re.compile("all.?gather", re.IGNORECASE)


@dataclass(frozen=True)
class Work:
    """Arrays with an entry a piece of work, in order of start."""

    table: pl.DataFrame  # name and kind
    row: Ints  # in the trace's `device`; with no device, in its `host`
    stream: Ints
    start: Ints
    end: Ints
    issued: Ints  # when its launch began; -NEVER for the backlog
    call: Ints  # the launch's host row, or -1
    thread: Ints
    submitted: Ints  # when the host handed it over; -NEVER if not within the steps

    @cached_property
    def streams(self) -> dict[int, Ints]:
        return {int(s): np.flatnonzero(self.stream == s) for s in np.unique(self.stream)}

    def last(self, stream: int, issued_before: Ints, ended_by: Ints | int = NEVER) -> Ints:
        """The stream's last work that was issued before, and had ended by, each pair of times."""
        own = self.streams[stream]
        issued = np.searchsorted(np.maximum.accumulate(self.issued[own]), issued_before)
        ended = np.searchsorted(np.maximum.accumulate(self.end[own]), ended_by, side="right")
        return follow(own, np.minimum(issued, ended) - 1)

    def ends(self, indices: Ints) -> Ints:
        return follow(self.end, indices, -NEVER)


def device_work(trace: RankTrace, opens: int, closes: int, follows_host: bool) -> Work:
    host, device = trace.host, trace.device
    starts, calls = ints(device, "start"), ints(device, "launch")
    issued = launch_times(trace, "start", NEVER) if follows_host else starts.copy()
    in_steps = (issued >= opens) & (issued < closes)
    first_start = starts[in_steps].min(initial=NEVER)
    issued = np.where(issued == NEVER, np.where(starts < first_start, -NEVER, starts), issued)
    issued[issued < opens] = -NEVER
    rows = np.flatnonzero((issued < closes) & (ints(device, "end") > opens))
    launched = in_steps & (calls >= 0) & follows_host
    submitted = np.where(launched, _submissions(trace), -NEVER)
    columns = (ints(device, "stream"), starts, ints(device, "end"), issued, calls)
    threads = follow(ints(host, "thread"), calls)
    return Work(
        device.select("name", "kind")[rows],
        rows,
        *(c[rows] for c in (*columns, threads, submitted)),
    )


def _submissions(trace: RankTrace) -> Ints:
    """A launch hands its work over when it returns, or before if the work starts before that."""
    starts, calls = ints(trace.device, "start"), ints(trace.device, "launch")
    begun, returned = launch_times(trace, "start", 0), launch_times(trace, "end", 0)
    # A blocking copy that had to queue was handed over at once; the rest of its call is a wait.
    previous_end = trace.device.select(pl.col("end").shift(1).over("stream"))
    queued = follow(blocking_calls(trace).astype(np.int64), calls, 0).astype(bool)
    queued &= (ints(previous_end, "end", -NEVER) > begun) & (starts < returned)
    return np.where(queued, begun, np.clip(starts, begun, returned))


def host_collectives(trace: RankTrace, opens: int, closes: int) -> Work:
    """A collective is under way from the moment it is handed to a free worker thread."""
    host, thread = trace.host, trace.steps.thread or 0
    rows = collective_rows(trace)
    starts = ints(trace.collectives, "start") - trace.identity.origin_ns
    order = np.argsort(starts, kind="stable")
    rows, starts = rows[order], starts[order]
    ends, workers = (ints(host, column)[rows] for column in ("end", "thread"))
    kept = (ends > opens) & (starts < closes)
    rows, starts, ends, workers = rows[kept], starts[kept], ends[kept], workers[kept]
    handing = named(host, vocabulary.BACKEND_CALL) & (ints(host, "thread") == thread)
    handed = ints(host, "start")[handing & (ints(host, "start") >= opens)]
    # Workers take calls in turn, so each has the latest call that its successor has not.
    call = np.searchsorted(handed, starts, side="right") - 1
    turn = np.arange(len(call))
    call = np.minimum.accumulate((call - turn)[::-1])[::-1] + turn
    issued = np.where(call >= 0, follow(handed, np.maximum(call, -1)), starts)
    is_message = named(host, vocabulary.HOST_MESSAGE)[rows] & (workers == thread)
    issued = np.where(workers == thread, starts, issued)
    issued[issued < opens] = -NEVER
    frame = pl.DataFrame({"end": ends, "worker": workers})
    free = ints(frame.select(pl.col("end").shift(1).over("worker")), "end", -NEVER)
    starts = np.where(issued > -NEVER, np.minimum(np.maximum(issued, free), starts), starts)
    table = host.select("name", kind=pl.lit("communication", WORK_KIND))[rows]
    workers[is_message] = -NEVER + _lanes(starts[is_message], ends[is_message])
    none = np.full(len(rows), -1)
    return Work(
        table, rows, workers, starts, ends, issued, none, np.full(len(rows), thread), issued
    )


def _lanes(starts: Ints, ends: Ints) -> Ints:
    """Messages are under way side by side. Each takes the first lane that is free."""
    free_from: list[int] = []
    lanes = np.empty(len(starts), np.int64)
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        lane = next((at for at, free in enumerate(free_from) if free <= start), len(free_from))
        lanes[index], free_from[lane : lane + 1] = lane, [end]
    return lanes


def stream_order(work: Work) -> tuple[Pairs, Pairs]:
    """Work that follows other work's end on its stream, and work that starts during it."""
    previous, finished = np.full(len(work.row), -1), np.full(len(work.row), -1)
    for own in work.streams.values():
        previous[own[1:]] = own[:-1]
        by_end = np.argsort(work.end[own], kind="stable")
        found = follow(by_end, np.searchsorted(work.end[own][by_end], work.start[own], "right") - 1)
        # Work of no duration ends as it starts, but does not precede itself.
        finished[own] = follow(own, np.minimum(found, np.arange(len(own)) - 1))
    after, during = np.flatnonzero(finished >= 0), np.flatnonzero(work.ends(previous) > work.start)
    return (after, finished[after]), (during, previous[during])


def waits_between_streams(trace: Trace, work: Work, ready: Ints) -> Pairs:
    """`ready` is when each piece could have started by its launch and its own stream."""
    recorded = _recorded(trace, work)
    pairs = [recorded if len(recorded[0]) else _implied(trace, work)]
    ready = ready.copy()
    np.maximum.at(ready, pairs[0][0], work.end[pairs[0][1]])
    pairs.append(_by_timing(work, ready))
    waiting, awaited = map(np.concatenate, zip(*pairs, strict=True))
    return waiting, awaited


def recorded_waits(trace: Trace) -> pl.DataFrame:
    """The trace's `waits` with the host `row` and `start` of the call, and the record's time."""
    calls = trace.host.select("correlation", "start").with_row_index("row")
    wanted = pl.concat([trace.waits["correlation"], trace.waits["on_correlation"]])
    calls = calls.filter(calls["correlation"].is_in(wanted.implode()))
    calls = calls.unique("correlation", keep="first")
    records = calls.select(on_correlation="correlation", recorded="start")
    waits = trace.waits.join(calls, on="correlation")
    return waits.join(records, on="on_correlation", how="left").sort("start")


def _recorded(trace: Trace, work: Work) -> Pairs:
    waiting, awaited = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    waits = recorded_waits(trace).drop_nulls(["stream", "on_stream", "recorded"])
    for (stream, on_stream), rows in waits.group_by("stream", "on_stream", maintain_order=True):
        if stream in work.streams and on_stream in work.streams and stream != on_stream:
            own = work.streams[stream]
            position = np.searchsorted(np.maximum.accumulate(work.issued[own]), ints(rows, "start"))
            waiting.append(np.append(own, -1)[position])
            awaited.append(work.last(on_stream, ints(rows, "recorded")))
    return _consistent(work, np.concatenate(waiting), np.concatenate(awaited))


def _implied(trace: Trace, work: Work) -> Pairs:
    """With no records: a collective, and the launch after a stream wait, follow other streams.

    Of each other stream they follow the work launched last, if it really had ended by then.
    """
    is_wait = of_kind(trace.host, "api") & named(trace.host, vocabulary.STREAM_WAIT)
    by_issue = np.argsort(work.issued, kind="stable")
    following = np.searchsorted(work.issued[by_issue], ints(trace.host, "start")[is_wait])
    waiters = np.union1d(
        by_issue[following[following < len(by_issue)]],
        np.flatnonzero(of_kind(work.table, "communication")),
    )
    waiters = waiters[work.issued[waiters] > -NEVER]
    gathers = np.append(named(work.table, _GATHER), False)
    waiting, awaited = [waiters[:0]], [waiters[:0]]
    for stream in work.streams:
        others = waiters[work.stream[waiters] != stream]
        last = work.last(stream, work.issued[others])
        # Sharded training prefetches, so the gather that is needed is not the last one launched.
        finished = work.last(stream, work.issued[others], work.start[others])
        waiting.append(others)
        awaited.append(np.where(gathers[last], finished, last))
    return _consistent(work, np.concatenate(waiting), np.concatenate(awaited))


def _by_timing(work: Work, ready: Ints) -> Pairs:
    """Work that started late was waiting for whatever ended last before it."""
    late = np.flatnonzero(work.start - ready > _SUSPICIOUS_DELAY_NS)
    awaited = np.full(len(late), -1)
    for stream in work.streams:
        found = work.last(stream, work.issued[late] + 1, work.start[late])
        better = (work.ends(found) > np.maximum(work.ends(awaited), ready[late])) & (found < late)
        awaited[better] = found[better]
    return _consistent(work, late, awaited)


def _consistent(work: Work, waiting: Ints, awaited: Ints) -> Pairs:
    known = (awaited >= 0) & (waiting > awaited)
    waiting, awaited = waiting[known], awaited[known]
    kept = work.end[awaited] <= work.start[waiting]
    return waiting[kept], awaited[kept]
