"""Finds a capture's steps. It takes the first kind of marker that holds enough of the work."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from stepscope.common import markers
from stepscope.common.errors import Notice
from stepscope.trace import vocabulary
from stepscope.trace.columns import ints, named, of_kind, per_name
from stepscope.trace.derived.cut_files import whole_steps
from stepscope.trace.derived.repeats import repeating_steps
from stepscope.trace.derived.startup import Startup, find_startup
from stepscope.trace.intervals import NEVER, Intervals, Ints
from stepscope.trace.links import launch_times
from stepscope.trace.schema import Schema, Trace

_OWN_STEP = re.compile(rf"^{re.escape(markers.STEP)}\d+$")
_PROFILER_STEP = re.compile(r"^ProfilerStep#\d+$")
_CALL = re.compile(rf"^{re.escape(markers.CALL)}(.*)#\d+$", re.DOTALL)
_NAMED_STEP = re.compile(r"^(step|batch|iter|iteration)[ _#]*\d*$", re.IGNORECASE)
_LIKE_A_STEP = re.compile(r"[ _.-](step|batch|iter|iteration)[ _#]*\d+$", re.IGNORECASE)
_OPTIMIZER = re.compile(r"^Optimizer\.step#")
_NUMBER = re.compile(r"[ _#]*(\d{1,15})$")
_STUB_SHARE = 0.01
_TILING_GAP_SHARE = 0.02
_OWN_MARKER_NS = 100_000
_STARTUP_SHARE = 0.1  # of a first step, for it to be left out
# Shares of the device's work that the steps hold: to be taken at once, and to be taken at all.
_ENOUGH_WORK, _LEAST_WORK = 0.25, 0.01
_USUAL_QUANTILE = 0.95
_UNLIKE = 1.5  # times as much work as a usual step, or as little
REPEATS = "repeating kernels"  # in place of a marker's name

# Times are on the trace's clock.
STEPS: Schema = {
    "step": pl.Int64(),
    "opens": pl.Int64(),  # when the host entered it; work launched until `closes` is its work
    "closes": pl.Int64(),
    "start": pl.Int64(),  # of the step itself, which waits for the device
    "end": pl.Int64(),
    "excluded": pl.Boolean(),  # left out of all statistics: a warm-up, a cut edge, or `lost`
    "lost": pl.Boolean(),  # the profiler lost some of its events
}


@dataclass(frozen=True)
class Steps:
    table: pl.DataFrame  # as STEPS declares
    marker: str | None  # None: there are no markers, and the whole capture is one step
    thread: int | None  # the training thread
    function: str | None = None  # the steps are calls of this profiled function
    numbered: bool = False  # the markers carry the numbers, so ranks agree on them
    on_host_clock: bool = True  # the markers are the host's, not the device's own
    markers_only: bool = False  # the file holds no step's events in full
    prefill: tuple[int, ...] = ()  # of an inference server's steps, excluded beside decoding
    startup: Startup = field(default_factory=Startup)
    paused: Intervals = field(default_factory=Intervals.of)  # as for evaluation: in no step
    notices: tuple[Notice, ...] = ()

    @cached_property
    def counted(self) -> pl.DataFrame:
        return self.table.filter(~pl.col("excluded"))

    @cached_property
    def on_device(self) -> Intervals:
        """The time of the counted steps."""
        return Intervals.of_rows(self.counted)

    @cached_property
    def on_host(self) -> Intervals:
        """When the host was in a counted step."""
        return Intervals.of(self.counted["opens"], self.counted["closes"]) - self.paused


@dataclass(frozen=True)
class _Markers:
    label: str
    rows: pl.DataFrame  # name, start, end, and thread or step; sorted and disjoint
    on_host: bool = True
    function: str | None = None
    serving: bool = False


def find_steps(trace: Trace, marker: re.Pattern[str] | None = None) -> Steps:
    pauses = of_kind(trace.host, "range") & named(trace.host, vocabulary.PAUSED)
    paused = Intervals.of_rows(trace.host, pauses)
    if trace.recorded_steps and (marker is None or marker.pattern == trace.recorded_marker):
        steps = Steps(**trace.recorded_steps)
        return replace(steps, startup=_startup(trace, steps), paused=paused)
    steps = _marked_steps(trace, marker)
    startup = _startup(trace, steps)
    opens, closes = ints(steps.table, "opens"), ints(steps.table, "closes")
    cold = startup.time.time_within(opens, closes) >= np.maximum(
        _STARTUP_SHARE * (closes - opens), 1
    )
    excluded = steps.table["excluded"].to_numpy() | np.logical_and.accumulate(cold)
    if not steps.function and not excluded.all():
        steps = replace(steps, table=steps.table.with_columns(excluded=excluded))
    return replace(steps, startup=startup, paused=paused)


def _startup(trace: Trace, steps: Steps) -> Startup:
    return find_startup(trace, ints(steps.table, "opens"), ints(steps.table, "closes"))


def _marked_steps(trace: Trace, marker: re.Pattern[str] | None) -> Steps:
    """Takes the first markers whose steps account for the device's work, or else the best."""
    tried = []
    for found in _given_markers(trace, marker) if marker else _usual_markers(trace):
        share = _share_of_work(trace, found)
        if share >= _ENOUGH_WORK:
            return _steps_of(trace, found)
        tried.append((share, found))
    if not tried:
        return _whole_capture(trace)
    share, best = max(tried, key=lambda each: each[0])
    is_taken = marker is not None or share >= _LEAST_WORK
    outcome = "the figures leave out the rest" if is_taken else "they are not taken for steps"
    message = f"the markers {best.label} hold {share:.0%} of the device's work, so {outcome}"
    notice = Notice("steps_miss_work", trace.identity.source, 1, message)
    steps = _steps_of(trace, best) if is_taken else _whole_capture(trace)
    return replace(steps, notices=(notice,))


