"""`stepscope report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from stepscope.cli import options


def report(
    paths: options.Paths,
    json: options.Json = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write one self-contained page.")
    ] = None,
    marker: options.Marker = None,
    communication: options.Communication = None,
    flops_per_step: options.FlopsPerStep = None,
    peak_flops: options.PeakFlops = None,
    dtype: options.Dtype = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Say how long a step takes, where the time goes, and what to fix first."""
    from stepscope.analysis.tables import IN_REPORT, TABLES
    from stepscope.cli.reading import console, opened, warn
    from stepscope.pipeline.output import write_output
    from stepscope.render.formats import as_json
    from stepscope.render.terminal import report_view

    tables = TABLES if html else IN_REPORT if json else (*IN_REPORT, "kernels", "operators")
    with opened(paths, marker, communication, scheduler, tables) as run:
        document = run.report(flops_per_step=flops_per_step, peak_flops=peak_flops, dtype=dtype)
        if html:
            write_output(html, [run._page(document).encode()], run._inputs)
        if json:
            print(as_json(document))
        else:
            console().print(report_view(document, run._top_table()))
    warn(document["warnings"])
