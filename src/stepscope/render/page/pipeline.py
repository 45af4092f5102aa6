"""What the page draws of a pipeline."""

import polars as pl
from msgspec import Struct

from stepscope.analysis.job.job import Job
from stepscope.render.page import PageData

_MOST_PASSES = 20_000
_REPLICAS = 64


class StageLane(Struct):
    """One stage's passes. Times count from the first pass of the step."""

    stage: int
    rank: int
    start_ms: list[float]
    end_ms: list[float]
    kind: list[str]  # "forward", "backward" or "weights"
    microbatch: list[int]
    chunk: list[int]


class DrawnSchedule(Struct):
    name: str | None
    step: int
    replica: int
    step_ms: float  # from the first pass's start to the last one's end
    microbatches: int
    bubble_fraction: float
    lanes: list[StageLane]


class HeatMap(Struct):
    """By replica and stage, the rank that spends longest in passes, and that time a step."""

    ranks: list[list[int | None]]
    busy_ms: list[list[float | None]]
    mean_ms: float


def pipeline(job: Job) -> PageData | None:
    schedule, workers = drawn_schedule(job), heat_map(job)
    if not (schedule and workers):
        return None
    for lane in schedule.lanes:  # a nanosecond is enough
        lane.start_ms = [round(ms, 6) for ms in lane.start_ms]
        lane.end_ms = [round(ms, 6) for ms in lane.end_ms]
    return {"schedule": schedule, "heat": _heat(workers), "replicas": len(workers.ranks)}


def _heat(workers: HeatMap) -> PageData:
    """Returns the heat map; of many replicas, only those with the busiest workers."""
    busiest = [max(ms or 0 for ms in row) for row in workers.busy_ms]
    replicas = sorted(sorted(range(len(busiest)), key=lambda at: -busiest[at])[:_REPLICAS])
    cells = [
        (row, stage, workers.ranks[replica][stage], ms)
        for row, replica in enumerate(replicas)
        for stage, ms in enumerate(workers.busy_ms[replica])
        if ms is not None
    ]
    return {
        "source": "passes",
        "nouns": ["replica", "stage"],
        "rows": [(replica, replica) for replica in replicas],
        "columns": [(stage, stage) for stage in range(len(workers.ranks[0]))],
        "cells": dict(zip(("row", "column", "rank", "ms"), zip(*cells, strict=True), strict=True)),
    }


def drawn_schedule(job: Job) -> DrawnSchedule | None:
    """A typical step of the slowest pipeline."""
    if not (found := job.pipeline):
        return None
    workers, usual = found.workers, found.schedule
    passes = workers.passes.filter(pipeline=found.slowest[0])
    spans = passes.group_by("step").agg(ns=pl.max("end") - pl.min("start")).sort("ns", "step")
    step, ns = spans.row(len(spans) // 2)
    passes = passes.filter(step=step).sort("start").head(_MOST_PASSES)
    times = ((pl.col("start", "end") - pl.min("start")) / 1e6).name.suffix("_ms")
    lanes = (
        passes.with_columns(times).group_by("stage", "rank").agg(StageLane.__struct_fields__[2:])
    )
    return DrawnSchedule(
        name=usual.name if usual else None,
        step=step,
        replica=passes["replica"][0],
        step_ms=ns / 1e6,
        microbatches=workers.microbatches,
        bubble_fraction=found.bubble_fraction,
        lanes=[StageLane(*row) for row in lanes.sort("stage").rows()],
    )


def heat_map(job: Job) -> HeatMap | None:
    if not job.pipeline:
        return None
    workers = job.pipeline.workers
    busy = workers.passes.group_by("replica", "stage", "rank").agg(
        ms=pl.sum("ns") / len(workers.steps) / 1e6
    )
    cells = {(row[0], row[1]): row[2:] for row in busy.sort("ms", "rank").rows()}
    grid = [
        [cells.get((replica, stage), (None, None)) for stage in range(job.mesh.stages)]
        for replica in range(busy["replica"].n_unique())
    ]
    return HeatMap(
        ranks=[[rank for rank, _ in row] for row in grid],
        busy_ms=[[ms for _, ms in row] for row in grid],
        mean_ms=float(busy["ms"].sum()) / len(busy),
    )
