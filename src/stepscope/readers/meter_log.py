"""Reads one rank's meter log, which common/records/meter_log.py defines."""

import re
from codecs import BOM_UTF8
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import attrgetter, iadd
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from stepscope.common.errors import InputError, Notice
from stepscope.common.records import meter_log
from stepscope.common.records.meter_log import (
    DeviceLine,
    EndLine,
    EventLine,
    HeartbeatLine,
    Line,
    PauseLine,
    StartLine,
    StepsLine,
    WarningLine,
)
from stepscope.common.secrets import stored_masker
from stepscope.common.text import plural
from stepscope.readers.limits import check_ranks
from stepscope.readers.source import Progress, Source
from stepscope.trace.meter_schema import (
    AMOUNT,
    EXCLUSIONS,
    PAUSES,
    REGION,
    STEPS,
    LoggedAttempt,
    MeterLog,
)

_KEY = meter_log.VERSION_KEY.encode()
_OPENING = re.compile(rb'^\s*\{[^\n\[]{0,4000}?"%b"\s*:\s*(\d{1,9})' % _KEY, re.MULTILINE)
_STEPS_A_PIECE = 1 << 15  # held as Python objects before they become columns
_LONGEST_LINE = 64 << 20
_OPENING_BYTES = 4096
_MOST_PIECES = 64
_MOST_DAMAGED = 100_000  # lines
_MOST_ATTEMPTS = 5000
_TAIL_BYTES = 128 << 10


_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_DECODER = msgspec.json.Decoder(Line)
_LATER_KIND = re.compile(r"Invalid value .* - at `\$\.kind`")  # how msgspec refuses one
_COLUMNS = [name for name in STEPS if name in StepsLine.__struct_fields__ and name != "attempt"]


def recognises(head: bytes) -> bool:
    return bool(_OPENING.search(head[:_OPENING_BYTES].removeprefix(BOM_UTF8)))


def read(path: Path, progress: Progress | None = None) -> MeterLog:
    source = Source(path, progress)
    builder = _LogBuilder(path)
    for block in source:
        builder.feed(block)
    builder.feed(b"\n")
    return builder.finish(source.damage)


class Follower:
    """Reads a log that is being written, each byte once. A line counts when it is complete."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._builder = _LogBuilder(path)
        self._opening = b""
        self._offset = 0

    def read(self, most_steps: int | None = None) -> MeterLog:
        """Steps before the last `most_steps` are forgotten, a batch at a time."""
        try:
            with self._path.open("rb") as file:
                opening = file.read(_OPENING_BYTES)
                if not opening.startswith(self._opening) or file.seek(0, 2) < self._offset:
                    self._builder, self._offset = _LogBuilder(self._path), 0  # another file
                self._opening = opening
                file.seek(self._offset)
                while block := file.read(1 << 20):
                    self._builder.feed(block)
                    self._offset += len(block)
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}") from None
        if most_steps:
            self._builder.forget(most_steps)
        return self._builder.finish(None)


class Tail:
    """The last lines of a log, however long it is, and then those that are added."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset: int | None = None

    def read(self) -> list[Line]:
        try:
            with self._path.open("rb") as file:
                size = file.seek(0, 2)
                if self._offset is None or size < self._offset:
                    self._offset = max(0, size - _TAIL_BYTES)
                file.seek(self._offset)
                whole, newline, _ = file.read().rpartition(b"\n")
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}") from None
        self._offset += len(whole + newline)
        lines = []
        for text in whole.split(b"\n"):
            with suppress(*_UNDECODABLE):
                lines.append(_DECODER.decode(text))
        return lines


