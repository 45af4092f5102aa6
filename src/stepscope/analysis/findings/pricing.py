"""What fixes would save: each by itself with its range, and in the plan one on top of another."""

from collections.abc import Iterator
from math import inf

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.job.job import Job
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.replay.changes import Change
from stepscope.analysis.replay.engine import Replay
from stepscope.common.causes import WORTHWHILE_SHARE
from stepscope.common.text import format_ms

_OUTPACED = "the saving is less, as something else would then set the pace"
_ABOVE_A_FLOOR = 1.1  # batches vary, so a step stays about so far above their mean time
_WIDEST_SHARE = 1 / 3  # of the step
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


def price(finding: Finding, job: Job, replay: Replay | None) -> Finding | None:
    """Returns the finding with its saving on a real step, or None if the fix gains little."""
    if finding.metered or not (finding.change and finding.saving_ms is not None):
        return finding
    step, gain = job.step_time, finding.saving_ms
    if replay and finding.change.within_ranks and _can_replay(finding, job, replay):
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


def _can_replay(finding: Finding, job: Job, replay: Replay) -> bool:
    absent = set(finding.ranks) - set(replay.rank_numbers)
    # Where ranks take turns to be late, each one that is not replayed would stay late.
    moves = getattr(finding.details, "pattern", None) == "moving"
    has_ranks = not absent if moves else len(absent) < len(finding.ranks)
    return replay.trusted and has_ranks and _is_in_sample(finding, job, replay)


def _is_in_sample(finding: Finding, job: Job, replay: Replay) -> bool:
    """Whether the replayed steps lose about as much to the cause as all steps do."""
    column = "host" if finding.kind in ("compile", "allocator") and job.has_device else finding.kind
    if column not in job.steps.columns:
        return finding.kind != "compile" or len(job.steps) == replay.step_count
    steps = job.steps.filter(pl.col("rank").is_in(finding.ranks))
    sample = steps.filter(pl.col("step").is_in(replay.step_numbers))
    overall, slight = mean_ms(steps, column), WORTHWHILE_SHARE / 3 * replay.measured_ms
    return overall / 2 - slight <= mean_ms(sample, column) <= overall * 2 + slight


def _floor(findings: list[Finding], job: Job) -> tuple[float, str]:
    """Returns the shortest step once all of these are fixed, and what sets it."""
    floors = [(each.floor_ms, "what the fix leaves") for each in findings]
    if all(each.cause != "input" for each in findings):
        floors.append((job.loader.pace_ms, "the loader"))
    # A replay knows of the host's work outside calls that block, and an estimate does not.
    leaves_host = all(not f.spares_the_host and f.saving_from != "replay" for f in findings)
    if leaves_host and job.timed_ranks:
        own = job.evidence.filter(cause="host", level="own").group_by("rank").agg(pl.sum("ns"))
        totals = dict(own.rows())  # a late rank may come down to the quickest
        ns = min(totals.get(rank.number, 0) / len(rank.counted) for rank in job.timed_ranks)
        floors.append((ns / 1e6 * min(job.step_time.pace, 1), "the host's own work"))
    return max(floors)


def promise(finding: Finding, job: Job) -> Finding | None:
    """Returns the finding with its likely saving and its range, or None if that is slight."""
    if not (modelled := finding.saving_ms):
        return finding
    step_ms, lost = job.step_time.real_ms, finding.lost_ms or modelled
    if finding.fix.is_next_step:
        return replace(finding, saving_ms=None, lost_ms=lost)
    most = least = touched = max(lost, modelled)
    if finding.since_step is None:  # else it is a saving on steps of another pace
        floor, why = _floor([finding], job)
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


