"""Splits a profile's planes into ranks."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import polars as pl

from stepscope.common.errors import InputError, Notice
from stepscope.common.text import plural
from stepscope.readers.protos import Message, decode
from stepscope.readers.source import Progress
from stepscope.readers.xplane import cpu, devices, host
from stepscope.readers.xplane.plane import UNIX_TIME_FROM_NS, Plane, Stats, read_space
from stepscope.readers.xplane.wire import WireError
from stepscope.trace.beside import in_pairs
from stepscope.trace.schema import DEVICE, HOST, MARKS, MEMORY, Identity, Trace, conform

_OTHER_DEVICE = re.compile(r"/device:(?!TPU|GPU|CPU|CUSTOM)")
_DEVICE_PLANE = re.compile(r"/device:(TPU|GPU):[0-9]{1,6}")
_DEVICE_STATS: Stats = {
    **dict.fromkeys(["device_type_string", "gpu_device_name", "device_vendor"], pl.Categorical),
    **dict.fromkeys(["peak_teraflops_per_second", "peak_hbm_bw_gigabytes_per_second"], pl.Float64),
    "memory_size": pl.Int64,
}
_DEVICE_NOTICES = {
    "no_operators": "the profile has no operators, so each whole program counts as compute",
    "cut_runs": "a program's run that the capture's edge cut short is not taken for a step",
    "lost_events": "the device's trace buffers overflowed, so work is missing; record fewer steps",
}


def read_ranks(path: Path, progress: Progress | None) -> list[Trace]:
    space = read_space(path, progress)
    try:
        return _Profile(path, space).traces()
    except WireError:
        raise InputError(f"{path}: is damaged inside; copy it again in binary mode") from None


class _Profile:
    def __init__(self, path: Path, space: Message) -> None:
        self._space = space
        self._identity = Identity(
            source=str(path),
            host_name=next(map(decode, space.hostnames), None),
            origin_ns=_origin_ns(space),
        )
        self._planes = [Plane(plane, self._identity.origin_ns) for plane in space.planes]
        self._runs: dict[int, pl.DataFrame] = {}  # of each TPU: `name` and `correlation`
        self._notices: dict[str, Notice] = {}

    def traces(self) -> list[Trace]:
        planes = [plane for plane in self._planes if plane.name.startswith("/host:")]
        events = host.read_host(planes or [Plane(self._space.planes.add())])
        traces = self._accelerators(events.threads) or [
            Trace(identity=replace(self._identity, device_index=index, device="CPU"), device=work)
            for index, work in cpu.read_operators(events).items()
        ]
        alone = Trace(identity=self._identity, device_lost=host.calls_a_tpu(events.threads))
        traces = _with_host(traces or [alone], events, self._runs)
        self._check_whole(traces)
        return [replace(traces[0], notices=tuple(self._notices.values())), *traces[1:]]

    def _check_whole(self, traces: list[Trace]) -> None:
        said = [
            " ".join(decode(text).split())[:200]
            for text in (*self._space.errors, *self._space.warnings)
        ]
        quoted = " The profiler says: " + " ".join(f'"{text}"' for text in said[:3]) if said else ""
        if all(
            trace.host.is_empty() and trace.device.is_empty() and trace.marks.is_empty()
            for trace in traces
        ):
            raise InputError(
                f"{self._identity.source}: holds no events; nothing ran during the capture.{quoted}"
            )
        self._warn("profiler", len(said), f"the capture may be incomplete.{quoted}")
        dropped = sum(sum(plane.dropped) for plane in self._planes)
        message = f"left out {plural(dropped, 'event')} with no proper start and end"
        self._warn("incomplete_events", dropped, message)

    def _accelerators(self, threads: pl.DataFrame) -> list[Trace]:
        planes = [p for p in self._planes if _DEVICE_PLANE.fullmatch(p.name) and p.lines]
        rows = sum(plane.event_count for plane in planes)
        traces = []
        for trace in in_pairs(rows, partial(self._accelerator, threads), planes):
            for notice in trace.notices:
                self._warn(notice.kind, notice.count, notice.message)
            if trace.device.height or trace.marks.height:
                traces.append(replace(trace, notices=()))
        sparse = sum("SparseCore" in plane.name and bool(plane.lines) for plane in self._planes)
        self._warn("sparse_cores", sparse, "left out SparseCore planes; waits for them do count")
        unread = [
            each.name for each in self._planes if _OTHER_DEVICE.match(each.name) and each.lines
        ]
        message = (
            f"left out devices of a kind that stepscope does not read: {', '.join(unread[:3])}"
        )
        self._warn("unread_events", len(unread), message)
        return sorted(traces, key=lambda trace: trace.identity.device_index or 0)

    def _accelerator(self, threads: pl.DataFrame, plane: Plane) -> Trace:
        _, family, index = plane.name.split(":")
        runs = devices.read_runs(plane)
        launches = host.find_launches(threads, runs)
        runs = runs.with_columns(correlation=host.correlation_of(pl.lit(launches)))
        work = (
            devices.read_kernels(plane) if family == "GPU" else devices.read_operators(plane, runs)
        )
        if has_only_runs := work.is_empty() and not runs.is_empty():
            work = conform(
                runs.with_columns(kind=pl.lit("compute"), category=pl.lit("module"), stream="line"),
                DEVICE,
            )
        whole_runs = devices.drop_cut_runs(runs, work)
        if family == "TPU":
            self._runs[int(index)] = runs.select("name", "correlation").drop_nulls()
        modules = conform(whole_runs.with_columns(kind=pl.lit("module")), MARKS)
        notes = plane.events(plane.lines_named("XLA TraceMe"), {})
        dropped = notes.filter(name="Trace Buffers Dropped")
        counts = int(has_only_runs), runs.height - whole_runs.height, len(dropped)
        return Trace(
            identity=_with_device(self._identity, plane, family, int(index)),
            device=work,
            marks=pl.concat([devices.read_steps(plane), modules]),
            gaps=devices.find_gaps(whole_runs.filter(family == "TPU"), work, dropped),
            notices=tuple(
                Notice(kind, None, count, message)
                for (kind, message), count in zip(_DEVICE_NOTICES.items(), counts, strict=True)
            ),
        )

    def _warn(self, kind: str, count: int, message: str) -> None:
        if count:
            earlier = self._notices[kind].count if kind in self._notices else 0
            self._notices[kind] = Notice(kind, self._identity.source, earlier + count, message)


def _with_host(
    traces: list[Trace], events: host.HostEvents, runs: dict[int, pl.DataFrame]
) -> list[Trace]:
    """Gives each device the process's events, less the launches for the other devices."""
    threads, allocations = events.threads, events.allocations
    launched = [trace.device["correlation"].drop_nulls().unique() for trace in traces]
    anyones = pl.concat(launched).unique()
    every_run = pl.concat(runs[index] for index in sorted(runs)) if runs else None
    lost = anyones.clear() if every_run is None else host.lost_launches(threads, every_run)
    spans = conform(host.spans(threads, pl.concat([anyones, lost])), HOST)
    annotations = host.annotations(threads)
    correlation = spans["correlation"]
    is_nobodys = ~correlation.is_in(anyones.implode()).fill_null(False)
    completed = []
    for trace, own in zip(traces, launched, strict=True):
        if every_run is not None and trace.identity.device_index in runs:
            own = pl.concat([own, _missed(runs[trace.identity.device_index], every_run)])
        memory = allocations.filter(pl.col("device").eq_missing(trace.identity.device_index))
        capacity = trace.identity.device_memory_bytes or next(iter(memory["capacity"]), None)
        completed.append(
            replace(
                trace,
                identity=replace(trace.identity, device_memory_bytes=capacity),
                host=spans.filter(is_nobodys | correlation.is_in(own.implode())),
                marks=pl.concat([trace.marks, annotations]),
                memory=conform(memory, MEMORY),
                shares_host=len(traces) > 1,
            )
        )
    return completed


