"""What only a library can tell: its real update, and its chores between steps."""

from types import ModuleType

from stepscope.launch.hooks.auto_meter import EVALUATION, meter
from stepscope.launch.hooks.torch_loop import as_update, patch

# As decorators, these enter a new block for each call.
_as_evaluation = meter.paused(EVALUATION)
_as_checkpoint = meter.paused("checkpoint")
_as_set_up = meter.setting_up()


def watch_accelerate(module: ModuleType) -> None:
    patch(module.Accelerator, "save_state", _as_checkpoint)


def watch_deepspeed(module: ModuleType) -> None:
    """ZeRO steps the inner optimizer once for each parameter group, and not after an overflow."""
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
