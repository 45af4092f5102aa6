"""Reads the watchdogs' logs, which common/records/watchdog_log.py defines."""

import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from stepscope.common.errors import InputError, Notice
from stepscope.common.records import watchdog_log
from stepscope.common.records.watchdog_log import (
    Collectives,
    Exited,
    Progress,
    Raised,
    Resumed,
    Stall,
    ThreadStack,
    Watching,
)
from stepscope.common.secrets import stored_masker
from stepscope.common.text import plural
from stepscope.readers import flight_recorder
from stepscope.readers.limits import check_ranks
from stepscope.readers.source import Source
from stepscope.trace.hang_schema import LastStall, Ring, Uncaught, WatchdogLog

_OPENING = re.compile(rb'\{[^\n]{0,200}?"%b": ?(\d{1,9})' % watchdog_log.VERSION_KEY.encode())
_DECODER = msgspec.json.Decoder(Progress | Watching | Stall | Resumed | Raised | Exited)
# What Python's fault handler writes.
_FATAL = re.compile(r"^Fatal Python error: (\w+)", re.MULTILINE)
_SIGTERM = "Stack (most recent call first):"  # only that handler writes one thread alone
_SIGNALS = {"Segmentation": "SIGSEGV", "Bus": "SIGBUS", "Illegal": "SIGILL", "Floating": "SIGFPE"}


class Watchdogs:
    """The logs in a run's folder. Each is read again only once it has changed."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / watchdog_log.FOLDER
        self._known: dict[Path, tuple[tuple[int, int], WatchdogLog]] = {}

    def read(self) -> list[WatchdogLog]:
        before, self._known = self._known, {}
        with suppress(OSError):  # files and the folder come and go
            for path in sorted(self._folder.glob("*.log")):
                with suppress(OSError, InputError):
                    stat = path.stat()
                    state = stat.st_size, stat.st_mtime_ns
                    known, log = before.get(path, (None, None))
                    if log is None or known != state:
                        log = read(path)
                    elif log.running:
                        log.running = is_running(path, log.host)
                    self._known[path] = state, log
        return [log for _, log in self._known.values()]


def recognises(head: bytes) -> bool:
    return bool(_OPENING.match(head))


def read(path: Path) -> WatchdogLog:
    content = b"".join(Source(path)).replace(b"\r\n", b"\n")
    opening = _OPENING.match(content)
    if opening and int(opening[1]) > watchdog_log.VERSION:
        raise InputError(f"{path}: is a later stepscope's watchdog log; upgrade stepscope")
    log, header, progress, damaged = None, None, None, 0
    for piece in re.findall(rb"^\{.*|(?:^[^{\n].*\n?|^\n)+", content, re.MULTILINE):
        try:
            record = _DECODER.decode(piece) if piece.startswith(b"{") else None
            if isinstance(record, Progress):
                progress = record
            elif isinstance(record, Watching):
                header, at_ns = record, record.at_ns
                log = log or WatchdogLog(
                    str(path), header.rank, None, header.host, header.pid, at_ns, at_ns
                )
                log.world_size = header.world_size
            elif log and header:
                _add(log, header, record or piece.decode(errors="replace"))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, InputError):
            damaged += 1
    if log is None:
        raise InputError(f"{path}: the watchdog log's opening is cut short or damaged")
    check_ranks(path, log.rank, log.world_size)
    if progress:
        log.step, log.last_ns = progress.step, max(log.last_ns, progress.at_ns)
    log.running = is_running(path, log.host)
    if damaged:
        message = f"skipped {plural(damaged, 'cut or damaged line')} of the watchdog's log"
        log.notices.append(Notice("damaged_log", str(path), damaged, message))
    return log


def is_running(path: Path, host: str) -> bool | None:
    """By its lock. A free one proves nothing from another machine: some disks keep locks local."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False if host == socket.gethostname() else None


def _add(log: WatchdogLog, header: Watching, record: watchdog_log.Record | str) -> None:
    if isinstance(record, str):
        before, *fatal = _FATAL.split(record, 1)
        if fatal:
            name, rest = _SIGNALS.get(fatal[0], "SIGABRT"), fatal[1]
            current = rest[max(rest.find("Current thread"), 0) :]  # none, in a thread of C's
            found = _stacks(current, None if current != rest else header.thread)
            log.uncaught = Uncaught(0, name, "", found[0].frames if found else (), is_signal=True)
        elif _SIGTERM in before:
            log.uncaught = log.uncaught or Uncaught(0, "SIGTERM", "", (), is_signal=True)
        stacks = _stacks(before, header.thread)
        if stacks and not log.is_stalled:
            pause = watchdog_log.slow_work(stacks[0].frames)
            log.stall = LastStall(None, header.limit_s, None, pause, stacks, holds_gil=True)
        return
    log.last_ns = record.at_ns
    if isinstance(record, Stall):
        log.stall = LastStall(
            since_ns=record.since_ns,
            limit_s=header.limit_s,
            step=record.step,
            pause=record.pause,
            stacks=record.stacks,
            waiting=record.waiting,
            peer=record.peer,
            ring=_ring(log, record.collectives),
        )
    elif isinstance(record, Raised):
        ring = _ring(log, record.collectives)
        message = stored_masker(Path(log.source).parent.parent)(record.message)
        log.uncaught = Uncaught(record.at_ns, record.type, message, record.frames, ring)
    elif isinstance(record, Exited):
        log.exited = record
    elif log.stall:
        log.stall.resumed_ns = record.at_ns


def _stacks(text: str, training_thread: int | None) -> list[ThreadStack]:
    found = sorted(watchdog_log.parse_stacks(text).items(), key=lambda s: s[0] != training_thread)
    return [ThreadStack(hex(thread), frames) for thread, frames in found]


def _ring(log: WatchdogLog, collectives: Collectives | None) -> Ring | None:
    """One ring of all the backends' calls."""
    if collectives is None:
        return None
    whole = Ring(log.source, log.rank, world_size=log.world_size or 0)
    for text in collectives.rings:
        ring = flight_recorder.from_json(bytes(text), log.source)
        whole.calls += ring.calls
        whole.entered |= ring.entered
        whole.descriptions |= ring.descriptions
        whole.completed |= ring.completed
        whole.sending |= ring.sending
    whole.calls.sort(key=lambda call: call.start_ns)
    whole.members = {name: tuple(ranks) for name, ranks in collectives.groups.items()}
    return whole
