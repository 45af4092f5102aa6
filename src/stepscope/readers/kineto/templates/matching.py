"""Finds the events in a stretch of text, and the template of each."""

from collections.abc import Iterator

import numpy as np

from stepscope.readers.kineto.templates import slices
from stepscope.readers.kineto.templates.matched import Matched
from stepscope.readers.kineto.templates.slices import MARGIN, WORD, Bytes
from stepscope.readers.kineto.templates.template import (
    COMMA,
    PLACE,
    Template,
    single_event,
    template_of,
)
from stepscope.trace.intervals import Ints

MOST_TEMPLATES = 50_000  # real traces have a few thousand; past this, they save no time
FEWEST_EVENTS = 6  # of a template in one chunk, for it to be worth learning
_NINES = np.full(1 << 14, 9, np.uint8)  # NumPy is several times slower with a scalar


class Matcher:
    """Learns one file's templates as it meets them."""

    def __init__(self) -> None:
        self._templates: dict[int, Template | None] = {}
        self._scratch = np.empty(0, np.uint8)

    def match(self, text: Bytes) -> Matched | None:
        """None unless all between the margins is events, each after a comma."""
        comma = COMMA.match(text[MARGIN:-MARGIN].data)
        if not comma or len(self._templates) > MOST_TEMPLATES:
            return None
        if len(self._scratch) < len(text) + len(_NINES):
            self._scratch = np.empty(3 * len(text) + len(_NINES), np.uint8)
        bounds = self._bounds(text, comma[0])
        templates, codes = self._templates_of(text, bounds)
        if len(valid := list(filter(None, templates))) < len(templates):
            return None
        examples, places, faults = zip(*valid, strict=True)
        by_field = np.frombuffer(b"".join(places), PLACE).reshape(len(valid), -1)
        repaired = int(np.take(faults, codes).sum()) if any(faults) else 0
        return Matched(text, bounds[:-1], codes, list(examples), by_field, repaired)

    def _templates_of(self, text: Bytes, bounds: Ints) -> tuple[list[Template | None], Ints]:
        """The distinct ones, and the place of each event's among them."""
        masked = np.subtract(text, ord("0"), out=self._scratch[: len(text)])
        lines = self._scratch[: len(text) + -len(text) % len(_NINES)].reshape(-1, len(_NINES))
        np.maximum(lines, _NINES, out=lines)  # all digits alike
        hashes = slices.hashes(masked, bounds)
        rows, codes = slices.factorised(hashes)
        is_new = np.array([key not in self._templates for key in hashes[rows].tolist()])
        is_rare = is_new & (np.bincount(codes) < FEWEST_EVENTS)

        def events(rows: Ints) -> Iterator[bytes]:
            edges = map(slice, bounds[rows].tolist(), bounds[rows + 1].tolist())
            return map(bytes, map(text.data.__getitem__, edges))

        learnt = rows[is_new & ~is_rare]
        self._templates.update(
            zip(hashes[learnt].tolist(), map(template_of, events(learnt)), strict=True)
        )
        templates = [self._templates[key] for key in hashes[rows[~is_rare]].tolist()]
        singles = np.flatnonzero(is_rare.take(codes))
        codes = (np.cumsum(~is_rare) - 1).take(codes)
        codes[singles] = len(templates) + np.arange(len(singles))
        return [*templates, *map(single_event, events(singles))], codes

    def _bounds(self, text: Bytes, comma: bytes) -> Ints:
        """Wherever the first comma recurs between braces. A wrong guess fails to decode."""
        inside = text[MARGIN:-MARGIN]
        is_brace = np.equal(inside, ord("{"), out=self._scratch[: len(inside)].view(bool))
        ends = np.flatnonzero(is_brace)[1:] + (MARGIN - len(comma))
        gap = (b"}" + comma + b"{")[:WORD]
        found = slices.words(text, ends - 1)[:, 0] & np.uint64((1 << 8 * len(gap)) - 1)
        inner = ends[found == int.from_bytes(gap, "little")]
        return np.hstack([MARGIN, inner, len(text) - MARGIN])
