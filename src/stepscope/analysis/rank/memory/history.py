"""Blocks of memory from their allocation to their release, and what each of them holds."""

from collections import Counter
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.common.records.snapshot_notes import ModelPart
from stepscope.trace.intervals import Ints, Mask

KINDS = (
    "unknown",
    "parameters",
    "gradients",
    "optimizer state",
    "activations",
    "temporaries",
    "other",  # such as data, caches and leaks
    "awaiting a stream",  # freed, but not yet by another stream that used them
)
UNKNOWN, PARAMETERS, GRADIENTS, STATE, ACTIVATIONS, TEMPORARIES, OTHER, AWAITING = range(len(KINDS))
_MOST_STATES = 2  # Adam's moments; further copies of a parameter could be anything
_MATCHED_SHARE = 0.9
_LEAST_GRADIENT_SHARE = 0.1  # of the earlier blocks; a seventh under mixed precision


class Phase(IntEnum):
    UNKNOWN = 0
    OTHER = 1  # the script's own code, outside any module
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4


class Origin(NamedTuple):
    """The code that allocated a block."""

    phase: Phase = Phase.UNKNOWN
    line: str | None = None
    operator: str | None = None
    region: str | None = None
    part: ModelPart | None = None  # where this code allocates nothing else
    modules: tuple[str, ...] = ()  # the calls around it that could be checkpointed, outermost first
    path: str = ""  # of the regions around it, where a trace has those in place of stacks
    in_loss: bool = False
    in_foreach: bool = False  # in an optimizer that updates all parameters at once


@dataclass(frozen=True, kw_only=True)
class History:
    """Events are numbered in order, and a block is alive from event `born` to before `freed`."""

    # An entry an event:
    allocated: Ints  # the level after it
    phases: Ints
    # An entry a block:
    born: Ints  # -1 for a block that is older than the events
    freed: Ints  # the number of events for one that outlasts them
    sizes: Ints
    origin: Ints  # an index into `origins`

    dropped: Ints | None = None  # from when it only awaits another stream, where that is known

    origins: list[Origin]
    step_ends: Ints  # the number of events before the end of each step
    failed: int | None = None  # the block that did not fit; `allocated` leaves it out

    def alive_at(self, event: int) -> Mask:
        return (self.born <= event) & (self.freed > event)

    def awaiting_at(self, event: int) -> Mask:
        return self.alive_at(event) & (self.dropped is not None and self.dropped <= event)

    def of_origins(self, field: str, dtype: type = bool) -> NDArray[Any]:
        """Returns that field of each block's origin."""
        return np.array([getattr(origin, field) for origin in self.origins], dtype)[self.origin]

    def level_of(self, amounts: Ints) -> Ints:
        """After each event, the sum of these amounts, one a block, over the blocks alive."""
        changes = np.zeros(len(self.allocated) + 1, np.int64)
        np.add.at(changes, self.born.clip(0), amounts)
        np.subtract.at(changes, self.freed, amounts)
        return changes.cumsum()[:-1]

    @cached_property
    def birth_phases(self) -> Ints:
        return self.of_origins("phase", int)


def next_at_address(addresses: Ints) -> Ints:
    """Returns each event's next one at its address, or the number of events."""
    order = np.argsort(addresses, kind="stable")
    following = np.full(len(addresses), len(addresses))
    repeats = addresses[order[1:]] == addresses[order[:-1]]
    following[order[:-1][repeats]] = order[1:][repeats]
    return following


def next_where(chosen: Mask, events: Ints) -> Ints:
    """The first chosen event after each of these, or the number of events."""
    found = np.append(np.flatnonzero(chosen), len(chosen))
    return found[np.searchsorted(found[:-1], events, side="right")]


def classify(history: History, known: Ints | None = None) -> Ints:
    """An index into KINDS for each block. `known` has those that the training process told."""
    parts = [KINDS.index(origin.part or "unknown") for origin in history.origins]
    told = np.array(parts)[history.origin]
    told = told if known is None else np.where(known > 0, known, told)
    kinds = np.where(told > 0, told, _by_lifetime(history, told))
    if known is None or not known.any():
        _match_earlier_blocks(history, kinds)
    return kinds


