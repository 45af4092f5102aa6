"""The `stepscope` command: the only place where errors become a line and an exit status."""

import gc
import io
import sys
from typing import Annotated

import typer

from stepscope import __version__
from stepscope.cli import demo, diff, export, report, run, steps, table, whatif
from stepscope.common.errors import StepscopeError
from stepscope.common.text import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is quicker to print
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(report.report)
app.command()(steps.steps)
app.command()(table.table)
app.command()(whatif.whatif)
app.command()(diff.diff)
app.command()(export.export)
app.command(context_settings=run.CONTEXT_SETTINGS)(run.run)
app.command()(demo.demo)


@app.callback(invoke_without_command=True)
def stepscope(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Where each training step's time goes, why, and what a fix would gain.

    \b
    stepscope run -- train.py     profile a script and report on it
    stepscope report traces/      report on profiles that you have
    """
    if version:
        print(f"stepscope {__version__}")
        raise typer.Exit


def main() -> None:
    gc.set_threshold(50_000)  # imports and batches of events make many objects, and few cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # bars and names on a terminal that is not UTF-8
    try:
        app(prog_name="stepscope")
    except StepscopeError as error:
        print(f"stepscope: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # spares the interpreter a last collection over everything
