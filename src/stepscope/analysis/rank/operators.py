"""`table operators`: host and device time by operator, over the capture without its pauses."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from stepscope.analysis.rank.job_setup import IS_XLA
from stepscope.trace.columns import follow, ints, of_kind
from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.links import launching_operators
from stepscope.trace.nesting import innermost, innermost_of, own_share, sum_into, with_descendants
from stepscope.trace.rank_trace import RankTrace

NO_OPERATOR = "(no operator)"
_AMOUNTS = ("count", "total", "own", "device", "own_device")
_XLA_LABELS = ("category", "framework_name")
_XLA_AMOUNTS = ("flops", "bytes")


def operator_parts(trace: RankTrace) -> pl.DataFrame:
    hosted, work = _host_operators(trace), trace.device
    if work.select(IS_XLA.any()).item():  # then the host's events are the runtime's internals
        hosted = hosted.clear()
    else:
        work = work.filter((launching_operators(trace) < 0) & ~trace.paused_work)
    rows = pl.concat([hosted, _device_operators(work)], how="diagonal")
    return rows.with_columns(has_device=len(trace.device) > 0)


def operator_table(parts: pl.DataFrame, by_shape: bool = False) -> pl.DataFrame:
    is_xla = parts["category"].is_not_null().any()
    labels, extras = (_XLA_LABELS, _XLA_AMOUNTS) if is_xla else ((), ())
    keys = ["name", "shapes", *labels] if by_shape else ["name", *labels]
    rows = parts.group_by(pl.col(keys).cast(pl.String)).agg(_sums(*_AMOUNTS, *extras))
    has_device = bool(parts["has_device"].any())
    on_device = 1e6 if has_device else None
    weight = pl.col("own_device" if has_device else "own")
    return rows.sort(-weight, -pl.col("own"), *keys).select(
        *keys,
        "count",
        (pl.col("total") / 1e6).alias("total_ms"),
        (pl.col("own") / 1e6).alias("self_ms"),
        (pl.col("device") / pl.lit(on_device, pl.Float64)).alias("device_ms"),
        (pl.col("own_device") / pl.lit(on_device, pl.Float64)).alias("self_device_ms"),
        (weight / weight.sum()).fill_nan(None).alias("share"),
        *extras,
    )


def _host_operators(trace: RankTrace) -> pl.DataFrame:
    host, device = trace.host, trace.device
    parents, is_operator = ints(host, "parent"), of_kind(host, "operator")
    lengths = ints(host, "end") - ints(host, "start")
    outer = innermost_of(parents[is_operator], parents, is_operator)
    outer = follow(np.cumsum(is_operator) - 1, outer)  # as a place among the operators
    work = ints(device, "end") - ints(device, "start")
    own_device = sum_into(launching_operators(trace), work, len(host))[is_operator]
    # An operator that redispatches to itself, as under autocast, must not count its time twice.
    rows = host.select("name", "shapes").filter(is_operator)
    names = rows["name"].to_physical().to_numpy().astype(np.int64)
    is_first = follow(names, outer) != names
    rows = rows.with_columns(
        total=lengths[is_operator] * is_first,
        # Recording stack frames must not change an operator's own time.
        own=own_times(host, ~of_kind(host, "python"), lengths)[is_operator],
        device=with_descendants(outer, own_device) * is_first,
        own_device=own_device,
    )
    paused = trace.steps.paused.holds(ints(host, "start")[is_operator])
    groups = rows.filter(~paused).group_by("name", "shapes")
    return groups.agg(pl.len().cast(pl.Int64).alias("count"), pl.all().sum())


def own_times(host: pl.DataFrame, counted: Mask, lengths: Ints) -> Ints:
    """Returns each counted row's length less that of those inside it. Others are see-through."""
    enclosing = ints(host, "parent")
    if not counted.all():
        enclosing = np.where(counted, follow(innermost(enclosing, counted), enclosing), -1)
    return own_share(enclosing, lengths)


def _sums(*names: str) -> Iterator[pl.Expr]:
    """A sum is null where all of its terms are."""
    return (pl.when(pl.count(name) > 0).then(pl.sum(name)) for name in names)


def _device_operators(work: pl.DataFrame) -> pl.DataFrame:
    """Work that no host operator launched: XLA's operators, and the rest in one row."""
    duration = (pl.col("end") - pl.col("start")).sum()
    groups = work.with_columns(
        pl.when(IS_XLA).then(pl.col(*_XLA_LABELS, *_XLA_AMOUNTS)),
        name=pl.when(IS_XLA).then("name").otherwise(pl.lit(NO_OPERATOR, pl.Categorical)),
    ).group_by("name", *_XLA_LABELS)
    count = pl.len().cast(pl.Int64)
    return groups.agg(*_sums(*_XLA_AMOUNTS), count=count, device=duration, own_device=duration)
