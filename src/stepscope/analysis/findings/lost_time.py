"""What the findings about time without compute share: a cause's cost in traces and in logs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.findings.finding import LEVELS, Finding, Place, Where, times, where
from stepscope.analysis.job.job import Job
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.replay.changes import Change
from stepscope.common.causes import CAUSES, WORTHWHILE_SHARE
from stepscope.common.text import format_ms, plural

_OTHERS_WAIT = "this fix alone gains little, as other ranks lose that time to another cause"


class LostTime(Struct):
    lost_ms: float
    count: float
    operator: list[Place]
    range: list[Place]
    line: list[Place]
    work: list[Place]


class MeteredLoss(Struct):
    lost_ms: float


@dataclass(frozen=True)
class Loss:
    """One cause on the ranks where it matters. Times and counts are per step."""

    job: Job
    cause: str
    ranks: list[int]
    steps: int  # counted ones, over these ranks
    ms: float
    count: float
    step_ms: float
    places: dict[str, list[Place]]  # by level, the largest first
    causes: pl.DataFrame

    @property
    def amount(self) -> str:
        return traced_amount(self.job, self.ms, self.step_ms)

    def top(self, level: str) -> str:
        return self.places[level][0].name if self.places[level] else ""

    def where(self, *levels: str) -> list[Where]:
        return where(self.places, levels, self.ms)

    def times(self, count: float, noun: str, nouns: str = "") -> str:
        return times(count, noun, self.job.per_step, nouns)

    def part(self, level: str, name: str = "", cause: str = "") -> tuple[float, float]:
        """Returns the time and the count of one level of evidence, by default of this cause."""
        rows = self.causes.filter(cause=cause or self.cause, level=level)
        rows = rows.filter(name=name) if name else rows
        return int(rows["ns"].sum()) / self.steps / 1e6, int(rows["count"].sum()) / self.steps

    def is_mostly(self, level: str) -> bool:
        return self.part(level)[0] > self.ms / 2

    def finding(self, message: str, **fields: Any) -> Finding:
        return _removing(
            self.cause,
            ranks=self.ranks,
            saving_ms=self.ms,
            message=message,
            details=LostTime(self.ms, self.count, **self.places),
            names=tuple(place.name for places in self.places.values() for place in places[:2]),
            **fields,
        )


def _removing(cause: str, **fields: Any) -> Finding:
    """Returns a finding whose fix removes the cause."""
    fields.setdefault("problem", CAUSES[cause].problem)
    return Finding(kind=cause, cause=cause, change=Change((cause,)), **fields)


def traced_amount(job: Job, ms: float, step_ms: float) -> str:
    """Says so where the profiled steps were much longer than the one that the report quotes."""
    per_step = job.per_step
    if job.is_slowed_by_profiler:
        per_step = per_step.replace("a step", f"of a profiled step's {format_ms(step_ms)}")
    return f"{format_ms(ms)} {per_step} ({ms / (step_ms or 1):.0%})"


def traced(job: Job, cause: str) -> Loss | None:
    """Returns what the cause costs in the traced steps, or None if it matters on no rank."""
    if not job.timed_ranks or (job.is_starting_up and CAUSES[cause].part == "host"):
        return None
    if (own := job.evidence.filter(cause=cause)).is_empty():
        return None
    totals = own.filter(pl.col("level") == "total").group_by("rank").agg(pl.col("ns").sum())
    lost = dict(totals.iter_rows())
    if cause == "communication":  # waiting for a late rank is the straggler's doing
        waits = job.matching.exposed_waits
        lost = {rank: ns - waits.get(rank, 0) for rank, ns in lost.items()}
    ranks = [
        rank.number
        for rank in job.timed_ranks
        if lost.get(rank.number, 0) >= max(WORTHWHILE_SHARE * int(rank.counted["time"].sum()), 1)
    ]
    if not ranks:
        return None
    chosen = pl.col("rank").is_in(ranks)
    steps = job.steps.filter(chosen)
    per_step = (
        own.filter(chosen)
        .group_by("level", "name")
        .agg(ms=pl.col("ns").sum() / len(steps) / 1e6, count=pl.col("count").sum() / len(steps))
        .sort("ms", "name", descending=[True, False])
    )
    levels = {level: per_step.filter(pl.col("level") == level) for level in (*LEVELS, "total")}
    return Loss(
        job=job,
        cause=cause,
        ranks=ranks,
        steps=len(steps),
        ms=sum(lost[rank] for rank in ranks) / len(steps) / 1e6,
        count=levels["total"]["count"][0],
        step_ms=mean_ms(steps, "time"),
        places={
            level: [Place(*row) for row in levels[level].drop("level").head(5).rows()]
            for level in LEVELS
        },
        causes=job.evidence.filter(chosen),
    )


def measured(job: Job, cause: str, opening: str, **fields: Any) -> Iterator[Finding]:
    """Finds a cause that the meter may time. All its steps outrank the few traced ones."""
    loss, in_trace = traced(job, cause), None
    if loss:
        evidence = [loss.times(loss.count, "wait"), *loss.where("range", "operator", "line")]
        in_trace = loss.finding(f"{opening} {loss.amount}.", evidence=evidence, **fields)
    if cause not in job.logged_causes:
        yield from filter(None, [in_trace])
        return
    share = (pl.col(cause).sum() / pl.col("time").sum()).fill_nan(0)
    share = share.over("rank")  # beside a far slower rank, another's slight loss is hidden
    affected = job.metered_steps.filter(share >= WORTHWHILE_SHARE, share >= share.max() / 4)
    if affected.is_empty():
        return
    ms, step_ms = mean_ms(affected.fill_null(0), cause), mean_ms(affected, "time")
    worst = affected.sort(cause, nulls_last=False).row(-1, named=True)
    costly = affected.filter(pl.col(cause) >= WORTHWHILE_SHARE * pl.col("time"))
    details = in_trace and in_trace.details
    saving = min(ms, _off_the_longest_wait(job, cause, affected))
    yield _removing(
        cause,
        ranks=affected["rank"].unique().sort().to_list(),
        saving_ms=saving if saving >= WORTHWHILE_SHARE * ms else None,
        lost_ms=ms,
        message=f"{opening} {format_ms(ms)} a step ({ms / step_ms:.0%}).",
        evidence=[
            *([_OTHERS_WAIT] if saving < ms / 2 else []),
            f"in {len(costly):,} of {plural(len(affected), 'metered step')}",
            f"the longest took {format_ms(worst[cause] / 1e6)}, in step {worst['step']}",
            *(in_trace.evidence[1:] if in_trace else []),
        ],
        details=replace(details, lost_ms=ms) if details else MeteredLoss(ms),
        names=in_trace.names if in_trace else (),
        metered=True,
        **fields,
    )


def _off_the_longest_wait(job: Job, cause: str, affected: pl.DataFrame) -> float:
    """What a step gains without the cause, as it waits for whichever rank loses most in it."""
    waits = job.measured_ns
    gain = waits.max() - (waits - pl.col(cause).fill_null(0)).max()
    steps = job.metered_steps.join(affected, on=("attempt", "step"), how="semi")
    return mean_ms(steps.group_by("attempt", "step").agg(gain=gain), "gain")


def latent(job: Job, cause: str, **fields: Any) -> Iterator[Finding]:
    """Offers the plan a cause that may cost nothing today."""
    if job.timed_ranks and not job.is_starting_up:
        unshown = {"saving_ms": 0, "message": "", "evidence": [], "details": MeteredLoss(0)}
        ranks = [rank.number for rank in job.timed_ranks]
        yield _removing(cause, ranks=ranks, latent=True, **unshown, **fields)
