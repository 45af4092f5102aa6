"""What is reported of a history of memory, small enough to travel. Amounts are in bytes."""

from collections import defaultdict
from typing import Literal

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.rank.memory.history import (
    AWAITING,
    KINDS,
    UNKNOWN,
    History,
    Origin,
    Phase,
    batch_blocks,
)
from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.nesting import sum_into

EARLIER = "(before the capture)"
NO_STACK = "(no stack)"
OTHER_OWNERS = "(other operators)"
CURVE = {"time_ms": pl.Float64, "allocated_bytes": pl.Int64, "reserved_bytes": pl.Int64}

_MOST_OWNERS = 200
_MOST_LEAKS = 5
_CURVE_SLICES = 500
_FEWEST_STEPS = 3
_STEADY_SHARE = 0.5  # of the median growth, which even the slightest step must reach


class Owner(Struct, frozen=True, kw_only=True):
    """Blocks of one kind, from one place in the code."""

    operator: str | None = None
    region: str | None = None
    backward: bool | None = None
    blocks: int | None = None
    bytes: int | None = None
    line: str | None = None
    kind: str | None = None

    @property
    def place(self) -> str:
        where = " in ".join(filter(None, [self.operator, self.region]))
        where = " at ".join(filter(None, [where, self.line]))
        unnamed = {True: "the backward pass", False: "outside any operator", None: NO_STACK}
        return where or unnamed[self.backward]


class MemoryFix(Struct, frozen=True):
    kind: str
    fix: str  # an instruction, with no full stop
    frees_bytes: int


class Moment(Struct, frozen=True, kw_only=True):
    allocated: int
    time_ns: int | None = None  # from the start of the recording
    unix_ns: int | None = None
    step: int | None = None
    time_in_step_ns: int | None = None
    running: Owner  # what was allocating
    owners: list[Owner]  # the largest first
    kinds: dict[str, int]
    fixes: list[MemoryFix]  # the easiest first


class FailedAllocation(Struct, frozen=True, kw_only=True):
    moment: Moment
    requested: int
    device_free: int | None
    reserved: int
    stranded: int
    settings: str  # the allocator's
    pools: list[int]  # what each private pool holds idle, the largest last
    expandable: bool
    model_bytes: int  # the parameters, gradients and optimizer state of a whole step
    went_on: bool  # the script caught the error, and made further steps


class AllocatorState(Struct, frozen=True, kw_only=True):
    """The allocator as the snapshot was taken. The four after the first add up to it."""

    reserved_bytes: int
    in_use_bytes: int
    cached_bytes: int
    stranded_bytes: int
    private_pool_bytes: int
    other_streams_bytes: int  # of the cached and the stranded: what the main stream cannot reuse


class Growth(Struct, frozen=True):
    per_step: int  # 0 unless it is steady
    steps: int
    owners: list[Owner]  # of the blocks that those steps never released
    of_reserved: bool = False  # the allocator's cache grows, and what is in use does not


class MemoryUsage(Struct, frozen=True, kw_only=True):
    source: str
    recorded_in: Literal["trace", "snapshot"]
    rank: int | None
    device_index: int | None
    on_device: bool = True
    trains_here: bool = True  # False for the host's memory of a job that runs on a device
    is_lower_bound: bool
    has_addresses: bool = True
    has_stacks: bool = True
    numbered: bool  # steps have the training loop's numbers, not their places in the history
    device_memory: int | None
    peak: Moment
    peak_reserved: int | None  # the highest at any time
    batch_bytes: int | None  # the most that a step's activations and temporaries take at once
    growth: Growth | None  # None with too few steps to tell
    curve: pl.DataFrame  # of the schema `CURVE`
    state: AllocatorState | None = None
    failure: FailedAllocation | None = None

    @property
    def ran_out(self) -> bool:
        return self.failure is not None and not self.failure.went_on


def moment_at(history: History, kinds: Ints, event: int, fixes: list[MemoryFix]) -> Moment:
    """What is alive after an event. The caller adds when that is."""
    alive, kinds = history.alive_at(event), np.where(history.awaiting_at(event), AWAITING, kinds)
    allocating = history.origin[history.born == event]
    if history.failed is not None:
        alive[history.failed] = False
    allocated = int(history.allocated[event])
    totals = sum_into(kinds[alive], history.sizes[alive], len(KINDS))
    owners = _by_owner(history, kinds, alive, _MOST_OWNERS)
    if (unseen := allocated - int(totals.sum())) > 0:  # a trace has only the sum of older blocks
        totals[UNKNOWN] += unseen
        owners.append(Owner(operator=EARLIER, bytes=unseen))
    return Moment(
        allocated=allocated,
        running=_owner(history.origins[allocating[0]]) if len(allocating) else Owner(),
        owners=sorted(owners, key=lambda owner: -(owner.bytes or 0)),
        kinds={KINDS[kind]: int(totals[kind]) for kind in np.argsort(-totals) if totals[kind]},
        fixes=fixes,
    )


