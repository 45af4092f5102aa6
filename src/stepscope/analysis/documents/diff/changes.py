"""How two runs differ: in step time against their noise, in its parts, and in memory."""

from collections import Counter

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from stepscope.analysis.documents.diff.sides import Timing
from stepscope.analysis.graph import Floats
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.memory import described
from stepscope.analysis.rank.memory.usage import MemoryUsage
from stepscope.common.causes import PARTS
from stepscope.common.text import format_bytes

CONFIDENCE = 0.95
_BATCHES = 10

_MOST_PLACES = 20
_MAIN_SHARE = 0.5
_SLIGHT_SHARE = 0.01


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
