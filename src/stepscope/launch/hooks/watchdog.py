"""Gives each rank a watchdog from the import of torch, so that a hang in start-up is seen too."""

import os
import threading
from contextlib import suppress
from dataclasses import replace
from inspect import signature
from multiprocessing.util import Finalize
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope.common.records.log_events import Launch
from stepscope.common.records.run_settings import RunSettings
from stepscope.launch.hooks import call_before
from stepscope.live import ranks, stderr
from stepscope.live.log import events
from stepscope.live.log.attempt import AttemptLog, Ending
from stepscope.live.watchdog import Standing, position_in
from stepscope.live.watchdog.watchdog import Watchdog

_RING_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_LOOKS_WITH_CHILDREN = 4  # in a row; libraries run brief commands as they load


class _ProcessWatch:
    def __init__(self, run: RunSettings) -> None:
        self.trains = "RANK" in os.environ  # otherwise it may be a launcher
        self.thread = threading.get_ident()
        self._last = Standing(ranks.current_rank() or 0, ranks.world_size(), self.thread)
        self._looks_with_children = 0
        self._ending = Ending("")
        self._watchdog = Watchdog(Path(run.out), self._position, run.hang_after, _warn)
        Finalize(None, self._stop, exitpriority=-1)  # after the meter; also in a forked trainer

    def join_group(self, arguments: dict[str, Any]) -> None:
        """`arguments` are those of init_process_group, which may wait for ever."""
        self.trains = True
        rank, size, timeout = (arguments.get(name) for name in ("rank", "world_size", "timeout"))
        self._last = self._last._replace(
            rank=rank if isinstance(rank, int) and rank >= 0 else ranks.current_rank() or 0,
            world_size=size if isinstance(size, int) and size > 0 else ranks.world_size(),
            mark=object(),
            timeout_s=timeout.total_seconds() if timeout else None,
        )

    def _position(self) -> Standing:
        last, log = self._last, events.current()
        if log:
            self._last = last = position_in(log, self.thread)
        elif ranks.has_process_group():
            last = last._replace(rank=ranks.current_rank() or 0, world_size=ranks.world_size())
        if not self.trains and self._looks_with_children < _LOOKS_WITH_CHILDREN:
            self._looks_with_children = self._looks_with_children + 1 if _has_children() else 0
        return last._replace(is_launcher=not self.trains and self._looks_with_children > 0)

    def _stop(self) -> None:
        self._watchdog.stop(self._ending.line(None) if self.trains else None)


_watches: dict[int, _ProcessWatch] = {}  # by process id, as a forked child needs its own


def watch_torch(torch: ModuleType) -> None:
    run = RunSettings.from_environment()
    if run is None:
        return
    if torch.__version__ < "2.10" and not any(name in os.environ for name in _RING_SIZES):
        os.environ[_RING_SIZES[0]] = "2000"  # the default of later versions
    # A rank's loader workers and compilers inherit its RANK. They never train, so go unwatched.
    if run.watched_rank != (rank := os.environ.get("RANK", "")):
        os.environ.update(replace(run, watched_rank=rank).as_environment())
        _watch_of(run)

    def note_joining(*args: Any, **kwargs: Any) -> None:
        with suppress(Exception):  # torch's own call says what is wrong with the arguments
            bound = signature(init).bind(*args, **kwargs)
            _watch_of(run).join_group(bound.arguments)

    if torch.distributed.is_available():
        public, init = torch.distributed, torch.distributed.init_process_group
        call_before(public, "init_process_group", note_joining)  # a backend may have wrapped it
        public.distributed_c10d.init_process_group = public.init_process_group


def watch_logs(_: ModuleType) -> None:
    events.on_open.append(_on_open)


def _on_open(log: AttemptLog) -> None:
    if run := RunSettings.from_environment():
        log.record(Launch(), run.started_ns)
        watch = _watch_of(run)
        watch.trains, watch.thread = True, threading.get_ident()


def _watch_of(run: RunSettings) -> _ProcessWatch:
    if os.getpid() not in _watches:
        _watches[os.getpid()] = _ProcessWatch(run)
    return _watches[os.getpid()]


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    except AttributeError:  # macOS before Python 3.13
        pass
    return True


def _warn(message: str) -> None:
    if log := events.current():
        log.warn("watchdog", message)
    else:
        stderr.say(f"stepscope: {message}")
