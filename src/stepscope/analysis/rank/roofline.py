"""`table roofline` and FLOP utilisation: counted operators against their devices' limits."""

import polars as pl
from msgspec import Struct

from stepscope.analysis.rank.calls import add_up
from stepscope.analysis.rank.costs import MEMORY_FAMILIES
from stepscope.common import peaks
from stepscope.trace.kernels.classes import CLASSES, category_classes

_ABOVE_PEAK = 1.1  # boosted clocks allow a little more than the data sheet
_NEGLIGIBLE_SHARE = 0.01  # of the FLOPs, for a dtype with no known peak
_ROW = ["name", "family", "shapes", "dtype", "call_flops", "device", "peak", "bandwidth"]
_BYTES_ONLY = pl.col("family").is_in(MEMORY_FAMILIES) & (pl.col("flops") == 0)


def with_peaks(parts: pl.DataFrame, peak_flops: float | None = None) -> pl.DataFrame:
    """Adds `peak`: the given one, else that of the row's dtype, else the profile's own."""
    pairs = parts.select("device", "dtype").unique()
    known = [peaks.peak_flops(device, dtype or "") for device, dtype in pairs.iter_rows()]
    pairs = pairs.with_columns(peak=pl.Series(known, dtype=pl.Float64))
    rows = parts.join(pairs, on=["device", "dtype"], nulls_equal=True, maintain_order="left")
    given = pl.lit(peak_flops, pl.Float64)
    return rows.with_columns(peak=pl.coalesce(given, "peak", "stated_peak"))


def in_steps(parts: pl.DataFrame) -> pl.DataFrame:
    """The captures that the step time comes from, with `rank_steps`, their steps on each rank."""
    parts = parts.filter(pl.col("steps") > 0, pl.col("compute_ns") > 0)
    parts = parts.filter(pl.col("has_markers") | ~pl.col("has_markers").any())
    once = pl.col("window").is_first_distinct()
    return parts.with_columns(rank_steps=pl.col("steps").filter(once).sum().over("rank"))


def roofline_table(parts: pl.DataFrame, peak_flops: float | None = None) -> pl.DataFrame:
    seconds = pl.when(pl.col("ns") > 0).then(pl.col("ns") / 1e9)
    rows = add_up(with_peaks(parts, peak_flops), _ROW)
    flops = pl.when(~_BYTES_ONLY).then("flops")
    rows = rows.with_columns(
        flops=flops, flops_per_s=flops / seconds, bytes_per_s=pl.col("bytes") / seconds
    )
    of_peak = pl.col("flops_per_s") / pl.col("peak")
    of_bandwidth = pl.col("bytes_per_s") / pl.col("bandwidth")
    # Attention counts in full, and a causal mask halves the work.
    allowed = pl.when(pl.col("family") == "attention").then(2).otherwise(1) * _ABOVE_PEAK
    too_fast = (of_peak > allowed) & pl.col("flops").is_not_null()
    cached = of_bandwidth > _ABOVE_PEAK
    of_own_limit = pl.when(pl.col("flops").is_null()).then(of_bandwidth).otherwise(of_peak)
    has_limit = ~too_fast & of_bandwidth.is_not_null()
    limit = pl.when(of_peak >= of_bandwidth).then(pl.lit("compute")).otherwise(pl.lit("memory"))
    note = (
        pl.when(too_fast)
        .then(pl.lit("above the peak: a cheaper algorithm or dtype"))
        .when(cached)
        .then(pl.lit("above the bandwidth: served from cache"))
        .when(pl.col("ns").is_null())
        .then(pl.lit("the device events were lost"))
        .when(of_own_limit.is_null(), pl.col("device").is_not_null())
        .then(pl.lit("no known peak"))
    )
    return rows.select(
        "name",
        "shapes",
        "dtype",
        "count",
        (pl.col("ns") / 1e6).alias("total_ms"),
        "flops",
        "bytes",
        "flops_per_s",
        "bytes_per_s",
        peak_share=pl.when(~too_fast).then(of_peak),
        limit=pl.when(has_limit).then(limit),
        limit_share=pl.when(has_limit & ~cached).then(pl.max_horizontal(of_peak, of_bandwidth)),
        note=note,
    )


def memory_bound_share(parts: pl.DataFrame) -> float | None:
    """Returns the share of matmul-like time that its shapes leave limited by memory."""
    if parts.is_empty():
        return None
    families = parts["family"].drop_nulls().unique().cast(pl.Categorical)
    of_xla = families.filter(category_classes(families) == CLASSES.index("matmul")).to_list()
    is_heavy = pl.col("family").is_in([*of_xla, "matmul", "grouped", "attention"])
    rows = with_peaks(parts.filter(is_heavy)).drop_nulls(["peak", "bandwidth", "bytes", "ns"])
    starved = rows.filter(pl.col("bytes") / pl.col("bandwidth") > pl.col("flops") / pl.col("peak"))
    return int(starved["ns"].sum()) / total if (total := int(rows["ns"].sum())) else None


class FlopRate(Struct, kw_only=True):
    """The report's `flop_utilisation`, for a mean rank and step."""

    flops_per_step: float
    flops_per_s: float
    share: float | None
    peak_flops: float | None
    coverage: float
    dtype: str | None


def utilisation(
    parts: pl.DataFrame, step_ms: float | None, peak_flops: float | None = None
) -> FlopRate | None:
    if parts.is_empty() or not step_ms:
        return None
    rows = with_peaks(in_steps(parts), peak_flops)
    captures = rows.unique(["rank", "window"])
    rows = rows.filter(~_BYTES_ONLY)
    by_dtype = add_up(rows, ["dtype", "peak"]).sort("step_flops", "dtype", "peak")
    if not (total := float(by_dtype["step_flops"].sum())):
        return None
    flops = total / int(captures["steps"].sum())
    per_second = flops / (step_ms / 1000)
    peak = _mixed_peak(by_dtype, total)
    return FlopRate(
        flops_per_step=flops,
        flops_per_s=per_second,
        share=per_second / peak if peak and per_second <= peak else None,
        peak_flops=peak,
        coverage=min(int(rows["step_ns"].sum()) / int(captures["compute_ns"].sum()), 1.0),
        dtype=by_dtype["dtype"][-1],
    )


def _mixed_peak(by_dtype: pl.DataFrame, total: float) -> float | None:
    """The rate if each dtype's FLOPs ran at its own peak."""
    known = by_dtype.drop_nulls("peak")
    flops = float(known["step_flops"].sum())
    if flops < (1 - _NEGLIGIBLE_SHARE) * total:
        return None
    seconds = float((known["step_flops"] / known["peak"]).sum())
    return float(f"{flops / seconds:.12g}")
