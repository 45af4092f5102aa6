"""Adds to a run's attempts what the watchdogs and the launcher noted of their processes."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stepscope.analysis.model.runs.attempts import Attempt
from stepscope.analysis.model.runs.clocks import SECOND
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.trace.hang_schema import WatchdogLog

_SLACK_NS = 5 * SECOND
_Processes = dict[int, RankProcess]  # of one attempt, by rank


def with_watchdogs(metered: Sequence[Attempt], watchdogs: Sequence[WatchdogLog]) -> list[Attempt]:
    """Returns the attempts in order, with those in which no rank got as far as making a Meter."""
    attempts = [dict(attempt.by_rank) for attempt in metered]
    by_pid: defaultdict[object, list[tuple[_Processes, int]]] = defaultdict(list)
    for processes in attempts:
        for rank, process in processes.items():
            by_pid[process.host, process.start.pid].append((processes, rank))
    for watchdog in sorted((w for w in watchdogs if not w.exited), key=lambda w: w.start_ns):
        # Containers reuse process ids, and a process may have two Meters.
        same = by_pid[watchdog.host, watchdog.pid]
        place = next(((own, n) for own, n in reversed(same) if _owns(own[n], watchdog)), None)
        if place is None:
            if metered and _is_of_an_earlier_run(watchdog, metered[0]):
                continue
            same.append(place := (_attempt_for(watchdog, attempts), watchdog.rank))
            place[0][watchdog.rank] = RankProcess.of_watchdog(watchdog)
        processes, rank = place
        processes[rank] = replace(processes[rank], watchdogs=(*processes[rank].watchdogs, watchdog))
    attempts.sort(key=_began_ns)
    whole = [Attempt([*own.values()]) for own in attempts]
    for note in (each for each in watchdogs if each.exited):
        if begun := [at for at, attempt in enumerate(whole) if attempt.has_begun(note.last_ns)]:
            _add_note(attempts[begun[-1]], whole[begun[-1]].world_size, note)
    return [Attempt([own[rank] for rank in sorted(own)]) for own in attempts]


def _began_ns(processes: _Processes) -> int:
    return processes[min(processes)].began_ns


def _owns(process: RankProcess, watchdog: WatchdogLog) -> bool:
    clock = process.clock
    holds_gil = watchdog.stall and watchdog.stall.holds_gil  # and so noted no time
    start_ns = clock.in_step(watchdog.start_ns, None)
    last_ns = max(clock.at_end(watchdog.last_ns), start_ns)
    has_begun = holds_gil or process.start_ns <= last_ns + SECOND // 100
    return bool(has_begun) and start_ns <= process.alive_ns + _SLACK_NS


def _is_of_an_earlier_run(watchdog: WatchdogLog, first: Attempt) -> bool:
    return not (watchdog.running or first.lead.start.restarts) and watchdog.last_ns < first.start_ns


def _attempt_for(watchdog: WatchdogLog, attempts: list[_Processes]) -> _Processes:
    """Returns the attempt that a process without a Meter was started with, which may be new."""

    def fits(processes: _Processes) -> bool:
        sizes = {each.start.world_size for each in processes.values()} | {watchdog.world_size}
        stepped_ns = max((each.alive_ns for each in processes.values() if each.rows), default=0)
        is_over = 0 < stepped_ns < watchdog.start_ns
        return not (is_over or watchdog.rank in processes or len(sizes - {None}) > 1)

    # Those that began just before it and just after it.
    attempts.sort(key=_began_ns)
    at = bisect(attempts, watchdog.start_ns, key=_began_ns)
    if near := [own for own in attempts[max(at - 1, 0) : at + 1] if fits(own)]:
        return min(near, key=lambda own: abs(_began_ns(own) - watchdog.start_ns))
    attempts.append({})
    return attempts[-1]


def _add_note(processes: _Processes, world_size: int, note: WatchdogLog) -> None:
    """The process that the launcher started may be a rank, or a launcher of ranks."""
    if note.world_size == world_size:
        processes.setdefault(note.rank, RankProcess.of_watchdog(note))
        ranks = [note.rank]
    else:
        is_clean = note.exited and note.exited.status == 0
        ranks = [rank for rank, own in processes.items() if is_clean and own.host == note.host]
    processes.update({rank: replace(processes[rank], note=note) for rank in ranks})
