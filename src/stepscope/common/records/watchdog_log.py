"""The watchdog's log: a file for each process, in the folder `watchdog` of a run.

Its lines are JSON, except that Python's fault handler adds stacks as text, while the GIL is held
and on a fatal signal. A process locks its file while it lives, and removes it if it ends well.
docs/failures.md describes it for users.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

VERSION = 1
VERSION_KEY = "stepscope_watchdog"
FOLDER = "watchdog"
ALARM = ".alarm"  # touched by a rank that stalls, so that the others save their stacks too

# What Python's fault handler writes.
_THREAD = re.compile(r"^(?:Current thread|Thread) (0x[0-9a-f]+).*\n((?:  .*\n?)*)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}) in (.*)')
_ESCAPE = re.compile(r"\\x([89a-f][0-9a-f])|\\u(?!d[89a-f])([0-9a-f]{4})")

_SLOW_WORK = {
    "/torch/serialization.py": "checkpoint",
    "/torch/distributed/checkpoint/": "checkpoint",
    "/safetensors/": "checkpoint",
    "/orbax/checkpoint/": "checkpoint",
    "/torch/_dynamo/convert_frame.py": "compile",
    "/torch/_dynamo/symbolic_convert.py": "compile",
    "/torch/_inductor/compile_fx.py": "compile",
    "/torch/utils/cpp_extension.py": "compile",
    "/jax/_src/compiler.py": "compile",
    "/torch/profiler/profiler.py": "capture",
    "/stepscope/live/capture/controller.py": "capture",
    "/stepscope/live/capture/torch_recording.py": "capture",
    "<frozen importlib._bootstrap>": "import",
}


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class ThreadStack(msgspec.Struct, frozen=True):
    thread: str
    frames: tuple[Frame, ...]  # innermost first


class Record(msgspec.Struct, tag_field="kind", kw_only=True):
    at_ns: int  # the host's wall clock


class Progress(Record, tag="progress"):
    """The first line, overwritten as steps go by: the meter's log can be a second behind a kill."""

    stepscope_watchdog: int
    step: int | None


class Watching(Record, tag="watching"):
    """The second line, and again when any of it changes. Its time is the process's start."""

    rank: int
    world_size: int | None
    host: str
    pid: int
    thread: int  # the training thread, as the fault handler numbers it
    limit_s: float  # how long the rank may go without progress


class Collectives(msgspec.Struct):
    rings: list[msgspec.Raw]  # Flight Recorder's JSON: one for gloo, and one for NCCL
    groups: dict[str, list[int]]  # each group's ranks, which gloo's ring lacks


class Stall(Record, tag="stall"):
    """The rank has made no progress since `since_ns`. A later one replaces it."""

    since_ns: int
    step: int | None  # None before the first
    pause: str | None  # the meter's, or what `slow_work` finds
    stacks: list[ThreadStack]  # the training thread's first
    waiting: bool  # that thread is inside a call that waits for other ranks
    peer: int | None  # the other end of its send or receive, which gloo does not record
    collectives: Collectives | None = None


class Resumed(Record, tag="resumed"):
    """Progress again, so what came before was no hang."""


class Raised(Record, tag="raised"):
    """An exception ended the process."""

    type: str
    message: str
    frames: tuple[Frame, ...]
    collectives: Collectives | None


class Exited(Record, tag="exited"):
    """The launcher's note, in a file of its own, of the first rank that it saw fail."""

    status: int  # or minus the signal
    signal: str | None


def parse_stacks(text: str) -> dict[int, tuple[Frame, ...]]:
    """Parses the fault handler's text into a stack for each thread."""
    text = _ESCAPE.sub(lambda found: chr(int(found[1] or found[2], 16)), text)
    return {
        int(thread, 16): tuple(Frame(file, int(n), name) for file, n, name in _FRAME.findall(lines))
        for thread, lines in _THREAD.findall(text)
    }


def slow_work(frames: Iterable[Frame]) -> str | None:
    """The work that the stack is in, if it may rightly take minutes."""
    found = (work for frame in frames for path, work in _SLOW_WORK.items() if path in frame.file)
    return next(found, None)
