"""Finds where a profiler lost events. The time of lost work would pass for the host's fault."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from stepscope.common.errors import Notice
from stepscope.common.text import format_ranks, plural
from stepscope.trace import vocabulary
from stepscope.trace.checks import launches
from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.derived.steps import Steps, mark_unlike
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask, distinct
from stepscope.trace.links import busy_time, launch_times, launching_operators
from stepscope.trace.schema import Trace

_NEGLIGIBLE_SHARE = 0.05  # of the steps' time, that lost work may have taken
_REMEDY = (
    "To record them whole, profile fewer steps, let the profiler warm up for a step first, and "
    "wait for the device before it stops"
)

_LEAST_SILENT_SHARE = 0.1  # of the launches
_FEWEST_SILENT = 20
_MOST_JUMPS = 3


@dataclass(frozen=True)
class _Loss:
    what: str
    count: int
    steps: Mask  # those that it touches
    blind: Intervals  # when the device seems idle, but may have run lost work


def leave_out_incomplete(trace: Trace, steps: Steps) -> Steps:
    """Excludes the steps that lost events. If all did, and much may be hidden, only times stay."""
    if trace.cut_short or not len(steps.table):  # a cut file's steps have passed a stricter test
        return steps
    if not (losses := [loss for loss in _find(trace, steps) if loss.count]):
        return steps
    table, count = steps.table, sum(loss.count for loss in losses)
    blind = Intervals.union([loss.blind for loss in losses]) - busy_time(trace.device)
    hidden = blind.time_within(table["start"], table["end"])
    lost = np.any([hidden > 0, *(loss.steps for loss in losses)], axis=0)
    if not lost.any():
        return steps
    excluded = lost | table["excluded"].to_numpy()
    if not (trace.recorded_steps or steps.function or steps.prefill):
        # An edge may only have seemed long beside steps that lost their work.
        before, now = (
            mark_unlike(trace, rows, steps.marker)["excluded"].to_numpy()
            for rows in (table, table.filter(~lost))
        )
        excluded[~lost] &= ~before[~lost] | now
    # Work that ran after all that was recorded leaves no gap to measure, but a step too short.
    is_much = count > _NEGLIGIBLE_SHARE * trace.device["launch"].n_unique()
    ends_early = steps.marker and is_much and blind.holds([NEVER - 1])[0]
    if not excluded.all():
        steps = replace(steps, table=table.with_columns(excluded=excluded, lost=lost))
        numbers = format_ranks(table["step"].filter(lost).to_list())
        outcome = f"{plural(int(lost.sum()), 'step')} ({numbers}) left out of the statistics"
    elif ends_early or hidden.sum() > _NEGLIGIBLE_SHARE * Intervals.of_rows(table).total:
        steps = replace(steps, markers_only=True)
        outcome = "no step is whole, so there is no breakdown, and step times may be too short"
    else:
        outcome = "the device's idle time is hardly affected, so the figures were kept"
    evidence = "; ".join(loss.what for loss in losses)
    message = f"the profiler lost events ({evidence}): {outcome}. {_REMEDY}"
    notice = Notice("lost_events", trace.identity.source, count, message)
    return replace(steps, notices=(*steps.notices, notice))


def _find(trace: Trace, steps: Steps) -> list[_Loss]:
    opens, closes = ints(steps.table, "opens"), ints(steps.table, "closes")

    def touching(on_host: Intervals) -> Mask:
        return np.asarray((on_host.time_within(opens, closes) > 0) & steps.on_host_clock)

    def of_calls(rows: Mask, noun: str, what: str) -> _Loss:
        times = ints(trace.host, "start")[rows]
        touched = touching(Intervals.of(times, times + 1))
        return _Loss(
            f"{plural(len(times), noun)} {what}", len(times), touched, _blind(trace, times)
        )

    skipped = _before_lost_markers(steps)
    count = int(skipped.sum())
    losses = [
        _Loss(f"{plural(count, 'gap')} in the steps' numbers", count, skipped, Intervals.of())
    ]
    if trace.device.is_empty():
        return losses
    gaps, none = Intervals.of_rows(trace.gaps), np.zeros(len(opens), bool)
    unlaunched, unrecorded = launches.lost_launches(trace)
    graphs, in_graphs = launches.partial_graphs(trace)
    silent = _silent_operators(trace, opens if steps.on_host_clock else opens[:0], closes)
    # Work with no launch is waited for by no step, so it may run on in later ones.
    running = Intervals.of_rows(trace.device, unlaunched)
    blurred = touching(unrecorded) | (running.time_within(*steps.table["start", "end"]) > 0)
    count, holes = int(unlaunched.sum()), len(gaps.starts)
    return [
        *losses,
        of_calls(launches.without_work(trace), "launch call", "with no device work"),
        of_calls(silent, "operator", "with none of the usual launches"),
        _Loss(
            f"the launch of {plural(count, 'device event')}",
            count,
            blurred,
            _idle_before(trace, unlaunched),
        ),
        _Loss(f"some kernels of {plural(graphs, 'CUDA graph')}", graphs, none, in_graphs),
        _Loss(f"{plural(holes, 'gap')} in the device's work", holes, none, gaps),
    ]


def _idle_before(trace: Trace, work: Mask) -> Intervals:
    """Without the work's launch, nothing tells whether the host was late."""
    if not work.any():
        return Intervals.of()
    starts, reach = ints(trace.device, "start"), np.maximum.accumulate(ints(trace.device, "end"))
    return Intervals.of(np.r_[starts[:1], reach[:-1]][work], starts[work])


