"""How two runs differ: in step time against their noise, in its parts, and in memory."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import polars as pl
from msgspec import Struct
from msgspec.structs import asdict, replace

from stepscope.analysis.graph import Floats
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.memory import described
from stepscope.analysis.measure.meter import timed_steps
from stepscope.analysis.model.statistics import Times
from stepscope.analysis.rank.memory.usage import MemoryUsage
from stepscope.common.causes import PARTS
from stepscope.common.text import format_bytes
from stepscope.trace.columns import ints
from stepscope.trace.meter_schema import MeterLog

CONFIDENCE = 0.95
_BATCHES = 10


class TimeChange(Struct, kw_only=True):
    """The change in the mean step time. Positive is slower."""

    ms: float
    share: float
    margin_ms: float | None
    margin_share: float | None
    confidence: float
    beyond_noise: bool | None
    noise_unknown: str | None


class Gate(Struct):
    fail_above_percent: float
    outcome: str  # "passed", "failed" or "undecided"
    reason: str


class TimeDifference(Struct):
    before_ms: float
    after_ms: float
    change_ms: float


class BreakdownChange(TimeDifference, rename={"basis": "from"}):
    basis: str
    parts: dict[str, TimeDifference]


@dataclass(frozen=True)
class Timing:
    """A run's steps by one way of measuring. Those of long logs fit in memory only rank by rank."""

    basis: str  # "meter", "trace", or "capture" for a trace with no step markers
    ranks: list[int]
    steps_of: Callable[[int], pl.DataFrame]  # step, time and the known parts, in order of time
    devices: list[str]

    @cached_property
    def times(self) -> Times:
        return Times.of(pl.concat(self.steps_of(rank)["time"] for rank in self.ranks))

    @property
    def mean_ms(self) -> float:
        return self.times.mean or 0.0

    @cached_property
    def samples_ms(self) -> Floats:
        """One value a step: the ranks of a job wait for each other, so they are no samples."""
        sums = reduce(_added, (_by_step(self.steps_of(rank)) for rank in self.ranks))
        return (sums["time"] / sums["ranks"] / 1e6).to_numpy()

    def means_ms(self, parts: Iterable[str]) -> dict[str, float] | None:
        """Returns the mean of `time` and of each part, over the steps in which all are known."""
        known = (self.steps_of(rank).select("time", *parts).drop_nulls() for rank in self.ranks)
        sums = pl.concat(each.cast(pl.Float64).select(pl.all().sum(), pl.len()) for each in known)
        totals = sums.sum().row(0, named=True)
        count = totals.pop("len")
        return {name: total / count / 1e6 for name, total in totals.items()} if count else None


def _by_step(steps: pl.DataFrame) -> pl.DataFrame:
    """A resumed run and a second capture may repeat numbers."""
    if np.all(np.diff(ints(steps, "step")) > 0):
        return steps.select("step", "time", repeat=pl.lit(0, pl.Int64), ranks=1)
    repeat = pl.int_range(pl.len()).over("step")
    return steps.select("step", "time", repeat=repeat, ranks=1).sort("repeat", "step")


def _added(sums: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    keys, summed = ["repeat", "step"], ["time", "ranks"]
    if sums[keys].equals(more[keys]):  # as nearly always, and far quicker
        return sums.with_columns(sums[name] + more[name] for name in summed)
    both = pl.concat([sums, more])
    return both.group_by(keys).agg(pl.col(summed).sum()).sort(keys).select(both.columns)


def traced(job: Job) -> Timing | None:
    if job.steps.is_empty():
        return None
    devices = sorted({r.identity.device for r in job.timed_ranks if r.identity.device})
    counted = {rank.number: rank.counted for rank in job.timed_ranks}
    basis = "trace" if job.timed_ranks[0].marker else "capture"
    return Timing(basis, list(counted), counted.__getitem__, devices)


def metered(logs: list[MeterLog]) -> Timing | None:
    by_rank: dict[int, list[MeterLog]] = {}
    for log in (log for log in logs if log.steps["excluded"].null_count()):
        by_rank.setdefault(log.rank, []).append(log)

    def steps_of(rank: int) -> pl.DataFrame:
        timed = pl.concat(timed_steps(log, "step", "time_ns", "input_ns") for log in by_rank[rank])
        return timed.select("step", time="time_ns", input="input_ns")

    devices = sorted({log.device for log in logs if log.device})
    return Timing("meter", list(by_rank), steps_of, devices) if by_rank else None


def time_change(before: Timing, after: Timing, work: float = 1) -> TimeChange:
    """A step after does `work` times as much, and counts with its time for the work before."""
    change, base = after.mean_ms / work - before.mean_ms, before.mean_ms
    samples = {"before": before.samples_ms, "after": after.samples_ms / work}
    margin = noise_margin(*samples.values())
    single = [side for side, times in samples.items() if len(times) < 2]
    who = "each run has" if len(single) == 2 else f"the run {''.join(single)} has"
    return TimeChange(
        ms=change,
        share=change / base,
        margin_ms=margin,
        margin_share=None if margin is None else margin / base,
        confidence=CONFIDENCE,
        beyond_noise=None if margin is None else abs(change) > margin,
        noise_unknown=f"{who} only one timed step" if single else None,
    )


def gate(change: TimeChange, limit_percent: float, per: str = "") -> Gate:
    """`per` says for what work the times are, if not for a step."""
    slower, limit = f"{change.share:.1%} slower{per}", f"the limit of {limit_percent:g}%"
    if round(100 * change.share, 9) <= limit_percent:  # exactly at the limit is not above it
        outcome, why = "passed", f"the change of {change.share:+.1%}{per} is not above {limit}"
    elif change.beyond_noise:
        outcome, why = "failed", f"{slower}, which is above {limit} and beyond the noise"
    else:
        doubt = change.noise_unknown or f"that is within the noise of ±{change.margin_share:.1%}"
        outcome, why = "undecided", f"{slower}, above {limit}, but {doubt}; measure more steps"
    return Gate(limit_percent, outcome, why)


def breakdown_change(before: Timing, after: Timing) -> BreakdownChange | None:
    """The parts sum to this entry's own change. A meter tells only input from the rest."""
    are_traced = "meter" not in (before.basis, after.basis)
    names = PARTS if are_traced else ("input",)
    old, new = before.means_ms(names), after.means_ms(names)
    if old is None or new is None:
        return None
    for means in (old, new):
        means["rest"] = means["time"] - means["input"]

    def row(column: str) -> TimeDifference:
        return TimeDifference(old[column], new[column], new[column] - old[column])

    parts = PARTS if are_traced else ("input", "rest")
    basis = "trace" if are_traced else "meter"
    return BreakdownChange(**asdict(row("time")), basis=basis, parts={p: row(p) for p in parts})


def noise_margin(before: Floats, after: Floats) -> float | None:
    """Half the interval's width, from each side's step times in order; None from a single step.

    It is Welch's interval on batch means.
    """
    if min(len(before), len(after)) < 2:
        return None
    sides = [_batch_means(before), _batch_means(after)]
    variances = np.array([side.var(ddof=1) / len(side) for side in sides])
    if not variances.any():
        return 0.0
    shares = variances / variances.sum()
    freedom = 1 / sum(s**2 / (len(side) - 1) for s, side in zip(shares, sides, strict=True))
    return critical_t(freedom) * float(np.sqrt(variances.sum()))


def critical_t(freedom: float) -> float:
    """Student's two-sided critical value, which spares a dependency on SciPy.

    With t = sqrt(freedom) * tan(angle), the density is proportional to cos(angle)^(freedom - 1).
    """
    angles = np.linspace(0, np.pi / 2, 20_001)
    mass = np.r_[0, np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))]
    return float(np.sqrt(freedom) * np.tan(np.interp(CONFIDENCE * mass[-1], mass, angles)))


