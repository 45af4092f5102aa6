"""Gets Python's stacks written while another thread holds the GIL and will not give it up.

`faulthandler.dump_traceback_later` could, but a process has one such timer and it is the script's.
So a POSIX timer sends a real-time signal, which the fault handler answers without the GIL. It goes
to an idle thread of ours, and so interrupts none of the script's system calls. Linux only.

The timer also runs out while a process is suspended, as by Ctrl-Z or Slurm. Its threads then run
on at once, and reading their frames without the GIL could crash it. So a guard signal follows a
moment later. Where both are pending, Linux delivers the guard first, as it has the lower number,
and its handler puts the idle thread to sleep until `renew` has dropped the other.
"""

import ctypes
import faulthandler
import signal
import sys
import threading
import time
from typing import Self

from stepscope.live.watchdog.log_file import handler_of

_SIGEV_THREAD_ID = 4
_GUARD_AFTER_S = 0.25
_taken: set[int] = set()


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_char * 44),
    )


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("blocked", ctypes.c_uint64),
        ("padding", ctypes.c_char * 136),
    )


class GilTimer:
    """For use on one thread."""

    def __init__(self, dump: int, guard: int) -> None:
        self._library = ctypes.PyDLL("librt.so.1")  # keeps the GIL, which it might never get back
        self._dump, self._guard = self._signals = dump, guard
        self._descriptor: int | None = None
        _taken.update(self._signals)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._signals)  # the idle thread inherits it
        self._start()

    @classmethod
    def create(cls) -> Self | None:
        if sys.platform != "linux":
            return None
        numbers = range(signal.SIGRTMAX - 4, signal.SIGRTMIN + 8, -1)  # libraries take the ends
        free = [number for number in numbers if number not in _taken and not handler_of(number)]
        return cls(*free[:2]) if len(free) > 1 else None

    def write_to(self, descriptor: int) -> None:
        self._descriptor = descriptor
        if self._is_ours():
            faulthandler.register(self._dump, descriptor, all_threads=True)
            self._handlers = list(map(handler_of, self._signals))

    def set(self, seconds: float) -> None:
        """Writes the stacks once, unless set again before then. 0 stops it."""
        delays = (seconds, seconds + _GUARD_AFTER_S) if seconds and self._is_ours() else (0, 0)
        for timer, delay in zip(self._timers, delays, strict=False):
            setting = (ctypes.c_long * 4)(0, 0, int(delay), int(delay % 1 * 1e9))
            self._library.timer_settime(timer, 0, setting, None)

    def renew(self) -> None:
        """For after it may have run out."""
        if self._is_ours():
            self._stop()
            self._start()

    def close(self) -> None:
        if self._stop():
            for number in self._signals:
                self._handle(number, signal.SIG_DFL)
            _taken.difference_update(self._signals)

    def _start(self) -> None:
        self._retired = threading.Event()
        idle = threading.Thread(target=self._retired.wait, name="stepscope-timer", daemon=True)
        idle.start()
        self._handle(self._dump, signal.SIG_IGN)  # which the fault handler puts back as it goes
        self._handle(self._guard, ctypes.cast(self._library.sleep, ctypes.c_void_p).value)
        self._handlers = list(map(handler_of, self._signals))
        self._timers: list[ctypes.c_void_p] = []
        for number in self._signals:
            event = _SignalEvent(None, number, _SIGEV_THREAD_ID, idle.native_id)
            timer = ctypes.c_void_p()
            arguments = time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)
            if self._library.timer_create(*arguments):
                break
            self._timers.append(timer)
        if self._descriptor is not None:
            self.write_to(self._descriptor)

    def _stop(self) -> bool:
        """False if the script has taken the signals."""
        while self._timers:
            self._library.timer_delete(self._timers.pop())
        if is_ours := self._is_ours():  # ignoring a signal drops it where it is pending
            faulthandler.unregister(self._dump)
            self._handle(self._guard, signal.SIG_IGN)
        self._retired.set()
        return is_ours

    def _is_ours(self) -> bool:
        return list(map(handler_of, self._signals)) == self._handlers

    def _handle(self, number: int, handler: int | None) -> None:
        action = _SignalAction(handler, 1 << (self._dump - 1))
        self._library.sigaction(number, ctypes.byref(action), None)
