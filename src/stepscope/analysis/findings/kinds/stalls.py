"""Findings about what stalls a step: `sync`, `gc`, `allocator`, `copy` and `compile`."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.change_causes import Recompile
from stepscope.analysis.rank.job_setup import Setup
from stepscope.common.causes import WORTHWHILE_SHARE
from stepscope.common.text import amount, format_ms, format_ranks, plural

_LEVELS = ("work", "operator", "range", "line")
_MANY_CALLS = 100
FREEZE = Fix(
    "gc_freeze",
    "Call gc.freeze() after set-up, or gc.disable() and run gc.collect() on all ranks in the "
    "same step every few hundred steps.",
    "Freezing long-lived objects",
)

LOGGED_RECOMPILES, TRACED_RECOMPILES = "logged recompiles", "traced recompiles"  # topics
_LISTED_RECOMPILES = 20
_FOR_SIZES = Fix(
    "dynamic_shapes",
    "A size varies: pad batches to a few fixed shapes, or call "
    "torch._dynamo.mark_dynamic(x, dim), or compile with dynamic=True.",
)
_FOR_VALUES = Fix(
    "constant_guard",
    "Keep what that guard reads the same in every step: pass a number that changes as a tensor, "
    "or move it out of the compiled function.",
)
_FOR_EVALUATION = Fix(
    "eager_evaluation",
    "Evaluation gets compiled code of its own, once. If the run is too short to repay that, "
    'evaluate and generate under torch.compiler.set_stance("force_eager").',
)


def find_sync(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "sync"):
        yield loss.finding(
            f"The host stops to wait for the device, which then runs dry for {loss.amount}.",
            evidence=[loss.times(loss.count, "blocking call"), *loss.where(*_LEVELS)],
            fix=_for_sync(loss),
            assumption="blocking calls return at once",
            spares_the_host=False,
        )


def _for_sync(loss: lost_time.Loss) -> Fix:
    operator, copies = loss.top("operator"), loss.causes.filter(cause="sync", level="copy")
    # Where no operators were recorded, the copy that a sync waits for tells what made it.
    reads, uploads = (
        sum(loss.part("copy", name)[0] for name in set(copies["name"]) if way in name) > loss.ms / 3
        for way in ("DtoH", "HtoD")
    )
    if loss.is_mostly("loops"):
        return Fix(
            "read_once",
            "A loop reads one value at a time: compute on the whole tensor, or read it once with "
            "values = tensor.tolist().",
            "Reading them at once",
        )
    if re.search("item|_local_scalar_dense|is_nonzero", operator) or (reads and not operator):
        return Fix(
            "keep_on_device",
            "Keep values on the device, as in total += loss.detach(): no .item() or `if tensor:` "
            "a step; read them to log only.",
            "Keeping values on the device",
        )
    if re.search("nonzero|masked_select|unique|index", operator):
        return Fix(
            "static_shapes",
            "Avoid shapes that depend on values: use torch.where(mask, x, 0), not x[mask].",
        )
    if re.search("aten::(to|copy_|_to_copy)$", operator) or uploads or reads:
        return Fix(
            "non_blocking_copies",
            "Copy with x.pin_memory().to(device, non_blocking=True), make constants on the device "
            "once, and read results a step later.",
            "Copying without blocking",
        )
    return Fix(
        "remove_synchronize",
        "Remove the synchronize() from the step, or wait on an event a step later.",
        "Removing the synchronize",
    )


def find_gc(job: Job) -> Iterator[Finding]:
    opening = "Python's garbage collector holds up training for"
    return lost_time.measured(job, "gc", opening, fix=FREEZE, assumption="collections take no time")


def find_allocator(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "allocator"):
        yield loss.finding(
            f"The device sits idle for {loss.amount} while the host allocates and frees memory.",
            evidence=[loss.times(loss.count, "call"), *loss.where("work", "operator", "line")],
            fix=_for_allocator(loss.top("work"), loss.count),
            assumption="these calls take no time and wait for nothing",
        )


def _for_allocator(call: str, calls: float) -> Fix:
    if "Host" in call:
        return Fix(
            "pin_once",
            "Pinned memory is allocated in every step: make one buffer with "
            "torch.empty(shape, pin_memory=True), and reuse it.",
        )
    platform = "HIP" if call.startswith("hip") else "CUDA"
    if calls >= _MANY_CALLS:
        return Fix(
            "caching_allocator",
            f"The caching allocator is off or emptied: unset PYTORCH_NO_{platform}_MEMORY_CACHING, "
            "and remove torch.cuda.empty_cache().",
        )
    expanding = f"set PYTORCH_{platform}_ALLOC_CONF=expandable_segments:True"
    if "Free" in call:
        return Fix(
            "remove_empty_cache",
            f"Remove torch.cuda.empty_cache() from the loop; if memory is full, {expanding}.",
        )
    return Fix(
        "expandable_segments",
        f"The allocator's pool is growing. If that goes on past the first steps, {expanding}.",
    )


def find_copy(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "copy"):
        copies, chief = loss.times(loss.count, "copy", "copies"), loss.top("work")
        ms, moved = loss.part("bytes", chief)
        rate = [f"{amount(moved, 'B')} at {moved / ms / 1e6:,.1f} GB/s"] if ms and moved else []
        fix = _for_copy(chief, loss.is_mostly("parameters"), job.setup)
        yield loss.finding(
            f"Copies with no compute beside them take {loss.amount}.",
            evidence=[copies, *rate, *loss.where(*_LEVELS)],
            fix=fix,
            assumption="the copies run beside compute, or go",
            # Beside compute a copy still takes its time, or about half of it once it is pinned.
            floor_ms=loss.ms * {"side_stream": 1, "pin_memory": 0.5}.get(fix.id, 0),
            shares=Shares(0.4, 1, 1),
            spares_the_host=False,
        )


def _for_copy(name: str, of_parameters: bool, setup: Setup) -> Fix:
    if setup.xla:
        return Fix(
            "donate_arrays",
            "Keep arrays in device memory and in one layout, and donate_argnums those updated.",
        )
    if "HtoD" in name and of_parameters:
        return Fix(
            "no_offloading",
            "These are parameters, uploaded layer by layer: turn off CPU offloading, and shard "
            "them over more GPUs if they do not fit.",
        )
    if "Pageable" in name and "HtoD" in name:
        return Fix(
            "pin_memory",
            "Use DataLoader(..., pin_memory=True), and batch.to(device, non_blocking=True).",
            "Pinned memory",
        )
    if "HtoD" in name:
        return Fix(
            "side_stream",
            "Copy the next batch under torch.cuda.stream(side) meanwhile, or send fewer bytes.",
            "Copying on a side stream",
        )
    if "DtoH" in name:
        return Fix(
            "keep_on_device",
            "Keep results on the device, or use pinned.copy_(result, non_blocking=True).",
        )
    if "DtoD" in name and setup.compiled and setup.graphs:
        return Fix(
            "static_inputs",
            "Graphs copy their inputs in: reuse those, with torch._dynamo.mark_static_address(x).",
        )
    if name == "Memcpy":  # as torch's CUPTI monitor names them all
        return Fix(
            "record_copies",
            "This trace does not name their direction: record with torch's default profiler.",
            is_next_step=True,
        )
    fusing = "" if setup.compiled else ", or let torch.compile(model) fuse them away"
    return Fix("fewer_clones", f"Avoid clones and copies between buffers on the device{fusing}.")


class Recompiling(Struct):
    total_ms: float
    recompiles: list[Recompile]  # the costliest


def find_compiling(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "compile"):
        yield _traced_compiling(job, loss)
    yield from _logged_recompiles(job)  # logs name the guard that failed, which traces do not


def _traced_compiling(job: Job, loss: lost_time.Loss) -> Finding:
    parts = {"compile": loss.part("compiling"), "graph break": loss.part("graph_breaks")}
    counts = [f"{loss.times(n, noun)} ({format_ms(ms)})" for noun, (ms, n) in parts.items() if n]
    is_recompiling = parts["compile"][0] > parts["graph break"][0]
    subject = "Compiling again" if is_recompiling else "Going in and out of compiled graphs"
    return loss.finding(
        f"{subject} takes {loss.amount}.",
        evidence=[*counts, *loss.where("range", "line")],
        fix=_for_compiling(is_recompiling, job.setup),
        assumption="nothing is compiled again, and no time passes between graphs",
        topic=TRACED_RECOMPILES if is_recompiling else None,
    )


def _for_compiling(is_recompiling: bool, setup: Setup) -> Fix:
    if setup.xla:
        return Fix(
            "fixed_shapes",
            "Pad inputs to a few fixed shapes; JAX_EXPLAIN_CACHE_MISSES=1 says what changed.",
        )
    if is_recompiling:
        return Fix(
            "dynamic_shapes",
            "Run with TORCH_LOGS=recompiles to see what changed. For a size, call "
            "torch._dynamo.mark_dynamic(x, dim) or pad to fixed shapes.",
        )
    return Fix(
        "graph_breaks",
        "Run with TORCH_LOGS=graph_breaks to see each break, and move it out of the function.",
    )


def _for_guard(guard: str) -> Fix:
    if re.search(r"grad_mode|\.training\b", guard):
        return _FOR_EVALUATION
    return _FOR_SIZES if re.search("size|shape", guard) else _FOR_VALUES


def _logged_recompiles(job: Job) -> Iterator[Finding]:
    history = job.history
    if not (len(history.series.ns) and (late := history.late_recompiles)):
        return
    total, timed_ms = sum(each.cost_ms for each in late), history.series.ns.sum() / 1e6
    untimed = total - history.recompiling_ms * len(history.series.ns)
    if total < WORTHWHILE_SHARE * (timed_ms + untimed):
        return
    costs = Counter[str]()
    for each in late:
        costs[each.place] += round(each.cost_ms * 1e3)
    ((place, _),) = costs.most_common(1)
    own = [each for each in late if each.place == place]
    numbers = sorted({each.step or 0 for each in late})
    who = place if len(costs) == 1 else f"{place} and {plural(len(costs) - 1, 'other function')}"
    guard = own[0].guard
    yield Finding(
        kind="compile",
        ranks=sorted({rank for each in late for rank in each.ranks}),
        saving_ms=history.recompiling_ms or None,
        message=(
            f"torch.compile recompiled {who} in {'steps' if numbers[1:] else 'step'} "
            f"{format_ranks(numbers)}, which took {format_ms(total)}."
        ),
        evidence=[
            plural(len(late), "recompile"),
            f"in step {own[0].step:,} this guard failed: {guard}" if guard else "no guard named",
        ],
        fix=_for_guard(guard or ""),
        details=Recompiling(
            total, sorted(late, key=lambda each: -each.cost_ms)[:_LISTED_RECOMPILES]
        ),
        problem="the recompiles",
        cause="compile",
        topic=LOGGED_RECOMPILES,
        since_step=numbers[0],
    )
