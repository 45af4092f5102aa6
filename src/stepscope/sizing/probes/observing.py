"""Notes the peaks, the host's pace and any skipped work, and writes them as the script ends."""

import linecache
import re
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from multiprocessing.util import Finalize
from pathlib import Path, PurePath
from traceback import walk_stack
from types import FrameType
from typing import Any

import msgspec
import torch
from wrapt import register_post_import_hook

from stepscope.common.records import fit
from stepscope.common.text import plural
from stepscope.launch.hooks import Method, call_before, patch
from stepscope.launch.hooks.auto_meter import meter
from stepscope.live import heap, ranks
from stepscope.live.meter import running
from stepscope.live.torch_private import autograd, compiler, devices, distributed
from stepscope.virtual_gpu import probe

_observed = fit.Observed()
_optimizers: list[None] = []
_passes = count()
_places: dict[str, None] = {}  # where values are read, in order

# These read values only to log them, to skip a step that overflowed, or to drop a mask of ones.
_KNOWN = re.compile(
    r"(torch|stepscope|accelerate|(pytorch_)?lightning|torchmetrics)\b"
    r"|transformers\.(trainer|masking_utils|modeling_(attn_mask_)?utils|utils)"
)
_CHECK = re.compile(r"\b(is(finite|nan|inf)|assert)\b")
_HOLDS = re.compile(r"isfinite|^\s*assert (?!not\b)")  # which a healthy job passes


class _NoOptimizer:
    param_groups = ()


def watch(request: fit.FitRequest) -> None:
    def start() -> None:
        Finalize(None, _write, [Path(request.folder)], exitpriority=2)

    patch(torch.Tensor, "__bool__", _as_branch)
    for name in ("item", "tolist", "cpu", "__int__", "__index__", "__float__"):
        patch(torch.Tensor, name, _as_read)
    devices.when_cuda_starts(start)
    call_before(torch.cuda.memory, "reset_peak_memory_stats", _note_peaks)
    torch.cuda.reset_peak_memory_stats = torch.cuda.memory.reset_peak_memory_stats
    call_before(torch.optim.Optimizer, "__init__", lambda *_, **__: _optimizers.append(None))
    autograd.wrap_backward(_backward)
    register_post_import_hook(_time_steps, "stepscope.live.meter.recorder")


def _backward(run: Method, *args: Any, **kwargs: Any) -> Any:
    """In a script with no optimizer, such as a benchmark, each backward pass ends a step."""
    result = run(*args, **kwargs)
    if meter.follows_optimizers and not _optimizers and not autograd.is_in_backward():
        meter.enter_optimizer(_NoOptimizer)
        meter.leave_optimizer(_NoOptimizer, _passes.__next__)
    return result


def _time_steps(module: Any) -> None:
    begin_step = module.Recorder.begin_step
    begun: tuple[int, ...] = ()

    def begin(recorder: Any) -> Any:
        nonlocal begun
        if begun and _observed.steps > 1:
            wall, cpu, queued = (now - then for now, then in zip(_clocks(), begun, strict=True))
            ms = min(wall, max(cpu, wall - queued)) / 1e6  # as on a machine with cores to spare
            _observed.host_ms = min(ms, _observed.host_ms or ms)
        _observed.joined_group |= ranks.has_process_group()
        record = begin_step(recorder)
        begun = _clocks()
        return record

    def count_step(*_: object, **__: object) -> None:
        _observed.steps += 1

    module.Recorder.begin_step = begin
    for name in ("end_step", "__exit__"):
        call_before(module.Recorder, name, count_step)


def _clocks() -> tuple[int, int, int]:
    """The wall clock, the CPU's time, and how long this thread and autograd's waited for a core."""
    queued, own = 0, str(threading.get_native_id())
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended
            if thread.name == own or (thread / "comm").read_text().startswith("pt_autograd"):
                queued += int((thread / "schedstat").read_text().split()[1])
    return time.perf_counter_ns(), time.process_time_ns(), queued


def _note_peaks(*_: object, **__: object) -> None:
    seen = _observed
    for device in range(torch.cuda.device_count()):
        allocated = torch.cuda.max_memory_allocated(device)
        reserved = torch.cuda.max_memory_reserved(device)
        seen.peak_allocated_bytes = max(seen.peak_allocated_bytes, allocated)
        seen.peak_reserved_bytes = max(seen.peak_reserved_bytes, reserved)


def _write(folder: Path) -> None:
    _note_peaks()
    seen = _observed
    seen.ran_out = isinstance(getattr(sys, "last_value", None), torch.OutOfMemoryError)
    seen.joined_group |= ranks.has_process_group()
    seen.doubts = _unknown_values() + ([] if seen.ran_out else _skipped_work())
    if running.recorder or seen.ran_out or not (folder / fit.OBSERVED).exists():  # not a helper's
        (folder / fit.OBSERVED).write_bytes(msgspec.json.encode(seen))


def _unknown_values() -> list[str]:
    """Where the script's course or shapes depend on values that no kernel computed."""
    found = []
    if _places:
        listed = ", ".join(list(_places)[:3]) + (", …" if len(_places) > 3 else "")
        found.append(f"the script decides by a GPU's values at {listed}, which read as zero here")
    if probe.counts()["selections"]:
        found.append("masks, nonzero or unique select by values, and select nothing here")
    return found


def _skipped_work() -> list[str]:
    found = []
    optimizers, stages = heap.instances(heap.OPTIMIZER, distributed.PIPELINE_STAGE)
    # An optimizer that keeps state has it for every parameter that it has ever updated.
    idle = sum(
        each.requires_grad and each.is_cuda and not optimizer.state.get(each)
        for optimizer in optimizers
        for group in vars(optimizer).get("param_groups", ())
        if type(optimizer).__module__.startswith("torch.optim")
        and ("betas" in group or optimizer.state)
        for each in group["params"]
    )
    if idle:
        found.append(f"{plural(idle, 'parameter')} got no gradient, as an unchosen expert's would")
    if _observed.steps < 2:
        found.append("the script made one step, and a second holds the optimizer's state too")
    if stages:
        found.append("only the first stage of the pipeline was run")
    return found


def _as_branch(read: Method) -> Method:
    def noted(tensor: torch.Tensor) -> Any:
        value, frame = read(tensor), sys._getframe(1)
        if value or not tensor.is_cuda:  # what is not zero was copied or filled there
            return value
        if _CHECK.search(line := linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
            return bool(_HOLDS.search(line))
        _note(frame)
        return value

    compiler.run_uncompiled(noted, with_callees=True)
    return noted


def _as_read(read: Method) -> Method:
    def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Outside a model's forward pass, a value is read for the log.
        if tensor.is_cuda and _in_forward(frame := sys._getframe(1)):
            _note(frame)
        return read(tensor, *args, **kwargs)

    compiler.run_uncompiled(noted, with_callees=True)
    return noted


def _in_forward(frame: FrameType) -> bool:
    return any(each.f_code.co_name == "forward" for each, _ in walk_stack(frame))


def _note(frame: FrameType) -> None:
    if not _KNOWN.match(frame.f_globals.get("__name__", "")):
        _places[f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"] = None
