"""NVTX ranges, and whether Nsight Systems is there to record them."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

from stepscope.common.records.run_settings import RunSettings


def under_nsys() -> bool:
    """Whether Nsight Systems started this process."""
    return "NSYS_PROFILING_SESSION_ID" in os.environ


def _records_outside_window() -> bool:
    """`stepscope run` has nsys wait for the window; a user's own nsys may record all along."""
    if not under_nsys():
        return False
    settings = RunSettings.from_environment()
    return settings is None or settings.profiler != "nsys"


recording = _records_outside_window()


def set_window(*, is_open: bool) -> None:
    global recording
    recording = under_nsys() if is_open else _records_outside_window()


@cache
def nvtx() -> ModuleType:
    """Returns the library, which is imported late because it is installed on Linux only."""
    return import_module("nvtx")
