"""Times the parts of each step, with no trace or sync: regions, collections and waits for ranks."""

import gc
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from threading import get_ident
from typing import TYPE_CHECKING

from stepscope.common import markers
from stepscope.live.devices import clocks
from stepscope.live.devices.clocks import Mark, Span
from stepscope.live.meter.step_record import StepRecord
from stepscope.live.torch_private import compiler

if TYPE_CHECKING:
    from stepscope.live.capture.controller import CaptureController

_MOST_PATHS = 64  # names such as f"batch {i}" never end
_MOST_MARKED = 1024  # blocks a step on a device, where each costs two events
_TOO_MANY = f"only the first {_MOST_PATHS} names of regions are timed: leave numbers out of them"
_TOO_FREQUENT = (
    f"the region {{!r}} is not timed, since a step has over {_MOST_MARKED:,} blocks of regions on "
    "the GPU: put it around more work. Traces still show it"
)


class RegionTimer:
    """A region inside another is timed as "outer/inner". Pauses count for no region."""

    def __init__(self, mark: Callable[[], Mark | None], warn: Callable[[str, str], None]) -> None:
        self.in_use = False  # whether `take` may have anything
        self.thread: int | None = None
        self.too_frequent: set[str] = set()
        self._mark, self._warn = mark, warn
        self._open: list[tuple[str, str, Span | None]] = []  # name, path, its running span
        self._paused = False
        self._paths: set[str] = set()
        self._host_ns: dict[str, int] = {}
        self._marked: list[tuple[str, Span]] = []

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def enter(self, name: str) -> None:
        if get_ident() == self.thread:
            path = f"{self._open[-1][1]}/{name}" if self._open else name
            self._open.append((name, path, self._begin(path)))
            self.in_use = True

    def leave(self, name: str) -> None:
        if get_ident() != self.thread:
            return
        for at in reversed(range(len(self._open))):  # coroutines need not nest
            if self._open[at][0] == name:
                _, path, span = self._open.pop(at)
                self._end(path, span)
                return

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._cut()

    def take(self) -> list[tuple[str, Span]]:
        """The time since the last call. A region that is still open goes on from here."""
        self._cut()
        spans = self._marked + [(path, Span(0, None, ns)) for path, ns in self._host_ns.items()]
        self._marked, self._host_ns, self.in_use = [], {}, bool(self._open)
        return spans

    def _cut(self) -> None:
        for at, (name, path, span) in enumerate(self._open):
            self._end(path, span)
            self._open[at] = name, path, self._begin(path)

    def _begin(self, path: str) -> Span | None:
        if path not in self._paths:
            if len(self._paths) == _MOST_PATHS:
                self._warn("regions_untimed", _TOO_MANY)
                return None
            self._paths.add(path)
        if self._paused or path in self.too_frequent:
            return None
        return Span(clocks.now(), self._mark())

    def _end(self, path: str, span: Span | None) -> None:
        if span is None or path in self.too_frequent:
            return
        if span.start_mark is None:
            self._host_ns[path] = self._host_ns.get(path, 0) + clocks.now() - span.start
            return
        span.end, span.end_mark = clocks.now(), self._mark()
        self._marked.append((path, span))
        if len(self._marked) > _MOST_MARKED:
            ((busiest, _),) = Counter(each for each, _ in self._marked).most_common(1)
            self.too_frequent.add(busiest)
            self._warn("regions_untimed", _TOO_FREQUENT.format(busiest))
            self._marked = [each for each in self._marked if each[0] != busiest]


class GcWatch:
    """Times garbage collections. One on any thread holds the GIL, and so holds up the step."""

    def __init__(self, captures: "CaptureController") -> None:
        self.total_ns = 0  # the owner takes it, and sets it back
        self._captures = captures
        self._start = 0
        self._range: object = None

    def start(self) -> None:
        self.stop()
        self._thread = get_ident()
        if sys.modules.get("torch"):
            compiler.run_uncompiled(GcWatch._on_collection, with_callees=True)
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _info: object) -> None:
        if phase == "start":
            if self._captures.recording and get_ident() == self._thread:
                self._range = self._captures.open_range(markers.GC)
            self._start = clocks.now()
        elif self._start:
            self.total_ns += clocks.now() - self._start
            self._captures.close_range(self._range)
            self._range = None


_current: "RankWaits | None" = None  # that of the meter that began its steps last


class RankWaits:
    """Times a step's waits for other ranks. The rank that the others wait for has the shortest."""

    def __init__(
        self, running: Callable[[], StepRecord | None], mark: Callable[[], Mark | None]
    ) -> None:
        """`running` gives the step, or None in a pause and once the meter is closed."""
        self._running, self._mark = running, mark
        self._thread = get_ident()
        self._span: Span | None = None

    def start(self) -> None:
        global _current
        _current = self
        _watch_torch()

    def begin(self, in_backward: bool) -> bool:
        """Autograd's threads hold up training. Others, such as a checkpoint's, do not."""
        if self._span or not self._running() or not (in_backward or get_ident() == self._thread):
            return False
        self._span = Span(clocks.now(), self._mark())
        return True

    def end(self) -> None:
        span, self._span = self._span, None
        if span and (record := self._running()):
            span.end, span.end_mark = clocks.now(), self._mark()
            record.add_rank_wait(span)


@cache
def _watch_torch() -> None:
    from stepscope.live.torch_private import autograd, distributed

    def begin() -> bool:
        return _current is not None and _current.begin(autograd.is_in_backward())

    def end() -> None:
        if _current:
            _current.end()

    distributed.watch_waits(begin, end)
