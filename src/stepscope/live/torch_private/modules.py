"""A module's hooks, and its parameters under FSDP2."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakValueDictionary

import torch

_Table = OrderedDict[int, Any]


class GuestHook:
    """A hook that a module's pickle and its TorchScript leave out.

    A module's tables of hooks stay the same objects, which handles of the user's point to. So it is
    each table itself that gets other methods.
    """

    def __init__(self, key: int, hosts: Sequence[torch.nn.Module] = ()) -> None:
        # torch.compile guards on a hook's key: equal blocks share a graph only if they share that.
        self._key = key
        self._hosts = hosts  # that have a plain hook with this key
        self._tables: WeakValueDictionary[int, _Table] = WeakValueDictionary()

    def add(
        self, module: torch.nn.Module, first: Callable[..., None], last: Callable[..., None]
    ) -> None:
        """Around all other hooks; `last` also runs when forward raises."""
        before, after, always = _tables_of(module)
        for table, value in ((before, first), (after, last), (always, True)):
            table[self._key] = value
            self._join(table)
        before.move_to_end(self._key, last=False)

    def add_before(self, module: Any, hook: Callable[..., None]) -> None:
        """The hook gets the module, and the call's arguments and keyword arguments."""
        module._forward_pre_hooks_with_kwargs[self._key] = True
        module._forward_pre_hooks[self._key] = hook
        self._join(module._forward_pre_hooks_with_kwargs)
        self._join(module._forward_pre_hooks)

    def remove(self) -> None:
        """Also from the deep copies that were made meanwhile."""
        for table in chain.from_iterable(map(_tables_of, self._hosts)):
            self._join(table)
        while self._tables:
            _, table = self._tables.popitem()
            table.pop(self._key, None)
            guests = vars(table)["guests"]
            guests.pop(self._key, None)
            if not guests:
                vars(table).clear()

    def _join(self, table: _Table) -> None:
        self._tables[id(table)] = table
        vars(table).setdefault("guests", {})[self._key] = self
        vars(table).update(
            __reduce_ex__=lambda _: (OrderedDict, (), None, None, iter(_own(table).items())),
            __deepcopy__=partial(_deep_copy, table),
            values=lambda: _own(table).values(),  # TorchScript reads these; a call reads items()
        )


def _tables_of(module: Any) -> tuple[_Table, _Table, _Table]:
    return module._forward_pre_hooks, module._forward_hooks, module._forward_hooks_always_called


def _own(table: _Table) -> dict[int, Any]:
    return {key: value for key, value in table.items() if key not in vars(table)["guests"]}


def _deep_copy(table: _Table, memo: dict[int, Any]) -> _Table:
    guests: dict[int, GuestHook] = vars(table)["guests"]
    copy = memo[id(table)] = OrderedDict[int, Any]()
    for key, value in table.items():
        copy[key] = value if key in guests else deepcopy(value, memo)
    for guest in guests.values():
        guest._join(copy)
    return copy


def gathered_parameters(model: torch.nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pairs each parameter that FSDP2 shards with the whole one that the graph holds."""
    for module in model.modules():
        if get_state := getattr(module, "_get_fsdp_state", None):
            state = get_state()
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                for parameter in group.fsdp_params if group else ():
                    if hasattr(parameter, "_unsharded_param"):
                        yield parameter.sharded_param, parameter._unsharded_param


def wrap_conversions(wrapper: Callable[[Any, torch.Tensor], torch.Tensor]) -> None:
    """`Module.to` and its kin then call `wrapper(convert, tensor)` for each of their tensors."""
    apply: Any = torch.nn.Module._apply

    def wrapped(module: torch.nn.Module, convert: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(convert, "func", None) is not wrapper:  # else a parent has wrapped it
            convert = partial(wrapper, convert)
        return apply(module, convert, *args, **kwargs)

    torch.nn.Module._apply = wrapped  # type: ignore[method-assign,assignment]


def attention_of(module: torch.nn.Module) -> str | None:
    """The implementation that a model of transformers has, if it could have SDPA."""
    config = getattr(module, "config", None)
    supported = getattr(module, "_supports_sdpa", False)
    return getattr(config, "_attn_implementation", None) if supported else None
