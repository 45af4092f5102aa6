"""The two passes over traces, here or on workers: summarise each, and fetch chosen steps' events.

The cache holds a file's "summary", and of each of its traces the "events-N".
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from stepscope.analysis.batches import SpillFile
from stepscope.analysis.job.selection import central_steps
from stepscope.analysis.loaded import Request
from stepscope.analysis.rank.window import Window, summarise, with_tables
from stepscope.common.errors import InputError
from stepscope.readers.formats import TRACE_READERS
from stepscope.readers.source import Progress, unpacked_size
from stepscope.store.cache import Entry, state_of
from stepscope.store.inputs import Input, InputFiles
from stepscope.store.workers import Result, is_open, pool_for, run_all
from stepscope.trace.beside import in_pairs
from stepscope.trace.checks.checking import checked
from stepscope.trace.rank_trace import RankTrace

Wanted = dict[int, list[int] | None]  # step numbers, by the index of a trace in its file
MOST_HELD = 64  # files whose tables stay in memory
_BYTES_LIKE_A_FILE = 4 << 20  # summarising a tiny file takes as long as parsing this much


@dataclass(frozen=True, kw_only=True)
class Passes:
    """How a job's traces are read, and what the first pass keeps. It travels to workers."""

    marker: re.Pattern[str] | None
    communication: re.Pattern[str] | None
    cache: Path | None
    tables: Collection[str]
    keeps_central_steps: bool  # which very likely hold the steps that will be chosen
    kept_events: int  # of each file: whole traces, up to so many events

    def windows(self, inputs: InputFiles, executor: Executor | None) -> list[Window]:
        """The first pass. What the cache has ready is taken here, sooner than a worker starts."""
        files, spill_file = inputs.of(*TRACE_READERS), SpillFile()

        def kept(windows: list[Window]) -> list[Window]:
            return [w.spilled(spill_file) for w in windows] if len(files) > MOST_HELD else windows

        found = {}
        for file in files:
            if (windows := self._entry(file).get("summary")) and self._has_tables(windows):
                found[file] = kept(windows)
        missed = [file for file in files if file not in found]
        with pool_for(map(_work, missed), executor) as pool:
            found |= inputs.read(self._summarise, missed, pool, kept)
        return [window for file in files for window in found.get(file, ())]

    def fetch(
        self, files: dict[str, Input], executor: Executor | None, requests: Sequence[Request]
    ) -> list[RankTrace]:
        """The second pass. It reads a file again only for what no window and no cache has kept."""
        kept = [_kept_events(*request) for request in requests]
        wanted: dict[Input, Wanted] = {}
        for (window, numbers), trace in zip(requests, kept, strict=True):
            if trace is None:
                wanted.setdefault(files[window.identity.source], {})[window.index] = numbers
        read = {file: self._recall_events(file, wanted[file]) for file in wanted}
        if missed := [file for file in wanted if not read[file]]:
            _refuse_changed(missed)
            own = executor if executor and is_open(executor) else None
            with pool_for(map(_work, missed), own) as pool:
                extracts = run_all(pool, self._extract, [(file, wanted[file]) for file in missed])
            read.update(zip(missed, extracts, strict=True))
            _refuse_changed(missed)
        return [
            trace or read[files[window.identity.source]][window.index]
            for (window, _), trace in zip(requests, kept, strict=True)
        ]

    def _entry(self, file: Input) -> Entry:
        patterns = (each and each.pattern for each in (self.marker, self.communication))
        return Entry(self.cache, file.path, file.state, (file.shown_as, *patterns))

    def _has_tables(self, windows: list[Window]) -> bool:
        return not any(window.lacking(self.tables) for window in windows)

    def _summarise(self, file: Input, progress: Progress | None) -> list[Window]:
        entry = self._entry(file)
        if (completed := self._completed(entry)) is not None:
            return completed

        def summarised(index: int, trace: RankTrace, events: int) -> Window:
            with entry.putting(f"events-{index}", trace):
                window = summarise(trace, index, self.tables)
            if events <= self.kept_events:
                return replace(window, whole=trace)
            if self.keeps_central_steps:
                return replace(window, excerpt=trace.only(central_steps(window)))
            return window

        windows = list(self._parse(file, progress, summarised))
        entry.put("summary", [replace(each, whole=None, excerpt=None) for each in windows])
        return windows

    def _completed(self, entry: Entry) -> list[Window] | None:
        """The cached summary, with the tables that it lacks made from the cached events."""
        windows: list[Window] | None = entry.get("summary")
        if not windows or self._has_tables(windows):
            return windows
        for index, window in enumerate(windows):
            if (trace := entry.get(f"events-{index}")) is None:
                return None
            windows[index] = with_tables(window, trace, self.tables)
        entry.put("summary", windows)
        return windows

    def _extract(self, file: Input, wanted: Wanted) -> dict[int, RankTrace]:
        """For the file's traces by index: the steps with the given numbers, or everything."""
        traces = self._parse(file, None, lambda index, trace, _: (index, trace))
        recalled = self._recall_events(file, wanted)  # a worker may have a cache of its own
        return recalled or {i: trace.only(wanted[i]) for i, trace in traces if i in wanted}

    def _recall_events(self, file: Input, wanted: Wanted) -> dict[int, RankTrace]:
        """What `_extract` would give if the cache has it all, and else nothing."""
        entry, found = self._entry(file), {}
        for index, numbers in wanted.items():
            if (whole := entry.get(f"events-{index}")) is None:
                return {}
            found[index] = whole.only(numbers)
        return found

    def _parse(
        self, file: Input, progress: Progress | None, then: Callable[[int, RankTrace, int], Result]
    ) -> Iterator[Result]:
        """Yields what `then` makes of each trace, its index and the file's events up to its end."""
        # Linking empties these tables, which traces may share.
        traces = {
            index: replace(trace, host=trace.host.clone(), device=trace.device.clone())
            for index, trace in enumerate(TRACE_READERS[file.format].read(file.path, progress))
        }

        counts = list(accumulate(len(each.host) + len(each.device) for each in traces.values()))

        def finished(index: int) -> Result:
            # Popped, so that the unsorted tables can be freed.
            trace = checked(traces.pop(index), self.communication)
            trace = replace(
                trace,
                identity=replace(trace.identity, source=file.shown_as),
                notices=tuple(replace(notice, source=file.shown_as) for notice in trace.notices),
            )
            return then(index, RankTrace.of(trace, self.marker), counts[index])

        yield from in_pairs(max(counts, default=0), finished, list(traces))


def _work(file: Input) -> int:
    return unpacked_size(file.path) + _BYTES_LIKE_A_FILE


def _kept_events(window: Window, numbers: list[int] | None) -> RankTrace | None:
    """Those steps, or everything, if the window has kept them."""
    if window.whole or not (excerpt := window.excerpt) or numbers is None:
        return window.whole and window.whole.only(numbers)
    if not set(numbers) <= set(held := excerpt.steps.table["step"]):
        return None
    return excerpt if len(numbers) == len(held) else excerpt.only(numbers)


def _refuse_changed(files: list[Input]) -> None:
    if changed := [file.shown_as for file in files if state_of(file.path) != file.state]:
        raise InputError(f"{changed[0]}: has changed or gone since it was loaded; load it again")
