"""The documents of `steps --json` and `report --json`. Their keys are public."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from stepscope.analysis import lateness
from stepscope.analysis.breakdown import PARTS
from stepscope.analysis.findings.finding import Finding, largest_first
from stepscope.analysis.findings.lost_time import find_lost_time
from stepscope.analysis.findings.stragglers import find_stragglers
from stepscope.analysis.findings.uneven import find_uneven_steps
from stepscope.analysis.job import Job
from stepscope.analysis.ranks import Rank, stack
from stepscope.analysis.replay.engine import Replay
from stepscope.analysis.replay.predictions import accuracy, with_replayed_savings
from stepscope.analysis.statistics import is_uneven, mean_breakdown, time_statistics, to_ms
from stepscope.analysis.utilisation import FlopOptions, utilisation
from stepscope.analysis.verdict import verdict
from stepscope.common.errors import Notice
from stepscope.common.text import format_ms
from stepscope.readers.meter_log import MeterLog

FORMAT_VERSION = 1
_TOTALS = ("busy", "compute", "communication", "exposed_communication")
# These change what the numbers mean, so they come first where there is room for only a few.
_GRAVEST = ("unreadable", "truncated", "device_events_lost", "rank_conflict", "several_runs")


def steps_document(job: Job, logs: list[MeterLog], options: FlopOptions) -> dict[str, Any]:
    return _document(job, logs, options, with_breakdowns=False)


def full_document(
    job: Job, logs: list[MeterLog], options: FlopOptions, replay: Replay | None
) -> dict[str, Any]:
    document = _document(job, logs, options, with_breakdowns=True)
    findings = [*find_stragglers(lateness.of_traces(job)), *find_lost_time(job)]
    if replay:
        findings = with_replayed_savings(findings, job, replay)
    findings += find_uneven_steps(job.steps)
    document |= {
        "breakdown_ms": mean_breakdown(job.steps),
        "replay": accuracy(job, replay) if replay else None,
        "findings": [asdict(finding) for finding in largest_first(findings)],
    }
    return {"format_version": FORMAT_VERSION, "verdict": verdict(document), **document}


def warning_list(notices: Iterable[Notice]) -> list[dict[str, Any]]:
    ordered = sorted(dict.fromkeys(notices), key=lambda notice: notice.kind not in _GRAVEST)
    return [asdict(notice) for notice in ordered]


def _document(
    job: Job, logs: list[MeterLog], options: FlopOptions, with_breakdowns: bool
) -> dict[str, Any]:
    times = time_statistics(job.steps["time"])
    devices = {rank.identity.device for rank in job.timed_ranks}
    usage, notices = utilisation(
        job, times["mean"], options, devices.pop() if len(devices) == 1 else None
    )
    if is_uneven(times):
        message = f"steps are uneven: median {format_ms(times['median'])}, mean {format_ms(times['mean'])}"
        notices.append(Notice("uneven_steps", None, 1, message))
    offsets = job.matching.offsets if with_breakdowns else {}
    return {
        "format_version": FORMAT_VERSION,
        "step_time_ms": times,
        "step_time_from": "trace" if any(rank.marker for rank in job.ranks) else "capture",
        **usage,
        "profiler_overhead": None,
        "meter": None,
        "function": job.ranks[0].captures[0].function if job.ranks else None,
        "ranks": [_rank(rank, with_breakdowns, offsets) for rank in job.ranks],
        "functions": [_function(*item, with_breakdowns) for item in job.functions.items()],
        "warnings": warning_list([*job.notices, *notices]),
    }


def _function(name: str, ranks: Sequence[Rank], with_breakdowns: bool) -> dict[str, Any]:
    calls = stack(rank.counted for rank in ranks)
    return {
        "name": name,
        "ranks": [rank.number for rank in ranks],
        "step_time_ms": time_statistics(calls["time"]),
        **({"breakdown_ms": mean_breakdown(calls)} if with_breakdowns else {}),
    }


def _rank(rank: Rank, with_breakdowns: bool, offsets: dict[int, int]) -> dict[str, Any]:
    totals = [capture.totals for capture in rank.captures if capture.totals]
    steps = []
    for row in rank.steps.select("step", "time", "excluded", *PARTS).iter_rows(named=True):
        step = {"step": row["step"], "time_ms": row["time"] / 1e6, "excluded": row["excluded"]}
        if with_breakdowns:
            step["breakdown_ms"] = {part: to_ms(row[part]) for part in PARTS}
        steps.append(step)
    diagnosis = {
        "breakdown_ms": mean_breakdown(rank.counted),
        "clock_offset_ms": to_ms(offsets.get(rank.number)),
    }
    return {
        "rank": rank.number,
        "source": rank.identity.source,
        "sources": list(dict.fromkeys(capture.identity.source for capture in rank.captures)),
        "host": rank.identity.host_name,
        "device": rank.identity.device,
        "step_marker": rank.marker,
        "device_events": sum(capture.device_events for capture in rank.captures),
        "totals_ms": {k: sum(t[k] for t in totals) / 1e6 if totals else None for k in _TOTALS},
        "step_time_ms": time_statistics(rank.counted["time"]),
        **(diagnosis if with_breakdowns else {}),
        "steps": steps,
    }
