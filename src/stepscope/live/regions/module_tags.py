"""Makes a model's modules regions: those that the script chooses, or a capture's layers."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import jit, nn

from stepscope.common.errors import UsageError
from stepscope.common.text import compile_pattern
from stepscope.live import heap
from stepscope.live.regions.forward_ranges import Region
from stepscope.live.torch_private import compiler
from stepscope.live.torch_private.modules import GuestHook

ModuleFilter = str | type | tuple[type, ...] | Callable[[str, nn.Module], bool]

# What torch's own wrappers call the module inside them.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_hook_keys = itertools.count(-1, -1)  # torch's own count up

_MOST_TAGS = 400  # each costs the host some microseconds a call
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class ModuleTags:
    """What `tag_modules` returns. Leaving it as a `with` block removes the tags too."""

    in_use = False  # whether the script has called `tag_modules`

    def __init__(self, modules: list[tuple[str, nn.Module]]) -> None:
        self._hook = GuestHook(next(_hook_keys))
        for name, module in modules:
            tag = Region(name)
            self._hook.add(module, tag._open, tag._close)

    def remove(self) -> None:
        self._hook.remove()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # which removes the copied model's tags too

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), ([],)  # a pickled model has no tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1 pickled the tags with the model, and this object with its modules."""
        self._hook = GuestHook(state["_key"], state["_modules"])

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
    ModuleTags.in_use = True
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


def models() -> list[nn.Module]:
    """Returns the modules that have parameters and are part of no other."""
    modules = [each for each in heap.instances(heap.MODULE)[0] if "_modules" in vars(each)]
    inner = {id(child) for each in modules for child in each.children()}
    return [
        each
        for each in modules
        if id(each) not in inner
        and not isinstance(each, jit.ScriptModule)
        and next(each.parameters(), None) is not None
    ]


def tag_layers() -> ModuleTags:
    """Tags nothing if the script has tags of its own, or compiled code that a hook may undo."""
    if ModuleTags.in_use or compiler.has_compiled():
        return ModuleTags([])
    layers = [layer for model in models() for layer in _folded(model)]
    levels = sorted(level for _, _, level in layers)
    too_deep = levels[_MOST_TAGS] if len(levels) > _MOST_TAGS else len(levels)
    return ModuleTags([(name, module) for name, module, level in layers if level < too_deep])


def _folded(model: nn.Module) -> list[tuple[str, nn.Module, int]]:
    """Numbered siblings that are built alike share a name, such as `blocks.*`."""
    while isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    layers = list(callable_modules(model))
    builds = {
        name: (name.rpartition(".")[0], type(module), *(p.shape for p in module.parameters()))
        for name, module, _ in layers
        if name.rpartition(".")[2].isdecimal()
    }
    alike = Counter(builds.values())

    def fold(index: re.Match[str]) -> str:
        build = builds.get(index.string[: index.end()])  # a list in a list has none
        return "*" if build is None or alike[build] > 1 else index[0]

    root = f"{layers[0][0]}."  # a Sequential's own names are bare numbers
    return [
        ((root if name[0].isdecimal() else "") + _INDEX.sub(fold, name), module, level)
        for name, module, level in layers
        if not isinstance(module, jit.ScriptModule)
    ]