class _LogBuilder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._attempts: dict[str, LoggedAttempt] = {}
        self._lines: list[StepsLine] = []  # not yet in a piece; all of one attempt and device
        self._rows = 0
        self._pieces = [pl.DataFrame(schema=STEPS)]
        self._pauses: list[tuple[int, int, str, int, int | None]] = []
        self._open_line = bytearray()
        self._damaged = 0
        self._mask = stored_masker(path.parent)

    def feed(self, block: bytes) -> None:
        if b"\0" in block:  # a crash can leave a run of zeros
            block = re.sub(b"\0+", b"\n", block)
        end = block.rfind(b"\n") + 1
        if end:
            self._add_lines(bytes(self._open_line) + block[:end])
            self._open_line.clear()
        self._open_line += block[end:]
        if len(self._open_line) > _LONGEST_LINE:
            raise InputError(f"{self._path}: has a line over {_LONGEST_LINE >> 20} MB long")

    def _add_lines(self, text: bytes) -> None:
        try:
            lines = _DECODER.decode_lines(text)
        except _UNDECODABLE:
            lines = None
        if lines is None or StartLine in map(type, lines):  # whose version must be checked
            lines = [line for each in text.split(b"\n") if (line := self._decode(each))]
        for line in lines:
            if type(line) is StepsLine and self._lines and self._lines[0].attempt == line.attempt:
                self._lines.append(line)
                self._rows += len(line.time_ns)
            else:
                self._add(line)
        if self._rows >= _STEPS_A_PIECE:
            self._end_piece()

    def _decode(self, text: bytes) -> Line | None:
        text = text.removeprefix(BOM_UTF8).strip()
        if _KEY in text and (found := _OPENING.search(text)) and int(found[1]) > meter_log.VERSION:
            raise InputError(
                f"{self._path}: is a version {int(found[1])} meter log, and this stepscope reads "
                f"up to version {meter_log.VERSION}; upgrade stepscope"
            )
        try:
            line: Line | None = _DECODER.decode(text) if text else None
        except _UNDECODABLE as error:
            self._damaged += not _LATER_KIND.fullmatch(str(error))
            if self._damaged > _MOST_DAMAGED:
                problem = f"has over {_MOST_DAMAGED:,} damaged lines; copy it again"
                raise InputError(f"{self._path}: {problem}") from None
            return None
        return line

    def _add(self, line: Line) -> None:
        if isinstance(line, StartLine):
            new = LoggedAttempt(
                len(self._attempts),
                line.attempt,
                line.rank,
                line.world_size,
                line.replicas,
                line.host,
                start=line,
            )
            self._attempts.setdefault(line.attempt, new)
            check_ranks(self._path, line.rank, line.world_size)
            if len(self._attempts) > _MOST_ATTEMPTS:
                raise InputError(f"{self._path}: is past the limit of {_MOST_ATTEMPTS:,} attempts")
        elif attempt := self._attempts.get(line.attempt):
            self._add_to(attempt, line)
        else:
            self._damaged += 1

    def _add_to(self, attempt: LoggedAttempt, line: Line) -> None:
        meter_log.mask_text(line, self._mask)
        if isinstance(line, StepsLine):
            self._end_piece()
            self._lines, self._rows = [line], len(line.time_ns)
        elif isinstance(line, DeviceLine):
            self._end_piece()
            attempt.device, attempt.memory_bytes = line.name, line.memory_bytes
            attempt.dtype, attempt.peak_flops = line.dtype, line.peak_flops
        elif isinstance(line, PauseLine):
            self._pauses.append((attempt.index, line.step, line.name, line.time_ns, line.start_ns))
        elif isinstance(line, WarningLine):
            attempt.warnings.append(line)
        elif isinstance(line, HeartbeatLine):
            attempt.heartbeat = line
        elif isinstance(line, EventLine):
            attempt.events.append(line)
        elif isinstance(line, EndLine):
            attempt.end = line

    def _end_piece(self) -> None:
        if not self._lines:
            return
        attempt, lines = self._attempts[self._lines[0].attempt], self._lines
        self._lines, self._rows = [], 0
        if (piece := _piece(lines)) is None:
            whole = [line for line in lines if _lists([line]) is not None]
            self._damaged += len(lines) - len(whole)
            piece = _piece(whole)
        if piece is not None and len(piece):
            self._pieces.append(
                piece.with_columns(
                    attempt=pl.lit(attempt.index, STEPS["attempt"]),
                    peak_flops=pl.lit(attempt.peak_flops, STEPS["peak_flops"]),
                )
            )

    def forget(self, kept: int) -> None:
        self._end_piece()
        if (count := sum(map(len, self._pieces))) > kept + kept // 4:
            steps = pl.concat(self._pieces, how="diagonal", rechunk=False)
            self._pieces = [steps[np.arange(count - kept, count)]]  # a slice would hold on to all

    def finish(self, damage: str | None) -> MeterLog:
        attempts = [replace(each) for each in self._attempts.values()]
        if not attempts:
            raise InputError(f"{self._path}: the meter log's first line is cut short or damaged")
        if len({each.rank for each in attempts}) > 1:
            raise InputError(f"{self._path}: holds several ranks' logs; keep a file for each rank")
        self._end_piece()
        source = str(self._path)
        warned = Counter((w.topic, w.message) for each in attempts for w in each.warnings)
        notices = [Notice(topic, source, n, text) for (topic, text), n in warned.items()]
        if self._damaged:
            message = f"skipped {plural(self._damaged, 'cut or damaged line')} of the meter log"
            notices.append(Notice("damaged_log", source, self._damaged, message))
        if damage:
            notices.append(Notice("damaged_log", source, 1, f"read only in part: {damage}"))
        steps = pl.concat(self._pieces, how="diagonal", rechunk=False)
        if len(self._pieces) > _MOST_PIECES:  # a follower adds one with each read
            self._pieces = [steps.rechunk()]
        if not steps["attempt"].is_sorted():
            steps = steps.sort("attempt", maintain_order=True)
            message = "several meters wrote here at once; give each its own folder"
            notices.append(Notice("shared_log", source, len(attempts), message))
        pauses = pl.DataFrame(self._pauses, schema=PAUSES, orient="row")
        return MeterLog(source, attempts, steps, pauses, notices)


def _lists(lines: list[StepsLine]) -> dict[str, list[Any]] | None:
    """For each column that some line has, a list a line. None if a line is ragged."""
    found = {name: list(map(attrgetter(name), lines)) for name in _COLUMNS}
    for prefix, field in ((AMOUNT, "amounts"), (REGION, "regions")):
        named = [each or {} for each in map(attrgetter(field), lines)]
        for name in dict.fromkeys(chain.from_iterable(named)):
            found[prefix + name] = [each.get(name) for each in named]
    counts = list(map(len, found["time_ns"]))
    for name, lists in list(found.items()):
        if (missing := lists.count(None)) == len(lists):
            del found[name]
            continue
        if missing:
            pairs = zip(lists, counts, strict=True)
            found[name] = [[None] * count if each is None else each for each, count in pairs]
        if list(map(len, found[name])) != counts:
            return None
    return found


def _piece(lines: list[StepsLine]) -> pl.DataFrame | None:
    if not lines or (found := _lists(lines)) is None:
        return None
    counts = np.array(list(map(len, found["time_ns"])))
    shifts = np.array([line.first for line in lines]) - (counts.cumsum() - counts)
    series = [pl.Series("step", np.repeat(shifts, counts) + np.arange(counts.sum()))]
    for name, lists in found.items():
        values: list[Any] = reduce(iadd, lists, [])
        if name == "excluded":
            values = [each if each is None or each in EXCLUSIONS else "other" for each in values]
        kind = STEPS.get(name, pl.Int64() if name.startswith(REGION) else pl.Float64())
        series.append(pl.Series(name, values, kind))
    return pl.DataFrame(series)
