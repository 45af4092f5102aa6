"""One rank under Nsight Systems. Run as a module, it takes the job's name and the command.

nsys stores the environment of every process on the machine. Its own recordings therefore go to
a private folder beside the output folder, which gets exports with that taken out.
"""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from stepscope.common import markers
from stepscope.common.errors import InputError, StepscopeError, UsageError
from stepscope.common.records.run_settings import RunSettings
from stepscope.common.secrets import mask, mask_command
from stepscope.launch import processes, sightings
from stepscope.launch.job import say

# nsys would mix its progress bars into the script's output, and store that output too. This gives
# the script our own streams, and tells us its process id. Bash, as sh stops at descriptor 9.
_SHIM = 'echo $$ >"$0"; exec "$@" >&{out} 2>&{err} {out}>&- {err}>&-'
_RANK_VARIABLES = "RANK|LOCAL_RANK|WORLD_SIZE|SLURM_PROCID|SLURM_NTASKS"
_STRING_COLUMN = re.compile(r"^\s*(\w+)\s.*REFERENCES StringIds", re.MULTILINE)
_NO_STEP = "stepscope.after_last_step"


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
    recordings = make_recordings_folder(folder)
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        status, started, log = _run(command, environment, recordings / stem, Path(scratch))
    made = sorted(recordings.glob(f"{stem}.*nsys-rep"))
    if not started or (not made and re.search("error|fail", log, re.IGNORECASE)):
        say(f"nsys failed on rank {rank}: {' '.join(log.split())[-600:]}")
    for recording in made:
        try:
            _export(recording.rename(recordings / f"{stem}.nsys-rep"), folder)
        except (StepscopeError, OSError) as error:  # the script's status matters more
            say(str(error))
    return status if started else status or 2


def _profile_options(output: Path, help_text: str) -> list[str]:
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
            ["nsys", "profile", *_profile_options(output, usage), *shim, *command],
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


def recordings_folder(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-nsys-rep")


def make_recordings_folder(folder: Path) -> Path:
    recordings = recordings_folder(folder)
    recordings.mkdir(mode=0o700, exist_ok=True)
    return recordings


def _export_path(recording: Path, folder: Path) -> Path:
    return folder / f"{recording.name.partition('.')[0]}.sqlite"  # nsys may add ".1" to the stem


def _export(recording: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        whole = Path(scratch, "export.sqlite")
        command = ["nsys", "export", "--type=sqlite", f"--output={whole}", str(recording)]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode or not whole.exists():
            cause = " ".join((done.stdout + done.stderr).split())[-300:]
            raise InputError(f"{recording}: nsys cannot export it: {cause}")
        remove_environment(whole)
        partial = folder / f".{recording.stem}.partial"
        shutil.copyfile(whole, partial)
        partial.rename(_export_path(recording, folder))


def remove_environment(path: Path) -> None:
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.text_factory = lambda raw: raw.decode(errors="replace")
        for table in ("ProcessStreams", "ANALYSIS_FILE"):  # copies of logs and other files
            database.execute(f"DROP TABLE IF EXISTS {table}")
        tables = dict(database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"))
        if "META_DATA_CAPTURE" in tables:
            _keep_only_rank_variables(database)
            _mask_command(database)
        if "TARGET_INFO_SYSTEM_ENV" in tables:
            database.execute("DELETE FROM TARGET_INFO_SYSTEM_ENV WHERE name LIKE '%Environment%'")
        if "StringIds" in tables:
            _drop_unused_assignments(database, tables)
        database.execute("VACUUM")  # deleted rows stay in the file until then


def _keep_only_rank_variables(database: sqlite3.Connection) -> None:
    query = "SELECT rowid, value FROM META_DATA_CAPTURE WHERE name LIKE '%ENVIRONMENT%'"
    private = [
        (row,)
        for row, value in database.execute(query)
        if not re.fullmatch(rf'({_RANK_VARIABLES})="?\d+"?', value or "")
    ]
    database.executemany("DELETE FROM META_DATA_CAPTURE WHERE rowid = ?", private)


def _mask_command(database: sqlite3.Connection) -> None:
    """The command line is stored word by word, and also whole."""
    query = "SELECT rowid, name, value FROM META_DATA_CAPTURE WHERE typeof(value) = 'text'"
    rows = database.execute(query).fetchall()
    words = {row: value for row, name, value in rows if "ARGUMENT" in name}
    command = list(words.values())
    masked = {row: mask(value, command) for row, _, value in rows}
    masked |= zip(words, mask_command(command), strict=True)
    update = "UPDATE META_DATA_CAPTURE SET value = ? WHERE rowid = ?"
    database.executemany(update, ((value, row) for row, value in masked.items()))


def _drop_unused_assignments(database: sqlite3.Connection, tables: dict[str, str]) -> None:
    """Environments lie among the names of kernels and ranges, but no event refers to them."""
    conditions = ["instr(value, '=')"] + [
        f'id NOT IN (SELECT "{column}" FROM "{table}" WHERE "{column}" IS NOT NULL)'
        for table, definition in tables.items()
        for column in _STRING_COLUMN.findall(definition)
    ]
    database.execute(f"DELETE FROM StringIds WHERE {' AND '.join(conditions)}")


def finish_exports(folder: Path) -> None:
    """Each rank exports its own recording, unless it is killed first."""
    recordings = recordings_folder(folder)
    for recording in sorted(recordings.glob("*.nsys-rep")):
        if not _export_path(recording, folder).exists():
            _export(recording, folder)
    mend_traces(folder)
    if recordings.is_dir() and any(recordings.iterdir()):
        say(f"files for Nsight's own window are in {recordings}; they hold your environment")
    elif recordings.is_dir():
        recordings.rmdir()


def mend_traces(folder: Path) -> None:
    """Takes the unfinished steps out of the exports. The meter does that for other profilers."""
    for path in list(folder.glob(f"{sightings.UNFINISHED}*")):
        if not (text := path.read_text()):  # the disk was full
            continue
        rank, step, is_only_step = json.loads(text)
        for trace in list(folder.glob(f"*_rank_{rank}_*.sqlite")):
            if is_only_step:
                trace.unlink()
            else:
                _relabel(trace, f"{markers.STEP}{step}")
        if is_only_step:  # or it would be exported again
            for recording in list(recordings_folder(folder).glob(f"*_rank_{rank}_*.nsys-rep")):
                recording.unlink()
        path.unlink()


def _relabel(trace: Path, name: str) -> None:
    with closing(sqlite3.connect(trace)) as database, database:
        # The nvtx package registers its strings, so the name is only here.
        database.execute("UPDATE StringIds SET value = ? WHERE value = ?", (_NO_STEP, name))


def _main(job: str, command: list[str]) -> int:
    settings = RunSettings.from_environment()
    assert settings, "only stepscope run starts this module"
    rank = int(os.environ["RANK"])
    if settings.ranks is not None and rank not in settings.ranks:
        os.execvp(command[0], command)
    return record(command, os.environ, Path(settings.out), job, rank)


if __name__ == "__main__":
    processes.exit_like(_main(sys.argv[1], sys.argv[2:]))
