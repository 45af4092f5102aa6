"""Finds the ranks that others wait for, and tells them from those that were late by chance."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from stepscope.analysis.measure import lateness
from stepscope.analysis.model.statistics import mean_ms
from stepscope.common.causes import MEASURED, OF_LATENESS, WORTHWHILE_SHARE

# How far healthy ranks differ in one step, as a share of it. Ranks on CPUs share cores and memory.
ON_DEVICES = 0.02
ON_CPUS = 0.07
_GROSS_SHARE = 0.15
_SLOWER_CORE = 0.6  # the most by which work takes longer there
_SLOWER_ALIKE = 0.4
# Shares of a step. Healthy ranks that share cores differ by several percent, so lateness alone
# must be larger than lateness that a measured wait for input or a collection explains.
_STEADY_SHARE = 0.08
_MOVING_SHARE = 0.15
_MOVING_JITTERS = 6
_MOVING_JITTERS_OF_CPU_TIME = 4
_MOST_STEPS = 0.75
_ALIKE_SHARE = 0.8  # of the latest rank's lateness
_STEPS_TO_CLEAR_A_RANK = 8
_STEPS_AROUND_A_TRACE = 32  # a rank may have become slow only shortly before the capture


def culprits(excess: Mapping[int, float], least: float = 0, alike: float = 0.5) -> list[int]:
    """Returns the ranks whose excess reaches `least`, and the share `alike` of the largest.

    The excess may be over a typical rank or over the rank's own past, in any unit. Ranks that are
    alike are named together, since fixing one of them alone would gain little.
    """
    floor = max(least, alike * max(excess.values(), default=0))
    return sorted(rank for rank, amount in excess.items() if amount >= floor)


@dataclass(frozen=True)
class Straggler:
    """Ranks that keep the others waiting. Times are for a step, and are the latest rank's."""

    ranks: list[int]
    cause: str | None
    pattern: str  # "steady", "intermittent", or "moving" where the ranks take turns
    late_ms: float
    extra_ms: dict[str, float]  # by cause, over a typical rank
    step_ms: float
    late_steps: int
    steps: int
    metered: bool = False  # it is from the logs, not from a trace

    @property
    def is_conclusive_without_trace(self) -> bool:
        return self.pattern == "moving" or self.cause in MEASURED


def weigh(
    traced: pl.DataFrame, timed: pl.DataFrame, profiled: pl.DataFrame, usual: float
) -> list[Straggler]:
    """Weighs the traces' lateness against the logs' steps. `usual` is the jitter.

    A few traced steps tell the cause. The metered steps around them tell whether it lasts.
    """
    is_brief = not traced.is_empty() and traced["step"].n_unique() <= _STEPS_AROUND_A_TRACE
    excused = _on_slower_cores(traced, timed) if is_brief and usual == ON_CPUS else set()

    def unexcused(found: list[Straggler]) -> list[Straggler]:
        return [each for each in found if each.cause in MEASURED or set(each.ranks) - excused]

    in_traces = unexcused(find_stragglers(traced, usual))
    if timed.is_empty() or timed["rank"].n_unique() < 2:
        return _joined(in_traces, [])
    in_logs = find_stragglers(lateness.of_meter(timed), usual, has_cpu_time=True)
    near = lateness.around(timed, profiled, _STEPS_AROUND_A_TRACE)
    both = lateness.with_traced(lateness.of_meter(near), traced) if len(traced) else None
    if both is None or near["step"].n_unique() < _STEPS_TO_CLEAR_A_RANK:
        return _joined(in_traces, in_logs)
    in_both = unexcused(find_stragglers(both, usual))
    if len(near) == len(timed):
        in_logs = [each for each in in_logs if each.is_conclusive_without_trace] or in_both
    lasting = [each.ranks for each in in_both]
    suspects = in_traces or find_stragglers(traced, None)
    in_traces = [
        each
        for each in suspects
        if each.ranks in lasting
        or (each in in_traces and (each.cause in MEASURED or not _logs_see(each, timed, profiled)))
    ]
    return _joined(in_traces, in_logs)


def _joined(traced: list[Straggler], metered: list[Straggler]) -> list[Straggler]:
    return [replace(each, metered=True) for each in metered] + traced


