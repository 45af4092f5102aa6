"""A job's recordings of memory, and what a report says of one: what happened, and the fix."""

from math import ceil, log2
from typing import get_args

import polars as pl
from msgspec.structs import replace

from stepscope.analysis.measure.leaks import Leak
from stepscope.analysis.model.ranks import Rank
from stepscope.analysis.rank.memory.usage import FailedAllocation, MemoryFix, MemoryUsage, Moment
from stepscope.common.records.snapshot_notes import ModelPart
from stepscope.common.text import format_bytes as size
from stepscope.trace.meter_schema import MeterLog

FULL_SHARE = 0.9  # the context, library buffers and fragments need the rest
RECORD = "`stepscope run --memory-stacks`"
_ENOUGH_SHARE = 0.1  # of the memory in use; an easier fix that frees this much is preferred
_STRANDED_SHARE = 0.05  # with less, the next allocation would fail instead
_MODEL_SHARE = 0.75  # of a device, so that a step has room beside its share of the model
_USABLE_SHARE = 0.99  # the context takes the rest
_OUTSIDE_SHARE = 0.2
_GRACE_NS = 10**9  # for a snapshot that is written after its log's end
_SEGMENT_BYTES = 20 << 20  # a smaller request may take this much of the device


def memory_usages(ranks: list[Rank], snapshots: list[MemoryUsage]) -> list[MemoryUsage]:
    """Returns the usage in each capture window that has memory events, and in each snapshot."""
    traced = [replace(w.memory, rank=r.number) for r in ranks for w in r.windows if w.memory]
    logs: dict[int | None, tuple[MeterLog, ...]] = {rank.number: rank.logs for rank in ranks}
    sizes = {
        rank.number: {window.identity.device_memory_bytes for window in rank.windows}
        | {log.attempts[-1].memory_bytes for log in rank.logs if log.device}
        for rank in ranks
    }
    is_alone = len({usage.source for usage in snapshots}) == 1 and len(ranks) <= 1
    usages = []
    for usage in snapshots:
        rank = next(iter(logs), 0) if usage.rank is None and is_alone else usage.rank
        known = (sizes[rank] if rank in sizes else set().union(*sizes.values())) - {None}
        size = usage.device_memory or (known.pop() if len(known) == 1 else None)
        usage = replace(usage, rank=rank, device_memory=size)
        for log in logs.get(rank, ()):
            usage = _with_metered_steps(usage, log)
        usages.append(usage)
    return traced + usages


def _with_metered_steps(usage: MemoryUsage, log: MeterLog) -> MemoryUsage:
    """Numbers the steps as the meter does, and tells whether any followed a failure."""
    failure = usage.failure
    when = (failure.moment if failure else usage.peak).unix_ns
    if when is None or (steps := _steps_of_process(log, when)).is_empty():
        return usage

    def numbered(moment: Moment) -> Moment:
        begun = steps.filter(pl.col("start_ns") <= (moment.unix_ns or when))
        if begun.is_empty():
            return replace(moment, step=None, time_in_step_ns=None)
        step, start, length = begun.select("step", "start_ns", "time_ns").row(-1)
        into = (moment.unix_ns or when) - start
        if len(begun) == len(steps) and into > length:  # a step that never ended is not logged
            step, into = step + 1, into - length
        return replace(moment, step=step, time_in_step_ns=into)

    if failure:
        later = steps.filter(pl.col("start_ns") > when, pl.col("excluded").ne_missing("failed"))
        went_on = failure.went_on or not later.is_empty()
        failure = replace(failure, moment=numbered(failure.moment), went_on=went_on)
    return replace(usage, peak=numbered(usage.peak), failure=failure, numbered=True)


def _steps_of_process(log: MeterLog, when: int) -> pl.DataFrame:
    """Returns the steps of the process that ran then: a restart is not the script going on."""
    starts = {
        each.index: each.start.process_start_ns or each.start.start_ns
        for each in log.attempts
        if each.start
    }
    began = max((start for start in starts.values() if start and start <= when), default=-1)
    own = [index for index, start in starts.items() if start == began]
    last = log.attempts[own[-1]] if own else None
    if last and last.end and last.end.at_ns + _GRACE_NS < when:
        own = []  # the snapshot is another run's
    steps = log.steps.select("attempt", "step", "start_ns", "time_ns", "excluded")
    return steps.filter(pl.col("attempt").is_in(own))


