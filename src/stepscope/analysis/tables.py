"""The tables that are made capture by capture and then combined."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from stepscope.analysis import kernels, operators, regions
from stepscope.analysis.steps import Steps
from stepscope.trace.schema import Trace


@dataclass(frozen=True)
class Table:
    # Runs where the file is read, on a linked trace. Its result travels, so it must be small.
    of_capture: Callable[[Trace, Steps], pl.DataFrame]
    # Gets those results stacked, with `rank` and `capture` columns added; gives the user's rows.
    combine: Callable[[pl.DataFrame], pl.DataFrame]


TABLES = {
    "kernels": Table(kernels.of_capture, kernels.combine),
    "operators": Table(operators.of_capture, operators.combine),
    "regions": Table(regions.of_capture, regions.combine),
}
IN_REPORT: tuple[str, ...] = ()  # those that findings are drawn from
