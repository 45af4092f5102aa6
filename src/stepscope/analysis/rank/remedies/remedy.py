"""The form of a fix to the compute work."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from stepscope.trace.intervals import Ints, Mask


class Remedy(Struct, frozen=True, kw_only=True):
    """The arrays have an entry for each piece of a `ComputeWork`."""

    variant: str  # which of its kind's fixes fits
    assumption: str
    chosen: Mask  # the work that is at fault
    factors: NDArray[np.float64]  # on its time
    unlaunched: Mask  # the work that needs no launch of its own any more
    one_call: bool = False  # the fix also replaces all that the host does beside that work
    groups: Ints | None = None  # where the work comes in chains: the number of each one's, or -1


def all_but_every(nth: int, chosen: Mask) -> Mask:
    return np.asarray(chosen & (np.cumsum(chosen) % nth != 1))
