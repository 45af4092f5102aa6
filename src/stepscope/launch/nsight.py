"""One rank under Nsight Systems. Run as a module, it takes the job's name and the command.

nsys stores the environment of every process on the machine. Its own recordings therefore go to
a private folder beside the output folder, which gets exports with that taken out.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from stepscope.common import markers
from stepscope.common.errors import StepscopeError, UsageError
from stepscope.common.records.run_settings import RunSettings
from stepscope.launch import nsight_export, processes
from stepscope.launch.job import say

# nsys would mix its progress bars into the script's output, and store that output too. This gives
# the script our own streams, and tells us its process id. Bash, as sh stops at descriptor 9.
_SHIM = 'echo $$ >"$0"; exec "$@" >&{out} 2>&{err} {out}>&- {err}>&-'


def require_nsys() -> None:
    if not shutil.which("nsys"):
        raise UsageError(
            "--profiler nsys: nsys is not on PATH; install Nsight Systems or use --profiler torch"
        )


def record(
    command: list[str], environment: Mapping[str, str], folder: Path, job: str, rank: int
) -> int:
    """Runs the command to its end, exports what nsys captured, and returns the command's status."""
    host = re.sub(r"[^\w-]", "-", socket.gethostname().partition(".")[0])
    stem = f"{job}_rank_{rank}_{host}"
    recordings = nsight_export.make_recordings_folder(folder)
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        status, started, log = _run(command, environment, recordings / stem, Path(scratch))
    made = sorted(recordings.glob(f"{stem}.*nsys-rep"))
    if not started or (not made and re.search("error|fail", log, re.IGNORECASE)):
        say(f"nsys failed on rank {rank}: {' '.join(log.split())[-600:]}")
    for recording in made:
        try:
            nsight_export.export(recording.rename(recordings / f"{stem}.nsys-rep"), folder)
        except (StepscopeError, OSError) as error:  # the script's status matters more
            say(str(error))
    return status if started else status or 2


def profile_options(output: Path, help_text: str) -> list[str]:
    # Plain "stop" holds the rank, and so all that wait for it, until the file is written.
    end = "repeat:1:async" if "'async'" in help_text else "stop"
    return [
        "--trace=cuda,nvtx",
        "--sample=none",
        "--cpuctxsw=none",
        "--cuda-graph-trace=node",  # else a graph is one opaque row
        "--capture-range=nvtx",
        f"--nvtx-capture={markers.CAPTURE}",
        f"--capture-range-end={end}",  # the default ends the job with the window
        "--kill=none",
        "--wait=primary",
        "--env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0",
        f"--output={str(output).replace('%', '%%')}",
    ]


def _run(
    command: list[str], environment: Mapping[str, str], output: Path, scratch: Path
) -> tuple[int, bool, str]:
    """The status, whether the command started at all, and what nsys printed."""
    usage = subprocess.run(["nsys", "profile", "--help"], capture_output=True, text=True).stdout
    pid_file, log_file = scratch / "pid", scratch / "log"
    out, err = os.dup(1), os.dup(2)
    os.set_inheritable(out, True)
    os.set_inheritable(err, True)
    shim = ["bash", "-c", _SHIM.format(out=out, err=err), str(pid_file)]

    def script_pid(_: int) -> list[int]:
        return list(map(int, pid_file.read_text().split())) if pid_file.exists() else []

    with log_file.open("wb") as log:
        status = processes.supervise(
            ["nsys", "profile", *profile_options(output, usage), *shim, *command],
            environment,
            script=command,
            ranks=script_pid,
            start_new_session=True,  # Ctrl-C would end the recording
            stdout=log,
            stderr=log,
        )
    os.close(out)
    os.close(err)
    return status, pid_file.exists(), log_file.read_text(errors="replace")


def _main(job: str, command: list[str]) -> int:
    settings = RunSettings.from_environment()
    assert settings, "only stepscope run starts this module"
    rank = int(os.environ["RANK"])
    if settings.ranks is not None and rank not in settings.ranks:
        os.execvp(command[0], command)
    return record(command, os.environ, Path(settings.out), job, rank)


if __name__ == "__main__":
    processes.exit_like(_main(sys.argv[1], sys.argv[2:]))