def what_happened(usage: MemoryUsage) -> str:
    if failure := usage.failure:
        free = "" if failure.device_free is None else f" and {size(failure.device_free)} free"
        went_on = " The script caught the error and went on." if failure.went_on else ""
        return (
            f"Memory ran out{_when(usage, failure.moment)}: {size(failure.requested)} was asked "
            f"for, with {size(failure.moment.allocated)} in use{free}.{went_on}"
        )
    whole = f" of the device's {size(usage.device_memory)}" if usage.device_memory else ""
    amount = f"{size(usage.peak.allocated)}{whole}"
    if _is_one_moment(usage):
        return f"{amount} is in use; with no history, the peak is unknown."
    peaks = "reaches at least" if usage.is_lower_bound else "peaks at"
    subject = "Memory" if usage.on_device else "Host memory"
    return f"{subject} {peaks} {amount}{_when(usage, usage.peak)}."


def conclusion(usage: MemoryUsage, leak: Leak | None) -> str:
    if leak:
        return stop_leak(leak)
    if usage.failure and not usage.failure.went_on:
        return after_failure(usage, usage.failure)
    peak, whole = usage.peak, usage.device_memory
    state = usage.state  # the step cannot use what other pools and streams keep
    kept = state.private_pool_bytes + state.other_streams_bytes if state else 0
    held = min(peak.allocated + kept, usage.peak_reserved or 0) if kept else peak.allocated
    if held - peak.allocated >= _OUTSIDE_SHARE * held and state:
        owner = "other streams' caches"
        if state.private_pool_bytes > state.other_streams_bytes:
            owner = "the private pools of CUDA graphs"
        room = f", which leaves {size(max(whole - held, 0))}" if whole else ""
        return f"Beside that, {owner} keep {size(held - peak.allocated)} reserved{room}."
    if whole and not usage.is_lower_bound and peak.allocated < FULL_SHARE * whole:
        times = 1 + (FULL_SHARE * whole - peak.allocated) / (usage.batch_bytes or float("inf"))
        about = f"{float(f'{times:.2g}'):,g}"
        batch = f", enough for a batch about {about} times as large" if times >= 1.1 else ""
        return f"There is room: the peak leaves {size(whole - peak.allocated)}{batch}."
    if whole and peak.allocated > _USABLE_SHARE * whole:  # as a virtual GPU allows
        return _make_room(peak, whole)
    if _is_one_moment(usage):
        return f"The room is unknown without a history of the peak: record one with {RECORD}."
    if whole and not usage.is_lower_bound:
        opening = f"Only {size(max(whole - peak.allocated, 0))} is left"
    elif usage.is_lower_bound:
        opening = "The room is unknown, as the trace leaves out what was held before it"
    else:
        opening = f"The room is unknown, as the {usage.recorded_in} does not give the device's size"
    if fix := best_fix(peak, 0):
        return f"{opening}; to need less, {_priced(fix)}."
    return f"{opening}; {RECORD} tells more of what holds the memory."


def stop_leak(leak: Leak) -> str:
    kept = f"which would free {size(leak.per_step)} more with every step"
    if leak.holder == "workers":
        return (
            "Find what the dataset keeps for each sample, and hold long lists in NumPy arrays, "
            f"since a worker copies each Python object that it reads, {kept}."
        )
    if leak.holder == "cache":
        return (
            "Blocks of ever new sizes are cached: pad batches to a few shapes, or add "
            f"expandable_segments:True to PYTORCH_CUDA_ALLOC_CONF, {kept}."
        )
    if leak.owners:
        return (
            f"Stop keeping the tensors from {leak.owners[0].place} past their step "
            f"(keep .item(), or nothing), {kept}."
        )
    return (
        f"Find what outlives its step, such as losses or outputs in a list, {kept}; "
        f"{RECORD} names the tensors."
    )


