"""Whether this `stepscope run` is one of several that srun or torchrun started together."""

import hashlib
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from stepscope.live import ranks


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
    by_srun = "SLURM_STEP_NUM_TASKS" in env and not _is_lone_slurm_task()
    restarts = ranks.restarts() or 0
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


def _is_lone_slurm_task() -> bool:
    """Whether the step's variables describe tasks that do not run this command.

    `srun --pty bash` starts one shell however many tasks it describes. Its variables pass to all
    that the shell starts, further steps and batch scripts too, so the task's process must tell.
    """
    if os.environ.get("SLURM_PROCID") != "0":
        return False
    has_pty = "SLURM_PTY_PORT" in os.environ
    try:
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        is_batch = any(word.endswith("/slurm_script") for word in task.cmdline())
        return is_batch or (has_pty and task.terminal() is not None and task.pid != os.getpid())
    except (KeyError, psutil.Error):  # a container may hide the task
        return has_pty and psutil.Process().terminal() is not None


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
