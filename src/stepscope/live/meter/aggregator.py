"""Turns finished steps into the log's lines and into running totals."""

import operator
import threading
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import compress
from typing import Any, NamedTuple

from stepscope.common.flops import utilisation
from stepscope.common.metrics import FIGURES
from stepscope.common.records.meter_log import DeviceLine, Exclusion, PauseLine, StepsLine
from stepscope.live.capture.budget import footprint
from stepscope.live.devices import clocks
from stepscope.live.devices.clocks import Span
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.meter.options import Options
from stepscope.live.meter.step_flops import StepFlops
from stepscope.live.meter.step_record import StepRecord, as_columns

Figures = dict[str, float | None]
_STARTS_KEPT_NS = 3e9
_FLOPS = ("model_flops", "hardware_flops")


def sums_of(columns: StepsLine) -> dict[str, float]:
    """Adds up the timed steps, under keys that are this module's own."""
    timed = [reason is None for reason in columns.excluded or ()]

    def only_timed(column: Sequence[Any]) -> Sequence[Any]:
        return list(compress(column, timed)) if timed else column

    times = only_timed(columns.time_ns)
    sums: dict[str, float] = {"steps": len(times), "time_ns": sum(times)}
    for key, metric in FIGURES.items():
        column = getattr(columns, metric.column) or ()
        is_mean = metric.over_steps == "mean"
        if known := [
            each for each in (only_timed(column) if is_mean else column) if each is not None
        ]:
            sums[key], sums[f"{key} steps"] = sum(known) if is_mean else max(known), len(known)
    for name, column in (columns.amounts or {}).items():
        sums[f"amount {name}"] = sum(filter(None, only_timed(column)))
    if columns.token_slots and (slots := only_timed(columns.token_slots)):
        tokens = only_timed((columns.amounts or {})["tokens"])
        sums["slots"], sums["filled"] = sum(filter(None, slots)), sum(compress(tokens, slots))
    for name, region_times in (columns.regions or {}).items():
        sums[f"region {name}"] = sum(filter(None, only_timed(region_times)))
    for name in _FLOPS:
        if column := getattr(columns, name):
            flops = only_timed(column)
            sums[name] = sum(filter(None, flops))
            sums[f"{name} steps"] = len(flops) - flops.count(None)
            sums[f"{name} time_ns"] = sum(compress(times, flops))
    return sums


class Totals:
    def __init__(self) -> None:
        self.sums: dict[str, float] = {}
        self.paused_ns = Counter[str]()

    def add(self, sums: dict[str, float]) -> None:
        for name, value in sums.items():
            is_max = name in FIGURES and FIGURES[name].over_steps == "max"
            self.sums[name] = (max if is_max else operator.add)(self.sums.get(name, 0), value)

    def figures(self, peak_flops: float | None) -> Figures:
        """Rates are sums over the time they took, never means of rates."""
        get = self.sums.get
        steps, time_ns = get("steps", 0), get("time_ns")
        figures: Figures = {
            "timed_steps": steps,
            "step_time_ms": _ratio(time_ns, steps, 1e-6),
            **{
                key: get(key)
                if m.over_steps == "max"
                else _ratio(get(key), get(f"{key} steps"), 1 / m.divisor)
                for key, m in FIGURES.items()
            },
            "samples_per_s": None,
            "tokens_per_s": None,
            "bytes_per_s": None,
            "padding_fraction": _ratio(max(get("slots", 0) - get("filled", 0), 0), get("slots")),
            "peak_flops": peak_flops,
        }
        for name, total in self.sums.items():
            if name.startswith("amount "):
                figures[f"{name.removeprefix('amount ')}_per_s"] = _ratio(total, time_ns, 1e9)
            elif name.startswith("region "):
                figures[f"region_{name.removeprefix('region ')}_ms"] = _ratio(total, steps, 1e-6)
        for name, share in zip(_FLOPS, ("mfu", "hfu"), strict=True):
            figures[f"{name}_per_step"] = _ratio(get(name), get(f"{name} steps"))
            rate = figures[f"{name}_per_s"] = _ratio(get(name), get(f"{name} time_ns"), 1e9)
            figures[share] = utilisation(rate, peak_flops)
        for name, paused_ns in self.paused_ns.items():
            figures[f"paused_{name}_ms"] = paused_ns / 1e6
        return figures


def _ratio(top: float | None, bottom: float | None, unit: float = 1) -> float | None:
    return top / bottom * unit if top is not None and bottom else None


class PauseRecord(NamedTuple):
    name: str
    step: int
    span: Span


