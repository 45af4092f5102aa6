"""Each text of the timelines is stored once, and all else holds its number."""

import zlib
from collections.abc import Iterable

import numpy as np
import polars as pl

from stepscope.common.text import printable
from stepscope.trace.columns import per_name, take
from stepscope.trace.intervals import Ints
from stepscope.trace.kernels.names import distinct_names

NO_ROOM = 1
_PACKED_BYTES = 600_000
_CHARACTERS = 8_000_000
_LONGEST = 20_000
_LEFT_OUT = "(left out for lack of room)"


class Texts:
    """Number 0 stands for no text. What is numbered first is surest to find room."""

    def __init__(self, room: float) -> None:
        self.short_names: dict[str, str] = {}  # of kernels
        self._numbers = {"": 0, _LEFT_OUT: NO_ROOM}
        self._bytes, self._characters = _PACKED_BYTES * room, _CHARACTERS * room
        # Long kernel names differ little, so only their packed size tells what they cost.
        self._packer = zlib.compressobj(1)

    def add_kernels(self, kernels: Iterable[str]) -> None:
        """Gives them short names that tell them from each other, and from those added before."""
        self.short_names = distinct_names([*self.short_names, *kernels]) | self.short_names

    def number(self, text: str) -> int:
        if text not in self._numbers and self._bytes > 0 and self._characters > 0:
            self._numbers[text] = len(self._numbers)
            self._characters -= len(text[:_LONGEST])
            self._bytes -= len(self._packer.compress(ascii(text[:_LONGEST]).encode()))
        return self._numbers.get(text, NO_ROOM)

    def numbers(self, column: pl.Series, order: Ints) -> Ints:
        """Each row's number. The texts find room in the given order of the rows."""
        column = column.cast(pl.Categorical)
        for text in take(column, order).unique(maintain_order=True).drop_nulls():
            self.number(text)
        return per_name(column, self.number, np.int64)

    def listed(self) -> list[str]:
        return [printable(t[:_LONGEST]) + ("…" if len(t) > _LONGEST else "") for t in self._numbers]
