"""The document of `diff --json`. Its keys are public; docs/reference.md lists them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl
from msgspec import Struct

from stepscope.analysis.documents.diff.changes import (
    BreakdownChange,
    Gate,
    MemoryChange,
    TimeChange,
    breakdown_change,
    gate,
    memory_change,
    time_change,
)
from stepscope.analysis.documents.diff.sides import (
    LISTINGS,
    Side,
    Timing,
    common_path,
    has_timed_steps,
    side_of,
)
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.selection import has_stacks
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure import meter
from stepscope.analysis.measure.work import WorkChange
from stepscope.analysis.measure.work import changes as changes_in_work
from stepscope.analysis.model.statistics import Times
from stepscope.common.errors import InputError, Notice, UsageError, gravest_first
from stepscope.common.text import format_bytes, format_ms, format_rate, plural
from stepscope.trace.meter_schema import AMOUNT, MeterLog

_OTHER_AMOUNT_SHARE = 0.02
_MORE_DATA = 1.25
_PART_WORDS = {
    "rest": "outside input",
    "communication": "in communication, or waiting for late ranks",
}
_MAIN_PART_SHARE = 0.5
_ENDINGS: dict[str | None, str] = {"failed": "crashed", "hung": "hung", "killed": "was killed"}


class SideEntry(Struct, kw_only=True):
    source: str
    step_time_ms: Times
    step_time_from: str | None = None
    steps: int = 0
    ranks: int
    devices: list[str] = []
    tokens_per_s: float | None = None
    samples_per_s: float | None = None
    mfu: float | None = None


class Diff(Struct, kw_only=True):
    format_version: int = 1
    verdict: str
    before: SideEntry
    after: SideEntry
    change: TimeChange | None = None  # None where only memory can be compared
    gate: Gate | None
    breakdown: BreakdownChange | None = None
    work_time_on: str = "device"
    regions: list[WorkChange] | None = None
    operators: list[WorkChange] | None = None
    host_operators: list[WorkChange] | None = None
    kernels: list[WorkChange] | None = None
    memory: MemoryChange | None
    unknown: dict[str, str]  # why a key is null
    warnings: list[Notice]


def check_limit(fail_above: float | None) -> None:
    if fail_above is not None and not 0 <= fail_above < math.inf:
        raise UsageError(f"--fail-above takes a percentage of 0 or more, not {fail_above}")


def compare(first: LoadedJob, second: LoadedJob, fail_above: float | None = None) -> Diff:
    """`fail_above` is a percentage."""
    check_limit(fail_above)
    memory, ending = memory_change(first.job, second.job), _ENDINGS.get(second.job.state.status)
    failed = None
    if ending and fail_above is not None:
        failed = Gate(fail_above, "failed", f"the run after {ending}")
    untimed = [run.job for run in (first, second) if not has_timed_steps(run.job)]
    if untimed and all(job.snapshots for job in untimed) and fail_above is None:
        if isinstance(memory, str):
            sources = " and ".join(common_path(run.job.sources) for run in (first, second))
            raise InputError(f"{sources}: have no steps to compare, and {memory}")
        return _untimed(first.job, second.job, memory.verdict, memory, None)
    if failed and not has_timed_steps(second.job):
        return _untimed(first.job, second.job, f"The run after {ending}.", None, failed)
    both_traced = all(len(loaded.job.steps) for loaded in (first, second))
    before, after = side_of(first, both_traced), side_of(second, both_traced)
    old, new = _like_with_like(before, after)
    change = time_change(old, new)
    breakdown = None
    is_outdated = any(side.job.untraced_slowdowns for side in (before, after))
    if before.traced_steps and after.traced_steps and not is_outdated:
        breakdown = breakdown_change(before.traced_steps, after.traced_steps)
    breakdown = breakdown or breakdown_change(old, new)
    found = {name: _listing(name, before, after) for name in LISTINGS}
    if isinstance(found["regions"], str):
        found["regions"] = _metered_regions(before.job, after.job) or found["regions"]
    unknown = {name: why for name, why in found.items() if isinstance(why, str)}
    listings: dict[str, Any] = {name: found[name] for name in found if name not in unknown}
    if breakdown is None:
        unknown["breakdown"] = "a run has lost its device events, or did not time its input"
    if isinstance(memory, str):
        unknown["memory"] = memory
    notices = [*_unlike(before, after, old, new), *_own_notices(before.notices, after.notices)]
    verdict, judged, per = _verdict(old, new, change, breakdown), change, ""
    if old.basis == new.basis == "meter" and (other := _other_work(before.job, after.job)):
        name, was, now = other
        judged, per = time_change(old, new, now / was), f" per {name.removesuffix('s')}"
        verdict = _of_throughput(old, new, judged, other)
    return Diff(
        verdict=f"The run after {ending}. {verdict}" if ending else verdict,
        before=_describe(before, old),
        after=_describe(after, new),
        change=change,
        gate=None if fail_above is None else failed or gate(judged, fail_above, per),
        breakdown=breakdown,
        work_time_on="device" if before.job.has_device and after.job.has_device else "host",
        **listings,
        memory=None if isinstance(memory, str) else memory,
        unknown=unknown,
        warnings=gravest_first(notices),
    )


def _untimed(
    before: Job, after: Job, verdict: str, memory: MemoryChange | None, gate: Gate | None
) -> Diff:
    old, new = (
        SideEntry(
            source=common_path(job.sources or ["."]),
            step_time_ms=Times.of(pl.Series(dtype=pl.Int64)),
            ranks=len({usage.rank for usage in job.memory}),
        )
        for job in (before, after)
    )
    return Diff(
        verdict=verdict,
        before=old,
        after=new,
        gate=gate,
        memory=memory,
        unknown=dict.fromkeys(("change", "breakdown", *LISTINGS), "a run has no timed step"),
        warnings=gravest_first(_own_notices(before.notices, after.notices)),
    )


def _like_with_like(before: Side, after: Side) -> tuple[Timing, Timing]:
    if before.metered and after.metered:
        return before.metered, after.metered
    old, new = (side.traced_steps or side.metered or side.traced for side in (before, after))
    assert old and new
    return old, new


def _describe(side: Side, timing: Timing) -> SideEntry:
    summary = side.job.meter if timing.basis == "meter" else None
    return SideEntry(
        source=side.source,
        step_time_ms=timing.times,
        step_time_from=timing.basis,
        steps=len(timing.samples_ms),
        ranks=len(timing.ranks),
        devices=timing.devices,
        tokens_per_s=summary.rates["tokens"] if summary else None,
        samples_per_s=summary.rates["samples"] if summary else None,
        mfu=summary.mfu if summary else None,
    )


def _listing(name: str, before: Side, after: Side) -> list[WorkChange] | str:
    """Returns how the entries of one of `LISTINGS` changed, or why that is not known."""
    sides = {"before": before, "after": after}

    def who(lacking: list[str]) -> str:
        return "neither run has" if len(lacking) == 2 else f"the run {lacking[0]} has no"

    if untraced := [label for label, side in sides.items() if not side.traced]:
        return f"{who(untraced)} traced steps"
    no_device = [label for label, side in sides.items() if not side.job.has_device]
    needs_device = name in ("kernels", "host_operators") or (name, len(no_device)) == ("regions", 1)
    if no_device and needs_device:
        return f"{who(no_device)} device work"
    key = "host_operators" if name == "operators" and no_device else name
    if empty := [label for label, side in sides.items() if side.listings[key].is_empty()]:
        return f"{who(empty)} {name.replace('_', ' ')} in its steps"
    return changes_in_work(before.listings[key], after.listings[key])


def _metered_regions(*jobs: Job) -> list[WorkChange]:
    rows = [[(r.name, r.mean_ms, None) for r in job.meter.regions] for job in jobs if job.meter]
    if len(rows) < 2 or not all(rows):
        return []
    schema = {"name": str, "ms": float, "calls": float}
    return changes_in_work(*(pl.DataFrame(each, schema, orient="row") for each in rows))


def _verdict(
    old: Timing, new: Timing, change: TimeChange, breakdown: BreakdownChange | None
) -> str:
    if (old.basis == "capture") != (new.basis == "capture"):
        whole, steps = (old, new) if old.basis == "capture" else (new, old)
        return (
            f"Not comparable: one run is a whole capture of {format_ms(whole.mean_ms)}, and the "
            f"other has steps of {format_ms(steps.mean_ms)}. Name the steps of both with --marker."
        )
    if not change.ms:
        return f"No change: a step takes {format_ms(new.mean_ms)}."
    times = f"{format_ms(old.mean_ms)} before, {format_ms(new.mean_ms)} after"
    if change.beyond_noise is False:
        spread = f"{change.share:+.1%} ± {change.margin_share:.1%}"
        return f"No change beyond the noise: {times} ({spread})."
    noise = "noise unknown" if change.noise_unknown else f"± {change.margin_share:.1%}"
    amount = f"{abs(change.share):.1%} {'more' if change.ms > 0 else 'less'} time"
    verdict = f"{'Slower' if change.ms > 0 else 'Faster'}: {amount} a step ({noise}), {times}."
    # Profiled steps explain the metered ones only if they changed alike.
    if breakdown and breakdown.change_ms / change.ms > _MAIN_PART_SHARE:
        shares = {p: r.change_ms / breakdown.change_ms for p, r in breakdown.parts.items()}
        part = max(shares, key=lambda name: shares[name])
        if shares[part] > _MAIN_PART_SHARE:
            verdict += f" Most of that is {_PART_WORDS.get(part, f'in {part}')}."
    return verdict


def _other_work(before: Job, after: Job) -> tuple[str, float, float] | None:
    """Returns an amount's name, and how much of it a step of each whole job has, if they differ."""
    for name in ("tokens", "samples"):
        was, now = (
            ((job.meter and job.meter.rates[name]) or 0) * job.metered_ms / 1e3
            for job in (before, after)
        )
        if was and now:
            return (name, was, now) if abs(now / was - 1) > _OTHER_AMOUNT_SHARE else None
    return None


