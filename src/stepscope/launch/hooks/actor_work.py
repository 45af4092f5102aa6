"""Actors that do not train note their work in the run's folder, and a trainer logs it."""

import os
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope.common.background import Background
from stepscope.common.records.log_events import ActorWork
from stepscope.common.records.run_settings import NOTES, RunSettings
from stepscope.live.log.attempt import AttemptLog

_LEAST_NS = 500_000
_LOOK_EVERY_S = 0.5
_following = weakref.WeakSet[AttemptLog]()
_generated = ContextVar[list[int] | None]("generated", default=None)  # in the call that is noted


@contextmanager
def noted(part: str) -> Iterator[None]:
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
    generate = module.GenerationMixin.generate

    @wraps(generate)
    def counted(model: Any, *args: Any, **kwargs: Any) -> Any:
        output = generate(model, *args, **kwargs)
        if (tokens := _generated.get()) is not None:
            with suppress(Exception):  # a model may return anything
                tokens.append(_new_tokens(model, output, *args[:2], **kwargs))
        return output

    module.GenerationMixin.generate = counted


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


def follow(log: AttemptLog) -> None:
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
