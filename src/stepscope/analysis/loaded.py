"""A job with a way back to its events: what every command answers from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from stepscope.analysis.graph import NotReplayableError
from stepscope.analysis.job import memory
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.selection import Choice, choose
from stepscope.analysis.model.matching import collective_table
from stepscope.analysis.model.ranks import Rank
from stepscope.analysis.rank import regions
from stepscope.analysis.rank.kernels import kernel_table
from stepscope.analysis.rank.operators import operator_table
from stepscope.analysis.rank.tables import TABLES
from stepscope.analysis.rank.window import Window
from stepscope.analysis.replay.critical_path import critical_path
from stepscope.analysis.replay.engine import Replay
from stepscope.common.errors import InputError, UsageError
from stepscope.common.text import format_ranks
from stepscope.trace.rank_trace import RankTrace

Request = tuple[Window, list[int] | None]  # step numbers, or None for the whole window
TABLE_NAMES = (*TABLES, "memory", "collectives")
TOP_ROWS = 3  # of a table, in the report
_REPLAYED_WORK = 24_000  # device events and collectives
_MOST_WORK = 150_000  # in a report, where even one step of each rank has more than that


@dataclass(frozen=True)
class LoadedJob:
    job: Job
    inputs: list[Path]
    fetch: Callable[[Sequence[Request]], list[RankTrace]]  # may read files again
    whole: Job | None = None  # with the later captures, which `job` leaves out
    steps: range | None = None  # those to which the job has been cut down

    @cached_property
    def with_all_captures(self) -> "LoadedJob":
        return LoadedJob(self.whole, self.inputs, self.fetch) if self.whole else self

    def table(self, name: str, by_shape: bool = False) -> pl.DataFrame:
        if name not in TABLE_NAMES:
            raise UsageError(f"there is no table {name!r}; choose from {', '.join(TABLE_NAMES)}")
        if by_shape and name != "operators":
            raise UsageError("--by-shape applies to the operators table only")
        if name == "memory" and (self.job.traced_ranks or self.job.snapshots):
            return memory.table(self.job)
        if not self.job.traced_ranks:
            raise UsageError(f"tables need a trace, and there are only {self.untraced} here")
        if name == "collectives":
            return collective_table(self.job.matching.rows)
        parts = self.job.table_parts(name)
        return operator_table(parts, by_shape=True) if by_shape else TABLES[name].combine(parts)

    def top_table(self) -> pl.DataFrame | None:
        """What the report lists as taking most time."""
        if not self.job.traced_ranks:
            return None
        if self.job.has_device:
            return kernel_table(self.job.table_parts("kernels"), TOP_ROWS)
        return self.table("operators")

    def top_layers(self) -> pl.DataFrame | None:
        """The layers of a metered job's capture that take most time."""
        has_layers = self.job.logs and self.job.traced_ranks and not self.job.function
        return regions.chief_layers(self.table("regions")) if has_layers else None

    def traced_rank(self, number: int) -> Rank:
        ranks = {rank.number: rank for rank in self.job.traced_ranks}
        if number not in ranks:
            present = format_ranks(list(ranks)) or "none"
            raise UsageError(f"there is no trace of rank {number}; the traced ranks are: {present}")
        return ranks[number]

    @property
    def untraced(self) -> str:
        """What the inputs are, if none is a trace."""
        if self.job.logs or self.job.state.attempts:
            return "meter logs"
        if self.job.snapshots:
            return "memory snapshots"
        return "Flight Recorder dumps" if self.job.state.outcome else "meter logs"

    @cached_property
    def _choices(self) -> list[Choice]:
        """The report and `whatif` replay the same steps, so that they agree."""
        return choose(self.job, _REPLAYED_WORK)

    @cached_property
    def _is_large(self) -> bool:
        return sum(choice.work for choice in self._choices) > _MOST_WORK

    @cached_property
    def sample(self) -> dict[int, RankTrace]:
        """The steps that the report looks into, by rank."""
        return self._traces(self._choices[: 1 if self._is_large else None])

    @cached_property
    def quick_replay(self) -> Replay | None:
        """The replay, or None if it is impossible or even one step would hold the report up."""
        if self._is_large:
            return None
        try:
            return Replay(self.sample, self.job)
        except NotReplayableError:
            return None  # the findings keep their estimates, and say so

    @cached_property
    def thorough_replay(self) -> Replay:
        """The replay without the size limit."""
        try:
            return self.quick_replay or Replay(self._traces(self._choices), self.job)
        except NotReplayableError as error:
            source = self.job.sources[0] if self.job.traced_ranks else f"these {self.untraced}"
            raise InputError(f"{source}: cannot be replayed: {error}") from None

    @cached_property
    def critical_path(self) -> pl.DataFrame:
        return critical_path(self.thorough_replay)

    def file_by_file(self, requests: Sequence[Request]) -> Iterator[tuple[int, RankTrace]]:
        """Yields each request's index and trace, with one file's events in memory at a time."""
        by_file: dict[str, list[int]] = {}
        for index, (window, _) in enumerate(requests):
            by_file.setdefault(window.identity.source, []).append(index)
        for indices in by_file.values():
            yield from zip(indices, self.fetch([requests[at] for at in indices]), strict=True)

    def _traces(self, choices: list[Choice]) -> dict[int, RankTrace]:
        traces = self.fetch([(choice.window, choice.steps) for choice in choices])
        return {choice.rank: trace for choice, trace in zip(choices, traces, strict=True)}