def _of_throughput(
    old: Timing, new: Timing, change: TimeChange, work: tuple[str, float, float]
) -> str:
    name, was, now = work
    word = "Slower" if change.ms > 0 else "Faster"
    rates = [format_rate(1e3 * n / each.mean_ms) for n, each in ((was, old), (now, new))]
    return (
        f"{'No change beyond the noise' if change.beyond_noise is False else word}: {rates[0]} "
        f"{name}/s before, {rates[1]} after. A step has {was:,.0f} {name} in "
        f"{format_ms(old.mean_ms)} before, and {now:,.0f} in {format_ms(new.mean_ms)} after."
    )


def _unlike(before: Side, after: Side, old: Timing, new: Timing) -> Iterator[Notice]:
    """What makes the two step times mean different things."""
    if (old.basis == "meter") != (new.basis == "meter"):
        profiled = "after" if old.basis == "meter" else "before"
        message = (
            f"only the run {profiled} was measured under a profiler, which slows steps: "
            "part of the change is the profiler's. Meter both runs, or profile both"
        )
        yield Notice("profiled_and_unprofiled", None, 1, message)
    subjects = [_subject(before, old), _subject(after, new)]
    if subjects[0] != subjects[1]:
        yield Notice("different_steps", None, 1, "compares {} with {}".format(*subjects))
    for label, side in (("before", before), ("after", after)):
        for slowdown in side.job.untraced_slowdowns[:1]:
            message = (
                f"the run {label} slowed down at step {slowdown.from_step:,}, after its profiled "
                "steps, so its operators, kernels and timeline do not show that"
            )
            yield Notice("traced_before_slowdown", None, 1, message)
    stacked = [has_stacks(side.job) for side in (before, after)]
    if before.traced and after.traced and stacked[0] != stacked[1]:
        message = (
            f"only the trace {'before' if stacked[0] else 'after'} has Python stacks, whose "
            "recording adds to the host's time in the breakdown"
        )
        yield Notice("stacks_on_one_side", None, 1, message)
    counts = [len(timing.ranks) for timing in (old, new)]
    if counts[0] != counts[1]:
        message = f"{plural(counts[0], 'rank')} before and {counts[1]:,} after; times are per rank"
        yield Notice("different_ranks", None, 1, message)
    if old.devices and new.devices and old.devices != new.devices:
        message = f"{', '.join(old.devices)} before and {', '.join(new.devices)} after"
        yield Notice("different_devices", None, 1, message)
    for name in ("tokens", "samples"):
        was, now = (_amount_per_step(side.job.logs, name) for side in (before, after))
        if was and now and abs(now / was - 1) > _OTHER_AMOUNT_SHARE:
            sizes = f"{was:,.0f} {name} before and {now:,.0f} after"
            yield Notice("different_batches", None, 1, f"a step has {sizes}: judge by throughput")
            return
    was, now = (_uploads_per_step(side.job) for side in (before, after))
    if was and now and old.basis == new.basis == "trace" and max(was / now, now / was) > _MORE_DATA:
        sizes = f"{format_bytes(was)} before and {format_bytes(now)} after"
        message = f"a step uploads {sizes}: if its batch differs, judge by throughput"
        yield Notice("different_batches", None, 1, message)


def _uploads_per_step(job: Job) -> float:
    uploads = pl.col("name").str.contains("HtoD")
    rows = job.evidence.filter(uploads, cause="copy", level="bytes")
    return int(rows["count"].sum()) / max(len(job.steps), 1)


def _subject(side: Side, timing: Timing) -> str:
    if timing.basis == "capture":
        return "a whole capture"
    function = side.job.function
    return f"calls of {function}" if function and timing.basis == "trace" else "steps"


def _amount_per_step(logs: list[MeterLog], name: str) -> float | None:
    column = AMOUNT + name
    known = (meter.timed_steps(log, column)[column] for log in logs if name in log.amounts)
    sums = [(float(amounts.sum()), amounts.count()) for amounts in known]
    count = sum(count for _, count in sums)
    return sum(total for total, _ in sums) / count if count else None


def _own_notices(before: list[Notice], after: list[Notice]) -> Iterator[Notice]:
    for label, notices in (("before", before), ("after", after)):
        for notice in notices:
            yield replace(notice, message=f"{notice.message} (in the run {label})")
