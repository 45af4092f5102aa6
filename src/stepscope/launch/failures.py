"""What `stepscope run` does about a job that hangs or dies: it says so, and notes what it saw."""

import os
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.common.records import watchdog_log
from stepscope.launch import processes
from stepscope.launch.job import say
from stepscope.live.watchdog.log_file import WatchdogFile
from stepscope.readers.watchdog_log import Watchdogs

if TYPE_CHECKING:
    from stepscope.analysis.measure.hangs.hang import Hang
    from stepscope.analysis.measure.hangs.state import Outcome

_LOOK_EVERY_S = 0.5
_IDLE_TIMES = 5  # as long as a look took, where there are many ranks on a slow disk
_UNWINDING_S = 5  # ranks that time out also leave their stall, on their way to the exit
_GRACE_S = 30  # between SIGTERM and SIGKILL, for a script that saves on the first
_COPIES = ".hung"  # the watchdogs' logs, as they were when the hang was announced


def note_exit(folder: Path, rank: int, world_size: int, status: int) -> None:
    """A rank cannot note its own SIGKILL, segmentation fault or `os._exit`."""
    with suppress(OSError):
        if not status and all(log.running is not False for log in Watchdogs(folder).read()):
            return  # each rank has noted its own end
        names = {each.value: each.name for each in signal.Signals}
        name = names.get(-status, f"signal {-status}") if status < 0 else None
        now, host = time.time_ns(), socket.gethostname()
        file = WatchdogFile(folder, rank)
        file.write(
            watchdog_log.Watching(rank, world_size, host, 0, 0, 0, at_ns=now),
            watchdog_log.Exited(status, name, at_ns=now),
        )
        file.close(keep=True)


def has_failed(folder: Path) -> bool:
    """Whether a rank left word of a hang or an exception, which is worth a report without steps."""
    return any(log.is_stalled or log.uncaught for log in Watchdogs(folder).read())


def keep_hang(folder: Path, *, was_ended: bool) -> None:
    """A hung rank that catches the signal seems to end well, and so removes its watchdog's log.

    The ranks of torch.multiprocessing.spawn do, and so do trainers that exit on SIGTERM.
    """
    logs = folder / watchdog_log.FOLDER
    for copy in (folder / _COPIES).glob("*.log") if was_ended else ():
        with suppress(OSError):
            logs.mkdir(exist_ok=True)
            if not (logs / copy.name).exists():
                copy.rename(logs / copy.name)
    shutil.rmtree(folder / _COPIES, ignore_errors=True)


def announce_hangs(folder: Path, over: threading.Event, end_the_job: bool) -> None:
    """Watches the job until `over` is set."""
    said: Hang | None = None
    for outcome in _outcomes(folder, over):
        hang = outcome.hang if outcome and outcome.status == "hung" else None
        if hang and not (said and (said.cause, said.ranks) == (hang.cause, hang.ranks)):
            said = hang
            with suppress(OSError):
                shutil.copytree(folder / watchdog_log.FOLDER, folder / _COPIES, dirs_exist_ok=True)
            say(f"the job hangs: {hang.summary}")
            if end_the_job:
                _end_job(over)
        elif said and outcome is None and not over.wait(_UNWINDING_S):
            said = None
            shutil.rmtree(folder / _COPIES, ignore_errors=True)
            say("the job is moving again")


def _outcomes(folder: Path, over: threading.Event) -> Iterator["Outcome | None"]:
    """None while no rank has stalled, which takes neither the meter's logs nor Polars to tell."""
    watchdogs, follower, wait_s = Watchdogs(folder), None, _LOOK_EVERY_S
    while not over.wait(wait_s):
        start, outcome = time.monotonic(), None
        if any(log.is_stalled and log.running is not False for log in watchdogs.read()):
            from stepscope.store.following import RunFollower

            follower, start = follower or RunFollower(folder), time.monotonic()
            outcome = follower.look().outcome
        wait_s = max(_LOOK_EVERY_S, (time.monotonic() - start) * _IDLE_TIMES)
        yield outcome


def _end_job(over: threading.Event) -> None:
    say("ending it, as --end-on-hang asks")
    os.kill(os.getpid(), signal.SIGTERM)  # which is passed on to the script
    if over.wait(_GRACE_S):  # the ranks that the script started itself hang on
        processes.send(processes.children(recursive=True), signal.SIGTERM)
        processes.left_behind(_UNWINDING_S)
    processes.send(processes.children(recursive=True), signal.SIGKILL)
    over.wait()
