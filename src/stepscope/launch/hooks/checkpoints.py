"""Times the saving of checkpoints, and notes which files a process loads before it trains."""

import os
import threading
import time
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from stepscope.common.records.log_events import Load, Save, SavedInBackground
from stepscope.launch.hooks import Method
from stepscope.launch.hooks.auto_meter import meter
from stepscope.live.log import events

_inside = threading.local()  # a distributed checkpoint saves and loads each tensor with torch's


def watch_torch(torch: Any) -> None:
    torch.save = torch.serialization.save = _timed(torch.save, 1, "f")
    torch.load = torch.serialization.load = _noted(torch.load, 0, "f")


def watch_distributed_saves(module: Any) -> None:
    names = ("checkpoint_id", "storage_writer")
    module.save = _timed(module.save, None, *names)
    module.async_save = _timed(module.async_save, None, *names, asynchronous=True)


def watch_distributed_loads(module: Any) -> None:
    module.load = _noted(module.load, None, "checkpoint_id", "storage_reader")


def watch_safetensors(module: Any) -> None:
    module.save_file = _timed(module.save_file, 1, "filename")
    module.load_file = _noted(module.load_file, 0, "filename")


def _timed(save: Method, at: int | None, *names: str, asynchronous: bool = False) -> Method:
    """The file is the argument at position `at`, or one of these names."""

    @wraps(save)
    def timed(*args: Any, **kwargs: Any) -> Any:
        target = _target(args, kwargs, at, names)
        path = _path(target)
        is_training = threading.current_thread() is threading.main_thread()
        # torch pickles tensors by saving them to memory, and writer threads save them one by one.
        is_piece = at is not None and (
            path is None or (not is_training and hasattr(target, "write"))
        )
        if is_piece or getattr(_inside, "call", False):
            return save(*args, **kwargs)
        _inside.call, start_ns = True, time.time_ns()
        try:
            with meter.paused("checkpoint"):
                result = save(*args, **kwargs)
        finally:
            _inside.call = False
        events.record(
            Save(path or "", is_training, asynchronous), start_ns, time.time_ns() - start_ns
        )
        writing: Any = getattr(result, "upload_completion", result)
        if asynchronous and (log := events.current()) and hasattr(writing, "add_done_callback"):
            saved = SavedInBackground(log.position().step)
            writing.add_done_callback(
                lambda _: events.record(saved, start_ns, time.time_ns() - start_ns)
            )
        return result

    return timed


def _noted(load: Method, at: int | None, *names: str) -> Method:
    @wraps(load)
    def noted(*args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        log = events.current()
        if log is None or log.position().step is None:
            with suppress(OSError, ValueError):
                if path := _path(_target(args, kwargs, at, names)):
                    events.record(Load(path, Path(path).stat().st_mtime_ns))
        return result

    return noted


def _target(
    args: tuple[Any, ...], kwargs: dict[str, Any], at: int | None, names: tuple[str, ...]
) -> Any:
    if at is not None and at < len(args):
        return args[at]
    return next((kwargs[name] for name in names if kwargs.get(name) is not None), None)


def _path(target: object) -> str | None:
    """Of a path, an open file, or a distributed checkpoint's reader or writer."""
    for found in (target, getattr(target, "path", None), getattr(target, "name", None)):
        if isinstance(found, str | os.PathLike):
            with suppress(OSError, TypeError):  # the working folder is gone, or it is bytes
                return str(Path(found).absolute())
    return None
