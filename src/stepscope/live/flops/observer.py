"""Watches the operators of a real step. It runs each exactly as it was called."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from stepscope.live.devices import cuda
from stepscope.live.flops import operators as operator_flops
from stepscope.live.flops.estimate import OperatorCall, OpFlops, Phase, Tally
from stepscope.live.torch_private import autograd, compiler, dispatch

_HEAVY_NAME = re.compile(r"attention|attn|linear|matmul|gemm|expert|moe|conv(?!ert)|scan", re.I)


class _Operator(NamedTuple):
    name: str
    arguments: list[str]
    formula: operator_flops.Formula | None
    composite: bool
    foreign: bool  # it may hold matmuls that nothing here knows of


@cache
def _describe(operator: Any) -> _Operator:
    name = dispatch.operator_name(operator)
    known = name.partition("::")[0] in operator_flops.KNOWN_LIBRARIES
    return _Operator(
        name,
        dispatch.argument_names(operator),
        operator_flops.formula_of(name),
        name in operator_flops.COMPOSITES and dispatch.is_composite(operator),
        name in operator_flops.OPAQUE or not known,
    )


class Observer(dispatch.DispatchMode):
    """Between `start` and `stop` it fills `tally`, except while `paused`."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise torch.compile falls back to eager, and stays there

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tally = Tally()
        self.paused = False
        self._patches = ExitStack()
        self._sees_flex_kernels = False
        self._custom_functions: dict[type, bool] = {}  # whether each still looks like hidden work

    def attach(self) -> None:
        """Watches this thread."""
        dispatch.insert_mode(self)

    def detach(self) -> None:
        dispatch.remove_mode(self)

    def start(self) -> None:
        self.attach()
        replay, apply = torch.cuda.CUDAGraph.replay, torch.nn.DataParallel.parallel_apply

        def noting_replay(graph: torch.cuda.CUDAGraph) -> None:
            self.tally.replayed_graph |= not self.paused
            replay(graph)

        def watching_replicas(model: Any, replicas: list[Any], inputs: Any, kwargs: Any) -> Any:
            if len(replicas) > 1:  # else it starts no thread
                replicas = [partial(self._watch_replica, replica) for replica in replicas]
            return apply(model, replicas, inputs, kwargs)

        # A replay runs no operator, and DataParallel runs forward on threads of its own.
        self._patches.enter_context(patch.object(torch.cuda.CUDAGraph, "replay", noting_replay))
        self._patches.enter_context(
            patch.object(torch.nn.DataParallel, "parallel_apply", watching_replicas)
        )
        self._sees_flex_kernels = compiler.has_inductor()
        if self._sees_flex_kernels:
            self._patches.enter_context(compiler.watching_flex_kernels(self._count_flex_kernel))

    def _watch_replica(self, replica: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.attach()
        try:
            return replica(*args, **kwargs)
        finally:
            self.detach()

    def stop(self) -> Tally:
        self.paused = True
        self.detach()
        self._patches.close()
        hidden = self.tally.hidden
        hidden.update(each.__name__ for each, heavy in self._custom_functions.items() if heavy)
        if compiler.inductor_generated_matmuls(besides_flex=self._sees_flex_kernels):
            hidden.add("kernels that torch.compile generated")
        return self.tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        operator = _describe(func)
        if operator.arguments and any(map(dispatch.wraps_tensors, types)):
            return NotImplemented  # the subclass goes first, and comes back with this rank's shapes
        self.tally.operators += 1
        if operator.composite and _is_plain(args):
            self.attach()
            try:
                return dispatch.run_composite(func, args, kwargs)
            finally:
                self.detach()
        result = func(*args, **kwargs)
        node = autograd.running_backward_node()
        if node is not None:
            self._note_backward(node)
        if operator.formula or operator.foreign:
            try:
                self._count(func, node, args, kwargs, result)
            except Exception:  # noqa: BLE001 (a library's formula, or arguments that ours lacks)
                self.tally.hidden.add(operator.name)
        return result

    def _count(self, func: Any, node: Any, args: Any, kwargs: Any, result: Any) -> None:
        func, args = dispatch.unwrapped(func, args)
        operator = _describe(func)
        tensors = list(_tensors([*args, *kwargs.values()]))
        matters = tensors and (operator.formula or operator.foreign)
        if not matters or any(map(dispatch.is_traced, tensors)):
            return
        phase = _phase(node, tensors)
        if phase is None:
            return
        if operator.formula and _is_plain(tensors):
            named = dict(zip(operator.arguments, args, strict=False)) | kwargs
            work = operator.formula(args, named if operator.arguments else {}, result)
        elif operator.foreign and (registered := dispatch.registered_formula(func)):
            work = OpFlops(registered(*args, **kwargs, out_val=result))
        else:
            matrices = sum(tensor.dim() > 1 for tensor in tensors)
            if matrices > 1 or not operator.arguments or _HEAVY_NAME.search(operator.name):
                self.tally.hidden.add(operator.name)
            return
        operand = next((tensor for tensor in tensors if tensor.dim() > 1), tensors[0])
        self._add(work, phase, node, operand, operator.name)

    def _count_flex_kernel(self, describe: Callable[[], compiler.FlexLaunch]) -> None:
        if self.paused or not dispatch.is_active(self):
            return
        try:
            launch, node = describe(), autograd.running_backward_node()
            if not dispatch.is_traced(launch.query) and (phase := _phase(node, [launch.query])):
                with dispatch.unseen_by_modes():  # selective checkpointing would record the copies
                    work = operator_flops.compiled_flex_attention(launch)
                self._add(work, phase, node, launch.query, "flex_attention")
        except Exception:  # noqa: BLE001 (another torch may word its kernels differently)
            self.tally.hidden.add("flex attention")

    def _add(
        self, work: OpFlops, phase: Phase, node: Any, operand: torch.Tensor, name: str
    ) -> None:
        if work.late and operand.is_cuda and cuda.is_capturing_graph():
            return  # it does not run now, so the values that it depends on never come
        dtype = operator_flops.dtype_of(operand, name)
        self.tally.work.append(OperatorCall(phase, dtype, operand.get_device(), work))
        if (function := autograd.custom_function_of(node)) is not None:
            self._custom_functions[function] = False

    def _note_backward(self, node: Any) -> None:
        """A custom Function that takes a weight and runs no matmul has a kernel of its own."""
        self.tally.ran_backward = True
        function = autograd.custom_function_of(node)
        if function is None or function in self._custom_functions:
            return
        leaves = (getattr(source, "variable", None) for source, _ in node.next_functions)
        takes_weight = any(isinstance(w, torch.nn.Parameter) and w.dim() > 1 for w in leaves)
        heavy = takes_weight or bool(_HEAVY_NAME.search(function.__name__))
        self._custom_functions[function] = heavy and not function.__module__.startswith("torch.")


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _is_plain(values: Any) -> bool:
    """Sparse and nested tensors do less work than a shape would say."""
    return not any(each.is_nested or "sparse" in str(each.layout) for each in _tensors(values))


def _phase(node: Any, tensors: list[torch.Tensor]) -> Phase | None:
    """None for an optimizer's matmuls, such as Muon's."""
    if node is not None:
        if autograd.is_recomputing(node):
            return "recompute"
        return "compiled backward" if autograd.is_compiled(node) else "backward"
    recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return "forward" if recorded or not autograd.is_in_optimizer() else None
