"""The meter as a callback of other people's trainers: a Meter for each run, driven from hooks."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from stepscope.common.errors import UsageError
from stepscope.live.meter.aggregator import Figures
from stepscope.live.meter.meter import Meter
from stepscope.live.meter.recorder import Recorder


class TrainerMeter:
    def __init__(self, folder: str | os.PathLike[str] | None = None, **options: Any) -> None:
        if unknown := set(options) - set(inspect.signature(Meter).parameters):
            raise UsageError(f"Meter has no option {', '.join(sorted(unknown))}")
        # The Meter is made when training starts: by then this is the process that trains.
        self._arguments = {"folder": folder, **options}
        self._meter = Meter(enabled=False)
        self._recorder: Recorder | None = None
        self._pause: str | None = None
        self._patches = ExitStack()

    def summary(self) -> Figures:
        """As `Meter.summary`, for the latest training run."""
        return self._meter.summary()

    def __getstate__(self) -> dict[str, Any]:
        """Trainers pickle and copy their callbacks. A copy starts with no run."""
        return vars(TrainerMeter(**self._arguments))

    def _start(self, first_step: int) -> Recorder | None:
        self._stop()
        self._meter = Meter(**{"first_step": first_step, **self._arguments})
        self._recorder = self._meter._recorder
        return self._recorder

    def _stop(self) -> None:
        self._pause_for(None)
        self._patches.close()
        self._recorder = None
        self._meter.close()

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a method of one object until `_stop`."""
        self._patches.enter_context(patch.object(owner, name, wrapper))

    def _pause_for(self, name: str | None) -> None:
        """Ends the pause that is open, if any, and opens the one named."""
        if self._recorder and name != self._pause:
            if self._pause:
                self._recorder.end_pause()
            if name:
                self._recorder.begin_pause(name)
            self._pause = name
