"""The parts of a training loop that `stepscope run` patches, and that a trial of `tune` asks."""

from operator import attrgetter
from typing import Any

import torch
from torch.utils._contextlib import _NoParamDecoratorContextManager
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

LoaderIterator = _BaseDataLoaderIter
# The base of `no_grad`, whose own methods TorchScript compiles and which must so stay as they are.
GradientMode = _NoParamDecoratorContextManager
GRADIENT_MODE_MODULES = ("torch.utils._contextlib", "torch.autograd.grad_mode")
sampler_of = attrgetter("_index_sampler")  # what a DataLoader shares with all its iterators

Fetcher = _MapDatasetFetcher  # its `fetch(indices)` makes a batch, in a worker or not
AUTOGRAD_CACHE = "TORCHINDUCTOR_AUTOGRAD_CACHE"
COMPILER_CONFIG = "torch._inductor.config"
COMPILER = "torch._inductor.compile_fx"  # imported when something is first compiled


def worker_pids(iterator: object) -> list[int]:
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


def draw_as_eager(config: Any) -> None:
    """Compiled code otherwise has a random number generator of its own."""
    config.fallback_random = True


def cpu_has_bf16() -> bool:
    """Whether the processor has instructions for it. Emulated, it is far slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def attention_of(module: torch.nn.Module) -> str | None:
    """The implementation that a model of transformers has, if it could have SDPA."""
    config = getattr(module, "config", None)
    supported = getattr(module, "_supports_sdpa", False)
    return getattr(config, "_attn_implementation", None) if supported else None
