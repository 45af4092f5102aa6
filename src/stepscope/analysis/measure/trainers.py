"""Trainers of one launch that share no process group: an actor and a critic, or a sweep's jobs."""

from collections.abc import Sequence

from msgspec import Struct

from stepscope.analysis.measure.meter import summarise
from stepscope.analysis.model.runs.attempts import counted_logs
from stepscope.analysis.model.runs.choice import TrainingRun
from stepscope.common.records.log_events import Launch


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
