"""One cause is one finding: merges those that claim the same milliseconds.

A rule takes two findings. If the first covers the second, it returns what stands for both.
"""

from collections.abc import Callable
from functools import partial
from itertools import permutations

from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds.slow_operator import SlowOperators
from stepscope.analysis.findings.kinds.slowdown import SlowdownEvidence
from stepscope.analysis.findings.kinds.stalls import LOGGED_RECOMPILES, TRACED_RECOMPILES
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.imbalance import HEAVY_STAGE, JITTER
from stepscope.analysis.replay.engine import Replay
from stepscope.common.causes import MEASURED, WORTHWHILE_SHARE
from stepscope.trace.columns import ints

Rule = Callable[[Finding, Finding], Finding | None]
# Kinds that may claim the same time. The first is the narrower cause, which is preferred if it
# saves this share of what the second does.
_RIVALS = {("sync", "host"): 0.5, ("sync", "copy"): 0.5, ("fusion", "host"): 1.0}
# What the meter measures directly, and the kinds as which the same time shows otherwise.
_SYMPTOMS = {
    "rollout": ("host", "sync", "uneven_steps"),
    "padding": ("uneven_steps",),
    "throttle": ("straggler", "slow_operator", "uneven_steps"),
}
_BATCHED_MATMULS = {"aten::bmm", "aten::baddbmm"}
_SYMPTOM_TIMES = 1.5  # a loss up to this many times a slowdown's is that slowdown


class Overlaps(Struct, frozen=True):
    job: Job
    replay: Replay | None

    def remove(self, findings: list[Finding]) -> list[Finding]:
        """Applies each rule in turn to findings that are priced."""
        rules: list[Rule] = [
            self._slowdown_over_symptom,
            _trace_over_log,
            _cause_over_symptom,
            self._starved_host,
            _named_stalls,
            _imbalance_over_straggler,
            _straggler_with_its_cause,
            _logged_over_traced_recompiles,
            _cause_of_slow_steps,
            _attention_over_its_matmuls,
            *(partial(self._rivals, *kinds) for kinds in _RIVALS),
            _one_compile,
        ]
        for rule in rules:
            findings = _apply(rule, findings)
        return findings

    def remove_side_effects(self, findings: list[Finding]) -> list[Finding]:
        """Drops only the findings that go away with another's fix, however little that gains."""
        return _apply(_attention_over_its_matmuls, findings)

    def _slowdown_over_symptom(self, first: Finding, second: Finding) -> Finding | None:
        job, slowdown = self.job, first.details
        if not isinstance(slowdown, SlowdownEvidence) or second.kind == "slowdown":
            return None
        if not (second.shows(first.cause, first.ranks) and (second.metered or len(job.steps))):
            return None
        seen = job.history.series.steps if second.metered else ints(job.steps, "step")
        most = (slowdown.after_ms - slowdown.before_ms) * (seen >= slowdown.from_step).mean()
        return first if 0 < _saving(second) <= _SYMPTOM_TIMES * most else None

    def _starved_host(self, first: Finding, second: Finding) -> Finding | None:
        """A device idles while its host waits for a core. On a CPU that wait slows all work."""
        is_pair = self.job.has_device and (first.kind, second.kind) == ("cpu", "host")
        return first if is_pair and _saving(first) > _saving(second) / 2 else None

    def _rivals(self, narrow: str, broad: str, first: Finding, second: Finding) -> Finding | None:
        if (first.kind, second.kind) != (narrow, broad):
            return None
        is_preferred = _saving(first) >= _RIVALS[narrow, broad] * _saving(second)
        kept, other = (first, second) if is_preferred else (second, first)
        least = max(_saving(other) / 2, WORTHWHILE_SHARE * self.job.step_time.real_ms)
        return kept if self._gain_beyond(kept, other) < least else None

    def _gain_beyond(self, kept: Finding, other: Finding) -> float:
        """Returns what the other fix saves on top of the kept one."""
        replay, are_replayed = self.replay, kept.saving_from == other.saving_from == "replay"
        if replay and are_replayed and kept.change and other.change:
            return replay.predict(kept.change) - replay.predict(kept.change + other.change)
        # Of the estimates, only that of a sync is a part of the host's.
        shared = _saving(kept) if {kept.kind, other.kind} == {"sync", "host"} else 0
        return _saving(other) - shared


