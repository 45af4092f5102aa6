"""What is noted about a step while it runs, and how finished steps become the log's columns."""

import time
from dataclasses import dataclass, field
from math import isfinite

from stepscope.common.meter_log import Exclusion, Steps
from stepscope.live import clocks
from stepscope.live.amounts import Extent, LateValue
from stepscope.live.clocks import Mark
from stepscope.live.flop_tally import Tally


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
        marks = self.marks()
        return clocks.between(*marks) if marks else self.end - self.start


@dataclass(slots=True)
class Extras:
    """What most steps on a CPU do without."""

    start_mark: Mark | None = None
    body_end_mark: Mark | None = None
    end_mark: Mark | None = None
    waits: list[Span] = field(default_factory=list)  # on a device only
    pauses: list[Span] = field(default_factory=list)
    late: list[tuple[str, LateValue]] = field(default_factory=list)
    tally: Tally | None = None


@dataclass(slots=True)
class StepRecord:
    start: int
    amounts: dict[str, float]
    body_start: int = 0
    body_end: int = 0  # 0 until the body has ended
    end: int = 0
    input_ns: int = 0
    gc_ns: int = 0
    cpu_ns: int | None = None
    peak_memory_bytes: int | None = None
    extents: tuple[Extent, ...] = ()
    excluded: Exclusion | None = None
    extras: Extras | None = None

    def more(self) -> Extras:
        if self.extras is None:
            self.extras = Extras()
        return self.extras

    def ready(self, wait: bool) -> bool:
        """Whether the device has got far enough for everything here to be read."""
        extras = self.extras
        if extras is None:
            return True
        marks = [mark for mark in (extras.start_mark, extras.end_mark) if mark]
        marks += [mark for span in extras.waits + extras.pauses for mark in span.marks()]
        late = [value for _, value in extras.late] + (extras.tally.late if extras.tally else [])
        return reached(marks, wait) and all(value.ready(wait) for value in late)


def reached(marks: list[Mark], wait: bool) -> bool:
    if wait:
        for mark in marks:
            mark.synchronize()
    return all(mark.query() for mark in marks)


def as_columns(records: list[StepRecord], first: int, has_input: bool) -> Steps:
    """The columns of steps that are `ready`, without their FLOPs."""
    times = [each.end - each.start for each in records]
    waits = [each.input_ns for each in records]
    for index, each in enumerate(records):
        if each.extras:
            times[index] = _time_ns(each, each.extras)
            waits[index] += sum(map(_idle_ns, each.extras.waits))
            _read_late_amounts(each, each.extras)
    to_wall_clock = time.time_ns() - clocks.now()
    amounts = [each.amounts for each in records]
    columns: Steps = {
        "first": first,
        "start_ns": [each.start + to_wall_clock for each in records],
        "time_ns": times,
        "body_ns": [each.body_end - each.body_start for each in records],
        "gc_ns": [each.gc_ns for each in records],
        "amounts": {
            name: [each.get(name) for each in amounts] for name in sorted(set().union(*amounts))
        },
    }
    if has_input:
        columns["input_ns"] = waits
    if any(cpu := [each.cpu_ns for each in records]):
        columns["cpu_ns"] = cpu
    if any(memory := [each.peak_memory_bytes for each in records]):
        columns["peak_memory_bytes"] = memory
    if any(excluded := [each.excluded for each in records]):
        columns["excluded"] = excluded
    return columns


def _time_ns(record: StepRecord, extras: Extras) -> int:
    whole = Span(record.start, extras.start_mark, record.end, extras.end_mark)
    paused = sum(pause.time_ns() for pause in extras.pauses if pause.start < record.end)
    return max(0, whole.time_ns() - paused)


def _idle_ns(wait: Span) -> int:
    """The device passes the first mark when its work runs out, the second when the host is back.

    Copies that the loader queued lie between them too, so the host's own wait is the limit.
    """
    return min(wait.time_ns(), wait.end - wait.start)


def _read_late_amounts(record: StepRecord, extras: Extras) -> None:
    while extras.late:
        name, late = extras.late.pop()
        (value,) = late.read()
        if isfinite(value):
            record.amounts[name] = record.amounts.get(name, 0) + value
