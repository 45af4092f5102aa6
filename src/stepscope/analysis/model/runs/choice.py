"""Keeps one of the runs that were read together, and says so."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

from stepscope.analysis.model.runs.attempts import Attempt, chain, counted, find_attempts
from stepscope.analysis.model.runs.clocks import SECOND, Span, has_wall_clock
from stepscope.analysis.model.runs.logs import logs_of
from stepscope.analysis.model.runs.windows import (
    attempt_of,
    evaluations,
    process_of,
    span_of,
    unmetered_runs,
)
from stepscope.analysis.rank.window import Window
from stepscope.common.errors import Notice, UsageError
from stepscope.common.text import plural
from stepscope.trace.meter_schema import MeterLog

_MOST_LISTED = 4


@dataclass
class TrainingRun:
    """One training, with every attempt that went on with it and the traces that they took."""

    attempts: list[Attempt] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)
    outdated: list[Window] = field(default_factory=list)  # of attempts whose steps do not count
    evaluations: list[Window] = field(default_factory=list)  # of its traced processes

    @cached_property
    def logs(self) -> list[MeterLog]:
        return logs_of(self.attempts)

    @property
    def span(self) -> Span:
        if self.attempts:
            last = self.attempts[-1]
            return self.attempts[0].span[0], max(last.span[1], last.lead.made_ns)
        return span_of(self.windows)

    @property
    def is_empty(self) -> bool:
        return not (
            self.windows or any(each.logged_count or each.is_unfinished for each in self.attempts)
        )

    def __str__(self) -> str:
        if self.attempts and (log := self.attempts[-1].lead.log):
            steps = plural(sum(attempt.logged_count for attempt in self.attempts), "step")
            what = f"{steps} in {log.source}"
        else:
            first, *others = sorted({window.identity.source for window in self.windows})
            what = f"{first} and {plural(len(others), 'other trace')}" if others else first
        if not has_wall_clock(self.span):
            return what
        began = datetime.fromtimestamp(self.span[0] // SECOND, UTC)
        return f"{what}, from {began:%Y-%m-%d %H:%M:%S} UTC"


def choose_run(
    runs: list[TrainingRun], number: int | None = None
) -> tuple[TrainingRun, list[Notice]]:
    """Runs count from 1 in order of their ends, or back from -1. The default is the latest."""
    if number is not None and not 0 < abs(number) <= len(runs):
        raise UsageError(f"--run: there is no run {number}; {_listing(runs)}")
    run = runs[number - (number > 0) if number else -1]
    notices = []
    if number is None and len(runs) > 1:
        message = (
            f"found {len(runs)} separate runs, and used only the latest ({run}). "
            f"Choose another with --run N: {_listing(runs[:-1])}"
        )
        notices.append(Notice("several_runs", None, len(runs), message))
    message = "left out: it is of evaluation, in a process whose training was traced too"
    notices += [
        Notice("evaluation_trace", window.identity.source, 1, f"{message}; pass it alone to see it")
        for window in run.evaluations
    ]
    message = "left out, with the steps of its attempt; pass it alone to see it"
    notices += [Notice("earlier_trace", each.identity.source, 1, message) for each in run.outdated]
    return run, notices


def find_runs(windows: Sequence[Window], logs: Sequence[MeterLog]) -> list[TrainingRun]:
    attempts, evaluating = find_attempts(logs), {id(each): each for each in evaluations(windows)}
    runs, strays = [TrainingRun(each) for each in chain(attempts)], list[Window]()
    places = {id(attempt): run.outdated for run in runs for attempt in run.attempts}
    places |= {id(attempt): run.windows for run in runs for attempt in counted(run.attempts)}
    for window in (each for each in windows if id(each) not in evaluating):
        places.get(id(attempt_of(window, attempts)), strays).append(window)
    runs += [TrainingRun(windows=each) for each in unmetered_runs(strays)]
    order = {id(window): index for index, window in enumerate(windows)}
    for run in runs:
        run.windows.sort(key=lambda window: order[id(window)])
        processes = set(map(process_of, run.windows))
        run.evaluations = [each for each in evaluating.values() if process_of(each) in processes]
    runs.sort(key=lambda run: run.span[1])
    return [run for run in runs if not run.is_empty] or runs[-1:] or [TrainingRun()]


def _listing(runs: list[TrainingRun]) -> str:
    entries = [f"{n} is {run}" for n, run in enumerate(runs, 1) if run.attempts or run.windows]
    return "; ".join((["…"] if len(entries) > _MOST_LISTED else []) + entries[-_MOST_LISTED:])
