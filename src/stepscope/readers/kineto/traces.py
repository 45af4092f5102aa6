"""Builds a file's traces, one a device, from its events and its top-level properties."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from stepscope.common import markers
from stepscope.common.errors import ForeignFileError, InputError, Notice
from stepscope.common.text import plural
from stepscope.readers.kineto import ascend, exports, mending, ranks
from stepscope.readers.kineto.groups import DEVICE_GROUPS, HOST_GROUPS
from stepscope.readers.kineto.tables import Document
from stepscope.readers.limits import check_traces
from stepscope.trace.columns import named, of_kind
from stepscope.trace.export_schema import CAPTURES_KEY
from stepscope.trace.schema import (
    DEVICE,
    HOST,
    MEMORY,
    WAITS,
    Schema,
    Trace,
    conform,
    stack_columns,
)

_OPERATOR_2021 = re.compile(r"::|Backward\d*$|^(detach_?|record_param_comms)$")
_OWN_RANGE = re.compile(rf"^({re.escape(markers.PREFIX)}|ProfilerStep#|Optimizer\.|enumerate\()")
_ROCM_COPY = re.compile(r"^(__amd_rocclr_(copy|fill)Buffer|MEMORY_COPY_)")
_PROCESS: Schema = {"process": pl.Int64()}
_COUNTERS = "cuda_profiler_range"
_PROBLEMS = {
    "repaired": ("repaired_json", "event", "held invalid JSON, which was repaired"),
    "skipped": ("skipped_events", "event", "could not be read and went unused"),
    "quoted": ("quoted_numbers", "number", "stood in quotes"),
    "untimed": ("untimed_events", "event", "had no valid time and went unused"),
    "unstamped": ("unstamped_work", "device event", "had the timestamp 0 and went unused"),
    "overruns": ("overrun_work", "kernel", "overran later ones on the stream: ended at the next"),
    "unpaired": ("unpaired_events", "event", "began or ended a span with no other end: unused"),
    "sizeless": ("skipped_events", "memory event", "had no size or no device and went unused"),
    "merged": ("merged_ranks", "trace", "had been merged into this file; each is read as a rank"),
    "ownerless": ("skipped_events", "event", "belonged to no merged trace and went unused"),
    "counters": (
        "counters_only",
        "kernel",
        "had CUPTI's counters recorded in place of times, so there is no breakdown and the steps "
        "are slowed; record again without profiler_metrics",
    ),
    "anonymous": (
        "no_rank_or_device",
        ".pftrace",
        "names no rank, process groups or GPU model, so ranks are numbered by file and MFU needs "
        "--peak-flops; export JSON instead, or use torch 2.16",
    ),
    "paths": ("repaired_json", "Windows path", "had bare backslashes, which were restored"),
}


def traces_of(source: str, documents: list[Document]) -> list[Trace]:
    if len(documents) == 1:
        return _read_document(source, documents[0])
    message = f"holds {len(documents)} traces one after the other; each was read as a file"
    traces, notices = [], [Notice("concatenated", source, len(documents), message)]
    for document in documents:
        try:
            traces += _read_document(source, document)
        except InputError as error:
            if not traces and document is documents[-1]:
                raise
            cause = str(error).removeprefix(f"{source}: ")
            notices.append(Notice("unreadable", source, 1, f"left out one of them: {cause}"))
    return _with_notices(traces, notices)


def _read_document(source: str, document: Document) -> list[Trace]:
    counts, devices = document.counts, ranks.listed_devices(document.properties)
    is_cut = document.damage or not document.whole
    if CAPTURES_KEY in document.properties:
        if is_cut:  # its list of steps would outlast their events
            raise InputError(f"{source}: a stepscope export that is cut short; copy it again")
        # Its events were mended when they were first read, and it says whose they are.
        traces = exports.split(_whole(source, document), document.properties)
        return _with_notices(traces, _notices(source, counts))
    mending.close_spans(document.groups, counts)
    if ascend.adopt(document.groups, document.unread):
        devices = [{"name": ascend.DEVICE_NAME}]
        counts["quoted"] = 0  # that is how its writer keeps every digit of a time
    whole = _whole(source, document)
    whole = replace(whole, host=mending.restore_paths(whole.host, counts))
    whole = replace(whole, device=mending.drop_unstamped(whole.device, whole.host, counts))
    if whole.host.is_empty() and whole.device.is_empty():
        raise _refusal(source, document)
    whole = _from_zero(whole)
    for table in (whole.host, whole.device):
        if table["process"].min() != table["process"].max():
            check_traces(source, table["process"].n_unique(), len(table))
    if whole.device.is_empty():
        counts["counters"] = document.unread.pop(_COUNTERS, 0)
    # Had CUPTI started, there would be at least the profiler's own wait for the device.
    lacks_cupti = markers.DEVICE_KEY in document.properties and not of_kind(whole.host, "api").any()
    # Device events come last, so a cut can take them all and leave no sign but the list.
    is_lost = (counts["counters"] or lacks_cupti) if document.events_ended else devices
    traces = [
        replace(trace, cut_short=not document.events_ended, device_lost=bool(is_lost))
        for process in ranks.split_processes(whole, document.labels, counts)
        for trace in ranks.split_devices(process, devices, counts)
    ]
    notices = _notices(source, counts) + _unread_notices(source, +document.unread)
    if is_cut:
        cause = document.damage or "its JSON is cut short"
        message = f"{cause}, as when a job is killed; only complete steps are reported"
        notices.append(Notice("truncated", source, 1, message))
    return _with_notices(traces, notices)


def _refusal(source: str, document: Document) -> InputError:
    if not document.events_ended:
        return InputError(f"{source}: cut short before its first complete event")
    if "schemaVersion" in document.properties:
        return InputError(f"{source}: a PyTorch trace with no events; was the profiler active?")
    # In a folder, a file that is named as a profiler's is missed if it is skipped in silence.
    return (InputError if ".trace.json" in Path(source).name else ForeignFileError)(
        f"{source}: a Chrome trace with no PyTorch events. Of JAX, TensorFlow or torch_xla, pass "
        "the .xplane.pb that was written beside it; of Nsight Systems, the .nsys-rep"
    )


def _with_notices(traces: list[Trace], notices: list[Notice]) -> list[Trace]:
    return [replace(traces[0], notices=(*notices, *traces[0].notices)), *traces[1:]]


def _notices(source: str, counts: Counter[str]) -> list[Notice]:
    return [
        Notice(kind, source, counts[key], f"{plural(counts[key], noun)} {what}")
        for key, (kind, noun, what) in _PROBLEMS.items()
        if counts[key]
    ]


def _unread_notices(source: str, unread: Counter[str]) -> list[Notice]:
    names = ", ".join(repr(name[:40]) if name else "none" for name, _ in unread.most_common(4))
    message = (
        f"{plural(unread.total(), 'event')} went unused, because stepscope does not read their "
        f"category ({names}); any device work among them is missing from the report"
    )
    return [Notice("unread_events", source, unread.total(), message)] if unread else []


def _whole(source: str, document: Document) -> Trace:
    """The events of all processes and devices. Each table has a `process` column."""
    groups = document.groups
    host = [_host_columns(group, groups.pop(group)) for group in HOST_GROUPS if group in groups]
    return Trace(
        identity=ranks.identity_of(source, document.properties),
        host=stack_columns(host, {**HOST, **_PROCESS}),
        device=_device_table(groups, source),
        waits=_wait_table(groups.get("wait")),
        memory=_memory_table(groups.get("memory"), document.counts),
    )


def _host_columns(group: str, events: pl.DataFrame) -> dict[str, pl.Series]:
    columns = events.to_dict()
    kinds = pl.Series([group.partition("_")[0], "range"], dtype=HOST["kind"])
    is_range = np.zeros(len(events), bool)
    if "sequence" in columns:
        is_range = named(events, _OWN_RANGE)
        if group == "operator_or_range":
            is_range |= ~named(events, _OPERATOR_2021)
        columns["backward"] = columns["forward_thread"] > 0
        columns["forward_thread"] = columns["forward_thread"].cast(pl.UInt16, strict=False)
    return columns | {"kind": kinds.gather(is_range.astype(np.uint32))}


def _device_table(groups: dict[str, pl.DataFrame], source: str) -> pl.DataFrame:
    parts = [pl.DataFrame(schema={**DEVICE, **_PROCESS})]
    for group in DEVICE_GROUPS:
        if (frame := groups.pop(group, None)) is None:
            continue
        is_copy = pl.Series(named(frame, _ROCM_COPY) | (group in ("memcpy", "memset")))
        kind = pl.when(is_copy).then(pl.lit("copy")).otherwise(pl.lit("compute"))
        if "collective" in frame.columns:
            is_collective = pl.col("collective").cast(pl.String).str.len_bytes() > 0
            kind = pl.when(is_collective, ~is_copy).then(pl.lit("communication")).otherwise(kind)
        if "elements_in" in frame.columns:
            frame = frame.with_columns(elements=pl.max_horizontal("elements_in", "elements_out"))
        frame = frame.with_columns(kind=kind, category=pl.lit(group), stream="thread")
        if "labels" in frame.columns:
            frame = exports.with_labels(source, frame)
        parts.append(conform(frame, {**DEVICE, **_PROCESS}))
    return pl.concat(parts)


def _from_zero(whole: Trace) -> Trace:
    firsts = (whole.host["start"].min(), whole.device["start"].min())
    first = min(time for time in firsts if isinstance(time, int))
    spans = pl.col("start", "end") - first
    return replace(
        whole,
        identity=replace(whole.identity, origin_ns=whole.identity.origin_ns + first),
        host=whole.host.with_columns(spans),
        device=whole.device.with_columns(spans),
        memory=whole.memory.with_columns(pl.col("time") - first),
    )


def _memory_table(frame: pl.DataFrame | None, counts: Counter[str]) -> pl.DataFrame:
    schema = {**MEMORY, **_PROCESS, "device_id": pl.Int64()}
    if frame is None:
        return pl.DataFrame(schema=schema)
    events = frame.with_columns(time="start", bytes="change", on_device=pl.col("device_type") != 0)
    events = events.drop_nulls(["bytes", "on_device"])
    counts["sizeless"] += len(frame) - len(events)
    return conform(events, schema)


def _wait_table(frame: pl.DataFrame | None) -> pl.DataFrame:
    if frame is None:
        return pl.DataFrame(schema={**WAITS, **_PROCESS})
    # "None" is written as -1 or as its unsigned twin.
    return frame.with_columns(
        pl.col("stream", "on_stream", "on_correlation").replace([-1, 0xFFFFFFFF], None)
    )
