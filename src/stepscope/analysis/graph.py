"""A graph of moments. Each comes as soon as all its edges allow: max(source + weight)."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stepscope.trace.intervals import Ints

Floats = NDArray[np.float64]
ORIGIN = 0  # the node at time 0
_ORIGIN_SLOT, _NEVER_SLOT = 0, 1
_ROUNDING_NS = 0.25


class NotReplayableError(Exception):
    """The message says what the trace lacks."""


class Edge(IntEnum):
    FIXED = 0  # a latency, or mere order
    HOST = 1  # the host's own work, recorded from `since` to `since + length`
    WORK = 2  # `length` of the work in `row`
    SYNC = 3  # a blocking call's wait for the device
    GAP = 4  # device idle time that the host's side of the trace does not explain
    OPENING = 5  # when a rank's first step opens
    DISPATCH = 6  # the device's delay in starting the work in `row`


@dataclass(frozen=True)
class Edges:
    rank: Ints
    kind: Ints
    source: Ints
    target: Ints
    length: Ints
    since: Ints
    row: Ints

    def at(self, places: Ints) -> "Edges":
        return Edges(*(column[places] for column in vars(self).values()))


class Graph:
    def __init__(self) -> None:
        self._size = 1
        self._batches: list[Ints] = []

    def nodes(self, count: int) -> Ints:
        self._size += count
        return np.arange(self._size - count, self._size)

    def connect(
        self,
        rank: int,
        kind: Edge,
        source: ArrayLike,
        target: ArrayLike,
        length: ArrayLike = 0,
        since: ArrayLike = 0,
        row: ArrayLike = -1,
    ) -> None:
        columns = (rank, int(kind), source, target, length, since, row)
        batch = np.empty((len(columns), np.broadcast(*columns).size), np.int64)
        for index, column in enumerate(columns):
            batch[index] = column
        self._batches.append(batch)

    def finish(self) -> "SortedGraph":
        columns = np.concatenate(self._batches, axis=1)
        self._batches.clear()  # those who built the graph may outlast it
        order = _topological_order(self._size, columns[2], columns[3])
        return SortedGraph(self._size, Edges(*(column[order] for column in columns)))


class SortedGraph:
    """The finished graph. Its edges are in an order in which one sweep settles every node.

    A node with one edge follows an earlier one at a distance, which NumPy can add up. The sweep,
    in Python, is left with the joins, and takes their edges two at a time.
    """

    def __init__(self, size: int, edges: Edges) -> None:
        self.edges = edges
        counts = np.bincount(edges.target, minlength=size)
        self._single = np.flatnonzero(counts[edges.target] == 1)
        anchors = np.arange(size)
        anchors[edges.target[self._single]] = edges.source[self._single]
        self._hops, nodes = [], np.flatnonzero(counts == 1)
        while len(nodes := nodes[counts[anchors[nodes]] == 1]):
            self._hops.append((nodes, anchors[nodes]))
            anchors[nodes] = anchors[anchors[nodes]]
        # Each edge of a join but its first fills a slot: with the later of it and those before.
        self._joining = np.flatnonzero(counts[edges.target] > 1)
        targets = edges.target[self._joining]
        is_first = np.diff(targets, prepend=-1) != 0
        self._later = np.flatnonzero(~is_first)
        self._is_second = is_first[self._later - 1]
        filled, slots = np.arange(len(self._later)) + 2, np.full(size, _NEVER_SLOT)
        slots[ORIGIN] = _ORIGIN_SLOT
        np.maximum.at(slots, targets[self._later], filled)
        self._slots = slots[anchors]
        sources = self._slots[edges.source[self._joining]]
        before = np.where(self._is_second, sources[self._later - 1], filled - 1)
        self._pairs: tuple[list[int], list[int]] = before.tolist(), sources[self._later].tolist()

    def solve(self, weights: Floats) -> Floats:
        distances = np.zeros(len(self._slots))
        distances[self.edges.target[self._single]] = weights[self._single]
        for nodes, anchors in self._hops:
            distances[nodes] += distances[anchors]
        lengths = distances[self.edges.source[self._joining]] + weights[self._joining]
        before = np.where(self._is_second, lengths[self._later - 1], 0)
        times = [0.0, -np.inf]
        for a, b, from_a, from_b in zip(
            *self._pairs, before.data, lengths[self._later].data, strict=True
        ):
            by_a, by_b = times[a] + from_a, times[b] + from_b
            times.append(by_a if by_a > by_b else by_b)
        return np.asarray(np.fromiter(times, np.float64, len(times))[self._slots] + distances)

    def critical_edges(self, weights: Floats, times: Floats, node: int) -> Ints:
        """The chain of edges that decides when `node` comes, earliest first."""
        edges = self.edges
        reached = times[edges.source] + weights
        deciding = np.flatnonzero(reached > times[edges.target] - _ROUNDING_NS)
        deciding = deciding[np.argsort(weights[deciding] > 0, kind="stable")]  # prefer real work
        decided_by = np.full(len(times), -1)
        decided_by[edges.target[deciding]] = deciding
        chain, sources = [], edges.source.tolist()
        while (edge := int(decided_by[node])) >= 0:
            chain.append(edge)
            node = sources[edge]
        return np.array(chain[::-1], np.int64)


def _topological_order(size: int, sources: Ints, targets: Ints) -> Ints:
    by_source = np.argsort(sources, kind="stable")
    bounds = np.searchsorted(sources[by_source], np.arange(size + 1)).tolist()
    followers = targets[by_source].tolist()
    unmet = np.bincount(targets, minlength=size)
    ready, waiting = np.flatnonzero(unmet == 0).tolist(), unmet.tolist()
    for node in ready:  # grows as it goes
        for follower in followers[bounds[node] : bounds[node + 1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)
    if len(ready) < size:
        raise NotReplayableError("the recorded order of its events contradicts itself")
    position = np.empty(size, np.int64)
    position[ready] = np.arange(size)
    return np.lexsort((position[sources], position[targets]))
