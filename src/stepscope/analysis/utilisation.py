"""MFU and HFU of traced steps."""

from dataclasses import dataclass
from typing import Any

from stepscope.analysis.job import Job
from stepscope.common import peaks
from stepscope.common.errors import Notice, UsageError

DTYPES = ("bf16", "fp16", "tf32", "fp32", "fp8")


@dataclass(frozen=True, kw_only=True)
class FlopOptions:
    """What the user says of one device."""

    flops_per_step: float | None = None
    peak_flops: float | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        for flag, value in (
            ("flops-per-step", self.flops_per_step),
            ("peak-flops", self.peak_flops),
        ):
            if value is not None and not 0 < value < float("inf"):
                raise UsageError(f"--{flag} must be a positive number, not {value}")
        if self.dtype not in (None, *DTYPES):
            raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")


def utilisation(
    job: Job, step_ms: float | None, options: FlopOptions, device: str | None
) -> tuple[dict[str, Any], list[Notice]]:
    """The report's keys `mfu`, `hfu` and `peak`. `step_ms` is the headline mean."""
    counted = job.steps["flops"].mean() if "flops" in job.steps.columns else None
    flops = {"mfu": options.flops_per_step, "hfu": counted if isinstance(counted, float) else None}
    peak = _peak(job, options, device) if any(flops.values()) else None
    result: dict[str, Any] = {
        key: amount / (step_ms / 1000) / peak["flops"] if amount and step_ms and peak else None
        for key, amount in flops.items()
    }
    notices = []
    if any(flops.values()) and not peak:
        name = repr(device) if device else "this device"
        message = f"no MFU or HFU: the peak of {name} is not known; give it with --peak-flops"
        notices.append(Notice("unknown_peak", None, 1, message))
    if any(value and value > 1 for value in result.values()):
        message = "utilisation is above 100%: the FLOPs and the peak must be those of one device"
        notices.append(Notice("impossible_utilisation", None, 1, message))
    return {**result, "peak": peak, "hardware_flops_per_step": flops["hfu"]}, notices


def _peak(job: Job, options: FlopOptions, device: str | None) -> dict[str, Any] | None:
    if options.peak_flops:
        return {"flops": options.peak_flops, "dtype": options.dtype, "source": "--peak-flops"}
    stated = {rank.identity.peak_flops for rank in job.timed_ranks}
    if len(stated) == 1 and None not in stated and options.dtype is None:
        return {"flops": stated.pop(), "dtype": None, "source": "the profile"}
    for dtype in [options.dtype] if options.dtype else ["bf16", "fp16"]:
        if flops := peaks.peak_flops(device, dtype):
            source = "the table" if options.dtype else "the table; dtype assumed, see --dtype"
            return {"flops": flops, "dtype": dtype, "source": source}
    return None
