"""A pipeline's schedule and bubble, and its step with another number of micro-batches."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.graph import Floats
from stepscope.analysis.measure.pass_table import PassTable
from stepscope.analysis.model import transfers
from stepscope.analysis.model.mesh import Ranks
from stepscope.analysis.model.statistics import mean_ms
from stepscope.trace.columns import ints

GPIPE, ONE_F_ONE_B, INTERLEAVED = "GPipe", "1F1B", "interleaved 1F1B"

_USUAL = 0.25  # a quantile: stalls do not multiply with the messages in which they show
_BANDWIDTH_BOUND_BYTES = 1 << 20


class Pass(NamedTuple):
    backward: bool
    chunk: int
    microbatch: int


class Schedule(NamedTuple):
    name: str
    stages: int
    microbatches: int
    chunks: int = 1  # parts of the model on each stage

    @property
    def ideal_bubble(self) -> float:
        """The share of the time in which equal stages idle."""
        return (self.stages - 1) / (self.chunks * self.microbatches + self.stages - 1)

    @property
    def is_possible(self) -> bool:
        """Interleaving takes the micro-batches in rounds of equal size."""
        return self.chunks == 1 or self.microbatches % self._rounds == 0

    @property
    def _rounds(self) -> int:
        return max(self.microbatches // self.stages, 1)

    def order(self, stage: int) -> list[Pass]:
        count, later = self.chunks * self.microbatches, self.stages - 1 - stage
        size = self.microbatches // self._rounds
        ahead = {
            GPIPE: count,
            ONE_F_ONE_B: later,
            INTERLEAVED: (self.chunks - 1) * size + 2 * later,
        }
        forward = [
            Pass(False, n // size % self.chunks, n // (size * self.chunks) * size + n % size)
            for n in range(count)
        ]
        backward = [Pass(True, self.chunks - 1 - each.chunk, each.microbatch) for each in forward]
        warmup = min(ahead[self.name], count)
        steady = [each for pair in zip(forward[warmup:], backward, strict=False) for each in pair]
        return forward[:warmup] + steady + backward[count - warmup :]

    def duration(self, pass_ns: Floats, transfer_ns: float) -> Floats:
        """Returns each pipeline's time. `pass_ns` is by stage, chunk, direction and pipeline."""
        queues = [deque(self.order(stage)) for stage in range(self.stages)]
        free = [np.zeros(pass_ns.shape[-1]) for _ in queues]
        last = self.chunks * self.stages - 1
        # When each pass has its input, by direction, place in the model and micro-batch.
        ready = {(False, 0, number): free[0] for number in range(self.microbatches)}
        for _ in range(2 * (last + 1) * self.microbatches):  # each round runs a pass at least
            for stage, queue in enumerate(queues):
                while queue:
                    backward, chunk, number = queue[0]
                    place = chunk * self.stages + stage
                    if (since := ready.pop((backward, place, number), None)) is None:
                        break
                    queue.popleft()
                    free[stage] = np.maximum(free[stage], since) + pass_ns[stage, chunk, +backward]
                    if place == last and not backward:
                        ready[True, last, number] = free[stage]
                    else:
                        following = place - 1 if backward else place + 1
                        ready[backward, following, number] = free[stage] + transfer_ns
            if not any(queues):
                break
        return np.asarray(np.max(free, axis=0))


