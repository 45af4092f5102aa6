"""The attempts of a job: each time that it was started, with its ranks' processes and logs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import polars as pl

from stepscope.analysis.model.runs import clocks
from stepscope.analysis.model.runs.clocks import MOST_SKEW_NS, SECOND, Clock, Span, gap
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.common.errors import Notice
from stepscope.common.records.log_events import Launch, Load
from stepscope.common.text import plural
from stepscope.trace.meter_schema import MeterLog

_LONGEST_DOWNTIME_NS = 24 * 3600 * SECOND  # after a death, where nothing else shows a restart
_SLACK_NS = 2 * SECOND

Distance = tuple[int, ...]
Member = TypeVar("Member")


@dataclass(frozen=True)
class Attempt:
    processes: list[RankProcess]  # in order of rank
    exit_ns: int = 0  # until when it is known to have lasted, beyond its ranks' signs of life

    @property
    def lead(self) -> RankProcess:
        return self.processes[0]

    @cached_property
    def furthest(self) -> RankProcess:
        """The process that logged the latest step, whose steps stand for the attempt's."""
        return max(self.processes, key=lambda process: process.logged_steps.stop)

    @cached_property
    def by_rank(self) -> dict[int, RankProcess]:
        return {process.rank: process for process in self.processes}

    @cached_property
    def world_size(self) -> int:
        return max(max(p.rank + 1, p.start.world_size or 1) for p in self.processes)

    @cached_property
    def pids(self) -> set[int]:
        return {process.start.pid for process in self.processes if process.start.pid}

    @cached_property
    def span(self) -> Span:
        """The time from its first step to its last, by the ranks' own clocks."""
        return min(p.span[0] for p in self.processes), max(p.span[1] for p in self.processes)

    @cached_property
    def start_ns(self) -> int:
        return min(process.start_ns for process in self.processes)

    @cached_property
    def end_ns(self) -> int:
        return max(self.exit_ns, *(process.seen_ns for process in self.processes))

    def has_begun(self, ns: int) -> bool:
        """Whether it had begun at a launcher's reading, which may be by any of its clocks."""
        return any(min(process.start_ns, process.began_ns) <= ns for process in self.processes)

    def launched_ns(self, earliest_ns: int) -> int:
        """Returns when `stepscope run` started it. One launch may restart its ranks many times."""
        launches = (event.start_ns for p in self.processes for event in p.events(Launch))
        return min([self.start_ns, *(ns for ns in launches if ns >= earliest_ns)])

    @property
    def first_step(self) -> int:
        """The `first_step` that the script gave, or 0."""
        return max(process.start.first_step or 0 for process in self.processes)

    @cached_property
    def logged_count(self) -> int:
        return max(len(process.rows) for process in self.processes)

    @property
    def unlogged_count(self) -> int:
        """The steps that ran after the last in the log, before a kill."""
        process = self.furthest
        return max((process.step or 0) - process.logged_steps.stop, 0) if process.rows else 0

    @property
    def step_count(self) -> int:
        return len(self.furthest.rows) + self.unlogged_count

    def steps_from(self, first: int) -> int:
        """Counts its steps that have that number or a higher one."""
        stop = self.furthest.logged_steps.stop + self.unlogged_count
        return min(max(stop - first, 0), self.step_count)

    @cached_property
    def is_unfinished(self) -> bool:
        """True unless all ranks finished, the user interrupted, or the logs record no ends."""
        ends = [process.logged and process.logged.end for process in self.processes]
        by_hand = any(e and (e.error == "KeyboardInterrupt" or e.signal == "SIGINT") for e in ends)
        finished = all(end and end.how == "finished" for end in ends)
        return bool(self.pids) and not (finished or by_hand)

    def is_restart_of(self, last: "Attempt") -> bool:
        """Whether torchrun or Slurm counts it as a later start of the same job."""
        own, other = self.lead.start, last.lead.start
        return own.job == other.job and (own.restarts or 0) > (other.restarts or 0)

    def resumes(self, earlier: Sequence["Attempt"]) -> bool:
        """Whether something shows that it goes on from these attempts."""
        last = earlier[-1]
        own, other = (a.lead.start.first_step or a.lead.logged_steps.start for a in (self, last))
        # Loops count from 0 or 1. Only a failure is a reason to start at one checkpoint twice.
        if self.is_restart_of(last) or own > max(1, 0 if last.is_unfinished else other):
            return True
        written = (e.details.modified_ns or 0 for p in self.processes for e in p.events(Load))
        until = min(self.span[0], last.span[1] + MOST_SKEW_NS)
        return any(earlier[0].span[0] < ns < until for ns in written)

    def may_restart(self, last: "Attempt") -> bool:
        """After a failure, a new process may have resumed without saying so."""
        own, other = ((a.lead.start.pid, a.lead.start.process_start_ns) for a in (self, last))
        is_near = self.span[0] - last.span[1] < _LONGEST_DOWNTIME_NS
        is_beside = self.lead.folder == last.lead.folder
        return last.is_unfinished and own != other and is_beside and is_near

    def follows(self, last: "Attempt") -> bool:
        """Whether it began after the other ended. Each rank is compared by its own clock."""
        pairs = ((p, last.by_rank[p.rank]) for p in self.processes if p.rank in last.by_rank)
        is_later = [then.span[1] <= now.span[0] + _SLACK_NS for now, then in pairs]
        if self.lead.start.job and self.is_restart_of(last):  # perhaps on other machines
            return True
        return any(is_later) if is_later else last.span[1] <= self.span[0] + _SLACK_NS

    def on_one_clock(self) -> "Attempt":
        """Returns it with each process's clock known."""
        jumps, ends = {}, {}
        for process in (each for each in self.processes if each.rows):
            steps = process.steps
            jumps[process.rank] = clocks.find_jumps(steps, process.logged_pauses)
            ends[process.rank] = clocks.first_ends(Clock(jumps[process.rank]).convert(steps))
        ahead = clocks.find_offsets(ends)
        known = {rank: Clock(jumps.get(rank, ()), ahead.get(rank, 0)) for rank in self.by_rank}
        return Attempt([replace(each, clock=known[each.rank]) for each in self.processes])


