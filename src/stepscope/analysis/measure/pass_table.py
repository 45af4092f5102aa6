"""The passes and the communication of all ranks in the steps that they share, and their replay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from stepscope.analysis.graph import ORIGIN, Edge, Floats, Graph
from stepscope.analysis.model import transfers
from stepscope.analysis.model.instances import by_rank
from stepscope.analysis.model.matching import Matching
from stepscope.analysis.model.mesh import Mesh
from stepscope.analysis.model.ranks import Rank
from stepscope.trace.columns import ints
from stepscope.trace.intervals import NEVER, Ints

_NO_RANK = -1

_MOST_COLLECTIVES = 200_000  # over all ranks, unless one step has more
_TIMES = ("start", "end", "step_start", "step_end")


class PassReplay:
    """Replays all ranks of a job pass by pass, with other times for the passes.

    The full replay follows every kernel of a few ranks. This one keeps only the moments at which a
    rank joins a collective or cannot go on without it, so it can take in every rank.
    """

    def __init__(self, passes: pl.DataFrame, rows: pl.DataFrame, pairs: pl.DataFrame) -> None:
        """The frames are those of `PassTable`."""
        ranks = passes.group_by("rank", maintain_order=True).agg(
            begins=pl.min("step_start"),
            ends=pl.max("step_end"),
            own_begins=pl.min("own_step_start"),
            own_ends=pl.max("own_step_end"),
        )
        # The ranks' own clocks are laid end to end, so that one interpolation serves all.
        length = pl.col("own_ends") - pl.col("own_begins")
        ranks = ranks.with_columns(shift=length.cum_sum() - pl.col("own_ends"))
        self._step_count = passes["step"].n_unique()
        begins, ends = ints(ranks, "begins"), ints(ranks, "ends")
        self.measured_ms = float(ends.max() - begins.max()) / self._step_count / 1e6
        self.recorded_ns = ints(passes, "ns").astype(float)
        edges = _on_one_clock(passes, ranks, "own_start", "own_end")
        self._knots = np.maximum.accumulate(np.column_stack(edges).ravel())

        graph = Graph()
        self._begins, self._ends = graph.nodes(len(ranks)), graph.nodes(len(ranks))
        graph.connect(_NO_RANK, Edge.FIXED, ORIGIN, self._begins, begins - begins.min())
        rows = rows.with_columns(
            needed_at=pl.max_horizontal(pl.col("end") + pl.col("needed"), pl.col("start") + 1),
            arrival=graph.nodes(len(rows)),
            need=graph.nodes(len(rows)),
        )
        self._chain(graph, ranks, rows)
        _connect_ranks(graph, rows, pairs)
        self._schedule = graph.finish()

    @cached_property
    def replayed_ms(self) -> float:
        return self.step_ms(self.recorded_ns)

    @property
    def error(self) -> float:
        return self.replayed_ms / self.measured_ms - 1 if self.measured_ms else 0.0

    def step_ms(self, pass_ns: Floats) -> float:
        """The mean step, from when the last rank has begun until the last has ended."""
        edges, more = self._schedule.edges, pass_ns - self.recorded_ns
        added = np.column_stack([np.cumsum(more) - more, np.cumsum(more)]).ravel()
        until, since = (
            np.interp(own, self._knots, added) for own in (edges.since + edges.length, edges.since)
        )
        weights = edges.length + np.where(edges.kind == Edge.HOST, until - since, 0)
        times = self._schedule.solve(weights.astype(float))
        return float(times[self._ends].max() - times[self._begins].max()) / self._step_count / 1e6

    def _chain(self, graph: Graph, ranks: pl.DataFrame, rows: pl.DataFrame) -> None:
        """Joins each rank's moments in their recorded order, by its own work between them."""
        arrivals, needs = _on_one_clock(rows, ranks, "own_start", "own_needed")
        shift, never = ints(ranks, "shift"), np.full(len(ranks), 2 * NEVER)
        owners = np.r_[np.tile(ints(ranks, "rank"), 2), np.tile(ints(rows, "rank"), 2)]
        times = np.r_[-never, never, ints(rows, "needed_at"), ints(rows, "start")]
        begins, ends = ints(ranks, "own_begins") + shift, ints(ranks, "own_ends") + shift
        own = np.r_[begins, ends, needs, arrivals]
        nodes = np.r_[self._begins, self._ends, ints(rows, "need"), ints(rows, "arrival")]
        order = np.lexsort((times, owners))
        owners, own, nodes = owners[order], np.maximum.accumulate(own[order]), nodes[order]
        at = np.flatnonzero(owners[1:] == owners[:-1])
        graph.connect(_NO_RANK, Edge.HOST, nodes[at], nodes[at + 1], np.diff(own)[at], own[at])


