"""Gathers what `diff` needs of one of its two runs, which may be cut down to some steps."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import polars as pl

from stepscope.analysis.documents.entries import is_among
from stepscope.analysis.graph import Floats
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure import work
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.model.ranks import Rank
from stepscope.analysis.model.runs.attempts import counted_logs, find_attempts
from stepscope.analysis.model.statistics import Times
from stepscope.analysis.rank.window import Window, summarise
from stepscope.common.errors import InputError, Notice, UsageError
from stepscope.common.text import format_ranks, format_steps
from stepscope.trace.columns import ints
from stepscope.trace.meter_schema import MeterLog

LISTINGS = ("regions", "operators", "host_operators", "kernels")
TABLES_NEEDED = ("regions",)
_MOST_RANKS = 16


@dataclass(frozen=True)
class Timing:
    """A run's steps by one way of measuring. Those of long logs fit in memory only rank by rank."""

    basis: str  # "meter", "trace", or "capture" for a trace with no step markers
    ranks: list[int]
    steps_of: Callable[[int], pl.DataFrame]  # step, time and the known parts, in order of time
    devices: list[str]

    @cached_property
    def times(self) -> Times:
        return Times.of(pl.concat(self.steps_of(rank)["time"] for rank in self.ranks))

    @property
    def mean_ms(self) -> float:
        return self.times.mean or 0.0

    @cached_property
    def samples_ms(self) -> Floats:
        """One value a step: the ranks of a job wait for each other, so they are no samples."""
        sums = reduce(_added, (_by_step(self.steps_of(rank)) for rank in self.ranks))
        return (sums["time"] / sums["ranks"] / 1e6).to_numpy()

    def means_ms(self, parts: Iterable[str]) -> dict[str, float] | None:
        """Returns the mean of `time` and of each part, over the steps in which all are known."""
        known = (self.steps_of(rank).select("time", *parts).drop_nulls() for rank in self.ranks)
        sums = pl.concat(each.cast(pl.Float64).select(pl.all().sum(), pl.len()) for each in known)
        totals = sums.sum().row(0, named=True)
        count = totals.pop("len")
        return {name: total / count / 1e6 for name, total in totals.items()} if count else None


def _by_step(steps: pl.DataFrame) -> pl.DataFrame:
    """A resumed run and a second capture may repeat numbers."""
    if np.all(np.diff(ints(steps, "step")) > 0):
        return steps.select("step", "time", repeat=pl.lit(0, pl.Int64), ranks=1)
    repeat = pl.int_range(pl.len()).over("step")
    return steps.select("step", "time", repeat=repeat, ranks=1).sort("repeat", "step")


def _added(sums: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    keys, summed = ["repeat", "step"], ["time", "ranks"]
    if sums[keys].equals(more[keys]):  # as nearly always, and far quicker
        return sums.with_columns(sums[name] + more[name] for name in summed)
    both = pl.concat([sums, more])
    return both.group_by(keys).agg(pl.col(summed).sum()).sort(keys).select(both.columns)


def _traced(job: Job) -> Timing | None:
    if job.steps.is_empty():
        return None
    devices = sorted({r.identity.device for r in job.timed_ranks if r.identity.device})
    counted = {rank.number: rank.counted for rank in job.timed_ranks}
    basis = "trace" if job.timed_ranks[0].marker else "capture"
    return Timing(basis, list(counted), counted.__getitem__, devices)


def _metered(job: Job) -> Timing | None:
    logs = {log.rank: log for log in job.logs if log.steps["excluded"].null_count()}

    def steps_of(rank: int) -> pl.DataFrame:
        timed = timed_steps(logs[rank], "step", "time_ns", "input_ns")
        return timed.select("step", time="time_ns", input="input_ns")

    devices = sorted({log.device for log in job.logs if log.device})
    return Timing("meter", list(logs), steps_of, devices) if logs else None


@dataclass(frozen=True)
class Side:
    """One of the two runs. It has metered or traced steps, or both."""

    source: str
    job: Job
    metered: Timing | None
    traced: Timing | None
    listings: dict[str, pl.DataFrame]  # name, ms and calls per step; only if both runs are traced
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
    metered, traced = _metered(job), _traced(job)
    source = common_path(job.sources or [str(path) for path in loaded.inputs])
    source += f", steps {format_steps(loaded.steps)}" if loaded.steps else ""
    timings = [timing for timing in (metered, traced) if timing]
    if not timings or not all(timing.mean_ms for timing in timings):
        raise InputError(f"{source}: has no timed step to compare; record more steps")
    notices, listings = list(job.notices), {}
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
    windows = (window for rank in ranks for window in rank.timed)
    counted = ((w, w.steps.filter(~pl.col("excluded"))["step"].to_list()) for w in windows)
    requests = [(window, numbers) for window, numbers in counted if numbers]
    sums, step_count = [], 0
    for _, trace in loaded.file_by_file(requests):
        sums.append(work.sum_up(trace))
        step_count += len(trace.steps.counted)
    device_step_count = sum(len(numbers) for window, numbers in requests if window.device_events)
    return {
        "regions": work.of_regions(loaded.table("regions")),
        "operators": work.per_step(sums, device_step_count, "operators"),
        "host_operators": work.per_step(sums, step_count, "host_operators"),
        "kernels": work.per_step(sums, device_step_count, "kernels"),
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
