"""The tables of the device's work: by kernel, by class, and by the call of the runtime."""

import numpy as np
import polars as pl

from stepscope.trace.columns import in_categories, ints, of_kind, take
from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.kernels.classes import ARITHMETIC_CLASSES, CLASSES, tensor_core_use
from stepscope.trace.kernels.names import alike, distinct_names
from stepscope.trace.links import busy_time, called_operators, launching_operators
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import TRANSFERS

_OPERATORS = 3  # named for a kernel
_KNOWN_SHARE = 0.8  # of a class's time, for its use of tensor cores to be given
_SHARE = (pl.col("ns") / pl.col("ns").sum()).fill_nan(None)
_TIMES = {
    "total_ms": pl.col("ns") / 1e6,
    "mean_ms": pl.col("ns") / pl.col("count") / 1e6,
    "max_ms": pl.col("longest") / 1e6,
}


def kernel_parts(trace: RankTrace) -> pl.DataFrame:
    """Adds up the device's work by name, over the capture without its pauses."""
    device, classes = trace.device, np.full(len(trace.device), -1)
    if len(device):
        classes[trace.compute.row] = trace.compute.classes
    operators = take(trace.host["name"], launching_operators(trace))
    work = device.select("name", "kind", ns=pl.col("end") - pl.col("start")).with_columns(
        work_class=take(pl.Series(CLASSES, dtype=pl.Categorical), classes),
        operator=operators.fill_null(device["framework_name"]),
    )
    # Memory transfers are no kernels, and nsys lists them apart too. XLA's copies are operators.
    listed = ~in_categories(device, *TRANSFERS) & ~trace.paused_work
    groups = work.filter(listed).group_by(pl.exclude("ns"))
    return groups.agg(pl.sum("ns"), count=pl.len().cast(pl.Int64), longest=pl.max("ns"))


def kernel_table(parts: pl.DataFrame, most: int | None = None) -> pl.DataFrame:
    """With `most`, only so many rows: naming is slow, and every launch may have its own name."""
    parts = parts.with_columns(pl.col("name", "kind", "work_class", "operator").cast(pl.String))
    whole, names = parts["ns"].sum(), parts["name"].unique()
    if most is not None:
        totals = parts.group_by("name", "kind").agg(pl.sum("ns"))
        longest = totals.top_k(most, by=["ns", "name"], reverse=[False, True])
        parts, names = parts.join(longest, ["name", "kind"], "semi"), alike(longest["name"], names)

    def by_time(column: str) -> pl.Expr:
        order = [f"{column}_ns", column]
        ranked = pl.col(column).sort_by(order, descending=[True, False])
        return ranked.drop_nulls().unique(maintain_order=True)

    parts = parts.with_columns(
        pl.sum("ns").over("name", column).alias(f"{column}_ns")
        for column in ("work_class", "operator")
    )
    rows = parts.group_by("name", "kind").agg(
        pl.sum("count", "ns"),
        pl.max("longest"),
        by_time("work_class").first(),
        operators=by_time("operator").head(_OPERATORS).str.join(", "),
    )
    short = distinct_names(names)
    return rows.select(
        "name",
        short_name=pl.Series([short[name] for name in rows["name"]], dtype=pl.String),
        kind="kind",
        count="count",
        **_TIMES,
        share=(pl.col("ns") / whole).fill_nan(None),
        **{"class": "work_class"},
        operators=pl.col("operators").replace("", None),
    ).sort("total_ms", "name", descending=[True, False])


def class_parts(trace: RankTrace) -> pl.DataFrame:
    """Adds up the compute work by class, over the capture without its pauses."""
    work = trace.compute
    use, is_arithmetic = np.zeros(len(work.ns), np.int8), work.of_class(*ARITHMETIC_CLASSES)
    use[is_arithmetic] = tensor_core_use(work.name.filter(is_arithmetic)) * work.on_device
    opaque = in_categories(trace.device, "graph")[work.row] if work.on_device else False
    sums: dict[str, Mask | bool] = {
        "ns": True,
        "on_cores_ns": use > 0,
        "off_cores_ns": use < 0,
        "in_graphs_ns": opaque,
    }
    kept = ~trace.steps.paused.holds(work.issued)
    columns = {
        name: np.bincount(work.classes, work.ns * counted * kept, len(CLASSES)).astype(np.int64)
        for name, counted in sums.items()
    }
    counts = np.bincount(work.classes[kept], minlength=len(CLASSES))
    if not work.on_device:  # operators that no rule knows
        columns["ns"][CLASSES.index("other")] += trace.computing.total - work.ns.sum()
        counts[CLASSES.index("other")] += len(unknown_calls(trace))
    return pl.DataFrame({"name": CLASSES, "count": counts, **columns}).filter(pl.col("ns") > 0)


def unknown_calls(trace: RankTrace) -> Ints:
    """Returns the rows of the operators that make the class "other" where there is no device."""
    called = called_operators(trace.host)
    unknown = (called == np.arange(len(called))) & trace.computing.holds(ints(trace.host, "start"))
    unknown &= ints(trace.host, "thread") == trace.steps.thread
    known = called[trace.compute.row]
    unknown[known[known >= 0]] = False
    return np.flatnonzero(unknown)


def class_table(parts: pl.DataFrame) -> pl.DataFrame:
    rows = parts.group_by("name").agg(pl.sum("count", "ns", "on_cores_ns", "off_cores_ns"))
    return rows.select(
        "name",
        "count",
        total_ms=pl.col("ns") / 1e6,
        share=_SHARE,
        tensor_core_share=_on_tensor_cores(),
    ).sort("total_ms", "name", descending=[True, False])


def tensor_core_share(parts: pl.DataFrame) -> float | None:
    """Returns the share of matmul, convolution and attention time that is on tensor cores."""
    rows = parts.filter(pl.col("name").is_in(ARITHMETIC_CLASSES))
    totals = rows.select(pl.sum("ns", "on_cores_ns", "off_cores_ns"))
    share: float | None = totals.select(_on_tensor_cores()).item()
    return share


def _on_tensor_cores() -> pl.Expr:
    known = pl.col("on_cores_ns") + pl.col("off_cores_ns")
    return pl.when(known > _KNOWN_SHARE * pl.col("ns")).then(pl.col("on_cores_ns") / known)


def runtime_parts(trace: RankTrace) -> pl.DataFrame:
    """Adds up the host's time in calls of the device's runtime, over the whole capture."""
    calls = trace.host.select("name", "start", "end").filter(of_kind(trace.host, "api"))
    starts, ends = ints(calls, "start"), ints(calls, "end")
    busy = busy_time(trace.device).time_within(starts, ends)
    calls = calls.with_columns(ns=ends - starts, idle=ends - starts - busy)
    rows = calls.group_by("name").agg(
        pl.sum("ns", "idle"), count=pl.len().cast(pl.Int64), longest=pl.max("ns")
    )
    return rows.with_columns(idle=pl.lit(None, pl.Int64)) if trace.device_lost else rows


def runtime_table(parts: pl.DataFrame) -> pl.DataFrame:
    rows = parts.group_by(pl.col("name").cast(pl.String)).agg(
        pl.sum("count", "ns"),
        pl.max("longest"),
        idle=pl.when(~pl.col("idle").has_nulls()).then(pl.sum("idle")),
    )
    return rows.select(
        "name", "count", **_TIMES, device_idle_ms=pl.col("idle") / 1e6, share=_SHARE
    ).sort("total_ms", "name", descending=[True, False])
