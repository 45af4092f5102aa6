"""The FLOPs seen in one step, sorted into the model's and those spent on recomputing."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stepscope.live.meter.amounts import LateValue

Phase = Literal["forward", "backward", "compiled backward", "recompute"]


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
