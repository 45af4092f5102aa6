"""Findings about a slow rank: a `straggler`, one starved of its `cpu`, and a GPU's `throttle`."""

from collections.abc import Iterator
from statistics import fmean

import polars as pl
from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.findings.kinds.data import for_loader
from stepscope.analysis.findings.kinds.parallel import as_uneven_batches
from stepscope.analysis.findings.kinds.stalls import FREEZE
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.pace import starved_ms
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.measure.stragglers import Straggler
from stepscope.analysis.replay.changes import Change
from stepscope.common.causes import CAUSES, WORTHWHILE_SHARE
from stepscope.common.text import amount, format_ms, format_ranks
from stepscope.trace.meter_schema import MeterLog

_FOR_LATENESS: dict[str | None, Fix] = {
    "input": Fix("check_shard", "Check that rank's data shard, storage path and CPU."),
    "compute": Fix(
        "balance_work", "Balance the work across ranks; if it is equal, check that device's clocks."
    ),
    "gc": FREEZE,
    "copy": Fix("check_link", "Check that rank's batch sizes, its PCIe link and its NUMA binding."),
    "host": Fix(
        "check_host",
        "Look for what only that rank does or waits for, such as logging, a file or a lock, "
        "and check its CPU.",
    ),
    None: Fix(
        "compare_ranks",
        "Compare that rank's timeline with another's: stepscope export --ranks.",
    ),
}
_EVEN_OUT = Fix(
    "even_batches", "Even out the work between ranks: bucket or pack samples by length."
)

_QUOTA = Fix(
    "raise_cpu_quota",
    "Raise the container's CPU limit, or run no more threads than it allows: lower "
    "OMP_NUM_THREADS and num_workers.",
    "A higher CPU quota",
)
_CORES = Fix(
    "free_cores",
    "Give the job more cores, as with Slurm's --cpus-per-task or a wider taskset, or run less on "
    "them: other programs, OMP_NUM_THREADS and num_workers.",
    "A core of its own",
)

# By NVML's bits: the reason, and the share of the highest clock below which it is a fault. A busy
# GPU normally runs at its power limit, well under that clock.
_THROTTLE_REASONS = {
    0x20 | 0x40: ("heat", 0.9),
    0x80: ("its power supply", 0.9),
    0x08: ("a hardware slowdown", 0.9),
    0x04: ("its power limit", 0.6),
}
_CHECK_GPU = Fix(
    "check_gpu",
    "Run `nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER` there, and have the cooling or the power "
    "limit put right; until then, move the job to another GPU.",
    "A GPU at full speed",
)


class Straggling(Struct):
    cause: str | None
    pattern: str  # "steady", "intermittent" or "moving"
    lost_ms: float
    extra_ms: dict[str, float]  # by cause, over a typical rank


def find_stragglers(job: Job) -> Iterator[Finding]:
    for late in job.stragglers:
        finding = _straggler(late, job)
        yield as_uneven_batches(finding, job) if late.cause in ("compute", None) else finding


def _straggler(late: Straggler, job: Job) -> Finding:
    cause, who = late.cause, format_ranks(late.ranks)
    steps = f"in {late.late_steps} of {late.steps} steps"
    if late.pattern == "moving":
        subject = "Lateness moves from rank to rank and costs"
        evidence = [f"no rank is steadily slow: {who} took turns to be last {steps}"]
        fix = for_loader(job) if cause == "input" else FREEZE if cause == "gc" else _EVEN_OUT
        problem = CAUSES["straggler"].problem
    else:
        subject = f"Ranks {who} keep" if late.ranks[1:] else f"Rank {who} keeps"
        subject, evidence = f"{subject} the others waiting for", [f"late {steps}"]
        fix, problem = _FOR_LATENESS[cause], f"waiting for rank {who}"
        if cause:
            extra = format_ms(late.extra_ms[cause])
            evidence.append(f"{extra} more a step {CAUSES[cause].doing} than a typical rank")
            problem = f"the {CAUSES[cause].straggling} of rank {who}"
    cost = f"{format_ms(late.late_ms)} a step ({late.late_ms / late.step_ms:.0%})"
    return Finding(
        kind="straggler",
        ranks=late.ranks,
        saving_ms=late.late_ms,
        message=f"{subject} {cost}{f', mostly {CAUSES[cause].doing}' if cause else ''}.",
        evidence=evidence,
        fix=fix,
        details=Straggling(cause, late.pattern, late.late_ms, late.extra_ms),
        problem=problem,
        shares=Shares(0.4, 1, 1),
        spares_the_host=False,
        cause=cause,
        topic=late.ranks,
        change=None if late.metered else Change(("straggler",)),
        metered=late.metered,
    )


