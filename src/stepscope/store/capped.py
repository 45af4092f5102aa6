"""Reads a file in a process whose memory and CPU time are capped, in proportion to the file's size.

A few bytes of a pickle can ask for gigabytes, or crash the interpreter, and a densely packed file
can hold anything. Other files cost what their size suggests, and are read without this detour.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import TypeVar

from stepscope.common.errors import InputError, StepscopeError
from stepscope.common.text import format_bytes
from stepscope.readers.source import unpacked_size

Result = TypeVar("Result")

LEAST_BYTES, BYTES_A_BYTE = 500_000_000, 30
LEAST_S, BYTES_A_SECOND = 5, 1_000_000
_KEPT_BELOW_BYTES = 8 << 20  # after a larger file, a worker would hold on to much memory
_idle: dict[int, list[subprocess.Popen[bytes]]] = {}  # by the id of the process that started them


def capped(read: Callable[[], Result], path: Path) -> Result:
    """Calls `read`, which must pickle, and must name files by absolute paths."""
    size = unpacked_size(path)
    memory, seconds = LEAST_BYTES + BYTES_A_BYTE * size, LEAST_S + size // BYTES_A_SECOND
    idle, worker = _idle.setdefault(os.getpid(), []), None
    with suppress(IndexError):
        worker = idle.pop()
    worker = worker if worker and worker.poll() is None else _start()
    assert worker.stdin and worker.stdout
    is_sound = False
    try:
        pickle.dump((read, memory, seconds), worker.stdin)
        worker.stdin.flush()
        result: Result | Exception = pickle.load(worker.stdout)
        is_sound = size < _KEPT_BELOW_BYTES
    except (OSError, EOFError, pickle.UnpicklingError):
        advice = "; if it is sound, unpack it first" if size > path.stat().st_size else ""
        raise InputError(
            f"{path}: is damaged, or past the limit of {format_bytes(memory)} and {seconds} s for "
            f"reading a file of its size{advice}"
        ) from None
    finally:
        if is_sound:
            idle.append(worker)
        else:
            worker.kill()
            worker.communicate()
    if isinstance(result, Exception):
        raise result
    return result


@atexit.register
def _stop_idle() -> None:
    for worker in _idle.pop(os.getpid(), []):
        worker.kill()
        worker.communicate()


def _start() -> subprocess.Popen[bytes]:
    # Each thread's stack and heap would count against the cap.
    threads = {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **threads, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    assert worker.stdout
    if not worker.stdout.read(1):
        raise StepscopeError(f"`{sys.executable} -m {__name__}` failed, so no file was read")
    return worker


def _serve() -> None:
    """Ends when its input does, and so with the process that started it."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    answers.write(b"!")
    while True:
        answers.flush()
        read, memory, seconds = pickle.load(sys.stdin.buffer)
        _cap(memory, seconds)
        try:
            result = read()
        except MemoryError:
            return
        except Exception as error:  # noqa: BLE001 (the caller raises it)
            result = error
        pickle.dump(result, answers)


def _cap(memory: int, seconds: int) -> None:
    if sys.platform == "linux":
        import resource

        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        for kind, most in (
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_DATA, in_use + memory),
            (resource.RLIMIT_CPU, ceil(sum(os.times()[:2])) + seconds),
        ):
            with suppress(ValueError):  # the user's own limit is lower
                resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    _serve()
