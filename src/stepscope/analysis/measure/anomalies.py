"""A job's step times as one series, and the shifts, drifts and spikes in its logarithms."""

from collections.abc import Iterator
from itertools import combinations, pairwise

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.measure.meter import timed_steps
from stepscope.common.shifts import (
    COMPARED_STEPS,
    FEWEST_POINTS,
    LEAST_CHANGE,
    Z_THRESHOLD,
    Floats,
    baseline,
    deviation,
    is_bursty,
    is_lasting,
)
from stepscope.trace.columns import ints
from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.meter_schema import MeterLog

_STEP_BITS = 40

_DRIFT_PARTS = 16
_FEWEST_DRIFTING = 64

_FEWEST_STEPS = 8
_LEAST_RISE, _NOISES = np.log(1.15), 4
_LONG_NS = 1e9  # a spike on its own must last this much longer, or double the step
_TIER = 3  # spikes of one cause are taken to lie within this factor of each other
_MOST_PERIODS = 3
_COVERAGE = 0.7  # of the steps at which a period says that a spike is due
_JITTER, _FEWEST_JITTERED = 0.1, 5
_NEARLY_ALL = 0.9
_FEWEST_IN_A_BURST, _BURST_SHARE = 8, 0.2  # a few spikes close together make no period
_CHANCE = 0.03
_MOST_ONE_OFFS = 5
_SAMPLED = 200


class Series(Struct, frozen=True):
    """An entry for each timed step, in order."""

    keys: Ints  # attempt and step in one number
    ns: Floats

    @property
    def steps(self) -> Ints:
        return self.keys & ((1 << _STEP_BITS) - 1)

    def step(self, at: int) -> int:
        return int(self.keys[at]) & ((1 << _STEP_BITS) - 1)

    def attempt(self, at: int) -> int:
        return int(self.keys[at]) >> _STEP_BITS


class Anomaly(Struct, frozen=True):
    """What a detector found. All but `every` are places in the series."""

    kind: str
    first: int
    last: int
    usual: Ints  # steps to compare with
    changed: Ints
    count: int | None = None  # of spikes, each of which may span a few steps
    every: int | None = None
    sampled: int = 0  # how many of the spikes `changed` holds
    by_mean: bool = False  # the steps are of several kinds, so that their median is no usual step

    def centre(self, values: Floats) -> Floats:
        """Returns the usual value of each column."""
        return np.asarray((np.mean if self.by_mean else np.median)(values, axis=0))


def key_of(attempt: int, step: int) -> int:
    return attempt << _STEP_BITS | step


def keys_of(steps: pl.DataFrame) -> Ints:
    return ints(steps, "attempt") << _STEP_BITS | ints(steps, "step")


def series_of(logs: list[MeterLog]) -> Series:
    """Takes each step's slowest rank, holding one rank's steps at a time."""
    keys, ns = np.zeros(0, np.int64), np.zeros(0)
    for log in sorted(logs, key=lambda log: -len(log.steps)):
        steps = timed_steps(log, "attempt", "step", "time_ns")
        own, times = keys_of(steps), ints(steps, "time_ns").astype(float).clip(1)
        if not len(keys):
            keys, first = (own, slice(None)) if _ascends(own) else np.unique(own, True)
            ns = times[first]
        elif np.array_equal(own, keys):
            np.maximum(ns, times, out=ns)
        else:
            rows, found = locate(own, keys)
            ns[found] = np.maximum(ns[found], times[rows[found]])
    return Series(keys, ns)


def locate(keys: Ints, wanted: Ints) -> tuple[Ints, Mask]:
    """The row of each wanted key, and whether it is there."""
    if not len(keys):
        return np.zeros(len(wanted), np.int64), np.zeros(len(wanted), bool)
    order = None if _ascends(keys) else np.argsort(keys, kind="stable")
    rows = np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)
    rows = rows if order is None else order[rows]
    return rows, keys[rows] == wanted


