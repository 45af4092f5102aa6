"""The `hang` and `crash` findings, and `checkpoint`: what restarts and the saves for them cost."""

from collections.abc import Iterator
from itertools import pairwise

from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure.goodput import CheckpointCosts, Goodput, activities, checkpoints
from stepscope.analysis.measure.hangs.crash import Crash, ranks, sentence
from stepscope.analysis.measure.hangs.hang import Hang
from stepscope.common.causes import WORTHWHILE_SHARE
from stepscope.common.text import format_seconds, plural

KINDS = ("hang", "crash")

_OPENS_THE_REPORT = 0.10  # of the wall time
_FAR_OFF = 1.5  # the cost is flat near the best interval: this far off adds 8% to it
ASYNC_SAVE = Fix(
    "async_save",
    "Write beside training: torch.distributed.checkpoint.async_save(state, checkpoint_id=path). "
    'On several ranks, also pass it a process_group made by dist.new_group(backend="gloo").',
    "Saving in the background",
)


def find(job: Job) -> list[Finding]:
    if not (outcome := job.state.outcome):
        return []
    findings = []
    if hang := outcome.hang:
        opening = "The job hung" if outcome.ended else "The job hangs"
        if hang.cause == "mismatch" and job.state.attempts and not hang.since_ns:
            opening = "The job failed"  # gloo ends it at once
        findings.append(_finding("hang", hang, opening, _hang_evidence(hang, job)))
    if crash := outcome.crash:
        opening = "The job ended early" if crash.killed else "The job failed"
        findings.append(_finding("crash", crash, opening, _crash_evidence(crash, job)))
    # A rank's death is the cause of the wait that follows it.
    return findings[::-1] if crash and hang and outcome.ended and hang.cause == "died" else findings


def _finding(kind: str, found: Hang | Crash, opening: str, evidence: list[str]) -> Finding:
    return Finding(
        kind=kind,
        ranks=found.ranks,
        saving_ms=None,
        message=sentence(found.summary),
        evidence=evidence,
        fix=Fix(f"mend_{kind}", found.fix),
        details=found,
        headline=f"{opening}: {found.summary}.",
        priority=2,
    )


def _hang_evidence(hang: Hang, job: Job) -> list[str]:
    involved = sum(len(group.ranks) for group in hang.groups)
    evidence = f"from the waits of {plural(involved, 'rank')}"
    if hang.since_ns:
        seconds = (job.state.attempts[-1].end_ns - hang.since_ns) / 1e9
        source = f"{evidence} and their stacks" if involved > 1 else "from its stack"
        return [f"no progress for {format_seconds(seconds)}", source]
    return [evidence]


def _crash_evidence(crash: Crash, job: Job) -> list[str]:
    evidence = [f"{ranks(crash.ranks)} ran on {', '.join(crash.hosts[:3]) or 'an unknown host'}"]
    last = job.state.attempts[-1]
    saves = activities(last)["checkpoint"].starts
    starts, times = last.furthest.steps.select("start_ns", "time_ns")
    unsaved = times.filter(starts + times // 2 > max(saves, default=0))
    if len(unsaved):
        steps = len(unsaved) + last.unlogged_count
        seconds = format_seconds(int(unsaved.sum()) * steps / len(unsaved) / 1e9)
        since = "since the last checkpoint" if len(saves) else "with no checkpoint seen"
        evidence.append(f"{plural(steps, 'step')} ({seconds}) ran {since}")
    return evidence


def find_checkpoint(job: Job) -> Iterator[Finding]:
    if not ((goodput := job.goodput) and goodput.wall_s):
        return
    saves = checkpoints(job.state.attempts, goodput)
    saving_s = saves.count * (saves.cost_s or 0)
    failed = [now for then, now in pairwise(goodput.attempts) if then.status != "finished"]
    restarting_s = sum(attempt.restart_s for attempt in failed)
    redone_s = goodput.lost_s["redone"] or 0
    lost_s = saving_s + redone_s + restarting_s
    if lost_s < WORTHWHILE_SHARE * goodput.wall_s or not (failed or redone_s or saves.count > 1):
        return
    costs = {
        plural(saves.count, "checkpoint"): saving_s,
        "steps run again": redone_s,
        plural(len(failed), "restart"): restarting_s,
    }
    ranked = sorted(costs.items(), key=lambda item: -item[1])
    listed = ", ".join(f"{what} took {format_seconds(s)}" for what, s in ranked if s)
    at_most = "at most " if goodput.redone_unknown else ""
    kept = f"{at_most}{goodput.fraction:.0%} of the job's {format_seconds(goodput.wall_s)}"
    message = f"Useful steps are {kept}: {listed}."
    yield Finding(
        kind="checkpoint",
        ranks=list(range(goodput.attempts[-1].ranks)),
        saving_ms=None,  # no step gets shorter
        message=message,
        evidence=_save_evidence(saves),
        fix=_for_saves(saves, goodput, restarting_s),
        details=saves,
        headline=message if lost_s >= _OPENS_THE_REPORT * goodput.wall_s else "",
    )


def _save_evidence(saves: CheckpointCosts) -> list[str]:
    failures = "no failure was seen"
    if saves.between_failures_s:
        every = format_seconds(saves.between_failures_s)
        failures = f"{plural(saves.failures, 'failure')}, one in {every} of training"
    if not (saves.cost_s and saves.interval_s):
        return ["no checkpoint was seen", failures]
    cost, interval = format_seconds(saves.cost_s), format_seconds(saves.interval_s)
    if saves.count == 1:
        return [f"the one checkpoint held training up for {cost}, after {interval}", failures]
    return [f"a checkpoint holds training up for {cost}, every {interval}", failures]


def _for_saves(saves: CheckpointCosts, goodput: Goodput, restarting_s: float) -> Fix:
    fix = _for_interval(saves)
    is_costly = saves.count * (saves.cost_s or 0) >= WORTHWHILE_SHARE * goodput.wall_s
    if is_costly and not saves.asynchronous:
        fix += ASYNC_SAVE
    if restarting_s >= _OPENS_THE_REPORT * goodput.wall_s:
        fix += Fix("restart_sooner", "Mend what ends the job, or restart it sooner.")
    return fix


def _for_interval(saves: CheckpointCosts) -> Fix:
    interval_s, best_s = saves.interval_s, saves.best_interval_s
    if not saves.cost_s:
        return Fix(
            "record_saves",
            'To get a checkpoint interval, save inside stepscope.paused("checkpoint").',
            is_next_step=True,
        )
    if not (interval_s and best_s):
        return Fix(
            "save_less_often", "Save less often, unless failures are likelier than this run shows."
        )
    if max(best_s / interval_s, interval_s / best_s) <= _FAR_OFF:
        return Fix("keep_interval", "Keep the checkpoint interval, which is near the best.")
    how = "more" if best_s < interval_s else "less"
    every = f"{format_seconds(best_s)} ({plural(saves.best_interval_steps or 1, 'step')})"
    return Fix(f"save_{how}_often", f"Save {how} often: about every {every}.")
