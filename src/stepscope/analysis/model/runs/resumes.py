"""Which steps of each attempt were kept: those before the checkpoint that a later one loaded."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from stepscope.analysis.model.runs.attempts import Attempt
from stepscope.analysis.model.runs.clocks import SECOND
from stepscope.common.records.log_events import Load, Save

SAVING = re.compile(r"checkpoint|ckpt|sav(e|ing)", re.IGNORECASE)  # in a pause's name
_SKEW_NS = 2 * SECOND  # between a file server's clock and ours


class _Saved(NamedTuple):
    attempt: int
    path: str
    start_ns: int
    end_ns: int
    shift_ns: int  # from its writer's clock, as that stood then, to the attempt's


def kept_before(attempts: Sequence[Attempt]) -> list[int | None] | None:
    """Returns for each attempt the first step that was run again, or None if all were kept.

    The whole answer is None if some attempt does not show where it resumed.
    """
    cuts: list[int | None] = [None] * len(attempts)
    for index, attempt in enumerate(attempts):
        earlier = attempts[:index]
        if not (attempt.logged_count and any(each.logged_count for each in earlier)):
            continue
        if attempt.first_step:
            found = dict.fromkeys(range(index), attempt.first_step)
        elif save := _loaded_save(attempt, list(_saves(earlier))):
            found = dict.fromkeys(range(save.attempt + 1, index), 0)
            found[save.attempt] = _first_unsaved_step(attempts[save.attempt], save)
        else:
            return None
        for at, step in found.items():
            cut = cuts[at]
            cuts[at] = step if cut is None else min(cut, step)
    return cuts


def _saves(attempts: Sequence[Attempt]) -> Iterator[_Saved]:
    """Includes the pauses for checkpoints, which cover ways of saving that no hook sees."""
    for at, attempt in enumerate(attempts):
        for process in attempt.processes:
            shift = process.clock.at_end(0)
            for name, start, end in process.pauses:
                if SAVING.search(name):
                    yield _Saved(at, "", start, end, shift)
            for event in process.events(Save):
                end = event.start_ns + (event.time_ns or 0)
                shift = process.clock.in_step(0, event.step)
                yield _Saved(at, event.details.path, event.start_ns, end, shift)


def _loaded_save(attempt: Attempt, saves: list[_Saved]) -> _Saved | None:
    """Returns the latest of the saves whose files the attempt loaded."""
    loads = (event.details for process in attempt.processes for event in process.events(Load))
    sources = filter(None, (_save_behind(load, saves) for load in loads))
    return max(sources, key=lambda save: save.start_ns, default=None)


def _save_behind(load: Load, saves: list[_Saved]) -> _Saved | None:
    """Goes by the path, or by when the file was written: scripts rename a finished checkpoint."""
    if (modified := load.modified_ns) is None:
        return None
    # The file has its writer's time, or that of a file server, which most ranks will share.
    timed = [(save, modified + shift) for save in saves for shift in {0, save.shift_ns}]
    begun = [
        (max(s.start_ns - ns, ns - s.end_ns, 0), s)
        for s, ns in timed
        if s.start_ns <= ns + _SKEW_NS
    ]
    named = [(apart, save) for apart, save in begun if save.path == load.path]
    near = [(apart, save) for apart, save in begun if apart <= _SKEW_NS]
    # A file may be written long after the call, in the background or by an upload.
    suffix = PurePath(load.path).suffix
    late = [
        (apart, save)
        for apart, save in begun
        if SAVING.search(load.path) or (suffix and PurePath(save.path).suffix == suffix)
    ]
    alike = [each for each in late if PurePath(each[1].path).name == PurePath(load.path).name]
    return min(found)[1] if (found := named or near or alike or late) else None


def _first_unsaved_step(attempt: Attempt, save: _Saved) -> int:
    """A save comes at one end of a step, so a step's middle tells on which side it lies."""
    steps = attempt.furthest.steps
    held = steps.filter(steps["start_ns"] + steps["time_ns"] // 2 < save.start_ns)["step"]
    return int(held[-1]) + 1 if len(held) else 0
