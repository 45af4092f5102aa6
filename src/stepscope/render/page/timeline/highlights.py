"""The time that a finding speaks of, and the events that it is about."""

from collections.abc import Collection, Iterable

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Where
from stepscope.analysis.findings.kinds.slow_operator import SlowOperators
from stepscope.analysis.findings.kinds.slowdown import SlowdownEvidence, function_name
from stepscope.analysis.rank.evidence import sync_time, time_by_cause
from stepscope.analysis.rank.remedies import REMEDIES, remedies_of
from stepscope.common.causes import MEASURED
from stepscope.render.page.timeline.events import work_rows
from stepscope.render.page.timeline.stretches import Stretch
from stepscope.trace import vocabulary
from stepscope.trace.columns import ints, named
from stepscope.trace.derived.collectives import communicates_on_device
from stepscope.trace.derived.overheads import ALLOCATING
from stepscope.trace.intervals import Intervals, Ints, Mask
from stepscope.trace.nesting import innermost_of, sum_into

_MOST_FINDINGS = 30  # each has a bit of a JavaScript integer


class Highlight(Struct, frozen=True):
    time: Intervals
    costs: Ints  # for each row of the event table, how much it has to do with that time
    is_work: bool = False  # the time is that of compute work, and tells nothing of the host


def highlights(
    findings: list[Finding], stretch: Stretch, events: pl.DataFrame
) -> dict[int, Highlight]:
    """Returns a highlight for each finding that this stretch is evidence for, by index."""
    if stretch.trace.breakdown.parts is None or not findings:
        return {}
    lost = time_by_cause(stretch.trace)
    lost["compile"] = lost["compiling"] | lost["graph_breaks"]
    found = (_highlight(finding, stretch, events, lost) for finding in findings[:_MOST_FINDINGS])
    return {index: each for index, each in enumerate(found) if each}


def chief_event(finding: Finding, lit: Highlight, events: pl.DataFrame, among: Mask) -> int | None:
    """Returns the row to open: the costliest of those in most of the places that the card names."""
    rows = np.flatnonzero((lit.costs > 0) & among)
    scores, above = np.zeros(len(rows)), ints(events, "above")
    places = [each.places[0] for each in finding.evidence if isinstance(each, Where)]
    for place in places:
        scores += place.ms * (innermost_of(rows, above, _called(events, [place.name])) >= 0)
    if not len(rows) or (places and not scores.any() and not lit.is_work):
        return None  # as for a sampled line, which is no event
    return int(rows[(lit.costs[rows] * (scores == scores.max())).argmax()])


def _highlight(
    finding: Finding, stretch: Stretch, events: pl.DataFrame, lost: dict[str, Intervals]
) -> Highlight | None:
    trace, kind = stretch.trace, finding.kind
    if finding.metered and not finding.names:  # no trace shows it
        return None
    if kind == "straggler":
        return _lateness(finding, stretch, events, lost)
    if stretch.rank not in finding.ranks:
        return None
    if isinstance(finding.details, SlowdownEvidence):
        return _slowdown(finding.details, stretch, events, lost)
    if kind == "sync":
        time, calls, costs = sync_time(trace, lost)
        return Highlight(time, sum_into(calls, costs, len(events)))
    if kind == "communication":  # waiting for a late rank is the straggler's doing
        return _within(lost[kind] - _waits(events), events, _is(events, pl.col("kind") == kind))
    if isinstance(finding.details, SlowOperators):
        return _work(stretch, events, _of_operators(finding.details, stretch, events))
    if kind in REMEDIES:
        remedy = remedies_of(trace).get(kind)
        return _work(stretch, events, remedy.chosen) if remedy else None
    cause = (finding.cause or "") if kind == "uneven_steps" else kind
    if cause not in lost:
        return None
    about = _of_cause(cause, events)
    clauses = [each for each in finding.evidence if isinstance(each, Where)]
    if cause == "input":  # the loader's range holds the function that is slow
        about = about | _called(events, _names(each for each in clauses if each.level == "line"))
    if not about.any():
        about = _called(events, _names(clauses) or finding.names)
    if not about.any():  # with no operators recorded, the launches that end the gaps
        about = _is(events, pl.col("kind") == "api")
    return _within(lost[cause], events, about)


