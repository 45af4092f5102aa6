"""`stepscope diff`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from stepscope.cli import options


def diff(
    before: Annotated[Path, Argument(metavar="BEFORE", help="A trace, a meter log or a folder.")],
    after: Annotated[Path, Argument(metavar="AFTER", help="The run to compare with it.")],
    json: options.Json = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page.")] = None,
    fail_above: Annotated[
        float | None,
        Option(
            metavar="PERCENT", help="Exit with 1 for a slowdown above this and beyond the noise."
        ),
    ] = None,
    marker: options.Marker = None,
    communication: options.Communication = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Say what changed between two runs, and whether that is more than noise."""
    from stepscope.analysis.tables import TABLES
    from stepscope.cli.reading import console, opened, warn
    from stepscope.pipeline.comparing import TABLES_NEEDED, check_limit, compare
    from stepscope.render.comparison import comparison_view, gate_line
    from stepscope.render.formats import as_json

    check_limit(fail_above)
    reading = (marker, communication, scheduler, TABLES if html else TABLES_NEEDED)
    with opened([before], *reading) as old, opened([after], *reading) as new:
        document = compare(old, new, fail_above)
        if html:
            from stepscope.pipeline.output import write_output
            from stepscope.pipeline.page import diff_page

            page = diff_page(old, new, document)
            write_output(html, [page.encode()], [*old._inputs, *new._inputs])
    gate = document["gate"]
    if json:
        print(as_json(document))
    else:
        console().print(comparison_view(document))
    warn(document["warnings"])
    if json and gate and gate["outcome"] != "passed":
        console(stderr=True).print(gate_line(gate), soft_wrap=True)
    if gate and gate["outcome"] == "failed":
        raise Exit(1)
