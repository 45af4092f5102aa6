"""Dispatch modes, and the operators that they see."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
unseen_by_modes = torch._C._DisableTorchDispatch
_TRACING_TYPES = (FakeTensor, FunctionalTensor)


def insert_mode(mode: DispatchMode) -> None:
    """Puts `mode` under all others, where no `with` block of the user's can pop it."""
    for each in [mode, *_pop_modes()]:
        _python_dispatch._push_mode(each)


def remove_mode(mode: DispatchMode) -> None:
    for each in _pop_modes():
        if each is not mode:
            _python_dispatch._push_mode(each)


def is_active(mode: DispatchMode) -> bool:
    """Whether `mode` watches this thread now."""
    return mode in _python_dispatch._get_current_dispatch_mode_stack()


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
    """Runs the kernel that calls other operators, as autograd would have."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return operator.py_kernels[torch._C.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_composite(operator: Any) -> bool:
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return torch._C.DispatchKey.CompositeExplicitAutograd in operator.py_kernels
    key = "CompositeImplicitAutograd"
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key))


def registered_formula(operator: Any) -> Callable[..., int] | None:
    """What a custom operator's author gave to `register_flop_formula`."""
    counter = sys.modules.get("torch.utils.flop_counter")
    packet = getattr(operator, "overloadpacket", operator)
    return counter.flop_registry.get(packet) if counter else None
