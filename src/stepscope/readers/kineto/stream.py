"""Parses a Chrome trace of any size and layout, a batch of events at a time."""

import re
from codecs import BOM_UTF8 as BOM
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from stepscope.common.errors import ForeignFileError, InputError
from stepscope.readers.kineto.chunks import BOUNDARY, Chunks, last_boundary
from stepscope.readers.kineto.events import UNDECODABLE, Decoded, Event
from stepscope.readers.kineto.groups import Grouped, grouped
from stepscope.readers.kineto.repair import (
    MAX_DEPTH,
    UnfinishedError,
    repair_common_faults,
    repair_value,
)
from stepscope.readers.kineto.tables import Document
from stepscope.readers.limits import check_traces
from stepscope.readers.source import BLOCK_BYTES, Source

MAX_EVENT_BYTES = 64 << 20  # also of what stands before and after the events
_MOST_REPAIR_BYTES = 1 << 15  # that a repair may read past the event's likely end
_MOST_SKIPPED = 100  # and one more for each thousand events that were read

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BARE_ARRAY = re.compile(rb"\s*+(?:%s)?\s*+\[" % BOM)
# What ends one document and opens the next; in valid JSON there would be a comma between them.
_NEXT_DOCUMENT = re.compile(rb'(?:\}|\A)(?=\s*+(?:%s)?\s*+(?:\[\s*+)?\{\s*+")' % BOM)
_SEPARATOR = re.compile(rb"[\s,]*")
_PROPERTIES = (
    "baseTimeNanoseconds",
    "computeProperties",
    "deviceProperties",
    "distributedInfo",
    "host_name",
    "stepscopeRanks",
)
_decode_events = msgspec.json.Decoder(list[Event]).decode
_decode_event = msgspec.json.Decoder(Event).decode


def parse(source: Source) -> list[Document]:
    documents = []
    with ThreadPoolExecutor(1) as reading, ThreadPoolExecutor(1) as matching:
        stream = _EventStream(source, Chunks(source, reading, matching))
        while stream.has_next_document:
            try:
                documents.append(stream.read_document())
            except RecursionError:
                problem = f"its JSON is nested past the limit of {MAX_DEPTH} levels"
                raise InputError(f"{source.path}: {problem}") from None
            finally:
                source.refuse_if_corrupt()
            check_traces(source.path, len(documents))
    documents[-1].damage = source.damage
    return documents


