"""What one event's text says of all that differ from it only in their digits."""

import re
import struct
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct

from stepscope.readers.kineto.events import UNDECODABLE, Args, Event
from stepscope.readers.kineto.groups import FLOW_PHASES
from stepscope.readers.kineto.repair import Splice, repair_common_faults
from stepscope.readers.kineto.slices import MOST_DECIMALS, MOST_WHOLE

COMMA = re.compile(rb"\s*,\s*(?=\{)")  # before an event
# The forms of a value. A constant is the example's; a number has no exponent and few enough digits.
ABSENT, CONSTANT, NUMBER, NEGATIVE, OTHER = range(5)
PLACE = np.dtype([(n, np.int32) for n in ("form", "start", "end", "point", "whole", "decimals")])
_pack = struct.Struct("6i").pack
_NOWHERE, _ANYWHERE = (_pack(form, 0, 0, 0, 0, 0) for form in (ABSENT, CONSTANT))
_NUMBER = re.compile(rb"(-?)(\d{1,%d})(?:\.(\d{1,%d}))?" % (MOST_WHOLE, MOST_DECIMALS))
_DIGIT = re.compile(rb"\d")


class Template(NamedTuple):
    example: Event
    places: bytes  # a `PLACE` for each of the `FIELDS`
    faults: int  # in its text, which the example has had repaired


def _undecoded(record: type[Struct], **nested: Struct) -> type[Struct]:
    """The same fields, each as the stretch of the text that holds it."""
    fields = [
        (
            field.name,
            type(default := nested.get(field.name, Raw(b""))),
            msgspec.field(default=default, name=field.encode_name),
        )
        for field in msgspec.structs.fields(record)
    ]
    return msgspec.defstruct(record.__name__, fields, frozen=True)


_decode = msgspec.json.Decoder(Event).decode
_locate: Any = msgspec.json.Decoder(_undecoded(Event, args=_undecoded(Args)())).decode
*_OWN_FIELDS, _ = Event.__struct_fields__
FIELDS = {
    name: index
    for index, name in enumerate([*_OWN_FIELDS, *(f"args.{n}" for n in Args.__struct_fields__)])
}


_ALL_CONSTANT = _ANYWHERE * len(FIELDS)


def single_event(text: bytes) -> Template | None:
    """A template that holds for this event alone, and takes a tenth of the time to make."""
    with suppress(*UNDECODABLE, RecursionError):
        return Template(_decode(text.partition(b",")[2]), _ALL_CONSTANT, 0)
    return template_of(text)


def template_of(text: bytes) -> Template | None:
    """Of one event with the comma before it, and none but common faults; else None."""
    if not (comma := COMMA.match(text)):
        return None
    if template := _of_valid(text, comma.end(), []):
        return template
    repaired, edits = repair_common_faults(text + b"]")
    return _of_valid(repaired[:-1], comma.end(), edits)


def _of_valid(text: bytes, start: int, edits: list[Splice]) -> Template | None:
    event, base = memoryview(text)[start:], _address(text)
    try:
        example, (*own, args) = _decode(event), msgspec.structs.astuple(_locate(event))
    except (*UNDECODABLE, RecursionError):
        return None
    values = (*own, *msgspec.structs.astuple(args))
    places = [_place(value, base, edits) if value else _NOWHERE for value in values]
    # These say what kind of event it is, which must be the same for the whole template.
    kind = ("ph",) if example.ph in FLOW_PHASES else ("ph", "cat")
    if any(places[FIELDS[field]] not in (_NOWHERE, _ANYWHERE) for field in kind):
        return None
    return Template(example, b"".join(places), len(edits))


def _place(value: Raw, base: int, edits: list[Splice]) -> bytes:
    if not _DIGIT.search(value):
        return _ANYWHERE
    start = _address(value) - base
    end = start + len(value)
    for edit in edits:  # back to where it stands in the file
        reach, growth = edit.start + len(edit.value), len(edit.value) - (edit.end - edit.start)
        start, end = start - growth * (start >= reach), end - growth * (end >= reach)
    if not (number := _NUMBER.fullmatch(value)):
        return _pack(OTHER, start, end, 0, 0, 0)
    sign, whole, decimals = map(len, number.groups(b""))
    return _pack(NEGATIVE if sign else NUMBER, start, end, start + sign + whole, whole, decimals)


def _address(buffer: bytes | Raw) -> int:
    """A decoded `Raw` is a view of its message, so two addresses give its offset."""
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
