"""Tables for the terminal: `stepscope table`, `stepscope sql` and `stepscope steps`."""

from collections.abc import Sequence
from statistics import median

import polars as pl
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.text import Text

from stepscope.analysis.documents.report import StepList
from stepscope.analysis.job.memory import CAPTION_COLUMNS
from stepscope.common.text import plural, printable
from stepscope.render.cells import cell, duration, plain
from stepscope.render.terminal.report import headline, history_lines
from stepscope.trace.columns import Row

# Columns that JSON and CSV have, and for which a terminal has no room.
_LEFT_OUT = {"path", "depth", "dtypes", "group_ranks", "framework_name"}
_NARROWEST_TEXT = 14
_STEP_ROWS = 40
_REGIONS = 5


def columns_view(
    headers: Sequence[str], rows: Sequence[Sequence[str]], is_text: Sequence[bool], width: int
) -> Text:
    """Aligned columns. Text gives way to fit the width; numbers are never cut."""
    lines = [list(headers), *([printable(value) for value in row] for row in rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(headers))]
    widths = [min(w, max(width, _NARROWEST_TEXT)) for w in widths]
    while (excess := sum(widths) + 2 * (len(widths) - 1) - width) > 0:
        wide = [c for c, size in enumerate(widths) if is_text[c] and size > _NARROWEST_TEXT]
        if not wide:
            break
        widest = max(wide, key=lambda c: widths[c] / (2 if c == 0 else 1))  # names come first
        widths[widest] -= min(excess, max((widths[widest] - _NARROWEST_TEXT) // 8, 1))
    view = Text()
    for number, line in enumerate(lines):
        cells = [Text(value, "bold" if number == 0 else "") for value in line]
        for text, size, left in zip(cells, widths, is_text, strict=True):
            text.truncate(size, overflow="ellipsis")
            text.align("left" if left else "right", size)
        view += Text("\n" if number else "") + Text("  ").join(cells)
        view.rstrip()
    return view


def table_view(table: pl.DataFrame, limit: int, width: int) -> Text:
    shown = table.head(limit) if limit else table
    caption = Text()
    if "peak_allocated_bytes" in shown.columns:
        caption, shown = _memory_caption(shown.row(0, named=True)), shown.drop(CAPTION_COLUMNS)
    if "flops_per_s" in shown.columns:
        shown = shown.drop("flops", "bytes")
    if "short_name" in shown.columns:
        shown = shown.select(
            pl.col("short_name").alias("name"),
            pl.coalesce("class", "kind"),
            *("count", "total_ms", "mean_ms", "share"),
            operator=pl.col("operators").str.split(", ").list.first(),
        )
    if "depth" in shown.columns:
        indent = pl.lit("  ").repeat_by("depth").list.join("")
        shown = shown.with_columns(name=indent + pl.col("name"))
    names = [n for n in shown.columns if n not in _LEFT_OUT and shown[n].null_count() < len(shown)]
    view = columns_view(
        [name.removesuffix("_ms").replace("_per_s", "/s").replace("_", " ") for name in names],
        [[cell(name, row[name]) for name in names] for row in shown.iter_rows(named=True)],
        [shown[name].dtype == pl.String for name in names],
        width,
    )
    return caption + view + _more_rows(len(table) - len(shown))


def answer_view(answer: pl.DataFrame, limit: int, width: int) -> Text:
    """The rows of a query, whose columns' names and units are the user's own."""
    shown = answer.head(limit) if limit else answer
    rows = [[_value(value) for value in row] for row in shown.iter_rows()]
    is_text = [not dtype.is_numeric() for dtype in shown.dtypes]
    view = columns_view(list(map(printable, shown.columns)), rows, is_text, width)
    return view + _more_rows(len(answer) - len(shown))


def _value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}" if 1 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)


def _more_rows(hidden: int) -> Text:
    return Text(f"\n{plural(hidden, 'more row')}; --limit 0 shows all" if hidden else "", "dim")


def _memory_caption(peak: Row) -> Text:
    least = "at least " if peak["peak_is_lower_bound"] else ""
    allocated = least + cell("bytes", peak["peak_allocated_bytes"])
    rank = "" if peak["rank"] is None else f" on rank {peak['rank']}"
    parts = [f"Peak{rank}: {allocated} allocated"]
    for key, words in (
        ("peak_reserved_bytes", "{} reserved"),
        ("device_memory_bytes", "of {}"),
        ("step", "in step {}"),
        ("time_in_step_ms", "{} into it"),
        ("peak_operator", "during {}"),
        ("peak_region", "in {}"),
    ):
        parts += [words.format(cell(key, peak[key]))] if peak[key] is not None else []
    return plain(", ".join(parts) + ". Alive then:", "bold") + Text("\n")


def steps_view(document: StepList, width: int, chosen: range | None = None) -> RenderableType:
    """A row a step of one rank; over several, each step's spread. Chosen steps are all shown."""
    headers, rows = _metered_rows(document) if document.meter else _traced_rows(document, chosen)
    if len(rows) > _STEP_ROWS and chosen is None:
        more = f"{len(rows) - _STEP_ROWS:,} more with --steps A:B or --json"
        gap = ["…", *[""] * (len(headers) - 2), more]
        rows = [*rows[: _STEP_ROWS // 2], gap, *rows[-_STEP_ROWS // 2 :]]
    is_text = [False] * (len(headers) - 1) + [True]
    listing = [columns_view(headers, rows, is_text, width), Text()] if rows else []
    if not (rows or document.ranks):
        return Text("There is no complete step to time.")
    return Group(*listing, *headline(document), *history_lines(document))


def _time_headers(several: bool) -> list[str]:
    return ["step", *(["median", "fastest", "slowest", "on rank"] if several else ["time"])]


def _metered_rows(document: StepList) -> tuple[list[str], list[list[str]]]:
    assert document.meter
    regions = [each.name for each in document.meter.regions if "/" not in each.name][:_REGIONS]
    several, rows = len(document.meter.ranks) > 1, []
    for step in document.metered_steps:
        row = [str(step.step), duration(step.time_ms)]
        if several:
            row += [duration(step.fastest_ms), duration(step.slowest_ms), str(step.slowest_rank)]
        row += map(duration, (step.input_ms, step.gc_ms, *map(step.regions_ms.get, regions)))
        rows.append([*row, f"excluded: {step.excluded}" if step.excluded else ""])
    return [*_time_headers(several), "input", "gc", *map(printable, regions), ""], rows


def _traced_rows(document: StepList, chosen: range | None) -> tuple[list[str], list[list[str]]]:
    by_step: dict[tuple[int, int], list[tuple[float, int, bool]]] = {}
    ranks = [rank for rank in document.ranks if rank.step_marker] or document.ranks
    for rank in ranks:
        seen: dict[int, int] = {}  # several captures may repeat a number
        for step in (each for each in rank.steps if chosen is None or each.step in chosen):
            seen[step.step] = repeat = seen.get(step.step, 0) + 1
            entry = (step.time_ms, rank.rank, step.excluded)
            by_step.setdefault((repeat, step.step), []).append(entry)
    several, rows = len(ranks) > 1, []
    for (_, number), entries in sorted(by_step.items()):
        times, numbers, excluded = zip(*sorted(entries), strict=True)
        row = [str(number), duration(median(times))]
        if several:
            row += [duration(times[0]), duration(times[-1]), str(numbers[-1])]
        rows.append([*row, "excluded" if any(excluded) else ""])
    return [*_time_headers(several), ""], rows
