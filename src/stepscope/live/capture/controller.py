"""Runs a meter's captures, whoever asks for them. On any failure it warns and stands down.

Every rank is told of every window, so all leave out the same steps without a word between them.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path

from stepscope.common import markers
from stepscope.common.errors import StepscopeError
from stepscope.common.records.log_events import CaptureReason, CaptureState, CaptureStatus
from stepscope.common.records.meter_log import Exclusion
from stepscope.common.text import format_steps
from stepscope.live.capture import budget, sampler, trace_files
from stepscope.live.capture.budget import footprint
from stepscope.live.capture.recording import Recording
from stepscope.live.devices import clocks
from stepscope.live.log.attempt import AttemptLog

_RIVAL = "the script started a profiler of its own, and torch runs one at a time"
_RIVAL_PATIENCE_S = 30


@dataclass(eq=False)
class CaptureWindow:
    steps: range
    folder: Path
    reason: CaptureReason
    ranks: Collection[int] | None = None  # those that record; None for all
    stacks: bool = False
    request: str | None = None
    is_asked: bool = True  # by the user, and so it has the larger budget
    withdrawn: bool = False  # any thread may set it
    begun: bool = False
    file: str | None = None
    stall_ns: int = 0
    memory_bytes: int | None = None

    def disturbs(self, number: int) -> bool:
        """The profiler warms up in the step before, and ranks wait for its export after."""
        return self.steps.start - 1 <= number <= self.steps.stop


class CaptureController:
    """Any thread may `ask`. All else is for the training thread, as torch's profiler is."""

    def __init__(self, log: AttemptLog, make: Callable[[CaptureWindow], Recording]) -> None:
        self.recording: Recording | None = None  # while it records
        self.is_busy = False  # starting or stopping a profiler
        self.written: list[Path] = []
        self._log, self._new_recording = log, make
        self._asked: deque[CaptureWindow] = deque()
        self._windows: list[CaptureWindow] = []
        self._active: tuple[CaptureWindow, Recording] | None = None  # from its warm-up on
        self._thread: int | None = None
        self._recorded = range(0)  # the steps that the recording has seen begin
        self._ranges: dict[int, object] = {}  # those that are open, by id: handles have no ==
        self._step_range: object = None
        self._gave_way: threading.Event | None = None

    def ask(self, window: CaptureWindow) -> None:
        self._asked.append(window)
        self._log.call_back()

    def covers(self, number: int) -> bool:
        return any(number in window.steps for window in self._windows)

    def next_step(self, number: int) -> int:
        """The first step after `number` at which to call `move_to`."""
        if self._asked:
            return number + 1
        starts = [window.steps.start - 1 for window in self._windows]
        return max(number + 1, min(starts, default=sys.maxsize))

    def exclusion(self, number: int) -> Exclusion | None:
        if self.recording:
            return "profiled"
        return "overhead" if any(window.disturbs(number) for window in self._windows) else None

    def move_to(self, number: int) -> bool:
        """Call as step `number` begins. Returns whether a profiler was started or stopped."""
        before, name = (self._active, self.recording), f"{markers.STEP}{number}"
        if self._gave_way:
            self._stand_down(_RIVAL)
        if self.ends_before(number):
            self.stop()
        for window in self._windows[:]:
            if window.withdrawn and not window.begun:
                self._windows.remove(window)
                self._tell(window, "missed", "the request was withdrawn")
            elif number > window.steps.stop:
                self._windows.remove(window)
        while self._asked:
            self._admit(self._asked.popleft(), number)
        for window in self._windows:
            is_due = window.steps.start - 1 <= number < window.steps.stop
            if is_due and not (self._active or window.begun) and self._records(window):
                self._warm_up(window)
        if self._active and not self.recording and number in self._active[0].steps:
            self._start(*self._active, number)
        if self.recording:
            self._recorded = range(self._recorded.start, number + 1)
        self.close_step_range()  # only now: readers take a gap for time outside the steps
        self._step_range = self.open_range(name)
        return before != (self._active, self.recording)

    def ends_before(self, number: int) -> bool:
        """Whether the window is over by then, or one more step would be too much for its budget."""
        if self.recording and number > self._recorded[-1] and self._is_full(self.recording):
            return True
        return self._active is not None and number >= self._active[0].steps.stop

    def _is_full(self, recording: Recording) -> bool:
        count = len(self._recorded)
        return recording.spent() * (count + 1) / count > 1

    def begin_pause(self, name: str) -> object:
        """Returns what `end_pause` takes. The trace has the pause's range, and nothing in it."""
        handle = self.open_range(markers.PAUSED + name)
        self._set_paused(True)
        return handle

    def end_pause(self, handle: object) -> None:
        self._set_paused(False)
        self.close_range(handle)

    def open_range(self, name: str) -> object:
        if self.recording is None or threading.get_ident() != self._thread:
            return None
        handle = self.recording.open_range(name)
        self._ranges[id(handle)] = handle
        return handle

    def close_range(self, handle: object) -> None:
        if self.recording and self._ranges.pop(id(handle), None) is not None:
            self.recording.close_range(handle)

    def close_step_range(self) -> None:
        self.close_range(self._step_range)
        self._step_range = None

    def stop(self, unfinished_step: int | None = None, *, keep: bool = True) -> None:
        """Ends the capture, if this thread runs one. `unfinished_step` began, and never ended."""
        if self._active is None or threading.get_ident() != self._thread:
            return
        window, recording = self._active
        if self.recording and recording.spent() == inf:  # its last step has lost events
            unfinished_step = self._recorded[-1]
            if len(self._recorded) == 1:
                self._stand_down(budget.overrun("one step", is_asked=window.is_asked))
                return
        if not keep or not self.recording or unfinished_step == self._recorded.start:
            self._abandon()
            self._tell(window, "failed", "the training ended before a step was captured")
            return
        plain, last = None, self._recorded[-1] - (unfinished_step == self._recorded[-1])
        if self._is_full(recording) and last + 1 < window.steps.stop:
            whole = f"the whole window {format_steps(window.steps)}"
            overrun = budget.overrun(whole, is_asked=window.is_asked)
            self._log.warn("capture_shortened", f"the trace ends with step {last}: {overrun}")
        else:
            last = window.steps.stop - 1
        with self._standing_down_on_failure(window):
            self._close_ranges()
            self.recording = None
            plain = recording.stop()
            self._active, window.memory_bytes = None, footprint.end()
        self._abandon()  # releases a rival that waits
        if plain:
            stem = f"steps_{window.steps.start}-{last}_rank_{self._log.rank}"
            move = partial(
                trace_files.move, plain, window.folder, stem, unfinished_step, recording.completed
            )
            trace_files.in_background(partial(self._store, window, move))

    def give_way(self) -> None:
        """Another profiler is about to start on the calling thread."""
        if threading.get_ident() == self._thread:
            self._stand_down(_RIVAL)
        elif self._active:
            self._gave_way = gave_way = threading.Event()
            gave_way.wait(_RIVAL_PATIENCE_S)

    def _set_paused(self, is_paused: bool) -> None:
        if self.recording and threading.get_ident() == self._thread:
            with self._log.guarding():
                self.recording.set_paused(is_paused)

    def _records(self, window: CaptureWindow) -> bool:
        return window.ranks is None or self._log.rank in window.ranks

    def _admit(self, window: CaptureWindow, number: int) -> None:
        steps = window.steps
        if window.reason == "window":  # a resumed run may begin inside it, or after it
            self._windows += [window] if number < steps.stop else []
        elif number > steps.start:
            self._tell(window, "missed", f"it heard of the request only at step {number}")
        elif any(
            steps.start <= other.steps.stop and other.steps.start <= steps.stop
            for other in self._windows
        ):
            self._tell(window, "missed", "another capture covers those steps")
        else:
            self._windows.append(window)
            self._tell(window, "accepted")

    def _warm_up(self, window: CaptureWindow) -> None:
        window.begun, self._thread = True, threading.get_ident()
        with self._standing_down_on_failure(window):
            self._active = window, self._new_recording(window)
            footprint.begin()
            self._active[1].warm_up()
            footprint.note_set_up()

    def _start(self, window: CaptureWindow, recording: Recording, number: int) -> None:
        with self._standing_down_on_failure(window):
            recording.start()
            self.recording, self._recorded = recording, range(number, number + 1)
            if not window.stacks:
                sampler.log_lines_while(lambda: self.recording is recording, self._log)

    @contextmanager
    def _standing_down_on_failure(self, window: CaptureWindow) -> Iterator[None]:
        self.is_busy, start = True, clocks.now()
        try:
            yield
        except Exception as error:  # noqa: BLE001 (no profiler's failure may end the training)
            self._abandon()
            self._fail(window, str(error) if isinstance(error, StepscopeError) else repr(error))
        finally:
            self.is_busy = False
            window.stall_ns += clocks.now() - start

    def _stand_down(self, problem: str) -> None:
        active = self._active
        self._abandon()
        if active:
            self._fail(active[0], problem)

    def _abandon(self) -> None:
        with suppress(Exception):
            self._close_ranges()
        active, self._active, self.recording = self._active, None, None
        if active:
            start = clocks.now()
            with suppress(Exception):
                active[1].abandon()
            active[0].memory_bytes = footprint.end()
            active[0].stall_ns += 0 if self.is_busy else clocks.now() - start
        gave_way, self._gave_way = self._gave_way, None
        if gave_way:
            gave_way.set()

    def _close_ranges(self) -> None:
        """torch writes into a session's memory when a range closes, even once that is freed."""
        ranges, self._ranges = self._ranges, {}
        for handle in reversed(ranges.values()):
            if self.recording:
                self.recording.close_range(handle)

    def _store(self, window: CaptureWindow, move: Callable[[], Path]) -> None:
        try:
            self.written.append(move())
        except StepscopeError as error:
            self._fail(window, str(error))
        else:
            window.file = self.written[-1].name
            self._tell(window, "written")

    def _fail(self, window: CaptureWindow, problem: str) -> None:
        self._tell(window, "failed", problem)
        steps = f"{window.steps.start}-{window.steps.stop - 1}"
        self._log.warn("capture_failed", f"there is no trace of steps {steps}: {problem}")

    def _tell(self, window: CaptureWindow, state: CaptureState, problem: str | None = None) -> None:
        if self._records(window):
            first, stop = window.steps.start, window.steps.stop
            status = CaptureStatus(
                window.reason,
                first,
                stop,
                state,
                window.request,
                window.stacks,
                window.file,
                problem,
            )
            status.memory_bytes = window.memory_bytes
            self._log.record(status, time_ns=window.stall_ns or None)
