"""The sentence that sums up each part of a report or a diff. A part with none is left out."""

from collections.abc import Callable, Mapping

import polars as pl

from stepscope.analysis.documents.diff import Diff
from stepscope.analysis.documents.diff.sides import LISTINGS
from stepscope.analysis.documents.report import Report
from stepscope.analysis.documents.whatif import WhatIf
from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds.failure import KINDS
from stepscope.analysis.findings.kinds.memory import MemoryRisk
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.selection import keyed_steps
from stepscope.analysis.measure.goodput import NAMES, Goodput
from stepscope.analysis.measure.hangs.crash import Crash, ranks, sentence
from stepscope.analysis.measure.hangs.hang import Hang
from stepscope.analysis.measure.work import WorkChange
from stepscope.analysis.model.ranks import stack
from stepscope.analysis.model.statistics import UNEVEN_SHARE
from stepscope.analysis.rank.operators import NO_OPERATOR
from stepscope.analysis.rank.regions import UNCOVERED
from stepscope.common.causes import CAUSES, PARTS
from stepscope.common.text import amount, format_ms, format_range, format_seconds, plural

_NAME = 80  # characters
_SLIGHT_SHARE = 0.001  # of a step
_NOTABLE_SHARE = 0.01
_MOST = 0.5
_SMALL_CALL_MS = 0.01
_LIMITS = "The table has only the causes that a replay can remove, with the most that each gains."
_BLAMING = ("straggler", "imbalance")
_BLAMING_A_FEW = ("slowdown", "throttle", "cpu", "uneven_steps")  # where not all ranks have it


def of_report(
    job: Job, report: Report, tables: Mapping[str, pl.DataFrame], whatif: WhatIf | None
) -> dict[str, str | None]:
    of_tables: dict[str, Callable[[pl.DataFrame], str]] = {
        "classes": lambda table: _classes(table, report),
        "regions": lambda table: _regions(table, job),
        "operators": lambda table: _operators(table, job),
        "kernels": _kernels,
        "collectives": _collectives,
        "runtime": _runtime,
        "roofline": lambda table: _roofline(table, report, job),
    }
    return {
        "failure": _failure(report),
        "goodput": _goodput(report.goodput),
        "pipeline": _pipeline(report),
        "plan": _plan(report, job),
        "steps": _steps(job),
        "meter": _history(report, job),
        "ranks": _ranks(report, job),
        **{name: say(tables[name]) for name, say in of_tables.items() if len(tables[name])},
        "memory": _memory(report),
        "functions": _functions(report),
        "whatif": _whatif(whatif, report, job) if whatif else None,
    }


def of_diff(diff: Diff, before: Job, after: Job) -> dict[str, str | None]:
    def both(say: Callable[[Job], str | None]) -> str | None:
        old, new = say(before), say(after)
        return f"Before: {old} After: {new}" if old and new else None

    return {
        "steps": both(_steps),
        "meter": both(_meter),
        "memory": diff.memory.verdict if diff.memory else None,
        **{name: _changes(getattr(diff, name) or [], diff) for name in LISTINGS},
    }


def culprits(job: Job, findings: list[Finding]) -> set[int]:
    """Returns the ranks that the first finding to blame any names."""
    return {rank for each in _blaming(job, findings)[:1] for rank in each.ranks}


def _blaming(job: Job, findings: list[Finding]) -> list[Finding]:
    """Returns the findings that name the ranks at fault. A failure outweighs all others."""
    count = max(len(job.ranks), 1)
    return [each for each in findings if each.kind in KINDS] or [
        each
        for each in findings
        if each.kind in _BLAMING or (each.kind in _BLAMING_A_FEW and 0 < len(each.ranks) < count)
    ]


def _cut(name: str) -> str:
    return name[:_NAME] + ("…" if len(name) > _NAME else "")


def _subject(job: Job) -> str:
    return "a call" if job.function else "a step" if job.has_markers or job.meter else "the capture"


def _failure(report: Report) -> str | None:
    match next((each.details for each in report.findings if each.kind in KINDS), None):
        case Hang(ranks=stuck, groups=groups) as hang:
            if not (others := sum(len(group.ranks) for group in groups if not group.culprit)):
                return sentence(hang.summary)
            wait = "the other rank only waits" if others == 1 else f"the other {others:,} only wait"
            return f"Look at {ranks(stuck)}: {wait}."
        case Crash(ranks=first, brought_down=others) as crash:
            if not others:
                return sentence(crash.summary)
            return sentence(f"{ranks(first)} ended first, and brought down {ranks(others)}")
    return None


