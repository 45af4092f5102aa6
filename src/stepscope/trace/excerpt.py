"""Cuts a stretch of time out of a linked trace."""

from dataclasses import replace
from typing import TypeVar

import numpy as np
import polars as pl

from stepscope.trace.columns import ints
from stepscope.trace.intervals import NEVER, Ints
from stepscope.trace.links import launch_times
from stepscope.trace.schema import Trace

AnyTrace = TypeVar("AnyTrace", bound=Trace)


def cut(trace: AnyTrace, start: int, end: int) -> AnyTrace:
    """The events that touch `start` to `end`, the work launched then, and what they link to."""
    touches = (pl.col("end") >= start) & (pl.col("start") <= end)
    launched = launch_times(trace, "start", NEVER)
    in_device = trace.device.select(touches).to_series().to_numpy()
    device = trace.device.filter(in_device | ((launched >= start) & (launched <= end)))
    host = trace.host
    launches = ints(device, "launch")
    kept = host.select(touches).to_series().to_numpy(writable=True)
    parents, needed = ints(host, "parent"), launches
    while len(needed := needed[(needed >= 0) & ~kept[needed]] if len(host) else needed[:0]):
        kept[needed] = True
        needed = parents[needed]
    places = np.full(len(host) + 1, -1, np.int32)  # the last is for the link to no row
    places[np.flatnonzero(kept)] = np.arange(np.count_nonzero(kept))
    host = host.filter(kept)

    def renumbered(links: Ints) -> Ints:
        return places[links].astype(np.int64)

    return replace(
        trace,
        host=host.with_columns(**{c: renumbered(ints(host, c)) for c in ("parent", "forward")}),
        device=device.with_columns(launch=renumbered(launches)),
        marks=trace.marks.filter(touches),
        waits=trace.waits.filter(pl.col("correlation").is_in(host["correlation"].implode())),
        memory=trace.memory.filter(pl.col("time").is_between(start, end)),
        notices=(),
    )
