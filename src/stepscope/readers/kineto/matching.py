"""Reads a stretch of a large trace without making an object for each event.

Most events differ from an earlier one in their digits alone. So the JSON decoder sees one example
of each such template, which shows that all its events are valid, and where their fields stand.
The one exception is a number with a leading zero, which JSON forbids and a template reads.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct
from numpy.typing import NDArray

from stepscope.readers.kineto import slices, templates
from stepscope.readers.kineto.events import NO_NUMBER, UNDECODABLE, Coded, Event, Values, as_texts
from stepscope.readers.kineto.repair import valid_string
from stepscope.readers.kineto.slices import MARGIN, WORD, Bytes
from stepscope.readers.kineto.tables import SEPARATOR, to_nanoseconds
from stepscope.readers.kineto.templates import ABSENT, CONSTANT, NEGATIVE, NUMBER, OTHER, Template
from stepscope.trace.intervals import Ints

MOST_TEMPLATES = 50_000  # real traces have a few thousand; past this, they save no time
FEWEST_EVENTS = 6  # of a template in one chunk, for it to be worth learning
_NINES = np.full(1 << 14, 9, np.uint8)  # NumPy is several times slower with a scalar
_SCALE = 10**slices.MOST_DECIMALS
_EXACT_WHOLE = 15 - slices.MOST_DECIMALS  # digits, in a float
_MOST_MICROSECONDS = (1 << 63) // 1000 - 1
_BLANK = Event()


class UndecodableError(Exception):
    """Other digits made a value invalid, as in 1e999 or 007."""


class Matched(Struct, frozen=True):
    """A batch of events that are still text, each known by its template."""

    text: Bytes
    starts: Ints  # of each event in the text
    codes: Ints  # of each event's template
    examples: list[Event]  # by template
    places: NDArray[Any]  # by template and field
    repaired: int = 0  # faults in the text

    def __len__(self) -> int:
        return len(self.codes)

    def split(self, key: Callable[[Event], str]) -> dict[str, "Matched"]:
        members: dict[str, list[int]] = {}
        for code, example in enumerate(self.examples):
            members.setdefault(key(example), []).append(code)
        keys, new_codes = np.zeros(len(self.examples), np.int32), np.arange(len(self.examples))
        for number, codes in enumerate(members.values()):
            keys[codes], new_codes[codes] = number, np.arange(len(codes))
        keys, parts = keys.take(self.codes), {}
        for number, (name, codes) in enumerate(members.items()):
            rows, examples = np.flatnonzero(keys == number), [self.examples[c] for c in codes]
            own_codes = new_codes.take(self.codes.take(rows))
            parts[name] = Matched(
                self.text, self.starts[rows], own_codes, examples, self.places[codes]
            )
        return parts

    def each(self, key: Callable[[Event], object]) -> Coded:
        return Coded(list(map(key, self.examples)), self.codes)

    def has(self, field: str) -> bool:
        """An example nearly always tells, which spares decoding the column twice."""
        if not self._places(field)["form"].any():
            return False
        return any(map(attrgetter(field), self.examples)) or any(self._coded(field).distinct)

    def texts(self, field: str) -> Coded:
        distinct, codes = self._coded(field)
        return Coded(as_texts(distinct), codes)

    def numbers(self, field: str) -> Values:
        places = self._places(field)
        forms = set(places["form"].tolist())
        if forms == {ABSENT}:
            return np.full(len(self), attrgetter(field)(_BLANK))
        is_exact = field == "dur" and places["whole"].max() <= _EXACT_WHOLE
        given = self._constants(field)
        are_numbers = set(map(type, given)) <= {int, float if is_exact else int}
        are_small = are_numbers and all(-NO_NUMBER > number >= NO_NUMBER for number in given)
        if OTHER in forms or not are_small or (places["decimals"].any() and not is_exact):
            return self._values(field)
        whole, decimals = self._numbers(places)
        numbers = whole if decimals is None else (whole * _SCALE + decimals) / _SCALE
        if NEGATIVE in forms:
            numbers = np.where((places["form"] == NEGATIVE).take(self.codes), -numbers, numbers)
        return self._filled(numbers, places, np.array(given))

    def times(self) -> list[Raw] | Ints:
        places, texts = self._places("ts"), self._constants("ts")
        constants = to_nanoseconds(SEPARATOR.join(texts or [b"0"]))[: len(texts)]
        if places["form"].max() <= NUMBER and places["decimals"].max() <= 3:
            whole, decimals = self._numbers(places)
            if whole.max() <= _MOST_MICROSECONDS and not constants.has_nulls():
                times = whole * 1000 + (0 if decimals is None else decimals // (_SCALE // 1000))
                return self._filled(times, places, constants.to_numpy())
        return self._values("ts")

    def _constants(self, field: str) -> list[Any]:
        """The values that the examples give for all their events."""
        is_constant = (self._places(field)["form"] <= CONSTANT).tolist()
        return list(map(attrgetter(field), compress(self.examples, is_constant)))

    def _filled(
        self, numbers: NDArray[Any], places: NDArray[Any], constants: NDArray[Any]
    ) -> NDArray[Any]:
        if not len(constants):
            return numbers
        is_constant = places["form"] <= CONSTANT
        by_template = constants.take(np.cumsum(is_constant) - 1)
        return np.where(is_constant.take(self.codes), by_template.take(self.codes), numbers)

    def _places(self, field: str) -> NDArray[Any]:
        return self.places[:, templates.FIELDS[field]]

    def _numbers(self, places: NDArray[Any]) -> tuple[Ints, Ints | None]:
        points = self.starts + places["point"].astype(np.int64).take(self.codes)
        return slices.numbers(self.text, points, self.codes, places["whole"], places["decimals"])

    def _values(self, field: str) -> list[Any]:
        distinct, codes = self._coded(field)
        return [distinct[code] for code in codes.tolist()]

    def _coded(self, field: str) -> Coded:
        """A constant is the example's. Of the others, each distinct one is decoded."""
        places, values = self._places(field), list(map(attrgetter(field), self.examples))
        rows = np.flatnonzero((places["form"] > CONSTANT).take(self.codes))
        if not len(rows):
            return Coded(values, self.codes)
        codes, starts = self.codes.copy(), self.starts[rows]
        bounds = np.column_stack([starts + places[n].take(codes[rows]) for n in ("start", "end")])
        firsts, found = slices.factorised(slices.hashes(self.text, bounds.ravel(), step=2))
        codes[rows] = found + len(values)
        data = self.text.data
        distinct = [bytes(data[start:end]) for start, end in bounds[firsts].tolist()]
        return Coded(values + _decoded(distinct, isinstance(values[0], Raw)), codes)