def _on_one_clock(frame: pl.DataFrame, ranks: pl.DataFrame, *columns: str) -> list[Ints]:
    frame = frame.select("rank", *columns).join(ranks, on="rank", maintain_order="left")
    moved = frame.select(pl.col(columns).clip("own_begins", "own_ends") + pl.col("shift"))
    return [ints(moved, column) for column in columns]


def _connect_ranks(graph: Graph, rows: pl.DataFrame, pairs: pl.DataFrame) -> None:
    """A transfer begins once all have arrived. Edges go forward in time, so there is no cycle."""
    own, other = transfers.both_ways(pairs)
    is_joined = np.bincount(own, minlength=len(rows)) > 0
    last_arrival = pl.col("start").max().over("instance")
    meets = pl.col("instance").is_not_null() & (last_arrival < pl.col("needed_at"))
    took = pl.when(meets | pl.Series(is_joined)).then("transfer").otherwise(transfers.under_way())
    rows = rows.with_columns(
        meets=meets,
        # A woken thread may run before the collective's end is stamped.
        took=(took + pl.col("needed").clip(upper_bound=0)).clip(0),
        binds=pl.col("needed_at") <= pl.col("until"),  # else it ends after the last step
    )
    arrivals, needs, ns = (ints(rows, column) for column in ("arrival", "need", "took"))
    binds = rows["binds"].to_numpy()
    graph.connect(_NO_RANK, Edge.FIXED, arrivals[binds], needs[binds], ns[binds])
    awaited = binds[own] & (ints(rows, "start")[other] < ints(rows, "needed_at")[own])
    own, other = own[awaited], other[awaited]
    graph.connect(_NO_RANK, Edge.FIXED, arrivals[other], needs[own], ns[own])
    joint = rows.drop_nulls("instance")
    numbers, index = np.unique(ints(joint, "instance"), return_inverse=True)
    joint = joint.with_columns(meeting=graph.nodes(len(numbers))[index])
    graph.connect(_NO_RANK, Edge.FIXED, ints(joint, "arrival"), ints(joint, "meeting"))
    ends = (ints(joint.filter("meets", "binds"), name) for name in ("meeting", "need", "took"))
    graph.connect(_NO_RANK, Edge.FIXED, *ends)


@dataclass(frozen=True)
class PassTable:
    """`passes` has the columns of `timed_passes` on the common clock, by rank and time, and:

    stage, replica  the rank's place, each counted from 0
    pipeline        the first stage's rank
    ns              the pass's own time, without any in which it was blocked
    """

    mesh: Mesh
    steps: list[int]  # consecutive
    passes: pl.DataFrame
    matching: Matching

    @cached_property
    def collectives(self) -> pl.DataFrame:
        """The matching's rows of these steps. They are many, so only a replay asks for them."""
        step, spans = _step(self.matching), self.passes.group_by("rank")
        within = spans.agg(since=pl.min("step_start"), until=pl.max("step_end"))
        overlaps = (pl.col("end") >= pl.col("since")) & (pl.col("start") <= pl.col("until"))
        chosen = pl.col("step").is_in(self.steps) & overlaps
        rows = self.matching.rows.collect(
            lambda batch: batch.with_columns(step).join(within, on="rank").filter(chosen)
        )
        return rows.sort("serial")

    @cached_property
    def pairs(self) -> pl.DataFrame:
        return transfers.renumbered(self.matching.pairs, self.collectives["serial"])

    @cached_property
    def ranks(self) -> list[int]:
        return self.passes["rank"].unique().sort().to_list()

    @cached_property
    def replay(self) -> PassReplay:
        return PassReplay(self.passes, self.collectives, self.pairs)

    @cached_property
    def microbatches(self) -> int:
        forward = self.passes.filter(kind="forward").group_by("rank", "step")
        counts = forward.agg(pl.col("microbatch").n_unique())["microbatch"]
        return int(counts.mode().sort()[0]) if len(counts) else 0


