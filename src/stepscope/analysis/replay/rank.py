"""One rank's part of the graph: its host threads as chains of moments, and its work."""

import re
from collections import defaultdict

import numpy as np

from stepscope.analysis.graph import ORIGIN, Edge, Graph, NotReplayableError
from stepscope.analysis.replay.waits import find_waits
from stepscope.analysis.replay.work import (
    device_work,
    host_collectives,
    stream_order,
    waits_between_streams,
)
from stepscope.trace import vocabulary
from stepscope.trace.columns import ints, named, of_kind
from stepscope.trace.intervals import NEVER, Intervals, Ints, distinct, places_of
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import Trace

_LAUNCHES_OF_A_PASS = 3
_NO_TIME = Intervals.of()

# The most that the device may take to start work that is ready. A longer delay was a wait for
# something that the trace does not show, and is left to appear as the replay's error.
LONGEST_DISPATCH_NS = 100_000
_LAUNCH = re.compile(rf"{vocabulary.KERNEL_LAUNCH.pattern}|^(cuda|hip|cu)Memcpy")


class Threads:
    """Collects each thread's moments and waits; `build` then turns them into nodes and edges."""

    def __init__(self, trace: Trace, main: int, opens: int) -> None:
        host, self._main, self._opens = trace.host, main, opens
        self._threads, self._starts, self._ends = (
            ints(host, c) for c in ("thread", "start", "end")
        )
        self._is_backward = named(host, vocabulary.BACKWARD_NODE)
        self._is_backward |= host["backward"].fill_null(False).to_numpy()
        self._moments: defaultdict[int, list[Ints]] = defaultdict(list)
        self._waits: defaultdict[int, Intervals] = defaultdict(lambda: _NO_TIME)
        self._times: dict[int, Ints] = {}
        self._nodes: dict[int, Ints] = {}
        self.add(np.array([main]), np.array([opens]))

    def add(self, threads: Ints, times: Ints) -> None:
        for thread, own in places_of(threads):
            self._moments[thread].append(times[own])

    def add_waits(self, threads: Ints, begins: Ints, untils: Ints) -> None:
        """Time in which the thread does nothing of its own. Other edges decide when it ends."""
        self.add(np.r_[threads, threads], np.r_[begins, untils])
        for thread, own in places_of(threads):
            self._waits[thread] |= Intervals.of(begins[own], untils[own])

    def waiting(self) -> Intervals:
        """When the training thread waited for work, not for another thread."""
        return self._waits[self._main]

    def node(self, threads: Ints | int, times: Ints) -> Ints:
        threads = np.broadcast_to(threads, times.shape)
        nodes = np.empty(len(times), np.int64)
        for thread, own in places_of(threads):
            nodes[own] = self._at(thread, times[own])
        return nodes

    def build(self, graph: Graph, rank: int) -> None:
        main_ticks = self._ticks(self._main)
        helpers = [thread for thread in self._moments if thread != self._main]
        bursts = {thread: self._bursts(thread, main_ticks) for thread in helpers}
        idle, joined = dict(self._waits), [self._waits[self._main]]
        for thread, (handed, first, last, awaited) in bursts.items():
            self._moments[thread] += [first, last]
            self._moments[self._main] += [handed, last[awaited]]
            idle[thread] = self._waits[thread] | Intervals.of(last[:-1], first[1:])
            joined.append(Intervals.of(handed[awaited], last[awaited]))
        idle[self._main] = Intervals.union(joined)
        for thread, moments in self._moments.items():
            times = self._times[thread] = distinct(np.concatenate(moments))
            nodes = self._nodes[thread] = graph.nodes(len(times))
            working = ~idle[thread].holds(times[:-1])
            lengths = np.diff(times) * working
            graph.connect(rank, Edge.HOST, nodes[:-1], nodes[1:], lengths, times[:-1], thread)
        for thread, (handed, first, last, awaited) in bursts.items():
            start, finish = self._at(thread, first), self._at(thread, last[awaited])
            source = self._at(self._main, handed)
            graph.connect(rank, Edge.HOST, source, start, first - handed, handed, self._main)
            graph.connect(rank, Edge.FIXED, finish, self._at(self._main, last[awaited]))

    def _at(self, thread: int, times: Ints) -> Ints:
        return self._nodes[thread][self._times[thread].searchsorted(times)]

    def _rows(self, thread: int) -> slice:
        return slice(*np.searchsorted(self._threads, [thread, thread + 1]))

    def _ticks(self, thread: int) -> Ints:
        """Every time at which the thread is seen to do something."""
        own = self._rows(thread)
        ticks = np.concatenate([self._starts[own], self._ends[own], *self._moments[thread]])
        return distinct(ticks[ticks >= self._opens])

    def _bursts(self, thread: int, main_ticks: Ints) -> tuple[Ints, Ints, Ints, np.ndarray]:
        """A helper's work within each silence of the training thread.

        Gives when that fell silent, the burst's first and last time, and whether the training
        thread was waiting for it, as it does for a backward pass.
        """
        ticks = self._ticks(thread)
        moments = np.sort(np.concatenate(self._moments[thread]))
        silence = np.searchsorted(main_ticks, moments, side="right") - 1
        silences, counts = np.unique(silence, return_counts=True)
        handed = main_ticks[silences]
        resumed = np.append(main_ticks, max(ticks[-1], main_ticks[-1]) + 1)[silences + 1]
        # Its last tick may coincide with the training thread's waking, unless that is a launch.
        last = ticks[np.searchsorted(ticks, resumed, side="right") - 1]
        last = np.where(
            (last == resumed) & (moments[moments.searchsorted(last) % len(moments)] == last),
            ticks[np.searchsorted(ticks, resumed) - 1],
            last,
        )
        # A tick that ends one burst as the training thread wakes cannot also begin the next.
        first = ticks[
            np.searchsorted(ticks, np.maximum(handed, np.append(handed[:1], last[:-1] + 1)))
        ]
        runs_backward = bool(self._is_backward[self._rows(thread)].any())
        awaited = (runs_backward | (counts >= _LAUNCHES_OF_A_PASS)) & (last > handed)
        return handed, first, last, awaited & ~self._waits[self._main].holds(handed)


