"""Turns what a fix gains in a model into a promise: a likely gain and a range, above floors."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import polars as pl
from msgspec.structs import replace

from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.loader import Loader
from stepscope.analysis.job.step_time import StepTime
from stepscope.common.causes import WORTHWHILE_SHARE
from stepscope.common.text import format_ms

_ABOVE_A_FLOOR = 1.1  # batches vary, so a step stays about so far above their mean time
_WIDEST_SHARE = 1 / 3  # of the step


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
