"""Reads what hangs and crashes leave, and works out how the run stands."""

import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import msgspec

from stepscope.analysis.measure.hangs.state import RunState, find_state
from stepscope.analysis.model.runs.attempts import find_attempts
from stepscope.analysis.model.runs.choice import TrainingRun
from stepscope.common.errors import InputError, Notice
from stepscope.readers import formats, meter_log
from stepscope.store.capped import capped, capped_if_dense
from stepscope.store.inputs import Input, Rejects
from stepscope.store.running.following import Watchdogs
from stepscope.store.workers import local_pool, run_all
from stepscope.trace.hang_schema import Ring, WatchdogLog
from stepscope.trace.meter_schema import MeterLog

_RESTARTED = re.compile(r"(.+)-restart(\d{1,4})")
_BATCH = 32  # files a task


class _Manifest(msgspec.Struct):
    ended: datetime


def read_state(
    inputs: list[Input],
    run: TrainingRun,
    all_logs: list[MeterLog],
    rejects: Rejects,
    executor: Executor | None,
) -> RunState:
    """`run` was chosen from `all_logs`."""
    now_ns = time.time_ns()  # before the files that may yet be read, so that no rank looks silent
    found = _read_all([i for i in inputs if i.format in formats.HANG_READERS], rejects, executor)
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
    earlier = []
    for folder in _before_restarts(folders) - _folders(all_logs):
        folders.add(folder)
        watchdogs += Watchdogs(folder).read()
        for path in folder.glob("meter_rank_*.jsonl"):
            with suppress(InputError):
                earlier.append(meter_log.read(path))
    attempts = [*find_attempts(earlier), *run.attempts]
    run_state = find_state(attempts, watchdogs, dumps, now_ns, list(_launch_ends(folders)))
    for later in sorted(set(filter(Path.is_dir, map(_after_restart, folders))) - folders):
        message = f"the job was restarted, and went on in {later.name}; report on that folder"
        run_state.notices.append(Notice("restarted", None, 1, message))
    return run_state


def _launch_ends(folders: set[Path]) -> Iterator[int]:
    for folder in folders:
        with suppress(OSError, msgspec.DecodeError):
            manifest = msgspec.json.decode((folder / "run.json").read_bytes(), type=_Manifest)
            yield round(manifest.ended.timestamp() * 1e9)


def _processes(logs: Sequence[MeterLog]) -> set[tuple[str | None, int | None]]:
    return {(each.host, each.start.pid) for log in logs for each in log.attempts if each.start}


def _folders(logs: Sequence[MeterLog]) -> set[Path]:
    return {folder.resolve() for folder in {Path(log.source).parent for log in logs}}


def _before_restarts(folders: set[Path]) -> set[Path]:
    """After a restart by Slurm or torchrun, `stepscope run` writes to DIR-restartN."""
    return {
        folder.with_name(found[1] + (f"-restart{count}" if count > 0 else ""))
        for folder in folders
        if (found := _RESTARTED.fullmatch(folder.name))
        for count in range(int(found[2]))
    }


def _after_restart(folder: Path) -> Path:
    found = _RESTARTED.fullmatch(folder.name)
    name, count = (found[1], int(found[2])) if found else (folder.name, 0)
    return folder.parent / f"{name}-restart{count + 1}"


def _read_all(inputs: list[Input], rejects: Rejects, executor: Executor | None) -> list[object]:
    batches = [inputs[at : at + _BATCH] for at in range(0, len(inputs), _BATCH)]
    sizes = [sum(item.size for item in batch) for batch in batches]
    calls = [([(item.path.absolute(), item.format) for item in batch],) for batch in batches]
    with nullcontext(executor) if executor else local_pool(sizes) as pool:
        read = run_all(pool, _read, calls)
    found = [each for batch in read for each in batch]
    for item, each in zip(inputs, found, strict=True):
        if isinstance(each, InputError):
            error = InputError(str(each).replace(str(item.path.absolute()), str(item.path), 1))
            rejects.add(item.path, error, item.named)
    return found


def _read(files: list[tuple[Path, str]]) -> list[object]:
    how = {"ring": capped, "watchdog": capped_if_dense}  # a ring may be a pickle
    return [how[kind](partial(formats.HANG_READERS[kind].read, path), path) for path, kind in files]
