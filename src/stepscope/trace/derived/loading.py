"""Finds when training waits for data: by the loader's ranges, or else by the batch's upload."""

from typing import TYPE_CHECKING

import numpy as np

from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.intervals import NEVER, Intervals, Mask, distinct

if TYPE_CHECKING:
    from stepscope.trace.rank_trace import RankTrace

LONG_GAP_NS = 2_000_000  # no launch takes so long to prepare
_SMALLEST_BATCH = 1024  # bytes; less is a scalar or an index


def input_rows(trace: "RankTrace") -> Mask:
    """Returns the host events in which training waits for data, but no prefetching thread's."""
    host = trace.host
    launches = ints(trace.device, "launch")[of_kind(trace.device, "compute")]
    training = host["thread"].gather(launches[launches >= 0]).unique()
    on_training_thread = np.isin(ints(host, "thread"), [*training, trace.steps.thread or 0])
    return named(host, vocabulary.INPUT) & ~of_kind(host, "python") & on_training_thread


def loading_time(trace: "RankTrace") -> Intervals:
    if trace.input_rows.any():
        return Intervals.of_rows(trace.host, trace.input_rows)
    return _before_uploads(trace)


def _before_uploads(trace: "RankTrace") -> Intervals:
    """Returns the stretches in which the loop records nothing, and the device awaits an upload."""
    host, device = trace.host, trace.device
    starts, ends, threads = (ints(host, column) for column in ("start", "end", "thread"))
    if not (awaited := named(device, vocabulary.UPLOAD)).any():
        return Intervals.of()
    calls, idle_from = ints(device, "launch"), np.maximum.accumulate(ints(device, "end"))
    awaited &= ints(device, "bytes") >= _SMALLEST_BATCH
    awaited &= follow(starts, calls, -NEVER) - np.r_[NEVER, idle_from][:-1] >= LONG_GAP_NS
    awaited &= np.cumsum(of_kind(device, "compute")) > 0  # before that, the model is uploaded
    if not len(uploads := calls[awaited]):
        return Intervals.of()
    # A pipeline such as DALI uploads from threads of its own, while the loop waits for it.
    launching = distinct(follow(threads, calls))
    own = np.isin(threads, launching) & ~np.isin(threads, threads[uploads])
    own |= threads == trace.steps.thread
    free = ~Intervals.of_rows(host, own & of_kind(host, "api"))
    gaps = np.searchsorted(free.starts, starts[uploads]) - 1
    stretches = Intervals.of(free.starts[gaps], free.ends[gaps].clip(max=ends.max()))
    # What has a name of its own, such as logging or a reward, is not taken for input.
    rows = np.flatnonzero(own & ~of_kind(host, "api"))
    within = stretches.time_within(starts[rows], ends[rows]) == ends[rows] - starts[rows]
    unnamed = stretches - Intervals.of_rows(host, rows[within])
    long = unnamed.ends - unnamed.starts >= LONG_GAP_NS
    return Intervals(unnamed.starts[long], unnamed.ends[long]) - trace.steps.startup.time


def producing_time(trace: "RankTrace") -> int:
    """Returns how long the busiest thread that makes batches beside the loop works in the steps."""
    host = trace.host
    rows = named(host, vocabulary.INPUT) | named(host, vocabulary.INPUT_STAGE)
    rows &= ~trace.input_rows & ~of_kind(host, "python")
    threads = ints(host, "thread")
    busy = (Intervals.of_rows(host, rows & (threads == each)) for each in np.unique(threads[rows]))
    return max(((time & trace.steps.on_device).total for time in busy), default=0)
