"""What is noted about a step while it runs, and how finished steps become the log's columns."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from statistics import median
from typing import Any, TypeVar

import msgspec
import numpy as np

from stepscope.common.metrics import METRICS
from stepscope.common.records.meter_log import Exclusion, StepsLine
from stepscope.live.devices import clocks
from stepscope.live.devices.clocks import Mark, Span
from stepscope.live.flops.estimate import Tally
from stepscope.live.meter.amounts import BatchSize, Extent, LateValue, checked

Value = TypeVar("Value")
_TILING_GAP = 0.02


@dataclass(slots=True)
class Extras:
    """What most steps on a CPU do without."""

    start_mark: Mark | None = None
    body_end_mark: Mark | None = None
    end_mark: Mark | None = None
    waits: list[Span] = field(default_factory=list)  # on a device only
    rank_waits: list[Span] = field(default_factory=list)  # on a device only
    pauses: list[Span] = field(default_factory=list)
    regions: list[tuple[str, Span]] = field(default_factory=list)
    late: list[tuple[str, LateValue]] = field(default_factory=list)
    tally: Tally | None = None
    awaited: bool = False  # it said which JAX arrays end it


class StepRecord(msgspec.Struct, gc=False):
    """A Struct is made in a fraction of a dataclass's time, and brings on no collection."""

    start: int
    amounts: dict[str, float]
    metrics: dict[str, Any]  # by the columns of `METRICS`
    extras: Extras | None = None
    body_start: int = 0
    body_end: int = 0  # 0 until the body has ended
    end: int = 0
    extents: tuple[Extent, ...] = ()
    updates: int = 0  # of weights, where hooks count them: a GAN's maker may skip most steps
    excluded: Exclusion | None = None
    # What `resolved` makes of the extras:
    regions: dict[str, int] | None = None
    tally: Tally | None = None

    def more(self) -> Extras:
        if self.extras is None:
            self.extras = Extras()
        return self.extras

    def add_time(self, column: str, ns: int) -> None:
        self.metrics[column] = self.metrics.get(column, 0) + ns

    def add_batch(self, size: BatchSize, given: Collection[str]) -> None:
        found = size.amounts
        if size.extent:
            self.extents += (size.extent,)
        if not self.amounts and not given:
            self.amounts = found.copy()
            return
        for name in found:
            if name not in given:
                self.amounts[name] = self.amounts.get(name, 0) + found[name]

    def add_amount(self, name: str, value: object) -> None:
        amount = checked(name, value)
        if isinstance(amount, LateValue):
            self.more().late.append((name, amount))
        else:
            self.amounts[name] = self.amounts.get(name, 0) + amount

    def add_rank_wait(self, span: Span) -> None:
        if span.marks():
            self.more().rank_waits.append(span)
        else:
            self.add_time("waited_ns", span.time_ns())

    def as_last(self, earlier: Sequence["StepRecord"]) -> "StepRecord":
        """A copy of this step as it counts if no other follows: it ends with its body."""
        last = msgspec.structs.replace(
            self, end=self.body_end, amounts=self.amounts.copy(), metrics=self.metrics.copy()
        )
        if self.extras:
            last.extras = replace(self.extras, end_mark=self.extras.body_end_mark)
        if earlier and not steps_tile(earlier) and last.excluded != "failed":
            last.excluded = "cut"
        return last

    def share_after_body(self) -> float:
        pauses = self.extras.pauses if self.extras else []
        after = sum(each.end - each.start for each in pauses if each.start >= self.body_end)
        whole = self.end - self.start - sum(each.end - each.start for each in pauses)
        return (self.end - self.body_end - after) / max(1, whole)

    def ready(self, wait: bool) -> bool:
        """Whether the device has got far enough for everything here to be read."""
        extras = self.extras
        if extras is None:
            return True
        spans = [self._whole(extras), *extras.waits, *extras.rank_waits, *self._pauses(extras)]
        spans += [span for _, span in extras.regions]
        late = [value for _, value in extras.late] + (extras.tally.late if extras.tally else [])
        return all(each.ready(wait) for each in spans) and all(each.ready(wait) for each in late)

    def resolved(self) -> "StepRecord":
        """A step that is `ready`, as plain numbers that any thread may read.

        It ends its own length after its start: the device's time, without pauses.
        """
        extras = self.extras
        if extras is None:
            return self
        paused = sum(pause.time_ns() for pause in self._pauses(extras))
        amounts, regions = self.amounts.copy(), dict[str, int]()
        for name, late in extras.late:
            if isfinite(value := late.read()[0]):
                amounts[name] = amounts.get(name, 0) + value
        for name, span in extras.regions:
            regions[name] = regions.get(name, 0) + span.time_ns()
        plain = msgspec.structs.replace(
            self,
            end=self.start + max(0, self._whole(extras).time_ns() - paused),
            metrics=self.metrics.copy(),
            amounts=amounts,
            regions=regions or None,
            tally=extras.tally,
            extras=None,
        )
        for span in extras.waits:
            plain.add_time("input_ns", _idle_ns(span))
        for span in extras.rank_waits:
            plain.add_time("waited_ns", span.time_ns())
        return plain

    def _whole(self, extras: Extras) -> Span:
        return Span(self.start, extras.start_mark, self.end, extras.end_mark)

    def _pauses(self, extras: Extras) -> list[Span]:
        return [pause for pause in extras.pauses if pause.start < self.end]


