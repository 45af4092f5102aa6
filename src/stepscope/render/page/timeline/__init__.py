"""The timeline: a track of events for each stretch of a rank's steps, and a view of each step."""

from collections.abc import Collection, Mapping

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.documents.conclusions import culprits
from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds.uneven_steps import SlowSteps
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.model.ranks import stack
from stepscope.analysis.model.statistics import UNEVEN_SHARE
from stepscope.analysis.replay.critical_path import SCHEMA
from stepscope.common.text import printable
from stepscope.render.page.timeline.events import arrivals, event_table
from stepscope.render.page.timeline.highlights import Highlight, chief_event, highlights
from stepscope.render.page.timeline.stretches import Stretch, fetch_stretches
from stepscope.render.page.timeline.texts import Texts
from stepscope.render.page.timeline.tracks import Track, track
from stepscope.trace.columns import ints
from stepscope.trace.intervals import Intervals


class RankStep(Struct):
    """One rank's step, on its track's clock."""

    track: int
    start: int
    end: int
    zero: int  # when the first of the ranks began the step


class View(Struct):
    key: str
    step: int
    label: str  # "typical", "slowest", "not counted" or ""
    time_ms: float
    spans: list[RankStep]


class Evidence(Struct):
    """Where a finding shows best: the times that hold all of it, and its costliest event."""

    view: str
    rank: int
    start: int
    end: int
    event: int | None
    shades: str  # "all" lanes; only the streams, for "work"; or "" where the step is the evidence


class Shown(Struct):
    """A finding, as the timeline speaks of it."""

    title: str
    message: str
    evidence: Evidence | None


class Gap(Struct):
    """The typical step's longest stretch of one part other than compute."""

    part: str
    rank: int
    start: int
    end: int
    after_ms: float  # the start of the step


class Timeline(Struct):
    tracks: list[Track]
    views: list[View]
    typical: View
    findings: list[Shown]
    noun: str  # for a step
    gap: Gap | None
    rank_count: int  # of the job
    is_xla: bool


class _Drawn(Struct, frozen=True):
    stretch: Stretch
    track: Track
    highlights: Mapping[int, Highlight]
    events: pl.DataFrame  # with each one's `number` in the track, or -1


def timeline(
    run: LoadedJob, keys: Collection[str], findings: list[Finding], texts: Texts, room: float
) -> Timeline | None:
    """`keys` are those of the steps to draw; `room` is this timeline's share of the budgets."""
    job, stretches = run.job, fetch_stretches(run, keys)
    if not stretches:
        return None
    views = _views(run, stretches)
    featured = [view.key for view in views if view.label in ("typical", "slowest")]
    replay, matched = run.quick_replay, arrivals(job, [each.rank for each in stretches])
    path = run.critical_path if replay else pl.DataFrame(schema=SCHEMA)
    texts.add_kernels(stack(each.trace.device for each in stretches)["name"].unique().drop_nulls())
    sizes = np.array([len(each.trace.host) + len(each.trace.device) + 1 for each in stretches])
    shares = (sizes / sizes.sum() + 1 / len(sizes)) / 2 * room
    drawn = []
    for stretch, share in zip(stretches, shares.tolist(), strict=True):
        events = event_table(job, stretch, matched)
        lit = highlights(findings, stretch, events)
        replayed = run.sample.get(stretch.rank)
        on_its_clock = replayed is not None and replayed.identity == stretch.trace.identity
        own_path = path.filter(pl.lit(on_its_clock), rank=stretch.rank)
        made, numbers = track(stretch, events, lit, own_path, featured, texts, share)
        kept = events.select("name", "start", "end", "above", number=numbers)
        drawn.append(_Drawn(stretch, made, lit, kept))
    typical = next(view for view in views if view.label == "typical")
    return Timeline(
        tracks=[each.track for each in drawn],
        views=views,
        typical=typical,
        findings=[
            Shown(title(index, each), printable(each.message), _evidence(index, each, views, drawn))
            for index, each in enumerate(findings)
        ],
        noun="call" if job.function else "step",
        gap=_longest_gap(stretches, typical, culprits(job, findings)),
        rank_count=len(job.timed_ranks),
        is_xla=job.setup.xla,
    )


def title(index: int, finding: Finding) -> str:
    kind = "garbage collection" if finding.kind == "gc" else finding.kind.replace("_", " ")
    return f"{index + 1}. {kind.capitalize()}"


