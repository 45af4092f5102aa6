"""Table columns as arrays. Names repeat, so each distinct one is looked at once."""

import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, DTypeLike, NDArray

from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.schema import nulls

Row = dict[str, Any]  # one row of a table, by the columns that its schema declares
Derived = TypeVar("Derived")
_BLOCK_ROWS = 1 << 17
_MOST_REMEMBERED = 1 << 17
_MANY_TEXTS = 1000  # Polars searches far faster than `re`, but takes long to compile a pattern


def in_blocks(count: int) -> Iterator[slice]:
    """Few enough rows at a time that the arrays made from them stay in the CPU's cache."""
    for first in range(0, count, _BLOCK_ROWS):
        yield slice(first, min(first + _BLOCK_ROWS, count))


def ints(table: pl.DataFrame, column: str, missing: int = -1) -> Ints:
    values = table[column]
    filled = values.fill_null(missing) if values.null_count() else values
    return filled.to_numpy().astype(np.int64, copy=False)


def once_a_table(derive: Callable[[pl.DataFrame], Derived]) -> Callable[[pl.DataFrame], Derived]:
    """Keeps the result while the table lives. No table in use is changed in place."""
    kept: dict[int, Derived] = {}

    def recall(table: pl.DataFrame) -> Derived:
        if (key := id(table)) not in kept:
            kept[key] = derive(table)
            weakref.finalize(table, kept.pop, key, None)
        return kept[key]

    return recall


@once_a_table
def _kinds(table: pl.DataFrame) -> tuple[list[str], NDArray[Any]]:
    column = table["kind"]
    return cast(pl.Enum, column.dtype).categories.to_list(), column.to_physical().to_numpy()


def of_kind(table: pl.DataFrame, *kinds: str) -> Mask:
    (names, codes), found = _kinds(table), np.zeros(len(table), bool)
    for code, kind in enumerate(names):
        if kind in kinds:
            found |= codes == code
    return found


def in_categories(device: pl.DataFrame, *categories: str) -> Mask:
    return device["category"].is_in(categories).fill_null(False).to_numpy()


def _codes(column: pl.Series) -> NDArray[Any]:
    """A number for each entry of a categorical column. If any is null, 0 stands for that."""
    codes = column.to_physical()
    if not codes.count():
        return np.zeros(len(codes), np.uint32)
    return ((codes + 1).fill_null(0) if codes.null_count() else codes).to_numpy()


def _examples(codes: NDArray[Any]) -> Ints:
    """For each number up to the highest, a row that has it, or -1."""
    examples = np.full(int(codes.max(initial=0)) + 1, -1)
    for rows in in_blocks(len(codes)):
        examples[codes[rows].astype(np.intp)] = np.arange(rows.start, rows.stop)
    return examples


class DistinctTexts:
    """The distinct entries of a categorical column, and the way back to its rows."""

    def __init__(self, column: pl.Series) -> None:
        self._codes = _codes(column)
        examples = _examples(self._codes)
        self._present = np.flatnonzero(examples >= 0)[column.has_nulls() :]
        self._size = len(examples)
        self.texts = column[examples[self._present]].cast(pl.String)

    def spread(self, values: ArrayLike, dtype: DTypeLike) -> NDArray[Any]:
        """Gives each row the value of its text, and zero for a null."""
        by_code, found = np.zeros(self._size, dtype), np.zeros(len(self._codes), dtype)
        by_code[self._present] = values
        if by_code.any():  # most patterns are found in no name
            for rows in in_blocks(len(found)):
                found[rows] = by_code.take(self._codes[rows])
        return found

    def mapped(self, change: Callable[[str], str], dtype: type[pl.DataType]) -> pl.Series:
        """The column with `change` applied to each entry."""
        changed = pl.Series([None, *map(change, self.texts.to_list())], dtype=dtype)
        return changed[pl.Series(self.spread(np.arange(1, len(changed)), np.uint32))]