def find_pass_table(ranks: Sequence[Rank], mesh: Mesh, matching: Matching) -> PassTable | None:
    """Gathers the passes, if several ranks show them and communicate where they compute."""
    if len(ranks) < 2:
        return None
    frames: list[pl.DataFrame] = []
    for rank in ranks:
        shifted = pl.col("step") - matching.step_shifts.get(rank.number, 0)
        aligned = pl.col(_TIMES) + matching.offsets.get(rank.number, 0)
        is_wanted = pl.col("step").is_in(frames[0]["step"].unique().implode()) if frames else True
        found = (
            each.with_columns(shifted, aligned).filter(is_wanted)
            for window in rank.timed
            if (each := window.passes) is not None
            and (not window.device_events or window.collectives["on_device"].all())
        )
        if (own := max(found, key=len, default=None)) is None or own.is_empty():
            return None
        frames.append(own.with_columns(**_place(rank.number, mesh)))
    passes = pl.concat(frames).with_columns(
        replica=pl.col("replica").rank("dense").cast(pl.Int64) - 1,
        ns=pl.col("own_end") - pl.col("own_start"),
    )
    step = _step(matching)
    counts = matching.rows.collect(lambda batch: batch.group_by(step).len()).drop_nulls()
    per_step = int(counts["len"].sum()) // max(counts["step"].n_unique(), 1)
    if not (steps := _shared_steps(passes)[: max(_MOST_COLLECTIVES // max(per_step, 1), 1)]):
        return None
    workers = PassTable(mesh, steps, passes.filter(pl.col("step").is_in(steps)), matching)
    passes = _of_a_pipeline(workers) if mesh.stages > 1 else workers.passes
    return replace(workers, passes=passes.with_columns(pl.col("chunk").fill_null(0)))


def _step(matching: Matching) -> pl.Expr:
    """A collective's step, as the first rank numbers it."""
    return (pl.col("counted_step") - by_rank(matching.step_shifts)).alias("step")


def _place(rank: int, mesh: Mesh) -> dict[str, pl.Expr]:
    place = {"rank": rank, "stage": mesh.stage(rank), "replica": mesh.replica(rank)}
    place["pipeline"] = mesh.group(rank, "pipeline")[0]
    return {name: pl.lit(number, pl.Int64) for name, number in place.items()}


def _shared_steps(passes: pl.DataFrame) -> list[int]:
    """The longest run of steps that every rank has, with no gap between them."""
    steps = passes.unique(["rank", "step"]).sort("rank", "step_start")
    follows = pl.col("step_start") == pl.col("step_end").shift(1).over("rank")
    steps = steps.with_columns(follows=follows.fill_null(False))
    steps = steps.group_by("step").agg(pl.len(), pl.col("follows").all(), pl.min("step_start"))
    whole = pl.col("len") == passes["rank"].n_unique()
    steps = steps.sort("step_start").with_columns(run=(~pl.col("follows") | ~whole).cum_sum())
    steps = steps.filter(whole).filter(pl.col("run") == pl.col("run").mode().min())
    return steps["step"].to_list()


def _of_a_pipeline(workers: PassTable) -> pl.DataFrame:
    """Where no range names the passes, the messages tell which are real, and their chunks."""
    if (passes := workers.passes)["chunk"].count() or workers.pairs.is_empty():
        return passes
    receives = workers.collectives[workers.pairs["recv"]]
    received = receives.group_by("rank", "step").agg(pl.len(), arrived=pl.min("end"))
    passes = passes.join(received, on=["rank", "step"], how="left", maintain_order="left")
    has_input = (pl.col("end") > pl.col("arrived")).fill_null(True)
    passes = passes.filter((pl.col("stage") == 0) | has_input)
    first = passes.filter(stage=0, kind="backward").group_by("rank", "step")
    counts = first.agg(count=pl.len(), received=pl.first("len")).drop_nulls()
    usual = counts.group_by("count", "received").len().sort("len")
    chunks = _chunks(*usual.row(-1)[:2]) if len(usual) else 1
    # Interleaving takes a micro-batch for each stage through one chunk, and then the next.
    turn, stages = pl.int_range(pl.len()).over("rank", "step", "kind"), pl.max("stage") + 1
    chunk = turn // stages % chunks
    return passes.drop("len", "arrived").with_columns(
        microbatch=turn // (stages * chunks) * stages + turn % stages,
        chunk=pl.when(kind="forward").then(chunk).otherwise(chunks - 1 - chunk),
    )


def _chunks(passes: int, received: int) -> int:
    """The first stage gets each backward pass's input, and each forward's but the first chunk's."""
    if received % passes == 0:
        return 1
    tensors = received // (2 * passes) + 1  # in a message
    microbatches = 2 * passes - received / tensors
    chunks = passes / microbatches
    return int(chunks) if chunks.is_integer() else 1
