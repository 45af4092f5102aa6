"""What an export says beside its events, so that it reads back as its source did.

Stored files hold this. Readers skip keys that they do not know; VERSION rises only for a change
that would make an older reader wrong. Times are nanoseconds from the file's `baseTimeNanoseconds`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from stepscope.trace.schema import ProcessGroup

VERSION = 1
VERSION_KEY = "stepscopeExport"
CAPTURES_KEY = "stepscopeRanks"

Int = Annotated[int, Meta(gt=-(1 << 61), lt=1 << 61)]
Id = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Rank = Annotated[int, Meta(ge=0, lt=1 << 61)]


class ExportedStep(Struct):
    step: Id
    opens: Int
    closes: Int
    start: Int
    end: Int
    excluded: bool

    def __post_init__(self) -> None:
        if self.closes < self.opens or self.end < self.start:
            raise ValueError(f"step {self.step} ends before it starts")


class ExportedSteps(Struct, kw_only=True):
    """The steps as found in the source. From a part of it, the rules could find others."""

    marker: str | None
    pattern: str | None  # the `--marker` that found them
    thread: Id | None
    function: str | None
    numbered: bool
    on_host_clock: bool
    rows: list[ExportedStep]


class MarkedRange(Struct):
    name: str
    kind: Literal["steps", "annotation", "module"]
    start: Int
    end: Int
    step: Id | None


class WorkLabels(Struct, omit_defaults=True):
    """The `stepscope` argument of device work for which PyTorch's categories do not suffice."""

    kind: Literal["compute", "communication", "copy"]
    category: str | None = None
    framework_name: str | None = None
    flops: Id | None = None


class ExportedWindow(Struct, kw_only=True, omit_defaults=True):
    """One capture of one rank. Its events are those with its two process ids."""

    rank: Rank | None = None
    host_pid: Id
    device_pid: Id | None = None
    lanes: dict[Id, Id | None] = {}  # for each `tid`, the source's thread or stream
    steps: ExportedSteps | None = None
    marks: list[MarkedRange] = []
    device_lost: bool = False
    clock_offset_ns: Id | None = None  # already added to all times
    # The fields of the source's Identity.
    world_size: Id | None = None
    group_size: Id | None = None
    groups: tuple[ProcessGroup, ...] = ()
    host_name: str | None = None
    process: Id | None = None
    device_index: Id | None = None
    device: str | None = None
    device_memory_bytes: Id | None = None
    peak_flops: float | None = None
    peak_bytes_per_s: float | None = None


IDENTITY = ExportedWindow.__struct_fields__[ExportedWindow.__struct_fields__.index("world_size") :]