def _ascends(keys: Ints) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def shifts(logs: Floats, cuts: list[int], cycle: int) -> Iterator[Anomaly]:
    edges = [0, *cuts, len(logs)]
    for first, at, stop in zip(edges, edges[1:], edges[2:], strict=False):
        before = np.arange(max(first, at - COMPARED_STEPS), at)
        after = np.arange(at, min(stop, at + COMPARED_STEPS))
        by_mean = cycle > 1 or is_bursty(logs[before], logs[after])
        yield Anomaly("shift", at, stop - 1, before, after, by_mean=by_mean)


def drifts(logs: Floats, cuts: list[int], cycle: int) -> Iterator[Anomaly]:
    """Yields the ramp that best fits each stretch between cuts, if it stands out."""
    for first, stop in pairwise([0, *cuts, len(logs)]):
        if stop - first < _FEWEST_DRIFTING:
            continue
        parts = np.array_split(logs[first:stop], _DRIFT_PARTS)
        levels = np.array([np.median(part[:: len(part) // 1000 + 1]) for part in parts])
        knots = combinations(range(_DRIFT_PARTS + 1), 2)
        scatter, rise, begins, ends = min(_ramp(levels, a, b) for a, b in knots if b - a > 2)
        begins, ends = (first + knot * (stop - first) // _DRIFT_PARTS for knot in (begins, ends))
        lasts = is_lasting(ends - begins, np.exp(levels.mean()), rise)
        if lasts and abs(rise) >= max(LEAST_CHANGE, 2 * Z_THRESHOLD * scatter):
            width = int(np.clip((ends - begins) // 16, FEWEST_POINTS, COMPARED_STEPS))
            before, after = max(begins - width, first), min(ends, stop - width)
            usual, changed = (np.arange(at, at + width) for at in (before, after))
            yield Anomaly("drift", begins, ends - 1, usual, changed, by_mean=cycle > 1)


def _ramp(levels: Floats, begins: int, ends: int) -> tuple[float, float, int, int]:
    shape = ((np.arange(len(levels)) + 0.5 - begins) / (ends - begins)).clip(0, 1)
    shape, levels = shape - shape.mean(), levels - levels.mean()
    rise = shape @ levels / (shape @ shape)
    return float(np.std(levels - rise * shape, ddof=4)), float(rise), begins, ends


def find_spikes(series: Series, logs: Floats, cuts: list[int]) -> Iterator[Anomaly]:
    if len(logs) < _FEWEST_STEPS:
        return
    even = _without_alternation(logs, series.steps)
    usual = baseline(even, cuts)
    is_slow = logs - usual > max(_LEAST_RISE, _NOISES * deviation(even - usual))
    edges = np.flatnonzero(np.diff(is_slow, prepend=False, append=False))
    if not len(edges):
        return
    first, stop, slow = edges[::2], edges[1::2], np.flatnonzero(is_slow)
    extra = series.ns[slow] - np.exp(usual[slow])
    run = np.repeat(np.arange(len(first)), stop - first)
    slowest = slow[np.lexsort((extra, run))[np.cumsum(stop - first) - 1]]
    # These numbers do not start again with an attempt.
    steps = np.cumsum(np.diff(series.steps, prepend=-1).clip(1)) - 1
    extra_ns = np.bincount(run, extra).astype(float)  # of each run of slow steps, which is a spike

    def change(kind: str, members: Ints, every: int | None = None) -> Anomaly:
        # Too few of them would give a poor mean, and too many take long to look up.
        sample = members[np.linspace(0, len(members) - 1, min(len(members), _SAMPLED)).astype(int)]
        changed = np.concatenate([np.arange(first[each], stop[each]) for each in sample])
        reach = max(_SAMPLED // len(sample) // 8, 2)
        near = (first[sample, None] + np.arange(-reach, reach + 1)).clip(0, len(logs) - 1)
        calm = np.unique(near[~is_slow[near]])
        calm = calm if len(calm) else np.flatnonzero(~is_slow)[:_SAMPLED]
        ends = slowest[members[[0, -1]]] if len(members) > 1 else (changed[0], changed[-1])
        since, until = map(int, ends)
        return Anomaly(kind, since, until, calm, changed, len(members), every, len(sample))

    left = np.ones(len(first), bool)
    for _ in range(_MOST_PERIODS):
        if not (found := _periodic(steps[slowest], extra_ns, left, steps)):
            break
        left[found[0]] = False
        yield change("periodic", *found)
    tallest = series.ns[slowest] - np.exp(usual[slowest])
    notable = np.flatnonzero(left & (tallest >= np.minimum(np.exp(usual[slowest]), _LONG_NS)))
    alone = notable[np.argsort(-extra_ns[notable])][:_MOST_ONE_OFFS]
    if len(notable) > _MOST_ONE_OFFS:
        alone = alone[extra_ns[alone] > _TIER * np.median(extra_ns[notable])]
        yield change("irregular", np.setdiff1d(notable, alone))
    yield from (change("one_off", np.array([each])) for each in np.sort(alone))


def _without_alternation(logs: Floats, steps: Ints) -> Floats:
    """Lowers every other step if those are slow, since the median is then no usual step."""
    rises = np.diff(logs)[(np.diff(steps) == 1) & (steps[1:] % 2 == 1)]
    rise = float(np.median(rises)) if len(rises) >= _FEWEST_STEPS else 0
    is_regular = abs(rise) > _LEAST_RISE and np.mean(rises * rise > 0) > _NEARLY_ALL
    return logs - abs(rise) * (steps % 2 == (rise > 0)) if is_regular else logs


def _periodic(steps: Ints, extra_ns: Floats, left: Mask, timed: Ints) -> tuple[Ints, int] | None:
    """The members and the period of the tallest spikes that recur. Noise hides among the lower."""
    heights = extra_ns[left]
    floor = heights.max(initial=0)
    while len(heights) >= 3 and floor >= heights.min():
        tall = np.flatnonzero(left & (extra_ns >= floor / np.sqrt(_TIER)))
        alike = np.flatnonzero(left & (extra_ns >= floor / _TIER))
        floor /= np.sqrt(_TIER)
        if len(tall) < 2 or len(alike) < 3:
            continue
        gaps = np.diff(steps[alike])
        is_even = abs(gaps - np.median(gaps)) <= _JITTER * np.median(gaps)
        jitters = is_even.sum() >= _FEWEST_JITTERED - 1 and is_even.mean() >= _COVERAGE
        for period in _periods(steps[tall], steps[alike]):
            members = _on_the_beat(steps[alike], period, timed)
            if len(members) > jitters * _COVERAGE * len(alike):
                # Lower ones on the same beat belong to it too.
                phase = steps[alike[members[0]]] % period
                on_beat = left & (steps % period == phase)
                typical = np.median(extra_ns[alike[members]])
                is_alike = abs(np.log(extra_ns / typical)) <= np.log(_TIER)
                return np.flatnonzero(on_beat & (is_alike | (extra_ns < typical))), period
        if jitters:  # as something does that runs by the clock
            return alike, round(float(np.median(gaps)))
    return None


def _periods(*series: Ints) -> list[int]:
    """The commonest gaps, to the next spike or past a few."""
    found: set[int] = set()
    for steps in series:
        apart = np.concatenate([steps[skip:] - steps[:-skip] for skip in (1, 2, 3)])
        gaps, counts = np.unique(apart, return_counts=True)
        found.update(gaps[np.argsort(-counts, kind="stable")[:6]].tolist())
    return sorted(found - {0, 1})


def _on_the_beat(steps: Ints, period: int, timed: Ints) -> Ints:
    """Which spikes keep this period. None do if too many are missing, or chance explains them."""
    phases, counts = np.unique(steps % period, return_counts=True)
    members = np.flatnonzero(steps % period == phases[counts.argmax()])
    beats = np.arange(steps[members[0]], steps[members[-1]] + 1, period)
    due = np.count_nonzero(timed[np.searchsorted(timed, beats)] == beats)
    is_burst = beats[-1] - beats[0] < _BURST_SHARE * (timed[-1] - timed[0])
    if len(members) < max(_FEWEST_IN_A_BURST if is_burst else 3, _COVERAGE * due):
        return members[:0]
    # Any two spikes make a period; each further one is a coincidence.
    density = max(len(steps) - len(members), 1) / len(timed) * (due / len(members)) ** 4
    pairs = len(steps) * (len(steps) - 1) / 2
    return members if pairs * min(density, 1) ** (len(members) - 2) < _CHANCE else members[:0]