def _apply(rule: Rule, findings: list[Finding]) -> list[Finding]:
    for first, second in permutations(findings, 2):
        if merged := rule(first, second):
            return _apply(rule, [merged if f is first else f for f in findings if f is not second])
    return findings


def _saving(finding: Finding) -> float:
    return finding.saving_ms or 0


def _trace_over_log(first: Finding, second: Finding) -> Finding | None:
    """A trace has the better evidence for the same thing."""
    is_same = (first.kind, first.topic) == (second.kind, second.topic)
    return first if is_same and second.metered and not first.metered else None


def _cause_over_symptom(first: Finding, second: Finding) -> Finding | None:
    is_covered = second.kind in _SYMPTOMS.get(first.kind, ()) and second.cause not in MEASURED
    is_there = set(second.ranks) <= set(first.ranks)
    lost = max(first.lost_ms, _saving(first))
    return first if is_covered and is_there and _saving(second) <= _SYMPTOM_TIMES * lost else None


def _named_stalls(first: Finding, second: Finding) -> Finding | None:
    """Random stalls in a pipeline are the waits for input or the collections, if there are any."""
    is_named = first.cause in MEASURED and first.kind != "slowdown"
    return first if is_named and second.topic == JITTER else None


def _imbalance_over_straggler(first: Finding, second: Finding) -> Finding | None:
    """Uneven work explains a rank that is late through its compute."""
    is_uneven = first.kind == "imbalance" and first.topic != HEAVY_STAGE
    is_late = second.kind == "straggler" and second.cause in ("compute", None)
    return first if is_uneven and is_late else None


def _straggler_with_its_cause(late: Finding, cause: Finding) -> Finding | None:
    """A straggler takes over the finding of what makes it late."""
    if late.kind != "straggler" or (cause.kind, cause.ranks) != (late.cause, late.ranks):
        return None
    merged = replace(late, evidence=[*late.evidence, *cause.evidence], names=cause.names)
    if cause.kind not in MEASURED:
        return merged
    priced = late if late.saving_from == "replay" else cause
    return replace(
        merged,
        fix=cause.fix + late.fix,
        saving_ms=priced.saving_ms,
        saving_from=priced.saving_from,
        change=priced.change,
        floor_ms=cause.floor_ms,
    )


def _logged_over_traced_recompiles(first: Finding, second: Finding) -> Finding | None:
    """A log names the guard that failed, which a trace does not."""
    return first if (first.topic, second.topic) == (LOGGED_RECOMPILES, TRACED_RECOMPILES) else None


def _cause_of_slow_steps(cause: Finding, uneven: Finding) -> Finding | None:
    """Slow steps are only more evidence for the finding of their cause."""
    if uneven.kind != "uneven_steps" or cause.kind not in ("compile", "allocator", uneven.cause):
        return None
    merged = replace(cause, evidence=[*cause.evidence, uneven.evidence[0]])
    return merged if _saving(cause) > _saving(uneven) / 2 else None


def _attention_over_its_matmuls(first: Finding, second: Finding) -> Finding | None:
    """Unfused attention's matmuls are slow because they write the scores."""
    slow = second.details
    is_batched = isinstance(slow, SlowOperators) and slow.operators[0].name in _BATCHED_MATMULS
    return first if first.kind == "attention" and is_batched else None


def _one_compile(first: Finding, second: Finding) -> Finding | None:
    """Compiling spares both launches and passes over memory. The plan prices the lesser gain."""
    both_compile = first.fix.once_compiled and second.fix.once_compiled
    return first if both_compile and _saving(first) >= _saving(second) else None
