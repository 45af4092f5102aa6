"""Tells which of a script's loaders training waits for.

Some feed evaluation, and some are read by another thread on the loop's behalf.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from wrapt import wrap_function_wrapper

_Read = tuple[object, bool]  # a loader, kept so that its id is not reused, and if gradients were on
Waiting = Callable[[], AbstractContextManager[None]]
_loading: set[int] = set()  # the threads that are inside a loader


class Loaders:
    def __init__(self) -> None:
        self.has_evaluated = False  # in this step: it left training mode, or read such a loader
        self._in_eval_mode: dict[int, weakref.ref[Any]] = {}  # modules put there in this step
        self._of_this_step: dict[int, _Read] = {}
        self._for_training: dict[int, _Read] = {}  # those of the last step that had any
        self._last_evaluated: _Read | None = None

    def note_eval_mode(self, module: object, was_training: bool) -> None:
        self._in_eval_mode[id(module)] = weakref.ref(module)
        self.has_evaluated |= was_training

    def is_for_evaluation(self, loader: object, with_gradients: bool) -> bool:
        """Whether gradients were turned off, or a loader is new and a model is in eval mode."""
        if id(loader) in self._for_training:
            return not with_gradients and self._for_training[id(loader)][1]
        if not with_gradients and all(had for _, had in self._for_training.values()):
            return True
        modules = (reference() for reference in self._in_eval_mode.values())
        return any(
            parameter.requires_grad
            for module in modules
            if module is not None and not module.training
            for parameter in module.parameters()
        )

    def note(self, loader: object, with_gradients: bool, evaluates: bool) -> None:
        read = loader, with_gradients
        if evaluates:
            self._last_evaluated, self.has_evaluated = read, True
        else:
            self._of_this_step[id(loader)] = read

    def end_step(self, is_evaluating: bool) -> None:
        read = self._last_evaluated
        if is_evaluating and read and not self._of_this_step:  # so it was training's after all
            self._of_this_step[id(read[0])] = read
        if self._of_this_step:
            self._for_training, self._of_this_step = self._of_this_step, {}
        self._in_eval_mode.clear()
        self.has_evaluated = False


@contextmanager
def loading_on_a_thread(waiting: Waiting) -> Iterator[None]:
    """Around a call into a loader, on a thread that does not train."""
    _watch_waits(waiting)
    _loading.add(threading.get_ident())
    try:
        yield
    finally:
        _loading.discard(threading.get_ident())


@cache
def _watch_waits(waiting: Waiting) -> None:
    def timed(wait: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if not _loading or caller.startswith("stepscope."):
            return wait(*args, **kwargs)
        with waiting():
            return wait(*args, **kwargs)

    wrap_function_wrapper("queue", "Queue.get", timed)
    wrap_function_wrapper("concurrent.futures", "Future.result", timed)
