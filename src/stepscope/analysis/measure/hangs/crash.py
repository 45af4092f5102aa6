"""Tells the rank that failed first from those that it brought down, and says how and where."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PureWindowsPath

import msgspec

from stepscope.analysis.model.runs.process import End, RankProcess
from stepscope.common.records.watchdog_log import Frame
from stepscope.common.text import format_ranks

_PYTHON_OR_OURS = re.compile(
    r"^<frozen|/lib/python\d[^/]*/(?!site-|dist-)|/stepscope/(live|launch)/"
)
_LIBRARY = re.compile(r"\b(site|dist)-packages\b")
_LONGEST_MESSAGE = 200

_HEARTBEAT_NS = 1_500_000_000  # a rank that left no word may have lived this long after its last
_AT_ONCE_NS = 2_000_000_000
_FAULTS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
_KILLED = (
    "Look for the out-of-memory killer in that machine's system log (dmesg), and for a time or "
    "memory limit or a failed node in the scheduler's."
)
_FIXES = {
    "OutOfMemoryError": "Use a smaller batch with gradient accumulation, checkpoint activations, "
    "or shard the model.",
    "SIGABRT": "The rank's own output says why. gloo aborts when ranks call a collective with "
    "different sizes, and NCCL when one times out.",
    "SIGBUS": "Check that /dev/shm has room for the loader's workers, and that no mapped file "
    "changed.",
    "SIGKILL": _KILLED,
    "vanished": _KILLED,
    "request": "Something asked it to stop, such as a person, a time limit or preemption. Save a "
    "checkpoint on that signal, so that a restart loses no steps.",
    "signal": "Compiled code failed. Where no line is given, run again with PYTHONFAULTHANDLER=1.",
    "finished": "Give every rank the same number of steps, as with drop_last=True, or use DDP's "
    "join().",
    "peer": "No rank shows a failure of its own, so check the network, and any rank without a log.",
    "status": "The rank's own output says why.",
    "exception": "Mend that error.",
}


def place(frames: Sequence[Frame]) -> str | None:
    """Names the user's innermost frame, or else a library's, as in "`upload` (train.py:41)"."""
    outside = [frame for frame in frames if not _PYTHON_OR_OURS.search(frame.file)]
    own = [frame for frame in outside if not _LIBRARY.search(frame.file)]
    if (frame := next(iter(own or outside or frames), None)) is None:
        return None
    line = f"{PureWindowsPath(frame.file).name}:{frame.line}"  # which knows both slashes
    return line if frame.function == "<module>" else f"`{frame.function}` ({line})"


def stack_lines(frames: Iterable[Frame]) -> list[str]:
    return [f"{frame.function} ({frame.file}:{frame.line})" for frame in frames]


def ranks(numbers: Collection[int], one: str = "", many: str | None = None) -> str:
    """Names ranks with a verb that agrees, as in "rank 2 waits" and "ranks 0-1 wait"."""
    if len(numbers) == 1:
        return f"rank {format_ranks(list(numbers))} {one}".rstrip()
    listed = format_ranks(list(numbers), 5)
    who = f"{len(numbers):,} ranks ({listed})" if listed.endswith("…") else f"ranks {listed}"
    return f"{who} {one if many is None else many}".rstrip()


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."


def at_step(step: int | None) -> str:
    return "before the first step" if step is None else f"at step {step:,}"


def ending(numbers: list[int], end: End, step: int | None, *, is_exact: bool) -> str:
    """How ranks ended, as in "rank 1 was killed by SIGKILL at step 95"."""
    when = at_step(step) if is_exact or step is None else f"at or just after step {step:,}"
    where = f" in {found}" if (found := place(end.frames)) else ""
    if end.how == "exception":
        message = end.message.strip().partition("\n")[0]
        cut = message[:_LONGEST_MESSAGE] + ("…" if len(message) > _LONGEST_MESSAGE else "")
        return f"{ranks(numbers)} raised {end.name}{where} {when}" + (f": {cut}" if cut else "")
    if end.how == "signal":
        verb = "stopped" if end.is_request else "killed"
        return f"{ranks(numbers, 'was', 'were')} {verb} by {end.name}{where} {when}"
    if end.how == "status":
        return f"{ranks(numbers)} exited with status {end.name} {when}"
    if end.how == "finished":
        return f"{ranks(numbers)} finished early, {when}"
    return f"{ranks(numbers, 'was', 'were')} killed {when}, leaving no word, as with SIGKILL"


class Crash(msgspec.Struct):
    ranks: list[int]  # those that failed first
    hosts: list[str]
    step: int | None
    error: str | None  # the exception's type
    message: str | None
    signal: str | None
    stack: list[str]  # innermost first
    brought_down: list[int]
    killed: bool  # from outside, rather than by an error of its own
    summary: str
    fix: str


def find_crash(processes: Mapping[int, RankProcess], *, hung: bool) -> Crash | None:
    """After a hang, timeouts and kills are its effects and no crash."""
    ends = {rank: p.end for rank, p in processes.items() if p.end}
    failed = {rank: end for rank, end in ends.items() if end.how != "finished"}
    own = {
        rank: end
        for rank, end in failed.items()
        if end.is_own and (end.how == "exception" or not (hung and processes[rank].stall))
    }
    if not own and (hung or not failed):
        return None
    first = _earliest(own) if own else _without_a_fault(ends, failed)
    end = next(iter(first.values()))
    culprits = [processes[rank] for rank in sorted(first)]
    others = sorted(failed.keys() - first.keys())
    # A rank that cannot note its end is a little behind in its log. Those it left waiting are not.
    witnesses = [processes[rank] for rank in others if failed[rank].is_from_a_peer]
    is_exact = end.how in ("exception", "finished")
    seen = culprits if is_exact else culprits + witnesses
    step = max((process.step for process in seen if process.step is not None), default=None)
    summary = ending(sorted(first), end, step, is_exact=is_exact or bool(witnesses))
    if others:
        summary += f"; that brought down {ranks(others)}"
    kind = "request" if end.is_request else "peer" if end.is_from_a_peer else end.how
    is_signal = end.how == "signal"
    return Crash(
        ranks=sorted(first),
        hosts=sorted({process.host for process in culprits if process.host}),
        step=step,
        error=end.name if end.how == "exception" else None,
        message=end.message or None,
        signal=end.name if is_signal else None,
        stack=stack_lines(end.frames),
        brought_down=others,
        killed=kind in ("request", "vanished") or (is_signal and end.name not in _FAULTS),
        summary=summary,
        fix=_FIXES.get(end.name, _FIXES[kind]),
    )


def _earliest(ends: dict[int, End]) -> dict[int, End]:
    """Returns the first end, with those of the same kind at about the same time."""
    first = min(ends.values(), key=lambda e: e.at_ns + _HEARTBEAT_NS * (e.how == "vanished"))
    return {
        rank: end
        for rank, end in sorted(ends.items(), key=lambda item: item[1] is not first)
        if (end.how, end.name, end.frames) == (first.how, first.name, first.frames)
        and end.at_ns - first.at_ns <= _AT_ONCE_NS
    }


def _without_a_fault(ends: dict[int, End], failed: dict[int, End]) -> dict[int, End]:
    """Every failed rank was stopped, or lost touch with another."""
    stopped = {rank: end for rank, end in failed.items() if end.is_request}
    lost = {rank: end for rank, end in failed.items() if end.is_from_a_peer}
    noted = {rank: end for rank, end in stopped.items() if end.first_for_launcher}
    lost_ns = min((end.at_ns for end in lost.values()), default=0)
    left = {r: end for r, end in ends.items() if end.how == "finished" and end.at_ns <= lost_ns}
    if lost and any(end.first_for_launcher for end in lost.values()):
        stopped = {}  # by the launcher, afterwards
    return noted or left or stopped or _earliest(lost)
