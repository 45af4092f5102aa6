"""Divides the wall time into useful steps and kinds of loss, and prices saves and captures."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from statistics import median_low

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.measure.hangs.state import Outcome, RunState, Status
from stepscope.analysis.model.runs.attempts import Attempt
from stepscope.analysis.model.runs.process import PauseSpan
from stepscope.analysis.model.runs.resumes import SAVING, kept_before
from stepscope.common.records.log_events import CaptureStatus, Compile, Save
from stepscope.trace.intervals import Intervals
from stepscope.trace.meter_schema import MeterLog

USEFUL = "useful"
NAMES = {
    USEFUL: "useful steps",
    "startup": "start-up",
    "compile": "compiling",
    "checkpoint": "checkpoints",
    "eval": "evaluation",
    "redone": "steps redone",
    "down": "time down",
    "hang": "hangs",
    "other": "other",
}
# By a pause's name. Where activities overlap, the first gets the time.
_ACTIVITIES = {
    "checkpoint": SAVING,
    "compile": re.compile(r"compil", re.IGNORECASE),
    "eval": re.compile(r"(?<![a-z])(eval|val|test)", re.IGNORECASE),
    "other": re.compile(r""),
}
_STALL_TIMES, _STALL_NS = 10, 1_000_000_000
LOSSES = tuple(NAMES)[1:]
_NOTABLE_SHARE = 0.03
REDONE_UNKNOWN = (
    "the logs do not show at which step the job resumed, so steps that were run again count as "
    "useful; give Meter its first_step, or under `stepscope run` resume with torch.load"
)


class AttemptEntry(Struct):
    start_s: float  # since the first attempt began
    wall_s: float
    restart_s: float  # from the last progress of the attempt before to its own first step
    ranks: int
    steps: int
    redone_steps: int | None
    status: Status
    ending: str


class Goodput(Struct):
    wall_s: float
    fraction: float  # at most, where the redone steps are not known
    restarts: int
    useful_s: float
    lost_s: dict[str, float | None]  # by part
    rank_hours: dict[str, float | None]  # by part, with the useful steps
    on_gpus: bool  # so rank hours are GPU hours
    kept_steps: int
    redone_unknown: str | None  # why
    attempts: list[AttemptEntry]

    @property
    def is_notable(self) -> bool:
        """Whether the job lost time to more than starting and ending once."""
        lost_s = sum(s or 0 for part, s in self.lost_s.items() if part not in ("startup", "other"))
        return self.wall_s > 0 and (self.restarts > 0 or lost_s >= _NOTABLE_SHARE * self.wall_s)


def account(run_state: RunState) -> Goodput:
    """Divides each attempt on its own clock, and lays the attempts end to end."""
    attempts, cuts = run_state.attempts, kept_before(run_state.attempts)
    total, by_ranks, entries, kept_steps = Counter[str](), Counter[str](), [], 0
    hung_ns = 0
    for at, (attempt, outcome) in enumerate(zip(attempts, run_state.outcomes, strict=True)):
        cut = cuts[at] if cuts else None
        start_ns, down_ns = _start(attempt, attempts[at - 1] if at else None)
        parts = _parts(attempt, outcome, start_ns, cut)
        redone = 0 if cut is None else attempt.steps_from(cut)
        kept_steps += attempt.step_count - redone
        entries.append(
            AttemptEntry(
                start_s=(total.total() + down_ns) / 1e9,
                wall_s=parts.total() / 1e9,
                restart_s=(hung_ns + down_ns + parts["startup"]) / 1e9 if at else 0,
                ranks=attempt.world_size,
                steps=attempt.step_count,
                redone_steps=redone if cuts else None,
                status=outcome.status,
                ending=outcome.answer,
            )
        )
        hung_ns, parts["down"] = parts["hang"], down_ns
        total.update(parts)
        by_ranks.update({part: ns * attempt.world_size for part, ns in parts.items()})
    wall_ns = total.total()

    def known(amounts: Counter[str], part: str, unit: float) -> float | None:
        return None if part == "redone" and cuts is None else amounts[part] / unit

    return Goodput(
        wall_s=wall_ns / 1e9,
        fraction=total[USEFUL] / max(wall_ns, 1),
        restarts=len(attempts) - 1,
        useful_s=total[USEFUL] / 1e9,
        lost_s={part: known(total, part, 1e9) for part in LOSSES},
        rank_hours={part: known(by_ranks, part, 3600e9) for part in (USEFUL, *LOSSES)},
        on_gpus=any(p.logged and p.logged.device for each in attempts for p in each.processes),
        kept_steps=kept_steps,
        redone_unknown=None if cuts else REDONE_UNKNOWN,
        attempts=entries,
    )


def activities(attempt: Attempt) -> dict[str, Intervals]:
    """Returns when any rank saved, compiled, evaluated or paused, since the others wait for it."""
    spans = [pause for process in attempt.processes for pause in process.pauses]
    for process in attempt.processes:
        saves = [save for save in process.events(Save) if save.details.on_training_thread]
        for events in (saves, process.events(Compile)):
            spans += [PauseSpan(e.name, e.start_ns, e.start_ns + (e.time_ns or 0)) for e in events]
    return {
        kind: _intervals([s for s in spans if _activity(s.name) == kind]) for kind in _ACTIVITIES
    }


@lru_cache
def _activity(name: str) -> str:
    return next(kind for kind, pattern in _ACTIVITIES.items() if pattern.search(name))


def _intervals(spans: list[PauseSpan]) -> Intervals:
    return Intervals.of([span.start_ns for span in spans], [span.end_ns for span in spans])


def _start(attempt: Attempt, last: Attempt | None) -> tuple[int, int]:
    """Returns when the attempt's wall time begins, and for how long the job was down before."""
    if last is None:
        return attempt.launched_ns(0), 0
    ended_ns = last.end_ns + median_low(p.start_ns - p.began_ns for p in attempt.processes)
    start_ns, starts = attempt.launched_ns(ended_ns), attempt.furthest.steps["start_ns"]
    if start_ns >= ended_ns:
        return start_ns, start_ns - ended_ns
    # A start-up may overlap the end of the attempt before. If the steps do, the clocks differ.
    working_ns = starts[0] if len(starts) else attempt.end_ns
    return ended_ns if ended_ns <= working_ns else start_ns, 0


