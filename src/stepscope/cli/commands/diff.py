"""`stepscope diff`."""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Unpack

from click import argument, command, option

from stepscope.cli import options
from stepscope.cli.streams import ReaderGone
from stepscope.common.errors import UsageError
from stepscope.common.text import parse_range


@command(short_help="Say what changed between two runs.")
@argument("before", type=options.PATH)
@argument("after", type=options.PATH, required=False)
@options.json
@option("--html", metavar="FILE", type=options.PATH, help="Also write a page.")
@option(
    "--fail-above",
    metavar="PERCENT",
    type=float,
    help="Exit with 1 for a slowdown above this and beyond the noise.",
)
@option("--before-run", metavar="N", type=int, help="As --run, for BEFORE alone.")
@option("--before-steps", metavar="A:B", help="Of BEFORE, only steps A to B-1.")
@option("--after-steps", metavar="A:B", help="Of AFTER, only those. Either end may be left out.")
@options.reading
def diff(
    before: Path,
    after: Path | None,
    json: bool,
    html: Path | None,
    fail_above: float | None,
    before_run: int | None,
    before_steps: str | None,
    after_steps: str | None,
    **reading: Unpack[options.Reading],
) -> None:
    """Say what changed between two runs, and whether that is more than noise.

    BEFORE and AFTER are each a trace, a meter log or a folder. Leave AFTER out to compare two
    parts of one run:

    \b
    stepscope diff runs/a --before-steps :300 --after-steps 300:
    """
    if after is None and None in (before_steps, after_steps):
        raise UsageError("name a second run, or give both --before-steps and --after-steps")
    old_steps = None if before_steps is None else parse_range(before_steps, "--before-steps")
    new_steps = None if after_steps is None else parse_range(after_steps, "--after-steps")
    from stepscope.analysis.documents.diff import check_limit, compare
    from stepscope.analysis.documents.diff.sides import TABLES_NEEDED, only_steps
    from stepscope.analysis.rank.tables import IN_REPORT
    from stepscope.cli.reading import opened
    from stepscope.render.formats import as_json
    from stepscope.render.terminal.console import console, warn
    from stepscope.render.terminal.diff import comparison_view, gate_line

    check_limit(fail_above)
    tables = (*TABLES_NEEDED, *IN_REPORT) if html else TABLES_NEEDED
    earlier = reading.copy()
    earlier["run"] = reading["run"] if before_run is None else before_run
    with ExitStack() as reads:
        old = new = reads.enter_context(opened([before], earlier, tables, keep_events=True))
        if after or before_run is not None:
            new = reads.enter_context(opened([after or before], reading, tables, keep_events=True))
        old, new = only_steps(old, old_steps), only_steps(new, new_steps)
        document = compare(old, new, fail_above)
        if html:
            from stepscope.render.html import diff_page
            from stepscope.store.output import write_output

            page = diff_page(old, new, document)
            write_output(html, [page.encode()], [*old.inputs, *new.inputs])
    gate = document.gate
    with suppress(ReaderGone):  # the gate's status holds under `| head` too
        if json:
            print(as_json(document))
        else:
            console().print(comparison_view(document))
    warn(document.warnings)
    if json and gate and gate.outcome != "passed":
        console(stderr=True).print(gate_line(gate), soft_wrap=True)
    if gate and gate.outcome == "failed":
        sys.exit(1)
