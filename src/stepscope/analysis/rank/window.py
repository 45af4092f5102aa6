"""The first pass: all that is kept of one rank's capture window once its events are gone."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from stepscope.analysis.batches import SpilledTables, SpillFile
from stepscope.analysis.rank.evidence import find_evidence
from stepscope.analysis.rank.job_setup import Setup
from stepscope.analysis.rank.memory import capture
from stepscope.analysis.rank.memory.usage import MemoryUsage
from stepscope.analysis.rank.tables import TABLES, needed
from stepscope.common.errors import Notice
from stepscope.common.text import format_ms, plural
from stepscope.trace.beside import in_pairs
from stepscope.trace.columns import in_categories, ints
from stepscope.trace.derived.breakdown import totals
from stepscope.trace.derived.passes import timed_passes
from stepscope.trace.derived.steps import REPEATS
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import Identity

RECORD_GRAPH_NODES = "record with nsys profile --cuda-graph-trace=node"
_NOTABLE_SHARE = 0.1  # of a step


@dataclass(frozen=True, kw_only=True)
class Window:
    identity: Identity
    index: int  # among the traces of its file
    span: tuple[int, int]  # first event to last, on the wall clock
    marker: str | None
    function: str | None
    numbered: bool
    steps: pl.DataFrame  # the trace's `step_times`
    event_count: int
    device_events: int
    totals: dict[str, int] | None
    setup: Setup
    frames: Mapping[str, pl.DataFrame]  # behind the properties below
    memory: MemoryUsage | None
    tables: Mapping[str, pl.DataFrame]
    notices: tuple[Notice, ...]
    # Where there is room to keep them: all its events, or else those of its central steps.
    whole: RankTrace | None = None
    excerpt: RankTrace | None = None

    @property
    def evidence(self) -> pl.DataFrame:
        return self.frames["evidence"]

    @property
    def collectives(self) -> pl.DataFrame:
        return self.frames["collectives"]

    @property
    def passes(self) -> pl.DataFrame | None:
        """Its forward and backward passes, kept only where the rank communicates."""
        return self.frames.get("passes")

    def lacking(self, tables: Collection[str]) -> set[str]:
        return needed(tables, self.device_events > 0) - set(self.tables)

    def spilled(self, spill_file: SpillFile) -> "Window":
        return replace(
            self,
            frames=SpilledTables(self.frames, spill_file),
            tables=SpilledTables(self.tables, spill_file),
        )


def summarise(trace: RankTrace, index: int, tables: Collection[str]) -> Window:
    steps = trace.steps
    filled = [table for table in (trace.host, trace.device, trace.marks) if len(table)]
    first = min((int(ints(table, "start").min()) for table in filled), default=0)
    last = max((int(ints(table, "end").max()) for table in filled), default=0)
    wanted = [name for name in TABLES if name in needed(tables, len(trace.device) > 0)]
    makers = [find_evidence, *(TABLES[name].of_trace for name in wanted)]
    rows = len(trace.host) + len(trace.device)
    evidence, *made = in_pairs(rows, lambda make: make(trace), makers)
    return Window(
        identity=trace.identity,
        index=index,
        span=(trace.identity.origin_ns + first, trace.identity.origin_ns + last),
        marker=steps.marker,
        function=steps.function,
        numbered=steps.numbered,
        steps=trace.step_times,
        event_count=rows,
        device_events=len(trace.device),
        totals=totals(trace),
        setup=Setup.of(trace),
        frames={"evidence": evidence, "collectives": trace.collectives}
        | ({"passes": timed_passes(trace)} if len(trace.collectives) else {}),
        memory=capture.of_trace(trace),
        tables=dict(zip(wanted, made, strict=True)),
        notices=(*trace.notices, *steps.notices, *_caveats(trace)),
    )


def with_tables(window: Window, trace: RankTrace, tables: Collection[str]) -> Window:
    made = {name: TABLES[name].of_trace(trace) for name in window.lacking(tables)}
    return replace(window, tables={**window.tables, **made})


def _caveats(trace: RankTrace) -> Iterator[Notice]:
    steps, source = trace.steps, trace.identity.source
    if trace.cut_short and steps.markers_only:
        message = (
            "the cut left no step whole, so there is no breakdown, and step times are the host's "
            "alone: too short if it ran ahead of a device"
        )
        yield Notice("truncated", source, 1, message)
    if steps.marker == REPEATS:
        message = (
            "no step markers, so each repeat of the sequence of work is taken for a step; "
            "name a marker with --marker"
        )
        yield Notice("steps_inferred", None, 1, message)
    if steps.prefill:
        times = ints(trace.step_times.filter(pl.col("step").is_in(steps.prefill)), "time")
        message = (
            f"{plural(len(times), 'step')} with prefill took a median of "
            f"{format_ms(float(np.median(times)) / 1e6)}; the figures are those of decoding alone"
        )
        yield Notice("prefill", source, len(times), message)
    step_ns = steps.on_device.total / max(len(steps.counted), 1)
    if steps.startup.time.total > _NOTABLE_SHARE * step_ns:
        causes = sorted(steps.startup.by_cause.items(), key=lambda item: -item[1].total)
        spent = ", ".join(f"{format_ms(time.total / 1e6)} {cause}" for cause, time in causes)
        yield Notice("start_up", source, 1, f"start-up, which no finding counts: {spent}")
    graphs = trace.device.select("start", "end").filter(in_categories(trace.device, "graph"))
    if (ints(graphs, "end") - ints(graphs, "start")).sum() > _NOTABLE_SHARE * steps.on_device.total:
        message = f"the kernels inside CUDA graphs were not recorded: {RECORD_GRAPH_NODES}"
        yield Notice("opaque_graphs", source, len(graphs), message)