def _before_lost_markers(steps: Steps) -> Mask:
    """A step runs to the next marker, so it takes in one whose marker is lost."""
    table = steps.table
    if not steps.numbered or steps.function or len(table) < 2:
        return np.zeros(len(table), bool)
    skips = np.r_[np.diff(ints(table, "step")) > 1, False]
    lengths = ints(table, "closes") - ints(table, "opens")
    if 2 * skips.sum() > len(skips):  # the numbers count something else, such as samples
        return np.zeros(len(table), bool)
    return np.asarray(skips & (lengths > 1.5 * np.median(lengths[~skips])))


def _blind(trace: Trace, times: Ints) -> Intervals:
    """When work that was launched at these times would have run: between its neighbours."""
    if not len(times):
        return Intervals.of()
    host, launched = trace.host, launch_times(trace, "start", NEVER)
    work = trace.device.select("start", "end").with_columns(launched=launched)
    work = work.filter(pl.col("launched") < NEVER).sort("launched")
    after = np.searchsorted(ints(work, "launched"), times)
    begins = np.maximum(times, follow(ints(work, "end"), after - 1, -NEVER))
    resumes = np.append(ints(work.select(pl.col("start").cum_min(reverse=True)), "start"), NEVER)
    syncs = host.filter(of_kind(host, "api") & named(host, vocabulary.DEVICE_SYNCHRONIZE)).sort(
        "start"
    )
    drained = np.append(ints(syncs, "end"), NEVER)[np.searchsorted(ints(syncs, "start"), times)]
    return Intervals.of(begins, np.minimum(resumes[after], drained))


