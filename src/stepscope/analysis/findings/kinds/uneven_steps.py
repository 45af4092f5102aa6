"""The `uneven_steps` finding, from traced or metered steps alike."""

from collections.abc import Iterator

import polars as pl
from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.findings.kinds.data import for_loader
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.history import SAVING, Coincidence
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.model.statistics import UNEVEN_SHARE, Times, mean_ms
from stepscope.common.causes import PARTS, WORTHWHILE_SHARE
from stepscope.common.text import format_ms, format_ranks
from stepscope.trace.meter_schema import MeterLog

_EVEN_BATCHES = Fix(
    "even_batches", "If batches differ in size, bucket or pack samples so that they do not."
)
_FIXES: dict[str | None, Fix] = {
    "gc": Fix(
        "gc_freeze", "Collect garbage on a schedule: gc.freeze() after set-up, or gc.disable()."
    ),
    "compute": _EVEN_BATCHES,
    "work": _EVEN_BATCHES,
    "communication": Fix(
        "compare_ranks", "Some rank is late in those steps: compare the ranks there."
    ),
}
_FIX = Fix(
    "mark_pauses",
    "Look at what those steps do besides training, such as logging, evaluating or saving, and "
    "wrap that in stepscope.paused(name) or stepscope.region(name).",
)
_BY_DESIGN = Fix(
    "extra_work_less_often",
    "Those steps do more work at fixed intervals, such as updating a second network. Do that less "
    "often if the training allows it.",
)
_SAVE_IN_A_PROCESS = Fix(
    "save_in_a_process",
    "The thread that writes competes with training for the GIL: save less often, or in a job with "
    "a process group pass async_save async_checkpointer_type=AsyncCheckpointerType.PROCESS.",
    "Saving from another process",
)
_MOSTLY = 1.5
_CORRELATED = 0.7


class SlowSteps(Struct):
    steps: list[int]
    cause: str | None


def find(job: Job) -> list[Finding]:
    """The run's history says which steps they are, unless they are slow in no pattern."""
    history, mean = job.history, job.metered_ms
    for saving in (each for each in history.coincidences if each.when == SAVING):
        if mean and saving.cost_ms >= WORTHWHILE_SHARE * mean:
            return [_beside_saves(job, saving, mean)]
    # Other findings tell of lasting changes and of recompiles.
    told = history.recompiling_ms + sum(abs(p.cost_ms) for p in history.patterns if p.ongoing)
    found = [each for each in _by_skew(job) if (each.saving_ms or 0) > _MOSTLY * told]
    spells = [
        p for p in history.patterns if p.cost_ms > 0 and not p.ongoing and p.part != "compile"
    ]
    for slowdown in (each for each in history.patterns if each.is_slowdown):
        # Spikes that began with a slowdown are that slowdown.
        spells = [p for p in spells if abs(p.from_step - slowdown.from_step) > 2 * (p.every or -1)]
    if not (mean and spells):
        return found
    spells.sort(key=lambda each: -each.cost_ms)
    cost, chief = sum(each.cost_ms for each in spells), spells[0]
    recurs = chief.kind == "periodic" and chief.cost_ms >= WORTHWHILE_SHARE * mean
    if not (recurs or (found and _MOSTLY * cost >= (found[0].saving_ms or 0))):
        return found
    cause = chief.part if chief.part in (*_FIXES, "input") else None
    steps = range(chief.from_step, chief.to_step + 1, chief.every or chief.to_step + 1)
    return [
        Finding(
            kind="uneven_steps",
            ranks=chief.ranks,
            saving_ms=cost,
            message=f"Steps are uneven: a few slow ones take {cost / mean:.0%} of the time.",
            evidence=[" ".join(each.message for each in spells[:2])],
            fix=_BY_DESIGN if recurs and cause == "work" else _fix(job, cause),
            details=found[0].details if found else SlowSteps(list(steps[:100]), cause),
            problem="a few slow steps",
            cause=cause,
        )
    ]


def _beside_saves(job: Job, saving: Coincidence, mean_ms: float) -> Finding:
    steps = job.history.series.steps[saving.steps].tolist()
    extra = format_ms(saving.cost_ms / saving.steps.mean())
    return Finding(
        kind="uneven_steps",
        ranks=[log.rank for log in job.logs],
        saving_ms=saving.cost_ms,
        message=f"Steps are slower {SAVING}, by {saving.cost_ms / mean_ms:.0%} of all the time.",
        evidence=[f"steps {format_ranks(steps)}: {extra} longer than the rest"],
        fix=_SAVE_IN_A_PROCESS,
        details=SlowSteps(steps[:100], "checkpoint"),
        problem="steps that run beside a save",
        cause="checkpoint",
    )


def _fix(job: Job, cause: str | None) -> Fix:
    return for_loader(job) if cause == "input" else _FIXES.get(cause, _FIX)


def _follows_tokens(log: MeterLog) -> bool:
    """Steps that are long because they hold more, as when grouped by length, lose no time."""
    steps = timed_steps(log, "time_ns", "token_slots").drop_nulls()
    return (steps.select(pl.corr("time_ns", "token_slots").fill_nan(0)).item() or 0) > _CORRELATED


def _by_skew(job: Job) -> Iterator[Finding]:
    if len(job.logs) == 1 and _follows_tokens(job.logs[0]):
        return
    steps = job.metered_steps if len(job.metered_steps) else job.steps
    # Ranks that differ from each other are no unevenness from step to step.
    steps = steps.with_columns(usual=pl.col("time").median().over("rank")) if len(steps) else steps
    times = Times.of(steps["time"])
    if not (times.mean and times.median) or times.skew <= UNEVEN_SHARE:
        return
    is_slow = pl.col("time") > (1 + UNEVEN_SHARE) * pl.col("usual")
    slow, usual = steps.filter(is_slow), steps.filter(~is_slow)
    saving = mean_ms(steps, "time") - mean_ms(steps, "usual")
    if slow.is_empty() or saving < UNEVEN_SHARE / 2 * times.median:
        return
    known = [part for part in (*PARTS, "gc") if part in steps.columns]
    growth = {part: mean_ms(slow, part) - mean_ms(usual, part) for part in known}
    if "host" in growth:
        growth["host"] -= growth.get("gc", 0)
    extra = mean_ms(slow, "time") - mean_ms(usual, "time")
    cause = max((p for p in growth if growth[p] > extra / 3), key=growth.__getitem__, default=None)
    numbers = slow["step"].unique().sort().to_list()
    evidence = f"slow {'step' if len(numbers) == 1 else 'steps'} {format_ranks(numbers)}: "
    evidence += f"{format_ms(extra)} longer than the rest"
    yield Finding(
        kind="uneven_steps",
        ranks=slow["rank"].unique().sort().to_list(),
        saving_ms=saving,
        message=(
            f"Steps are uneven: the mean of {format_ms(times.mean)} is "
            f"{times.skew:.0%} above the median."
        ),
        evidence=[evidence + (f", {format_ms(growth[cause])} of it {cause}" if cause else "")],
        fix=_fix(job, cause),
        details=SlowSteps(numbers[:100], cause),
        problem="a few slow steps",
        cause=cause,
    )
