"""Tells which ranks' collectives are the same one, and aligns the ranks' clocks by them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from stepscope.analysis.collectives import SCHEMA
from stepscope.trace.columns import ints
from stepscope.trace.intervals import Ints

# These end on all ranks at about the same moment, and never before the last has arrived.
_SYNCHRONISING = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"]
_POINT_TO_POINT = ["send", "recv"]
_MOST_SHIFTS = 2000
_CLOCK_SLACK_NS = 50_000


@dataclass(frozen=True)
class Matching:
    """`rows` has every rank's collectives, in the given order, with times on the common clock.

    instance  shared by the rows of one collective; null where no other rank's was found
    wait      the part of the duration that passed before the last rank arrived
    """

    rows: pl.DataFrame
    offsets: dict[int, int]  # for the ranks that could be aligned: the ns added to their clock


def match(collectives: Mapping[int, pl.DataFrame]) -> Matching:
    """Matches each rank's rows of `list_collectives` by group and order."""
    frames = [rows.with_columns(rank=pl.lit(n, pl.Int64)) for n, rows in collectives.items()]
    rows = pl.concat([pl.DataFrame(schema={**SCHEMA, "rank": pl.Int64()}), *frames]).rechunk()
    rows = rows.with_columns(instance=_instances(rows)).with_columns(_shared("instance"))
    offsets = _offsets(rows)
    shift = pl.col("rank").replace_strict(offsets, default=0, return_dtype=pl.Int64)
    rows = rows.with_columns(pl.col("issued", "start", "end") + shift)
    # Without metadata, different groups' collectives can line up by order. Time tells on them.
    last_arrival, duration = pl.col("start").max().over("instance"), pl.col("end") - pl.col("start")
    slack = _CLOCK_SLACK_NS + duration.max().over("instance") // 2
    too_early = (pl.col("end") + slack < last_arrival) & pl.col("collective").is_in(
        [*_SYNCHRONISING, "send_recv"]
    )
    rows = rows.with_columns(too_early=too_early).with_columns(
        instance=pl.when(~pl.col("too_early").any().over("instance")).then("instance")
    )
    # A rank that left before the last arrived, as a broadcast's root may, did not wait for it.
    waited = pl.when(pl.col("end") + _CLOCK_SLACK_NS >= last_arrival).then(
        pl.min_horizontal(last_arrival - pl.col("start"), duration)
    )
    wait = pl.when(pl.col("instance").is_not_null()).then(waited.otherwise(0))
    return Matching(rows.with_columns(wait=wait).drop("too_early"), offsets)


def _shared(column: str) -> pl.Expr:
    return pl.when((pl.col(column) >= 0) & (pl.len().over(column) > 1)).then(column)


def _instances(rows: pl.DataFrame) -> Ints:
    """Numbers each lane, a group's collectives of one kind, alike on all its ranks."""
    instances, next_free = np.full(len(rows), -1), 0
    candidates = rows.with_row_index("row").filter(~pl.col("collective").is_in(_POINT_TO_POINT))
    # Work launched before the capture has no metadata, but its kind has just one group, mostly.
    sole = pl.col("group").drop_nulls().n_unique().over("collective") == 1
    named_group = pl.col("group").drop_nulls().first().over("collective")
    candidates = candidates.with_columns(
        group=pl.when(sole).then(named_group).otherwise("group")
    ).with_columns(pl.col("group_ranks").fill_null(strategy="backward").over("rank", "group"))
    lanes = candidates.sort("rank", "issued").partition_by("collective", "group", "group_ranks")
    clocks: dict[int, float] = {}
    for lane in sorted(lanes, key=len, reverse=True):
        ranks, ends, steps = ints(lane, "rank"), ints(lane, "end"), ints(lane, "step")
        members = np.split(np.arange(len(lane)), np.flatnonzero(np.diff(ranks)) + 1)
        lead = max(members, key=len)
        lead_clock = clocks.get(ranks[lead[0]], 0.0)
        positions = np.empty(len(lane), np.int64)
        for own in members:
            rank = int(ranks[own[0]])
            shift = 0 if own is lead else _shift_by_steps(steps[own], steps[lead])
            if shift is None:
                known = clocks[rank] - lead_clock if rank in clocks else None
                shift = _shift_by_times(ends[own], ends[lead], known)
            positions[own] = np.arange(len(own)) + shift
            if len(apart := _distances(ends[own], ends[lead], shift)) >= 3:
                clocks.setdefault(rank, lead_clock + float(np.median(apart)))
        positions += next_free - positions.min()
        instances[ints(lane, "row")], next_free = positions, int(positions.max()) + 1
    return instances


def _shift_by_steps(own: Ints, lead: Ints) -> int | None:
    """The lead's position of our first row, by a step in which both issued equally many."""
    for step in np.intersect1d(own[own >= 0], lead)[::-1]:
        ours, theirs = np.flatnonzero(own == step), np.flatnonzero(lead == step)
        if len(ours) == len(theirs):
            return int(theirs[0] - ours[0])
    return None


def _distances(own: Ints, lead: Ints, shift: int) -> Ints:
    own, lead = own[max(-shift, 0) :], lead[max(shift, 0) :]
    return own[: len(lead)] - lead[: len(own)]


def _shift_by_times(own: Ints, lead: Ints, clock: float | None) -> int:
    """The shift under which the two ranks' ends keep the steadiest distance."""
    by_wall_clock = int(np.searchsorted(lead, own[0])) - int(np.searchsorted(own, lead[0]))
    shifts = sorted(range(1 - len(own), len(lead)), key=lambda s: abs(s - by_wall_clock))
    judge_spread = clock is None and len(own) >= 3

    def cost(shift: int) -> float:
        apart = _distances(own, lead, shift)
        if judge_spread and len(apart) < max(3, len(own) // 2):
            return np.inf
        apart = apart[:: len(apart) // 64 + 1]
        middle = np.median(apart)
        # Steps repeat, so several shifts may be steady: then clocks are more likely near than far.
        distance = float(abs(middle - (clock or 0)))
        return float(np.abs(apart - middle).mean()) + distance / 1000 if judge_spread else distance

    return min(shifts[:_MOST_SHIFTS], key=cost)


def _offsets(rows: pl.DataFrame) -> dict[int, int]:
    """Spreads out from one rank over shared collectives, so sub-groups connect too."""
    shared = rows.drop_nulls("instance").select("rank", "instance", "end", "collective")
    if len(exact := shared.filter(pl.col("collective").is_in(_SYNCHRONISING))):
        shared = exact
    offsets: dict[int, int] = {}
    while len(left := shared.filter(~pl.col("rank").is_in(list(offsets)))):
        island = {int(ints(left, "rank").min()): 0}
        while True:
            placed = pl.col("rank").is_in(list(island))
            shift = pl.col("rank").replace_strict(island, default=0, return_dtype=pl.Int64)
            ends = left.filter(placed).group_by("instance").agg(at=(pl.col("end") + shift).min())
            joining = left.filter(~placed).join(ends, on="instance")
            if joining.is_empty():
                break
            apart = (pl.col("at") - pl.col("end")).median().cast(pl.Int64)
            island |= dict(joining.group_by("rank").agg(apart).iter_rows())
        usual = sorted(island.values())[len(island) // 2] if len(island) > 2 else 0
        offsets |= {rank: offset - usual for rank, offset in island.items()}
    return dict(sorted(offsets.items()))
