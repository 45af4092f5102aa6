"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Paths = Annotated[
    list[Path], Argument(metavar="PATH...", help="Traces, meter logs, or folders to search.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Marker = Annotated[str | None, Option(metavar="REGEX", help="The name of the step marker.")]
Communication = Annotated[
    str | None, Option(metavar="REGEX", help="Further kernels that are communication.")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Read the files on this Dask cluster.")
]
FlopsPerStep = Annotated[
    float | None, Option(metavar="N", help="The model's FLOPs a step on one device, for MFU.")
]
PeakFlops = Annotated[float | None, Option(metavar="N", help="One device's dense peak in FLOP/s.")]
Dtype = Annotated[
    str | None, Option(metavar="NAME", help="Take the peak of bf16, fp16, tf32, fp32 or fp8.")
]