def find_attempts(logs: Iterable[MeterLog]) -> list[Attempt]:
    """Returns the attempts in order of time. Of an attempt's copies, the longest counts."""
    logs = sorted(logs, key=lambda log: len(log.attempts))
    processes = [process for log in logs for process in RankProcess.all_in(log)]
    distinct = {
        (each.rank, each.made_ns, each.start.attempt): each
        for each in sorted(processes, key=lambda process: len(process.rows))
    }
    by_rank = defaultdict(list)
    for process in sorted(distinct.values(), key=lambda p: (p.rank, p.made_ns, p.rows.start)):
        by_rank[process.rank].append(process)
    # Ranks that made equally many attempts made them together, whatever their clocks say.
    order = {id(p): (len(own), at) for own in by_rank.values() for at, p in enumerate(own)}

    def distance(lead: RankProcess, other: RankProcess) -> Distance | None:
        alike = lead.layout == other.layout and lead.start.job == other.start.job
        if not alike or (other.span[0] and gap(lead.span, other.span) > MOST_SKEW_NS):
            return None
        restarts = abs((lead.start.restarts or 0) - (other.start.restarts or 0))
        is_in_turn = order[id(lead)] == order[id(other)]
        apart = abs(lead.made_ns - other.made_ns)
        return lead.folder != other.folder, restarts, not is_in_turn, apart

    groups = side_by_side(by_rank.values(), distance)
    attempts = [Attempt(sorted(group, key=lambda process: process.rank)) for group in groups]
    return sorted(attempts, key=lambda attempt: attempt.lead.made_ns)