@once_a_table
def names_of(table: pl.DataFrame) -> DistinctTexts:
    return DistinctTexts(table["name"])


def per_name(names: pl.Series, value_of: Callable[[str], Any], dtype: DTypeLike) -> NDArray[Any]:
    """`value_of` each entry of a categorical column; zero for a null."""
    return by_distinct(names, lambda texts: list(map(value_of, texts.to_list())), dtype)


def by_distinct(
    names: pl.Series, values_of: Callable[[pl.Series], ArrayLike], dtype: DTypeLike
) -> NDArray[Any]:
    """As `per_name`, with a function that gets all the distinct texts at once."""
    distinct = DistinctTexts(names)
    return distinct.spread(values_of(distinct.texts), dtype)


def once_a_name(
    classify: Callable[[pl.Series], NDArray[Any]],
) -> Callable[[pl.Series], NDArray[Any]]:
    """As `by_distinct`, for small numbers, which it keeps: ranks and steps share most names."""
    known: dict[str, int] = {}
    lock = threading.Lock()

    def recall(texts: pl.Series) -> list[int]:
        names = texts.to_list()
        with lock:
            if len(known) > _MOST_REMEMBERED:
                known.clear()
            if new := [name for name in names if name not in known]:
                known.update(zip(new, classify(pl.Series(new)).tolist(), strict=True))
            return list(map(known.__getitem__, names))

    return lambda names: by_distinct(names, recall, np.int8)


def by_distinct_rows(
    keys: pl.DataFrame, describe: Callable[[pl.DataFrame], pl.DataFrame]
) -> pl.DataFrame:
    """`describe` of a table of categorical columns. It is given only the distinct rows, as text."""
    codes, *others = map(_codes, keys)
    examples = _examples(codes)
    for other in others:
        # Mostly, the first column decides the rest.
        if len(other) and (other[examples][codes] != other).any():
            pairs = codes.astype(np.int64) * (int(other.max()) + 1) + other
            _, examples, codes = np.unique(pairs, return_index=True, return_inverse=True)
    found = describe(keys[examples[examples >= 0]].cast(pl.String))
    places = (np.cumsum(examples >= 0) - 1).astype(np.uint32)
    rows = pl.Series(places[codes])
    return found.cast({pl.String: pl.Categorical}).rechunk()[rows]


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
    names = names_of(table)
    return names.spread(search(names.texts, pattern), bool)


def rewrite(names: pl.Series, change: Callable[[str], str]) -> pl.Series:
    """A categorical column with `change` applied to each entry."""
    if not names.count():  # a column of nulls takes no memory
        return names
    return DistinctTexts(names).mapped(change, pl.Categorical).alias(names.name)


def take(column: pl.Series, rows: Ints) -> pl.Series:
    """The column's entries at `rows`; null where a row is -1."""
    if not column.count() or rows.max(initial=-1) < 0:
        return nulls(column.name, column.dtype, len(rows))
    places = np.minimum(rows.astype(np.uint32), len(column))  # -1 becomes the largest
    source = column.extend_constant(None, 1)
    return (source.rechunk() if len(source) < len(rows) else source)[pl.Series(places)]


def reordered(table: pl.DataFrame, order: Ints) -> pl.DataFrame:
    """The rows in that order. It takes the columns out of `table`, so that none is held twice."""
    columns = (table.drop_in_place(name) for name in table.columns)
    rows = None if (order[1:] > order[:-1]).all() else pl.Series(order).cast(pl.get_index_type())

    def moved(column: pl.Series) -> pl.Series:
        if not column.count():
            return nulls(column.name, column.dtype, len(column))
        return column.rechunk() if rows is None else column.gather(rows)

    return pl.DataFrame([moved(column) for column in columns])


def follow(links: Ints, rows: Ints, missing: int = -1) -> Ints:
    """`links[rows]`, and `missing` where a row is -1."""
    if len(links) <= np.size(rows):
        return np.append(links, missing)[rows]
    return np.where(rows < 0, missing, links[rows])  # spares a copy of a long array
