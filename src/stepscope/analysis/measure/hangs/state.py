"""How a run stands: its attempts with all that is known of them, and how each of them ended."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from stepscope.analysis.measure.hangs.crash import Crash, at_step, find_crash, ranks
from stepscope.analysis.measure.hangs.culprits import Culprits, blame
from stepscope.analysis.measure.hangs.hang import Hang, describe
from stepscope.analysis.model.runs.attempts import Attempt
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.analysis.model.runs.watchdogs import with_watchdogs
from stepscope.common.errors import Notice
from stepscope.common.text import format_seconds, plural
from stepscope.trace.hang_schema import Ring, WatchdogLog

Status = Literal["running", "finished", "hung", "failed", "killed"]

_TIMES_IN_A_PAUSE = 20  # a save, a compile or an evaluation gets this many limits
_LEAST_SILENCE_S = 3
_LATE_START_S = 30  # for a rank that has left no file yet

_USUAL_TIMEOUT_NS = 600 * 10**9


class Outcome(msgspec.Struct):
    status: Status  # a job that hung and has since ended is "failed" or "killed"
    answer: str
    hang: Hang | None = None
    crash: Crash | None = None
    ended: bool = False  # no rank runs any more


def judge(
    processes: Mapping[int, RankProcess], world_size: int, now_ns: int, *, dumped: bool = False
) -> Outcome:
    """Judges one attempt. `dumped` says that torch wrote the rings, as on a timeout."""
    ends = [process.end for process in processes.values() if process.end]
    ended = len(ends) == len(processes)
    horizon_ns = max((p.seen_ns for p in processes.values()), default=0) if ended else now_ns
    found = blame(processes, world_size)
    timed_out = dumped or any(end.is_timeout for end in ends)
    hang = None
    if found:
        is_fatal = timed_out or (found.mismatch and any(end.how != "finished" for end in ends))
        if is_fatal or _is_overdue(found, world_size, horizon_ns):
            hang = describe(found)
    crash = None if hang and hang.cause == "mismatch" else find_crash(processes, hung=bool(hang))
    if hang and not ended:
        return Outcome("hung", hang.summary, hang, crash)
    if hang and (not crash or hang.cause != "died"):
        faults = [e for e in ends if e.how in ("exception", "status") or e.name == "SIGABRT"]
        failed = timed_out or any(end.is_own for end in faults)
        return Outcome("failed" if failed else "killed", hang.summary, hang, crash, True)
    if crash:
        return Outcome("killed" if crash.killed else "failed", crash.summary, hang, crash, ended)
    step = max((p.step for p in processes.values() if p.step is not None), default=None)
    if ended:
        return Outcome("finished", "the job finished", ended=True)
    return Outcome("running", f"the job is running, {at_step(step)}")


def _is_overdue(found: Culprits, world_size: int, horizon_ns: int) -> bool:
    """Whether a stall has outlasted its limit, and no rank is still getting on with something."""
    processes = found.processes
    stalled = [(p.stall, (horizon_ns - p.stalled_ns) / 1e9) for p in processes.values() if p.stall]
    if not stalled:
        return False
    limit_s = min(stall.limit_s for stall, _ in stalled)
    longest_s = max(seconds for _, seconds in stalled)
    if any(p.end and p.stall and p.stall.holds_gil for p in processes.values()):
        longest_s = max(longest_s, limit_s)  # it could not note how long that lasted
    silences_s = [(horizon_ns - p.seen_ns) / 1e9 for p in processes.values() if not p.stall]
    if min(silences_s, default=limit_s + _LEAST_SILENCE_S) < max(limit_s / 2, _LEAST_SILENCE_S):
        return False
    if len(processes) < world_size and longest_s < _LATE_START_S:
        return False
    culprits = [processes[rank].stall for rank in found.ranks if rank in processes]
    paused = found.cause == "stuck" and all(stall and stall.pause for stall in culprits or [None])
    return longest_s >= limit_s * (_TIMES_IN_A_PAUSE if paused else 1)


@dataclass(frozen=True)
class RunState:
    attempts: list[Attempt] = field(default_factory=list)  # none for logs that record no ending
    outcomes: list[Outcome] = field(default_factory=list)  # one each; of dumps alone, just one
    notices: list[Notice] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome | None:
        return self.outcomes[-1] if self.outcomes else None

    @property
    def status(self) -> Status | None:
        """None where the files do not tell, as with dumps in which no rank waits."""
        outcome = self.outcome
        return outcome.status if outcome and (self.attempts or outcome.hang) else None


def find_state(
    metered: Sequence[Attempt],
    watchdogs: Sequence[WatchdogLog],
    dumps: Sequence[Ring],
    now_ns: int,
    exits_ns: Sequence[int] = (),
) -> RunState:
    """Judges one run. At `exits_ns`, `stepscope run` saw all its processes gone."""
    dated = [each.on_one_clock() for each in metered if each.lead.start.start_ns]
    attempts = with_watchdogs(dated, watchdogs)
    notices = [*(n for watchdog in watchdogs for n in watchdog.notices), *_clock_notices(attempts)]
    since_ns = attempts[-1].start_ns if attempts else 0
    rings = _latest([each for each in dumps if not since_ns or _last_ns(each) >= since_ns], notices)
    if not attempts:
        return RunState([], [_of_dumps(rings, notices)] if rings else [], notices)
    outcomes = [judge(each.by_rank, each.world_size, 0) for each in attempts[:-1]]
    attempts[-1], outcome = _judge_last(attempts[-1], rings, now_ns)
    for exit_ns in exits_ns:
        if begun := [at for at, each in enumerate(attempts) if each.has_begun(exit_ns)]:
            attempt = attempts[begun[-1]]
            ns = min(process.after_its_end(exit_ns) for process in attempt.processes)
            attempts[begun[-1]] = replace(attempt, exit_ns=max(attempt.exit_ns, ns))
    return RunState(attempts, [*outcomes, outcome], notices)


def _judge_last(attempt: Attempt, rings: dict[int, Ring], now_ns: int) -> tuple[Attempt, Outcome]:
    processes = [replace(process, now_ns=now_ns) for process in attempt.processes]
    if dumped := bool(rings) and any(p.end and p.end.how != "finished" for p in processes):
        processes = [replace(process, dump=rings.get(process.rank)) for process in processes]
    attempt = Attempt(processes)
    outcome = judge(attempt.by_rank, attempt.world_size, now_ns, dumped=dumped)
    hangs_on = outcome.status == "hung" and any(w.running for p in processes for w in p.watchdogs)
    return replace(attempt, exit_ns=now_ns if hangs_on else 0), outcome


def _clock_notices(attempts: list[Attempt]) -> Iterator[Notice]:
    clocks = [(p.rank, p.clock) for attempt in attempts for p in attempt.processes]
    if off := {rank: abs(clock.ahead_ns) for rank, clock in clocks if clock.ahead_ns}:
        most = format_seconds(max(off.values()) / 1e9)
        message = f"the clock of {ranks(off)} is up to {most} off the others'; times allow for that"
        yield Notice("clocks_differ", None, len(off), message)
    if jumps := [(abs(ns), step, ns, rank) for rank, clock in clocks for step, ns in clock.jumps]:
        size, step, ns, _ = max(jumps)
        message = (
            f"the clock of {ranks({jump[-1] for jump in jumps})} was set "
            f"{'forward' if ns > 0 else 'back'} by {format_seconds(size / 1e9)} near step "
            f"{step:,}; times allow for that"
        )
        yield Notice("clock_jumped", None, len(jumps), message)


def _of_dumps(rings: dict[int, Ring], notices: list[Notice]) -> Outcome:
    size = max(max(rings) + 1, *(ring.world_size for ring in rings.values()))
    if missing := set(range(size)) - rings.keys():
        message = (
            f"{ranks(missing, 'has', 'have')} no Flight Recorder dump that can be read, so the "
            "answer rests on the other ranks' dumps"
        )
        notices.append(Notice("dumps_missing", None, len(missing), message))
    processes = {rank: RankProcess(rank, dump=ring) for rank, ring in rings.items()}
    if found := blame(processes, size):
        hang = describe(found)
        return Outcome("hung", hang.summary, hang, ended=True)
    answer = f"in {plural(len(rings), 'Flight Recorder dump')}, no rank waits for another"
    if missing:
        answer += f"; if the job hung, look at {ranks(missing)}"
    return Outcome("finished", answer, ended=True)


def _latest(dumps: Sequence[Ring], notices: list[Notice]) -> dict[int, Ring]:
    """Returns each rank's dump of the last incident."""
    ordered = sorted(dumps, key=_last_ns)
    dated = [ring for ring in ordered if ring.calls and ring.calls[0].start_ns]
    # The ranks of one job abort within a timeout of its last call, so a longer silence ends it.
    began_ns, stale = 2**63, set()
    for ring in reversed(dated):
        silence_ns = began_ns - _last_ns(ring)
        if began_ns < 2**63 and silence_ns > max(ring.timeout_ns, _USUAL_TIMEOUT_NS):
            stale.add(ring.source)
        else:
            began_ns = min(began_ns, ring.calls[0].start_ns)
    rings = {ring.rank: ring for ring in ordered if ring.source not in stale}
    if older := len(dumps) - len(rings):
        message = f"left out {plural(older, 'Flight Recorder dump')} of an earlier incident"
        notices.append(Notice("dumps_repeat", None, older, message))
    return rings


def _last_ns(ring: Ring) -> int:
    """A dump of pending calls only may be empty, and then tells no time."""
    return ring.calls[-1].start_ns if ring.calls else 2**63