class RankModel:
    """Adds a rank to the graph. Its first step opens `offset_ns` after the earliest rank's."""

    boundaries: Ints  # the nodes at which the first step begins and each step ends
    host_bounds: Ints  # those at which the host enters the first step and leaves the last
    waiting = _NO_TIME  # when the training thread was recorded waiting for work
    unexplained_ns: int  # in which the device was idle though work was ready

    def __init__(self, graph: Graph, rank: int, trace: RankTrace, offset_ns: int) -> None:
        self._graph, self.rank, self.trace, steps = graph, rank, trace, trace.steps
        if trace.device_lost or steps.markers_only:
            raise NotReplayableError("the trace has lost its steps' work")
        has_device = len(trace.device) > 0
        is_work = of_kind(trace.host, "operator") | named(trace.host, vocabulary.HOST_COLLECTIVE)
        if not has_device and not is_work.any():
            raise NotReplayableError("the trace has neither device work nor operators")
        launches = named(trace.host, _LAUNCH) & of_kind(trace.host, "api")
        # Some traces do not show what the host waits for.
        self.follows_host = steps.on_host_clock and (bool(launches.any()) or not has_device)
        first, last = ("opens", "closes") if self.follows_host else ("start", "end")
        marks = np.r_[ints(steps.table, first)[:1], ints(steps.table, last)]
        self._opens, closes = int(marks[0]), int(marks[-1]) + (steps.marker is None)
        if has_device:
            self.work = device_work(trace, self._opens, closes, self.follows_host)
        else:
            self.work = host_collectives(trace, self._opens, closes)
        self._opening, self._order = graph.nodes(1), stream_order(self.work)
        self.starts, self.ends = graph.nodes(len(self.work.row)), graph.nodes(len(self.work.row))
        graph.connect(rank, Edge.OPENING, ORIGIN, self._opening, offset_ns)
        if self.follows_host:
            self._add_host(marks, closes)
        else:
            self._add_gaps(marks)

    def _add_host(self, marks: Ints, closes: int) -> None:
        graph, rank, work = self._graph, self.rank, self.work
        trace, steps = self.trace, self.trace.steps
        main, host_marks = steps.thread or 0, marks.copy()
        if steps.marker is None:  # a capture that ends with device work ends when that does
            host_marks[-1] = ints(trace.host, "end").max()
        threads = Threads(trace, main, self._opens)
        launched = np.flatnonzero(work.submitted > -NEVER)
        threads.add(np.full(len(marks), main), host_marks)
        threads.add(work.thread[launched], work.submitted[launched])
        all_waits = find_waits(self.trace, work, self._opens, closes)
        for waits in all_waits:
            threads.add_waits(waits.thread, waits.begin, waits.until)
        threads.build(graph, rank)
        self.waiting = threads.waiting()
        graph.connect(rank, Edge.FIXED, self._opening, threads.node(main, marks[:1]))
        for waits in all_waits:
            # A blocked thread wakes as the work ends; a pageable copy's call, shortly before.
            lag = waits.until - work.end[waits.awaited]
            lag = np.where(waits.until > waits.begin, lag, np.minimum(lag, 0))
            resumes = threads.node(waits.thread, waits.until)
            lag = np.minimum(lag, LONGEST_DISPATCH_NS * (waits.kind == Edge.FIXED))
            graph.connect(rank, waits.kind, self.ends[waits.awaited], resumes, lag, waits.begin)
        submissions = threads.node(work.thread[launched], work.submitted[launched])
        self._start_work(launched, submissions)
        self.boundaries = graph.nodes(len(marks))
        self.host_bounds = threads.node(main, host_marks[[0, -1]])
        graph.connect(rank, Edge.FIXED, threads.node(main, host_marks), self.boundaries)
        if len(trace.device):
            self._catch_up(np.r_[marks[:-1], closes], from_first=steps.marker is not None)

    def _add_gaps(self, marks: Ints) -> None:
        """With no host to follow, each idle gap stays as long as it was."""
        graph, rank, work = self._graph, self.rank, self.work
        self.boundaries = boundaries = graph.nodes(len(marks))
        self.host_bounds, none = boundaries[[0, -1]], np.empty(0, np.int64)
        self._start_work(none, none)
        graph.connect(rank, Edge.FIXED, self._opening, boundaries[:1])
        graph.connect(rank, Edge.FIXED, boundaries[:-1], boundaries[1:])
        by_end = np.argsort(work.end, kind="stable")
        done = np.searchsorted(work.end[by_end], marks[1:], side="right")
        sources = np.r_[self._opening, self.ends[by_end]][done]
        since = np.r_[self._opens, work.end[by_end]][done]
        graph.connect(rank, Edge.GAP, sources, boundaries[1:], marks[1:] - since, since)

    def _start_work(self, launched: Ints, submissions: Ints) -> None:
        """Adds an edge for each thing that a piece of work needs before it can start."""
        graph, rank, work = self._graph, self.rank, self.work
        (after, previous), (during, beside) = self._order
        # Work under way at the opening keeps its start: that is the device's backlog.
        ready = np.minimum(work.start, self._opens)
        alone = np.flatnonzero(work.submitted == -NEVER)
        graph.connect(
            rank, Edge.FIXED, self._opening, self.starts[alone], ready[alone] - self._opens
        )
        ready[launched] = work.submitted[launched]
        ready[after] = np.maximum(ready[after], work.end[previous])
        ready[during] = work.start[during]
        lead = work.start[during] - work.start[beside]
        graph.connect(rank, Edge.WORK, self.starts[beside], self.starts[during], lead, row=beside)
        waiting, awaited = waits_between_streams(self.trace, work, ready)
        np.maximum.at(ready, waiting, work.end[awaited])
        unprompted = np.flatnonzero((ready == self._opens) & (work.submitted == -NEVER))
        needs = [
            (launched, submissions, work.submitted[launched]),
            (after, self.ends[previous], work.end[previous]),
            (waiting, self.ends[awaited], work.end[awaited]),
            (unprompted, self._opening, np.full(len(unprompted), self._opens)),
        ]
        keep_gaps = not self.follows_host
        longest = NEVER if keep_gaps else _longest_dispatch((work.start - ready)[launched])
        late = Intervals.of(np.minimum(ready + longest, work.start), work.start)
        self.unexplained_ns = (late - Intervals.of_rows(self.trace.device)).total
        for indices, sources, met in needs:
            delay, decided = work.start[indices] - met, met >= ready[indices]
            # Work whose launch was lost may have waited for that, so its delay is no latency.
            decided &= (
                keep_gaps | (work.submitted > -NEVER)[indices] | (work.issued == -NEVER)[indices]
            )
            usual = 0 if keep_gaps or not decided.any() else int(np.median(delay[decided]))
            latency = np.minimum(delay, np.where(decided, longest, min(usual, longest)))
            kind = Edge.GAP if keep_gaps else Edge.DISPATCH
            graph.connect(rank, kind, sources, self.starts[indices], latency, met, indices)

    def _catch_up(self, marks: Ints, from_first: bool) -> None:
        """A step begins once the device has finished all that was launched before it."""
        work, boundaries = self.work, self.boundaries
        next_mark = np.searchsorted(marks, work.issued, side="right")
        next_mark = np.maximum(next_mark, 0 if from_first else 1)
        counts = (work.call >= 0) | (work.issued == -NEVER) | (not from_first)
        counts &= next_mark < len(marks)
        after, previous = self._order[0]  # work that other work of its step follows needs no edge
        counts[previous[counts[after] & (next_mark[after] == next_mark[previous])]] = False
        due = np.flatnonzero(counts)
        self._graph.connect(self.rank, Edge.FIXED, self.ends[due], boundaries[next_mark[due]])
        self._graph.connect(self.rank, Edge.FIXED, boundaries[:-1], boundaries[1:])


def _longest_dispatch(delays: Ints) -> int:
    """Some systems are steadily slower to start work, as under a hypervisor."""
    usual = int(np.median(delays)) if len(delays) >= 3 else 0
    return int(np.clip(2 * usual, LONGEST_DISPATCH_NS, 10 * LONGEST_DISPATCH_NS))
