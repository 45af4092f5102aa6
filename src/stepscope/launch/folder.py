"""The output folder: new for each launch, and shared by its members without any waiting.

While a launch runs, a hidden folder named after its token marks the folder as its own. Each
member leaves a file there when it starts and another when it ends.
"""

import hashlib
import itertools
import os
import shutil
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

from stepscope.common.errors import UsageError
from stepscope.live import ranks

DEFAULT_PARENT = Path("stepscope-runs")


@dataclass(frozen=True, kw_only=True)
class Member:
    """This `stepscope run`, as one of those that srun or torchrun started together."""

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


def claim(out: Path | None, member: Member) -> Path:
    """The absolute path of this launch's folder, created."""
    wanted = (out or DEFAULT_PARENT / member.job).resolve()
    restart = [f"-restart{member.restarts}"] if member.restarts else []
    numbers = () if out else (f"-{number}" for number in itertools.count(2))
    for suffix in itertools.chain([""], restart, numbers):
        folder = Path(f"{wanted}{suffix}")
        if _take_seat(folder, member):
            return folder
    raise _in_use(wanted)


def require_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise _in_use(out)


def write_whole(path: Path, content: str | bytes) -> None:
    """Replaces the file at once, so that a full disk or a kill leaves the earlier one whole."""
    hidden = path.with_name(f".{path.name}.{os.getpid()}")
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        hidden.write_bytes(data)
        hidden.replace(path)
    finally:
        hidden.unlink(missing_ok=True)


def leave(folder: Path, member: Member) -> bool:
    """Whether this member is the last to end, which is true for exactly one."""
    seats = _seats(folder, member)
    if member.count == 1:
        shutil.rmtree(seats, ignore_errors=True)
        return True
    try:
        seats.mkdir(exist_ok=True)  # the folder may have been removed and made again
        (seats / f"{member.index}.ended").touch()
        if sum(path.suffix == ".ended" for path in seats.iterdir()) < member.count:
            return False
        taken = seats.rename(folder / f".launch-ended-{member.index}")
    except FileNotFoundError:  # another member saw the same and was quicker
        return False
    except OSError:  # nobody can leave word on this disk
        return member.index == 0
    shutil.rmtree(taken)
    return True


def _take_seat(folder: Path, member: Member) -> bool:
    seats = _seats(folder, member)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not seats.exists():
        return False
    seats.mkdir(exist_ok=True)
    if set(folder.glob(".launch-*")) != {seats}:  # two launches found it empty at once
        shutil.rmtree(seats, ignore_errors=True)
        return False
    try:
        (seats / f"{member.index}.started").touch(exist_ok=False)
    except FileExistsError:  # an earlier launch had the same token and was killed
        return False
    return True


def _seats(folder: Path, member: Member) -> Path:
    return folder / f".launch-{member.token}"


def _in_use(folder: Path) -> UsageError:
    return UsageError(f"{folder}: already holds files; give --out a new or empty folder")
