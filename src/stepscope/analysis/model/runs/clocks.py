"""Puts the times of an attempt's processes on one clock, though theirs differ or were set."""

from statistics import median_low

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.trace.columns import ints
from stepscope.trace.intervals import Ints

SECOND = 10**9
MOST_SKEW_NS = 7200 * SECOND  # between the clocks of one job's machines
_LEAST_NS = 2 * SECOND  # clocks that are nearer than this count as one
_QUEUED_STEPS = 8  # by which a host may be ahead of its device, whose times the steps have
_COMPARED_STEPS = 100

Span = tuple[int, int]


class Clock(Struct, frozen=True):
    """Turns a process's wall clock into its attempt's, as that stood at the end."""

    jumps: tuple[tuple[int, int], ...] = ()  # the step after which it was set, and by how much
    ahead_ns: int = 0  # of the attempt's clock

    def at_end(self, ns: int) -> int:
        return ns - self.ahead_ns

    def in_step(self, ns: int, step: int | None) -> int:
        """Converts a reading from that step, or with None, from before the first."""
        return self.at_end(ns) + sum(by for at, by in self.jumps if step is None or step <= at)

    def convert(self, steps: pl.DataFrame) -> pl.DataFrame:
        shift = sum(((pl.col("step") <= at) * by for at, by in self.jumps), pl.lit(-self.ahead_ns))
        return steps.with_columns(pl.col("start_ns") + shift) if self != Clock() else steps


def find_jumps(steps: pl.DataFrame, pauses: pl.DataFrame) -> tuple[tuple[int, int], ...]:
    """Finds where the wall clock disagrees with the steps' lengths, which a steady clock gave."""
    numbers, times = ints(steps, "step"), ints(steps, "time_ns")
    gaps = np.diff(ints(steps, "start_ns")) - times[:-1]
    if not (suspects := np.flatnonzero(abs(gaps) > _LEAST_NS)).size:
        return ()
    paused = dict(pauses.group_by("step").agg(pl.sum("time_ns")).rows())
    is_timed, jumps = steps["excluded"].is_null().to_numpy(), []
    for at in suspects.tolist():
        step = int(numbers[at])
        pause = paused.get(step, 0)
        jump = int(gaps[at]) - pause
        near = times[max(at - _QUEUED_STEPS, 0) : at + _QUEUED_STEPS].sum() + pause
        # Beside an excluded step, a profiler may have taken time that the log does not give.
        is_accounted = is_timed[at : at + 2].all() and numbers[at + 1] == step + 1
        if abs(jump) > _LEAST_NS + near and (jump < 0 or is_accounted):
            jumps.append((step, jump))
    return tuple(jumps)


def find_offsets(ends: dict[int, pl.DataFrame]) -> dict[int, int]:
    """Returns how far each rank's clock is ahead of most ranks', from the steps that they share."""
    lead = max(ends.values(), key=len, default=pl.DataFrame())
    offsets = {rank: _offset(steps, lead) for rank, steps in ends.items()}
    # Of two clocks, the first rank's is taken.
    votes = list(offsets.values()) or [0]
    usual = median_low(votes if len(votes) % 2 else [votes[0], *votes])
    return {rank: ns - usual for rank, ns in offsets.items() if abs(ns - usual) > _LEAST_NS}


def _offset(steps: pl.DataFrame, lead: pl.DataFrame) -> int:
    both = steps.join(lead, on="step")
    if both.is_empty():
        return 0
    apart: Ints = ints(both, "end_ns") - ints(both, "end_ns_right")
    offset = int(np.median(apart))
    # Ranks that do not wait for each other drift apart, and pipelined ones are up to a step apart.
    scatter = 4 * np.median(abs(apart - offset)) + 2 * np.median(ints(both, "time_ns"))
    return offset if abs(offset) > scatter else 0


def first_ends(steps: pl.DataFrame) -> pl.DataFrame:
    """Returns what `find_offsets` needs of a rank's steps."""
    end = pl.col("start_ns") + pl.col("time_ns")
    return steps.head(_COMPARED_STEPS).select("step", "time_ns", end_ns=end)


def gap(first: Span, second: Span) -> int:
    """Returns the time between two spans, which is negative where they overlap."""
    return max(first[0] - second[1], second[0] - first[1])


def has_wall_clock(span: Span) -> bool:
    return span[0] > 10**9 * SECOND
