"""Reads the CUDA memory snapshots of `torch.cuda.memory._dump_snapshot`, from 2022's onwards."""

import re
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import polars as pl
from msgspec import Meta, Struct

from stepscope.common.errors import InputError
from stepscope.common.records import snapshot_notes
from stepscope.common.records.snapshot_notes import FailedRequest, SnapshotNotes
from stepscope.readers import plain_pickle
from stepscope.trace.snapshot_schema import BLOCKS, EVENTS, Snapshot, Stack

_FIRST_KEYS = {"segments", "device_traces", "allocator_settings", "external_annotations", "device"}
_TELLING_KEYS = {"total_size", "device_traces", "expandable_segments"}
_ACTIONS = {
    "alloc": "allocate",
    "free_completed": "free",
    "free": "free",  # torch 1.13's name
    "segment_alloc": "reserve",
    "segment_map": "reserve",
    "segment_free": "release",
    "segment_unmap": "release",
    "oom": "fail",
}
_PAGES = {"small": 2 << 20, "large": 20 << 20}
_RANK = re.compile(r"(?<![a-z])rank[ _=-]?(\d{1,6})(?!\d)", re.IGNORECASE)
_PYTHON_FILE = re.compile(r"\.py$|^<.*>")
_OPERATOR = re.compile(r"^at::_ops::(\w+?)(_[A-Z]\w*|_int|_dim\w*)?::call\(")
_BACKWARD_NODE = re.compile(r"^torch::autograd::generated::(\w+)::apply\(")
_MOST_REMEMBERED = 100_000

Size = Annotated[int, Meta(ge=0, le=1 << 50)]
Address = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Microseconds = Annotated[int, Meta(ge=0, le=1 << 53)]


class _Use(Struct, gc=False):
    real_size: Size
    frames: Any = None


class _Block(Struct, gc=False):
    size: Size
    state: str
    address: Address | None = None
    requested_size: Size | None = None
    frames: Any = None
    history: list[_Use] = []  # until 2023, in place of the three above; the latest use is first


class _Segment(Struct):
    address: Address
    blocks: list[_Block]
    device: int = 0
    segment_type: str = "large"
    segment_pool_id: tuple[int, int] = (0, 0)
    is_expandable: bool = False
    stream: int = 0


class _Event(Struct, gc=False):
    action: str
    size: Size = 0
    addr: Address | None = None
    time_us: Microseconds | None = None
    device_free: Size | None = None
    frames: Any = None


class _Annotation(Struct):
    name: str = ""
    stage: str = ""
    time_us: Microseconds = 0


class _File(Struct):
    segments: list[_Segment]
    device_traces: list[list[_Event]] = []
    external_annotations: list[_Annotation] = []
    allocator_settings: dict[str, Any] = {}
    notes: SnapshotNotes = msgspec.field(name=snapshot_notes.KEY, default_factory=SnapshotNotes)


def recognises(head: bytes) -> bool:
    strings = plain_pickle.opening_strings(head)
    opens_as_one = "segments" in strings or not _FIRST_KEYS.isdisjoint(strings[:1])
    return opens_as_one and not _TELLING_KEYS.isdisjoint(strings)


def read(path: Path) -> list[Snapshot]:
    """One for each device that the process used."""
    with plain_pickle.paused_collector():
        try:
            snapshots = _of_devices(path, _load(path))
        except (msgspec.ValidationError, RecursionError) as error:
            raise InputError(f"{path}: not a memory snapshot as torch writes it: {error}") from None
    if not snapshots:
        raise InputError(f"{path}: the snapshot is empty; take it after the GPU has been used")
    return snapshots


def _load(path: Path) -> _File:
    content = plain_pickle.load(path)
    # `torch.cuda.memory_snapshot()` gives the segments alone.
    return msgspec.convert({"segments": content} if isinstance(content, list) else content, _File)


def _of_devices(path: Path, file: _File) -> list[Snapshot]:
    notes, traces = file.notes, dict(enumerate(file.device_traces))
    devices = {segment.device for segment in file.segments}
    devices |= {n for n, events in traces.items() if any(e.action in _ACTIONS for e in events)}
    devices |= {notes.failure.device} if notes.failure else set()
    named = _RANK.search(path.name) or _RANK.search(path.parent.name)
    ends = [
        annotation.time_us * 1000
        for annotation in file.external_annotations
        if annotation.stage == "END" and annotation.name.startswith("Optimizer.step#")
    ]
    snapshots = []
    for device in sorted(devices):
        stacks = _Stacks()
        events = _events(traces.get(device, []), stacks)
        failure = notes.failure if notes.failure and notes.failure.device == device else None
        snapshot = Snapshot(
            source=str(path),
            rank=int(named[1]) if named and notes.rank is None else notes.rank,
            device_index=device,
            device_memory_bytes=notes.device_sizes.get(device),
            blocks=_blocks([s for s in file.segments if s.device == device], stacks),
            events=_ending_in(failure, events, stacks) if failure else events,
            # With history off, or only its "state", torch still keeps the latest event.
            has_history=len(events) > 1,
            stacks=list(stacks.numbers),
            optimizer_ends=sorted(ends),
            allocator_settings=",".join(
                text for text in file.allocator_settings.values() if isinstance(text, str)
            ),
            model_parts={a: part for part, addresses in notes.addresses.items() for a in addresses},
            replicas=notes.replicas,
            due_bytes=notes.due_bytes,
            trains=notes.trains,
        )
        snapshots.append(snapshot)
    return snapshots


