"""The report's section on memory."""

from collections.abc import Iterator
from pathlib import PurePath

from rich.text import Text

from stepscope.analysis.documents.report import Report
from stepscope.analysis.job.memory import Overview
from stepscope.common.text import format_bytes
from stepscope.render.cells import duration, one_line, percent, plain
from stepscope.render.terminal.console import labelled


def memory_sentences(report: Report) -> Iterator[Text]:
    """Beside step times there is room only for these, less what a finding has said."""
    memory = report.memory
    if memory and all(each.fix.text != memory.conclusion for each in report.findings[:3]):
        least = "at least " if memory.peak_is_lower_bound else ""
        peak = f"Peak {memory.memory} memory: {least}{format_bytes(memory.peak_allocated_bytes)}."
        yield plain(f"{memory.summary if memory.out_of_memory else peak} {memory.conclusion}")


def memory_details(memory: Overview) -> Iterator[Text]:
    """The whole report, where memory ran out or there are only snapshots."""
    yield from _details(memory)
    yield Text()
    yield plain(memory.conclusion, "bold")


def _details(memory: Overview) -> Iterator[Text]:
    place = [PurePath(memory.source).name]
    place += [f"rank {memory.rank}"] if memory.rank is not None else []
    place += [f"device {memory.device_index}"] if memory.device_index is not None else []
    yield labelled("Snapshot", ", ".join(place))
    if state := memory.allocator:
        parts = {
            "in use": state.in_use_bytes,
            "cached": state.cached_bytes,
            "stranded": state.stranded_bytes,
            "in private pools": state.private_pool_bytes,
        }
        sizes = ", ".join(f"{format_bytes(size)} {name}" for name, size in parts.items() if size)
        yield labelled("At its end", f"{format_bytes(state.reserved_bytes)} reserved: {sizes}")
    if (growth := memory.growth_bytes_per_step) is not None:
        yield labelled("Growth", f"{format_bytes(growth)} a step" if growth else "none")
    yield from owners_of_peak(memory)


def owners_of_peak(memory: Overview) -> Iterator[Text]:
    if not (peak := memory.peak_allocated_bytes):
        return
    when = "" if memory.time_ms is None else f", {duration(memory.time_ms)} into the history"
    yield Text()
    yield plain("In use" if memory.peak_is_lower_bound else f"Alive at the peak{when}", "bold")
    for kind, size in memory.kinds.items():
        yield one_line(f"{percent(size / peak):>6} {format_bytes(size):>8}  {kind}")
    if placed := [owner for owner in memory.owners if owner.backward is not None]:
        yield Text()
        yield plain("The largest sources", "bold")
    for owner in placed:
        figures = f"{percent((owner.bytes or 0) / peak):>6} {format_bytes(owner.bytes or 0):>8}"
        yield one_line(f"{figures}  {owner.kind or '':<16} {owner.place}")
