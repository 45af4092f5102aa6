"""The calls that have not ended, who waits for whom in them, and where those waits end."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import NamedTuple

from stepscope.trace.hang_schema import Call, Group, Ring

Collective = tuple[Group, int]  # with its number

_DEFAULT_GROUP = "default_pg"
_OF = " of "
# No rank can finish one of these before every rank has run it.
_SYNCHRONISING = ("all_reduce", "allreduce", "all_gather", "allgather", "reduce_scatter", "barrier")


class Attendance(NamedTuple):
    """The members of a collective's group."""

    inside: frozenset[int]  # have called it, and it is pending or ended in an unknown way
    absent: frozenset[int]  # have not called it
    unknown: frozenset[int]  # left no ring
    completed: int  # the furthest that any member has completed the group's collectives


def collective_of(call: Call) -> Collective:
    return call.group, call.number


def _with_namesakes_apart(rings: Mapping[int, Ring]) -> Mapping[int, Ring]:
    """A group is its name and its members: `split_group` gives siblings one name."""
    listed = {name: ranks for ring in rings.values() for name, ranks in ring.members.items()}
    shared = {n for ring in rings.values() for n, own in ring.members.items() if own != listed[n]}

    def renamed(ring: Ring) -> Ring:
        names = {n: f"{n}{_OF}{min(ring.members[n])}" for n in shared & ring.members.keys()}
        groups = {g: g._replace(name=names.get(g.name, g.name)) for g in ring.entered}
        return replace(
            ring,
            calls=[call._replace(group=groups[call.group]) for call in ring.calls],
            entered={groups[group]: number for group, number in ring.entered.items()},
            members={names.get(n, n): ranks for n, ranks in ring.members.items()},
            descriptions={names.get(n, n): text for n, text in ring.descriptions.items()},
            completed={names.get(n, n): number for n, number in ring.completed.items()},
            sending={names.get(name, name) for name in ring.sending},
        )

    return {rank: renamed(ring) for rank, ring in rings.items()} if shared else rings


class OpenCalls:
    def __init__(self, rings: Mapping[int, Ring], world_size: int) -> None:
        self.rings = rings = _with_namesakes_apart(rings)
        self._world = tuple(range(world_size))
        self._listed = {name: ranks for r in rings.values() for name, ranks in r.members.items()}
        self._descriptions = {k: v for r in rings.values() for k, v in r.descriptions.items()}
        self._sending = {name for ring in rings.values() for name in ring.sending}
        self._users: dict[Group, list[int]] = defaultdict(list)
        self.calls: dict[Collective, dict[int, Call]] = defaultdict(dict)
        for rank, ring in sorted(rings.items()):
            for group in ring.entered:
                self._users[group].append(rank)
            for call in ring.calls:
                if call.peer is None:
                    self.calls[collective_of(call)][rank] = call
        self.attendance = functools.cache(self._attendance)
        self._is_pending = functools.cache(self._any_pending)
        self.stale: dict[int, Call] = {}  # ranks whose device never reported a call's end
        self.of_rank = {rank: self._open(rank) for rank in rings}  # oldest first

    def members(self, group: Group) -> tuple[int, ...]:
        if group.name in self._listed:
            return self._listed[group.name]
        return self._world if self.knows_members(group) else tuple(self._users[group])

    def knows_members(self, group: Group) -> bool:
        """Otherwise they are taken to be the ranks that have used it."""
        return group.name in self._listed or self._descriptions.get(group.name) == _DEFAULT_GROUP

    def peer(self, call: Call) -> int | None:
        members = self.members(call.group)
        return members[call.peer] if call.peer is not None and call.peer < len(members) else None

    def label(self, call: Call) -> str:
        """Names the call, as in "all_reduce 47 of group 3"."""
        what = call.operation + ("" if call.peer is not None else f" {call.number}")
        description = self._descriptions.get(call.group.name, "")
        if description == _DEFAULT_GROUP:
            return what
        if description in ("", "undefined"):
            return f"{what} of group {call.group.name.partition(_OF)[0][:8]}"
        return f"{what} of {description}"

    def _attendance(self, collective: Collective) -> Attendance:
        group, number = collective
        calls = self.calls[collective]
        inside, absent, unknown, completed = set(), set(), set(), 0
        for rank in self.members(group):
            ring = self.rings.get(rank)
            if ring is None:
                unknown.add(rank)
                continue
            counted = 0 if group.name in self._sending else ring.completed.get(group.name, 0)
            completed = max(completed, counted)
            if rank in calls and calls[rank].state != "completed":
                inside.add(rank)
            elif max(ring.entered.get(group, 0), counted) >= number:
                completed = max(completed, number)
            else:
                absent.add(rank)
        return Attendance(frozenset(inside), frozenset(absent), frozenset(unknown), completed)

    def _any_pending(self, collective: Collective) -> bool:
        return any(call.is_pending for call in self.calls[collective].values())

    def _open(self, rank: int) -> list[Call]:
        calls = self.rings[rank].calls
        first_failed = len(calls)
        while first_failed and self._is_open_at_the_end(calls[first_failed - 1]):
            first_failed -= 1
        found = [c for at, c in enumerate(calls) if c.is_pending or at >= first_failed]
        passed = [call for call in found if self._others_completed(call)]
        if passed and passed[0].group.backend != "gloo":  # which merely retires a moment late
            self.stale[rank] = passed[0]
            return []  # it has run calls that it shows as pending, so none of them is a wait
        return [call for call in found if call not in passed]

    def _is_open_at_the_end(self, call: Call) -> bool:
        """A call that timed out is retired like any other, but some rank never came to it."""
        if call.state != "retired" or call.peer is not None:
            return call.is_pending
        _, absent, unknown, _ = self.attendance(collective_of(call))
        return bool(absent or (unknown and self._is_pending(collective_of(call))))

    def _others_completed(self, call: Call) -> bool:
        if call.peer is not None:
            return False
        attendance = self.attendance(collective_of(call))
        if attendance.absent:
            return False
        if call.group.backend == "gloo":
            calls = self.calls[collective_of(call)].values()
            return not attendance.unknown and any(other.state == "retired" for other in calls)
        # A rank that dies inside a collective can let some members finish it and not others.
        needed = call.number + bool(attendance.unknown)
        return call.operation.startswith(_SYNCHRONISING) and attendance.completed >= needed


