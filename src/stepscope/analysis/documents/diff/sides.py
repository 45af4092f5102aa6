"""Gathers what `diff` needs of one of its two runs, which may be cut down to some steps."""

import math
import os
from dataclasses import dataclass, replace

import polars as pl

from stepscope.analysis.documents.diff import changes as diff_steps
from stepscope.analysis.documents.diff.changes import Timing
from stepscope.analysis.documents.entries import is_among
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob, Request
from stepscope.analysis.measure import work as diff_work
from stepscope.analysis.model.ranks import Rank
from stepscope.analysis.model.runs.attempts import counted_logs, find_attempts
from stepscope.analysis.rank.window import Window, summarise
from stepscope.common.errors import InputError, Notice, UsageError
from stepscope.common.text import format_ranks, format_steps
from stepscope.trace.meter_schema import MeterLog

LISTINGS = ("regions", "operators", "host_operators", "kernels")
TABLES_NEEDED = ("regions",)
_MOST_RANKS = 16


@dataclass(frozen=True)
class Side:
    """One of the two runs. It has metered or traced steps, or both."""

    source: str
    job: Job
    metered: Timing | None
    traced: Timing | None
    listings: dict[str, pl.DataFrame]  # name, ms and calls per step; none without traced steps
    notices: list[Notice]

    @property
    def traced_steps(self) -> Timing | None:
        """A capture with no markers, or a function's calls, are no match for training steps."""
        are_steps = self.traced and self.traced.basis == "trace" and not self.job.function
        return self.traced if are_steps else None


def has_timed_steps(job: Job) -> bool:
    return bool(len(job.steps) or (job.meter and job.meter.step_time_ms.count))


def side_of(loaded: LoadedJob, with_listings: bool) -> Side:
    job = loaded.job
    metered, traced = diff_steps.metered(job.logs), diff_steps.traced(job)
    source = common_path(job.sources or [str(path) for path in loaded.inputs])
    source += f", steps {format_steps(loaded.steps)}" if loaded.steps else ""
    timings = [timing for timing in (metered, traced) if timing]
    if not timings or not all(timing.mean_ms for timing in timings):
        raise InputError(f"{source}: has no timed step to compare; record more steps")
    notices = list(job.notices)
    listings = dict.fromkeys(LISTINGS if traced else (), pl.DataFrame())
    if with_listings:
        ranks = job.timed_ranks[:: math.ceil(len(job.timed_ranks) / _MOST_RANKS)]
        listings = _listings(loaded, ranks)
        if len(ranks) < len(job.timed_ranks):
            numbers = format_ranks([rank.number for rank in ranks])
            message = f"operators and kernels are those of {len(ranks)} ranks: {numbers}"
            notices.append(Notice("ranks_sampled", None, len(ranks), message))
    return Side(source, job, metered, traced, listings, notices)


def common_path(files: list[str]) -> str:
    if len({file.startswith(os.sep) for file in files}) != 1:
        return files[0]
    return os.path.commonpath(files) or "."


def _listings(loaded: LoadedJob, ranks: list[Rank]) -> dict[str, pl.DataFrame]:
    """Goes file by file, so that only one file's events are in memory."""
    by_file: dict[str, list[Request]] = {}
    for window in (window for rank in ranks for window in rank.timed):
        if numbers := window.steps.filter(~pl.col("excluded"))["step"].to_list():
            by_file.setdefault(window.identity.source, []).append((window, numbers))
    sums, step_count, device_step_count = [], 0, 0
    for requests in by_file.values():
        for trace in loaded.fetch(requests):
            sums.append(diff_work.sum_up(trace))
            step_count += len(trace.steps.counted)
        device_step_count += sum(len(n or ()) for window, n in requests if window.device_events)
    return {
        "regions": diff_work.of_regions(loaded.table("regions")),
        "operators": diff_work.per_step(sums, device_step_count, "operators"),
        "host_operators": diff_work.per_step(sums, step_count, "host_operators"),
        "kernels": diff_work.per_step(sums, device_step_count, "kernels"),
    }


def only_steps(loaded: LoadedJob, steps: range | None) -> LoadedJob:
    """Captures that were taken on demand count too."""
    if steps is None:
        return loaded
    whole = loaded.with_all_captures
    ranks = []
    for rank in whole.job.ranks:
        windows = (_window(whole, window, steps) for window in rank.windows)
        logs = (_log(log, steps) for log in rank.logs)
        ranks.append(Rank(rank.number, tuple(filter(None, windows)), tuple(filter(None, logs))))
    ranks = [rank for rank in ranks if rank.windows or rank.logs]
    attempts = find_attempts(log for rank in ranks for log in rank.logs)
    job = replace(whole.job, ranks=ranks, logs=counted_logs(attempts), snapshots=[])
    if not has_timed_steps(job):
        raise UsageError(f"steps {format_steps(steps)} hold no timed step; {_extent(whole)}")
    return LoadedJob(job, whole.inputs, whole.fetch, steps=steps)


def _log(log: MeterLog, steps: range) -> MeterLog | None:
    kept = log.steps.select(is_among(steps)).to_series()
    if not kept.any():
        return None
    pauses = log.pauses.filter(is_among(steps))
    first, count = int(kept.arg_max() or 0), int(kept.sum())
    if kept.slice(first, count).all():  # as nearly always; a slice of a long log is no copy
        return replace(log, table=lambda: log.steps.slice(first, count), pauses=pauses)
    return replace(log, table=log.steps.filter(kept), pauses=pauses)


def _window(loaded: LoadedJob, window: Window, steps: range) -> Window | None:
    inside = window.steps.filter(is_among(steps))
    if window.marker is None or window.function or inside["excluded"].all():
        return None
    if len(inside) == len(window.steps):
        return window
    [trace] = loaded.fetch([(window, inside["step"].to_list())])
    return summarise(trace, window.index, window.tables)


def _extent(loaded: LoadedJob) -> str:
    frames = [log.steps for log in loaded.job.logs] or [loaded.job.steps]
    numbers = [f["step"][at] for f in frames if len(f) and "step" in f.columns for at in (0, -1)]
    if not numbers:
        return "the run has none"
    return f"the run has steps {min(numbers):,} to {max(numbers):,}"
