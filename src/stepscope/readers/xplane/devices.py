"""The work and the step markers on the plane of a TPU or a GPU."""

import re

import numpy as np
import polars as pl

from stepscope.readers.protos import decode
from stepscope.readers.xplane import hlo, host
from stepscope.readers.xplane.plane import Plane, Stats, by_name
from stepscope.trace.columns import by_distinct_rows, ints, reordered
from stepscope.trace.intervals import Intervals
from stepscope.trace.schema import DEVICE, GAPS, MARKS, WORK_KIND, conform

_OPERATOR_STATS: Stats = {
    "hlo_category": pl.Categorical,
    "tf_op": pl.Categorical,
    "flops": pl.Int64,
    "bytes_accessed": pl.Int64,
}
_DETAILS = ["memcpy_details", "memset_details"]
_SCOPES = ["scope", "tf_op", "level 0", "hlo_module"]  # a kernel's origin, best first
_STREAM = re.compile(r"Stream #\d+")
_USUAL_SHARE = 0.9  # of the fullest run's busy share
_LONGEST_EMPTY_RUN_NS = 1_000_000


def read_runs(plane: Plane) -> pl.DataFrame:
    """Runs of compiled programs. A name keeps its program's id only if programs share it."""
    stats: Stats = {**host.CONSUMER, "run_id": pl.Int64}
    runs = plane.events(plane.lines_named("XLA Modules"), stats).sort("start")
    short = pl.col("name").str.replace(r"\(-?\d+\)$", "")
    name = pl.when(short.is_unique()).then(short).otherwise("name")
    return runs.with_columns(by_name(runs["name"], name=name))


def read_steps(plane: Plane) -> pl.DataFrame:
    steps = plane.events(plane.lines_named("Steps"), {"step_num": pl.Int64}).sort("start")
    number = pl.col("name").cast(pl.String).str.extract(r"([0-9]+)$").cast(pl.Int64, strict=False)
    steps = steps.with_columns(
        name=pl.lit("Steps"), kind=pl.lit("steps"), step=pl.coalesce("step_num", number)
    )
    return conform(steps, MARKS)


def read_operators(plane: Plane, runs: pl.DataFrame) -> pl.DataFrame:
    """The line "XLA Ops", with the correlation of each one's run. Other lines repeat its time."""
    events = plane.events(plane.lines_named("XLA Ops"), _OPERATOR_STATS)
    described = by_distinct_rows(events["name", "display_name", "hlo_category", "tf_op"], _describe)
    operators = events.select(
        "start", "end", "flops", stream="line", bytes="bytes_accessed", category="hlo_category"
    ).hstack(described)
    operators = hlo.flatten(hlo.holds_others(operators))
    operators = reordered(operators, np.argsort(ints(operators, "start"), kind="stable"))
    in_run = operators.select("start").join_asof(
        runs.select("start", "end", "correlation"), on="start"
    )
    correlation = in_run.select(pl.when(pl.col("start") <= pl.col("end")).then("correlation"))
    return conform(operators.with_columns(correlation.to_series()), DEVICE)


def _describe(operators: pl.DataFrame) -> pl.DataFrame:
    """What distinct operators' HLO text and category say."""
    text, shown, category, scope = map(pl.col, operators.columns)
    operators = operators.with_columns(
        short_name=pl.coalesce(text.str.extract(r"^%?(\S+) = "), shown.replace("", None), text),
        # An asynchronous collective's operators last as long as the wait, which gives no bandwidth.
        is_whole=hlo.is_collective(category) & ~category.str.contains("start|done|send|recv"),
    )
    details = pl.DataFrame(
        [
            hlo.describe_collective(name) if is_whole else (None,) * 3
            for name, is_whole in operators["name", "is_whole"].iter_rows()
        ],
        {"elements": pl.Int64, "dtype": pl.String, "group_size": pl.Int64},
        orient="row",
    )
    return operators.select(
        *details,
        name="short_name",
        framework_name=scope.str.strip_suffix(":").replace("", None),
        kind=hlo.work_kind(pl.col("short_name"), category, text),
        controls=hlo.is_control_flow(pl.coalesce(category, "short_name")),
        collective=pl.when("is_whole").then(category.str.replace_all("-| fusion", "")),
    )


def read_kernels(plane: Plane) -> pl.DataFrame:
    """A GPU's streams. Its other lines are derived from them."""
    streams = [line for line in plane.lines if _STREAM.match(decode(line.name))]
    wanted: Stats = {"correlation_id": pl.Int64} | dict.fromkeys(
        [*_DETAILS, *_SCOPES, "hlo_op"], pl.Categorical
    )
    events = plane.events(streams, wanted)
    scopes = (
        by_name(events[column], scope=_useful_scope(pl.col("name")))[0]
        for column in _SCOPES
        if events[column].count()
    )
    kernels = events.with_columns(
        *by_distinct_rows(events.select("name", *_DETAILS, "hlo_op"), _describe_kernels),
        stream="line",
        correlation="correlation_id",
        framework_name=pl.coalesce(*scopes, None),
    )
    return conform(kernels, DEVICE)


