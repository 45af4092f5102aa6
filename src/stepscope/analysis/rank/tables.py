"""The tables that are made window by window and then combined."""

from collections.abc import Callable, Collection

import polars as pl
from msgspec import Struct

from stepscope.analysis.rank import calls, kernels, operators, regions, roofline
from stepscope.trace.rank_trace import RankTrace


class Table(Struct, frozen=True):
    # Runs where the file is read, on a linked trace. Its result travels, so it must be small.
    of_trace: Callable[[RankTrace], pl.DataFrame]
    # Gets those results stacked, with `rank` and `window` columns added; gives the user's rows.
    combine: Callable[[pl.DataFrame], pl.DataFrame]


TABLES = {
    "kernels": Table(kernels.kernel_parts, kernels.kernel_table),
    "classes": Table(kernels.class_parts, kernels.class_table),
    "runtime": Table(kernels.runtime_parts, kernels.runtime_table),
    "operators": Table(operators.operator_parts, operators.operator_table),
    "regions": Table(regions.region_parts, regions.region_table),
    "roofline": Table(calls.roofline_parts, roofline.roofline_table),
}
IN_REPORT: tuple[str, ...] = ("roofline", "classes")  # those that findings are drawn from
TOP = "top"  # stands for the table that a report lists, which depends on the job


def needed(tables: Collection[str], has_device: bool) -> set[str]:
    """Returns the tables to make of a window. Operators are listed only with no device."""
    wanted = set(tables) if has_device else {*tables, "classes"}  # for `pace.PageFaults`
    if TOP not in tables:
        return wanted
    return {*wanted, "kernels", *(["operators"] if not has_device else [])} - {TOP}
