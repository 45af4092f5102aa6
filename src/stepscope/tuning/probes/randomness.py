"""Makes two runs comparable although they would draw their random numbers in different ways."""

import os
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from wrapt import register_post_import_hook, wrap_function_wrapper

from stepscope.live.torch_private import compiler, data


def remove() -> None:
    """Dropout becomes a factor, and a batch's augmentation depends only on its indices."""
    os.environ[compiler.AUTOGRAD_CACHE] = "0"  # its keys would not tell our dropout from torch's
    register_post_import_hook(compiler.draw_as_eager, compiler.COMPILER_CONFIG)
    wrap_function_wrapper(data.Fetcher, "fetch", _seeded_by_indices)
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d"):
        setattr(functional, name, _dropout)
    functional.scaled_dot_product_attention = _attention(functional.scaled_dot_product_attention)


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A factor passes through attention's last matmul, so a fused kernel can be given the same.

    Switching dropout off would hide an edit that loses it or changes its rate.
    """
    if not (training and p):
        return input
    return input.mul_((1 - p) ** 2) if inplace else input * (1 - p) ** 2


def _attention(fused: Callable[..., Any]) -> Callable[..., Any]:
    def attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        return _dropout(fused(query, key, value, attn_mask, 0.0, *args, **kwargs), dropout_p)

    return attention


def _seeded_by_indices(fetch: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """A dataset's own generator is left alone: workers would repeat its numbers, and that shows."""
    indices = args[0] if isinstance(args[0], list) else [args[0]]
    seed = zlib.crc32(repr([each for each in indices if isinstance(each, int)]).encode())
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        return fetch(*args, **kwargs)
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
