"""Tells from the order in which optimizers step where one training step ends."""

from collections.abc import Hashable


class OptimizerCycles:
    """A cycle lasts until some optimizer steps again, and its last regular optimizer ends the step.

    Regular ones are those that stepped in every cycle, so an optimizer that steps only now and
    then neither splits a step nor merges several.
    """

    def __init__(self) -> None:
        self._cycle: list[Hashable] = []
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
            if (cycle := self._cycle) != self._regular:
                regular = set(self._regular)
                self._regular = [each for each in cycle if each in regular] or cycle
            self._cycle, self._step_ended = [optimizer], False
        else:
            self._batches_split_cycles |= self._has_new_batch and bool(self._cycle)
            self._cycle.append(optimizer)
        self._has_new_batch = False
        # The first cycle's end shows only when the second begins, so its first optimizer stands in.
        if self._step_ended or (self._regular and optimizer != self._regular[-1]):
            return False
        self._step_ended = True
        return True