def steps_tile(records: Sequence[StepRecord]) -> bool:
    """Whether next to no time passed between a body's end and the next step's start."""
    return bool(records) and median(each.share_after_body() for each in records) < _TILING_GAP


def as_columns(attempt: str, records: list[StepRecord], first: int, has_input: bool) -> StepsLine:
    """Returns the columns of resolved steps, without their FLOPs."""
    to_wall_clock = clocks.to_wall_clock()
    regions = [each.regions for each in records]
    line = StepsLine(
        attempt,
        first,
        start_ns=[each.start + to_wall_clock for each in records],
        time_ns=[each.end - each.start for each in records],
        excluded=_if_any([each.excluded for each in records]),
        amounts=_by_name([each.amounts for each in records]),
        regions=_by_name([each or {} for each in regions]) if any(regions) else None,
    )
    for each in records:
        each.metrics["body_ns"] = each.body_end - each.body_start
        if watts := each.metrics.get("gpu_watts"):  # only now is the step's time the device's
            each.metrics["gpu_energy_j"] = watts * (each.end - each.start) / 1e9
    measured = set[str]().union(
        *(each.metrics for each in records), ["input_ns"] if has_input else []
    )
    for metric in (each for each in METRICS if each.column in measured):
        column = [each.metrics.get(metric.column, metric.absent) for each in records]
        setattr(line, metric.column, column)
    return line


def _by_name(rows: Sequence[Mapping[str, Value]]) -> dict[str, list[Value | None]]:
    return {name: [row.get(name) for row in rows] for name in sorted(set[str]().union(*rows))}


def _if_any(column: list[Value]) -> list[Value] | None:
    return column if any(column) else None


def _idle_ns(wait: Span) -> int:
    """The device passes the first mark when its work runs out, the second when the host is back.

    Copies that the loader queued lie between them too, so the host's own wait is the limit.
    """
    return min(wait.time_ns(), wait.end - wait.start)


def read_masks(
    record: StepRecord, size: BatchSize, arrays: list[Any], given: Collection[str]
) -> None:
    """Takes the padding out of the tokens just added, and counts each sequence of packed rows."""
    if size.masks and "tokens" not in given:
        masks = [_readable(arrays[at]) for at in size.masks]
        if all(mask is not None for mask in masks):
            record.amounts["tokens"] -= size.amounts["tokens"]
            record.add_time("token_slots", int(size.amounts["tokens"]))
            for mask in masks:
                _count(record, "tokens", mask)
                if isinstance(mask, np.ndarray) and mask.ndim == 2:
                    unused = mask.shape[1] - int(np.count_nonzero(mask.any(axis=0)))
                    record.add_time("overhang_slots", unused * len(mask))
    elif size.positions is not None and "samples" not in given:
        positions = _readable(arrays[size.positions])
        if positions is not None:
            # A sequence begins where the positions fall. Padding, which repeats one, adds a fall
            # but no rise after it.
            falls = positions[..., 1:-1] < positions[..., :-2]
            record.amounts.setdefault("samples", 1)
            _count(record, "samples", falls & (positions[..., 2:] > positions[..., 1:-1]))


def _readable(array: Any) -> Any:
    """Returns a NumPy view or a CUDA tensor. Any other kind may wait, or talk to other ranks."""
    if isinstance(array, np.ndarray):
        return array
    if type(array) is not getattr(sys.modules.get("torch"), "Tensor", None):
        return None
    if array.is_cpu:
        return array.numpy()
    from stepscope.live.devices import cuda

    return array if array.is_cuda and not cuda.is_capturing_graph() else None


def _count(record: StepRecord, amount: str, array: Any) -> None:
    if isinstance(array, np.ndarray):
        record.amounts[amount] += int(np.count_nonzero(array))
    else:
        record.more().late.append((amount, LateValue(array.bool().sum())))