def after_failure(usage: MemoryUsage, failure: FailedAllocation) -> str:
    free, moment = failure.device_free or 0, failure.moment
    short = max(failure.requested - free, 0)
    whole = usage.device_memory or failure.reserved + free
    outside = whole - failure.reserved - free
    fix = best_fix(moment, short)
    if free >= failure.requested + _SEGMENT_BYTES:
        return (
            f"The device had {size(free)} free, so look for a limit on this process, such as "
            "set_per_process_memory_fraction, and raise it."
        )
    if outside >= max(short, _OUTSIDE_SHARE * whole):
        return (
            f"Other processes or libraries hold {size(outside)} of this device: find them with "
            "nvidia-smi, and move or end them to free it."
        )
    if sharding := _shard(failure.model_bytes, whole):
        return sharding
    enough = max(short, _STRANDED_SHARE * failure.reserved)
    if (idle := sum(failure.pools)) >= enough and (spare := sum(failure.pools[:-1])) >= short > 0:
        return (
            f"{len(failure.pools):,} CUDA graphs or private pools hold {size(idle)} idle: capture "
            "them all with one pool=torch.cuda.graph_pool_handle(), which would free about "
            f"{size(spare)}."
        )
    if idle >= max(enough, _OUTSIDE_SHARE * whole):
        return (
            f"The private pools of CUDA graphs hold {size(idle)} that other work cannot use: "
            "delete the graphs before such work, or capture it too, in the same pool."
        )
    stranded = f"up to {size(failure.stranded)} that is stranded between blocks in use"
    if not failure.expandable and failure.stranded >= enough:
        if "expandable_segments:True" not in failure.settings:
            more = f"{failure.settings}," if failure.settings else ""
            setting = f"PYTORCH_CUDA_ALLOC_CONF={more}expandable_segments:True"
            return f"Set {setting}, which would free {stranded}."
        if "max_split_size_mb" not in failure.settings:
            return (
                "Expandable segments were asked for, but this build of torch lacks them: set "
                f"PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128, which would free {stranded}."
            )
    if failure.requested > whole and not (fix and fix.kind == "chunked_loss"):
        return (
            f"This one tensor is larger than all the memory there is ({size(whole)}): check its "
            "shape, or compute it in pieces."
        )
    if not fix:
        return f"The snapshot cannot tell what holds the memory: run again with {RECORD}."
    advice = _priced(fix)
    advice = advice[0].upper() + advice[1:]
    if not usage.has_stacks and fix.kind in ("smaller_batch", "chunked_loss", "fused_optimizer"):
        return f"{advice} if what has no stack is the step's work; {RECORD} would tell."
    if fix.frees_bytes < short:
        return f"{advice}, though at least {size(short)} is missing."
    return f"{advice}."


def _shard(model: int, whole: int) -> str | None:
    """The fix for a model that no smaller batch would make fit."""
    if model <= FULL_SHARE * whole:
        return None
    times = 2 ** ceil(log2(model / (_MODEL_SHARE * whole)))
    return (
        f"The parameters, gradients and optimizer state need {size(model)} of the device's "
        f"{size(whole)}: shard the model over {times} times as many GPUs (FSDP), which leaves "
        f"{size(model // times)} on each."
    )


def _make_room(peak: Moment, whole: int) -> str:
    parameters, gradients, state = (peak.kinds.get(part, 0) for part in get_args(ModelPart))
    # Before the backward pass there are no gradients, and Adam's state is twice their size.
    if sharding := _shard(parameters + max(gradients, min(parameters, state // 2)) + state, whole):
        return sharding
    short = int(peak.allocated - FULL_SHARE * whole)
    if not (fix := best_fix(peak, short)):
        return f"Free about {size(short)}."
    rest = "" if fix.frees_bytes >= short else "; that alone is not enough"
    return f"To free about {size(short)}, {_priced(fix)}{rest}."


def best_fix(moment: Moment, needed: int) -> MemoryFix | None:
    enough = max(needed, _ENOUGH_SHARE * moment.allocated)
    largest = max(moment.fixes, key=lambda fix: fix.frees_bytes, default=None)
    return next((fix for fix in moment.fixes if fix.frees_bytes >= enough), largest)


def _priced(fix: MemoryFix) -> str:
    return f"{fix.fix}, which would free about {size(fix.frees_bytes)}"


def _is_one_moment(usage: MemoryUsage) -> bool:
    return usage.recorded_in == "snapshot" and usage.is_lower_bound


def _when(usage: MemoryUsage, moment: Moment) -> str:
    counted = "" if usage.numbered else " of the history"
    step = "" if moment.step is None else f" in step {moment.step:,}{counted}"
    running = moment.running
    if running.operator or running.region or running.line or running.backward:
        return f"{step}, {'at' if running.place == running.line else 'in'} {running.place}"
    return step
