"""A file's bytes, plain or compressed, told by content."""

import os
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from xopen import xopen

from stepscope.common.errors import InputError

BLOCK_BYTES = 1 << 17  # a block and what is decoded from it stay in the CPU's cache
MAX_UNPACKED_BYTES = 200 << 30
# Real traces pack 10 to 40 times; deflate itself tops out near 1,030.
MAX_PACKING_RATIO = 500
_RATIO_APPLIES_FROM = 256 << 20
_USUAL_RATIO = 20
_DENSE_RATIO, _DENSE_FROM = 60, 4 << 20
_refuses_dense = ContextVar("refuses_dense", default=False)
_HEAD_BYTES = 1 << 16
_CRUMB_BYTES = 8
_CUT, _CORRUPT = "its compressed stream is cut short", "its compressed stream is damaged"

Progress = Callable[[int], None]  # called with the number of bytes just read from the disk
Watcher = Callable[[int], Progress]  # called with the number of bytes that are about to be read


class DenseFileError(Exception):
    """The file holds far more than its size suggests."""


@contextmanager
def refusing_dense_files() -> Iterator[None]:
    """Sources that are made in the block raise DenseFileError."""
    token = _refuses_dense.set(True)
    try:
        yield
    finally:
        _refuses_dense.reset(token)


def is_packed(path: Path) -> bool:
    with _opened(path) as (file, stream):
        return stream is not file


def unpacked_size(path: Path) -> int:
    """An estimate, for planning memory."""
    return (_USUAL_RATIO if is_packed(path) else 1) * path.stat().st_size


class Source:
    """Iterates over a file's unpacked blocks, less a byte-order mark.

    Afterwards `damage` says why they ended early.
    """

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path
        self.damage: str | None = None
        self._progress = progress
        self._looked_ahead = False
        self._refuses_dense = _refuses_dense.get()

    def __iter__(self) -> Iterator[bytes]:
        return self.blocks(BLOCK_BYTES)

    def blocks(self, size: int) -> Iterator[bytes]:
        total = reported = 0
        for block, position in self._blocks(0, size):
            is_first, total = not total, total + len(block)
            self._check_size(total, position)
            if self._progress:
                self._progress(position - reported)
            reported = position
            yield block.removeprefix(BOM_UTF8) if is_first else block
        if self.damage:  # a read that fails loses what it had unpacked, so repeat it in crumbs
            rest = b"".join(crumb for crumb, _ in self._blocks(total, _CRUMB_BYTES))
            yield rest if total else rest.removeprefix(BOM_UTF8)

    def refuse_if_corrupt(self, look_ahead: bool = False) -> None:
        """A stream that is cut short is right as far as it goes. A damaged one need not be."""
        damage = self.damage
        if look_ahead and not self._looked_ahead:
            self._looked_ahead = True
            if is_packed(self.path):
                deque(whole := Source(self.path), maxlen=0)
                damage = whole.damage
        if damage == _CORRUPT:
            raise InputError(f"{self.path}: {damage}, so none of it can be trusted; copy it again")

    def head(self) -> bytes:
        """The first bytes, enough to tell the format."""
        head = b""
        for block in self:
            if len(head := head + block) >= _HEAD_BYTES:
                break
        return head

    def _blocks(self, start: int, size: int) -> Iterator[tuple[bytes, int]]:
        """Each with how far the file has been read."""
        with _opened(self.path) as (file, stream):
            try:
                stream.seek(start)
                while block := stream.read1(size):
                    yield block, file.tell()
            except Exception as error:  # each codec has error classes of its own
                if stream is file:
                    raise
                self.damage = _CUT if isinstance(error, EOFError) else _CORRUPT

    def _check_size(self, unpacked: int, packed: int) -> None:
        if self._refuses_dense and unpacked > max(_DENSE_FROM, packed * _DENSE_RATIO):
            raise DenseFileError
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self.path}: unpacks past the limit of {MAX_UNPACKED_BYTES >> 30} GB"
            )
        if unpacked > max(_RATIO_APPLIES_FROM, packed * MAX_PACKING_RATIO):
            raise InputError(
                f"{self.path}: unpacks past the limit of {MAX_PACKING_RATIO} times its size, "
                "which no real profile does"
            )


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BufferedIOBase, BufferedIOBase]]:
    """The file, and its unpacked stream. It is opened with no name, which xopen would go by."""
    try:
        with (
            path.open("rb", buffering=0) as named,
            os.fdopen(named.fileno(), "rb", closefd=False) as file,
            xopen(file, "rb", threads=0) as stream,
        ):
            yield file, cast(BufferedIOBase, stream)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
