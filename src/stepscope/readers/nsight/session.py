"""What an export says of its recording: whose it is, on which GPUs, and what went wrong."""

import re
from dataclasses import replace

from stepscope.readers.nsight.export import Export
from stepscope.trace.schema import Identity

# The only environment variables that leave the file. The first launcher that set a rank counts.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_PROBLEM = "severity IN (2, 3)"  # warnings and errors


def read_identity(export: Export) -> Identity:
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


def with_device(export: Export, identity: Identity, index: int) -> Identity:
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


def quote_problems(export: Export, about: str) -> str | None:
    """Nsight's own warnings that match a pattern, but none that spells out a variable."""
    texts = export.read("DIAGNOSTIC_EVENT", _PROBLEM, text="text")["text"].drop_nulls()
    chosen = [
        f'"{" ".join(text.split())[:200]}"'
        for text in texts.unique(maintain_order=True)
        if re.search(about, text) and not re.search(r"\w=", text)
    ]
    return "Nsight says: " + " ".join(chosen[:4]) if chosen else None


def _read_rank(export: Export) -> tuple[int | None, int | None]:
    rows = export.read(
        "META_DATA_CAPTURE", "name = 'PROCESS_0:ENVIRONMENT_VARIABLE'", value="value"
    )
    settings = (re.fullmatch(r'(\w+)="?([0-9]{1,9})"?', row) for row in rows["value"].drop_nulls())
    numbers = {found[1]: int(found[2]) for found in settings if found}
    for rank, world_size in _LAUNCHERS:
        if rank in numbers:
            return numbers[rank], numbers.get(world_size)
    return None, None
