"""The `copy` finding: copies with no compute beside them."""

from collections.abc import Iterator

from msgspec.structs import replace

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.rank.kernels.job_setup import Setup
from stepscope.common.text import amount


def find(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "copy"):
        copies, chief = loss.times(loss.count, "copy", "copies"), loss.top("work")
        ms, moved = loss.part("bytes", chief)
        rate = [f"{amount(moved, 'B')} at {moved / ms / 1e6:,.1f} GB/s"] if ms and moved else []
        finding = loss.finding(
            f"Copies with no compute beside them take {loss.amount}.",
            [copies, *rate, *loss.where("work", "operator", "range", "line")],
            _fix(chief, loss.part("parameters")[0] > loss.ms / 2, job.setup),
            "the copies run beside compute, or go",
        )
        # Beside compute a copy still takes its time, or about half of it once it is pinned.
        left = {"side_stream": 1, "pin_memory": 0.5}.get(finding.fix.id, 0)
        shares = Shares(0.4, 1, 1)
        yield replace(finding, floor_ms=left * loss.ms, shares=shares, spares_the_host=False)


def _fix(name: str, of_parameters: bool, setup: Setup) -> Fix:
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
