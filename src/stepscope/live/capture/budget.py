"""What a capture may cost, foreseen by counting, and what it leaves behind: memory and CUPTI."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from math import inf
from statistics import quantiles

from stepscope.common.records.meter_log import StepsLine
from stepscope.live.devices import host

VARIABLE = "STEPSCOPE_CAPTURE_GB"
UNASKED_BYTES = 500e6
_ASKED_BYTES = 4e9
# What an event is charged. It takes about 3.3 kB and 20 µs for an operator, and 1.5 kB and 7 µs for
# a Python call, so at these prices a gigabyte also stands for at most 4 s of stall.
OPERATOR_BYTES, CALL_BYTES = 6000, 2000

_WRITER_BYTES = 32 << 20  # what compressing the trace may add afterwards
_MOST_LEFT = 0.2  # of what a capture took. If more stays, the job itself has grown meanwhile

_COMPARED_STEPS = 16
_FEWEST_BEFORE = 3
_SLOWER = 1.03


def budget_bytes(*, is_asked: bool) -> float:
    """A capture that was asked for gets more, but leaves room for the machine's other ranks."""
    if not is_asked:
        return UNASKED_BYTES
    with suppress(KeyError, ValueError):
        return float(os.environ[VARIABLE]) * 1e9
    neighbours = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE", "")
    room = (host.available_bytes() or inf) / (int(neighbours) if neighbours.isdecimal() else 1)
    return max(UNASKED_BYTES, min(_ASKED_BYTES, room / 2))


def overrun(what: str, *, is_asked: bool) -> str:
    """Says that `what` did not fit, and how to get it."""
    size = budget_bytes(is_asked=is_asked) / 1e9
    remedy = f"set {VARIABLE}={4 * size:.0f}" if is_asked else "ask for it by --steps or `capture`"
    return (
        f"{what} has too many events for the budget of {size:.2g} GB and {4 * size:.2g} s; "
        f"for a larger budget, {remedy}"
    )


class Footprint:
    """The system knows only the highest resident size so far, which a capture raises for good."""

    def __init__(self) -> None:
        self._peak = 0  # the job's
        self._raised_to: float = 0  # by captures
        self._kept = 0  # by what the profiler imports, and by what is left of its heap
        self._start = self._set_up = 0  # resident sizes

    def begin(self) -> None:
        self.peak_bytes()
        self._start = self._set_up = host.resident_bytes() or 0
        self._raised_to = inf

    def note_set_up(self) -> None:
        self._set_up = host.resident_bytes() or 0
        self._kept += max(0, self._set_up - self._start)

    def end(self) -> int | None:
        """Frees what the profiler has left on the heap, and returns what the capture took."""
        resident, peak = host.resident_bytes(), host.peak_resident_bytes() or 0
        self._raised_to = peak + _WRITER_BYTES if peak > self._peak + self._kept else 0
        host.trim_heap()
        if resident is None:
            return None
        taken, left = resident - self._start, (host.resident_bytes() or 0) - self._set_up
        self._kept += max(0, min(left, int(taken * _MOST_LEFT)))
        return max(0, taken)

    def peak_bytes(self) -> int | None:
        """The job's highest resident size. Below a capture's, it is known only from readings."""
        peak = host.peak_resident_bytes()
        if peak is None:
            return None
        if self._raised_to < inf:
            seen = peak if peak > self._raised_to else host.resident_bytes() or 0
            self._peak = max(self._peak, seen - self._kept)
        return self._peak


footprint = Footprint()


class LingeringCupti:
    """Decides whether to tear CUPTI down in mid-training.

    Left attached after a capture, it can make every later launch slower. But torch warns that
    tearing it down can deadlock with other threads' CUDA calls, so only steps that stay slower
    justify that.
    """

    def __init__(self, call_back: Callable[[], None]) -> None:
        self.slows_steps = False  # the training thread then tears it down, and sets this back
        self._call_back = call_back
        self._before = deque[int](maxlen=_COMPARED_STEPS)
        self._after: list[int] | None = None  # from a capture until it is judged

    def add(self, line: StepsLine) -> None:
        for time_ns, reason in zip_longest(line.time_ns, line.excluded or ()):
            if reason == "profiled":
                self._after = []
            elif reason is None and self._after is None:
                self._before.append(time_ns)
            elif reason is None and self._after is not None:
                self._after.append(time_ns)
                if len(self._after) == _COMPARED_STEPS:
                    self._judge(self._after)

    def _judge(self, after: list[int]) -> None:
        self._after = None
        if len(self._before) < _FEWEST_BEFORE:
            return
        _, usual, high = quantiles(self._before, method="inclusive")
        low, later, _ = quantiles(after, method="inclusive")
        if later > _SLOWER * usual and low > high:
            self.slows_steps = True
            self._call_back()
