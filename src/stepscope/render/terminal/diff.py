"""`stepscope diff` on one screen."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from stepscope.analysis.documents.diff import Diff, SideEntry
from stepscope.analysis.documents.diff.changes import Gate, MemoryChange, TimeDifference
from stepscope.analysis.measure.work import WorkChange
from stepscope.common.text import format_bytes, format_rate, plural
from stepscope.render.cells import duration, one_line, plain
from stepscope.render.terminal.console import clipped, in_sections
from stepscope.render.terminal.report import bar

_ROWS = 3
_CHANGED_PLACES = 4
_NEGLIGIBLE_SHARE = 0.001  # of a step
_BAR_SHARE = 0.6  # of the report's longest bar
_STEP_NOUNS = {"meter": "metered step", "trace": "profiled step", "capture": "whole capture"}
_GATE_STYLES = {"passed": "bold green", "failed": "bold red", "undecided": "bold yellow"}


def comparison_view(document: Diff) -> RenderableType:
    if document.change is None and document.gate:
        return gate_line(document.gate)
    if document.change is None and document.memory:
        return Group(plain(document.verdict, "bold"), *_memory(document.memory))
    return in_sections(
        [
            plain(document.verdict, "bold"),
            _side(document.before, "Before"),
            _side(document.after, "After"),
        ],
        _breakdown(document),
        [line for name in _listing_names(document) for line in _listing(document, name)],
        [plain(document.memory.verdict)] if document.memory else [],
        [gate_line(document.gate)] if document.gate else [],
    )


def gate_line(gate: Gate) -> Text:
    return plain(f"Gate {gate.outcome}: {gate.reason}.", _GATE_STYLES[gate.outcome])


def _side(side: SideEntry, label: str) -> Text:
    times = side.step_time_ms
    facts = [
        f"mean {duration(times.mean)}, median {duration(times.median)}",
        plural(side.steps, _STEP_NOUNS[side.step_time_from or "trace"]),
        plural(side.ranks, "rank"),
    ]
    rates = [(side.tokens_per_s, "tokens"), (side.samples_per_s, "samples")]
    facts += [f"{format_rate(rate)} {unit}/s" for rate, unit in rates if rate][:1]
    return clipped((f"{label:<8}", "dim"), plain(", ".join(facts + side.devices[:1])))


def _figures(row: TimeDifference | WorkChange) -> str:
    change = row.change_ms
    signed = f"{'+' if change > 0 else ''}{duration(change)}"
    return f"{duration(row.before_ms):>9} {duration(row.after_ms):>9} {signed:>10}"


def _heading(title: str) -> Text:
    return clipped((f"{'before':>9} {'after':>9} {'change':>10}  ", "dim"), (title, "bold"))


def _breakdown(document: Diff) -> Iterator[Text]:
    breakdown = document.breakdown
    if not breakdown:
        yield plain(f"No breakdown: {document.unknown['breakdown']}.", "dim")
        return
    yield _heading("A profiled step" if breakdown.basis == "trace" else "A step")
    parts = {name: r for name, r in breakdown.parts.items() if r.before_ms or r.after_ms}
    longest = max(abs(row.change_ms) for row in [breakdown, *parts.values()]) or 1
    for name, row in parts.items():
        share = _BAR_SHARE * abs(row.change_ms) / longest
        yield clipped(f"{_figures(row)}  {name:<14}", bar(share, name))
    yield one_line(f"{_figures(breakdown)}  total")


def _listing_names(document: Diff) -> list[str]:
    """Chooses the one of an operator's two times that bears on the part that changed more."""
    operators = "operators"
    if document.host_operators and (breakdown := document.breakdown):
        moved = {name: abs(row.change_ms) for name, row in breakdown.parts.items()}
        if max(moved, key=lambda name: moved[name]) == "host":
            operators = "host_operators"
    return ["regions", operators, "kernels"]


def _listing(document: Diff, name: str) -> Iterator[Text]:
    least = _NEGLIGIBLE_SHARE * (document.before.step_time_ms.mean or 0)
    rows: list[WorkChange] = getattr(document, name) or []
    if not (shown := [row for row in rows[:_ROWS] if abs(row.change_ms) >= least]):
        return
    clock = "host" if name == "host_operators" else document.work_time_on
    statuses = [row.status for row in rows]
    tally = ", ".join(f"{statuses.count(s):,} {s}" for s in ("new", "vanished") if s in statuses)
    title = f"{name.removeprefix('host_').title()}, {clock} time a step"
    yield _heading(f"{title} ({tally})" if tally else title)
    for row in shown:
        status = "" if row.status == "both" else f"{row.status}: "
        yield clipped(f"{_figures(row)}  ", (status, "yellow"), plain(row.name))


def _memory(change: MemoryChange) -> Iterator[Text]:
    listings = {"By kind": change.kinds, "By source": change.places[:_CHANGED_PLACES]}
    for title, rows in listings.items():
        if changed := [row for row in rows if row.change_bytes]:
            yield from (Text(), _heading(title))
        for row in changed:
            signed = ("+" if row.change_bytes > 0 else "") + format_bytes(row.change_bytes)
            sizes = f"{format_bytes(row.before_bytes):>9} {format_bytes(row.after_bytes):>9}"
            yield one_line(f"{sizes} {signed:>10}  {row.name}")
