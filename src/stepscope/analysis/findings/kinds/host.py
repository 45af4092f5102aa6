"""The `host` finding: the device waits for launches, or on a CPU, Python runs between operators."""

import re
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import CHANGES_ROUNDING, Finding, Fix, Place, Shares
from stepscope.analysis.findings.kinds.failure import ASYNC_SAVE
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.rank.evidence import time_by_cause
from stepscope.analysis.rank.job_setup import COMPILED_REGION, Setup
from stepscope.common.causes import CAUSES
from stepscope.common.records.log_events import StackSamples
from stepscope.common.text import format_ms
from stepscope.trace.derived.loading import LONG_GAP_NS
from stepscope.trace.intervals import Intervals

_MANY_LAUNCHES = 10
_SLOW_LAUNCH_MS = 0.5
_SLOW_CALL_MS = 1.0
_FOR_LAUNCHES = ("compile_with_graphs", "cuda_graphs", "capture_the_rest", "server_graphs")
_SHARES = {  # by the fix's id
    **dict.fromkeys(("compile", "larger_batches"), Shares(0, 0.4, 0.8)),
    **dict.fromkeys((*_FOR_LAUNCHES, "static_cache", "one_program"), Shares(0.4, 0.75, 0.95)),
}
_OTHER_SHARES = Shares(0.6, 0.9, 1)
_ASSUMED = "the fix removes as much of the host's own work as such fixes usually do"

ALREADY_COMPILED = Fix("compiled_above", "The compiling above brings this too.")
STATIC_CACHE = Fix(
    "static_cache",
    f'Let generate() compile its step: pass cache_implementation="static". {CHANGES_ROUNDING}',
    "A static cache",
    once_compiled=ALREADY_COMPILED,
)
WHOLE_TENSORS = Fix(
    "whole_tensors",
    "Replace loops over elements with operations on whole tensors, or put @torch.compile on the "
    f"function. {CHANGES_ROUNDING}",
    "Working on whole tensors",
    once_compiled=ALREADY_COMPILED,
)
_ADD_GRAPHS = Fix(
    "cuda_graphs",
    'Add CUDA graphs to the compiled model: compile it with mode="reduce-overhead".',
    "CUDA graphs",
)
# A replay overwrites its outputs, and so the gradients of the pass before.
_KEEP_GRADIENTS = (
    "you accumulate gradients, first set p.grad = torch.zeros_like(p) for each parameter, and "
    "clear them with optimizer.zero_grad(set_to_none=False)."
)
_PREPARE = Fix(
    "prepare_in_loader",
    "Move that preparation out of the step: into DataLoader(dataset, num_workers=4).",
    "Preparing batches in loader workers",
)
_FUSE_OPTIMIZER = Fix(
    "quicker_optimizer",
    "The time is the optimizer's: use torch.optim.AdamW(params, fused=True), which Adam and "
    f"SGD take too, or take slow work out of its step and hooks. {CHANGES_ROUNDING}",
)
_LIGHTEN_OPTIMIZER = Fix(
    "lighter_optimizer",
    "The time is the optimizer's, though it is fused: take slow work out of its step and hooks, "
    "and give it fewer parameter groups.",
)
# By what is found in the names of the lines, ranges or operators in which the host's time goes.
_FOR_PLACES = {
    r"save_(checkpoint|model|pretrained|state)|safetensors|torch\.save": ASYNC_SAVE,
    r"wandb|tensorboard|mlflow|tqdm|logging|\blog(_\w+)?$": Fix(
        "log_less", "Log less often: put it under `if step % 100 == 0:`.", "Logging less often"
    ),
    r"transforms\b|tokeniz|collat|preprocess|augment|image_proc|\b(PIL|cv2|datasets)/": _PREPARE,
    r"\b(get|next|load|make|fetch|sample)_(batch|data)\w*$": _PREPARE,
    r"try_to_block|block_until_ready": Fix(
        "block_later",
        "The host waits there for transfers or other devices: block only after the loop, and "
        "place inputs once with jax.device_put(x, sharding).",
    ),
    r"^aten::(to|_to_copy|copy_|pin_memory)$": Fix(
        "pin_memory",
        "Convert and pin in the loader: DataLoader(..., pin_memory=True), then "
        "batch.to(device, non_blocking=True).",
    ),
    r"CPUAdam|cpu_adam": Fix(
        "no_offloading", "The optimizer runs on the CPU: drop offload_optimizer if memory allows."
    ),
    r"^Optimizer\.step#": _FUSE_OPTIMIZER,
    r"^gloo:|^c10d::\w*barrier": Fix(
        "no_barriers",
        'The host waits for other ranks: drop barriers from the step, and use backend="nccl".',
    ),
}
_FEWEST_SAMPLES = 2


