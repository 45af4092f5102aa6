"""Protobuf's wire format, decoded for many small messages at once.

The protobuf library makes a Python object of every event and every stat, which is slow.
Here each round of NumPy operations reads the next field of all messages.
"""

from collections import defaultdict

import numpy as np
import polars as pl
from msgspec import Struct
from numpy.typing import NDArray

Ints = NDArray[np.int64]
_Found = dict[int, list[tuple[Ints, Ints, Ints]]]  # by tag: each round's owners, values and ends
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED64: 8, _FIXED32: 4}
_PADDING = bytes(24)  # a tag and a value can be read past the end, before the check that fails
_MOST_FIELDS = 100_000
_TAGS_IN_USE = 16 << 3
_LOW_BITS = 0x0101010101010101


class WireError(Exception):
    """Bytes that are not the message that they should be."""


class Field(Struct, frozen=True):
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
        self._fields = self._scan(starts, ends)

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

    def inner(self, number: int, keys: Ints | None = None) -> tuple[Ints, "Messages"]:
        """The messages in a field, and the index of the message that holds each.

        With `keys`, it saves time by skipping those that start with another number as field 1.
        """
        found = self.sized(number)
        owners, starts, ends = found.owner, found.value, found.end
        if keys is not None:
            is_other = (self._bytes[starts] == 1 << 3) & ~np.isin(
                self._varints(starts + 1)[0], keys
            )
            chosen = np.flatnonzero(~is_other)
            owners, starts, ends = owners[chosen], starts[chosen], ends[chosen]
        return owners, Messages(self._buffer, starts, ends)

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
        parts = self._fields.get(number << 3 | wire_type) or [(np.zeros(0, np.int64),) * 3]
        return Field(*(map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]))

    def _scan(self, at: Ints, limits: Ints) -> _Found:
        fields: _Found = defaultdict(list)
        owners = np.arange(len(at), dtype=np.int64)
        for _ in range(_MOST_FIELDS):
            if not (more := at < limits).any():
                return fields
            if not more.all():
                rows = np.flatnonzero(more)
                owners, at, limits = owners.take(rows), at.take(rows), limits.take(rows)
            tags, at = self._varints(at)
            lowest, highest = int(tags.min()), int(tags.max())
            if lowest < 8:
                break
            if lowest == highest:
                values, at = self._payloads(lowest & 7, at)
                fields[lowest].append((owners, values, at))
            else:
                tags = np.where(tags < _TAGS_IN_USE, tags, _TAGS_IN_USE | tags & 7)
                for tag in np.flatnonzero(np.bincount(tags)).tolist():
                    chosen = np.flatnonzero(tags == tag)
                    _, at[chosen] = found = self._payloads(tag & 7, at.take(chosen))
                    fields[tag].append((owners.take(chosen), *found))
            if (at > limits).any():
                break
        raise WireError

    def _payloads(self, wire_type: int, at: Ints) -> tuple[Ints, Ints]:
        if wire_type in _FIXED_BYTES:
            return self._words[at], at + _FIXED_BYTES[wire_type]
        values, ends = self._varints(at)
        if wire_type == _VARINT:
            return values, ends
        if wire_type != _SIZED or (values >> 31).any():
            raise WireError
        return ends, ends + values

    def _varints(self, at: Ints) -> tuple[Ints, Ints]:
        firsts = self._bytes.take(at)
        longer = np.flatnonzero(firsts >= 0x80)
        if 2 * len(longer) > len(at):
            return self._long_varints(at)
        values, ends = firsts.astype(np.int64), at + 1
        if longer.size:
            values[longer], ends[longer] = self._long_varints(at.take(longer))
        return values, ends

    def _long_varints(self, at: Ints) -> tuple[Ints, Ints]:
        """Takes eight bytes as one word, and squeezes out the bits that say "more follows"."""
        words = self._words[at]
        last_bytes = (~words >> 7) & _LOW_BITS
        own = (last_bytes ^ (last_bytes - 1)) & _LOW_BITS  # a bit in each byte up to the first last
        values = words & (own * 0x7F)
        for shift, low in ((1, 0x007F007F007F007F), (2, 0x00003FFF00003FFF), (4, 0x0FFFFFFF)):
            high = values & ~low
            values ^= high
            high >>= shift
            values |= high
        ends = at + ((own * _LOW_BITS) >> 56)
        longer = np.flatnonzero(last_bytes == 0)
        ninth, tenth = (self._bytes[at[longer] + index].astype(np.int64) for index in (8, 9))
        values[longer] |= (ninth & 0x7F) << 56 | (tenth & ninth >> 7) << 63
        ends[longer] += 1 + (ninth >> 7)
        return values, ends
