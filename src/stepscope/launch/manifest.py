"""run.json: the command, versions and devices of a run, and nothing from its environment.

Run as a module, it prints this machine's part.
"""

import json
import os
import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import stepscope
from stepscope.common.secrets import mask, mask_command
from stepscope.launch.folder import Member, write_whole
from stepscope.launch.job import JobSpec

NAME = "run.json"
SBATCH_VARIABLE = "STEPSCOPE_SBATCH"  # the text of the Slurm script that started this
_QUERY_S = 20  # nvidia-smi hangs on a broken GPU
_PACKAGES = (
    "torch",
    "triton",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
    "transformers",
    "accelerate",
    "lightning",
    "pytorch-lightning",
    "deepspeed",
)


def describe(job: JobSpec, member: Member) -> dict[str, object]:
    machine = describe_machine()
    if job.profiler == "nsys":
        machine["versions"]["nsys"] = _output_of("nsys", "--version").rpartition(" ")[2]
    return {
        "command": mask_command(job.command()),
        "working_directory": str(Path.cwd()),
        "job": member.job,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "processes": member.count * (job.nproc or 1),
        "profiler": job.profiler,
        "window": [job.window.start, job.window.stop],
        "capturing_ranks": job.ranks,
        "step_function": job.step_function,
        **machine,
    }


def write(folder: Path, manifest: dict[str, Any]) -> None:
    write_whole(folder / NAME, json.dumps(manifest, indent=2) + "\n")
    if script := os.environ.get(SBATCH_VARIABLE):
        write_whole(folder / "job.sbatch", mask(script) + "\n")


def read(folder: Path) -> dict[str, Any]:
    """Empty if the file was lost."""
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / NAME).read_text()))
    return {}


def note_end(folder: Path) -> None:
    """The ranks' logs end before their processes do, which takes seconds with a GPU."""
    ended = datetime.now(UTC).isoformat(timespec="milliseconds")
    with suppress(OSError):
        write(folder, read(folder) | {"ended": ended})


def describe_machine() -> dict[str, Any]:
    versions = {"stepscope": stepscope.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for found in metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    query = "--query-gpu=name,memory.total,driver_version"
    return {
        "host": platform.node(),
        "system": platform.platform(),
        "versions": versions,
        "devices": {
            "cpu": _cpu_name(),
            "cpu_count": os.cpu_count(),
            "gpus": _output_of("nvidia-smi", query, "--format=csv,noheader").splitlines(),
        },
    }


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _output_of(*command: str) -> str:
    """Empty where the program is missing or finds no device."""
    with suppress(OSError, subprocess.SubprocessError):
        quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return str(subprocess.check_output(command, text=True, timeout=_QUERY_S, **quiet)).strip()
    return ""


if __name__ == "__main__":
    print(json.dumps(describe_machine(), indent=2))
