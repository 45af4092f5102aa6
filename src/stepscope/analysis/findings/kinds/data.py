"""Findings about the data: waiting for `input`, working on `padding`, and making a `rollout`."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import USUAL_SHARES, Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.pace import Loader
from stepscope.analysis.measure.actors import UPDATE, Iteration
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.rank import kernels
from stepscope.common.markers import REWARD, ROLLOUT, WEIGHT_SYNC
from stepscope.common.records.log_events import RolloutSetup
from stepscope.common.text import format_ms, format_rate

_PERSISTENT = Fix(
    "persistent_workers",
    "Each epoch starts the loader's workers anew: use DataLoader(..., persistent_workers=True).",
    "Persistent loader workers",
)
_NO_CORES = Fix(
    "cheaper_loading",
    "No core is free for another loader worker: decode and augment ahead of time or on the GPU, or "
    "give the job more cores.",
    "Cheaper loading",
)

_LEAST_PADDING = 0.1  # of the tokens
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

_LEAST_ROLLOUT_SHARE = 0.2
_SCORERS = 4
_ROLLOUT_SHARES = {"reuse_rollouts": Shares(0.75, 1, 1.15), "vllm": Shares(0.4, 1, 1.3)}
_OFF_POLICY = "Changes learning: the later updates are off-policy."
_VLLM = Fix(
    "vllm",
    'Generate with vLLM: GRPOConfig(use_vllm=True, vllm_mode="colocate"). Changes the samples.',
    "Generating with vLLM",
)
_OVERLAP = Fix(
    "overlap_rollouts",
    "Start the next rollout before the update, and ray.get it afterwards. Changes learning: the "
    "data is one step old.",
    "Generating during the update",
)
_PARALLEL_REWARDS = Fix(
    "parallel_rewards",
    f"Score the completions side by side, in a pool of {_SCORERS} processes, or in one batch if a "
    "model scores them.",
    "Scoring side by side",
)


def find_input(job: Job) -> Iterator[Finding]:
    loader = job.loader
    fix, floor_ms = for_loader(job), loader.floor_ms
    assumption = f"loading scales with the workers, down to {format_ms(floor_ms)} a step"
    if fix is _PERSISTENT:
        floor_ms = loader.rest_ms + loader.wait_ms - loader.restarts_ms
        assumption = "an epoch's first batch comes as quickly as the others"
    elif fix is _NO_CORES:
        assumption = "the loader then keeps up with the step"
    opening, shares = "Training waits for data for", Shares(0.75, 1, 1.05)
    fields = {"fix": fix, "assumption": assumption, "floor_ms": floor_ms, "shares": shares}
    for finding in lost_time.measured(job, "input", opening, **fields):
        yield replace(finding, evidence=[*finding.evidence, *_use(loader)])
    yield from lost_time.latent(job, "input", **fields)


def _use(loader: Loader) -> Iterator[str]:
    if loader.is_decoding is not None:
        doing = "decoding" if loader.is_decoding else "reading or waiting"
        yield f"loading is mostly {doing}: it computes {loader.cpu_share:.0%} of the time"
    if (use := loader.use) and use.disk_wait_ns:
        yield f"the workers wait for the disk {use.disk_wait_ns / use.worker_ns:.0%} of the time"


def for_loader(job: Job) -> Fix:
    loader, setup = job.loader, job.setup
    if loader.restarts_ms > loader.wait_ms / 2:
        return _PERSISTENT
    if setup.xla and loader.workers is None:
        text = "Prepare batches ahead of the step, as dataset.prefetch(2) does in tf.data."
        return Fix("prefetch", text, "Prefetching")
    if loader.advised <= (loader.workers or 0):
        return _NO_CORES
    cheaper = "or decode and augment ahead of time"
    if loader.is_decoding is False:
        cheaper = "or copy the data to a local disk"
    advised, times = loader.advised, " times as many" if loader.workers is None else ""
    enough = ""
    if loader.needed > advised:
        enough = f" It would take {loader.needed:,}{times or ' workers'} to keep up with the step."
    if setup.dali:
        text = f"DALI's CPU stage cannot keep up: give it {advised} times the num_threads, or read"
        return Fix("dali_threads", f"{text} from faster storage.{enough}", "A faster DALI stage")
    pinning = ", pin_memory=True" if job.has_device else ""
    call = f"DataLoader(dataset, num_workers={advised}{pinning})"
    if loader.workers == 0:
        text = f"The loader has no workers: use {call}.{enough}"
        return Fix("loader_workers", text, f"Using {advised} loader workers")
    if loader.workers:
        text = f"The loader cannot keep up with num_workers={loader.workers}: use {call}"
        return Fix("more_workers", f"{text}, {cheaper}.{enough}", f"Using {advised} loader workers")
    if loader.has_workers:
        text = f"The loader's workers cannot keep up: use {advised} times the num_workers"
        return Fix("more_workers", f"{text}, {cheaper}.{enough}", "More loader workers")
    text = f"Load ahead with {call}, or with {advised} times the workers if it has some.{enough}"
    return Fix("prefetch", text, "More loader workers")


class Padding(Struct):
    fraction: float
    grouping_saves_ms: float
    packing_saves_ms: float  # for the same real tokens


def find_padding(job: Job) -> Iterator[Finding]:
    fraction = job.meter.padding_fraction if job.meter else None
    if not fraction or fraction < _LEAST_PADDING or job.iteration:  # a rollout cannot be sorted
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
    if not (compute := job.breakdown["compute"]):
        return whole, "which is all but the wait for input"
    classes = kernels.class_table(job.table_parts("classes"))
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


def find_rollout(job: Job) -> Iterator[Finding]:
    if not (iteration := job.iteration):
        return
    parts = iteration.parts_ms
    step_ms = sum(parts.values())
    making = {name: parts[name] for name in (ROLLOUT, REWARD, WEIGHT_SYNC) if name in parts}
    if not making or sum(making.values()) < _LEAST_ROLLOUT_SHARE * step_ms:
        return
    most, chief = max((ms, name) for name, ms in making.items())
    fix, saving, assumption = _for_rollout(job, iteration, making, chief)
    evidence = [f"{name} {format_ms(ms)}" for name, ms in parts.items() if name != chief]
    if (rate := iteration.generated_tokens_per_s) and ROLLOUT in parts:
        evidence.append(f"{format_rate(rate * step_ms / parts[ROLLOUT])} tokens/s while generating")
    yield Finding(
        kind="rollout",
        ranks=[log.rank for log in job.logs],
        saving_ms=saving,
        message=f"The {chief} takes {format_ms(most)} a step ({most / step_ms:.0%}).",
        evidence=evidence,
        fix=fix,
        details=iteration,
        assumption=assumption,
        problem=f"the {' and '.join(n for n, ms in making.items() if ms > 0.02 * step_ms)}",
        shares=_ROLLOUT_SHARES.get(fix.id, USUAL_SHARES),
        lost_ms=max(sum(making.values()), saving),
        metered=True,
    )


def _for_rollout(
    job: Job, iteration: Iteration, making: dict[str, float], chief: str
) -> tuple[Fix, float, str]:
    """Returns the fix, its gain, and what that assumes."""
    setups = [e.details for each in job.logs[0].attempts for e in each.events_of(RolloutSetup)]
    if chief == REWARD:
        gain = making[REWARD] * (1 - 1 / _SCORERS)
        return _PARALLEL_REWARDS, gain, f"{_SCORERS} scorers run at once, each with a core"
    if chief == ROLLOUT and setups and not setups[-1].uses_vllm and job.logs[0].device:
        return _VLLM, making[ROLLOUT] * 2 / 3, "vLLM generates three times as fast"
    # The wait between actors is for each rollout too.
    halved = sum(ms for name, ms in iteration.parts_ms.items() if name != UPDATE) / 2
    hidden = min(making.get(ROLLOUT, 0), iteration.parts_ms.get(UPDATE, 0))
    if iteration.is_apart and hidden > halved / 2:
        return _OVERLAP, hidden, "the actors do not compete for a device"
    how = f": set num_iterations={2 * setups[-1].num_iterations}" if setups else ""
    text = f"Train on each rollout twice as often{how}. {_OFF_POLICY}"
    fix = Fix("reuse_rollouts", text, "Using each rollout twice")
    return fix, halved, "there are half as many rollouts for the same updates"
