"""`load` and `Run`: the reading side for notebooks and programs."""

import os
import warnings
from collections.abc import Iterable
from concurrent.futures import Executor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from stepscope.analysis.documents.diff import compare
from stepscope.analysis.documents.diff.sides import only_steps
from stepscope.analysis.documents.report import FlopOptions, as_plain, full_report, step_list
from stepscope.analysis.documents.whatif import predict
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.rank.event_table import event_table
from stepscope.analysis.replay.changes import Change
from stepscope.common.text import parse_range
from stepscope.store.cache import state_of
from stepscope.store.loading import read_job

if TYPE_CHECKING:
    from stepscope.store.sql.database import Database

PathLike = str | os.PathLike[str]


class Run:
    """What `stepscope.load` returns."""

    def __init__(self, loaded: LoadedJob) -> None:
        self._as_loaded = loaded
        self._states = {path.absolute(): state_of(path) for path in loaded.inputs}

    @property
    def _loaded(self) -> LoadedJob:
        if changed := [path for path, state in self._states.items() if state_of(path) != state]:
            self._states = {}  # once is enough
            message = (
                f"{changed[0]} has changed since it was loaded; this Run describes it as it was"
            )
            warnings.warn(f"stepscope: {message}", stacklevel=3)
        return self._as_loaded

    def report(
        self,
        *,
        flops_per_step: float | None = None,
        peak_flops: float | None = None,
        dtype: str | None = None,
    ) -> dict[str, Any]:
        """The document of `stepscope report --json`."""
        return as_plain(full_report(self._loaded, FlopOptions(flops_per_step, peak_flops, dtype)))

    def steps(
        self,
        *,
        flops_per_step: float | None = None,
        peak_flops: float | None = None,
        dtype: str | None = None,
    ) -> dict[str, Any]:
        """The document of `stepscope steps --json`."""
        options = FlopOptions(flops_per_step, peak_flops, dtype)
        return as_plain(step_list(self._loaded.job, options))

    def table(self, name: str, *, by_shape: bool = False) -> pl.DataFrame:
        """The rows of `stepscope table NAME`."""
        return self._loaded.table(name, by_shape)

    def sql(self, query: str) -> pl.DataFrame:
        """The rows of `stepscope sql QUERY`."""
        return pl.concat(self._database.answer(query, self._loaded.with_all_captures))

    @cached_property
    def _database(self) -> "Database":
        from stepscope.store.sql.database import Database  # DuckDB would slow all else

        return Database()

    def whatif(
        self,
        *,
        remove: str | Iterable[str] = (),
        scale: str | Iterable[str] = (),
        microbatches: int | None = None,
    ) -> dict[str, Any]:
        """The document of `stepscope whatif --json`, whose flags these arguments are."""
        return as_plain(predict(self._loaded, Change.parse(remove, scale, microbatches)))

    def diff(
        self,
        after: "Run",
        *,
        fail_above: float | None = None,
        before_steps: range | str | None = None,
        after_steps: range | str | None = None,
    ) -> dict[str, Any]:
        """The document of `stepscope diff --json`, from this run to `after`."""
        if isinstance(before_steps, str):
            before_steps = parse_range(before_steps, "before_steps")
        if isinstance(after_steps, str):
            after_steps = parse_range(after_steps, "after_steps")
        old, new = only_steps(self._loaded, before_steps), only_steps(after._loaded, after_steps)
        return as_plain(compare(old, new, fail_above))

    def html(self) -> str:
        """The page of `stepscope report --html`. A notebook shows it for the run itself."""
        from stepscope.render.html import report_page  # Jinja would slow all else

        return report_page(self._loaded, full_report(self._loaded, FlopOptions()))

    def events(self, rank: int) -> pl.DataFrame:
        """Every host event and piece of device work of a rank."""
        frames: list[pl.DataFrame] = []
        for trace in self._loaded.fetch(
            [(w, None) for w in self._loaded.with_all_captures.traced_rank(rank).windows]
        ):
            frames.append(event_table(trace, first_id=sum(map(len, frames))))
        return pl.concat(frames)

    def _repr_html_(self) -> str:
        from stepscope.render.html import notebook_view

        return notebook_view(self.html())


def load(
    *paths: PathLike | Iterable[PathLike],
    marker: str | None = None,
    communication: str | None = None,
    executor: Executor | None = None,
    run: int | None = None,
    layout: str | None = None,
) -> Run:
    """Reads the traces and meter logs in files and folders.

    `marker` is a regular expression for the step marker's name, and `communication` one for
    further kernels that communicate. Files are summarised on `executor`, by default in local
    processes. Of separate runs, the latest is read; `run` chooses another, from 1 or back from -1.
    `layout` states how the job is split, as in "data=2,tensor=8".
    """
    flat = [
        one for path in paths for one in ([path] if isinstance(path, str | os.PathLike) else path)
    ]
    files = [Path(path) for path in flat]
    return Run(read_job(files, marker, communication, executor, run=run, layout=layout))