def _goodput(goodput: Goodput | None) -> str | None:
    if not (goodput and goodput.is_notable):
        return None
    part = max(goodput.lost_s, key=lambda part: goodput.lost_s[part] or 0)
    restarts = f", over {plural(goodput.restarts, 'restart')}" if goodput.restarts else ""
    useful = f"{'at most ' if goodput.redone_unknown else ''}{goodput.fraction:.0%}"
    return (
        f"Useful steps are {useful} of the job's {format_seconds(goodput.wall_s)}{restarts}. "
        f"The largest loss, {format_seconds(goodput.lost_s[part] or 0)}, is {NAMES[part]}."
    )


def _pipeline(report: Report) -> str | None:
    if not (pipeline := report.pipeline) or pipeline.bubble_fraction is None:
        return None
    share = f"{pipeline.bubble_fraction:.0%}"
    text = f"The {pipeline.stages} stages wait for each other for {share} of a step"
    if (ideal := pipeline.ideal_bubble_fraction) is not None:
        text += f"; in theory, equal stages on this {pipeline.schedule} schedule wait {ideal:.0%}"
    return " ".join([f"{text}.", *_messages(report, "imbalance")])


def _messages(report: Report, *kinds: str) -> list[str]:
    return [finding.message for finding in report.findings if finding.kind in kinds]


def _mend_first(report: Report) -> str:
    match report.findings:
        case [Finding(details=MemoryRisk(risk="out_of_memory")), *_]:
            return "Mend the lack of memory first. "
        case [Finding(kind=kind), *_] if kind in KINDS:
            return f"Mend the {kind} first. "
    return ""


def _plan(report: Report, job: Job) -> str | None:
    if not (report.plan and (now := report.step_time_ms.mean)):
        return None
    count, then = len(report.plan), report.plan[-1].predicted_ms
    fixes = "One fix" if count == 1 else f"These {count} fixes, one after the other,"
    text = _mend_first(report) + (
        f"{fixes} would take {_subject(job.training)} from {format_ms(now)} "
        f"to {format_ms(then)}, which is {1 - then / now:.0%} less."
    )
    if undone := [step for step in report.plan if step.kind == "slowdown"]:
        text += " That starts from the whole run's mean."
        if undone[-1] is not report.plan[-1]:
            pace = format_ms(undone[-1].predicted_ms)
            text += f" Undoing the slowdown restores {pace}; the rest mends what was always slow."
    return text


def _steps(job: Job) -> str | None:
    if not job.timed_ranks:
        return None
    early = [
        f"These steps are from before the slowdown at step {each.from_step:,}."
        for each in job.untraced_slowdowns
    ]
    return " ".join([*early[:1], _traced_steps(job)])


def _traced_steps(job: Job) -> str:
    noun = "call" if job.function else "step"
    counted = stack(keyed_steps(job, rank) for rank in job.timed_ranks).filter(~pl.col("excluded"))
    steps = counted.group_by("number", "repeat").agg(pl.col("time", *PARTS).mean() / 1e6)
    if len(steps) < 2:
        time = format_ms(steps["time"][0])
        return _range_of_ranks(job) or f"Only one {noun} counts, and it takes {time}."
    slowest = steps.sort("time", "number").row(-1, named=True)
    usual = steps.median().row(0, named=True)
    extra = slowest["time"] - usual["time"]
    if extra <= UNEVEN_SHARE * usual["time"]:
        least = steps.select(pl.min("time")).item()
        return (
            f"No {noun} stands out as slow: they take from {format_ms(least)} "
            f"to {format_ms(slowest['time'])}."
        )
    growth = {part: (slowest[part] or 0) - (usual[part] or 0) for part in PARTS}
    part = max(growth, key=growth.__getitem__)
    return (
        f"{noun.capitalize()} {slowest['number']} is the slowest: it takes {format_ms(extra)} more "
        f"than the median of {format_ms(usual['time'])}"
        f"{f', mostly in {part}' if growth[part] > _MOST * extra else ''}."
    )


def _range_of_ranks(job: Job) -> str | None:
    """Names no rank: only the stragglers' findings blame one."""
    own = (pl.col("time") - pl.col("communication").fill_null(0)).mean() / 1e6
    times = job.steps.group_by("rank").agg(own=own)["own"].sort()
    if len(times) < 2:
        return None
    least, most = format_ms(times[0]), format_ms(times[-1])
    return f"Apart from communication, the ranks take from {least} to {most}."


