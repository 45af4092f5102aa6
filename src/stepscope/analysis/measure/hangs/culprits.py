"""Names the ranks that a hang comes from, by their collectives and their stacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple, TypeVar

from stepscope.analysis.measure.hangs import waits as graph
from stepscope.analysis.measure.hangs.waits import OpenCalls, Wait, Waits, collective_of
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.trace.hang_schema import Call

_UNEVEN = ("all_to_all", "alltoall", "gather", "scatter", "barrier", "sparse")  # inputs may differ

_Signature = tuple[str, int, str]

Cause = Literal["stuck", "mismatch", "deadlock", "unfinished"]
_Key = TypeVar("_Key", bound=Hashable)


class Mismatch(NamedTuple):
    odd: dict[int, Call]
    usual: dict[int, Call]  # empty if nothing shows which side is right


def _find_mismatch(calls: OpenCalls) -> Mismatch | None:
    """The earliest among the calls that are open, or are a rank's last: gloo fails on some."""
    ends = [call for found in calls.of_rank.values() for call in found]
    ends += [c for ring in calls.rings.values() for c in ring.calls[-1:] if c.state != "completed"]
    in_order = sorted((call for call in ends if call.peer is None), key=lambda c: c.start_ns)
    for collective in dict.fromkeys(map(collective_of, in_order)):
        sides: dict[_Signature, dict[int, Call]] = defaultdict(dict)
        for rank, call in calls.calls[collective].items():
            sides[_signature(call)][rank] = call
        if len(sides) > 1:
            return _take_sides(calls, list(sides.values()))
        made = calls.calls[collective]
        if found := _unlike_pieces(made) or _unlike_totals(made, calls.members(collective[0])):
            return found
    return None


def _unlike_pieces(made: dict[int, Call]) -> Mismatch | None:
    """In a gather or a scatter, every rank's input or output has the size of one piece."""
    if not all(call.operation in ("gather", "scatter") for call in made.values()):
        return None
    sizes = {rank: {call.elements, call.output_elements} - {0} for rank, call in made.items()}
    counts = Counter(size for own in sizes.values() for size in own)
    if not counts or max(counts.values()) == sum(map(bool, sizes.values())):
        return None
    piece = max(counts, key=lambda size: (size > 1, counts[size]))  # 1 may be a placeholder
    lacking = {rank: max(own) for rank, own in sizes.items() if own and piece not in own}
    odd = {rank: made[rank]._replace(elements=size) for rank, size in lacking.items()}
    return Mismatch(odd, {r: made[r]._replace(elements=piece) for r in made.keys() - odd})


def _unlike_totals(made: dict[int, Call], members: tuple[int, ...]) -> Mismatch | None:
    """The ranks of an all-to-all together receive as much as they send."""
    is_exchange = all(c.operation.startswith(("all_to_all", "alltoall")) for c in made.values())
    surplus = {rank: call.output_elements - call.elements for rank, call in made.items()}
    has_outputs = any(call.output_elements for call in made.values())
    total = sum(surplus.values())
    if not (is_exchange and has_outputs and made.keys() == set(members) and total):
        return None
    odd = {rank: call for rank, call in made.items() if surplus[rank]}
    return Mismatch(odd, {rank: call for rank, call in made.items() if rank not in odd})


def _find_larger_call(calls: OpenCalls, aborted: set[int]) -> Mismatch | None:
    """gloo aborts a rank that is sent more than it expects, so that rank leaves no ring.

    If only one member is left, and it called with more than it always has, that one is to blame.
    """
    for rank, ring in calls.rings.items():
        for call in ring.calls[-1:]:
            others = set(calls.members(call.group)) - {rank}
            pairs = _pairs(ring.calls, call)
            if call.group.backend != "gloo" or not (pairs and others and others <= aborted):
                continue
            usual = {after for before, after in pairs[:-1] if before == pairs[-1][0]}
            if usual and all(u[0] == call.operation and u[1] < call.elements for u in usual):
                expected = call._replace(elements=max(usual)[1])
                return Mismatch({rank: call}, dict.fromkeys(others, expected))
    return None


def _signature(call: Call) -> _Signature:
    sized = not call.operation.startswith(_UNEVEN)
    return (call.operation, call.elements, call.dtype) if sized else (call.operation, 0, "")


