"""Answers queries with DuckDB, from Parquet files that are written when a table is first named."""

import re
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import duckdb
import nanoarrow
import polars as pl

from stepscope.analysis.documents import sql_rows
from stepscope.analysis.loaded import LoadedJob
from stepscope.common.errors import StepscopeError, UsageError
from stepscope.store.spilling import Scratch
from stepscope.store.sql.catalog import CATALOG
from stepscope.trace.schema import conform

_TYPES = {int: pl.Int64(), float: pl.Float64(), str: pl.Categorical(), bool: pl.Boolean()}
_ROWS_AT_ONCE = 1 << 14
_FOREIGN_TYPE = re.compile(r"\b(INTERVAL|UNION)\b")
_OF_JOB = {
    "steps": sql_rows.steps,
    "collectives": sql_rows.collectives,
    "meter": sql_rows.meter,
    "ranks": sql_rows.ranks,
}


class Database:
    """The tables start out empty, so that a query is checked before any file is read."""

    def __init__(self) -> None:
        self._scratch = Scratch()
        self._numbers, self._filled = count(), set[str]()
        self._connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "allow_persistent_secrets": False,
                "enable_external_file_cache": False,  # it would copy what the system has cached
                "python_enable_replacements": False,  # a table's name is never a Python variable
                "temp_directory": str(self._scratch.path),
            }
        )
        self._connection.execute("SET allowed_directories = [?]", [f"{self._scratch.path}/"])
        self._connection.execute(
            "SET enable_external_access = false; SET lock_configuration = true"
        )
        for name in CATALOG:
            self._start(name)
            files = f"{self._scratch.path}/{name}/*.parquet"
            self._connection.read_parquet(files).create_view(name)

    def check(self, query: str) -> duckdb.DuckDBPyRelation:
        try:
            statements = self._connection.extract_statements(query)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise UsageError("give one query that reads, such as: SELECT * FROM steps")
            return self._connection.sql(query)
        except duckdb.Error as error:
            raise UsageError(_explained(error, query)) from None

    def answer(self, query: str, loaded: LoadedJob) -> Iterator[pl.DataFrame]:
        """Returns the rows in batches, which are made as they are taken. The last is empty."""
        self.check(query)
        self._fill([name for name in _tables_in(query) if name not in self._filled], loaded)
        return self._batches(query)

    def _batches(self, query: str) -> Iterator[pl.DataFrame]:
        try:
            relation = _readable(self.check(query))
            with nanoarrow.c_array_stream(relation) as stream:
                for batch in stream:  # of a million rows, whose texts Polars would copy at once
                    for first in range(0, len(batch), _ROWS_AT_ONCE):
                        rows = batch[first : min(first + _ROWS_AT_ONCE, len(batch))]
                        yield _without_decimals(pl.DataFrame(rows))
            yield _without_decimals(pl.DataFrame(relation.limit(0)))
        except (duckdb.Error, RuntimeError) as error:  # the second is the stream's
            if "Query interrupted" in str(error):
                raise KeyboardInterrupt from None
            raise UsageError(_explained(error, query)) from None

    def _fill(self, names: list[str], loaded: LoadedJob) -> None:
        for name in names:  # an interrupted attempt may have left some
            shutil.rmtree(self._scratch.path / name)
            self._start(name)
            for rows in _OF_JOB[name](loaded.job) if name in _OF_JOB else ():
                self._append(name, rows)
        if sides := [name for name in names if name not in _OF_JOB]:
            for side, rows in sql_rows.events(loaded, sides):
                self._append(side, rows)
        self._filled.update(names)

    def _start(self, name: str) -> None:
        (self._scratch.path / name).mkdir()
        self._append(name, pl.DataFrame())

    def _append(self, name: str, rows: pl.DataFrame) -> None:
        schema = {column: _TYPES[kind] for column, kind in CATALOG[name].columns.items()}
        path = Path(self._scratch.path, name, f"{next(self._numbers):07}.parquet")
        try:
            conform(rows, schema).write_parquet(
                path, compression="lz4", statistics=False, row_group_size=_ROWS_AT_ONCE
            )
        except OSError as error:
            raise StepscopeError(f"no room for the SQL tables; set TMPDIR: {error}") from None


def _readable(relation: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """Polars needs distinct names, which `*` gives, and cannot import some types but as text."""
    relation = relation.project("*")
    columns = [
        duckdb.SQLExpression(f"#{at}::TEXT" if _FOREIGN_TYPE.search(str(kind)) else f"#{at}")
        for at, kind in enumerate(relation.types, 1)
    ]
    return relation.project(*map(duckdb.Expression.alias, columns, relation.columns))


def _without_decimals(rows: pl.DataFrame) -> pl.DataFrame:
    """DuckDB sums whole numbers in 128 bits, which arrive as decimals."""
    return rows.with_columns(
        column.cast(pl.Float64 if column.dtype.scale else pl.Int64, strict=False)
        for column in rows
        if isinstance(column.dtype, pl.Decimal)
    )


def reads_events(query: str) -> bool:
    return any(name not in _OF_JOB for name in _tables_in(query))


def _tables_in(query: str) -> list[str]:
    """Those that it may read. A column may have a table's name, which costs only time."""
    return [name for name in CATALOG if re.search(rf"\b{name}\b", query, re.IGNORECASE)]


def _explained(error: Exception, query: str) -> str:
    problem = " ".join(str(error).split("\n\n")[0].split("\nCandidate")[0].split())
    if isinstance(error, duckdb.PermissionException):
        return f"a query reads only the run's tables: {', '.join(CATALOG)}"
    if isinstance(error, duckdb.CatalogException) and "Table with name" in problem:
        return f"{problem.partition('!')[0]}; the tables are {', '.join(CATALOG)}"
    if isinstance(error, duckdb.BinderException) and "column" in problem:
        listed = (f"{name} has {', '.join(CATALOG[name].columns)}" for name in _tables_in(query))
        return "; ".join([problem.rstrip("!."), *listed])
    return problem
