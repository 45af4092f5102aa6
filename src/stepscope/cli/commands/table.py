"""`stepscope table`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from click import Choice, argument, command, option

from stepscope.cli import options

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
    **reading: Unpack[options.Reading],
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
