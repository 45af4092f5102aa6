"""Judges a speed-up from pairs of runs, and says when there have been enough of them.

Whole runs are the samples. A run's steps share its luck, such as its neighbours on the machine and
where its memory lies, so an interval from steps would be far too narrow.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import exp, inf, log, sqrt
from statistics import fmean, stdev
from typing import Literal

LEAST_GAIN = 1.02
# Student's t for 99%, by the number of pairs. It is over 95% since we look after every pair.
_T = {2: 63.66, 3: 9.925, 4: 5.841, 5: 4.604, 6: 4.032, 7: 3.707, 8: 3.499, 9: 3.355, 10: 3.25}
MOST_PAIRS = max(_T)
_LEAST_SPREAD = 0.01  # a few pairs can agree better by luck
_FAR_SLOWER = 0.5

Verdict = Literal["faster", "slower", "no gain", "unclear"]


@dataclass(frozen=True)
class Speedup:
    """A factor and its interval, both as logarithms."""

    centre: float
    margin: float

    @property
    def estimate(self) -> float:
        return exp(self.centre)

    @property
    def interval(self) -> tuple[float, float]:
        return exp(self.centre - self.margin), exp(self.centre + self.margin)


def speedup(ratios: Sequence[float]) -> Speedup:
    """Each ratio is one pair's step time before the change, over that after it."""
    logs = [log(ratio) for ratio in ratios]
    return Speedup(fmean(logs), _margin(logs, len(logs)) if len(logs) > 1 else inf)


def combined(speedups: Iterable[Speedup]) -> Speedup:
    """Of changes that were each measured on top of the one before.

    The margins add up in full: lucky changes are likelier to be kept, so errors do not cancel.
    """
    centres, margins = zip(*((each.centre, each.margin) for each in speedups), strict=True)
    return Speedup(sum(centres), sum(margins))


def verdict(ratios: Sequence[float]) -> Verdict | None:
    """None while another pair is worth its time."""
    found, count, least = speedup(ratios), len(ratios), log(LEAST_GAIN)
    if count == 1:
        return "slower" if ratios[0] < _FAR_SLOWER else None
    if count > 2 and found.centre - found.margin > least:
        return "faster"
    if found.centre + found.margin < 0:
        return "slower"
    if found.centre + found.margin < least or max(ratios) < LEAST_GAIN:
        return "no gain"
    # Stop if all the pairs that are left would hardly prove it, even with some luck.
    best_margin = _margin([log(ratio) for ratio in ratios], MOST_PAIRS)
    hopeless = count > 2 and found.centre - best_margin * sqrt(count / MOST_PAIRS) < least
    return "unclear" if hopeless or count == MOST_PAIRS else None


def _margin(logs: list[float], count: int) -> float:
    return _T[count] * max(stdev(logs), _LEAST_SPREAD) / sqrt(count)
