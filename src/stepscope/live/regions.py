"""Names for parts of the forward pass. Readers extend each to the backward work that it causes."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, Self, TypeVar, cast

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from stepscope.common.errors import UsageError
from stepscope.common.text import compile_pattern
from stepscope.live import backward_ranges, nsys_ranges, torch_private_capture
from stepscope.live.capture import recordable
from stepscope.live.region_log import spans
from stepscope.live.torch_private_capture import next_sequence_number, profiler_is_running

Function = TypeVar("Function", bound=Callable[..., Any])
ModuleFilter = str | type | tuple[type, ...] | Callable[[str, nn.Module], bool]

# What torch's own wrappers call the module inside them.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Region:
    """What `region` returns. One thread at a time may be inside it, to any depth."""

    __slots__ = ("_entered", "_name")

    def __init__(self, name: str) -> None:
        self._name = name
        self._entered: Any = None  # (sequence number, open ranges, the entry around this one)

    def __enter__(self) -> None:
        if is_dynamo_compiling():
            return
        ranges = _open(self._name) if profiler_is_running() or nsys_ranges.recording else None
        self._entered = (next_sequence_number(), ranges, self._entered)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if is_dynamo_compiling() or self._entered is None:
            return
        first, ranges, self._entered = self._entered
        stop = next_sequence_number()
        if stop > first:
            spans.append((get_ident(), first, stop, self._name))
        if ranges:
            _close(*ranges)

    def __call__(self, function: Function) -> Function:
        name = self._name
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(
                f"region({name!r}) cannot decorate a generator, whose body runs after the call: "
                "use a `with` block inside it"
            )

        def in_region(*args: Any, **kwargs: Any) -> Any:
            with region(name):
                return function(*args, **kwargs)

        async def await_in_region(*args: Any, **kwargs: Any) -> Any:
            with region(name):
                return await function(*args, **kwargs)

        # Every decorated function shares this code, and would share its limit of recompiles.
        torch_private_capture.run_uncompiled(in_region, with_callees=False)
        wrapper = await_in_region if inspect.iscoroutinefunction(function) else in_region
        return cast(Function, functools.wraps(function)(wrapper))


def region(name: str) -> Region:
    """Names the forward work in a `with` block or a decorated function, and its backward work.

    Inside compiled code it does nothing: put it around the compiled call.
    """
    if is_dynamo_compiling():  # the only kind of block within which a graph may still break
        return contextlib.nullcontext()  # type: ignore[return-value]
    if not isinstance(name, str):
        raise UsageError('region takes a name, as in @stepscope.region("attention")')
    return Region(name)


def _open(name: str) -> tuple[object | None, bool]:
    handle = None
    if profiler_is_running():
        handle = torch_private_capture.open_user_range(recordable(name))
    if pushed := nsys_ranges.recording:
        backward_ranges.install()
        nsys_ranges.push(name)
    return handle, pushed


def _close(handle: object | None, pushed: bool) -> None:
    if pushed:
        nsys_ranges.pop()
    if handle is not None:
        torch_private_capture.close_user_range(handle)


class _ModuleRegion:
    """A pair of forward hooks. Replicas of a module may call them from several threads."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._by_thread: dict[int, Region] = {}

    def enter(self, module: nn.Module, inputs: object) -> None:
        if not is_dynamo_compiling():
            thread = get_ident()
            if thread not in self._by_thread:
                self._by_thread[thread] = Region(self._name)
            self._by_thread[thread].__enter__()

    def exit(self, module: nn.Module, inputs: object, output: object) -> None:
        # It also runs when an earlier hook raised, so there may be nothing to leave.
        if not is_dynamo_compiling() and (entered := self._by_thread.get(get_ident())):
            entered.__exit__(None, None, None)


class ModuleTags:
    """What `tag_modules` returns. Leaving it as a `with` block removes the tags too."""

    def __init__(self, hooks: list[RemovableHandle]) -> None:
        self._hooks = hooks

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def tag_modules(
    model: nn.Module, *, depth: int | None = None, filter: ModuleFilter | None = None
) -> ModuleTags:
    """Makes each module of `model` a region, named as in `named_modules`.

    Args:
        model: The root, which is named after its class.
        depth: How many levels below the root to tag. A ModuleList or ModuleDict is no level.
        filter: Tag only modules of these classes, whose name this regular expression is found
            in, or for which this function of the name and the module is true.
    """
    is_wanted = _as_predicate(filter)
    hooks = []
    for name, module, level in callable_modules(model):
        if (depth is None or level <= depth) and is_wanted(name, module):
            tag = _ModuleRegion(name)
            hooks.append(module.register_forward_pre_hook(tag.enter, prepend=True))
            hooks.append(module.register_forward_hook(tag.exit, always_call=True))
    if not hooks:
        raise UsageError(f"tag_modules: no module is within depth={depth} and filter={filter!r}")
    return ModuleTags(hooks)


def plain_name(name: str) -> str:
    """A module's or parameter's dotted name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def callable_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module, int]]:
    """Each module with its name and level. A wrapper stands for the module inside it."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(model).__name__}")
    levels: dict[str, int] = {}
    for full_name, module in model.named_modules():
        name = plain_name(full_name)
        if name in levels:
            continue
        is_level = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        levels[name] = levels.get(name.rpartition(".")[0], 0) + is_level if name else 0
        if is_level:
            yield name or type(_unwrapped(module)).__name__, module, levels[name]


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = [child for name, child in module.named_children() if name in _WRAPPED]
    return _unwrapped(inner[0]) if inner else module


def _as_predicate(wanted: ModuleFilter | None) -> Callable[[str, nn.Module], object]:
    if wanted is None:
        return lambda name, module: True
    if isinstance(wanted, str | re.Pattern):
        pattern = compile_pattern(wanted, "filter")
        return lambda name, module: pattern.search(name)
    if isinstance(wanted, type | tuple):
        return lambda name, module: isinstance(_unwrapped(module), wanted)
    return wanted


# Called from eager code below torch.compile, these must really run, or ranges would not pair up.
for _function in (
    region,
    Region.__enter__,
    Region.__exit__,
    _ModuleRegion.enter,
    _ModuleRegion.exit,
):
    torch_private_capture.run_uncompiled(_function, with_callees=True)
