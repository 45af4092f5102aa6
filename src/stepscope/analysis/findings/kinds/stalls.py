"""Findings about calls that stall the device: `sync`, `gc`, `allocator` and `copy`."""

import re
from collections.abc import Iterator

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.rank.job_setup import Setup
from stepscope.common.text import amount

_LEVELS = ("work", "operator", "range", "line")
_MANY_CALLS = 100
FREEZE = Fix(
    "gc_freeze",
    "Call gc.freeze() after set-up, or gc.disable() and run gc.collect() on all ranks in the "
    "same step every few hundred steps.",
    "Freezing long-lived objects",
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
