"""The account of a hang: one sentence, the fix, and who is where."""

from typing import Literal

import msgspec

from stepscope.analysis.measure.hangs.crash import at_step, place, ranks, stack_lines
from stepscope.analysis.measure.hangs.culprits import Culprits, Mismatch, grouped
from stepscope.analysis.model.runs.process import RankProcess
from stepscope.common.records.watchdog_log import Frame
from stepscope.trace.hang_schema import Call

_MOST_CLAUSES = 4
_FIXES = {
    "stuck": "Mend what holds up that code, or give it a timeout. The other ranks only wait, so a "
    "longer collective timeout will not help.",
    "alone": "Mend what holds up that code, or give it a timeout.",
    "loader": "A worker of the DataLoader gives no batch. Run with num_workers=0 to see the line "
    "that it is stuck in, or give the DataLoader a timeout.",
    "no_stack": "Read the output and the system log of {culprits}; the other ranks only wait. To "
    "see the line where a rank is stuck, start the job with `stepscope run`.",
    "device": "Look for a CUDA or Xid error in the output and system log of {culprits}. The "
    "other ranks finished collectives that the device there never reported as finished.",
    "silent": "Check whether the process of {culprits} is stopped, or its machine frozen or cut "
    "off; the other ranks only wait.",
    "died": "Find out why {culprits} ended; the other ranks only wait.",
    "mismatch": "Make every rank of the group call the same collectives, in one order and with the "
    "same sizes. Look for a branch or a shape that depends on the rank or on its data.",
    "deadlock": "Make all ranks use their groups, sends and receives in one order. Look for a "
    "branch that depends on the rank or on its data.",
    "connecting": "Check that the ranks can reach each other and MASTER_ADDR, and that all make "
    "the same groups in the same order.",
    "unfinished": "Check the network and the devices of {culprits}; NCCL_DEBUG=WARN shows network "
    "errors, and with TORCH_NCCL_ENABLE_TIMING=1 a dump shows which device never started the call.",
}


class RankGroup(msgspec.Struct):
    """Ranks that share a stack and a wait."""

    ranks: list[int]
    culprit: bool
    call: str | None  # the collective, send or receive that they are in
    waits_for: list[int]
    place: str | None  # the innermost frame of the user's own code
    stack: list[str]  # innermost first


class Hang(msgspec.Struct):
    cause: Literal["stuck", "died", "mismatch", "deadlock", "unfinished"]
    ranks: list[int]  # the culprits
    step: int | None
    since_ns: int | None
    summary: str
    fix: str
    groups: list[RankGroup]


def describe(blame: Culprits) -> Hang:
    culprits, processes = sorted(blame.ranks), blame.processes
    stalls = {rank: p.stall for rank, p in processes.items() if p.stall}
    steps = [s.step for r, s in stalls.items() if r in blame.ranks and s.step is not None]
    steps = steps or [stall.step for stall in stalls.values() if stall.step is not None]
    known = [p.step for p in processes.values() if p.step is not None]
    step = min(steps) if steps else max(known, default=None)
    when = f" {at_step(step)}" if stalls or known else ""  # bare dumps know no steps
    died = blame.cause == "stuck" and all(_has_died(blame.process(rank)) for rank in culprits)

    if blame.mismatch:
        summary = _mismatch(blame, blame.mismatch, when)
    elif blame.cause == "deadlock":
        summary = _deadlock(blame, when)
    elif blame.cause == "unfinished":
        calls = grouped(culprits, lambda rank: blame.waits[rank].label)
        clauses = [f"{ranks(r, 'is', 'are all')} in {call}" for call, r in calls.items()]
        summary = f"{_joined(clauses)}{when}, which does not end{_victims(blame)}"
    else:
        summary = _stuck(blame, when) + _victims(blame)

    return Hang(
        cause="died" if died else blame.cause,
        ranks=culprits,
        step=step,
        since_ns=min((processes[rank].stalled_ns for rank in stalls), default=None),
        summary=summary,
        fix=_FIXES["died" if died else _fix(blame)].format(culprits=ranks(culprits)),
        groups=_groups(blame),
    )


def _fix(blame: Culprits) -> str:
    """Returns the key in `_FIXES`, where the culprits have not died."""
    culprits = [blame.process(rank) for rank in blame.ranks]
    if blame.cause == "unfinished" and not any(blame.calls.of_rank.values()):
        return "connecting"
    if blame.cause != "stuck":
        return blame.cause
    if all(map(_awaits_a_loader, culprits)):
        return "loader"
    if any(process.stall for process in culprits):
        return "stuck" if blame.waits else "alone"
    if blame.ranks <= blame.calls.stale.keys():
        return "device"
    return "silent" if all(process.seen_ns for process in culprits) else "no_stack"


def _has_died(process: RankProcess) -> bool:
    """A rank that a launcher stopped once the others had timed out was alive during the hang."""
    return not process.stall and process.end is not None and process.end.is_own


def _awaits_a_loader(process: RankProcess) -> bool:
    frames = (frame for frame in process.frames if frame.function == "_try_get_data")
    return any(frame.file.endswith("dataloader.py") for frame in frames)


