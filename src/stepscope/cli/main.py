"""The `stepscope` command: the only place where errors become a line and an exit status."""

import sys

import typer

from stepscope.common.errors import StepscopeError
from stepscope.common.text import printable

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is quicker to print
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def stepscope() -> None:
    """Where each training step's time goes, why, and what a fix would gain."""


def main() -> None:
    try:
        app(prog_name="stepscope")
    except StepscopeError as error:
        print(f"stepscope: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
