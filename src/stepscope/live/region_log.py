"""Which region made which autograd node.

Autograd numbers its nodes with a counter per thread. A region notes that counter as it opens and
closes, so it needs no outputs, and side outputs and in-place operators are covered too.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from threading import get_ident

from torch.autograd.graph import Node

from stepscope.live import torch_private_capture

RegionPath = tuple[str, ...]

# (thread, first number, number after the last, name) of the latest regions, as they closed
spans: deque[tuple[int, int, int, str]] = deque(maxlen=1 << 16)


def walk(roots: Iterable[Node]) -> dict[Node, list[Node]]:
    """Every node that `roots` lead to, with the nodes that made its inputs."""
    inputs: dict[Node, list[Node]] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node not in inputs:
            inputs[node] = [source for source, _ in node.next_functions if source is not None]
            waiting += inputs[node]
    return inputs


def regions_of(nodes: Mapping[Node, object]) -> dict[Node, RegionPath]:
    """The regions, outermost first, in which this thread made each node that has any."""
    numbered = [(torch_private_capture.sequence_number(node), node) for node in nodes]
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


def _spans_since(number: int) -> list[tuple[int, int, str]]:
    """This thread's spans that end after `number`, in the order in which they closed."""
    this_thread = get_ident()
    found: list[tuple[int, int, str]] = []
    for thread, first, stop, name in reversed(spans.copy()):  # other threads may append
        if thread == this_thread:
            if stop <= number or (found and stop > found[-1][1]):  # or a dead thread's, same id
                break
            found.append((first, stop, name))
    return found[::-1]
