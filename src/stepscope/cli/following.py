"""The commands that follow a running job through its folder: watch and capture."""

import os
import sys
from json import dumps
from pathlib import Path

from click import Context, FloatRange, IntRange, argument, command, option, pass_context

from stepscope.cli import options
from stepscope.cli.reports import report
from stepscope.common.text import parse_ranks, printable

_ON_SCREEN_S, _IN_A_FILE_S = 1, 10
_MOST_STEPS = 100  # as in common/records/capture_requests.py, whose imports would slow --help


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
    from stepscope.store.following import follow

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


@command(short_help="Trace the next steps of a running job, and report on them.")
@argument("folder", metavar="DIR", type=options.PATH)
@option(
    "--steps",
    metavar="N",
    type=IntRange(1, _MOST_STEPS),
    default=3,
    help="How many steps to trace. Default: 3.",
)
@option("--ranks", metavar="LIST", help="Ranks that capture, as in 0,8-15. Default: all.")
@option("--stacks", is_flag=True, help="Record Python stacks.")
@option(
    "--timeout",
    metavar="SECONDS",
    type=FloatRange(2, 1e6),
    help="Give up when the job makes no progress for this long. Default: 30, or five steps.",
)
@options.json
@options.html
@pass_context
def capture(
    context: Context,
    folder: Path,
    steps: int,
    ranks: str | None,
    stacks: bool,
    timeout: float | None,
    json: bool,
    html: Path | None,
) -> None:
    """Ask a running job to trace its next few steps, wait for them, and report on them.

    DIR is the folder of `stepscope run` or of a Meter. The traces stay in it.
    """
    from stepscope.store.capturing import RunningJob

    chosen = None if ranks is None else parse_ranks(ranks)
    traces = RunningJob(folder, timeout, _say).capture(steps, chosen, stacks=stacks)
    context.invoke(report, paths=traces, json=json, html=html)


def _say(message: str) -> None:
    print(f"stepscope: {printable(message)}", file=sys.stderr, flush=True)
