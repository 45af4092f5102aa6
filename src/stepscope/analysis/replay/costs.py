"""How long a rank's host time and work take under a change."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from stepscope.analysis.attribution import Attribution, attribute
from stepscope.analysis.breakdown import input_rows, split_time
from stepscope.analysis.replay.changes import Change, Scale
from stepscope.analysis.replay.graph import Edge, Edges, Floats
from stepscope.analysis.replay.rank import RankModel
from stepscope.trace import vocabulary
from stepscope.trace.columns import in_categories, ints, named, of_kind, per_name
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask
from stepscope.trace.nesting import innermost
from stepscope.trace.schema import RUNTIME_WORK, TRANSFERS

OWN_CAUSES = ("input", "gc", "compute", "host")
_Stretch = tuple[Intervals, float]  # recorded host time, and the factor on it
_NOTABLE_SHARE = 0.03  # of a step: less than this over the typical rank is no straggling


class Costs:
    def __init__(self, model: RankModel) -> None:
        self.model = model
        self._trace, self._steps = model.excerpt.trace, model.excerpt.steps
        self._has_device = len(self._trace.device) > 0
        self._timeline = split_time(self._trace, self._steps)

    @property
    def measured_ns(self) -> Ints:
        starts, ends = ints(self._steps.table, "start"), ints(self._steps.table, "end")
        return ends - starts - self._timeline.paused.time_within(starts, ends)

    @cached_property
    def host_time(self) -> dict[str, Intervals]:
        """The training thread's recorded time by what it was doing; disjoint."""
        host, parts = self._trace.host, self._timeline.parts
        assert parts is not None
        loading = Intervals.of_rows(host, input_rows(self._trace, self._steps))
        collecting = Intervals.of_rows(host, named(host, vocabulary.GC)) - loading
        time = {"input": loading, "gc": collecting}
        if self._has_device:
            return {**time, "host": ~(loading | collecting)}
        time |= {"compute": parts["compute"], "communication": parts["communication"]}
        return {**time, "host": parts["host"] - collecting}

    @cached_property
    def own_time(self) -> Floats:
        """For each of OWN_CAUSES and each step: the rank's own time, without waiting."""
        opens, closes = ints(self._steps.table, "opens"), ints(self._steps.table, "closes")
        rows: list[ArrayLike] = []
        for cause in OWN_CAUSES:
            if cause in self.host_time:
                rows.append((self.host_time[cause] - self.model.waiting).time_within(opens, closes))
            else:
                work = self.model.work
                durations = (work.end - work.start) * of_kind(work.table, "compute")
                rows.append([durations[self._step_of_work == s].sum() for s in range(len(opens))])
        return np.array(rows, float)

    @cached_property
    def _step_of_work(self) -> Ints:
        return (
            np.searchsorted(ints(self._steps.table, "opens"), self.model.work.issued, "right") - 1
        )

    def weights(self, edges: Edges, own: Mask, change: Change, evening: Floats | None) -> Floats:
        """The weights of the rank's `own` edges. `evening` has factors shaped like `own_time`."""
        kind, length, since = edges.kind[own], edges.length[own], edges.since[own]
        weights = length.astype(float)
        is_work, is_gap = kind == Edge.WORK, kind == Edge.GAP
        weights[is_work] *= self._work_factors(change, evening)[edges.row[own][is_work]]
        on_host = (kind == Edge.HOST) | is_gap
        stretches = self._stretches(change, evening)
        weights[on_host] = _stretched(stretches, since[on_host], since[on_host] + length[on_host])
        if evening is not None:  # a late opening is straggling too: all first steps begin together
            first = self._steps.table.row(0, named=True)
            weights[kind == Edge.OPENING] = first["opens"] - first["start"]
        if "sync" in change.remove:
            weights[kind == Edge.SYNC] = -np.inf
        return weights

    def matches(self, scale: Scale) -> bool:
        return bool(self._scaled_work(scale).any() or self._scaled_host_time(scale).total)

    def _work_factors(self, change: Change, evening: Floats | None) -> Floats:
        work = self.model.work
        factors = np.where(
            of_kind(work.table, *{"copy", "communication"} & {*change.remove}), 0.0, 1.0
        )
        for scale in change.scale:
            factors[self._scaled_work(scale)] *= scale.factor
        if evening is not None:
            by_step = np.append(evening[OWN_CAUSES.index("compute")], 1.0)[self._step_of_work]
            factors *= np.where(of_kind(work.table, "compute"), by_step, 1.0)
        return factors

    def _stretches(self, change: Change, evening: Floats | None) -> list[_Stretch]:
        stretches = [(self._timeline.paused, 0.0)]
        stretches += [
            (time, 0.0) for cause, time in self.host_time.items() if cause in change.remove
        ]
        stretches += [(self._scaled_host_time(scale), scale.factor) for scale in change.scale]
        if evening is not None:
            opens, closes = ints(self._steps.table, "opens"), ints(self._steps.table, "closes")
            for cause, step in zip(*np.nonzero(evening < 1), strict=True):
                if time := self.host_time.get(OWN_CAUSES[cause]):
                    window = Intervals.of([opens[step]], [closes[step]])
                    stretches.append((time & window, evening[cause, step]))
        return stretches

    def _scaled_work(self, scale: Scale) -> Mask:
        trace, work = self._trace, self.model.work
        if not self._has_device:
            return np.zeros(len(work.row), bool)
        device, by_name = trace.device, named(trace.device, scale.pattern)
        if scale.kind == "kernel":
            chosen = by_name & ~in_categories(device, *TRANSFERS)
        elif scale.kind == "region":
            chosen = self._attribution.device.inside(scale.pattern)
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
            chosen = self._attribution.host.inside(scale.pattern)
        return Intervals.of_rows(host, chosen & (ints(host, "thread") == self._steps.thread))

    def _in_operator(self, scale: Scale) -> Mask:
        host = self._trace.host
        chosen = of_kind(host, "operator") & named(host, scale.pattern)
        return innermost(ints(host, "parent"), chosen) >= 0

    @cached_property
    def _attribution(self) -> Attribution:
        return attribute(self._trace, self._steps)


