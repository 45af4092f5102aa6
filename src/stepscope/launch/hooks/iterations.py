"""Learns from a loop's first updates whether several of them make one step.

They do when what begins a step comes only before every n-th update: a batch that is trained on
several times, the rollout of reinforcement learning, or the forward pass ahead of an optimizer that
is stepped once for each parameter group.
"""

from collections import Counter
from collections.abc import Hashable
from statistics import median

# Signs that a step has begun. Any other sign is a place in the script that turns gradients off.
BATCH = "batch"
FORWARD = "forward pass"

_MOST_UPDATES = 64  # beyond that, a "batch" is a shard of the data, and a "rollout" an evaluation
_LEAST_ROLLOUT_SHARE = 1 / 3  # of an iteration; less is more likely logging


class Iterations:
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
        *between, last = (b - a for a, b in zip(self._ends, self._ends[1:], strict=False))
        updates = len(between) + 1
        if sign == BATCH:
            return count < updates  # else the batches were only read ahead
        rollout = last - median(between)
        share = rollout / (rollout + updates * median(between))
        return sign == FORWARD or (not evaluated and share >= _LEAST_ROLLOUT_SHARE)
