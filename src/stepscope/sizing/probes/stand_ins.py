"""Stands in for what this machine lacks besides the GPU: the other ranks, and a large host's RAM.

Rank 0 runs alone, as if all the others were there and did the same. Weights whose values the
virtual GPU would drop are never written, and memory that is never written takes no RAM.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from wrapt import wrap_function_wrapper

from stepscope.launch.hooks import Method, patch
from stepscope.live.torch_private import distributed, modules

_LARGE_BYTES = 1 << 20  # the virtual GPU copies no values of more


def run_alone(gpus: int) -> None:
    def meet(*_: object, **__: object) -> Iterator[tuple[object, int, int]]:
        yield dist.HashStore(), 0, gpus  # type: ignore[attr-defined]

    distributed.replace_rendezvous(meet)
    distributed.fake_host_backends()
    spawning = sys.modules["torch.multiprocessing.spawn"]
    for module in (spawning, torch.multiprocessing):
        wrap_function_wrapper(module, "start_processes", _start_first_only)


def _start_first_only(start: Any, _: object, args: Any, kwargs: Any) -> Any:
    """`torch.multiprocessing.spawn` would start a process for each rank."""
    if len(args) > 2:
        return start(*args[:2], 1, *args[3:], **kwargs)
    return start(*args, **{**kwargs, "nprocs": 1})


def leave_weights_unset() -> None:
    for name in ("uniform_", "normal_"):
        patch(torch.Tensor, name, _unless_large)
    for name in ("trunc_normal_", "orthogonal_"):
        patch(torch.nn.init, name, _unless_large)
    modules.wrap_conversions(_without_values)


def _is_large(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
    return is_plain and tensor.is_cpu and tensor.nbytes > _LARGE_BYTES


def _unless_large(fill: Method) -> Method:
    def skipped(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return tensor if _is_large(tensor) else fill(tensor, *args, **kwargs)

    return skipped


def _without_values(convert: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> Any:
    """A change of dtype would write all of a weight, even on its way to the GPU."""
    if _is_large(tensor) and (sample := convert(tensor.new_empty(0))).dtype != tensor.dtype:
        return torch.empty_like(tensor, dtype=sample.dtype, device=sample.device)
    return convert(tensor)
