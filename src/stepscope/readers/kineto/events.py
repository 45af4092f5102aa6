"""The fields of a Chrome trace event that stepscope reads, and batches of such events.

Most are typed `Any`: users can put anything in `args`, and that must not cost the event.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self

from msgspec import DecodeError, Raw, Struct, field
from numpy.typing import NDArray

from stepscope.trace.intervals import Ints

NO_NUMBER = -(1 << 63)  # unlike None, it can be packed with the numbers
UNDECODABLE = (DecodeError, UnicodeDecodeError)
_ABSENT = Raw(b"")


class Args(Struct, frozen=True, gc=False):
    correlation: Any = NO_NUMBER
    sequence: Any = field(default=NO_NUMBER, name="Sequence number")
    forward_thread: Any = field(default=NO_NUMBER, name="Fwd thread id")
    shapes: Raw = field(default=_ABSENT, name="Input Dims")
    dtypes: Raw = field(default=_ABSENT, name="Input type")
    arguments: Raw = field(default=_ABSENT, name="Concrete Inputs")
    shapes_2021: Raw = field(default=_ABSENT, name="Input dims")
    bytes: Any = NO_NUMBER
    collective: Any = field(default=None, name="Collective name")
    elements_in: Any = field(default=NO_NUMBER, name="In msg nelems")
    elements_out: Any = field(default=NO_NUMBER, name="Out msg nelems")
    dtype: Any = None
    group: Any = field(default=None, name="Process Group Name")
    group_size: Any = field(default=NO_NUMBER, name="Group size")
    group_ranks: Any = field(default=None, name="Process Group Ranks")
    # In an export: what only the source's format could say of work.
    labels: Raw = field(default=_ABSENT, name="stepscope")
    stream: Any = NO_NUMBER
    on_stream: Any = field(default=NO_NUMBER, name="wait_on_stream")
    on_correlation: Any = field(default=NO_NUMBER, name="wait_on_cuda_event_record_corr_id")
    change: Any = field(default=NO_NUMBER, name="Bytes")
    device_type: Any = field(default=NO_NUMBER, name="Device Type")
    device_id: Any = field(default=NO_NUMBER, name="Device Id")
    address: Any = field(default=NO_NUMBER, name="Addr")
    allocated: Any = field(default=NO_NUMBER, name="Total Allocated")
    reserved: Any = field(default=NO_NUMBER, name="Total Reserved")
    task: Any = field(default=None, name="Task Type")


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | float | str = 0
    tid: int | float | str = 0
    ts: Raw = _ABSENT  # as text: a float64 cannot hold an epoch time to the nanosecond
    dur: Any = NO_NUMBER
    id: Raw = _ABSENT  # of a flow
    args: Args = Args()


class Coded(NamedTuple):
    """A column that holds `distinct[code]` for each of the codes."""

    distinct: list[Any]
    codes: Ints


Values = list[Any] | Coded | NDArray[Any]  # an array has numbers that need no mending


class Batch(Protocol):
    """Events as columns. A field is named by its path from `Event`, such as "args.correlation".

    The keys are functions of what kind of event it is, never of a number in it.
    """

    def __len__(self) -> int: ...
    def split(self, key: Callable[[Event], str]) -> dict[str, Self]: ...
    def each(self, key: Callable[[Event], object]) -> Values: ...
    def has(self, field: str) -> bool: ...
    def texts(self, field: str) -> Values: ...
    def numbers(self, field: str) -> Values: ...

    def times(self) -> list[Raw] | Ints:
        """The text of each `ts`, or its nanoseconds."""


class Decoded:
    """A batch with an object for each event."""

    def __init__(self, events: list[Event]) -> None:
        self._events = events

    @cached_property
    def _args(self) -> list[Args]:
        return [event.args for event in self._events]

    def __len__(self) -> int:
        return len(self._events)

    def split(self, key: Callable[[Event], str]) -> dict[str, "Decoded"]:
        members = defaultdict(list)
        for event in self._events:
            members[key(event)].append(event)
        return {name: Decoded(events) for name, events in members.items()}

    def each(self, key: Callable[[Event], Any]) -> list[Any]:
        return list(map(key, self._events))

    def has(self, field: str) -> bool:
        return any(self._values(field))

    def texts(self, field: str) -> list[Any]:
        return self._values(field) if field == "name" else as_texts(self._values(field))

    def numbers(self, field: str) -> list[Any]:
        return self._values(field)

    def _values(self, field: str) -> list[Any]:
        owner, _, name = field.rpartition(".")
        return list(map(attrgetter(name), self._args if owner else self._events))

    def times(self) -> list[Raw]:
        return [event.ts for event in self._events]


def as_texts(values: list[Any]) -> list[str | None]:
    """Of one field, so that all are `Raw` or none is."""
    if values and isinstance(values[0], Raw):
        return [str(raw, "utf-8", "replace") for raw in values]
    return [None if value is None else str(value) for value in values]
