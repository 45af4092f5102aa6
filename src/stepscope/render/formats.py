"""Output for programs: JSON and CSV."""

import json
from collections.abc import Sequence

import msgspec
import polars as pl
from msgspec import Struct

from stepscope.analysis.documents.report import as_plain
from stepscope.common.text import printable
from stepscope.trace.columns import Row, rewrite

_FORMULA_STARTS = ("=", "+", "-", "@")
_SURROGATE, _STAND_IN = "\\ud", "\\u0000é"


def as_json(document: Struct | Sequence[Row]) -> str:
    """ASCII only, so that no name can drive the terminal that it is printed on."""
    plain = as_plain(document) if isinstance(document, Struct) else document
    text = json.dumps(plain, allow_nan=False).replace("\x7f", "\\u007f")
    # msgspec indents far faster, but refuses the lone surrogates of a path that is not UTF-8.
    indented = msgspec.json.format(text.replace(_SURROGATE, _STAND_IN), indent=2)
    return indented.replace(_STAND_IN, _SURROGATE)


def rows_as_json(table: pl.DataFrame) -> str:
    """A date becomes text, and a number that JSON cannot hold null."""
    return as_json(msgspec.json.decode(msgspec.json.encode(table.to_dicts())))


def as_csv(table: pl.DataFrame) -> str:
    table = table.with_columns(  # CSV has no lists
        pl.Series(c.name, [v if v is None else str(v) for v in c.to_list()], pl.String)
        for c in table
        if c.dtype.is_nested() or c.dtype in (pl.Duration, pl.Binary, pl.Categorical, pl.Enum)
    )
    texts = [name for name, dtype in table.schema.items() if dtype == pl.String]
    cells = (rewrite(table[name].cast(pl.Categorical), _inert).alias(name) for name in texts)
    return table.with_columns(cells).write_csv()


def _inert(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
