"""Uses a second core. NumPy and Polars release the interpreter while they work on long arrays."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

First = TypeVar("First")
Second = TypeVar("Second")


def side_by_side(first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    with ThreadPoolExecutor(1) as beside:
        started = beside.submit(second)
        return first(), started.result()
