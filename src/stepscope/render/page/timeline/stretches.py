"""Chooses and fetches the steps that can be opened on the timeline."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.job.selection import FEW_RANKS, choose_ranks, keyed_steps
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.model.ranks import Rank, stack
from stepscope.analysis.model.statistics import UNEVEN_SHARE
from stepscope.analysis.rank.window import Window
from stepscope.trace.columns import ints
from stepscope.trace.intervals import Ints
from stepscope.trace.rank_trace import RankTrace

_FETCHED_EVENTS = 2_500_000
_FETCHED_WINDOWS = 32


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive steps of one rank."""

    rank: int
    trace: RankTrace
    steps: pl.DataFrame  # those that are drawn, as `keyed_steps` gives them

    @cached_property
    def bounds(self) -> tuple[Ints, Ints]:
        return ints(self.steps, "start"), ints(self.steps, "end")

    @property
    def origin(self) -> int:
        """The page counts a stretch's times from here."""
        return int(self.bounds[0][0])


def fetch_stretches(run: LoadedJob, keys: Collection[str]) -> list[Stretch]:
    """The steps of these keys while there is room; in any case the report's, and a slow one."""
    job, events, windows = run.job, _FETCHED_EVENTS, _FETCHED_WINDOWS
    ranks = choose_ranks(job, FEW_RANKS)
    steps = {rank.number: keyed_steps(job, rank) for rank in ranks}
    slow = _slow_step(job, list(steps.values()))
    found, requests = [], []
    for rank in ranks:
        for at, window in enumerate(rank.timed):
            own = steps[rank.number].filter(window=at)
            sample = _sampled(run, rank, window)
            sampled = sample.steps.table["step"].to_list() if sample else []
            is_sampled = pl.col("step").is_in(sampled)
            drawn = own.filter(pl.col("key").is_in([*keys, slow]) | is_sampled)
            lacking, size = drawn.filter(~is_sampled), int(own["events"].sum())
            if len(lacking) and size <= events and windows > 0:
                # A whole trace has its derived tables already, which a part must make again.
                numbers = None if window.event_count < 2 * size else own["step"].to_list()
                requests.append((rank.number, window, numbers, drawn))
                events, windows = events - size, windows - 1
                continue
            if sample:
                found.append(Stretch(rank.number, sample, own.filter(is_sampled)))
            if len(extra := lacking.filter(key=slow)):
                requests.append((rank.number, window, extra["step"].to_list(), extra))
    traces = run.fetch([(window, numbers) for _, window, numbers, _ in requests])
    found += [
        Stretch(rank, trace, drawn)
        for (rank, _, _, drawn), trace in zip(requests, traces, strict=True)
    ]
    return sorted(found, key=lambda stretch: stretch.rank)


def _sampled(run: LoadedJob, rank: Rank, window: Window) -> RankTrace | None:
    """The report's own steps of this rank, if they are from this window."""
    sample = run.sample.get(rank.number)
    if sample is None or sample.identity != window.identity:
        return None
    return sample if sample.steps.table["start"][0] in window.steps["start"] else None


def _slow_step(job: Job, steps: list[pl.DataFrame]) -> str:
    """The key of the slowest counted step, if it is much slower than the median; else ""."""
    if not steps:
        return ""
    times = stack(steps).filter(~pl.col("excluded")).group_by("key").agg(pl.mean("time"))
    key, time = times.sort("time", "key").row(-1)
    usual = job.steps.select(pl.median("time")).item()
    return str(key) if time > (1 + UNEVEN_SHARE) * usual else ""
