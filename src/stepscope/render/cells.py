"""Values as people read them. Trace text goes through `plain`, so it is never markup."""

from pathlib import PurePath
from typing import Any

from rich.text import Text

from stepscope.common.text import format_ms, printable

UNKNOWN = "–"


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style=style)


def one_line(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style=style, no_wrap=True, overflow="ellipsis")


def duration(ms: float | None) -> str:
    return UNKNOWN if ms is None else format_ms(ms)


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def amount(value: float, unit: str = "") -> str:
    """With a decimal prefix: 1.25 GB, 312 TFLOP/s."""
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size * 0.9995:
            return f"{value / size:.3g} {prefix}{unit}"
    return f"{value:.3g} {unit}".rstrip()


def cell(column: str, value: Any) -> str:
    """A table's value, formatted by the unit in its column's name."""
    if value is None:
        return UNKNOWN
    if isinstance(value, bool | str):
        return {True: "yes", False: ""}[value] if isinstance(value, bool) else value
    if column.endswith("_ms"):
        return duration(value)
    if column.endswith("share"):
        return percent(value)
    for ending, unit in (("bytes", "B"), ("flops", "FLOP"), ("bytes_per_s", "B/s")):
        if column.endswith(ending):
            return amount(value, unit)
    if column.endswith("flops_per_s"):
        return amount(value, "FLOP/s")
    return (
        f"{value:,}"
        if isinstance(value, int) or (abs(value) >= 1000 and value % 1 == 0)
        else f"{value:,.2f}"
    )


def warning_line(warning: dict[str, Any]) -> str:
    source = f"{PurePath(warning['source']).name}: " if warning["source"] else ""
    return f"{source}{warning['message']}"
