"""Cuts a run down to a range of its steps, so that `diff` can compare two parts of one run."""

from dataclasses import replace

from stepscope.analysis.documents.diff.sides import has_timed_steps
from stepscope.analysis.documents.metered_steps import is_among
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.model.ranks import Rank
from stepscope.analysis.model.runs.attempts import find_attempts
from stepscope.analysis.model.runs.logs import counted_logs
from stepscope.analysis.rank.window import Window, summarise
from stepscope.common.errors import UsageError
from stepscope.common.text import format_steps
from stepscope.trace.meter_schema import MeterLog


def only_steps(loaded: LoadedJob, steps: range | None) -> LoadedJob:
    """Captures that were taken on demand count too."""
    if steps is None:
        return loaded
    whole = loaded.with_all_captures
    ranks = []
    for rank in whole.job.ranks:
        windows = (_window(whole, window, steps) for window in rank.windows)
        logs = (_log(log, steps) for log in rank.logs)
        ranks.append(Rank(rank.number, tuple(filter(None, windows)), tuple(filter(None, logs))))
    ranks = [rank for rank in ranks if rank.windows or rank.logs]
    attempts = find_attempts(log for rank in ranks for log in rank.logs)
    job = replace(whole.job, ranks=ranks, logs=counted_logs(attempts), snapshots=[])
    if not has_timed_steps(job):
        raise UsageError(f"steps {format_steps(steps)} hold no timed step; {_extent(whole)}")
    return LoadedJob(job, whole.inputs, whole.fetch, steps=steps)


def _log(log: MeterLog, steps: range) -> MeterLog | None:
    kept = log.steps.select(is_among(steps)).to_series()
    if not kept.any():
        return None
    pauses = log.pauses.filter(is_among(steps))
    first, count = int(kept.arg_max() or 0), int(kept.sum())
    if kept.slice(first, count).all():  # as nearly always; a slice of a long log is no copy
        return replace(log, table=lambda: log.steps.slice(first, count), pauses=pauses)
    return replace(log, table=log.steps.filter(kept), pauses=pauses)


def _window(loaded: LoadedJob, window: Window, steps: range) -> Window | None:
    inside = window.steps.filter(is_among(steps))
    if window.marker is None or window.function or inside["excluded"].all():
        return None
    if len(inside) == len(window.steps):
        return window
    [trace] = loaded.fetch([(window, inside["step"].to_list())])
    return summarise(trace, window.index, window.tables)


def _extent(loaded: LoadedJob) -> str:
    frames = [log.steps for log in loaded.job.logs] or [loaded.job.steps]
    numbers = [f["step"][at] for f in frames if len(f) and "step" in f.columns for at in (0, -1)]
    if not numbers:
        return "the run has none"
    return f"the run has steps {min(numbers):,} to {max(numbers):,}"
