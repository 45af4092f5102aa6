"""Hands a meter's figures to a logger every so many steps, on the training thread."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any

import msgspec

from stepscope.live import stderr
from stepscope.live.devices import clocks
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.meter import output
from stepscope.live.meter.aggregator import Aggregator
from stepscope.live.meter.amounts import LateValue
from stepscope.live.meter.options import Options
from stepscope.live.meter.output import Known, ScriptsTracker

_MESSAGE_BYTES = 2048  # all ranks must send as much, though they may name different amounts
_MEANS = ("mfu", "hfu")
_SECOND = 10**9
_TRACKED_EVERY = 10  # steps


class Reporter:
    """A report is due after `every` steps, and then waits for the next of `gaps_s` to pass."""

    def __init__(
        self,
        aggregator: Aggregator,
        log: AttemptLog,
        logger: output.Logger | None,
        every: int,
        gaps_s: Iterator[int],
        group: Callable[[], Any] = lambda: None,
        first: int = 0,
    ) -> None:
        self._aggregator, self._log, self._logger = aggregator, log, logger
        self._every, self._gaps_s, self._group = every, gaps_s, group
        self._interval = aggregator.new_interval()
        self._sums: deque[tuple[GroupSums, int]] = deque()  # each with its report's step
        self._due_steps, self.due_ns = first or every, clocks.now() + next(gaps_s) * _SECOND

    def is_due(self, steps: int, now: int) -> bool:
        return (steps >= self._due_steps and now >= self.due_ns) or bool(self._sums)

    def report(self, steps: int, number: int, is_device_free: bool) -> None:
        """Reports on the steps since the last time. `number` is that of the next step."""
        if steps >= self._due_steps:
            self._due_steps = steps + self._every - steps % self._every
            self.due_ns = clocks.now() + next(self._gaps_s) * _SECOND
            figures = self._aggregator.take(self._interval, steps)
            if not (group := self._group()):
                self._send(figures, number)
            elif is_device_free:  # or else each replay of a graph would repeat the collective
                self._sums.append((GroupSums(figures, group), number))
        if is_device_free:
            self.send_sums(wait=False)

    def send_sums(self, wait: bool) -> None:
        while self._sums and self._sums[0][0].members.ready(wait):
            sums, number = self._sums.popleft()
            self._send(sums.read(), number)

    def _send(self, figures: Known, number: int) -> None:
        try:
            if self._logger:
                self._logger(figures, number)
        except OSError as error:
            self._log.warn("log_failed", f"log= could not record the figures: {error}")
        self._log.show_warnings()


def reporters_for(options: Options, aggregator: Aggregator, log: AttemptLog) -> list[Reporter]:
    """Call at the first step, when the rank is known. Only rank 0 prints."""
    reporter, reporters = partial(Reporter, aggregator, log), []
    logger = None if options.log is None and log.rank else output.logger_for(options.log)
    if logger or options.sum_over not in (None, False):
        # Short steps would flood the terminal with the default line.
        is_plain = options.log is None and options.sum_over is None
        is_default = is_plain and options.log_every == Options.log_every
        gaps_s = chain([0], repeat(1 if is_default and options.folders else 0))
        reporters.append(reporter(logger, options.log_every, gaps_s, options.group))
    if options.run and options.run.progress and options.log is not None and not log.rank:
        gaps_s = chain([1, 4, 16], repeat(60))
        steps = options.warmup + 3  # by then one is timed, though some have their FLOPs counted
        reporters.append(reporter(_print_progress, 1, gaps_s, first=steps))
    if options.run and options.run.log and not log.rank:
        tracker, gaps_s = ScriptsTracker(options.run.log, log), chain([0], repeat(1))
        reporters.append(reporter(tracker, _TRACKED_EVERY, gaps_s))
    return reporters


def _print_progress(figures: Known, number: int) -> None:
    if "step_time_ms" in figures:
        stderr.say(f"stepscope: {output.format_line(figures, number)}")


class GroupSums:
    """Starts one all-gather, so every member must make one. On a GPU it ends some steps later."""

    def __init__(self, figures: Known, group: Any) -> None:
        import torch
        import torch.distributed as dist

        from stepscope.live.devices import cuda

        self._figures = {key: figures[key] for key in figures if not _is_summed(key)}
        shared = {key: figures[key] for key in figures if _is_summed(key)}
        while len(message := msgspec.json.encode(shared)) > _MESSAGE_BYTES:
            shared.popitem()
        own = torch.frombuffer(bytearray(message.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        if "cpu" not in dist.get_backend_config(group):
            with cuda.as_current():
                own = own.pin_memory().to(
                    torch.accelerator.current_accelerator(), non_blocking=True
                )
        members = own.new_empty(group.size(), _MESSAGE_BYTES)
        dist.all_gather(list(members), own, group=group)
        self.members = LateValue(members)

    def read(self) -> Known:
        """Rates become the group's sums, and MFU and HFU its means."""
        values = defaultdict(list)
        for message in self.members.array():
            for key, value in msgspec.json.decode(message.tobytes()).items():
                values[key].append(value)
        return self._figures | {
            key: sum(each) / (len(each) if key in _MEANS else 1) for key, each in values.items()
        }


def _is_summed(key: str) -> bool:
    return key.endswith("_per_s") or key in _MEANS
