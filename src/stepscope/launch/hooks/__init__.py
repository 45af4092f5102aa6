"""Installs what `stepscope run` puts into an unchanged script.

Each hook waits for an import, so that what the script sets before that still counts.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from stepscope.common.records.run_settings import RunSettings
from stepscope.launch import sightings
from stepscope.live import stderr

Method = Callable[..., Any]

# The module to wait for, and the function in this package that is then called with it.
_HOOKS = [
    ("torch", "torch_loop:watch"),
    ("torch", "memory:watch"),
    ("torch", "checkpoints:watch_torch"),
    ("torch", "watchdog:watch_torch"),
    ("stepscope.live.meter.recorder", "watchdog:watch_logs"),
    ("safetensors.torch", "checkpoints:watch_safetensors"),
    ("torch.distributed.checkpoint.state_dict_loader", "checkpoints:watch_distributed_loads"),
    ("stepscope.live.meter.recorder", "stop_after:watch"),
    ("stepscope.live.meter.meter", "auto_meter:give_way_to"),
    ("accelerate.accelerator", "trainers:watch_accelerate"),
    ("deepspeed.runtime.engine", "trainers:watch_deepspeed"),
    ("lightning.pytorch.trainer.trainer", "trainers:watch_lightning"),
    ("pytorch_lightning.trainer.trainer", "trainers:watch_lightning"),
    ("torch.distributed.checkpoint.state_dict", "trainers:watch_distributed_state"),
    ("torch.distributed.checkpoint.state_dict_saver", "checkpoints:watch_distributed_saves"),
    ("transformers.trainer", "trainers:watch_transformers"),
    ("trl.trainer.grpo_trainer", "trainers:watch_trl"),
    ("trl.trainer.rloo_trainer", "trainers:watch_trl"),
    ("trl.generation.vllm_generation", "trainers:watch_trl_vllm"),
    ("keras", "trainers:watch_keras"),
    ("ray", "ray:watch"),
]
# Names further modules, with spaces between, whose `install()` every Python of the job calls.
_PLUGINS = "STEPSCOPE_PLUGINS"


def with_plugin(environment: Mapping[str, str], module: str) -> dict[str, str]:
    """The environment, changed so that a job which is run in it installs that module's hooks."""
    return {**environment, _PLUGINS: f"{environment.get(_PLUGINS, '')} {module}"}


def install() -> None:
    for plugin in os.environ.get(_PLUGINS, "").split():
        resolve_name(f"{plugin}:install")()
    run = RunSettings.from_environment()
    if run is None:  # the script started this process with an environment of its own
        return
    hooks = [*_HOOKS, ("sys", "step_function:watch")] if run.step_function else _HOOKS
    for module, hook in hooks:
        when_imported(module, hook)
    for module in sightings.MODULES:
        register_post_import_hook(sightings.note_import, module)


def when_imported(module: str, hook: str) -> None:
    register_post_import_hook(partial(_call, hook), module)


def _call(hook: str, module: ModuleType) -> None:
    try:
        resolve_name(f"{__package__}.{hook}")(module)
    except Exception as error:  # noqa: BLE001 (it would make the script's own import fail)
        stderr.say(f"stepscope: cannot meter {module.__name__}: {error!r}")


def patch(owner: object, name: str, wrap: Callable[[Method], Method]) -> None:
    """Unlike wrapt's proxies, the result is a plain function, which torch.compile can trace."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(wrap(original)))


def call_before(owner: object, name: str, note: Callable[..., object]) -> None:
    """Has `note` called ahead of each call of a method or function, with the same arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def noted(*args: Any, **kwargs: Any) -> Any:
        note(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, noted)
