"""The `cpu` finding: a rank is starved of its cores."""

from collections.abc import Iterator
from statistics import fmean

from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.step_time import starved_ms
from stepscope.common.causes import WORTHWHILE_SHARE
from stepscope.common.text import format_ms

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


class Starved(Struct):
    wait_share: float
    by_quota: bool
    cores: float | None  # for each rank


def find(job: Job) -> Iterator[Finding]:
    step_ms = job.meter and job.meter.step_time_ms.mean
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
