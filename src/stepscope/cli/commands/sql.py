"""`stepscope sql`."""

import gc
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from click import argument, command

from stepscope.cli import options
from stepscope.store.sql.catalog import CATALOG

_TABLES = "\n\n".join(
    f"\b\n{name}: a row is {table.row}\n"
    + textwrap.indent(textwrap.fill(", ".join(table.columns), 72), "  ")
    for name, table in CATALOG.items()
)


@command(short_help="Ask any question in SQL.", epilog=_TABLES)
@argument("query")
@options.paths
@options.rows
@options.reading
def sql(
    query: str,
    paths: Sequence[Path],
    json: bool,
    csv: bool,
    limit: int | None,
    **reading: Unpack[options.Reading],
) -> None:
    """Answer a query, in DuckDB's SQL, over the tables below. Each holds all ranks.

    \b
    stepscope sql "SELECT class, sum(ms) FROM device GROUP BY class" traces/
    """
    options.check_format(json, csv)
    from stepscope.cli.reading import opened, print_rows
    from stepscope.render.terminal.console import warn
    from stepscope.render.terminal.listings import answer_view
    from stepscope.store.sql.database import Database, reads_events

    database = Database()
    database.check(query)  # a typo should not wait for a long read
    with opened(paths, reading, keep_events=reads_events(query)) as loaded:
        notices = loaded.with_all_captures.job.notices
        batches = database.answer(query, loaded.with_all_captures)
    del loaded
    gc.collect()  # else its events would stay in memory while the rows are printed
    print_rows(batches, json, csv, limit, answer_view, "No rows.")
    warn(notices)
