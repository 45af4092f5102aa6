"""Leaves a CUDA memory snapshot when memory runs out, and under --memory-stacks at the end too."""

import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from types import ModuleType

import msgspec
import torch
from torch.nn.parallel import DistributedDataParallel

from stepscope.common.background import PATIENCE_S, patiently
from stepscope.common.records import snapshot_notes
from stepscope.common.records.run_settings import RunSettings
from stepscope.common.records.snapshot_notes import FailedRequest, Frames, SnapshotNotes
from stepscope.launch.folder import write_whole
from stepscope.live import heap, layout, ranks, stderr
from stepscope.live.log import events
from stepscope.live.meter import running
from stepscope.live.torch_private import autograd, devices
from stepscope.live.watchdog import stacks

MOST_EVENTS = 100_000
_SLOW_DISK_BYTES_A_S = 5e6
# Scripts that skip a batch, and cuDNN's search for a workspace, may fail again and again.
_ALLOWED_S = 10.0
_ALLOWED_SHARE = 0.02  # of the time since CUDA started


def watch(_: ModuleType) -> None:
    if run := RunSettings.from_environment():
        heap.remember_when_frozen(heap.MODULE, *layout.CLASSES)
        devices.when_cuda_starts(Snapshots(Path(run.out), run.memory_stacks).start)


class Snapshots:
    """No method raises, since torch would raise that in place of the script's own error."""

    def __init__(self, folder: Path, with_stacks: bool) -> None:
        self._folder, self._with_stacks = folder, with_stacks
        self._started = self._spent_s = 0.0
        self._writing = threading.Lock()

    def start(self) -> None:
        self._started = time.monotonic()
        try:
            devices.call_before_out_of_memory(self._on_failure)
            if self._with_stacks:
                devices.record_memory_history(MOST_EVENTS)
                Finalize(None, self._at_end, exitpriority=1)  # while the meter knows the rank
        except Exception as error:  # noqa: BLE001 (only torch's own allocator has snapshots)
            if self._with_stacks:
                stderr.say(f"stepscope: cannot record memory stacks: {error}")

    def _on_failure(self, device: int, size: int, _allowed: int, free: int) -> None:
        def failure() -> FailedRequest:
            return FailedRequest(
                device=device,
                size=size,
                device_free=free,
                time_ns=time.time_ns(),
                frames=_frames(),
                in_backward=autograd.is_in_backward(),
            )

        now = time.monotonic()
        if self._spent_s <= _ALLOWED_S + _ALLOWED_SHARE * (now - self._started):
            with running.paused("memory snapshot", in_backward=autograd.is_in_backward()):
                self._write("out_of_memory", failure)
            self._spent_s += time.monotonic() - now

    def _at_end(self) -> None:
        if not isinstance(getattr(sys, "last_value", None), torch.OutOfMemoryError):
            self._write("memory", lambda: None)

    def _write(self, stem: str, failure: Callable[[], FailedRequest | None]) -> None:
        """A later snapshot replaces the rank's earlier one."""
        if not self._writing.acquire(blocking=False):  # several devices' threads failed at once
            return
        try:
            content, log = devices.memory_snapshot(), events.current()
            notes = _model_notes()
            notes.failure = failure()
            notes.rank = ranks.current_rank() or (log.rank if log else 0)
            in_use = {segment["device"] for segment in content["segments"]}
            for device in in_use | ({notes.failure.device} if notes.failure else set()):
                notes.device_sizes[device] = torch.cuda.get_device_properties(device).total_memory
            data = pickle.dumps({**content, snapshot_notes.KEY: msgspec.to_builtins(notes)}, 4)
            path = self._folder / f"{stem}_rank_{notes.rank}.pickle"
            patiently(
                partial(write_whole, path, data), PATIENCE_S + len(data) / _SLOW_DISK_BYTES_A_S
            )
        except Exception as error:  # noqa: BLE001
            stderr.say(f"stepscope: could not write a memory snapshot: {error!r}")
        finally:
            self._writing.release()


def _model_notes() -> SnapshotNotes:
    """Which blocks hold the model. Looking only now costs a healthy run nothing."""
    modules, optimizers = heap.instances(heap.MODULE, heap.OPTIMIZER)
    # One that is half built has no tensors yet.
    modules = [each for each in modules if "_buffers" in vars(each)]
    optimizers = [each for each in optimizers if "param_groups" in vars(each)]
    parameters = [each for module in modules for each in module.parameters(recurse=False)]
    updated = [each for o in optimizers for group in o.param_groups for each in group["params"]]
    buffers = [each for module in modules for each in module.buffers(recurse=False)]
    states = [s for o in optimizers for s in vars(o).get("state", {}).values()]
    moments = [each for state in states if isinstance(state, dict) for each in state.values()]
    is_replicated = any(isinstance(each, DistributedDataParallel) for each in modules)
    is_sharded = any(type(each).__name__ == "ZeroRedundancyOptimizer" for each in optimizers)
    return SnapshotNotes(
        addresses={  # of two parts with one block, the later counts
            "optimizer state": _addresses([*moments, *updated]),  # with any master weights
            "gradients": _addresses(each.grad for each in parameters + updated if each.is_leaf),
            "parameters": _addresses([*parameters, *buffers] if parameters else updated),
        },
        replicas=ranks.world_size() if is_replicated and not is_sharded else None,
        due_bytes=sum(map(_due_bytes, optimizers)),
        trains=bool(optimizers),
    )


def _due_bytes(optimizer: torch.optim.Optimizer) -> int:
    """How much state another library's optimizer will keep is not known."""
    due, is_torchs = 0, type(optimizer).__module__.startswith("torch.optim")
    for group in optimizer.param_groups:
        moments = is_torchs * (2 if "betas" in group else bool(group.get("momentum")))
        for each in (each for each in group["params"] if each.requires_grad and each.is_leaf):
            copies = (each.grad is None) + (0 if optimizer.state.get(each) else moments)
            due += copies * (each.to_local() if hasattr(each, "to_local") else each).nbytes
    return due


def _addresses(values: Iterable[object]) -> list[int]:
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return sorted({address for tensor in tensors for address in devices.addresses(tensor)})


def _frames() -> Frames:
    """Autograd's own thread has none but ours, so the main thread's call of it stands in."""
    walk, main = traceback.walk_stack(sys._getframe()), threading.main_thread().ident or 0
    stack = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk]
    if autograd.is_in_backward() and threading.get_ident() != main:
        stack += stacks.all_stacks(main)[0].frames
    return [
        {"filename": file, "line": line or 0, "name": name}
        for file, line, name in stack
        if file != __file__
    ]
