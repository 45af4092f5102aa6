"""One rank's process in one attempt: what its meter log, its watchdog and its launcher say."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePath
from typing import Literal, NamedTuple, Self

import msgspec
import polars as pl

from stepscope.analysis.model.runs.clocks import Clock, Span
from stepscope.common.records.meter_log import EventLine, StartLine
from stepscope.common.records.watchdog_log import Frame
from stepscope.trace.hang_schema import LastStall, Ring, WatchdogLog
from stepscope.trace.meter_schema import PAUSES, STEPS, Details, LoggedAttempt, MeterLog

_FROM_A_PEER = re.compile(
    r"^Dist(Backend|Network|Store)?Error|NCCL (error|communicator)|nccl(Remote|System)Error"
    r"|gloo/transport|Gloo connectFullMesh|monitoredBarrier|Watchdog caught collective"
)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_SILENT_NS = 15_000_000_000  # without a heartbeat; a shared disk can show one late
_UNWINDING_NS = 5_000_000_000


@dataclass(frozen=True)
class End:
    # vanished: it left no word, as after SIGKILL or the loss of its machine.
    how: Literal["finished", "exception", "signal", "status", "vanished"]
    at_ns: int
    name: str = ""  # the exception's type, the signal, or the exit status
    message: str = ""
    frames: tuple[Frame, ...] = ()  # innermost first
    first_for_launcher: bool = False

    @property
    def is_from_a_peer(self) -> bool:
        """An error of communication, which another rank's trouble causes."""
        text = f"{self.name}: {self.message}"
        return self.how == "exception" and bool(_FROM_A_PEER.search(text))

    @property
    def is_timeout(self) -> bool:
        return self.is_from_a_peer and bool(_TIMED_OUT.search(self.message))

    @property
    def is_request(self) -> bool:
        """It was asked to stop: by a person, a scheduler, or a launcher that saw a rank fail."""
        return self.name in ("SIGTERM", "SIGINT", "SIGHUP", "KeyboardInterrupt")

    @property
    def is_own(self) -> bool:
        return not (self.is_from_a_peer or self.is_request)