def _decoded(values: list[bytes], as_raw: bool) -> list[Any]:
    def decode(texts: Iterable[bytes]) -> list[Any]:
        listed = b"[%s]" % b",".join(texts)
        decoded: list[Any] = msgspec.json.decode(listed, type=list[Raw] if as_raw else list)
        if len(decoded) != len(values):  # bare quotes split a string
            raise msgspec.DecodeError
        return decoded

    with suppress(*UNDECODABLE):
        return decode(values)
    try:
        return decode((v.startswith(b'"') and valid_string(v[1:-1])) or v for v in values)
    except UNDECODABLE:
        raise UndecodableError from None


class Matcher:
    """Learns one file's templates as it meets them."""

    def __init__(self) -> None:
        self._templates: dict[int, Template | None] = {}
        self._scratch = np.empty(0, np.uint8)

    def match(self, text: Bytes) -> Matched | None:
        """None unless all between the margins is events, each after a comma."""
        comma = templates.COMMA.match(text[MARGIN:-MARGIN].data)
        if not comma or len(self._templates) > MOST_TEMPLATES:
            return None
        if len(self._scratch) < len(text) + len(_NINES):
            self._scratch = np.empty(3 * len(text) + len(_NINES), np.uint8)
        bounds = self._bounds(text, comma[0])
        found, codes = self._templates_of(text, bounds)
        if len(valid := list(filter(None, found))) < len(found):
            return None
        examples, places, faults = zip(*valid, strict=True)
        by_field = np.frombuffer(b"".join(places), templates.PLACE).reshape(len(valid), -1)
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
        for key, event in zip(hashes[learnt].tolist(), events(learnt), strict=True):
            self._templates[key] = templates.template_of(event)
        usual = [self._templates[key] for key in hashes[rows[~is_rare]].tolist()]
        singles = np.flatnonzero(is_rare.take(codes))
        codes = (np.cumsum(~is_rare) - 1).take(codes)
        codes[singles] = len(usual) + np.arange(len(singles))
        return [*usual, *map(templates.single_event, events(singles))], codes

    def _bounds(self, text: Bytes, comma: bytes) -> Ints:
        """Wherever the first comma recurs between braces. A wrong guess fails to decode."""
        inside = text[MARGIN:-MARGIN]
        is_brace = np.equal(inside, ord("{"), out=self._scratch[: len(inside)].view(bool))
        ends = np.flatnonzero(is_brace)[1:] + (MARGIN - len(comma))
        gap = (b"}" + comma + b"{")[:WORD]
        found = slices.words(text, ends - 1)[:, 0] & np.uint64((1 << 8 * len(gap)) - 1)
        inner = ends[found == int.from_bytes(gap, "little")]
        return np.hstack([MARGIN, inner, len(text) - MARGIN])
