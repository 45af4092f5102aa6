"""How long a rank's host time and work take under a change."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.graph import Edge, Edges, Floats
from stepscope.analysis.rank.remedies import REMEDIES, remedies_of
from stepscope.analysis.rank.remedies.remedy import Remedy
from stepscope.analysis.replay.changes import Change, Scale
from stepscope.analysis.replay.rank import RankModel
from stepscope.analysis.replay.work import Work
from stepscope.trace import vocabulary
from stepscope.trace.columns import in_categories, ints, named, of_kind, per_name
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask, distinct
from stepscope.trace.links import called_operators
from stepscope.trace.nesting import innermost
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import RUNTIME_WORK, TRANSFERS

_NOTABLE_SHARE = 0.03  # of a step: less than this over the typical rank is no straggling

# One step's time without waiting, in ns, by cause and name. Only `work` has several names:
# those of the kernels and copies, or with no device of the operators.
OwnTime = dict[str, Counter[str]]
Factors = dict[tuple[str, str], float]  # by cause and name; 1 for any other

_LONGEST_PREPARATION = 4  # times the usual gap between launches; the rest is other work

_HOST_CAUSES = ("input", "gc", "host", "compile", "allocator", "sync", "startup")
# Disjoint spans of recorded host time, and the factor on them or on each.
_Stretch = tuple[Intervals, float | Floats]


def balancing_factors(ranks: Sequence["Costs"]) -> list[list[Factors]]:
    """Returns the factors by rank and step. The ranks' steps are the same ones, in order."""
    factors: list[list[Factors]] = [[] for _ in ranks]
    for step in range(max(len(rank.own_time) for rank in ranks)):
        present = [index for index, rank in enumerate(ranks) if step < len(rank.own_time)]
        # The typical rank is one rank: the least of each cause would be quicker than any.
        by_total = sorted(
            (ranks[index].own_time[step] for index in present),
            key=lambda own: sum(names.total() for names in own.values()),
        )
        typical = by_total[(len(by_total) - 1) // 2]
        for index in present:
            least = _NOTABLE_SHARE * int(ranks[index].measured_ns[step])
            factors[index].append(_towards(ranks[index].own_time[step], typical, least))
    return factors


def _towards(own: OwnTime, typical: OwnTime, least_ns: float) -> Factors:
    """Takes a cause's excess from the names that have more, since where it falls matters."""
    factors: Factors = {}
    for cause, names in own.items():
        excess, more = names.total() - typical[cause].total(), names - typical[cause]
        if excess > least_ns:
            share = excess / more.total()
            factors |= {(cause, name): 1 - share * ns / names[name] for name, ns in more.items()}
    return factors


class Remedied(Struct, frozen=True):
    factors: Floats  # these two: for each piece of the replay's work
    unlaunched: Mask
    stretches: list[_Stretch]


def _on_device(trace: RankTrace, work: Work, remedy: Remedy, spare: Intervals) -> Remedied:
    factors, unlaunched = np.ones(len(trace.device)), np.zeros(len(trace.device), bool)
    factors[trace.compute.row], unlaunched[trace.compute.row] = remedy.factors, remedy.unlaunched
    launches = ints(trace.device, "launch")
    calls = distinct(launches[launches >= 0])
    spared = ~np.isin(calls, launches[~unlaunched])  # a graph's launch stays while any work does
    returned = ints(trace.host, "end")[calls]
    preparing = _preparing(returned, returned, spared) & spare
    return Remedied(factors[work.row], unlaunched[work.row], [(preparing, 0.0)])


def _on_host(trace: RankTrace, work: Work, remedy: Remedy, spare: Intervals) -> Remedied:
    starts, ends = (ints(trace.host, column)[trace.compute.row] for column in ("start", "end"))
    preparing = _preparing(starts, ends, remedy.unlaunched) & spare
    if remedy.one_call:  # on a CPU, freeing a large result takes time of its own
        beside = remedy.unlaunched[:-1] | remedy.unlaunched[1:]
        preparing = Intervals.of(ends[:-1][beside], starts[1:][beside]) & spare
    return Remedied(
        np.ones(len(work.row)),
        np.zeros(len(work.row), bool),
        [(Intervals(starts, ends), remedy.factors), (preparing, 0.0)],
    )


def _preparing(untils: Ints, ends: Ints, spared: Mask) -> Intervals:
    """The time that leads up to each spared call, from the end of the call before it."""
    gaps = untils[1:] - ends[:-1]
    if not (gaps > 0).any():
        return Intervals.of()
    gaps = gaps.clip(0, _LONGEST_PREPARATION * int(np.median(gaps[gaps > 0])))
    return Intervals.of((untils[1:] - gaps)[spared[1:]], untils[1:][spared[1:]])


class Costs:
    def __init__(self, model: RankModel, edges: Edges) -> None:
        self.model = model
        self.places = np.flatnonzero(edges.rank == model.rank)  # of its edges, among all
        self._edges = edges.at(self.places)
        self._of_kind = {kind: np.flatnonzero(self._edges.kind == kind) for kind in Edge}
        self._trace, self._steps = model.trace, model.trace.steps
        self._has_device = len(self._trace.device) > 0

    @cached_property
    def measured_ns(self) -> Ints:
        return ints(self._trace.step_times, "time")

    @cached_property
    def host_time(self) -> dict[str, Intervals]:
        """The training thread's recorded time by what it was doing; disjoint."""
        host, parts = self._trace.host, self._trace.breakdown.parts
        assert parts is not None
        loading = self._trace.loading
        collecting = Intervals.of_rows(host, named(host, vocabulary.GC)) - loading
        overheads, taken = self._trace.overheads, loading | collecting
        time = {"input": loading, "gc": collecting}
        time |= {cause: spans - taken for cause, spans in overheads.by_cause().items()}
        taken |= overheads.time
        if self._has_device:
            # With no host to follow, only gaps are timed. Some files tell which are the host's.
            is_told = not self.model.follows_host and parts["host"].total
            return {**time, "host": parts["host"] - taken if is_told else ~taken}
        rest = ("compute", "communication", "host", "other")
        return time | {part: parts[part] - taken for part in rest}

    @cached_property
    def backlog(self) -> Mask:
        """The work that was launched before the first step, and whose end begins that step."""
        waits = self._has_device and self.model.follows_host and self._steps.marker is not None
        return np.asarray((self.model.work.issued == -NEVER) & waits)

    def has(self, cause: str) -> bool:
        """Whether there is anything for one of the causes that are not `usual` to remove."""
        if cause in REMEDIES:
            return cause in self._remedied
        return cause in self.host_time and self.host_time[cause].total > 0

    @cached_property
    def _remedied(self) -> dict[str, Remedied]:
        """What each kind of remedy does. It may spare host time that has no cause of its own."""
        spare = self.host_time["host"] | self.host_time.get("compute", Intervals.of())
        apply, remedies = _on_device if self._has_device else _on_host, remedies_of(self._trace)
        return {k: apply(self._trace, self.model.work, r, spare) for k, r in remedies.items()}

    def _remedies(self, change: Change) -> list[Remedied]:
        kinds = [kind for kind in change.remove if kind in REMEDIES and self.has(kind)]
        return [self._remedied[kind] for kind in kinds]

    @cached_property
    def own_time(self) -> list[OwnTime]:
        opens, closes = ints(self._steps.table, "opens"), ints(self._steps.table, "closes")
        own: list[OwnTime] = [{"work": Counter()} for _ in opens]
        for cause in _HOST_CAUSES:
            times = (self.host_time[cause] - self.model.waiting).time_within(opens, closes)
            for step, ns in zip(own, times.tolist(), strict=True):
                step[cause] = Counter({"": ns})
        sums = self._pieces.filter(pl.col("step") >= 0).group_by("step", "name").agg(pl.sum("ns"))
        for number, name, ns in sums.iter_rows():
            own[number]["work"][name] = ns
        return own

    @cached_property
    def _pieces(self) -> pl.DataFrame:
        """The rank's own work: `name`, `step`, `ns`. With no device, operators, with their span."""
        work, host = self.model.work, self._trace.host
        if self._has_device:
            pieces, issued = work.table.select("name"), work.issued
            ns = (work.end - work.start) * ~of_kind(work.table, "communication")
        else:
            on_thread = ints(host, "thread") == self._steps.thread
            is_called = called_operators(host) == np.arange(len(host))
            pieces = host.select("name", "start", "end").filter(is_called & on_thread)
            issued = ints(pieces, "start")
            ns = self.host_time["compute"].time_within(issued, ints(pieces, "end"))
        step = np.searchsorted(ints(self._steps.table, "opens"), issued, "right") - 1
        return pieces.with_columns(step=step, ns=ns)

    def _piece_factors(self, balance: list[Factors]) -> Floats:
        if not any(balance):
            return np.ones(len(self._pieces))
        pieces = self._pieces.select("step", "name").iter_rows()
        return np.array([balance[s].get(("work", n), 1.0) if s >= 0 else 1.0 for s, n in pieces])

    def weights(self, change: Change, balance: list[Factors] | None, keep_backlog: bool) -> Floats:
        """Returns the weights of the rank's edges under a change."""
        edges, changes = self._edges, ~(self.backlog & keep_backlog)
        work, delays, syncs = (self._of_kind[k] for k in (Edge.WORK, Edge.DISPATCH, Edge.SYNC))
        weights = edges.length.astype(float)
        weights[work] *= np.where(changes, self._work_factors(change, balance), 1)[edges.row[work]]
        for remedy in self._remedies(change):
            spared = delays[(remedy.unlaunched & changes)[edges.row[delays]]]
            weights[spared] = np.minimum(weights[spared], 0)
        on_host = np.r_[self._of_kind[Edge.HOST], self._of_kind[Edge.GAP]]
        since = edges.since[on_host]
        stretches = self._stretches(change, balance)
        weights[on_host] = _stretched(stretches, since, since + edges.length[on_host])
        if balance is not None:  # a late opening is straggling too: all first steps begin together
            first = self._steps.table.row(0, named=True)
            weights[self._of_kind[Edge.OPENING]] = first["opens"] - first["start"]
        if "sync" in change.remove:
            weights[syncs] = -np.inf
        if "allocator" in change.remove:  # freeing memory waits for the device
            weights[syncs[self.host_time["allocator"].holds(edges.since[syncs])]] = -np.inf
        return weights

    def pass_factor(self, change: Change) -> float:
        """What the change does to the time of the rank's forward and backward passes."""
        passes, work = Intervals.of_rows(self._trace.passes), self.model.work
        if self._has_device:
            is_inside = passes.holds(work.start) & of_kind(work.table, "compute")
            before = (work.end - work.start) * is_inside
            after = before * self._work_factors(change, None)
        else:
            own = passes - self._trace.blocked
            before = own.ends - own.starts
            after = _stretched(self._stretches(change, None), own.starts, own.ends)
        return float(after.sum() / before.sum()) if before.sum() else 1.0

    def matches(self, scale: Scale) -> bool:
        return bool(self._scaled_work(scale).any() or self._scaled_host_time(scale).total)

    def _work_factors(self, change: Change, balance: list[Factors] | None) -> Floats:
        work = self.model.work
        removed = {"copy", "communication"} & {*change.remove}
        factors = np.where(of_kind(work.table, *removed), 0.0, 1.0)
        if "sync" in change.remove:  # a loop of reads becomes one
            factors[self.host_time["sync"].holds(work.issued)] = 0
        for remedy in self._remedies(change):
            factors *= remedy.factors
        for scale in change.scale:
            factors[self._scaled_work(scale)] *= scale.factor
        if balance is not None and self._has_device:
            factors *= self._piece_factors(balance)
        return factors

    def _stretches(self, change: Change, balance: list[Factors] | None) -> list[_Stretch]:
        stretches: list[_Stretch] = [(self._trace.breakdown.paused, 0.0)]
        stretches += [(self.host_time[c], 0.0) for c in change.remove if c in self.host_time]
        stretches += [(self._scaled_host_time(scale), scale.factor) for scale in change.scale]
        stretches += [each for remedy in self._remedies(change) for each in remedy.stretches]
        if balance is not None:
            opens, closes = ints(self._steps.table, "opens"), ints(self._steps.table, "closes")
            for step, factors in enumerate(balance):
                window = Intervals.of([opens[step]], [closes[step]])
                causes = (cause for cause in _HOST_CAUSES if (cause, "") in factors)
                stretches += [(self.host_time[c] & window, factors[c, ""]) for c in causes]
            if not self._has_device:
                spans = Intervals(ints(self._pieces, "start"), ints(self._pieces, "end"))
                stretches.append((spans, self._piece_factors(balance)))
        return stretches

    def _scaled_work(self, scale: Scale) -> Mask:
        trace, work = self._trace, self.model.work
        if not self._has_device:
            return np.zeros(len(work.row), bool)
        device, by_name = trace.device, named(trace.device, scale.pattern)
        if scale.kind == "kernel":
            chosen = by_name & ~in_categories(device, *TRANSFERS)
        elif scale.kind == "region":
            chosen = self._trace.attribution.device.inside(scale.pattern)
        else:
            chosen = np.append(self._in_operator(scale), False)[ints(device, "launch")]
            chosen |= by_name & ~in_categories(device, *RUNTIME_WORK)
            chosen |= per_name(
                device["framework_name"], lambda n: bool(scale.pattern.search(n)), bool
            )
        return chosen[work.row]

    def _scaled_host_time(self, scale: Scale) -> Intervals:
        """With no device, the training thread's operators are the work that is scaled."""
        if self._has_device or scale.kind == "kernel":
            return Intervals.of()
        host = self._trace.host
        if scale.kind == "operator":
            chosen = self._in_operator(scale)
        else:
            chosen = self._trace.attribution.host.inside(scale.pattern)
        return Intervals.of_rows(host, chosen & (ints(host, "thread") == self._steps.thread))

    def _in_operator(self, scale: Scale) -> Mask:
        host = self._trace.host
        chosen = of_kind(host, "operator") & named(host, scale.pattern)
        return innermost(ints(host, "parent"), chosen) >= 0


def _stretched(stretches: list[_Stretch], starts: Ints, ends: Ints) -> Floats:
    """The length of each span of recorded time once the factors apply."""
    if not len(starts):
        return np.empty(0)
    first, last = starts.min(), ends.max()
    cuts = np.concatenate([[first, last], *(np.r_[t.starts, t.ends] for t, _ in stretches)])
    cuts = distinct(cuts[(cuts >= first) & (cuts <= last) & (np.abs(cuts) < NEVER)])
    factors = np.ones(len(cuts) - 1)
    for time, factor in stretches:
        held = time.holds(cuts[:-1])
        span = np.searchsorted(time.starts, cuts[:-1][held], side="right") - 1
        factors[held] *= np.broadcast_to(factor, time.starts.shape)[span]
    elapsed = np.r_[0.0, np.cumsum(np.diff(cuts) * factors)]
    return np.asarray(np.interp(ends, cuts, elapsed) - np.interp(starts, cuts, elapsed))
