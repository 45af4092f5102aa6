"""Every private torch name that stepscope relies on: what a new torch release may break."""

import functools
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import profiler as _profiler
from torch.autograd.graph import Node
from torch.utils import _python_dispatch

# Counting FLOPs

DispatchMode = _python_dispatch.TorchDispatchMode
_TRACING_TYPES = (FakeTensor, FunctionalTensor)
_GENERATED_MATMUL = re.compile(r"triton_tem_|micro_gemm|cutlass_fused|flex_attention")
# Compiled code's guards fail on every call under a mode: pytorch/pytorch#164992.
_GUARDS_FAIL_UNDER_MODES = torch.__version__ < "2.10"


def mode_would_recompile() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return _GUARDS_FAIL_UNDER_MODES and frames is not None and bool(frames.output_codes.seen)


def insert_mode(mode: DispatchMode) -> None:
    """Puts `mode` under all others, where no `with` block of the user's can pop it."""
    for each in [mode, *_pop_modes()]:
        _python_dispatch._push_mode(each)


def remove_mode(mode: DispatchMode) -> None:
    for each in _pop_modes():
        if each is not mode:
            _python_dispatch._push_mode(each)


def _pop_modes() -> list[DispatchMode]:
    count = torch._C._len_torch_dispatch_stack()
    return [_python_dispatch._pop_mode() for _ in range(count)][::-1]


def wraps_tensors(kind: type) -> bool:
    """Whether a tensor subclass, such as DTensor, turns operators into ones on plain tensors."""
    handler = getattr(kind, "__torch_dispatch__", None)
    plain = torch._C._disabled_torch_dispatch_impl
    return handler is not plain and not issubclass(kind, _TRACING_TYPES)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether work on `tensor` is the compiler's or DTensor's own, rather than the model's."""
    compiling = torch._guards.TracingContext.try_get() is not None
    return compiling or isinstance(tensor, _TRACING_TYPES) or tensor.is_meta


def operator_name(operator: Any) -> str:
    """Such as "aten::mm", without the overload."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return f"higher_order::{operator.name()}"
    return str(operator._schema.name)


def argument_names(operator: Any) -> list[str]:
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return []
    return [argument.name for argument in operator._schema.arguments]


def unwrapped(operator: Any, args: Any) -> tuple[Any, Any]:
    """The call inside a compiled graph's wrapper, such as one that restores the random state."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        for at, inner in enumerate(args[:2]):
            if isinstance(inner, torch._ops.OpOverload):
                return inner, args[at + 1 :]
    return operator, args


