"""How long the mean step really takes, what its parts are, and the pace that its loader allows."""

import math
import sys
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Self

import polars as pl

from stepscope.analysis.measure import machine
from stepscope.analysis.model.statistics import PartsMs, mean_breakdown, mean_ms, to_ms
from stepscope.common.causes import MEASURED
from stepscope.common.records.log_events import LoaderStart, LoaderUse
from stepscope.trace.kernels.classes import ARITHMETIC_CLASSES

if TYPE_CHECKING:  # a job keeps what is worked out here
    from stepscope.analysis.job.job import Job

_MOST_SLOWED = 2  # times, by the profiler, where operators are tiny
# Beside a device, these fixes save host time too.
_ON_THE_HOST = ("fusion", "optimizer", "straggler", "bubble", "imbalance")

_NOTABLE_SHARE = 0.1  # of a step
_LEAST_STALLS = 2
_MOST_STEPS_APART = 32  # a loader at its limit stalls once in as many steps as it has workers
_BURSTY_SHARE = 0.8  # of the steps
_USUAL_WORKERS = 4
_DECODING_SHARE = 0.5  # of a core


@dataclass(frozen=True)
class PageFaults:
    """The kernel's time that a profiler adds to a step on a CPU.

    Its records fragment the heap, so new tensors need fresh pages. That slows mostly the work
    on attention's scores, which would then seem to gain far more from a fusion than it does.
    """

    ms: float
    share: float  # of the memory-bound operators' time
    pace: float  # as in `StepTime`, for a traced step without these faults

    @classmethod
    def of(cls, job: "Job", real_ms: float, traced_ms: float) -> Self | None:
        if job.has_device or traced_ms <= real_ms:
            return None
        profiled = job.profiled_steps.filter(pl.col("step").is_in(job.steps["step"].implode()))
        traced, usual = (to_ms(each["system"].mean()) for each in (profiled, job.metered_steps))
        if traced is None or usual is None or traced <= usual or not real_ms:
            return None
        bound = pl.col("ns").filter(~pl.col("name").is_in(ARITHMETIC_CLASSES))
        share = job.table_parts("classes").select((bound.sum() / pl.sum("ns")).fill_nan(0)).item()
        bound_ms = share * mean_ms(job.steps, "compute")
        ms = min(traced - usual, traced_ms - real_ms)
        return cls(ms, ms / max(bound_ms, ms), real_ms / (traced_ms - ms))

    def saving(self, traced_gain: float) -> float:
        return (traced_gain - min(self.share * traced_gain, self.ms)) * self.pace


@dataclass(frozen=True)
class StepTime:
    real_ms: float
    traced_ms: float
    has_device: bool = False
    waits_ms: float = 0  # for input and collections, which take as long with a profiler as without
    pace: float = 1  # the rest of a real step over the rest of a traced one
    overhead_ms: float = 0  # what the profiler added to the host's part, where that is much
    faults: PageFaults | None = None

    @classmethod
    def of(cls, job: "Job") -> Self:
        traced, metered = mean_ms(job.steps, "time"), job.metered_ms
        if job.function or not metered:  # a function's calls are not the meter's steps
            return cls(traced, traced)
        if not traced:
            return cls(metered, traced)
        metered -= sum(pattern.cost_ms for pattern in job.untraced_slowdowns)
        waits = max(sum(mean_ms(r.counted, cause) for cause in MEASURED) for r in job.timed_ranks)
        rest = job.metered_steps.select(job.unmeasured_ns).to_series()
        real_rest = min(to_ms(rest.mean()) or 0, metered)
        traced_rest = job.steps.select(job.unmeasured_ns.mean()).item() / 1e6
        if "input" not in job.logged_causes:  # the trace's wait then stands for all steps'
            waited = min(mean_ms(job.steps, "input"), real_rest)
            real_rest, traced_rest = real_rest - waited, traced_rest - waited
        if real_rest > traced_rest:  # on a CPU, all work keeps step with the machine's speed
            usual = 0 if job.has_device else min(real_rest, to_ms(rest.median()) or 0)
            real_rest = max(usual, traced_rest)
        pace = real_rest / traced_rest if traced_rest > 0 else 1
        overhead = 0.0
        if job.is_slowed_by_profiler:
            overhead = min(traced_rest - real_rest, mean_ms(job.steps, "host"))
            if not job.has_device:  # operators are slowed too, but a long gap has no events
                gaps_ms = job.evidence_ms("host", "long_gaps")
                overhead = min(overhead, max(mean_ms(job.steps, "host") - gaps_ms, 0))
        faults = PageFaults.of(job, real_rest, traced_rest)
        return cls(metered, traced, job.has_device, waits, pace, overhead, faults)

    def saving(self, kind: str, traced_gain: float) -> float:
        """Returns what a gain on the traced steps is worth on real ones."""
        gain = traced_gain
        if kind == "host":
            left = (self.traced_ms - gain) * min(self.pace, 1) / _MOST_SLOWED
            return min(gain - max(min(self.overhead_ms, gain), 0), self.real_ms - left)
        if self.faults and kind == "attention":
            gain = self.faults.saving(gain)
        elif kind in _ON_THE_HOST or not (self.has_device or kind in MEASURED):
            waits = min(self.waits_ms, gain) * (kind == "straggler")
            gain = waits + (gain - waits) * self.pace
        if gain >= self.real_ms:
            gain *= min(self.real_ms / (self.traced_ms or 1), 1)
        return min(gain, self.real_ms)

    def after(self, kind: str, traced_gain: float) -> Self:
        saving = self.saving(kind, traced_gain)
        return replace(
            self,
            real_ms=self.real_ms - saving,
            traced_ms=self.traced_ms - traced_gain,
            overhead_ms=max(self.overhead_ms - max(traced_gain - saving, 0), 0),
        )


