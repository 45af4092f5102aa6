"""The `stepscope` command: the only place where errors become a line and an exit status."""

import gc
import io
import signal
import sys

import click

from stepscope import __version__
from stepscope.cli import data, following, launching, reports, trials
from stepscope.cli.streams import guarded
from stepscope.common.errors import StepscopeError
from stepscope.common.text import printable
from stepscope.store.workers import tune_for_reading


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # by use, not by the alphabet

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)  # Click's own status, 1, is that of a failed gate


@click.group(
    cls=_Commands,
    commands=[
        reports.report,
        reports.steps,
        data.table,
        data.sql,
        reports.whatif,
        reports.diff,
        data.export,
        launching.run,
        trials.tune,
        trials.fit,
        following.watch,
        following.capture,
        launching.demo,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="stepscope %(version)s", help="Print the version.")
@click.pass_context
def stepscope(context: click.Context) -> None:
    """Where each training step's time goes, why, and what a fix would gain.

    \b
    stepscope run -- train.py     profile a script and report on it
    stepscope report traces/      report on profiles that you have
    """
    if context.invoked_subcommand not in ("run", "tune", "demo"):  # a script would inherit it
        tune_for_reading()


def main() -> None:
    gc.set_threshold(500_000)  # imports and batches of events make many objects, and few cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # bars and names on a terminal that is not UTF-8
    if sys.argv[1:2] not in (["run"], ["demo"]):  # these see a job to its end, whatever happens
        sys.stdout, sys.stderr = guarded(sys.stdout), guarded(sys.stderr)
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # and clean up
    try:
        stepscope(prog_name="stepscope")
    except StepscopeError as error:
        print(f"stepscope: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # spares the interpreter a last collection over everything