def find(loaded: LoadedJob) -> Iterator[Finding]:
    job = loaded.job.training
    if loss := lost_time.traced(job, "host"):
        if not loss.places["line"] and loss.is_mostly("long_gaps"):
            loss.places["line"] = _sampled_lines(loaded, loss.ranks)
        finding = _beside_a_device(job, loss) if job.has_device else _on_a_cpu(job, loss)
        yield replace(finding, shares=_SHARES.get(finding.fix.id, _OTHER_SHARES))
    fix = _for_launches(job.setup) if job.has_device else _for_python(job.setup)
    yield from lost_time.latent(job, "host", fix=fix, shares=_SHARES.get(fix.id, _OTHER_SHARES))


def _on_a_cpu(job: Job, loss: lost_time.Loss) -> Finding:
    fix = _for_known_place(loss) or _for_python(job.setup)
    if loss.is_mostly("long_gaps"):  # which no compiler shortens
        fix = _for_long_gaps(job, loss, before_uploads=False)
    uncovered = [f"no range or stack frame covers it: use {_stacks_option(job)}"]
    evidence = loss.where("operator", "range", "line") or uncovered
    message = f"Python between operators takes {loss.amount}."
    return loss.finding(message, evidence=evidence, fix=fix, assumption=_ASSUMED, problem="Python")


def _beside_a_device(job: Job, loss: lost_time.Loss) -> Finding:
    work_ms, pieces = loss.part("total", cause="work")
    launches = loss.times(loss.count, "launch", "launches")
    if work_ms and pieces:
        launches += f", with {format_ms(work_ms / pieces)} of compute each"
    assumption = _ASSUMED
    many = loss.count >= _MANY_LAUNCHES and loss.ms / loss.count < _SLOW_LAUNCH_MS
    if many and loss.part("long_gaps")[0] < loss.ms / 2:
        fix, problem = _for_launches(job.setup), "launching kernels"
        if job.setup.stacks and not job.meter:
            assumption += "; recording stacks slowed it"
    else:
        # Outside steps, a gap before an upload may as well be the making of the model.
        fix = _for_long_gaps(job, loss, job.has_markers and loss.is_mostly("before_uploads"))
        problem = CAUSES["host"].problem
    message = f"The device sits idle for {loss.amount} until the host launches its next work."
    evidence = [launches, *loss.where("operator", "range", "line")]
    return loss.finding(message, evidence=evidence, fix=fix, assumption=assumption, problem=problem)


def _for_python(setup: Setup) -> Fix:
    rest = "larger batches, and keep bookkeeping out of the step."
    if setup.compiled or setup.xla:
        return Fix("larger_batches", f"Use {rest}", "Larger batches")
    text = f"Use model = torch.compile(model) or {rest} {CHANGES_ROUNDING}"
    return Fix("compile", text, "Compiling", once_compiled=ALREADY_COMPILED)


