"""Output for programs: JSON and CSV."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import polars as pl
from msgspec import Struct

from stepscope.analysis.documents.report import as_plain
from stepscope.common.text import printable
from stepscope.trace.columns import Row, rewrite

_FORMULA_STARTS = ("=", "+", "-", "@")
_PLAIN_TYPES = (pl.String, pl.Categorical, pl.Enum, pl.Boolean, pl.Null)
_UNPRINTED = re.compile(r"[^\0-~]+")
_SURROGATE, _STAND_IN = "\\ud", "\\u0000é"


def as_json(document: Struct | Sequence[Row] | str) -> str:
    """ASCII only, so that no name can drive the terminal that it is printed on."""
    plain = as_plain(document) if isinstance(document, Struct) else document
    text = json.dumps(plain, allow_nan=False).replace("\x7f", "\\u007f")
    # msgspec indents far faster, but refuses the lone surrogates of a path that is not UTF-8.
    indented = msgspec.json.format(text.replace(_SURROGATE, _STAND_IN), indent=2)
    return indented.replace(_STAND_IN, _SURROGATE)


def rows_as_json(pieces: Iterable[pl.DataFrame]) -> Iterator[str]:
    """A list of all pieces' rows. A date becomes text, and a number that JSON cannot hold null."""
    before = "["
    for rows in filter(len, pieces):
        is_plain = all(dtype.is_numeric() or dtype in _PLAIN_TYPES for dtype in rows.dtypes)
        text = rows.write_json() if is_plain else msgspec.json.encode(rows.to_dicts()).decode()
        if not text.isascii() or "\x7f" in text:
            text = _UNPRINTED.sub(lambda found: as_json(found[0])[1:-1], text)
        yield before + msgspec.json.format(text, indent=2)[1:-2]
        before = ","
    yield "[]\n" if before == "[" else "\n]\n"


def rows_as_csv(pieces: Iterable[pl.DataFrame]) -> Iterator[str]:
    return (_as_cells(rows).write_csv(include_header=not at) for at, rows in enumerate(pieces))


def _as_cells(table: pl.DataFrame) -> pl.DataFrame:
    table = table.with_columns(  # CSV has no lists
        pl.Series(c.name, [v if v is None else str(v) for v in c.to_list()], pl.String)
        for c in table
        if c.dtype.is_nested() or c.dtype in (pl.Duration, pl.Binary, pl.Categorical, pl.Enum)
    )
    texts = [name for name, dtype in table.schema.items() if dtype == pl.String]
    cells = (rewrite(table[name].cast(pl.Categorical), _inert).alias(name) for name in texts)
    return table.with_columns(cells)


def _inert(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
