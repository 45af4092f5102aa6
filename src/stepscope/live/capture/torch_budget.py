"""Keeps a recording by torch's profiler within its budget, even in the middle of a step."""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stepscope.live.capture.budget import CALL_BYTES, OPERATOR_BYTES
from stepscope.live.devices import host
from stepscope.live.torch_private import autograd, compiler
from stepscope.live.torch_private import profiler as private

_LOOK_EVERY_S = 0.02
_EVENTS_A_NODE = 6  # in the backward pass, during which the profiler cannot be stopped
_QUICKEST_CALL_S = 0.25e-6  # under the profiler
_LEAST_HEAP_A_CALL = 16  # bytes, until the profiler stops


class BudgetGuard:
    """Calls `cut` on the recording thread once the budget is spent, until that returns True."""

    def __init__(self, budget: float, cut: Callable[[], bool], *, stacks: bool) -> None:
        self.is_cut = False
        self.is_paused = False
        self._budget, self._cut, self._stacks = budget, cut, stacks
        self._thread = threading.get_ident()
        self._first_event = private.operator_events()
        self._first_node = autograd.next_sequence_number()
        self._python_s, self._heap = 0.0, host.heap_bytes() if stacks else None
        self._over = threading.Event()
        self._unhook = autograd.wrap_backward(self._backward)
        with suppress(RuntimeError):  # at the limit of threads, only the steps' ends are checked
            threading.Thread(target=self._watch, name="stepscope budget", daemon=True).start()

    def spent(self) -> float:
        """The share of the budget that stopping the profiler now would take."""
        operators = private.operator_events() - self._first_event
        # Nothing counts Python's calls, but both time and memory set a bound on them.
        calls = self._python_s / _QUICKEST_CALL_S
        if self._heap is not None and calls * CALL_BYTES > self._budget / 8:
            calls = min(calls, max(0, (host.heap_bytes() or 0) - self._heap) / _LEAST_HEAP_A_CALL)
        calls += operators if self._stacks else 0
        return (operators * OPERATOR_BYTES + calls * CALL_BYTES) / self._budget

    def close(self) -> None:
        self._over.set()
        self._unhook()

    def check(self, coming_events: int = 0) -> None:
        """Any other thread than the recording one is ignored."""
        if self.is_cut or self._over.is_set() or threading.get_ident() != self._thread:
            return
        if self.spent() + coming_events * OPERATOR_BYTES / self._budget > 1:
            self.is_cut = self._cut()

    def _backward(self, run: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._before_backward()
        return run(*args, **kwargs)

    def _before_backward(self) -> None:
        if threading.get_ident() == self._thread:
            first, self._first_node = self._first_node, autograd.next_sequence_number()
            self.check(0 if self.is_paused else (self._first_node - first) * _EVENTS_A_NODE)

    def _watch(self) -> None:
        while not self.is_cut:
            start, cpu_start = time.monotonic(), time.process_time()
            if self._over.wait(_LOOK_EVERY_S):
                return
            # Operators let go of the GIL, so a wait for it means that Python code was running.
            # In a pause, no operators are counted that would stand for the calls round them.
            waited_s = time.monotonic() - start - _LOOK_EVERY_S
            if self._stacks and (self.is_paused or waited_s > sys.getswitchinterval() * 0.8):
                self._python_s += min(time.process_time() - cpu_start, _LOOK_EVERY_S + waited_s)
            if self.spent() > 1:
                _on_main_thread(self.check)


class _Errands:
    """Python calls `PyObject_IsTrue` on this between two instructions of the main thread.

    Unlike a ctypes callback, that lets through an exception from a signal's handler.
    """

    def __init__(self) -> None:
        self.waiting: set[Callable[[], None]] = set()

    def __bool__(self) -> bool:
        while self.waiting:
            self.waiting.pop()()
        return False


def _on_main_thread(errand: Callable[[], None]) -> None:
    if errand not in _errands.waiting:
        _errands.waiting.add(errand)
        ctypes.pythonapi.Py_AddPendingCall(
            ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_errands)
        )


_errands = _Errands()
compiler.run_uncompiled(_Errands.__bool__, with_callees=True)
compiler.run_uncompiled(BudgetGuard._backward, with_callees=False)
compiler.run_uncompiled(BudgetGuard._before_backward, with_callees=True)
