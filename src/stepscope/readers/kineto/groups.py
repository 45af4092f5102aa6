"""Sorts events into groups, by their phase and category, and picks each group's columns."""

from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from stepscope.readers.kineto.events import Batch, Event, Values

UNCATEGORISED, NPU_FLOWS = "uncategorised", "npu_flows"
BRACKETS = "brackets"  # every event that begins or ends a span
BEGUN = "begun "  # before a group's name: its spans that still lack their end
_UNUSED, _UNREAD = "", "unread"
# The group that each category's spans are gathered in. Any other is counted as unread.
_GROUPS = {
    **dict.fromkeys(["cpu_op", "hpu_op"], "operator"),
    "operator": "operator_or_range",  # 2021 has one category for both
    "user_annotation": "range",
    "python_function": "python",
    **dict.fromkeys(["runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver"], "api"),
    **dict.fromkeys(["mtia_runtime", "privateuse1_runtime", "privateuse1_driver"], "api"),
    **dict.fromkeys(["kernel", "mtia_ccp_events"], "kernel"),
    **dict.fromkeys(["memcpy", "gpu_memcpy"], "memcpy"),
    **dict.fromkeys(["memset", "gpu_memset"], "memset"),
    "gpu_graph": "graph",  # only stepscope's exports have it
    "cuda_sync": "wait",
    # These are the profiler's own bookkeeping, or repeat the time of other events.
    **dict.fromkeys(["trace", "overhead", "gpu_user_annotation"], _UNUSED),
    **dict.fromkeys(["cuda_event", "graph_event_node", "xpu_sync"], _UNUSED),
    "": UNCATEGORISED,
}
HOST_GROUPS = ("operator", "operator_or_range", "range", "python", "api")
DEVICE_GROUPS = ("kernel", "memcpy", "memset", "graph")
FLOW_PHASES = ("s", "f")
_LEGACY_PROCESS = "CPU functions"  # the autograd profiler's own writer has no categories


class Grouped(NamedTuple):
    size: int  # of the batch
    columns: dict[str, dict[str, Values]]  # by group
    unread: Counter[str]  # spans, by category
    repaired: int = 0  # faults in the text, that were not counted while it was decoded


def grouped(batch: Batch) -> Grouped:
    groups = batch.split(_group)
    unread = [groups.pop(_UNREAD, None)]
    groups.pop(_UNUSED, None)
    if brackets := groups.get(BRACKETS):
        begun = brackets.split(lambda event: _begun(event) or _UNUSED)
        unread.append(begun.pop(_UNREAD, None))
        groups |= {BEGUN + name: spans for name, spans in begun.items() if name}
    counts = Counter[str]()
    for spans in filter(None, unread):
        counts.update({name: len(each) for name, each in spans.split(attrgetter("cat")).items()})
    columns = {name: _columns(name, events) for name, events in groups.items()}
    return Grouped(len(batch), columns, counts)


def _group(event: Event) -> str:
    if event.ph == "X":
        return _GROUPS[event.cat] if event.cat and event.cat in _GROUPS else _group_of_span(event)
    if event.ph in FLOW_PHASES:  # others repeat links that the events' own ids give
        return NPU_FLOWS if event.cat == "async_npu" else _UNUSED
    if event.name == "[memory]":
        return "memory"
    if event.ph in ("B", "E"):
        return BRACKETS
    return _UNREAD if event.ph in ("b", "S", "") else _UNUSED  # of no thread, or of no format


def _group_of_span(event: Event) -> str:
    if not event.cat and event.pid == _LEGACY_PROCESS:
        return "operator_or_range"
    return _GROUPS.get(event.cat.lower(), _UNREAD)


def _begun(bracket: Event) -> str | None:
    return _group_of_span(bracket) if bracket.ph == "B" else None


def _columns(group: str, events: Batch) -> dict[str, Values]:
    def numbers(*names: str) -> dict[str, Values]:
        return {name: events.numbers(f"args.{name}") for name in names}

    def texts(*names: str) -> dict[str, Values]:
        return {name: events.texts(f"args.{name}") for name in names}

    columns: dict[str, Values] = {"start": events.times()}
    columns |= {"process": events.numbers("pid"), "thread": events.numbers("tid")}
    is_whole, group = not group.startswith(BEGUN), group.removeprefix(BEGUN)
    if group == "memory":
        columns |= numbers("change", "device_type", "device_id")
        return columns | numbers("address", "allocated", "reserved")
    if group == "wait":
        return columns | numbers("correlation", "stream", "on_stream", "on_correlation")
    if group == NPU_FLOWS:
        return columns | {"flow": events.texts("id"), "phase": events.texts("ph")}
    columns["name"] = events.texts("name")
    if group == BRACKETS:
        return columns | {"group": events.each(_begun)}
    if is_whole:
        columns["dur"] = events.numbers("dur")
    if group == UNCATEGORISED:
        columns |= texts("task")
    if group == "api":
        columns |= numbers("correlation")
    if group in ("operator", "operator_or_range"):
        columns |= numbers("sequence", "forward_thread")
    if group in ("operator", "operator_or_range", "range"):
        for shapes in filter(events.has, ("args.shapes_2021", "args.shapes")):
            columns |= {"shapes": events.texts(shapes)} | texts("dtypes", "arguments")
    if group in DEVICE_GROUPS:
        columns |= numbers("correlation", "bytes")
        if events.has("args.labels"):
            columns |= texts("labels")
        if events.has("args.collective"):
            columns |= texts("collective", "dtype", "group", "group_ranks")
            columns |= numbers("elements_in", "elements_out", "group_size")
    return columns
