"""Gives all ranks' shares of a collective one number, and aligns the ranks' clocks by them."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from stepscope.analysis import batches
from stepscope.analysis.batches import FrameBatches
from stepscope.analysis.model import transfers
from stepscope.trace.columns import ints
from stepscope.trace.intervals import Ints, Mask

_LANE = ("collective", "group", "group_ranks")
_MOST_SHIFTS = 2000

# These end on all ranks at about the same moment, and never before the last has arrived.
SYNCHRONISING = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
CLOCK_SLACK_NS = 50_000
_SAMPLE_ROWS = 200_000


def find_instances(rows: FrameBatches) -> Ints:
    """Numbers the instances by `serial`. Messages and unplaced collectives get -1."""
    instances, next_free = np.full(rows.height, -1), 0
    clocks: dict[int, float] = {}
    for lane in _lanes(rows):
        ranks, ends, steps = ints(lane, "rank"), ints(lane, "end"), ints(lane, "step")
        members = np.split(np.arange(len(lane)), np.flatnonzero(np.diff(ranks)) + 1)
        lead = max(members, key=len)
        lead_clock = clocks.get(ranks[lead[0]], 0.0)
        positions, placed = np.empty(len(lane), np.int64), np.ones(len(lane), bool)
        for own in members:
            rank = int(ranks[own[0]])
            shift = 0 if own is lead else _shift_by_steps(steps[own], steps[lead])
            if shift is None:
                known = clocks[rank] - lead_clock if rank in clocks else None
                shift = _shift_by_times(ends[own], ends[lead], known)
            elif shift and len(own) == len(lead) and _agree(_distances(ends[own], ends[lead], 0)):
                shift = 0  # the ranks count their steps from different numbers
            positions[own] = np.arange(len(own)) + shift
            if len(own) < len(lead):
                placed[own] = _mend_by_steps(positions, own, steps, lead)
            if len(apart := _distances(ends[own], ends[lead], shift)) >= 3:
                clocks.setdefault(rank, lead_clock + float(np.median(apart)))
        positions += next_free - positions.min()
        instances[ints(lane, "serial")] = np.where(placed, positions, -1)
        next_free = int(positions.max()) + 1
    return instances


def _lanes(rows: FrameBatches) -> Iterator[pl.DataFrame]:
    """Lays out each group's collectives of one kind by rank and time, the longest first."""
    is_collective = ~pl.col("collective").is_in(["send", "recv"]) & pl.col("messages").is_null()
    # Work launched before the capture has no metadata, but its kind has just one group, mostly.
    named = rows.sums("collective", "group", where=is_collective, count=pl.len())
    sole = named.drop_nulls("group").filter(pl.len().over("collective") == 1)

    def in_order(batch: pl.DataFrame) -> pl.DataFrame:
        batch = batch.filter(is_collective).select(
            *_LANE, "serial", "rank", "issued", "end", "step"
        )
        batch = batch.join(sole, on="collective", how="left", maintain_order="left")
        batch = batch.with_columns(group=pl.coalesce("group_right", "group"))
        listed = pl.col("group_ranks").fill_null(strategy="backward").over("rank", "group")
        return batch.with_columns(listed).drop("group_right", "count").sort("rank", "issued")

    candidates = rows.map(in_order)
    lanes = candidates.sums(*_LANE, count=pl.len())
    lanes = lanes.sort("count", descending=True, maintain_order=True).with_row_index("lane")
    lanes = lanes.with_columns(batch=pl.col("count").cum_sum() // batches.BATCH_ROWS)
    placed = candidates.map(
        lambda batch: batch.join(lanes, on=_LANE, nulls_equal=True, maintain_order="left")
    )
    for batch in placed.regrouped("batch"):
        yield from batch.sort("lane", maintain_order=True).partition_by("lane")


def _shift_by_steps(own: Ints, lead: Ints) -> int | None:
    """The lead's position of our first row, by a step in which both issued equally many."""
    for step in np.intersect1d(own[own >= 0], lead)[::-1]:
        ours, theirs = np.flatnonzero(own == step), np.flatnonzero(lead == step)
        if len(ours) == len(theirs):
            return int(theirs[0] - ours[0])
    return None


def _mend_by_steps(positions: Ints, own: Ints, steps: Ints, lead: Ints) -> Mask:
    """Where a rank lost collectives midway, no one shift fits. Gives the rows that have a place."""
    by_step = np.full(len(own), -1)
    for step in np.intersect1d(steps[own][steps[own] >= 0], steps[lead]):
        ours, theirs = steps[own] == step, np.flatnonzero(steps[lead] == step)
        if ours.sum() == len(theirs):
            by_step[ours] = theirs
    known = by_step >= 0
    if (by_step[known] == positions[own][known]).all():
        return np.ones(len(own), bool)
    positions[own[known]] = by_step[known]
    return known


def _distances(own: Ints, lead: Ints, shift: int) -> Ints:
    own, lead = own[max(-shift, 0) :], lead[max(shift, 0) :]
    return own[: len(lead)] - lead[: len(own)]


def _agree(distances: Ints) -> bool:
    return bool(np.median(np.abs(distances)) <= CLOCK_SLACK_NS)


def _shift_by_times(own: Ints, lead: Ints, clock: float | None) -> int:
    """The shift under which the two ranks' ends keep the steadiest distance."""
    by_wall_clock = int(np.searchsorted(lead, own[0])) - int(np.searchsorted(own, lead[0]))
    shifts = sorted(range(1 - len(own), len(lead)), key=lambda s: abs(s - by_wall_clock))
    judge_spread = clock is None and len(own) >= 3
    period = (lead[-1] - lead[0]) / max(len(lead) - 1, 1)

    def cost(shift: int) -> float:
        apart = _distances(own, lead, shift)
        if judge_spread and len(apart) < max(3, len(own) // 2):
            return np.inf
        unmatched = min(len(own), len(lead)) - len(apart)
        apart = apart[:: len(apart) // 64 + 1]
        middle = np.median(apart)
        distance = float(abs(middle - (clock or 0)))
        if not judge_spread:
            return distance
        # Steps repeat, so several shifts may be steady. Then it is likelier that the clocks are
        # near than far, and, unless they agree, that the captures cover the same collectives.
        doubt = distance + 2 * period * unmatched * (distance > CLOCK_SLACK_NS)
        return float(np.abs(apart - middle).mean() + doubt / 1000)

    return min(shifts[:_MOST_SHIFTS], key=cost)


def by_rank(values: dict[int, int]) -> pl.Expr:
    return pl.col("rank").replace_strict(values, default=0, return_dtype=pl.Int64)


def sample(rows: FrameBatches) -> pl.DataFrame:
    """Enough of the shared collectives to tell the clocks by, with some of every kind and group."""
    stride = rows.height // _SAMPLE_ROWS + 1
    turn = pl.col("instance").rank("dense").over("collective", "group", "group_ranks") - 1
    columns = ("rank", "instance", "start", "end", "collective", "on_device", "group")
    return rows.collect(lambda batch: batch.filter(turn % stride == 0).select(columns))


def find_offsets(rows: pl.DataFrame, delays: transfers.Delays) -> dict[int, int]:
    """Spreads out from one rank over shared collectives, so sub-groups connect too."""
    shared = rows.drop_nulls("instance").select("rank", "instance", "end", "collective")
    if len(exact := shared.filter(pl.col("collective").is_in(SYNCHRONISING))):
        shared = exact
    shared = pl.concat([shared.drop("collective"), transfers.clock_skews(delays)])
    offsets: dict[int, int] = {}
    while len(left := shared.filter(~pl.col("rank").is_in(list(offsets)))):
        island = {int(ints(left, "rank").min()): 0}
        while True:
            placed = pl.col("rank").is_in(list(island))
            at = (pl.col("end") + by_rank(island)).min()
            ends = left.filter(placed).group_by("instance").agg(at=at)
            joining = left.filter(~placed).join(ends, on="instance")
            if joining.is_empty():
                break
            apart = (pl.col("at") - pl.col("end")).median().cast(pl.Int64)
            island |= dict(joining.group_by("rank").agg(apart).iter_rows())
        usual = sorted(island.values())[len(island) // 2] if len(island) > 2 else 0
        offsets |= {rank: offset - usual for rank, offset in island.items()}
    return transfers.causal(dict(sorted(offsets.items())), delays)
