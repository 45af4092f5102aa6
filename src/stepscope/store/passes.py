"""The two passes over a file, here or in a worker: summarise it, and fetch chosen steps' events.

The cache holds a file's "summary", and of each of its traces the "events-N".
"""

import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stepscope.analysis.job.selection import central_steps
from stepscope.analysis.loaded import Request
from stepscope.analysis.rank.window import Window, summarise, with_tables
from stepscope.common.errors import InputError
from stepscope.readers.formats import TRACE_READERS
from stepscope.readers.source import Progress, unpacked_size
from stepscope.store.cache import Entry, State, state_of
from stepscope.store.capped import capped_if_dense
from stepscope.store.workers import is_open, local_pool, run_all
from stepscope.trace.checks.checking import checked
from stepscope.trace.rank_trace import RankTrace

Wanted = dict[int, list[int] | None]  # step numbers, by the index of a trace in its file


@dataclass(frozen=True)
class Task:
    """One file and how to read it. It travels to workers, which may have another directory."""

    path: Path  # absolute
    shown_as: str
    format: str
    size: int
    state: State | None  # when the file was found. All that is read of it must be of this state
    marker: re.Pattern[str] | None
    communication: re.Pattern[str] | None
    cache: Path | None

    def entry(self) -> Entry:
        patterns = (each and each.pattern for each in (self.marker, self.communication))
        return Entry(self.cache, self.path, self.state, (self.shown_as, *patterns))

    def has_changed(self) -> bool:
        return state_of(self.path) != self.state


class Keeping(NamedTuple):
    """What the first pass keeps of a file."""

    tables: Collection[str]
    central_steps: bool  # which very likely hold the steps that will be chosen
    events: int  # whole traces, up to so many events


def summarise_file(
    task: Task, keeping: Keeping, progress: Progress | None = None
) -> list[Window] | InputError:
    """Returns the error of an unreadable file, because the other files still count."""
    read = partial(_summarise_file, task, keeping)
    found = capped_if_dense(read, task.path, progress=progress)
    if isinstance(found, InputError):
        return type(found)(str(found).replace(str(task.path), task.shown_as, 1))
    return found


def _summarise_file(task: Task, keeping: Keeping, progress: Progress | None = None) -> list[Window]:
    entry = task.entry()
    if (completed := _completed(entry, keeping.tables)) is not None:
        return completed
    windows, room = [], keeping.events
    for index, trace in enumerate(_parse(task, progress)):
        with entry.putting(f"events-{index}", trace):
            window = summarise(trace, index, keeping.tables)
        if (room := room - window.event_count) >= 0:
            window = replace(window, whole=trace)
        elif keeping.central_steps:
            window = replace(window, excerpt=trace.only(central_steps(window)))
        windows.append(window)
    entry.put("summary", [replace(each, whole=None, excerpt=None) for each in windows])
    return windows


def recall_summary(task: Task, tables: Collection[str]) -> list[Window] | None:
    """What `summarise_file` would give, if the cache has it ready."""
    windows: list[Window] | None = task.entry().get("summary")
    return windows if windows and not any(each.lacking(tables) for each in windows) else None


def _completed(entry: Entry, tables: Collection[str]) -> list[Window] | None:
    """The kept summary, with the tables that it lacks made from the kept events."""
    windows: list[Window] | None = entry.get("summary")
    if not windows or not any(each.lacking(tables) for each in windows):
        return windows
    for index, window in enumerate(windows):
        if (trace := entry.get(f"events-{index}")) is None:
            return None
        windows[index] = with_tables(window, trace, tables)
    entry.put("summary", windows)
    return windows


def extract(task: Task, wanted: Wanted) -> dict[int, RankTrace]:
    """For the file's traces by index: the steps with the given numbers, or everything."""
    traces = enumerate(_parse(task, None))
    return recall_events(task, wanted) or {i: t.only(wanted[i]) for i, t in traces if i in wanted}


def recall_events(task: Task, wanted: Wanted) -> dict[int, RankTrace] | None:
    """What `extract` would give, if the cache has it."""
    entry, found = task.entry(), {}
    for index, numbers in wanted.items():
        if (whole := entry.get(f"events-{index}")) is None:
            return None
        found[index] = whole.only(numbers)
    return found


def _kept_events(window: Window, numbers: list[int] | None) -> RankTrace | None:
    """Those steps, or everything, if the window has kept them."""
    if window.whole or not (excerpt := window.excerpt) or numbers is None:
        return window.whole and window.whole.only(numbers)
    if not set(numbers) <= set(held := excerpt.steps.table["step"]):
        return None
    return excerpt if len(numbers) == len(held) else excerpt.only(numbers)


def _parse(task: Task, progress: Progress | None) -> Iterator[RankTrace]:
    traces = TRACE_READERS[task.format].read(task.path, progress)
    # Linking empties these tables, which traces may share.
    traces = [replace(each, host=each.host.clone(), device=each.device.clone()) for each in traces]
    while traces:  # popped, so that the unsorted tables can be freed
        trace = checked(traces.pop(0), task.communication)
        trace = replace(
            trace,
            identity=replace(trace.identity, source=task.shown_as),
            notices=tuple(replace(notice, source=task.shown_as) for notice in trace.notices),
        )
        yield RankTrace.of(trace, task.marker)


class EventStore:
    """Serves what the first pass or the cache kept, and reads a file again for anything else."""

    def __init__(self, tasks: Sequence[Task], executor: Executor | None) -> None:
        self._tasks = {task.shown_as: task for task in tasks}
        self._executor = executor

    def fetch(self, requests: Sequence[Request]) -> list[RankTrace]:
        kept = [_kept_events(*request) for request in requests]
        wanted: dict[str, Wanted] = {}
        for (window, numbers), trace in zip(requests, kept, strict=True):
            if trace is None:
                wanted.setdefault(window.identity.source, {})[window.index] = numbers
        read = {name: recall_events(self._tasks[name], wanted[name]) or {} for name in wanted}
        missed = [name for name in wanted if not read[name]]
        calls = [(self._tasks[name], wanted[name]) for name in missed]
        self._refuse_changed(missed)
        read.update(zip(missed, self._extract(calls), strict=True))
        self._refuse_changed(missed)
        return [
            trace or read[window.identity.source][window.index]
            for (window, _), trace in zip(requests, kept, strict=True)
        ]

    def _refuse_changed(self, names: list[str]) -> None:
        for name in names:
            if self._tasks[name].has_changed():
                raise InputError(f"{name}: has changed or gone since it was loaded; load it again")

    def _extract(self, calls: list[tuple[Task, Wanted]]) -> list[dict[int, RankTrace]]:
        if self._executor and calls and is_open(self._executor):
            return run_all(self._executor, extract, calls)
        with local_pool([unpacked_size(task.path) for task, _ in calls]) as pool:
            return run_all(pool, extract, calls)
