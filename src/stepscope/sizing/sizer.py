"""Answers for one GPU model, from runs of the script on its virtual twin."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import NamedTuple

import msgspec
import polars as pl
from msgspec.structs import replace

from stepscope.analysis.estimate import estimate_step
from stepscope.analysis.graph import NotReplayableError
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.memory import overview
from stepscope.analysis.loaded import LoadedJob
from stepscope.common import flops, peaks
from stepscope.common.errors import InputError, StepscopeError, UsageError
from stepscope.common.records import fit
from stepscope.common.records.fit import Fit, FitRequest, Observed
from stepscope.common.text import format_bytes
from stepscope.launch.guard import TrialError, run_trial
from stepscope.launch.hooks import with_plugin
from stepscope.live.capture import budget
from stepscope.sizing import probes
from stepscope.store.loading import read_job
from stepscope.trace.meter_schema import AMOUNT
from stepscope.virtual_gpu import CONTEXT_BYTES, VirtualGpu

_FIRST_FACTOR, _MOST_FACTOR = 8, 32  # by which a guess may grow: the host needs memory too
_AIM = 0.97  # of the room, since fragments take the rest
_NEAR = 0.05
_RESOLUTION = 1000  # past this number, the answer is right to one part in as many
_LARGEST = 1 << 24

PLACEHOLDER = "{}"
_NCCL_BYTES = 1 << 30  # an assumption, for its buffers
_FIRST_NUMBERS = (1, 8, 64)  # a script may refuse a length or a batch of 1
_LONG_RUN = 100_000  # steps, within which growing memory counts
_TRACE_GB = "8"  # the most that two traced steps may take; there is no other rank to share with
_FOR_MEMORY = ["--stop-after=3", "--profiler=none"]
_IN_FULL = ["--stop-after=7", "--steps=3:5", "--memory-stacks"]


class ProbeResult(NamedTuple):
    fits: bool
    share: float | None  # of the room that its tensors need, if the run got far enough to tell


def find_largest(attempt: Callable[[int, bool], ProbeResult], first: int = 1) -> int:
    """`attempt` is told whether its number is near the limit. Returns 0 if `first` does not fit."""
    low, high, number, is_near = 0, inf, first, False
    shares: dict[int, float] = {}
    while True:
        fits, share = attempt(number, is_near)
        low, high = (number, high) if fits else (low, number)
        if share is not None:
            shares[number] = share
        if not low or high - low <= max(1, low // _RESOLUTION):
            return low
        if low >= _LARGEST:
            raise UsageError(f"it still fits with {low:,} for {{}}, so that hardly changes memory")
        guess = min(_interpolated(shares), _MOST_FACTOR * low)
        is_near = abs(guess / number - 1) < 4 * _NEAR
        if high < (1 + 3 * _NEAR) * low or (guess >= high and high not in shares):
            # The shares tell no more than this: fragments or another error decide.
            guess, is_near = (low + high) / 2, high < 2 * low
        elif guess < low + 1:
            guess, is_near = low * (1 + _NEAR), True
        elif guess >= high:
            guess, is_near = high * (1 - _NEAR), True
        number = int(min(max(guess, low + 1), high - 1))


def _interpolated(shares: dict[int, float]) -> float:
    """Where the line through the two runs that came nearest reaches the aim."""
    if len(shares) < 2:
        return _FIRST_FACTOR * max(shares)
    a, b = sorted(shares, key=lambda number: (abs(shares[number] - _AIM), -number))[:2]
    slope = (shares[b] - shares[a]) / (b - a)
    return a + (_AIM - shares[a]) / slope if slope > 0 else inf


@dataclass
class Sizer:
    program: list[str]
    gpu: str  # the driver's name
    gpus: int
    options: list[str]  # for `stepscope run`
    folder: Path
    progress: Callable[[str], None]
    online: bool = False
    runs: int = 0
    snapshot: LoadedJob | None = None  # of the answer's run

    @property
    def device_bytes(self) -> int:
        return peaks.find_hardware(self.gpu)[1].memory_bytes

    @property
    def overhead_bytes(self) -> int:
        return CONTEXT_BYTES + (_NCCL_BYTES if self.gpus > 1 else 0)

    @property
    def room(self) -> int:
        return self.device_bytes - self.overhead_bytes

    def size(self) -> Fit:
        self.folder.mkdir()
        try:
            if any(PLACEHOLDER in word for word in self.program):
                return self._search()
            return self._answer(None)
        except TrialError as error:
            raise StepscopeError(
                f"the script cannot run on the virtual GPU, where kernels compute zeros: {error}"
            ) from None

    def _search(self) -> Fit:
        errors: dict[int, TrialError] = {}
        outcomes: dict[int, ProbeResult] = {}

        def attempt(number: int, is_near: bool) -> ProbeResult:
            if number not in outcomes:
                try:
                    fits, seen = self._decide(number, _FOR_MEMORY, overdraws=not is_near)
                    share = None if seen.ran_out else seen.peak_allocated_bytes / self.room
                    outcomes[number] = ProbeResult(fits, share)
                except TrialError as error:
                    errors[number], outcomes[number] = error, ProbeResult(False, None)
                verdict = "fits" if outcomes[number].fits else errors.get(number, "does not fit")
                self.progress(f"{self.gpu} with {number:,}: {verdict}")
            return outcomes[number]

        first = next((n for n in _FIRST_NUMBERS if attempt(n, False) and n not in errors), None)
        if first is None:
            raise errors[_FIRST_NUMBERS[0]]
        largest = find_largest(attempt, first)
        answer = self._answer(largest or first)
        answer.largest = largest or None
        if error := errors.get(min(n for n in outcomes if n > largest)):
            answer.limit = str(error)
        return answer

    def _decide(
        self, number: int | None, options: list[str], overdraws: bool
    ) -> tuple[bool, Observed]:
        """Whether it fits, and the last run's figures.

        An overdraft tells how much is missing. But between its tensors' bytes and all that it
        reserved, only the allocator under real pressure can decide.
        """
        seen = self._run(number, options, overdraws)
        if not seen.ran_out and seen.peak_allocated_bytes <= self.room < seen.peak_reserved_bytes:
            seen = self._run(number, options, overdraws=False)
        return not seen.ran_out and seen.peak_reserved_bytes <= self.room, seen

    def _run(self, number: int | None, options: list[str], overdraws: bool) -> Observed:
        self.runs += 1
        scratch, log = self.folder / "last", self.folder / f"output_{self.runs}.txt"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        gpu = VirtualGpu(
            self.gpu,
            min(self.gpus, fit.GPUS_A_NODE),
            context_bytes=self.overhead_bytes,
            overdraws=overdraws,
            paced=False,
        )
        env = with_plugin(gpu.environment(), probes.__name__)
        env.pop("CUDA_VISIBLE_DEVICES", None)  # it names this machine's own GPUs
        env.setdefault(budget.VARIABLE, _TRACE_GB)
        env[fit.REQUEST] = msgspec.json.encode(FitRequest(str(scratch), self.gpus)).decode()
        program = [word.replace(PLACEHOLDER, str(number)) for word in self.program]
        options = ["--no-report", *options, *self.options]
        try:
            run_trial(options, program, env, scratch, log, self.online)
        except TrialError:
            if not _observed(scratch).ran_out:
                raise
        seen = _observed(scratch)
        if not (seen.peak_allocated_bytes or seen.ran_out):
            raise UsageError(f"the script put no tensor on the GPU; see {log}")
        if not (seen.steps or seen.ran_out):
            raise TrialError(f"it ended without a step of training; see {log}")
        if self.gpus > 1 and not seen.joined_group:
            raise UsageError(f"--gpus {self.gpus} needs a script that starts a process group")
        return seen

    def _answer(self, number: int | None) -> Fit:
        self.progress(f"running a few steps on a virtual {self.gpu}")
        fits, seen = self._decide(number, _IN_FULL, overdraws=True)
        answer = Fit(
            gpu=self.gpu,
            gpus=self.gpus,
            fits=fits,
            peak_allocated_bytes=seen.peak_allocated_bytes,
            peak_reserved_bytes=seen.peak_reserved_bytes,
            overhead_bytes=self.overhead_bytes,
            device_bytes=self.device_bytes,
            is_lower_bound=False,
            doubts=seen.doubts,
            steps=seen.steps,
            runs=self.runs,
        )
        run = self.folder / "last" / "run"
        self._add_memory(answer, run)
        if seen.ran_out or seen.host_ms is None:
            answer.step_time_unknown = "the script did not get far enough"
        else:
            self._add_speed(answer, run, seen.host_ms)
        answer.is_lower_bound = bool(answer.doubts) or seen.ran_out
        answer.fits = None if fits and answer.doubts else fits
        shutil.rmtree(run.parent)  # its times are not those of any GPU
        return answer

    def _add_memory(self, answer: Fit, run: Path) -> None:
        if not (snapshots := sorted(run.glob("*.pickle"))):  # the one of a failure comes last
            return
        kept = snapshots[-1].rename(self.folder / snapshots[-1].name)
        self.snapshot = read_job([kept])
        if not (memory := overview(self.snapshot.job)):
            return
        # The virtual GPU's clock is no real one's.
        answer.memory = msgspec.to_builtins(replace(memory, time_ms=None, time_in_step_ms=None))
        growth = memory.growth_bytes_per_step
        left = self.room - answer.peak_allocated_bytes
        if growth and 0 < left < growth * _LONG_RUN:
            answer.doubts.append(
                f"memory grows by {format_bytes(growth)} a step, and would run out after about "
                f"{left // growth:,} steps"
            )

    def _add_speed(self, answer: Fit, run: Path, host_ms: float) -> None:
        loaded = read_job(sorted([*run.glob("*.json.gz"), *run.glob("meter_*")]))
        try:
            time = answer.step_time_ms = estimate_step(loaded, self.gpu, host_ms)
        except (NotReplayableError, InputError) as error:
            answer.step_time_unknown = str(error)
            return
        _add_rates(answer, loaded.job, time.estimate / 1000)


def _observed(folder: Path) -> Observed:
    path = folder / fit.OBSERVED
    return msgspec.json.decode(path.read_bytes(), type=Observed) if path.exists() else Observed()


def _add_rates(answer: Fit, job: Job, step_s: float) -> None:
    """Ranks that split one layer work on the same batch, so only replicas add to the rates."""
    steps = job.logs[0].steps[1:] if job.logs else pl.DataFrame()  # step 0 may lack its batch
    means = {name: steps[name].mean() for name in steps.columns if name != "excluded"}
    for name in ("tokens", "samples"):
        if isinstance(amount := means.get(AMOUNT + name), float):
            setattr(answer, f"{name}_per_s", amount * job.mesh.size("data") / step_s)
    if job.meter and isinstance(count := means.get("model_flops"), float):
        answer.mfu = flops.utilisation(count / step_s, job.meter.peak_flops)
    # One smaller batch is only the end of an epoch.
    if AMOUNT + "bytes" in means and steps[AMOUNT + "bytes"].drop_nulls().n_unique() > 2:
        answer.doubts.append(f"batches differ in size, and only the first {answer.steps} were seen")
