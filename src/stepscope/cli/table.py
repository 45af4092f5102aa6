"""`stepscope table`."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from stepscope.cli import options
from stepscope.common.errors import UsageError


class Name(StrEnum):
    kernels = "kernels"
    operators = "operators"
    regions = "regions"
    collectives = "collectives"
    memory = "memory"
    roofline = "roofline"


def table(
    name: Annotated[Name, Argument(metavar="NAME", help=f"One of: {', '.join(Name)}.")],
    paths: options.Paths,
    json: options.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    by_shape: Annotated[
        bool, Option("--by-shape", help="operators: a row an input shape.")
    ] = False,
    limit: Annotated[
        int | None, Option(min=0, metavar="N", help="Rows; 0 for all. Default: 25, all as data.")
    ] = None,
    marker: options.Marker = None,
    communication: options.Communication = None,
    scheduler: options.Scheduler = None,
) -> None:
    """List kernels, operators, regions, collectives, memory or the roofline."""
    if json and csv:
        raise UsageError("choose one of --json and --csv")
    from stepscope.analysis.tables import TABLES
    from stepscope.cli.reading import console, opened, warn
    from stepscope.render.formats import as_csv, as_json
    from stepscope.render.listings import table_view

    with opened(paths, marker, communication, scheduler, {name.value} & set(TABLES)) as run:
        rows = run.table(name.value, by_shape=by_shape)
    if json or csv:
        rows = rows.head(limit) if limit else rows
        print(as_json(rows.to_dicts()) + "\n" if json else as_csv(rows), end="")
    elif rows.is_empty():
        print(f"No rows: {_NEEDS[name]}.")
    else:
        view = table_view(rows, 25 if limit is None else limit, console().width)
        console().print(view, soft_wrap=True)
    warn(run._reading_warnings())


_NEEDS = {
    Name.kernels: "the trace has no device work; try `table operators`",
    Name.operators: "the trace has no operators",
    Name.regions: "the trace has no named ranges; add some with stepscope.region or tag_modules",
    Name.collectives: "the trace has no collectives",
    Name.memory: "the trace has no memory events; record with profile_memory=True",
    Name.roofline: "no matmul, convolution or attention has shapes; record with record_shapes=True",
}
