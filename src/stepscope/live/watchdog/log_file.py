"""Writes the watchdog's log of one process, and has Python's fault handler write there too."""

import ctypes
import faulthandler
import fcntl
import os
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stepscope.common.records import watchdog_log

_FIRST_LINE = 128  # bytes
_HIGH = 1000  # below the usual limit of 1,024
_SPARE = 24

_open_files: set["WatchdogFile"] = set()
# The fault handler keeps its descriptor for good, so that must never come to mean another file.
_fault_descriptor: int | None = None
_fault_file: tuple[int, int] | None = None  # that it is open on


class WatchdogFile:
    """It stays open, because the fault handler cannot open a file."""

    def __init__(self, run_folder: Path, rank: int) -> None:
        self.rank = rank
        self._folder = run_folder / watchdog_log.FOLDER
        self._path = self._folder / f"rank_{rank}_{os.urandom(4).hex()}.log"
        try:
            self._open()
        except FileNotFoundError:  # a rank that ended has just removed the empty folder
            self._open()
        try:
            self.note_progress(None)
        except OSError:  # readers would take the empty file for a damaged log
            self.close(keep=False)
            raise
        self._size = os.lseek(self.descriptor, _FIRST_LINE, os.SEEK_SET)
        _open_files.add(self)
        with suppress(OSError):  # the lock tells readers that this process lives
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _open(self) -> None:
        self._folder.mkdir(exist_ok=True)
        with self._path.open("wb") as file:
            self.descriptor = _high_copy(file.fileno())
        self._identity = _identity(self.descriptor)

    def take_fatal_signals(self) -> None:
        """Has the fault handler note here that compiled code crashed, or that SIGTERM came.

        It needs no GIL, and the signal then ends the process at once, as it would have. The
        handlers are the script's if it wants them: an earlier one is left alone, a later one wins.
        """
        global _fault_descriptor, _fault_file
        if _fault_descriptor is not None:
            _redirect_faults(self.descriptor)
            return
        _fault_descriptor = _high_copy(self.descriptor, above=16)  # where no later log's can land
        _fault_file = self._identity
        if not (handler_of(signal.SIGSEGV) or handler_of(signal.SIGABRT)):
            faulthandler.enable(_fault_descriptor)
        if not handler_of(signal.SIGTERM) and os.getpid() != 1:  # a container's init outlives it
            faulthandler.register(signal.SIGTERM, _fault_descriptor, all_threads=False, chain=True)

    def is_open(self) -> bool:
        """False once the script has closed our descriptor."""
        return _identity(self.descriptor) == self._identity

    def note_progress(self, step: int | None) -> None:
        record = watchdog_log.Progress(watchdog_log.VERSION, step, at_ns=time.time_ns())
        os.pwrite(self.descriptor, msgspec.json.encode(record).ljust(_FIRST_LINE - 1) + b"\n", 0)

    def write(self, *records: watchdog_log.Record) -> None:
        data = msgspec.json.Encoder().encode_lines(records)
        while data:
            data = data[os.write(self.descriptor, data) :]
        self._size = os.lseek(self.descriptor, 0, os.SEEK_CUR)

    def replace(self, *records: watchdog_log.Record) -> None:
        """Only the last stall matters, and each holds a megabyte of collectives."""
        os.lseek(self.descriptor, _FIRST_LINE, os.SEEK_SET)
        self.write(*records)
        os.ftruncate(self.descriptor, self._size)  # last, so that a kill leaves no empty log

    def has_grown(self) -> bool:
        """Whether the fault handler has written since we last did."""
        return os.lseek(self.descriptor, 0, os.SEEK_CUR) > self._size

    def sound_alarm(self) -> None:
        (self._folder / watchdog_log.ALARM).touch()

    def last_alarm(self) -> int:
        try:
            return (self._folder / watchdog_log.ALARM).stat().st_mtime_ns
        except FileNotFoundError:
            return 0

    def close(self, *, keep: bool) -> None:
        _open_files.discard(self)
        if self._identity == _fault_file:
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                _redirect_faults(nowhere.fileno())
        if self.is_open():
            os.close(self.descriptor)
        if not keep:
            with suppress(OSError):  # the folder goes with its last file
                self._path.unlink()
                (self._folder / watchdog_log.ALARM).unlink(missing_ok=True)
                self._folder.rmdir()


def _close_in_child() -> None:
    """A forked worker would keep the lock after the rank has died."""
    for file in list(_open_files):
        file.close(keep=True)


os.register_at_fork(after_in_child=_close_in_child)


def _redirect_faults(descriptor: int) -> None:
    global _fault_file
    if _fault_descriptor is not None and _identity(_fault_descriptor) in (None, _fault_file):
        _fault_file = _identity(os.dup2(descriptor, _fault_descriptor, inheritable=False))


def handler_of(number: int) -> int | None:
    """The address of the handler in force, even one set from C; None for the default action."""
    address: int | None = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
        ("PyOS_getsig", ctypes.pythonapi)
    )(number)
    return address


def _high_copy(descriptor: int, above: int = 0) -> int:
    """Copies a descriptor for a signal's handler, which writes to a number whatever that means now.

    A script may close every descriptor, as daemonising code does. The files that it opens next get
    the lowest free numbers, so ours are kept far above those.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    least = min(_HIGH, limit - _SPARE) if limit > _SPARE else _HIGH
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, least + above)


def _identity(descriptor: int) -> tuple[int, int] | None:
    """Tells which file it is open on. None if it is closed."""
    with suppress(OSError):
        status = os.fstat(descriptor)
        return status.st_dev, status.st_ino
    return None
