"""Replays a CUDA memory snapshot, whose blocks describe the end, from its first event."""

import dataclasses
from typing import get_args

import numpy as np
import polars as pl
from msgspec.structs import replace

from stepscope.analysis.rank.memory.fixes import find_fixes
from stepscope.analysis.rank.memory.history import (
    ACTIVATIONS,
    GRADIENTS,
    KINDS,
    UNKNOWN,
    History,
    Origin,
    Phase,
    classify,
    next_at_address,
)
from stepscope.analysis.rank.memory.stacks import origins_of
from stepscope.analysis.rank.memory.usage import (
    CURVE,
    EARLIER,
    AllocatorState,
    FailedAllocation,
    Growth,
    MemoryUsage,
    Moment,
    batch_bytes,
    find_growth,
    moment_at,
    thinned_curve,
)
from stepscope.common.errors import Notice
from stepscope.common.records.snapshot_notes import ModelPart
from stepscope.common.text import plural
from stepscope.trace.columns import ints
from stepscope.trace.intervals import NEVER, Ints
from stepscope.trace.snapshot_schema import Snapshot

_NO_STACK, _EARLIER = -2, -1  # the last two of a history's origins
_FEWEST_RISES = 3
_LONGEST_CYCLE = 4  # optimizers that take turns in one step
_ACTION, _BYTES = pl.col("action"), pl.col("bytes")


def of_snapshot(snapshot: Snapshot) -> tuple[MemoryUsage, list[Notice]]:
    state = _state(snapshot.blocks)
    events = _with_levels(snapshot, state.reserved_bytes)
    history, known, notices = _history(snapshot, events)
    kinds = classify(history, known)
    times = ints(events, "time")

    def moment(event: int) -> Moment:
        assumed = _assumed(history, kinds) if known.any() else (history, kinds)
        fixes = find_fixes(*assumed, event, replicas=snapshot.replicas, trains=snapshot.trains)
        found = moment_at(history, kinds, event, fixes)
        return _dated(found, event, times, history.step_ends, snapshot.has_history)

    failure, has_stack = None, history.of_origins("line") | history.of_origins("region")
    if history.failed is not None:
        has_stack[history.failed] = False
        event = int(history.born[history.failed])
        failure = _failure(snapshot, events, history, state, moment(event))
    curve = pl.DataFrame(schema=CURVE)
    if snapshot.has_history and times.min() >= 0:
        curve = thinned_curve(times - times[0], history.allocated, events["reserved"])
    usage = MemoryUsage(
        source=snapshot.source,
        recorded_in="snapshot",
        rank=snapshot.rank,
        device_index=snapshot.device_index,
        is_lower_bound=not snapshot.has_history,
        has_stacks=bool(has_stack.any()),
        numbered=False,
        device_memory=snapshot.device_memory_bytes,
        peak=moment(_last_peak(history)),
        peak_reserved=int(ints(events, "reserved").max()),
        batch_bytes=batch_bytes(history, kinds),
        growth=_growth(history, kinds, ints(events, "reserved")),
        curve=curve,
        state=state,
        failure=failure,
    )
    return usage, notices


def _growth(history: History, kinds: Ints, reserved: Ints) -> Growth | None:
    """Reserved memory can grow by itself, as when each step asks for blocks of a new size."""
    growth = find_growth(history, kinds)
    rises = np.diff(reserved[history.step_ends[1:] - 1])
    if growth and not growth.per_step and len(rises) >= _FEWEST_RISES and rises.min() > 0:
        return Growth(int(rises.mean()), len(rises), [], of_reserved=True)
    return growth


def _last_peak(history: History) -> int:
    """Steps repeat their peak, and the first may hold blocks from before the history."""
    peaks = np.flatnonzero(history.allocated == history.allocated.max())
    return int(peaks[np.diff(peaks, prepend=-2) > 1][-1])


def _assumed(history: History, kinds: Ints) -> tuple[History, Ints]:
    """What a failure finds beside the model's own tensors is taken to be the step's work."""
    if history.failed is None or len(history.allocated) > 2:
        return history, kinds
    rest, origin = kinds == UNKNOWN, history.origin[history.failed]
    if history.origins[origin].phase != Phase.OPTIMIZER:
        return history, np.where(rest, ACTIVATIONS, kinds)
    rest &= np.isin(history.sizes, history.sizes[kinds == GRADIENTS])
    alike = dataclasses.replace(history, origin=np.where(rest, origin, history.origin))
    return alike, np.where(rest, kinds[history.failed], kinds)


