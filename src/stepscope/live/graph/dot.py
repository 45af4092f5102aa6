"""Writes a folded graph in Graphviz's DOT language. Arrows follow the forward pass."""

import re
from collections import Counter
from collections.abc import Iterator

from stepscope.common.text import plural, printable
from stepscope.live.graph.folding import Stay
from stepscope.live.graph.nodes import GraphNode

_LONGEST_LINE = 100
_HEADER = """digraph autograd {
graph [fontname="Helvetica", fontsize=11, nodesep=0.25, ranksep=0.22, newrank=true, labelloc=t];
node [fontname="Helvetica", fontsize=10, shape=box, style="filled,rounded", fillcolor=white,
      color="#66707a", margin="0.1,0.04", height=0.25];
edge [color="#66707a", arrowsize=0.6];"""
_FRAME_FILLS = ("#f3f5f7", "#e6eaee")
_SAVING_FILLS = ("#fff4dc", "#ffdfa3", "#ffbd66")  # by the share of the most that a box saves
_LEAF_FILL = "#d8e9fb"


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
