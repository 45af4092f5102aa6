"""The meter as a callback of Lightning's Trainer."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from stepscope.live.meter.recorder import Recorder
from stepscope.live.trainers import TrainerMeter

# Lightning has two names, and a Trainer of one refuses the other's callbacks.
if TYPE_CHECKING or (
    "lightning.pytorch" in sys.modules
    or ("pytorch_lightning" not in sys.modules and find_spec("lightning"))
):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

_FETCH = "train_dataloader_next"
_SAVE = "save_checkpoint"


class LightningCallback(TrainerMeter, Callback):
    """`Trainer(callbacks=[LightningCallback("runs/a")])`, with any of `Meter`'s options."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._optimizer_steps = trainer.global_step
        if recorder := self._start(trainer.global_step):
            self._watch(trainer.profiler, recorder)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recorder:
            if not self._recorder.in_body:
                self._recorder.begin_step()
            self._recorder.add(batch)

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Batches that only accumulate gradients stay in the step."""
        stepped = trainer.global_step != self._optimizer_steps or not trainer.optimizers
        self._optimizer_steps = trainer.global_step
        if self._recorder and stepped:
            self._recorder.end_step()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._pause_for("eval")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._pause_for(None)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def _watch(self, profiler: Any, recorder: Recorder) -> None:
        """Lightning tells only its profiler when it waits for a batch or saves a checkpoint."""
        start, stop = profiler.start, profiler.stop

        def start_action(action_name: str) -> None:
            start(action_name)
            if action_name.endswith(_FETCH):
                recorder.begin_wait()
            elif action_name == _SAVE:
                self._pause_for("save")

        def stop_action(action_name: str) -> None:
            if action_name.endswith(_FETCH):
                recorder.end_wait()
            elif action_name == _SAVE:
                self._pause_for(None)
            stop(action_name)

        self._wrap(profiler, "start", start_action)
        self._wrap(profiler, "stop", stop_action)
