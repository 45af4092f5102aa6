"""Tells when a process has gone on to another job, as a sweep does."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

_LEAST_STEPS = 5  # a model that is trained for fewer is part of some outer loop
_MOST_JOBS = 32
_MOST_COLLECTIONS = 4  # that find the old weights still in use


class Jobs:
    """Another job has begun when a new optimizer steps, and the weights trained so far are gone."""

    def __init__(self) -> None:
        self._optimizers = weakref.WeakValueDictionary[int, Any]()
        self._weights = weakref.WeakValueDictionary[int, Any]()  # one of each optimizer
        self.last: Callable[[], object] = bool  # gives the optimizer that was last found new
        self._jobs = self._collections = 0

    @property
    def has_one_optimizer(self) -> bool:
        return len(self._optimizers) == 1

    def begins_another(self, optimizer: Any, steps: int) -> bool:
        if id(optimizer) in self._optimizers:
            return False
        groups = getattr(optimizer, "param_groups", None) or ()
        weight = next((each for group in groups for each in group["params"]), None)
        if weight is None:  # an engine around the real optimizer
            return False
        may_begin = steps >= _LEAST_STEPS and self._jobs < _MOST_JOBS
        if may_begin and self._weights and self._collections < _MOST_COLLECTIONS:
            gc.collect()
            self._collections += bool(self._weights)
        begins = may_begin and bool(self._jobs) and not self._weights
        self._jobs += begins or not self._jobs
        self._optimizers[id(optimizer)], self._weights[id(weight)] = optimizer, weight
        self.last = weakref.ref(optimizer)
        return begins
