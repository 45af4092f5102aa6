"""Turns the packets of torch's .pftrace back into the events of its JSON export."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, groupby, islice, tee
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from stepscope.common.errors import InputError
from stepscope.readers.kineto.events import Args, Decoded, Event
from stepscope.readers.kineto.groups import grouped
from stepscope.readers.kineto.tables import Document
from stepscope.readers.limits import check_traces
from stepscope.readers.protos import Layout, Message, decode, message_class, whole_bytes
from stepscope.readers.source import Source

# Of Perfetto's trace.proto, what we use. Packets stay bytes until their turn, to save memory.
_LAYOUT: Layout = {
    "Trace": {1: "repeated bytes packets"},
    "Packet": {
        5: "Properties properties",
        6: "bytes clock_snapshot",
        8: "int64 timestamp",
        11: "Slice slice",
        12: "Interned interned",
        53: "Work work",
        60: "Track track",
    },
    "Properties": {2: "repeated Property entries"},
    "Property": {1: "bytes name", 5: "bytes json"},
    "Track": {1: "uint64 uuid", 4: "Thread thread"},
    "Thread": {1: "int32 pid", 2: "int32 tid"},
    "Interned": {1: "repeated Name categories", 2: "repeated Name names", 24: "repeated Name gpu"},
    "Name": {1: "uint64 id", 2: "bytes name"},
    "Slice": {
        3: "uint64 category",
        4: "repeated Annotation args",
        9: "int32 type",
        10: "uint64 name",
        11: "uint64 track",
    },
    "Annotation": {
        4: "int64 integer",
        6: "bytes text",
        10: "bytes name",
        12: "repeated Annotation items",
    },
    "Work": {
        2: "uint64 duration",
        6: "repeated Extra args",
        11: "int32 gpu",
        13: "uint64 queue",
        14: "uint64 stage",
        20: "uint64 name",
    },
    "Extra": {1: "bytes name", 2: "bytes text"},
}
_SLICE_BEGIN = 1
_OVERHEAD_PID = 0x7FFFFFFF
_CATEGORIES = {
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
    "Annotation": "gpu_user_annotation",
    "EventRecord": "graph_event_node",
    "HostNode": "graph_host_node",
}
_READ_ARGS = {name.encode(): name for name in Args.__struct_encode_fields__}
_ARGS = msgspec.json.Decoder(Args)
_BATCH_EVENTS = 2000


def parse(source: Source) -> list[Document]:
    """A document for each clock snapshot, with which torch begins a file."""
    try:
        trace = message_class(_LAYOUT, "Trace").FromString(memoryview(whole_bytes(source)))
        packets, ahead = tee(map(message_class(_LAYOUT, "Packet").FromString, trace.packets))
        numbers = accumulate(packet.HasField("clock_snapshot") for packet in ahead)
        documents = []
        for number, own in groupby(packets, lambda _: next(numbers)):
            check_traces(source.path, number)
            documents.append(_Declarations().parse(own))
    except (DecodeError, LookupError, ValueError, RecursionError):
        cause = "is cut short, damaged, or not as torch wrote it; copy it again in binary mode"
        raise InputError(f"{source.path}: {cause}") from None
    return documents


class _Declarations:
    """Holds what earlier packets declared, for the later ones that refer to it."""

    def __init__(self) -> None:
        self._base_ns = 0
        self._properties: dict[str, object] = {}
        self._threads: dict[int, tuple[int, int]] = {}
        self._names: dict[int, str] = {}
        self._categories: dict[int, str] = {}
        self._stages_and_queues: dict[int, str] = {}

    def parse(self, packets: Iterable[Message]) -> Document:
        document, events = Document(), self._events(packets)
        while batch := list(islice(events, _BATCH_EVENTS)):
            document.add(grouped(Decoded(batch)))
        document.flush()
        document.counts["quoted"] = 0  # all that is said of device work is text in this format
        document.counts["anonymous"] = not self._properties
        document.properties = {"schemaVersion": 1, "baseTimeNanoseconds": self._base_ns}
        document.properties |= self._properties
        document.events_ended = document.whole = True
        return document

    def _events(self, packets: Iterable[Message]) -> Iterator[Event]:
        """torch writes a kind's beginnings, then their ends in the same order, not by time."""
        begun: deque[tuple[int, int, Event]] = deque()
        for packet in packets:
            time = packet.timestamp
            if packet.HasField("work"):
                yield self._work(packet.work, time)
            elif not packet.HasField("slice"):
                self._declare(packet)
            elif packet.slice.type == _SLICE_BEGIN:
                begun.append((packet.slice.track, time, self._slice(packet.slice, time)))
            else:
                track, start, event = begun.popleft()
                if track != packet.slice.track:
                    raise ValueError("an end on another track")
                event.dur = (time - start) / 1000
                yield event
        if begun:
            raise ValueError("a slice with no end")

    def _declare(self, packet: Message) -> None:
        if packet.HasField("clock_snapshot"):
            self._base_ns = packet.timestamp
        if packet.HasField("track"):
            self._threads[packet.track.uuid] = packet.track.thread.pid, packet.track.thread.tid
        for entry in packet.properties.entries:
            self._properties[decode(entry.name)] = json.loads(entry.json)
        self._names |= _by_id(packet.interned.names)
        self._categories |= _by_id(packet.interned.categories)
        self._stages_and_queues |= _by_id(packet.interned.gpu)

    def _slice(self, begin: Message, time: int) -> Event:
        pid, tid = self._threads[begin.track]
        category = self._categories[begin.category] if begin.category else ""
        if pid == _OVERHEAD_PID:
            category = "overhead"
        elif not category and any(arg.name == b"cuda_sync_kind" for arg in begin.args):
            category = "cuda_sync"
        args = {name: _value(arg) for arg in begin.args if (name := _READ_ARGS.get(arg.name))}
        return self._event(time, args, cat=category, name=self._names[begin.name], pid=pid, tid=tid)

    def _work(self, work: Message, time: int) -> Event:
        stage, queue = self._stages_and_queues[work.stage], self._stages_and_queues[work.queue]
        stream = int(queue[1:20].partition("]")[0])  # as in "[07] stream 7"
        args = {name: decode(arg.text) for arg in work.args if (name := _READ_ARGS.get(arg.name))}
        event = self._event(time, args, pid=work.gpu, tid=stream, dur=work.duration / 1000)
        event.cat = _CATEGORIES.get(stage, stage)
        event.name = self._names[work.name] if work.name else stage
        return event

    def _event(self, time: int, args: Mapping[str, object], **fields: Any) -> Event:
        start = msgspec.Raw(b"%d.%03d" % divmod(max(time - self._base_ns, 0), 1000))
        # By way of JSON, since shapes are kept as its text.
        return Event(ph="X", ts=start, args=_ARGS.decode(msgspec.json.encode(args)), **fields)


def _by_id(interned: Iterable[Message]) -> dict[int, str]:
    return {entry.id: decode(entry.name) for entry in interned}


def _value(annotation: Message) -> object:
    if annotation.HasField("integer"):
        return annotation.integer
    if annotation.HasField("text"):
        return decode(annotation.text)
    return [_value(item) for item in annotation.items]
