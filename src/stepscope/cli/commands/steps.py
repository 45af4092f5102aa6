"""`stepscope steps`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from click import command, option

from stepscope.cli import options
from stepscope.common.text import parse_range


@command()
@options.paths
@option("--steps", "listed", metavar="A:B", help="List metered steps A to B-1, each of them.")
@options.json
@options.flops
@options.reading
def steps(
    paths: Sequence[Path],
    listed: str | None,
    json: bool,
    flops_per_step: float | None,
    peak_flops: float | None,
    dtype: str | None,
    **reading: Unpack[options.Reading],
) -> None:
    """List the step times, with MFU and HFU."""
    chosen = None if listed is None else parse_range(listed, "--steps")
    from stepscope.analysis.documents.report import FlopOptions, step_list
    from stepscope.cli.reading import opened
    from stepscope.render.formats import as_json
    from stepscope.render.terminal.console import console, warn
    from stepscope.render.terminal.listings import steps_view

    with opened(paths, reading) as loaded:
        document = step_list(loaded.job, FlopOptions(flops_per_step, peak_flops, dtype), chosen)
    if json:
        print(as_json(document))
    else:
        console().print(steps_view(document, console().width, chosen))
    warn(document.warnings)
