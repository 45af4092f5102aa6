"""The report's `history`: each way in which a run's steps changed, in figures and in words."""

import numpy as np
from msgspec import Struct

from stepscope.analysis.measure.anomalies import (
    Anomaly,
    Series,
    drifts,
    find_spikes,
    key_of,
    locate,
    series_of,
    shifts,
)
from stepscope.analysis.measure.change_causes import ChangeCause, Recompile, blame, recompiles
from stepscope.common.records.log_events import LoaderStart, SavedInBackground
from stepscope.common.shifts import LEAST_CHANGE, cycle_length, find_cuts, without_cycle
from stepscope.common.text import format_ms, format_ranks
from stepscope.trace.intervals import Intervals, Mask
from stepscope.trace.meter_schema import MeterLog

SAVING, NEW_EPOCH = "while a checkpoint is written in the background", "as an epoch starts"

_MOST_SHIFTS = 12  # the latest
_ALL = 0.9
_MOSTLY = 0.7
_PLACES = {
    "compute": "compute",
    "copy": "copies",
    "host": "on the host",
    "input": "input",
    "gc": "garbage collection",
    "compile": "compiling",
    "communication": "communication",
    "step": "in the step itself",
}


class Coincidence(Struct, frozen=True):
    when: str
    steps: Mask  # of the series
    cost_ms: float  # what those steps add to the mean step


def coincidences(logs: list[MeterLog], series: Series) -> list[Coincidence]:
    """Returns those that hold for some of the steps, but not for nearly all."""
    spans: dict[str, list[tuple[int, int]]] = {SAVING: [], NEW_EPOCH: []}
    for attempt in (each for log in logs for each in log.attempts):
        first = key_of(attempt.index, 0)
        for saved in attempt.events_of(SavedInBackground):
            since, until = saved.details.first_step or 0, saved.step or 0
            spans[SAVING].append((first + since, first + until + 1))
        steps = (start.step for start in attempt.events_of(LoaderStart) if start.step)
        spans[NEW_EPOCH] += [(first + step, first + step + 2) for step in steps]
    found = []
    for when, own in spans.items():
        inside = Intervals.of(*zip(*own, strict=True)).holds(series.keys)
        if inside.any() and inside.mean() < _ALL:
            extra = series.ns[inside].sum() - inside.sum() * np.median(series.ns[~inside])
            found.append(Coincidence(when, inside, float(extra) / len(inside) / 1e6))
    return found


class Pattern(Struct, kw_only=True):
    kind: str  # "shift", "drift", "periodic", "one_off" or "irregular"
    attempt: int
    from_step: int
    to_step: int
    ongoing: bool  # of a shift or a drift: the run is still at least halfway to the new pace
    every: int | None
    count: int | None  # of spikes
    before_ms: float  # a usual step
    after_ms: float
    cost_ms: float  # what it adds to the mean step of the whole run
    part: str
    part_share: float
    region: str | None
    ranks: list[int]
    summary: str = ""  # what happened, with no full stop
    cause: str = ""
    coincides: str | None = None  # what else the job does in most of those steps

    @property
    def message(self) -> str:
        return f"{self.summary}; {self.cause}."

    @property
    def is_slowdown(self) -> bool:
        return self.ongoing and self.after_ms > self.before_ms


class StepHistory(Struct, frozen=True):
    series: Series
    patterns: list[Pattern]  # in order of their first steps
    recompiles: list[Recompile]
    cuts: list[int]  # the places in the series at which a new pace begins
    coincidences: list[Coincidence]

    @property
    def late_recompiles(self) -> list[Recompile]:
        """The recompiles from the first timed step on. Earlier ones are start-up."""
        keys = self.series.keys
        firsts = {e.attempt: np.searchsorted(keys, key_of(e.attempt, 0)) for e in self.recompiles}
        return [
            each
            for each in self.recompiles
            if firsts[each.attempt] < len(keys)
            and key_of(each.attempt, each.step or 0) >= keys[firsts[each.attempt]]
        ]

    @property
    def recompiling_ms(self) -> float:
        """What they add to the mean timed step. One within a pause leaves its step as it was."""
        keys = np.array([key_of(each.attempt, each.step or 0) for each in self.recompiles], int)
        rows, found = locate(self.series.keys, keys)
        if not found.any():
            return 0
        costs, ms = np.array([each.cost_ms for each in self.recompiles]), self.series.ns / 1e6
        by_step = np.bincount(rows[found], costs[found], len(ms))
        return float(np.minimum(by_step, ms - np.quantile(ms, 0.1)).clip(0).mean())


