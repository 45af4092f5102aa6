"""Pairs sends with receives, finds pipelines by them, and tells their wait from their transfer."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from stepscope.analysis.model.mesh import Ranks
from stepscope.trace.columns import ints

PAIRS = {"send": pl.UInt32(), "recv": pl.UInt32()}  # places in the given rows
_CHANNEL = ("sender", "receiver", "lane", "step")
_ENDS_APART_NS = 1_000_000

Delays = dict[tuple[int, int], int]  # by sender and receiver, from a send's start to its arrival
_MOST_ROUNDS = 128
_SHORTEST_WAIT_NS = 1_000_000  # less may be the Python that leads up to the wait


def pair_messages(rows: pl.DataFrame, families: Sequence[Sequence[Ranks]]) -> pl.DataFrame:
    """Pairs each send with its receive, in the order of sending.

    A call names its peer within a process group, but not the group. So each family of groups is
    tried, and the first under which most sends find their receive is taken.
    """
    step = pl.coalesce("step", "counted_step")
    posts = rows.select("rank", "end", "messages", step=step).with_row_index("row").drop_nulls()
    if posts.is_empty():
        return pl.DataFrame(schema=PAIRS)
    posts = posts.explode("messages").unnest("messages").sort("rank", "posted")
    tried = (_in_order(_addressed(posts, family)) for family in families)
    return max(tried, key=len, default=pl.DataFrame(schema=PAIRS))


def _addressed(posts: pl.DataFrame, groups: Sequence[Ranks]) -> pl.DataFrame:
    members = pl.DataFrame(
        [
            (rank, number, index, len(group))
            for number, group in enumerate(groups)
            for index, rank in enumerate(group)
        ],
        dict.fromkeys(("rank", "group", "index", "size"), pl.Int64),
        orient="row",
    )
    posts = posts.join(members.unique("rank", keep="first"), on="rank", maintain_order="left")
    # With no peer recorded: activations go to the next stage, and gradients to the one before.
    backward = pl.coalesce("backward", pl.when(pl.col("size") == 2).then(False))
    onward = 2 * (pl.col("sends") != backward).cast(pl.Int64) - 1
    lane = backward.cast(pl.Int64) if posts["peer"].null_count() else pl.col("tag").fill_null(0)
    posts = posts.with_columns(
        peer=pl.coalesce("peer", (pl.col("index") + onward) % pl.col("size")), lane=lane
    )
    peers = members.select("group", peer="index", other="rank")
    posts = posts.join(peers, on=["group", "peer"], maintain_order="left")
    return posts.filter(pl.col("rank") != pl.col("other")).with_columns(
        sender=pl.when("sends").then("rank").otherwise("other"),
        receiver=pl.when("sends").then("other").otherwise("rank"),
    )


def _in_order(posts: pl.DataFrame) -> pl.DataFrame:
    """Messages between two ranks never overtake. Where one is lost, ends that coincide tell."""
    posts = posts.with_columns(
        turn=pl.int_range(pl.len()).over(*_CHANNEL, "sends"),
        whole=(2 * pl.col("sends").sum() == pl.len()).over(_CHANNEL),
    )
    shared = (*_CHANNEL, "turn", "whole", "end")
    sends = posts.filter("sends").select(*shared, "posted", send="row")
    recvs = posts.filter(~pl.col("sends")).select(*shared, recv="row")
    by_turn = sends.filter("whole").join(recvs, on=[*_CHANNEL, "turn"])
    by_end = (
        sends.filter(~pl.col("whole"))
        .sort("end")
        .join_asof(
            recvs.sort("end"),
            on="end",
            by=_CHANNEL,
            strategy="nearest",
            tolerance=_ENDS_APART_NS,
            check_sortedness=False,
        )
        .drop_nulls("recv")
    )
    pairs = pl.concat([each.select("sender", "posted", *PAIRS) for each in (by_turn, by_end)])
    return pairs.sort("sender", "posted").select(list(PAIRS))


def find_chains(rows: pl.DataFrame, pairs: pl.DataFrame) -> list[Ranks]:
    """Returns each pipeline's ranks, in order of stage.

    A step begins on the first stage, which sends before it has received. Every later stage
    receives first, and its first send goes to the next one. In a ring, all send at once.
    """
    if pairs.is_empty():
        return []
    rows = rows.select("rank", "start", "end", step=pl.coalesce("step", "counted_step"))
    sends, recvs = rows[pairs["send"]], rows[pairs["recv"]]
    sends = sends.with_columns(to=recvs["rank"])
    firsts = sends.group_by("rank", "step").agg(pl.col("start", "to").sort_by("start").first())
    received = recvs.group_by("rank", "step").agg(pl.col("end").min())
    firsts = firsts.join(received, on=["rank", "step"], how="left")
    leads = (pl.col("start") < pl.col("end")).fill_null(True)
    usual = firsts.group_by("rank").agg(pl.col("to").mode().min(), leads=leads.mean() > 0.5)
    following = dict(usual.select("rank", "to").iter_rows())
    heads = set(usual.filter("leads")["rank"])
    chains = []
    for head in sorted(heads):
        chain = [head]
        while (rank := following.get(chain[-1], head)) not in chain:
            chain.append(rank)
        chains.append(tuple(chain))
    members = [rank for chain in chains for rank in chain]
    alike = len({len(chain) for chain in chains}) == 1 and len(set(members)) == len(members)
    return chains if alike else []


def quickest_delays(rows: pl.DataFrame, pairs: pl.DataFrame) -> Delays:
    rows = rows.select("rank", "start", "end")
    sends, recvs = rows[pairs["send"]], rows[pairs["recv"]]
    delays = pl.select(a=sends["rank"], b=recvs["rank"], ns=recvs["end"] - sends["start"])
    return {(a, b): ns for a, b, ns in delays.group_by("a", "b").min().sort("a", "b").rows()}


def clock_skews(delays: Delays) -> pl.DataFrame:
    """Gives one moment on both clocks, as an `end`, for each two ranks that exchange messages.

    Their clocks are taken to agree unless a message would then arrive before it was sent. If so,
    the quickest messages each way took equally long.
    """
    moments = []
    for number, ((a, b), there) in enumerate(delays.items(), start=1):
        back = delays.get((b, a), max(-there, 0))
        ahead = (there - back) // 2 if min(there, back) < 0 else 0
        moments += [(a, -number, 0), (b, -number, ahead)]
    return pl.DataFrame(moments, dict.fromkeys(("rank", "instance", "end"), pl.Int64), orient="row")


def causal(offsets: dict[int, int], delays: Delays) -> dict[int, int]:
    """Puts clocks forward until no message arrives before it was sent, if that can be done."""
    moved = dict(offsets)
    for _ in range(_MOST_ROUNDS):
        before = dict(moved)
        for (a, b), ns in delays.items():
            moved[b] = max(moved[b], moved[a] - ns + 1)
        if moved == before:
            return moved
    return offsets


def message_waits(rows: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    """The `serial`, `wait` and `transfer` of the paired rows, once the clocks are aligned."""
    starts, ends = ints(rows, "start"), ints(rows, "end")
    own, other = both_ways(pairs)
    ready, matched = starts.copy(), np.zeros(len(rows), bool)
    matched[own] = True
    awaited = starts[other] <= ends[own]  # a small message is sent without waiting for its peer
    np.maximum.at(ready, own[awaited], starts[other[awaited]])
    transfer = ends - ready
    # On the host an event ends when its thread has waited for it, which may be long after.
    on_host = ~rows["on_device"].to_numpy()[own]
    own, other = own[on_host], other[on_host]
    first = np.where(ends[own] < ends[other], own, other)
    took = np.maximum(ends[first] - ready[own], 0)
    blocked = ints(rows, "exposed")[first]
    throughout = 2 * blocked >= took
    usual = int(np.median(took[throughout])) if throughout.any() else 0
    seen = throughout | (blocked >= _SHORTEST_WAIT_NS)
    transfer[own] = np.where(seen, took, np.minimum(took, usual))
    return rows.select("serial", wait=ready - starts, transfer=transfer).filter(matched)


def both_ways(pairs: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Each end of each message, and its other end."""
    sends, recvs = ints(pairs, "send"), ints(pairs, "recv")
    return np.r_[sends, recvs], np.r_[recvs, sends]


