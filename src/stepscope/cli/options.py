"""The arguments that several commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path

import click
from click import option

from stepscope.common.errors import UsageError

Command = Callable[..., None]

# Everything after a script's name is the script's, even without a "--".
OF_SCRIPTS = {"allow_interspersed_args": False, "show_default": True}
PATH = click.Path(path_type=Path, readable=False)  # the readers word their own errors
paths = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
network = option("--network", is_flag=True, help="Let the script reach servers, and write to them.")
json = option("--json", is_flag=True, help="Print JSON.")
html = option("--html", metavar="FILE", type=PATH, help="Also write one self-contained page.")
new_folder = option(
    "--out", metavar="DIR", type=PATH, help="A new folder. Default: in ./stepscope-runs/."
)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for each in reversed(options):
            command = each(command)
        return command

    return add


script = _together(
    click.argument("program", metavar="-- SCRIPT ARGS", nargs=-1),
    option("-m", "module", is_flag=True, help="SCRIPT is a module, as in python -m."),
)
reading = _together(
    option("--marker", metavar="REGEX", help="The name of the step marker."),
    option("--communication", metavar="REGEX", help="Further kernels that are communication."),
    option("--run", metavar="N", type=int, help="Of separate runs: 1 is the first, -1 the latest."),
    option("--layout", metavar="AXIS=N,...", help="How the job is split, such as data=2,tensor=8."),
    option("--scheduler", metavar="ADDRESS", help="Read the files on this Dask cluster."),
)
rows = _together(
    json,
    option("--csv", is_flag=True, help="Print CSV."),
    option(
        "--limit",
        metavar="N",
        type=click.IntRange(0),
        help="Rows; 0 for all. Default: 25, all as data.",
    ),
)
flops = _together(
    option(
        "--flops-per-step",
        metavar="N",
        type=float,
        help="The model's FLOPs a step on one device, for MFU.",
    ),
    option("--peak-flops", metavar="N", type=float, help="One device's dense peak in FLOP/s."),
    option("--dtype", metavar="NAME", help="Take the peak of bf16, fp16, tf32, fp32 or fp8."),
)


def script_words(program: Sequence[str], module: bool) -> list[str]:
    """Returns the arguments for Python, from the values of `script`."""
    words = list(program)
    if module and words[1:2] == ["--"]:  # as in: -m MODULE -- ARGS
        del words[1]
    return ["-m", *words] if module else words


def check_format(json: bool, csv: bool) -> None:
    if json and csv:
        raise UsageError("choose one of --json and --csv")
