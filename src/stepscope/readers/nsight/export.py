"""The tables of an open SQLite export, as frames."""

import sqlite3
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from stepscope.common.errors import InputError, Notice
from stepscope.common.text import plural

_ROWS_AT_ONCE = 100_000
_TEXT_COLUMNS = {"name", "text", "value"}


def process_of(global_id: str) -> str:
    """SQL for a global thread or process id without its thread bits. It keeps the bits that tell
    machines and containers apart, so it is unique in a file where the pid may not be."""
    return f"{global_id} >> 24"


def pid_of(process: int) -> int:
    return process & 0xFFFFFF


class NsightDatabase:
    """Nsight leaves out tables without rows and adds columns by version: both read as null."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self.path = path
        self.notices: list[Notice] = []
        self._connection = connection
        connection.text_factory = lambda text: text.decode(errors="replace")
        names = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {name for (name,) in names}

    def read(self, table: str, where: str = "1", **columns: str) -> pl.DataFrame:
        """Each keyword names a column of the result, and gives the SQL that fills it."""
        return pl.concat(self.pieces(table, where, **columns))

    def pieces(self, table: str, where: str = "1", **columns: str) -> Iterator[pl.DataFrame]:
        schema = {name: pl.String if name in _TEXT_COLUMNS else pl.Int64 for name in columns}
        yield pl.DataFrame(schema=schema)
        if table not in self.tables:
            return
        # A JSON array a column leaves the loop over rows to SQLite and msgspec.
        present = {row[1] for row in self._connection.execute(f"PRAGMA table_info({table})")}
        arrays = ", ".join(
            f"json_group_array({'NULL' if sql.isidentifier() and sql not in present else sql})"
            for sql in columns.values()
        )
        query = f"SELECT {arrays} FROM {table} WHERE rowid BETWEEN ? AND ? AND ({where})"
        last = -1
        while (first := self._next_row(table, last)) is not None:
            last = min(first + _ROWS_AT_ONCE, 2**63) - 1
            texts = self._connection.execute(query, (first, last)).fetchone()
            yield self._decode(table, texts, schema)

    @cached_property
    def strings(self) -> pl.DataFrame:
        """`id` and `value`. These include environments: look up ids, never search the values."""
        return self.read("StringIds", id="id", value="value").unique("id").drop_nulls()

    def look_up(self, ids: pl.Series) -> pl.Series:
        return ids.replace_strict(
            self.strings["id"], self.strings["value"], default=None, return_dtype=pl.String
        )

    def keep_whole(self, spans: pl.DataFrame, what: str) -> pl.DataFrame:
        """Drops, and counts, the rows that lack a process or a proper start and end."""
        whole = spans.filter(pl.col("end") >= pl.col("start"), pl.col("process").is_not_null())
        if count := spans.height - whole.height:
            message = f"left out {plural(count, what)} with no end or no process"
            self.warn("incomplete_events", count, message)
        return whole

    def warn(self, kind: str, count: int, message: str) -> None:
        self.notices.append(Notice(kind, str(self.path), count, message))

    def _next_row(self, table: str, after: int) -> int | None:
        query = f"SELECT min(rowid) FROM {table} WHERE rowid > ?"
        row: int | None = self._connection.execute(query, (after,)).fetchone()[0]
        return row

    def _decode(
        self, table: str, texts: tuple[str, ...], schema: Mapping[str, type[pl.DataType]]
    ) -> pl.DataFrame:
        columns = []
        for text, (name, dtype) in zip(texts, schema.items(), strict=True):
            shape = list[str | None] if dtype is pl.String else list[int | None]
            try:
                values: Any = msgspec.json.decode(text, type=shape)
            except msgspec.DecodeError:
                raise InputError(
                    f"{self.path}: is damaged: {table} holds values of the wrong type; "
                    "export it again from its .nsys-rep"
                ) from None
            columns.append(pl.Series(name, values, dtype))
        return pl.DataFrame(columns)
