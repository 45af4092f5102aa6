"""Finds the profiles among files and folders, and keeps account of those that give nothing."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stepscope.common.errors import ForeignFileError, InputError, Notice
from stepscope.common.text import plural
from stepscope.readers import formats
from stepscope.readers.source import DenseFileError, Progress, Watcher, refusing_dense_files
from stepscope.store.cache import State, state_of
from stepscope.store.capped import capped
from stepscope.store.workers import Result, run_all

# What `stepscope run` leaves beside the profiles.
_OWN_OUTPUT = re.compile(r"report\.(json|txt|html)|run\.json|job\.sbatch")


class Input(NamedTuple):
    """A profile. It travels to workers, which may have another directory."""

    path: Path  # absolute
    shown_as: str
    format: str
    size: int
    state: State | None  # when it was found. All that is read of it must be of this state
    named: bool  # given by the user, not found in a folder


Read = Callable[[Input, Progress | None], Result]


class InputFiles:
    def __init__(self, paths: Sequence[Path], watcher: Watcher) -> None:
        self.files: list[Input] = []
        self._paths, self._watcher = paths, watcher
        self._errors: list[tuple[Path, InputError]] = []
        self._foreign: list[Path] = []
        self._seen: set[Path] = set()
        for given in paths:
            if not os.path.exists(given):  # noqa: PTH110 - Path.exists raises on some bad paths
                raise InputError(f"{given}: no such file or folder")
            named = not given.is_dir()
            for path in [given] if named else self._walk(given, set()):
                self._add(path, named)

    def of(self, *kinds: str) -> list[Input]:
        return [file for file in self.files if file.format in kinds]

    def read(
        self,
        read: Read[Result],
        files: list[Input],
        pool: Executor | None,
        keep: Callable[[Result], Result] = lambda result: result,
    ) -> dict[Input, Result]:
        """Reads the files that can be read. Each result goes through `keep` as it arrives."""
        advance = self._watcher(sum(file.size for file in files))

        def arrived(index: int, result: Result | InputError) -> Result | InputError:
            if pool:
                advance(files[index].size)
            return result if isinstance(result, InputError) else keep(result)

        calls = [(read, file, None if pool else advance) for file in files]
        sound = {}
        for file, result in zip(files, run_all(pool, _read_file, calls, arrived), strict=True):
            if isinstance(result, InputError):
                self._reject(Path(file.shown_as), result, file.named)
            else:
                sound[file] = result
        return sound

    def notices(self) -> list[Notice]:
        notices = [
            Notice("unreadable", str(path), 1, f"left out: {str(error).removeprefix(f'{path}: ')}")
            for path, error in self._errors
        ]
        if self._foreign:
            message = f"skipped {plural(len(self._foreign), 'other file')}: {self._foreign_names()}"
            notices.append(Notice("skipped_files", None, len(self._foreign), message))
        return notices

    def nothing_found(self) -> InputError:
        if self._errors:
            others = len(self._errors) - 1
            more = f" ({plural(others, 'other file')} could not be read either)" if others else ""
            return InputError(f"{self._errors[0][1]}{more}")
        found = f", only {self._foreign_names()}" if self._foreign else ""
        return InputError(f"{', '.join(map(str, self._paths))}: holds no trace or meter log{found}")

    def _foreign_names(self) -> str:
        names = [path.name for path in self._foreign]
        return ", ".join([*names[:3], "…"] if len(names) > 3 else names)

    def _reject(self, path: Path, error: InputError, named: bool) -> None:
        if isinstance(error, ForeignFileError) and not named:
            self._foreign.append(path)
        else:
            self._errors.append((path, error))

    def _add(self, path: Path, named: bool) -> None:
        try:
            if not path.is_file():
                raise InputError(f"{path}: not a regular file")
            if (real := path.resolve()) not in self._seen:
                self._seen.add(real)
                facts = formats.detect(path), path.stat().st_size, state_of(path)
                self.files.append(Input(path.absolute(), str(path), *facts, named))
        except InputError as error:
            self._reject(path, error, named)

    def _walk(self, folder: Path, visited: set[Path]) -> Iterator[Path]:
        if folder.resolve() in visited:
            return
        visited.add(folder.resolve())
        try:
            entries = sorted(folder.iterdir(), key=_natural_order)
        except OSError as error:
            self._errors.append((folder, InputError(f"{folder}: {error.strerror}")))
            return
        names = {entry.name for entry in entries}
        for entry in entries:
            if entry.name.startswith(".") or _OWN_OUTPUT.fullmatch(entry.name):
                continue
            if entry.is_dir():
                yield from self._walk(entry, visited)
            elif not _has_better_twin(entry.name, names) and (
                entry.is_file() or not entry.exists()
            ):
                yield entry


def _read_file(read: Read[Result], file: Input, progress: Progress | None) -> Result | InputError:
    """Returns the error of an unreadable file, because the other files still count.

    A pickle is read under a cap, and so is a file that is packed more densely than real ones.
    """
    try:
        if file.format not in formats.PICKLES:
            with suppress(DenseFileError), refusing_dense_files():
                return read(file, progress)
        result = capped(partial(read, file, None), file.path)
    except InputError as error:
        return type(error)(str(error).replace(str(file.path), file.shown_as, 1))
    if progress:
        progress(file.size)
    return result


def _has_better_twin(name: str, names: set[str]) -> bool:
    """Profilers write one capture in two forms side by side."""
    twins = ((".nsys-rep", ".sqlite"), (".trace.json.gz", ".xplane.pb"))
    return any(name.endswith(own) and name.removesuffix(own) + twin in names for own, twin in twins)


def _natural_order(path: Path) -> list[int | str]:
    """Puts host2 before host10."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
