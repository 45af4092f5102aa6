"""Device work, API calls and event waits. Every frame has a `process` column."""

import numpy as np
import polars as pl

from stepscope.readers.nsight.export import NsightDatabase
from stepscope.trace.columns import ints
from stepscope.trace.intervals import distinct
from stepscope.trace.schema import WORK_KIND

_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
# The id is an expression, so that a file without it is refused.
_SPAN = {"start": "start", "end": "end", "correlation": "(correlationId)"}
_WORK = {**_SPAN, "device": "deviceId", "stream": "streamId"}
_ID_OR_NULL = pl.when(pl.col("correlation") != 0).then("correlation")
# Nsight's ENUM_CUDA_MEMCPY_OPER and ENUM_CUDA_MEM_KIND, as PyTorch's profiler spells them.
_DIRECTIONS = dict(
    enumerate(
        ["HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"], start=1
    )
) | {11: "HtoD", 12: "DtoH", 13: "DtoD"}  # unified memory
_MEMORIES = dict(
    enumerate(
        ["Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"]
    )
)


def read_work(export: NsightDatabase) -> pl.DataFrame:
    def read(table: str, **columns: str) -> pl.DataFrame:
        return export.read_events(_ACTIVITY + table, "globalPid", **_WORK, **columns)

    kernels = read("KERNEL", name_id="demangledName")
    if kernels["name_id"].has_nulls():
        short = export.read(_ACTIVITY + "KERNEL", short="shortName")["short"]
        kernels = kernels.with_columns(pl.col("name_id").fill_null(short))
    copies = read("MEMCPY", bytes="bytes", way="copyKind", src="srcKind", dst="dstKind")
    memsets = read("MEMSET", bytes="bytes", dst="memKind")
    graphs = read("GRAPH_TRACE", graph="graphId")
    way = pl.col("way").replace_strict(_DIRECTIONS, default="Unknown")
    src, dst = (pl.col(end).replace_strict(_MEMORIES, default="Unknown") for end in ("src", "dst"))
    graph = pl.concat_str(pl.lit("CUDA graph"), "graph", separator=" ", ignore_nulls=True)
    parts = [
        _label(_with_names(export, kernels), pl.col("name"), "compute", "kernel"),
        _label(copies, pl.format("Memcpy {} ({} -> {})", way, src, dst), "copy", "memcpy"),
        _label(memsets, pl.format("Memset ({})", dst), "copy", "memset"),
        _label(graphs, graph, "compute", "graph"),
    ]
    work = pl.concat(parts, how="diagonal").with_columns(pl.col("device").fill_null(0), _ID_OR_NULL)
    return export.keep_whole(work, "device event")


def read_calls(export: NsightDatabase) -> pl.DataFrame:
    calls = pl.concat(
        export.read_events(_ACTIVITY + table, "globalTid", **_SPAN, name_id="nameId")
        for table in ("RUNTIME", "DRIVER")
    )
    calls = _with_names(export, export.keep_whole(calls, "CUDA call"), r"(_v\d+|_pt(sz|ds))+$")
    calls = calls.with_columns(_ID_OR_NULL)
    if len(distinct(ids := calls["correlation"].drop_nulls().to_numpy())) == len(ids):
        return calls
    # A runtime call may share its id with the driver call inside it. The outer one keeps it.
    is_first = pl.col("correlation").is_first_distinct().over("process")
    return calls.sort("start", "end", descending=[False, True]).with_columns(
        correlation=pl.when(is_first).then("correlation")
    )


def read_waits(export: NsightDatabase, calls: pl.DataFrame) -> pl.DataFrame:
    """Stream syncs, and waits for an event with the last record of that event before them."""
    syncs, records = (
        export.read_events(_ACTIVITY + table, "globalPid", event="eventId", **columns).drop(
            "thread"
        )
        for table, columns in [
            ("SYNCHRONIZATION", {"correlation": "correlationId", "stream": "streamId"}),
            ("CUDA_EVENT", {"on_correlation": "correlationId", "on_stream": "streamId"}),
        ]
    )
    # Told by the call's name: syncType is 0 in some exports, and takes a query for a wait.
    waiting = calls.join(syncs, on=["process", "correlation"]).select(
        *syncs.columns,
        call=pl.col("name").cast(pl.String).str.strip_prefix("cu").str.strip_prefix("da"),
    )
    on_events = (
        waiting.filter(pl.col("call").is_in(["StreamWaitEvent", "EventSynchronize"]))
        .sort("correlation")
        .join_asof(
            records.drop_nulls().sort("on_correlation"),
            left_on="correlation",
            right_on="on_correlation",
            by=["process", "event"],
            check_sortedness=False,
        )
        .drop_nulls("on_correlation")
        .with_columns(stream=pl.when(call="StreamWaitEvent").then("stream"))
    )
    return pl.concat([on_events, waiting.filter(call="StreamSynchronize")], how="diagonal")


def _with_names(export: NsightDatabase, rows: pl.DataFrame, suffix: str = "$") -> pl.DataFrame:
    ids = distinct(ints(rows, "name_id"))
    names = export.look_up(pl.Series(ids)).fill_null("(unnamed)").str.replace(suffix, "")
    named = names.cast(pl.Categorical).gather(np.searchsorted(ids, ints(rows, "name_id")))
    return rows.drop("name_id").with_columns(name=named)


def _label(rows: pl.DataFrame, name: pl.Expr, kind: str, category: str) -> pl.DataFrame:
    return rows.with_columns(
        name=name.cast(pl.Categorical),
        kind=pl.lit(kind, WORK_KIND),
        category=pl.lit(category, pl.Categorical),
    ).select(
        pl.selectors.by_name(
            *_WORK, "process", "name", "kind", "category", "bytes", require_all=False
        )
    )
