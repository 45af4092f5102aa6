"""The tables of one rank's capture, declared once.

`start` and `end` are integer nanoseconds from the trace's `origin_ns`. What a format does not
record is null. A reader passes the columns that it has to `conform`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from stepscope.common.errors import Notice

Schema = Mapping[str, pl.DataType]
_TEXT = pl.Categorical()

# operator: a framework operator or autograd node. range: a named span (record_function, NVTX).
# python: a stack frame. api: a call into the device runtime, such as a launch or a sync.
HOST_KIND = pl.Enum(["operator", "range", "python", "api"])
WORK_KIND = pl.Enum(["compute", "communication", "copy"])
# Categories of device work. Any other is the HLO category of an XLA operator.
TRANSFERS = ("memcpy", "memset")
RUNTIME_WORK = ("kernel", "graph", *TRANSFERS)

HOST: Schema = {
    "name": _TEXT,
    "kind": HOST_KIND,
    "thread": pl.Int64(),
    "start": pl.Int64(),
    "end": pl.Int64(),
    "correlation": pl.Int64(),  # of an api call: shared with the device work that it launched
    "sequence": pl.Int64(),  # autograd's number, shared by a forward operator and its backward
    "backward": pl.Boolean(),  # with a sequence number: this is the backward side
    "forward_thread": pl.UInt16(),  # on the backward side: torch's own id of the forward's thread
    "shapes": _TEXT,  # compact JSON list, an entry an input: "[[8,64],[64,32],[]]"
    "dtypes": _TEXT,  # compact JSON list of torch's C++ type names, an entry an input
    "arguments": _TEXT,  # compact JSON list of the scalar inputs as text, an entry an input
}

DEVICE: Schema = {
    "name": _TEXT,
    # Readers tell copies, and what the format itself calls communication. Linking adds the
    # kernels that are known by name.
    "kind": WORK_KIND,
    "stream": pl.Int64(),
    "start": pl.Int64(),
    "end": pl.Int64(),
    "correlation": pl.Int64(),
    "bytes": pl.Int64(),  # moved by a copy, or accessed by an XLA operator
    "flops": pl.Int64(),  # where the profile itself counts them
    "category": _TEXT,
    "framework_name": _TEXT,  # the operator or scope that the profile names for this work
    "collective": _TEXT,  # as recorded, such as "allreduce"
    "elements": pl.Int64(),  # of a collective: the larger of its input and output
    "dtype": _TEXT,
    "group": _TEXT,  # the process group's name
    "group_size": pl.Int64(),
    "group_ranks": _TEXT,  # JSON list of the group's global ranks
}

# Step markers that are no host ranges. steps: the profile's own line of steps, on the device.
# annotation: a host span with a step number. module: one run of a compiled program, on the device.
MARKS: Schema = {
    "name": _TEXT,
    "kind": pl.Enum(["steps", "annotation", "module"]),
    "start": pl.Int64(),
    "end": pl.Int64(),
    "step": pl.Int64(),
}

# Recorded dependencies on a CUDA event.
WAITS: Schema = {
    "correlation": pl.Int64(),  # of the api call that waits, or that makes a stream wait
    "stream": pl.Int64(),  # the stream that waits or is waited for by a stream sync; else null
    "on_stream": pl.Int64(),  # the stream on which the event was recorded
    "on_correlation": pl.Int64(),  # of the api call that recorded the event
}

MEMORY: Schema = {
    "time": pl.Int64(),
    "thread": pl.Int64(),
    "on_device": pl.Boolean(),
    "address": pl.Int64(),
    "bytes": pl.Int64(),  # negative for a release
    "allocated": pl.Int64(),  # the allocator's totals after this event
    "reserved": pl.Int64(),
}

# When the device worked, by the profile's own signs, but its work is not in the file.
GAPS: Schema = {"start": pl.Int64(), "end": pl.Int64()}


def nulls(name: str, dtype: pl.DataType | type[pl.DataType], count: int) -> pl.Series:
    """An empty column, made at once: Polars' `clear` runs a query."""
    return pl.Series(name, [None], dtype).new_from_index(0, count)


def conform(frame: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """`frame` with exactly the schema's columns and types; missing columns are null."""
    if frame.is_empty():
        return pl.DataFrame(schema=schema)
    present = {column.name: column for column in frame}
    return pl.DataFrame(
        [
            present[name].cast(dtype) if name in present else nulls(name, dtype, len(frame))
            for name, dtype in schema.items()
        ]
    )


def stack_columns(parts: list[dict[str, pl.Series]], schema: Schema) -> pl.DataFrame:
    """The parts' rows, conformed. Empties the parts as it goes, so that none is held twice."""
    sizes = [len(next(iter(part.values()))) for part in parts]
    columns = []
    for name, dtype in schema.items():
        if not any(name in part for part in parts):
            columns.append(nulls(name, dtype, sum(sizes)))
            continue
        pieces = (
            part.pop(name).cast(dtype) if name in part else nulls(name, dtype, size)
            for part, size in zip(parts, sizes, strict=True)
        )
        columns.append(pl.concat(pieces, rechunk=True).alias(name))
    return pl.DataFrame(columns)


class ProcessGroup(NamedTuple):
    name: str
    description: str  # such as "mesh_tp"
    ranks: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Whose capture this is, as far as the file says."""

    source: str  # the file's path
    rank: int | None = None
    world_size: int | None = None
    group_size: int | None = None  # of the process groups, where all have the same
    groups: tuple[ProcessGroup, ...] = ()  # that it shares with others, but for the default one
    host_name: str | None = None
    process: int | None = None
    device_index: int | None = None  # None for a process with no device
    device: str | None = None  # the product's name, such as "NVIDIA H200"
    device_memory_bytes: int | None = None
    peak_flops: float | None = None  # FLOP/s, where the profile states it
    peak_bytes_per_s: float | None = None
    origin_ns: int = 0  # Unix time of the tables' time 0; 0 if the file has no wall clock


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One capture of one rank: a device with its process's host events, or a process alone.

    `stepscope.trace.checks.checking.checked` sorts the tables, links them and checks them.
    """

    identity: Identity
    host: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=HOST))
    device: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=DEVICE))
    marks: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=MARKS))
    waits: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=WAITS))
    memory: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=MEMORY))
    gaps: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=GAPS))
    notices: tuple[Notice, ...] = ()  # a file's own go on its first trace
    cut_short: bool = False  # the file ends early, so events may be missing anywhere
    device_lost: bool = False  # the process used a device, but none of its work is in the file
    shares_host: bool = False  # the process drives other devices too
    # Only from an export: the fields of `Steps` as found in its source, and by which `--marker`.
    recorded_steps: Mapping[str, Any] | None = None
    recorded_marker: str | None = None
