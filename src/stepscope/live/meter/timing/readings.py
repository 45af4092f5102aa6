"""What is read from the machine and the device as a step ends."""

from stepscope.live.capture.budget import footprint
from stepscope.live.devices import host
from stepscope.live.devices.device import Device
from stepscope.live.devices.nvml import GpuReadings
from stepscope.live.meter.step_record import StepRecord
from stepscope.live.meter.timing import clocks

# Asking the system costs more than all the rest of a step. So it is asked in every step at first,
# then this many times while the number of steps doubles, but at least every 4 seconds.
_HOST_READINGS = 16
_ON_THE_DEVICE = ("allocated_bytes", "peak_memory_bytes", "reserved_bytes")
_HOST_EVERY_NS = 4 * 10**9


class Readings:
    def __init__(self) -> None:
        self.cpu_start = 0  # the thread's CPU time as the step began; a pause moves it on
        self._host_due = 0
        self.waits: dict[str, int | None] = {}  # as the step began, if it is one of the sample
        self._gpu: GpuReadings | None = None

    def watch_gpu(self, uuid: str | None) -> None:
        if self._gpu:
            self._gpu.stop()
        self._gpu = GpuReadings(uuid) if uuid else None

    def take(self, record: StepRecord, steps: int, device: Device | None) -> None:
        """Puts the readings into the step's metrics. `steps` have ended so far."""
        metrics, cpu = record.metrics, clocks.thread_time()
        if cpu >= self.cpu_start:  # or else the loop has moved to another thread
            metrics["cpu_ns"] = cpu - self.cpu_start
        self.cpu_start = cpu
        if device and device.name:
            metrics.update(zip(_ON_THE_DEVICE, device.memory(), strict=True))
        if self._gpu:
            metrics.update(self._gpu.latest)
            if watts := self._gpu.watts:
                metrics["gpu_watts"] = watts
        if steps + 1 >= self._host_due:
            self._read_waits(record)
        if steps >= self._host_due:
            most = _HOST_EVERY_NS // max(1, record.end - record.start)
            self._host_due = steps + min(steps // _HOST_READINGS, most)
            metrics["rss_bytes"] = host.resident_bytes()
            if not (device and device.name):
                metrics["peak_memory_bytes"] = footprint.peak_bytes()
            if steps + 1 < self._host_due:
                self.waits = {}

    def _read_waits(self, record: StepRecord) -> None:
        before = {} if record.extras and record.extras.pauses else self.waits
        self.waits = {"core_wait_ns": host.core_wait_ns(), "cpu_throttled_ns": host.throttled_ns()}
        if "cpu_ns" in record.metrics:
            off_core = max(record.end - record.start - record.metrics["cpu_ns"], 0)
            for column, start in before.items():
                if start is not None and (end := self.waits[column]) is not None:
                    record.metrics[column] = min(max(end - start, 0), off_core)
