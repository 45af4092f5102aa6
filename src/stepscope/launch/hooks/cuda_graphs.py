"""Each replay of a CUDA graph repeats the models' calls and the optimizers' steps that it holds."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch

from stepscope.launch.hooks.auto_meter import meter

_OPTIMIZERS, _CALLS = "stepscope_optimizers", "stepscope_calls"  # attributes of a graph
_calls: list[tuple[int, object]] = []  # a model's id, and the inputs that the graph reads anyway
_captured: dict[int, object] = {}  # by the graph that is being captured, by id
_forward_passes = count(-1, -1)  # a replay makes no autograd nodes, but holds a forward pass
has_captured = False  # until then, no step need ask CUDA whether it is being captured


def note_step(optimizer: object) -> None:
    if isinstance(optimizer, torch.optim.Optimizer):  # rather than an engine around it
        _captured[id(optimizer)] = optimizer


def note_call(model_id: int, inputs: object) -> None:
    _calls.append((model_id, inputs))


def as_capture_begin(begin: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> None:
        global has_captured
        has_captured = True
        begin(*args, **kwargs)

    return noted


def as_capture_end(end: Callable[..., Any]) -> Callable[..., Any]:
    def noted(graph: torch.cuda.CUDAGraph) -> None:
        vars(graph).update({_OPTIMIZERS: list(_captured.values()), _CALLS: _calls.copy()})
        _captured.clear()
        _calls.clear()
        end(graph)

    return noted


def as_replay(replay: Callable[..., Any]) -> Callable[..., Any]:
    def metered(graph: torch.cuda.CUDAGraph) -> None:
        replay(graph)
        if meter.models and meter.is_free():
            for call in vars(graph).get(_CALLS, ()):
                meter.models.count_inputs(*call)
        for optimizer in vars(graph).get(_OPTIMIZERS, ()):
            meter.enter_optimizer(optimizer)
            meter.leave_optimizer(optimizer, _forward_passes.__next__)

    return metered