def read_history(logs: list[MeterLog]) -> StepHistory:
    series = series_of(logs)
    logarithms = np.log(series.ns)
    cycle = cycle_length(logarithms)
    even = without_cycle(logarithms, cycle)
    cuts = find_cuts(even)
    changes = [
        *list(shifts(even, cuts, cycle))[-_MOST_SHIFTS:],
        *drifts(even, cuts, cycle),
        *find_spikes(series, logarithms, cuts),
    ]
    changes.sort(key=lambda change: change.first)
    patterns, beside = [], coincidences(logs, series)
    for change, blamed in zip(changes, blame(logs, series, changes), strict=True):
        patterns.append(pattern := _pattern(series, change, blamed, cuts, len(logs)))
        for each in beside:
            if each.steps[change.changed].mean() >= _MOSTLY > each.steps[change.usual].mean():
                pattern.coincides, pattern.cause = each.when, f"{pattern.cause}, {each.when}"
    return StepHistory(series, patterns, recompiles(logs), cuts, beside)


def _pattern(
    series: Series, change: Anomaly, blamed: ChangeCause, cuts: list[int], ranks: int
) -> Pattern:
    steps, rise = len(series.ns), blamed.after_ms - blamed.before_ms
    ongoing, last, weight = False, change.last, float(change.count or 0)
    if change.count is None:
        last, ongoing = _lasted(series, change, cuts)
        ramp = change.last - change.first if change.kind == "drift" else 0
        weight = last + 1 - change.first - ramp / 2
    pattern = Pattern(
        kind=change.kind,
        attempt=series.attempt(change.first),
        from_step=series.step(change.first),
        to_step=series.step(change.last if change.kind == "drift" else last),
        ongoing=ongoing,
        every=change.every,
        count=change.count,
        before_ms=blamed.before_ms,
        after_ms=blamed.after_ms,
        cost_ms=float(rise * weight * blamed.reach / steps),
        part=blamed.part,
        part_share=blamed.share,
        region=blamed.region,
        ranks=blamed.ranks,
    )
    restarted = change.first > 0 and series.attempt(change.first - 1) != pattern.attempt
    pattern.summary = _summary(pattern, restarted)
    pattern.cause = cause_words(blamed.part, blamed.share, blamed.ranks, ranks, blamed.region)
    if blamed.work:
        pattern.cause = f"a step then has {blamed.work[1]:,.2f} times as many {blamed.work[0]}"
    return pattern


def _lasted(series: Series, change: Anomaly, cuts: list[int]) -> tuple[int, bool]:
    """The last place that is nearer the new pace, and whether the run is still off its old one."""
    before, after = (float(change.centre(series.ns[at])) for at in (change.usual, change.changed))
    later = [cut for cut in cuts if cut > change.last]
    for cut, stop in zip(later, [*later[1:], len(series.ns)], strict=False):
        level = change.centre(series.ns[cut : min(stop, cut + len(change.changed))])
        if (level - (before + after) / 2) * (after - before) < 0:
            return cut - 1, False
    # The end of a quick spell is no slowdown.
    earlier = series.ns[: max(change.first, change.usual[-1] + 1)]
    usual = change.centre(earlier[:: len(earlier) // 10_000 + 1])
    is_new = np.log(after / usual) * np.sign(after - before) >= LEAST_CHANGE / 2
    return len(series.ns) - 1, bool(is_new)


def _summary(pattern: Pattern, restarted: bool) -> str:
    first, last = f"{pattern.from_step:,}", f"{pattern.to_step:,}"
    before, after = format_ms(pattern.before_ms), format_ms(pattern.after_ms)
    extra = format_ms(pattern.after_ms - pattern.before_ms)
    way = "up" if pattern.after_ms > pattern.before_ms else "down"
    match pattern.kind:
        case "shift" if pattern.ongoing:
            since = "the restart at step" if restarted else "step"
            return f"Since {since} {first} a step takes {after}, {way} from {before}"
        case "shift":
            return f"In steps {first} to {last} a step took {after}, {way} from {before}"
        case "drift":
            return f"From step {first} to {last} a step drifted {way} from {before} to {after}"
        case "periodic":
            times = f"{pattern.count:,} times from step {first}"
            return f"Every {pattern.every:,} steps one takes {extra} more ({times})"
        case "irregular":
            steps = f"{pattern.count:,} steps between {first} and {last}"
            return f"At no fixed interval, {steps} took {extra} more on average"
    steps = f"Step {first}" if first == last else f"Steps {first} to {last}"
    return f"{steps} took {extra} more than usual"


def cause_words(
    part: str, share: float, ranks: list[int], of_ranks: int, region: str | None
) -> str:
    amount = "all" if share >= _ALL else f"{share:.0%}"
    where = f" on {'ranks' if ranks[1:] else 'rank'} {format_ranks(ranks)}"
    if len(ranks) in (0, of_ranks):
        where = " on every rank" if of_ranks > 1 else ""
    if region and part in ("step", "host"):
        return f"{amount} of it is in the region {region}{where}"
    inside = f", in the region {region}" if region else ""
    return f"{amount} of it is {_PLACES.get(part, part)}{where}{inside}"