def starved_ms(job: "Job") -> float:
    """Returns what the wait for a core costs a step. A device loses only the time that it idles."""
    if not (job.starvation and job.meter):
        return 0
    share, step_ms = fmean(each.share for each in job.starvation), job.metered_ms
    if not job.meter.device:
        return share * step_ms
    parts = job.breakdown
    if parts["compute"] is None:  # then only the wait for input is known to be idle time
        return min(share * step_ms, job.meter.input_wait_ms or 0)
    return min(share * step_ms, (parts["host"] or 0) + (parts["input"] or 0))


def breakdown(job: "Job") -> PartsMs:
    """Returns the parts of the mean step. A meter decides its length and its wait for input."""
    traced = mean_breakdown(job.steps)
    if job.function or traced["compute"] is None or not (job.meter and job.metered_ms):
        return traced
    step, parts = job.step_time, {part: ms or 0 for part, ms in traced.items()}
    waiting = parts.pop("input")
    waiting = waiting if job.meter.input_wait_ms is None else job.meter.input_wait_ms
    left = max(job.metered_ms - waiting, 0)
    parts["host"] -= step.overhead_ms
    if job.has_device:  # the device's work takes as long with a profiler as without
        parts["host"] -= min(parts["host"], max(sum(parts.values()) - left, 0))
    elif job.is_slowed_by_profiler:
        excess = max(sum(parts.values()) - left, 0)
        parts["compute"] = max(parts["compute"] - excess, parts["compute"] / _MOST_SLOWED)
    scale = min(left / (sum(parts.values()) or 1), max(step.pace, 1))
    parts = {part: ms * scale for part, ms in parts.items()} | {"input": waiting}
    unseen = round(left + waiting - sum(parts.values()), 6)  # no traced step shows it
    parts["other"] += max(unseen, 0)
    return {part: parts[part] for part in traced}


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
    def of(cls, job: "Job") -> Self:
        steps = job.metered_steps if "input" in job.logged_causes else job.steps
        if later := job.untraced_slowdowns:  # it bounds savings, which are at the earlier pace
            steps = steps.filter(pl.col("step") < min(each.from_step for each in later))
        if "input" not in steps.columns or not steps["input"].count():
            return cls(None, False, 0, 0, 0, 0)
        step_ms = mean_ms(steps, "time")
        waits = pl.col("input").mean().over("rank")
        own = steps.filter(waits == waits.max())  # the slowest loader sets every rank's pace
        log = next((log for log in job.logs if log.rank == own["rank"][0]), None)
        attempts = log.attempts if log else ()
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
        if producing := job.evidence_ms("input", "producing"):
            pace, has_workers = min(producing, step_ms), True
        wait = mean_ms(own, "input")
        found = cls(workers, has_workers, wait, step_ms - wait, pace, restarts_ms)
        if not log:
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