def _state(blocks: pl.DataFrame) -> AllocatorState:
    """Free memory is stranded if the allocator cannot give it back to the device on a retry."""
    size, page, is_free = pl.col("size"), pl.col("page"), pl.col("requested").is_null()
    start = pl.col("address") - pl.col("address").min().over("segment")
    whole_pages = ((start + size) // page - (start + page - 1) // page).clip(0) * page
    returnable = pl.when(is_free.all().over("segment")).then(size).otherwise(whole_pages)
    is_shared = is_free & pl.col("pool").is_null()
    busiest = pl.col("stream").sort_by((size * ~is_free).sum().over("stream")).last()
    sums = blocks.select(
        reserved_bytes=size.sum(),
        in_use_bytes=size.filter(~is_free).sum(),
        cached_bytes=returnable.filter(is_shared).sum(),
        stranded_bytes=(size - returnable.fill_null(0)).filter(is_shared).sum(),
        private_pool_bytes=size.filter(is_free & ~is_shared).sum(),
        other_streams_bytes=size.filter(is_shared & (pl.col("stream") != busiest)).sum(),
    )
    return AllocatorState(**sums.row(0, named=True))


def _with_levels(snapshot: Snapshot, reserved: int) -> pl.DataFrame:
    """A row for the start, then the allocations, the releases and the last failure."""
    events = snapshot.events.with_row_index("number")
    if not snapshot.has_history:
        events = events.filter(_ACTION == "fail")
    change = _BYTES * ((_ACTION == "reserve").cast(pl.Int64) - (_ACTION == "release"))
    return (
        pl.concat([events.clear(1), events])
        .with_columns(
            pl.col("time").fill_null(strategy="backward"),
            reserved=reserved - change.sum() + change.fill_null(0).cum_sum(),
        )
        .filter(
            _ACTION.is_null()
            | _ACTION.is_in(["allocate", "free"])
            | ((_ACTION == "fail") & _ACTION.is_last_distinct())
        )
    )


def _history(snapshot: Snapshot, events: pl.DataFrame) -> tuple[History, Ints, list[Notice]]:
    """Builds the history, with each block's kind where the training process told it."""
    count, addresses, sizes = len(events), ints(events, "address"), ints(events, "bytes", 0)
    allocates, frees, fails = (
        events["action"].eq_missing(action).to_numpy() for action in ("allocate", "free", "fail")
    )
    following = np.where(fails, np.arange(count) + 1, next_at_address(addresses))
    recorded = np.flatnonzero(allocates | fails)
    gone = np.setdiff1d(np.flatnonzero(frees), following[allocates], assume_unique=True)
    at_end = snapshot.blocks.drop_nulls("requested")
    lasting = addresses[allocates & (following == count)]
    older = at_end.filter(~np.isin(ints(at_end, "address"), lasting))

    origins = origins_of(snapshot.stacks)
    origins += [Origin(), Origin(operator=EARLIER if snapshot.has_history else None)]
    stacks = ints(events, "stack", _NO_STACK)
    phases = np.array([origin.phase for origin in origins])[stacks]
    # A release has its block's stack or none, so it takes the phase of the latest allocation.
    latest = np.maximum.accumulate(np.where(allocates | fails, np.arange(count), 0))
    freed = np.r_[np.full(len(older), count), gone, following[recorded]]
    origin = np.r_[ints(older, "stack", _EARLIER), np.full(len(gone), _EARLIER), stacks[recorded]]
    block_sizes = np.r_[ints(older, "requested"), sizes[gone], sizes[recorded]]
    start = block_sizes[: len(older) + len(gone)].sum()
    dropped = freed.copy()
    since = np.searchsorted(ints(events, "number"), ints(events, "dropped", NEVER)[recorded])
    dropped[len(freed) - len(recorded) :] = np.minimum(following[recorded], since)
    history = History(
        dropped=dropped if (dropped < freed).any() else None,
        allocated=start + np.cumsum(sizes * allocates - sizes * frees),
        phases=phases[latest],
        born=np.r_[np.full(len(older) + len(gone), -1), recorded],
        freed=freed,
        sizes=block_sizes,
        origin=origin % len(origins),
        origins=origins,
        step_ends=_step_ends(snapshot, events, phases, stacks, recorded),
        failed=len(freed) - len(recorded) + int(fails[recorded].argmax()) if fails.any() else None,
    )
    known = np.zeros(len(freed), np.int64)
    places = np.r_[ints(older, "address"), addresses[gone], addresses[recorded]][freed == count]
    known[freed == count] = [
        KINDS.index(snapshot.model_parts.get(address, "unknown")) for address in places.tolist()
    ]
    notices = []
    if stale := np.count_nonzero(~np.isin(lasting, ints(at_end, "address"))):
        message = (
            f"the history lacks the release of {plural(int(stale), 'block')}, so the peak may be "
            "too high; take the snapshot before the recording stops, and skip no actions"
        )
        notices.append(Notice("memory_history_incomplete", snapshot.source, int(stale), message))
    return history, known, notices


def _step_ends(
    snapshot: Snapshot, events: pl.DataFrame, phases: Ints, stacks: Ints, allocations: Ints
) -> Ints:
    """Finds steps by the optimizer's ranges, or else by its allocations or the backward pass."""
    times, order = ints(events, "time"), phases[allocations]
    within = [time for time in snapshot.optimizer_ends if time > times[0] >= 0]
    ends = np.searchsorted(times, within, "right")
    if not len(ends):
        last = Phase.OPTIMIZER if (order == Phase.OPTIMIZER).any() else Phase.BACKWARD
        ends = allocations[1:][(order[:-1] == last) & (order[1:] != last)]
    # Optimizers that step one after the other, or one inside the other, end one step.
    if len(backward := allocations[order == Phase.BACKWARD]):
        passes = np.searchsorted(backward, ends)
        ends = ends[np.diff(passes, append=-1) != 0]
    ends = np.unique(ends)
    # Those that take turns, as a GAN's do, are told by the code that allocates next.
    following = np.searchsorted(allocations, ends)
    then = stacks[allocations[following[following < len(allocations)]]]
    for cycle in range(1, min(_LONGEST_CYCLE, len(then) // 2) + 1):
        if (then[cycle:] == then[:-cycle]).all():
            return ends[(len(ends) - 1) % cycle :: cycle]
    return ends


def _dated(moment: Moment, event: int, times: Ints, step_ends: Ints, has_history: bool) -> Moment:
    step = int(np.searchsorted(step_ends, event, side="right"))
    moment = replace(moment, step=step if len(step_ends) else None)
    if (time := int(times[event])) < 0 or not (has_history or event):
        return moment
    return replace(
        moment,
        unix_ns=time,
        time_ns=time - int(times[0]) if has_history else None,
        time_in_step_ns=time - int(times[step_ends[step - 1]]) if step else None,
    )


def _failure(
    snapshot: Snapshot, events: pl.DataFrame, history: History, state: AllocatorState, at: Moment
) -> FailedAllocation:
    assert history.failed is not None
    event = int(history.born[history.failed])
    reserved, stranded = events["reserved"][event], state.stranded_bytes
    if event < len(events) - 1:  # before it fails, the allocator gives back all that it can
        stranded = max(reserved - at.allocated - state.private_pool_bytes, 0)
    idle = snapshot.blocks.filter(pl.col("requested").is_null(), pl.col("pool").is_not_null())
    return FailedAllocation(
        moment=at,
        requested=events["bytes"][event],
        device_free=events["device_free"][event],
        reserved=reserved,
        stranded=stranded,
        settings=snapshot.allocator_settings.replace(" ", ""),
        pools=sorted(idle.group_by("pool").agg(pl.sum("size"))["size"]),
        expandable=snapshot.blocks["page"].is_not_null().any(),
        model_bytes=snapshot.due_bytes + sum(at.kinds.get(part, 0) for part in get_args(ModelPart)),
        went_on=bool((history.step_ends > event + 1).any()),
    )
