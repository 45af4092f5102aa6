"""The page's tables: their largest rows, each with the events that it opens on the timeline."""

import polars as pl

from stepscope.analysis.documents.whatif import WhatIf
from stepscope.analysis.rank.calls import OTHER_SHAPES
from stepscope.analysis.rank.memory.usage import EARLIER
from stepscope.analysis.rank.operators import NO_OPERATOR
from stepscope.analysis.rank.regions import UNCOVERED
from stepscope.render.page import PageData
from stepscope.render.page.timeline.texts import NO_ROOM, Texts
from stepscope.trace.columns import Row
from stepscope.trace.kernels.names import demangled, short_name

_ROWS = 400
_LABEL = 160  # characters
# By table: the timeline's columns, and the row's columns that they must match.
_MATCHES = {
    "classes": {"class": "name"},
    "regions": {"region": "path"},
    "kernels": {"name": "name", "kind": "kind"},
    "collectives": {"collective": "collective"},
    "memory": {"name": "operator", "region": "region"},
    "roofline": {"name": "name", "shapes": "shapes"},
    "changed regions": {"region": "name"},
    "changed kernels": {"short": "name"},
}
_NO_EVENTS = (None, "", NO_OPERATOR, UNCOVERED, EARLIER, OTHER_SHAPES)
_ON_PATH = {"parts": 6, "operators": 3, "kernels": 3}
_SLIGHT_SHARE = 0.001


def listing(name: str, table: pl.DataFrame, texts: Texts, room: float) -> PageData:
    most = int(_ROWS * room)
    is_tree = name == "regions" and len(table)
    shown = largest_rows(table, "total_ms", most) if is_tree else table[:most]
    known = [c.name for c in shown if (c.any() if c.dtype == pl.Boolean else c.count())]
    rows = [_linked(name, row, texts) for row in shown.to_dicts()]
    return {"columns": known, "rows": rows, "count": len(table)}


def critical_path_rows(whatif: WhatIf, texts: Texts) -> dict[str, list[Row]]:
    return {
        key: [
            _linked(key, {"name": row.name, "ms": row.ms, "share": row.share}, texts)
            for row in rows[: _ON_PATH[key]]
            if row.share >= _SLIGHT_SHARE
        ]
        for key, rows in (whatif.critical_path or {}).items()
    }


def _linked(table: str, row: Row, texts: Texts) -> Row:
    to = None if table == "parts" else target(table, row, texts)
    return row | {"label": _label(table, row, texts), "target": to}


def _label(table: str, row: Row, texts: Texts) -> str:
    name = next(filter(None, map(row.get, ("name", "operator", "collective"))), "")
    label: str = (texts.short_names.get(name) or short_name(name)) if table == "kernels" else name
    return label[:_LABEL] + ("…" if len(label) > _LABEL else "")


def target(table: str, row: Row, texts: Texts) -> PageData | None:
    """What the page's script takes to mark a row's events."""
    matches = _MATCHES.get(table, {"name": "name"})
    where = {
        column: texts.number(demangled(row[own]))
        for column, own in matches.items()
        if row.get(own) not in _NO_EVENTS
    }
    if next(iter(matches)) not in where or NO_ROOM in where.values():
        return None
    if row.get("elements"):
        where["elements"] = row["elements"]
    return {"mark": {"where": where, "label": _label(table, row, texts)}}


def largest_rows(table: pl.DataFrame, column: str, most: int) -> pl.DataFrame:
    """The rows with the largest values, in the table's order: a tree keeps its branches."""
    place = pl.col(column).fill_null(0).rank("ordinal", descending=True)
    return table.filter(place <= most)
