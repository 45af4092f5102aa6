"""Loads a job for a command, with a progress bar, and prints a document or rows."""

import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import RenderableType
from rich.text import Text

from stepscope.analysis.loaded import LoadedJob
from stepscope.cli.streams import ReaderGone
from stepscope.readers.source import Watcher
from stepscope.render.formats import as_json, rows_as_csv, rows_as_json
from stepscope.render.terminal.console import console, warn
from stepscope.store.loading import read_job
from stepscope.store.workers import dask_executor

_QUIET_SECONDS = 0.5
_ROWS_AT_ONCE = 1024


@contextmanager
def opened(
    paths: Sequence[Path],
    reading: dict[str, Any],
    tables: Collection[str] = (),
    keep_events: bool = False,
) -> Iterator[LoadedJob]:
    """The job with just these tables. Its cluster, if any, stays connected in the block."""
    scheduler, patterns = reading["scheduler"], (reading["marker"], reading["communication"])
    with dask_executor(scheduler) if scheduler else nullcontext() as executor:
        with _progress_bar() as watcher:
            choices = reading["run"], reading["layout"]
            loaded = read_job(paths, *patterns, executor, tables, watcher, *choices, keep_events)
        yield loaded


def show(document: Any, json: bool, view: Callable[[int], RenderableType]) -> None:
    """Prints a document and its warnings. `view` draws it for a terminal of the given width."""
    with suppress(ReaderGone):  # the warnings and a gate's status hold under `| head` too
        if json:
            print(as_json(document))
        else:
            console().print(view(console().width))
    warn(document.warnings)


def print_rows(
    batches: Iterable[pl.DataFrame],
    json: bool,
    csv: bool,
    limit: int | None,
    view: Callable[[pl.DataFrame, int, int], Text],
    if_empty: str,
) -> None:
    """There must be a batch, if only an empty one. JSON and CSV are printed as the rows come."""
    if json or csv:
        pieces = _pieces(batches, limit or sys.maxsize)
        sys.stdout.writelines(rows_as_json(pieces) if json else rows_as_csv(pieces))
    elif (rows := pl.concat(batches)).is_empty():
        print(if_empty)
    else:
        console().print(view(rows, 25 if limit is None else limit, console().width), soft_wrap=True)


def _pieces(batches: Iterable[pl.DataFrame], limit: int) -> Iterator[pl.DataFrame]:
    for batch in batches:
        yield from batch.head(limit).iter_slices(_ROWS_AT_ONCE) if len(batch) else [batch]
        if (limit := limit - len(batch)) <= 0:
            return


@contextmanager
def _progress_bar() -> Iterator[Watcher]:
    """Appears on a terminal only, and only once reading takes a while."""
    if not sys.stderr.isatty():
        yield lambda total: lambda size: None
        return
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console(stderr=True), transient=True, auto_refresh=False)
    task, due = bar.add_task(""), time.monotonic() + _QUIET_SECONDS

    def advance(size: int) -> None:
        nonlocal due
        bar.advance(task, size)
        if time.monotonic() >= due:
            due = time.monotonic() + 0.1
            bar.start()
            bar.refresh()

    def watch(total: int) -> Callable[[int], None]:
        bar.update(task, completed=0, total=total)
        return advance

    try:
        yield watch
    finally:
        if bar.live.is_started:
            bar.stop()
