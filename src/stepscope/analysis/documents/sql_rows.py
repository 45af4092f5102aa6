"""The rows behind the SQL tables, a frame at a time. Times are on the ranks' common clock."""

from collections.abc import Iterator

import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.rank.event_table import side_table
from stepscope.analysis.rank.window import Window
from stepscope.common.causes import PARTS
from stepscope.common.metrics import METRICS
from stepscope.trace.beside import side_by_side
from stepscope.trace.columns import rewrite
from stepscope.trace.kernels.classes import CLASSES
from stepscope.trace.kernels.names import short_name
from stepscope.trace.meter_schema import AMOUNT
from stepscope.trace.rank_trace import RankTrace

_EVENTS_AT_ONCE = 2_000_000
_ROWS_A_FRAME = 1 << 17
_Source = tuple[int, Window, int]  # with its rank, and its first id in `Run.events`


def events(loaded: LoadedJob, sides: list[str]) -> Iterator[tuple[str, pl.DataFrame]]:
    """The rows of `host`, `device` or both."""
    for batch in _batches(loaded.job):
        traces = loaded.fetch([(window, None) for _, window, _ in batch])
        for (rank, _, first_id), trace in zip(batch, traces, strict=True):
            for side in sides:
                for rows in _labelled(trace, side, first_id).iter_slices(_ROWS_A_FRAME):
                    rows = rows.with_columns(
                        pl.col("start_ns", "end_ns") + loaded.job.matching.offsets.get(rank, 0),
                        rank=pl.lit(rank, pl.Int64),
                        ms=pl.col("duration_ns") / 1e6,
                    )
                    yield side, rows


def _batches(job: Job) -> Iterator[list[_Source]]:
    """Yields as many windows as fit in memory together, for workers to read side by side."""
    batch, count = [], 0
    for rank in job.traced_ranks:
        first_id = 0
        for window in rank.windows:
            batch.append((rank.number, window, first_id))
            first_id += window.event_count
            if (count := count + window.event_count) >= _EVENTS_AT_ONCE:
                yield batch
                batch, count = [], 0
    yield batch


def _labelled(trace: RankTrace, side: str, first_id: int) -> pl.DataFrame:
    def without_regions() -> pl.DataFrame:
        rows = side_table(trace, side, first_id).drop("start", "end", "range")
        if side == "host":
            return rows
        short_names = rewrite(trace.device["name"], short_name)
        return rows.with_columns(_classes(trace).alias("class"), short_name=short_names)

    rows, regions = side_by_side(len(trace.host), without_regions, lambda: trace.attribution)
    return rows.with_columns((regions.host if side == "host" else regions.device).frame())


def _classes(trace: RankTrace) -> pl.Series:
    classes = pl.Series(dtype=pl.String).clear(len(trace.device))
    if trace.device.is_empty():
        return classes
    return classes.scatter(trace.compute.row, pl.Series(CLASSES).gather(trace.compute.classes))


def steps(job: Job) -> Iterator[pl.DataFrame]:
    for rank in job.traced_ranks:
        for window in rank.timed:
            clock = window.identity.origin_ns + job.matching.offsets.get(rank.number, 0)
            yield window.steps.with_columns(
                (pl.col(*PARTS, "gc") / 1e6).name.suffix("_ms"),
                rank=pl.lit(rank.number, pl.Int64),
                start_ns=pl.col("start") + clock,
                ms=pl.col("time") / 1e6,
            )


def collectives(job: Job) -> Iterator[pl.DataFrame]:
    for batch in job.matching.rows:
        yield batch.with_columns(
            (pl.col("wait", "exposed") / 1e6).name.suffix("_ms"),
            pl.col("start", "end").name.suffix("_ns"),
            ms=(pl.col("end") - pl.col("start")) / 1e6,
            process_group="group",
            step=pl.coalesce("step", "counted_step"),
        )


def meter(job: Job) -> Iterator[pl.DataFrame]:
    for log in (log for rank in job.ranks for log in rank.logs):
        yield log.steps.with_columns(
            **{m.sql_name: pl.col(m.column) / m.divisor for m in METRICS if m.divisor > 1},
            **{name: AMOUNT + name for name in ("samples", "tokens") if name in log.amounts},
            rank=pl.lit(log.rank, pl.Int64),
            ms=pl.col("time_ns") / 1e6,
        )


def ranks(job: Job) -> Iterator[pl.DataFrame]:
    rows = [
        (rank.number, rank.identity.host_name, rank.identity.device, rank.identity.source)
        if rank.windows
        else (rank.number, (log := rank.logs[-1]).attempts[-1].host, log.device, log.source)
        for rank in job.ranks
        if rank.windows or rank.logs
    ]
    yield pl.DataFrame(
        rows, ["rank", "host_name", "device_name", "source"], orient="row", infer_schema_length=None
    )
