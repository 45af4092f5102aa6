"""The `memory` finding: it ran out, grows from step to step, or peaks near the device's size."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.memory import described, leak_behind
from stepscope.analysis.measure.leaks import Leak, highest_mark
from stepscope.analysis.measure.memory import (
    FULL_SHARE,
    RECORD,
    conclusion,
    stop_leak,
    what_happened,
)
from stepscope.analysis.rank.memory.usage import MemoryUsage, Moment, Owner
from stepscope.common.text import format_bytes

_FIX_PEAK = Fix(
    "lower_peak",
    "Checkpoint activations, use a smaller batch with gradient accumulation, or shard with FSDP.",
)


class MemoryRisk(Struct):
    risk: str  # "out_of_memory", "growth" or "peak"
    rank: int | None
    peak_allocated_bytes: int
    device_memory_bytes: int | None
    kept: list[Owner] | UnsetType = UNSET  # the owners of what was never released
    growth_bytes_per_step: float | UnsetType = UNSET
    steps_left: int | UnsetType | None = UNSET
    runs_out_at_step: int | UnsetType | None = UNSET
    memory: str = "device"


class _RankPeak(NamedTuple):
    rank: int | None
    allocated: int
    size: int
    usage: MemoryUsage | None  # None for the meter's high-water mark


def find(job: Job) -> list[Finding]:
    leaks = [[leak for leak in job.leaks if leak.on_device == side] for side in (True, False)]
    growing = [_growing(alike) for alike in leaks if alike]
    if (usage := described(job)) and usage.ran_out:
        return [_ran_out(job, usage), *growing]
    full = [peak for peak in _peaks(job) if peak.allocated >= FULL_SHARE * peak.size]
    return growing + ([_nearly_full(full)] if full else [])


def _ran_out(job: Job, usage: MemoryUsage) -> Finding:
    assert usage.failure
    return _finding(
        [each.rank for each in job.memory if each.ran_out],
        what_happened(usage),
        _holders(usage.failure.moment),
        Fix("free_memory", conclusion(usage, leak_behind(job, usage))),
        MemoryRisk("out_of_memory", usage.rank, usage.peak.allocated, usage.device_memory),
    )


def _growing(leaks: list[Leak]) -> Finding:
    worst = leaks[0]
    memory = "device" if worst.on_device else "host"
    subjects = {"cache": "Reserved device memory", "workers": "The loader workers' memory"}
    subject = subjects.get(worst.holder, f"{memory.title()} memory")
    message = f"{subject} grows by {format_bytes(worst.per_step)} a step"
    if worst.runs_out_at is not None:
        message += f", and would run out at about step {worst.runs_out_at:,}"
    elif worst.steps_left is not None:
        message += f", and would run out in about {worst.steps_left:,} more"
    evidence = [f"higher at the end of each of {worst.steps:,} steps in a row"]
    if worst.last_step is not None:
        evidence = [f"it rose steadily over {worst.steps:,} steps, to {format_bytes(worst.peak)}"]
    if worst.owners:
        places = " and ".join(owner.place for owner in worst.owners[:2])
        evidence.append(f"never released: blocks from {places}")
    details = MemoryRisk(
        "growth",
        worst.rank,
        worst.peak,
        worst.size if worst.on_device else None,
        worst.owners,
        worst.per_step,
        worst.steps_left,
        worst.runs_out_at,
        memory,
    )
    ranks, fix = [leak.rank for leak in leaks], Fix("stop_leak", stop_leak(worst))
    return _finding(ranks, f"{message}.", evidence, fix, details)


def _peaks(job: Job) -> Iterator[_RankPeak]:
    for usage in job.memory:
        if usage.device_memory and not usage.is_lower_bound:
            yield _RankPeak(usage.rank, usage.peak.allocated, usage.device_memory, usage)
    for log in job.logs:
        if log.device is not None and (size := log.attempts[-1].memory_bytes):
            yield _RankPeak(log.rank, highest_mark(log), size, None)


def _nearly_full(peaks: list[_RankPeak]) -> Finding:
    worst = max(peaks, key=lambda peak: (peak.usage is not None, peak.allocated / peak.size))
    message = (
        f"Memory peaks at {format_bytes(worst.allocated)} of the device's "
        f"{format_bytes(worst.size)} ({worst.allocated / worst.size:.0%}), so a slightly larger "
        "batch may not fit."
    )
    evidence = ["the allocator's high-water mark", f"{RECORD} tells what is alive then"]
    fix = _FIX_PEAK
    if usage := worst.usage:
        evidence = _holders(usage.peak)
        fix = Fix("free_memory", conclusion(usage, None)) if usage.peak.fixes else fix
    details = MemoryRisk("peak", worst.rank, worst.allocated, worst.size, [])
    return _finding([peak.rank for peak in peaks], message, evidence, fix, details)


def _holders(moment: Moment) -> list[str]:
    kinds = ", ".join(f"{kind} {format_bytes(size)}" for kind, size in moment.kinds.items())
    placed = [owner for owner in moment.owners if owner.line or owner.region][:2]
    return [kinds, *(f"{format_bytes(o.bytes or 0)} from {o.place}" for o in placed)]


def _finding(
    ranks: Iterable[int | None], message: str, evidence: list[str], fix: Fix, details: MemoryRisk
) -> Finding:
    known = sorted({rank for rank in ranks if rank is not None})
    if len(known) > 1:
        evidence = [f"worst on rank {details.rank}: {evidence[0]}", *evidence[1:]]
    return Finding(
        kind="memory",
        ranks=known,
        saving_ms=None,
        message=message,
        evidence=evidence,
        fix=fix,
        details=details,
        priority=2 if details.risk == "out_of_memory" else 0,  # as for any failure
    )
