"""What only a trainer's library can tell: its real update, its chores and the parts of its step."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from stepscope.common.markers import GENERATED, REWARD, ROLLOUT, WEIGHT_SYNC
from stepscope.common.records.log_events import RolloutSetup
from stepscope.launch.hooks import Method, call_before, patch
from stepscope.launch.hooks.auto_meter import EVALUATION, meter
from stepscope.live.log import events
from stepscope.live.meter import running
from stepscope.live.meter.running import timed

_END = object()
# As decorators, these enter a new block for each call.
_as_evaluation = meter.paused(EVALUATION)
_as_checkpoint = meter.paused("checkpoint")
_as_set_up = meter.setting_up()


def watch_accelerate(module: ModuleType) -> None:
    patch(module.Accelerator, "save_state", _as_checkpoint)


def watch_deepspeed(module: ModuleType) -> None:
    """ZeRO steps the inner optimizer once for each parameter group, and not after an overflow."""
    from stepscope.launch.hooks.torch_loop import as_update  # Keras may run without torch

    patch(module.DeepSpeedEngine, "save_checkpoint", _as_checkpoint)
    if meter.follows_optimizers:
        patch(module.DeepSpeedEngine, "_configure_optimizer", _as_set_up)
        patch(module.DeepSpeedEngine, "_take_model_step", as_update)


def watch_distributed_state(module: ModuleType) -> None:
    patch(module, "_init_optim_state", _as_set_up)


def watch_lightning(module: ModuleType) -> None:
    patch(module.Trainer, "save_checkpoint", _as_checkpoint)


def watch_transformers(module: ModuleType) -> None:
    patch(module.Trainer, "evaluate", _as_evaluation)
    patch(module.Trainer, "_save_checkpoint", _as_checkpoint)


def watch_trl(module: ModuleType) -> None:
    """Splits a step of the online trainers into rollout, reward and weight sync."""
    trainer = getattr(module, "GRPOTrainer", None) or module.RLOOTrainer
    patch(trainer, "_generate_and_score_completions", _as_rollout)
    patch(trainer, "_calculate_rewards", timed(REWARD))
    patch(trainer, "compute_loss", _as_loss)
    if hasattr(trainer, "_move_model_to_vllm"):  # earlier releases have no VLLMGeneration
        patch(trainer, "_move_model_to_vllm", timed(WEIGHT_SYNC))


def watch_trl_vllm(module: ModuleType) -> None:
    patch(module.VLLMGeneration, "sync_weights", timed(WEIGHT_SYNC))


def _as_rollout(generate: Method) -> Method:
    is_first = True

    def metered(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        with timed(ROLLOUT):
            batch = generate(trainer, *args, **kwargs)
        if (recorder := running.recorder) and recorder.in_body and not recorder.is_paused:
            with recorder.log.guarding():
                recorder.add(amounts={GENERATED: batch["completion_mask"].sum()})
                if is_first:
                    events.record(RolloutSetup(trainer.use_vllm, trainer.num_iterations))
            is_first = False
        return batch

    return metered


def _as_loss(compute: Method) -> Method:
    def metered(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if meter.is_free():  # its loader holds only the prompts' text
            meter.add_batch(inputs)
        return compute(trainer, model, inputs, *args, **kwargs)

    return metered


def watch_keras(keras: ModuleType) -> None:
    if not hasattr(keras, "ops"):  # Keras 2
        return
    fit, callbacks = _KerasFit(), keras.callbacks.CallbackList
    for name in (name for name in vars(_KerasFit) if name.startswith("on_")):
        call_before(callbacks, name, getattr(fit, name))
    if keras.backend.backend() == "tensorflow":  # whose batches are fetched inside a graph
        return
    epochs = keras.src.trainers.epoch_iterator.EpochIterator
    enumerate_steps = epochs._enumerate_iterator

    def with_timed_batches(self: Any) -> Iterator[Any]:
        for *steps, batches in enumerate_steps(self):
            yield *steps, fit.timed(batches)

    epochs._enumerate_iterator = with_timed_batches


class _KerasFit:
    """Meters `fit`, whose optimizers are not torch's, from its calls of the callbacks."""

    def __init__(self) -> None:
        self.is_metered = self.is_in_step = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.is_metered = meter.follow_calls()

    def on_train_batch_begin(self, *_: Any, **__: Any) -> None:
        self.is_in_step = self.is_metered and meter.begin_call()

    def on_train_batch_end(self, _: Any, batch: int = 0, logs: Any = None, **__: Any) -> None:
        if self.is_in_step:
            if meter.recorder and sys.modules["keras"].backend.backend() == "jax":
                meter.recorder.wait_for(logs)
            meter.end_call(failed=False)
        self.is_in_step = False

    def on_test_begin(self, *_: Any, **__: Any) -> None:
        if self.is_metered and meter.recorder:
            meter.recorder.begin_pause(EVALUATION)

    def on_test_end(self, *_: Any, **__: Any) -> None:
        if self.is_metered and meter.recorder:
            meter.recorder.end_pause()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.is_metered and meter.recorder:
            meter.recorder.go_idle()
        self.is_metered = False

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            recorder = meter.recorder if self.is_metered and meter.is_free() else None
            if recorder:
                recorder.begin_wait()
            try:
                batch = next(batches, _END)
            finally:
                if recorder:
                    recorder.end_wait()
            if batch is _END:
                return
            if recorder and not recorder.is_paused:
                recorder.add(batch)
            yield batch