class Aggregator:
    """The training thread appends to `finished` or `on_device`. Any thread may call the rest."""

    def __init__(self, options: Options, log: AttemptLog) -> None:
        self.finished: list[StepRecord] = []
        self.on_device: deque[StepRecord | PauseRecord] = deque()  # finished only on the host
        self.has_input = False
        self.next_number = int(options.first_step)  # of the first step that is not collected
        self.flops = StepFlops(options, log)
        self.listeners: list[Callable[[StepsLine], None]] = []
        self._log = log
        self._lock = threading.RLock()  # never held during a write, which may stall
        self._is_polling = False
        self._pauses: deque[PauseLine] = deque()
        self._starts: deque[tuple[int, list[int]]] = deque()  # `first` and `start_ns` of lines
        self._whole = Totals()
        self._totals = [self._whole]
        self._logged_device: DeviceLine | None = None
        self._device_peak_bytes: float | None = None
        log.before_write.append(self.collect)

    def new_interval(self) -> Totals:
        """Totals that `take` reads and sets back."""
        self._totals.append(interval := Totals())
        return interval

    def poll_device(self, wait: bool = False) -> None:
        """Reads what the device has finished. Not for the background thread: see devices/cuda."""
        with self._lock:
            if self._is_polling:  # a signal handler of the script's has interrupted it
                return
            self._is_polling = True
            try:
                while self.on_device and self._read_first(wait):
                    self.on_device.popleft()
            finally:
                self._is_polling = False

    def give_up_on_device(self) -> None:
        """Takes what the device has not finished as the host saw it, and times none of it."""
        with self._lock:
            while self.on_device:
                self._take_from_host(self.on_device.popleft(), "cut")

    def collect(self) -> None:
        with self._lock:
            while self._pauses:
                pause = self._pauses.popleft()
                for totals in self._totals:
                    totals.paused_ns[pause.name] += pause.time_ns
                self._log.add(pause)
            if records := self.finished[:]:
                first = self.next_number
                self.next_number += len(records)
                del self.finished[: len(records)]
                self._add_steps(records, first)

    def step_at(self, wall_ns: int) -> int | None:
        """The recent, finished step that was running at this instant."""
        with self._lock:
            self.collect()
            waiting = [each.start for each in list(self.on_device) if isinstance(each, StepRecord)]
            if at := bisect(waiting, wall_ns - clocks.to_wall_clock()):
                return self.next_number + len(self.finished) + at - 1
            for first, starts in reversed(self._starts):
                if at := bisect(starts, wall_ns):
                    return first + at - 1
        return None

    def take(self, interval: Totals, steps: int) -> dict[str, float]:
        """The figures that are known since the last call."""
        with self._lock:
            self.collect()
            figures = self._figures(interval, steps)
            interval.sums.clear()
            interval.paused_ns.clear()
        return {name: value for name, value in figures.items() if value is not None}

    def summary(self, steps: int, last: Callable[[], StepRecord | None]) -> Figures:
        """`last` gives a step that may still grow, which counts here but is not logged."""
        with self._lock:
            self.collect()
            totals = self._whole
            if not self.on_device and (record := last()):
                totals = deepcopy(totals)
                totals.add(sums_of(self._columns([record], self.next_number)))
            figures = self._figures(totals, steps)
        if figures["model_flops_per_step"] is None and self.flops.latest:  # no timed step yet
            figures["model_flops_per_step"], figures["hardware_flops_per_step"] = self.flops.latest
        return figures

    def _read_first(self, wait: bool) -> bool:
        first = self.on_device[0]
        try:
            return self._read(first, wait)
        except RuntimeError as error:  # the script hears of its device's errors itself
            self._log.warn("device_failed", f"the device gave no time for a step: {error}")
            self._take_from_host(first, "failed")
            return True

    def _take_from_host(self, record: StepRecord | PauseRecord, reason: Exclusion) -> None:
        if isinstance(record, StepRecord):
            record.extras, record.excluded = None, reason
        else:
            record.span.start_mark = None
        self._read(record, wait=False)

    def _read(self, record: StepRecord | PauseRecord, wait: bool) -> bool:
        if isinstance(record, StepRecord):
            if ready := record.ready(wait):
                self.finished.append(record.resolved())
        elif ready := record.span.ready(wait):
            name, step, span = record
            start_ns = span.start + clocks.to_wall_clock()
            self._pauses.append(PauseLine(self._log.id, step, name, span.time_ns(), start_ns))
        return ready

    def _add_steps(self, records: list[StepRecord], first: int) -> None:
        columns = self._columns(records, first)
        sums = sums_of(columns)
        for totals in self._totals:
            totals.add(sums)
        if (device := self.flops.device_line()) != self._logged_device:
            self._logged_device = device
            self._log.add(device)
        self._log.add(columns)
        starts = self._starts
        while len(starts) > 1 and starts[1][1][0] < columns.start_ns[0] - _STARTS_KEPT_NS:
            starts.popleft()
        starts.append((first, columns.start_ns))
        for listener in self.listeners:
            listener(columns)

    def _columns(self, records: list[StepRecord], first: int) -> StepsLine:
        columns = as_columns(self._log.id, records, first, self.has_input)
        with self._log.guarding():
            self.flops.add_to(columns, records)
        if self.flops.device and (peak := records[-1].metrics.get("peak_memory_bytes")):
            self._device_peak_bytes = peak
        return columns

    def _figures(self, totals: Totals, steps: int) -> Figures:
        figures = totals.figures(self.flops.peak)
        if (mfu := figures["mfu"]) and mfu > 1:
            self._log.warn(
                "mfu_above_peak",
                f"MFU is {mfu:.0%}, which no device reaches. Check that flops= and peak_flops= are "
                "for one device; masked attention counts in full, which inflates long sequences",
            )
        on_host = self.flops.device is None or self.flops.device.name is None
        peak_bytes = footprint.peak_bytes() if on_host else self._device_peak_bytes
        return {"steps": steps, **figures, "peak_memory_bytes": peak_bytes}
