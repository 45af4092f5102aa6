"""Logs how the training loop's DataLoader is set up, and its workers' memory and time."""

import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from stepscope.common.records.log_events import LoaderStart, LoaderUse, WorkersMemory
from stepscope.live.devices import host
from stepscope.live.log import events
from stepscope.live.log.attempt import AttemptLog

_MOST_STARTS, _MOST_READINGS = 1000, 10_000  # an epoch may be a single step
_MOST_LOOKS = 60  # in one event
_NOTABLE_CHANGE = 0.01
_starts, _readings = count(), count()
worker_processes: list[int] = []


def note_start(loader: object, iterator: object) -> None:
    """Call as an epoch begins."""
    workers, log = getattr(loader, "num_workers", None), events.current()
    if type(workers) is not int or log is None:
        return
    if next(_starts) < _MOST_STARTS:
        log.record(LoaderStart(workers, getattr(loader, "persistent_workers", None) is True))
    if workers:
        from stepscope.live.torch_private.data import worker_pids

        worker_processes[:] = worker_pids(iterator)


class WorkerWatch:
    """Logs what the workers use. It runs on the log's thread."""

    def __init__(self, log: AttemptLog) -> None:
        self._log, self._use, self._since_ns = log, LoaderUse(), time.time_ns()
        self._counters: dict[int, tuple[int, ...]] = {}
        self._looks, self._due = 0, 1
        self._memory = WorkersMemory(0, 0)  # as it was last logged

    def read_memory(self) -> None:
        """One worker stands for all. Its resident size would miss the pages that it copies."""
        with suppress(OSError, ValueError, IndexError):  # there is none, or this is not Linux
            pid, workers, last = worker_processes[0], len(worker_processes), self._memory
            words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
            held = int(words[words.index("Private_Dirty:") + 1]) * 1024 * workers
            is_new = pid != last.pid or abs(held - last.bytes) > _NOTABLE_CHANGE * held
            if is_new and next(_readings) < _MOST_READINGS:
                self._memory = WorkersMemory(pid, held)
                self._log.record(self._memory)

    def look(self) -> None:
        """Adds up their time. The events are first one look apart, and in the end sixty."""
        before, pids = self._counters, worker_processes[:]
        is_training = bool(pids) and self._log.position().phase not in ("paused", "capture")
        self._counters = {pid: now for pid in pids if is_training and (now := _read(pid))}
        for pid in before.keys() & self._counters.keys():
            changes = (b - a for a, b in zip(before[pid], self._counters[pid], strict=True))
            for name, change in zip(LoaderUse.__struct_fields__, changes, strict=True):
                setattr(self._use, name, getattr(self._use, name) + change)
        self._looks += bool(self._use.worker_ns)
        if self._looks >= self._due:
            self._looks, self._due = 0, min(2 * self._due, _MOST_LOOKS)
            self.write()

    def write(self) -> None:
        use, self._use, now = self._use, LoaderUse(), time.time_ns()
        if use.worker_ns:
            self._log.record(use, self._since_ns, max(now - self._since_ns, 0))
        self._since_ns = now


def _read(pid: int) -> tuple[int, ...] | None:
    """Returns a worker's counters in the order of `LoaderUse`, or None if it has ended."""
    if sys.platform == "linux":
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            times = process.cpu_times()
            cpu_ns, disk_ns = round(1e9 * (times.user + times.system)), round(1e9 * times.iowait)
            if process.status() != psutil.STATUS_ZOMBIE:
                return time.monotonic_ns(), cpu_ns, host.core_wait_ns(pid) or 0, disk_ns
    return None
