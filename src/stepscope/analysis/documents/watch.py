"""The document of `watch --json`: how a job stands now. Its keys are public."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.findings.kinds import memory, slow_ranks
from stepscope.analysis.job.job import Job, gather
from stepscope.analysis.measure import lateness
from stepscope.analysis.measure.anomalies import Series
from stepscope.analysis.measure.change_causes import Recompile
from stepscope.analysis.measure.hangs.state import RunState, Status
from stepscope.analysis.measure.history import Pattern
from stepscope.analysis.measure.meter import MeteredRegion
from stepscope.analysis.model.runs.choice import choose_run, find_runs
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.analysis.model.statistics import Times
from stepscope.common.metrics import FIGURES
from stepscope.common.records.log_events import CaptureStatus
from stepscope.common.text import format_ms, format_ranks
from stepscope.trace.meter_schema import LoggedAttempt, MeterLog

RECENT_STEPS = 50
_CURVE_POINTS = 200
_MOST_EVENTS = 50
_SILENT_S = 60
_NO_ENDING = "this log is of an earlier stepscope, which did not record whether a job has ended"


class WatchedRank(Struct, kw_only=True):
    rank: int
    host: str | None
    step: int | None
    phase: str | None  # where its training thread is, or how it ended
    age_s: float | None  # since its last sign of life
    step_time_ms: float | None = None
    late_ms: float | None = None  # how much longer its own work takes than a typical rank's
    input_wait_ms: float | None = None
    peak_memory_bytes: int | None = None


class WatchedEvent(Struct):
    attempt: int
    step: int | None
    kind: str
    message: str


class StepCurve(Struct):
    """The whole run in stretches of steps."""

    step: list[int]  # each one's first
    median_ms: list[float]
    max_ms: list[float]


class Watch(Struct, kw_only=True):
    """Times, rates and regions are those of the recent steps."""

    format_version: int = 1
    folder: str
    status: Status | None
    answer: str
    ended: bool
    step: int | None
    age_s: float | None
    step_time_ms: Times
    tokens_per_s: float | None
    samples_per_s: float | None
    mfu: float | None
    model_flops_per_s: float | None
    metrics: dict[str, Any]  # by the keys of `FIGURES`, which the JSON has beside the others
    device_memory_bytes: int | None
    regions: list[MeteredRegion]
    ranks: list[WatchedRank]
    problems: list[str]  # what is wrong now, a sentence each
    history: list[Pattern]
    recompiles: list[Recompile]
    events: list[WatchedEvent]
    curve: StepCurve


def watch_document(folder: str, logs: list[MeterLog], run_state: RunState, now_ns: int) -> Watch:
    run, _ = choose_run(find_runs([], logs))
    job, logs = gather(run, []), run.logs
    recent = replace(job, logs=[_recent(log) for log in job.logs])
    figures, ranks = recent.meter, _ranks(logs, recent, run_state, now_ns)
    age_s = min((rank.age_s for rank in ranks if rank.age_s is not None), default=None)
    status, answer, ended = _state(run_state, logs, age_s)
    sizes = [rank.device_memory_bytes for rank in figures.ranks] if figures else []
    return Watch(
        folder=folder,
        status=status,
        answer=answer,
        ended=ended,
        step=max((rank.step for rank in ranks if rank.step is not None), default=None),
        age_s=age_s,
        step_time_ms=figures.step_time_ms if figures else Times.of(pl.Series(dtype=pl.Int64)),
        tokens_per_s=figures.rates["tokens"] if figures else None,
        samples_per_s=figures.rates["samples"] if figures else None,
        mfu=figures.mfu if figures else None,
        model_flops_per_s=figures.model_flops_per_s if figures else None,
        metrics=figures.metrics if figures else dict.fromkeys(FIGURES),
        device_memory_bytes=min(filter(None, sizes), default=None),
        regions=figures.regions if figures else [],
        ranks=ranks,
        problems=[
            *(each.message for each in job.history.patterns if each.is_slowdown),
            *(each.message for each in (*slow_ranks.find_stragglers(recent), *memory.find(job))),
        ],
        history=job.history.patterns,
        recompiles=job.history.recompiles,
        events=_events(job, logs)[-_MOST_EVENTS:],
        curve=_curve(job.history.series),
    )


def _recent(log: MeterLog) -> MeterLog:
    return replace(log, table=log.steps.tail(RECENT_STEPS), pauses=log.pauses.clear())


def _state(
    run_state: RunState, logs: list[MeterLog], age_s: float | None
) -> tuple[Status | None, str, bool]:
    if outcome := run_state.outcome:
        return outcome.status, outcome.answer, outcome.ended
    if not logs:
        return "running", "the job is starting, and has logged nothing yet", False
    if age_s is not None and age_s < _SILENT_S:
        return "running", "the job's log is growing", False
    return None, _NO_ENDING, True


def _ranks(
    logs: list[MeterLog], recent: Job, run_state: RunState, now_ns: int
) -> list[WatchedRank]:
    processes = run_state.attempts[-1].by_rank if run_state.attempts else {}
    logged = {log.rank: log for log in logs}
    figures = {rank.rank: rank for rank in recent.meter.ranks} if recent.meter else {}
    late = {}
    if len(recent.logs) > 1 and len(recent.metered_steps):
        means = lateness.of_meter(recent.metered_steps).group_by("rank").agg(pl.mean("late") / 1e6)
        late = dict(means.iter_rows())
    ranks = [_rank(n, logged.get(n), processes.get(n), now_ns) for n in sorted(processes or logged)]
    for rank in ranks:
        rank.late_ms = late.get(rank.rank)
        if own := figures.get(rank.rank):
            rank.step_time_ms, rank.input_wait_ms = own.step_time_ms.median, own.input_wait_ms
            rank.peak_memory_bytes = own.peak_memory_bytes
    return ranks


def _rank(rank: int, log: MeterLog | None, process: RankProcess | None, now_ns: int) -> WatchedRank:
    beat = log.attempts[-1].heartbeat if log else None
    phase = (f"paused: {beat.pause}" if beat.pause else beat.phase) if beat else None
    step, seen_ns = (process.step, process.seen_ns) if process else (None, None)
    if process and (end := process.end):
        phase = f"{end.how}: {end.name}" if end.name else end.how
    elif not process and log and len(steps := log.steps):
        step, seen_ns = steps["step"][-1], steps["start_ns"][-1] + steps["time_ns"][-1]
    host = process.host if process else log.attempts[-1].host if log else None
    age_s = None if seen_ns is None else max(now_ns - seen_ns, 0) / 1e9
    return WatchedRank(rank=rank, host=host, step=step, phase=phase, age_s=age_s)


def _events(job: Job, logs: list[MeterLog]) -> list[WatchedEvent]:
    history = job.history
    events = [
        WatchedEvent(each.attempt, each.from_step, each.kind, each.message)
        for each in history.patterns
        if not (each.part == "compile" and history.recompiles)
    ]
    events += [WatchedEvent(e.attempt, e.step, "recompile", e.message) for e in history.recompiles]
    said: dict[tuple[int, int | None, str, str], list[int]] = {}
    for log in logs:
        for attempt in log.attempts:
            for step, kind, message in _logged(attempt):
                said.setdefault((attempt.index, step, kind, message), []).append(log.rank)
    for (index, step, kind, message), ranks in said.items():
        who = f" (rank {format_ranks(ranks)})" if len(ranks) < len(logs) else ""
        events.append(WatchedEvent(index, step, kind, message + who))
    for row in logs[0].pauses.unique("name", keep="last").sort("name").to_dicts() if logs else ():
        message = f"Paused {format_ms(row['time_ns'] / 1e6)} for {row['name']}"
        events.append(WatchedEvent(row["attempt"], row["step"], "pause", message))
    return sorted(events, key=lambda event: (event.attempt, event.step or 0))


def _logged(attempt: LoggedAttempt) -> Iterator[tuple[int | None, str, str]]:
    if attempt.index:
        first_step = attempt.start.first_step if attempt.start else None
        yield first_step, "restart", "The job started again"
    for warning in attempt.warnings:
        yield warning.step, "warning", warning.message
    for event in attempt.events_of(CaptureStatus):
        capture = event.details
        steps = f"steps {format_ranks(list(range(capture.first_step, capture.stop_step)[:1000]))}"
        if capture.state == "written":
            why = {"slowdown": ", because of the slowdown", "request": ", on request"}
            yield capture.first_step, "capture", f"Traced {steps}{why.get(capture.reason, '')}"
        elif capture.state == "failed":
            yield capture.first_step, "capture", f"Could not trace {steps}: {capture.problem}"


def _curve(series: Series) -> StepCurve:
    if not len(series.ns):
        return StepCurve([], [], [])
    parts = np.array_split(series.ns / 1e6, min(len(series.ns), _CURVE_POINTS))
    firsts = np.cumsum([0, *map(len, parts[:-1])])
    return StepCurve(
        [series.step(at) for at in firsts],
        [float(np.median(part)) for part in parts],
        [float(part.max()) for part in parts],
    )
