"""One device's share of a CUDA memory snapshot: the allocator's state, and how it came about."""

from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from stepscope.common.records.snapshot_notes import ModelPart
from stepscope.common.records.watchdog_log import Frame
from stepscope.trace.schema import Schema

# The state when the snapshot was taken. A segment is what the allocator got from the device.
BLOCKS: Schema = {
    "segment": pl.Int64(),
    "address": pl.Int64(),
    "size": pl.Int64(),
    "requested": pl.Int64(),  # before rounding; null for a free block
    "stack": pl.Int64(),  # an index into `stacks`; null where none was recorded
    "page": pl.Int64(),  # in an expandable segment, the size of what can be given back on its own
    "pool": pl.String(),  # null unless it is one that serves only a CUDA graph or a `MemPool`
    "stream": pl.String(),  # free memory serves only the stream that reserved it
}

# The latest events, in order. reserve and release change what the allocator holds of the device.
ACTION = pl.Enum(["allocate", "free", "reserve", "release", "fail"])
EVENTS: Schema = {
    "action": ACTION,
    "address": pl.Int64(),
    "bytes": pl.Int64(),  # as requested
    "time": pl.Int64(),  # Unix time in nanoseconds; null in files from before 2024
    "stack": pl.Int64(),  # of an allocation or a failure
    "device_free": pl.Int64(),  # of a failure
    # Of an allocation that its tensor dropped while another stream still used it: the number of
    # events before that.
    "dropped": pl.Int64(),
}


class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # Python's, innermost first
    operator: str | None = None  # known only where C++ frames were recorded
    in_backward: bool = False  # False leaves it to the frames


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    source: str
    rank: int | None
    device_index: int
    device_memory_bytes: int | None
    blocks: pl.DataFrame
    events: pl.DataFrame
    has_history: bool  # without one, `events` holds at most the failure that caused the snapshot
    stacks: list[Stack]
    optimizer_ends: list[int]  # Unix times in nanoseconds at which an optimizer's step ended
    allocator_settings: str  # as in PYTORCH_CUDA_ALLOC_CONF
    # Known only under `stepscope run`:
    model_parts: dict[int, ModelPart]  # by the block's address
    replicas: int | None
    due_bytes: int  # gradients and optimizer state that a step has yet to allocate
    trains: bool  # True where it is not known
