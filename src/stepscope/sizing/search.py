"""Finds the largest number that fits, in few runs."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from stepscope.common.errors import UsageError

_FIRST_FACTOR, _MOST_FACTOR = 8, 32  # by which a guess may grow: the host needs memory too
_AIM = 0.97  # of the room, since fragments take the rest
_NEAR = 0.05
_RESOLUTION = 1000  # past this number, the answer is right to one part in as many
_LARGEST = 1 << 24


class ProbeResult(NamedTuple):
    fits: bool
    share: float | None  # of the room that its tensors need, if the run got far enough to tell


def find_largest(attempt: Callable[[int, bool], ProbeResult], first: int = 1) -> int:
    """`attempt` is told whether its number is near the limit. Returns 0 if `first` does not fit."""
    low, high, number, is_near = 0, inf, first, False
    shares: dict[int, float] = {}
    while True:
        fits, share = attempt(number, is_near)
        low, high = (number, high) if fits else (low, number)
        if share is not None:
            shares[number] = share
        if not low or high - low <= max(1, low // _RESOLUTION):
            return low
        if low >= _LARGEST:
            raise UsageError(f"it still fits with {low:,} for {{}}, so that hardly changes memory")
        guess = min(_interpolated(shares), _MOST_FACTOR * low)
        is_near = abs(guess / number - 1) < 4 * _NEAR
        if high < (1 + 3 * _NEAR) * low or (guess >= high and high not in shares):
            # The shares tell no more than this: fragments or another error decide.
            guess, is_near = (low + high) / 2, high < 2 * low
        elif guess < low + 1:
            guess, is_near = low * (1 + _NEAR), True
        elif guess >= high:
            guess, is_near = high * (1 - _NEAR), True
        number = int(min(max(guess, low + 1), high - 1))


def _interpolated(shares: dict[int, float]) -> float:
    """Where the line through the two runs that came nearest reaches the aim."""
    if len(shares) < 2:
        return _FIRST_FACTOR * max(shares)
    a, b = sorted(shares, key=lambda number: (abs(shares[number] - _AIM), -number))[:2]
    slope = (shares[b] - shares[a]) / (b - a)
    return a + (_AIM - shares[a]) / slope if slope > 0 else inf
