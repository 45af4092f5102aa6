"""Chooses the capture that is reported, and the few ranks and steps that are replayed and drawn."""

from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np
import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.model.ranks import Rank, stack
from stepscope.analysis.rank.window import Window
from stepscope.common.errors import Notice
from stepscope.common.records.log_events import CaptureStatus
from stepscope.common.text import format_ranks
from stepscope.trace.columns import ints

FEW_RANKS = 8
CENTRAL_EVENTS = 400_000


def has_stacks(job: Job) -> bool:
    """Whether a log says so of one of the job's traces."""
    files = {PurePath(w.identity.source).name for w in job.windows}
    return any(each.stacks and each.file in files for _, each in _written(job))


def first_capture(job: Job) -> Job:
    """Keeps only the window that was planned at launch, or else the first one asked for."""
    asked = {
        capture.file: (attempt, capture.first_step)
        for attempt, capture in _written(job)
        if capture.reason != "window"
    }

    def capture_of(window: Window) -> tuple[int, ...]:
        return asked.get(PurePath(window.identity.source).name, ())

    first = min(map(capture_of, job.windows), default=())
    later = [window for window in job.windows if capture_of(window) != first]
    if not later:
        return job
    ranks = [
        replace(rank, windows=tuple(w for w in rank.windows if capture_of(w) == first))
        for rank in job.ranks
    ]
    message = (
        f"steps {format_ranks(list({n for window in later for n in window.steps['step']}))} were "
        "captured later and are not in the breakdown or the tables; name their files to see them"
    )
    notices = [*job.notices, Notice("later_captures", None, len(later), message)]
    return replace(job, ranks=[r for r in ranks if r.windows or r.logs], notices=notices)


def _written(job: Job) -> list[tuple[int, CaptureStatus]]:
    return [
        (attempt.index, event.details)
        for log in job.logs
        for attempt in log.attempts
        for event in attempt.events_of(CaptureStatus)
        if event.details.file
    ]


@dataclass(frozen=True)
class Choice:
    rank: int
    window: Window
    steps: list[int]  # consecutive

    @property
    def work(self) -> int:
        return int(self.window.steps.filter(pl.col("step").is_in(self.steps))["work"].sum())


def keyed_steps(job: Job, rank: Rank) -> pl.DataFrame:
    """Returns the rank's steps, with their `window`, and a `key` and `number` that ranks share."""
    steps = stack(each.steps.with_columns(window=at) for at, each in enumerate(rank.timed))
    # Captures may number their steps alike, and ranks differently.
    return steps.with_columns(
        number=pl.col("step") - job.matching.step_shifts.get(rank.number, 0),
        repeat=pl.int_range(pl.len()).over("step"),
    ).with_columns(key=pl.format("{}.{}", "number", "repeat"))


def central_steps(window: Window) -> list[int]:
    """The counted steps around the middle, up to a bounded number of events; at least one."""
    steps = _longest_run(window.steps, ~pl.col("excluded"))
    outwards = np.argsort(np.abs(np.arange(len(steps)) - len(steps) // 2), kind="stable")
    count = max(int((np.cumsum(ints(steps, "events")[outwards]) <= CENTRAL_EVENTS).sum()), 1)
    return [int(number) for number in ints(steps, "step")[np.sort(outwards[:count])]]


def choose(job: Job, work_budget: int) -> list[Choice]:
    """The same consecutive steps on each chosen rank, with a mean time near that of all steps.

    Their device events and collectives stay within `work_budget`, unless one step has more.
    """
    ranks = choose_ranks(job, FEW_RANKS)
    if not ranks:
        return []
    lead = max(ranks[0].timed, key=lambda window: len(window.steps))
    if all(len(window.steps) == 1 for window in ranks[0].timed):
        by_time = sorted(ranks[0].timed, key=lambda window: window.steps["time"][0])
        lead = by_time[len(by_time) // 2]
    steps = lead.steps.filter(pl.col("step").is_in(central_steps(lead)))
    shifts = job.matching.step_shifts
    shifts = {r.number: shifts.get(r.number, 0) - shifts.get(ranks[0].number, 0) for r in ranks}
    for rank in ranks[1:]:
        theirs = rank.counted["step"] - shifts[rank.number]
        if len(common := _longest_run(steps, pl.col("step").is_in(theirs.implode()))):
            steps = common
    mean_ns = float(np.mean(ints(job.steps, "time")))
    numbers = _typical_run(steps, work_budget // len(ranks), mean_ns)
    choices = []
    for rank in ranks:
        wanted = [number + shifts[rank.number] for number in numbers]
        window = max(rank.timed, key=lambda own: _closeness(own, lead, wanted))
        counted = set(window.steps.filter(~pl.col("excluded"))["step"])
        if shared := [number for number in wanted if number in counted]:
            choices.append(Choice(rank.number, window, shared))
    return sorted(choices, key=lambda choice: choice.rank)


def choose_ranks(job: Job, most: int) -> list[Rank]:
    """Chooses all of a few ranks; of many, the first, a typical one and the most awaited."""
    ranks = job.timed_ranks
    if len(ranks) <= most:
        return ranks
    own_time = (pl.col("time") - pl.col("communication").fill_null(0)).mean()
    slowest = (
        job.steps.group_by("rank").agg(own=own_time).sort("own", "rank", descending=[True, False])
    )
    blame = job.matching.rows.collect(_blame).group_by("rank").sum()
    awaited = blame.sort("waited", "rank", descending=[True, False])["rank"].head(most // 2)
    by_number = {rank.number: rank for rank in ranks}
    wanted = [ranks[0].number, slowest["rank"][len(slowest) // 2], *awaited, *slowest["rank"]]
    if job.pipeline:  # a stage is of little use without the others
        wanted = [each for rank in wanted for each in job.mesh.group(rank, "pipeline")]
        wanted = [*job.pipeline.slowest, *wanted]
    return [by_number[number] for number in dict.fromkeys(wanted) if number in by_number][:most]


def _blame(rows: pl.DataFrame) -> pl.DataFrame:
    """How long the others waited for each rank, in the collectives where it came last."""
    waits = rows.drop_nulls("instance")
    last = waits.filter(pl.col("start") == pl.col("start").max().over("instance"))
    waited = waits.group_by("instance").agg(waited=pl.col("wait").median())
    return last.join(waited, on="instance").group_by("rank").agg(pl.col("waited").sum())


def _longest_run(steps: pl.DataFrame, usable: pl.Expr) -> pl.DataFrame:
    """A replay cannot leap over a step, such as one that lost its events."""
    runs = steps.with_columns(run=usable.rle_id()).filter(usable)
    return runs.filter(pl.col("run") == pl.col("run").mode().min()).drop("run")


def _typical_run(steps: pl.DataFrame, work_budget: int, mean_ns: float) -> list[int]:
    if steps.is_empty():
        return []
    length = int(np.clip(work_budget // max(ints(steps, "work").mean(), 1), 1, len(steps)))
    running = np.r_[0, np.cumsum(ints(steps, "time"))]
    first = int(np.argmin(np.abs((running[length:] - running[:-length]) / length - mean_ns)))
    return steps["step"][first : first + length].to_list()


def _closeness(window: Window, lead: Window, numbers: list[int]) -> tuple[int, int]:
    return int(window.steps["step"].is_in(numbers).sum()), -abs(window.span[0] - lead.span[0])
