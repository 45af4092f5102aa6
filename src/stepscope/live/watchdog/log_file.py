"""Writes the watchdog's log of one process."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stepscope.common.records import watchdog_log
from stepscope.live.watchdog import fatal_signals
from stepscope.live.watchdog.fatal_signals import high_copy, identity

_FIRST_LINE = 128  # bytes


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
            self.descriptor = high_copy(file.fileno())
        self._identity = identity(self.descriptor)

    def is_open(self) -> bool:
        """False once the script has closed our descriptor."""
        return identity(self.descriptor) == self._identity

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
        fatal_signals.let_go_of(self._identity)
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


_open_files: set[WatchdogFile] = set()
os.register_at_fork(after_in_child=_close_in_child)
