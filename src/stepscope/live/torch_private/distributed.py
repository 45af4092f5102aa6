"""Process groups, and the places where a rank or its device waits for other ranks."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from wrapt import register_post_import_hook, wrap_function_wrapper

from stepscope.live.torch_private import autograd, compiler

Method = Callable[..., Any]
_c10d = sys.modules.get("torch.distributed.distributed_c10d")  # absent from some builds
_world: Any = _c10d._world if _c10d else SimpleNamespace(_default_pg=None)
# The dictionary behind os.environ, whose own lookups take a microsecond.
_environment = os.environ._data  # type: ignore[attr-defined]
_RANK_KEY = os.environ.encodekey("RANK")
PIPELINE_STAGE = ("torch.distributed.pipelining.stage", "_PipelineStageBase")
FSDP_MESH_INFO = ("torch.distributed.fsdp._fully_shard._fsdp_common", "DataParallelMeshInfo")


def described_groups() -> list[tuple[str, list[int]]]:
    """The description and the ranks of each of this rank's process groups."""
    return [(group.group_desc, list(_world.pg_group_ranks[group])) for group in _world.pg_map]


def rank_sources() -> tuple[int, object]:
    """A value that changes when a program gives itself a new rank; far quicker than the rank."""
    return id(_world._default_pg), _environment.get(_RANK_KEY)


def replace_rendezvous(meet: Callable[..., Iterator[tuple[Any, int, int]]]) -> None:
    """`meet` then gives the store, the rank and the world's size, whatever the init method."""
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    handlers.update(dict.fromkeys(handlers, meet))


def fake_host_backends() -> None:
    """Groups that ask for gloo get torch's fake backend, which waits for no peer."""

    def fake(make: Any, _: object, args: Any, kwargs: Any) -> Any:
        if "gloo" in (backend := args[3]):
            import_module("torch.testing._internal.distributed.fake_pg")  # which registers it
            args = (*args[:3], backend.replace("gloo", "fake"), *args[4:])
        return make(*args, **kwargs)

    wrap_function_wrapper("torch.distributed.distributed_c10d", "_new_process_group_helper", fake)


def watch_waits(begin: Callable[[], bool], end: Callable[[], None]) -> None:
    """Calls `begin` before each wait and, if that says True, `end` after it."""

    def patch(owner: type, name: str) -> None:
        wait = getattr(owner, name)

        @wraps(wait)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not begin():
                return wait(*args, **kwargs)
            try:
                return wait(*args, **kwargs)
            finally:
                end()

        compiler.run_uncompiled(timed, with_callees=False)
        setattr(owner, name, timed)

    def time_callbacks(roots: Sequence[object], options: dict[str, Any]) -> Callable[[], None]:
        """DDP and FSDP wait for the gradients in callbacks, which run in the order of queueing."""
        node = getattr(roots[0], "grad_fn", None) if roots else None
        is_plain = not (autograd.is_in_backward() or compiler.compiles_backward())
        if node is None or not is_plain or not options.get("accumulate_grad"):
            return lambda: None
        begun: list[bool] = []
        engine = torch.autograd.Variable._execution_engine
        hook = node.register_prehook(lambda _: engine.queue_callback(lambda: begun.append(begin())))

        def finish() -> None:
            hook.remove()
            if any(begun):
                end()

        compiler.run_uncompiled(finish, with_callees=True)
        return finish

    def backward(run: Method, roots: Sequence[object], *args: Any, **kwargs: Any) -> Any:
        finish = time_callbacks(roots, kwargs)
        try:
            return run(roots, *args, **kwargs)
        finally:
            finish()

    for function in (begin, end, time_callbacks, backward):
        compiler.run_uncompiled(function, with_callees=function is not backward)
    autograd.wrap_backward(backward)
    patch(torch.distributed.Work, "wait")
    patch(DistributedDataParallel, "_distributed_broadcast_coalesced")  # of buffers
    register_post_import_hook(
        lambda module: patch(module.FSDPParamGroup, "wait_for_unshard"),
        "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    )
