"""The meter's log: JSON Lines, a file a rank. docs/meter.md describes it for users.

Every line has a `kind`, and the `attempt` (one Meter's lifetime) that wrote it, so a resumed run
only appends. Readers skip kinds and keys that they do not know; VERSION rises only for a change
that would make an older reader wrong.
"""

from typing import Literal, TypedDict

VERSION = 1
VERSION_KEY = "stepscope_meter"

# Why a step is left out of the timing. Of several reasons, a step gets the first.
# failed: its body raised. cut: it was the last, and the time after its body is unknown.
# overhead: a profiler stopped just before it, or recorded it on another rank.
Exclusion = Literal["failed", "cut", "warmup", "profiled", "counted", "overhead"]


def file_name(rank: int) -> str:
    return f"meter_rank_{rank}.jsonl"


class Start(TypedDict):
    """Kind "start": an attempt's first line."""

    stepscope_meter: int
    rank: int
    world_size: int | None
    replicas: int  # ranks that work on the same batch, as in tensor parallelism
    host: str
    versions: dict[str, str]


class Device(TypedDict):
    """Kind "device": holds for the attempt's steps from here on."""

    name: str | None  # None for the CPU
    memory_bytes: int | None
    dtype: str | None
    peak_flops: float | None


class Steps(TypedDict, total=False):
    """Kind "steps": consecutive steps, a list a column. A column of nulls may be left out."""

    first: int  # the first step's number
    start_ns: list[int]  # the host's wall clock
    time_ns: list[int]  # start to start, without pauses
    body_ns: list[int]  # host time inside `with meter.step`, without pauses
    input_ns: list[int]
    gc_ns: list[int]
    cpu_ns: list[int | None]  # CPU time of the training thread
    peak_memory_bytes: list[int | None]  # the highest so far
    model_flops: list[float | None]
    hardware_flops: list[float | None]
    excluded: list[Exclusion | None]
    amounts: dict[str, list[float | None]]


class Pause(TypedDict):
    """Kind "pause": one `with meter.paused(name)`."""

    name: str
    step: int
    time_ns: int


class Caveat(TypedDict):
    """Kind "warning": what the meter warned of."""

    topic: str
    message: str
