"""The `slowdown` finding: steps became slower and stayed so. Later captures may show why."""

import re
from collections.abc import Iterator
from math import inf
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix
from stepscope.analysis.findings.kinds.stalls import FREEZE
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure import work
from stepscope.analysis.measure.history import Pattern, cause_words
from stepscope.analysis.measure.stragglers import culprits
from stepscope.analysis.model.ranks import Rank
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.rank.window import Window
from stepscope.common.causes import MEASURED
from stepscope.common.text import format_ranks
from stepscope.trace import vocabulary
from stepscope.trace.columns import ints, named, of_kind
from stepscope.trace.intervals import Intervals
from stepscope.trace.nesting import innermost, own_share, sum_into
from stepscope.trace.rank_trace import RankTrace

_MOST = 0.5
_WHOLE = 0.7
_ON_DEVICE = ("compute", "communication", "copy", "input")
_FRAME = re.compile(r"(?:.*[/\\])?(.*?(?:\.py|(?=\(\d+\))))(?:\((\d+)\))?: (.*)")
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
_AT_THE_LIMIT = "{} reached torch.compile's limit of recompiles, and now runs eagerly"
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


class _Blame(NamedTuple):
    part: str
    share: float
    ranks: list[int]
    places: list[str]  # functions or an operator; two where the traces cannot tell which
    windows: list[Window]  # that show it: one from before if there is one, and one from after


def find(loaded: LoadedJob) -> Iterator[Finding]:
    """The costliest first."""
    job = loaded.job.training
    slower = [each for each in job.history.patterns if each.is_slowdown and not each.coincides]
    slower.sort(key=lambda each: each.before_ms - each.after_ms)
    for pattern in slower[:_MOST_SLOWDOWNS]:
        yield _finding(job, pattern, _blame(loaded, pattern))


def _blame(loaded: LoadedJob, pattern: Pattern) -> _Blame:
    """Adds what the captures show to what the logs say."""
    job, history = loaded.with_all_captures.job, loaded.job.training.history
    traced = job.ranks if pattern.part != "work" else []
    around = {rank.number: _around(rank, pattern, history.patterns) for rank in traced}
    compared = {number: windows for number, windows in around.items() if len(windows) == 2}
    part, share, ranks = pattern.part, pattern.part_share, pattern.ranks
    rise = pattern.after_ms - pattern.before_ms
    if part == "step" and len(compared) > 1 and len(ranks) == len(job.logs):
        # A rank whose own steps grew, and not its wait for the others, is the one that they await.
        own = {n: rise - _growth(windows, "communication") for n, windows in compared.items()}
        if 0 < len(awaited := culprits(own, _MOST * rise, alike=0)) < len(own):
            ranks = awaited
    if not (windows := max((around.get(number, []) for number in ranks), key=len, default=[])):
        return _Blame(part, share, ranks, [], [])
    if part == "step" and len(windows) == 2:
        # The profiler's own cost is the host's, so the host gets only what the others leave.
        grown = {name: _growth(windows, name) for name in _ON_DEVICE}
        grown["host"] = rise - sum(max(ms, 0) for ms in grown.values())
        if grown[largest := max(grown, key=grown.__getitem__)] >= _MOST * rise:
            part, share = largest, min(grown[largest] / rise, 1)
    *before, after = loaded.fetch([(w, _counted(w)["step"].to_list()) for w in windows])
    places = []
    if part in ("input", "host", "step"):
        old = _functions(before[0], part, pattern.before_ms) if before else None
        had_ms = pattern.before_ms * (part != "input")
        places = _grown(old, _functions(after, part, pattern.after_ms), rise * share, had_ms)
    if before and not places and part in ("compute", "host", "copy"):
        places = _operator(before[0], after, part, rise * share)
    return _Blame(part, share, ranks, places, windows)


def _around(rank: Rank, pattern: Pattern, patterns: list[Pattern]) -> list[Window]:
    """Returns the first capture at the old pace and the last at the new; without that, none."""
    shifts = [p.from_step for p in patterns if p.kind == "shift" and p.attempt == pattern.attempt]
    since = max((step for step in shifts if step < pattern.from_step), default=0)
    until = min((step for step in shifts if step > pattern.from_step), default=inf)
    began = pattern.to_step if pattern.kind == "drift" else pattern.from_step
    began = (pattern.from_step + began) // 2

    def within(first: int, stop: float) -> list[Window]:
        usable = (w for w in rank.windows if w.numbered and len(_counted(w)))
        return [w for w in usable if all(first <= step < stop for step in _counted(w)["step"])]

    after = within(began, until)[-1:]
    return within(since, began)[:1] + after if after else []


