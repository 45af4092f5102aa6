"""The commands that read profiles and print a document: report, steps, whatif and diff."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from click import argument, command, option

from stepscope.cli import options
from stepscope.common.causes import REMOVABLE
from stepscope.common.errors import UsageError
from stepscope.common.text import parse_range


@command(short_help="Where a step's time goes, and what to fix first.")
@options.paths
@options.json
@options.html
@options.flops
@options.reading
def report(
    paths: Sequence[Path],
    json: bool,
    html: Path | None,
    flops_per_step: float | None,
    peak_flops: float | None,
    dtype: str | None,
    **reading: Any,
) -> None:
    """Say how long a step takes, where the time goes, and what to fix first.

    A PATH is a trace, a meter log, a CUDA memory snapshot, or a folder to search.
    """
    from stepscope.analysis.documents.report import FlopOptions, full_report
    from stepscope.analysis.rank.tables import IN_REPORT, TABLES, TOP
    from stepscope.cli.reading import opened, show
    from stepscope.render.terminal.report import report_view
    from stepscope.store.output import write_output

    tables = TABLES if html else IN_REPORT if json else (*IN_REPORT, TOP)
    with opened(paths, reading, tables, keep_events=bool(html)) as loaded:
        document = full_report(loaded, FlopOptions(flops_per_step, peak_flops, dtype))
        if html:
            from stepscope.render.html import report_page  # Jinja would slow every other report

            write_output(html, [report_page(loaded, document).encode()], loaded.inputs)
        show(
            document, json, lambda _: report_view(document, loaded.top_table(), loaded.top_layers())
        )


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
    **reading: Any,
) -> None:
    """List the step times, with MFU and HFU."""
    chosen = None if listed is None else parse_range(listed, "--steps")
    from stepscope.analysis.documents.report import FlopOptions, step_list
    from stepscope.cli.reading import opened, show
    from stepscope.render.terminal.listings import steps_view

    with opened(paths, reading) as loaded:
        document = step_list(loaded.job, FlopOptions(flops_per_step, peak_flops, dtype), chosen)
    show(document, json, lambda width: steps_view(document, width, chosen))


@command(short_help="Predict the step time after a fix.")
@options.paths
@options.json
@option(
    "--remove",
    metavar="CAUSE",
    multiple=True,
    help=f"{', '.join(REMOVABLE[:-1])} or {REMOVABLE[-1]}.",
)
@option(
    "--scale",
    metavar="KIND:REGEX=FACTOR",
    multiple=True,
    help="Multiply a kernel's, operator's or region's time.",
)
@option("--microbatches", metavar="N", type=int, help="Cut a pipeline's batch into N.")
@options.reading
def whatif(
    paths: Sequence[Path],
    json: bool,
    remove: Sequence[str],
    scale: Sequence[str],
    microbatches: int | None,
    **reading: Any,
) -> None:
    """Predict the step time after a fix; with none given, rank the usual ones.

    \b
    stepscope whatif traces/ --remove input --scale 'kernel:gemm=0.5'
    """
    from stepscope.analysis.documents.whatif import predict
    from stepscope.analysis.replay.changes import Change
    from stepscope.cli.reading import opened, show
    from stepscope.render.terminal.whatif import whatif_view

    change = Change.parse(remove, scale, microbatches)  # a typo should not wait for a long read
    with opened(paths, reading) as loaded:
        document = predict(loaded, change)
    show(document, json, lambda _: whatif_view(document))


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
    **reading: Any,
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
    from stepscope.cli.reading import opened, show
    from stepscope.render.terminal.console import console
    from stepscope.render.terminal.diff import comparison_view, gate_line

    check_limit(fail_above)
    tables = (*TABLES_NEEDED, *IN_REPORT) if html else TABLES_NEEDED
    earlier = reading if before_run is None else reading | {"run": before_run}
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
    show(document, json, lambda _: comparison_view(document))
    gate = document.gate
    if json and gate and gate.outcome != "passed":
        console(stderr=True).print(gate_line(gate), soft_wrap=True)
    if gate and gate.outcome == "failed":
        sys.exit(1)