class Wait(NamedTuple):
    label: str  # the call that the rank is in
    ranks: frozenset[int]  # none, if every rank has entered the call and it does not end
    only_sends: bool = False  # the rank has no collective open, only sends and receives
    outvotes: bool = False  # most of the group is in the call, and `ranks` are not


Waits = dict[int, Wait]


def roots(waits: Waits) -> set[int]:
    """The ranks that are waited for, and wait for nobody."""
    awaited = set[int]().union(*{wait.ranks for wait in waits.values()})
    return {rank for rank in awaited if rank not in waits or not waits[rank].ranks}


def reach(waits: Waits, rank: int) -> set[int]:
    """Every rank that `rank` waits for, directly or not."""
    found: set[int] = set()
    followed: set[frozenset[int]] = set()
    new = {rank}
    while new:
        targets = {waits[each].ranks for each in new if each in waits} - followed
        followed |= targets
        new = set[int]().union(*targets) - found
        found |= new
    return found


def cycle(waits: Waits) -> set[int]:
    """Ranks that wait for each other and for no other rank. For waits that have no roots."""
    one_of_each = {wait.ranks: rank for rank, wait in waits.items() if wait.ranks}
    return min((reach(waits, rank) for rank in one_of_each.values()), key=len, default=set())


def without_early_sends(waits: Waits) -> Waits:
    """Drops the waits that are no waits: a rank can post a receive, and then get stuck elsewhere.

    It shows as a cycle through a rank with nothing else open, for which most of a group waits.
    """
    outvoted = set[int]().union(*{wait.ranks for wait in waits.values() if wait.outvotes})
    return {
        rank: wait
        for rank, wait in waits.items()
        if not (wait.only_sends and rank in outvoted and rank in reach(waits, rank))
    }


