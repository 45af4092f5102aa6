"""A CUDA device, whose clock is read without waiting for it.

Only the training thread may call this: a query from another thread would invalidate a CUDA graph
that is being captured.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from stepscope.live import heap
from stepscope.live.devices.clocks import Device, Mark, MemoryInUse
from stepscope.live.torch_private import devices as private

# Destroying an event is a CUDA call, and any thread or child may collect a mark. So events are
# used again, and never destroyed.
_events: list[torch.cuda.Event] = []
heap.keep_forever(_events)
_spare_events = defaultdict[int, list[torch.cuda.Event]](list)  # by device


class CudaMark:
    """An event on each of some streams of one device. The last to be reached counts."""

    __slots__ = ("_spare", "events")

    def __init__(self, marked: Sequence[torch.cuda.Stream]) -> None:
        spare = self._spare = _spare_events[marked[0].device_index]
        self.events = [spare.pop() if spare else _new_event() for _ in marked]
        for event, stream in zip(self.events, marked, strict=True):
            event.record(stream)

    def __del__(self) -> None:
        self._spare += self.events

    def query(self) -> bool:
        return all(event.query() for event in self.events)

    def synchronize(self) -> None:
        for event in self.events:
            if not event.query():
                event.synchronize()

    def elapsed_time(self, end: "CudaMark", /) -> float:
        since_first = self.events[0].elapsed_time
        start_ms = max([0.0, *map(since_first, self.events[1:])])
        return float(max(map(since_first, end.events)) - start_ms)


def _new_event() -> torch.cuda.Event:
    _events.append(event := torch.cuda.Event(enable_timing=True))
    return event


class CudaDevice:
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.name: str | None = properties.name
        self.memory_bytes: int | None = properties.total_memory
        self.count = 1
        self.index = index
        self.uuid = f"GPU-{properties.uuid}"
        self._others: list[torch.cuda.Stream] = []  # the last mark's streams but the current one
        self._last: CudaMark | None = None
        private.watch_streams()

    def mark(self) -> Mark | None:
        """Also on each stream that this thread has used, until that has run dry."""
        if is_capturing_graph():
            return None
        current, entered = torch.cuda.current_stream(self.index), private.take_entered_streams()
        if self._last:
            pairs = zip(self._others, self._last.events[1:], strict=True)
            entered.update(private.key_of(stream) for stream, event in pairs if not event.query())
        entered.discard(private.key_of(current))
        self._others = [private.stream_of(key) for key in entered if key[1] == self.index]
        mark = CudaMark([current, *self._others])
        self._last = mark if self._others else None
        return mark

    def mark_stream(self) -> Mark | None:
        return mark_on(self.index)

    def can_be_queried(self) -> bool:
        return not is_capturing_graph()

    def memory(self) -> MemoryInUse:
        return _memory(self.index)


def _memory(index: int) -> MemoryInUse:
    try:  # max_memory_allocated flattens and sorts every statistic first
        statistics = torch.cuda.memory_stats_as_nested_dict(index)
    except RuntimeError:  # a pluggable allocator keeps none
        return MemoryInUse()
    allocated, reserved = statistics["allocated_bytes"]["all"], statistics.get("reserved_bytes")
    held = reserved["all"].get("current") if reserved else None
    return MemoryInUse(allocated.get("current"), allocated["peak"], held)


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def mark_on(index: int) -> Mark | None:
    """An event that is recorded into a CUDA graph can never be queried, so none is."""
    return None if is_capturing_graph() else CudaMark([torch.cuda.current_stream(index)])


def index_in_use() -> int | None:
    """The device that has held most of this process's tensors. It never starts CUDA.

    A script that says `.to("cuda:1")` leaves device 0 the current one.
    """
    if not torch.cuda.is_initialized():
        return None
    indices = (torch.cuda.current_device(), *range(torch.cuda.device_count()))
    peaks = {index: _memory(index).peak_bytes for index in indices}
    index = max(peaks, key=lambda index: peaks[index] or 0)
    return None if peaks[index] == 0 else index


def device_in_use(known: Device | None) -> Device | None:
    """`known`, unless the tensors have moved to another device."""
    index = index_in_use()
    if index is None or (isinstance(known, CudaDevice) and known.index == index):
        return known
    return CudaDevice(index)


def as_current() -> AbstractContextManager[object]:
    """Makes that device the current one, which torch synchronises."""
    index = index_in_use()
    if index is None or index == torch.cuda.current_device():
        return nullcontext()
    return torch.cuda.device(index)
