"""The `input` finding: training waits for data."""

from collections.abc import Iterator

from msgspec.structs import replace

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.loader import Loader
from stepscope.common.text import format_ms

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


def find(job: Job) -> Iterator[Finding]:
    loader = Loader.of(job)
    fix, floor_ms = for_loader(job), loader.floor_ms
    assumption = f"loading scales with the workers, down to {format_ms(floor_ms)} a step"
    if fix is _PERSISTENT:
        floor_ms = loader.rest_ms + loader.wait_ms - loader.restarts_ms
        assumption = "an epoch's first batch comes as quickly as the others"
    elif fix is _NO_CORES:
        assumption = "the loader then keeps up with the step"
    opening = "Training waits for data for"
    found = lost_time.measured(job, "input", opening, fix, assumption)
    for finding in (*found, *lost_time.latent(job, "input", fix)):
        evidence = [*finding.evidence, *_use(loader)]
        yield replace(finding, floor_ms=floor_ms, evidence=evidence, shares=Shares(0.75, 1, 1.05))


def _use(loader: Loader) -> Iterator[str]:
    if loader.is_decoding is not None:
        doing = "decoding" if loader.is_decoding else "reading or waiting"
        yield f"loading is mostly {doing}: it computes {loader.cpu_share:.0%} of the time"
    if (use := loader.use) and use.disk_wait_ns:
        yield f"the workers wait for the disk {use.disk_wait_ns / use.worker_ns:.0%} of the time"


def for_loader(job: Job) -> Fix:
    loader, setup = Loader.of(job), job.setup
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
