"""Lets rank 0 run alone, as if all the others were there and did the same."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from wrapt import wrap_function_wrapper

from stepscope.common.records.fit import FitRequest
from stepscope.live.torch_private import distributed as private


def watch(request: FitRequest) -> None:
    def meet(*_: object, **__: object) -> Iterator[tuple[object, int, int]]:
        yield dist.HashStore(), 0, request.gpus  # type: ignore[attr-defined]

    private.replace_rendezvous(meet)
    private.fake_host_backends()
    spawning = sys.modules["torch.multiprocessing.spawn"]
    for module in (spawning, torch.multiprocessing):
        wrap_function_wrapper(module, "start_processes", _start_first_only)


def _start_first_only(start: Any, _: object, args: Any, kwargs: Any) -> Any:
    """`torch.multiprocessing.spawn` would start a process for each rank."""
    if len(args) > 2:
        return start(*args[:2], 1, *args[3:], **kwargs)
    return start(*args, **{**kwargs, "nprocs": 1})
