"""The tables of an open SQLite export, as frames."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from stepscope.common.errors import InputError, Notice
from stepscope.common.text import plural

_ROWS_AT_ONCE = 65_536
_THREADS = 4
_FEW_CHARACTERS = 50_000
_TEXT_COLUMNS = {"name", "text", "value"}


def pid_of(process: int) -> int:
    return process & 0xFFFFFF


class NsightDatabase:
    """Nsight leaves out tables without rows and adds columns by version: both read as null."""

    def __init__(self, path: Path, address: str, stack: ExitStack) -> None:
        self.path, self._address = path, address
        self.notices: list[Notice] = []
        self._connection = stack.enter_context(self._connected())
        listed = self._rows("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {name for (name,) in listed}
        # These include environments: look up ids, never search the values.
        self._strings = self.read("StringIds", id="id", value="value").unique("id").drop_nulls()

    def read(
        self,
        table: str,
        where: str = "1",
        then: Callable[[pl.DataFrame], pl.DataFrame] = pl.DataFrame.clone,
        /,
        **columns: str,
    ) -> pl.DataFrame:
        """Each keyword names a column of the result, and gives the SQL that fills it.

        `then` reduces each piece of the table as soon as it is read.
        """
        schema = {name: pl.String if name in _TEXT_COLUMNS else pl.Int64 for name in columns}
        empty = then(pl.DataFrame(schema=schema))
        if table not in self.tables:
            return empty
        # A JSON array a column leaves the loop over rows to SQLite, and frees the interpreter.
        present = {row[1] for row in self._rows(f"PRAGMA table_info({table})")}
        arrays = ", ".join(
            f"json_group_array({'NULL' if sql.isidentifier() and sql not in present else sql})"
            for sql in columns.values()
        )
        query = f"SELECT {arrays} FROM {table} WHERE rowid BETWEEN ? AND ? AND ({where})"

        def piece(rows: tuple[int, int]) -> pl.DataFrame:
            with self._connected() as own:  # a connection serves one thread
                return then(self._decode(table, own.execute(query, rows).fetchone(), schema))

        ranges = list(self._row_ranges(table))
        if len(ranges) == 1:
            return then(self._decode(table, self._rows(query, *ranges[0])[0], schema))
        with ThreadPoolExecutor(_THREADS) as pool:
            return pl.concat([empty, *pool.map(piece, ranges)])

    def read_events(
        self,
        table: str,
        owner: str,
        where: str = "1",
        then: Callable[[pl.DataFrame], pl.DataFrame] = pl.DataFrame.clone,
        /,
        **columns: str,
    ) -> pl.DataFrame:
        """As `read`, with the `process` and `thread` of the global id in the column `owner`.

        A process keeps the bits that tell machines and containers apart, so it is unique in a
        file where the pid may not be.
        """
        ids = {"process": pl.col("id") // (1 << 24), "thread": pl.col("id") & 0xFFFFFF}
        columns["id"] = f"({owner})"  # as an expression, so that a file without it is refused
        return self.read(table, where, lambda r: then(r.with_columns(**ids).drop("id")), **columns)

    def look_up(self, ids: pl.Series) -> pl.Series:
        return ids.replace_strict(
            self._strings["id"], self._strings["value"], default=None, return_dtype=pl.String
        )

    def keep_whole(self, spans: pl.DataFrame, what: str) -> pl.DataFrame:
        """Drops, and counts, the rows that lack a process or a proper start and end."""
        is_whole = (spans["end"] >= spans["start"]) & spans["process"].is_not_null()
        if count := len(spans) - int(is_whole.sum()):
            message = f"left out {plural(count, what)} with no end or no process"
            self.warn("incomplete_events", count, message)
        return spans.filter(is_whole) if count else spans

    def warn(self, kind: str, count: int, message: str) -> None:
        self.notices.append(Notice(kind, str(self.path), count, message))

    def _rows(self, query: str, *arguments: int) -> list[Any]:
        return self._connection.execute(query, arguments).fetchall()

    def _connected(self) -> closing[sqlite3.Connection]:
        connection = sqlite3.connect(self._address, uri=True)
        connection.text_factory = lambda text: text.decode(errors="replace")
        return closing(connection)

    def _row_ranges(self, table: str) -> Iterator[tuple[int, int]]:
        query, last = f"SELECT min(rowid) FROM {table} WHERE rowid > ?", -1
        while (first := self._rows(query, last)[0][0]) is not None:
            yield first, (last := min(first + _ROWS_AT_ONCE, 2**63) - 1)

    def _decode(
        self, table: str, texts: tuple[str, ...], schema: Mapping[str, type[pl.DataType]]
    ) -> pl.DataFrame:
        try:
            return pl.DataFrame(
                dict(zip(schema, map(_column, texts, schema.values()), strict=True))
            )
        except (msgspec.DecodeError, pl.exceptions.PolarsError):
            raise InputError(
                f"{self.path}: is damaged: {table} holds values of the wrong type; "
                "export it again from its .nsys-rep"
            ) from None


def _column(array: str, dtype: type[pl.DataType]) -> pl.Series:
    if dtype is pl.String:
        return pl.Series(msgspec.json.decode(array, type=list[str | None]), dtype=dtype)
    if len(array) < _FEW_CHARACTERS:
        return pl.Series(msgspec.json.decode(array, type=list[int | None]), dtype=dtype)
    # As a file with a comma after each line, which spares making an object of every number.
    return pl.read_csv(
        array[1:-1].encode(),
        has_header=False,
        schema={"number": dtype},
        separator=";",
        eol_char=",",
        quote_char=None,
        null_values="null",
    ).to_series()