def _batch_means(times: Floats) -> Floats:
    """Neighbouring steps are alike, so a long run holds fewer independent samples than steps."""
    if len(times) < 2 * _BATCHES:
        return times
    return np.array([batch.mean() for batch in np.array_split(times, _BATCHES)])


_MOST_PLACES = 20
_MAIN_SHARE = 0.5
_SLIGHT_SHARE = 0.01


class BytesChange(Struct):
    name: str
    before_bytes: int
    after_bytes: int
    change_bytes: int


class MemoryChange(Struct, kw_only=True):
    verdict: str
    before_bytes: int
    after_bytes: int
    change_bytes: int
    is_lower_bound: bool
    kinds: list[BytesChange]  # the largest change first
    places: list[BytesChange]


def memory_change(before: Job, after: Job) -> MemoryChange | str:
    """Returns how the peak changed, or why that is not known."""
    old, new = described(before), described(after)
    if not old or not new:
        return "a run has no snapshot and no memory events"
    if (old.on_device, old.is_lower_bound) != (new.on_device, new.is_lower_bound):
        return "the runs' memory was recorded in ways that do not compare"
    was, now = old.peak.allocated, new.peak.allocated
    kinds = _changes(_kinds(old, new), _kinds(new, old))
    places = _changes(_places(old), _places(new))
    subject = "Memory in use" if old.is_lower_bound and old.state else "The peak of memory"
    verdict = f"{subject} is unchanged, at {format_bytes(now)}."
    if change := now - was:
        verdict = (
            f"{subject} {'rose' if change > 0 else 'fell'} by {format_bytes(abs(change))}, "
            f"from {format_bytes(was)} to {format_bytes(now)}."
        )
        named = [row for row in places[:1] + kinds[:1] if not row.name.startswith(("(", "unknown"))]
        if main := [row.name for row in named if row.change_bytes / change > _MAIN_SHARE]:
            verdict += f" Most of that is in {main[0]}."
    if failed := [label for label, side in (("before", old), ("after", new)) if side.failure]:
        verdict += f" Memory ran out {' and '.join(failed)}."
    return MemoryChange(
        verdict=verdict,
        before_bytes=was,
        after_bytes=now,
        change_bytes=change,
        is_lower_bound=old.is_lower_bound,
        kinds=kinds,
        places=places[:_MOST_PLACES],
    )


def _kinds(usage: MemoryUsage, other: MemoryUsage) -> Counter[str]:
    """A kind that the other run may have without knowing it counts as unknown in both."""
    is_vague = other.peak.kinds.get("unknown", 0) > _SLIGHT_SHARE * other.peak.allocated
    totals: Counter[str] = Counter()
    for kind, size in usage.peak.kinds.items():
        totals["unknown" if is_vague and kind not in other.peak.kinds else kind] += size
    return totals


def _places(usage: MemoryUsage) -> Counter[str]:
    totals: Counter[str] = Counter()
    for owner in usage.peak.owners:
        # Whether a snapshot names operators depends on how it was recorded.
        by_line = usage.recorded_in == "snapshot" and (owner.line or owner.backward)
        totals[(replace(owner, operator=None) if by_line else owner).place] += owner.bytes or 0
    return totals


def _changes(old: Counter[str], new: Counter[str]) -> list[BytesChange]:
    rows = [BytesChange(name, old[name], new[name], new[name] - old[name]) for name in old | new]
    return sorted(rows, key=lambda row: (-abs(row.change_bytes), row.name))