def _meter(job: Job) -> str | None:
    if not job.meter or (times := job.meter.step_time_ms).median is None:
        return None
    return (
        f"The run's median step took {format_ms(times.median)}; the fastest took "
        f"{format_ms(times.min or 0)} and the slowest {format_ms(times.max or 0)}."
    )


def _history(report: Report, job: Job) -> str | None:
    """A slowdown, or else the costliest pattern that is more than a few stray steps."""
    patterns = [each for each in report.history if each.kind in ("shift", "drift", "periodic")]
    chief = max(patterns, key=lambda each: abs(each.cost_ms), default=None)
    return next(iter(_messages(report, "slowdown")), chief.message if chief else _meter(job))


def _memory(report: Report) -> str | None:
    if not (memory := report.memory):
        return None
    known = {kind: size for kind, size in memory.kinds.items() if size and kind != "unknown"}
    if report.lead.headline or not (known and report.lead.is_memory):
        return memory.summary if memory.out_of_memory else memory.conclusion
    kind, whole = max(known, key=known.__getitem__), memory.peak_allocated_bytes
    return f"Of the {amount(whole, 'B')}, {amount(known[kind], 'B')} is {kind}."


def _ranks(report: Report, job: Job) -> str:
    messages = [each.message for each in _blaming(job, report.findings)]
    return " ".join(messages) or "No rank was found to hold up the others."


def _classes(table: pl.DataFrame, report: Report) -> str:
    (first, share), *rest = table.select("name", "share").rows()[:2]
    second = [(name, part) for name, part in rest if part >= _NOTABLE_SHARE]
    text = f"The largest class of compute is {first}, with {share:.0%} of its time"
    text += "".join(f"; {name} follows with {part:.0%}" for name, part in second) + "."
    if report.tensor_core_share is not None:
        text += f" Tensor cores run {report.tensor_core_share:.0%} of the matrix work, by time."
    return text


def _regions(table: pl.DataFrame, job: Job) -> str:
    """Goes down the tree for as long as one branch holds most of the largest region's time."""
    top, *rest = table.filter(pl.col("name") != UNCOVERED).to_dicts()
    time = f"{format_ms(top['total_ms'])} {job.per_step}"
    text = f"The largest region is {_cut(top['path'])}, with {time}."
    chief = top
    for row in rest:
        if row["depth"] <= chief["depth"] or row["total_ms"] <= _MOST * top["total_ms"]:
            break
        chief = row
    text += f" Most of that is in {_cut(chief['name'])}." if chief is not top else ""
    if (outside := table.filter(name=UNCOVERED)["total_ms"].sum()) > top["total_ms"]:
        text += f" More, {format_ms(float(outside))}, is in no region."
    return text


def _leader(name: str, row: Mapping[str, float], whole: str, noun: str = "call") -> str:
    calls = f" ({plural(int(row['count']), noun)})"
    return f"The largest share of {whole}, {row['share'] or 0:.0%}, goes to {_cut(name)}{calls}."


def _operators(table: pl.DataFrame, job: Job) -> str:
    row, first = table.filter(pl.col("name") != NO_OPERATOR).row(0, named=True), table[0]
    whole = "the device's time" if job.has_device else "the operators' time"
    if first["name"].item() != NO_OPERATOR:
        return _leader(row["name"], row, whole)
    return (
        f"The costliest operator is {_cut(row['name'])}, with {row['share'] or 0:.0%} of {whole}. "
        f"Another {first['share'].item() or 0:.0%} has no operator in the trace."
    )


def _kernels(table: pl.DataFrame) -> str:
    row = table.row(0, named=True)
    return _leader(row["short_name"], row, "the kernels' time", "run")


def _runtime(table: pl.DataFrame) -> str:
    row = table.row(0, named=True)
    text = _leader(row["name"], row, "the host's time in the runtime")
    if row["device_idle_ms"] is None or not row["total_ms"]:
        return text
    return f"{text} The device is idle for {row['device_idle_ms'] / row['total_ms']:.0%} of that."


