"""Follows a run's folder while its job runs. Each look reads only what is new."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepscope.analysis.documents.watch import Watch, watch_document
from stepscope.analysis.measure.hangs.state import RunState, find_state
from stepscope.analysis.model.runs.attempts import find_attempts
from stepscope.common.errors import InputError
from stepscope.readers import meter_log
from stepscope.readers.watchdog_log import Watchdogs
from stepscope.store.hangs import other_launches
from stepscope.trace.meter_schema import MeterLog

MOST_STEPS = 2_000_000  # held in memory, over all ranks
_FEWEST_STEPS = 2000  # of each rank
_IDLE_TIMES = 4  # as long as a look took: a login node is shared
_LOGS = "meter_rank_*.jsonl"


class RunFollower:
    def __init__(self, folder: Path) -> None:
        self.logs: list[MeterLog] = []  # as of the last look
        self._folder = folder
        self._followers: dict[Path, meter_log.Follower] = {}
        self._watchdogs = Watchdogs(folder)

    def look(self) -> RunState:
        now_ns = time.time_ns()
        # These first: a rank that ends in between then has its last line read, not its lock.
        watchdogs = self._watchdogs.read()
        self.logs = []
        paths = sorted(self._folder.glob(_LOGS))
        most_steps = max(MOST_STEPS // max(len(paths), 1), _FEWEST_STEPS)
        for path in paths:
            if path not in self._followers:
                self._followers[path] = meter_log.Follower(path)
            with suppress(InputError):  # its first line may be on its way
                self.logs.append(self._followers[path].read(most_steps))
        return find_state(find_attempts(self.logs), watchdogs, [], now_ns)


def follow(folder: Path, every_s: float) -> Iterator[Watch]:
    """The job's state now, and again and again until it has ended."""
    first, current, follower = _run_in(folder), None, None
    while True:
        latest = [first, *other_launches(first)[1]][-1]
        if latest != current or follower is None:
            current, follower = latest, RunFollower(latest)
        run_state = follower.look()
        began = time.monotonic()
        if not (follower.logs or run_state.outcome or any(latest.glob(".launch-*"))):
            _refuse(latest)
        yield (watch := watch_document(str(latest), follower.logs, run_state, time.time_ns()))
        if watch.ended:
            return
        time.sleep(max(every_s, _IDLE_TIMES * (time.monotonic() - began)))


def _run_in(folder: Path) -> Path:
    """The folder itself, or the newest run in it."""
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "no such folder"
        raise InputError(f"{folder}: {what}; name the folder of `stepscope run` or of a Meter")
    if any(folder.glob(_LOGS)) or (folder / "run.json").exists():
        return folder
    inside = [path for pattern in (_LOGS, "run.json") for path in folder.glob(f"*/{pattern}")]
    return max(inside, key=lambda path: path.stat().st_mtime).parent if inside else folder


def _refuse(folder: Path) -> None:
    """Unless the only log there is so new that its first line is still on its way."""
    for path in folder.glob(_LOGS):
        if path.stat().st_size:
            meter_log.read(path)
        return
    raise InputError(f"{folder}: holds no meter log; name the folder of a run or of a Meter")
