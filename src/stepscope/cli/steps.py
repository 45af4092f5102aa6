"""`stepscope steps`."""

from stepscope.cli import options


def steps(
    paths: options.Paths,
    json: options.Json = False,
    marker: options.Marker = None,
    communication: options.Communication = None,
    flops_per_step: options.FlopsPerStep = None,
    peak_flops: options.PeakFlops = None,
    dtype: options.Dtype = None,
    scheduler: options.Scheduler = None,
) -> None:
    """List the step times, with MFU and HFU."""
    from stepscope.cli.reading import console, opened, warn
    from stepscope.render.formats import as_json
    from stepscope.render.listings import steps_view

    with opened(paths, marker, communication, scheduler) as run:
        document = run.steps(flops_per_step=flops_per_step, peak_flops=peak_flops, dtype=dtype)
    if json:
        print(as_json(document))
    else:
        console().print(steps_view(document, console().width))
    warn(document["warnings"])
