"""Writes XPlane files, with nothing of the reader's code. Times are in microseconds."""

import struct


class Ref(str):
    """A stat's text, stored once among the stat names."""


def varint(number):
    number &= (1 << 64) - 1
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


class Plane:
    def __init__(self, name, **stats):
        self.name = name
        self.stat_ids, self.metadata, self.lines = {}, {}, {}
        self.stats = self._stats(6, stats)

    def line(self, name, number=None, timestamp_ns=0):
        """The events of a line. Call it first to give the line a number or a timestamp."""
        if name not in self.lines:
            number = len(self.lines) + 1 if number is None else number
            self.lines[name] = field(1, number) + field(2, name) + field(3, timestamp_ns), []
        return self.lines[name][1]

    def event(self, line, name, start, length, shared=None, display_name="", **stats):
        """`shared` are the stats that all events of this name have."""
        if name not in self.metadata:
            number = len(self.metadata) + 1
            names = field(1, number) + field(2, name) + field(4, display_name)
            self.metadata[name] = number, names + self._stats(5, shared or {})
        times = field(2, round(start * 1e6)) + (field(3, round(length * 1e6)) if length else b"")
        event = field(1, self.metadata[name][0]) + times + self._stats(4, stats)
        self.line(line).append(field(4, event))

    def operator(self, name, category, start, length, text="f32[8]{0} fusion()", **shared):
        shared = {"hlo_category": category, **shared}
        self.event("XLA Ops", f"%{name} = {text}", start, length, shared, name)

    def encode(self):
        parts = [field(2, self.name)]
        parts += (field(3, b"".join([head, *events])) for head, events in self.lines.values())
        parts += (field(4, field(1, key) + field(2, body)) for key, body in self.metadata.values())
        for name, key in self.stat_ids.items():
            parts.append(field(5, field(1, key) + field(2, field(1, key) + field(2, name))))
        return b"".join([*parts, self.stats])

    def _stat_id(self, name):
        return self.stat_ids.setdefault(name, len(self.stat_ids) + 1)

    def _stats(self, number, stats):
        return b"".join(
            field(number, field(1, self._stat_id(name)) + self._value(value))
            for name, value in stats.items()
        )

    def _value(self, value):
        if isinstance(value, Ref):
            return field(7, self._stat_id(value))
        return field({float: 2, int: 4, str: 5, bytes: 6}[type(value)], value)


def tpu(index=0):
    stats = {"device_type_string": "TPU v6 Lite", "peak_teraflops_per_second": 918.0}
    return Plane(f"/device:TPU:{index}", **stats)


def write(path, *planes, errors=(), host_name="node-a"):
    parts = [field(1, plane.encode()) for plane in planes] + [field(2, text) for text in errors]
    path.write_bytes(b"".join([*parts, field(4, host_name)]))
    return path
