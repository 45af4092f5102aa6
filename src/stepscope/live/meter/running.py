"""The meter that began its steps last, for code that holds none."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepscope.live.meter.recorder import Recorder
    from stepscope.live.meter.timers import RegionTimer

recorder: "Recorder | None" = None
regions: "RegionTimer | None" = None  # that recorder's


@contextmanager
def paused(name: str, *, in_backward: bool = False) -> Iterator[None]:
    """Leaves a block out of the step time, if it holds up training, as autograd's threads do."""
    held_up = recorder if recorder and (in_backward or recorder.is_on_training_thread()) else None
    with held_up.paused(name) if held_up else nullcontext():
        yield


@cache
def watch_cells() -> None:
    """In a notebook, no step lasts beyond its cell."""
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(_result: object) -> None:
    if recorder and recorder.is_on_training_thread():
        recorder.go_idle()


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Makes a block a region for the meter alone, so that traces keep the layers at their top."""
    if timer := regions:
        timer.enter(name)
    try:
        yield
    finally:
        if timer:
            timer.leave(name)
