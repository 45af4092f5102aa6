"""`stepscope whatif`."""

from typing import Annotated

from typer import Option

from stepscope.cli import options


def whatif(
    paths: options.Paths,
    json: options.Json = False,
    remove: Annotated[
        list[str] | None,
        Option(metavar="CAUSE", help="input, host, sync, copy, communication, gc or straggler."),
    ] = None,
    scale: Annotated[
        list[str] | None,
        Option(
            metavar="KIND:REGEX=FACTOR", help="Multiply a kernel's, operator's or region's time."
        ),
    ] = None,
    marker: options.Marker = None,
    communication: options.Communication = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Predict the step time after a fix; with none given, rank the usual ones.

    \b
    stepscope whatif traces/ --remove input --scale 'kernel:gemm=0.5'
    """
    from stepscope.analysis.replay.changes import Change
    from stepscope.cli.reading import console, opened, warn
    from stepscope.render.formats import as_json
    from stepscope.render.predictions import whatif_view

    Change.parse(remove or (), scale or ())  # a typo should not wait for a long read
    with opened(paths, marker, communication, scheduler) as run:
        document = run.whatif(remove=remove or (), scale=scale or ())
    if json:
        print(as_json(document))
    else:
        console().print(whatif_view(document))
    warn(document["warnings"])
