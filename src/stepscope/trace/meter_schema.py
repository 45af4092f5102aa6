"""The tables of one rank's meter log. What the meter did not measure is null."""

from dataclasses import dataclass
from typing import get_args

import polars as pl

from stepscope.common import meter_log
from stepscope.common.errors import Notice
from stepscope.trace.schema import Schema

EXCLUSIONS = (*get_args(meter_log.Exclusion), "other")  # other: a later release's reason
AMOUNT = "amount:"  # starts the name of a Float64 column for each amount, as in "amount:tokens"

# A step starts when its batch is asked for, so its wait for input comes before its body.
STEPS: Schema = {
    "attempt": pl.Int32(),  # 0, then one more for each time that the run was resumed
    "step": pl.Int64(),  # as in the trace's markers; a resumed run may repeat numbers
    "start_ns": pl.Int64(),  # the host's wall clock
    "time_ns": pl.Int64(),  # start to start, without pauses
    "body_ns": pl.Int64(),  # host time inside `with meter.step`, with any waits and gc in there
    "input_ns": pl.Int64(),  # on a GPU, only as far as the device sat idle
    "gc_ns": pl.Int64(),  # host time, some of which a GPU's queue may hide
    "cpu_ns": pl.Int64(),  # CPU time of the training thread, over the whole step
    "peak_memory_bytes": pl.Int64(),  # the highest so far
    "model_flops": pl.Float64(),
    "hardware_flops": pl.Float64(),
    "peak_flops": pl.Float64(),
    "excluded": pl.Enum(EXCLUSIONS),  # null for a timed step
}

PAUSES: Schema = {
    "attempt": pl.Int32(),
    "step": pl.Int64(),
    "name": pl.String(),
    "time_ns": pl.Int64(),
}


@dataclass
class Attempt:
    """One Meter's lifetime."""

    index: int
    id: str
    rank: int
    world_size: int | None
    replicas: int  # ranks that work on the same batch
    host: str | None
    device: str | None = None  # None for the CPU
    memory_bytes: int | None = None
    dtype: str | None = None
    peak_flops: float | None = None


@dataclass
class MeterLog:
    source: str
    attempts: list[Attempt]
    steps: pl.DataFrame
    pauses: pl.DataFrame
    notices: list[Notice]

    @property
    def rank(self) -> int:
        return self.attempts[-1].rank

    @property
    def device(self) -> str | None:
        return self.attempts[-1].device

    @property
    def amounts(self) -> list[str]:
        return [name.removeprefix(AMOUNT) for name in self.steps.columns if name.startswith(AMOUNT)]
