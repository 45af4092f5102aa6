"""Prices a finding by replay, and turns that gain into a promise: a likely gain and a range."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import polars as pl
from msgspec.structs import replace

from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.loader import Loader
from stepscope.analysis.job.step_time import StepTime
from stepscope.analysis.measure.parallel.pass_table import PassTable
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.replay.changes import Change
from stepscope.analysis.replay.engine import TRUSTED_ERROR, Replay
from stepscope.common.causes import WORTHWHILE_SHARE
from stepscope.common.text import format_ms

_OUTPACED = "the saving is less, as something else would then set the pace"

_ABOVE_A_FLOOR = 1.1  # batches vary, so a step stays about so far above their mean time
_WIDEST_SHARE = 1 / 3  # of the step


def replayed_saving(change: Change, step: StepTime, replay: Replay) -> float:
    """Returns what the change gains on a real step, if it does all that it is assumed to."""
    if step.real_ms == step.traced_ms:
        return step.saving("", replay.replayed_ms - replay.predict(change))
    now, done = step, Change()
    parts = {cause: Change((cause,)) for cause in change.remove}
    parts |= {"bubble": Change(microbatches=change.microbatches), "": change}
    for kind, part in parts.items():
        now, done = now.after(kind, replay.predict(done) - replay.predict(done + part)), done + part
    return step.real_ms - now.real_ms


def saving_from(workers: PassTable) -> str:
    """Says whether a saving that the replay of passes gives can be trusted as a replay."""
    return "replay" if abs(workers.replay.error) <= TRUSTED_ERROR else "estimate"


def can_replay(finding: Finding, job: Job, replay: Replay) -> bool:
    return bool(
        finding.change
        and replay.trusted
        and _has_its_ranks(finding, replay)
        and _is_in_sample(finding, job, replay)
    )


def price(finding: Finding, job: Job, replay: Replay | None) -> Finding | None:
    """Returns the finding with its saving on a real step, or None if the fix gains little."""
    if finding.metered or not (finding.change and finding.saving_ms is not None):
        return finding
    step, gain = StepTime.of(job), finding.saving_ms
    if replay and finding.change.within_ranks and can_replay(finding, job, replay):
        replayed = replay.most_gain_ms(finding.change)
        if replayed >= WORTHWHILE_SHARE * step.real_ms:
            replayed = replay.replayed_ms - replay.predict(finding.change)
        # A straggler's cause may be none that the replay can even out.
        if finding.kind != "straggler" or replayed >= WORTHWHILE_SHARE * step.real_ms:
            evidence = [_OUTPACED, *finding.evidence] if replayed < gain / 2 else finding.evidence
            gain, finding = replayed, replace(finding, saving_from="replay", evidence=evidence)
    saving = step.saving(finding.kind, gain)
    if finding.kind != "straggler" and saving < max(WORTHWHILE_SHARE * step.real_ms, 1e-6):
        return None
    if saving < gain and step.overhead_ms:
        evidence = [*finding.evidence, "the saving leaves out the profiler's overhead"]
        finding = replace(finding, evidence=evidence)
    # The work that a fix to compute touches also costs the host the time of its launches.
    lost = max(finding.lost_ms, gain) if finding.lost_ms else finding.saving_ms or 0
    return replace(finding, saving_ms=saving, lost_ms=step.saving(finding.kind, lost))


def _has_its_ranks(finding: Finding, replay: Replay) -> bool:
    """Where ranks take turns to be late, each one that is not replayed would stay late."""
    absent = set(finding.ranks) - {rank.model.rank for rank in replay.ranks}
    moves = getattr(finding.details, "pattern", None) == "moving"
    return not absent if moves else len(absent) < len(finding.ranks)


def _is_in_sample(finding: Finding, job: Job, replay: Replay) -> bool:
    """Whether the replayed steps lose about as much to the cause as all steps do."""
    column = "host" if finding.kind in ("compile", "allocator") and job.has_device else finding.kind
    if column not in job.steps.columns:
        return finding.kind != "compile" or len(job.steps) == replay.step_count
    steps = job.steps.filter(pl.col("rank").is_in(finding.ranks))
    sample = steps.filter(pl.col("step").is_in(replay.step_numbers))
    overall, slight = mean_ms(steps, column), WORTHWHILE_SHARE / 3 * replay.measured_ms
    return overall / 2 - slight <= mean_ms(sample, column) <= overall * 2 + slight


@dataclass(frozen=True)
class Floors:
    """No step gets shorter than what its fixes leave alone."""

    step_ms: float
    loader_ms: float
    host_ms: float  # outside calls that block. A replay knows of it, and an estimate does not

    @classmethod
    def of(cls, job: Job) -> Self:
        step, host = StepTime.of(job), 0.0
        own = job.evidence.filter(cause="host", level="own")
        if len(own):  # a late rank may come down to the quickest
            totals = dict(own.group_by("rank").agg(pl.sum("ns")).rows())
            host = min(totals.get(r.number, 0) / len(r.counted) for r in job.timed_ranks) / 1e6
        return cls(step.real_ms, Loader.of(job).pace_ms, host * min(step.pace, 1))

    def under(self, findings: Iterable[Finding]) -> tuple[float, str]:
        """Returns the shortest step once all of these are fixed, and what sets it."""
        findings = list(findings)
        floors = [(each.floor_ms, "what the fix leaves") for each in findings]
        if all(each.cause != "input" for each in findings):
            floors.append((self.loader_ms, "the loader"))
        if all(not f.spares_the_host and f.saving_from != "replay" for f in findings):
            floors.append((self.host_ms, "the host's own work"))
        return max(floors)


def promise(finding: Finding, floors: Floors) -> Finding | None:
    """Returns the finding with its likely saving and its range, or None if that is slight."""
    if not (modelled := finding.saving_ms):
        return finding
    step_ms, lost = floors.step_ms, finding.lost_ms or modelled
    if finding.fix.is_next_step:
        return replace(finding, saving_ms=None, lost_ms=lost)
    most = least = touched = max(lost, modelled)
    if finding.since_step is None:  # else it is a saving on steps of another pace
        floor, why = floors.under([finding])
        most, least = (max(min(touched, step_ms - floor * at), 0) for at in (1, _ABOVE_A_FLOOR))
        if most < modelled and floor > finding.floor_ms:
            limit = f"{why} allows no step under {format_ms(floor)}"
            finding = replace(finding, evidence=[*finding.evidence, limit])
    share = finding.shares
    low = share.low * min(modelled, least)
    likely, high = min(share.likely * modelled, most), min(share.high * modelled, most)
    is_slight = high < WORTHWHILE_SHARE * step_ms and high < modelled
    if is_slight and not (finding.kind == "straggler" and likely):
        return None
    if high - low > (widest := _WIDEST_SHARE * step_ms):
        narrowed = widest / (high - low) * (1 - 1e-9)
        low, high = likely - (likely - low) * narrowed, likely + (high - likely) * narrowed
    return replace(finding, saving_ms=likely, saving_range_ms=[low, high], lost_ms=lost)
