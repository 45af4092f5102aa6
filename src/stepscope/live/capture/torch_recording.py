"""One recording by the PyTorch profiler."""

import ctypes
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from math import inf
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from stepscope.common import markers
from stepscope.common.errors import StepscopeError, UsageError
from stepscope.live import ranks
from stepscope.live.capture.recording import recordable, scratch_file
from stepscope.live.capture.sampler import StackSampler
from stepscope.live.capture.torch_budget import BudgetGuard
from stepscope.live.devices import cuda
from stepscope.live.nsys_ranges import under_nsys
from stepscope.live.regions.module_tags import tag_layers
from stepscope.live.torch_private import autograd
from stepscope.live.torch_private import profiler as private

_ONE_AT_A_TIME = (
    "torch runs one profiler at a time: stop the other one, or capture calls or steps that it "
    "does not cover"
)
_TEARDOWN = "TEARDOWN_CUPTI"
_TAIL_BYTES = 1 << 13
_TRACE_END = re.compile(rb'"traceName"[^{]*\}\s*$')
_starting = threading.Lock()
_give_way: list[Callable[[], None]] = []  # of the recording that yields to any other


@dataclass(eq=False)
class TorchRecording:
    """A `Recording` that keeps within its budget."""

    folder: Path
    budget: float = inf
    stacks: bool = False
    sampled: bool = False  # the stacks are sampled, which costs less than tracing every call
    shapes: bool = False
    memory: bool = False
    layers: bool = False  # the model's modules become regions meanwhile
    rank: int | None = None
    # It is called before another profiler starts, and must have this one abandoned.
    on_rival: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        self._tags = ExitStack()
        self._guard: BudgetGuard | None = None
        self._sampler: StackSampler | None = None
        self._is_muted = False
        self._profiler: torch.profiler.profile | None = None
        self._started = False
        self._is_overrun = False  # by a rival on another thread, which could not wait for this one
        self._unhook: Callable[[], None] | None = None

    def warm_up(self) -> None:
        if self.on_rival is None:
            for give_way in list(_give_way):
                give_way()
        has_cprofile = self.on_rival and sys.getprofile()  # the script's, which torch would unhook
        with _starting, cuda.as_current():
            _refuse_second_profiler()
            profiler = torch.profiler.profile(
                with_stack=self.stacks and not (self.sampled or has_cprofile),
                record_shapes=self.shapes,
                profile_memory=self.memory,
                experimental_config=private.with_stream_waits(),
            )
            self._state_rank(profiler)
            _protect_children()
            profiler.prepare_trace()
            self._profiler = profiler
        if self.layers:
            self._tags.enter_context(tag_layers())
        self._watch_for_rivals(True)

    def start(self) -> None:
        assert self._profiler
        self._watch_for_rivals(False)
        self._started = True
        self._guard = BudgetGuard(self.budget, self._cut, stacks=self._profiler.with_stack)
        self._sampler = StackSampler() if self.stacks and self.sampled else None
        self._profiler.start_trace()
        self._watch_for_rivals(True)

    def open_range(self, name: str) -> object:
        if self._sampler:
            self._sampler.sample()
        return private.open_user_range(recordable(name))

    def close_range(self, handle: object) -> None:
        private.close_user_range(handle)
        if self._sampler:
            self._sampler.sample()

    def set_paused(self, is_paused: bool) -> None:
        if self._guard and not self._guard.is_cut:
            self._mute(is_paused)
            self._guard.is_paused = self._is_muted
        if self._sampler:
            self._sampler.is_paused = is_paused

    def spent(self) -> float:
        return 0 if self._guard is None else inf if self._guard.is_cut else self._guard.spent()

    def completed(self, head: bytes) -> bytes:
        return self._sampler.add_to(head) if self._sampler else head

    def stop(self) -> Path:
        profiler = self._end()
        if profiler is None:
            raise UsageError(f"another profiler ended the capture; {_ONE_AT_A_TIME}")
        try:
            return _export(profiler, self.folder)
        finally:
            _free_events(profiler)

    def abandon(self) -> None:
        if self._profiler and not (self._started or self._is_overrun):
            self.start()  # torch can only stop what has started
        if profiler := self._end():
            _free_events(profiler)

    def _end(self) -> torch.profiler.profile | None:
        self._watch_for_rivals(False)
        self._tags.close()
        if self._guard:
            self._guard.close()
        if self._sampler:
            self._sampler.stop()
        if not self._mute(False):
            private.record_operators(True)
        profiler, self._profiler = self._profiler, None
        if profiler and self._is_overrun:
            private.stop_overrun(profiler, self._started)
        if profiler is None or not private.profiler_records_this_thread():
            return None
        with cuda.as_current():
            if (index := cuda.index_in_use()) is None:
                private.stop_without_waiting(profiler)  # the wait would make a context on GPU 0
                return profiler
            profiler.add_metadata_json(markers.DEVICE_KEY, str(index))
            profiler.stop_trace()
            if os.environ.get(_TEARDOWN) == "1":
                _let_cupti_detach()
        return profiler

    def _cut(self) -> bool:
        if self._profiler and self._profiler.with_stack and self._mute(True):
            sys.setprofile(None)  # torch's tracer, which cannot be resumed
        return self._mute(True)

    def _mute(self, is_muted: bool) -> bool:
        """Says whether it could. Autograd would undo it, and it would break a graph's capture."""
        if self._is_muted == is_muted:
            return True
        if not self._profiler or self._is_overrun or not private.profiler_records_this_thread():
            return False
        if autograd.is_in_backward() or cuda.is_capturing_graph():
            return False
        private.record_operators(not is_muted)
        if cuda.index_in_use() is not None:  # Kineto warns if it is given one without the other
            both = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
            with cuda.as_current():
                self._profiler.toggle_collection_dynamic(not is_muted, both)
        self._is_muted = is_muted
        return True

    def _watch_for_rivals(self, watch: bool) -> None:
        if self._unhook:
            self._unhook()
            self._unhook = None
            _give_way.clear()
        if watch and self.on_rival:
            self._unhook = private.call_before_any_profiler(self._before_rival)
            _give_way.append(self.on_rival)

    def _before_rival(self) -> None:
        if self.on_rival and not self._is_overrun:
            self.on_rival()
            self._is_overrun = self._profiler is not None

    def _state_rank(self, profiler: torch.profiler.profile) -> None:
        """torch states the process group's rank, and no other."""
        rank = ranks.current_rank() if self.rank is None else self.rank
        if rank is None or (ranks.has_process_group() and rank == ranks.current_rank()):
            return
        size = ranks.world_size() if rank == ranks.current_rank() else None
        info = {"rank": rank} | ({"world_size": size} if size else {})
        profiler.preset_metadata_json("distributedInfo", json.dumps(info))


