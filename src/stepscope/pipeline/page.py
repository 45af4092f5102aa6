"""Gathers what the HTML pages show."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepscope.analysis import meter, overviews
from stepscope.analysis.replay.changes import Change
from stepscope.analysis.replay.critical_path import critical_path
from stepscope.analysis.replay.predictions import whatif_document
from stepscope.analysis.selection import choose
from stepscope.analysis.timeline import timeline
from stepscope.render.html import render_page

if TYPE_CHECKING:
    from stepscope.pipeline.run import Run

_TABLES = ("regions", "operators", "kernels", "collectives")
_ROWS = 400
_FRAME_FOLDER = re.compile(r"(?<![\w./])/(?:[^/\s]+/)+(?=[^/\s]+\.py\(\d)")


def report_page(run: "Run", report: dict[str, Any]) -> str:
    """`report` is the run's own, made with whatever options the user gave."""
    job, replay = run._job, run._quick_replay
    logs, _ = meter.select(run._logs)
    content = {
        **_shared_content(run, report),
        "rank_bars": overviews.rank_bars(job),
        "curves": meter.curves(logs),
        "heat_maps": overviews.heat_maps(job, logs),
        "tables": {name: _table(run, name) for name in _TABLES} if job.ranks else {},
        "whatif": whatif_document(job, replay, Change()) if replay else None,
    }
    return _FRAME_FOLDER.sub("", render_page("report.html", content))


def _shared_content(run: "Run", report: dict[str, Any]) -> dict[str, Any]:
    sources = [c.identity.source for rank in run._job.ranks for c in rank.captures]
    sources += [log.source for log in run._logs]
    return {
        "title": _title(sources),
        "report": {**report, "warnings": _without_folders(report["warnings"], sources)},
        "has_device": run._job.has_device,
        "step_bars": overviews.step_bars(run._job),
        "timeline": _timeline(run, report["findings"]),
    }


def _timeline(run: "Run", findings: list[dict[str, Any]]) -> dict[str, Any] | None:
    if replay := run._quick_replay:
        excerpts = {rank.model.rank: rank.model.excerpt for rank in replay.ranks}
        return timeline(run._job, excerpts, critical_path(replay), findings)
    return timeline(run._job, run._excerpts(choose(run._job, work_budget=1)), None, findings)


def _table(run: "Run", name: str) -> dict[str, Any]:
    table = run.table(name)
    shown = overviews.largest_rows(table, "total_ms", _ROWS) if name == "regions" else table[:_ROWS]
    known = [column.name for column in shown if column.count()]
    return {"columns": known, "rows": shown.to_dicts(), "count": len(table)}


def _title(sources: list[str]) -> str:
    """The name of the one file, or of the folder that holds them all."""
    return Path(os.path.commonpath([Path(source).absolute() for source in sources])).name


def _without_folders(warnings: list[dict[str, Any]], sources: list[str]) -> list[dict[str, Any]]:
    """The page gets passed round, so it names files but not where they were."""
    paths = {*sources, *(warning["source"] for warning in warnings if warning["source"])}
    pattern = re.compile("|".join(map(re.escape, sorted(paths, key=len, reverse=True))))
    return [
        {**warning, "message": pattern.sub(lambda found: Path(found[0]).name, warning["message"])}
        for warning in warnings
    ]
