"""A thread that looks at training's position four times a second. It never ends the job."""

import errno
import os
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import NamedTuple

from stepscope.common.records import watchdog_log
from stepscope.common.records.meter_log import EndLine
from stepscope.common.records.watchdog_log import Frame, Raised, Resumed, Stall, Watching
from stepscope.live.devices import host
from stepscope.live.torch_private import flight_recorder
from stepscope.live.watchdog import Standing, stacks
from stepscope.live.watchdog.gil_timer import GilTimer
from stepscope.live.watchdog.log_file import WatchdogFile

_START_UP_S = 300
_LEAST_S = 30
_TIMES_USUAL = 10
_TIMES_LONGEST = 2

_TICK_S = 0.25  # also how far behind a killed rank's step can be
_KEEP_STALL_S = 30  # after it: an exception from a timeout looks like progress
_LONGEST_GIL_S = 10  # stacks of a held GIL are saved early: it cannot hear another rank's alarm
_MOVES = 3  # looks in a row that find a new stack; a loop that polls and sleeps gives two
_BUSY_CPU_S = 0.02  # between two looks
_STOP_S = 2
_MOST_ERRORS = 8


class Limits(NamedTuple):
    notice_s: float  # from here on, the rank heeds another's alarm
    save_s: float  # its stacks are saved
    hang_s: float  # it counts as hung


class Pace:
    """Learns from the job's own pace how long a rank may go without progress."""

    def __init__(self, hang_after_s: float | None) -> None:
        self.given_s = hang_after_s
        self._gaps: deque[float] = deque(maxlen=50)
        self._longest_s = 0.0

    def note(self, gap_s: float) -> None:
        """A time without progress that ended."""
        self._gaps.append(gap_s)
        self._longest_s = max(self._longest_s, gap_s)

    def limits(self, timeout_s: float | None, *, starting: bool) -> Limits:
        """`timeout_s` is the shortest of the process groups', which would end the job."""
        usual = statistics.median_low(self._gaps or [0])
        learnt = max(_LEAST_S, _TIMES_USUAL * usual, _TIMES_LONGEST * self._longest_s)
        save = self.given_s or (_START_UP_S if starting else round(learnt))
        if timeout_s:
            save = min(save, max(timeout_s / 2, round(2 * usual)))
        return Limits(min(save / 2, max(2, 2 * usual)), save, self.given_s or save)


@dataclass
class _Idling:
    """The present time without progress, and what the looks in it have found."""

    since_ns: int = field(default_factory=time.time_ns)
    seconds: float = 0
    counters: list[bytes] | None = None  # of collectives
    place: object = None  # of the training thread
    moves: int = 0
    cpu_s: float = inf  # that the training thread has used
    busy_until_s: float = 0
    alarm: int = 0
    saved: tuple[float, object, str | None] | None = None  # the seconds, place and pause


