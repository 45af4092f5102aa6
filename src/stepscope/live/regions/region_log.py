"""Which region made which autograd node.

Autograd numbers its nodes with a counter per thread. A region notes that counter as it opens and
closes, so it needs no outputs, and side outputs and in-place operators are covered too.
"""

import functools
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, Node

from stepscope.common import markers
from stepscope.live import nsys_ranges
from stepscope.live.nsys_ranges import nvtx
from stepscope.live.torch_private import autograd, compiler

RegionPath = tuple[str, ...]
_SAFE_DEPTH = 2000


class _Log(threading.local):
    def __init__(self) -> None:
        # (the counter, a region's name, whether it opens), for the latest regions of this thread
        self.events: deque[tuple[int, str, bool]] = deque(maxlen=1 << 16)


log = _Log()


def walk(roots: Iterable[Node]) -> dict[Node, list[Node]]:
    """Every node that `roots` lead to, with the nodes that made its inputs."""
    inputs: dict[Node, list[Node]] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node not in inputs:
            inputs[node] = [source for source, _ in node.next_functions if source is not None]
            waiting += inputs[node]
    if len(inputs) > _SAFE_DEPTH:
        # torch 2.13 frees nodes that Python has seen by recursion, which overflows the stack.
        # Held in lists as well, they are freed by Python, which defers what lies too deep.
        for node, sources in inputs.items():
            node.metadata["stepscope"] = sources  # type: ignore[index]
    return inputs


def regions_of(nodes: Mapping[Node, object]) -> dict[Node, RegionPath]:
    """The regions, outermost first, in which this thread made each node that has any."""
    numbered = [(autograd.sequence_number(node), node) for node in nodes]
    numbered.sort(key=lambda pair: pair[0], reverse=True)
    if not numbered:
        return {}
    # Going back in time, a region is met before those inside it.
    unmet = _spans_since(numbered[-1][0])
    around: list[tuple[int, RegionPath]] = []
    paths = {}
    for number, node in numbered:
        while unmet and unmet[-1][1] > number:
            first, stop, name = unmet.pop()
            while around and around[-1][0] >= stop:
                around.pop()
            around.append((first, (*(around[-1][1] if around else ()), name)))
        while around and around[-1][0] > number:
            around.pop()
        if around:
            paths[node] = around[-1][1]
    return paths


def _spans_since(oldest: int) -> list[tuple[int, int, str]]:
    """(first number, number after the last, name) of this thread's regions, as they closed."""
    firsts: dict[int, int] = {}
    closings: list[tuple[int, str]] = []
    unpaired: defaultdict[str, list[int]] = defaultdict(list)
    still_open = []
    for number, name, opens in reversed(log.events):
        if number < oldest:
            break
        if not opens:
            unpaired[name].append(len(closings))
            closings.append((number, name))
        elif unpaired[name]:
            firsts[unpaired[name].pop()] = number
        else:
            still_open.append((number, sys.maxsize, name))
    closed = [(firsts.get(i, oldest), stop, name) for i, (stop, name) in enumerate(closings)]
    return closed[::-1] + still_open


@functools.cache
def name_backward_nodes() -> None:
    """Under nsys, puts each backward node into NVTX ranges named after the regions that made it.

    A `with` block never sees its outputs, so its nodes are found when backward starts.
    """
    autograd.wrap_backward(_run_with_ranges)


class _NodeRanges:
    """Start/end ranges, not push/pop: when a node raises, it is another thread that ends them."""

    def __init__(self, path: RegionPath) -> None:
        self._path = path
        self._handles: list[object] = []

    def open(self, *_: object) -> None:
        self._handles = [nvtx().start_range(name + markers.BACKWARD) for name in self._path]

    def close(self, *_: object) -> None:
        while self._handles:
            nvtx().end_range(self._handles.pop())


def _run_with_ranges(
    run: Callable[..., object], roots: Iterable[object], *args: Any, **kwargs: Any
) -> object:
    if not nsys_ranges.recording or compiler.compiles_backward():
        return run(roots, *args, **kwargs)
    hooked = []
    for node, path in regions_of(walk(_nodes(roots))).items():
        ranges = _NodeRanges(path)
        hooked.append(
            (ranges, node.register_prehook(ranges.open), node.register_hook(ranges.close))
        )
    # It tells readers that a region which opens meanwhile is recompute.
    whole_pass = nvtx().start_range(markers.BACKWARD_PASS)
    try:
        return run(roots, *args, **kwargs)
    finally:
        for ranges, before, after in hooked:
            ranges.close()
            before.remove()
            after.remove()
        nvtx().end_range(whole_pass)


def _nodes(roots: Iterable[object]) -> Iterable[Node]:
    for root in roots:
        if isinstance(root, GradientEdge):
            yield root.node
        elif isinstance(root, torch.Tensor) and root.grad_fn is not None:
            yield root.grad_fn


for _function in (_run_with_ranges, _NodeRanges.open, _NodeRanges.close):
    compiler.run_uncompiled(_function, with_callees=True)
