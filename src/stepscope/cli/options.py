"""The arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import click
from click import option

from stepscope.common.errors import UsageError

Command = Callable[..., None]

PATH = click.Path(path_type=Path, readable=False)  # the readers word their own errors
paths = click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
network = option("--network", is_flag=True, help="Let the script reach servers, and write to them.")
json = option("--json", is_flag=True, help="Print JSON.")
new_folder = option(
    "--out", metavar="DIR", type=PATH, help="A new folder. Default: in ./stepscope-runs/."
)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for each in reversed(options):
            command = each(command)
        return command

    return add


class Reading(TypedDict):
    """The values of `reading`."""

    marker: str | None
    communication: str | None
    scheduler: str | None
    run: int | None
    layout: str | None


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


def check_format(json: bool, csv: bool) -> None:
    if json and csv:
        raise UsageError("choose one of --json and --csv")
