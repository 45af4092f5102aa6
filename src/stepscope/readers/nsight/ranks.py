"""Splits an export's events into ranks, each with its host and its GPU."""

import re
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from stepscope.common.errors import InputError
from stepscope.readers.nsight import cuda
from stepscope.readers.nsight.export import NsightDatabase, pid_of
from stepscope.readers.nsight.ranges import read_ranges
from stepscope.trace.columns import ints, named
from stepscope.trace.schema import DEVICE, HOST, HOST_KIND, WAITS, Identity, Trace, conform

_NOT_COLLECTED = r"CUDA|CUPTI|NVTX"
_LOST = r"(?i)(CUDA|CUPTI|NVTX).*\b(dropped|lost|overflow)|\b(dropped|lost)\b.*(CUDA|CUPTI|NVTX)"
# The only environment variables that leave the file. The first launcher that set a rank counts.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_PROBLEM = "severity IN (2, 3)"  # warnings and errors


def read_ranks(export: NsightDatabase) -> list[Trace]:
    work, calls = cuda.read_work(export), cuda.read_calls(export)
    ranges = read_ranges(export, int(ints(calls, "end").max(initial=0)))
    waits = cuda.read_waits(export, calls)
    host = pl.concat([calls.with_columns(kind=pl.lit("api", HOST_KIND)), ranges], how="diagonal")
    processes = _choose_processes(export, work, calls, ranges)
    identity = read_identity(export)
    if len(processes) > 1:  # the rank is their launcher's, so that of none of them
        identity = replace(identity, rank=None, world_size=None)
    traces = [
        trace
        for process in processes
        for trace in _split_devices(
            export,
            replace(identity, process=pid_of(process)),
            *(frame.filter(process=process) for frame in (host, work, waits)),
        )
    ]
    if reason := quote_problems(export, _LOST):
        export.warn("lost_events", 1, f"events are missing. {reason}")
    return [replace(traces[0], notices=tuple(export.notices)), *traces[1:]]


def _choose_processes(
    export: NsightDatabase, work: pl.DataFrame, calls: pl.DataFrame, ranges: pl.DataFrame
) -> list[int]:
    """Beside processes that use a GPU, the others are launchers and loader workers, not ranks."""
    launching = calls["process"].filter(named(calls, re.compile("Launch")))
    on_gpu = {*work["process"].unique(), *launching.unique()}
    annotated = set(ranges["process"].unique())
    if not on_gpu and not annotated:
        reason = quote_problems(export, _NOT_COLLECTED)
        raise InputError(
            f"{export.path}: holds no CUDA work and no NVTX ranges. "
            + (reason or "Record with `nsys profile -t cuda,nvtx`.")
        )
    if not on_gpu and (reason := quote_problems(export, "CUDA|CUPTI")):
        export.warn("no_device_events", 1, f"the file holds no GPU work. {reason}")
    if on_gpu and (others := annotated - on_gpu):
        message = f"left out the NVTX ranges of processes that use no GPU ({len(others)})"
        export.warn("skipped_processes", len(others), message)
    return sorted(on_gpu or annotated)


def _split_devices(
    export: NsightDatabase,
    identity: Identity,
    host: pl.DataFrame,
    work: pl.DataFrame,
    waits: pl.DataFrame,
) -> Iterator[Trace]:
    if work.is_empty():
        yield Trace(identity=identity, host=conform(host, HOST))
        return
    busy = work.group_by("device").agg(ns=(pl.col("end") - pl.col("start")).sum()).sort("device")
    busiest = busy.sort("ns", descending=True, maintain_order=True)["device"][0]
    for index in busy["device"]:
        own = work.filter(device=index)
        own_host = host
        if len(own) < len(work):
            others = work.filter(pl.col("device") != index).join(own, on="correlation", how="anti")
            own_host = host.join(others, on="correlation", how="anti")
        # The process's rank goes to the GPU that it trains on.
        ranked = identity if index == busiest else replace(identity, rank=None)
        yield Trace(
            identity=with_device(export, ranked, index),
            host=conform(own_host, HOST),
            device=conform(own, DEVICE),
            waits=conform(waits, WAITS),
            shares_host=len(busy) > 1,
        )


def read_identity(export: NsightDatabase) -> Identity:
    """With the rank of the process that nsys started."""
    starts = export.read("TARGET_INFO_SESSION_START_TIME", ns="utcEpochNs")["ns"].drop_nulls()
    hosts = export.read("TARGET_INFO_SYSTEM_ENV", "name = 'Hostname'", value="value")["value"]
    rank, world_size = _read_rank(export)
    return Identity(
        source=str(export.path),
        rank=rank,
        world_size=world_size,
        host_name=next(iter(hosts), None),
        origin_ns=next(iter(starts), 0),
    )


def with_device(export: NsightDatabase, identity: Identity, index: int) -> Identity:
    """Events carry CUDA's number for a GPU, which differs by process from Nsight's own."""
    numbers = export.read("TARGET_INFO_CUDA_DEVICE", gpu="gpuId", cuda="cudaId", pid="pid")
    gpus = export.read(
        "TARGET_INFO_GPU",
        gpu="id",
        cuda="cuDevice",
        name="name",
        memory="totalMemory",
        bandwidth="memoryBandwidth",
    )
    own = gpus.join(numbers.filter(cuda=index, pid=identity.process), on="gpu", how="semi")
    candidates = [*own.to_dicts(), *gpus.filter(cuda=index).to_dicts()]
    gpu = next(iter(candidates + gpus.filter(gpu=index).to_dicts()), {})
    return replace(
        identity,
        device_index=index,
        device=gpu.get("name") or "GPU",
        device_memory_bytes=gpu.get("memory") or None,
        peak_bytes_per_s=gpu.get("bandwidth") or None,
    )


def quote_problems(export: NsightDatabase, about: str) -> str | None:
    """Nsight's own warnings that match a pattern, but none that spells out a variable."""
    texts = export.read("DIAGNOSTIC_EVENT", _PROBLEM, text="text")["text"].drop_nulls()
    chosen = [
        f'"{" ".join(text.split())[:200]}"'
        for text in texts.unique(maintain_order=True)
        if re.search(about, text) and not re.search(r"\w=", text)
    ]
    return "Nsight says: " + " ".join(chosen[:4]) if chosen else None


def _read_rank(export: NsightDatabase) -> tuple[int | None, int | None]:
    rows = export.read(
        "META_DATA_CAPTURE", "name = 'PROCESS_0:ENVIRONMENT_VARIABLE'", value="value"
    )
    settings = (re.fullmatch(r'(\w+)="?([0-9]{1,9})"?', row) for row in rows["value"].drop_nulls())
    numbers = {found[1]: int(found[2]) for found in settings if found}
    for rank, world_size in _LAUNCHERS:
        if rank in numbers:
            return numbers[rank], numbers.get(world_size)
    return None, None
