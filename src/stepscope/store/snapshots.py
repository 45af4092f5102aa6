"""Reduces memory snapshots, here or on a cluster's workers."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path

from stepscope.analysis.rank.memory.snapshot import of_snapshot
from stepscope.analysis.rank.memory.usage import MemoryUsage
from stepscope.common.errors import InputError, Notice
from stepscope.readers import formats, snapshot
from stepscope.readers.source import Watcher
from stepscope.store.capped import capped
from stepscope.store.inputs import Input, Rejects
from stepscope.store.workers import Result, run_all

Usages = list[tuple[MemoryUsage, list[Notice]]]


def read_snapshots(
    inputs: list[Input], rejects: Rejects, executor: Executor | None, watcher: Watcher
) -> tuple[list[MemoryUsage], list[Notice]]:
    """On this machine one at a time, since a loaded snapshot takes many times its file's size."""
    inputs = [item for item in inputs if item.format == formats.SNAPSHOT]
    advance = watcher(sum(item.size for item in inputs))

    def arrived(index: int, result: Result) -> Result:
        advance(inputs[index].size)
        return result

    calls = [(item.path.absolute(), str(item.path)) for item in inputs]
    results = run_all(executor, _reduce, calls, arrived)
    reduced = []
    for item, result in zip(inputs, results, strict=True):
        if isinstance(result, InputError):
            rejects.add(item.path, result, item.named)
        else:
            reduced += result
    return [usage for usage, _ in reduced], [each for _, notices in reduced for each in notices]


def _reduce(path: Path, shown_as: str) -> Usages | InputError:
    found = capped(partial(_usages, path, shown_as), path)
    if isinstance(found, InputError):
        return InputError(str(found).replace(str(path), shown_as, 1))
    return found


def _usages(path: Path, shown_as: str) -> Usages:
    return [of_snapshot(replace(each, source=shown_as)) for each in snapshot.read(path)]
