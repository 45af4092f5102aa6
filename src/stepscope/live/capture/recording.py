"""What the profilers have in common, and the two simple ones: JAX's, and an nsys around us."""

import os
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from stepscope.common import markers
from stepscope.common.background import patiently
from stepscope.common.errors import StepscopeError
from stepscope.live import nsys_ranges
from stepscope.live.devices import host, jax_device
from stepscope.live.nsys_ranges import nvtx

_PATIENCE_S = 2

_GROWTH = 3  # of what it has recorded, as the profiler stops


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
        return nvtx().start_range(name)

    def close_range(self, handle: object) -> None:
        nvtx().end_range(handle)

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


class JaxRecording(Recording):
    """It waits for the device at both ends, or the trace would hold other steps' work."""

    def __init__(self, folder: Path, *, stacks: bool, budget: float) -> None:
        self._folder, self._stacks, self._budget = folder, stacks, budget
        self._resident = 0
        self._profiler = sys.modules["jax"].profiler
        self._plain: Path | None = None

    def start(self) -> None:
        jax_device.wait_for_all_work()
        options = self._profiler.ProfileOptions()
        options.python_tracer_level = int(self._stacks)
        plain = scratch_file(".xplane.pb", self._folder)
        plain.unlink()
        plain.with_suffix("").mkdir(0o700)
        self._profiler.start_trace(plain.with_suffix(""), profiler_options=options)
        self._plain, self._resident = plain, host.resident_bytes() or 0

    def open_range(self, name: str) -> object:
        annotation = self._profiler.TraceAnnotation(name)
        annotation.__enter__()
        return annotation

    def close_range(self, handle: Any) -> None:
        handle.__exit__(None, None, None)

    def spent(self) -> float:
        return ((host.resident_bytes() or 0) - self._resident) * _GROWTH / self._budget

    def stop(self) -> Path | None:
        plain, self._plain = self._plain, None
        if plain is None:
            return None
        written = plain.with_suffix("")
        try:
            jax_device.wait_for_all_work()
            self._profiler.stop_trace()
            for path in written.rglob("*.xplane.pb"):
                path.chmod(0o600)
                return path.rename(plain)
        finally:
            shutil.rmtree(written, ignore_errors=True)
        raise StepscopeError(f"{plain.parent}: JAX wrote no trace; set TMPDIR to a roomier disk")

    def abandon(self) -> None:
        if plain := self.stop():
            plain.unlink()