def evening_factors(ranks: Sequence[Costs]) -> list[Floats]:
    """Factors that bring each rank's own time in each step down to the typical rank's."""
    numbers = [rank.model.excerpt.steps.table["step"].to_list() for rank in ranks]
    factors = [np.ones_like(rank.own_time) for rank in ranks]
    for number in set().union(*numbers):
        present = [(r, own.index(number)) for r, own in enumerate(numbers) if number in own]
        times = np.array([ranks[r].own_time[:, step] for r, step in present])
        # The typical rank is one rank: the least of each cause would be quicker than any.
        typical = times[np.argsort(times.sum(axis=1), kind="stable")[(len(times) - 1) // 2]]
        for (r, step), own in zip(present, times, strict=True):
            notable = own - typical > _NOTABLE_SHARE * ranks[r].measured_ns[step]
            factors[r][notable, step] = typical[notable] / own[notable]
    return factors


def _stretched(stretches: list[_Stretch], starts: Ints, ends: Ints) -> Floats:
    """The length of each span of recorded time once the factors apply."""
    if not len(starts):
        return np.empty(0)
    first, last = starts.min(), ends.max()
    cuts = np.concatenate(
        [[first, last], *(np.r_[time.starts, time.ends] for time, _ in stretches)]
    )
    cuts = np.unique(cuts[(cuts >= first) & (cuts <= last) & (np.abs(cuts) < NEVER)])
    factors = np.ones(len(cuts) - 1)
    for time, factor in stretches:
        factors[time.holds(cuts[:-1])] *= factor
    elapsed = np.r_[0.0, np.cumsum(np.diff(cuts) * factors)]
    return np.asarray(np.interp(ends, cuts, elapsed) - np.interp(starts, cuts, elapsed))
