"""The memory events of a profiler's capture, as a history, with where each of them happened."""

import re

import numpy as np
import polars as pl
from msgspec.structs import replace

from stepscope.analysis.rank.memory.fixes import find_fixes
from stepscope.analysis.rank.memory.history import (
    History,
    Origin,
    Phase,
    classify,
    next_at_address,
    next_where,
)
from stepscope.analysis.rank.memory.stacks import LOSS
from stepscope.analysis.rank.memory.usage import (
    MemoryUsage,
    Moment,
    batch_bytes,
    find_growth,
    moment_at,
    thinned_curve,
)
from stepscope.common.records.snapshot_notes import ModelPart
from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind, take
from stepscope.trace.derived.attribution import BACKWARD
from stepscope.trace.derived.steps import Steps
from stepscope.trace.intervals import NEVER, Ints, Mask
from stepscope.trace.nesting import innermost, innermost_of, outermost
from stepscope.trace.rank_trace import RankTrace

_BYTES = pl.col("bytes")
_ALLOCATES = (_BYTES > 0).fill_null(False)  # XLA's releases have no size

_LIBRARY_OPERATOR = re.compile(r"^(?!(torch::)?autograd::)\w+::")
_BARE_ALLOCATION = re.compile(r"^aten::(new_)?empty")
_OPTIMIZER = re.compile(r"^Optimizer\.step#")
_GATHERS = re.compile(r"^FSDP::all_gather|^FullyShardedDataParallel\._pre_")
_REDUCES = re.compile(r"^FSDP::post_backward_reduce|^FullyShardedDataParallel\._post_backward")
_PARTS: tuple[ModelPart | None, ...] = (None, "parameters", "gradients")


def of_trace(trace: RankTrace) -> MemoryUsage | None:
    if trace.memory.is_empty():
        return None
    on_device = bool(trace.memory["on_device"].any())
    events = trace.memory.filter(pl.col("on_device") == on_device, _BYTES.ne_missing(0))
    has_addresses = not events["address"].has_nulls()
    # torch's CPU total misses what came before the capture, and keeps what earlier ones left.
    has_totals = on_device and not events["allocated"].has_nulls()
    if (events := followed(events, has_totals)).is_empty():
        return None
    history = _history(trace, events)
    # Without a backward pass, lifetimes do not tell activations from anything else.
    trains = (history.phases == Phase.BACKWARD).any()
    kinds = classify(history) if trains else np.zeros_like(history.sizes)
    peak = int(history.allocated.argmax())
    moment = moment_at(history, kinds, peak, find_fixes(history, kinds, peak))
    reserved = events["reserved"].replace(0, None)  # allocators with no cache write 0
    return MemoryUsage(
        source=trace.identity.source,
        recorded_in="trace",
        rank=trace.identity.rank,
        device_index=trace.identity.device_index if on_device else None,
        on_device=on_device,
        trains_here=on_device or not (len(trace.device) or trace.device_lost),
        is_lower_bound=not has_totals,
        has_addresses=has_addresses,
        numbered=True,
        device_memory=trace.identity.device_memory_bytes if on_device else None,
        peak=_dated(moment, events["time"][peak], trace.steps),
        peak_reserved=int(ints(events, "reserved", 0).max()) or None,
        batch_bytes=batch_bytes(history, kinds),
        growth=find_growth(history, kinds) if _shows_growth(trace) else None,
        curve=thinned_curve(ints(events, "time"), history.allocated, reserved),
    )


def followed(events: pl.DataFrame, has_totals: bool) -> pl.DataFrame:
    """In order of time, each with an address and the level after it."""
    # Events of one microsecond are told apart only by their order in the file.
    events = events.sort("time", maintain_order=True)
    if events["address"].has_nulls():  # a release is taken to be of the newest block of its size
        depth = _BYTES.sign().cum_sum().over(_BYTES.abs()) + ~_ALLOCATES
        events = events.with_columns(depth=depth).with_columns(
            address=pl.struct(_BYTES.abs(), "depth").rank("dense").cast(pl.Int64)
        )
    if has_totals:
        return events
    events = events.filter(_ALLOCATES | _ALLOCATES.shift(1, fill_value=False).over("address"))
    return events.with_columns(
        allocated=_BYTES.fill_null(0).cum_sum(), reserved=pl.lit(None, pl.Int64)
    )


def _history(trace: RankTrace, events: pl.DataFrame) -> History:
    origins, origin = _find_origins(trace, events)
    sizes = ints(events, "bytes", 0)
    born = np.flatnonzero(sizes > 0)
    return History(
        allocated=ints(events, "allocated"),
        phases=np.array([each.phase for each in origins])[origin],
        born=born,
        freed=next_at_address(ints(events, "address"))[born],
        sizes=sizes[born],
        origin=origin[born],
        origins=origins,
        step_ends=np.searchsorted(ints(events, "time"), ints(trace.steps.table, "closes")),
    )


