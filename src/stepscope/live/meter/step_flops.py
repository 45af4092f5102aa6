"""Gives each step its FLOPs, counted or given, and finds the peak that they are a share of."""

import sys
from collections import defaultdict

from stepscope.common import peaks
from stepscope.common.records.meter_log import DeviceLine, StepsLine
from stepscope.live.devices.clocks import Device
from stepscope.live.flops import estimate
from stepscope.live.flops.estimate import Tally
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.meter.options import Options
from stepscope.live.meter.step_record import StepRecord

GIVEN_FLOPS = "model_flops"  # results of `flops=function` travel as an amount of this name
_GIVE_FLOPS = "give --flops-per-step, or pass flops= a number or a function of the batch"
_LONGEST_GAP = 4999


def next_count(index: int) -> int:
    """Steps 1, 2, 7, 16, 35, 72, ...: odd and even in turn, for loops that alternate.

    Every rank watches, and leaves out, the same steps without a word between them.
    """
    return index + 1 if index < 2 else index + min(index + 3 - index % 2, _LONGEST_GAP)


class StepFlops:
    def __init__(self, options: Options, log: AttemptLog) -> None:
        self.device: Device | None = None
        self.latest: tuple[int, int] | None = None  # the last count: the model's, the hardware's
        self._options, self._log = options, log
        self._estimators = defaultdict[int, estimate.Estimator](
            estimate.Estimator
        )  # by a step's `updates`
        self._dtype: str | None = None
        self._is_partial = False  # some work was seen that could not be counted
        self._learnt: tuple[Tally, tuple[int, int] | None] | None = None

    @property
    def peak(self) -> float | None:
        """FLOP/s of all devices that share this process's work."""
        device = self.device
        one = self._options.peak_flops
        if not one and device and device.name:
            is_tpu = device.name.startswith("TPU")  # whose matmuls always run in bf16
            one = peaks.peak_flops(device.name, self._dtype or ("bf16" if is_tpu else ""))
        return float(one) * (device.count if device else 1) if one else None

    def device_line(self) -> DeviceLine:
        name, size = (self.device.name, self.device.memory_bytes) if self.device else (None, None)
        return DeviceLine(self._log.id, name, size, self._dtype, self.peak)

    def wants_counts(self) -> bool:
        """FLOPs that the user gives still need the dtype, to choose the peak."""
        flops, name = self._options.flops, self.device.name if self.device else None
        lacks_peak = not self.peak and peaks.is_known(name)
        if not sys.modules.get("torch") or not (flops == "auto" or (flops and lacks_peak)):
            return False
        from stepscope.live.torch_private import compiler, profiler

        if profiler.profiler_is_running():  # the script's own would show each operator twice
            return False
        if compiler.mode_would_recompile() and not self._estimators:
            self._log.warn(
                "flops_unseen",
                f"torch {sys.modules['torch'].__version__} would recompile the model if the meter "
                "watched it, so there is no MFU: upgrade to torch 2.10, or pass flops= and "
                "peak_flops=",
            )
        return not compiler.mode_would_recompile()

    def add_to(self, columns: StepsLine, records: list[StepRecord]) -> None:
        flops = self._options.flops
        counted = {at: self._learn(r, r.tally) for at, r in enumerate(records) if r.tally}
        if callable(flops):
            if columns.amounts and GIVEN_FLOPS in columns.amounts:
                columns.model_flops = columns.amounts.pop(GIVEN_FLOPS)
            elif any(each.excluded != "failed" for each in records):
                message = "flops= is a function of the batch: pass step(batch)"
                self._log.warn("flops_need_batch", message)
        elif flops and flops != "auto":
            columns.model_flops = [float(flops)] * len(records)
        elif self._estimators:
            pairs = [counted.get(at) or self._estimate(each) for at, each in enumerate(records)]
            columns.model_flops = [model for model, _ in pairs]
            columns.hardware_flops = [hardware for _, hardware in pairs]
            self._check_estimates()
        if columns.model_flops and columns.first + len(records) > self._options.first_step + 3:
            self._check_peak()  # by now the steps that show the dtype have been watched

    def _estimate(self, record: StepRecord) -> tuple[int | None, int | None]:
        estimator = self._estimators.get(record.updates)
        return estimator.estimate(_shapes(record)) if estimator else (None, None)

    def _learn(self, record: StepRecord, tally: Tally) -> tuple[int, int] | None:
        """A summary may have shown this step before it finished, and it must count once."""
        if self._learnt is None or self._learnt[0] is not tally:
            self._learnt = tally, self._count(record, tally)
        return self._learnt[1]

    def _count(self, record: StepRecord, tally: Tally) -> tuple[int, int] | None:
        count, dtype = tally.total()
        self._dtype = dtype or self._dtype
        if self._options.flops != "auto":
            return None
        warn = self._log.warn
        if tally.replayed_graph:
            if not self._estimators:  # or else the eager steps before the capture told them
                warn("flops_unseen", f"CUDA graphs hide their FLOPs from the meter: {_GIVE_FLOPS}")
            return None
        if tally.hidden:
            names = ", ".join(sorted(tally.hidden))
            why = f"there is no MFU, because the FLOPs inside {names} cannot be counted"
            warn("flops_hidden", f"{why}: {_GIVE_FLOPS}")
            self._is_partial, self.latest = True, None
            self._estimators.clear()
        elif tally.ran_backward and not any(count):
            warn("flops_unseen", f"the meter saw no matmul, so has no FLOPs: {_GIVE_FLOPS}")
        if self._is_partial or not any(count):
            return None
        self._estimators[record.updates].learn(_shapes(record), count)
        self.latest = estimate.model_and_hardware(count)
        return self.latest

    def _check_estimates(self) -> None:
        error = max(each.error for each in self._estimators.values())
        if error > estimate.TOLERANCE:
            self._log.warn(
                "flops_vary",
                f"FLOPs vary by {error:.0%} between steps in a way that the "
                f"batches' shapes do not explain, so MFU is rough: {_GIVE_FLOPS}. A Meter must "
                "also be given each batch, by step() or step.add()",
            )

    def _check_peak(self) -> None:
        name = self.device.name if self.device else None
        if name is None or self.peak:
            return
        if not peaks.is_known(name):
            reason = f"the peak of {name} is not known"
        elif self._dtype:
            reason = f"the peak of {name} in {self._dtype} is not known"
        else:
            reason = "the peak depends on the matmuls' dtype, which CUDA graphs and JAX hide"
        self._log.warn(
            "no_peak", f"there is no MFU, because {reason}: pass peak_flops=, or --peak-flops"
        )


def _shapes(record: StepRecord) -> estimate.Shapes:
    """The batches' own shapes, else what the user's counts say of them."""
    if record.extents:
        return record.extents
    rows = record.amounts.get("samples") or 1
    tokens = record.amounts.get("tokens")
    return ((rows,) if tokens is None else (rows, tokens / rows),)