def _for_launches(setup: Setup) -> Fix:
    if setup.xla:
        return Fix(
            "one_program",
            "Make the step one program, with jax.jit(step) or tf.function(step, jit_compile=True); "
            "if it is one, use larger batches.",
        )
    if setup.graphs:
        return Fix(
            "capture_the_rest",
            "CUDA graphs cover only a part of the step: capture the rest, or use a larger batch.",
        )
    if setup.serving:
        return Fix(
            "server_graphs",
            "Let the server replay CUDA graphs for such batches: in vLLM, no --enforce-eager.",
        )
    if setup.generating and not setup.compiled:
        return STATIC_CACHE
    if not setup.has_model and not setup.compiled:
        return WHOLE_TENSORS
    if setup.sharded:  # parameters that are gathered anew have no fixed address, as graphs need
        return _for_python(setup)
    graphs, caveat = _ADD_GRAPHS, ""
    if setup.accumulates or (setup.trains and not setup.operators):
        caveat = f" {'As' if setup.accumulates else 'If'} {_KEEP_GRADIENTS}"
        graphs = replace(graphs, text=graphs.text + caveat)
    if setup.compiled:
        return graphs
    text = 'Use model = torch.compile(model, mode="reduce-overhead"), or larger batches.'
    text += f"{caveat} {CHANGES_ROUNDING}"
    return Fix("compile_with_graphs", text, "Compiling with CUDA graphs", once_compiled=graphs)


def _for_known_place(loss: lost_time.Loss) -> Fix | None:
    """Returns the fix for work that its name gives away, if that is a good part of the time."""
    for pattern, fix in _FOR_PLACES.items():
        held = (
            sum(p.ms for p in own if re.search(pattern, p.name)) for own in loss.places.values()
        )
        if max(held) > loss.ms / 3:
            is_done = fix is _FUSE_OPTIMIZER and loss.job.setup.fused_optimizer
            return _LIGHTEN_OPTIMIZER if is_done else fix
    return None


def _for_long_gaps(job: Job, loss: lost_time.Loss, before_uploads: bool) -> Fix:
    """Returns the fix for idle time that is not spread over many launches."""
    setup, places = job.setup, loss.places
    if fix := _for_known_place(loss):
        return fix
    for chief in places["operator"][:1]:
        is_slow = chief.ms > loss.ms / 2 and chief.ms > _SLOW_CALL_MS * chief.count
        if is_slow and setup.xla:
            return Fix(
                "device_arrays",
                f"{chief.name} is slow to dispatch: pass it arrays that are on the device.",
            )
        if is_slow and not COMPILED_REGION.search(chief.name):
            return Fix(
                "slow_call",
                f"Single calls of {chief.name} are slow: warm it up, or look for CPU tensors.",
            )
    if before_uploads:
        sign = "The gaps end in copies to the device, as when a batch is made."
        return replace(_PREPARE, text=f"{sign} {_PREPARE.text}")
    if places["line"] or (setup.stacks and places["operator"]):
        return Fix(
            "move_work",
            "Move that work out of the step, to a thread or another process, or do it less often.",
            "Moving that out of the step",
        )
    stacks = "" if setup.stacks or setup.xla else f"use {_stacks_option(job)}, or "
    marker = "jax.profiler.TraceAnnotation" if setup.xla else "stepscope.region(name)"
    text = f"Record what the host does then: {stacks}put {marker} round the parts of the loop."
    return Fix("record_the_host", text, is_next_step=True)


def _stacks_option(job: Job) -> str:
    return "stepscope run --stacks" if job.logs else "with_stack=True"


def _sampled_lines(loaded: LoadedJob, ranks: list[int]) -> list[Place]:
    """Returns the lines of the first such rank that has samples, the costliest first."""
    for log in (each for each in loaded.job.logs if each.rank in ranks):
        events = [event for attempt in log.attempts for event in attempt.events_of(StackSamples)]
        trace = loaded.sample.get(log.rank) if events else None
        if trace is None or trace.breakdown.parts is None:
            continue
        idle = time_by_cause(trace)["host"]
        long = idle.ends - idle.starts >= LONG_GAP_NS
        gaps, origin = Intervals(idle.starts[long], idle.ends[long]), trace.identity.origin_ns
        hits = [
            (int(gaps.holds(np.array(times) + (event.start_ns - origin)).sum()), line)
            for event in events
            for line, times in event.details.at_ns.items()
        ]
        ms = gaps.total / len(trace.steps.table) / 1e6 / max(sum(n for n, _ in hits), 1)
        return [
            Place(line, n * ms, 1) for n, line in sorted(hits)[::-1][:5] if n >= _FEWEST_SAMPLES
        ]
    return []
