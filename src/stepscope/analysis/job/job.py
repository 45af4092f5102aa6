"""The model of a job, and all that follows from its ranks together, computed once."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from stepscope.analysis.job import pace
from stepscope.analysis.measure import lateness, machine, meter, stragglers
from stepscope.analysis.measure.actors import Iteration, Trainer, find_iteration
from stepscope.analysis.measure.goodput import Goodput, account
from stepscope.analysis.measure.hangs.state import RunState
from stepscope.analysis.measure.history import Pattern, StepHistory, read_history
from stepscope.analysis.measure.leaks import Leak, find_leaks
from stepscope.analysis.measure.memory import memory_usages
from stepscope.analysis.measure.pass_table import PassTable, find_pass_table
from stepscope.analysis.measure.pipeline import Pipeline, find_pipeline
from stepscope.analysis.model.discovery import discover
from stepscope.analysis.model.matching import Matching
from stepscope.analysis.model.mesh import Mesh
from stepscope.analysis.model.ranks import Rank, assign_ranks, missing_ranks, stack
from stepscope.analysis.model.runs.attempts import counted_logs, log_notices
from stepscope.analysis.model.runs.choice import TrainingRun
from stepscope.analysis.model.statistics import PartsMs, Times, mean_ms
from stepscope.analysis.rank.evidence import SCHEMA as EVIDENCE
from stepscope.analysis.rank.job_setup import Setup
from stepscope.analysis.rank.memory.usage import MemoryUsage
from stepscope.analysis.rank.window import Window
from stepscope.common.causes import MEASURED
from stepscope.common.errors import Notice
from stepscope.common.text import plural
from stepscope.trace.columns import ints
from stepscope.trace.meter_schema import MeterLog

_STEPS_NEAR_A_TRACE = 32
_HEAVY_OVERHEAD = 0.10


@dataclass(frozen=True)
class Job:
    # Their windows are of the training steps, or else of the function that took most time.
    ranks: list[Rank]
    functions: dict[str, list[Rank]]  # of each profiled function
    notices: list[Notice]
    logs: list[MeterLog]  # one a rank, with the attempts whose steps the figures take together
    snapshots: list[MemoryUsage] = field(default_factory=list)
    state: RunState = field(default_factory=RunState)
    stated_layout: dict[str, int] | None = None  # by `--layout`
    trainers: list[Trainer] = field(default_factory=list)  # if others trained beside this one
    _parts: dict[str, pl.DataFrame] = field(default_factory=dict, init=False)

    @cached_property
    def training(self) -> "Job":
        """The job that the report describes: beside metered steps, a function's calls are none."""
        if not (self.logs and self.function):
            return self
        return replace(self, ranks=[replace(rank, windows=()) for rank in self.ranks if rank.logs])

    @cached_property
    def meter(self) -> meter.MeterSummary | None:
        return meter.summarise(self.logs, self.mesh)

    @property
    def metered_ms(self) -> float:
        """The mean metered step, or 0 if there is none."""
        return (self.meter and self.meter.step_time_ms.mean) or 0

    @cached_property
    def iteration(self) -> Iteration | None:
        return find_iteration(self.meter, self.logs)

    @cached_property
    def starvation(self) -> list[machine.Starvation]:
        return machine.starvation(self.logs)

    @cached_property
    def history(self) -> StepHistory:
        return read_history(self.logs)

    @cached_property
    def metered_steps(self) -> pl.DataFrame:
        return lateness.metered_steps(self.logs) if self.logs else pl.DataFrame()

    @cached_property
    def profiled_steps(self) -> pl.DataFrame:
        """The steps that the logs leave out of `metered_steps` as a profiler ran in them."""
        return lateness.metered_steps(self.logs, "profiled") if self.logs else pl.DataFrame()

    @property
    def windows(self) -> list[Window]:
        return [window for rank in self.ranks for window in rank.windows]

    @cached_property
    def traced_ranks(self) -> list[Rank]:
        return [rank for rank in self.ranks if rank.windows]

    @cached_property
    def timed_ranks(self) -> list[Rank]:
        """The traced ranks that the overall figures come from."""
        ranks = [rank for rank in self.traced_ranks if len(rank.counted)]
        return [rank for rank in ranks if rank.marker] or ranks

    @cached_property
    def steps(self) -> pl.DataFrame:
        """The counted steps of `timed_ranks`, with a `rank` column."""
        frames = [r.counted.with_columns(rank=pl.lit(r.number, pl.Int64)) for r in self.timed_ranks]
        return stack(frames) if frames else pl.DataFrame(schema={"time": pl.Int64})

    @cached_property
    def evidence(self) -> pl.DataFrame:
        """The evidence of `timed_ranks`, with a `rank` column."""
        frames = (
            window.evidence.with_columns(rank=pl.lit(rank.number, pl.Int64))
            for rank in self.timed_ranks
            for window in rank.timed
        )
        return stack([pl.DataFrame(schema=EVIDENCE), *frames])

    def evidence_ms(self, cause: str, level: str = "total") -> float:
        """The time of one level of a cause's evidence, in a mean counted step."""
        rows = self.evidence.filter(cause=cause, level=level)
        return int(rows["ns"].sum()) / max(len(self.steps), 1) / 1e6

    @cached_property
    def setup(self) -> Setup:
        return Setup.of_all(window.setup for window in self.windows)

    @cached_property
    def is_starting_up(self) -> bool:
        """Most of the traced time is start-up, so the host's part says nothing of the loop."""
        return self.evidence_ms("startup") > mean_ms(self.steps, "time") / 2

    @cached_property
    def _discovered(self) -> tuple[Mesh, Matching]:
        return discover(self.traced_ranks, self.logs, self.stated_layout)

    @property
    def mesh(self) -> Mesh:
        return self._discovered[0]

    @property
    def matching(self) -> Matching:
        return self._discovered[1]

    @cached_property
    def hides_late_ranks(self) -> bool:
        """Whether a wait for a late rank may pass for a transfer."""
        is_matched = any(batch["wait"].count() for batch in self.matching.rows)
        return not is_matched or bool(missing_ranks(self.traced_ranks))

    @cached_property
    def workers(self) -> PassTable | None:
        return find_pass_table(self.timed_ranks, self.mesh, self.matching)

    @cached_property
    def pipeline(self) -> Pipeline | None:
        return find_pipeline(self.workers) if self.mesh.stages > 1 and self.workers else None

    @cached_property
    def lateness(self) -> pl.DataFrame:
        if self.mesh.stages > 1:
            return lateness.of_stages(self.steps, self.matching, self.mesh)
        return lateness.of_traces(self.steps, self.matching)

    @cached_property
    def stragglers(self) -> list[stragglers.Straggler]:
        """The late ranks among each set of peers, which do the same work."""
        on_devices = self.has_device or any(log.device for log in self.logs)
        jitter = stragglers.ON_DEVICES if on_devices else stragglers.ON_CPUS
        frames, found = (self.lateness, self.metered_steps, self.profiled_steps), []
        for peers in self.mesh.peers([rank.number for rank in self.ranks]):
            traced, timed, profiled = (
                each.filter(pl.col("rank").is_in(peers)) if len(each) else each for each in frames
            )
            found += stragglers.weigh(traced, timed, profiled, jitter)
        return found

    @cached_property
    def memory(self) -> list[MemoryUsage]:
        return memory_usages(self.ranks, self.snapshots)

    @cached_property
    def leaks(self) -> list[Leak]:
        return find_leaks(self.memory, self.logs)

    @cached_property
    def goodput(self) -> Goodput | None:
        return account(self.state) if self.state.attempts else None

    @cached_property
    def logged_causes(self) -> list[str]:
        """Those that the meter timed. Its steps then decide their cost, whatever a trace shows."""
        steps = self.metered_steps
        return [cause for cause in MEASURED if len(steps) and steps[cause].count()]

    @property
    def measured_ns(self) -> pl.Expr:
        """A step's waits that the meter times, which vary from step to step."""
        return pl.sum_horizontal(0, *(pl.col(cause).fill_null(0) for cause in self.logged_causes))

    @property
    def unmeasured_ns(self) -> pl.Expr:
        return pl.col("time") - self.measured_ns

    @cached_property
    def profiler_overhead(self) -> float | None:
        """How much longer traced steps are than metered ones, with the same waits for input."""
        if not (self.has_markers and len(self.steps) and len(self.metered_steps)):
            return None
        distance = (pl.col("step") - self.steps["step"][0]).abs()  # the run's pace may change
        near = self.metered_steps.filter(distance.rank("dense") <= _STEPS_NEAR_A_TRACE)
        rest, waits = self.unmeasured_ns, self.measured_ns
        usual, waited = near.select(usual=rest.median(), waited=waits.mean()).row(0)
        extra = self.steps.select(rest.mean()).item() - usual
        return float(extra / (usual + waited)) if usual + waited else None

    @property
    def is_slowed_by_profiler(self) -> bool:
        return (self.profiler_overhead or 0) > _HEAVY_OVERHEAD

    @property
    def untraced_slowdowns(self) -> list[Pattern]:
        """The slowdowns that began after the traced steps, which therefore do not show them."""
        if not (self.logs and len(self.steps)):
            return []
        last = ints(self.steps, "step").max()
        return [p for p in self.history.patterns if p.is_slowdown and p.from_step > last]

    @property
    def times_from(self) -> str:
        """What the report's step times are of: "meter", "trace", or a whole "capture"."""
        if self.meter and (self.meter.step_time_ms.count or not self.traced_ranks):
            return "meter"
        return "trace" if self.has_markers else "capture"

    @cached_property
    def times(self) -> Times:
        if self.meter and self.times_from == "meter":
            return self.meter.step_time_ms
        return Times.of(self.steps["time"])

    @cached_property
    def step_time(self) -> pace.StepTime:
        return pace.StepTime.of(self)

    @cached_property
    def breakdown(self) -> PartsMs:
        return pace.breakdown(self)

    @cached_property
    def loader(self) -> pace.Loader:
        return pace.Loader.of(self)

    @property
    def function(self) -> str | None:
        """The profiled function whose calls the steps are, if they are not training steps."""
        return self.traced_ranks[0].windows[0].function if self.traced_ranks else None

    @property
    def per_step(self) -> str:
        """The words that follow an amount which is a mean over the steps."""
        return "a call" if self.function else "a step" if self.has_markers else "in all"

    @property
    def has_markers(self) -> bool:
        return any(rank.marker for rank in self.traced_ranks)

    @property
    def has_device(self) -> bool:
        return any(window.device_events for window in self.windows)

    @property
    def sources(self) -> list[str]:
        traces = [window.identity.source for window in self.windows]
        return traces + [log.source for log in self.logs] + [each.source for each in self.snapshots]

    def table_parts(self, name: str) -> pl.DataFrame:
        """Every window's part of a table; `timed` marks those whose steps count overall."""
        if name not in self._parts:
            timed = {id(window) for rank in self.timed_ranks for window in rank.timed}
            self._parts[name] = stack(
                each.tables[name].with_columns(rank=rank.number, window=at, timed=id(each) in timed)
                for rank in self.ranks
                for at, each in enumerate(rank.windows)
            )
        return self._parts[name]


