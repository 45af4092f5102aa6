"""What the waits for input show of the loader: its workers, and the pace that it allows."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.measure import machine
from stepscope.analysis.model.statistics import mean_ms
from stepscope.common.records.log_events import LoaderStart, LoaderUse

_NOTABLE_SHARE = 0.1  # of a step
_LEAST_STALLS = 2
_MOST_STEPS_APART = 32  # a loader at its limit stalls once in as many steps as it has workers
_BURSTY_SHARE = 0.8  # of the steps
_USUAL_WORKERS = 4
_DECODING_SHARE = 0.5  # of a core


@dataclass(frozen=True)
class Loader:
    workers: int | None  # None if their number is not known
    has_workers: bool  # as far as the run shows
    wait_ms: float
    rest_ms: float  # of a step
    pace_ms: float  # what its workers need for a step's batches, if that shows; else 0
    restarts_ms: float  # of the wait: for workers that each epoch starts anew
    cores: float | None = None  # of one rank
    cpu_share: float | None = None  # of a core, that one loading process needs
    use: LoaderUse | None = None

    @classmethod
    def of(cls, job: Job) -> Self:
        steps = job.metered_steps if "input" in job.logged_causes else job.steps
        if "input" not in steps.columns or not steps["input"].count():
            return cls(None, False, 0, 0, 0, 0)
        step_ms = mean_ms(steps, "time")
        waits = pl.col("input").mean().over("rank")
        own = steps.filter(waits == waits.max())  # the slowest loader sets every rank's pace
        attempts = [each for log in job.logs if log.rank == own["rank"][0] for each in log.attempts]
        starts = [event for each in attempts for event in each.events_of(LoaderStart)]
        setup, workers = job.setup, starts[-1].details.workers if starts else None
        if workers is None and setup.loads_in_process and not setup.loads_in_workers:
            workers = 0
        anew = [
            e.step + at for e in starts[1:] if e.step and not e.details.persistent for at in (0, 1)
        ]
        restarts = own.filter(pl.col("step").is_in(anew if workers else []))
        usual = own.join(restarts, on="step", how="anti")
        restarts_ms = max(mean_ms(own, "input") - mean_ms(usual, "input"), 0) * bool(len(usual))
        stalls = len(usual.filter(pl.col("input") >= _NOTABLE_SHARE * step_ms * 1e6))
        is_bursty = _LEAST_STALLS <= stalls <= _BURSTY_SHARE * len(usual)
        has_workers = bool(workers) or (workers is None and (setup.loads_in_workers or is_bursty))
        # Workers that are awaited again and again have no time to spare.
        is_at_limit = (
            has_workers
            and stalls >= max(_LEAST_STALLS, len(usual) / max(_MOST_STEPS_APART, workers or 0))
            and mean_ms(usual, "input") >= _NOTABLE_SHARE * step_ms
        )
        pace = step_ms - restarts_ms if is_at_limit else 0
        if producing := job.evidence.filter(cause="input", level="producing")["ns"].sum():
            pace, has_workers = min(int(producing) / len(job.steps) / 1e6, step_ms), True
        wait = mean_ms(own, "input")
        found = cls(workers, has_workers, wait, step_ms - wait, pace, restarts_ms)
        if not (log := next((log for log in job.logs if log.rank == own["rank"][0]), None)):
            return found
        use = machine.loader_use(log)
        share = machine.loading_cpu_share(log, use) if workers == 0 or use else None
        return replace(found, cores=machine.cores_of(log, job.logs), cpu_share=share, use=use)

    @property
    def work_ms(self) -> float:
        """The time that a step's batches take with today's workers, or with one if it has none."""
        is_serial = self.workers == 0
        return self.pace_ms or (self.wait_ms if is_serial else self.wait_ms + self.rest_ms)

    @property
    def needed(self) -> int:
        """How many workers would keep up; or how many times today's, if those are not known."""
        today = self.workers or 1
        least = 1 if self.workers == 0 else today + 1
        return max(math.ceil(today * self.work_ms / max(self.rest_ms, 1e-3)), least)

    @property
    def advised(self) -> int:
        """The next number to try. Far more would need cores that the job may not have."""
        most = max(_USUAL_WORKERS, 2 * (self.workers or 0))
        return min(self.needed if self.has_workers else most, most, self.room)

    @property
    def room(self) -> int:
        """How many workers the cores can run. One that mostly waits for storage needs few."""
        if self.cores is None or (self.cpu_share is None and not self.workers):
            return sys.maxsize
        share = 1 if self.cpu_share is None else self.cpu_share
        if share < _DECODING_SHARE:
            return math.floor(self.cores / max(share, 0.01))
        return math.floor(self.cores) if self.cores >= 2 else 0  # the trainer needs one too

    @property
    def is_decoding(self) -> bool | None:
        """Whether loading mostly computes, rather than waits for what it reads."""
        is_known = self.cpu_share is not None and (self.workers == 0 or self.pace_ms)
        return (self.cpu_share or 0) >= _DECODING_SHARE if is_known else None

    @property
    def floor_ms(self) -> float:
        """The shortest step with the advised workers."""
        if self.advised <= (self.workers or 0):
            return 0  # the fix is to make loading cheaper
        work_ms = self.work_ms * (self.workers or 1)
        on_cores = (work_ms * (self.cpu_share or 0) + self.rest_ms) / (self.cores or math.inf)
        return max(work_ms / self.advised, on_cores if self.is_decoding else 0)