class WaitFinder:
    """A rank waits in its oldest open call, because its device runs the later ones after it."""

    def __init__(self, calls: OpenCalls) -> None:
        self._calls = calls
        self._open = {rank: found for rank, found in calls.of_rank.items() if found}
        every = chain.from_iterable(self._open.values())
        self._collectives = {collective_of(call) for call in every if call.peer is None}
        # A rank without a ring is taken for a victim if each of its groups waits for another.
        self._alibis: dict[int, set[int]] = defaultdict(set)
        suspects: set[int] = set()
        for attendance in map(calls.attendance, self._collectives):
            for rank in attendance.unknown:
                self._alibis[rank] |= attendance.absent
            if not attendance.absent:
                suspects |= attendance.unknown
        for rank in suspects:
            del self._alibis[rank]

    def waits(self) -> Waits:
        waits = {rank: Wait("", frozenset(own)) for rank, own in self._alibis.items() if own}
        shared: dict[Collective, Wait] = {}
        for rank, (first, *_) in self._open.items():
            if first.peer is not None:
                waits[rank] = self._for_peers(rank)
                continue
            if collective_of(first) not in shared:
                shared[collective_of(first)] = self._for_members(first)
            wait = shared[collective_of(first)]._replace(label=self._calls.label(first))
            waits[rank] = wait._replace(ranks=frozenset()) if rank in wait.ranks else wait
        return self._past_early_sends(waits)

    def _past_early_sends(self, waits: Waits) -> Waits:
        """Pipelines post sends and receives early, and may be held up by a collective behind them.

        A rank that is absent from that collective is stuck, unless its own wait leads somewhere.
        """
        behind = {
            rank: call
            for rank, found in self._open.items()
            if found[0].peer is not None
            for call in islice((call for call in found if call.peer is None), 1)
        }
        absent = {r: self._calls.attendance(collective_of(c)).absent for r, c in behind.items()}
        ends = roots(waits)
        stuck = {
            rank
            for rank in set[int]().union(*set(absent.values())) & waits.keys()
            if waits[rank].only_sends and not reach(waits, rank) & ends
        }
        waits |= {r: self._for_members(call) for r, call in behind.items() if absent[r] & stuck}
        return {rank: wait for rank, wait in waits.items() if rank not in stuck}

    def _for_members(self, call: Call) -> Wait:
        collective, label = collective_of(call), self._calls.label(call)
        inside, absent, unknown, _ = self._calls.attendance(collective)
        suspects = unknown.difference(self._alibis)
        if absent:
            return Wait(label, absent | suspects, outvotes=len(inside) > len(absent))
        held_up = {rank for rank in inside if not self._is_first(rank, collective)}
        states = {rank: self._calls.calls[collective][rank].state for rank in inside}
        not_started = {rank for rank in inside if states[rank] == "scheduled"}
        idle = self._calls.rings.keys() - self._open.keys()
        for ranks in (
            held_up,
            unknown,
            not_started if "started" in states.values() else None,
            None if self._calls.knows_members(call.group) else idle,
            self._behind(inside),
        ):
            if ranks:
                return Wait(label, frozenset(ranks))
        return Wait(label, frozenset())

    def _is_first(self, rank: int, collective: Collective) -> bool:
        first = self._open.get(rank, [None])[0]
        return first is not None and first.peer is None and collective_of(first) == collective

    def _behind(self, ranks: frozenset[int]) -> set[int]:
        """Finds the ranks in an unending call whose host stopped before the others'."""
        attendances = [self._calls.attendance(each) for each in self._collectives]
        for relevant in ([a for a in attendances if a.inside & ranks], attendances):
            behind = set[int]().union(*(a.absent & ranks for a in relevant))
            if behind and behind != ranks:
                return behind
        return set()

    def _for_peers(self, rank: int) -> Wait:
        """Sends and receives in a row run at once, so the rank waits in all of them."""
        active = self._active(rank)
        peers = {peer: call for call in active if (peer := self._calls.peer(call)) is not None}
        own = self._messages(rank, active)
        unposted: dict[int, Call] = {}
        held_up: dict[int, Call] = {}
        for peer, call in peers.items():
            between = Counter({key: n for key, n in own.items() if peer in key[1:]})
            if between - self._messages(peer, self._open.get(peer, [])):
                unposted[peer] = call
            elif between - self._messages(peer, self._active(peer)):
                held_up[peer] = call
        awaited = unposted or held_up
        ranks = set(awaited) or self._behind(frozenset({rank, *peers})) - {rank}
        label = self._calls.label(next(iter(awaited.values()), active[0]))
        return Wait(label, frozenset(ranks), only_sends=len(active) == len(self._open[rank]))

    def _active(self, rank: int) -> list[Call]:
        return list(takewhile(lambda call: call.peer is not None, self._open.get(rank, [])))

    def _messages(self, rank: int, calls: Iterable[Call]) -> Counter[tuple[object, ...]]:
        """Lists the messages, each as its group, its sender and its receiver."""
        ends = ((call, self._calls.peer(call)) for call in calls if call.peer is not None)
        return Counter(
            (call.group, rank, peer) if call.operation == "send" else (call.group, peer, rank)
            for call, peer in ends
        )