def _views(run: LoadedJob, stretches: list[Stretch]) -> list[View]:
    steps = stack(each.steps.with_columns(track=at) for at, each in enumerate(stretches))
    views = [
        View(
            key=rows["key"][0],
            step=rows["number"][0],
            label=("not counted" if rows["excluded"].all() else ""),
            time_ms=float(np.mean(ints(rows, "time"))) / 1e6,
            spans=_spans(run.job, rows, stretches),
        )
        for rows in steps.sort("repeat", "number", "track").partition_by("key")
    ]
    counted = [view for view in views if not view.label] or views
    median_ms = float(np.median(ints(run.job.steps, "time"))) / 1e6
    # Only the replayed steps have a critical path.
    replayed = {step for trace in run.sample.values() for step in trace.steps.table["step"]}
    typical = min(counted, key=lambda v: (v.step not in replayed, abs(v.time_ms - median_ms)))
    slowest = max(counted, key=lambda view: view.time_ms)
    slowest.label = "slowest" if slowest.time_ms > (1 + UNEVEN_SHARE) * typical.time_ms else ""
    typical.label = "typical"
    return views


def _spans(job: Job, steps: pl.DataFrame, stretches: list[Stretch]) -> list[RankStep]:
    """Ranks that share collectives are on one clock; any other begins at 0."""
    rows, offsets = steps.select("track", "start", "end").rows(), job.matching.offsets
    begins = {
        at: start + stretches[at].trace.identity.origin_ns + offsets[stretches[at].rank]
        for at, start, _ in rows
        if stretches[at].rank in offsets
    }
    delays = {at: begin - min(begins.values()) for at, begin in begins.items()}
    if max(delays.values(), default=0) > max(end - start for _, start, end in rows):
        delays = {}  # these steps have one number, but did not run together
    return [
        RankStep(
            at, *(time - stretches[at].origin for time in (start, end, start - delays.get(at, 0)))
        )
        for at, start, end in rows
    ]


def _time_of(span: RankStep, stretch: Stretch) -> Intervals:
    return Intervals.of([span.start + stretch.origin], [span.end + stretch.origin])


def _evidence(
    index: int, finding: Finding, views: list[View], drawn: list[_Drawn]
) -> Evidence | None:
    """Finds where a finding shows: in the typical step, unless that has far less of it."""
    counted = [view for view in views if view.label != "not counted"]
    if isinstance(finding.details, SlowSteps):
        counted = [view for view in counted if view.step in finding.details.steps]

    def amount(span: RankStep) -> int:
        own = drawn[span.track]
        if own.stretch.rank not in finding.ranks or index not in own.highlights:
            return 0
        ends = np.array([span.start, span.end]) + own.stretch.origin
        return int(np.diff(own.highlights[index].time.time_before(ends))[0])

    best = [(view, max(view.spans, key=amount)) for view in counted]
    amounts = [amount(span) for _, span in best]
    if not any(amounts):
        if not (best and isinstance(finding.details, SlowSteps)):
            return None
        view, span = max(best, key=lambda pair: pair[0].time_ms)
        return Evidence(view.key, drawn[span.track].stretch.rank, span.start, span.end, None, "")
    enough = sum(amounts) / len(amounts) / 2
    suits = [
        (v.label == "typical" and ns >= enough, ns)
        for (v, _), ns in zip(best, amounts, strict=True)
    ]
    view, span = best[suits.index(max(suits))]
    own = drawn[span.track]
    step, origin = _time_of(span, own.stretch), own.stretch.origin
    time = own.highlights[index].time & step
    starts, ends, numbers = (ints(own.events, column) for column in ("start", "end", "number"))
    is_shown = (ends >= span.start + origin) & (starts < span.end + origin) & (numbers >= 0)
    row = chief_event(finding, own.highlights[index], own.events, is_shown)
    event = None if row is None else int(numbers[row])
    start, end = int(time.starts[0]) - origin, int(time.ends[-1]) - origin
    is_work = own.highlights[index].is_work and len(own.stretch.trace.device)
    return Evidence(view.key, own.stretch.rank, start, end, event, "work" if is_work else "all")


def _longest_gap(stretches: list[Stretch], view: View, blamed: set[int]) -> Gap | None:
    """Looks on the ranks that the findings blame, since the others' gaps are waits for those."""
    gaps = []
    for span in [s for s in view.spans if stretches[s.track].rank in blamed] or view.spans:
        stretch = stretches[span.track]
        for part, whole in (stretch.trace.breakdown.parts or {}).items():
            if part != "compute" and (time := whole & _time_of(span, stretch)).total:
                at = np.argmax(time.ends - time.starts)
                start, end = (int(edges[at]) - stretch.origin for edges in (time.starts, time.ends))
                gaps.append(Gap(part, stretch.rank, start, end, (start - span.zero) / 1e6))
    return max(gaps, key=lambda gap: gap.end - gap.start, default=None)
