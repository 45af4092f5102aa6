"""One recording by JAX's profiler."""

import shutil
import sys
from pathlib import Path
from typing import Any

from stepscope.common.errors import StepscopeError
from stepscope.live.capture.recording import Recording, scratch_file
from stepscope.live.devices import host, jax_device

_GROWTH = 3  # of what it has recorded, as the profiler stops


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
