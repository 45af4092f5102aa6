"""Gives each instant to one part of the breakdown. docs/report.md states the rules."""

import re
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.common.causes import PARTS
from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.derived.steps import STEPS
from stepscope.trace.intervals import NEVER, Intervals, Ints, disjoint, distinct
from stepscope.trace.links import busy_time, launch_times
from stepscope.trace.schema import Schema, Trace, conform

if TYPE_CHECKING:
    from stepscope.trace.rank_trace import RankTrace

# Times are in nanoseconds. The parts and `gc` are null where the device's work is lost.
STEP_TIMES: Schema = {
    **STEPS,
    "time": pl.Int64(),  # without pauses
    **dict.fromkeys(PARTS, pl.Int64()),
    "gc": pl.Int64(),  # of `host`: collecting garbage
    "work": pl.Int64(),  # the number of device events and collectives
    "events": pl.Int64(),  # the number of all events
    "flops": pl.Float64(),  # where the profile counts them
}
_ALWAYS = ~Intervals.of()
_ARITHMETIC = re.compile("^aten::")
_SHORTEST_WAIT_NS = 50_000
_WAKE_UP_NS = 1_000_000


class Breakdown(Struct, frozen=True):
    parts: dict[str, Intervals] | None  # disjoint; None where the device's work is lost
    paused: Intervals  # in no part and no step


def split_time(trace: "RankTrace") -> Breakdown:
    paused = trace.steps.paused
    if trace.device_lost or trace.steps.markers_only:
        return Breakdown(None, paused)
    claims = _device_claims(trace) if len(trace.device) else _host_claims(trace)
    granted = zip([*claims, "other"], disjoint(paused, *claims.values(), _ALWAYS)[1:], strict=True)
    return Breakdown(dict.fromkeys(PARTS, Intervals.of()) | dict(granted), paused)


def step_times(trace: "RankTrace") -> pl.DataFrame:
    host, device, steps, parts = trace.host, trace.device, trace.steps, trace.breakdown.parts
    starts, ends = ints(steps.table, "start"), ints(steps.table, "end")

    def per_step(times: Ints, amounts: np.ndarray | None = None) -> np.ndarray:
        """Sums by step over events whose `times` are sorted."""
        first, stop = np.searchsorted(times, starts), np.searchsorted(times, ends)
        if amounts is None:
            return stop - first
        running = np.r_[0, np.cumsum(amounts)]
        return np.asarray(running[stop] - running[first])

    collecting = Intervals.of_rows(host, of_kind(host, "range") & named(host, vocabulary.GC))
    collectives = np.sort(ints(host, "start")[named(host, vocabulary.HOST_COLLECTIVE)])
    flops = device["flops"].cast(pl.Float64).fill_null(0).to_numpy()
    work = per_step(ints(device, "start"))
    times = {**parts, "gc": collecting & parts["host"]} if parts else {}
    table = steps.table.with_columns(
        **{name: time.time_within(starts, ends) for name, time in times.items()},
        time=ends - starts - trace.breakdown.paused.time_within(starts, ends),
        work=work + per_step(collectives),
        events=work + per_step(np.sort(ints(host, "start"), kind="stable")),
        flops=per_step(ints(device, "start"), flops) if flops.any() else None,
    )
    return conform(
        table.with_columns(pl.when(~pl.col("lost")).then(pl.col(list(times)))), STEP_TIMES
    )


def totals(trace: Trace) -> dict[str, int] | None:
    """Unions of device work over the whole capture, in nanoseconds."""
    if trace.device.is_empty():
        return None
    compute, communication = _work(trace, "compute"), _work(trace, "communication")
    return {
        "busy": busy_time(trace.device).total,
        "compute": compute.total,
        "communication": communication.total,
        "exposed_communication": (communication - compute).total,
    }


def idle_until_launch(trace: Trace) -> tuple[Ints, Ints]:
    """Returns each piece of work's wait: from an idle device to its launch call's return."""
    idle_from = np.r_[-NEVER, np.maximum.accumulate(ints(trace.device, "end"))[:-1]]
    launched = np.minimum(launch_times(trace, "end", -NEVER), ints(trace.device, "start"))
    return idle_from, launched


