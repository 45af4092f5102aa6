"""Sets of instants, as sorted and disjoint half-open intervals of integer nanoseconds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Beyond any real time, and small enough that differences fit in 64 bits.
NEVER = 1 << 61


def distinct(instants: Ints) -> Ints:
    """`np.unique`, whose hash table is twenty times slower than a sort where few values repeat."""
    ordered = np.sort(instants)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


@dataclass(frozen=True)
class Intervals:
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, starts: ArrayLike = (), ends: ArrayLike = ()) -> Self:
        """The union of intervals that may be unsorted, overlapping or empty."""
        first, last = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        filled = last > first
        first, last = first[filled], last[filled]
        order = np.argsort(first, kind="stable")
        first, reach = first[order], np.maximum.accumulate(last[order])
        opens = np.ones(len(first), bool)
        opens[1:] = first[1:] > reach[:-1]
        return cls(first[opens], reach[np.roll(opens, -1)])

    @classmethod
    def of_rows(cls, table: pl.DataFrame, chosen: Mask | slice = slice(None)) -> Self:
        return cls.of(table["start"].to_numpy()[chosen], table["end"].to_numpy()[chosen])

    def __or__(self, other: Self) -> Self:
        return self.of(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __invert__(self) -> Self:
        return self.of(np.r_[-NEVER, self.ends], np.r_[self.starts, NEVER])

    def __and__(self, other: Self) -> Self:
        return ~(~self | ~other)

    def __sub__(self, other: Self) -> Self:
        return ~(~self | other)

    @property
    def total(self) -> int:
        return int((self.ends - self.starts).sum())

    @cached_property
    def _before(self) -> Ints:
        return np.concatenate([[0], np.cumsum(self.ends - self.starts)])

    def time_before(self, instants: ArrayLike) -> Ints:
        """How much of the set lies before each instant."""
        instants = np.asarray(instants, np.int64)
        if not len(self.starts):
            return np.zeros_like(instants)
        opened = np.searchsorted(self.starts, instants, side="right")
        unspent = np.where(opened > 0, self.ends[opened - 1] - instants, 0)
        return self._before[opened] - np.maximum(unspent, 0)

    def time_within(self, starts: ArrayLike, ends: ArrayLike) -> Ints:
        """How much of the set lies in each window."""
        return self.time_before(ends) - self.time_before(starts)

    def holds(self, instants: ArrayLike) -> Mask:
        opened = np.searchsorted(self.starts, instants, side="right")
        return np.asarray(opened > np.searchsorted(self.ends, instants, side="right"))
