"""Writes reference.md from the declarations of the JSON documents, the SQL tables and the log.

The page shows the comment at the end of a field's line, and the docstring of each event of the log.
"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from msgspec import Struct

from stepscope.analysis.documents.diff import Diff
from stepscope.analysis.documents.entries import MeteredStep
from stepscope.analysis.documents.report import Report
from stepscope.analysis.documents.watch import Watch
from stepscope.analysis.documents.whatif import WhatIf
from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds.memory import MemoryRisk
from stepscope.analysis.findings.kinds.parallel import UnevenWork
from stepscope.analysis.findings.kinds.slow_ranks import Straggling
from stepscope.analysis.findings.kinds.slowdown import SlowdownEvidence
from stepscope.analysis.measure.goodput import CheckpointCosts
from stepscope.analysis.measure.hangs.crash import Crash
from stepscope.analysis.measure.hangs.hang import Hang
from stepscope.common.metrics import FIGURES, METRICS
from stepscope.common.records import log_events, meter_log
from stepscope.common.records.fit import Fit
from stepscope.common.records.tuning import Tuning
from stepscope.store.sql.catalog import CATALOG

PAGE = Path(__file__).with_name("reference.md")
_DOCUMENTS = {"Report": Report, "Watch": Watch, "Whatif": WhatIf, "Diff": Diff}
_DOCUMENTS |= {"Tune": Tuning, "Fit": Fit}
_DETAILS = {
    "hang": Hang,
    "crash": Crash,
    "checkpoint": CheckpointCosts,
    "slowdown": SlowdownEvidence,
}
_DETAILS |= {"memory": MemoryRisk, "straggler": Straggling, "imbalance": UnevenWork}
# These fields are spread over several keys, as `as_plain` and `Finding.public` write them.
_SPREAD = {"metrics": list(FIGURES), "rates": ["samples_per_s", "tokens_per_s", "NAME_per_s"]}
_OPENING = """\
# Reference of JSON, SQL and the log

`python docs/make_reference.py` writes this page from the code's declarations.

Each of the first sections gives what that command prints with `--json`. Keys are added, but never
renamed or removed. A figure's name ends in its unit, shares are fractions of 1, and what is not
known is `null`. An object that occurs in several places is listed at the first.
"""
_STEPS = """\
Each of the `warnings` has `kind`, `source`, `count` and `message`. `steps --json` has the keys up
to `warnings`, and adds `metered_steps`. The other rows below are the `details` of findings.
"""
_SQL = """\
Each table holds all ranks. Columns that end in `_ns` are instants in Unix time, with the ranks'
clocks aligned, and `ms` is a row's duration. `launch`, `parent` and `forward` hold an `id` of
`host`, which is unique within its rank. Rows of one collective share an `instance`.
"""
_LOG = f"""\
About once a second, each rank appends JSON Lines to `meter_rank_N.jsonl`. Every line has a `kind`,
and an `attempt` that identifies the meter that wrote it. Skip kinds and keys that you do not know.
Later releases keep reading version {meter_log.VERSION}. Instants are nanoseconds on the wall clock.
A list that would hold only nulls may be left out, and the host is read in only some of the steps.
An attempt with no `end` line is still running, or was ended by a signal.
A heartbeat's `phase` is one of {", ".join(get_args(meter_log.Phase))}.
"""


def fields(struct: type[Struct]) -> dict[str, Any]:
    hints = get_type_hints(struct)
    names = zip(struct.__struct_encode_fields__, struct.__struct_fields__, strict=True)
    found = {key: hints[name] for key, name in names}
    if struct is Finding:
        public = list(found)[: list(found).index("problem")]
        return dict.fromkeys([*public, "fix_id"])
    found.pop("lead", None)  # a report keeps it for its views
    return found


def choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return [f'"{value}"' for value in get_args(hint)]
    return [choice for argument in get_args(hint) for choice in choices(argument)]


def keys(struct: type[Struct], but: tuple[str, ...] = ()) -> str:
    """Lists the keys, each with its comment or else with the values that it can have."""
    own = [base for base in struct.__mro__ if base.__module__.startswith("stepscope")]
    source = "".join(inspect.getsource(base) for base in own if base is not meter_log.StepsLine)
    notes = {name: ", ".join(choices(hint)) for name, hint in fields(struct).items()}
    notes |= re.findall(r"^    (\w+): .*?  # (.*)", source.replace("None", "null"), re.MULTILINE)
    names = [key for name in fields(struct) if name not in but for key in _SPREAD.get(name, [name])]
    return ", ".join(f"`{key}` ({notes[key]})" if notes.get(key) else f"`{key}`" for key in names)


def structs_in(hint: Any) -> Iterator[type[Struct]]:
    if isinstance(hint, type) and issubclass(hint, Struct):
        yield hint
    for argument in get_args(hint):
        yield from structs_in(argument)


def rows(struct: type[Struct], path: str, seen: set[type]) -> Iterator[tuple[str, str]]:
    """Yields a row for an object, and for each object inside it that has none yet."""
    if struct not in seen:
        seen.add(struct)
        yield f"`{path}`" if path else "The document", keys(struct)
        for name, hint in fields(struct).items():
            for inner in structs_in(hint):
                yield from rows(inner, f"{path}.{name}".lstrip("."), seen)


def table(heading: tuple[str, ...], body: Any) -> str:
    lines = [heading, ["---"] * len(heading), *body]
    return "".join("| " + " | ".join(cells) + " |\n" for cells in lines)


def reference() -> str:
    parts, seen = [_OPENING], set()
    for title, document in _DOCUMENTS.items():
        parts += [f"## {title}\n", table(("Object", "Keys"), rows(document, "", seen))]
        if document is Report:
            extra = {"metered_steps": MeteredStep} | _DETAILS
            body = (each for name, struct in extra.items() for each in rows(struct, name, seen))
            parts += [_STEPS, table(("Object", "Keys"), body)]
    tables = (
        (f"`{name}`", each.row, ", ".join(f"`{c}`" for c in each.columns))
        for name, each in CATALOG.items()
    )
    parts += ["## SQL tables\n", _SQL, table(("Table", "Each row is", "Columns"), tables)]
    apart = {meter_log.StepsLine: [metric.column for metric in METRICS]}
    lines = (
        (f"`{line.__struct_config__.tag}`", keys(line, but=("attempt", *apart.get(line, ()))))
        for line in (getattr(each, "__origin__", each) for each in get_args(meter_log.Line))
    )
    metrics = ((f"`{metric.column}`", metric.label) for metric in METRICS)
    events = (
        (f"`{each.event}`", str(each.__doc__), keys(each) or "None")
        for each in log_events.EventDetails.__subclasses__()
    )
    parts += ["## The meter's log\n", _LOG, table(("`kind`", "Keys"), lines)]
    parts += [table(("Further lists of `steps`", "Meaning"), metrics)]
    parts += [table(("An event's `name`", "Meaning", "Its `details`"), events)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