def chain(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    """Sorts attempts into runs."""
    runs: list[list[Attempt]] = []
    for attempt in attempts:
        ended = [run for run in runs if attempt.follows(run[-1])]
        beside = [run for run in ended if run[-1].lead.folder == attempt.lead.folder]
        run = max(beside or ended, key=lambda run: run[-1].lead.made_ns, default=None)
        if run and (attempt.resumes(run) or attempt.may_restart(run[-1])):
            run.append(attempt)
        else:
            runs.append([attempt])
    return runs


def counted(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Returns those whose steps count together: laid out like the last, and surely its run's."""
    stepped = [index for index, attempt in enumerate(attempts) if attempt.logged_count]
    if not stepped:
        return list(attempts)
    first = last = stepped[-1]
    while first and attempts[first].resumes(attempts[:first]):
        first -= 1
    return [each for each in attempts[first:] if each.lead.layout == attempts[last].lead.layout]


def side_by_side(
    by_rank: Iterable[list[Member]], distance: Callable[[Member, Member], Distance | None]
) -> list[list[Member]]:
    """Makes groups with at most one part of each rank. The nearest join first, and None never."""
    groups: list[list[Member]] = []
    for parts in sorted(by_rank, key=len, reverse=True):
        pairs = sorted(
            (apart, index, place)
            for index, part in enumerate(parts)
            for place, group in enumerate(groups)
            if (apart := distance(group[0], part)) is not None
        )
        left, filled = dict(enumerate(parts)), set()
        for _, index, place in pairs:
            if index in left and place not in filled:
                groups[place].append(left.pop(index))
                filled.add(place)
        groups += [[part] for part in left.values()]
    return groups


def logs_of(attempts: Sequence[Attempt]) -> list[MeterLog]:
    """Returns one log a rank, even if it wrote several files. All ranks number an attempt alike."""
    by_rank: defaultdict[int, dict[int, RankProcess]] = defaultdict(dict)
    for number, attempt in enumerate(attempts):
        for process in attempt.processes:
            by_rank[process.rank][number] = process
    return [_joined(by_rank[rank]) for rank in sorted(by_rank)]


def counted_logs(attempts: Sequence[Attempt]) -> list[MeterLog]:
    """Returns one log a rank, with the attempts whose steps the figures take together."""
    return [log for log in logs_of(counted(attempts)) if len(log.steps)]


def log_notices(read: Sequence[MeterLog], logs: Sequence[MeterLog]) -> list[Notice]:
    """`logs` is what the figures use of those that were read."""
    merged: dict[tuple[str, str], Notice] = {}  # every rank warns of the same things
    for notice in (notice for log in read for notice in log.notices):
        same = merged.get(key := (notice.kind, notice.message))
        merged[key] = replace(same, count=same.count + notice.count) if same else notice
    notices = list(merged.values())
    if dropped := sum(len(log.steps) for log in read) - sum(len(log.steps) for log in logs):
        kind, why = "meter_layout_changed", "they ran on another number of ranks"
        if len({(a.world_size or 1, a.replicas) for log in read for a in log.attempts}) == 1:
            kind = "earlier_attempts"
            why = (
                "the job failed, and nothing shows that the next start resumed it. "
                "If it did, give its Meter first_step="
            )
        message = f"left {plural(dropped, 'earlier step')} out of the step times, because {why}"
        notices.append(Notice(kind, None, dropped, message))
    world_size = logs[0].attempts[-1].world_size if logs else None
    if world_size and len(logs) < world_size:
        message = f"throughput covers only the {len(logs)} of {world_size} ranks with a meter log"
        notices.append(Notice("meter_ranks_missing", None, world_size - len(logs), message))
    if logs and all(log.steps["excluded"].null_count() == 0 for log in logs):
        why = "all were warm-up, counted or profiled; run more steps"
        if any((log.steps["excluded"] == "unsynced").any() for log in logs):
            why = "JAX ran them later; call step.wait_for(outputs) in each"
        message = f"the meter timed no step: {why}"
        notices.append(Notice("no_timed_steps", None, 1, message))
    return notices


def _joined(processes: dict[int, RankProcess]) -> MeterLog:
    parts = {n: (p.log, p.logged) for n, p in processes.items() if p.log and p.logged}
    files = list({log.source: log for log, _ in parts.values()}.values())
    numbers = [logged.index for _, logged in parts.values()]
    if len(files) == 1 and list(parts) == numbers == [each.index for each in files[0].attempts]:
        return files[0]
    pauses = [_numbered(process.logged_pauses, number) for number, process in processes.items()]
    attempts = [replace(logged, index=number) for number, (_, logged) in parts.items()]
    # The warnings of the attempts that are left out go with them.
    others = {w.message for log in files for each in log.attempts for w in each.warnings}
    others -= {warning.message for each in attempts for warning in each.warnings}
    return replace(
        files[-1],
        attempts=attempts,
        table=partial(_steps, processes),
        pauses=pl.concat(pauses),
        notices=[each for log in files for each in log.notices if each.message not in others],
    )


def _steps(processes: dict[int, RankProcess]) -> pl.DataFrame:
    parts = (
        _numbered(process.log.steps.slice(process.rows.start, len(process.rows)), number)
        for number, process in processes.items()
        if process.log
    )
    return pl.concat(parts, how="diagonal_relaxed", rechunk=False)


def _numbered(frame: pl.DataFrame, number: int) -> pl.DataFrame:
    return frame.with_columns(attempt=pl.lit(number, frame.schema["attempt"]))