class PauseSpan(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class RankProcess:
    """One rank in one attempt. Times are on the attempt's clock, but for `start` and `span`."""

    rank: int
    start: StartLine = field(default_factory=lambda: StartLine("", rank=0))
    log: MeterLog | None = None  # None if it never made a Meter
    logged: LoggedAttempt | None = None  # its part of that log
    rows: range = range(0)  # its steps, in the log's table
    span: Span = (0, 0)  # of its steps; with none, the moment at which its Meter was made
    began_ns: int = 0  # for a process's second Meter, when that was made
    clock: Clock = field(default_factory=Clock)
    watchdogs: tuple[WatchdogLog, ...] = ()
    note: WatchdogLog | None = None  # the launcher's, on how it exited
    dump: Ring | None = None  # that torch wrote
    now_ns: int | None = None  # None in an attempt that a later one has followed

    @classmethod
    def all_in(cls, log: MeterLog) -> Iterator[Self]:
        steps, seen = log.steps, set()
        for logged in log.attempts:
            start = logged.start or StartLine(logged.id, rank=logged.rank)
            rows = range(len(steps))
            if len(log.attempts) > 1:
                rows = range(*(bisect_left(steps["attempt"], logged.index + n) for n in (0, 1)))
            made_ns, process = start.start_ns or 0, (start.host, start.pid, start.process_start_ns)
            span = made_ns, made_ns
            if rows:
                starts = steps["start_ns"]
                span = starts[rows[0]], starts[rows[-1]] + steps["time_ns"][rows[-1]]
            began_ns = made_ns if process in seen else start.process_start_ns or made_ns
            seen.add(process)
            yield cls(logged.rank, start, log, logged, rows, span, began_ns)

    @classmethod
    def of_watchdog(cls, own: WatchdogLog) -> Self:
        start = StartLine("", rank=own.rank, world_size=own.world_size, host=own.host, pid=own.pid)
        return cls(own.rank, start, began_ns=own.start_ns)

    @property
    def host(self) -> str | None:
        return self.start.host

    @property
    def made_ns(self) -> int:
        """When its Meter was made, by its own clock."""
        return self.start.start_ns or self.span[0]

    @property
    def start_ns(self) -> int:
        return self.clock.in_step(self.began_ns, None)

    @property
    def layout(self) -> tuple[int, int]:
        """The number of ranks, and of those that work on the same batch."""
        return self.start.world_size or 1, self.start.replicas

    @cached_property
    def folder(self) -> PurePath:
        return PurePath(self.log.source if self.log else "").parent

    @property
    def steps(self) -> pl.DataFrame:
        """They are not kept, since all ranks' steps may not fit in memory."""
        steps = self.log.steps if self.log else pl.DataFrame(schema=STEPS)
        own = steps.select("step", "start_ns", "time_ns", "excluded")
        return self.clock.convert(own.slice(self.rows.start, len(self.rows)))

    @cached_property
    def logged_steps(self) -> range:
        """The numbers from the first step in its log to the last."""
        numbers = self.steps["step"]
        return range(numbers[0], numbers[-1] + 1) if self.rows else range(0)

    @property
    def logged_pauses(self) -> pl.DataFrame:
        if not (self.log and self.logged):
            return pl.DataFrame(schema=PAUSES)
        return self.log.pauses.filter(attempt=self.logged.index)

    @cached_property
    def pauses(self) -> list[PauseSpan]:
        rows = self.clock.convert(self.logged_pauses).select("name", "start_ns", "time_ns").rows()
        pauses = [PauseSpan(name, at, at + ns) for name, at, ns in rows if at]
        beat = self.logged and self.logged.heartbeat
        if beat and beat.pause and beat.since_ns:  # it may never have ended
            since, until = map(self.clock.at_end, (beat.since_ns, beat.at_ns))
            pauses.append(PauseSpan(beat.pause, since, until))
        return pauses

    def events(self, kind: type[Details]) -> list[EventLine[Details]]:
        return [
            msgspec.structs.replace(each, start_ns=self.clock.in_step(each.start_ns, each.step))
            for each in (self.logged.events_of(kind) if self.logged else ())
        ]

    @cached_property
    def step(self) -> int | None:
        """The last step that it was seen in."""
        lines = (self.logged.heartbeat, self.logged.end) if self.logged else ()
        seen = [each.step for each in (*lines, self._last_stall, *self.watchdogs) if each]
        return max((n for n in (*seen, *self.logged_steps[-1:]) if n is not None), default=None)

    @property
    def pause(self) -> str | None:
        """The pause that it was last seen in."""
        return self.logged.heartbeat.pause if self.logged and self.logged.heartbeat else None

    @cached_property
    def alive_ns(self) -> int:
        """Its own last sign of life."""
        lines = (self.logged.heartbeat, self.logged.end) if self.logged else ()
        signs = [line.at_ns for line in lines if line] + [each.last_ns for each in self.watchdogs]
        signs += [self.span[1]] if self.rows else []
        return max([self.start_ns, *map(self.clock.at_end, signs)])

    @cached_property
    def seen_ns(self) -> int:
        """Its last sign of life, or when its launcher saw it exit."""
        exited = self.note and self.note.exited
        return self.after_its_end(exited.at_ns) if exited else self.alive_ns

    def after_its_end(self, ns: int) -> int:
        """Converts a launcher's reading. Of the clocks that it may share, the nearest is taken."""
        readings = (ns, self.clock.at_end(ns), self.clock.in_step(ns, None))
        later = (each for each in readings if each > self.alive_ns - _UNWINDING_NS)
        return max(min(later, default=0), self.alive_ns)

    @property
    def _last_stall(self) -> LastStall | None:
        return next((each.stall for each in self.watchdogs if each.stall), None)

    @cached_property
    def stall(self) -> LastStall | None:
        """The stall that it never got out of."""
        stall, end = self._last_stall, self._own_end
        if stall is None:
            return None
        logged_more = bool(self.rows and stall.since_ns and self.span[1] > stall.since_ns)
        went_on = logged_more if stall.step is None else (self.step or 0) > stall.step + 1
        if stall.resumed_ns is None:  # it may have died before its watchdog looked again
            return None if went_on and logged_more else stall
        # A timeout's exception, on its way up the stack, looks like progress to the watchdog.
        if end is None or end.is_own or went_on:
            return None
        return stall if end.at_ns - self.clock.at_end(stall.resumed_ns) < _UNWINDING_NS else None

    @property
    def stalled_ns(self) -> int:
        """When that stall began, or 0."""
        if self.stall and self.stall.since_ns:
            return self.clock.at_end(self.stall.since_ns)
        return self.alive_ns if self.stall else 0

    @property
    def frames(self) -> tuple[Frame, ...]:
        """Where its training thread stalled."""
        return self.stall.stacks[0].frames if self.stall and self.stall.stacks else ()

    @property
    def ring(self) -> Ring | None:
        uncaught = next((each.uncaught for each in self.watchdogs if each.uncaught), None)
        return (self.stall and self.stall.ring) or (uncaught and uncaught.ring) or self.dump

    @cached_property
    def end(self) -> End | None:
        """How it ended, or None while it runs."""
        end = self._own_end
        if self.stall and end and end.how == "finished":
            end = None  # only its Meter had
        if exited := self.note and self.note.exited:
            if not exited.status:
                return end or End("finished", self.seen_ns)
            if end and end.how != "finished":
                return replace(end, first_for_launcher=True)
            name = exited.signal or str(exited.status)
            return End("signal" if exited.signal else "status", self.seen_ns, name, "", (), True)
        return end or (End("vanished", self.seen_ns) if self._has_vanished else None)

    @cached_property
    def _own_end(self) -> End | None:
        line = self.logged.end if self.logged else None
        at_ns = self.clock.at_end(line.at_ns) if line else 0
        if line and line.error == "SystemExit":
            return End("status", at_ns, line.message or "1")
        if line and line.how != "finished":
            frames = tuple(Frame(file, n or 0, name) for file, n, name in (line.frames or [])[::-1])
            return End(line.how, at_ns, line.error or line.signal or "", line.message or "", frames)
        for error in filter(None, (each.uncaught for each in self.watchdogs)):
            if error.is_signal:  # the fault handler notes no time
                return End("signal", self.alive_ns, error.type, "", error.frames)
            at_ns = self.clock.at_end(error.at_ns)
            return End("exception", at_ns, error.type, error.message, error.frames)
        return End("finished", at_ns) if line else None

    @property
    def _has_vanished(self) -> bool:
        if self.now_ns is None:
            return bool(self.began_ns)  # of a rank with only a dump, nothing is known
        if locks := {watchdog.running for watchdog in self.watchdogs} - {None}:
            return True not in locks
        has_heartbeat = self.logged and not (self.stall and self.stall.holds_gil)
        # The reader may share this rank's clock, or the attempt's.
        seen_ns = self.seen_ns + max(self.clock.ahead_ns, 0)
        return bool(has_heartbeat) and self.now_ns - seen_ns > _SILENT_NS