class Starved(Struct):
    wait_share: float
    by_quota: bool
    cores: float | None  # for each rank


def find_starvation(job: Job) -> Iterator[Finding]:
    step_ms = job.metered_ms
    if not step_ms or (lost := starved_ms(job)) < WORTHWHILE_SHARE * step_ms:
        return
    worst = max(job.starvation, key=lambda each: each.share)
    share = fmean(each.share for each in job.starvation)
    doing = "is held back by its CPU quota" if worst.by_quota else "waits for a core"
    evidence = [f"each rank has {worst.cores:.3g} of the machine's cores"] if worst.cores else []
    if lost < 0.9 * share * step_ms:
        evidence.append(f"the device's queue hides all but {format_ms(lost)} of it")
    yield Finding(
        kind="cpu",
        ranks=[each.rank for each in job.starvation],
        saving_ms=lost,
        message=f"Training {doing} for {format_ms(share * step_ms)} a step ({share:.0%}).",
        evidence=evidence,
        fix=_QUOTA if worst.by_quota else _CORES,
        details=Starved(share, worst.by_quota, worst.cores),
        assumption="the thread runs whenever it is ready",
        problem="the CPU quota" if worst.by_quota else "waiting for a core",
        shares=Shares(0.75, 1, 1.1),
        metered=True,
    )


class Throttling(Struct):
    rank: int
    reason: str
    steps: int
    clock_hz: float  # in those steps
    max_clock_hz: float
    lost_share: float  # of all steps' time, if they were all the GPU's work


def find_throttling(job: Job) -> Iterator[Finding]:
    found = [each for log in job.logs if log.device and (each := _throttling(log))]
    if not (found and job.meter and (step_ms := job.metered_ms)):
        return
    worst, ranks = max(found, key=lambda each: each.lost_share), [each.rank for each in found]
    # With several ranks, the mean breakdown holds the others' wait for this one.
    busy_ms = step_ms - (job.breakdown["host"] or 0) - (job.meter.input_wait_ms or 0)
    if (lost := worst.lost_share * busy_ms) < WORTHWHILE_SHARE * step_ms:
        return
    clocks = f"{amount(worst.clock_hz, 'Hz')} of {amount(worst.max_clock_hz, 'Hz')}"
    yield Finding(
        kind="throttle",
        ranks=ranks,
        saving_ms=lost,
        message=f"The GPU of rank {worst.rank} is slowed to {clocks} by {worst.reason}.",
        evidence=[f"in {worst.steps:,} metered steps", f"throttled ranks: {format_ranks(ranks)}"],
        fix=_CHECK_GPU,
        details=worst,
        assumption="the GPU's work speeds up with its clock, as arithmetic does",
        problem=f"the throttled GPU of rank {worst.rank}",
        shares=Shares(0.3, 0.8, 1),
        cause="compute",
        metered=True,
    )


def _throttling(log: MeterLog) -> Throttling | None:
    steps = timed_steps(log, "time_ns", "gpu_clock_hz", "gpu_max_clock_hz", "gpu_throttle_reasons")
    speed, time = pl.col("gpu_clock_hz") / pl.col("gpu_max_clock_hz"), pl.col("time_ns")
    found = []
    for bits, (reason, normal) in _THROTTLE_REASONS.items():
        slow = steps.filter(pl.col("gpu_throttle_reasons") & bits > 0, speed < normal)
        if len(slow):
            clock, most, lost = slow.select(
                pl.mean("gpu_clock_hz"), pl.max("gpu_max_clock_hz"), (time * (1 - speed)).sum()
            ).row(0)
            share = lost / max(steps["time_ns"].sum(), 1)
            found.append(Throttling(log.rank, reason, len(slow), clock, most, share))
    return max(found, key=lambda each: each.lost_share, default=None)
