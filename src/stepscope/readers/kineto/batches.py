"""Events as columns. A field is named by its path from `Event`, such as "args.correlation"."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, Self

from msgspec import Raw
from numpy.typing import NDArray

from stepscope.readers.kineto.events import Args, Event
from stepscope.trace.intervals import Ints


class Coded(NamedTuple):
    """A column that holds `distinct[code]` for each of the codes."""

    distinct: list[Any]
    codes: Ints


Values = list[Any] | Coded | NDArray[Any]  # an array has numbers that need no mending


class Batch(Protocol):
    """The keys are functions of what kind of event it is, never of a number in it."""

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