def _blocks(segments: list[_Segment], stacks: "_Stacks") -> pl.DataFrame:
    rows = []
    for number, segment in enumerate(segments):
        address = segment.address
        page = _PAGES.get(segment.segment_type) if segment.is_expandable else None
        pool = str(segment.segment_pool_id) if any(segment.segment_pool_id) else None
        place = pool, str(segment.stream)
        for block in segment.blocks:
            address = address if block.address is None else block.address
            requested = stack = None
            if block.state.startswith("active"):
                use = block.history[0] if block.history else _Use(block.size, block.frames)
                requested = block.requested_size or use.real_size
                stack = stacks.number(use.frames) if use.frames else None
            rows.append((number, address, block.size, requested, stack, page, *place))
            address += block.size
    return pl.DataFrame(rows, schema=BLOCKS, orient="row")


def _events(events: list[_Event], stacks: "_Stacks") -> pl.DataFrame:
    actions = _ACTIONS
    if not any(event.action == "free_completed" for event in events):  # as `skip_actions` allows
        actions = _ACTIONS | {"free_requested": "free"}
    kept: list[_Event] = []
    made: dict[int | None, int] = {}
    dropped: dict[int | None, int] = {}
    for event in events:
        if event.action in actions:
            if event.action == "alloc":
                made[event.addr] = len(kept)
            kept.append(event)
        elif event.action == "free_requested":
            dropped[made.get(event.addr)] = len(kept)
    events = kept
    columns = {
        "action": [actions[event.action] for event in events],
        "address": [event.addr for event in events],
        "bytes": [event.size for event in events],
        "time": [event.time_us for event in events],
        "stack": [
            stacks.number(event.frames) if event.action in ("alloc", "oom") else None
            for event in events
        ],
        "device_free": [event.device_free for event in events],
        "dropped": [dropped.get(number) for number in range(len(events))],
    }
    return pl.DataFrame(columns, schema=EVENTS).with_columns(pl.col("time") * 1000)


def _ending_in(failure: FailedRequest, events: pl.DataFrame, stacks: "_Stacks") -> pl.DataFrame:
    """The noted failure, which torch's own last event repeats if history was on."""
    if len(events) and events["action"][-1] == "fail":
        if events["stack"][-1] is not None:
            return events
        events = events.head(-1)
    stack = stacks.add(_stack(failure.frames)._replace(in_backward=failure.in_backward))
    row = ("fail", None, failure.size, failure.time_ns, stack, failure.device_free, None)
    return pl.concat([events, pl.DataFrame([row], schema=EVENTS, orient="row")])


class _Stacks:
    """Numbers the distinct stacks. They are few, while their frames are most of a file."""

    def __init__(self) -> None:
        self.numbers: dict[Stack, int] = {}
        self._by_identity: dict[tuple[int, ...], int] = {}
        self._by_value: dict[tuple[object, ...], int] = {}
        self._previous = -1
        self._successors: dict[int, tuple[object, int]] = {}

    def add(self, stack: Stack) -> int:
        return self.numbers.setdefault(stack, len(self.numbers))

    def number(self, frames: Any) -> int | None:
        if frames is None:
            return None
        # Training repeats itself, and lists of shared frames compare far faster than they hash.
        expected, number = self._successors.get(self._previous, (None, -1))
        if frames != expected:
            number = self._looked_up(frames)
            self._successors[self._previous] = frames, number
        self._previous = number
        return number

    def _looked_up(self, frames: Any) -> int:
        try:
            # torch makes one dictionary for each distinct frame, and the pickle keeps them shared.
            identity = tuple(map(id, frames))
            if (number := self._by_identity.get(identity)) is None:
                value = tuple(map(itemgetter("filename", "line", "name"), frames))
                if (number := self._by_value.get(value)) is None:
                    number = self._by_value[value] = self.add(_stack(frames))
                if len(self._by_identity) < _MOST_REMEMBERED:
                    self._by_identity[identity] = number
        except (TypeError, KeyError):
            raise msgspec.ValidationError("a frame needs a filename, a line and a name") from None
        return number


def _stack(frames: object) -> Stack:
    python, operator, node, in_backward = [], None, None, False
    for frame in plain_pickle.frames_of(frames):
        if _PYTHON_FILE.search(frame.file):
            python.append(frame._replace(file=frame.file.replace("\\", "/")))
        elif frame.function.startswith("torch::autograd::Engine::"):
            in_backward = True
        elif not python and (found := _OPERATOR.match(frame.function)):
            operator = f"aten::{found[1]}"  # the outermost is the call that the program made
        elif found := _BACKWARD_NODE.match(frame.function):
            node = found[1]
    return Stack(tuple(python), node or operator, in_backward)
