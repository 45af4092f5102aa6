"""Tells which ranks' collectives are the same one, and how long each rank waited in it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from stepscope.analysis import batches
from stepscope.analysis.batches import FrameBatches
from stepscope.analysis.model import transfers
from stepscope.analysis.model.instances import (
    CLOCK_SLACK_NS,
    SYNCHRONISING,
    by_rank,
    find_instances,
    find_offsets,
    sample,
)
from stepscope.trace.columns import ints
from stepscope.trace.derived.collectives import COLLECTIVES, KINDS

IS_COUNTED = pl.col("counted_step").is_not_null()
_ALL_AT_ONCE = ["all_reduce", "all_gather", "reduce_scatter"]
_MIXED_SHARE = 0.3


class Excerpt(NamedTuple):
    """A `Matching` of a few ranks' collectives. Its `pairs` give places in its `rows`."""

    rows: pl.DataFrame
    offsets: dict[int, int]
    pairs: pl.DataFrame


@dataclass(frozen=True)
class Matching:
    """`rows` has every rank's collectives, on the common clock. No instance spans two batches.

    serial    the row's number, by rank and in that rank's order
    instance  shared by the rows of one collective; null where no other rank's was found
    wait      the part of the duration that passed before the last rank, or the peer, arrived
    transfer  the time that it then took
    """

    rows: FrameBatches
    offsets: dict[int, int]  # for the ranks that could be aligned: the ns added to their clock
    pairs: pl.DataFrame  # for each message, the `serial` of its `send` and its `recv`

    @cached_property
    def step_shifts(self) -> dict[int, int]:
        """How much higher a rank numbers a step than the first rank does."""
        step, known = pl.col("counted_step"), ["instance", "counted_step"]
        shift = step - step.sort_by("rank").first().over("instance")
        counts = self.rows.collect(
            lambda batch: batch.drop_nulls(known).group_by("rank", shift=shift).len()
        )
        counts = counts.group_by("rank", "shift").sum()
        counts = counts.sort("len", "shift", descending=[True, False])
        return dict(counts.unique("rank", keep="first").select("rank", "shift").iter_rows())

    @cached_property
    def exposed_waits(self) -> dict[int, int]:
        """Each rank's nanoseconds in counted steps in which it only waited for another."""
        sums = self.rows.sums("rank", where=IS_COUNTED, ns=transfers.exposed_wait().sum())
        return dict(sums.rows())

    def within(self, collectives: Mapping[int, pl.DataFrame]) -> Excerpt:
        """Returns the matching of some of the same collectives, in the given order."""
        keys, chosen = ["rank", "start", "end"], pl.col("rank").is_in(list(collectives))
        columns = *keys, "instance", "wait", "transfer"
        aligned = pl.col("start", "end") + by_rank(self.offsets)
        rows = _stack(collectives.items()).with_columns(aligned)
        chosen &= pl.col("start").is_in(rows["start"].implode())
        known = self.rows.collect(lambda batch: batch.select(*columns, was="serial").filter(chosen))
        known = known.sort("was").unique(keys, maintain_order=True)
        rows = rows.join(known, on=keys, how="left", maintain_order="left")
        rows = rows.with_columns(_shared("instance"))
        pairs = transfers.renumbered(self.pairs, rows["was"])
        joined = {*rows.drop_nulls("instance")["rank"], *rows["rank"][pairs["send"]]}
        joined |= set(rows["rank"][pairs["recv"]])
        offsets = {rank: ns for rank, ns in self.offsets.items() if rank in joined}
        return Excerpt(rows, offsets, pairs)


def in_batches(collectives: Iterable[tuple[int, pl.DataFrame]]) -> Iterator[pl.DataFrame]:
    """The ranks' collectives with their `serial`, some whole ranks at a time."""
    held: list[tuple[int, pl.DataFrame]] = []
    first = count = 0
    for rank, rows in collectives:
        # The first batch is larger, because a job that fits in it is spared all regrouping.
        if count >= batches.BATCH_ROWS * (1 if first else 4):
            yield _stack(held).with_row_index("serial", first)
            held, first, count = [], first + count, 0
        held.append((rank, rows))
        count += len(rows)
    yield _stack(held).with_row_index("serial", first)


def match(rows: FrameBatches, messages: pl.DataFrame, pairs: pl.DataFrame) -> Matching:
    """Matches the rows of `in_batches` by group and order. `pairs` are places in `messages`."""
    if not rows.height:
        unknown = dict.fromkeys(("instance", "wait", "transfer"), pl.lit(None, pl.Int64))
        return Matching(rows.map(lambda batch: batch.with_columns(**unknown)), {}, pairs)
    delays = transfers.quickest_delays(messages, pairs)
    rows = _by_instance(rows)
    offsets = find_offsets(shared := sample(rows), delays)
    if _mixes_groups(shared.with_columns(pl.col("start", "end") + by_rank(offsets))):
        rows = rows.map(_split_by_ends)
        offsets = find_offsets(sample(rows), delays)
    aligned = pl.col("issued", "start", "end") + by_rank(offsets)
    waits = transfers.message_waits(messages.with_columns(aligned), pairs)
    rows = rows.map(lambda batch: _with_waits(batch.with_columns(aligned), waits))
    serials = {end.name: messages["serial"].gather(end) for end in pairs}
    return Matching(rows, offsets, pl.DataFrame(serials))


def _stack(collectives: Iterable[tuple[int, pl.DataFrame]]) -> pl.DataFrame:
    frames = [rows.with_columns(rank=pl.lit(n, pl.Int64)) for n, rows in collectives]
    return pl.concat([pl.DataFrame(schema={**COLLECTIVES, "rank": pl.Int64()}), *frames]).rechunk()


