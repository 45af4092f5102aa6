"""The clockwork behind `Meter`, for code that cannot wrap a step in a `with` block.

Trainer callbacks and `stepscope run` drive it from hooks, all on the training thread:

    recorder = Recorder(Options(log=False, run=RunSettings.from_environment()))
    recorder.begin_wait(); batch = ...; recorder.end_wait()    # a wait for input
    recorder.begin_step()
    recorder.add(batch)
    recorder.begin_pause("eval"); ...; recorder.end_pause()
    recorder.end_step()    # follow it with begin_step() for "one step ends, the next begins"
    recorder.close()       # or discard(); a step that never reached end_step is dropped

A step starts at the first `begin_wait` or `begin_step` after the last `end_step`, so the wait
for a batch belongs to the step that uses it. The FLOP observer sits under any dispatch mode of
the user's, so these calls need not nest with the user's `with` blocks.
"""

import gc
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from threading import get_ident
from typing import Any, Self

from stepscope.common import markers
from stepscope.common.errors import UsageError
from stepscope.live import clocks, torch_private
from stepscope.live.amounts import LateValue, checked, measure
from stepscope.live.flop_observer import Observer
from stepscope.live.ledger import GIVEN_FLOPS, Ledger
from stepscope.live.meter_options import Options
from stepscope.live.meter_totals import Figures
from stepscope.live.step_plan import Plan
from stepscope.live.step_record import Span, StepRecord

_LONG_STEP_NS = 500_000  # shorter steps go without CPU time and memory, which cost system calls
_MOST_UNSETTLED = 256
_TILING_GAP = 0.02