def batch_bytes(history: History, kinds: Ints) -> int | None:
    if not {Phase.FORWARD, Phase.BACKWARD} <= set(np.unique(history.phases).tolist()):
        return None
    return int(history.level_of(history.sizes * batch_blocks(history, kinds)).max()) or None


def find_growth(history: History, kinds: Ints) -> Growth | None:
    """The first step may still be setting up, and what the last holds may yet be released."""
    ends = history.step_ends
    if len(ends) < _FEWEST_STEPS:
        return None
    kept = (history.born >= ends[0]) & (history.born < ends[-2]) & (history.freed >= ends[-1])
    born_in = np.searchsorted(ends, history.born[kept], side="right") - 1
    never_released = sum_into(born_in, history.sizes[kept], len(ends) - 2)
    growth = int(np.median(never_released))
    first, last = history.allocated[(ends[[0, -1]] - 1).clip(0)]
    slightest = min(never_released.min(), (last - first) / (len(ends) - 1))
    if growth <= 0 or slightest < _STEADY_SHARE * growth:
        return Growth(0, len(ends) - 1, [])
    # One kind for all, or a line would be listed twice.
    owners = _by_owner(history, np.full_like(kinds, KINDS.index("other")), kept, _MOST_LEAKS)
    return Growth(growth, len(ends) - 1, [o for o in owners if o.operator != OTHER_OWNERS])


def thinned_curve(times: Ints, allocated: Ints, reserved: pl.Series) -> pl.DataFrame:
    """The highest and the lowest point of each slice of time, and both ends."""
    rows = np.arange(len(times))
    if len(times) > 2 * _CURVE_SLICES:
        slices = (times - times[0]) // (np.ptp(times) // (_CURVE_SLICES - 1) + 1)
        level, row = pl.col("level"), pl.col("row")
        extremes = (
            pl.DataFrame({"row": rows, "level": allocated, "slice": slices})
            .group_by("slice")
            .agg(high=row.get(level.arg_max()), low=row.get(level.arg_min()))
        )
        rows = np.unique(np.r_[0, extremes["high"], extremes["low"], len(times) - 1])
    return pl.DataFrame([times[rows] / 1e6, allocated[rows], reserved[rows]], CURVE, orient="col")


def _owner(
    origin: Origin, kind: int = UNKNOWN, blocks: int | None = None, size: int | None = None
) -> Owner:
    return Owner(
        operator=origin.operator,
        region=origin.region,
        backward=None if origin.phase == Phase.UNKNOWN else origin.phase == Phase.BACKWARD,
        blocks=blocks,
        bytes=size,
        line=origin.line,
        kind=None if kind == UNKNOWN else KINDS[kind],
    )


def _by_owner(history: History, kinds: Ints, blocks: Mask, most: int) -> list[Owner]:
    pairs, group = np.unique(
        history.origin[blocks] * len(KINDS) + kinds[blocks], return_inverse=True
    )
    amounts = np.c_[np.bincount(group), sum_into(group, history.sizes[blocks], len(pairs))]
    totals: dict[tuple[Origin, int], Ints] = defaultdict(lambda: np.zeros(2, np.int64))
    for pair, amount in zip(pairs.tolist(), amounts, strict=True):
        origin = history.origins[pair // len(KINDS)]
        phase = origin.phase if origin.phase in (Phase.UNKNOWN, Phase.BACKWARD) else Phase.OTHER
        shown = Origin(phase, origin.line, origin.operator, origin.region)
        totals[shown, pair % len(KINDS)] += amount
    rows = sorted(totals.items(), key=lambda row: (-row[1][1], str(row[0])))
    owners = [_owner(origin, kind, *amount.tolist()) for (origin, kind), amount in rows[:most]]
    if rows[most:]:
        count, size = np.sum([amount for _, amount in rows[most:]], axis=0).tolist()
        owners.append(Owner(operator=OTHER_OWNERS, blocks=count, bytes=size))
    return owners