def collective_waits(trace: "RankTrace") -> tuple[Ints, Ints, Ints]:
    """Returns a CPU job's waits for collectives, each with the collective's host row.

    No event marks such a wait. It is a stretch in which the thread records nothing, outside
    arithmetic, and which ends about when a collective on another thread does. The event of a
    send or a receive ends when the wait for it does.
    """
    host = trace.host
    starts, ends = ints(host, "start"), ints(host, "end")
    collectives = np.flatnonzero(named(host, vocabulary.HOST_COLLECTIVE))
    own = ints(host, "thread") == trace.steps.thread
    is_message = own & named(host, vocabulary.HOST_MESSAGE)
    own[collectives] = False
    own |= is_message
    collectives, messages = collectives[~is_message[collectives]], np.flatnonzero(is_message)
    ticks = distinct(np.r_[starts[own], ends[own]])
    awaited_from = ticks[np.maximum(np.searchsorted(ticks, ends[messages]) - 1, 0)]
    arithmetic = Intervals.of_rows(host, own & named(host, _ARITHMETIC))
    busy = arithmetic | Intervals.of_rows(host, trace.input_rows | named(host, vocabulary.GC))
    quiet = (np.diff(ticks) >= _SHORTEST_WAIT_NS) & ~busy.holds(ticks[:-1])
    quiet &= ~np.isin(ticks[1:], ends[messages])
    begins, resumes = ticks[:-1][quiet], ticks[1:][quiet]
    if not len(collectives) or not len(begins):
        return awaited_from, ends[messages], messages
    collectives = collectives[np.argsort(ends[collectives], kind="stable")]
    position = np.searchsorted(ends[collectives], resumes, side="right")
    before, after = follow(collectives, position - 1), np.append(collectives, -1)[position]
    early, late = resumes - follow(ends, before, -NEVER), follow(ends, after, NEVER) - resumes
    # The woken thread may run before the worker has stamped the collective's end.
    stamped_late = (late < early) & (late <= (resumes - np.maximum(begins, starts[after])) // 4)
    rows = np.where(stamped_late, after, before)
    until = np.minimum(ends[rows], resumes)
    woke_soon = resumes - until <= np.maximum(_WAKE_UP_NS, until - begins)
    found = (rows >= 0) & (until > begins) & woke_soon
    return (
        np.r_[begins[found], awaited_from],
        np.r_[until[found], ends[messages]],
        np.r_[rows[found], messages],
    )


def _work(trace: Trace, kind: str) -> Intervals:
    return Intervals.of_rows(trace.device, of_kind(trace.device, kind))


def _device_claims(trace: "RankTrace") -> dict[str, Intervals]:
    claims = {kind: _work(trace, kind) for kind in ("compute", "communication", "copy")}
    claims["input"] = trace.loading
    if (trace.device["launch"] >= 0).any():
        nothing_to_come = Intervals.of([ints(trace.device, "end").max()], [NEVER])
        claims["host"] = Intervals.of(*idle_until_launch(trace)) | nothing_to_come
    return claims


def _host_claims(trace: "RankTrace") -> dict[str, Intervals]:
    host = trace.host
    own = ints(host, "thread") == trace.steps.thread
    operators = own & of_kind(host, "operator")
    calls = own & (
        named(host, vocabulary.COLLECTIVE_CALL) | named(host, vocabulary.HOST_COLLECTIVE)
    )
    calls &= ~named(host, vocabulary.HOST_MESSAGE)  # the thread works on while they are under way
    arithmetic = Intervals.of_rows(host, own & named(host, _ARITHMETIC))
    waits = Intervals.of(*trace.collective_waits[:2])
    collecting = Intervals.of_rows(host, named(host, vocabulary.GC))
    in_steps = trace.steps.on_host.holds(ints(host, "start"))
    return {
        "input": trace.loading,
        "communication": waits | (Intervals.of_rows(host, calls) - arithmetic),
        "compute": Intervals.of_rows(host, operators) - collecting,
        # With no operators recorded, Python cannot be told from work.
        "host": _ALWAYS if in_steps[operators].any() else collecting,
    }
