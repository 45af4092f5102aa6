"""What lies behind a change in the step time: a part of the step, some ranks, or recompiles."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.analysis.measure.anomalies import Anomaly, Series, key_of, keys_of, locate
from stepscope.analysis.measure.stragglers import culprits
from stepscope.common.records.log_events import Compile
from stepscope.common.shifts import Floats
from stepscope.common.text import format_ms
from stepscope.trace.meter_schema import AMOUNT, REGION, MeterLog

_MEASURED = ("compile", "input", "gc")
_TIMES = ("time", "input", "gc", "cpu", "waited")
_WORK = {AMOUNT + "tokens": "tokens", AMOUNT + "samples": "samples", "model_flops": "FLOPs"}
_MOST = 0.5
_WHOLE_REGION = 0.7
_EARLIER_ID = re.compile(r"^\d[\d/]*: ")  # of a compile, such as "0/1: ", with which a guard starts


class Recompile(Struct, kw_only=True):
    attempt: int
    step: int | None
    cost_ms: float = 0  # on the rank that took longest, with its backward graph
    function: str | None
    file: str | None
    line: int | None
    guard: str | None
    ranks: list[int] = []
    hit_limit: bool

    @property
    def place(self) -> str:
        where = f" ({PurePath(self.file).name}:{self.line})" if self.file else ""
        return f"{self.function or 'a function'}{where}"

    @property
    def message(self) -> str:
        when = "Before the first step," if self.step is None else f"Step {self.step:,}"
        why = f": {self.guard}" if self.guard else ""
        if self.hit_limit:
            return f"{when} reached the limit of recompiles for {self.place}{why}"
        return f"{when} recompiled {self.place} in {format_ms(self.cost_ms)}{why}"


def recompiles(logs: list[MeterLog]) -> list[Recompile]:
    """Lists them in order. Ranks that recompile one function in one step make one entry."""
    found: dict[tuple[object, ...], Recompile] = {}
    for log in logs:
        for attempt in log.attempts:
            events, costs = attempt.events_of(Compile), defaultdict[object, int](int)
            for event in events:
                costs[event.details.compile_id or event.start_ns] += event.time_ns or 0
            for event in (e for e in events if e.details.recompile and not e.details.backward):
                made = named = event.details
                if made.hit_limit:  # torch names the function only where it compiles it
                    frame = f"{(made.compile_id or '').partition('/')[0]}/0"
                    named = next((e.details for e in events if e.details.compile_id == frame), made)
                entry = Recompile(
                    attempt=attempt.index,
                    step=event.step,
                    function=named.function,
                    file=named.file,
                    line=named.line,
                    guard=made.guard and _EARLIER_ID.sub("", made.guard),
                    hit_limit=made.hit_limit,
                )
                key = attempt.index, event.step, made.file, made.line, made.compile_id
                entry = found.setdefault(key, entry)
                entry.cost_ms = max(entry.cost_ms, costs[made.compile_id or event.start_ns] / 1e6)
                entry.ranks = sorted({*entry.ranks, log.rank})
    return sorted(found.values(), key=lambda each: (each.attempt, each.step or 0))


def compile_times(log: MeterLog) -> dict[int, int]:
    """The nanoseconds of all compiling, by the key of its step."""
    times: dict[int, int] = defaultdict(int)
    for attempt in log.attempts:
        for event in attempt.events_of(Compile):
            if event.step is not None:
                times[key_of(attempt.index, event.step)] += event.time_ns or 0
    return times


class ChangeCause(NamedTuple):
    before_ms: float
    after_ms: float
    part: str  # "compile", "input", "gc", "communication", "work", or "step" for all the rest
    share: float  # of the change
    ranks: list[int]
    reach: float  # the share of the ranks whose steps changed; all, if they wait for each other
    region: str | None
    work: tuple[str, float] | None = None  # what a step has more or less of, and by what factor


def blame(logs: list[MeterLog], series: Series, changes: Sequence[Anomaly]) -> list[ChangeCause]:
    if not changes:
        return []
    regions = dict.fromkeys(REGION + name for log in logs for name in log.regions)
    columns = [*(f"{name}_ns" for name in _TIMES), *_WORK, *regions]
    names, ranks = [*_TIMES, *_WORK, *regions, "compile"], [log.rank for log in logs]
    by_change = np.stack([_levels(log, series, changes, columns) for log in logs], axis=-1)
    return [
        _blame(dict(zip(names, before, strict=True)), dict(zip(names, after, strict=True)), ranks)
        for before, after in by_change
    ]


def _levels(
    log: MeterLog, series: Series, changes: Sequence[Anomaly], columns: list[str]
) -> Floats:
    """Returns for each change a usual step and a changed one: these columns, then compiling."""
    steps, compiling = log.steps, compile_times(log)
    places = [each for change in changes for each in (change.usual, change.changed)]
    wanted = series.keys[np.concatenate(places)]
    rows, found = locate(keys_of(steps), wanted)
    values = np.zeros((len(wanted), len(columns) + 1))
    logged = [at for at, name in enumerate(columns) if name in steps.columns]
    values[:, logged] = steps[[columns[at] for at in logged]][rows].cast(pl.Float64).fill_null(0)
    values[:, -1] = [compiling.get(key, 0) for key in wanted.tolist()]
    edges = np.cumsum([len(each) for each in places])[:-1]
    pieces = [v[f] for v, f in zip(np.split(values, edges), np.split(found, edges), strict=True)]
    levels = np.zeros((len(changes), 2, values.shape[1]))
    for level, change, usual, changed in zip(
        levels, changes, pieces[::2], pieces[1::2], strict=True
    ):
        if len(usual) and len(changed):
            before, after = change.centre(usual), change.centre(changed)
            if change.sampled:  # one rank may feel in the next step what another does in this
                after = before + (changed - before).sum(axis=0) / change.sampled
            level[:] = before, after
    return levels


def _blame(before: dict[str, Floats], after: dict[str, Floats], ranks: list[int]) -> ChangeCause:
    """The arrays have an entry a rank."""
    largest = max(after["time"] - before["time"], key=abs)
    # From here on a fall is read as a rise.
    grown = {name: (after[name] - before[name]) * (np.sign(largest) or 1) for name in before}
    whole = abs(largest) or 1
    slower = grown["time"] >= _MOST * whole
    old, new = (float(np.median(each["time"][slower | ~slower.any()])) for each in (before, after))

    part = max(_MEASURED, key=lambda name: grown[name].max() * (2 if name == "compile" else 1))
    amounts = grown[part]
    if amounts.max() < _MOST * whole:
        part, amounts = "step", grown["time"] - sum(grown[name] for name in (*_MEASURED, "waited"))
        if amounts.max() < _MOST * whole and grown["waited"].min() > 0:
            part, amounts = "communication", grown["waited"]
        elif not grown["waited"].any() and grown["cpu"].max() >= _MOST * whole:
            amounts = grown["cpu"]  # with no waits logged, only CPU time tells the ranks apart
    blamed = culprits(dict(zip(ranks, amounts, strict=True)))
    guilty = np.isin(ranks, blamed)
    share = float(np.clip(np.median(amounts[guilty | ~guilty.any()]) / (abs(new - old) or 1), 0, 1))
    regions = [
        name.removeprefix(REGION)
        for name in grown
        if name.startswith(REGION) and blamed
        if grown[name][guilty].mean() >= _WHOLE_REGION * whole
    ]
    region = max(regions, key=lambda name: name.count("/"), default=None)
    found = ChangeCause(old / 1e6, new / 1e6, part, share, blamed, slower.mean(), region)
    for column, unit in _WORK.items() if part in ("step", "communication") else ():
        was, now = float(before[column].sum()), float(after[column].sum())
        is_known = min(was, now, old, new) > 0 and new != old
        if is_known and np.log(now / was) / np.log(new / old) >= _MOST:
            return found._replace(part="work", work=(unit, now / was))
    return found
