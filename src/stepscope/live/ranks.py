"""Which process of a job this is. Ask at the time of use: groups are often set up late."""

import os

import torch.distributed as dist

# (rank, world size) as each launcher names them. The innermost launcher comes first: torchrun's
# workers inherit the variables of the Slurm or MPI task that started torchrun.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMIX_RANK", "PMIX_SIZE"),
)


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def current_rank() -> int | None:
    """The rank in the process group, else the one that the launcher gave, else None."""
    return dist.get_rank() if has_process_group() else _from_launcher()[0]


def world_size() -> int | None:
    """The number of ranks, from the same source as `current_rank`."""
    return dist.get_world_size() if has_process_group() else _from_launcher()[1]


def _from_launcher() -> tuple[int | None, int | None]:
    for rank_variable, size_variable in _LAUNCHER_VARIABLES:
        rank = _number(rank_variable)
        if rank is not None:
            return rank, _number(size_variable)
    return None, None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None  # some trainers set RANK=-1 for "no rank"
