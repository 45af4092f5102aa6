"""Names for parts of the forward pass. Readers extend each to the backward work that it causes."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, Self, TypeVar, cast

from torch import nn
from torch.compiler import is_dynamo_compiling

from stepscope.common.errors import UsageError
from stepscope.common.text import compile_pattern
from stepscope.live import backward_ranges, nsys_ranges, torch_private_capture
from stepscope.live.capture import recordable
from stepscope.live.region_log import log
from stepscope.live.torch_private_capture import next_sequence_number, profiler_is_running

Function = TypeVar("Function", bound=Callable[..., Any])
ModuleFilter = str | type | tuple[type, ...] | Callable[[str, nn.Module], bool]

# What torch's own wrappers call the module inside them.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_hook_keys = itertools.count(-1, -1)  # torch's own count up

# By thread and name: the profiler's handle, and whether an NVTX range was pushed.
_open_ranges: dict[tuple[int, str], list[tuple[object | None, bool]]] = {}


class Region:
    """What `region` returns. It has no state, so one object serves every use of a name."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise UsageError('region takes a name, as in @stepscope.region("attention")')
        self._name = name

    def __enter__(self) -> None:
        if not is_dynamo_compiling():
            log.events.append((next_sequence_number(), self._name, True))
            if profiler_is_running() or nsys_ranges.recording:
                _open(self._name)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not is_dynamo_compiling():
            log.events.append((next_sequence_number(), self._name, False))
            if _open_ranges:
                _close(self._name)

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


_named = functools.lru_cache(maxsize=4096)(Region)


def region(name: str) -> Region:
    """Names the forward work in a `with` block or a decorated function, and its backward work.

    Inside compiled code it does nothing: put it around the compiled call.
    """
    if is_dynamo_compiling():  # the only kind of block within which a graph may still break
        return contextlib.nullcontext()  # type: ignore[return-value]
    return _named(name)


def _open(name: str) -> None:
    handle = None
    if profiler_is_running():
        handle = torch_private_capture.open_user_range(recordable(name))
    if pushed := nsys_ranges.recording:
        backward_ranges.install()
        nsys_ranges.push(name)
    _open_ranges.setdefault((get_ident(), name), []).append((handle, pushed))


def _close(name: str) -> None:
    key = (get_ident(), name)
    if key not in _open_ranges:  # it opened before the recording began
        return
    handle, pushed = _open_ranges[key].pop()
    if not _open_ranges[key]:
        del _open_ranges[key]
    if pushed:
        nsys_ranges.pop()
    if handle is not None:
        torch_private_capture.close_user_range(handle)


class _ModuleRegion:
    """A region as a pair of forward hooks."""

    def __init__(self, name: str) -> None:
        self._region = Region(name)

    def enter(self, module: nn.Module, inputs: object) -> None:
        if not is_dynamo_compiling():
            self._region.__enter__()

    def exit(self, module: nn.Module, inputs: object, output: object) -> None:
        if not is_dynamo_compiling():
            self._region.__exit__(None, None, None)


class ModuleTags:
    """What `tag_modules` returns. Leaving it as a `with` block removes the tags too."""

    def __init__(self, modules: list[tuple[str, nn.Module]]) -> None:
        self._key = next(_hook_keys)
        self._modules = [module for _, module in modules]
        for name, module in modules:
            tag = _ModuleRegion(name)
            torch_private_capture.add_forward_hooks(module, self._key, tag.enter, tag.exit)

    def remove(self) -> None:
        while self._modules:
            torch_private_capture.remove_forward_hooks(self._modules.pop(), self._key)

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
    modules = [
        (name, module)
        for name, module, level in callable_modules(model)
        if (depth is None or level <= depth) and is_wanted(name, module)
    ]
    if not modules:
        raise UsageError(f"tag_modules: no module is within depth={depth} and filter={filter!r}")
    return ModuleTags(modules)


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