def _missed(own: pl.DataFrame, every_run: pl.DataFrame) -> pl.Series:
    """Where one call starts a program on several chips, the calls whose run this chip lacks."""
    shared = every_run.filter(pl.col("correlation").is_duplicated())
    programs = own.join(shared, on=["name", "correlation"], how="semi")
    calls = every_run.join(programs, on="name", how="semi").join(own, on="correlation", how="anti")
    return calls["correlation"]


def _origin_ns(space: Message) -> int:
    """Lines count from the capture's start; in some writers' files, from 1970."""
    for plane in space.planes:
        if plane.name == b"Task Environment":
            start: int | None = Plane(plane).stats({"profile_start_time": pl.Int64})[
                "profile_start_time"
            ]
            if start and start > 0:
                return start
    stamps = (line.timestamp_ns for plane in space.planes for line in plane.lines)
    return min((stamp for stamp in stamps if stamp >= UNIX_TIME_FROM_NS), default=0)


def _with_device(identity: Identity, plane: Plane, family: str, index: int) -> Identity:
    stats = plane.stats(_DEVICE_STATS)

    def peak(name: str, unit: float) -> float | None:
        value = (stats[name] or 0) * unit
        return value if 0 < value < math.inf else None

    generic = f"{stats['device_vendor'] or ''} {family}".strip()
    return replace(
        identity,
        device_index=index,
        device=stats["gpu_device_name"] or stats["device_type_string"] or generic,
        device_memory_bytes=stats["memory_size"] or None,
        peak_flops=peak("peak_teraflops_per_second", 1e12),
        peak_bytes_per_s=peak("peak_hbm_bw_gigabytes_per_second", 1e9),
    )
