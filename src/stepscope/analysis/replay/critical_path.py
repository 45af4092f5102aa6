"""The chain of host time and work that decides how long the replayed steps take."""

import numpy as np
import polars as pl

from stepscope.analysis.graph import Edge
from stepscope.analysis.replay.changes import Change
from stepscope.analysis.replay.costs import Costs
from stepscope.analysis.replay.engine import Replay
from stepscope.common.causes import part_of
from stepscope.trace.columns import follow, ints, take
from stepscope.trace.intervals import Intervals, Ints, distinct, places_of
from stepscope.trace.links import called_operators

# `start` and `end` are recorded times on the rank's clock; `lane` is a stream or a thread.
SCHEMA = {
    "rank": pl.Int64(),
    "side": pl.String(),  # "host", "work", or null for a latency
    "lane": pl.Int64(),
    "start": pl.Int64(),
    "end": pl.Int64(),
    "part": pl.String(),
    "operator": pl.String(),
    "kernel": pl.String(),
    "ms": pl.Float64(),  # a step
}


def critical_path(replay: Replay) -> pl.DataFrame:
    """Returns the pieces of the critical path, for the steps of the rank that begins last."""
    schedule, weights = replay.schedule, replay.weights(Change())
    edges, times = schedule.edges, schedule.solve(weights)
    boundaries = max((model.boundaries for model in replay.models), key=lambda b: times[b[0]])
    chain = schedule.critical_edges(weights, times, int(boundaries[-1]))
    reached = times[edges.target[chain]]
    within = np.maximum(reached, times[boundaries[0]]) - np.maximum(
        times[edges.source[chain]], times[boundaries[0]]
    )
    within = np.rint(np.nan_to_num(within)).astype(np.int64)
    chain, within = chain[within != 0], within[within != 0]
    ends = edges.since[chain] + edges.length[chain]
    is_host = np.isin(edges.kind[chain], [Edge.HOST, Edge.GAP]) & (within > 0)
    is_work = edges.kind[chain] == Edge.WORK
    frames = [pl.DataFrame({"part": "other", "ns": within[~is_host & ~is_work].sum()})]
    for rank in replay.ranks:
        own, rows = edges.rank[chain] == rank.model.rank, edges.row[chain]
        threads = np.where(edges.kind[chain] == Edge.GAP, -1, rows)  # a gap's row is its work's
        pieces = [
            _work_pieces(rank, *(a[own & is_work] for a in (rows, ends - within, ends))),
            *_host_pieces(rank, *(a[own & is_host] for a in (threads, ends - within, ends))),
        ]
        frames += [
            piece.with_columns(rank=rank.model.rank, ns=pl.col("end") - pl.col("start"))
            for piece in pieces
        ]
    path = pl.concat([pl.DataFrame(schema=SCHEMA), *frames], how="diagonal_relaxed")
    path = path.with_columns(ms=pl.col("ns") / (len(boundaries) - 1) / 1e6)
    return path.filter(pl.col("ms") != 0).select(list(SCHEMA))


def _work_pieces(rank: Costs, rows: Ints, starts: Ints, ends: Ints) -> pl.DataFrame:
    work, host = rank.model.work, rank.model.trace.host
    operators = take(host["name"], follow(called_operators(host), work.call[rows]))
    return pl.DataFrame(
        {
            "lane": work.stream[rows],
            "start": starts,
            "end": ends,
            "part": work.table["kind"].gather(rows).cast(pl.String),
            "operator": operators.cast(pl.String),
            "kernel": work.table["name"].gather(rows).cast(pl.String),
        }
    ).with_columns(side=pl.lit("work"))


def _host_pieces(rank: Costs, threads: Ints, starts: Ints, ends: Ints) -> list[pl.DataFrame]:
    """Cuts each thread's time on the path where its part or its operator changes."""
    host = rank.model.trace.host
    called = called_operators(host)
    is_called, pieces = called == np.arange(len(called)), []
    for thread, own in places_of(threads):
        on_path = Intervals.of(starts[own], ends[own])
        top, bottom = np.searchsorted(ints(host, "thread"), [thread, thread + 1])
        operators = top + np.flatnonzero(is_called[top:bottom])
        opens, closes = ints(host, "start")[operators], ints(host, "end")[operators]
        for cause, time in rank.host_time.items():
            if not (time := time & on_path).total:
                continue
            cuts = distinct(np.r_[time.starts, time.ends, opens, closes])
            kept = time.holds(cuts[:-1])
            first, last = cuts[:-1][kept], cuts[1:][kept]
            inside = np.searchsorted(opens, first, side="right") - 1
            inside[follow(closes, inside) <= first] = -1
            names = take(host["name"], follow(operators, inside)).cast(pl.String)
            part = part_of(cause) or "host"
            piece = pl.DataFrame({"start": first, "end": last, "operator": names})
            pieces.append(piece.with_columns(side=pl.lit("host"), lane=thread, part=pl.lit(part)))
    return pieces
