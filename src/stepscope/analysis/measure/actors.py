"""Jobs of several actors: the parts of an RL iteration, and trainers that ran side by side."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from stepscope.analysis.measure.meter import MeterSummary, summarise, timed_steps
from stepscope.analysis.model.runs.attempts import counted_logs
from stepscope.analysis.model.runs.choice import TrainingRun
from stepscope.common.markers import GENERATED, REWARD, ROLLOUT, WAITING, WEIGHT_SYNC
from stepscope.common.records.log_events import ActorWork, Launch
from stepscope.trace.columns import ints
from stepscope.trace.intervals import Intervals
from stepscope.trace.meter_schema import MeterLog

UPDATE = "update"
_NAMED = (ROLLOUT, REWARD, WEIGHT_SYNC, WAITING)


class Iteration(Struct):
    parts_ms: dict[str, float]  # they add up to the mean step; the update is what is left
    generated_tokens_per_s: float | None  # over the whole step
    is_apart: bool  # other processes generate, while this one waits


def find_iteration(meter: MeterSummary | None, logs: list[MeterLog]) -> Iteration | None:
    if meter is None or not (step_ms := meter.step_time_ms.mean):
        return None
    parts = dict.fromkeys(_NAMED, 0.0)
    for region in meter.regions:
        *outer, name = region.name.split("/")
        if name in parts:
            parts[name] += region.mean_ms
            if holder := next((each for each in reversed(outer) if each in parts), None):
                parts[holder] -= region.mean_ms
    elsewhere, tokens = _others_work(logs[0]) if parts[WAITING] else ({}, 0)
    # Work that runs beside the update, or beside other work, holds up no more than the wait.
    scale = min(parts[WAITING] / (sum(elsewhere.values()) or 1), 1)
    for name, ms in elsewhere.items():
        parts[name] += scale * ms
        parts[WAITING] -= scale * ms
    if not parts[ROLLOUT]:
        return None
    parts[UPDATE] = step_ms - sum(parts.values())
    known = {name: ms for name, ms in parts.items() if ms > 1e-6}
    rate = meter.rates.get(GENERATED) or 1000 * tokens / step_ms or None
    return Iteration(known, rate, ROLLOUT in elsewhere)


def _others_work(log: MeterLog) -> tuple[dict[str, float], float]:
    """Returns other actors' ms in each part of a timed step, and the tokens that they generated."""
    events = [event for each in log.attempts for event in each.events_of(ActorWork)]
    if not events or WAITING not in log.regions:
        return {}, 0
    steps = timed_steps(log, "start_ns", "time_ns")
    begins = np.array([event.start_ns for event in events])
    ends = begins + [event.time_ns or 0 for event in events]
    starts, times = ints(steps, "start_ns"), ints(steps, "time_ns")
    is_logged = starts + times // 2 <= ends.max()  # the last calls may not have been
    starts, stops = starts[is_logged], (starts + times)[is_logged]
    if not len(starts):
        return {}, 0
    parts, found = np.array([event.details.part for event in events]), {}
    for part in set(_NAMED).intersection(parts.tolist()):
        working = Intervals.of(begins[parts == part], ends[parts == part])
        found[part] = float(working.time_within(starts, stops).mean()) / 1e6
    in_steps = np.searchsorted(starts, ends) > np.searchsorted(stops, ends)
    tokens = in_steps @ np.array([event.details.generated_tokens for event in events])
    return found, float(tokens) / len(starts)


class Trainer(Struct):
    run: int  # for `--run`
    is_reported: bool
    pid: int | None
    ranks: int
    steps: int
    step_time_ms: float | None  # the mean
    input_wait_ms: float | None
    samples_per_s: float | None
    tokens_per_s: float | None


def find_trainers(found: Sequence[TrainingRun], chosen: TrainingRun) -> list[Trainer]:
    """Returns the chosen run and those that the same `stepscope run` started, if there are any."""
    runs = {n: run for n, run in enumerate(found, 1) if run.attempts}
    own = next((n for n, run in runs.items() if run is chosen), None)
    if own is None or len(runs) == 1:
        return []
    leads = {n: run.attempts[-1].lead for n, run in runs.items()}
    launches = {n: {event.start_ns for event in lead.events(Launch)} for n, lead in leads.items()}
    trainers = []
    for n, run in runs.items():
        stepped = counted_logs(run.attempts)
        if launches[n] & launches[own] and (meter := summarise(stepped)):
            figures = meter.step_time_ms.mean, meter.input_wait_ms
            rates = meter.rates["samples"], meter.rates["tokens"]
            counts = leads[n].start.pid, len(stepped), meter.steps
            trainers.append(Trainer(n, n == own, *counts, *figures, *rates))
    return trainers if trainers[1:] else []
