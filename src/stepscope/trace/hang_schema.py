"""What a rank leaves when its job hangs: Flight Recorder's ring, and the watchdog's records."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stepscope.common.errors import Notice
from stepscope.common.records.watchdog_log import Exited, Frame, ThreadStack


class Group(NamedTuple):
    """A process group. One that has two backends counts each one's collectives apart."""

    backend: str
    name: str  # the same on every rank


class Call(NamedTuple):
    """One rank's call of a collective, a send or a receive."""

    group: Group
    number: int  # the group's collectives so far, from 1; the same on every rank
    operation: str  # as in "all_reduce"
    peer: int | None  # of a send or a receive, numbered within the group
    elements: int  # of the inputs
    dtype: str
    # retired: over, but gloo does not record whether it succeeded or timed out.
    state: Literal["scheduled", "started", "retired", "completed"]
    start_ns: int  # the host's wall clock
    frames: tuple[Frame, ...] = ()  # innermost first
    output_elements: int = 0

    @property
    def is_pending(self) -> bool:
        return self.state in ("scheduled", "started")


@dataclass
class Ring:
    """The end of one rank's Flight Recorder ring."""

    source: str
    rank: int
    calls: list[Call] = field(default_factory=list)  # the last few and all pending, in order
    entered: dict[Group, int] = field(default_factory=dict)  # the last collective's number
    # By a group's name, from here on.
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    # The last collective that completed, for a dump that holds pending calls only. In a group
    # that also sends, it may be a send's number.
    completed: dict[str, int] = field(default_factory=dict)
    sending: set[str] = field(default_factory=set)  # the groups that have sent or received
    world_size: int = 0  # at least
    timeout_ns: int = 0  # the longest of its calls'


@dataclass
class LastStall:
    """A rank's last time without progress, as its watchdog saw it."""

    since_ns: int | None  # None if the GIL was held, when the watchdog cannot note the time
    limit_s: float  # from when on it counts as a hang
    step: int | None
    pause: str | None
    stacks: list[ThreadStack]  # the training thread's first
    waiting: bool = False  # inside a call that waits for other ranks
    peer: int | None = None
    holds_gil: bool = False
    resumed_ns: int | None = None
    ring: Ring | None = None


@dataclass(frozen=True)
class Uncaught:
    """The exception or the fatal signal that ended a process."""

    at_ns: int
    type: str
    message: str
    frames: tuple[Frame, ...]  # innermost first
    ring: Ring | None = None
    is_signal: bool = False


@dataclass
class WatchdogLog:
    """One process's."""

    source: str
    rank: int
    world_size: int | None
    host: str
    pid: int
    start_ns: int
    last_ns: int
    step: int | None = None
    running: bool | None = None  # None if that cannot be told from this machine
    stall: LastStall | None = None
    exited: Exited | None = None
    uncaught: Uncaught | None = None
    notices: list[Notice] = field(default_factory=list)

    @property
    def is_stalled(self) -> bool:
        return self.stall is not None and self.stall.resumed_ns is None
