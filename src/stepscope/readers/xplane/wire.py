"""Protobuf's wire format, decoded for many small messages at once.

The protobuf library makes a Python object of every event and every stat, which is slow.
Here each round of NumPy operations reads the next field of all messages.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_PADDING = bytes(24)  # a tag and a value can be read past the end, before the check that fails
_MOST_FIELDS = 100_000
_LOW_BITS = 0x0101010101010101


class WireError(Exception):
    """Bytes that are not the message that they should be."""


@dataclass(frozen=True)
class Field:
    """Every occurrence of one field."""

    owner: Ints  # the index of the message that holds it
    value: Ints  # a number's bits, or where a string or an inner message starts
    end: Ints

    def where(self, wanted: NDArray[np.bool_]) -> "Field":
        """Those in the wanted messages."""
        chosen = np.flatnonzero(wanted[self.owner])
        return Field(self.owner[chosen], self.value[chosen], self.end[chosen])


class Messages:
    """Messages of one type that lie in one buffer."""

    def __init__(self, buffer: bytes, starts: Ints, ends: Ints) -> None:
        self.count = len(starts)
        self._buffer = buffer
        self._bytes = np.frombuffer(buffer, np.uint8)
        # The eight bytes from each position on.
        self._words: Ints = np.ndarray(len(buffer) - 7, "<i8", buffer, strides=(1,))
        self._tags, self._owners, self._values, self._ends = self._scan(starts, ends)

    @classmethod
    def join(cls, messages: list[bytes]) -> "Messages":
        sizes = np.fromiter(map(len, messages), np.int64, len(messages))
        ends = sizes.cumsum()
        return cls(b"".join([*messages, _PADDING]), ends - sizes, ends)

    def integers(self, number: int) -> Field:
        return self._field(number, _VARINT)

    def doubles(self, number: int) -> Field:
        return self._field(number, _FIXED64)

    def sized(self, number: int) -> Field:
        return self._field(number, _SIZED)

    def column(self, number: int) -> Ints:
        """An integer field of every message. Writers leave out zeros."""
        found = self.integers(number)
        column = np.zeros(self.count, np.int64)
        column[found.owner] = found.value
        return column

    def inner(self, number: int) -> tuple[Ints, "Messages"]:
        """The messages in a field, and the index of the message that holds each."""
        found = self.sized(number)
        return found.owner, Messages(self._buffer, found.value, found.end)

    def texts(self, starts: Ints, ends: Ints) -> pl.Series:
        pieces = map(self._buffer.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        raw = pl.Series(list(pieces), dtype=pl.Binary)
        try:
            return raw.cast(pl.String)
        except pl.exceptions.ComputeError:  # a name cut in the middle of a character
            return pl.Series([text.decode(errors="replace") for text in raw], dtype=pl.String)

    def text_column(self, number: int) -> pl.Series:
        found = self.sized(number)
        starts, ends = np.zeros((2, self.count), np.int64)
        starts[found.owner], ends[found.owner] = found.value, found.end
        return self.texts(starts, ends)

    def _field(self, number: int, wire_type: int) -> Field:
        chosen = np.flatnonzero(self._tags == (number << 3 | wire_type))
        return Field(self._owners[chosen], self._values[chosen], self._ends[chosen])

    def _scan(self, at: Ints, limits: Ints) -> list[Ints]:
        owners = np.arange(len(at), dtype=np.int64)
        rounds = [(owners[:0],) * 4]
        while (more := at < limits).any():
            if not more.all():
                owners, at, limits = owners[more], at[more], limits[more]
            tags, at = self._varints(at)
            values, at = self._payloads(tags & 7, at)
            if (at > limits).any() or (tags < 8).any() or len(rounds) > _MOST_FIELDS:
                raise WireError
            rounds.append((tags, owners, values, at))
        return [np.concatenate(column) for column in zip(*rounds, strict=True)]

    def _payloads(self, wire_types: Ints, at: Ints) -> tuple[Ints, Ints]:
        is_sized = wire_types == _SIZED
        fixed = np.flatnonzero(~is_sized & (wire_types != _VARINT))
        values, ends = self._varints(at)
        if fixed.size:
            is_double = wire_types[fixed] == _FIXED64
            if not (is_double | (wire_types[fixed] == _FIXED32)).all():
                raise WireError
            values[fixed] = self._words[at[fixed]]
            ends[fixed] = at[fixed] + np.where(is_double, 8, 4)
        sizes = values * is_sized
        if (sizes >> 31).any():
            raise WireError
        return np.where(is_sized, ends, values), ends + sizes

    def _varints(self, at: Ints) -> tuple[Ints, Ints]:
        values, ends = self._bytes[at].astype(np.int64), at + 1
        longer = np.flatnonzero(values >= 0x80)
        if longer.size:
            values[longer], ends[longer] = self._long_varints(at[longer])
        return values, ends

    def _long_varints(self, at: Ints) -> tuple[Ints, Ints]:
        """Takes eight bytes as one word, and squeezes out the bits that say "more follows"."""
        words = self._words[at]
        last_bytes = (~words >> 7) & _LOW_BITS
        own = (last_bytes ^ (last_bytes - 1)) & _LOW_BITS  # a bit in each byte up to the first last
        values = words & (own * 0x7F)
        for shift, low in ((1, 0x007F007F007F007F), (2, 0x00003FFF00003FFF), (4, 0x0FFFFFFF)):
            values = (values & low) | (values & ~low) >> shift
        ends = at + ((own * _LOW_BITS) >> 56)
        longer = np.flatnonzero(last_bytes == 0)
        ninth, tenth = (self._bytes[at[longer] + index].astype(np.int64) for index in (8, 9))
        values[longer] |= (ninth & 0x7F) << 56 | (tenth & ninth >> 7) << 63
        ends[longer] += 1 + (ninth >> 7)
        return values, ends
