"""Folds a graph's groups into single boxes until what is left can be read."""

import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from stepscope.live.graph.nodes import GraphNode

_FEWEST_REPEATS = 4
_FEWEST_RUNS = 8


@dataclass(eq=False)
class Stay:
    """One stay in a region or module. Its items are nodes, by their place, and inner groups."""

    name: str
    items: list["int | Stay"] = field(default_factory=list)
    is_open: bool = False  # drawn as a frame around its items, else as one box
    repeats: int = 1  # how many like groups it stands for
    is_run: bool = False  # a stretch of a long group, not a region of its own

    def nodes(self) -> Iterator[int]:
        waiting: list[int | Stay] = [self]
        while waiting:
            item = waiting.pop()
            if isinstance(item, Stay):
                waiting += reversed(item.items)
            else:
                yield item


def fold(nodes: list[GraphNode], max_boxes: int | None) -> Stay:
    """Opens groups, outer ones first, for as long as there are at most `max_boxes` boxes."""
    root = _nest(nodes)
    if max_boxes is None or len(nodes) <= max_boxes:
        groups = [root]
        for group in groups:
            group.is_open = True
            groups += [item for item in group.items if isinstance(item, Stay)]
        return root
    boxes, waiting = 1, deque([root])
    while waiting:
        group = waiting.popleft()
        items = _merge_repeats(group.items, nodes)
        room = max_boxes - boxes + 1
        if len(items) > room and boxes == 1:  # one box would show nothing
            items = _split_into_runs(items, min(max(room // 4, _FEWEST_RUNS), room))
        if len(items) <= room:
            group.items, group.is_open = items, True
            boxes += len(items) - 1
            waiting += [i for i in items if isinstance(i, Stay) and i.repeats == 1 and not i.is_run]
    return root


def _nest(nodes: list[GraphNode]) -> Stay:
    around = [Stay("")]
    path: tuple[str, ...] = ()
    for index, node in enumerate(nodes):
        while node.group[: len(path)] != path:
            path = path[:-1]
            around.pop()
        for name in node.group[len(path) :]:
            around.append(Stay(name))
            around[-2].items.append(around[-1])
        path = node.group
        around[-1].items.append(index)
    return around[0]


def _merge_repeats(items: list[int | Stay], nodes: list[GraphNode]) -> list[int | Stay]:
    """Where a cycle of items repeats, such as layers, keeps the first and folds the others."""
    kinds: dict[object, int] = {}
    codes = [kinds.setdefault(_signature(item, nodes), len(kinds)) for item in items]
    merged: list[int | Stay] = []
    start = 0
    while start < len(items):
        period, count = _cycle_at(codes, start) if isinstance(items[start], Stay) else (1, 1)
        merged += items[start : start + period]
        if count > 1:
            rest = items[start + period : start + period * count]
            names = [item.name for item in rest if isinstance(item, Stay)]
            distinct = list(dict.fromkeys(names))
            name = f"{names[0]} … {names[-1]}" if len(distinct) > 3 else ", ".join(distinct)
            merged.append(Stay(name, rest, repeats=count - 1))
        start += period * count
    return merged


def _signature(item: int | Stay, nodes: list[GraphNode]) -> object:
    members = [nodes[i] for i in (item.nodes() if isinstance(item, Stay) else [item])]
    name = re.sub(r"\d+", "", item.name) if isinstance(item, Stay) else None
    return name, tuple((node.name, *node.shapes) for node in members if not node.is_leaf)


def _cycle_at(codes: list[int], start: int) -> tuple[int, int]:
    """The shortest cycle that repeats from `start`, and how often; (1, 1) if there is none."""
    for period in range(1, 17):
        cycle, count = codes[start : start + period], 1
        while codes[start + period * count : start + period * (count + 1)] == cycle:
            count += 1
        if count >= _FEWEST_REPEATS:
            return period, count
    return 1, 1


def _split_into_runs(items: list[int | Stay], count: int) -> list[int | Stay]:
    size = math.ceil(len(items) / count)
    return [Stay("", items[i : i + size], is_run=True) for i in range(0, len(items), size)]
