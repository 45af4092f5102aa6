"""One list of findings from traces and meter logs, which see the same run differently."""

from dataclasses import replace

import polars as pl

from stepscope.analysis import lateness
from stepscope.analysis.findings.finding import WORTHWHILE_SHARE, Finding, largest_first
from stepscope.analysis.findings.lost_time import find_lost_time
from stepscope.analysis.findings.metered import find_metered_losses
from stepscope.analysis.findings.stragglers import find_stragglers
from stepscope.analysis.findings.uneven import find_uneven_steps
from stepscope.analysis.job import Job
from stepscope.analysis.replay.engine import Replay
from stepscope.analysis.replay.predictions import with_replayed_savings
from stepscope.analysis.statistics import mean_ms
from stepscope.trace.meter_schema import MeterLog

HEAVY_OVERHEAD = 0.10
_STEPS_TO_CLEAR_A_RANK = 8


def all_findings(
    job: Job, logs: list[MeterLog], replay: Replay | None, overhead: float | None
) -> list[Finding]:
    findings = [*find_stragglers(lateness.of_traces(job)), *find_lost_time(job)]
    if replay and job.ranks:
        findings = with_replayed_savings(findings, job, replay)
    if overhead is not None and overhead > HEAVY_OVERHEAD:
        findings = _without_overhead(findings, mean_ms(job.steps, "time"), overhead)
    metered = lateness.metered_steps(logs) if logs else pl.DataFrame()
    if len(metered):
        findings = _with_metered(findings, metered)
    findings = [_as_large_as_its_cause(finding, findings) for finding in findings]
    return largest_first(findings + find_uneven_steps(metered if len(metered) else job.steps))


def _as_large_as_its_cause(finding: Finding, findings: list[Finding]) -> Finding:
    """A straggler and its own wait for input, say, have one fix and so one saving."""
    if finding.kind == "straggler" and finding.details["cause"] in ("input", "gc"):
        for other in findings:
            if (other.kind, other.ranks) == (finding.details["cause"], finding.ranks):
                return replace(finding, saving_ms=other.saving_ms, saving_from=other.saving_from)
    return finding


def _without_overhead(findings: list[Finding], traced_ms: float, overhead: float) -> list[Finding]:
    """What the profiler adds to a step is host time, which an unprofiled run does not lose."""
    unprofiled_ms, kept = traced_ms / (1 + overhead), []
    for finding in findings:
        if finding.kind == "host" and finding.saving_ms:
            saving = finding.saving_ms - (traced_ms - unprofiled_ms)
            if saving < WORTHWHILE_SHARE * unprofiled_ms:
                continue
            evidence = f"{finding.evidence}; the saving leaves out the profiler's overhead"
            finding = replace(finding, saving_ms=saving, evidence=evidence)
        kept.append(finding)
    return kept


def _with_metered(traced: list[Finding], steps: pl.DataFrame) -> list[Finding]:
    """A trace has the better evidence; the meter has seen far more steps, and all ranks."""
    late = lateness.of_meter(steps)
    stragglers = find_stragglers(late)
    # On CPUs the meter sees every cause, so it overrules what a few noisy traced steps suggest.
    sees_all = steps["cpu"].null_count() == 0 and steps["rank"].n_unique() > 1
    if sees_all and late["step"].n_unique() >= _STEPS_TO_CLEAR_A_RANK:
        confirmed = [finding.ranks for finding in stragglers]
        traced = [
            finding
            for finding in traced
            if finding.kind != "straggler"
            or finding.ranks in confirmed
            or finding.details["cause"] in ("input", "gc")
        ]
    known = [finding.ranks for finding in traced if finding.kind == "straggler"]
    kinds = {finding.kind for finding in traced}
    return [
        *(finding for finding in stragglers if finding.ranks not in known),
        *traced,
        *(finding for finding in find_metered_losses(steps) if finding.kind not in kinds),
    ]