def _parts(attempt: Attempt, outcome: Outcome, start_ns: int, cut: int | None) -> Counter[str]:
    """Divides an attempt's wall time. Steps from `cut` on were run again."""
    parts, end_ns = Counter[str](), attempt.end_ns
    free = Intervals.of([start_ns], [end_ns])

    def take(part: str, spans: Intervals) -> None:
        nonlocal free
        parts[part] += (free & spans).total
        free -= spans

    if outcome.hang and outcome.hang.since_ns:
        take("hang", Intervals.of([outcome.hang.since_ns], [end_ns]))
    for part, spans in activities(attempt).items():
        take(part, spans)
    starts = attempt.furthest.steps["start_ns"].to_numpy()
    take("startup", Intervals.of([start_ns], starts[:1] if len(starts) else [end_ns]))
    if len(starts):
        parts.update(_steps(attempt, outcome, cut, free))
    parts["other"] += end_ns - start_ns - parts.total()
    return parts


def _steps(attempt: Attempt, outcome: Outcome, cut: int | None, free: Intervals) -> dict[str, int]:
    steps, own_pauses = attempt.furthest.steps, _intervals(attempt.furthest.pauses)
    starts, times = steps["start_ns"].to_numpy(), steps["time_ns"].to_numpy()
    last_pauses = int(own_pauses.time_within(starts[-1], attempt.end_ns))
    ends = np.append(starts[1:], starts[-1] + times[-1] + last_pauses)
    # A step's time leaves out its own rank's pauses, but not a compile or another rank's save.
    taken = ends - starts - free.time_within(starts, ends)
    net = np.maximum(times - np.maximum(taken - own_pauses.time_within(starts, ends), 0), 0)
    # What warming up or the profiler adds to a step is no use.
    is_timed = steps["excluded"].is_null().to_numpy()
    usual = int(np.median(net[is_timed])) if is_timed.any() else int(net.max())
    is_stall = net > _STALL_TIMES * usual + _STALL_NS  # such as an evaluation in no pause
    work = np.where(is_timed & ~is_stall, net, np.minimum(net, usual))
    work[steps["excluded"].eq_missing("failed").to_numpy()] = 0
    is_warm_up = steps["excluded"].eq_missing("warmup").to_numpy()
    is_redone = np.zeros(len(steps), bool) if cut is None else steps["step"].to_numpy() >= cut
    parts = {
        USEFUL: int(work[~is_redone].sum()),
        "redone": int(work[is_redone].sum()),
        "startup": int((net - work)[is_warm_up].sum()),
    }
    # The last steps before a kill never reach the log.
    seen_ns = 0 if outcome.status == "finished" else attempt.furthest.seen_ns
    left = int(free.time_within(ends[-1], max(ends[-1], seen_ns)))
    unlogged = min(left, attempt.unlogged_count * usual)
    redone = 0 if cut is None else min(unlogged, attempt.steps_from(cut) * usual)
    parts[USEFUL] += unlogged - redone
    parts["redone"] += redone
    # On a GPU the times are the device's, and may sum to a little more than the host's.
    scale = min(1, free.total / max(sum(parts.values()), 1))
    return {part: int(ns * scale) for part, ns in parts.items()}