def _share_of_work(trace: Trace, found: _Markers) -> float:
    """Returns the share of the device's busy time that lies between the first and last marker."""
    if found.function or found.label.startswith(markers.STEP):  # we know what we marked
        return 1
    span = np.array([ints(found.rows, "start")[0], ints(found.rows, "end")[-1]])
    first, last = _device_caught_up(trace, span) if found.on_host else span
    busy = Intervals.of_rows(trace.device, ~of_kind(trace.device, "copy"))
    return float(busy.time_within(first, last)) / busy.total if busy.total else 1


def _steps_of(trace: Trace, found: _Markers) -> Steps:
    rows = _without_stub(found.rows) if found.function is None else found.rows
    opens, closes = ints(rows, "start"), ints(rows, "end")
    if found.function is None:
        lengths = closes - opens
        gaps = opens[1:] - closes[:-1]
        timed = len(rows)
        # Under JAX the host leaves a step so soon that the cost of our marker is over that share.
        least_gap = _OWN_MARKER_NS if found.label.startswith(markers.STEP) else 0
        if len(gaps) and np.median(gaps) >= max(least_gap, _TILING_GAP_SHARE * np.median(lengths)):
            timed -= 1
        opens, closes = opens[:timed], np.r_[opens[1:], closes[-1]][:timed]
    starts, ends = opens, closes
    if found.on_host:
        starts, ends = np.split(_device_caught_up(trace, np.r_[opens, closes]), 2)
    own_numbers = _numbers(rows)
    numbers = np.arange(len(rows)) if own_numbers is None else own_numbers
    table = _table(numbers[: len(opens)], opens, closes, starts, ends)
    markers_only = False
    if trace.cut_short:
        whole = whole_steps(trace, opens, closes)
        markers_only = not whole.any()
        table = table.with_columns(start=opens, end=closes) if markers_only else table.filter(whole)
    thread = rows["thread"].mode().min() if "thread" in rows.columns else None
    if not isinstance(thread, int):
        thread = _busiest_thread(trace)
    steps = Steps(
        table,
        found.label,
        thread,
        found.function,
        own_numbers is not None,
        found.on_host,
        markers_only,
    )
    if found.function:
        return steps
    if found.serving:
        prefill = np.flatnonzero(named(rows, vocabulary.PREFILL))
        steps = _decoding_apart(steps, table["step"].is_in(prefill))
    return steps if steps.prefill else replace(steps, table=mark_unlike(trace, table, found.label))


def _decoding_apart(steps: Steps, is_prefill: pl.Series) -> Steps:
    """A step that reads prompts may take a hundred times as long as one that decodes."""
    if is_prefill.all():
        return replace(steps, marker=f"{steps.marker} prefill ranges")
    return replace(
        steps,
        table=steps.table.with_columns(excluded=is_prefill),
        marker=f"{steps.marker} decode ranges",
        prefill=tuple(steps.table["step"].filter(is_prefill)),
    )


