"""The `bubble` finding: a pipeline's stages wait for each other."""

from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.findings.pricing import saving_from
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.parallel.pipeline import GPIPE, INTERLEAVED
from stepscope.analysis.replay.changes import Change
from stepscope.common.causes import CAUSES, WORTHWHILE_SHARE
from stepscope.common.text import format_ms

_MICROBATCHES_A_STAGE = 4  # the ideal bubble is then under a fifth
_NOTABLY_LONGER = 1.08


class Bubble(Struct):
    bubble_ms: float
    bubble_fraction: float
    ideal_fraction: float | None
    idle_ms: list[float]  # by stage
    advised_microbatches: int


def find(job: Job) -> list[Finding]:
    if not (pipeline := job.pipeline):
        return []
    workers, schedule = pipeline.workers, pipeline.schedule
    stages, now = workers.mesh.stages, workers.microbatches
    counts = [2 * max(now, 1)]
    while counts[-1] < _MICROBATCHES_A_STAGE * stages:
        counts.append(2 * counts[-1])
    gains = {
        count: pipeline.gain_ms(count, workers.replay.recorded_ns)
        for count in counts
        if schedule and schedule._replace(microbatches=count).is_possible
    }
    more = max(gains, key=gains.__getitem__, default=counts[0])
    shape = f"{stages} stages and {now} micro-batch{'' if now == 1 else 'es'}"
    fix = f"Cut the same batch into {more} micro-batches"
    if schedule and gains:
        saving, change = gains[more], Change(microbatches=more)
        evidence = [f"{schedule.name} with {shape} idles {schedule.ideal_bubble:.0%} at best"]
        if schedule.name != INTERLEAVED:
            fix += ", or interleave two stages on each rank, as ScheduleInterleaved1F1B does"
        fix += ". Schedule1F1B needs less memory than GPipe." if schedule.name == GPIPE else "."
    else:  # only the busiest stage's idle time can be won
        saving, change, fix = min(pipeline.idle_ms) / 2, None, f"{fix}."
        evidence = [f"{shape}, in a schedule whose ideal is not known"]
    if saving < WORTHWHILE_SHARE * workers.replay.measured_ms:
        return []
    least, most = min(pipeline.idle_ms), max(pipeline.idle_ms)
    if most > _NOTABLY_LONGER * least:
        evidence.append(f"a stage waits for {format_ms(least)} to {format_ms(most)}")
    ideal = schedule.ideal_bubble if schedule else None
    return [
        Finding(
            kind="bubble",
            ranks=workers.ranks,
            saving_ms=saving,
            message=(
                f"Stages wait for each other for {format_ms(pipeline.bubble_ms)} a step "
                f"({pipeline.bubble_fraction:.0%})."
            ),
            evidence=evidence,
            fix=Fix("more_microbatches", fix),
            details=Bubble(
                pipeline.bubble_ms, pipeline.bubble_fraction, ideal, pipeline.idle_ms, more
            ),
            saving_from=saving_from(workers) if change else "estimate",
            assumption=f"with {more} micro-batches, a pass shrinks in proportion to its size",
            problem=CAUSES["bubble"].problem,
            cause="bubble",
            change=change,
        )
    ]
