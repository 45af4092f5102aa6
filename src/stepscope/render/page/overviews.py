"""Whole runs, thinned to charts in which an outlier stays visible."""

from collections.abc import Collection, Iterable

import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.job.selection import keyed_steps
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.model.ranks import stack
from stepscope.analysis.rank.roofline import roofline_table, with_peaks
from stepscope.common.causes import PARTS
from stepscope.render.page import PageData
from stepscope.render.page.listings import largest_rows, listing, target
from stepscope.render.page.timeline.texts import Texts
from stepscope.trace.meter_schema import MeterLog

_BARS = 128
_ROWS = 64
_COLUMNS = 80
_HIGHEST = 5
_DOTS = 200
_ROOFS = 3
_MOVERS = 8
_OWN_TIME = pl.col("time") - pl.col("communication").fill_null(0)
_METERED = {"input": "input_ns", "gc": "gc_ns", "cpu": "cpu_ns", "time": "time_ns"}


def step_bars(job: Job) -> PageData | None:
    """A bar a step, as the mean of the ranks; of many steps, the slowest of each stretch."""
    if not job.timed_ranks:
        return None
    steps = stack(keyed_steps(job, rank) for rank in job.timed_ranks)
    bars = steps.group_by("repeat", step="number", view="key").agg(
        pl.col("time", *PARTS).mean(), pl.col("excluded").all()
    )
    return _bars(bars.sort("repeat", "step"), "step", pl.col("time"))


def rank_bars(job: Job) -> PageData | None:
    """A bar a rank, as the mean of its steps; of many, the slowest of each group by itself."""
    if not job.timed_ranks:
        return None
    bars = job.steps.group_by("rank").agg(pl.col("time", *PARTS).mean(), excluded=pl.lit(False))
    return _bars(bars.sort("rank"), "rank", _OWN_TIME)


def _bars(bars: pl.DataFrame, key: str, weight: pl.Expr) -> PageData | None:
    if len(bars) < 2:
        return None
    width = _width(len(bars), _BARS)
    groups = bars.group_by(group=pl.int_range(pl.len()) // width, maintain_order=True)
    bars = groups.agg(pl.all().get(weight.arg_max()))
    return {
        "key": key,
        "width": width,
        "labels": bars[key].to_list(),
        "views": bars["view"].to_list() if key == "step" else [],
        "time_ms": (bars["time"] / 1e6).to_list(),
        "excluded": bars["excluded"].to_list(),
        "parts": {part: (bars[part] / 1e6).to_list() for part in PARTS if bars[part].sum()},
    }


def heat_maps(job: Job, culprits: Collection[int]) -> list[PageData]:
    """One for each measure that is known of several ranks; first those that show the culprits."""
    maps = [*_traced_maps(job), *_metered_maps(job.logs)]
    return sorted(maps, key=lambda each: each["highest"][0]["rank"] not in culprits)


def _traced_maps(job: Job) -> list[PageData]:
    if len(job.timed_ranks) < 2:
        return []
    steps = job.steps.select("rank", "step", "input", "compute", "time", own=_OWN_TIME)
    late = job.lateness
    measures = ["own", "input", "compute", "time"]
    if len(late):
        steps = steps.join(late.select("rank", "step", "late"), on=["rank", "step"], how="left")
        measures.insert(0, "late")
    return _maps("trace", [steps], steps["step"], measures)


def _metered_maps(logs: list[MeterLog]) -> list[PageData]:
    frames = [timed_steps(log).select("step", rank=pl.lit(log.rank), **_METERED) for log in logs]
    if len({log.rank for log, frame in zip(logs, frames, strict=True) if len(frame)}) < 2:
        return []
    numbers = pl.concat([frame["step"] for frame in frames])
    # A thread that waits for a GPU spins, so there its CPU time says nothing.
    measures = [name for name in _METERED if name != "cpu" or logs[0].device is None]
    return _maps("meter", frames, numbers, measures)


def _maps(
    source: str, frames: Iterable[pl.DataFrame], steps: pl.Series, measures: list[str]
) -> list[PageData]:
    """A cell holds the highest of its ranks' means, and names that rank."""
    steps = steps.unique().sort()
    step_width = _width(len(steps), _COLUMNS)
    cells = pl.concat(
        frame.with_columns(column=steps.search_sorted(frame["step"]) // step_width)
        .group_by("rank", "column")
        .agg(pl.col(measures).mean() / 1e6, steps=pl.len())
        for frame in frames
    )
    ranks = cells["rank"].unique().sort()
    rank_width = _width(len(ranks), _ROWS)
    cells = cells.with_columns(row=ranks.search_sorted(cells["rank"]) // rank_width)
    axes = {
        "source": source,
        "nouns": ["rank", "step"],
        "rows": _stretches(ranks, rank_width),
        "columns": _stretches(steps, step_width),
        "rank_width": rank_width,
        "step_width": step_width,
    }
    return [
        {"measure": measure, **axes, **_cells(cells.drop_nulls(measure), measure)}
        for measure in measures
        if cells[measure].sum()
    ]


def _cells(cells: pl.DataFrame, measure: str) -> PageData:
    value = pl.col(measure)
    worst = cells.sort(measure, "rank").group_by("row", "column").last().sort("row", "column")
    means = cells.group_by("rank").agg(ms=(value * pl.col("steps")).sum() / pl.col("steps").sum())
    shown = worst.select("row", "column", "rank", ms=value.round_sig_figs(4))
    return {
        "cells": shown.to_dict(as_series=False),
        "highest": means.sort("ms", "rank", descending=[True, False]).head(_HIGHEST).to_dicts(),
        "median_ms": means["ms"].median(),
    }


def _width(count: int, most: int) -> int:
    return -(-count // most)


def _stretches(numbers: pl.Series, width: int) -> list[tuple[int, int]]:
    every = numbers.to_list()
    return [(every[i], every[min(i + width, len(every)) - 1]) for i in range(0, len(every), width)]


def roofline(job: Job, texts: Texts) -> PageData | None:
    """The longest operators by FLOPs a byte and FLOP/s, and their devices' limits if known."""
    if not job.traced_ranks or (parts := job.table_parts("roofline")).is_empty():
        return None
    counted = roofline_table(parts).filter(pl.col("bytes") > 0)
    rows = counted.filter(pl.col("flops_per_s") > 0)
    movers = counted.filter(pl.col("flops").is_null(), pl.col("bytes_per_s") > 0)[:_MOVERS]
    if rows.is_empty() and movers.is_empty():
        return None
    dots = largest_rows(rows, "total_ms", _DOTS)
    targets = [target("roofline", row, texts) for row in dots.iter_rows(named=True)]
    dots = dots.select(
        pl.col("name", "shapes").cast(pl.String).str.head(160),
        *("dtype", "total_ms", "flops_per_s", "limit", "limit_share", "note"),
        intensity=pl.col("flops") / pl.col("bytes"),
    )
    roofs = (
        with_peaks(parts)
        .drop_nulls(["peak", "bandwidth"])
        .group_by("peak", "bandwidth")
        .agg(pl.col("ns").sum(), dtypes=pl.col("dtype").drop_nulls().unique().sort())
        .sort("ns", "peak", descending=True)
    )
    linked = [dot | {"target": to} for dot, to in zip(dots.to_dicts(), targets, strict=True)]
    chart = {"dots": linked, "roofs": roofs[:_ROOFS].to_dicts(), "count": len(rows)}
    return {"chart": chart, "movers": listing("roofline", movers, texts, 1)["rows"]}
