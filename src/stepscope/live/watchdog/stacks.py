"""Where this process's threads are, read from another thread.

The fault handler reads them. Walking a running thread's frames from Python can crash the process:
a garbage collection in the middle lets that thread go on, and free them.
"""

import dis
import faulthandler
import gc
import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from tempfile import TemporaryFile
from traceback import walk_stack
from types import CodeType, FrameType
from typing import IO

import msgspec
import psutil

from stepscope.common.records.watchdog_log import Collectives, Frame, ThreadStack, parse_stacks
from stepscope.live.torch_private import flight_recorder

LoopPlace = tuple[tuple[CodeType, int], ...]  # a stack's functions and lines, innermost first

_PACKAGE = PurePath(__file__).parents[2]
_OWN = str(_PACKAGE / "live"), str(_PACKAGE / "launch"), "<frozen "
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WRAPPERS = str(PurePath(flight_recorder.__file__).parent)  # the meter's, round torch's waits
_WAITS_FOR_RANKS = re.compile(r"/torch/distributed/(distributed_c10d|rendezvous|utils)\.py$")
_WAITS_ON_WORK = re.compile(r"\.wait\(\)")  # Python's own waits would have a frame further in


def all_stacks(first: int) -> list[ThreadStack]:
    """Of every thread but the caller, the thread `first` first."""
    with _scratch_file() as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        found = parse_stacks(file.read().decode(errors="replace"))
    found.pop(threading.get_ident(), None)
    frames = found.pop(first, ())
    if not 0 < len(frames) < 100:  # the fault handler stops at 100 threads, and at 100 frames
        frames = _walked(first)
    own = tuple(frame for frame in frames if not frame.file.startswith(_WRAPPERS))
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return [ThreadStack(names.get(each, hex(each)), f) for each, f in {first: own, **found}.items()]


def waits_for_ranks(frames: tuple[Frame, ...]) -> bool:
    if not frames:
        return False
    file, line = frames[0].file, frames[0].line
    return bool(
        _WAITS_FOR_RANKS.search(file) or _WAITS_ON_WORK.search(linecache.getline(file, line))
    )


def calls_a_model_anew(thread: int) -> bool:
    """Whether the thread is in a call of a torch module that it was not in at an earlier look."""
    with frames_of(thread) as walk:
        calls = [frame for frame, _ in walk if frame.f_code.co_name == "_call_impl"]
        is_new = any(frame.f_trace_lines for frame in calls)
        for frame in calls:  # marked, since a frame that was kept would keep its tensors
            frame.f_trace_lines = False
        return is_new


def cpu_seconds(thread: int) -> float:
    native = {each.native_id for each in threading.enumerate() if each.ident == thread}
    return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in native)


def peer_of(thread: int, frames: tuple[Frame, ...]) -> int | None:
    """The rank at the other end, if the thread is blocked in a send or a receive."""
    if not (waits_for_ranks(frames) and frames[0].function in ("send", "recv")):
        return None
    with frames_of(thread) as walk:
        outside = (each for each, _ in walk if not each.f_code.co_filename.startswith(_WRAPPERS))
        frame = next(outside, None)
        return flight_recorder.peer_of(frame) if frame else None


def collectives() -> Collectives | None:
    rings = flight_recorder.rings(entries=True)
    return Collectives(list(map(msgspec.Raw, rings)), flight_recorder.members()) if rings else None


def _scratch_file() -> IO[bytes]:
    """In memory where that can be, since a full or missing /tmp may be why the job is stuck."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("stacks"), "w+b")
    return TemporaryFile()


def _walked(thread: int) -> tuple[Frame, ...]:
    with frames_of(thread) as walk:
        return tuple(Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walk)


@contextmanager
def frames_of(thread: int) -> Iterator[Iterable[tuple[FrameType, int]]]:
    """Innermost first, each with its line. No garbage is collected meanwhile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        is_own = thread == threading.get_ident()  # this generator's frame would have no caller
        frame = sys._getframe(2) if is_own else sys._current_frames().get(thread)
        yield traceback.walk_stack(frame) if frame else ()
    finally:
        if was_enabled:
            gc.enable()


def loop_place() -> LoopPlace:
    """Returns where the steps are made, so that a wait after training is told from a hang."""
    return tuple((frame.f_code, line or 0) for frame, line in walk_stack(sys._getframe(1)))


def has_left_loop(place: LoopPlace, frames: Sequence[Frame]) -> bool:
    """Whether a thread that is now at `frames` can no longer come round to the step at `place`."""
    now = [frame for frame in frames if _is_the_scripts(frame.file)]
    then = [(code, line) for code, line in place if _is_the_scripts(code.co_filename)]
    ends = {(code.co_filename, code.co_name): _loop_end(code, line) for code, line in then}
    if any(ends.values()):
        return not any(frame.line <= ends.get((frame.file, frame.function), -1) for frame in now)
    # Each step was a call from outside, as to a Ray actor, which now waits for the next.
    callers = [Frame(code.co_filename, line, code.co_name) for code, line in reversed(then)]
    return len(now) < len(callers) and now[::-1] == callers[: len(now)]


def _is_the_scripts(file: str) -> bool:
    """Or a trainer's. The loops of an event loop or of torch's hooks are not training's."""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (is_standard or file.startswith(_OWN) or "-packages/torch/" in file)


def _loop_end(code: CodeType, line: int) -> int:
    """The last line of the outermost loop round that line, or 0 if it is in none."""
    steps = list(dis.get_instructions(code))
    lines = {each.offset: each.positions and each.positions.lineno for each in steps}
    end = 0
    for jump in steps:
        if "JUMP_BACKWARD" in jump.opname and not jump.opname.endswith("NO_INTERRUPT"):
            body = [
                at for offset, at in lines.items() if at and jump.argval <= offset <= jump.offset
            ]
            if body and min(body) <= line <= max(body):
                end = max(end, *body)
    return end
