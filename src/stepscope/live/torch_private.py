"""The private torch names that the meter relies on."""

import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
_TRACING_TYPES = (FakeTensor, FunctionalTensor)
_GENERATED_MATMUL = re.compile(r"triton_tem_|micro_gemm|cutlass_fused|flex_attention")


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


@cache
def _has_generated_matmul(source: str) -> bool:
    path = Path(source)
    return path.exists() and bool(_GENERATED_MATMUL.search(path.read_text(errors="replace")))


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keeps torch.compile off a callback that can fire in the middle of a compiled function."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
