"""Spares the host the memory and the time of weights whose values the virtual GPU would drop.

Memory that is never written takes no RAM, so a model can be built on a CPU that could not hold it.
"""

from collections.abc import Callable
from typing import Any

import torch

from stepscope.common.records.fit import FitRequest
from stepscope.launch.hooks import Method, patch
from stepscope.live.torch_private import modules

_LARGE_BYTES = 1 << 20  # the virtual GPU copies no values of more


def watch(_: FitRequest) -> None:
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
