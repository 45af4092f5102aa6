"""`stepscope report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from click import command, option

from stepscope.cli import options


@command(short_help="Where a step's time goes, and what to fix first.")
@options.paths
@options.json
@option("--html", metavar="FILE", type=options.PATH, help="Also write one self-contained page.")
@options.flops
@options.reading
def report(
    paths: Sequence[Path],
    json: bool,
    html: Path | None,
    flops_per_step: float | None,
    peak_flops: float | None,
    dtype: str | None,
    **reading: Unpack[options.Reading],
) -> None:
    """Say how long a step takes, where the time goes, and what to fix first.

    A PATH is a trace, a meter log, a CUDA memory snapshot, or a folder to search.
    """
    from stepscope.analysis.documents.report import FlopOptions, full_report
    from stepscope.analysis.rank.tables import IN_REPORT, TABLES, TOP
    from stepscope.cli.reading import opened
    from stepscope.render.formats import as_json
    from stepscope.render.terminal.console import console, warn
    from stepscope.render.terminal.report import report_view
    from stepscope.store.output import write_output

    tables = TABLES if html else IN_REPORT if json else (*IN_REPORT, TOP)
    with opened(paths, reading, tables, keep_events=bool(html)) as loaded:
        document = full_report(loaded, FlopOptions(flops_per_step, peak_flops, dtype))
        if html:
            from stepscope.render.html import report_page  # Jinja would slow every other report

            write_output(html, [report_page(loaded, document).encode()], loaded.inputs)
        if json:
            print(as_json(document))
        else:
            console().print(report_view(document, loaded.top_table(), loaded.top_layers()))
        warn(document.warnings)
