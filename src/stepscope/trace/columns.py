"""Table columns as arrays. Names repeat, so each distinct one is looked at once."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, DTypeLike, NDArray

from stepscope.trace.intervals import Ints, Mask

Row = dict[str, Any]  # one row of a table, by the columns that its schema declares
_BLOCK_ROWS = 1 << 17
_MANY_TEXTS = 1000  # Polars searches far faster than `re`, but takes long to compile a pattern


def in_blocks(count: int) -> Iterator[slice]:
    """Few enough rows at a time that the arrays made from them stay in the CPU's cache."""
    for first in range(0, count, _BLOCK_ROWS):
        yield slice(first, min(first + _BLOCK_ROWS, count))


def ints(table: pl.DataFrame, column: str, missing: int = -1) -> Ints:
    values = table[column]
    filled = values.fill_null(missing) if values.null_count() else values
    return filled.to_numpy().astype(np.int64, copy=False)


def of_kind(table: pl.DataFrame, *kinds: str) -> Mask:
    column = table["kind"]
    codes, found = column.to_physical().to_numpy(), np.zeros(len(column), bool)
    for code, kind in enumerate(cast(pl.Enum, column.dtype).categories):
        if kind in kinds:
            found |= codes == code
    return found


def in_categories(device: pl.DataFrame, *categories: str) -> Mask:
    return device["category"].is_in(categories).fill_null(False).to_numpy()


def per_name(names: pl.Series, value_of: Callable[[str], Any], dtype: DTypeLike) -> NDArray[Any]:
    """`value_of` each entry of a categorical column; zero for a null."""
    return by_distinct(names, lambda texts: list(map(value_of, texts.to_list())), dtype)


def by_distinct(
    names: pl.Series, values_of: Callable[[pl.Series], ArrayLike], dtype: DTypeLike
) -> NDArray[Any]:
    """As `per_name`, with a function that gets all the distinct texts at once."""
    codes = names.to_physical()
    is_null = bool(codes.null_count())
    numbers = ((codes + 1).fill_null(0) if is_null else codes).to_numpy()
    example = np.full(int(numbers.max(initial=0)) + 1, -1, np.int32)
    for rows in in_blocks(len(numbers)):
        example[numbers[rows].astype(np.intp)] = np.arange(rows.start, rows.stop, dtype=np.int32)
    present = np.flatnonzero(example >= 0)[is_null:]
    values = np.zeros(len(example), dtype)
    values[present] = values_of(names[example[present]])
    found = np.zeros(len(numbers), dtype)
    if values.any():  # most patterns are found in no name
        for rows in in_blocks(len(numbers)):
            found[rows] = values.take(numbers[rows])
    return found


def search(texts: pl.Series, pattern: re.Pattern[str]) -> Mask:
    """The texts in which the pattern is found."""
    if len(texts) > _MANY_TEXTS:
        flags = "(?i)" if pattern.flags & re.IGNORECASE else ""
        with suppress(pl.exceptions.ComputeError):  # it knows no lookaround
            return texts.cast(pl.String).str.contains(flags + pattern.pattern).to_numpy()
    return np.fromiter(map(_searcher(pattern), texts.to_list()), bool, len(texts))


@lru_cache(maxsize=512)
def _searcher(pattern: re.Pattern[str]) -> Callable[[str], object]:
    """Remembers its answers, since every rank of a job has nearly the same names."""
    return lru_cache(maxsize=2 * _MANY_TEXTS)(pattern.search)


def named(table: pl.DataFrame, pattern: re.Pattern[str]) -> Mask:
    """The rows in whose name the pattern is found."""
    return by_distinct(table["name"], lambda texts: search(texts, pattern), bool)


def rewrite(names: pl.Series, change: Callable[[str], str]) -> pl.Series:
    """A categorical column with `change` applied to each entry."""
    changed: dict[str, str] = {}
    if not per_name(names, lambda old: changed.setdefault(old, change(old)) != old, bool).any():
        return names
    places = {old: place for place, old in enumerate(changed, 1)}
    distinct = pl.Series(names.name, list(changed.values()), pl.Categorical)
    return take(distinct, per_name(names, places.__getitem__, np.int64) - 1)


def take(column: pl.Series, rows: Ints) -> pl.Series:
    """The column's entries at `rows`; null where a row is -1."""
    if not column.count():
        return column.clear(len(rows))  # which takes no memory
    return column.clone().extend_constant(None, 1)[rows]


def follow(links: Ints, rows: Ints, missing: int = -1) -> Ints:
    """`links[rows]`, and `missing` where a row is -1."""
    if len(links) <= np.size(rows):
        return np.append(links, missing)[rows]
    return np.where(rows < 0, missing, links[rows])  # spares a copy of a long array