def tear_down_cupti() -> None:
    """Kineto does that only as a recording ends. The user's setting, or torch's, overrules."""
    if _TEARDOWN not in os.environ and not _has_profiler():
        recording = TorchRecording(Path())
        recording.warm_up()
        recording.start()  # with the variable set, this would tear it down too soon
        os.environ[_TEARDOWN] = "1"
        try:
            recording.abandon()
        finally:
            del os.environ[_TEARDOWN]


def _let_cupti_detach() -> None:
    """Kineto detaches it on a thread that waits for a CUDA call, and reads the variable again.

    A capture that started meanwhile would be empty.
    """
    for _ in range(10):
        time.sleep(0.02)
        torch.cuda.synchronize()


def _has_profiler() -> bool:
    return private.profiler_is_running() or private.profiler_is_warming_up()


def _refuse_second_profiler() -> None:
    """torch itself raises nothing, and then crashes the process on export."""
    if _has_profiler():
        raise UsageError(f"another profiler is already running; {_ONE_AT_A_TIME}")
    if under_nsys() and torch.cuda.is_available():
        raise UsageError(
            "nsys is already tracing this process, and CUDA takes one tracer at a time: "
            "run without nsys, or pass enabled=False"
        )


def _free_events(profiler: torch.profiler.profile) -> None:
    """The profiler refers to itself, so a collection would free them, and stall some later step."""
    profiler.profiler = None


def _export(profiler: torch.profiler.profile, folder: Path) -> Path:
    """torch holds the GIL while it exports, so another thread would gain nothing."""
    plain = scratch_file(".pt.trace.json", folder)
    try:
        plain.with_name(f"{plain.name}.tmp").touch(0o600)  # torch fills it, and renames it
        profiler.export_chrome_trace(str(plain))
        with plain.open("rb") as file:
            file.seek(max(0, plain.stat().st_size - _TAIL_BYTES))
            is_whole = bool(_TRACE_END.search(file.read()))
    except (OSError, RuntimeError):
        is_whole = False
    plain.with_name(f"{plain.name}.tmp").unlink(missing_ok=True)
    if not is_whole:  # torch only logs a failure
        plain.unlink(missing_ok=True)
        raise StepscopeError(
            f"{plain.parent}: torch could not write the trace; set TMPDIR to a roomier disk"
        )
    return plain


@cache
def _protect_children() -> None:
    """Lets a forked child exit after torch's profiler has run in its parent.

    At exit, Kineto's destructors wait for threads that only the parent has. So the child leaves
    just before them, with its own status, once Python has shut down and C's files are flushed.
    """
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "on_exit"):
        on_exit, at_exit = library.on_exit, library["__cxa_atexit"]
        leave, flush = library["_exit"], library.fflush

        def in_child() -> None:  # the handler that is registered last runs first
            on_exit(leave, None)
            at_exit(flush, None, None)

        os.register_at_fork(after_in_child=in_child)
