"""Finds events whose times cannot be true. One such event would swallow every later step."""

import numpy as np
import polars as pl

from stepscope.trace import vocabulary
from stepscope.trace.columns import in_categories, ints, named
from stepscope.trace.intervals import NEVER, Ints, Mask
from stepscope.trace.schema import RUNTIME_WORK

_HOUR_NS = 3600 * 10**9
_MOST_SUSPECTS = 100


def absurd_host_events(host: pl.DataFrame, device: pl.DataFrame) -> Mask:
    """Finds events that end an hour after all else began, or reach far beyond their neighbours."""
    starts, ends = ints(host, "start"), ints(host, "end")
    if not len(starts):
        return np.zeros(0, bool)
    last = max(starts.max(), ints(device, "start").max(initial=-NEVER))
    first = min(ends.min(), ints(device, "end").min(initial=NEVER))
    # One that begins far too early is one that ends far too late, if time runs backwards.
    overlong = _overlong(host, starts, ends, last) | _overlong(host, -ends, -starts, -first)
    return np.asarray(overlong | (ends > last + _HOUR_NS))


def _overlong(host: pl.DataFrame, starts: Ints, ends: Ints, last: int) -> Mask:
    """Finds events that outlast their caller or the next step, and as long again as all else."""
    is_suspect, found = ends > 2 * last - starts.min(), np.zeros(len(host), bool)
    if not is_suspect.any():
        return found
    threads, is_step = ints(host, "thread"), named(host, vocabulary.NUMBERED_STEP)
    for row in np.flatnonzero(is_suspect)[:_MOST_SUSPECTS]:
        beside = (threads == threads[row]) & ~is_suspect
        # Ends are rounded, so a neighbour must be well under way to count as a caller.
        outlives_caller = (starts < starts[row]) & (ends > starts[row] + 2_000)
        holds_next_step = is_step & is_step[row] & (starts > starts[row])
        found[row] = (beside & outlives_caller).any() or (beside & holds_next_step).any()
    return found


def absurd_work(host: pl.DataFrame, device: pl.DataFrame, launched: Ints) -> Mask:
    """Work that ends an hour after the host's, or far behind what its stream was given later."""
    starts, ends = ints(device, "start"), ints(device, "end")
    if not len(starts):
        return np.zeros(0, bool)
    times = ints(host, "start") if len(host) else starts
    span, last = times.max() - times.min(), max(times.max(), ints(host, "end").max(initial=-NEVER))
    absurd: Mask = ends > max(last, np.median(starts)) + _HOUR_NS
    if ends.max() <= last + span:
        return absurd
    # Work that lost its launch still has that launch's number.
    first = pl.when(pl.col("correlation").is_not_null()).then(pl.min("start").over("correlation"))
    begun = ints(device.select(start=first.otherwise("start")), "start")
    queued = device.select("stream", "end").with_columns(
        launched=np.where(launched < NEVER, launched, begun), row=pl.int_range(pl.len())
    )
    # The kernels of one graph launch may overlap, so each is held against later launches only.
    earliest_later = (
        queued.group_by("stream", "launched")
        .agg(pl.col("end").max())
        .sort("launched")
        .with_columns(end=pl.col("end").cum_min(reverse=True).shift(-1).over("stream"))
    )
    queued = queued.join(earliest_later, on=["stream", "launched"], suffix="_later")
    overtaken = queued.filter(pl.col("end") - pl.col("end_later") > span, pl.col("end") > last)
    absurd[ints(overtaken, "row")] |= in_categories(device, *RUNTIME_WORK)[ints(overtaken, "row")]
    return absurd