def _dated(moment: Moment, time: int, steps: Steps) -> Moment:
    around = steps.table.filter(pl.col("opens") <= time, pl.col("closes") > time)
    if steps.marker is None or around.is_empty():
        return replace(moment, time_ns=time)
    # The reported step is the device's, which may begin after the host has made the allocation.
    step, start = around.select("step", "start").row(0)
    into = time - start if time >= start else None
    return replace(moment, time_ns=time, step=step, time_in_step_ns=into)


def _shows_growth(trace: RankTrace) -> bool:
    # XLA's host queues many steps ahead, and their buffers would pass for a leak.
    return trace.marks.is_empty() and not trace.cut_short and trace.steps.function is None


def _find_origins(trace: RankTrace, events: pl.DataFrame) -> tuple[list[Origin], Ints]:
    """The distinct origins, and each event's place among them."""
    host = trace.host
    if host.is_empty():
        return [Origin(Phase.OTHER)], np.zeros(len(events), np.int64)
    parents, times = ints(host, "parent"), ints(events, "time")
    rows = _running(host, ints(events, "thread"), times)

    def around(chosen: Mask) -> Ints:
        return innermost_of(rows, parents, chosen)

    labels = trace.attribution.host
    in_backward = follow(labels.phase, rows) >= BACKWARD
    # An optimizer that is given a closure runs the forward and backward passes first.
    next_backward = np.append(times, NEVER)[next_where(in_backward, np.arange(len(times)))]
    step = around(named(host, _OPTIMIZER))
    in_optimizer = (step >= 0) & (follow(ints(host, "end"), step) < next_backward)
    is_own = of_kind(host, "python") & named(host, vocabulary.USER_FRAME)
    operators = take(host["name"], follow(_named_operators(host), rows)).cast(pl.String)
    phases = np.where(in_optimizer, Phase.OPTIMIZER, Phase.FORWARD)
    each = pl.select(
        phase=np.where(in_backward, Phase.BACKWARD, phases),
        frame=take(host["name"], around(is_own)).cast(pl.String),
        operator=operators.str.replace(vocabulary.BACKWARD_NODE.pattern, ""),
        region=take(pl.Series(labels.tree.paths(), dtype=pl.String), follow(labels.region, rows)),
        part=np.select([around(named(host, p)) >= 0 for p in (_GATHERS, _REDUCES)], [1, 2]),
    )
    distinct = each.unique(maintain_order=True)
    numbered = each.join(
        distinct.with_row_index(), on=each.columns, nulls_equal=True, maintain_order="left"
    )
    return [_origin(*row) for row in distinct.iter_rows()], ints(numbered, "index")


def _origin(
    phase: int, frame: str | None, operator: str | None, region: str | None, part: int
) -> Origin:
    # The profiler gives a function's first line, not the line that is running.
    line = frame and re.sub(r"^(?:.*[/\\])?(.*?)(?:\(\d+\))?: (.*)", r"\1 (\2)", frame)
    return Origin(
        Phase(phase),
        line,
        operator,
        region,
        _PARTS[part],
        path=region or "",
        in_loss=phase == Phase.FORWARD and bool(LOSS.search(operator or "")),
        in_foreach=phase == Phase.OPTIMIZER and (operator or "").startswith("aten::_foreach_"),
    )


def _named_operators(host: pl.DataFrame) -> Ints:
    """The call that the program made: aten::linear, not the aten::empty deep inside it."""
    parents, is_operator = ints(host, "parent"), of_kind(host, "operator")
    is_telling = is_operator & ~named(host, _BARE_ALLOCATION)
    found = outermost(parents, is_telling & named(host, _LIBRARY_OPERATOR))
    for fallback in (is_telling, is_operator):
        found = np.where(found >= 0, found, innermost(parents, fallback))
    return found


def _running(host: pl.DataFrame, threads: Ints, times: Ints) -> Ints:
    """The innermost host event of each thread at each time."""
    host_threads, starts, ends = (ints(host, column) for column in ("thread", "start", "end"))
    found = np.full(len(times), -1)
    for thread in np.unique(threads):
        first, stop = np.searchsorted(host_threads, [thread, thread + 1])
        opened = np.searchsorted(starts[first:stop], times[threads == thread], side="right")
        found[threads == thread] = np.where(opened > 0, first + opened - 1, -1)
    parents, rows = ints(host, "parent"), np.arange(len(times))
    while len(rows := rows[(found[rows] >= 0) & (ends[found[rows]] < times[rows])]):
        found[rows] = parents[found[rows]]
    return found
