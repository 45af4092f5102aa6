"""`Run.events`: a capture's host events and device work as one frame, with its links as ids."""

import numpy as np
import polars as pl

from stepscope.trace.columns import follow, ints, of_kind, take
from stepscope.trace.links import launch_times
from stepscope.trace.nesting import innermost_of
from stepscope.trace.rank_trace import RankTrace


def side_table(trace: RankTrace, side: str, first_id: int) -> pl.DataFrame:
    """The `host` or `device` table, with its ids, steps and what encloses each row."""
    steps, host, origin = trace.steps.table, trace.host, trace.identity.origin_ns
    parents = ints(host, "parent")
    if side == "host":
        table, links, enclosing, issued = host, ["parent", "forward"], parents, ints(host, "start")
    else:
        table, links, enclosing = trace.device, ["launch"], ints(trace.device, "launch")
        issued = np.where(enclosing >= 0, launch_times(trace, "start", -1), ints(table, "start"))
    step = np.searchsorted(ints(steps, "opens"), issued, side="right") - 1
    step[issued >= follow(ints(steps, "closes"), step)] = -1
    return table.with_columns(
        pl.when(pl.col(links) >= 0).then(pl.col(links).cast(pl.Int64) + first_id),
        pl.col("kind").cast(pl.Categorical),
        side=pl.lit(side),
        id=pl.int_range(pl.len(), dtype=pl.Int64) + first_id + len(host) * (side == "device"),
        start_ns=pl.col("start") + origin,
        end_ns=pl.col("end") + origin,
        duration_ns=pl.col("end") - pl.col("start"),
        step=take(steps["step"], step),
        **{
            kind: take(host["name"], innermost_of(enclosing, parents, of_kind(host, kind)))
            for kind in ("operator", "range")
        },
    )


def event_table(trace: RankTrace, first_id: int) -> pl.DataFrame:
    sides = [side_table(trace, side, first_id) for side in ("host", "device")]
    events = pl.concat(sides, how="diagonal")
    return events.select(
        *("id", "side", "kind", "name", "start_ns", "end_ns", "duration_ns", "step"),
        *("thread", "stream", "operator", "range", "parent", "launch", "forward"),
        *("correlation", "sequence", "shapes", "dtypes", "category", "framework_name"),
        *("flops", "bytes", "collective", "elements", "group", "group_size"),
    ).with_columns(pl.col(pl.Categorical).cast(pl.String))
