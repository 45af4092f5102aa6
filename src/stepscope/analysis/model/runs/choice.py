"""Sorts attempts and capture windows into runs, and keeps one of those."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import PurePath

from stepscope.analysis.model.ranks import claimed_rank, repeats_steps
from stepscope.analysis.model.runs.attempts import (
    Attempt,
    Distance,
    chain,
    counted,
    find_attempts,
    logs_of,
    side_by_side,
)
from stepscope.analysis.model.runs.clocks import MOST_SKEW_NS, SECOND, Span, gap, has_wall_clock
from stepscope.analysis.rank.window import Window
from stepscope.common import markers
from stepscope.common.errors import Notice, UsageError
from stepscope.common.text import plural
from stepscope.trace.meter_schema import MeterLog

_MOST_LISTED = 4

_UNLOGGED_NS = 60 * SECOND  # that a job may run on past the last step in its log
_LIGHTNINGS_EVALUATION = re.compile(r"(validation|test|predict)_step")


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
        return _span_of(self.windows)

    @property
    def is_empty(self) -> bool:
        began = any(each.logged_count or each.is_unfinished for each in self.attempts)
        return not (self.windows or began)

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
        places.get(id(_attempt_of(window, attempts)), strays).append(window)
    runs += [TrainingRun(windows=each) for each in _unmetered_runs(strays)]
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


def _attempt_of(window: Window, attempts: Sequence[Attempt]) -> Attempt | None:
    """Returns the window's attempt, or None. With no clock to tell, the latest that fits."""
    near = [
        (window.identity.process not in attempt.pids, apart, -index)
        for index, attempt in enumerate(attempts)
        if (apart := _apart(window, attempt)) is not None
    ]
    return attempts[-min(near)[-1]] if near else None


def _unmetered_runs(windows: Sequence[Window]) -> list[list[Window]]:
    """Sorts windows that no meter log accounts for."""
    by_rank: defaultdict[Hashable, list[list[Window]]] = defaultdict(list)
    for window in sorted(windows, key=lambda window: window.span):
        rank, identity = claimed_rank(window), window.identity
        series = by_rank[(identity.host_name, identity.device_index) if rank is None else rank]
        if (own := next((each for each in reversed(series) if _joins(window, each)), None)) is None:
            series.append(own := [])
        own.append(window)
    groups = side_by_side(by_rank.values(), _distance)
    return [[window for series in group for window in series] for group in groups]


def evaluations(windows: Sequence[Window]) -> list[Window]:
    """The windows without training, of processes that have another with it."""

    def trains(window: Window) -> bool:
        name = PurePath(window.identity.source).name
        return window.setup.trains and not _LIGHTNINGS_EVALUATION.search(name)

    steps = [each for each in windows if each.function is None and each.identity.process]
    training = {process_of(window) for window in steps if trains(window)}
    return [
        window
        for window in steps
        if process_of(window) in training
        and not trains(window)
        and not (window.marker or "").startswith(markers.STEP)  # a Meter's steps are all steps
    ]


def process_of(window: Window) -> tuple[str | None, int | None]:
    return window.identity.host_name, window.identity.process


def _sizes_differ(*world_sizes: int | None) -> bool:
    return len(set(filter(None, world_sizes))) > 1


def _span_of(windows: Sequence[Window]) -> Span:
    return min(each.span[0] for each in windows), max(each.span[1] for each in windows)


def _apart(window: Window, attempt: Attempt) -> int | None:
    """How long before or after the attempt's steps the window lies, if it can be the attempt's."""
    identity, lead = window.identity, attempt.lead
    if not (has_wall_clock(window.span) and has_wall_clock(attempt.span)):
        return 0
    apart = max(gap(window.span, attempt.span), 0)
    if identity.process in attempt.pids:
        # Containers reuse process ids.
        own = (m.start for m in attempt.processes if m.start.pid == identity.process)
        born = min(start.process_start_ns or 0 for start in own)
        return apart if born - SECOND < window.span[1] and apart < MOST_SKEW_NS else None
    knows_all = attempt.pids and len(attempt.processes) >= lead.layout[0]
    if _sizes_differ(identity.world_size, lead.start.world_size) or (
        knows_all and identity.process
    ):
        return None
    began = min(lead.made_ns, attempt.span[0]) - SECOND
    return apart if gap(window.span, (began, attempt.span[1] + _UNLOGGED_NS)) <= 0 else None


def _joins(window: Window, series: list[Window]) -> bool:
    """Whether it is of the same run as these earlier windows of its rank or device."""
    if _sizes_differ(window.identity.world_size, series[0].identity.world_size):
        return False
    beside = (other for other in reversed(series) if gap(window.span, other.span) <= 0)
    if other := next(beside, None):
        # They are copies, or ranks with no number or the same one, unless they are filed apart.
        is_copy = other.span == window.span and process_of(other) == process_of(window)
        return is_copy or claimed_rank(window) is None or _folder(other) == _folder(window)
    own = [other for other in series if process_of(other) == process_of(window)]
    is_known = window.identity.process is not None or window.numbered
    return is_known and bool(own) and not repeats_steps(window, own)


def _distance(lead: list[Window], other: list[Window]) -> Distance | None:
    first, second = lead[0], other[0]
    if _sizes_differ(first.identity.world_size, second.identity.world_size):
        return None
    apart = gap(_span_of(lead), _span_of(other))
    one_host = first.identity.host_name == second.identity.host_name
    are_ranks = all(claimed_rank(w) is not None or len(w.collectives) for w in (first, second))
    one_process = first.identity.process and process_of(first) == process_of(second)
    goes_on = one_process and not repeats_steps(second, lead)
    comparable = has_wall_clock(first.span) and has_wall_clock(second.span)
    if comparable and apart > (0 if one_host and not (are_ranks or goes_on) else MOST_SKEW_NS):
        return None
    return _folder(first) != _folder(second), abs(first.span[0] - second.span[0])


def _folder(window: Window) -> PurePath:
    return PurePath(window.identity.source).parent