class CheckpointCosts(Struct):
    count: int  # between steps; the saves between two steps are one checkpoint
    cost_s: float | None  # for which one holds training up
    interval_s: float | None  # the training between two
    asynchronous: bool
    failures: int
    between_failures_s: float | None  # of training
    # Young and Daly's: the square root of 2 × cost × time between failures.
    best_interval_s: float | None
    best_interval_steps: int | None


def checkpoints(attempts: Sequence[Attempt], goodput: Goodput) -> CheckpointCosts:
    costs, gaps = [], []
    for attempt, entry in zip(attempts, goodput.attempts, strict=True):
        starts, times = attempt.furthest.steps.select("start_ns", "time_ns").to_numpy().T
        spans = activities(attempt)["checkpoint"]
        steps_before = np.searchsorted(starts + times // 2, spans.starts)
        lengths = np.bincount(steps_before, spans.ends - spans.starts, len(starts) + 1)
        if entry.status == "finished":
            lengths[-1] = 0  # the final model is saved whatever the interval
        lengths[0] = 0
        costs += lengths[lengths > 0].tolist()
        gaps += np.diff(np.flatnonzero(lengths), prepend=0).tolist()
    trained_s = goodput.useful_s + (goodput.lost_s["redone"] or 0)
    step_s = trained_s / max(sum(entry.steps for entry in goodput.attempts), 1)
    endings = [entry.status for entry in goodput.attempts if entry.steps]
    failures = sum(status not in ("finished", "running") for status in endings)
    cost_s = float(np.mean(costs)) / 1e9 if costs else None
    between_s = trained_s / failures if failures else None
    best_s = math.sqrt(2 * cost_s * between_s) if cost_s and between_s else None
    saves = (e.details for each in attempts for p in each.processes for e in p.events(Save))
    return CheckpointCosts(
        count=len(costs),
        cost_s=cost_s,
        interval_s=float(np.median(gaps)) * step_s if gaps else None,
        asynchronous=any(save.asynchronous or not save.on_training_thread for save in saves),
        failures=failures,
        between_failures_s=between_s,
        best_interval_s=best_s,
        best_interval_steps=max(round(best_s / step_s), 1) if best_s else None,
    )


class OwnCost(Struct):
    """Each figure is that of the rank where it is largest, since the others wait for that one."""

    captures: int
    stall_s: float  # while profilers started, stopped and exported
    slowed_s: float  # what captured steps, and those watched for FLOPs, took beyond a usual one
    memory_bytes: int | None  # the most that a capture took; null if no log says


def own_cost(logs: Sequence[MeterLog]) -> OwnCost | None:
    """Returns what stepscope itself cost. None of it is in the job's step time or memory."""
    if not logs:
        return None
    by_rank = [
        [event for each in log.attempts for event in each.events_of(CaptureStatus) if event.time_ns]
        for log in logs
    ]
    sizes = (event.details.memory_bytes for events in by_rank for event in events)
    return OwnCost(
        captures=max(map(len, by_rank)),
        stall_s=max(sum(event.time_ns or 0 for event in events) for events in by_rank) / 1e9,
        slowed_s=max(0, *map(_slowed_ns, logs)) / 1e9,
        memory_bytes=max((size for size in sizes if size is not None), default=None),
    )


def _slowed_ns(log: MeterLog) -> int:
    """A usual step is the one nearest before, since a slowdown may be what was captured."""
    is_timed, time = pl.col("excluded").is_null(), pl.col("time_ns")
    near = log.steps.select("time_ns", "excluded").filter(~is_timed | ~is_timed.shift(-1))
    usual = pl.when(is_timed).then(time).forward_fill().backward_fill()
    extra = (time - usual).filter(pl.col("excluded").is_in(["profiled", "counted"]))
    return int(near.select(extra.sum()).item())
