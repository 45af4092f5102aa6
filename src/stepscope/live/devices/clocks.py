"""The host's clocks, and that of a device which runs work after the host has moved on."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

now = time.perf_counter_ns  # tests replace it
thread_time = time.thread_time_ns


def to_wall_clock() -> int:
    """What to add to a reading of `now`."""
    return time.time_ns() - now()


class Mark(Protocol):
    """A point in the device's queue of work, such as a CUDA event."""

    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end_event: Any, /) -> float: ...


class MemoryInUse(NamedTuple):
    allocated_bytes: int | None = None
    peak_bytes: int | None = None
    reserved_bytes: int | None = None


class Device(Protocol):
    name: str | None  # None for a CPU
    memory_bytes: int | None
    count: int  # devices of this kind that share the process's work

    def mark(self) -> Mark | None:
        """The end of all work that is queued. None while the queue cannot be marked."""

    def mark_stream(self) -> Mark | None:
        """As `mark`, but without the work that runs beside the current stream's."""

    def can_be_queried(self) -> bool: ...
    def memory(self) -> MemoryInUse: ...


@dataclass(slots=True)
class Span:
    """A stretch of host time, with the marks that the device passed at its two ends."""

    start: int
    start_mark: Mark | None
    end: int = 0
    end_mark: Mark | None = None

    def marks(self) -> list[Mark]:
        return [self.start_mark, self.end_mark] if self.start_mark and self.end_mark else []

    def time_ns(self) -> int:
        """Returns the device's time if there are marks, which must have been reached."""
        if self.start_mark and self.end_mark:
            return max(0, round(self.start_mark.elapsed_time(self.end_mark) * 1e6))
        return self.end - self.start

    def ready(self, wait: bool) -> bool:
        if wait:
            for mark in self.marks():
                mark.synchronize()
        return all(mark.query() for mark in reversed(self.marks()))
