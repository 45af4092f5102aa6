"""How far training has got, as the watchdog sees it."""

import sys
import time
from typing import NamedTuple

from stepscope.live import ranks
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.log.loop_place import LoopPlace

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


def position_in(log: AttemptLog, thread: int) -> Standing:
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