def _collectives(table: pl.DataFrame) -> str:
    sums = table.select(pl.sum("total_ms", "exposed_ms", "wait_ms"))
    total, exposed, wait = sums.row(0)
    kinds = table.group_by("collective").agg(pl.sum("total_ms")).sort("total_ms", "collective")
    waiting = f", and {wait / total:.0%} is waiting for the last rank" if wait else ""
    return (
        f"{_cut(kinds['collective'][-1])} takes longest. Of all the time in collectives, "
        f"{exposed / (total or 1):.0%} has no compute beside it{waiting}."
    )


def _roofline(table: pl.DataFrame, report: Report, job: Job) -> str:
    if table["limit_share"].count() == 0:
        row = table.sort(pl.col("flops_per_s").fill_null(0) > 0, "total_ms").row(-1, named=True)
        rate = f"runs at {amount(row['flops_per_s'] or 0, 'FLOP/s')}"
        return f"{_called(row)} takes longest, and {rate}. The device's limit is unknown."
    lost = (pl.col("total_ms") * (1 - pl.col("limit_share"))).fill_null(0)
    row = table.with_columns(lost=lost).sort("lost").row(-1, named=True)
    if row["lost"] <= _NOTABLE_SHARE * sum(each.total_ms for each in report.classes):
        return "No operator here would save 1% of the compute time by running at the limit."
    if row["total_ms"] < _SMALL_CALL_MS * row["count"]:
        action = "make its calls fewer and larger, as they are too short to fill the device"
    elif row["limit"] == "compute":
        action = "try a narrower dtype, or larger sizes that are multiples of 128"
    else:
        fuse = "" if job.setup.xla else "fuse it with its neighbours, as torch.compile does, or "
        action = f"{fuse}move fewer bytes with a narrower dtype"
    has_fixes = any(finding.saving_ms for finding in report.findings)
    when = "After the fixes above," if has_fixes else "To gain there,"
    return (
        f"{_called(row)} loses most time against the device's limits: for "
        f"{format_ms(row['total_ms'])} in all, it reaches {row['limit_share']:.0%} of the "
        f"{row['limit']} limit. {when} {action}."
    )


def _called(row: Mapping[str, str]) -> str:
    shapes = " ".join(dict.fromkeys((row["shapes"] or "").split()))
    return _cut(row["name"]) + (f" on {_cut(shapes)}" if shapes else "")


def _functions(report: Report) -> str | None:
    if all(function.name == report.function for function in report.functions):
        return None
    chief = max(report.functions, key=lambda f: (f.step_time_ms.mean or 0) * f.step_time_ms.count)
    calls = chief.step_time_ms
    each = f"{plural(calls.count, 'call')} of {format_ms(calls.mean or 0)} on average"
    return f"{_cut(chief.name)} takes the most time, with {each}."


def _whatif(whatif: WhatIf, report: Report, job: Job) -> str:
    """The replay knows only some causes, and removes each whole, so the summary's fix leads."""
    if not whatif.trusted:
        return f"These predictions cannot be trusted: {whatif.reason}."
    if mend := _mend_first(report):
        return mend + _LIMITS
    best = (whatif.scenarios or [])[0]
    first = next((each for each in report.findings if each.saving_range_ms), None)
    saving = first.saving_range_ms if first else None
    if first and saving and not (best.remove == first.kind and best.gain_ms >= saving[0]):
        gain = format_range(*saving)
        return f"Begin with {first.problem}, whose fix would save {gain}. {_LIMITS}"
    if best.gain_ms < _SLIGHT_SHARE * whatif.step_ms:
        return f"No single cause of lost time, if it were removed, would shorten {_subject(job)}."
    problem = "the late ranks" if best.remove == "straggler" else CAUSES[best.remove].problem
    return (
        f"Without {problem}, {_subject(job)} would take "
        f"{format_ms(whatif.step_ms - best.gain_ms)} in place of {format_ms(whatif.step_ms)}. "
        "No other cause in the table costs more."
    )


def _changes(rows: list[WorkChange], diff: Diff) -> str | None:
    first = next((row for row in rows if row.name not in (UNCOVERED, NO_OPERATOR)), None)
    if not (first and first.change_ms):
        return None
    if abs(first.change_ms) < _NOTABLE_SHARE * (diff.before.step_time_ms.mean or 0):
        return "None of these changed by as much as 1% of a step."
    status = {"new": ", which is new,", "vanished": ", which is gone,"}.get(first.status, "")
    return (
        f"{_cut(first.name)}{status} changed most: from {format_ms(first.before_ms)} "
        f"to {format_ms(first.after_ms)} a step."
    )