def make_plan(
    findings: list[Finding], found: list[Finding], job: Job, replay: Replay | None
) -> list[PlannedFix]:
    """Plans with the listed `findings`, and with those of `found` that gain little today."""
    step = job.step_time
    listed = [_at_the_old_pace(each, findings) for each in findings if each.since_step is None]
    found = [_at_the_old_pace(each, findings) for each in found]
    # Estimates cannot be stacked, and nothing is planned while most of the step is unexplained.
    leading = next((each for each in listed if each.saving_ms or each.lost_ms), None)
    lines = [(leading, step.real_ms - leading.saving_ms)] if leading and leading.saving_ms else []
    if lines and replay and replay.trusted and lines[0][0].change:
        options = {f.change: f for f in (*sorted(found, key=lambda f: not f.latent), *listed[::-1])}
        usable = [f for f in options.values() if f.change and _is_option(f, listed, job, replay)]
        lines += _replayed(lines[0], usable, job, replay)
    fixes, plan, is_compiled = [each.fix for each in findings], [], False
    for finding, ms in _after_history(lines, findings, job):
        fix = (finding.fix.once_compiled if is_compiled else None) or finding.fix
        is_compiled |= bool(finding.fix.once_compiled)
        index = fixes.index(fix) if fix in fixes else None
        plan.append(PlannedFix(finding.kind, fix.text, ms, fix.id, index))
    return plan


def _at_the_old_pace(finding: Finding, findings: list[Finding]) -> Finding:
    """A loss in the logs includes what slowdowns added to it, and the plan undoes those first."""
    if not (finding.metered and finding.saving_ms):
        return finding
    slowdowns = (each for each in findings if each.kind == "slowdown")
    added = sum(each.saving_ms or 0 for each in slowdowns if finding.shows(each.cause, each.ranks))
    lost = max((finding.lost_ms or finding.saving_ms) - added, 0)
    return replace(finding, saving_ms=min(finding.saving_ms, lost)) if added else finding


def _is_option(finding: Finding, listed: list[Finding], job: Job, replay: Replay) -> bool:
    if finding.fix.is_next_step or (finding.kind == "straggler" and finding not in listed):
        return False
    return (finding.metered and finding in listed) or _can_replay(finding, job, replay)


def _replayed(first: _Line, options: list[Finding], job: Job, replay: Replay) -> Iterator[_Line]:
    """Yields the fixes after the first: each time the one that likely gains most."""
    step, planned, now, done = job.step_time, [first[0]], first[1], first[0].change or Change()
    free = now  # the step if there were no floors; a later fix may lift one
    if first[0].saving_from == "replay":
        free = step.real_ms - first[0].shares.likely * replay.saving_ms(done)
    while len(planned) < _MOST_FIXES and now >= _LEAST_LEFT * step.real_ms:
        to_beat = now - max(WORTHWHILE_SHARE * now, _LEAST_GAIN * step.real_ms)
        before, best = replay.saving_ms(done), None
        for each in options:
            if not each.change or any(each.change == other.change for other in planned):
                continue
            most = inf if each.metered else replay.most_gain_ms(each.change) * max(step.pace, 1)
            if free - most >= to_beat:
                continue
            gain = replay.saving_ms(done + each.change) - before
            if each.metered:
                after = free - _left_of(each.saving_ms or 0, replay.saving_ms(each.change), gain)
            else:
                after = free - each.shares.likely * gain
            floor, _ = _floor([*planned, replace(each, saving_from="replay")], job)
            if 0 < max(after, floor) < to_beat:
                to_beat, best = max(after, floor), (each, done + each.change, after)
        if best is None:
            return
        (finding, done, free), now = best, to_beat
        planned.append(finding)
        yield finding, now


def _left_of(logged_ms: float, alone_ms: float, on_top_ms: float) -> float:
    """What earlier fixes leave of a loss in the logs, by its replay alone and on top of them."""
    unseen = max(logged_ms - alone_ms, 0)  # in the traced steps
    return min(logged_ms, unseen + max(on_top_ms, 0))


def _after_history(lines: list[_Line], findings: list[Finding], job: Job) -> list[_Line]:
    """Puts slowdowns and recompiles first, since they lie outside the replayed steps."""
    leading = [each for each in findings if each.since_step is not None]
    if not (leading and (left := job.metered_ms)):
        return lines
    first, last_traced = [], max(job.steps.get_column("step", default=[]), default=-1)
    for finding in (each for each in leading if each.saving_ms):
        left -= finding.saving_ms or 0
        first.append((finding, left))
        if finding.kind == "slowdown" and last_traced >= (finding.since_step or 0):
            lines = []  # those fixes were priced at the slow pace
    planned, saved = {finding.fix for finding, _ in first}, job.step_time.real_ms - left
    return first + [(f, ms - saved) for f, ms in lines if f.fix not in planned and ms > saved]
