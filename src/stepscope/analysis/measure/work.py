"""Compares two runs' regions, operators and kernels, each as time per step."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.rank.job_setup import IS_XLA
from stepscope.analysis.rank.operators import NO_OPERATOR, own_times
from stepscope.analysis.rank.regions import UNCOVERED
from stepscope.trace.columns import ints, of_kind, rewrite, take
from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.kernels.names import short_name
from stepscope.trace.links import launching_operators
from stepscope.trace.rank_trace import RankTrace


class WorkChange(Struct):
    name: str
    status: str  # "new", "vanished" or "both"
    before_ms: float
    after_ms: float
    change_ms: float
    before_calls: float | None
    after_calls: float | None


def sum_up(trace: RankTrace) -> pl.DataFrame:
    """`calls` and `ns` in the counted steps, by `listing` and `name`."""
    host, device = trace.host, trace.device
    in_steps = trace.counted_work
    lengths = ints(device, "end") - ints(device, "start")
    launchers = launching_operators(trace)
    # XLA renumbers its operators in each compilation, but the program's names for them last.
    # Its launches lie in the runtime's own events, which tell nothing.
    launcher = take(host["name"], launchers)
    names = pl.coalesce("framework_name", pl.when(IS_XLA).then("category"), launcher)
    operators, is_xla = device.select(names.fill_null(NO_OPERATOR), is_xla=IS_XLA.fill_null(False))
    # One call of an operator may launch several kernels.
    calls = np.where(is_xla.to_numpy() | (launchers < 0), -1 - np.arange(len(device)), launchers)
    # A loader launches nothing, so its time shows only on the host.
    called = of_kind(host, "operator") | trace.input_rows
    called &= trace.steps.on_host.holds(ints(host, "start"))
    # An operator's time includes its launches and syncs, but no operator or range inside it.
    on_host = trace.steps.on_host.time_within(ints(host, "start"), ints(host, "end"))
    own = own_times(host, of_kind(host, "operator", "range"), on_host)
    return pl.concat(
        [
            _sums("kernels", rewrite(device["name"], short_name), lengths, in_steps),
            _sums("operators", operators, lengths, in_steps, calls),
            _sums("host_operators", host["name"], own, called),
        ]
    )


def per_step(sums: Sequence[pl.DataFrame], step_count: int, listing: str) -> pl.DataFrame:
    rows = pl.concat(sums).filter(listing=listing).group_by("name").agg(pl.col("ns", "calls").sum())
    rows = rows.select(
        "name", ms=pl.col("ns") / 1e6 / step_count, calls=pl.col("calls") / step_count
    )
    return rows.clear() if rows["name"].to_list() == [NO_OPERATOR] else rows


def of_regions(table: pl.DataFrame) -> pl.DataFrame:
    """Takes the work from the regions table, which is per step already."""
    rows = table.select(name="path", ms="total_ms", calls="calls_per_step").drop_nulls("ms")
    # A region named "a/b" and a region "b" inside "a" have one path.
    calls = pl.when(pl.col("calls").count() > 0).then(pl.col("calls").sum())
    return rows.group_by("name").agg(pl.col("ms").sum(), calls)


def changes(before: pl.DataFrame, after: pl.DataFrame) -> list[WorkChange]:
    """Every name that has time on either side, the largest change first."""
    both = before.join(after, on="name", how="full", coalesce=True, suffix="_after")
    is_real = ~pl.col("name").is_in([NO_OPERATOR, UNCOVERED])
    is_new, is_gone = pl.col("ms").is_null(), pl.col("ms_after").is_null()
    old, new = pl.col("ms").fill_null(0), pl.col("ms_after").fill_null(0)
    rows = both.select(
        "name",
        status=pl.when(is_new & is_real)
        .then(pl.lit("new"))
        .when(is_gone & is_real)
        .then(pl.lit("vanished"))
        .otherwise(pl.lit("both")),
        before_ms=old,
        after_ms=new,
        change_ms=new - old,
        before_calls=pl.when(is_new).then(0).otherwise("calls"),
        after_calls=pl.when(is_gone).then(0).otherwise("calls_after"),
    )
    rows = rows.filter(pl.max_horizontal("before_ms", "after_ms") > 0)
    order = (-pl.col("change_ms").abs(), -pl.col("after_ms"), "name")
    return [WorkChange(**row) for row in rows.sort(order).iter_rows(named=True)]


def _sums(
    listing: str, names: pl.Series, lengths: Ints, chosen: Mask, calls: Ints | None = None
) -> pl.DataFrame:
    """Rows with the same number in `calls` are one call; by default each is its own."""
    calls = np.arange(len(names)) if calls is None else calls
    rows = pl.DataFrame({"name": names, "ns": lengths, "calls": calls}).filter(chosen)
    sums = rows.group_by("name").agg(pl.sum("ns"), pl.col("calls").n_unique().cast(pl.Int64))
    return sums.with_columns(pl.col("name").cast(pl.String), listing=pl.lit(listing))
