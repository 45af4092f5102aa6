"""Notices that a rank has stopped making progress, and saves where it is.

This file tells a watchdog how far training has got, and gives each Meter with a folder one.
"""

import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from stepscope.common.records.run_settings import RunSettings
from stepscope.live import ranks
from stepscope.live.watchdog.stacks import LoopPlace

if TYPE_CHECKING:
    from stepscope.live.log.attempt import AttemptLog

_STARTING_STEPS = 2  # they may compile, and tune their kernels


class Standing(NamedTuple):
    rank: int
    world_size: int | None
    thread: int  # the one that trains
    mark: object = None  # changes whenever training gets on
    step: int | None = None
    starting: bool = True  # until a step has run without compiling and warming up
    pause: str | None = None
    timeout_s: float | None = None  # of a group that is being made
    is_launcher: bool = False  # so it rightly waits for the ranks that it started
    loop: LoopPlace = ()


def position_in(log: "AttemptLog", thread: int) -> Standing:
    beat = log.position()
    rank, size = log.rank, log.world_size
    if beat.step is None:
        rank, size = ranks.current_rank() or 0, ranks.world_size()
    mark: object = log.id, beat.step, beat.phase, beat.pause
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    if is_interactive and beat.phase in ("startup", "between"):
        mark = time.monotonic()  # the loop may be over, and its Meter left open
    starting = beat.step is None or beat.step < log.first_step + _STARTING_STEPS
    pause = "capture" if beat.phase == "capture" else beat.pause
    return Standing(rank, size, thread, mark, beat.step, starting, pause, loop=log.loop_place)


def watch(log: "AttemptLog", hang_after_s: float | None, run: RunSettings | None) -> None:
    """In the script's own folder. `stepscope run` has a watchdog for its one, from much earlier."""
    folders = [folder for folder in log.folders if not run or str(folder) != run.out]
    if folders and hang_after_s is not False and sys.platform != "win32":
        from stepscope.live.watchdog.watchdog import Watchdog  # which needs POSIX

        position = partial(position_in, log, threading.get_ident())
        limit_s = hang_after_s or (run.hang_after if run else None)
        with suppress(RuntimeError):  # no thread can be started
            started = Watchdog(folders[0], position, limit_s, partial(log.warn, "watchdog"))
            log.after_close.append(started.stop)