def renumbered(pairs: pl.DataFrame, kept: pl.Series) -> pl.DataFrame:
    """The pairs among some rows. `kept` has each one's old number."""
    numbers = kept.to_frame("was").with_row_index("now").drop_nulls().unique("was", keep="first")
    now = pl.all().replace_strict(
        numbers["was"], numbers["now"], default=None, return_dtype=pl.UInt32
    )
    return pairs.select(now).drop_nulls() if len(numbers) else pairs.clear()


def under_way() -> pl.Expr:
    """How long a collective or a message took, with any wait, where no peer is replayed."""
    unnoticed = pl.col("messages").is_not_null() & ~pl.col("on_device")
    unnoticed &= pl.col("exposed") < _SHORTEST_WAIT_NS
    whole = pl.when(unnoticed).then(0).otherwise(pl.col("end") - pl.col("start"))
    return pl.coalesce(pl.col("wait") + pl.col("transfer"), whole)


def exposed_wait() -> pl.Expr:
    """Null for a collective that was not matched. Such a message is taken to wait throughout."""
    # A transfer comes last, and so does the part of a message that holds its thread up.
    before_transfer = (pl.col("exposed") - pl.col("transfer").fill_null(0)).clip(0)
    return (
        pl.when(pl.col("messages").is_not_null())
        .then(pl.min_horizontal("wait", before_transfer))
        .when(pl.col("wait").is_not_null())
        .then(pl.min_horizontal("wait", "exposed"))
    )
