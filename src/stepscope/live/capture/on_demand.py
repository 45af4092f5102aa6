"""Captures that nobody planned at launch: those asked for in the folder, and of slowdowns."""

from collections import deque
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from math import ceil, inf
from pathlib import Path
from statistics import fmean

import msgspec

from stepscope.common.background import StalledError, patiently
from stepscope.common.records import capture_requests
from stepscope.common.records.capture_requests import CaptureRequest
from stepscope.common.records.log_events import Slowdown
from stepscope.common.records.meter_log import StepsLine, file_name
from stepscope.common.shifts import Shift, ShiftDetector
from stepscope.common.text import format_ms
from stepscope.live import stderr
from stepscope.live.capture.controller import CaptureController, CaptureWindow
from stepscope.live.log.attempt import AttemptLog

_FIRST_LOOK_S = 1
_MOST_SLOWDOWNS = 3
_MOST_STEPS = 3
_MOST_TRACED_NS = 6e9  # unless one step is longer
_MOST_RANKS = 4
_TAIL_BYTES = 1 << 16


class RequestReader:
    def __init__(self, folder: Path, captures: CaptureController) -> None:
        self._folder, self._captures = folder, captures
        self._seen: set[str] = set()
        with suppress(StalledError):  # those that are there already were for an earlier attempt
            self._seen = patiently(partial(capture_requests.names_in, folder), _FIRST_LOOK_S)
        self._windows: dict[str, CaptureWindow] = {}

    def look(self) -> None:
        names = capture_requests.names_in(self._folder)
        for name in self._windows.keys() - names:
            self._windows.pop(name).withdrawn = True
        for name in sorted(names - self._seen):
            self._seen.add(name)
            if asked := capture_requests.read(self._folder, name):
                steps = range(asked.first_step, asked.first_step + asked.steps)
                window = CaptureWindow(steps, self._folder, asked.reason, asked.ranks, asked.stacks)
                window.request, window.is_asked = name, asked.reason == "request"
                self._windows[name] = window
                self._captures.ask(window)


class SlowdownWatch:
    """Runs on rank 0, since ranks that train together slow down together, and asks a few."""

    def __init__(self, log: AttemptLog, ranks: Collection[int] | None) -> None:
        self._log, self._ranks = log, None if ranks is None else sorted(ranks)
        self._detector = ShiftDetector()
        self._lines: deque[StepsLine] = deque()
        self._requests: list[str] = []

    def add(self, line: StepsLine) -> None:
        self._lines.append(line)

    def check(self) -> None:
        while self._lines:
            line = self._lines.popleft()
            steps = zip_longest(enumerate(line.time_ns, line.first), line.excluded or ())
            self._detector.add(step for step, reason in steps if reason is None)
        if shift := self._detector.check():
            times_ms = round(shift.before_ns) / 1e6, round(shift.after_ns) / 1e6
            self._log.record(Slowdown(shift.from_step, *times_ms))
            if len(self._requests) < _MOST_SLOWDOWNS:
                self._ask(shift)

    def close(self) -> None:
        for name in self._requests:
            capture_requests.withdraw(self._log.folders[0], name)

    def _ask(self, shift: Shift) -> None:
        ranks = self._ranks or _suspects(self._log.folders[0], self._log.world_size or 1)
        lead = ceil(capture_requests.notice_s(self._log.world_size) * 1e9 / shift.after_ns)
        first = (self._log.position().step or 0) + lead + 2
        steps = max(1, min(_MOST_STEPS, int(_MOST_TRACED_NS / shift.after_ns)))
        request = CaptureRequest(first, steps, ranks, True, "slowdown")
        try:
            self._requests.append(capture_requests.post(self._log.folders[0], request))
        except OSError as error:
            self._log.warn("capture_failed", f"cannot ask for a trace of the slowdown: {error}")
            return
        before, after = format_ms(shift.before_ns / 1e6), format_ms(shift.after_ns / 1e6)
        stderr.say(
            f"stepscope: since step {shift.from_step:,} a step takes {after}, up from {before}; "
            f"capturing steps {first}-{first + steps - 1}"
        )


def _suspects(folder: Path, world_size: int) -> list[int]:
    """Rank 0, and those that lately waited most for input and least for the others."""
    others = sorted(range(1, world_size), key=lambda rank: -_lateness_ns(folder / file_name(rank)))
    return sorted([0, *others[: _MOST_RANKS - 1]])


def _lateness_ns(log: Path) -> float:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
        for text in reversed(file.readlines()):
            with suppress(msgspec.DecodeError):
                line = msgspec.json.decode(text, type=StepsLine)
                columns = (line.input_ns, line.waited_ns)
                for_input, for_ranks = (fmean(ns or 0 for ns in each or [0]) for each in columns)
                return for_input - for_ranks
    return -inf
