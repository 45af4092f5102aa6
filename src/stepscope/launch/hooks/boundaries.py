"""Tells from a loop's updates of the weights where a step ends, and where another job begins."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import pairwise
from statistics import median
from typing import Any

# Signs that a step has begun. Any other sign is a place in the script that turns gradients off.
BATCH = "batch"
FORWARD = "forward pass"

_MOST_UPDATES = 64  # beyond that, a "batch" is a shard of the data, and a "rollout" an evaluation
_LEAST_ROLLOUT_SHARE = 1 / 3  # of an iteration; less is more likely logging
_LEAST_STEPS = 5  # a model that is trained for fewer is part of some outer loop
_MOST_JOBS = 32
_MOST_COLLECTIONS = 4  # that find the old weights still in use


class OptimizerCycles:
    """A cycle lasts until some optimizer steps again, and its last regular optimizer ends the step.

    Regular ones are those that stepped in every cycle, so an optimizer that steps only now and
    then neither splits a step nor merges several.
    """

    def __init__(self) -> None:
        self._cycle: dict[Hashable, None] = {}  # in order; a script may have thousands
        self._regular: list[Hashable] = []
        self._step_ended = False
        self._has_new_batch = False  # since the last optimizer
        self._batches_split_cycles = False  # as when each network gets a batch of its own

    @property
    def in_first(self) -> bool:
        return not self._regular

    def batch_ends_step(self) -> bool:
        """Call at each batch. It does if the optimizer that should have has skipped its turn."""
        self._has_new_batch = True
        if self._step_ended or self._batches_split_cycles or not self._cycle:
            return False
        self._step_ended = True
        return True

    def ends_step(self, optimizer: Hashable) -> bool:
        if optimizer in self._cycle:
            if (cycle := [*self._cycle]) != self._regular:
                regular = set(self._regular)
                self._regular = [each for each in cycle if each in regular] or cycle
            self._cycle, self._step_ended = {optimizer: None}, False
        else:
            self._batches_split_cycles |= self._has_new_batch and bool(self._cycle)
            self._cycle[optimizer] = None
        self._has_new_batch = False
        # The first cycle's end shows only when the second begins, so its first optimizer stands in.
        if self._step_ended or (self._regular and optimizer != self._regular[-1]):
            return False
        self._step_ended = True
        return True


class Iterations:
    """Learns from a loop's first updates whether several of them make one step.

    They do when what begins a step comes only before every n-th update: a batch that is trained on
    several times, the rollout of reinforcement learning, or the forward pass ahead of an optimizer
    that is stepped once for each parameter group.
    """

    def __init__(self) -> None:
        self.updates_a_step = 1
        self.sign: Hashable = None  # what begins a step, once several updates make one
        self.learning = True
        self._signs = Counter[Hashable]()  # since the last update
        self._candidates = Counter[Hashable]()  # those before the first update, and not seen since
        self._ends: list[float] = []  # of the updates that it learnt from
        self._in_step = 0  # updates
        self._since_sign = 0
        self._step_has_sign = True

    @property
    def watches_gradient_mode(self) -> bool:
        return self.learning or self.sign not in (None, BATCH, FORWARD)

    def note(self, sign: Hashable) -> bool:
        """Whether the sign ends a step that had fewer updates than usual."""
        if self.learning:
            self._signs[sign] += 1
        if sign != self.sign:
            return False
        if self._since_sign <= _MOST_UPDATES:
            self.updates_a_step = max(self.updates_a_step, self._since_sign)
        ends = self._step_has_sign and self._in_step > 0
        if ends:
            self._in_step = 0
        self._since_sign, self._step_has_sign = 0, True
        return ends

    def ends_step(self) -> bool:
        """Call after each update."""
        self._in_step += 1
        self._since_sign += 1
        if self._in_step < self.updates_a_step:
            return False
        self._in_step, self._step_has_sign = 0, False
        return True

    def learn(self, now: float, evaluated: bool) -> bool:
        """Call after an update while `learning`. True if it was the second iteration's first."""
        signs, self._signs = self._signs, Counter()
        updates = len(self._ends)
        self._ends.append(now)
        if not updates:
            self._candidates = signs
            return False
        for sign in [sign for sign in self._candidates if sign in signs]:
            count = self._candidates.pop(sign)
            if updates > 1 and self._begins_iteration(sign, count, evaluated):
                self.updates_a_step, self.sign, self.learning = updates, sign, False
                self._in_step, self._since_sign, self._step_has_sign = 0, 0, True
                return True
        if BATCH in signs and updates == 1:  # then what runs without gradients is no rollout
            self._candidates &= Counter([FORWARD])
        self.learning = bool(self._candidates) and updates < _MOST_UPDATES
        return False

    def _begins_iteration(self, sign: Hashable, count: int, evaluated: bool) -> bool:
        *between, last = (b - a for a, b in pairwise(self._ends))
        updates = len(between) + 1
        if sign == BATCH:
            return count < updates  # else the batches were only read ahead
        rollout = last - median(between)
        share = rollout / (rollout + updates * median(between))
        return sign == FORWARD or (not evaluated and share >= _LEAST_ROLLOUT_SHARE)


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
