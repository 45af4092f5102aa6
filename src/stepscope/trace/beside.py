"""Uses a second core. NumPy and Polars release the interpreter while they work on long arrays."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING, TypeVar

__all__ = ["in_pairs", "shared_property", "side_by_side"]

First = TypeVar("First")
Second = TypeVar("Second")

# On fewer, a thread gains nothing. On more, the memory for both tasks at once matters more.
_ROWS = range(100_000, 4_000_000)


if TYPE_CHECKING:  # mypy follows only the real one through a cycle of imports
    from functools import cached_property as shared_property
else:

    class shared_property(cached_property):
        """Worked out once, whichever threads ask. Python 3.11 locks all instances, 3.12 none."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            kept, name = vars(instance), self.attrname
            with kept.setdefault(f"_{name}_lock", Lock()):
                return kept[name] if name in kept else kept.setdefault(name, self.func(instance))


def side_by_side(
    rows: int, first: Callable[[], First], second: Callable[[], Second]
) -> tuple[First, Second]:
    """The results of two tasks on a table of so many rows."""
    if rows not in _ROWS:
        return first(), second()
    with ThreadPoolExecutor(1) as beside:
        started = beside.submit(second)
        return first(), started.result()


def in_pairs(
    rows: int, work: Callable[[First], Second], items: Sequence[First]
) -> Iterator[Second]:
    """`map`, two items at a time. The items have so many rows in all."""
    if rows not in _ROWS or len(items) < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(work, items)