def _by_instance(rows: FrameBatches) -> FrameBatches:
    instances = find_instances(rows)
    homes = np.bincount(instances[instances >= 0], minlength=1).cumsum() // batches.BATCH_ROWS

    def placed(batch: pl.DataFrame) -> pl.DataFrame:
        serials = ints(batch, "serial")
        own = instances[serials]
        home = np.where(own >= 0, homes[own], serials // batches.BATCH_ROWS)
        return batch.with_columns(instance=own, home=home)

    regrouped = rows.map(placed).regrouped("home")
    return regrouped.map(lambda batch: batch.drop("home").with_columns(_shared("instance")))


def _with_waits(rows: pl.DataFrame, of_messages: pl.DataFrame) -> pl.DataFrame:
    # Without metadata, different groups' collectives can line up by order. Time tells on them.
    last_arrival, duration = pl.col("start").max().over("instance"), pl.col("end") - pl.col("start")
    slack = CLOCK_SLACK_NS + duration.max().over("instance") // 2
    too_early = pl.col("end") + slack < last_arrival
    too_early &= pl.col("collective").is_in([*SYNCHRONISING, "send_recv"])
    rows = rows.with_columns(too_early=too_early).with_columns(
        instance=pl.when(~pl.col("too_early").any().over("instance")).then("instance")
    )
    # A rank that left before the last arrived, as a broadcast's root may, did not wait for it.
    waited = pl.when(pl.col("end") + CLOCK_SLACK_NS >= last_arrival).then(
        pl.min_horizontal(last_arrival - pl.col("start"), duration)
    )
    wait = pl.when(pl.col("instance").is_not_null()).then(waited.otherwise(0))
    rows = rows.with_columns(wait=wait, transfer=duration - wait).drop("too_early")
    return rows.update(of_messages, on="serial").sort("serial")


def _end_slack() -> pl.Expr:
    """How far apart the ranks of one collective may end."""
    return CLOCK_SLACK_NS + (pl.col("end") - pl.col("start")).min().over("instance") // 2


def _mixes_groups(aligned: pl.DataFrame) -> bool:
    """Whether device collectives with no group named often end apart even on aligned clocks."""
    unnamed = pl.col("on_device") & pl.col("group").is_null() & (pl.len().over("instance") > 2)
    rows = aligned.drop_nulls("instance").filter(unnamed, pl.col("collective").is_in(_ALL_AT_ONCE))
    spread = (pl.col("end").max() - pl.col("end").min()).over("instance")
    return len(rows) > 0 and rows.select((spread > _end_slack()).mean()).item() > _MIXED_SHARE


def _split_by_ends(rows: pl.DataFrame) -> pl.DataFrame:
    """Takes ranks that ended together, by their own clocks, for a group."""
    rows = rows.sort("instance", "end")
    apart = (pl.col("end").diff() > _end_slack()) & pl.col("group").is_null()
    starts_anew = (pl.col("instance").diff() != 0) | apart
    instance = pl.when(starts_anew.fill_null(True)).then("serial").forward_fill().cast(pl.Int64)
    rows = rows.with_columns(instance=pl.when(pl.col("instance").is_not_null()).then(instance))
    return rows.with_columns(_shared("instance"))


def _shared(column: str) -> pl.Expr:
    return pl.when((pl.col(column) >= 0) & (pl.len().over(column) > 1)).then(column)


def collective_table(matched: FrameBatches) -> pl.DataFrame:
    """Returns `table collectives`: the rows of a `Matching`, summed over ranks."""
    duration, n = pl.col("end") - pl.col("start"), pl.col("group_size")
    keys = ("collective", "group", "axis", "group_size", "elements", "bytes")
    parts = matched.collect(
        lambda batch: batch.group_by(keys).agg(
            pl.col("wait", "transfer", "exposed").sum(),
            count=pl.len(),
            matched=pl.count("wait"),
            total=duration.sum(),
            longest=duration.max(),
        )
    )
    rows = parts.group_by(keys).agg(pl.exclude("longest").sum(), pl.max("longest"))
    split = pl.col("matched") > 0
    rows = rows.with_columns(pl.col(pl.Categorical).cast(pl.String)).select(
        *keys,
        "count",
        total_ms=pl.col("total") / 1e6,
        max_ms=pl.col("longest") / 1e6,
        wait_ms=pl.when(split).then(pl.col("wait") / 1e6),
        transfer_ms=pl.when(split).then(pl.col("transfer") / 1e6),
        exposed_ms=pl.col("exposed") / 1e6,
        unmatched=pl.col("count") - pl.col("matched"),
        mean_ns=pl.when(split)
        .then(pl.col("transfer") / pl.col("matched"))
        .otherwise(pl.col("total") / pl.col("count")),
    )
    algorithm = pl.when(pl.col("mean_ns") > 0).then(pl.col("bytes") / pl.col("mean_ns"))
    # The factors of nccl-tests' PERFORMANCE.md.
    kind = pl.col("collective")
    factor = (
        pl.when(kind == "all_reduce")
        .then(2 * (n - 1) / n)
        .when(kind.is_in(["all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"]))
        .then((n - 1) / n)
        .when(kind.is_in(list(KINDS)))
        .then(1.0)
    )
    rows = rows.with_columns(algorithm_gb_per_s=algorithm, bus_gb_per_s=algorithm * factor)
    order = ("total_ms", "collective", "group", "elements", "axis")
    rows = rows.select(pl.exclude("mean_ns", "axis"), "axis")
    return rows.sort(order, descending=[True, False, False, False, False])
