"""How long each rank kept the others waiting, step by step."""

import numpy as np
import polars as pl

from stepscope.analysis.model.instances import by_rank
from stepscope.analysis.model.matching import Matching
from stepscope.analysis.model.mesh import Mesh
from stepscope.common.causes import OF_LATENESS
from stepscope.common.records.meter_log import Exclusion
from stepscope.trace.columns import ints
from stepscope.trace.meter_schema import MeterLog

_METERED_ROWS = 1_000_000  # over all ranks; the latest steps are taken


def of_traces(steps: pl.DataFrame, matching: Matching) -> pl.DataFrame:
    """A row a rank and step: `time`, each cause, and `late`, in ns. Empty if nobody waits."""
    late = matching.rows.collect(_late_arrivals).group_by("rank", "step").sum()
    if late.is_empty() or "compute" not in steps.columns:
        return pl.DataFrame()
    steps = steps.filter(pl.col("rank").is_in(late["rank"].unique().implode()))
    # Several captures may number their steps alike; those are then judged together.
    steps = steps.group_by("rank", "step").agg(pl.mean("time", *OF_LATENESS), repeats=pl.len())
    steps = steps.join(late, on=["rank", "step"], how="left").with_columns(
        pl.col("late", "exposed_wait").fill_null(0) / pl.col("repeats"),
        step=pl.col("step") - by_rank(matching.step_shifts),
        host=pl.col("host") - pl.col("gc"),
    )
    steps = steps.filter(pl.len().over("step") > 1)  # alone in a step, a rank is never late
    # A rank that waited passes that lateness on, and one delay shows in each of its groups.
    own = (pl.col("late") - pl.col("exposed_wait")).clip(0)
    return steps.with_columns(late=pl.min_horizontal(own, pl.max("exposed_wait").over("step")))


def _late_arrivals(rows: pl.DataFrame) -> pl.DataFrame:
    typical = pl.col("start").sort().get((pl.len() - 1) // 2).over("instance")
    # A wait that compute hides costs nothing.
    exposed = pl.min_horizontal("wait", "exposed")
    exposed_share = (exposed.sum() / pl.sum("wait")).fill_nan(0).over("instance")
    late = (pl.col("start") - typical).clip(0) * exposed_share
    rows = rows.drop_nulls("instance").with_columns(late=late, exposed_wait=exposed)
    return rows.group_by("rank", step="counted_step").agg(pl.sum("late", "exposed_wait"))


def of_stages(steps: pl.DataFrame, matching: Matching, mesh: Mesh) -> pl.DataFrame:
    """The frame of `of_traces` for a pipeline: a rank is late if it waits less than its peers.

    When it arrives tells little there, as a delay on one stage makes all the others late too.
    """
    if "compute" not in steps.columns:
        return pl.DataFrame()
    stages = {rank: mesh.stage(rank) for rank in steps["rank"].unique()}
    shift = by_rank(matching.step_shifts)
    steps = steps.group_by("rank", step=pl.col("step") - shift).agg(
        pl.col("time", *OF_LATENESS).mean(),
        waited=(pl.col("communication") + pl.col("other")).mean(),
    )
    steps = steps.with_columns(stage=pl.col("rank").replace_strict(stages))
    return steps.filter(pl.len().over("stage", "step") > 1).with_columns(
        late=pl.max("waited").over("stage", "step") - pl.col("waited"),
        host=pl.col("host") - pl.col("gc"),
    )


def metered_steps(logs: list[MeterLog], excluded: Exclusion | None = None) -> pl.DataFrame:
    """The logs' timed steps, or those left out for one reason. The times are in ns."""
    times = {name: f"{name}_ns" for name in ("time", "input", "gc", "waited", "system")}
    return pl.concat(
        log.steps.lazy()
        .filter(pl.col("excluded").eq_missing(excluded))
        .tail(_METERED_ROWS // len(logs))
        .select(
            "attempt",
            "step",
            rank=pl.lit(log.rank, pl.Int64),
            # A thread that waits for a GPU spins, so there its CPU time says nothing.
            cpu=pl.col("cpu_ns") if log.device is None else pl.lit(None, pl.Int64),
            **times,
        )
        .collect()
        for log in logs
    )


def of_meter(steps: pl.DataFrame) -> pl.DataFrame:
    """The frame of `of_traces`, from `metered_steps`: a rank is late if it waits less than others.

    Logs of 0.1.0 have no waits. There, a rank is late if it takes more CPU time.
    """
    steps = steps[np.lexsort((ints(steps, "step"), ints(steps, "attempt")))]
    begins = (pl.col("attempt").diff() != 0) | (pl.col("step").diff() != 0)
    steps = steps.with_columns(step=begins.fill_null(True).cum_sum().set_sorted())
    ranks = steps["rank"].n_unique()
    steps = steps.filter(pl.len().over("step") == ranks)
    has_waits, has_cpu = (pl.count(each).over("step") == ranks for each in ("waited", "cpu"))
    steps = steps.with_columns(
        busy=pl.when(has_waits).then(-pl.col("waited")).when(has_cpu).then("cpu"), has_cpu=has_cpu
    )
    own = pl.col("input", "gc", "cpu", "busy").fill_null(0)
    steps = steps.with_columns(own - own.quantile(0.5, "lower").over("step"))
    # Loading and collecting may be CPU time too, which must not count twice.
    measured = pl.col("input") + pl.col("gc")
    computed = pl.col("cpu") - measured.clip(0)
    return steps.with_columns(
        late=pl.max_horizontal(measured, "busy").clip(0),
        compute=computed.clip(0) * pl.col("has_cpu"),
        # With no CPU time, as on a GPU, the logs cannot tell a blocked host from a slow device.
        host=(pl.col("busy") - pl.max_horizontal(measured, "cpu", 0)).clip(0) * pl.col("has_cpu"),
        copy=0,
    )


def around(timed: pl.DataFrame, profiled: pl.DataFrame, count: int) -> pl.DataFrame:
    """The timed steps that are nearest to the last profiled one; all, if there is none."""
    if profiled.is_empty():
        return timed
    last = profiled.sort("attempt", "step").row(-1, named=True)
    distance = (pl.col("step") - last["step"]).abs()
    return timed.filter(attempt=last["attempt"]).filter(distance.rank("dense") <= count)


def with_traced(metered: pl.DataFrame, traced: pl.DataFrame) -> pl.DataFrame | None:
    """The frame of `of_meter` with the traced steps; None unless both are of the same ranks."""
    if set(traced["rank"]) != set(metered["rank"]):
        return None
    traced = traced.with_columns(step=-pl.col("step").rank("dense").cast(pl.Int64))
    columns = ("rank", "step", "time", "late", *OF_LATENESS)
    return pl.concat([metered.select(columns), traced.select(columns)], how="vertical_relaxed")