def gather(run: TrainingRun, notices: list[Notice]) -> Job:
    """Keeps profiled functions' calls apart from the run's steps and from each other."""
    windows, logs = run.windows, counted_logs(run.attempts)
    subjects: dict[str | None, list[Window]] = {}
    for window in windows:
        subjects.setdefault(window.function, []).append(window)
    assigned = {subject: assign_ranks(members) for subject, members in subjects.items()}
    lengths = {s: (s is None, sum(w.steps["time"].sum() for w in subjects[s])) for s in subjects}
    traced, rank_notices = assigned[max(lengths, key=lengths.__getitem__)] if windows else ([], [])
    if excluded := sum(len(rank.steps.filter("excluded", lost=False)) for rank in traced):
        message = (
            f"{plural(excluded, 'step')} left out of the statistics, as a warm-up, a cut edge or "
            "an inference server's prefill"
        )
        rank_notices.append(Notice("excluded_steps", None, excluded, message))
    ranks = {rank.number: rank for rank in traced}
    for log in (log for log in run.logs if len(log.steps)):
        rank = ranks.get(log.rank, Rank(log.rank))
        ranks[log.rank] = replace(rank, logs=(*rank.logs, log))
    functions = {name: found for name, (found, _) in assigned.items() if name is not None}
    notices = [*notices, *log_notices(run.logs, logs)]
    notices += [*(notice for each in windows for notice in each.notices), *rank_notices]
    return Job([ranks[n] for n in sorted(ranks)], dict(sorted(functions.items())), notices, logs)