def _take_sides(calls: OpenCalls, sides: list[dict[int, Call]]) -> Mismatch:
    """The larger side is right. Of equal ones, it is the side that keeps to its habit."""
    weights = [
        (len(side), any(_is_habit(calls.rings[rank].calls, call) for rank, call in side.items()))
        for side in sides
    ]
    usual = sides[weights.index(max(weights))] if weights.count(max(weights)) == 1 else {}
    odd = {rank: call for side in sides if side is not usual for rank, call in side.items()}
    return Mismatch(odd, usual)


def _is_habit(history: list[Call], call: Call) -> bool:
    """Whether the rank has made such a call before, after the same call in that group."""
    pairs = _pairs(history, call)
    return bool(pairs) and pairs[-1] in pairs[:-1]


def _pairs(history: list[Call], last: Call) -> list[tuple[_Signature, _Signature]]:
    earlier = [c for c in history if c.group == last.group and c.number <= last.number]
    return list(pairwise(_signature(c) for c in earlier if c.peer is None))


class Culprits(NamedTuple):
    cause: Cause
    ranks: set[int]
    waits: Waits
    calls: OpenCalls
    processes: Mapping[int, RankProcess]
    mismatch: Mismatch | None = None

    def process(self, rank: int) -> RankProcess:
        """Of a rank that left no file, nothing is known."""
        return self.processes.get(rank) or RankProcess(rank)


def blame(processes: Mapping[int, RankProcess], world_size: int) -> Culprits | None:
    """Finds the ranks behind a hang. Returns None if no rank waits or has stalled."""
    rings = {rank: process.ring for rank, process in processes.items() if process.ring}
    calls = OpenCalls(rings, world_size)
    waits = graph.WaitFinder(calls).waits()
    aborted = {r for r, p in processes.items() if p.end and p.end.name == "SIGABRT" and not p.stall}
    if mismatch := _find_mismatch(calls) or _find_larger_call(calls, aborted):
        return Culprits("mismatch", set(mismatch.odd), waits, calls, processes, mismatch)

    stalled = {rank for rank, process in processes.items() if process.stall}
    waits = graph.without_early_sends(waits | _waits_in_stacks(processes, waits, world_size))
    found = partial(Culprits, waits=waits, calls=calls, processes=processes)
    if roots := graph.roots(waits):
        if all(rank in waits for rank in roots) and len(roots) > 1:
            return found("unfinished", roots)
        idle = {rank for rank in stalled - waits.keys() if rank in rings and rings[rank].calls}
        return found("stuck", roots | idle | _idle_in_dumps(calls, stalled))
    if cycle := graph.cycle(waits):
        return found("deadlock", _odd_ones(cycle, lambda rank: waits[rank].label))
    if stalled - waits.keys():
        silent = set(range(world_size)) - stalled
        odd = _odd_ones(stalled - waits.keys(), lambda rank: processes[rank].frames)
        return found("stuck", silent or odd)
    return found("unfinished", set(waits)) if waits else None


def grouped(ranks: Iterable[int], key: Callable[[int], _Key]) -> dict[_Key, list[int]]:
    groups: dict[_Key, list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        groups[key(rank)].append(rank)
    return groups


def _waits_in_stacks(processes: Mapping[int, RankProcess], known: Waits, world_size: int) -> Waits:
    """Finds the waits that no ring shows: gloo's messages, and the making of a group."""
    waiting = {
        rank: process.stall.peer
        for rank, process in processes.items()
        if process.stall and process.stall.waiting and process.frames and rank not in known
    }
    world = frozenset(range(world_size))
    idle = world.difference(waiting, known)
    waits = {}
    for frames, together in grouped(waiting, lambda rank: processes[rank].frames).items():
        public = [f.function for f in frames if "/torch/" in f.file and f.function != "wrapper"]
        label = next((name for name in public if not name.startswith("_")), "a send or receive")
        anyone = idle or world - set(together)
        for rank in together:
            peer = waiting[rank]
            ranks = anyone if peer is None else frozenset({peer})
            waits[rank] = Wait(label, ranks, only_sends=peer is not None)
    return waits


def _idle_in_dumps(calls: OpenCalls, stalled: set[int]) -> set[int]:
    """A second culprit, whose peers wait for the first. Only NCCL's dumps show every wait."""
    idle = {r for r, ring in calls.rings.items() if ring.members and not calls.of_rank[r]}
    are_few = not stalled and len(idle) <= len(calls.rings) / 4
    return idle if are_few else set(calls.stale)


def _odd_ones(ranks: set[int], key: Callable[[int], Hashable]) -> set[int]:
    """Returns the ranks that differ from the majority, or all if there is none."""
    most = max(grouped(ranks, key).values(), key=len)
    return ranks - set(most) if len(ranks) > len(most) > len(ranks) / 2 else ranks