def mark_unlike(trace: Trace, table: pl.DataFrame, marker: str | None) -> pl.DataFrame:
    """Excludes a first or last step that is a warm-up or is cut, and repeats that are not one step.

    An edge is over twice as long as nearly all steps between, or holds under half of their work.
    """
    starts, ends, excluded = ints(table, "start"), ints(table, "end"), np.zeros(len(table), bool)
    operators = ints(trace.host, "start")[of_kind(trace.host, "operator")]
    pieces = ints(trace.device, "start") if len(trace.device) else np.sort(operators)
    work, lengths = np.searchsorted(pieces, ends) - np.searchsorted(pieces, starts), ends - starts
    if marker == REPEATS and len(table) >= 3:
        excluded = (work > _UNLIKE * np.median(work)) | (_UNLIKE * work < np.median(work))
    if len(alike := np.flatnonzero(~excluded)) >= 3:
        loading = Intervals.of_rows(trace.host, named(trace.host, vocabulary.INPUT))
        waits = loading.time_within(table["opens"], table["closes"])
        waits[0] *= table["step"][0] > 1  # a run's first wait is for the loader to start
        edges, between = alike[[0, -1]], alike[1:-1]
        usual = np.quantile(lengths[between], _USUAL_QUANTILE, method="higher")
        is_edge = (lengths - waits > 2 * usual) | (2 * work < work[between].min())
        excluded[edges] = is_edge[edges]
    return table.with_columns(excluded=excluded)


def _table(numbers: Ints, opens: Ints, closes: Ints, starts: Ints, ends: Ints) -> pl.DataFrame:
    columns = {"step": numbers, "opens": opens, "closes": closes, "start": starts, "end": ends}
    none = np.zeros(len(numbers), bool)
    return pl.DataFrame(columns).with_columns(excluded=none, lost=none)


def _whole_capture(trace: Trace) -> Steps:
    tables = [table for table in (trace.host, trace.device, trace.marks) if len(table)]
    first = np.array([min((ints(table, "start").min() for table in tables), default=0)])
    last = np.array([max((ints(table, "end").max() for table in tables), default=0)])
    return Steps(_table(np.array([0]), first, last, first, last), None, _busiest_thread(trace))


def _busiest_thread(trace: Trace) -> int | None:
    """The thread that runs forward operators, or else the one that records most."""
    host = trace.host.select("thread", "kind", "name", "backward")
    host = host.filter(~named(host, vocabulary.HOST_COLLECTIVE))
    threads = host.group_by("thread").agg(
        operators=(pl.col("kind") == "operator").any(),
        forward=~pl.col("backward").fill_null(False).any(),
        events=pl.len(),
    )
    ranked = threads.sort("operators", "forward", "events", "thread")["thread"]
    return int(ranked[-1]) if len(ranked) else None


def _given_markers(trace: Trace, pattern: re.Pattern[str]) -> list[_Markers]:
    marks = trace.marks.filter(named(trace.marks, pattern))
    if len(on_device := marks.filter(pl.col("kind") != "annotation")):
        return [_markers(on_device, on_host=False)]
    matches = named(trace.host, pattern)
    for rows in (marks, trace.host.filter(matches & of_kind(trace.host, "range"))):
        if len(rows):
            return [_markers(rows)]
    return [_markers(trace.host.filter(matches))] if matches.any() else []


def _usual_markers(trace: Trace) -> Iterator[_Markers]:
    """Yields what may mark the steps, the likeliest first."""
    ranges = trace.host.select("name", "thread", "start", "end").filter(
        of_kind(trace.host, "range")
    )
    for pattern in (_OWN_STEP, _PROFILER_STEP):
        if len(rows := ranges.filter(named(ranges, pattern))):
            yield _markers(rows)
    if len(calls := ranges.filter(named(ranges, _CALL))):
        calls = calls.with_columns(
            function=calls["name"].cast(pl.String).str.extract(_CALL.pattern)
        )
        function = _longest(calls, "function")
        rows = _markers(calls.filter(pl.col("function") == function)).rows
        yield _Markers(function, rows, function=function)
    for kind in ("steps", "annotation", "module"):
        if len(rows := trace.marks.filter(pl.col("kind") == kind)):
            if kind != "steps":
                rows = rows.filter(pl.col("name") == _longest(rows, "name"))
            found = _markers(rows, on_host=kind == "annotation")
            yield replace(found, label="Steps") if kind == "steps" else found
    if len(rows := ranges.filter(named(ranges, _NAMED_STEP))):
        # "step" may be the optimizer's, inside or beside "iteration 3": take one family.
        family = rows["name"].cast(pl.String).str.to_lowercase().str.extract("^([a-z]+)")
        rows = rows.with_columns(family=family)
        yield _markers(rows.filter(pl.col("family") == _longest(rows, "family")))
    if by_optimizer := _optimizer_markers(ranges.filter(named(ranges, _OPTIMIZER)), trace):
        yield by_optimizer
    if len(rows := ranges.filter(named(ranges, vocabulary.SERVER_STEP))):
        server = "SGLang's" if rows["name"][0].startswith("step") else "vLLM's"
        yield _Markers(server, _markers(rows).rows, serving=True)
    if repeats := repeating_steps(trace):
        rows, on_host = repeats
        yield _Markers(REPEATS, rows.with_columns(name=pl.lit(REPEATS, pl.Categorical)), on_host)
    if len(rows := ranges.filter(named(ranges, _LIKE_A_STEP))):
        family = rows["name"].cast(pl.String).str.replace(r"\d+$", "")
        rows = rows.with_columns(family=family)
        if len(rows := rows.filter(pl.col("family") == _longest(rows, "family"))) > 2:
            yield _markers(rows)


