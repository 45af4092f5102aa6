"""Follows a job onto a Ray cluster, and tells what a training actor waits for between its calls.

Actors that do not train note their work in the run's folder, and a trainer logs it.
"""

import inspect
import os
import re
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope.common.background import Background
from stepscope.common.markers import REWARD, ROLLOUT, WAITING, WEIGHT_SYNC
from stepscope.common.records.log_events import ActorWork
from stepscope.common.records.run_settings import NOTES, VARIABLES, RunSettings
from stepscope.launch.hooks import Method, patch, when_imported
from stepscope.launch.hooks.auto_meter import meter
from stepscope.live.log.attempt import AttemptLog
from stepscope.live.meter import running

_PARTS = {  # by the name of an actor's method
    REWARD: re.compile("reward|score|verif"),
    WEIGHT_SYNC: re.compile("weight|(?<!a)sync|broadcast|state_dict"),
    ROLLOUT: re.compile("generat|rollout|sample|collect"),
}
_SUBMITTED = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # what `ray job submit` set, which init may not repeat
_LEAST_NS = 500_000
_LOOK_EVERY_S = 0.5
_following = weakref.WeakSet[AttemptLog]()
_generated = ContextVar[list[int] | None]("generated", default=None)  # in the call that is noted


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
    when_imported("transformers.generation.utils", "ray:watch_generation")


def _with_ours(variables: dict[str, str]) -> dict[str, str]:
    ours = {name: os.environ[name] for name in VARIABLES if name in os.environ}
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
        with _noted(part) if part and not meter.recorder else nullcontext():
            return await executor(*args, **kwargs)

    return await_call if is_async else call


@contextmanager
def _serving(name: str, part: str | None) -> Iterator[None]:
    if timer := running.regions:
        timer.leave(WAITING)
    meter.note_sign(name)
    steps = meter.steps
    timed = running.timed if timer else _noted
    try:
        with timed(part) if part else nullcontext():
            yield
    finally:
        if (timer := running.regions) and meter.recorder and meter.is_free():
            timer.enter(WAITING)
            _follow(meter.recorder.log)
            if meter.steps != steps:
                meter.recorder.log.write_soon()  # Ray kills its actors without notice


@contextmanager
def _noted(part: str) -> Iterator[None]:
    start, tokens = time.time_ns(), list[int]()
    outer = _generated.set(tokens)
    try:
        yield
    finally:
        _generated.reset(outer)
    if (end := time.time_ns()) - start >= _LEAST_NS and (run := RunSettings.from_environment()):
        path = Path(run.out, NOTES, f"work_{socket.gethostname()}_{os.getpid()}")
        with suppress(RuntimeError):  # no thread could be started
            _writer().submit(partial(_append, path, f"{start} {end} {sum(tokens)} {part}\n"))


def watch_generation(module: ModuleType) -> None:
    patch(module.GenerationMixin, "generate", _counted)


def _counted(generate: Method) -> Method:
    def counted(model: Any, *args: Any, **kwargs: Any) -> Any:
        output = generate(model, *args, **kwargs)
        if (tokens := _generated.get()) is not None:
            with suppress(Exception):  # a model may return anything
                tokens.append(_new_tokens(model, output, *args[:2], **kwargs))
        return output

    return counted


def _new_tokens(
    model: Any, output: Any, inputs: Any = None, generation_config: Any = None, **given: Any
) -> int:
    """Counts each row up to its first end of text. generate() has waited for the device already."""
    import torch

    prompts = given.get("input_ids", inputs)
    skipped = 1 if model.config.is_encoder_decoder else 0 if prompts is None else prompts.shape[1]
    new = getattr(output, "sequences", output)[:, skipped:]
    ends = [
        given.get("eos_token_id"),
        generation_config and generation_config.eos_token_id,
        model.generation_config.eos_token_id,
    ]
    is_end = torch.isin(new, new.new_tensor(next((each for each in ends if each is not None), [])))
    return int((is_end.cumsum(1) == is_end).sum())


def _follow(log: AttemptLog) -> None:
    if log not in _following and not log.rank:
        _following.add(log)
        copy = partial(_copy, log, {})
        log.every(_LOOK_EVERY_S, copy)
        log.at_close.append(copy)


@cache
def _writer() -> Background:
    writer = Background("stepscope actor")
    writer.start()
    return writer


def _append(path: Path, line: str) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write(line)


def _copy(log: AttemptLog, read: dict[Path, int]) -> None:
    """Calls that overlap become one event, as a server may answer thousands at once."""
    calls = []
    for path in (log.folders[0] / NOTES).glob("work_*"):
        with suppress(OSError), path.open("rb") as file:
            file.seek(read.get(path, 0))
            *lines, rest = file.read().split(b"\n")
            read[path] = file.tell() - len(rest)
            fields = (line.decode().split(" ", 3) for line in lines)
            calls += [(part, int(start), int(end), int(n)) for start, end, n, part in fields]
    merged: list[tuple[str, int, int, int]] = []
    for part, start, end, tokens in sorted(calls):
        if merged and merged[-1][0] == part and start <= merged[-1][2]:
            _, start, earlier_end, earlier_tokens = merged.pop()
            end, tokens = max(end, earlier_end), tokens + earlier_tokens
        merged.append((part, start, end, tokens))
    for part, start, end, tokens in merged:
        log.record(ActorWork(part, tokens), start, end - start)
