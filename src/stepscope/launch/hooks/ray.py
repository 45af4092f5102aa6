"""Follows a job onto a Ray cluster, and tells what a training actor waits for between its calls."""

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope.common.markers import REWARD, ROLLOUT, WAITING, WEIGHT_SYNC
from stepscope.common.records import run_settings
from stepscope.launch.hooks import actor_work
from stepscope.launch.hooks.auto_meter import meter
from stepscope.live.meter import running

_PARTS = {  # by the name of an actor's method
    REWARD: re.compile("reward|score|verif"),
    WEIGHT_SYNC: re.compile("weight|(?<!a)sync|broadcast|state_dict"),
    ROLLOUT: re.compile("generat|rollout|sample|collect"),
}
_SUBMITTED = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # what `ray job submit` set, which init may not repeat


def watch(ray: ModuleType) -> None:
    manager = ray._private.function_manager.FunctionActorManager
    make_executor, init = manager._make_actor_method_executor, ray.init

    @wraps(init)
    def init_with_our_hooks(address: str | None = None, **options: Any) -> Any:
        # A cluster that is already running has none of our variables.
        if address != "local" and not options.get("job_config"):
            given = dict(options.get("runtime_env") or {})
            options["runtime_env"] = given | {"env_vars": _with_ours(given.get("env_vars") or {})}
        return init(address, **options)

    def make_watched_executor(self: Any, name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        executor = make_executor(self, name, method, *args, **kwargs)
        is_rays_own = re.match(r"ray\.(?!rllib)", getattr(method, "__module__", None) or "")
        is_stream = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
        if name.startswith("__") or is_rays_own or is_stream:
            return executor
        return _watched(executor, name, inspect.iscoroutinefunction(method))

    vars(ray).update(init=init_with_our_hooks)
    manager._make_actor_method_executor = make_watched_executor


def _with_ours(variables: dict[str, str]) -> dict[str, str]:
    ours = {name: os.environ[name] for name in run_settings.VARIABLES if name in os.environ}
    if "PYTHONPATH" not in os.environ.get(_SUBMITTED, ""):
        startup = Path(__file__).parents[1] / "startup"
        ours["PYTHONPATH"] = f"{startup}{os.pathsep}{variables.get('PYTHONPATH', '${PYTHONPATH}')}"
    return variables | ours


def _watched(executor: Any, name: str, is_async: bool) -> Any:
    part = next((part for part, pattern in _PARTS.items() if pattern.search(name)), None)

    @wraps(executor)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _serving(name, part):
            return executor(*args, **kwargs)

    @wraps(executor)
    async def await_call(*args: Any, **kwargs: Any) -> Any:
        with actor_work.noted(part) if part and not meter.recorder else nullcontext():
            return await executor(*args, **kwargs)

    return await_call if is_async else call


@contextmanager
def _serving(name: str, part: str | None) -> Iterator[None]:
    if timer := running.regions:
        timer.leave(WAITING)
    meter.note_sign(name)
    steps = meter.steps
    timed = running.timed if timer else actor_work.noted
    try:
        with timed(part) if part else nullcontext():
            yield
    finally:
        if (timer := running.regions) and meter.recorder and meter.is_free():
            timer.enter(WAITING)
            actor_work.follow(meter.recorder.log)
            if meter.steps != steps:
                meter.recorder.log.write_soon()  # Ray kills its actors without notice
