"""Reads a dump of PyTorch's Flight Recorder, the ring of one rank's collectives."""

import functools
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stepscope.common.errors import InputError
from stepscope.readers import plain_pickle
from stepscope.readers.limits import MOST_RANKS
from stepscope.readers.source import Source
from stepscope.trace.hang_schema import Call, Group, Ring

_KEPT = 64  # calls that are over; they show which call usually follows which
_KEYS = {"pg_config", "pg_status", "profiling_name", "record_id"}
_JSON = re.compile(
    rb'\s*\{\s*"(comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|version)"'
    rb'.{0,8000}?"(collective_seq_id|pg_config|pg_status)"',
    re.DOTALL,
)
_NAME = re.compile(r"(\w*):_*(\w*)(?: \d+(?:->|<-)(\d{1,7}))?")  # as in "nccl:send 0->1"

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]  # its name and description
    collective_seq_id: _Count
    profiling_name: str
    pg_id: int = -1
    p2p_seq_id: int = 0
    is_p2p: bool = False
    state: str = "scheduled"
    retired: bool = False
    time_created_ns: _Count = 0
    timeout_ms: _Count = 0
    # Checked only in the few entries that are kept.
    input_sizes: Any = ()
    output_sizes: Any = ()
    input_dtypes: Any = ()
    frames: Any = ()


class _Config(msgspec.Struct):
    ranks: str | list[int] = ""
    desc: str = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1
    last_completed_collective: int = -1


class _Dump(msgspec.Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[int, _Status] = {}


def recognises(head: bytes) -> bool:
    return bool(_JSON.match(head) or _KEYS.intersection(plain_pickle.opening_strings(head)))


def read(path: Path) -> Ring:
    source = Source(path)
    with plain_pickle.paused_collector():
        if _JSON.match(source.head()):
            ring = from_json(b"".join(source), str(path))
        else:
            ring = _ring(plain_pickle.load(path), str(path))
    ring.rank = _rank(path, ring)
    return ring


def from_json(text: bytes, source: str) -> Ring:
    """The caller knows the rank."""
    try:
        return _ring(msgspec.json.decode(text), source)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise InputError(f"{source}: the Flight Recorder dump is cut short or damaged") from None


def _ring(content: object, source: str) -> Ring:
    try:
        dump = msgspec.convert(content, _Dump, strict=False)  # JSON has numbers as strings
        ring = Ring(source, rank=-1)
        _add_groups(ring, dump)
        _add_calls(ring, dump)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{source}: not a Flight Recorder dump of torch 2.4 or later ({error})"
        ) from None
    return ring


def _add_groups(ring: Ring, dump: _Dump) -> None:
    for name, config in dump.pg_config.items():
        ranks = _ranks(str(config.ranks))
        ring.world_size = max(ring.world_size, max(ranks, default=-1) + 1)
        if name:  # gloo files all its groups under no name
            ring.descriptions[name] = config.desc
            if ranks:
                ring.members[name] = ranks


@functools.lru_cache(4096)  # every rank lists the same groups
def _ranks(text: str) -> tuple[int, ...]:
    return tuple(rank for rank in map(int, re.findall(r"\d{1,7}", text)) if rank < MOST_RANKS)


def _add_calls(ring: Ring, dump: _Dump) -> None:
    entries = dump.entries
    last = {(e.process_group, e.profiling_name.partition(":")[0]): e for e in entries}
    for ((name, description), backend), entry in last.items():
        ring.entered[Group(backend, name)] = entry.collective_seq_id
        ring.descriptions[name] = description
        ring.timeout_ns = max(ring.timeout_ns, entry.timeout_ms * 10**6)
        if entry.p2p_seq_id:
            ring.sending.add(name)
    if all(group.backend != "gloo" for group in ring.entered):  # its counters include sends
        for pg_id, name in _names(dump, {e.pg_id: e.process_group[0] for e in last.values()}):
            ring.completed[name] = dump.pg_status[pg_id].last_completed_collective
    older = [entry for entry in entries[:-_KEPT] if not entry.retired]
    calls = (_call(entry, dump.pg_status.get(entry.pg_id)) for entry in older + entries[-_KEPT:])
    # An entry named "coalesced" only ends a batch of the calls before it.
    ring.calls = [call for call in calls if call.operation != "coalesced"]


def _names(dump: _Dump, linked: dict[int, str]) -> list[tuple[int, str]]:
    """Pairs the rank's own numbers for its groups with their names.

    Only an entry links the two, but both count up as groups are made, unless names are hashes.
    """
    if len(dump.pg_status) == len(dump.pg_config) and all(map(str.isdecimal, dump.pg_config)):
        names = sorted(dump.pg_config, key=lambda name: (len(name), name))
        in_order = dict(zip(sorted(dump.pg_status), names, strict=True))
        if linked.items() <= in_order.items():
            return list(in_order.items())
    return [(pg_id, name) for pg_id, name in linked.items() if pg_id in dump.pg_status]


def _call(entry: _Entry, status: _Status | None) -> Call:
    found = _NAME.match(entry.profiling_name)
    backend, operation, peer = found.groups() if found else ("", entry.profiling_name, None)
    call = Call(
        group=Group(backend, entry.process_group[0]),
        number=entry.collective_seq_id,
        operation=operation.removesuffix("_base"),
        peer=None if peer is None else int(peer),
        elements=_elements(entry.input_sizes),
        output_elements=_elements(entry.output_sizes),
        dtype=next(iter(msgspec.convert(entry.input_dtypes, list[str])), ""),
        state="started" if entry.state == "started" else "scheduled",
        start_ns=entry.time_created_ns,
    )
    if entry.state == "completed" or (entry.is_p2p and status and _is_past(entry, status)):
        return call._replace(state="completed")
    if entry.retired:
        return call._replace(state="retired")
    return call._replace(frames=plain_pickle.frames_of(entry.frames))


def _elements(sizes: object) -> int:
    return sum(math.prod(size[:16]) for size in msgspec.convert(sizes, list[list[_Count]]))


def _is_past(entry: _Entry, status: _Status) -> bool:
    """Sends and receives in a batch stay "scheduled" for good, so ask the group's counters.

    These hold a send's number or a collective's, whichever came last.
    """
    done = status.last_completed_collective
    idle = done == status.last_enqueued_collective
    return done >= 0 and (idle or (done >= entry.p2p_seq_id and done != entry.collective_seq_id))


def _rank(path: Path, ring: Ring) -> int:
    """Only the file's name holds it. Of several numbers, it is one that is in all its groups."""
    name = re.sub(r"\.bz2$", "", path.name)
    numbers = re.findall(r"rank\D?(\d{1,7})", name, re.IGNORECASE) + re.findall(r"\d+", name)[::-1]
    for rank in map(int, numbers):
        if rank < MOST_RANKS and all(rank in ranks for ranks in ring.members.values()):
            return rank
    raise InputError(
        f"{path}: a Flight Recorder dump has its rank only in its file's name; "
        "end the name with the rank, as in trace_3"
    )
