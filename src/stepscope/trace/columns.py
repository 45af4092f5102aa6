"""Table columns as arrays. Names repeat, so each distinct one is looked at once."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

from stepscope.trace.intervals import Ints, Mask


def ints(table: pl.DataFrame, column: str, missing: int = -1) -> Ints:
    return table[column].fill_null(missing).to_numpy().astype(np.int64, copy=False)


def of_kind(table: pl.DataFrame, *kinds: str) -> Mask:
    return table["kind"].is_in(kinds).to_numpy()


def in_categories(device: pl.DataFrame, *categories: str) -> Mask:
    return device["category"].is_in(categories).fill_null(False).to_numpy()


def per_name(names: pl.Series, value_of: Callable[[str], Any], dtype: DTypeLike) -> NDArray[Any]:
    """`value_of` each entry of a categorical column; zero for a null."""
    distinct = names.unique().drop_nulls()
    codes = distinct.to_physical().to_numpy()
    null_code = int(codes.max(initial=0)) + 1
    values = np.zeros(null_code + 1, dtype)
    values[codes] = [value_of(name) for name in distinct.cast(pl.String)]
    return values[names.to_physical().fill_null(null_code).to_numpy()]


def named(table: pl.DataFrame, pattern: re.Pattern[str]) -> Mask:
    """The rows in whose name the pattern is found."""
    return per_name(table["name"], lambda name: pattern.search(name) is not None, bool)


def rewrite(names: pl.Series, change: Callable[[str], str]) -> pl.Series:
    """A categorical column with `change` applied to each entry."""
    distinct = names.unique().drop_nulls().cast(pl.String)
    changed = {old: new for old in distinct if (new := change(old)) != old}
    return names.cast(pl.String).replace(changed).cast(pl.Categorical) if changed else names


def take(column: pl.Series, rows: Ints) -> pl.Series:
    """The column's entries at `rows`; null where a row is -1."""
    return column.gather(pl.Series(rows).replace(-1, None))


def follow(links: Ints, rows: Ints, missing: int = -1) -> Ints:
    """`links[rows]`, and `missing` where a row is -1."""
    return np.append(links, missing)[rows]
