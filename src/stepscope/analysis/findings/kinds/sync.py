"""The `sync` finding: a blocking call drains the device's queue."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.job.job import Job


def find(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "sync"):
        places = loss.where("work", "operator", "range", "line")
        finding = loss.finding(
            f"The host stops to wait for the device, which then runs dry for {loss.amount}.",
            [loss.times(loss.count, "blocking call"), *places],
            _fix(loss),
            "blocking calls return at once",
        )
        yield replace(finding, spares_the_host=False)


def _fix(loss: lost_time.Loss) -> Fix:
    operator, copies = loss.top("operator"), loss.causes.filter(cause="sync", level="copy")
    # Where no operators were recorded, the copy that a sync waits for tells what made it.
    reads, uploads = (
        sum(loss.part("copy", name)[0] for name in set(copies["name"]) if way in name) > loss.ms / 3
        for way in ("DtoH", "HtoD")
    )
    if loss.part("loops")[0] > loss.ms / 2:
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