def _logs_see(traced: Straggler, timed: pl.DataFrame, profiled: pl.DataFrame) -> bool:
    """Logs can clear a rank only of lateness that they would show. Some waits are not timed."""
    if profiled.is_empty() or profiled["waited"].null_count():
        return traced.cause == "compute" and not timed["cpu"].null_count()
    in_logs = find_stragglers(lateness.of_meter(profiled), None)
    return any(each.ranks == traced.ranks for each in in_logs)


def find_stragglers(
    steps: pl.DataFrame, usual: float | None = ON_DEVICES, has_cpu_time: bool = False
) -> list[Straggler]:
    """Judges a frame of `lateness`. With no `usual` jitter, chance is not ruled out."""
    if steps.is_empty() or steps["rank"].n_unique() < 2:
        return []
    # Each rank is set against the typical one; of two, that is the quicker.
    amounts = pl.col("late", *OF_LATENESS).fill_null(0)
    steps = steps.with_columns(amounts - amounts.quantile(0.5, "lower").over("step"))
    ranks = steps.group_by("rank").agg(
        amounts.mean() / 1e6,
        often=(pl.col("late") > _STEADY_SHARE / 2 * pl.col("time")).mean(),
        steps=pl.len(),
        stalls=(pl.col("input") > _STEADY_SHARE / 2 * pl.col("time")).sum(),
    )
    step_ms = mean_ms(steps, "time")
    ranks = ranks.with_columns(amounts - amounts.quantile(0.5, "lower"))
    ranks = ranks.sort("late", "rank", descending=[True, False])
    steady = (pl.col("often") >= _MOST_STEPS) & (pl.col("late") >= _STEADY_SHARE * step_ms)
    # A collection will recur. One stall in a loader may have been chance.
    recurs = (pl.col("stalls") != 1) | (pl.col("steps") < 3)
    measured = pl.max_horizontal("gc", pl.col("input") * recurs)
    explained = pl.min_horizontal(measured, "late") >= WORTHWHILE_SHARE * step_ms
    explained &= measured >= pl.col("late") / 2
    if usual is not None:
        late_ranks = ranks.filter(steady)["rank"].to_list()
        steady = pl.col("rank").is_in(_stands_out(steps, late_ranks, usual))
    moving = partial(_moving, steps, step_ms, usual or 0, has_cpu_time)
    suspects = ranks.filter(steady | explained)
    blamed = culprits(dict(suspects.select("rank", "late").rows()), alike=_ALIKE_SHARE)
    suspects = suspects.filter(pl.col("rank").is_in(blamed))
    if not 0 < len(suspects) <= len(ranks) / 2:
        return moving()
    named = [_named(blamed, suspects.row(0, named=True), step_ms)]
    if not _takes_turns(steps, suspects, step_ms):
        return named
    # Others' jitter in compute does not make one rank's wait for input or collections move.
    if (found := moving()) or (cause := named[0].cause) not in MEASURED:
        return found
    through_cause = steps.with_columns(late=pl.min_horizontal("late", cause))
    return [] if _takes_turns(through_cause, suspects, step_ms) else named


def _latest(steps: pl.DataFrame) -> pl.DataFrame:
    """The row of each step's latest rank."""
    return steps.sort("late", "rank").group_by("step").last()


def _takes_turns(steps: pl.DataFrame, suspects: pl.DataFrame, step_ms: float) -> bool:
    """Whether most lateness is that of ranks other than the few that would be named."""
    latest = _latest(steps).filter(pl.col("late") >= _STEADY_SHARE * step_ms * 1e6)
    theirs = latest.filter(pl.col("rank").is_in(suspects["rank"].implode()))
    return len(latest) >= 3 and float(theirs["late"].sum()) < 0.7 * float(latest["late"].sum())


def _cause(extra: dict[str, float], late_ms: float) -> str | None:
    # A measured wait or pause also slows what follows it, so it wins over compute and host.
    for candidates, share in ((MEASURED, 0.5), (OF_LATENESS, 0.1)):
        cause = max(candidates, key=extra.__getitem__)
        if extra[cause] >= share * late_ms:
            return cause
    return None


