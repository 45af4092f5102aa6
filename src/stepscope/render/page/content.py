"""Gathers what the HTML pages show."""

import os
import re
from dataclasses import replace
from pathlib import Path, PurePath

import polars as pl
from msgspec import to_builtins
from msgspec.structs import asdict

from stepscope.analysis.documents import conclusions
from stepscope.analysis.documents.diff import Diff
from stepscope.analysis.documents.diff.sides import LISTINGS
from stepscope.analysis.documents.report import FlopOptions, Report, full_report
from stepscope.analysis.documents.summary import summarise
from stepscope.analysis.documents.whatif import predict
from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.kinds.slowdown import SlowdownEvidence
from stepscope.analysis.job import memory
from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure import meter
from stepscope.analysis.rank.operators import NO_OPERATOR
from stepscope.analysis.rank.regions import UNCOVERED
from stepscope.analysis.rank.window import Window
from stepscope.analysis.replay.changes import Change
from stepscope.common.errors import Notice
from stepscope.render.page import PageData, overviews
from stepscope.render.page.history import attempts, history
from stepscope.render.page.listings import critical_path_rows, listing
from stepscope.render.page.pipeline import pipeline
from stepscope.render.page.timeline import timeline, title
from stepscope.render.page.timeline.captions import caption, later_caption
from stepscope.render.page.timeline.texts import Texts

_TABLES = (
    *("classes", "regions", "operators", "kernels"),
    *("collectives", "runtime", "memory", "roofline"),
)


def report_content(run: LoadedJob, report: Report, room: float) -> PageData:
    """`report` is the run's own, made with the user's options. `room` scales the budgets."""
    job, replay, texts = run.job, run.quick_replay, Texts(room)
    tables = {name: page_table(run, name) for name in _TABLES}
    texts.add_kernels(tables["kernels"].get_column("name", default=pl.Series()))
    whatif = predict(run, Change()) if replay else None
    later = later_capture(run, report.findings)
    share = room / 2 if later else room
    content = {
        "title": _home(run).name,
        "warnings": _shown_warnings(report.warnings, _sources(run)),
        "rank_bars": overviews.rank_bars(job),
        "heat_maps": overviews.heat_maps(job, conclusions.culprits(job, report.findings)),
        "tables": {name: listing(name, table, texts, room) for name, table in tables.items()},
        "memory": memory_content(job),
        "roofline": overviews.roofline(job, texts),
        "history": history(job, report),
        "pipeline": pipeline(job),
        "whatif": whatif,
        "on_path": critical_path_rows(whatif, texts) if whatif else {},
        **_run_content(run, report, texts, share),
        "later": _run_content(later, report, texts, share) if later else {"timeline": None},
    }
    opened = conclusions.of_report(job, report, tables, whatif)
    first, second = content["timeline"], content["later"]["timeline"]
    opened["timeline"] = first and caption(job, first)
    opened["later"] = later_caption(later.job, second) if later and second else None
    timelines = _timelines(after=content, later=content["later"])
    return content | {
        "conclusions": opened,
        "packed": {"timelines": timelines, "texts": texts.listed()},
    }


def diff_content(before: LoadedJob, after: LoadedJob, diff: Diff, room: float) -> PageData:
    """`diff` is the document of `diff --json` for these runs."""
    rows = {name: to_builtins(getattr(diff, name)) for name in LISTINGS}
    frames = {name: pl.DataFrame(rows[name], infer_schema_length=None) for name in LISTINGS}
    texts = Texts(room)
    tables = {name: listing(f"changed {name}", frames[name], texts, room) for name in LISTINGS}
    runs = {
        label: _run_content(run, full_report(run, FlopOptions()), texts, room / 2)
        for label, run in (("before", before), ("after", after))
    }
    opened = {
        label: caption(run.job, drawn)
        for label, run in (("before", before), ("after", after))
        if (drawn := runs[label]["timeline"])
    }
    return {
        "title": " → ".join(_distinct_names(_home(before), _home(after))),
        "diff": diff,
        **runs,
        "warnings": _shown_warnings(diff.warnings, _sources(before) + _sources(after)),
        "tables": tables,
        "conclusions": conclusions.of_diff(diff, before.job, after.job) | opened,
        "packed": {"timelines": _timelines(**runs), "texts": texts.listed()},
    }