def batch_blocks(history: History, kinds: Ints) -> Mask:
    """Returns the blocks whose size follows the batch's."""
    in_pass: Mask = history.birth_phases != Phase.OPTIMIZER
    return np.isin(kinds, [ACTIVATIONS, TEMPORARIES]) & in_pass


def _by_lifetime(history: History, told: Ints) -> Ints:
    born, phase = history.born, history.birth_phases
    freed = history.freed if history.dropped is None else history.dropped
    count, phases = len(history.allocated), _passes(history.phases)
    pass_end = next_where(np.diff(phases, prepend=-1) != 0, born)
    # A failure cuts its pass short, so what is alive then has not outlived that pass.
    is_cut = np.zeros(len(born), bool)
    if history.failed is not None:
        failure = born[history.failed]
        is_cut = (born >= 0) & (born <= failure) & (pass_end > failure)
    outlives_pass = (freed >= pass_end) & ~is_cut

    # A release's phase is not always known, and zero_grad may come before the next allocation.
    allocations = np.sort(born[born >= 0])
    last_allocation = np.r_[-1, allocations][np.searchsorted(allocations, pass_end)]
    is_old = (told == PARAMETERS) | ((born < 0) & (freed == count))
    like_a_parameter = np.isin(history.sizes, history.sizes[is_old])
    is_gradient = outlives_pass | (like_a_parameter & (freed > last_allocation))
    is_state = outlives_pass | (is_cut & ~history.of_origins("in_foreach"))

    backward = next_where(phases == Phase.BACKWARD, born)
    in_model = np.where(born < 0, phase, phases[born]) == Phase.FORWARD
    is_saved = (freed > backward) | (in_model & ((freed == count) | is_cut))
    steps_seen = np.diff(np.searchsorted(history.step_ends, [born, freed], "right"), axis=0)[0]
    is_kept = (steps_seen > 1) | (~in_model & ((freed == count) | (born < 0)))
    kinds = np.select([is_kept, is_saved], [OTHER, ACTIVATIONS], TEMPORARIES)
    kinds = np.where(phase == Phase.BACKWARD, np.where(is_gradient, GRADIENTS, TEMPORARIES), kinds)
    kinds = np.where(phase == Phase.OPTIMIZER, np.where(is_state, STATE, TEMPORARIES), kinds)
    return np.where(phase == Phase.UNKNOWN, UNKNOWN, kinds)


def _passes(phases: Ints) -> Ints:
    """The script's own lines, such as a loss or a hook, belong to the pass that they follow."""
    is_telling = phases > (Phase.OTHER if (phases == Phase.FORWARD).any() else Phase.UNKNOWN)
    return phases[np.maximum.accumulate(np.where(is_telling, np.arange(len(phases)), 0))]


def _match_earlier_blocks(history: History, kinds: Ints) -> None:
    """Blocks from before the recording have no stack, but each gradient has a parameter's size."""
    is_gradient = (kinds == GRADIENTS) & (history.birth_phases == Phase.BACKWARD)
    if not is_gradient.any() or (kinds == PARAMETERS).any():
        return
    fullest = int(history.level_of(history.sizes * is_gradient).argmax())
    alive = history.alive_at(fullest)
    gradients = history.sizes[is_gradient & alive]
    if gradients.sum() < _LEAST_GRADIENT_SHARE * history.sizes[alive & (history.born < 0)].sum():
        return  # most parameters are frozen, or their gradients were there already
    sizes = Counter(gradients.tolist())
    steps = (history.phases == Phase.OPTIMIZER).any() and not (alive & (kinds == STATE)).any()
    for kind in [PARAMETERS] + [STATE] * (_MOST_STATES * bool(steps)):
        matched = _one_of_each(history.sizes, alive & (kinds == UNKNOWN), sizes)
        if history.sizes[matched].sum() < _MATCHED_SHARE * gradients.sum():
            return
        kinds[matched] = kind


def _one_of_each(sizes: Ints, candidates: Mask, wanted: Counter[int]) -> list[int]:
    left, matched = wanted.copy(), []
    for block in np.flatnonzero(candidates).tolist():
        if left[size := int(sizes[block])] > 0:
            left[size] -= 1
            matched.append(block)
    return matched
