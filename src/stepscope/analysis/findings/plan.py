"""The plan: the best fix, then the best on top of it, and so on."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.pricing import Floors, can_replay, replayed_saving
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.step_time import StepTime
from stepscope.analysis.replay.changes import Change
from stepscope.analysis.replay.engine import Replay
from stepscope.common.causes import WORTHWHILE_SHARE

_MOST_FIXES = 6
# Shares of today's step: the least that a fix must gain, and that from which to go on.
_LEAST_GAIN, _LEAST_LEFT = 0.01, 0.05
_Line = tuple[Finding, float]  # with the mean step after its fix and all before it


class PlannedFix(Struct):
    kind: str
    fix: str
    predicted_ms: float  # the mean step after this fix and all before it
    fix_id: str
    finding: int | None  # the index of the listed finding that has this fix


def make_plan(
    findings: list[Finding], found: list[Finding], job: Job, floors: Floors, replay: Replay | None
) -> list[PlannedFix]:
    """Plans with the listed `findings`, and with those of `found` that gain little today."""
    step = StepTime.of(job)
    listed = [each for each in findings if each.since_step is None]
    # Estimates cannot be stacked, and nothing is planned while most of the step is unexplained.
    leading = next((each for each in listed if each.saving_ms or each.lost_ms), None)
    lines = [(leading, step.real_ms - leading.saving_ms)] if leading and leading.saving_ms else []
    if lines and replay and replay.trusted and lines[0][0].change:
        options = {f.change: f for f in (*sorted(found, key=lambda f: not f.latent), *listed[::-1])}
        usable = [f for f in options.values() if f.change and _is_option(f, listed, job, replay)]
        lines += _replayed(lines[0], usable, step, floors, replay)
    fixes, plan, is_compiled = [each.fix for each in findings], [], False
    for finding, ms in _after_history(lines, findings, job, step):
        fix = (finding.fix.once_compiled if is_compiled else None) or finding.fix
        is_compiled |= bool(finding.fix.once_compiled)
        index = fixes.index(fix) if fix in fixes else None
        plan.append(PlannedFix(finding.kind, fix.text, ms, fix.id, index))
    return plan


def _is_option(finding: Finding, listed: list[Finding], job: Job, replay: Replay) -> bool:
    if finding.fix.is_next_step or (finding.kind == "straggler" and finding not in listed):
        return False
    return (finding.metered and finding in listed) or can_replay(finding, job, replay)


def _replayed(
    first: _Line, options: list[Finding], step: StepTime, floors: Floors, replay: Replay
) -> Iterator[_Line]:
    """Yields the fixes after the first: each time the one that likely gains most."""
    planned, now, done = [first[0]], first[1], first[0].change or Change()
    free = now  # the step if there were no floors; a later fix may lift one
    if first[0].saving_from == "replay":
        free = step.real_ms - first[0].shares.likely * replayed_saving(done, step, replay)
    while len(planned) < _MOST_FIXES and now >= _LEAST_LEFT * step.real_ms:
        to_beat = now - max(WORTHWHILE_SHARE * now, _LEAST_GAIN * step.real_ms)
        before, best = replayed_saving(done, step, replay), None
        for each in options:
            if not each.change or any(each.change == other.change for other in planned):
                continue
            if each.metered:
                after = free - (each.saving_ms or 0)
            elif free - replay.most_gain_ms(each.change) * max(step.pace, 1) < to_beat:
                gain = replayed_saving(done + each.change, step, replay) - before
                after = free - each.shares.likely * gain
            else:
                continue
            floor, _ = floors.under([*planned, replace(each, saving_from="replay")])
            if 0 < max(after, floor) < to_beat:
                to_beat, best = max(after, floor), (each, done + each.change, after)
        if best is None:
            return
        (finding, done, free), now = best, to_beat
        planned.append(finding)
        yield finding, now


def _after_history(
    lines: list[_Line], findings: list[Finding], job: Job, step: StepTime
) -> list[_Line]:
    """Puts slowdowns and recompiles first, since they lie outside the replayed steps."""
    leading = [each for each in findings if each.since_step is not None]
    if not (leading and job.meter and (left := job.meter.step_time_ms.mean)):
        return lines
    first, last_traced = [], max(job.steps.get_column("step", default=[]), default=-1)
    for finding in (each for each in leading if each.saving_ms):
        left -= finding.saving_ms or 0
        first.append((finding, left))
        if finding.kind == "slowdown" and last_traced >= (finding.since_step or 0):
            lines = []  # those fixes were priced at the slow pace
    planned, saved = {finding.fix for finding, _ in first}, step.real_ms - left
    return first + [(f, ms - saved) for f, ms in lines if f.fix not in planned and ms > saved]
