"""Memory that grows from step to step, and when it would run out."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.rank.memory.usage import FailedAllocation, MemoryUsage, Owner
from stepscope.common.records.log_events import WorkersMemory
from stepscope.trace.columns import ints
from stepscope.trace.intervals import Ints
from stepscope.trace.meter_schema import MeterLog

# Growth matters from a megabyte a step, or from 1% of a small peak; kept scalars never do.
_LARGE_GROWTH = 1e6
_SLIGHTEST_GROWTH = 32e3
_GROWTH_SHARE = 0.01
_LARGE_SHARE, _LARGE_TOTAL = 0.25, 1e9  # however slowly it came
_HOST_GROWTH_SHARE = 0.05  # a process's heap creeps up by less than this without any leak
_LONG_RUN_STEPS = 100_000  # slower growth matters too if it fills the memory within these
# A level must rise about as much in each of several stretches of steps, and stay near that line.
_STRETCHES = 4
_EVEN_SHARE = 0.4
_SCATTER_SHARE = 0.15
_FEWEST_STEPS = 16
_FEWEST_FOR_LATE = 1000
_FEWEST_READINGS = 8
_MOST_READINGS = 10_000
_FEWEST_RISES = 8


class Leak(Struct, frozen=True):
    rank: int | None
    on_device: bool
    per_step: float
    steps: int  # over which it was seen
    peak: int
    size: int | None  # of the device, or the limit of the host
    steps_left: int | None = None
    last_step: int | None = None  # in the meter's numbers
    owners: list[Owner] = []
    holder: Literal["tensors", "cache", "workers"] = "tensors"

    @property
    def runs_out_at(self) -> int | None:
        if self.last_step is None or self.steps_left is None:
            return None
        return self.last_step + self.steps_left + 1

    def explains(self, failure: FailedAllocation) -> bool:
        """Whether what it has kept would have been room enough."""
        short = failure.requested - (failure.device_free or 0)
        return self.per_step * self.steps >= max(short, _GROWTH_SHARE * self.peak)


class _Rise(NamedTuple):
    per_step: float
    steps: int


def find_leaks(usages: list[MemoryUsage], logs: list[MeterLog]) -> list[Leak]:
    """The most urgent first. A log has seen more steps, and a recording knows the owners."""
    recorded = [leak for usage in usages if (leak := _recorded(usage))]
    metered = [*_on_devices(logs), *_on_hosts(logs), *_in_workers(logs)]
    leaks = []
    for leak in metered:
        alike = [other for other in recorded if other.on_device == leak.on_device]
        same = [other for other in alike if other.rank == leak.rank] or alike
        owners = same[0].owners if same and leak.holder == "tensors" else []
        leaks.append(replace(leak, owners=owners))
    seen = {(leak.rank, leak.on_device) for leak in metered}
    leaks += [leak for leak in recorded if (leak.rank, leak.on_device) not in seen]
    return sorted(leaks, key=lambda own: (own.steps_left is None, own.steps_left, -own.per_step))


def _matters(rise: _Rise, peak: int, room: int | None = None) -> bool:
    filling = np.inf if room is None else room / _LONG_RUN_STEPS
    least = min(_LARGE_GROWTH, _GROWTH_SHARE * peak, filling)
    has_added_up = rise.per_step * rise.steps >= max(_LARGE_SHARE * peak, _LARGE_TOTAL)
    return bool(rise.per_step >= max(least, _SLIGHTEST_GROWTH) or has_added_up)


def _recorded(usage: MemoryUsage) -> Leak | None:
    peak, growth = usage.peak.allocated, usage.growth
    if not growth or not _matters(rise := _Rise(growth.per_step, growth.steps), peak):
        return None
    size = None if usage.is_lower_bound else usage.device_memory
    leak = Leak(usage.rank, usage.on_device, *rise, peak, size, owners=growth.owners)
    if growth.of_reserved:
        return replace(leak, peak=usage.peak_reserved or peak, holder="cache")
    return replace(leak, steps_left=max(size - peak, 0) // growth.per_step) if size else leak


def highest_mark(log: MeterLog) -> int:
    return _highest(_latest(log, "peak_memory_bytes"))


def _highest(readings: pl.DataFrame) -> int:
    return int(ints(readings, "level", 0).max(initial=0))


def _latest(log: MeterLog, *columns: str) -> pl.DataFrame:
    """The `level` is the first column that was logged. Earlier attempts may have run other code."""
    steps = log.steps
    column = next((name for name in columns if steps[name].count()), columns[0])
    first = int(np.searchsorted(steps["attempt"].to_numpy(), log.attempts[-1].index))
    return steps.select("step", "excluded", level=column)[first:]


def _on_devices(logs: list[MeterLog]) -> Iterator[Leak]:
    for log in (log for log in logs if log.device is not None):
        peak, size = highest_mark(log), log.attempts[-1].memory_bytes
        room = max(size - peak, 0) if size and peak else None
        # A leak stays out of the high-water mark until it passes an earlier, higher peak.
        rise = _lasting_rise(_latest(log, "allocated_bytes", "peak_memory_bytes"))
        if rise and _matters(rise, peak, room):
            left = None if room is None else int(room / rise.per_step)
            yield _metered(log, rise, True, peak, size, left)
        elif rise := _lasting_rise(reserved := _latest(log, "reserved_bytes")):
            peak = _highest(reserved)
            # A cache that fills the device is emptied and starts again, which costs only time.
            if _matters(rise, peak, max(size - peak, 0) if size else None):
                yield replace(_metered(log, rise, True, peak, size, None), holder="cache")


def _on_hosts(logs: list[MeterLog]) -> Iterator[Leak]:
    """The ranks of a machine fill it together."""
    machines: dict[str | None, list[tuple[MeterLog, int, _Rise | None]]] = defaultdict(list)
    for log in logs:
        readings = _latest(log, "rss_bytes", *(["peak_memory_bytes"] if log.device is None else []))
        rise = _lasting_rise(_uncaptured(readings))
        machines[log.attempts[-1].host].append((log, _highest(readings), rise))
    for ranks in machines.values():
        pace = sum(rise.per_step for _, _, rise in ranks if rise)
        for log, level, rise in ranks:
            size, room = _host_memory(log)
            if room is None and size:
                room = max(size - sum(held for _, held, _ in ranks), 0)
            is_large = rise and rise.per_step * rise.steps >= _HOST_GROWTH_SHARE * level
            if rise and is_large and _matters(rise, level, room):
                left = None if room is None else int(room / pace)
                yield _metered(log, rise, False, level, size, left)


def _in_workers(logs: list[MeterLog]) -> Iterator[Leak]:
    for log in logs:
        lives = defaultdict(list)  # workers may end with each epoch, and their memory with them
        for event in log.attempts[-1].events_of(WorkersMemory):
            lives[event.details.pid].append((event.step or 0, event.details.bytes))
        steps, levels = np.array(max(lives.values(), key=len, default=[(0, 0)])).T
        if (rise := _rise(steps, levels)) and _matters(rise, level := int(levels.max())):
            size, room = _host_memory(log)
            left = int(room / rise.per_step) if room else None
            yield replace(_metered(log, rise, False, level, size, left), holder="workers")


def _host_memory(log: MeterLog) -> tuple[int | None, int | None]:
    """Returns its limit, and what was last available."""
    start, beat = log.attempts[-1].start, log.attempts[-1].heartbeat
    return start.host_memory_bytes if start else None, beat.host_available_bytes if beat else None


def _metered(
    log: MeterLog, rise: _Rise, on_device: bool, peak: int, size: int | None, left: int | None
) -> Leak:
    return Leak(log.rank, on_device, *rise, peak, size, left, last_step=log.steps["step"][-1])


def _uncaptured(readings: pl.DataFrame) -> pl.DataFrame:
    """The longest run of steps that no capture interrupts: the profiler takes host memory."""
    captured = np.flatnonzero(readings["excluded"].eq_missing("profiled").to_numpy())
    edges = np.r_[-1, captured, len(readings)]
    longest = int(np.diff(edges).argmax())
    return readings[edges[longest] + 1 : edges[longest + 1]]


def _lasting_rise(readings: pl.DataFrame) -> _Rise | None:
    """Since the start-up, or else since late in a long run."""
    steps, levels = ints(readings, "step"), ints(readings, "level", 0)
    for fewest, share in ((_FEWEST_STEPS, 1 / 4), (_FEWEST_FOR_LATE, 3 / 4)):
        first = int(share * len(steps))
        if len(steps) >= fewest and (rise := _rise(steps[first:], levels[first:])):
            return rise
    return None


def _rise(numbers: Ints, levels: Ints) -> _Rise | None:
    """Batches of varying size also set records, but rarely and ever smaller."""
    read = np.flatnonzero(levels)
    read = read[:: len(read) // _MOST_READINGS + 1]
    numbers, levels = numbers[read], levels[read]
    if len(levels) < _FEWEST_READINGS:
        return None
    if np.count_nonzero(np.diff(levels) > 0) < min(_FEWEST_RISES, len(levels) - 1):
        return None
    if not (span := int(np.ptp(numbers))):
        return None
    parts = np.array_split(np.c_[numbers, levels].astype(float), _STRETCHES)
    moved, rose = np.diff([np.median(part, axis=0) for part in parts], axis=0).T
    if moved.min() <= 0 or (rose / moved).min() <= _EVEN_SHARE * (rose / moved).max().clip(0):
        return None
    per_step = float(np.polyfit(numbers - numbers[0], levels, 1)[0])
    residuals = levels - per_step * numbers
    if np.quantile(abs(residuals - np.median(residuals)), 0.9) > _SCATTER_SHARE * per_step * span:
        return None
    return _Rise(per_step, span)
