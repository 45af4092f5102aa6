"""`stepscope whatif` in the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from stepscope.analysis.documents.whatif import OnPath, Scenario, WhatIf
from stepscope.common.causes import CAUSES
from stepscope.common.text import format_ranks, plural
from stepscope.render.cells import duration, one_line, percent, plain
from stepscope.render.terminal.report import bar
from stepscope.trace.kernels.names import short_name

_NAMES = 4
_NEGLIGIBLE_SHARE = 0.001


def whatif_view(document: WhatIf) -> RenderableType:
    body = _ranking(document) if document.scenarios else _prediction(document)
    return Group(*body, Text(), *_accuracy(document))


def _change(document: WhatIf, outcome: Scenario | WhatIf) -> str:
    gain, before = outcome.gain_ms, document.step_ms
    if not before or abs(gain) < _NEGLIGIBLE_SHARE * before:
        return "no gain"
    return f"{duration(abs(gain))} ({abs(gain) / before:.1%}) {'less' if gain > 0 else 'more'}"


def _after(document: WhatIf, outcome: Scenario | WhatIf) -> str:
    """Returns the step after a gain: from the report's step, unless the replay is far from it."""
    ms = document.step_ms - outcome.gain_ms if document.trusted else outcome.predicted_ms
    return duration(ms)


def _subject(document: WhatIf) -> str:
    return "a step" if document.has_steps else "the capture"


def _prediction(document: WhatIf) -> Iterator[Text]:
    changes = [f"no {c}" if CAUSES[c].usual else f"the {c} fix" for c in document.remove]
    changes += document.scale
    changes += [f"{document.microbatches} micro-batches"] if document.microbatches else []
    outcome = f"{_after(document, document)}: {_change(document, document)}"
    yield plain(f"With {' and '.join(changes)}, {_subject(document)} would take {outcome}.", "bold")


def _ranking(document: WhatIf) -> Iterator[Text]:
    yield Text(f"{'Fixing':<14}{_subject(document):>13}", "bold")
    for outcome in document.scenarios or ():
        predicted = _after(document, outcome)
        yield Text(f"{outcome.remove:<14}{predicted:>13}  {_change(document, outcome)}")
    path = document.critical_path or {}
    yield Text(f"\nCritical path of {_subject(document)}", "bold")
    for row in path["parts"]:
        yield Text(f"{_figures(row)}  {row.name:<14}") + bar(row.share, row.name)
    for key in ("operators", "kernels"):
        if path[key]:
            yield Text(f"Its {key}", "bold")
        for row in path[key][:_NAMES]:
            name = short_name(row.name) if key == "kernels" else row.name
            yield one_line(f"{_figures(row)}  {name}")


def _figures(row: OnPath) -> str:
    return f"{percent(row.share):>6} {duration(row.ms):>9}"


def _accuracy(document: WhatIf) -> Iterator[Text]:
    delays = ", counting delays with no known cause" if document.error < -_NEGLIGIBLE_SHARE else ""
    span = plural(len(document.steps), "step") if document.has_steps else "the capture"
    yield plain(
        f"Measured {duration(document.measured_ms)}, replayed unchanged "
        f"{duration(document.replayed_ms)}: error {document.error:+.1%}{delays} "
        f"({span} of rank {format_ranks(document.ranks)})."
    )
    if not document.trusted:
        yield plain(f"The prediction cannot be trusted: {document.reason}.", "bold red")
        yield plain("The report gives estimates in its place.")
    for assumption in document.assumptions:
        yield plain(f"Assumed: {assumption}.", "dim")
