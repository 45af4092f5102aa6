"""Records each step on the training thread, for `Meter` and for code that has no `with` block.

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
the user's, so these calls need not nest with the user's `with` blocks. Any thread may call
`summary`, `position`, `warn` and `close`.
"""

import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self

from stepscope.common import markers
from stepscope.common.errors import StepscopeError, UsageError
from stepscope.common.records.meter_log import HeartbeatLine, Phase
from stepscope.live import heap, ranks, watchdog
from stepscope.live.capture import trace_files
from stepscope.live.capture.budget import LingeringCupti, budget_bytes
from stepscope.live.capture.controller import CaptureController, CaptureWindow
from stepscope.live.capture.recording import JaxRecording, NsysRecording, Recording
from stepscope.live.devices import clocks
from stepscope.live.devices.clocks import Device, Mark, Span
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.log.files import require_writable
from stepscope.live.meter import output, running, tasks
from stepscope.live.meter.aggregator import Aggregator, Figures, PauseRecord
from stepscope.live.meter.amounts import measure, refuse_xla
from stepscope.live.meter.jax_steps import JaxSteps
from stepscope.live.meter.options import Options
from stepscope.live.meter.readings import Moment, Readings
from stepscope.live.meter.reporter import Reporter, reporters_for
from stepscope.live.meter.step_flops import GIVEN_FLOPS, next_count
from stepscope.live.meter.step_record import Extras, StepRecord, read_masks, steps_tile
from stepscope.live.meter.timers import GcWatch, RankWaits, RegionTimer
from stepscope.live.watchdog import stacks

if TYPE_CHECKING:
    from stepscope.live.flops.observer import Observer


_IDLE = "idle"
_MOST_UNCOLLECTED = 4096  # steps, where no thread collects them
_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()
_STILL_OPEN = (
    "the last step is still open: write `with meter.step() as step:` once an optimizer step, "
    "and step.add() for each further batch"
)


