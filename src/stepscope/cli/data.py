"""The commands that read profiles and hand out their data: table, sql and export."""

import socket
import sys
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from click import Choice, argument, command, option

from stepscope.cli import options
from stepscope.common.text import format_ranks, parse_ranks, parse_steps, printable
from stepscope.store.sql.catalog import CATALOG

# Each table, and why it would be empty.
_NEEDS = {
    "kernels": "the trace has no device work; try `table operators`",
    "classes": "the trace has neither kernels nor operators",
    "runtime": "the trace has no calls of a device's runtime",
    "operators": "the trace has no operators",
    "regions": "the trace has no named ranges; add some with stepscope.region or tag_modules",
    "collectives": "the trace has no collectives",
    "memory": "the trace has no memory events; record with profile_memory=True, or take a snapshot",
    "roofline": "no operator has shapes; record with record_shapes=True",
}
_SQL_TABLES = "\n\n".join(
    f"\b\n{name}: a row is {table.row}\n"
    + textwrap.indent(textwrap.fill(", ".join(table.columns), 72), "  ")
    for name, table in CATALOG.items()
)


@command(short_help="List kernels, operators, regions and more.")
@argument("name", metavar="NAME", type=Choice(list(_NEEDS)))
@options.paths
@options.rows
@option("--by-shape", is_flag=True, help="operators: a row an input shape.")
@options.reading
def table(
    name: str,
    paths: Sequence[Path],
    json: bool,
    csv: bool,
    by_shape: bool,
    limit: int | None,
    **reading: Any,
) -> None:
    """List a table.

    NAME is kernels, classes, runtime, operators, regions, collectives, memory or roofline.
    """
    options.check_format(json, csv)
    from stepscope.analysis.job.memory import overview
    from stepscope.analysis.rank.tables import TABLES
    from stepscope.cli.reading import opened, print_rows
    from stepscope.render.cells import plain
    from stepscope.render.terminal.console import console, warn
    from stepscope.render.terminal.listings import table_view

    with opened(paths, reading, {name} & set(TABLES)) as loaded:
        rows = loaded.table(name, by_shape=by_shape)
    print_rows([rows], json, csv, limit, table_view, f"No rows: {_NEEDS[name]}.")
    is_shown = len(rows) and not (json or csv)
    if is_shown and name == "memory" and (peak := overview(loaded.job, or_host=True)):
        console().print(plain(peak.conclusion, "bold"))
    warn(loaded.job.notices)


@command(short_help="Ask any question in SQL.", epilog=_SQL_TABLES)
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
    **reading: Any,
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
    from stepscope.store.workers import release_memory

    database = Database()
    database.check(query)  # a typo should not wait for a long read
    with opened(paths, reading, keep_events=reads_events(query)) as loaded:
        notices = loaded.with_all_captures.job.notices
        batches = database.answer(query, loaded.with_all_captures)
    del loaded
    release_memory()  # else its events would stay in memory while the rows are printed
    print_rows(batches, json, csv, limit, answer_view, "No rows.")
    warn(notices)


@command(short_help="Write one small, aligned trace for Perfetto.")
@options.paths
@option(
    "--out",
    "-o",
    metavar="FILE",
    type=options.PATH,
    required=True,
    help="The trace to write; .gz packs it.",
)
@option("--steps", metavar="A:B", help="The steps numbered from A up to, not with, B.")
@option("--ranks", metavar="LIST", help="Such as 0,2,8-15.")
@option("--open", "serve", is_flag=True, help="Serve the file to ui.perfetto.dev until Ctrl-C.")
@options.reading
def export(
    paths: Sequence[Path],
    out: Path,
    steps: str | None,
    ranks: str | None,
    serve: bool,
    **reading: Any,
) -> None:
    """Write chosen steps and ranks as one clock-aligned trace for Perfetto."""
    window = None if steps is None else parse_steps(steps)
    numbers = None if ranks is None else parse_ranks(ranks)
    from stepscope.analysis.documents.export import plan_export
    from stepscope.cli.reading import opened
    from stepscope.render.perfetto.layout import chrome_trace, gzipped
    from stepscope.render.terminal.console import warn
    from stepscope.store.output import write_output

    with opened(paths, reading, keep_events=True) as loaded:
        loaded = loaded.with_all_captures if window else loaded
        done = plan_export(loaded, window, numbers, reading["marker"])
    chunks = chrome_trace(done.exhibits)
    packed = gzipped(chunks) if out.suffix.lower() == ".gz" else chunks
    write_output(out, packed, loaded.inputs, is_export=True)
    warn(done.notices)
    warn(loaded.job.notices)
    what = f"steps {done.steps.start}:{done.steps.stop}" if done.steps else "all"
    summary = f"Wrote {out}: {what} of rank {format_ranks(done.ranks, 8)}."
    if any(out.resolve().is_relative_to(path.resolve()) for path in paths):
        summary += " It lies among the profiles: move it before you read their folder again."
    print(printable(summary), file=sys.stderr)
    if serve:
        _serve(out)


def _serve(file: Path) -> None:
    from stepscope.render.perfetto.serving import TraceServer

    with suppress(KeyboardInterrupt), TraceServer(file) as server:
        tunnel = f"ssh -N -L {server.port}:127.0.0.1:{server.port} {socket.gethostname()}"
        print(f"Open {server.link}")
        print(f"If your browser is on another machine, first run there: {tunnel}")
        print("Serving until Ctrl-C.", flush=True)
        server.serve_forever()
