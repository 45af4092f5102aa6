"""`table classes`: the compute work by class, over the capture without its pauses."""

import numpy as np
import polars as pl

from stepscope.trace.columns import in_categories, ints
from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.kernels.classes import ARITHMETIC_CLASSES, CLASSES, tensor_core_use
from stepscope.trace.links import called_operators
from stepscope.trace.rank_trace import RankTrace

_KNOWN_SHARE = 0.8  # of a class's time, for its use of tensor cores to be given


def of_trace(trace: RankTrace) -> pl.DataFrame:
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


def combine(parts: pl.DataFrame) -> pl.DataFrame:
    rows = parts.group_by("name").agg(pl.sum("count", "ns", "on_cores_ns", "off_cores_ns"))
    return rows.select(
        "name",
        "count",
        total_ms=pl.col("ns") / 1e6,
        share=pl.col("ns") / pl.col("ns").sum(),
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
