"""Notes the peaks, the host's pace and any skipped work, and writes them as the script ends."""

import sys
import threading
import time
from contextlib import suppress
from itertools import count
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import msgspec
import torch
from wrapt import register_post_import_hook

from stepscope.common.records import fit
from stepscope.common.text import plural
from stepscope.launch.hooks.auto_meter import meter
from stepscope.launch.hooks.torch_loop import Method, patch
from stepscope.live import heap, ranks
from stepscope.live.meter import running
from stepscope.live.torch_private import allocator, autograd, distributed
from stepscope.sizing.probes import values

_observed = fit.Observed()
_optimizers: list[None] = []
_passes = count()


class _NoOptimizer:
    param_groups = ()


def watch(request: fit.FitRequest) -> None:
    def start() -> None:
        Finalize(None, _write, [Path(request.folder)], exitpriority=2)

    allocator.when_cuda_starts(start)
    patch(torch.cuda.memory, "reset_peak_memory_stats", _noting_peaks)
    torch.cuda.reset_peak_memory_stats = torch.cuda.memory.reset_peak_memory_stats
    patch(torch.optim.Optimizer, "__init__", _as_optimizer)
    autograd.wrap_backward(_backward)
    register_post_import_hook(_time_steps, "stepscope.live.meter.recorder")


def _as_optimizer(init: Method) -> Method:
    def noted(*args: Any, **kwargs: Any) -> None:
        _optimizers.append(None)
        init(*args, **kwargs)

    return noted


def _backward(run: Method, *args: Any, **kwargs: Any) -> Any:
    """In a script with no optimizer, such as a benchmark, each backward pass ends a step."""
    result = run(*args, **kwargs)
    if meter.follows_optimizers and not _optimizers and not autograd.is_in_backward():
        meter.enter_optimizer(_NoOptimizer)
        meter.leave_optimizer(_NoOptimizer, _passes.__next__)
    return result


def _time_steps(module: Any) -> None:
    begin_step, end_step = module.Recorder.begin_step, module.Recorder.end_step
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

    def end(recorder: Any, *failure: Any, **named: Any) -> None:
        _observed.steps += 1
        end_step(recorder, *failure, **named)

    module.Recorder.begin_step = begin
    module.Recorder.end_step = module.Recorder.__exit__ = end


def _clocks() -> tuple[int, int, int]:
    """The wall clock, the CPU's time, and how long this thread and autograd's waited for a core."""
    queued, own = 0, str(threading.get_native_id())
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has ended
            if thread.name == own or (thread / "comm").read_text().startswith("pt_autograd"):
                queued += int((thread / "schedstat").read_text().split()[1])
    return time.perf_counter_ns(), time.process_time_ns(), queued


def _noting_peaks(reset: Method) -> Method:
    def noted(*args: Any, **kwargs: Any) -> None:
        _note_peaks()
        reset(*args, **kwargs)

    return noted


def _note_peaks() -> None:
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
    seen.doubts = values.doubts()
    if not seen.ran_out:
        seen.doubts += _skipped_work()
    if running.recorder or seen.ran_out or not (folder / fit.OBSERVED).exists():  # not a helper's
        (folder / fit.OBSERVED).write_bytes(msgspec.json.encode(seen))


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
