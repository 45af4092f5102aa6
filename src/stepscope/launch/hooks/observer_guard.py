"""Keeps the meter's FLOP observer out of harm's way when hooks, not `with` blocks, bound a step."""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepscope.live.flops.observer import Observer
    from stepscope.live.meter.recorder import Recorder


class ObserverGuard:
    def __init__(self) -> None:
        self.stand_in: Observer | None = None

    def leave_the_model(self, recorder: "Recorder") -> "Observer | None":
        """Returns the observer that the caller must attach again.

        A dataset's matmuls are not the model's, and forked workers would keep the observer.
        """
        if self.stand_in:
            self._remove_stand_in()
        observer = recorder.observer if recorder.in_body else None
        if observer:
            observer.detach()
        return observer

    def stop_counting(self, recorder: "Recorder", stop: Callable[[], None]) -> None:
        """A compiled call restores torch's dispatch keys, and torch crashes if their mode is gone.

        So where a compiled optimizer ends a counted step, the stopped observer stays a while.
        """
        observer = recorder.observer
        stop()
        if observer and _in_compiled_call():
            if self.stand_in:
                self.stand_in.detach()
            observer.attach()
            self.stand_in = observer
        elif self.stand_in:
            self._remove_stand_in()

    def _remove_stand_in(self) -> None:
        if self.stand_in and not _in_compiled_call():
            self.stand_in.detach()
            self.stand_in = None


def _in_compiled_call() -> bool:
    return any(each.f_code.co_name == "compile_wrapper" for each, _ in walk_stack(sys._getframe()))
