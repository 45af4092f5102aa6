"""Splits a step of TRL's online trainers into rollout, reward and weight sync."""

from types import ModuleType
from typing import Any

from stepscope.common.markers import GENERATED, REWARD, ROLLOUT, WEIGHT_SYNC
from stepscope.common.records.log_events import RolloutSetup
from stepscope.launch.hooks.auto_meter import meter
from stepscope.launch.hooks.torch_loop import Method, patch
from stepscope.live.log import events
from stepscope.live.meter import running
from stepscope.live.meter.running import timed


def watch_trainer(module: ModuleType) -> None:
    trainer = getattr(module, "GRPOTrainer", None) or module.RLOOTrainer
    patch(trainer, "_generate_and_score_completions", _as_rollout)
    patch(trainer, "_calculate_rewards", timed(REWARD))
    patch(trainer, "compute_loss", _as_loss)
    if hasattr(trainer, "_move_model_to_vllm"):  # earlier releases have no VLLMGeneration
        patch(trainer, "_move_model_to_vllm", timed(WEIGHT_SYNC))


def watch_vllm(module: ModuleType) -> None:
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
