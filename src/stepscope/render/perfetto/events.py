"""Rows of the trace tables as Chrome trace events, under the names that PyTorch gives them."""

from collections.abc import Iterator
from typing import Any

import msgspec
import polars as pl

from stepscope.trace.export_schema import WorkLabels

Event = dict[str, Any]

_HOST_CATEGORIES = {
    "operator": "cpu_op",
    "range": "user_annotation",
    "python": "python_function",
    "api": "cuda_runtime",
}
_WORK_CATEGORIES = {"memcpy": "gpu_memcpy", "memset": "gpu_memset", "graph": "gpu_graph"}
_LABELS = {"region": "region", "phase": "phase"}
_HOST_ARGS = {
    **_LABELS,
    "correlation": "correlation",
    "sequence": "Sequence number",
    "forward_thread": "Fwd thread id",
}
_HOST_LISTS = {"shapes": "Input Dims", "dtypes": "Input type", "arguments": "Concrete Inputs"}
_WORK_ARGS = {
    **_LABELS,
    "correlation": "correlation",
    "stream": "stream",
    "bytes": "bytes",
    "collective": "Collective name",
    "elements": "In msg nelems",
    "dtype": "dtype",
    "group": "Process Group Name",
    "group_size": "Group size",
    "group_ranks": "Process Group Ranks",
}
_WAIT_ARGS = {
    "correlation": "correlation",
    "stream": "stream",
    "on_stream": "wait_on_stream",
    "on_correlation": "wait_on_cuda_event_record_corr_id",
}
_MEMORY_ARGS = {
    "bytes": "Bytes",
    "address": "Addr",
    "allocated": "Total Allocated",
    "reserved": "Total Reserved",
}


def host_events(rows: pl.DataFrame) -> Iterator[Event]:
    # PyTorch tells the backward side by this id, which other formats do not record.
    stand_in = pl.when("backward").then(1)
    for row in rows.with_columns(pl.col("forward_thread").fill_null(stand_in)).iter_rows(
        named=True
    ):
        lists = {key: msgspec.Raw(row[name]) for name, key in _HOST_LISTS.items() if row[name]}
        yield _slice(row, _HOST_CATEGORIES[row["kind"]], _args(row, _HOST_ARGS) | lists)


def work_events(rows: pl.DataFrame) -> Iterator[Event]:
    for row in rows.iter_rows(named=True):
        labels = WorkLabels(row["kind"], row["category"], row["framework_name"], row["flops"])
        category = _WORK_CATEGORIES.get(row["category"], "kernel")
        yield _slice(row, category, _args(row, _WORK_ARGS) | {"stepscope": labels})


def wait_events(rows: pl.DataFrame) -> Iterator[Event]:
    for row in rows.iter_rows(named=True):
        yield _slice(row, "cuda_sync", _args(row, _WAIT_ARGS))


def derived_events(rows: pl.DataFrame, category: str) -> Iterator[Event]:
    """Slices for people alone: no reader takes these categories for work."""
    shown = {name: name for name in rows.columns if name.endswith("_ms")}
    for row in rows.iter_rows(named=True):
        yield _slice(row, category, _args(row, shown))


def memory_events(rows: pl.DataFrame) -> Iterator[Event]:
    for row in rows.iter_rows(named=True):
        place = {"pid": row["pid"], "tid": row["tid"], "ts": _micros(row["time"])}
        args = _args(row, _MEMORY_ARGS) | {"Device Type": int(row["on_device"])}
        yield {"ph": "i", "s": "t", "name": "[memory]", **place, "args": args}
        if totals := _args(row, {"allocated": "allocated", "reserved": "reserved"}):
            name = f"{'device' if row['on_device'] else 'host'} bytes"
            yield {"ph": "C", "name": name, **place, "args": totals}


def arrow_events(rows: pl.DataFrame) -> Iterator[Event]:
    """Each end binds to the slice that is open on its track at its time."""
    for row in rows.iter_rows(named=True):
        for phase, end in (("s", "_launch"), ("f", "")):
            place = {"pid": row[f"pid{end}"], "tid": row[f"tid{end}"]}
            arrow = {"ph": phase, "cat": "ac2g", "name": "launch", "id": row["id"], "bp": "e"}
            yield {**arrow, **place, "ts": _micros(row[f"start{end}"])}


def _slice(row: dict[str, Any], category: str, args: dict[str, Any]) -> Event:
    return {
        "ph": "X",
        "cat": category,
        "name": row["name"] or "",
        "pid": row["pid"],
        "tid": row["tid"],
        "ts": _micros(row["start"]),
        "dur": _micros(row["end"] - row["start"]),
        "args": args,
    }


def _args(row: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {key: row[column] for column, key in keys.items() if row[column] is not None}


def _micros(ns: int) -> msgspec.Raw:
    """Writes microseconds as text, because a float cannot hold hours to the nanosecond."""
    return msgspec.Raw(b"%d.%03d" % divmod(ns, 1000))
