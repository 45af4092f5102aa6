"""The `slowdown` finding: steps became slower and have stayed so."""

from pathlib import PurePath

from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.findings.kinds.gc import FREEZE
from stepscope.analysis.findings.later_captures import Closer, look_closer
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure.history.patterns import Pattern, cause_words
from stepscope.analysis.rank.window import Window
from stepscope.common.causes import MEASURED
from stepscope.common.text import format_ranks

_MOST_SLOWDOWNS = 3
_NEAR_STEPS, _STEPS_AFTER_LIMIT = 2, 50
_FIXES = {
    "input": "Find what changed for the loader then: another shard, slower storage, a lost worker.",
    "gc": f"Look for Python objects that pile up. {FREEZE.text}",
    "compile": "Steps now compile again and again: see `recompiles` for the guard that fails.",
    "communication": "Every rank waits longer, so check the network, and for other jobs on it.",
    "work": "Judge by throughput. If the batches were not meant to grow, find out why they did.",
    "compute": "Check whether the shapes changed then, and the device's clocks and temperature.",
    "copy": "Check whether the batches grew then, or are no longer in pinned memory.",
}
_IN_CODE = "Find what {} does since that step, or what it waits for."
_ON_HOST = "Look for what the loop does since that step, and for other processes on that machine."
_FEWER_RECOMPILES = Fix(
    "recompile_limit",
    "Compile with dynamic=True or pad to a few fixed shapes; if all those cases are needed, set "
    "torch._dynamo.config.recompile_limit = 64.",
    "Staying compiled",
)
_CAPTURE = Fix(
    "capture",
    "The log cannot tell why. Run `stepscope capture DIR --stacks` while the job is slow.",
    is_next_step=True,
)


class SlowdownEvidence(Struct, kw_only=True):
    from_step: int
    pattern: str  # "shift" or "drift"
    before_ms: float
    after_ms: float
    part: str
    part_share: float
    region: str | None
    places: list[str]
    traces: list[str]  # those that were compared


def find(loaded: LoadedJob) -> list[Finding]:
    """The costliest first."""
    job = loaded.job.training
    shifts = [each for each in job.history.patterns if each.kind == "shift"]
    slower = [each for each in job.history.patterns if each.is_slowdown and not each.coincides]
    slower.sort(key=lambda each: each.before_ms - each.after_ms)
    findings = []
    for pattern in slower[:_MOST_SLOWDOWNS]:
        starts = [each.from_step for each in shifts if each.attempt == pattern.attempt]
        since = max((step for step in starts if step < pattern.from_step), default=0)
        until = min((step for step in starts if step > pattern.from_step), default=None)
        closer = look_closer(loaded, pattern, since, until) if pattern.part != "work" else None
        findings.append(_finding(job, pattern, closer))
    return findings


def _finding(job: Job, pattern: Pattern, closer: Closer | None) -> Finding:
    part, share, ranks = closer[:3] if closer else (pattern.part, pattern.part_share, pattern.ranks)
    places, cause = closer.places if closer else [], pattern.cause
    evidence = [f"a usual step is {pattern.after_ms / pattern.before_ms - 1:.0%} longer"]
    windows = [each for each in (closer.before, closer.after) if each] if closer else []
    if windows:
        cause = cause_words(part, share, ranks, len(job.logs), pattern.region)
        cause += f", in {' or '.join(places)}" if places else ""
        evidence.append(f"traced in steps {' and '.join(map(_steps, windows))}")
    evidence += [
        each.message[0].lower() + each.message[1:]
        for each in job.history.recompiles
        if each.attempt == pattern.attempt
        and abs((each.step or 0) - pattern.from_step) <= _NEAR_STEPS
    ][:1]
    fix = Fix(f"undo_slower_{part}", _FIXES.get(part, _ON_HOST))
    if not (closer or part in _FIXES):
        fix = _CAPTURE
    if places and part in ("host", "step", "input"):
        fix = Fix(fix.id, _IN_CODE.format(" or ".join(places)))
    for each in job.history.recompiles:
        since = pattern.from_step - (each.step or 0)
        is_near = each.attempt == pattern.attempt and -_NEAR_STEPS <= since <= _STEPS_AFTER_LIMIT
        if each.hit_limit and is_near and part not in MEASURED:
            cause = (
                f"{each.place} reached torch.compile's limit of recompiles, and now runs eagerly"
            )
            fix = _FEWER_RECOMPILES
    return Finding(
        kind="slowdown",
        ranks=ranks,
        saving_ms=pattern.cost_ms,
        message=f"{pattern.summary}; {cause}.",
        evidence=evidence,
        fix=fix,
        assumption="all steps keep the old pace; the saving is on the whole run's mean step",
        details=SlowdownEvidence(
            from_step=pattern.from_step,
            pattern=pattern.kind,
            before_ms=pattern.before_ms,
            after_ms=pattern.after_ms,
            part=part,
            part_share=share,
            region=pattern.region,
            places=places,
            traces=[PurePath(window.identity.source).name for window in windows],
        ),
        problem="the slowdown",
        priority=1,
        cause=part,
        since_step=pattern.from_step,
    )


def _steps(window: Window) -> str:
    return format_ranks(window.steps["step"].to_list())
