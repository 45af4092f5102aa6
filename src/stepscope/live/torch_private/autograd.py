"""Autograd: its modes, the backward pass, its nodes and what they hold."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import walk_stack
from types import CodeType
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils._contextlib import _NoParamDecoratorContextManager
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# The base of `no_grad`, whose own methods TorchScript compiles and which must so stay as they are.
GradientMode = _NoParamDecoratorContextManager
GRADIENT_MODE_MODULES = ("torch.utils._contextlib", "torch.autograd.grad_mode")
next_sequence_number = torch._C._autograd._get_sequence_nr
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")  # without unpacking them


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
    return [frame.f_code for frame, _ in walk_stack(sys._getframe(2))]


def sequence_number(node: Node) -> int:
    """The value that `next_sequence_number` had, on its thread, when `node` was made."""
    return node._sequence_nr()


def wrap_backward(wrapper: Callable[..., object]) -> Callable[[], None]:
    """Routes every backward pass through `wrapper(run, roots, *args, **kwargs)`.

    Returns the undoing, which leaves the wrapper where a later one lies on it.
    """
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward
    autograd._engine_run_backward = wrapped = functools.partial(wrapper, original)

    def undo() -> None:
        if autograd._engine_run_backward is wrapped:
            autograd._engine_run_backward = original

    return undo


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


def output_shapes(node: Node) -> list[tuple[int, ...]]:
    """The shapes of the forward results whose gradients `node` takes."""
    node_: Any = node
    return [tuple(out.shape) for out in node_._input_metadata if not out.is_nested_tensor]


def storages(tensor: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The identity and bytes of each piece of memory behind a tensor, on this rank."""
    if is_traceable_wrapper_subclass(tensor):  # DTensor, quantised and jagged tensors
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
