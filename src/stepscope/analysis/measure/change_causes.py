"""What lies behind a change in the step time: a part of the step, some ranks, or recompiles."""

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
from stepscope.common.text import format_ms
from stepscope.trace.meter_schema import AMOUNT, REGION, MeterLog

_MEASURED = ("compile", "input", "gc")
_TIMES = {"time": "time_ns", "input": "input_ns", "gc": "gc_ns", "cpu": "cpu_ns"}
_TIMES |= {"waited": "waited_ns"}
_WORK = {AMOUNT + "tokens": "tokens", AMOUNT + "samples": "samples", "model_flops": "FLOPs"}
_MOST = 0.5
_WHOLE_REGION = 0.7
_COMPILE = "compile"


class Recompile(Struct, kw_only=True):
    attempt: int
    step: int | None
    cost_ms: float  # on the rank that took longest, with its backward graph
    function: str | None
    file: str | None
    line: int | None
    guard: str | None
    ranks: list[int]
    hit_limit: bool = False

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
                entry = found.setdefault(
                    (attempt.index, event.step, made.file, made.line, made.compile_id),
                    Recompile(
                        attempt=attempt.index,
                        step=event.step,
                        cost_ms=0,
                        function=named.function,
                        file=named.file,
                        line=named.line,
                        guard=_without_id(made.guard),
                        ranks=[],
                        hit_limit=made.hit_limit,
                    ),
                )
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


def _without_id(guard: str | None) -> str | None:
    """torch starts it with the earlier compile's id, such as "0/1: "."""
    head, _, rest = (guard or "").partition(": ")
    return rest if head.replace("/", "").isdecimal() else guard


class ChangeCause(NamedTuple):
    before_ms: float
    after_ms: float
    part: str  # "compile", "input", "gc", "communication", "work", or "step" for all the rest
    share: float  # of the change
    ranks: list[int]
    reach: float  # the share of the ranks whose steps changed; all, if they wait for each other
    region: str | None = None
    work: tuple[str, float] | None = None  # what a step has more or less of, and by what factor


def blame(logs: list[MeterLog], series: Series, changes: Sequence[Anomaly]) -> list[ChangeCause]:
    if not changes:
        return []
    levels = [_levels(log, series, changes) for log in logs]
    frames = (
        [
            pl.from_dicts([rank[at][side] for rank in levels], infer_schema_length=None)
            for side in (0, 1)
        ]
        for at in range(len(changes))
    )
    ranks = pl.Series("rank", [log.rank for log in logs])
    return [_blame(before, after, ranks) for before, after in frames]


def _levels(
    log: MeterLog, series: Series, changes: Sequence[Anomaly]
) -> list[tuple[dict[str, float], dict[str, float]]]:
    """Returns this rank's figures for a usual step and a changed one, for each change."""
    steps = log.steps
    columns = {short: name for short, name in _TIMES.items() if name in steps.columns}
    columns |= {name: name for name in steps.columns if name in _WORK or name.startswith(REGION)}
    places = [each for change in changes for each in (change.usual, change.changed)]
    wanted = series.keys[np.concatenate(places)]
    rows, found = locate(keys_of(steps.select("attempt", "step")), wanted)
    values = steps[list(columns.values())][rows].cast(pl.Float64).fill_null(0).to_numpy()
    compiling = compile_times(log)
    values = np.c_[values, [compiling.get(key, 0) for key in wanted.tolist()]]
    edges = np.cumsum([len(each) for each in places])[:-1]
    pieces = [v[f] for v, f in zip(np.split(values, edges), np.split(found, edges), strict=True)]
    levels = []
    for change, usual, changed in zip(changes, pieces[::2], pieces[1::2], strict=True):
        before = after = np.zeros(values.shape[1])
        if len(usual) and len(changed):
            before, after = change.centre(usual), change.centre(changed)
            if change.sampled:  # one rank may feel in the next step what another does in this
                after = before + (changed - before).sum(axis=0) / change.sampled
        names = [*columns, _COMPILE]
        old, new = (dict(zip(names, each.tolist(), strict=True)) for each in (before, after))
        levels.append((old, new))
    return levels


def _blame(before: pl.DataFrame, after: pl.DataFrame, ranks: pl.Series) -> ChangeCause:
    """The frames have a row a rank."""
    before, after = before.fill_null(0), after.fill_null(0)
    growth = after - before
    lead = int(np.abs(growth["time"].to_numpy()).argmax())
    # From here on a fall is read as a rise.
    sign = np.sign(growth["time"][lead]) or 1
    grown = {name: growth[name].to_numpy() * sign for name in growth.columns}
    whole = grown["time"][lead] or 1
    slower = grown["time"] >= _MOST * whole
    old, new = (
        float(np.median(each["time"].to_numpy()[slower | ~slower.any()]))
        for each in (before, after)
    )

    part = max(_MEASURED, key=lambda name: grown[name].max() * (1 + (name == _COMPILE)))
    amounts = grown[part]
    if amounts.max() < _MOST * whole:
        part, amounts = "step", grown["time"] - sum(grown.get(n, 0) for n in (*_MEASURED, "waited"))
        if amounts.max() < _MOST * whole and "waited" in grown and grown["waited"].min() > 0:
            part, amounts = "communication", grown["waited"]
        elif not np.any(grown.get("waited", 0)) and grown["cpu"].max() >= _MOST * whole:
            amounts = grown["cpu"]  # with no waits logged, only CPU time tells the ranks apart
    blamed = culprits(dict(zip(ranks, amounts, strict=True)))
    guilty = ranks.is_in(blamed).to_numpy()
    share = float(np.clip(np.median(amounts[guilty | ~guilty.any()]) / (abs(new - old) or 1), 0, 1))
    found = ChangeCause(old / 1e6, new / 1e6, part, share, blamed, slower.mean())
    regions = [
        name.removeprefix(REGION)
        for name in grown
        if name.startswith(REGION) and guilty.any()
        if grown[name][guilty].mean() >= _WHOLE_REGION * whole
    ]
    found = found._replace(region=max(regions, key=lambda name: name.count("/"), default=None))
    for column, unit in _WORK.items() if part in ("step", "communication") else ():
        was, now = (float(each[column].sum()) if column in grown else 0 for each in (before, after))
        is_known = min(was, now, old, new) > 0 and new != old
        if is_known and np.log(now / was) / np.log(new / old) >= _MOST:
            return found._replace(part="work", work=(unit, now / was))
    return found