class Pipeline(Struct, frozen=True):
    workers: PassTable
    schedule: Schedule | None  # None for one that is not among the usual
    idle_ms: list[float]  # a step, by stage: waiting for other stages while the batch is under way
    slowest: Ranks  # the pipeline that takes longest over its batch

    @property
    def bubble_ms(self) -> float:
        return sum(self.idle_ms) / len(self.idle_ms)

    @property
    def bubble_fraction(self) -> float:
        return self.bubble_ms / self.workers.replay.measured_ms

    def gain_ms(self, microbatches: int, pass_ns: Floats) -> float:
        """Predicts the gain from so many micro-batches, where the passes now take `pass_ns`.

        Compute shrinks with its micro-batch, as does a large transfer. The gaps in it stay.
        """
        assert self.schedule
        now, workers = self.schedule, self.workers
        passes = workers.passes.with_columns(
            gaps=(pl.col("ns") - pl.col("busy")).clip(0, pl.Series(pass_ns)),
            took=pl.col("end") - pl.col("start") - pl.col("ns") + pl.Series(pass_ns),
            between=(pl.col("own_start") - pl.col("own_end").shift(1)).over("rank", "step"),
            backward=pl.col("kind") != "forward",
            pipeline=pl.col("pipeline").rank("dense") - 1,
        ).filter(pl.col("chunk") < now.chunks)
        keys = ("stage", "chunk", "backward", "pipeline")
        means = passes.group_by(keys).agg(
            took=(pl.col("took") - pl.col("gaps")).mean(),
            between=pl.median("between").fill_null(0).clip(0) + pl.mean("gaps"),
        )
        took, between = np.zeros((2, now.stages, now.chunks, 2, means["pipeline"].n_unique()))
        places = tuple(ints(means, key) for key in keys)
        took[places], between[places] = means["took"], means["between"]
        received = workers.collectives[workers.pairs["recv"]]
        transfer = received["transfer"].quantile(_USUAL) or 0
        shrink = now.microbatches / microbatches
        is_large = (received["bytes"].quantile(0.5) or 0) >= _BANDWIDTH_BOUND_BYTES
        before = now.duration(took + between, transfer)
        then = now._replace(microbatches=microbatches)
        after = then.duration(took * shrink + between, transfer * (shrink if is_large else 1))
        return float(before.max() - after.max()) / 1e6


def find_pipeline(workers: PassTable) -> Pipeline | None:
    """Measures the pipelines whose stages were all traced. Returns None if there is none."""
    whole = pl.col("stage").n_unique().over("pipeline", "step") == workers.mesh.stages
    passes = workers.passes.filter(whole)
    if passes.is_empty() or workers.pairs.is_empty() or not workers.replay.measured_ms:
        return None
    idle = _idle(passes, workers.collectives).sort("stage").partition_by("stage")
    spans = passes.group_by("pipeline", "step").agg(ns=pl.max("end") - pl.min("start"))
    slowest = spans.group_by("pipeline").agg(pl.sum("ns")).sort("ns", "pipeline")["pipeline"][-1]
    idle_ms, ranks = [mean_ms(own, "idle") for own in idle], workers.mesh.group(slowest, "pipeline")
    return Pipeline(workers, _schedule(passes, workers), idle_ms, ranks)


def _schedule(passes: pl.DataFrame, workers: PassTable) -> Schedule | None:
    """Recognises the schedule by each stage's most usual order of passes."""
    orders = passes.group_by("stage", "rank", "step").agg(pl.col("kind") != "forward")
    usual = [
        list(Counter(map(tuple, own["kind"].to_list())).most_common(1)[0][0])
        for own in orders.sort("stage", "rank", "step").partition_by("stage")
    ]
    chunks = passes["chunk"].n_unique()
    for name in (INTERLEAVED,) if chunks > 1 else (ONE_F_ONE_B, GPIPE):
        schedule = Schedule(name, len(usual), workers.microbatches, chunks)
        planned = (schedule.order(stage) for stage in range(schedule.stages))
        if schedule.is_possible and [[each.backward for each in own] for own in planned] == usual:
            return schedule
    return None


def _idle(passes: pl.DataFrame, collectives: pl.DataFrame) -> pl.DataFrame:
    """Returns each rank's idle time in each step: in fill and drain, and between passes."""
    spans = passes.group_by("rank", "step").agg(
        pl.first("stage", "pipeline"), first=pl.min("start"), last=pl.max("end")
    )
    messages = collectives.filter(pl.col("messages").is_not_null()).join(spans, on=["rank", "step"])
    between = messages.filter(pl.col("end").is_between("first", "last", closed="right"))
    waits = between.group_by("rank", "step").agg(waited=transfers.exposed_wait().sum())
    under_way = (pl.max("last") - pl.min("first")).over("pipeline", "step")
    return spans.join(waits, on=["rank", "step"], how="left").select(
        "stage", idle=under_way - pl.col("last") + pl.col("first") + pl.col("waited").fill_null(0)
    )
