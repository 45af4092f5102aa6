"""The changes whose effect can be predicted, and the gain of those that need only the passes."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Self

import polars as pl
from msgspec import Struct

from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.imbalance import evened
from stepscope.analysis.measure.pass_table import PassTable
from stepscope.common.causes import REMOVABLE
from stepscope.common.errors import UsageError
from stepscope.common.text import compile_pattern

_SCALE = re.compile(r"(kernel|operator|region):(.+)=([^=]+)", re.DOTALL)
_LARGEST_FACTOR = 1e6
_MICROBATCHES = range(1, 4097)


class Scale(Struct, frozen=True):
    kind: str
    pattern: re.Pattern[str]
    factor: float

    @classmethod
    def of_operator(cls, name: str, factor: float) -> Self:
        return cls("operator", re.compile(f"^{re.escape(name)}$"), factor)

    def __str__(self) -> str:
        return f"{self.kind}:{self.pattern.pattern}={self.factor:g}"


class Change(Struct, frozen=True):
    remove: tuple[str, ...] = ()
    scale: tuple[Scale, ...] = ()
    microbatches: int | None = None

    def __bool__(self) -> bool:
        return bool(self.remove or self.scale or self.microbatches)

    def __add__(self, other: "Change") -> "Change":
        causes = tuple(dict.fromkeys(self.remove + other.remove))
        return Change(causes, self.scale + other.scale, other.microbatches or self.microbatches)

    @property
    def within_ranks(self) -> "Change":
        """This change without the parts that move work between ranks or micro-batches."""
        return Change(tuple(cause for cause in self.remove if cause != "imbalance"), self.scale)

    @classmethod
    def parse(
        cls,
        remove: str | Iterable[str],
        scale: str | Iterable[str],
        microbatches: int | None = None,
    ) -> Self:
        if microbatches is not None and microbatches not in _MICROBATCHES:
            raise UsageError(
                f"--microbatches takes a number from 1 to {_MICROBATCHES[-1]}, not {microbatches!r}"
            )
        causes = tuple(dict.fromkeys([remove] if isinstance(remove, str) else remove))
        for cause in causes:
            if cause == "bubble":
                raise UsageError("a bubble cannot be removed; shrink it with --microbatches N")
            if cause not in REMOVABLE:
                raise UsageError(f"--remove takes one of {', '.join(REMOVABLE)}, not {cause!r}")
        scales = tuple(map(_parse_scale, [scale] if isinstance(scale, str) else scale))
        return cls(causes, scales, microbatches and int(microbatches))


def _parse_scale(text: str) -> Scale:
    found = _SCALE.fullmatch(text)
    try:
        factor = float(found[3]) if found else math.nan
    except ValueError:
        factor = math.nan
    if found is None or not 0 <= factor <= _LARGEST_FACTOR:
        raise UsageError(
            "--scale takes KIND:REGEX=FACTOR, where KIND is kernel, operator or region and FACTOR "
            f"is from 0 to {_LARGEST_FACTOR:g}, such as kernel:gemm=0.5; not {text!r}"
        )
    return Scale(found[1], compile_pattern(found[2], "--scale"), factor)


def workers_for(job: Job, change: Change) -> PassTable:
    """Raises if the job's traces cannot tell what the change would do."""
    if count := change.microbatches:
        if not job.pipeline:
            raise UsageError("--microbatches needs traces of all stages of a pipeline")
        if not (schedule := job.pipeline.schedule):
            raise UsageError(
                "--microbatches predicts GPipe, 1F1B and interleaved 1F1B, and these stages ran "
                "their passes in another order"
            )
        if not schedule._replace(microbatches=count).is_possible:
            raise UsageError(
                f"--microbatches: {schedule.name} cannot run {count} on {schedule.stages} stages; "
                f"take a multiple of {schedule.stages}"
            )
    if not job.workers or (job.mesh.stages > 1 and not job.pipeline):
        raise UsageError(
            "--remove imbalance needs traces of several ranks, with all stages of a pipeline, that "
            "show their forward and backward passes; try --remove straggler"
        )
    return job.workers


def gain_ms(job: Job, change: Change, factors: Mapping[int, float]) -> float:
    """`factors` is what other changes do to the passes of some ranks, and so of their stages."""
    workers = workers_for(job, change)
    own = pl.col("rank").replace_strict(factors, default=None, return_dtype=pl.Float64)
    factor = pl.coalesce(own, own.mean().over("stage"), 1.0) if factors else 1.0
    pass_ns = workers.passes.select(pl.col("ns") * factor).to_series().to_numpy()
    gain = 0.0
    if "imbalance" in change.remove:
        before, pass_ns = workers.replay.step_ms(pass_ns), evened(workers, pass_ns)
        gain = before - workers.replay.step_ms(pass_ns)
    if change.microbatches and job.pipeline:
        gain += job.pipeline.gain_ms(change.microbatches, pass_ns)
    return gain


def pass_assumptions(change: Change) -> list[str]:
    even = "imbalance: in each step, all forward passes take their mean time, and all backward too"
    cut = (
        "microbatches: a pass shrinks in proportion to its micro-batch, which is too hopeful once "
        "that no longer fills the device"
    )
    return ([even] if "imbalance" in change.remove else []) + ([cut] if change.microbatches else [])
