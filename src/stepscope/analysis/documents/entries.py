"""The report's entries for ranks, steps, functions, the layout and the pipeline."""

from collections.abc import Sequence

import polars as pl
from msgspec import UNSET, Struct, UnsetType, field

from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.model.ranks import Rank, stack
from stepscope.analysis.model.statistics import PartsMs, Times, mean_breakdown, to_ms
from stepscope.common.causes import PARTS
from stepscope.trace.meter_schema import REGION, MeterLog

_TOTALS = ("busy", "compute", "communication", "exposed_communication")
MOST_ROWS = 100_000  # over all ranks


class StepEntry(Struct):
    step: int
    time_ms: float
    excluded: bool
    breakdown_ms: PartsMs | UnsetType


class RankEntry(Struct, kw_only=True):
    rank: int
    source: str
    sources: list[str]
    host: str | None
    device: str | None
    step_marker: str | None = None
    device_events: int | None = None
    totals_ms: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(_TOTALS))
    clock_offset_ms: float | None = None
    step_time_ms: Times
    breakdown_ms: PartsMs | UnsetType
    steps: list[StepEntry]


class FunctionEntry(Struct):
    name: str
    ranks: list[int]
    step_time_ms: Times
    breakdown_ms: PartsMs | UnsetType


def traced_entry(job: Job, rank: Rank, with_parts: bool) -> RankEntry:
    totals = [window.totals for window in rank.windows if window.totals]
    return RankEntry(
        rank=rank.number,
        source=rank.identity.source,
        sources=list(dict.fromkeys(window.identity.source for window in rank.windows)),
        host=rank.identity.host_name,
        device=rank.identity.device,
        step_marker=rank.marker,
        device_events=sum(window.device_events for window in rank.windows),
        totals_ms={k: sum(t[k] for t in totals) / 1e6 if totals else None for k in _TOTALS},
        clock_offset_ms=to_ms(job.matching.offsets.get(rank.number)),
        step_time_ms=Times.of(rank.counted["time"]),
        breakdown_ms=mean_breakdown(rank.counted) if with_parts else UNSET,
        steps=_step_entries(rank.steps, with_parts),
    )


def metered_entry(log: MeterLog, most_steps: int, with_parts: bool) -> RankEntry:
    """Describes a rank with no trace. Of the breakdown, the meter knows only `input`."""
    listed, timed = (
        rows.select("step", pl.col("excluded").is_not_null(), time="time_ns", input="input_ns")
        for rows in (log.steps, timed_steps(log, "step", "excluded", "time_ns", "input_ns"))
    )
    return RankEntry(
        rank=log.rank,
        source=log.source,
        sources=[log.source],
        host=log.attempts[-1].host,
        device=log.device,
        step_time_ms=Times.of(timed["time"]),
        breakdown_ms=mean_breakdown(timed) if with_parts else UNSET,
        steps=_step_entries(listed.tail(most_steps), with_parts),
    )


def function_entry(name: str, ranks: Sequence[Rank], with_parts: bool) -> FunctionEntry:
    calls = stack(rank.counted for rank in ranks)
    parts = mean_breakdown(calls) if with_parts else UNSET
    return FunctionEntry(name, [rank.number for rank in ranks], Times.of(calls["time"]), parts)


def _step_entries(steps: pl.DataFrame, with_parts: bool) -> list[StepEntry]:
    return [
        StepEntry(
            row["step"],
            row["time"] / 1e6,
            row["excluded"],
            {part: to_ms(row.get(part)) for part in PARTS} if with_parts else UNSET,
        )
        for row in steps.iter_rows(named=True)
    ]


class LayoutSizes(Struct):
    data: int
    tensor: int
    pipeline: int
    context: int | UnsetType = UNSET  # only where sequences are split


class PipelineSummary(Struct):
    """The report's `pipeline`. Without traces of all stages, only their number is known."""

    stages: int
    microbatches: int | None = None
    bubble_fraction: float | None = None
    ideal_bubble_fraction: float | None = None
    schedule: str | None = None


def layout_sizes(job: Job) -> LayoutSizes | None:
    mesh, context = job.mesh, job.mesh.size("context")
    if not (mesh.known and job.ranks):
        return None
    data, tensor = mesh.size("data"), mesh.size("tensor")
    return LayoutSizes(data, tensor, mesh.stages, context if context > 1 else UNSET)


def pipeline_summary(job: Job) -> PipelineSummary | None:
    if job.mesh.stages == 1:
        return None
    if not (pipeline := job.pipeline):
        return PipelineSummary(job.mesh.stages)
    schedule = pipeline.schedule
    return PipelineSummary(
        stages=job.mesh.stages,
        microbatches=pipeline.workers.microbatches,
        bubble_fraction=pipeline.bubble_fraction,
        ideal_bubble_fraction=schedule.ideal_bubble if schedule else None,
        schedule=schedule.name if schedule else None,
    )


class MeteredStep(Struct):
    attempt: int
    step: int
    time_ms: float  # the median rank's
    fastest_ms: float
    slowest_ms: float
    slowest_rank: int
    input_ms: float | None  # the longest on any rank, as is the next
    gc_ms: float | None
    excluded: str | None  # why it is not in the statistics
    regions_ms: dict[str, float]


def metered_steps(logs: list[MeterLog], chosen: range | None = None) -> list[MeteredStep]:
    """Lists the chosen steps, or of a long run the last ones."""
    if not logs:
        return []
    frames = []
    for log in logs:
        names = ["attempt", "step", "time_ns", "input_ns", "gc_ns", "excluded"]
        steps = log.steps.select(*names, *(REGION + name for name in log.regions))
        steps = steps if chosen is None else steps.filter(is_among(chosen))
        frames.append(steps.tail(max(MOST_ROWS // len(logs), 1)).with_columns(rank=log.rank))
    stacked = pl.concat(frames, how="diagonal")
    regions = [name for name in stacked.columns if name.startswith(REGION)]
    time = pl.col("time_ns") / 1e6
    rows = stacked.group_by("attempt", "step").agg(
        time.median(),
        time.min().alias("fastest"),
        time.max().alias("slowest"),
        pl.col("rank").get(time.arg_max()),
        pl.col("input_ns", "gc_ns").max() / 1e6,
        pl.col("excluded").drop_nulls().first(),
        *(pl.nth(stacked.columns.index(name)).mean() / 1e6 for name in regions),
    )
    found, names = [], [name.removeprefix(REGION) for name in regions]
    for row in rows.sort("attempt", "step").iter_rows():
        own, times = row[: len(row) - len(names)], row[len(row) - len(names) :]
        known = {name: ms for name, ms in zip(names, times, strict=True) if ms is not None}
        found.append(MeteredStep(*own, regions_ms=known))  # type: ignore[misc]
    return found


def is_among(steps: range) -> pl.Expr:
    return pl.col("step").is_between(steps.start, steps.stop, closed="left")
