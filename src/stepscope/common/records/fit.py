"""What `stepscope fit` answers, and what its probes note inside the script."""

from typing import Any

from msgspec import Struct

GPUS_A_NODE = 8
REQUEST = "STEPSCOPE_FIT"  # the variable that holds a `FitRequest`, as JSON
OBSERVED = "observed.json"


class FitRequest(Struct):
    folder: str
    gpus: int


class Observed(Struct):
    steps: int = 0
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    ran_out: bool = False
    joined_group: bool = False
    host_ms: float | None = None  # of the quickest step
    doubts: list[str] = []  # why the real job may do more than this run did


class EstimatedTime(Struct, kw_only=True):
    """In milliseconds. The last three are totals, which overlap within the step."""

    low: float
    estimate: float
    high: float
    kernels: float
    collectives: float
    host: float


class Fit(Struct, kw_only=True):
    gpu: str
    gpus: int
    fits: bool | None  # None where it fits only as far as the virtual GPU can tell
    largest: int | None = None  # for `{}`; the other figures are those of this number, or of 1
    limit: str | None = None  # why the next number fails, if not for memory
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    overhead_bytes: int  # assumed, for the context and the libraries
    device_bytes: int
    is_lower_bound: bool
    doubts: list[str]
    step_time_ms: EstimatedTime | None = None
    step_time_unknown: str | None = None
    tokens_per_s: float | None = None  # of all GPUs
    samples_per_s: float | None = None
    mfu: float | None = None
    memory: dict[str, Any] | None = None  # as in the report
    steps: int
    runs: int = 1
