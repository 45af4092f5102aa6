"""FLOPs of the steps that were not watched, from the few that were.

Matmuls with weights grow with a batch's elements, and attention with their square. Each is fitted
by itself to the fewest such terms that explain the counts, so one count already scales well.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations, combinations_with_replacement
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepscope.live.meter.amounts import Extent, LateValue

Phase = Literal["forward", "backward", "compiled backward", "recompute"]

Shapes = tuple[Extent, ...]  # of a step's batches
_Term = tuple[int, ...] | None  # rows times the sizes at these places of an extent; None is 1
_Fit = list[tuple[_Term, float]]

_KEPT_COUNTS = 16
_KEPT_ESTIMATES = 4096
_MOST_TENSORS = 3
_MOST_TERMS = 3
_EXACT = 0.001
TOLERANCE = 0.02


class OpFlops(NamedTuple):
    """One operator's FLOPs. Where they depend on tensors' values, a function to call later."""

    flops: int | Callable[[], int]
    attention: bool = False  # it grows with the square of the length
    late: tuple[LateValue, ...] = ()


class OperatorCall(NamedTuple):
    phase: Phase
    dtype: str
    device: int  # -1 for the CPU
    work: OpFlops


class Count(NamedTuple):
    dense: float
    attention: float
    recomputed_dense: float
    recomputed_attention: float


@dataclass
class Tally:
    work: list[OperatorCall] = field(default_factory=list)
    hidden: set[str] = field(default_factory=set)  # what may have done work that was not seen
    operators: int = 0
    ran_backward: bool = False
    replayed_graph: bool = False

    @property
    def late(self) -> list[LateValue]:
        return [value for call in self.work for value in call.work.late]

    def total(self) -> tuple[Count, str | None]:
        """The step's FLOPs on the mean device, and the dtype that most of them ran in."""
        phases = {False: Counter[Phase](), True: Counter[Phase]()}
        dtypes = Counter[str]()
        for phase, dtype, _, work in self.work:
            flops = work.flops() if callable(work.flops) else work.flops
            phases[work.attention][phase] += flops
            dtypes[dtype] += flops
        dense, recomputed_dense = _split(phases[False])
        attention, recomputed_attention = _split(phases[True])
        devices = len({call.device for call in self.work} - {-1}) or 1  # as under DataParallel
        parts = (dense, attention, recomputed_dense, recomputed_attention)
        count = Count(*(part / devices for part in parts))
        return count, dtypes.most_common(1)[0][0] if dtypes else None


def _split(flops: Counter[Phase]) -> tuple[int, int]:
    """Recompute inside a compiled graph looks like backward, which is at most twice forward."""
    forward, compiled = flops["forward"], flops["compiled backward"]
    backward = flops["backward"] + compiled
    excess = min(compiled, max(0, backward - 2 * forward))
    return forward + backward - excess, flops["recompute"] + excess


class Estimator:
    def __init__(self) -> None:
        self.error = 0.0  # the largest share by which a count disagreed with its estimate
        self._counts: deque[tuple[Shapes, Count]] = deque(maxlen=_KEPT_COUNTS)
        self._fits: list[_Fit] = []
        self._estimates: dict[Shapes, tuple[int, int]] = {}

    def learn(self, shapes: Shapes, count: Count) -> None:
        earlier = [sum(other) for each, other in self._counts if each == shapes]
        change = abs(earlier[-1] / sum(count) - 1) if earlier else 0
        if change > TOLERANCE >= self.error:
            self._counts.clear()  # once is a new phase, such as unfreezing; after that, average
        self.error = max(self.error, change)
        self._counts.append((shapes, count))
        self._fits.clear()
        self._estimates.clear()

    def estimate(self, shapes: Shapes) -> tuple[int, int]:
        """The model's FLOPs, and the hardware's."""
        known = self._estimates.get(shapes)
        if known is None:
            if len(self._estimates) >= _KEPT_ESTIMATES:
                self._estimates.clear()
            known = self._estimates[shapes] = model_and_hardware(self._predict(shapes))
        return known

    def _predict(self, shapes: Shapes) -> Count:
        if same := [count for each, count in self._counts if each == shapes]:
            return Count(*(sum(part) / len(same) for part in zip(*same, strict=True)))
        if not self._fits:
            self._fit_all()
        parts = (sum(weight * _value(term, shapes) for term, weight in fit) for fit in self._fits)
        return Count(*(max(0, part) for part in parts))

    def _fit_all(self) -> None:
        samples = [shapes for shapes, _ in self._counts]
        counts = np.array([count for _, count in self._counts], dtype=float)
        totals = counts.sum(axis=1, keepdims=True)
        places = _independent_places(samples)
        linear: list[_Term] = [(place,) for place in places]
        squares: list[_Term] = list(combinations_with_replacement(places, 2))
        orders = ([*linear, (), None, *squares], [*squares, *linear, (), None]) * 2
        for terms, part in zip(orders, (counts / totals).T, strict=True):
            values = np.array([[_value(term, shapes) for term in terms] for shapes in samples])
            fit, error = _fit(terms, values / totals, part)
            self._fits.append(fit)
            self.error = max(self.error, error)


def model_and_hardware(count: Count) -> tuple[int, int]:
    return round(count.dense + count.attention), round(sum(count))


def _value(term: _Term, shapes: Shapes) -> float:
    if term is None:
        return 1
    needed = max(term, default=0)
    return sum(each[0] * prod(each[at] for at in term) for each in shapes if len(each) > needed)


def _independent_places(samples: list[Shapes]) -> list[int]:
    """The tensors whose sizes vary in their own way: a mask only repeats its tokens."""
    kept: dict[int, NDArray[np.float64]] = {}
    longest = max((len(extent) for shapes in samples for extent in shapes), default=0)
    for place in range(1, longest):
        sizes = np.array([_value((place,), shapes) for shapes in samples], dtype=float)
        if sizes.any() and len(kept) < _MOST_TENSORS:
            sizes /= sizes.max()
            if not any(np.allclose(sizes, other) for other in kept.values()):
                kept[place] = sizes
    return list(kept)


def _fit(
    terms: list[_Term], values: NDArray[np.float64], targets: NDArray[np.float64]
) -> tuple[_Fit, float]:
    """The first, smallest set of terms that fits, else the best; and its largest error."""
    best: tuple[_Fit, float] = ([], float(targets.max()))
    if not targets.any():
        return best
    best_score = np.inf
    scales = np.maximum(values.max(axis=0), 1e-300)
    for size in range(1, _MOST_TERMS + 1):
        for chosen in map(list, combinations(range(len(terms)), size)):
            columns = values[:, chosen] / scales[chosen]
            weights, _, rank, _ = np.linalg.lstsq(columns, targets, rcond=1e-9)
            # Large terms that cancel each other fit anything, and predict nothing.
            if rank < size or (columns * weights < -0.25 * targets[:, None]).any():
                continue
            error = float(np.abs(columns @ weights - targets).max())
            if (score := error * 2**size) < best_score:
                weighted = zip(chosen, (weights / scales[chosen]).tolist(), strict=True)
                best, best_score = ([(terms[at], weight) for at, weight in weighted], error), score
            if best[1] < _EXACT * targets.max():
                return best
    return best