def _silent_operators(trace: Trace, opens: Ints, closes: Ints) -> Mask:
    """Finds operators that lost both launch and work, as all do once the profiler's buffers fill.

    They launch elsewhere in the trace, and here lie in one stretch with no call into the runtime.
    Stretch n ends with the nth call.
    """
    host = trace.host
    starts, silent = ints(host, "start"), np.zeros(len(host), bool)
    api = np.flatnonzero(of_kind(host, "api"))
    if not len(api):
        return silent
    api = api[np.argsort(starts[api], kind="stable")]
    ticks, is_operator = starts[api], of_kind(host, "operator")
    per_step = np.searchsorted(ticks, closes[: len(opens)]) - np.searchsorted(ticks, opens)
    is_uneven = len(opens) > 1 and per_step.min() <= (1 - _LEAST_SILENT_SHARE / 2) * per_step.max()
    suspects = _suspect_stretches(trace, api, is_operator)
    if not (is_uneven or suspects):
        return silent
    launching = launching_operators(trace)
    names = host["name"].gather(launching[launching >= 0]).unique()
    loading = Intervals.of_rows(host, named(host, vocabulary.INPUT))
    rows = np.flatnonzero(is_operator & host["name"].is_in(names.implode()).to_numpy())
    rows = rows[~loading.holds(starts[rows])]
    stretches = np.searchsorted(ticks, starts[rows])
    is_quiet = np.append(ticks, NEVER)[stretches] > ints(host, "end")[rows]
    rows, stretches = rows[is_quiet], stretches[is_quiet]
    quiet = pl.DataFrame(
        {
            "row": rows,
            "name": host["name"].gather(rows),
            "step": np.searchsorted(opens, starts[rows], side="right") - 1,
            "stretch": stretches,
        }
    )
    for stretch, (fewest, most) in suspects.items():
        always_launches = (pl.col("stretch") == stretch).all().over("name")
        found = ints(quiet.filter(always_launches), "row")
        silent[found] = fewest <= len(found) <= most
    if is_uneven:
        quiet = quiet.filter(pl.col("step") >= 0, pl.Series(starts[rows] < closes[-1]))
        silent[_in_hollow_steps(trace, quiet, opens, closes)] = True
    return silent


def _suspect_stretches(trace: Trace, api: Ints, is_operator: Mask) -> dict[int, tuple[int, int]]:
    """Yields each stretch with the fewest and most silent operators that would show a loss."""
    # A capture may open with work on the CPU, such as building the model.
    at_first = max(_FEWEST_SILENT, int(_LEAST_SILENT_SHARE * len(trace.device)))
    bounds = {0: (at_first, NEVER), len(api): (_FEWEST_SILENT, NEVER)}
    if not trace.shares_host:  # in between, the calls' own numbers must leave room for the lost
        ids = ints(trace.host, "correlation")[api]
        jumps = np.diff(ids) * (ids[:-1] >= 0)
        large = np.flatnonzero(jumps > _FEWEST_SILENT)
        for index in large[np.argsort(jumps[large])[-_MOST_JUMPS:]].tolist():
            bounds[index + 1] = _FEWEST_SILENT, int(jumps[index])
    starts = ints(trace.host, "start")
    edges, operators = np.r_[-NEVER, starts[api], NEVER], starts[is_operator]
    return {
        stretch: (fewest, most)
        for stretch, (fewest, most) in bounds.items()
        if ((operators > edges[stretch]) & (operators < edges[stretch + 1])).sum() >= fewest
    }


def _in_hollow_steps(trace: Trace, quiet: pl.DataFrame, opens: Ints, closes: Ints) -> Ints:
    """A step is hollow if its longest quiet row stands out, and it has that much less work."""
    quiet = quiet.with_columns(length=pl.len().over("step", "stretch"))
    longest = np.zeros(len(opens), np.int64)
    np.maximum.at(longest, ints(quiet, "step"), ints(quiet, "length"))
    calls = distinct(ints(trace.device, "launch"))
    launched = np.sort(follow(ints(trace.host, "start"), calls, NEVER))
    launches = np.searchsorted(launched, closes) - np.searchsorted(launched, opens)
    is_usual = longest <= 2 * longest.min()
    usual, extra = np.median(launches[is_usual]), longest - longest.min()
    hollow = ~is_usual & (extra >= _LEAST_SILENT_SHARE * usual) & (usual - launches >= extra / 2)
    steps = ints(quiet, "step")
    return ints(quiet.filter(hollow[steps] & (ints(quiet, "length") == longest[steps])), "row")
