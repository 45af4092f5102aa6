"""The evidence for findings: what the host was in while time was lost, in the counted steps.

A row says that `ns` of a `cause`, over `count` events, goes to the `name` of one `level`.
Each cause has a "total" level; the others are operator, range, line and work.
"""

import numpy as np
import polars as pl

from stepscope.analysis.breakdown import Timeline, idle_until_launch, input_rows
from stepscope.analysis.steps import Steps
from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind, take
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask
from stepscope.trace.links import blocking_calls, launch_times
from stepscope.trace.nesting import innermost, outermost, own_share
from stepscope.trace.schema import Trace

SCHEMA = {
    "cause": pl.String(),
    "level": pl.String(),
    "name": pl.String(),
    "ns": pl.Int64(),
    "count": pl.Int64(),
}
_NAMES_A_LEVEL = 8


def find_causes(trace: Trace, steps: Steps, timeline: Timeline) -> pl.DataFrame:
    if timeline.parts is None:
        return pl.DataFrame(schema=SCHEMA)
    lost = {part: time & steps.on_device for part, time in timeline.parts.items()}
    places = _Places(trace)
    collecting = Intervals.of_rows(trace.host, named(trace.host, vocabulary.GC))
    host_time = lost["host"] - collecting
    launched = steps.on_host.holds(launch_times(trace, "start", -NEVER))
    frames = [
        _total("gc", (lost["host"] & collecting).total, len((collecting & steps.on_host).starts)),
        _total("host", host_time.total, len(np.unique(ints(trace.device, "launch")[launched]))),
        _total("work", lost["compute"].total, int(launched.sum())),
        *_host_evidence(trace, steps, host_time, places),
        *_input_evidence(trace, steps, lost["input"], places),
        *_sync_evidence(trace, steps, host_time, places),
        *_work_evidence(trace, "copy", lost["copy"], places),
        *_work_evidence(trace, "communication", lost["communication"], places),
    ]
    return pl.concat([pl.DataFrame(schema=SCHEMA), *frames])


class _Places:
    """For each host row: the operator, the range and the line of user code that it is in."""

    def __init__(self, trace: Trace) -> None:
        host = trace.host
        parents, operators = ints(host, "parent"), of_kind(host, "operator")
        ranges = of_kind(host, "range") & ~named(host, vocabulary.STEP_RANGE)
        lines = of_kind(host, "python") & named(host, vocabulary.USER_FRAME)
        # The engine's wrapper says less than the node in it, unless the time is its own.
        called = outermost(parents, operators & ~named(host, vocabulary.BACKWARD_NODE))
        self._names = host["name"]
        self._levels = {
            "operator": np.where(called >= 0, called, innermost(parents, operators)),
            "range": innermost(parents, ranges),
            "line": innermost(parents, lines) if lines.any() else np.full(len(host), -1),
        }

    def tally(self, cause: str, rows: Ints, amounts: Ints) -> list[pl.DataFrame]:
        rows, amounts = rows[amounts > 0], amounts[amounts > 0]
        frames = []
        for level, places in self._levels.items():
            found = follow(places, rows)
            frames.append(_ranked(cause, level, take(self._names, found), amounts, found))
        return frames


def _total(cause: str, ns: int, count: int) -> pl.DataFrame:
    return pl.DataFrame([(cause, "total", "", ns, count)], schema=SCHEMA, orient="row")


def _ranked(cause: str, level: str, names: pl.Series, amounts: Ints, events: Ints) -> pl.DataFrame:
    rows = pl.DataFrame({"name": names, "ns": amounts, "event": events}).drop_nulls("name")
    if rows.is_empty():
        return pl.DataFrame(schema=SCHEMA)
    totals = rows.group_by("name").agg(pl.col("ns").sum(), count=pl.col("event").n_unique())
    totals = totals.with_columns(cause=pl.lit(cause), level=pl.lit(level))
    totals = totals.select(pl.col(name).cast(dtype) for name, dtype in SCHEMA.items())
    return totals.sort("ns", "name", descending=[True, False]).head(_NAMES_A_LEVEL)


def _time_in_rows(trace: Trace, time: Intervals, rows: Mask) -> Ints:
    """How much of `time` each of the rows holds outside its children."""
    held = np.zeros(len(rows), np.int64)
    held[rows] = time.time_within(ints(trace.host, "start")[rows], ints(trace.host, "end")[rows])
    return own_share(ints(trace.host, "parent"), held)


def _host_evidence(
    trace: Trace, steps: Steps, idle: Intervals, places: _Places
) -> list[pl.DataFrame]:
    """Idle time goes to the thread that launches next while it is busy, else to the main one."""
    threads = ints(trace.host, "thread")
    launchers = follow(threads, ints(trace.device, "launch"))
    idle_from, until = idle_until_launch(trace)
    amounts = np.zeros(len(threads), np.int64)
    for thread in np.unique(launchers[(until > idle_from) & (launchers != steps.thread)]):
        own, rows = launchers == thread, threads == thread
        awaited = idle & Intervals.of(idle_from[own], until[own])
        amounts += _time_in_rows(trace, awaited, rows)
        idle -= awaited & Intervals.of_rows(trace.host, rows & (ints(trace.host, "parent") < 0))
    amounts += _time_in_rows(trace, idle, threads == steps.thread)
    return places.tally("host", np.arange(len(amounts)), amounts)


def _input_evidence(
    trace: Trace, steps: Steps, idle: Intervals, places: _Places
) -> list[pl.DataFrame]:
    amounts = _time_in_rows(trace, idle, ints(trace.host, "thread") == steps.thread)
    waits = steps.on_host.holds(ints(trace.host, "start")[input_rows(trace, steps)])
    total = _total("input", idle.total, int(waits.sum()))
    return [total, *places.tally("input", np.arange(len(amounts)), amounts)]


def _sync_evidence(
    trace: Trace, steps: Steps, idle: Intervals, places: _Places
) -> list[pl.DataFrame]:
    """A sync costs the idle time after it, up to the lead that the host gave up in it."""
    calls = np.flatnonzero(blocking_calls(trace))
    calls = calls[steps.on_host.holds(ints(trace.host, "start")[calls])]
    calls = calls[np.argsort(ints(trace.host, "end")[calls], kind="stable")]
    starts, ends = ints(trace.host, "start")[calls], ints(trace.host, "end")[calls]
    leads = Intervals.of_rows(trace.device).time_within(starts, ends)
    idle_after = idle.time_within(ends, np.r_[ends[1:], NEVER][: len(ends)])
    # A lead that is not used up before the next sync would have served after that one.
    costs, lead = np.zeros(len(calls), np.int64), 0
    for index, (gained, wanted) in enumerate(zip(leads.tolist(), idle_after.tolist(), strict=True)):
        costs[index] = cost = min(lead + gained, wanted)
        lead += gained - cost
    names = take(trace.host["name"], calls)
    return [
        _total("sync", int(costs.sum()), len(calls)),
        _ranked("sync", "work", names, costs, calls),
        *places.tally("sync", calls, costs),
    ]


def _work_evidence(
    trace: Trace, kind: str, exposed: Intervals, places: _Places
) -> list[pl.DataFrame]:
    work = trace.device.select("name", "start", "end", "launch").filter(of_kind(trace.device, kind))
    amounts = exposed.time_within(ints(work, "start"), ints(work, "end"))
    felt = np.flatnonzero(amounts)
    return [
        _total(kind, exposed.total, len(felt)),
        _ranked(kind, "work", take(work["name"], felt), amounts[felt], felt),
        *places.tally(kind, ints(work, "launch"), amounts),
    ]