class Recorder:
    def __init__(self, options: Options) -> None:
        refuse_xla()
        options = options.under_run()
        output.logger_for(options.log)  # which refuses what is no logger
        if options.folder is not None:  # the log warns of a folder of `run` that cannot be written
            require_writable(Path(options.folder), "the meter's log", may_recover=True)
        self._begin_attempt(options)
        self._open()
        _recorders.add(self)

    def _begin_attempt(self, options: Options) -> None:
        self._first_step = first = int(options.first_step)
        log = AttemptLog(options.folders, first, self.position, options.replicas, self.call_back)
        captures = CaptureController(log, self._new_recording)
        self.in_body = False
        self.observer: Observer | None = None  # from the start of a step that is counted
        self.log = log
        self.has_window = options.profile_steps is not None
        self._options, self._captures = options, captures
        self._cupti = LingeringCupti(self.call_back)
        self._aggregator = Aggregator(options, log)
        self._gc = GcWatch(captures)
        self._regions = RegionTimer(self._mark_stream, log.warn)
        self._readings, self._jax = Readings(), JaxSteps(log)
        self._reporters: list[Reporter] = []
        self._report_ns = 0  # before which none of them is due
        self._now = clocks.now
        self._device: Device | None = None
        self._record: StepRecord | None = None  # the step that is running
        self._recent: deque[StepRecord] = deque(maxlen=5)
        self._steps = 0  # whose body has ended; the next to end is number first_step + _steps
        self._chores_at = 0  # the value of _steps from which `_begin_with_chores` is due
        self._count_at = 1  # and from which FLOPs are next counted
        self._thread: int | None = None
        self._closed = self._is_open = self.has_begun = False
        self._pause_depth = 0
        self._is_idle = False
        self._exhausted_at = -1  # the value of _steps when a loader last ran out
        self._pause: tuple[str, Span, object, Moment, int] | None = None
        self._wait_start: int | None = None  # on a clock that stands still during collections
        self._waiter = 0  # its thread: before the first step, that may be one that reads ahead
        self._wait_cpu: int | None = None
        self._wait_mark: Mark | None = None
        self._wait_range: object = None
        if options.profile_steps:
            folder = next(iter(options.folders), Path())  # nsys needs none
            window = CaptureWindow(
                options.profile_steps,
                folder,
                "window",
                options.profile_ranks,
                options.profile_stacks,
                is_asked=not options.run or options.run.steps_given or options.profile_stacks,
            )
            self._captures.ask(window)

    @property
    def is_paused(self) -> bool:
        return self._pause_depth > 0

    @property
    def next_number(self) -> int:
        return self._first_step + self._steps

    def begin_step(self) -> StepRecord:
        if self._is_idle:
            self._wake()
        if self.in_body or self._pause_depth:
            raise UsageError(_STILL_OPEN if self.in_body else "no step can begin in meter.paused()")
        record = self._record
        if record is None or record.body_end:
            record = self._advance()
            record.body_start = record.start
        else:
            record.body_start = self._now()
        self.in_body = True
        self._thread = get_ident()
        if self.observer:
            self.observer.start()
        return record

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
            if self._closed or not self._recent:
                raise UsageError("step.add() belongs inside `with meter.step() as step:`")
            record = self._recent[-1]  # it was ended early, with the profiler's window
        given = _named_amounts(amounts) if amounts else {}
        if tokens is not None:
            given["tokens"] = tokens
        if samples is not None:
            given["samples"] = samples
        if batch is not None:
            try:
                size, arrays = measure(batch)
                record.add_batch(size, given)
                if size.masks or size.positions is not None:
                    read_masks(record, size, arrays, given)
            except Exception as error:  # noqa: BLE001 (a batch may be any object of the script's)
                self.log.warn("batch_unread", f"a batch's size could not be read: {error!r}")
            if callable(self._options.flops):
                given[GIVEN_FLOPS] = self._options.flops(batch)
        for name in given:
            record.add_amount(name, given[name])

    def __enter__(self) -> Self:
        return self

    def end_step(self, failure: object = None, *_: object) -> None:
        record = self._record
        if record is None or not self.in_body:  # closed inside the body
            return
        self.in_body = False
        if observer := self.observer:
            self.observer, tally = None, observer.stop()
            record.more().tally = None if failure else tally
            self._jax.runs_torch |= tally.ran_backward
            if tally.operators and record.excluded != "warmup":
                record.excluded = "counted"
        if self._regions.in_use:
            record.more().regions += self._regions.take()
        if failure:
            record.excluded = "failed"
            self.log.ending.note_failure(sys.exception(), self.next_number)
        if self._device:
            record.more().body_end_mark = self._device.mark()
            self._jax.runs_torch |= self._jax.device is None
        record.metrics["gc_ns"] = self._gc.total_ns  # in case no step follows
        record.body_end = now = self._now()
        self._steps += 1
        if failure:  # a report could raise over the user's exception: the next step makes it
            self.call_back()
            return
        if self._captures.recording and steps_tile(self._recent):
            self._end_window_if_over()  # this may be the loop's last step
        if now >= self._report_ns:
            self._report(now)

    __exit__ = end_step

    def begin_wait(self, starts_step: bool = True) -> None:
        """Waits in a pause or on another thread hold up no step. Nested ones count once."""
        if self._is_idle and self._thread == get_ident():
            self._wake()
        if self._pause_depth or self._wait_start is not None or self._closed:
            return
        thread = get_ident()
        if self._thread != thread and self._thread is not None:
            return
        record, self._waiter = self._record, thread
        if starts_step and (record is None or record.body_end):
            self._advance()
        elif record is None:
            return
        self._aggregator.has_input = True
        if self._captures.recording:
            self._wait_range = self._captures.open_range(markers.INPUT)
        if self._device:
            self._wait_mark = self._device.mark()
        self._wait_cpu = clocks.thread_time() if self._readings.counters else None
        self._wait_start = self._now() - self._gc.total_ns

    def end_wait(self, exhausted: bool = False) -> None:
        """`exhausted` says that the loader had no batch left."""
        start, record = self._wait_start, self._record
        if start is None or self._waiter != get_ident():
            return
        end, self._wait_start = self._now() - self._gc.total_ns, None
        if record and self._wait_cpu is not None:
            record.add_time("input_cpu_ns", clocks.thread_time() - self._wait_cpu)
        if record and self._device and self._wait_mark:
            record.more().waits.append(Span(start, self._wait_mark, end, self._device.mark()))
        elif record:  # as add_time does, for a call costs microseconds with cold caches
            record.metrics["input_ns"] = record.metrics.get("input_ns", 0) + end - start
        if exhausted:
            self._exhausted_at = self._steps
        if self._captures.recording:
            self._captures.close_range(self._wait_range)
            self._wait_range = None
            if exhausted and not self.in_body:
                # No step may follow, so the trace must not show one that lasts until exit.
                self._end_window_if_over()
                self._captures.close_step_range()

    def begin_pause(self, name: str) -> None:
        """Of nested pauses, the outermost gets the time."""
        if self._is_idle:
            self._wake()
        self._pause_depth += 1
        if self._pause_depth == 1:
            if self.observer:
                self.observer.paused = True
            self._regions.set_paused(True)
            handle = self._captures.begin_pause(name)
            span = Span(self._now(), self._mark())
            self._pause = name, span, handle, self._readings.now(), self._gc.total_ns

    def end_pause(self) -> None:
        self._pause_depth = max(0, self._pause_depth - 1)
        if self._pause_depth or self._pause is None:
            return
        (name, span, handle, began, self._gc.total_ns), self._pause = self._pause, None
        span.end, span.end_mark = self._now(), self._mark()
        self._captures.end_pause(handle)
        self._regions.set_paused(False)
        if self.observer:
            self.observer.paused = False
        self._readings.leave_out(began)
        number = self.next_number
        if record := self._record:
            record.more().pauses.append(span)
            number -= bool(record.body_end)
            if self.in_body:
                record.body_start += span.end - span.start
        self._aggregator.on_device.append(PauseRecord(name, number, span))
        self._poll_device()

    @contextmanager
    def paused(self, name: str) -> Iterator[None]:
        self.begin_pause(name)
        try:
            yield
        finally:
            self.end_pause()

    def go_idle(self) -> None:
        """The loop has ended, as with a notebook's cell. The time until the next is a pause."""
        if self._record and not (self.in_body or self._pause_depth or self._closed):
            self._end_window_if_over()
            self.begin_pause(_IDLE)
            self._is_idle = True

    def _wake(self) -> None:
        self._is_idle = False
        self.end_pause()

    def wait_for(self, outputs: object) -> None:
        """The running step ends when these JAX arrays are ready."""
        if self._record and self._device in (None, self._jax.device):
            self._jax.wait_for(outputs, self._record)
            self._device = self._aggregator.flops.device = self._jax.device
            self._chores_at = 0

    def warn(self, topic: str, message: str) -> None:
        self.log.warn(topic, message)
        if self.is_on_training_thread():
            self.log.show_warnings()

    def summary(self) -> Figures:
        may_query = self.is_on_training_thread()
        if may_query and not self.in_body and not self._pause_depth:
            self._end_window_if_over()
        if not self._captures.recording:
            trace_files.wait_for_writers(patience_s=1)  # so that the trace is there to be read
        may_query = may_query and self._is_device_free()
        if may_query:
            self._aggregator.poll_device()
        figures = self._aggregator.summary(self._steps, lambda: self._resolved_last(may_query))
        self.log.flush(start=False)
        if may_query:
            self.log.show_warnings()
            if self._exhausted_at == self._steps:
                self.go_idle()
        return figures

    def close(self) -> None:
        """Writes all that is left, and runs no collective. It waits for the device where it may."""
        if not self._closed:
            end = self.log.ending.line(self.position().step)
            record, last = self._record, self._as_last()
            self._stop(unfinished=self.next_number if record and not record.body_end else None)
            if last:
                self._aggregator.on_device.append(last)
            if self._jax.device or (self.is_on_training_thread() and self._is_device_free()):
                # After an exception the device may be stuck in a collective that will never end.
                self._aggregator.poll_device(wait=end.how == "finished")
                for reporter in self._reporters:
                    reporter.send_sums(wait=end.how == "finished")
            else:
                self._aggregator.give_up_on_device()
            self._aggregator.collect()
            self._jax.close()
            self.log.close(end)
            self.log.show_warnings()
        self._stop_capture()  # if another thread closed the meter, it could not

    def discard(self) -> None:
        """Stops, and takes back the log's lines and the traces."""
        self._stop(unfinished=None, keep=False)
        self._jax.close()
        self.log.close(None)
        for path in self._captures.written:
            path.unlink(missing_ok=True)

    def position(self) -> HeartbeatLine:
        record, pause, steps = self._record, self._pause, self._steps
        phase: Phase = "between" if record or steps else "startup"
        if self._captures.is_busy or pause:
            phase = "paused" if pause else "capture"
        elif self.in_body or self._wait_start is not None:
            phase = "step" if self._wait_start is None else "input"
        begun = steps + bool(record and not record.body_end)
        since = pause[1].start if pause else record.start if record else None
        return HeartbeatLine(
            self.log.id,
            time.time_ns(),
            phase,
            step=self._first_step + begun - 1 if begun else None,
            pause=pause[0] if pause else None,
            since_ns=since and since + clocks.to_wall_clock(),
        )

    def call_back(self) -> None:
        """Has the next step begin with the chores, such as starting a capture."""
        self._chores_at = 0

    def _open(self) -> None:
        self._is_open = True
        self.log.open()
        watchdog.watch(self.log, self._options.hang_after, self._options.run)
        # Unlike atexit, this also runs when a forked trainer ends, and never in a loader's worker.
        self._at_exit = Finalize(None, self.close, exitpriority=-1)

    def _after_fork(self) -> None:
        """The parent's steps, threads and locks are not the child's, which may begin its own."""
        heap.keep_forever(vars(self).copy())  # its steps may hold pinned tensors
        if not self._closed:
            self._gc.stop()
            if self.observer:
                self.observer.paused = True
            self._begin_attempt(replace(self._options, first_step=self.next_number))

    def _begin_first(self) -> None:
        """By now the process group is set up."""
        refuse_xla()
        self.has_begun = True
        if not self._is_open:
            self._open()
        self.log.start()
        self._reporters = reporters_for(self._options, self._aggregator, self.log)
        self._gc.start()
        running.regions, running.recorder = self._regions, self
        running.watch_cells()
        if ranks.has_process_group() and ranks.world_size() != 1:
            with self.log.guarding():
                RankWaits(self._running_record, self._mark_stream).start()
        self._aggregator.listeners.append(self._cupti.add)
        tasks.start(self._options, self.log, self._aggregator, self._captures, self._step_at)

    def _running_record(self) -> StepRecord | None:
        return None if self._pause_depth else self._record

    def _advance(self) -> StepRecord:
        """Ends the running step and starts the next, at one instant unless chores are due."""
        now, last = self._now(), self._record
        mark = self._device.mark() if self._device else None
        if last and self._steps < self._chores_at:
            self._finish(last, now, mark)
            self._record = StepRecord(now, {}, {}, Extras(mark) if mark else None)
            return self._record
        if self._closed:
            self._stop_capture()
            raise UsageError("this meter is closed: make a new Meter")
        self._chores_at = sys.maxsize
        try:
            if last:
                self._jax.check(last)
                self._finish(last, now, mark)
                self._record = None
            return self._begin_with_chores(last, now, mark)
        except BaseException:
            self.call_back()
            raise

    def _begin_with_chores(
        self, last: StepRecord | None, now: int, mark: Mark | None
    ) -> StepRecord:
        if not self.has_begun:
            self._begin_first()
        self._regions.thread = get_ident()
        self.log.loop_place = stacks.loop_place()
        self._report(now)  # other ranks may wait for a report
        self.log.show_warnings()
        if len(self._aggregator.finished) >= _MOST_UNCOLLECTED:
            self._aggregator.collect()
        if not self._jax.device and sys.modules.get("torch"):  # a model may move at any time
            from stepscope.live.devices import cuda

            if (device := cuda.device_in_use(self._device)) is not self._device:
                self._device = self._aggregator.flops.device = device
                mark = None
                self._readings.watch_gpu(getattr(device, "uuid", None))
                if name := os.environ.get("STEPSCOPE_GPU_NAME"):
                    self.log.warn("virtual_gpu", f"the {name} is virtual: no time is a real GPU's")
        number, captures = self.next_number, self._captures
        # No step pays for the profiler's start, or for the meter's own.
        searched = self._steps == 1 and tasks.log_groups(self.log)
        moved = self._is_device_free() and (captures.move_to(number) | self._tear_down_cupti())
        if moved or not self._steps or searched or (self._device and mark is None):
            now, mark, last = self._now(), self._mark(), None
        if last is None:
            self._readings.restart()
            self._gc.total_ns = 0
        if self._steps >= self._count_at and not captures.covers(number):
            self._count_at = next_count(self._steps)
            with self.log.guarding():  # it relies on torch's private names
                if not self._jax.device and self._aggregator.flops.wants_counts():
                    from stepscope.live.flops.observer import Observer

                    self.observer = Observer()
        record = self._record = StepRecord(now, {}, {}, Extras(mark) if mark else None)
        is_warmup = self._steps < self._options.warmup
        record.excluded = "warmup" if is_warmup else captures.exclusion(number)
        due = min(self._count_at, captures.next_step(number) - self._first_step)
        if self._steps + 1 < max(3, self._options.warmup) or self._jax.needs_check(self._steps):
            due = self._steps + 1
        self._chores_at = min(self._chores_at, due)
        return record

    def _tear_down_cupti(self) -> bool:
        """Says whether it took time."""
        lingers, self._cupti.slows_steps = self._cupti.slows_steps, False
        if lingers and self._device and not self._jax.device and self._options.profiler != "nsys":
            from stepscope.live.capture.torch_recording import tear_down_cupti

            with self.log.guarding():
                tear_down_cupti()
        return lingers

    def _finish(self, record: StepRecord, now: int, mark: Mark | None) -> None:
        record.end = now
        record.metrics["gc_ns"], self._gc.total_ns = self._gc.total_ns, 0
        self._readings.take(record, self._steps, self._device)
        if self._regions.in_use:
            record.more().regions += self._regions.take()
        self._recent.append(record)
        if mark or record.extras or self._aggregator.on_device:
            record.more().end_mark = mark
            self._aggregator.on_device.append(record)
            self._poll_device()
        else:
            self._aggregator.finished.append(record)

    def _report(self, now: int) -> None:
        for reporter in self._reporters:
            if reporter.is_due(self._steps, now):
                self._poll_device()
                reporter.report(self._steps, self.next_number, self._is_device_free())
        self._report_ns = min((each.due_ns for each in self._reporters), default=sys.maxsize)

    def _end_window_if_over(self) -> None:
        record = self._record
        is_over = self._captures.ends_before(self.next_number) and self._is_device_free()
        if record and record.body_end and is_over:
            self._jax.check(record)
            self._finish(record, self._now(), self._mark())
            self._record = None
            self._captures.stop()

    def _stop(self, unfinished: int | None, keep: bool = True) -> None:
        if self.observer and self.in_body and self.is_on_training_thread():
            self.observer.stop()
        self._closed, self.in_body, self._record, self.observer = True, False, None, None
        self._pause = None
        self._gc.stop()
        self._readings.watch_gpu(None)
        if running.regions is self._regions:
            running.regions = running.recorder = None
        self._stop_capture(unfinished, keep=keep)
        trace_files.wait_for_writers()
        if self._is_open and not self._captures.recording:
            self._at_exit.cancel()

    def _stop_capture(self, unfinished: int | None = None, *, keep: bool = True) -> None:
        if self.is_on_training_thread() and self._is_device_free():  # or else at exit
            self._captures.stop(unfinished, keep=keep)

    def _as_last(self) -> StepRecord | None:
        record = self._record
        if record is None or not record.body_end or record.end:
            return None
        last = record.as_last(list(self._recent))
        if self._jax.runs_ahead and last.excluded != "failed":
            last.excluded = "unsynced"
        return last

    def _resolved_last(self, may_query: bool) -> StepRecord | None:
        last = self._as_last()
        if last is None or (self._device and not may_query):
            return None
        if self._device and self._device.name:
            last.metrics["peak_memory_bytes"] = self._device.memory().peak_bytes
        return last.resolved() if last.ready(False) else None

    def is_on_training_thread(self) -> bool:
        """True on the thread that trains, and on any once that thread has ended."""
        others = (
            each.ident for each in threading.enumerate() if each != threading.current_thread()
        )
        return self._thread is None or self._thread not in others

    def _step_at(self, wall_ns: int) -> int | None:
        """Returns the step that was running at a recent instant."""
        record, now = self._record, self.position()
        if record and record.start <= wall_ns - clocks.to_wall_clock():
            return now.step
        return self._aggregator.step_at(wall_ns)

    def _new_recording(self, window: CaptureWindow) -> Recording:
        if self._options.profiler == "nsys":
            if window.reason != "window":
                raise StepscopeError("the job runs under nsys, which records one window")
            return NsysRecording()
        budget = budget_bytes(is_asked=window.is_asked)
        if self._jax.is_in_use():  # whose tracer of Python calls nothing can stop within a step
            has_stacks = window.stacks and window.is_asked
            return JaxRecording(window.folder, stacks=has_stacks, budget=budget)
        if not sys.modules.get("torch"):
            raise StepscopeError("the job runs neither torch nor JAX, so it has no profiler")
        from stepscope.live.capture.torch_recording import TorchRecording

        give_way, run = self._captures.give_way, self._options.run
        memory = bool(run and run.memory_stacks and window.is_asked)
        return TorchRecording(
            window.folder,
            budget=budget,
            stacks=window.stacks,
            sampled=not window.is_asked,
            shapes=True,
            memory=memory,
            layers=run is not None,
            on_rival=give_way,
        )

    def _poll_device(self) -> None:
        if self._is_device_free():
            self._aggregator.poll_device()

    def _is_device_free(self) -> bool:
        """Any query or wait would invalidate a CUDA graph that is being captured."""
        return self._device is None or self._device.can_be_queried()

    def _mark(self) -> Mark | None:
        return self._device.mark() if self._device else None

    def _mark_stream(self) -> Mark | None:
        return self._device.mark_stream() if self._device else None


def _named_amounts(amounts: Mapping[str, Any]) -> dict[str, Any]:
    for name in amounts:
        if not isinstance(name, str) or name in (GIVEN_FLOPS, "hardware_flops"):
            raise UsageError(f"amounts cannot have the name {name!r}")
    return {name: value for name, value in amounts.items() if value is not None}


def _after_fork() -> None:
    running.regions = running.recorder = None
    for recorder in list(_recorders):
        recorder._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
