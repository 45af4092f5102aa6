"""Cuts meter logs down to chosen attempts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from stepscope.analysis.model.runs.attempts import Attempt, counted
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.common.errors import Notice
from stepscope.common.text import plural
from stepscope.trace.meter_schema import MeterLog


def logs_of(attempts: Sequence[Attempt]) -> list[MeterLog]:
    """Returns one log a rank, even if it wrote several files. All ranks number an attempt alike."""
    by_rank: defaultdict[int, dict[int, RankProcess]] = defaultdict(dict)
    for number, attempt in enumerate(attempts):
        for process in attempt.processes:
            by_rank[process.rank][number] = process
    return [_joined(by_rank[rank]) for rank in sorted(by_rank)]


def counted_logs(attempts: Sequence[Attempt]) -> list[MeterLog]:
    """Returns one log a rank, with the attempts whose steps the figures take together."""
    return [log for log in logs_of(counted(attempts)) if len(log.steps)]


def log_notices(read: Sequence[MeterLog], logs: Sequence[MeterLog]) -> list[Notice]:
    """`logs` is what the figures use of those that were read."""
    merged: dict[tuple[str, str], Notice] = {}  # every rank warns of the same things
    for notice in (notice for log in read for notice in log.notices):
        same = merged.get(key := (notice.kind, notice.message))
        merged[key] = replace(same, count=same.count + notice.count) if same else notice
    notices = list(merged.values())
    if dropped := sum(len(log.steps) for log in read) - sum(len(log.steps) for log in logs):
        kind, why = "meter_layout_changed", "they ran on another number of ranks"
        if len({(a.world_size or 1, a.replicas) for log in read for a in log.attempts}) == 1:
            kind = "earlier_attempts"
            why = (
                "the job failed, and nothing shows that the next start resumed it. "
                "If it did, give its Meter first_step="
            )
        message = f"left {plural(dropped, 'earlier step')} out of the step times, because {why}"
        notices.append(Notice(kind, None, dropped, message))
    world_size = logs[0].attempts[-1].world_size if logs else None
    if world_size and len(logs) < world_size:
        message = f"throughput covers only the {len(logs)} of {world_size} ranks with a meter log"
        notices.append(Notice("meter_ranks_missing", None, world_size - len(logs), message))
    if logs and all(log.steps["excluded"].null_count() == 0 for log in logs):
        why = "all were warm-up, counted or profiled; run more steps"
        if any((log.steps["excluded"] == "unsynced").any() for log in logs):
            why = "JAX ran them later; call step.wait_for(outputs) in each"
        message = f"the meter timed no step: {why}"
        notices.append(Notice("no_timed_steps", None, 1, message))
    return notices


def _joined(processes: dict[int, RankProcess]) -> MeterLog:
    parts = {n: (p.log, p.logged) for n, p in processes.items() if p.log and p.logged}
    files = list({log.source: log for log, _ in parts.values()}.values())
    numbers = [logged.index for _, logged in parts.values()]
    if len(files) == 1 and list(parts) == numbers == [each.index for each in files[0].attempts]:
        return files[0]
    pauses = [_numbered(process.logged_pauses, number) for number, process in processes.items()]
    attempts = [replace(logged, index=number) for number, (_, logged) in parts.items()]
    # The warnings of the attempts that are left out go with them.
    others = {w.message for log in files for each in log.attempts for w in each.warnings}
    others -= {warning.message for each in attempts for warning in each.warnings}
    return replace(
        files[-1],
        attempts=attempts,
        table=partial(_steps, processes),
        pauses=pl.concat(pauses),
        notices=[each for log in files for each in log.notices if each.message not in others],
    )


def _steps(processes: dict[int, RankProcess]) -> pl.DataFrame:
    parts = (
        _numbered(process.log.steps.slice(process.rows.start, len(process.rows)), number)
        for number, process in processes.items()
        if process.log
    )
    return pl.concat(parts, how="diagonal_relaxed", rechunk=False)


def _numbered(frame: pl.DataFrame, number: int) -> pl.DataFrame:
    return frame.with_columns(attempt=pl.lit(number, frame.schema["attempt"]))