def _stuck(blame: Culprits, when: str) -> str:
    def state(rank: int) -> tuple[str, str]:
        """What to say of one such rank, and of several."""
        process = blame.process(rank)
        if process.stall:
            how = ", waiting for a DataLoader's worker," if _awaits_a_loader(process) else ""
            how = ", with the GIL held," if process.stall.holds_gil else how
            where = f" in {found}" if (found := place(process.frames)) else ""
            return f"is stuck{where}{how}{when}", f"are stuck{where}{how}{when}"
        if (end := process.end) and _has_died(process):
            how = "finished early" if end.how == "finished" else "died"
            said = f"{how} ({end.name}){when}" if end.name else how + when
        elif call := blame.calls.stale.get(rank):
            said = f"stopped on the device, at or before {blame.calls.label(call)}"
        elif process.ring:
            said = f"stopped calling collectives{when}"
        elif rank in blame.processes and not end:
            said = f"went silent{when}"
        elif process.pause:
            said = f"stayed in the pause `{process.pause}`{when}"
        else:
            said = f"left no dump, and may never have arrived{when}"
        return said, said

    return _joined([ranks(r, *words) for words, r in grouped(blame.ranks, state).items()])


def _victims(blame: Culprits) -> str:
    waits = {r: w for r, w in blame.waits.items() if r not in blame.ranks and w.label}
    direct = [rank for rank, wait in waits.items() if wait.ranks & blame.ranks]
    if not direct:
        return ""
    call, first = max(grouped(direct, lambda r: waits[r].label).items(), key=lambda c: len(c[1]))
    whom = "it" if len(blame.ranks) == 1 else "them"
    text = f"; {ranks(first, 'waits', 'wait')} for {whom} in {call}"
    if others := waits.keys() - set(first):
        text += f", and {ranks(others, 'is', 'are')} held up in other calls"
    return text


def _deadlock(blame: Culprits, when: str) -> str:
    involved = blame.ranks.union(*{blame.waits[rank].ranks for rank in blame.ranks})
    parties = grouped(involved, lambda rank: blame.waits[rank][:2])
    clauses = [
        f"{ranks(members, 'waits', 'wait')} for {ranks(awaited)} in {call}"
        + _from(members[0], blame)
        for (call, awaited), members in sorted(parties.items(), key=lambda p: len(p[1]))
    ]
    return f"deadlock{when}: {_joined(clauses)}"


def _mismatch(blame: Culprits, found: Mismatch, when: str) -> str:
    calls = found.odd | found.usual
    sized = len({call.operation for call in calls.values()}) == 1

    def what(call: Call) -> str:
        if sized and call.operation.startswith(("all_to_all", "alltoall")):
            sizes = f"{call.elements:,} elements and expect {call.output_elements:,}"
            return f"{call.operation} to send {sizes}"
        return call.operation + (f" on {call.elements:,} {call.dtype} elements" if sized else "")

    clauses = [
        f"{ranks(members, 'calls', 'call')} {text}{_from(members[0], blame)}"
        for side in found
        for text, members in grouped(side, lambda rank: what(calls[rank])).items()
    ]
    label = blame.calls.label(next(iter(calls.values()))._replace(operation="collective"))
    return f"{label} differs between ranks{when}: {_joined(clauses)}"


def _from(rank: int, blame: Culprits) -> str:
    found = place(_frames(rank, blame)) if rank in blame.ranks else None
    return f" from {found}" if found else ""


def _frames(rank: int, blame: Culprits) -> tuple[Frame, ...]:
    """Returns a rank's stack in the stall, or else the one that made its first open call."""
    process = blame.process(rank)
    of_calls = [call.frames for call in blame.calls.of_rank.get(rank, [])[:1]]
    at_end = process.end.frames if process.end else ()
    return next(filter(None, [process.frames, *of_calls, at_end]), ())


def _joined(clauses: list[str]) -> str:
    more = len(clauses) - _MOST_CLAUSES
    shown = clauses[:_MOST_CLAUSES] + ([f"{more:,} more such"] if more > 0 else [])
    return ", and ".join([", ".join(shown[:-1]), shown[-1]]) if len(shown) > 1 else shown[0]


def _groups(blame: Culprits) -> list[RankGroup]:
    """Ranks in calls of one name are one group, though each may wait for a peer of its own."""
    waits = {rank: wait for rank, wait in blame.waits.items() if wait.label}
    stalled = {rank for rank, process in blame.processes.items() if process.stall}
    labels = {rank: wait.label for rank, wait in waits.items()}
    alike = grouped(
        blame.ranks | waits.keys() | stalled,
        lambda rank: (rank in blame.ranks, labels.get(rank), _frames(rank, blame)),
    )
    groups = [
        RankGroup(
            ranks=members,
            culprit=culprit,
            call=call,
            waits_for=sorted(set[int]().union(*{waits[r].ranks for r in members if call})),
            place=place(frames),
            stack=stack_lines(frames),
        )
        for (culprit, call, frames), members in alike.items()
    ]
    return sorted(groups, key=lambda g: (not g.culprit, blame.ranks.isdisjoint(g.waits_for)))
