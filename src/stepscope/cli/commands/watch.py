"""`stepscope watch`."""

import os
import sys
from json import dumps
from pathlib import Path

from click import argument, command, option

from stepscope.cli import options

_ON_SCREEN_S, _IN_A_FILE_S = 1, 10


@command(short_help="Show a running job, live.")
@argument("folder", metavar="DIR", type=options.PATH)
@option("--once", is_flag=True, help="Print the present state, and exit.")
@option("--json", is_flag=True, help="Print JSON, a line for each state.")
def watch(folder: Path, once: bool, json: bool) -> None:
    """Show how a job is doing, until it ends or you press Ctrl-C.

    DIR is the folder of `stepscope run` or of a Meter. Only that folder is read, so this works
    on any machine that sees it.
    """
    os.environ.setdefault("POLARS_MAX_THREADS", "1")  # a login node has many cores, and users
    from rich.live import Live

    from stepscope.analysis.documents.report import as_plain
    from stepscope.render.terminal.console import console
    from stepscope.render.terminal.watch import watch_view
    from stepscope.store.running.watching import follow

    screen, is_live = console(), sys.stdout.isatty() and not (once or json)
    states = follow(folder, _ON_SCREEN_S if is_live or json else _IN_A_FILE_S)
    if is_live:
        with Live(console=screen, auto_refresh=False) as live:
            for state in states:
                live.update(watch_view(state, screen.width), refresh=True)
        return
    for state in states:
        if json:
            print(dumps(as_plain(state)).replace("\x7f", "\\u007f"), flush=True)
        else:
            screen.print(watch_view(state, screen.width), *([""] if not once else []))
        if once:
            return
