"""One Meter's part of the log. Lines wait in memory, and are written about once a second."""

import os
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import msgspec

import stepscope
from stepscope.common.background import Background, StalledError
from stepscope.common.records import meter_log
from stepscope.common.records.log_events import EventDetails
from stepscope.common.records.meter_log import (
    EndLine,
    EventLine,
    HeartbeatLine,
    StartLine,
    WarningLine,
)
from stepscope.common.secrets import mask
from stepscope.live import ranks, stderr
from stepscope.live.devices import host
from stepscope.live.log import events
from stepscope.live.log.files import LogFile
from stepscope.live.watchdog.stacks import LoopPlace

_MOST_FRAMES = 30
_LONGEST_MESSAGE = 4000

_LEAST_WRITE_GAP_S = 0.2
_FLUSH_PATIENCE_S = 0.5  # it may be called between steps


class Ending:
    """Tells how an attempt ended. It keeps no exception, whose frames hold tensors."""

    def __init__(self, attempt: str) -> None:
        self._attempt = attempt
        self._older = id(sys.exception())  # a meter may be made in an `except` block
        self._failure: EndLine | None = None

    def note_failure(self, error: BaseException | None, step: int) -> None:
        self._failure = self._describe(error, step)

    def line(self, step: int | None) -> EndLine:
        """A failed step counts if no other followed: the script may have caught it and exited."""
        error = sys.exception()
        if error is None and not threading.main_thread().is_alive() and not hasattr(sys, "ps1"):
            error = getattr(sys, "last_value", None)  # what ended the script
        now = None if id(error) == self._older else self._describe(error, step)
        failure = self._failure if self._failure and self._failure.step == step else None
        if failure and now and (failure.error, failure.message) == (now.error, now.message):
            now.at_ns = failure.at_ns
        return now or failure or EndLine(self._attempt, time.time_ns(), "finished", step)

    def _describe(self, error: BaseException | None, step: int | None) -> EndLine | None:
        if isinstance(error, SystemExit):
            error = None if error.code in (None, 0) else error.__context__ or error
        if error is None or isinstance(error, GeneratorExit | StopIteration):
            return None
        try:
            message = _encodable(mask(str(error)[: 2 * _LONGEST_MESSAGE])[:_LONGEST_MESSAGE])
        except Exception:  # noqa: BLE001 (the script's own __str__)
            message = None
        frames: list[tuple[str, int | None, str]] = [
            (_encodable(frame.f_code.co_filename), line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        name, now = type(error).__name__, time.time_ns()
        return EndLine(self._attempt, now, "exception", step, name, message, frames[-_MOST_FRAMES:])


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class AttemptLog:
    """Safe to use from any thread, apart from `show_warnings`. Only its own touches the disk."""

    def __init__(
        self,
        folders: Sequence[Path],
        first_step: int,
        position: Callable[[], HeartbeatLine],
        replicas: Callable[[], int],
        call_back: Callable[[], None],
    ) -> None:
        """`call_back` has the training thread look for warnings and requests before its step."""
        self.position, self.call_back = position, call_back
        self.id = os.urandom(6).hex()
        self.folders = folders
        self.first_step = first_step
        self.rank = 0
        self.world_size: int | None = None
        self.closed = False
        self.ending = Ending(self.id)
        self.loop_place: LoopPlace = ()  # of a recent step
        self.before_write: list[Callable[[], None]] = []
        self.at_close: list[Callable[[], None]] = []
        self.after_close: list[Callable[[EndLine | None], None]] = []
        self._replicas, self._made_ns = replicas, time.time_ns()
        self._background = Background("stepscope meter")
        self.every = partial(self._background.every, on_failure=self._give_up)
        self._lines: deque[meter_log.Line] = deque()
        self._start: StartLine | None = None
        self._written_device: list[meter_log.Line] = []
        self._files: list[LogFile] = []
        self._starting = threading.RLock()
        self._writing = threading.RLock()  # for where no thread could be started
        self._hurried_at = 0.0
        self._topics: set[str] = set()
        self._unshown: deque[str] = deque()

    def open(self) -> None:
        if self.folders:
            self.every(meter_log.BEAT_EVERY_S, self._beat)
            with self.guarding():
                events.opened(self)
            with self.guarding():
                self._background.start()

    def start(self) -> None:
        """Fixes the rank. Nothing is written before this."""
        with self._starting:
            self._start = self._start or self._first_line()

    def _first_line(self) -> StartLine:
        self.rank, self.world_size = ranks.current_rank() or 0, ranks.world_size()
        self._files = [LogFile(each / meter_log.file_name(self.rank)) for each in self.folders]
        loaded = {name: sys.modules.get(name) for name in ("torch", "jax", "transformers")}
        versions = {name: str(getattr(m, "__version__", "")) for name, m in loaded.items() if m}
        cores, first_core = host.cores()
        return StartLine(
            self.id,
            rank=self.rank,
            world_size=self.world_size,
            replicas=self._replicas(),
            host=socket.gethostname(),
            versions={"stepscope": stepscope.__version__, **versions},
            pid=os.getpid(),
            process_start_ns=host.process_start_ns(),
            start_ns=self._made_ns,
            first_step=self.first_step,
            restarts=ranks.restarts(),
            job=ranks.job_name(),
            host_memory_bytes=host.memory_bytes(),
            cores=cores,
            first_core=first_core,
        )

    def add(self, line: meter_log.Line) -> None:
        if self.folders and not self.closed:
            self._lines.append(line)

    def record(
        self, details: EventDetails, start_ns: int | None = None, time_ns: int | None = None
    ) -> None:
        """An event of the step that is running. By default it happens now."""
        start_ns, step = start_ns or time.time_ns(), self.position().step
        self.add(EventLine(self.id, details.event, start_ns, details, time_ns, step))

    def warn(self, topic: str, message: str) -> None:
        """Once a topic. It is logged at once, and shown by the training thread."""
        if topic not in self._topics:
            self._topics.add(topic)
            now = self.position()
            self.add(WarningLine(self.id, topic, message, now.at_ns, now.step))
            self._unshown.append(message)
            self.call_back()

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around a part of the meter that the rest can do without."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (no failure of ours may end the training)
            self._give_up(error)

    def show_warnings(self) -> None:
        while self._unshown:
            stderr.warn(self._unshown.popleft())

    def flush(self, *, start: bool = True) -> None:
        """Writes all that is known. With `start`, even if no step has fixed the rank."""
        if self.closed:
            return
        self._gather()
        if start:
            self.start()
        with suppress(StalledError):
            self._background.call(self._write, _FLUSH_PATIENCE_S)

    def write_soon(self) -> None:
        """Brings the next write forward, and does not wait for it."""
        if (now := time.monotonic()) - self._hurried_at > _LEAST_WRITE_GAP_S:
            self._hurried_at = now
            self._background.submit(self._beat)

    def close(self, end: EndLine | None) -> None:
        """With no `end`, what was written is taken back."""
        if self.closed:
            return
        if end:
            if end.how != "finished":
                self.start()
            self._gather()
        try:
            self._background.call(partial(self._write_last, end))
        except StalledError as error:
            self.warn(
                "log_not_written", f"{self.folders[0]}: the log is cut short: {error.strerror}"
            )
        self.closed = True
        self._background.stop()
        events.closed(self)
        while self.after_close:
            self.after_close.pop()(end)

    def _write_last(self, end: EndLine | None) -> None:
        while self.at_close:
            self.at_close.pop()()
        with self._writing:
            if end:
                self._write()  # a warning about the file itself goes before the last line
                self._lines.append(end)
                self._write()
            for file in () if end else self._files:
                with suppress(OSError):
                    file.erase()
            self.closed, self._files = True, []

    def _beat(self) -> None:
        self._gather()
        if ranks.is_settled():
            self.start()
        if self._start and not self.closed:
            beat = self.position()
            beat.rss_bytes = host.resident_bytes()
            beat.host_available_bytes = host.available_bytes()
            self.add(beat)
            self._write()
        self.call_back()  # again, in case the training thread was too busy to notice

    def _gather(self) -> None:
        for gather in list(self.before_write):
            with self.guarding():
                gather()

    def _write(self) -> None:
        with self._writing:
            if self._start and self._lines:
                self._append(self._start, [self._lines.popleft() for _ in range(len(self._lines))])

    def _append(self, start: StartLine, lines: list[meter_log.Line]) -> None:
        opening, text = self._encode([start, *self._written_device]), self._encode(lines)
        devices = [line for line in lines if isinstance(line, meter_log.DeviceLine)]
        self._written_device = [*devices[-1:]] or self._written_device
        # A folder that was cleared away at the end should stay away.
        has_steps = any(isinstance(line, meter_log.StepsLine) for line in lines)
        for file in self._files:
            if problem := file.append(text, opening, make_folder=has_steps):
                self.warn("log_not_written", problem)

    def _encode(self, lines: list[meter_log.Line]) -> bytes:
        encoded = []
        for line in lines:
            try:
                meter_log.mask_text(line, mask)
                encoded.append(msgspec.json.encode(line) + b"\n")
            except (TypeError, ValueError) as error:  # such as a name that is not Unicode
                self._give_up(error)
        return b"".join(encoded)

    def _give_up(self, error: Exception) -> None:
        self.warn("meter_failed", f"part of the meter failed, so its log may have gaps: {error!r}")