class Recorder:
    def __init__(self, options: Options) -> None:
        clocks.refuse_xla()
        options = options.under_run()
        self.in_body = False
        self._options = options
        self._ledger = Ledger(options)
        self._plan = Plan(options)
        self._now = clocks.now
        self._device: clocks.Device | None = None
        self._record: StepRecord | None = None  # the step that is running
        self._recent: deque[StepRecord] = deque(maxlen=5)
        self._steps = 0  # whose body has ended; the next to end is number first_step + _steps
        self._special_at = 0  # the two are values of _steps
        self._report_at = options.log_every
        self._count_due = False
        self._observer: Observer | None = None
        self._thread: int | None = None
        self._cpu_start: int | None = None
        self._closed = False
        self._wait_start = self._gc_start = self._gc_before_wait = self._pause_depth = 0
        self._wait_mark: clocks.Mark | None = None
        self._wait_range: object = None
        self._gc_range: object = None

    @property
    def has_window(self) -> bool:
        return bool(self._plan.window)

    def begin_step(self) -> None:
        if self.in_body or self._pause_depth:
            raise UsageError(
                "a step cannot begin inside meter.paused()"
                if self._pause_depth
                else "the last step is still open: write `with meter.step() as step:` once an "
                "optimizer step, and step.add() for each further batch"
            )
        record = self._record
        if record is None or record.body_end:
            record = self._advance()
            record.body_start = record.start
        else:
            record.body_start = self._now()
        self.in_body = True
        self._thread = get_ident()
        if self._count_due:
            self._observer = Observer()
            self._observer.start()

    def add(
        self,
        batch: object = None,
        *,
        samples: Any = None,
        tokens: Any = None,
        amounts: Mapping[str, Any] | None = None,
    ) -> None:
        record = self._record
        if record is None:
            raise UsageError("step.add() belongs inside `with meter.step() as step:`")
        if batch is not None:
            self._add_batch(record, batch, samples, tokens, amounts)
        if tokens is not None:
            self._add_amount(record, "tokens", tokens)
        if samples is not None:
            self._add_amount(record, "samples", samples)
        if amounts:
            for name, value in amounts.items():
                if not isinstance(name, str) or name in (GIVEN_FLOPS, "hardware_flops"):
                    raise UsageError(f"amounts cannot have the name {name!r}")
                self._add_amount(record, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, failure: object = None, _error: object = None, _trace: object = None
    ) -> None:
        record = self._record
        if record is None or not self.in_body:  # closed inside the body
            return
        self.in_body = False
        if self._count_due:
            self._end_count(record, bool(failure))
        if self._device:
            record.more().body_end_mark = self._device.mark()
        record.body_end = self._now()
        steps = self._steps = self._steps + 1
        due = steps == self._report_at
        if due:
            self._report_at += self._options.log_every
        if failure:  # do nothing that could raise over the user's exception
            record.excluded = "failed"
            return
        if self._plan.capture and self._window_is_over() and self._steps_tile():
            self._finish_early()  # this may be the loop's last step, and nothing would be gained
        if due:
            self._ledger.report(steps, self._options.first_step + steps)

    def end_step(self, failed: bool = False) -> None:
        self.__exit__(failed)

    def begin_wait(self, starts_step: bool = True) -> None:
        """Waits in a pause, inside another wait or on another thread hold up no step."""
        if self._pause_depth or self._wait_start or self._thread not in (get_ident(), None):
            return
        record = self._record
        if record is None or record.body_end:
            if self._closed or not (starts_step or record):
                return
            if starts_step or record is None:
                record = self._advance()
        self._ledger.has_input = True
        if self._plan.capture:
            self._wait_range = self._plan.capture.open_range(markers.INPUT)
        if self._device:
            self._wait_mark = self._device.mark()
        self._gc_before_wait = record.gc_ns
        self._wait_start = self._now()

    def end_wait(self, exhausted: bool = False) -> None:
        """`exhausted` says that the loader had no batch left."""
        start, record = self._wait_start, self._record
        if not start or record is None or self._thread not in (get_ident(), None):
            return
        end = self._now() - (record.gc_ns - self._gc_before_wait)
        self._wait_start = 0
        if self._device and self._wait_mark:
            record.more().waits.append(Span(start, self._wait_mark, end, self._device.mark()))
        else:
            record.input_ns += end - start
        if self._wait_range is not None:
            self._wait_range = self._close_range(self._wait_range)
        if exhausted and not self.in_body:
            self._loader_ended(record)

    def begin_pause(self, name: str) -> None:
        """Of nested pauses, the outermost gets the time."""
        self._pause_depth += 1
        if self._pause_depth > 1:
            return
        if self._observer:
            self._observer.paused = True
        capture = self._plan.capture
        handle = capture.open_range(markers.PAUSED + name) if capture else None
        self._pause = name, handle, clocks.thread_time(), Span(self._now(), self._mark())

    def end_pause(self) -> None:
        self._pause_depth -= 1
        if self._pause_depth or self._closed:
            return
        name, handle, cpu_start, span = self._pause
        span.end, span.end_mark = self._now(), self._mark()
        self._close_range(handle)
        if self._observer:
            self._observer.paused = False
        if self._cpu_start is not None:
            self._cpu_start += clocks.thread_time() - cpu_start
        number = self._options.first_step + self._steps
        if record := self._record:
            record.more().pauses.append(span)
            number -= bool(record.body_end)
            if self.in_body:
                record.body_start += span.end - span.start
        self._ledger.pauses.append((name, number, span))

    def summary(self) -> Figures:
        if not self.in_body and not self._pause_depth:
            if self._plan.capture and self._window_is_over():
                self._finish_early()
            if not self._plan.capture:
                self._plan.stop_capture(wait=True)  # so that the trace is there to be read
        return self._ledger.summary(self._steps, self._as_last())

    def close(self) -> None:
        """Writes all that is left. It waits for the device, and runs no collective."""
        if self._closed:
            return
        last = self._as_last()
        try:
            if last:
                self._ledger.records.append(last)
            self._stop_watching()
            self._ledger.settle(wait=True)
        finally:
            self.discard()

    def discard(self) -> None:
        """Stops without writing the steps since the last report."""
        self._stop_watching()
        self._ledger.close()
        self._plan.stop_capture(wait=True)

    def _stop_watching(self) -> None:
        self._closed, self._record, self.in_body = True, None, False
        self._plan.close_step_range()
        if self._observer:
            self._observer.stop()
            self._observer = None
        if self._on_gc in gc.callbacks:
            gc.callbacks.remove(self._on_gc)

    def _advance(self) -> StepRecord:
        """Ends the running step and starts the next, at one instant unless the plan has work."""
        now = self._now()
        mark = self._device.mark() if self._device else None
        last = self._record
        if last is not None:
            self._finish(last, now, mark)
        if self._steps >= self._special_at or last is None:
            record = self._begin_special(now, mark)
        else:
            record = self._record = StepRecord(now, {})
            if mark:
                record.more().start_mark = mark
        return record

    def _finish(self, record: StepRecord, now: int, mark: clocks.Mark | None) -> None:
        record.end = now
        if mark:
            record.more().end_mark = mark
        if mark or now - record.start > _LONG_STEP_NS:
            cpu_start, self._cpu_start = self._cpu_start, clocks.thread_time()
            record.cpu_ns = None if cpu_start is None else max(0, self._cpu_start - cpu_start)
            record.peak_memory_bytes = self._ledger.peak_memory_bytes()
        else:
            self._cpu_start = None
        self._recent.append(record)
        records = self._ledger.records
        records.append(record)
        if len(records) >= _MOST_UNSETTLED:
            self._ledger.settle()

    def _begin_special(self, now: int, mark: clocks.Mark | None) -> StepRecord:
        if self._closed:
            raise UsageError("this meter is closed: make a new Meter")
        self._record = None
        if not self._steps and self._on_gc not in gc.callbacks:
            clocks.refuse_xla()
            self._ledger.start()
            gc.callbacks.append(self._on_gc)
        if self._device is None:  # models often move to the GPU after the meter is made
            self._device = self._ledger.device = clocks.find_device()
        plan, number = self._plan, self._options.first_step + self._steps
        capture = plan.capture
        plan.move_to(number)
        if plan.capture is not capture or mark is None:  # no step pays for the profiler's start
            now, mark = self._now(), self._mark()
        self._cpu_start = clocks.thread_time()
        self._count_due = plan.is_count_due(number) and self._ledger.wants_counts()
        self._special_at = plan.next_special(number) - self._options.first_step
        record = self._record = StepRecord(now, {}, excluded=plan.exclusion(number))
        if mark:
            record.more().start_mark = mark
        return record

    def _end_count(self, record: StepRecord, failed: bool) -> None:
        assert self._observer
        tally = self._observer.stop()
        self._observer, self._count_due = None, False
        if not failed:
            record.more().tally = tally
        if tally.operators and record.excluded != "warmup":
            record.excluded = "counted"

    def _add_batch(
        self, record: StepRecord, batch: object, samples: Any, tokens: Any, amounts: Any
    ) -> None:
        found, extent = measure(batch)
        if extent:
            record.extents += (extent,)
        totals = record.amounts
        for name, value in found.items():
            given = tokens if name == "tokens" else samples if name == "samples" else None
            if given is None and not (amounts and name in amounts):
                totals[name] = totals.get(name, 0) + value
        if callable(self._options.flops):
            self._add_amount(record, GIVEN_FLOPS, self._options.flops(batch))

    def _add_amount(self, record: StepRecord, name: str, value: Any) -> None:
        if type(value) is not int or value < 0:
            value = checked(name, value)
            if isinstance(value, LateValue):
                record.more().late.append((name, value))
                return
        record.amounts[name] = record.amounts.get(name, 0) + value

    def _loader_ended(self, record: StepRecord) -> None:
        """No step may follow, so the trace must not show one that lasts until the process ends."""
        if record.body_end and self._plan.capture and self._window_is_over():
            self._finish_early()
        self._plan.close_step_range()

    def _window_is_over(self) -> bool:
        return self._options.first_step + self._steps >= self._plan.window.stop

    def _finish_early(self) -> None:
        if self._record:
            self._finish(self._record, self._now(), self._mark())
        self._record = None
        self._plan.stop_capture()

    def _steps_tile(self) -> bool:
        """Whether next to no time has passed between a body's end and the next step's start."""
        gaps = [_share_after_body(each) for each in self._recent]
        return bool(gaps) and median(gaps) < _TILING_GAP

    def _as_last(self) -> StepRecord | None:
        """The running step as it would be booked if no other followed."""
        record = self._record
        if record is None or not record.body_end:
            return None
        last = replace(record, end=record.body_end)
        last.peak_memory_bytes = self._ledger.peak_memory_bytes()
        if record.extras:
            record.extras.end_mark = record.extras.body_end_mark
        if self._recent and not self._steps_tile() and last.excluded != "failed":
            last.excluded = "cut"
        return last

    def _mark(self) -> clocks.Mark | None:
        return self._device.mark() if self._device else None

    def _close_range(self, handle: object) -> Any:
        if self._plan.capture and handle is not None:
            self._plan.capture.close_range(handle)

    def _on_gc(self, phase: str, _info: object) -> None:
        """A collection on any thread holds the GIL, and so holds up the step."""
        if phase == "start":
            if self._plan.capture and get_ident() == self._thread:
                self._gc_range = self._plan.capture.open_range(markers.GC)
            self._gc_start = self._now()
            return
        if self._record and self._gc_start and not self._pause_depth:
            self._record.gc_ns += self._now() - self._gc_start
        if self._gc_range is not None:
            self._gc_range = self._close_range(self._gc_range)


torch_private.hide_from_compiler(Recorder._on_gc)


def _share_after_body(record: StepRecord) -> float:
    pauses = record.extras.pauses if record.extras else []
    after = sum(each.end - each.start for each in pauses if each.start >= record.body_end)
    whole = record.end - record.start - sum(each.end - each.start for each in pauses)
    return (record.end - record.body_end - after) / max(1, whole)
