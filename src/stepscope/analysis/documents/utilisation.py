"""MFU and HFU for the report."""

from dataclasses import dataclass
from typing import cast

from msgspec import Struct

from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.meter import missing_flops
from stepscope.common import flops, peaks
from stepscope.common.errors import Notice, UsageError
from stepscope.common.text import require_positive


@dataclass(frozen=True)
class FlopOptions:
    """What the user says of one device."""

    flops_per_step: float | None = None
    peak_flops: float | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        require_positive("--flops-per-step", self.flops_per_step)
        require_positive("--peak-flops", self.peak_flops)
        if self.dtype not in (None, *peaks.DTYPES):
            raise UsageError(
                f"--dtype must be one of {', '.join(peaks.DTYPES)}, not {self.dtype!r}"
            )


class Peak(Struct):
    flops: float
    dtype: str | None
    source: str


class Utilisation(Struct, kw_only=True):
    mfu: float | None
    hfu: float | None
    peak: Peak | None
    model_flops_per_step: float | None
    hardware_flops_per_step: float | None


def utilisation(
    job: Job, step_ms: float | None, options: FlopOptions
) -> tuple[Utilisation, list[Notice]]:
    """`step_ms` is the headline mean."""
    meter = job.meter
    profiled = cast(float | None, job.steps["flops"].mean()) if job.timed_ranks else None
    if missing_flops(job.logs):  # the profiler did not see them either
        profiled = None
    model = options.flops_per_step or (meter.model_flops_per_step if meter else None)
    hardware = (meter.hardware_flops_per_step if meter else None) or profiled
    devices = {rank.identity.device for rank in job.timed_ranks} - {None}
    device = (meter.device if meter else None) or (devices.pop() if len(devices) == 1 else None)
    peak = _peak(job, options, device) if model or hardware else None
    mfu, hfu = (
        flops.utilisation(amount / (step_ms / 1000), peak.flops)
        if amount and step_ms and peak
        else None
        for amount in (model, hardware)
    )
    notices = []
    # A CPU has no peak to look up, so its lack is news only to someone who asked for MFU.
    if (model or hardware) and not peak and (device or job.has_device or options.flops_per_step):
        name = repr(device) if device else "this device"
        message = f"no MFU or HFU: the peak of {name} is not known; give it with --peak-flops"
        notices.append(Notice("unknown_peak", None, 1, message))
    if max(mfu or 0, hfu or 0) > 1:
        message = "utilisation is above 100%: the FLOPs and the peak must be those of one device"
        notices.append(Notice("impossible_utilisation", None, 1, message))
    amounts = {"model_flops_per_step": model, "hardware_flops_per_step": hardware}
    return Utilisation(mfu=mfu, hfu=hfu, peak=peak, **amounts), notices


def _peak(job: Job, options: FlopOptions, device: str | None) -> Peak | None:
    if options.peak_flops:
        return Peak(options.peak_flops, options.dtype, "--peak-flops")
    dtype = options.dtype
    if dtype is None:
        if job.meter and job.meter.peak_flops:
            return Peak(job.meter.peak_flops, job.meter.dtype, "the meter")
        stated = {rank.identity.peak_flops for rank in job.timed_ranks}
        if len(stated) == 1 and (rate := stated.pop()):
            return Peak(rate, None, "the profile")
        dtype = job.meter.dtype if job.meter else None
    for candidate in [dtype] if dtype else ["bf16", "fp16"]:
        if rate := peaks.peak_flops(device, candidate):
            return Peak(rate, candidate, "the table" + "; dtype assumed, see --dtype" * (not dtype))
    return None