def _useful_scope(scope: pl.Expr) -> pl.Expr:
    return pl.when(~scope.is_in(["", "XlaModule:"])).then(scope.str.strip_suffix(":"))


def _describe_kernels(kernels: pl.DataFrame) -> pl.DataFrame:
    name, copy, fill, operator = map(pl.col, kernels.columns)
    # ROCm carries out some copies and memsets with kernels of its own.
    category = (
        pl.when(
            copy.is_not_null()
            | name.str.contains(r"^(Memcpy([HDP]2[HDP]|Other)?$|__amd_rocclr_copy)")
        )
        .then(pl.lit("memcpy"))
        .when(fill.is_not_null() | name.str.contains(r"^(Memset$|__amd_rocclr_fill)"))
        .then(pl.lit("memset"))
        .when(name.str.contains(r"^CudaGraphExec\b"))
        .then(pl.lit("graph"))
        .otherwise(pl.lit("kernel"))
    )
    kind = (
        pl.when(hlo.is_collective(operator))
        .then(pl.lit("communication", WORK_KIND))
        .when(category.str.starts_with("mem"))
        .then(pl.lit("copy", WORK_KIND))
        .otherwise(pl.lit("compute", WORK_KIND))
    )
    way = name.str.extract(r"^Memcpy([HDP]2[HDP])$").str.replace("2", "to")
    source, target = (
        copy.str.extract(rf"kind_{end}:(\w+)").str.to_titlecase() for end in ("src", "dst")
    )
    plain_name = pl.coalesce(
        pl.format("Memcpy {} ({} -> {})", way, source, target),
        pl.format("Memcpy {}", way),
        name.replace("Memset", "Memset (Device)"),
    )
    size = pl.coalesce(copy, fill).str.extract(r"\b(?:size|num_bytes):([0-9]+)")
    return kernels.select(
        name=plain_name, category=category, kind=kind, bytes=size.cast(pl.Int64, strict=False)
    )


def drop_cut_runs(runs: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    """Leaves out a program's first or last run if the capture holds only a part of it.

    Such a run is shorter than every other and has fewer operators. It would pass for a fast step.
    """
    starts = work["start"].sort()
    operators = starts.search_sorted(runs["end"]).cast(pl.Int64) - starts.search_sorted(
        runs["start"]
    )
    position = pl.int_range(pl.len())
    is_edge = (position == 0) | (position == pl.len() - 1)

    def under_the_rest(size: pl.Expr) -> pl.Expr:
        return size < size.filter(~pl.col("is_edge")).min().over("name")

    is_cut = under_the_rest(pl.col("operators")) & under_the_rest(pl.col("end") - pl.col("start"))
    counted = runs.with_columns(operators=operators, is_edge=is_edge)
    return counted.filter(~is_cut.fill_null(False)).select(runs.columns)


def find_gaps(runs: pl.DataFrame, work: pl.DataFrame, dropped: pl.DataFrame) -> pl.DataFrame:
    """`runs` are the whole runs of programs, and `dropped` the profiler's own notes of a loss."""
    parts = [_hollow_runs(runs, work), _skipped_runs(runs), dropped]
    return pl.concat(conform(part, GAPS) for part in parts)


def _hollow_runs(runs: pl.DataFrame, work: pl.DataFrame) -> pl.DataFrame:
    """Operators fill their run. A loop's count may vary, but then the run's length does too."""
    starts, length = work["start"].sort(), pl.col("end") - pl.col("start")
    runs = runs.with_columns(
        count=starts.search_sorted(runs["end"]) - starts.search_sorted(runs["start"]),
        busy=Intervals.of_rows(work).time_within(runs["start"], runs["end"]),
    ).with_columns(share=(pl.col("busy") / length).fill_nan(None))
    count, share = pl.col("count"), pl.col("share")
    is_short = (count < count.max().over("name")) & (
        share < _USUAL_SHARE * share.max().over("name")
    )
    # A run that the capture's edge cut is stamped far too long, and left out as such.
    is_edge = pl.int_range(pl.len()).is_in([0, len(runs) - 1])
    is_cut = is_edge & (length > 2 * length.median().over("name"))
    return runs.filter(is_short | ((count == 0) & (length > _LONGEST_EMPTY_RUN_NS)), ~is_cut)


def _skipped_runs(runs: pl.DataFrame) -> pl.DataFrame:
    """A TPU numbers its runs in order. Where it skips a number, there must be room for a run."""
    steps = runs["run_id"].diff().drop_nulls()
    if 2 * (steps == 1).sum() < len(steps):
        return runs.clear()
    between = runs.select(
        start=pl.col("end").shift(1),
        end="start",
        skips=pl.col("run_id").diff() > 1,
        usual=(pl.col("end") - pl.col("start")).median(),
    )
    return between.filter("skips", pl.col("end") - pl.col("start") > pl.col("usual") / 2)