def _slowdown(
    slowdown: SlowdownEvidence, stretch: Stretch, events: pl.DataFrame, lost: dict[str, Intervals]
) -> Highlight | None:
    """Marks the part that grew, in the places that were named, in steps of the slow pace."""
    if (stretch.steps["step"] < slowdown.from_step).any():
        return None
    names = events["name"].unique().drop_nulls()
    places = [name for name in names if function_name(name) in slowdown.places]
    about = _called(events, places)
    if slowdown.part == "compute":
        return _work(stretch, events, _launched_by(about | (not places), stretch, events))
    if (time := lost.get("host" if slowdown.part == "step" else slowdown.part)) is None:
        return None
    if not places:
        return _within(time, events, _of_cause(slowdown.part, events))
    return _within(time & Intervals.of_rows(events, about), events, about)


def _of_cause(cause: str, events: pl.DataFrame) -> Mask:
    if cause in ("gc", "allocator"):
        return named(events, vocabulary.GC if cause == "gc" else ALLOCATING)
    return _is(events, pl.col("kind") == cause)


def _names(clauses: Iterable[Where]) -> list[str]:
    return [place.name for clause in clauses for place in clause.places]


def _called(events: pl.DataFrame, names: Collection[str]) -> Mask:
    return _is(events, pl.col("name").is_in(pl.Series(list(names), dtype=pl.Categorical).implode()))


def _is(events: pl.DataFrame, condition: pl.Expr) -> Mask:
    return events.select(condition.fill_null(False)).to_series().to_numpy()


def _within(time: Intervals, events: pl.DataFrame, about: Mask) -> Highlight:
    """Marks the events in this time. Where they nest, the time goes to the innermost."""
    rows, above = np.flatnonzero(about), ints(events, "above")
    within = time.time_within(ints(events, "start")[rows], ints(events, "end")[rows])
    costs = -sum_into(innermost_of(above[rows], above, about), within, len(events))
    costs[rows] += within
    return Highlight(time, costs.clip(0, out=costs))


def _waits(events: pl.DataFrame) -> Intervals:
    return Intervals.of(ints(events, "start"), ints(events, "start") + ints(events, "wait", 0))


def _lateness(
    finding: Finding, stretch: Stretch, events: pl.DataFrame, lost: dict[str, Intervals]
) -> Highlight:
    """Marks a late rank's time after most ranks arrived, and the others' wait for it."""
    starts, parts = ints(events, "start"), stretch.trace.breakdown.parts
    assert parts is not None
    if stretch.rank in finding.ranks:
        late = ints(events, "late", 0).clip(0)
        time = Intervals.of(starts - late, starts)
        late = late * (ints(events, "awaited") - 1 == stretch.rank)  # elsewhere it waited too
        if (cause := finding.cause or "") in MEASURED:  # which tells more than what came late
            late = late // 2 + _within(lost[cause], events, _of_cause(cause, events)).costs
        return Highlight(time, late)
    awaits = _is(events, (pl.col("awaited") - 1).is_in(finding.ranks))
    on_host = len(stretch.trace.device) and not communicates_on_device(stretch.trace)
    exposed = parts["host" if on_host else "communication"]
    return _within(_waits(events.filter(awaits)) & exposed, events, awaits)


def _work(stretch: Stretch, events: pl.DataFrame, chosen: Mask) -> Highlight:
    """`chosen` has an entry for each piece of the trace's compute work."""
    rows, costs = work_rows(stretch.trace)[chosen], np.zeros(len(events), np.int64)
    costs[rows] = stretch.trace.compute.ns[chosen]
    return Highlight(Intervals.of_rows(events, costs > 0), costs, is_work=True)


def _of_operators(slow: SlowOperators, stretch: Stretch, events: pl.DataFrame) -> Mask:
    """The work of these operators, where they are called with these shapes."""
    called = np.zeros(len(events), bool)
    for operator in slow.operators:
        condition = pl.col("name") == operator.name
        for shape in (operator.shapes or "").split():
            sizes = f"[{shape.replace('×', ',')}]"
            condition &= pl.col("shapes").cast(pl.String).str.contains(sizes, literal=True)
        called |= _is(events, condition)
    return _launched_by(called, stretch, events)


def _launched_by(callers: Mask, stretch: Stretch, events: pl.DataFrame) -> Mask:
    return innermost_of(work_rows(stretch.trace), ints(events, "above"), callers) >= 0
