"""A job's memory for the report and for `table memory`: the failure, or else the highest peak."""

import polars as pl
from msgspec import Struct
from msgspec.structs import asdict

from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.leaks import Leak
from stepscope.analysis.measure.memory import conclusion, what_happened
from stepscope.analysis.model.statistics import to_ms
from stepscope.analysis.rank.memory.usage import (
    CURVE,
    EARLIER,
    AllocatorState,
    FailedAllocation,
    MemoryFix,
    MemoryUsage,
    Owner,
)
from stepscope.analysis.rank.operators import NO_OPERATOR
from stepscope.trace.schema import Schema

_OWNER: Schema = {
    "operator": pl.String(),
    "region": pl.String(),
    "backward": pl.Boolean(),
    "blocks": pl.Int64(),
    "bytes": pl.Int64(),
    "line": pl.String(),
    "kind": pl.String(),
}
_FIGURES: Schema = {
    "rank": pl.Int64(),
    "memory": pl.String(),
    "peak_allocated_bytes": pl.Int64(),
    "peak_is_lower_bound": pl.Boolean(),
    "peak_reserved_bytes": pl.Int64(),
    "device_memory_bytes": pl.Int64(),
    "step": pl.Int64(),
    "time_in_step_ms": pl.Float64(),
    "time_ms": pl.Float64(),
    "peak_operator": pl.String(),
    "peak_region": pl.String(),
    "matched_by": pl.String(),
}
CAPTION_COLUMNS = tuple(_FIGURES)  # the same in every row of the table
_LISTED_OWNERS = 6
_NEARLY = 0.95  # a snapshot leaves out the rounding that a trace counts


class OutOfMemory(Struct, kw_only=True):
    requested_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    stranded_bytes: int
    device_free_bytes: int | None
    step: int | None
    line: str | None
    went_on: bool

    @classmethod
    def of(cls, failure: FailedAllocation) -> "OutOfMemory":
        return cls(
            requested_bytes=failure.requested,
            allocated_bytes=failure.moment.allocated,
            reserved_bytes=failure.reserved,
            stranded_bytes=failure.stranded,
            device_free_bytes=failure.device_free,
            step=failure.moment.step,
            line=failure.moment.running.line,
            went_on=failure.went_on,
        )


class Overview(Struct, kw_only=True):
    """The report's `memory`."""

    rank: int | None
    memory: str
    peak_allocated_bytes: int
    peak_is_lower_bound: bool
    peak_reserved_bytes: int | None
    device_memory_bytes: int | None
    step: int | None
    time_in_step_ms: float | None
    time_ms: float | None
    matched_by: str
    operator: str | None
    region: str | None
    line: str | None
    growth_bytes_per_step: int | None
    source: str
    device_index: int | None
    recorded_in: str
    kinds: dict[str, int]
    owners: list[Owner]
    allocator: AllocatorState | None
    out_of_memory: OutOfMemory | None
    fixes: list[MemoryFix]
    summary: str
    conclusion: str


def described(job: Job, *, or_host: bool = False) -> MemoryUsage | None:
    """`or_host` settles for the host's memory where the model's device has no record."""
    usages = [usage for usage in job.memory if usage.trains_here or or_host]
    usages = (
        [usage for usage in usages if usage.ran_out]
        or [usage for usage in usages if usage.on_device]
        or usages
    )
    highest = max((usage.peak.allocated for usage in usages), default=0)
    return max(
        (usage for usage in usages if usage.peak.allocated >= _NEARLY * highest),
        key=lambda u: (not u.is_lower_bound, u.recorded_in == "snapshot", u.peak.allocated),
        default=None,
    )


def leads_the_report(job: Job) -> str | None:
    """The report's verdict, where memory ran out or there are no steps to speak of."""
    usage = described(job)
    has_steps = job.traced_ranks or (job.meter and job.meter.step_time_ms.count)
    if not usage or (has_steps and not usage.ran_out):
        return None
    return f"{what_happened(usage)} {conclusion(usage, leak_behind(job, usage))}"


def leak_behind(job: Job, usage: MemoryUsage) -> Leak | None:
    """The leak to stop first. It is blamed for a failure only if it accounts for it."""
    leaks = [leak for leak in job.leaks if leak.on_device == usage.on_device]
    if usage.failure and usage.ran_out:
        leaks = [leak for leak in leaks if leak.rank == usage.rank and leak.explains(usage.failure)]
    return leaks[0] if leaks else None


def overview(job: Job, *, or_host: bool = False) -> Overview | None:
    if not (usage := described(job, or_host=or_host)):
        return None
    peak, failure = usage.peak, usage.failure
    return Overview(
        rank=usage.rank,
        memory="device" if usage.on_device else "host",
        peak_allocated_bytes=peak.allocated,
        peak_is_lower_bound=usage.is_lower_bound,
        peak_reserved_bytes=usage.peak_reserved,
        device_memory_bytes=usage.device_memory,
        step=peak.step,
        time_in_step_ms=to_ms(peak.time_in_step_ns),
        time_ms=to_ms(peak.time_ns),
        matched_by="address" if usage.has_addresses else "size",
        operator=peak.running.operator,
        region=peak.running.region,
        line=peak.running.line,
        growth_bytes_per_step=usage.growth.per_step if usage.growth else None,
        source=usage.source,
        device_index=usage.device_index,
        recorded_in=usage.recorded_in,
        kinds=peak.kinds,
        owners=peak.owners[:_LISTED_OWNERS],
        allocator=usage.state,
        out_of_memory=OutOfMemory.of(failure) if failure else None,
        fixes=(failure.moment if failure and usage.ran_out else peak).fixes,
        summary=what_happened(usage),
        conclusion=conclusion(usage, leak_behind(job, usage)),
    )


def table(job: Job) -> pl.DataFrame:
    figures, owners = dict.fromkeys(_FIGURES), []
    if (usage := described(job, or_host=True)) and (peak := overview(job, or_host=True)):
        figures |= asdict(peak) | {"peak_operator": peak.operator, "peak_region": peak.region}
        owners = usage.peak.owners
        if usage.recorded_in == "trace" and all(owner.operator != EARLIER for owner in owners):
            owners = [*owners, Owner(operator=EARLIER, bytes=None if usage.is_lower_bound else 0)]
    rows = pl.DataFrame([asdict(owner) for owner in owners], schema=_OWNER)
    if figures.get("recorded_in") == "trace":
        rows = rows.with_columns(pl.col("operator").fill_null(NO_OPERATOR))
    share = pl.col("bytes") / pl.lit(figures["peak_allocated_bytes"] or None, pl.Int64)
    repeated = (pl.lit(figures[name], dtype).alias(name) for name, dtype in _FIGURES.items())
    return rows.select(pl.exclude("line", "kind"), share.alias("share"), *repeated, "line", "kind")


def curve(job: Job) -> pl.DataFrame:
    """The level over time in the recording that `overview` describes."""
    usage = described(job)
    return usage.curve if usage else pl.DataFrame(schema=CURVE)
