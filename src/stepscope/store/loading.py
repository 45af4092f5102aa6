"""From paths to a loaded job."""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from stepscope.analysis.job.job import gather
from stepscope.analysis.job.selection import FEW_RANKS, first_capture
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure.actors import find_trainers
from stepscope.analysis.model.runs.choice import choose_run, find_runs
from stepscope.analysis.rank.memory.snapshot import of_snapshot
from stepscope.analysis.rank.memory.usage import MemoryUsage
from stepscope.analysis.rank.tables import TABLES, TOP
from stepscope.common.axes import parse_layout
from stepscope.common.errors import Notice, UsageError
from stepscope.common.text import compile_pattern
from stepscope.readers import formats, meter_log, snapshot
from stepscope.readers.source import Progress, Watcher
from stepscope.store.cache import cache_folder
from stepscope.store.hangs import read_state
from stepscope.store.inputs import Input, InputFiles
from stepscope.store.passes import Passes
from stepscope.store.spilling import Scratch, Spilled, spill
from stepscope.store.workers import pool_for
from stepscope.trace.meter_schema import MeterLog

LONG_LOG_BYTES = 16 << 20
_KEPT_EVENTS = 4_000_000  # of all files together, so that they need not be parsed again


def read_job(
    paths: Sequence[Path],
    marker: str | None = None,
    communication: str | None = None,
    executor: Executor | None = None,
    tables: Collection[str] = tuple(TABLES),
    watcher: Watcher = lambda total: lambda size: None,
    run: int | None = None,
    layout: str | None = None,
    keep_events: bool = True,
) -> LoadedJob:
    """A command makes only the `tables` that it needs. One that looks at no more events than a
    report replays saves memory with `keep_events` false."""
    if not paths:
        raise UsageError("name at least one file or folder to read")
    steps = compile_pattern(marker, "--marker") if marker else None
    kernels = compile_pattern(communication, "--communication") if communication else None
    sizes = None if layout is None else parse_layout(layout)
    inputs = InputFiles(paths, watcher)
    logs = _read_logs(inputs)
    traces = {file.shown_as: file for file in inputs.of(*formats.TRACE_READERS)}
    are_few = len(traces) <= FEW_RANKS
    passes = Passes(
        marker=steps,
        communication=kernels,
        cache=cache_folder(),
        # A metered job's report also lists its layers.
        tables=(*tables, "regions") if logs and TOP in tables else tuple(tables),
        keeps_central_steps=are_few,
        kept_events=_KEPT_EVENTS // max(len(traces), 1) if keep_events and are_few else 0,
    )
    windows = passes.windows(inputs, executor)
    # On this machine one at a time, since a loaded snapshot takes many times its file's size.
    by_file = inputs.read(_read_snapshot, inputs.of(formats.SNAPSHOT), executor)
    snapshots = [usage for devices in by_file.values() for usage, _ in devices]
    notices = [each for devices in by_file.values() for _, found in devices for each in found]
    runs = find_runs(windows, logs)
    chosen, of_runs = choose_run(runs, run)
    windows, run_state = chosen.windows, read_state(inputs, chosen, logs, executor)
    if not (windows or chosen.logs or snapshots or run_state.outcome):
        raise inputs.nothing_found()
    if marker and windows and not any(window.marker for window in windows):
        raise UsageError(f"--marker: no range, operator or module matches {marker!r}")
    job = gather(chosen, [*inputs.notices(), *of_runs, *notices, *run_state.notices])
    job = replace(job, snapshots=snapshots, stated_layout=sizes, state=run_state)
    if trainers := find_trainers(runs, chosen):  # which say the same more clearly
        kept = [each for each in job.notices if each.kind not in ("several_runs", "shared_log")]
        job = replace(job, trainers=trainers, notices=kept)
    first, files = first_capture(job), [Path(file.shown_as) for file in inputs.files]
    fetch = partial(passes.fetch, traces, executor)
    return LoadedJob(first, files, fetch, None if first is job else job)


def _read_snapshot(file: Input, _: Progress | None) -> list[tuple[MemoryUsage, list[Notice]]]:
    return [of_snapshot(replace(each, source=file.shown_as)) for each in snapshot.read(file.path)]


def _read_logs(inputs: InputFiles) -> list[MeterLog]:
    """If some are long, they are read side by side, and the steps are kept out of memory."""
    files, scratch = inputs.of(formats.METER_LOG), None
    long = [file.size for file in files if file.size >= LONG_LOG_BYTES]
    with suppress(OSError):
        scratch = Scratch() if long else None
    with pool_for(long) as pool:
        logs = list(inputs.read(partial(_read_log, scratch), files, pool).values())
    for log in logs:  # a worker's copy of the scratch folder does not keep it alive
        if scratch and isinstance(log.table, Spilled):
            log.table = replace(log.table, scratch=scratch)
    return logs


def _read_log(scratch: Scratch | None, file: Input, progress: Progress | None) -> MeterLog:
    log = meter_log.read(file.path, progress)
    log.source, log.notices = file.shown_as, [replace(n, source=file.shown_as) for n in log.notices]
    if scratch and len(log.steps):
        with suppress(OSError):  # with no room on the disk, they stay in memory
            log.table = spill(log.steps, scratch)
    return log
