"""A file's bytes, plain or gzipped, told by content."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib

from stepscope.common.errors import InputError

BLOCK_BYTES = 1 << 17  # a block and what is decoded from it stay in the CPU's cache
MAX_UNPACKED_BYTES = 200 << 30
# Real traces pack 10 to 40 times; deflate itself tops out near 1,030.
MAX_PACKING_RATIO = 500
_RATIO_APPLIES_FROM = 256 << 20
_HEAD_BYTES = 1 << 16
_USUAL_RATIO = 20
_GZIP_MAGIC = b"\x1f\x8b"

Progress = Callable[[int], None]  # called with the number of bytes just read from the disk


def unpacked_size(path: Path) -> int:
    """An estimate, for planning memory."""
    try:
        with path.open("rb") as file:
            return path.stat().st_size * (_USUAL_RATIO if file.read(2) == _GZIP_MAGIC else 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


class Source:
    """Iterates over a file's unpacked blocks. Afterwards `damage` says why they ended early."""

    def __init__(self, path: Path, progress: Progress | None = None) -> None:
        self.path = path
        self.damage: str | None = None
        self._progress = progress

    def __iter__(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                packed = file.peek(2).startswith(_GZIP_MAGIC)
                yield from self._unpack(file) if packed else self._read(file, BLOCK_BYTES)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}") from None

    def head(self) -> bytes:
        """The first bytes, enough to tell the format."""
        head = b""
        for block in self:
            if len(head := head + block) >= _HEAD_BYTES:
                break
        return head

    def _read(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        while block := file.read(size):
            if self._progress:
                self._progress(len(block))
            yield block

    def _unpack(self, file: BinaryIO) -> Iterator[bytes]:
        inflater = isal_zlib.decompressobj(wbits=31)
        total = 0
        for packed in self._read(file, BLOCK_BYTES // 8):
            block = b""
            while packed or len(block) == BLOCK_BYTES:
                if inflater.eof:  # a further member, or padding
                    if not packed.strip(b"\0"):
                        break
                    inflater = isal_zlib.decompressobj(wbits=31)
                try:
                    block = inflater.decompress(packed, BLOCK_BYTES)
                except isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
                    self.damage = "its gzip data are damaged"
                    return
                packed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                total += len(block)
                self._check_size(total, file.tell())
                if block:
                    yield block
        if not inflater.eof:
            self.damage = "its gzip stream is cut short"

    def _check_size(self, unpacked: int, packed: int) -> None:
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self.path}: unpacks past the limit of {MAX_UNPACKED_BYTES >> 30} GB"
            )
        if unpacked > max(_RATIO_APPLIES_FROM, packed * MAX_PACKING_RATIO):
            raise InputError(
                f"{self.path}: unpacks past the limit of {MAX_PACKING_RATIO} times its size, "
                "which no real profile does"
            )
