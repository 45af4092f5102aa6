"""Patches torch so that optimizers, data loaders and CUDA graphs drive the `AutoMeter`.

These wrap whole calls. torch's own optimizer hooks run inside the profiler's range for the
optimizer, where a capture cannot stop, and miss the steps that GradScaler skips.
"""

import sys
from functools import cache, wraps
from itertools import count
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from stepscope.launch import sightings
from stepscope.launch.hooks import Method, call_before, patch
from stepscope.launch.hooks.auto_meter import meter
from stepscope.live.devices import cuda
from stepscope.live.log import loaders
from stepscope.live.torch_private import autograd, compiler, data

_ACCELERATE = "accelerate.data_loader"
_READ_AHEAD = "stepscope_read_ahead"  # an attribute of a loader's iterator
# Each replay of a CUDA graph repeats the models' calls and the optimizers' steps that it holds.
_OPTIMIZERS, _CALLS = "stepscope_optimizers", "stepscope_calls"  # attributes of a graph
_captured: dict[int, object] = {}  # the optimizers in the graph that is being captured, by id
captured_calls: list[tuple[int, object]] = []  # a model's id, and the inputs that the graph reads
_forward_passes = count(-1, -1)  # a replay makes no autograd nodes, but holds a forward pass


def watch(_: ModuleType) -> None:
    """A process that makes no optimizer, and has no step function, is left as it is."""
    if not meter.follows_optimizers:
        _patch_loaders()
        return
    with_range = torch.optim.Optimizer.profile_hook_step  # wraps each class's step on first use

    def with_range_and_meter(step: Method) -> Method:
        _patch_loop()
        meter.expect_training()
        sightings.note(sightings.OPTIMIZER)
        return as_update(with_range(step))

    torch.optim.Optimizer.profile_hook_step = staticmethod(with_range_and_meter)  # type: ignore[method-assign,assignment]


@cache
def _patch_loop() -> None:
    _patch_loaders()
    patch(torch.amp.GradScaler, "step", lambda step: as_update(step, _scalers_optimizer))
    call_before(torch.cuda.CUDAGraph, "capture_end", _keep_captured)
    patch(torch.cuda.CUDAGraph, "replay", _as_replay)
    call_before(torch.cuda, "make_graphed_callables", _remove_our_hooks)
    patch(autograd.GradientMode, "__new__", _as_gradients_off)
    patch(torch.inference_mode, "__enter__", _as_gradients_off)


def _patch_loaders() -> None:
    patch(torch.utils.data.DataLoader, "__iter__", _as_loader_start)
    patch(data.LoaderIterator, "__next__", _as_fetch)
    patch(torch.nn.Module, "train", _as_mode_switch)  # a model's own eval() may skip Module's


def as_update(step: Method, find_optimizer: Method | None = None) -> Method:
    """`step` as a call that updates the weights."""
    untraced = [torch.compiler.disable(each) for each in _AROUND_UPDATES]
    for function in _AROUND_UPDATES:
        compiler.run_uncompiled(function, with_callees=True)
    count_nodes = autograd.next_sequence_number

    @wraps(step)
    def metered(*args: Any, **kwargs: Any) -> Any:
        # Only while it traces does torch.compile need the wrappers, which cost more than the rest.
        enter, leave = untraced if is_dynamo_compiling() else _AROUND_UPDATES
        optimizer = find_optimizer(*args, **kwargs) if find_optimizer else args[0]
        if not enter(optimizer):
            return step(*args, **kwargs)
        stepped = None
        try:
            result = step(*args, **kwargs)
            stepped = optimizer
            return result
        finally:
            leave(stepped, count_nodes)

    return metered


def _scalers_optimizer(_scaler: object, optimizer: object, *_: object, **__: object) -> object:
    return optimizer


def _enter_optimizer(optimizer: object) -> bool:
    """Whether a step can end with this call."""
    if cuda.is_capturing_graph():
        if isinstance(optimizer, torch.optim.Optimizer):  # rather than an engine around it
            _captured[id(optimizer)] = optimizer
        return False
    if autograd.is_in_backward():
        meter.note_step_in_backward()
        return False
    meter.enter_optimizer(optimizer)
    return True


_AROUND_UPDATES: list[Method] = [_enter_optimizer, meter.leave_optimizer]


def _as_loader_start(start: Method) -> Method:
    def metered(loader: Any) -> Any:
        sampler = data.sampler_of(loader)
        iterator, for_training = meter.fetch(sampler, start, loader, False, is_grad_enabled())
        if for_training:
            loaders.note_start(loader, iterator)
        return iterator

    compiler.run_uncompiled(metered, with_callees=True)
    return metered


def _as_fetch(fetch: Method) -> Method:
    def after_read_ahead(iterator: Any) -> Any:
        meter.add_batch(vars(iterator).pop(_READ_AHEAD))
        return fetch(iterator)

    def metered(iterator: Any) -> Any:
        # Accelerate hands a batch on only when it asks for the next.
        reads_ahead = (
            _ACCELERATE in sys.modules and sys._getframe(1).f_globals.get("__name__") == _ACCELERATE
        )
        call = after_read_ahead if reads_ahead and hasattr(iterator, _READ_AHEAD) else fetch
        sampler = data.sampler_of(iterator)
        batch, for_training = meter.fetch(sampler, call, iterator, True, is_grad_enabled())
        if for_training and reads_ahead:
            setattr(iterator, _READ_AHEAD, batch)
        elif for_training:
            meter.add_batch(batch)
        return batch

    compiler.run_uncompiled(metered, with_callees=True)
    return metered


def _as_mode_switch(train: Method) -> Method:
    def noted(module: torch.nn.Module, mode: bool = True) -> Any:
        if not torch.compiler.is_compiling() and meter.recorder:
            if mode:
                meter.note_training_mode(module)
            else:
                meter.note_eval_mode(module, module.training)
        return train(module, mode)

    return noted


def _remove_our_hooks(*_: object, **__: object) -> None:
    if meter.models:  # torch refuses to graph a module that has any
        meter.models.remove()


def _keep_captured(graph: torch.cuda.CUDAGraph) -> None:
    vars(graph).update({_OPTIMIZERS: list(_captured.values()), _CALLS: captured_calls.copy()})
    _captured.clear()
    captured_calls.clear()


def _as_replay(replay: Method) -> Method:
    def metered(graph: torch.cuda.CUDAGraph) -> None:
        replay(graph)
        if meter.models and meter.is_free():
            for call in vars(graph).get(_CALLS, ()):
                meter.models.count_inputs(*call)
        for optimizer in vars(graph).get(_OPTIMIZERS, ()):
            meter.enter_optimizer(optimizer)
            meter.leave_optimizer(optimizer, _forward_passes.__next__)

    return metered


def _as_gradients_off(begin: Method) -> Method:
    def noted(*args: Any, **kwargs: Any) -> Any:
        watched = not torch.compiler.is_compiling() and meter.iterations.watches_gradient_mode
        if watched and torch.is_grad_enabled():
            meter.note_sign(_place(sys._getframe(1)))
        return begin(*args, **kwargs)

    compiler.run_uncompiled(noted, with_callees=True)
    return noted


def _place(frame: FrameType | None) -> tuple[object, ...]:
    """The first line of the stack that is not the machinery of a decorator."""
    while frame and frame.f_globals.get("__name__") in autograd.GRADIENT_MODE_MODULES:
        frame = frame.f_back
    return (frame.f_code, frame.f_lasti) if frame else ()