def _named(numbers: list[int], latest: dict[str, float], step_ms: float) -> Straggler:
    late, extra = latest["late"], {cause: latest[cause] for cause in OF_LATENESS}
    pattern = "steady" if latest["often"] >= _MOST_STEPS else "intermittent"
    counts = round(latest["often"] * latest["steps"]), int(latest["steps"])
    return Straggler(numbers, _cause(extra, late), pattern, late, extra, step_ms, *counts)


def _moving(
    steps: pl.DataFrame, step_ms: float, usual: float, has_cpu_time: bool
) -> list[Straggler]:
    latest = _latest(steps)
    late, extra = mean_ms(latest, "late"), {cause: mean_ms(latest, cause) for cause in OF_LATENESS}
    cause = _cause(extra, late)
    share = _STEADY_SHARE if cause in MEASURED else _MOVING_SHARE
    # Ranks that lose their cores take turns too. CPU time shows less of that, but still some.
    does_more = has_cpu_time and extra["compute"] >= late / 2
    jitters = _MOVING_JITTERS_OF_CPU_TIME if does_more else _MOVING_JITTERS
    least = share if cause in MEASURED else max(share, jitters * usual)
    late_steps = latest.filter(pl.col("late") >= share * step_ms * 1e6)
    if cause in MEASURED:
        late_steps = late_steps.filter(pl.col(cause) >= pl.col("late") / 2)
    ranks = late_steps["rank"].unique().sort().to_list()
    often = len(late_steps) >= (2 if cause in MEASURED else max(3, _MOST_STEPS * len(latest)))
    if len(ranks) < 2 or not often or late < least * step_ms:
        return []
    return [Straggler(ranks, cause, "moving", late, extra, step_ms, len(late_steps), len(latest))]


def _stands_out(steps: pl.DataFrame, ranks: list[int], jitter: float) -> list[int]:
    """Returns those of `ranks` whose lateness against the others is beyond chance.

    It must exceed the usual `jitter`, which counts when steps are few, and this job's own scatter.
    """
    is_suspect = pl.col("rank").is_in(ranks)
    usual = steps.filter(~is_suspect).group_by("step").agg(usual=pl.col("late").median())
    shares = (steps.filter(is_suspect).join(usual, on="step")).select(
        "rank", share=(pl.col("late") - pl.col("usual")) / pl.col("time").mean()
    )
    count, root = pl.len(), pl.len().sqrt()
    # One step in which a rank is later still is no reason for doubt.
    share = pl.col("share").clip(upper_bound=2 * pl.col("share").median())
    student_t = 3 + 12 / count  # about one chance in a thousand, and one in a hundred of 3 steps
    is_steady = share.mean() >= student_t * share.std().fill_null(0) / root
    is_gross = share.min() >= max(_GROSS_SHARE, 4 * jitter)
    verdicts = shares.group_by("rank").agg(
        late=(share.mean() >= 4 * jitter / root) & (is_steady | is_gross)
    )
    return verdicts.filter("late")["rank"].to_list()


def _on_slower_cores(traced: pl.DataFrame, timed: pl.DataFrame) -> set[int]:
    """Returns the CPU ranks whose operators and Python are slower alike, and not by much.

    A core that is shared runs like that for seconds. More work or a blocked call slows just one.
    Traced times include waits for a core, which can hide more work; the logs' CPU time does not.
    """
    parts, cpu = pl.col("compute", "host"), pl.col("cpu")
    least, most = pl.min_horizontal(parts), pl.max_horizontal(parts)
    alike = _growth(traced, parts).filter(least > _SLOWER_ALIKE * most, most < _SLOWER_CORE)
    do_more = _growth(timed, cpu).filter(cpu >= _SLOWER_CORE)["rank"] if len(timed) else ()
    return set(alike["rank"]) - set(do_more)


def _growth(steps: pl.DataFrame, times: pl.Expr) -> pl.DataFrame:
    """By what share each rank's median exceeds that of a typical rank."""
    ranks = steps.group_by("rank").agg(times.median())
    return ranks.with_columns((times / times.quantile(0.5, "lower") - 1).fill_nan(0))
