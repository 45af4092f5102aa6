"""Cuts a trace's text into chunks of whole events, and matches those ahead of the reader."""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from itertools import chain, cycle
from typing import NamedTuple

import numpy as np

from stepscope.readers.kineto.groups import Grouped, grouped
from stepscope.readers.kineto.matching import Matched, Matcher, UndecodableError
from stepscope.readers.kineto.slices import MARGIN, Bytes
from stepscope.readers.source import BLOCK_BYTES, Source

CHUNK_BYTES = 16 << 20  # large, since each call of NumPy passes the interpreter to another thread
_READ_BYTES = 1 << 20
_AHEAD = 2  # chunks
# Probably the end of an event. Only a decoder that accepts what precedes it can confirm that.
BOUNDARY = re.compile(rb'\}(?=\s*,\s*\{\s*")')


class _Chunk(NamedTuple):
    text: Bytes  # between margins
    matched: Matched | None


class Chunks:
    """Iterates over the text in blocks. The reader may take a chunk's events in place of those."""

    def __init__(self, source: Source, reading: Executor, matching: Executor) -> None:
        self._reading, self._matching, self._matcher = reading, matching, Matcher()
        # Filling new memory takes twice as long. What is left of a chunk may be twice its size.
        size = 3 * (CHUNK_BYTES + _READ_BYTES)
        buffers = cycle(np.empty(size, np.uint8) for _ in range(_AHEAD + 1))
        blocks = source.blocks(min(CHUNK_BYTES, _READ_BYTES))
        text, is_large = _filled(next(buffers), b"", blocks)
        self._ahead: deque[Future[_Chunk | None]] = deque()
        if is_large:  # the first chunk is not just events, so it is kept short
            text, rest = _parted(text, min(BLOCK_BYTES, CHUNK_BYTES // 4))
            self._texts = _cut(rest, buffers, blocks)
            self._ahead.extend(self._ask() for _ in range(_AHEAD))
        self._blocks = _blocks(text)

    @property
    def is_between(self) -> bool:
        """Between two chunks, and so never in a small file."""
        return bool(self._ahead) and not self._blocks

    def __iter__(self) -> Iterator[bytes]:
        while self._blocks or self._next():
            if self._blocks:
                yield self._blocks.popleft()
            else:
                self._blocks = _blocks(self._advance().text)

    def take_events(self) -> Grouped | None:
        """Those of the chunk that begins here, if it is nothing but valid events."""
        if not ((chunk := self._next()) and chunk.matched):
            return None
        try:
            events = grouped(chunk.matched)
        except UndecodableError:
            return None
        self._advance()
        return events._replace(repaired=chunk.matched.repaired)

    def _next(self) -> _Chunk | None:
        return self._ahead[0].result() if self._ahead else None

    def _advance(self) -> _Chunk:
        self._ahead.append(self._ask())
        chunk = self._ahead.popleft().result()
        assert chunk
        return chunk

    def _ask(self) -> Future[_Chunk | None]:
        read = self._reading.submit(next, self._texts, None)

        def match() -> _Chunk | None:
            text = read.result()
            return None if text is None else _Chunk(text, self._matcher.match(text))

        return self._matching.submit(match)


def last_boundary(text: bytes | memoryview) -> int | None:
    for reach in (1024, 16384, len(text)):
        if ends := [match.end() for match in BOUNDARY.finditer(text, max(len(text) - reach, 0))]:
            return ends[-1]
    return None


def _cut(text: Bytes, buffers: Iterator[Bytes], blocks: Iterator[bytes]) -> Iterator[Bytes]:
    """The text and the blocks after it. The last chunk is only what follows the last boundary."""
    has_more = True
    while True:
        chunk, text = _parted(text, len(text))
        yield chunk
        if not has_more:
            break
        text, has_more = _filled(next(buffers), text[MARGIN:-MARGIN].tobytes(), blocks)
    yield text


def _filled(buffer: Bytes, rest: bytes, blocks: Iterator[bytes]) -> tuple[Bytes, bool]:
    """The text that begins with `rest`, in margins, and whether it is a full chunk."""
    end = MARGIN
    for block in chain([rest], blocks):
        buffer[end : (end := end + len(block))] = np.frombuffer(block, np.uint8)
        if has_more := end >= MARGIN + len(rest) + CHUNK_BYTES:
            break
    return buffer[: end + MARGIN], has_more


def _parted(text: Bytes, size: int) -> tuple[Bytes, Bytes]:
    """In two, each in margins, at the last end of an event in the first `size` bytes."""
    first = text[MARGIN:-MARGIN][:size]
    end = last_boundary(first.data) or len(first)
    return text[: end + 2 * MARGIN], text[end:]


def _blocks(text: Bytes) -> deque[bytes]:
    """Without the zeros that a crash can leave where a file's last blocks should be."""
    text = text[MARGIN:-MARGIN]
    blocks = (text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES))
    return deque(block.tobytes().rstrip(b"\0") for block in blocks if block.any())
