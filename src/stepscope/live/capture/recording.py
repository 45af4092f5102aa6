"""What the profilers have in common, and the simplest of them: the nsys around this process."""

import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Protocol

from stepscope.common import markers
from stepscope.common.background import patiently
from stepscope.live import nsys_ranges

_PATIENCE_S = 2


class Recording(Protocol):
    """One use of a profiler. One thread makes all calls, in this order."""

    def warm_up(self) -> None:
        return None

    def start(self) -> None: ...
    def open_range(self, name: str) -> object:
        """Opens a named range and returns its handle. Ranges need not nest."""

    def close_range(self, handle: object) -> None: ...
    def set_paused(self, is_paused: bool) -> None:
        """Leaves out what runs in a pause, if the profiler can."""
        return

    def spent(self) -> float:
        """The share of its budget that it has used. It is infinite once it has been cut short."""
        return 0

    def completed(self, head: bytes) -> bytes:
        """Adds to the trace's first piece what the profiler did not write. Any thread may call."""
        return head

    def stop(self) -> Path | None:
        """Returns the trace as a scratch file, unless the profiler keeps it."""

    def abandon(self) -> None:
        """Stops at any stage, with no trace."""


def recordable(name: str) -> str:
    """`name` without what breaks torch's JSON (quotes) or makes it write "unknown"."""
    return re.sub(r"[^ -~]", lambda found: f"<U+{ord(found[0]):04X}>", name).replace('"', "'")


def scratch_file(suffix: str, fallback: Path) -> Path:
    """On a local disk if there is one, because a shared disk would stall training."""
    try:
        descriptor, name = patiently(partial(tempfile.mkstemp, suffix, ".stepscope-"), _PATIENCE_S)
    except OSError:
        in_folder = partial(tempfile.mkstemp, suffix, ".stepscope-", fallback)
        descriptor, name = patiently(in_folder, _PATIENCE_S)
    os.close(descriptor)
    return Path(name)


class NsysRecording(Recording):
    """Opens and closes the range that `nsys profile -c nvtx -p stepscope.capture` waits for."""

    _window: object = None

    def start(self) -> None:
        self._window = self.open_range(markers.CAPTURE)
        nsys_ranges.set_window(is_open=True)

    def open_range(self, name: str) -> object:
        return nsys_ranges.start(name)

    def close_range(self, handle: object) -> None:
        nsys_ranges.end(handle)

    def stop(self) -> None:
        window, self._window = self._window, None
        if window is None:
            return
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            from stepscope.live.devices import cuda

            with cuda.as_current():
                torch.cuda.synchronize()  # nsys drops the kernels that run after the range
        nsys_ranges.set_window(is_open=False)
        self.close_range(window)

    abandon = stop
