"""Finds times that cannot be true: of single events, and of the device's whole clock.

One absurd event would swallow every later step. Work starts after its launch, and ends before a
call that waits for it returns.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from stepscope.common.errors import Notice
from stepscope.common.text import format_ms, plural
from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, in_categories, ints, named, of_kind
from stepscope.trace.intervals import NEVER, Ints, Mask
from stepscope.trace.links import blocking_calls, launch_times
from stepscope.trace.schema import RUNTIME_WORK, Trace

_TOLERANCE_NS = 50_000
_LATENCY_NS = 5_000  # about the least that a launch takes to start work, or a sync to see its end
_FEWEST_PROMPT = 3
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


def align_clocks(trace: Trace) -> Trace:
    """Moves the device's events where one offset mends every conflict, and warns of any."""
    launched = launch_times(trace, "start", NEVER)
    early = (launched - ints(trace.device, "start"))[launched < NEVER]
    if not len(early):
        return trace
    late = _after_syncs(trace)
    least, most = int(early.max()), -int(late.max(initial=-NEVER))  # the bounds of the offset
    if least <= 0 and most >= -_TOLERANCE_NS:
        return trace
    conflicts = early[early > 0] if least > 0 else late[late > _TOLERANCE_NS]
    # One odd event is no reason to move all the others, unless nothing else would fit.
    is_steady = (conflicts > conflicts.max() / 2).sum() > 1 or most - least < 2 * _TOLERANCE_NS
    # An idle device starts work at once, whereas a sync may be called long after the work ended.
    is_prompt = _after_idling(trace)[launched < NEVER] & (early > least - _TOLERANCE_NS)
    fits_launches = is_prompt.sum() >= _FEWEST_PROMPT
    outcome = "the clocks disagree, and the times were kept"
    if least <= most and conflicts.max() > _TOLERANCE_NS and (is_steady or fits_launches):
        margin = min(_LATENCY_NS, (most - least) // 2)
        offset = least + margin if least > 0 or fits_launches else most - margin
        trace = _moved(trace, offset)
        outcome = f"the device's clock was off, so its events were moved by {offset / 1e6:+.3f} ms"
    elif conflicts.max() > _TOLERANCE_NS:
        outcome += ", so the causes of idle time may be wrong"
    kind, what = (
        ("before_launch", f"{plural(len(conflicts), 'device event')} stamped before the launch")
        if least > 0
        else ("after_sync", f"{plural(len(conflicts), 'sync')} ended before the awaited work")
    )
    message = f"{what}, by up to {format_ms(conflicts.max() / 1e6)}: {outcome}"
    notice = Notice(kind, trace.identity.source, len(conflicts), message)
    return replace(trace, notices=(*trace.notices, notice))


def _after_idling(trace: Trace) -> Mask:
    starts, ends = ints(trace.device, "start"), ints(trace.device, "end")
    busy_until: Ints = np.r_[starts[:1], np.maximum.accumulate(ends)[:-1]]
    return starts - busy_until > _TOLERANCE_NS


def _after_syncs(trace: Trace) -> Ints:
    """Returns how long after a sync's return its work ended, where that work is certain."""
    host, device = trace.host, trace.device
    starts, returns = ints(host, "start"), ints(host, "end")
    calls, ends = ints(device, "launch"), ints(device, "end")
    blocks = blocking_calls(trace)
    if not blocks.any():
        return np.empty(0, np.int64)
    downloads = named(device, vocabulary.DOWNLOAD) & (calls >= 0)
    own = downloads & blocks[calls]
    lateness = [ends[own] - returns[calls[own]]]
    # A download is followed by a sync of its stream, as in `.item()`.
    api = np.append(np.flatnonzero(of_kind(host, "api")), -1)
    following = api[np.searchsorted(api[:-1], calls[downloads], side="right")]
    is_stream_sync = np.append(blocks & named(host, vocabulary.STREAM_SYNCHRONIZE), False)
    parents = ints(host, "parent")
    paired = is_stream_sync[following] & (parents[following] == parents[calls[downloads]])
    paired &= parents[following] >= 0
    lateness.append((ends[downloads] - returns[following])[paired])
    if not trace.shares_host:  # else a sync may be another device's
        drains = blocks & named(host, vocabulary.DEVICE_SYNCHRONIZE)
        if device["stream"].n_unique() == 1:
            drains |= is_stream_sync[:-1]
        handed = launch_times(trace, "end", NEVER)
        order = np.argsort(handed, kind="stable")
        before = np.searchsorted(handed[order], starts[drains]) - 1
        lateness.append(
            follow(np.maximum.accumulate(ends[order]), before, -NEVER) - returns[drains]
        )
    return np.concatenate(lateness)


def _moved(trace: Trace, offset: int) -> Trace:
    times = pl.col("start", "end")
    on_device = pl.when(pl.col("kind") != "annotation").then(offset).otherwise(0)
    return replace(
        trace,
        device=trace.device.with_columns(times + offset),
        marks=trace.marks.with_columns(times + on_device),
        gaps=trace.gaps.with_columns(times + offset),
    )
