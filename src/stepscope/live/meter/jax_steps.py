"""Steps under JAX, which the host leaves before they have run."""

import sys

from stepscope.live.devices import jax_device
from stepscope.live.devices.jax_device import JaxDevice, JaxMark
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.meter.step_record import StepRecord

_FIRST_CHECKS = 16  # later steps are checked now and then, because a check visits every array
_UNSYNCED = (
    "JAX was still running a step when the loop moved on, so such steps are not timed: call "
    "step.wait_for(outputs) in every step, with the loss or any other result"
)


class JaxSteps:
    def __init__(self, log: AttemptLog) -> None:
        self.device: JaxDevice | None = None  # from the first `wait_for`
        self.runs_torch = False  # JAX may be at work as well, but does not do the training
        self._log = log
        self.runs_ahead = False  # the host, of steps that nobody waits for

    def is_in_use(self) -> bool:
        alone = not sys.modules.get("torch") and jax_device.is_running()
        return bool(self.device or self.runs_ahead or alone)

    def wait_for(self, outputs: object, record: StepRecord) -> None:
        if arrays := jax_device.arrays_in(outputs):
            try:
                self.device = self.device or JaxDevice(arrays)
                self.device.wait_for(arrays)
            except Exception as error:  # noqa: BLE001 (the step then counts as not waited for)
                self._log.warn("wait_failed", f"step.wait_for could not follow JAX: {error!r}")
                return
            extras = record.more()
            extras.awaited, extras.start_mark = True, extras.start_mark or JaxMark(record.start)

    def needs_check(self, steps: int) -> bool:
        return bool(
            self.device or self.runs_ahead or (steps < _FIRST_CHECKS and sys.modules.get("jax"))
        )

    def check(self, record: StepRecord) -> None:
        """Call as a step ends. The step after an unsynced one would get its time."""
        follows_unsynced = self.runs_ahead
        if self.runs_torch or (record.extras and record.extras.awaited):
            self.runs_ahead = False
        elif not self.runs_ahead and jax_device.has_work_queued():
            self.runs_ahead = True
            self._log.warn("unsynced_steps", _UNSYNCED)
        if (follows_unsynced or self.runs_ahead) and record.excluded != "failed":
            record.excluded = "unsynced"

    def close(self) -> None:
        if self.device:
            self.device.close()
