"""From paths to a loaded job."""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from stepscope.analysis.batches import SpillFile
from stepscope.analysis.job.job import gather
from stepscope.analysis.job.selection import FEW_RANKS, first_capture
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure.actors import find_trainers
from stepscope.analysis.model.runs.choice import choose_run, find_runs
from stepscope.analysis.rank.tables import TABLES, TOP
from stepscope.analysis.rank.window import Window
from stepscope.common.axes import parse_layout
from stepscope.common.errors import InputError, UsageError
from stepscope.common.text import compile_pattern
from stepscope.readers import formats
from stepscope.readers.source import Watcher, unpacked_size
from stepscope.store.cache import cache_folder, state_of
from stepscope.store.hangs import read_state
from stepscope.store.inputs import Rejects, find_inputs
from stepscope.store.logs import read_logs
from stepscope.store.passes import EventStore, Keeping, Task, recall_summary, summarise_file
from stepscope.store.snapshots import read_snapshots
from stepscope.store.workers import local_pool, run_all

Summary = list[Window] | InputError
MOST_HELD = 64  # files whose tables stay in memory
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
    patterns = (
        compile_pattern(marker, "--marker") if marker else None,
        compile_pattern(communication, "--communication") if communication else None,
    )
    sizes = None if layout is None else parse_layout(layout)
    rejects = Rejects()
    inputs = find_inputs(paths, rejects)
    read = read_logs([item for item in inputs if item.format == formats.METER_LOG], rejects)
    traces = [item for item in inputs if item.format in formats.TRACE_READERS]
    settings = (*patterns, cache_folder())
    tasks = [
        Task(t.path.absolute(), str(t.path), t.format, t.size, state_of(t.path), *settings)
        for t in traces
    ]
    windows: list[Window] = []
    if read and TOP in tables:  # a metered job's report also lists its layers
        tables = (*tables, "regions")
    are_few = len(tasks) <= FEW_RANKS
    room = _KEPT_EVENTS // max(len(tasks), 1) if keep_events and are_few else 0
    keeping = Keeping(tuple(tables), are_few, room)
    for item, result in zip(traces, _summaries(tasks, keeping, executor, watcher), strict=True):
        if isinstance(result, InputError):
            rejects.add(item.path, result, item.named)
        else:
            windows += result
    snapshots, notices = read_snapshots(inputs, rejects, executor, watcher)
    runs = find_runs(windows, read)
    chosen, of_runs = choose_run(runs, run)
    windows, run_state = chosen.windows, read_state(inputs, chosen, read, rejects, executor)
    if not (windows or chosen.logs or snapshots or run_state.outcome):
        raise rejects.nothing_found(paths)
    if marker and windows and not any(window.marker for window in windows):
        raise UsageError(f"--marker: no range, operator or module matches {marker!r}")
    job = gather(chosen, [*rejects.notices(), *of_runs, *notices, *run_state.notices])
    job = replace(job, snapshots=snapshots, stated_layout=sizes, state=run_state)
    if trainers := find_trainers(runs, chosen):  # which say the same more clearly
        kept = [each for each in job.notices if each.kind not in ("several_runs", "shared_log")]
        job = replace(job, trainers=trainers, notices=kept)
    first, fetch = first_capture(job), EventStore(tasks, executor).fetch
    files, whole = [item.path for item in inputs], None if first is job else job
    return LoadedJob(first, files, fetch, whole)


def _summaries(
    tasks: list[Task], keeping: Keeping, executor: Executor | None, watcher: Watcher
) -> list[Summary]:
    """What the cache has ready is taken here, since that is quicker than starting a worker."""
    spill_file = SpillFile()

    def kept(summary: Summary) -> Summary:
        if isinstance(summary, InputError) or len(tasks) <= MOST_HELD:
            return summary
        return [window.spilled(spill_file) for window in summary]

    recalled = [kept(recall_summary(task, keeping.tables) or []) for task in tasks]
    missed = [task for task, windows in zip(tasks, recalled, strict=True) if not windows]
    advance = watcher(sum(task.size for task in missed))

    def arrived(index: int, summary: Summary) -> Summary:
        advance(missed[index].size)
        return kept(summary)

    sizes = (unpacked_size(task.path) for task in missed)
    with nullcontext(executor) if executor else local_pool([*sizes]) as pool:
        if pool:
            made = run_all(pool, summarise_file, [(task, keeping) for task in missed], arrived)
        else:
            made = [kept(summarise_file(task, keeping, advance)) for task in missed]
    made.reverse()
    return [windows or made.pop() for windows in recalled]