def _longest(rows: pl.DataFrame, column: str) -> str:
    totals = rows.group_by(column).agg(ns=(pl.col("end") - pl.col("start")).sum())
    return str(totals.sort("ns", pl.col(column).cast(pl.String))[column][-1])


def _markers(rows: pl.DataFrame, on_host: bool = True) -> _Markers:
    """Keeps the outermost of markers that nest or repeat on several threads."""
    rows = rows.sort("start", "end", descending=[False, True])
    reach = pl.col("end").cum_max().shift(1, fill_value=-NEVER)
    # Rounded times let neighbours overlap a little, so judge a marker by its middle.
    rows = rows.filter(pl.col("start") + (pl.col("end") - pl.col("start")) // 2 >= reach)
    names = rows["name"].unique(maintain_order=True).cast(pl.String)
    numbered = len(names) > 1 or "#" in names[0]
    return _Markers(re.sub(r"\d+$", "N", names[0]) if numbered else names[0], rows, on_host)


def _optimizer_markers(calls: pl.DataFrame, trace: Trace) -> _Markers | None:
    if len(calls) < 2:
        return None
    calls = _markers(calls).rows
    names, ends = calls["name"].cast(pl.String).to_list(), ints(calls, "end")
    last_of_cycle = np.array(names) == list(dict.fromkeys(names))[-1]
    # Optimizers of one class share a name; then a cycle ends where a backward pass follows.
    host = trace.host
    backward = np.sort(ints(host, "start")[named(host, vocabulary.BACKWARD_NODE)])
    if len(backward):
        passes = np.searchsorted(backward, ends)
        before_backward = np.r_[np.diff(passes) > 0, True]
        if len(set(np.array(names)[before_backward])) == 1:
            last_of_cycle = before_backward
    calls = calls.filter(last_of_cycle)
    if len(calls) < 2:
        return None
    rows = calls.with_columns(start="end", end=pl.col("end").shift(-1)).drop_nulls("end")
    return _Markers(str(calls["name"][0]), rows)


def _without_stub(rows: pl.DataFrame) -> pl.DataFrame:
    lengths = ints(rows, "end") - ints(rows, "start")
    is_stub = len(rows) > 1 and lengths[-1] < _STUB_SHARE * np.median(lengths[:-1])
    return rows.head(-1) if is_stub else rows


def _numbers(rows: pl.DataFrame) -> Ints | None:
    """The markers' step numbers, if each has one of its own."""

    def number(name: str) -> int:
        return int(found[1]) if (found := _NUMBER.search(name)) else -1

    own = ints(rows, "step") if "step" in rows.columns else per_name(rows["name"], number, np.int64)
    return own if own.min() >= 0 and len(set(own)) == len(own) else None


def _device_caught_up(trace: Trace, instants: Ints) -> Ints:
    """Returns when the device has finished all work launched before each instant."""
    launched = launch_times(trace, "start", NEVER)
    starts, ends = ints(trace.device, "start"), ints(trace.device, "end")
    in_steps = (launched >= instants[0]) & (launched < NEVER)
    if in_steps.any():
        launched = np.where(
            (launched == NEVER) & (starts < starts[in_steps].min()), -NEVER, launched
        )
    order = np.argsort(launched, kind="stable")
    finished = np.r_[-NEVER, np.maximum.accumulate(ends[order])]
    return np.asarray(np.maximum(instants, finished[np.searchsorted(launched[order], instants)]))
