"""What happened in a run, placed on the meter's curves."""

import polars as pl
from msgspec import Struct

from stepscope.analysis.documents.report import Report
from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds.slowdown import SlowdownEvidence
from stepscope.analysis.findings.kinds.stalls import Recompiling
from stepscope.analysis.findings.kinds.uneven_steps import SlowSteps
from stepscope.analysis.job.job import Job
from stepscope.common.text import printable
from stepscope.render.page import PageData

_MOST = 20  # each of restarts, patterns and recompiles


class HistoryMark(Struct):
    """`first` and `last` are places on the curves' axis."""

    kind: str  # "restart", "recompile", or a pattern's
    first: int
    last: int
    text: str


def history(job: Job, report: Report) -> PageData:
    """The `marks`, and for each finding the place on the curves that it speaks of, or None."""
    starts = attempts(job)

    def mark(kind: str, attempt: int, first: int, last: int, text: str) -> HistoryMark:
        _, shift = starts.get(attempt, (0, 0))
        return HistoryMark(kind, first + shift, last + shift, printable(text))

    restarts = [
        mark("restart", attempt, step, step, _restart(report, attempt, step))
        for attempt, (step, _) in list(starts.items())[1:]
    ]
    patterns = [
        mark(p.kind, p.attempt, p.from_step, p.from_step if p.count else p.to_step, p.message)
        for p in sorted(report.history, key=lambda pattern: -abs(pattern.cost_ms))
    ]
    recompiles = [
        mark("recompile", each.attempt, each.step or 0, each.step or 0, each.message)
        for each in sorted(report.recompiles, key=lambda recompile: -recompile.cost_ms)
    ]
    marks = [*restarts[-_MOST:], *patterns[:_MOST], *recompiles[:_MOST]]
    steps = {(p.from_step, p.is_slowdown): p.attempt for p in report.history}
    steps |= {(each.step or 0, False): each.attempt for each in report.recompiles}

    def place(finding: Finding) -> int | None:
        if (step := _first_step(finding)) is None:
            return None
        attempt = steps.get((step, finding.kind == "slowdown"), 0)
        return step + starts.get(attempt, (0, 0))[1]

    return {
        "marks": sorted(marks, key=lambda each: each.first),
        "count": len(restarts) + len(patterns) + len(recompiles),
        "places": [place(finding) for finding in report.findings],
    }


def _restart(report: Report, attempt: int, step: int) -> str:
    """Under `stepscope run` each attempt counts from 0, and its checkpoint tells the true step."""
    earlier = report.goodput.attempts[:attempt] if report.goodput else []
    if step:
        return f"The job restarted, at step {step:,}."
    if not earlier or any(each.redone_steps is None for each in earlier):
        return "The job restarted, at an unknown step. Its log counts from 0 again."
    kept = sum(each.steps - (each.redone_steps or 0) for each in earlier)
    return f"The job restarted, at step {kept:,}.{' Its log counts from 0 again.' if kept else ''}"


def attempts(job: Job) -> dict[int, tuple[int, int]]:
    """Returns each attempt's first step, and how far the curves move it after the others."""
    if not job.logs:
        return {}
    log = max(job.logs, key=lambda log: len(log.steps))
    spans = log.steps.group_by("attempt").agg(first=pl.min("step"), last=pl.max("step"))
    repeated = (pl.col("last").shift() + 1 - pl.col("first")).fill_null(0).clip(0)
    rows = spans.sort("attempt").select("attempt", "first", shift=repeated.cum_sum()).rows()
    return {attempt: (first, shift) for attempt, first, shift in rows}


def _first_step(finding: Finding) -> int | None:
    match finding.details:
        case SlowdownEvidence(from_step=step) | SlowSteps(steps=[step, *_]):
            return step
        case Recompiling(recompiles=[costliest, *_]):
            return costliest.step
    return None
