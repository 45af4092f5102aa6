"""Records each rank's first batches, gradients and updates."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.optim import optimizer as optimizers
from wrapt import wrap_function_wrapper

from stepscope.launch.folder import write_whole
from stepscope.launch.hooks import call_before
from stepscope.live import ranks
from stepscope.live.devices import cuda
from stepscope.live.torch_private import compiler, data
from stepscope.tuning.probes.survey import Surveyor, matmuls_use_tf32
from stepscope.tuning.records import Parameter, Request, Update

_UPDATES = 8  # of each optimizer
_ELEMENTS = 2048  # of each parameter
_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "alpha", "nesterov")


class UpdateRecorder:
    def __init__(self, request: Request, surveyor: Surveyor) -> None:
        self._folder, self._surveyor = Path(request.folder), surveyor
        self._counts = Counter[int]()  # by the optimizer's id
        self._open: dict[int, list[Parameter]] = {}
        self._batches: list[int] = []
        self._has_autocast = False
        self._names: dict[int, str] = {}
        wrap_function_wrapper(data.LoaderIterator, "__next__", self._fetch)
        call_before(torch.optim.Optimizer, "__init__", self._add_hooks)
        torch.nn.modules.module.register_module_parameter_registration_hook(self._name)
        enter: Callable[..., Any] = torch.autocast.__enter__

        def noted(context: Any) -> Any:
            result = enter(context)
            self._has_autocast |= torch.is_autocast_enabled(context.device)
            return result

        torch.autocast.__enter__ = noted  # type: ignore[method-assign]
        compiler.run_uncompiled(self._fetch, with_callees=True)
        self._hooks: list[object] = []

    def _add_hooks(self, *_: object, **__: object) -> None:
        """Only now, since `torch.compiler.disable` imports much that an optimizer does anyway."""
        self._hooks = self._hooks or [
            optimizers.register_optimizer_step_pre_hook(torch.compiler.disable(self._before)),
            optimizers.register_optimizer_step_post_hook(torch.compiler.disable(self._after)),
        ]

    def _name(self, module: torch.nn.Module, name: str, parameter: object) -> None:
        self._names[id(parameter)] = f"{type(module).__name__}.{name}"

    def _fetch(self, fetch: Callable[[], Any], *_: object) -> Any:
        batch = fetch()
        if torch.is_grad_enabled():
            tensors, checksum = list(_tensors(batch)), 0
            for tensor in tensors:
                flat = tensor.detach().to_dense().cpu().flatten().contiguous()
                checksum = zlib.crc32(flat.view(torch.uint8).numpy().tobytes(), checksum)
            self._batches.append(checksum)
            self._surveyor.note_batch(tensors)
        return batch

    def _before(self, optimizer: Any, *_: object) -> None:
        if self._counts[id(optimizer)] >= _UPDATES or cuda.is_capturing_graph():
            return
        self._open[id(optimizer)] = [
            Parameter(
                self._names.get(id(weights), "a parameter"),
                list(weights.shape),
                torch.finfo(weights.dtype).eps if weights.is_floating_point() else 0.0,
                {key: _numbers(group[key]) for key in _SETTINGS if key in group},
                _sample(weights),
                None if weights.grad is None else _sample(weights.grad),
            )
            for group in optimizer.param_groups
            for weights in group["params"]
        ]

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if (parameters := self._open.pop(id(optimizer), None)) is None:
            return
        # A closure makes the gradients inside the step, and a fused step unscales them there.
        is_late = any(args[1:]) or kwargs.get("closure") or hasattr(optimizer, "grad_scale")
        tensors = [weights for group in optimizer.param_groups for weights in group["params"]]
        for parameter, weights in zip(parameters, tensors, strict=True):
            parameter.after = _sample(weights)
            if is_late:
                parameter.gradient = None if weights.grad is None else _sample(weights.grad)
        self._counts[id(optimizer)] += 1
        has_16_bits = self._has_autocast or any(each.element_size() < 4 for each in tensors)
        is_low = has_16_bits or any(map(_may_use_tf32, tensors))
        update = Update(list(self._counts).index(id(optimizer)), parameters, self._batches, is_low)
        name = f"update_{ranks.current_rank() or 0}_{self._counts.total()}.msgpack"
        write_whole(self._folder / name, msgspec.msgpack.encode(update))
        self._batches = []
        self._surveyor.write(tensors, has_16_bits)


def _may_use_tf32(weights: torch.Tensor) -> bool:
    """cuDNN's convolutions do by default."""
    return weights.is_cuda and (weights.dim() > 2 or matmuls_use_tf32())


def _tensors(batch: object) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)


def _numbers(value: object) -> list[float]:
    values = value if isinstance(value, list | tuple) else [value]
    return [float(each) for each in values if isinstance(each, Real | torch.Tensor)]


def _sample(tensor: Any) -> bytes:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    flat = local.detach().to_dense().flatten()
    if len(flat) > _ELEMENTS:
        flat = flat[_places(len(flat)).to(flat.device)]
    return bytes((flat.real if flat.is_complex() else flat).float().cpu().numpy().tobytes())


@cache
def _places(count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(count, (_ELEMENTS,), generator=generator, device="cpu")
