"""Runs the script once, with edits, under the guard, and reads what the run left."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from stepscope.analysis.measure.anomalies import key_of
from stepscope.analysis.measure.change_causes import compile_times
from stepscope.launch.guard import TrialError, run_trial
from stepscope.launch.hooks import with_plugin
from stepscope.readers import meter_log
from stepscope.tuning import patches, probes, records
from stepscope.tuning.numerics import Updates
from stepscope.tuning.patches import Files
from stepscope.tuning.records import Request, Survey, Update

CHECKED_STEPS = 8
_TRACED, _UNTRACED = ["--steps=6:9"], ["--profiler=none", "--no-report"]


class BudgetError(Exception):
    """The time for tuning is over."""


@dataclass(frozen=True)
class TimedStep:
    start_s: float  # since the launch
    ms: float
    input_ms: float


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    ranks: list[dict[int, TimedStep]]  # each one's timed steps, by their place in the run
    steps: int  # timed or not
    peak_memory_bytes: int | None
    compiling_s: dict[int, float] = field(default_factory=dict)  # by the place of its step

    def timed(self, places: Sequence[int]) -> list[TimedStep]:
        """Returns the slowest rank's steps."""
        ranks = [[rank[n] for n in places if n in rank] for rank in self.ranks]
        if not ranks or not all(ranks):
            raise TrialError(f"the script ended after {self.steps} steps, which is too few to time")
        return max(ranks, key=lambda steps: fmean(step.ms for step in steps))

    def step_ms(self, places: Sequence[int]) -> float:
        """The mean, since a loader's workers make most steps quick and some slow."""
        return fmean(step.ms for step in self.timed(places))

    def input_share(self, places: Sequence[int]) -> float:
        waits = (fmean(rank[n].input_ms for n in places if n in rank) for rank in self.ranks)
        return min(self.step_ms(places), max(waits)) / self.step_ms(places)

    def startup_s(self, places: Sequence[int]) -> float:
        """The time before these steps, beyond that of steps at their pace, and later compiling."""
        later = sum(seconds for n, seconds in self.compiling_s.items() if n > places[0])
        return self.timed(places)[0].start_s - places[0] * self.step_ms(places) / 1000 + later


def steady(window: range, *runs: TimedRun) -> Sequence[int]:
    """Leaves out the steps in which any run compiled, as for its first evaluation."""
    return [n for n in window if not any(n in run.compiling_s for run in runs)] or window


@dataclass(frozen=True)
class Check:
    run: TimedRun
    updates: Updates
    survey: Survey


@dataclass
class Runner:
    program: list[str]
    nproc: int | None
    folder: Path
    budget_s: float
    online: bool = False

    def __post_init__(self) -> None:
        self._deadline, self._count = time.monotonic() + self.budget_s, 0

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self, files: Files, limit_s: float) -> Check:
        """Runs a few steps with chance taken out, and records their updates."""
        with self._run(files, CHECKED_STEPS, limit_s, check=True) as (run, folder):
            updates = read_updates(folder)
            if not updates:
                raise TrialError(
                    "it stepped no optimizer of torch.optim, and tune needs one to compare updates"
                )
            seen = (folder / records.SURVEY).read_bytes()
            return Check(run, updates, msgspec.json.decode(seen, type=Survey))

    def time(self, files: Files, steps: int, limit_s: float) -> TimedRun:
        with self._run(files, steps, limit_s) as (run, _):
            return run

    def diagnose(self, files: Files, steps: int, limit_s: float) -> tuple[TimedRun, dict[str, Any]]:
        """The run and its report, which is empty if none could be made."""
        with self._run(files, steps, limit_s, report=True) as (run, folder):
            report = folder / "run" / "report.json"
            return run, json.loads(report.read_bytes()) if report.exists() else {}

    @contextmanager
    def _run(
        self, files: Files, steps: int, limit_s: float, check: bool = False, report: bool = False
    ) -> Iterator[tuple[TimedRun, Path]]:
        if self.seconds_left <= 0:
            raise BudgetError
        self._count += 1
        folder, log = self.folder / "running", self.folder / "logs" / f"{self._count:03}.txt"
        log.parent.mkdir(exist_ok=True)
        (folder / "edited").mkdir(parents=True)
        patches.write(files, folder / "edited")
        options = [f"--stop-after={steps}", *(_TRACED if report else _UNTRACED)]
        options += [f"--nproc={self.nproc}"] if self.nproc else []
        request = Request(str(folder), str(Path.cwd()), check)
        environment = with_plugin(os.environ, probes.__name__)
        environment[records.PROBES] = msgspec.json.encode(request).decode()
        if check:  # the order of a set of strings, as in a vocabulary
            environment.setdefault("PYTHONHASHSEED", "0")
        try:
            start_ns, limit_s = time.time_ns(), min(limit_s, self.seconds_left)
            run_trial(options, self.program, environment, folder, log, self.online, limit_s)
        except TrialError as error:
            raise (error if self.seconds_left > 0 else BudgetError) from None
        else:
            yield _read(folder / "run", start_ns), folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def read_updates(folder: Path) -> Updates:
    updates: Updates = {}
    names = (path.stem.split("_") for path in folder.glob("update_*"))
    for rank, number in sorted((int(rank), int(number)) for _, rank, number in names):
        content = (folder / f"update_{rank}_{number}.msgpack").read_bytes()
        updates.setdefault(rank, []).append(msgspec.msgpack.decode(content, type=Update))
    return updates


def _read(folder: Path, start_ns: int) -> TimedRun:
    seconds, ranks, count, peak = (time.time_ns() - start_ns) / 1e9, [], 0, 0
    compiling: dict[int, float] = {}
    for log in map(meter_log.read, folder.glob("meter_rank_*.jsonl")):
        steps, places = {}, {}
        for place, row in enumerate(log.steps.iter_rows(named=True)):
            places[key_of(row["attempt"], row["step"])] = place
            peak = max(peak, row.get("peak_memory_bytes") or 0)
            if not row["excluded"]:
                start_s, input_ms = (row["start_ns"] - start_ns) / 1e9, (row["input_ns"] or 0) / 1e6
                steps[place] = TimedStep(start_s, row["time_ns"] / 1e6, input_ms)
        for key, ns in compile_times(log).items():
            if key in places:
                compiling[places[key]] = max(compiling.get(places[key], 0), ns / 1e9)
        if places:
            ranks.append(steps)
            count = max(count, len(places))
    return TimedRun(seconds, ranks, count, peak or None, compiling)
