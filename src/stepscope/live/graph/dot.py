"""Folds a graph's groups into boxes until it can be read, and writes it in Graphviz's DOT."""

import math
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from stepscope.common.text import plural, printable
from stepscope.live.graph.nodes import GraphNode

_FEWEST_REPEATS = 4
_FEWEST_RUNS = 8

_LONGEST_LINE = 100
_HEADER = """digraph autograd {
graph [fontname="Helvetica", fontsize=11, nodesep=0.25, ranksep=0.22, newrank=true, labelloc=t];
node [fontname="Helvetica", fontsize=10, shape=box, style="filled,rounded", fillcolor=white,
      color="#66707a", margin="0.1,0.04", height=0.25];
edge [color="#66707a", arrowsize=0.6];"""
_FRAME_FILLS = ("#f3f5f7", "#e6eaee")
_SAVING_FILLS = ("#fff4dc", "#ffdfa3", "#ffbd66")  # by the share of the most that a box saves
_LEAF_FILL = "#d8e9fb"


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


def to_dot(nodes: list[GraphNode], root: Stay, shows_saved: bool) -> str:
    boxes = list(_boxes(root))
    members = [[box] if isinstance(box, int) else list(box.nodes()) for box in boxes]
    box_of = {index: inside[0] for inside in members for index in inside}
    most = max(_saved(nodes, inside) for inside in members)
    operators = sum(not node.is_leaf for node in nodes)
    saved = format_bytes(sum(node.saved_bytes for node in nodes))
    held = f", {saved} saved for backward" if shows_saved else "; saved sizes need torch 2.10"
    title = _label(plural(operators, "operator") + held)
    edges = dict.fromkeys(
        (box_of[source], box_of[index]) for index, n in enumerate(nodes) for source in n.inputs
    )
    lines = [
        _HEADER,
        f"label={title};",
        *_statements(nodes, root, most),
        *(f"n{tail} -> n{head};" for tail, head in edges if tail != head),
        "}\n",
    ]
    return "\n".join(lines)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:,.{0 if unit == 'B' else 1}f} {unit}"


def _boxes(root: Stay) -> Iterator[int | Stay]:
    groups = [root]
    for group in groups:
        for item in group.items:
            if isinstance(item, Stay) and item.is_open:
                groups.append(item)
            else:
                yield item


def _statements(nodes: list[GraphNode], root: Stay, most: int) -> Iterator[str]:
    around = [(root, iter(root.items))]
    frames = 0
    while around:
        group, items = around[-1]
        item = next(items, None)
        if item is None:
            around.pop()
            if around:
                yield "}"
        elif isinstance(item, int):
            yield _node_box(item, nodes[item], most)
        elif not item.is_open:
            yield _group_box(item, nodes, group, most)
        else:
            frames += 1
            saved = _saved(nodes, list(item.nodes()))
            label = _relative(item.name, group) + (f": {format_bytes(saved)}" if saved else "")
            yield (
                f'subgraph cluster{frames} {{ label={_label(label)}; labeljust=l; color="#aab2ba"; '
                f'style="filled,rounded"; fillcolor="{_FRAME_FILLS[len(around) % 2]}";'
            )
            around.append((item, iter(item.items)))


def _node_box(index: int, node: GraphNode, most: int) -> str:
    label = _label(node.name, _shapes(node), _saves(node.saved_bytes))
    fill = _LEAF_FILL if node.is_leaf else _fill(node.saved_bytes, most)
    return f'n{index} [label={label}, fillcolor="{fill}"];'


def _group_box(group: Stay, nodes: list[GraphNode], around: Stay, most: int) -> str:
    inside = list(group.nodes())
    names = Counter(nodes[index].name for index in inside if not nodes[index].is_leaf)
    contents = plural(names.total(), "operator")
    if parameters := sum(nodes[index].parameter_count for index in inside):
        contents += f", {plural(parameters, 'parameter')}"
    title = _relative(group.name, around) or ", ".join(name for name, _ in names.most_common(3))
    if group.repeats > 1:
        title += f" ({group.repeats} more like the first)"
    saved = _saved(nodes, inside)
    label = _label(title, contents, _shapes(nodes[inside[-1]]), _saves(saved))
    look = f'fillcolor="{_fill(saved, most)}", shape=box3d, style=filled, margin="0.15,0.1"'
    return f"n{inside[0]} [label={label}, {look}];"


def _relative(name: str, around: Stay) -> str:
    """A module's name without that of the frame which it is in."""
    return re.sub(rf"(^|(?<= )){re.escape(around.name)}\.", "", name) if around.name else name


def _shapes(node: GraphNode) -> str:
    shown = ["×".join(map(str, shape)) or "scalar" for shape in node.shapes[:3]]
    return ", ".join(shown + (["…"] if len(node.shapes) > 3 else []))


def _saved(nodes: list[GraphNode], inside: list[int]) -> int:
    return sum(nodes[index].saved_bytes for index in inside)


def _saves(count: int) -> str:
    return f"saves {format_bytes(count)}" if count else ""


def _fill(saved: int, most: int) -> str:
    if not saved:
        return "white"
    return _SAVING_FILLS[(saved * 100 >= most) + (saved * 4 >= most)]


def _label(*lines: str) -> str:
    """A quoted string in which nothing of a name is read as DOT, an escape or an entity."""
    cut = [line if len(line) <= _LONGEST_LINE else line[:_LONGEST_LINE] + "…" for line in lines]
    escaped = [re.sub(r'["\\]', r"\\\g<0>", printable(line)) for line in cut if line]
    return '"' + "\\n".join(escaped).replace("&", "&amp;") + '"'
