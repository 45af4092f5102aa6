"""`--remove imbalance` and `--microbatches`."""

from collections.abc import Mapping

import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.parallel.imbalance import evened
from stepscope.analysis.measure.parallel.pass_table import PassTable
from stepscope.analysis.replay.changes import Change
from stepscope.common.errors import UsageError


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


def assumptions(change: Change) -> list[str]:
    even = "imbalance: in each step, all forward passes take their mean time, and all backward too"
    cut = (
        "microbatches: a pass shrinks in proportion to its micro-batch, which is too hopeful once "
        "that no longer fills the device"
    )
    return ([even] if "imbalance" in change.remove else []) + ([cut] if change.microbatches else [])
