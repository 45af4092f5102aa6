"""Reads what hangs and crashes leave, and works out how the run stands."""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from stepscope.analysis.measure.hangs.state import RunState, find_state
from stepscope.analysis.model.runs.attempts import find_attempts
from stepscope.analysis.model.runs.choice import TrainingRun
from stepscope.common.errors import InputError, Notice
from stepscope.readers import formats, meter_log
from stepscope.readers.source import Progress
from stepscope.readers.watchdog_log import Watchdogs
from stepscope.store.inputs import Input, InputFiles
from stepscope.store.workers import pool_for
from stepscope.trace.hang_schema import Ring, WatchdogLog
from stepscope.trace.meter_schema import MeterLog

_RESTARTED = re.compile(r"(.+)-restart(\d+)")


class _Manifest(msgspec.Struct):
    ended: datetime


def read_state(
    inputs: InputFiles, run: TrainingRun, all_logs: list[MeterLog], executor: Executor | None
) -> RunState:
    """`run` was chosen from `all_logs`."""
    now_ns = time.time_ns()  # before the files that may yet be read, so that no rank looks silent
    files = inputs.of(*formats.HANG_READERS)
    with pool_for((file.size for file in files), executor) as pool:
        found = inputs.read(_read, files, pool).values()
    dumps = [each for each in found if isinstance(each, Ring)]
    others = _processes(all_logs) - _processes(run.logs)
    # A resumed run's log bears the name of its last file only.
    folders = _folders([log for log in all_logs if not _processes([log]) <= others])
    elsewhere = _folders(all_logs) - folders
    watchdogs = [
        each
        for each in found
        if isinstance(each, WatchdogLog)
        and (each.host, each.pid) not in others
        and Path(each.source).parent.parent.resolve() not in elsewhere
    ]
    # A restart that failed as it started has left no meter log.
    folders = folders or {Path(each.source).parent.parent.resolve() for each in watchdogs}
    launches, earlier = [other_launches(folder) for folder in folders], []
    for folder in {each for before, _ in launches for each in before} - _folders(all_logs):
        folders.add(folder)
        watchdogs += Watchdogs(folder).read()
        for path in folder.glob("meter_rank_*.jsonl"):
            with suppress(InputError):
                earlier.append(meter_log.read(path))
    attempts = [*find_attempts(earlier), *run.attempts]
    run_state = find_state(attempts, watchdogs, dumps, now_ns, list(_launch_ends(folders)))
    for later in sorted({after[0] for _, after in launches if after} - folders):
        message = f"the job was restarted, and went on in {later.name}; report on that folder"
        run_state.notices.append(Notice("restarted", None, 1, message))
    return run_state


def other_launches(folder: Path) -> tuple[list[Path], list[Path]]:
    """The folders of the job's earlier and later launches, in order.

    After a restart by Slurm or torchrun, `stepscope run` writes to DIR-restartN.
    """
    folder = folder.resolve()
    found = _RESTARTED.fullmatch(folder.name)
    first, own = (found[1], int(found[2])) if found else (folder.name, 0)
    launches = {0: folder.parent / first}
    for path in folder.parent.glob("*-restart*"):
        if (found := _RESTARTED.fullmatch(path.name)) and found[1] == first and path.is_dir():
            launches[int(found[2])] = path
    ordered = sorted(launches.items())
    return [path for n, path in ordered if n < own], [path for n, path in ordered if n > own]


def _launch_ends(folders: set[Path]) -> Iterator[int]:
    for folder in folders:
        with suppress(OSError, msgspec.DecodeError):
            manifest = msgspec.json.decode((folder / "run.json").read_bytes(), type=_Manifest)
            yield round(manifest.ended.timestamp() * 1e9)


def _processes(logs: Sequence[MeterLog]) -> set[tuple[str | None, int | None]]:
    return {(each.host, each.start.pid) for log in logs for each in log.attempts if each.start}


def _folders(logs: Sequence[MeterLog]) -> set[Path]:
    return {folder.resolve() for folder in {Path(log.source).parent for log in logs}}


def _read(file: Input, _: Progress | None) -> object:
    return formats.HANG_READERS[file.format].read(file.path)