class _EventStream:
    def __init__(self, source: Source, chunks: Chunks) -> None:
        self._source, self._path, self._chunks = source, source.path, chunks
        self._text = b""
        self.has_next_document = True

    def read_document(self) -> Document:
        self._document, self._read = Document(), 0
        self._counts = self._document.counts
        head, more = self._read_head(), True
        while more and not self._document.events_ended:
            if not (batch := self._take_chunk()):
                more = self._read_more()
                events = self._quick_batch() if more else self._careful_batch(final=True)
                batch = grouped(Decoded(events))
            self._read += batch.size
            self._document.add(batch)
        self._document.flush()
        _add_properties(self._document, head, self._read_tail())
        return self._document

    def _read_more(self) -> bool:
        """Doubles what is buffered, so that one huge value is not scanned over and over."""
        if len(self._text) > MAX_EVENT_BYTES:
            problem = f"holds an event or value past the limit of {MAX_EVENT_BYTES >> 20} MB"
            raise InputError(f"{self._path}: {problem}")
        parts, size = [self._text], 0
        for block in self._chunks:
            parts.append(block)
            size += len(block)
            if size >= max(BLOCK_BYTES // 2, len(self._text)) or self._chunks.is_between:
                break
        self._text = b"".join(parts)
        return size > 0

    def _read_head(self) -> bytes | None:
        """Skips to the first event, and returns what preceded it: None for a bare array."""
        while len(self._text) <= MAX_EVENT_BYTES:
            bare = _BARE_ARRAY.match(self._text)
            if opening := bare or _EVENTS_KEY.search(self._text):
                head, self._text = self._text[: opening.end()], self._text[opening.end() :]
                return None if bare else head.lstrip().removeprefix(BOM)
            if not self._read_more():
                break
        if b'"schemaVersion"' in self._text[:100] and b'"deviceProperties"' in self._text:
            raise InputError(f"{self._path}: a PyTorch trace that ends before its first event")
        if b'"schema"' in self._text[:100] and b'"nodes"' in self._text:
            problem = "a PyTorch execution trace, which has no times; pass the profiler's trace"
            raise ForeignFileError(f"{self._path}: {problem}")
        raise ForeignFileError(f'{self._path}: JSON, but no trace: it has no "traceEvents"')

    def _read_tail(self) -> bytes:
        """What follows the events, up to the next document if there is one."""
        more = True
        while True:
            rest = self._text if self._document.events_ended else b""
            gap = _NEXT_DOCUMENT.search(rest)
            self.has_next_document = gap is not None and bool(
                _BARE_ARRAY.match(rest, gap.end()) or _EVENTS_KEY.search(rest, gap.end())
            )
            if gap and self.has_next_document:
                self._text = rest[gap.end() :]
                return rest[: gap.end()]
            if not more:
                return rest
            more = self._read_more()

    def _take_chunk(self) -> Grouped | None:
        """The rest of one chunk, which proves that it ends with an event, or else all the next."""
        if not self._chunks.is_between:
            return None
        if not self._text:
            return self._chunks.take_events()
        events = self._events_until(len(self._text))
        return None if events is None else grouped(Decoded(events))

    def _quick_batch(self) -> list[Event]:
        end = last_boundary(self._text)
        events = None if end is None else self._events_until(end)
        return self._careful_batch(final=False) if events is None else events

    def _events_until(self, end: int) -> list[Event] | None:
        """Takes that much of the text, if it is whole events with none but common faults."""
        batch = b"".join((b"[", memoryview(self._text)[self._skip(0) : end], b"]"))
        try:
            events = _decode_events(batch)
        except UNDECODABLE:
            batch, edits = repair_common_faults(batch)
            try:
                events = _decode_events(batch)
            except UNDECODABLE:
                return None
            self._counts["repaired"] += len(edits)
        self._text = self._text[end:]
        return events

    def _careful_batch(self, final: bool) -> list[Event]:
        """Takes the buffered events one at a time, repairing those that need it."""
        text, position = self._text, 0
        events: list[Event] = []
        while (start := self._skip(position)) < len(text):
            if text[start] == ord("]"):
                self._counts["repaired"] += b"," in text[position:start]
                self._document.events_ended, position = True, start + 1
                break
            boundary = BOUNDARY.search(text, start)
            if boundary is None and not final:
                break
            end = boundary.end() if boundary else len(text)
            try:
                events.append(_decode_event(text[start:end]))
            except UNDECODABLE:
                try:
                    end = self._salvage(start, end, events, final)
                except UnfinishedError:
                    break
            position = end
        self._text = text[position:]
        return events

    def _salvage(self, start: int, likely_end: int, events: list[Event], final: bool) -> int:
        """Reads the event at `start`, and returns its real end."""
        if not final:  # unpacking the whole file is far quicker than repairing what is corrupt
            self._source.refuse_if_corrupt(look_ahead=True)
        if not self._text.startswith(b"{", start):
            return self._give_up(likely_end)
        text = self._text[start : likely_end + _MOST_REPAIR_BYTES]
        has_all = start + len(text) == len(self._text)
        try:
            repaired, size = repair_value(text, 0)
        except UnfinishedError:
            if has_all:
                raise
            return self._give_up(likely_end)
        if has_all and size == len(text) and not final:
            raise UnfinishedError
        with suppress(*UNDECODABLE):  # a string in it only looked like its end
            events.append(_decode_event(text[:size]))
            return start + size
        try:
            event = _decode_event(repaired)
        except msgspec.DecodeError:
            return self._give_up(start + size)
        is_valid = _is_json(text[:size])
        if not is_valid and not (event.ph and event.ts):
            return self._give_up(start + size)
        events.append(event)
        if not is_valid:
            self._counts["repaired"] += 1
            self._counts["skipped"] += max(
                text.count(b'"ph"', 0, size) - 1, 0
            )  # those that it ran on over
        return start + size

    def _give_up(self, end: int) -> int:
        self._counts["skipped"] += 1
        if self._counts["skipped"] > _MOST_SKIPPED + self._read // 1000:
            raise InputError(f"{self._path}: is too damaged to read; copy or record it again")
        return end

    def _skip(self, position: int) -> int:
        separator = _SEPARATOR.match(self._text, position)
        assert separator
        return separator.end()


def _add_properties(document: Document, head: bytes | None, tail: bytes) -> None:
    """Reads the top-level keys from the text before and after the events."""
    ended = document.events_ended
    document.whole = ended and (head is None or tail.rstrip().endswith(b"}"))
    if head is None:
        return
    text = head + b"]" + (tail if ended else b"}")
    if _is_json(text) and isinstance(found := msgspec.json.decode(text), dict):
        document.properties = found
        return
    # `add_metadata_json` writes any text that it is given, so pick out the keys that matter.
    document.counts["repaired"] += document.whole or not ended
    for key in _PROPERTIES:
        if opening := re.search(rb'"%s"\s*:' % key.encode(), text):
            try:
                document.properties[key] = msgspec.json.decode(repair_value(text, opening.end())[0])
            except (UnfinishedError, msgspec.DecodeError):
                document.counts["skipped"] += 1


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text)
    except UNDECODABLE:
        return False
    return True
