"""The `padding` finding: the model works on tokens that the mask throws away."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.step_time import breakdown
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.rank.kernels import class_table
from stepscope.common.text import format_ms

_LEAST_FRACTION = 0.1
_GROUPING_REMOVES = 0.9  # of the padding
_LEAST_STEPS, _LEAST_SLOPE_ERRORS = 10, 5  # for the steps to show what a token costs
_LEAST_SPREAD = 0.05  # of their sizes
_PACK = "Or pack them, as TRL's packing=True does, with an attention kernel that keeps them apart."
_TO_THE_LONGEST = Fix(
    "pad_to_longest",
    'Pad each batch only to its longest sequence: use padding="longest" in the collator, and '
    'no padding="max_length" in the tokenizer.',
    "Padding only to the longest sequence",
)


class Padding(Struct):
    fraction: float
    grouping_saves_ms: float
    packing_saves_ms: float  # for the same real tokens


def find(job: Job) -> Iterator[Finding]:
    fraction = job.meter.padding_fraction if job.meter else None
    if not fraction or fraction < _LEAST_FRACTION or job.iteration:  # a rollout cannot be sorted
        return
    log = next(log for log in job.logs if log.steps["token_slots"].count())
    steps = timed_steps(log, "time_ns", "input_ns", "token_slots", "overhang_slots")
    steps = steps.filter(pl.col("token_slots") > 0).fill_null(0)
    if steps.is_empty():
        return
    slots = steps["token_slots"].to_numpy()
    scaling_ms, basis = _scaling_ms(job, slots, (steps["time_ns"] - steps["input_ns"]).to_numpy())
    lost = fraction * scaling_ms
    overhang = float(steps["overhang_slots"].to_numpy().sum() / slots.sum())
    fix, saving = _grouping(job), _GROUPING_REMOVES * lost
    if overhang > fraction / 3:  # grouping would leave every batch as wide as it is
        fix, saving = _TO_THE_LONGEST, overhang * scaling_ms
    yield Finding(
        kind="padding",
        ranks=[each.rank for each in job.logs],
        saving_ms=saving,
        message=f"{fraction:.0%} of the tokens are padding, which takes {format_ms(lost)} a step.",
        evidence=[
            f"a step has {slots.mean() * (1 - fraction):,.0f} real tokens in {slots.mean():,.0f}",
            f"packing would save {format_ms(lost)} for the same tokens",
        ],
        fix=fix,
        details=Padding(fraction, _GROUPING_REMOVES * lost, lost),
        assumption=f"{format_ms(scaling_ms)} of a step grows with its tokens, {basis}",
        problem="padding",
        shares=Shares(0.65, 1, 1.15),
        spares_the_host=False,
        lost_ms=lost,
        metered=True,
    )


def _scaling_ms(job: Job, slots: np.ndarray, work_ns: np.ndarray) -> tuple[float, str]:
    """Returns the part of a step that is in proportion to its tokens, and how that is known."""
    whole = float(work_ns.mean()) / 1e6
    if len(slots) >= _LEAST_STEPS and slots.std() > _LEAST_SPREAD * slots.mean():
        (slope, _), covariance = np.polyfit(slots, work_ns / 1e6, 1, cov=True)
        if slope > _LEAST_SLOPE_ERRORS * covariance[0, 0] ** 0.5:
            return min(float(slope * slots.mean()), whole), "as steps of different sizes show"
    if not (compute := breakdown(job)["compute"]):
        return whole, "which is all but the wait for input"
    classes = class_table.combine(job.table_parts("classes"))
    fixed = float(classes.filter(name="optimizer")["share"].sum())
    return compute * (1 - fixed), "which is its compute outside the optimizer"


def _grouping(job: Job) -> Fix:
    start = job.logs[0].attempts[-1].start
    version = start.versions.get("transformers", "") if start else ""
    how = "sort each few dozen batches' samples by length in a batch_sampler"
    if version:
        is_old = version.startswith(("4.", "5.0.", "5.1."))
        option = "group_by_length=True" if is_old else 'train_sampling_strategy="group_by_length"'
        how = f"in the Trainer's arguments, set {option}"
    return Fix(
        "group_by_length", f"Batch sequences of like length: {how}. {_PACK}", "Grouping by length"
    )
