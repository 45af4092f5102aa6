"""One rank's linked trace and steps. It owns the tables that follow, and computes each once."""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import polars as pl

from stepscope.trace import vocabulary
from stepscope.trace.beside import shared_property
from stepscope.trace.checks.losses import leave_out_incomplete
from stepscope.trace.columns import ints, named, of_kind
from stepscope.trace.derived.attribution import Attribution, attribute
from stepscope.trace.derived.breakdown import (
    Breakdown,
    collective_waits,
    split_time,
    step_times,
)
from stepscope.trace.derived.collectives import list_collectives
from stepscope.trace.derived.compute import ComputeWork, compute_work
from stepscope.trace.derived.loading import input_rows, loading_time
from stepscope.trace.derived.overheads import Overheads, find_overheads
from stepscope.trace.derived.passes import blocked_time, find_passes
from stepscope.trace.derived.steps import Steps, find_steps
from stepscope.trace.excerpt import cut
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask
from stepscope.trace.links import launch_times
from stepscope.trace.schema import Trace


@dataclass(frozen=True, kw_only=True)
class RankTrace(Trace):
    steps: Steps

    @classmethod
    def of(cls, linked: Trace, marker: re.Pattern[str] | None = None) -> Self:
        tables = {field.name: getattr(linked, field.name) for field in fields(Trace)}
        return cls(**tables, steps=leave_out_incomplete(linked, find_steps(linked, marker)))

    def __getstate__(self) -> dict[str, object]:
        """The derived tables are quicker to make again than to send or store."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def only(self, numbers: Collection[int] | None) -> Self:
        """Returns a trace of just these consecutive steps, with their events; for None, all."""
        if numbers is None:
            return self
        table = self.steps.table.filter(pl.col("step").is_in(list(numbers)))
        span = (table["opens"][0], table["end"][-1]) if len(table) else (1, 0)
        return replace(cut(self, *span), steps=replace(self.steps, table=table))

    @shared_property
    def counted_work(self) -> Mask:
        """The device's work that belongs to a counted step: by its launch, else by its start."""
        steps, launched = self.steps, launch_times(self, "start", NEVER)
        by_launch = (launched < NEVER) & steps.on_host_clock
        by_start = steps.on_device.holds(ints(self.device, "start"))
        return np.where(by_launch, steps.on_host.holds(launched), by_start)

    @shared_property
    def paused_work(self) -> Mask:
        """The device's work that was launched in a pause, such as evaluation."""
        return self.steps.paused.holds(launch_times(self, "start", NEVER))

    @shared_property
    def inner_ranges(self) -> Mask:
        """The host's ranges that name a part of a step, and not a step or a phase of the run."""
        host, counted = self.host, self.steps.counted
        longest = (ints(counted, "end") - ints(counted, "opens")).max(initial=0)
        is_inside = ints(host, "end") - ints(host, "start") <= 2 * longest
        return np.asarray(of_kind(host, "range") & ~named(host, vocabulary.STEP_RANGE) & is_inside)

    @shared_property
    def input_rows(self) -> Mask:
        return input_rows(self)

    @shared_property
    def loading(self) -> Intervals:
        """When training waits for data."""
        return loading_time(self)

    @shared_property
    def collective_waits(self) -> tuple[Ints, Ints, Ints]:
        return collective_waits(self)

    @shared_property
    def breakdown(self) -> Breakdown:
        return split_time(self)

    @shared_property
    def step_times(self) -> pl.DataFrame:
        return step_times(self)

    @shared_property
    def attribution(self) -> Attribution:
        return attribute(self, self.steps)

    @shared_property
    def passes(self) -> pl.DataFrame:
        return find_passes(self)

    @shared_property
    def blocked(self) -> Intervals:
        return blocked_time(self)

    @shared_property
    def collectives(self) -> pl.DataFrame:
        return list_collectives(self)

    @shared_property
    def overheads(self) -> Overheads:
        return find_overheads(self, self.steps.startup.time)

    @shared_property
    def computing(self) -> Intervals:
        """With no device: the time in operators, less that of the compiler, which records some."""
        if len(self.device) or self.breakdown.parts is None:
            return Intervals.of()
        return self.breakdown.parts["compute"] - self.overheads.time

    @shared_property
    def compute(self) -> ComputeWork:
        return compute_work(self, self.steps.thread, self.computing)
