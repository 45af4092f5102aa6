"""A run's folder while its job runs. Each look reads only what is new."""

import time
from contextlib import suppress
from pathlib import Path

from stepscope.analysis.measure.hangs.state import RunState, find_state
from stepscope.analysis.model.runs.attempts import find_attempts
from stepscope.common.errors import InputError
from stepscope.common.records.watchdog_log import FOLDER
from stepscope.readers import meter_log, watchdog_log
from stepscope.trace.hang_schema import WatchdogLog
from stepscope.trace.meter_schema import MeterLog

MOST_STEPS = 2_000_000  # held in memory, over all ranks
_FEWEST_STEPS = 2000  # of each rank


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
        paths = sorted(self._folder.glob("meter_rank_*.jsonl"))
        most_steps = max(MOST_STEPS // max(len(paths), 1), _FEWEST_STEPS)
        for path in paths:
            if path not in self._followers:
                self._followers[path] = meter_log.Follower(path)
            with suppress(InputError):  # its first line may be on its way
                self.logs.append(self._followers[path].read(most_steps))
        return find_state(find_attempts(self.logs), watchdogs, [], now_ns)


class Watchdogs:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / FOLDER
        self._known: dict[Path, tuple[tuple[int, int], WatchdogLog]] = {}

    def read(self) -> list[WatchdogLog]:
        before, self._known = self._known, {}
        with suppress(OSError):  # files and the folder come and go
            for path in sorted(self._folder.glob("*.log")):
                with suppress(OSError, InputError):
                    stat = path.stat()
                    state = stat.st_size, stat.st_mtime_ns
                    known, log = before.get(path, (None, None))
                    if log is None or known != state:
                        log = watchdog_log.read(path)
                    elif log.running:
                        log.running = watchdog_log.is_running(path, log.host)
                    self._known[path] = state, log
        return [log for _, log in self._known.values()]
