"""Table columns as arrays. Names repeat, so each distinct one is looked at once."""

import re
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

from stepscope.trace.intervals import Ints, Mask

Row = dict[str, Any]  # one row of a table, by the columns that its schema declares
_BLOCK_ROWS = 1 << 17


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
    codes = names.to_physical().to_numpy()
    if names.null_count():  # then the codes come as floats, with NaN for a null
        codes = np.nan_to_num(codes + 1).astype(np.uint32)
    example = np.full(int(codes.max(initial=0)) + 1, -1, np.int32)
    for rows in in_blocks(len(codes)):
        example[codes[rows].astype(np.intp)] = np.arange(rows.start, rows.stop, dtype=np.int32)
    present = np.flatnonzero(example >= 0)
    values = np.zeros(len(example), dtype)
    values[present] = [0 if n is None else value_of(n) for n in names[example[present]].to_list()]
    found = np.zeros(len(codes), dtype)
    if values.any():  # most patterns are found in no name
        for rows in in_blocks(len(codes)):
            found[rows] = values.take(codes[rows])
    return found


def named(table: pl.DataFrame, pattern: re.Pattern[str]) -> Mask:
    """The rows in whose name the pattern is found."""
    return per_name(table["name"], lambda name: pattern.search(name) is not None, bool)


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
    return column.clone().extend_constant(None, 1)[rows]


def follow(links: Ints, rows: Ints, missing: int = -1) -> Ints:
    """`links[rows]`, and `missing` where a row is -1."""
    if len(links) <= np.size(rows):
        return np.append(links, missing)[rows]
    return np.where(rows < 0, missing, links[rows])  # spares a copy of a long array
