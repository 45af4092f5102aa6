"""Device work, API calls and event waits. Every frame has a `process` column."""

import polars as pl

from stepscope.readers.nsight.export import NsightDatabase, process_of
from stepscope.trace.schema import WORK_KIND

_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_WORK = {
    "process": process_of("globalPid"),
    "device": "deviceId",
    "stream": "streamId",
    "start": "start",
    "end": "end",
    "correlation": "nullif(correlationId, 0)",
}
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
    kernels = export.read(_ACTIVITY + "KERNEL", **_WORK, long="demangledName", short="shortName")
    kernels = kernels.with_columns(name_id=pl.coalesce("long", "short"))
    copies = export.read(
        _ACTIVITY + "MEMCPY", **_WORK, bytes="bytes", way="copyKind", src="srcKind", dst="dstKind"
    )
    memsets = export.read(_ACTIVITY + "MEMSET", **_WORK, bytes="bytes", dst="memKind")
    graphs = export.read(_ACTIVITY + "GRAPH_TRACE", **_WORK, graph="graphId")
    way = pl.col("way").replace_strict(_DIRECTIONS, default="Unknown")
    src, dst = (pl.col(end).replace_strict(_MEMORIES, default="Unknown") for end in ("src", "dst"))
    graph = pl.concat_str(pl.lit("CUDA graph"), "graph", separator=" ", ignore_nulls=True)
    parts = [
        _label(_with_names(export, kernels), pl.col("name"), "compute", "kernel"),
        _label(copies, pl.format("Memcpy {} ({} -> {})", way, src, dst), "copy", "memcpy"),
        _label(memsets, pl.format("Memset ({})", dst), "copy", "memset"),
        _label(graphs, graph, "compute", "graph"),
    ]
    work = pl.concat(parts, how="diagonal").with_columns(pl.col("device").fill_null(0))
    return export.keep_whole(work, "device event")


def read_calls(export: NsightDatabase) -> pl.DataFrame:
    calls = pl.concat(
        export.read(
            _ACTIVITY + table,
            process=process_of("globalTid"),
            thread="globalTid & 0xFFFFFF",
            start="start",
            end="end",
            correlation="nullif(correlationId, 0)",
            name_id="nameId",
        )
        for table in ("RUNTIME", "DRIVER")
    )
    calls = _with_names(export, export.keep_whole(calls, "CUDA call"), r"(_v\d+|_pt(sz|ds))+$")
    # A runtime call may share its id with the driver call inside it. The outer one keeps it.
    is_first = pl.col("correlation").is_first_distinct().over("process")
    return calls.sort("start", "end", descending=[False, True]).with_columns(
        correlation=pl.when(is_first).then("correlation")
    )


def read_waits(export: NsightDatabase, calls: pl.DataFrame) -> pl.DataFrame:
    """Stream syncs, and waits for an event with the last record of that event before them."""
    ids = {"process": process_of("globalPid"), "event": "eventId"}
    syncs = export.read(
        _ACTIVITY + "SYNCHRONIZATION", **ids, correlation="correlationId", stream="streamId"
    )
    records = export.read(
        _ACTIVITY + "CUDA_EVENT", **ids, on_correlation="correlationId", on_stream="streamId"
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
    ids = rows["name_id"].unique()
    names = export.look_up(ids).fill_null("(unnamed)").str.replace(suffix, "").cast(pl.Categorical)
    lookup = pl.DataFrame({"name_id": ids, "name": names})
    return rows.join(lookup, on="name_id", nulls_equal=True, maintain_order="left").drop("name_id")


def _label(rows: pl.DataFrame, name: pl.Expr, kind: str, category: str) -> pl.DataFrame:
    return rows.with_columns(
        name=name.cast(pl.Categorical),
        kind=pl.lit(kind, WORK_KIND),
        category=pl.lit(category, pl.Categorical),
    ).select(pl.selectors.by_name(*_WORK, "name", "kind", "category", "bytes", require_all=False))
