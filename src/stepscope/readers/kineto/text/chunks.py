"""Cuts a trace's text into chunks of whole events, and matches those ahead of the reader."""

import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from itertools import chain, cycle

import numpy as np

from stepscope.readers.kineto.groups import Grouped, grouped
from stepscope.readers.kineto.templates.matched import Matched, UndecodableError
from stepscope.readers.kineto.templates.matching import Matcher
from stepscope.readers.kineto.templates.slices import MARGIN, Bytes
from stepscope.readers.source import BLOCK_BYTES, Source

CHUNK_BYTES = 16 << 20  # large, since each call of NumPy passes the interpreter to another thread
_READ_BYTES = 1 << 20
_AHEAD = 2  # chunks
# Probably the end of an event. Only a decoder that accepts what precedes it can confirm that.
BOUNDARY = re.compile(rb'\}(?=\s*,\s*\{\s*")')


class Chunks:
    """Iterates over the text in blocks. The reader may take a chunk's events in place of those."""

    def __init__(self, source: Source, reading: Executor, matching: Executor) -> None:
        self._texts, self._matcher = _cut(source), Matcher()
        self._reading, self._matching = reading, matching
        self._blocks = _blocks(next(self._texts))  # the first has more than events
        self._ahead = deque(self._ask() for _ in range(_AHEAD))

    @property
    def is_between(self) -> bool:
        return not self._blocks

    def __iter__(self) -> Iterator[bytes]:
        while True:
            while not self._blocks:
                if (text := self._advance()[0]) is None:
                    return
                self._blocks = _blocks(text)
            yield self._blocks.popleft()

    def take_events(self) -> Grouped | None:
        """The chunk that begins here, if it is nothing but valid events."""
        if not self.is_between or not (matched := self._ahead[0].result()[1]):
            return None
        try:
            events = grouped(matched)
        except UndecodableError:
            return None
        self._advance()
        return events._replace(repaired=matched.repaired)

    def _advance(self) -> tuple[Bytes | None, Matched | None]:
        self._ahead.append(self._ask())
        return self._ahead.popleft().result()

    def _ask(self) -> Future[tuple[Bytes | None, Matched | None]]:
        read = self._reading.submit(next, self._texts, None)

        def match() -> tuple[Bytes | None, Matched | None]:
            text = read.result()
            return text, None if text is None else self._matcher.match(text)

        return self._matching.submit(match)


def last_boundary(text: bytes | memoryview) -> int | None:
    for reach in (1024, 16384, len(text)):
        if ends := [match.end() for match in BOUNDARY.finditer(text, max(len(text) - reach, 0))]:
            return ends[-1]
    return None


def _cut(source: Source) -> Iterator[Bytes]:
    """A small file is one chunk. Of others the first and last are short: they are never matched."""
    blocks = source.blocks(min(CHUNK_BYTES, _READ_BYTES))
    # Filling new memory takes twice as long. What is left of a chunk may be twice its size.
    size = 3 * (CHUNK_BYTES + _READ_BYTES)
    buffers = cycle(np.empty(size, np.uint8) for _ in range(_AHEAD + 1))
    text, has_more = _filled(next(buffers), b"", blocks)
    if has_more:
        chunk, text = _parted(text, min(BLOCK_BYTES, CHUNK_BYTES // 4))
        yield chunk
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