class Watchdog:
    def __init__(
        self,
        folder: Path,
        position: Callable[[], Standing],
        hang_after_s: float | None,
        warn: Callable[[str], None],
    ) -> None:
        self._folder, self._position, self._warn = folder, position, warn
        self._pace = Pace(hang_after_s)
        self._pid, self._start_ns = os.getpid(), host.process_start_ns() or time.time_ns()
        self._host = socket.gethostname()
        self._file: WatchdogFile | None = None
        self._header: Watching | None = None
        self._timer: GilTimer | None = None
        self._mark: object = object()
        self._forget_stall_at = inf
        self._groups = 0
        self._timeout_s: float | None = None
        self._idle = _Idling()
        self._failure: EndLine | None = None
        self._stopping, self._ready = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepscope-watchdog", daemon=True)
        self._thread.start()
        self._ready.wait(1)  # the script's next line may be the one that takes the GIL

    def stop(self, end: EndLine | None) -> None:
        if os.getpid() == self._pid and not self._stopping.is_set():
            self._failure = end if end and end.how == "exception" else None
            self._stopping.set()
            if threading.current_thread() is not self._thread:  # a collection may close a Meter
                self._thread.join(_STOP_S)

    def _run(self) -> None:
        try:
            self._timer = GilTimer.create()
            self._watch()
            if self._failure:
                self._note_failure(self._failure)
        except OSError:
            pass  # the meter warns of a folder that cannot be written
        except Exception as error:  # noqa: BLE001 (nothing of ours may disturb training)
            self._warn(f"the watchdog has stopped, so a hang will leave no stacks: {error!r}")
        finally:
            self._ready.set()
            if self._timer:
                self._timer.close()
            with suppress(OSError):
                self._close_file(keep=self._failure is not None)

    def _watch(self) -> None:
        waited_s, errors = 0.0, 0
        while not self._stopping.is_set():
            try:
                save_s, errors = self._look(waited_s), 0
            except (RuntimeError, ValueError, KeyError, OSError) as error:
                # A group is being made or destroyed, or the script has just closed our descriptor.
                save_s, errors = None, errors + 1
                if errors > _MOST_ERRORS or getattr(error, "errno", errno.EBADF) != errno.EBADF:
                    raise
            waited_s = self._sleep(save_s)

    def _sleep(self, save_s: float | None) -> float:
        """Returns the time that passed. The timer runs only here: a slow disk is no held GIL."""
        start = time.monotonic()
        if self._timer and save_s:
            self._timer.set(max(1, min(save_s, _LONGEST_GIL_S)))
        self._ready.set()
        self._stopping.wait(_TICK_S)
        if self._timer:
            self._timer.set(0)
        waited = time.monotonic() - start
        if waited >= 1 and self._timer and not self._stopping.is_set():
            self._timer.renew()
        file = self._file
        if waited >= 1 and file and file.is_open() and file.has_grown() and not self._idle.saved:
            file.write(Resumed(at_ns=time.time_ns()))  # the GIL is free again
        return waited

    def _look(self, waited_s: float) -> float | None:
        """Returns how long the rank may now go without progress."""
        position = self._position()
        if position.is_launcher:
            self._close_file(keep=False)
            self._idle = _Idling()
            return None
        limits = self._limits(position)
        self._introduce(position, limits)
        # A longer wait means that the process was suspended, or the GIL held.
        self._idle.seconds += min(waited_s, 1)
        if position.mark != self._mark:
            if not position.starting and waited_s:
                self._pace.note(self._idle.seconds)
            self._mark = position.mark
            self._note_progress(position.step)
        elif self._idle.seconds >= limits.notice_s:
            self._look_closer(position, limits)
        return limits.save_s

    def _limits(self, position: Standing) -> Limits:
        if (count := len(flight_recorder.groups())) != self._groups:
            self._groups, self._timeout_s = count, flight_recorder.shortest_timeout_s()
        timeout_s = self._timeout_s or position.timeout_s
        return self._pace.limits(timeout_s, starting=position.starting)

    def _introduce(self, position: Standing, limits: Limits) -> None:
        if not self._file or self._file.rank != position.rank or not self._file.is_open():
            old = self._file
            self._file, self._header = WatchdogFile(self._folder, position.rank), None
            self._file.take_fatal_signals()
            if self._timer:
                self._timer.write_to(self._file.descriptor)
            if old:
                old.close(keep=False)
        header = Watching(
            at_ns=self._start_ns,
            rank=position.rank,
            world_size=position.world_size,
            host=self._host,
            pid=self._pid,
            thread=position.thread,
            limit_s=limits.hang_s,
        )
        if header != self._header:
            self._header = header
            self._file.write(header)

    def _look_closer(self, position: Standing, limits: Limits) -> None:
        """No step has ended for a while. Collectives and calls of a model are progress too.

        So is a stack that keeps changing, but only where no step is due: a loop may never end.
        Elsewhere such a thread, or one that computes, may be evaluating in no pause. So it gets a
        pause's time, unless the user has set the limit. Once training is over, no wait is too long
        unless other ranks share in it.
        """
        assert self._file
        if position.step is None:  # so there may be no meter yet, to show that it lives
            self._file.note_progress(None)
        idle = self._idle
        frames = stacks.all_stacks(position.thread)[0].frames
        waits = stacks.waits_for_ranks(frames)
        is_over = not waits and stacks.has_left_loop(position.loop, frames)
        pause = position.pause or watchdog_log.slow_work(frames) or ("done" if is_over else None)
        counters, place = flight_recorder.rings(entries=False), frames[1:]
        first_look = idle.counters is None
        idle.moves = idle.moves + 1 if place != idle.place and not first_look else 0
        moving = idle.moves >= _MOVES and (pause or position.starting)
        runs_a_model = stacks.calls_a_model_anew(position.thread)
        if moving or (not first_look and (runs_a_model or counters != idle.counters)):
            self._resume()
            return
        idle.counters, idle.place = counters, place
        cpu_before_s, idle.cpu_s = idle.cpu_s, stacks.cpu_seconds(position.thread)
        computes = idle.cpu_s - cpu_before_s >= _BUSY_CPU_S and not waits
        if (computes or idle.moves >= _MOVES) and not self._pace.given_s:
            idle.busy_until_s = idle.seconds + limits.save_s / 2
        pause = pause or ("busy" if idle.seconds < idle.busy_until_s else None)
        if idle.moves and (pause or position.starting) and idle.seconds < limits.save_s + 1:
            return  # a few more looks will tell
        if idle.saved:
            idle_s, saved_place, saved_pause = idle.saved
            if pause != saved_pause or (place != saved_place and idle.seconds >= 2 * idle_s):
                self._save(position, pause)
            return
        alarm = self._file.last_alarm()
        if first_look:
            idle.alarm = alarm
        elif alarm not in (0, idle.alarm):
            self._save(position, pause)
        elif idle.seconds >= limits.save_s and not is_over:
            self._save(position, pause)
            self._file.sound_alarm()

    def _save(self, position: Standing, pause: str | None) -> None:
        assert self._file and self._header
        is_first = not self._idle.saved
        self._idle.saved = self._idle.seconds, self._idle.place, pause
        found = stacks.all_stacks(position.thread)
        stall = Stall(
            at_ns=time.time_ns(),
            since_ns=self._idle.since_ns,
            step=position.step,
            pause=pause,
            stacks=found,
            waiting=stacks.waits_for_ranks(found[0].frames),
            peer=stacks.peer_of(position.thread, found[0].frames),
        )
        if is_first:  # a broken GPU can block the rest
            self._file.replace(self._header, stall)
        stall.collectives = stacks.collectives()
        self._file.replace(self._header, stall)

    def _note_progress(self, step: int | None) -> None:
        assert self._file and self._header
        self._file.note_progress(step)
        self._resume()
        if time.monotonic() > self._forget_stall_at:
            self._forget_stall_at = inf
            self._file.replace(self._header)

    def _resume(self) -> None:
        if self._idle.saved and self._file:
            self._file.write(Resumed(at_ns=time.time_ns()))
            self._forget_stall_at = time.monotonic() + _KEEP_STALL_S
        self._idle = _Idling()

    def _note_failure(self, end: EndLine) -> None:
        """The ring shows whether the error came from ranks that disagree on a collective."""
        position = self._position()
        self._introduce(position, self._limits(position))
        assert self._file
        frames = tuple(Frame(file, at or 0, name) for file, at, name in reversed(end.frames or []))
        error, message = end.error or "", end.message or ""
        self._file.write(Raised(error, message, frames, stacks.collectives(), at_ns=end.at_ns))

    def _close_file(self, *, keep: bool) -> None:
        file, self._file, self._header = self._file, None, None
        if file:
            file.close(keep=keep)
