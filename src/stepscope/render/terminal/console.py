"""The terminal, with warnings and indented paragraphs on it."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from stepscope.common.errors import Notice, gravest_first
from stepscope.render.cells import plain, warning_line

LABEL_CELLS = 11
_MOST_LINES = 8  # a name from a trace can be of any length
_CLAUSE = re.compile(r"; |(?<=s\)) and ")
_PIPED_WIDTH = 120
_WARNINGS = 3


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, highlight=False, width=None if is_terminal else _PIPED_WIDTH)


def warn(warnings: list[Notice], on: Console | None = None) -> None:
    """One line a kind, the gravest first."""
    on = on or console(stderr=True)
    kinds: dict[str, list[Notice]] = {}
    for warning in gravest_first(warnings):
        kinds.setdefault(warning.kind, []).append(warning)
    for first, *others in list(kinds.values())[:_WARNINGS]:
        names = [warning_line(replace(other, message="")).rstrip(": ") for other in others[:2]]
        listed = ", ".join([*names, "…"] if len(others) > 2 else names)
        more = f" (and {len(others):,} more{f': {listed}' if all(names) else ''})"
        line = warning_line(first) + (more if others else "")
        on.print(Text("warning: ", "yellow") + plain(line), soft_wrap=True)
    if rest := list(kinds)[_WARNINGS:]:
        on.print(Text("warning: ", "yellow") + plain(f"also {', '.join(rest)}; see --json"))


def in_sections(*sections: Iterable[RenderableType]) -> Group:
    """Puts a blank line between those that are not empty."""
    lines = [line for each in map(list, sections) if each for line in (Text(), *each)]
    return Group(*lines[1:])


def labelled(label: str, text: str) -> Text:
    return Text.assemble((f"{label:<{LABEL_CELLS}}", "dim"), plain(text))


def clipped(*parts: Text | str | tuple[str, str]) -> Text:
    """Joins the parts into one line, which is cut where it would wrap."""
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


@dataclass
class Indented:
    """Wrapped text, whose first line begins with `lead`."""

    text: Text
    room: int | None = None  # lines: clauses that do not fit are left out whole
    kept: int = 0  # characters that stay in any case
    lead: str = "   "

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width = max(options.max_width - len(self.lead), 10)
        lines = self.text.wrap(console, width)
        cuts = [found.start() for found in _CLAUSE.finditer(self.text.plain, self.kept)]
        while self.room and len(lines) > self.room and cuts:
            lines = self.text[: cuts.pop()].wrap(console, width)
        for number, line in enumerate(lines[:_MOST_LINES], 1):
            line.rstrip()
            if number == _MOST_LINES < len(lines):
                line.truncate(width - 2)
                line.append(" …")
            yield Text(self.lead if number == 1 else " " * len(self.lead)) + line
