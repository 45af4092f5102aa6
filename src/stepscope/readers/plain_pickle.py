"""Loads pickles of plain containers, as torch writes its memory snapshots and collective dumps.

A pickle runs code only through a global (a class or function that it names), so none is allowed.
"""

import gc
import io
import pickle
import pickletools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from stepscope.common.errors import InputError
from stepscope.common.records.watchdog_log import Frame
from stepscope.readers.source import BLOCK_BYTES, Progress, Source

_OPENING_OPCODES = 96
_CONTAINERS = {"EMPTY_DICT", "EMPTY_LIST"}
_GLOBALS = {"GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID"}


def opening_strings(head: bytes) -> list[str]:
    """The first few strings, keys and values alike, of a pickled dictionary or list.

    They tell what a pickle holds while nothing of it is loaded, so a checkpoint costs only its
    head. Anything else gives none, and so does a pickle that names a global this early.
    """
    if not head.startswith(pickle.PROTO):
        return []
    opcodes = []
    with suppress(ValueError):  # the head ends, or is no pickle
        for opcode, argument, _ in islice(pickletools.genops(head), _OPENING_OPCODES):
            if opcode.name not in ("PROTO", "FRAME"):
                opcodes.append((opcode.name, argument))
    if not opcodes or opcodes[0][0] not in _CONTAINERS or any(n in _GLOBALS for n, _ in opcodes):
        return []
    return [argument for _, argument in opcodes if isinstance(argument, str)]


def load(path: Path, progress: Progress | None = None) -> Any:
    """The containers in a file, plain or compressed. Reading stops at the first global.

    A damaged pickle can fill the memory or crash the process, so call this under store/capped.py.
    """
    source = Source(path, progress)
    try:
        with paused_collector():
            return _PlainUnpickler(io.BufferedReader(_Stream(source), BLOCK_BYTES)).load()
    except _GlobalError as error:
        cause = f"the pickle names {error}, and stepscope loads no pickle that could run code"
    except (InputError, MemoryError):
        raise
    except Exception:  # noqa: BLE001 - pickle documents no closed list of errors for bad data
        cause = source.damage or "the pickle is cut short or damaged"
    raise InputError(f"{path}: {cause}")


class _TorchFrame(msgspec.Struct, gc=False):
    filename: str
    line: int
    name: str


def frames_of(stack: object) -> tuple[Frame, ...]:
    """Checks a stack as torch writes it, a dictionary for each frame."""
    return tuple(
        Frame(f.filename, f.line, f.name) for f in msgspec.convert(stack, list[_TorchFrame])
    )


@contextmanager
def paused_collector() -> Iterator[None]:
    """The garbage collector would walk millions of new containers again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _GlobalError(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _GlobalError(repr(f"{module}.{name}"[:80]))


class _Stream(io.RawIOBase):
    """A Source as a file."""

    def __init__(self, source: Source) -> None:
        self._blocks = iter(source)
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._block.readinto(buffer):
            return count
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)
