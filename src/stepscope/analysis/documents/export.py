"""Chooses the ranks and steps of an export and cuts them out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.job.selection import FEW_RANKS, choose_ranks
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.model.ranks import Rank
from stepscope.analysis.rank.window import Window
from stepscope.common.causes import PARTS
from stepscope.common.errors import Notice, UsageError
from stepscope.common.text import format_ranks, plural
from stepscope.trace.columns import ints
from stepscope.trace.excerpt import cut
from stepscope.trace.intervals import NEVER
from stepscope.trace.rank_trace import RankTrace

_SMALL_EVENTS = 500_000  # up to here and to _SMALL_RANKS, everything is exported
_SMALL_RANKS = 64
_CHOSEN_EVENTS = 250_000
_CHOSEN_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """What is shown of one capture."""

    rank: int
    title: str
    trace: RankTrace  # its host and device tables also have `region` and `phase`
    breakdowns: pl.DataFrame  # the trace's steps with a column a part
    clock_offset_ns: int | None
    pattern: str | None  # the `--marker` that found the steps

    @property
    def origin_ns(self) -> int:
        return self.trace.identity.origin_ns + (self.clock_offset_ns or 0)

    @property
    def first_ns(self) -> int:
        trace, steps = self.trace, self.trace.steps.table
        starts = [table["start"] for table in (trace.host, trace.device, trace.marks)]
        first = pl.concat([*starts, steps["opens"], trace.memory["time"]]).min()
        return self.origin_ns + (first if isinstance(first, int) else 0)


@dataclass(frozen=True)
class Export:
    exhibits: list[Exhibit]
    ranks: list[int]
    steps: range | None  # None: the whole captures
    notices: list[Notice]


def plan_export(
    loaded: LoadedJob,
    steps: range | None = None,
    ranks: Sequence[int] | None = None,
    marker: str | None = None,
) -> Export:
    """Chooses what is not given. `marker` is the pattern with which the run was loaded."""
    job = loaded.job
    if not job.traced_ranks:
        raise UsageError(f"export needs a trace, and there are only {loaded.untraced} here")
    chosen = [loaded.traced_rank(number) for number in ranks] if ranks else job.traced_ranks
    _check_steps(chosen, steps)
    notices: list[Notice] = []
    if _events(chosen, steps) > _SMALL_EVENTS or (len(chosen) > _SMALL_RANKS and not ranks):
        chosen, steps, notices = _thinned(job, chosen, steps, keep_ranks=bool(ranks))
    if lacking := [rank.number for rank in chosen if not _windows(rank, steps)]:
        message = f"left out rank {format_ranks(lacking)}, which has none of these steps"
        notices.append(Notice("ranks_without_steps", None, len(lacking), message))
    numbers = [rank.number for rank in chosen if rank.number not in lacking]
    if steps is None:  # the calls of other profiled functions have no step numbers in common
        others = (calls for name, calls in job.functions.items() if name != job.function)
        chosen = [*chosen, *(rank for calls in others for rank in calls if rank.number in numbers)]
    exhibits = _exhibits(loaded, chosen, steps, marker)
    return Export(exhibits, numbers, steps, notices + _alignment_notices(job, numbers))


def _within(steps: range | None) -> pl.Expr:
    if steps is None:
        return pl.col("step").is_not_null()
    return pl.col("step").is_between(min(steps.start, NEVER), min(steps.stop, NEVER), closed="left")


def _windows(rank: Rank, steps: range | None) -> list[Window]:
    if steps is None:
        return list(rank.windows)
    return [window for window in rank.timed if len(window.steps.filter(_within(steps)))]


def _events(ranks: Sequence[Rank], steps: range | None) -> int:
    windows = (window for rank in ranks for window in _windows(rank, steps))
    return sum(int(window.steps.filter(_within(steps))["events"].sum()) for window in windows)


def _check_steps(ranks: Sequence[Rank], steps: range | None) -> None:
    if steps is None or any(_windows(rank, steps) for rank in ranks):
        return
    numbers = format_ranks(list({number for rank in ranks for number in rank.steps["step"]}))
    present = f"the timed steps are {numbers or 'none'}"
    if not any(rank.marker for rank in ranks):
        present = "there are no step markers; name one with --marker"
    raise UsageError(f"--steps {steps.start}:{steps.stop} holds no step: {present}")


def _thinned(
    job: Job, ranks: list[Rank], steps: range | None, keep_ranks: bool
) -> tuple[list[Rank], range | None, list[Notice]]:
    """A few middle steps of the ranks that matter most. What the user has named stays."""
    kept, window, choices = ranks, steps, []
    if not keep_ranks:
        step_events = max(int(ints(rank.steps, "events").max(initial=1)) for rank in ranks)
        most = int(np.clip(_SMALL_EVENTS // step_events, 2, FEW_RANKS))
        kept = [rank for rank in choose_ranks(job, most) if _windows(rank, steps)]
        kept = kept or [rank for rank in ranks if _windows(rank, steps)][:most]
        kept.sort(key=lambda rank: rank.number)
        if len(kept) < len(ranks):
            choices.append(f"rank {format_ranks([rank.number for rank in kept], FEW_RANKS)}")
    lead = max(kept, key=lambda rank: len(rank.counted))
    numbers = lead.counted["step"].unique().sort()
    if steps is None and len(numbers) > 1 and _events(kept, None) > _SMALL_EVENTS:
        fitting = _CHOSEN_EVENTS * len(numbers) // _events(kept, None)
        count = int(np.clip(fitting, 1, _CHOSEN_STEPS))
        middle = numbers.slice((len(numbers) - count + 1) // 2, count)
        window = range(middle[0], middle[-1] + 1)
        choices.append(f"steps {window.start}:{window.stop}")
    message = f"the input is large, so chose {' and '.join(choices)}; see --ranks and --steps"
    return kept, window, [Notice("export_thinned", None, 1, message)] if choices else []


def _exhibits(
    loaded: LoadedJob, ranks: Sequence[Rank], steps: range | None, marker: str | None
) -> list[Exhibit]:
    wanted = [(rank, window) for rank in ranks for window in _windows(rank, steps)]
    exhibits = {}
    for index, whole in loaded.file_by_file([(window, None) for _, window in wanted]):
        rank, window = wanted[index]
        breakdowns = window.steps.filter(_within(steps))
        exhibits[index] = Exhibit(
            rank=rank.number,
            title=_title(rank, window, _windows(rank, steps)),
            trace=_labelled(whole if steps is None else _cut(whole, breakdowns)),
            breakdowns=breakdowns,
            clock_offset_ns=loaded.job.matching.offsets.get(rank.number),
            pattern=marker or whole.recorded_marker,
        )
    return [exhibits[index] for index in sorted(exhibits)]


def _title(rank: Rank, window: Window, siblings: list[Window]) -> str:
    position = next(n for n, sibling in enumerate(siblings, 1) if sibling is window)
    details = [window.function, f"capture {position}" if len(siblings) > 1 else None]
    return ", ".join([f"rank {rank.number}", *filter(None, details)]) + ":"


def _cut(whole: RankTrace, wanted: pl.DataFrame) -> RankTrace:
    """Keeps these steps, and as much around them as their breakdowns depend on.

    An idle stretch, for one, is explained by the work that follows it.
    """
    steps = replace(whole.steps, table=wanted.select(whole.steps.table.columns))
    start, end = int(ints(wanted, "opens").min()), int(ints(wanted, "end").max())
    margin = 0
    while margin < NEVER:
        trace = replace(cut(whole, start - margin, end + margin), steps=steps)
        if trace.step_times[list(PARTS)].equals(wanted[list(PARTS)]):
            return trace
        margin = max(4 * margin, (end - start) // 64, 1)
    return replace(whole, steps=steps)


def _labelled(trace: RankTrace) -> RankTrace:
    found = trace.attribution
    host, device = trace.host.hstack(found.host.frame()), trace.device.hstack(found.device.frame())
    return replace(trace, host=host, device=device)


def _alignment_notices(job: Job, numbers: list[int]) -> list[Notice]:
    ranks = [rank for rank in job.traced_ranks if rank.number in numbers]
    alone = [rank.number for rank in ranks if rank.number not in job.matching.offsets]
    if not alone or len({rank.identity.source for rank in ranks}) == 1:
        return []
    message = (
        f"{plural(len(alone), 'rank')} ({format_ranks(alone)}) had no collective in common with "
        "another, so the clocks there are as recorded"
    )
    return [Notice("clocks_not_aligned", None, len(alone), message)]
