"""Whether this `stepscope run` is one of several that srun or torchrun started together."""

import hashlib
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Member:
    index: int
    count: int
    job: str  # fit for a file name, and the same for all members
    token: str  # the same for all members, and as far as can be told for no other launch
    restarts: int = 0  # by Slurm's requeue or torchrun's --max-restarts
    under_torchrun: bool = False


def find_member() -> Member:
    env = os.environ
    by_torchrun = {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"} <= env.keys()
    # `srun --pty bash` describes all its tasks but starts only a shell.
    by_srun = "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env
    restarts = sum(int(env.get(f"{by}_RESTART_COUNT", 0)) for by in ("SLURM", "TORCHELASTIC"))
    if not by_torchrun and not by_srun:
        job = _slurm_job() if "SLURM_JOB_ID" in env else time.strftime("%Y%m%d-%H%M%S")
        return Member(index=0, count=1, job=job, token=uuid.uuid4().hex, restarts=restarts)

    facts = [str(restarts)]
    if by_srun:
        facts += [env["SLURM_JOB_ID"], env["SLURM_STEP_ID"]]
    if by_torchrun:
        facts += _torchrun_facts()
    token = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    index, count = (
        ("RANK", "WORLD_SIZE") if by_torchrun else ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    )
    return Member(
        index=int(env[index]),
        count=int(env[count]),
        job=_slurm_job() if by_srun else f"torchrun-{token[:8]}",
        token=token,
        restarts=restarts,
        under_torchrun=by_torchrun,
    )


def _slurm_job() -> str:
    step = os.environ.get("SLURM_STEP_ID", "0")
    return f"slurm-{os.environ['SLURM_JOB_ID']}" + (f"-step{step}" if step != "0" else "")


def _torchrun_facts() -> list[str]:
    env = os.environ
    facts = [env["TORCHELASTIC_RUN_ID"], env.get("MASTER_PORT", ""), env["WORLD_SIZE"]]
    if env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"]:
        # The id is "none" by default, but one node's ranks share a freshly named log folder.
        facts.append(str(Path(env.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent))
    return facts