def _run_content(run: LoadedJob, report: Report, texts: Texts, room: float) -> PageData:
    job, bars = run.job, overviews.step_bars(run.job)
    # Beside metered steps, the trace of a profiled function is no evidence for their findings.
    findings = report.findings if report.function == job.function else []
    return {
        "report": report,
        "opening": summarise(report),
        "titles": [title(index, finding) for index, finding in enumerate(report.findings)],
        "function": job.function,
        "has_device": job.has_device,
        "has_markers": job.has_markers,
        "per_step": job.training.per_step if job.training.timed_ranks else "a step",
        "step_bars": bars,
        "curves": meter.curves(job.logs, job.mesh) | {"attempts": list(attempts(job).values())},
        "timeline": timeline(run, bars["views"] if bars else [], findings, texts, room),
    }


def _timelines(**runs: PageData) -> PageData:
    return {label: run["timeline"] for label, run in runs.items() if run["timeline"]}


def page_table(run: LoadedJob, name: str) -> pl.DataFrame:
    if not (run.job.traced_ranks or (name == "memory" and run.job.snapshots)):
        return pl.DataFrame()
    table = run.table(name)
    if name == "regions":
        table = table.filter(pl.col("total_ms") > 0)
    if name == "memory":
        table = table.drop(memory.CAPTION_COLUMNS)
    unnamed = {"other"} if name == "classes" else {NO_OPERATOR, UNCOVERED}
    says_nothing = "name" in table.columns and set(table["name"]) <= unnamed
    return table.clear() if says_nothing else table


def memory_content(job: Job) -> PageData | None:
    if not (peak := memory.overview(job)):
        return None
    return {**asdict(peak), "curve": memory.curve(job).to_dict(as_series=False)}


def _sources(run: LoadedJob) -> list[str]:
    return run.job.sources or [str(path) for path in run.inputs]


def _home(run: LoadedJob) -> Path:
    """The folder that holds the run's files, or its only trace."""
    home = Path(os.path.commonpath([Path(source).resolve() for source in _sources(run)]))
    return home.parent if run.job.logs and home.is_file() else home


def _distinct_names(*homes: Path) -> tuple[str, str]:
    """The last folders in which the paths differ: profilers name files by host and time."""
    before, after = (home.parent if home.is_file() else home for home in homes)
    pairs = zip(reversed(before.parts), reversed(after.parts), strict=False)
    return next(((old, new) for old, new in pairs if old != new), (homes[0].name, homes[1].name))


def _shown_warnings(warnings: list[Notice], sources: list[str]) -> list[Notice]:
    """The page gets passed round, so it names files but not where they were."""
    paths = {*sources, *(warning.source for warning in warnings if warning.source)}
    pattern = re.compile("|".join(map(re.escape, sorted(paths, key=len, reverse=True))))
    return [
        replace(warning, message=pattern.sub(lambda found: Path(found[0]).name, warning.message))
        for warning in warnings
        if warning.kind != "steps_not_listed"  # that one is about the JSON alone
    ]


def later_capture(run: LoadedJob, findings: list[Finding]) -> LoadedJob | None:
    """The one that explains the costliest slowdown, or else the latest."""
    whole, first = run.with_all_captures.job, set(run.job.sources)
    later = [w for rank in whole.ranks for w in rank.timed if w.identity.source not in first]
    if not later:
        return None
    compared = next(
        (f.details.traces for f in findings if isinstance(f.details, SlowdownEvidence)), []
    )

    def preference(window: Window) -> tuple[bool, int]:
        return PurePath(window.identity.source).name in compared[-1:], window.identity.origin_ns

    steps = set(max(later, key=preference).steps["step"])
    chosen = {w.identity for w in later if not steps.isdisjoint(w.steps["step"])}
    ranks = [
        replace(rank, windows=tuple(w for w in rank.windows if w.identity in chosen))
        for rank in whole.ranks
    ]
    job = replace(whole, ranks=[rank for rank in ranks if rank.windows or rank.logs])
    return LoadedJob(job, run.inputs, run.fetch)
