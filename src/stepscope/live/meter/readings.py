"""What is read from the machine and the device as a step ends."""

import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from stepscope.common.background import Background
from stepscope.live.capture.budget import footprint
from stepscope.live.devices import clocks, host
from stepscope.live.devices.clocks import Device
from stepscope.live.meter.step_record import StepRecord

# Asking the system costs more than all the rest of a step. So it is asked in every step at first,
# then this many times while the number of steps doubles, but at least every 4 seconds.
_HOST_READINGS = 16
_ON_THE_DEVICE = ("allocated_bytes", "peak_memory_bytes", "reserved_bytes")
_HOST_EVERY_NS = 4 * 10**9
_GPU_EVERY_S = 0.5

Moment = tuple[int, dict[str, int]]  # the thread's CPU time, and the system's counters


def _counters() -> dict[str, int]:
    found = {
        "core_wait_ns": host.core_wait_ns(),
        "cpu_throttled_ns": host.throttled_ns(),
        "system_ns": host.system_ns(),
    }
    return {column: ns for column, ns in found.items() if ns is not None}


class Readings:
    def __init__(self) -> None:
        # As the step began; a pause moves them on. Only a step of the sample has the counters.
        self._cpu_start = 0
        self.counters: dict[str, int] = {}
        self._host_due = 0
        self._gpu: GpuReadings | None = None

    def watch_gpu(self, uuid: str | None) -> None:
        if self._gpu:
            self._gpu.stop()
        self._gpu = GpuReadings(uuid) if uuid else None

    def now(self) -> Moment:
        return clocks.thread_time(), _counters() if self.counters else {}

    def restart(self) -> None:
        self._cpu_start, self.counters = self.now()

    def leave_out(self, since: Moment) -> None:
        cpu, counters = self.now()
        self._cpu_start += cpu - since[0]
        for column in counters.keys() & since[1].keys() & self.counters.keys():
            self.counters[column] += counters[column] - since[1][column]

    def take(self, record: StepRecord, steps: int, device: Device | None) -> None:
        """Puts the readings into the step's metrics. `steps` have ended so far."""
        metrics, cpu = record.metrics, clocks.thread_time()
        if cpu >= self._cpu_start:  # or else the loop has moved to another thread
            metrics["cpu_ns"] = cpu - self._cpu_start
        self._cpu_start = cpu
        if device and device.name:
            metrics.update(zip(_ON_THE_DEVICE, device.memory(), strict=True))
        if self._gpu:
            metrics.update(self._gpu.latest)
            if watts := self._gpu.watts:
                metrics["gpu_watts"] = watts
        if steps + 1 >= self._host_due:
            self._read_counters(record)
        if steps >= self._host_due:
            most = _HOST_EVERY_NS // max(1, record.end - record.start)
            self._host_due = steps + min(steps // _HOST_READINGS, most)
            metrics["rss_bytes"] = host.resident_bytes()
            if not (device and device.name):
                metrics["peak_memory_bytes"] = footprint.peak_bytes()
            if steps + 1 < self._host_due:
                self.counters = {}

    def _read_counters(self, record: StepRecord) -> None:
        before, self.counters = self.counters, _counters()
        if (cpu := record.metrics.get("cpu_ns")) is not None:
            off_core = max(record.end - record.start - cpu, 0)
            for column in before.keys() & self.counters.keys():
                most = cpu if column == "system_ns" else off_core
                record.metrics[column] = min(max(self.counters[column] - before[column], 0), most)


class GpuReadings:
    """A GPU's clock, throttle reasons and energy, from nvidia-ml-py if that is installed.

    NVML is no part of CUDA: it makes no context and waits for no kernel, so any thread may ask it.
    """

    def __init__(self, uuid: str) -> None:
        self.latest: dict[str, float] = {}  # by the columns of `METRICS`
        self.watts: float | None = None  # between the last two readings
        self._uuid = uuid  # NVML's indices ignore CUDA_VISIBLE_DEVICES
        self._handle: Any = None
        self._energy: tuple[float, float] | None = None  # an instant, and the joules until then
        self._background = Background("stepscope nvml")  # NVML may hang on a broken GPU
        if find_spec("pynvml"):
            self._background.every(_GPU_EVERY_S, self._read, self._give_up)
            with suppress(RuntimeError):
                self._background.start()

    def stop(self) -> None:
        self._background.stop()

    def _give_up(self, _: Exception) -> None:
        self.latest, self.watts = {}, None
        self.stop()

    def _read(self) -> None:
        nvml = import_module("pynvml")
        if self._handle is None:
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByUUID(self._uuid)

        def ask(query: Callable[..., int], *arguments: int, unit: float = 1) -> float | None:
            try:
                return query(self._handle, *arguments) * unit
            except nvml.NVMLError:  # not every GPU has every counter
                return None

        readings = {
            "gpu_clock_hz": ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM, unit=1e6),
            "gpu_max_clock_hz": ask(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM, unit=1e6),
            "gpu_throttle_reasons": ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons),
        }
        self.latest = {name: value for name, value in readings.items() if value is not None}
        joules, now = ask(nvml.nvmlDeviceGetTotalEnergyConsumption, unit=1e-3), time.monotonic()
        if joules is not None and self._energy:
            self.watts = max(joules - self._energy[1], 0) / (now - self._energy[0])
        self._energy = None if joules is None else (now, joules)
