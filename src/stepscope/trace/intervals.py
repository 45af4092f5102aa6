"""Sets of instants, as sorted and disjoint half-open intervals of integer nanoseconds."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import or_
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


def places_of(values: Ints) -> Iterator[tuple[int, Ints]]:
    """Yields each distinct value with its places, without a pass over all for each."""
    order = np.argsort(values, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
        if len(places):
            yield int(values[places[0]]), places


@dataclass(frozen=True)
class Intervals:
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, starts: ArrayLike = (), ends: ArrayLike = ()) -> Self:
        """The union of intervals that may be unsorted, overlapping or empty."""
        first, last = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        if not (filled := last > first).all():
            first, last = first[filled], last[filled]
        # Wherever as many have ended as have begun there is a gap, whichever of them those are.
        first, reach = np.sort(first, kind="stable"), np.sort(last, kind="stable")
        is_break = np.ones(len(first) + 1, bool)
        np.greater(first[1:], reach[:-1], out=is_break[1:-1])
        breaks = np.flatnonzero(is_break)
        return cls(first.take(breaks[:-1]), reach.take(breaks[1:] - 1))

    @classmethod
    def of_rows(cls, table: pl.DataFrame, chosen: Mask | Ints | slice = slice(None)) -> Self:
        return cls.of(table["start"].to_numpy()[chosen], table["end"].to_numpy()[chosen])

    @classmethod
    def union(cls, sets: list[Self]) -> Self:
        sets = [each for each in sets if len(each.starts)]
        if len(sets) < 2:
            return sets[0] if sets else cls.of()
        starts, ends = zip(*((each.starts, each.ends) for each in sets), strict=True)
        return cls.of(np.concatenate(starts), np.concatenate(ends))

    def __or__(self, other: Self) -> Self:
        return self.union([self, other])

    def __invert__(self) -> Self:
        first, last = np.append(-NEVER, self.ends), np.append(self.starts, NEVER)
        if not (filled := last > first).all():
            first, last = first[filled], last[filled]
        return type(self)(first, last)

    def __and__(self, other: Self) -> Self:
        few, many = sorted((self, other), key=lambda each: len(each.starts))
        if (
            len(few.starts) == 1
            and few.starts[0] <= many.starts[0]
            and many.ends[-1] <= few.ends[0]
        ):
            return many
        # Each of the few meets a run of the many, of which it cuts only the first and the last.
        firsts = np.searchsorted(many.ends, few.starts, side="right")
        counts = np.searchsorted(many.starts, few.ends) - firsts
        stops, met = np.cumsum(counts), np.flatnonzero(counts)
        rows = np.repeat(firsts + counts - stops, counts)
        rows += np.arange(len(rows))
        starts, ends = many.starts[rows], many.ends[rows]
        np.maximum.at(starts, (stops - counts)[met], few.starts[met])
        np.minimum.at(ends, stops[met] - 1, few.ends[met])
        return type(self)(starts, ends)

    def __sub__(self, other: Self) -> Self:
        return self & ~other if len(self.starts) else self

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
        unspent = (self.ends.take(opened - 1) - instants).clip(0)
        return np.asarray((self._before.take(opened) - unspent).clip(0))

    def time_within(self, starts: ArrayLike, ends: ArrayLike) -> Ints:
        """How much of the set lies in each window."""
        return self.time_before(ends) - self.time_before(starts)

    def holds(self, instants: ArrayLike) -> Mask:
        opened = np.searchsorted(self.starts, instants, side="right")
        if not len(self.starts):
            return np.asarray(opened > 0)
        return np.asarray((opened > 0) & np.less(instants, self.ends.take(opened - 1)))


def disjoint(*claims: Intervals) -> list[Intervals]:
    """Gives each instant to the first claim that holds it."""
    before = accumulate(claims[:-1], or_, initial=Intervals.of())
    return [claim - taken for claim, taken in zip(claims, before, strict=True)]