def run_composite(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs the C++ kernel that calls other operators, as autograd would have."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_composite(operator: Any) -> bool:
    key = "CompositeImplicitAutograd"
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


def registered_formula(operator: Any) -> Callable[..., int] | None:
    """What a custom operator's author gave to `register_flop_formula`."""
    counter = sys.modules.get("torch.utils.flop_counter")
    packet = getattr(operator, "overloadpacket", operator)
    return counter.flop_registry.get(packet) if counter else None


def running_backward_node() -> Any:
    """The autograd node that this thread is running, or None outside the backward pass."""
    return torch._C._current_autograd_node()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def custom_function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def is_compiled(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def is_recomputing(node: Any) -> bool:
    """Reentrant checkpointing reruns the forward in its own node, the other kind inside any."""
    if "Checkpoint" in type(node).__name__:
        return True
    return any(code.co_name == "recompute_fn" for code in _callers())


def is_in_optimizer() -> bool:
    """Whether an optimizer's own code is running, rather than a closure that it called."""
    for code in _callers():
        name = code.co_name
        if name in ("_call_impl", "apply") or "closure" in name:
            return False
        if name == "wrapper" and Path(code.co_filename).match("torch/optim/optimizer.py"):
            return True
    return False


def _callers() -> list[CodeType]:
    codes = []
    frame = sys._getframe(1).f_back
    while frame:
        codes.append(frame.f_code)
        frame = frame.f_back
    return codes


def inductor_generated_matmuls() -> bool:
    """Whether compiled code in this process has matmul or attention kernels of its own."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    modules = cache.modules if cache else []
    return any(_has_generated_matmul(each.__file__) for each in modules if hasattr(each, "call"))


@functools.cache
def _has_generated_matmul(source: str) -> bool:
    path = Path(source)
    return path.exists() and bool(_GENERATED_MATMUL.search(path.read_text(errors="replace")))


# Capturing, regions and the autograd graph

next_sequence_number = torch._C._autograd._get_sequence_nr
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")  # without unpacking them
_session_class = _profiler.profile
_c10d = sys.modules.get("torch.distributed.distributed_c10d")  # absent from some builds
_world: Any = _c10d._world if _c10d else SimpleNamespace(_default_pg=None)
# The dictionary behind os.environ, whose own lookups take a microsecond.
_environment = os.environ._data  # type: ignore[attr-defined]
_RANK_KEY = os.environ.encodekey("RANK")


def profiler_is_running() -> bool:
    """Whether a profiler is recording, on any thread."""
    return _profiler._is_profiler_enabled


def profiler_records_this_thread() -> bool:
    return torch._C._autograd._profiler_enabled()


def profiler_is_warming_up() -> bool:
    """No flag is set during a schedule's warm-up, so look for the session itself."""
    return any(
        type(session) is _session_class
        and getattr(session, "entered", False)
        and not session.profiling_start_time_ns
        for session in gc.get_referrers(_session_class)
    )


def rank_sources() -> tuple[int, object]:
    """A value that changes when a program gives itself a new rank; far quicker than the rank."""
    return id(_world._default_pg), _environment.get(_RANK_KEY)


def open_user_range(name: str) -> object:
    """What `record_function` does, without its two trips through the dispatcher."""
    return torch._C._autograd._record_function_with_args_enter(name)


def close_user_range(handle: object) -> None:
    torch._C._autograd._record_function_with_args_exit(handle)  # type: ignore[arg-type]


def run_uncompiled(function: Callable[..., object], *, with_callees: bool) -> None:
    """Stops torch.compile from compiling `function` as a frame of its own; inlining still works.

    Unlike `torch.compiler.disable`, this breaks no graph, adds no call and imports nothing.
    """
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        action.SKIP, action.SKIP if with_callees else action.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)


def sequence_number(node: Node) -> int:
    """The value that `next_sequence_number` had, on its thread, when `node` was made."""
    return node._sequence_nr()


def wrap_backward(wrapper: Callable[..., object]) -> None:
    """Routes every backward pass through `wrapper(run, roots, *args, **kwargs)`."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = functools.partial(wrapper, autograd._engine_run_backward)


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It would trace a node's hooks instead of running them."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled)


def add_forward_hooks(
    module: torch.nn.Module, key: int, first: Callable[..., None], last: Callable[..., None]
) -> None:
    """Adds hooks around all others; `last` also runs when forward raises.

    torch.compile guards on a hook's key. The public methods give each hook a new one, so that
    equal blocks would each be compiled anew until the limit of recompiles is hit.
    """
    module._forward_pre_hooks[key] = first
    module._forward_pre_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]
    module._forward_hooks[key] = last
    module._forward_hooks_always_called[key] = True


def remove_forward_hooks(module: torch.nn.Module, key: int) -> None:
    module._forward_pre_hooks.pop(key, None)
    module._forward_hooks.pop(key, None)
    module._forward_hooks_always_called.pop(key, None)


def saved_tensors(node: Node) -> Iterator[torch.Tensor]:
    """What `node` holds for backward. Nothing is unpacked, as that would rerun a checkpoint."""
    for attribute in _saved_attributes(type(node)):
        try:
            slots = getattr(node, attribute)
        except RuntimeError:  # a list of tensors that an earlier backward pass has freed
            continue
        for slot in slots if isinstance(slots, tuple | list) else [slots]:
            held = getattr(slot, "data", None)  # a tensor, or what a pack hook made of it
            for value in held if isinstance(held, tuple | list) else [held]:
                if isinstance(value, torch.Tensor):
                    yield value


@functools.cache
def _saved_attributes(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def gathered_parameters(model: torch.nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs each parameter that FSDP2 shards with the whole one that the graph holds."""
    for module in model.modules():
        if get_state := getattr(module, "_get_fsdp_state", None):
            state = get_state()
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                for parameter in group.fsdp_params if group else ():
                    if hasattr(parameter, "_unsharded_param"):
                        yield parameter.sharded_param, parameter._unsharded_param


def output_shapes(node: Node) -> list[tuple[int, ...]]:
    """The shapes of the forward results whose gradients `node` takes."""
    node_: Any = node
    return [tuple(out.shape) for out in node_._input_metadata if not out.is_nested_tensor]


def storages(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The identity and bytes of each piece of memory behind a tensor, on this rank."""
    if _python_dispatch.is_traceable_wrapper_subclass(
        tensor
    ):  # DTensor, quantised and jagged tensors
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    elif tensor.layout == torch.strided:
        storage = tensor.untyped_storage()
        yield storage._cdata, storage.nbytes()
        return
    else:
        yield id(tensor), tensor.numel() * tensor.element_size()
        return
    for part in parts:
        if isinstance(part, torch.Tensor):
            yield from storages(part.detach())