def _counted(window: Window) -> pl.DataFrame:
    return window.steps.filter(~pl.col("excluded"))


def _growth(windows: list[Window], column: str) -> float:
    before, after = (mean_ms(_counted(window), column) for window in windows)
    return after - before


def _functions(trace: RankTrace, part: str, metered_ms: float) -> dict[str, float]:
    """A step's time in each of the user's functions, outside operators and other such functions.

    What the traced step takes beyond `metered_ms` is the profiler's, and goes with its events.
    The key "" has the time that no such function covers, which is all of it without stacks.
    """
    host, steps = trace.host, trace.steps
    starts, ends, parents = (ints(host, column) for column in ("start", "end", "parent"))
    own = ints(host, "thread") == steps.thread
    loading = trace.loading
    time = steps.on_host & loading
    if part != "input":
        waiting = Intervals.of_rows(host, own & of_kind(host, "operator", "api"))
        time = steps.on_host - loading - waiting - trace.breakdown.paused
    count = max(len(steps.counted), 1)
    overhead = max(mean_ms(trace.step_times.filter(~pl.col("excluded")), "time") - metered_ms, 0)
    per_event = overhead * 1e6 * count / max(int((own & steps.on_host.holds(starts)).sum()), 1)
    amounts = own_share(parents, time.time_within(starts, ends) * own)
    amounts = amounts - (per_event * (own & time.holds(starts))).astype(np.int64)
    frames = innermost(parents, of_kind(host, "python") & named(host, vocabulary.USER_FRAME))
    totals = sum_into(frames, amounts, len(host))
    found = {"": max(time.total - int(totals.sum()), 0) / count / 1e6}
    for row in np.flatnonzero(totals).tolist():
        name = function_name(host["name"][row])
        found[name] = found.get(name, 0) + totals[row] / count / 1e6
    return found


def function_name(frame: str) -> str:
    if not (found := _FRAME.fullmatch(frame)):
        return frame
    file, line, name = found.groups()
    if name == "<module>":  # a sample has the line that ran, and a recorded call its first
        return f"the top level of {file}" if line in ("1", None) else f"line {line} of {file}"
    return f"{name}() at {file}:{line}" if line else f"{name}() in {file}"


def _grown(
    before: dict[str, float] | None, after: dict[str, float], rise: float, had_ms: float
) -> list[str]:
    """An earlier capture without stacks tells only how much all functions took together."""
    before = before or {"": had_ms}
    gains = {name: ms - before.get(name, 0) for name, ms in after.items() if name}
    largest = sorted(gains, key=lambda name: -gains[name])
    if largest and gains[largest[0]] - before[""] >= _MOST * rise:
        return largest[:1]
    possible = [name for name in largest if gains[name] >= _WHOLE * rise]
    return possible if len(possible) <= 2 else []


def _operator(before: RankTrace, after: RankTrace, part: str, rise: float) -> list[str]:
    listing = "operators" if len(after.device) and part != "host" else "host_operators"
    old, new = (
        work.per_step([work.sum_up(trace)], len(trace.steps.counted), listing)
        for trace in (before, after)
    )
    return [each.name for each in work.changes(old, new)[:1] if each.change_ms >= _MOST * rise]


def _finding(job: Job, pattern: Pattern, blame: _Blame) -> Finding:
    (part, share, ranks, places, windows), cause = blame, pattern.cause
    evidence = [f"a usual step is {pattern.after_ms / pattern.before_ms - 1:.0%} longer"]
    if windows:
        cause = cause_words(part, share, ranks, len(job.logs), pattern.region)
        cause += f", in {' or '.join(places)}" if places else ""
        steps = (format_ranks(window.steps["step"].to_list()) for window in windows)
        evidence.append(f"traced in steps {' and '.join(steps)}")
    fix = Fix(f"undo_slower_{part}", _FIXES.get(part, _ON_HOST))
    if not (windows or part in _FIXES):
        fix = _CAPTURE
    if places and part in ("host", "step", "input"):
        fix = Fix(fix.id, _IN_CODE.format(" or ".join(places)))
    near = []
    for each in (each for each in job.history.recompiles if each.attempt == pattern.attempt):
        since = pattern.from_step - (each.step or 0)
        if abs(since) <= _NEAR_STEPS:
            near.append(each.message[0].lower() + each.message[1:])
        if each.hit_limit and -_NEAR_STEPS <= since <= _STEPS_AFTER_LIMIT and part not in MEASURED:
            cause, fix = _AT_THE_LIMIT.format(each.place), _FEWER_RECOMPILES
    return Finding(
        kind="slowdown",
        ranks=ranks,
        saving_ms=pattern.cost_ms,
        message=f"{pattern.summary}; {cause}.",
        evidence=evidence + near[:1],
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
