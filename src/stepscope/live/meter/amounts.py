"""How much a step worked on: read from a batch's shapes, or given as a number or a tensor."""

import dataclasses
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from math import inf, nan, prod
from numbers import Real
from typing import Any

import numpy as np
from msgspec import Struct

from stepscope.common.errors import UsageError
from stepscope.live.devices.clocks import Mark

Extent = tuple[float, ...]  # a batch's rows, then the elements a row of each tensor, main one first
_Leaf = tuple[object, tuple[int, ...], Any]  # the nearest key, the shape, the dtype

# The first that matches any key counts. The halves of a pair have a key each, as in DPO.
_TOKEN_KEYS = (
    "input_ids",
    "tokens",
    "token_ids",
    r"\w+_(input|token)_ids|input_ids_\w+",
    "(prompt|completion)_ids",
)
_PACKED_ENDS = re.compile(r"cu_seq_?lens(_q)?")
_TOKEN_DTYPES = ("int64", "int32", "uint32", "uint16", "int16")
_Tensor: Any = None  # torch's, once one has been seen: a JAX job may have no torch


class BatchSize(Struct, frozen=True):
    amounts: dict[str, float]
    extent: Extent
    # What only values can tell, as places among the batch's arrays:
    masks: tuple[int, ...] = ()  # which tokens are no padding
    positions: int | None = None  # where the sequences of packed rows begin


def measure(batch: object) -> tuple[BatchSize, list[Any]]:
    """Returns what the shapes tell, and the batch's arrays."""
    leaves: list[_Leaf] = []
    arrays: list[Any] = []
    _collect(batch, None, leaves, arrays, ())
    return _size(tuple(leaves)), arrays


def _collect(
    value: Any, key: object, leaves: list[_Leaf], arrays: list[Any], parents: tuple[int, ...]
) -> None:
    kind = type(value)
    is_named, items = kind is not list and kind is not tuple, value
    if kind is dict:
        items = value.items()
    elif is_named and (is_tensor(value) or isinstance(value, np.ndarray) or _is_jax_array(value)):
        leaves.append((key, _shape(value), value.dtype))
        arrays.append(value)
        return
    elif is_named:
        items = _named_parts(value)
    for each in items:
        name, item = each if is_named else (key, each)
        if type(item) is _Tensor and not item.is_nested:
            leaves.append((name, item.shape, item.dtype))
            arrays.append(item)
        elif type(item) not in (int, float, str) and item is not value and id(item) not in parents:
            _collect(item, name, leaves, arrays, (*parents, id(value)))


def is_tensor(value: object) -> bool:
    global _Tensor
    _Tensor = _Tensor or getattr(sys.modules.get("torch"), "Tensor", None)
    return _Tensor is not None and isinstance(value, _Tensor)


def _is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _named_parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", [None] * len(value)), value, strict=True)
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    # Of any other object only its own tensors: its other attributes may lead to a whole dataset.
    return [pair for pair in getattr(value, "__dict__", {}).items() if is_tensor(pair[1])]


def _shape(array: Any) -> tuple[int, ...]:
    if is_tensor(array):
        if array.is_nested:  # rows of uneven length: their mean length keeps the total right
            return (array.size(0), array.numel() / max(1, array.size(0)))
        if hasattr(array, "to_local"):
            with sys.modules["torch"].no_grad():
                array = array.to_local()
    elif array.ndim and array.size and not getattr(array, "is_fully_addressable", True):
        # A JAX array that spans hosts: this one's share, so that the ranks add up to the whole.
        own = sum(shard.data.size for shard in array.addressable_shards if not shard.replica_id)
        return (array.shape[0] * own / array.size, *array.shape[1:])
    return tuple(array.shape)


@lru_cache(maxsize=1024)
def _size(leaves: tuple[_Leaf, ...]) -> BatchSize:
    amounts: dict[str, float] = {}
    if leaves:
        amounts["bytes"] = sum(round(prod(shape)) * dtype.itemsize for _, shape, dtype in leaves)
    arrays = [leaf for leaf in leaves if leaf[1]]
    if not arrays:
        return BatchSize(amounts, ())
    masks: tuple[int, ...] = ()
    positions = None
    if main := _token_tensors(arrays):
        amounts["tokens"] = sum(round(prod(shape)) for _, shape, _ in main)
        rows = sum(prod(shape[:-1]) for _, shape, _ in main)
        if all(len(shape) > 1 for _, shape, _ in main):  # a flat row of tokens hides its samples
            whole = [leaf for leaf in main if not str(leaf[0]).startswith("prompt_")] or main
            amounts["samples"] = sum(shape[0] for _, shape, _ in whole)
        masks = _masks(main, leaves)
        if ends := [shape for key, shape, _ in arrays if _PACKED_ENDS.fullmatch(str(key))]:
            amounts["samples"] = sum(prod(shape) - prod(shape[:-1]) for shape in ends)
        elif not masks and len(main) == 1:
            positions = _place(leaves, ["position_ids"], main[0][1], ())
    else:
        rows, votes = Counter(shape[0] for _, shape, _ in arrays).most_common(1)[0]
        if 2 * votes > len(arrays):
            amounts["samples"] = rows
    others = [prod(leaf[1]) for leaf in arrays if len(leaf[1]) > 1 and leaf not in main]
    sizes = [amounts["tokens"], *others] if main else others
    return BatchSize(amounts, (rows, *(size / max(1, rows) for size in sizes)), masks, positions)


def _masks(main: list[_Leaf], leaves: tuple[_Leaf, ...]) -> tuple[int, ...]:
    """Returns the place of each token tensor's mask, if all have one."""
    places: list[int] = []
    for key, shape, _ in main:
        own = re.sub("(input|token)_ids", "attention_mask", str(key)).replace("_ids", "_mask")
        keys = ["attention_mask"] if own == key else [own, "attention_mask"]
        if (place := _place(leaves, keys, shape, places)) is None:
            return ()
        places.append(place)
    return tuple(places)


def _place(
    leaves: tuple[_Leaf, ...], keys: list[str], shape: tuple[int, ...], taken: Collection[int]
) -> int | None:
    """A mask of floats may be additive, with 0 for a token, so it is not believed."""
    fitting = (
        at
        for at, leaf in enumerate(leaves)
        if leaf[0] in keys and leaf[1] == shape and "float" not in str(leaf[2]) and at not in taken
    )
    return next(fitting, None)


def _token_tensors(arrays: list[_Leaf]) -> list[_Leaf]:
    """Those with a telling name, else the first tensor if it is a matrix of integers."""
    integers = [leaf for leaf in arrays if str(leaf[2]).removeprefix("torch.") in _TOKEN_DTYPES]
    for key in _TOKEN_KEYS:
        if named := [leaf for leaf in integers if re.fullmatch(key, str(leaf[0]))]:
            return named
    first = next((leaf for leaf in arrays if len(leaf[1]) > 1), None)
    return [first] if first in integers and first and len(first[1]) == 2 else []


class LateValue:
    """A copy of a tensor that is on its way to the host."""

    def __init__(self, tensor: Any) -> None:
        self._arrived: Mark | None = None
        self._copy = tensor
        if not is_tensor(tensor):  # a JAX array never changes
            return
        from stepscope.live.devices import cuda

        tensor = tensor.detach()
        if hasattr(tensor, "to_local"):
            tensor = tensor.to_local()
        if not tensor.is_cuda:
            refuse_xla(tensor.device.type)
            self._copy = tensor.clone()
        elif cuda.is_capturing_graph():  # the graph would repeat the copy, and has no value yet
            self._copy = None
        else:
            self._copy = tensor.to("cpu", non_blocking=True)
            self._arrived = cuda.mark_on(tensor.device.index)

    def ready(self, wait: bool) -> bool:
        if self._arrived and wait:
            self._arrived.synchronize()
        if _is_jax_array(self._copy):
            return bool(wait or self._copy.is_deleted() or self._copy.is_ready())
        if self._arrived and self._arrived.query():
            # Freeing pinned memory is a CUDA call, so it must not be left to another thread.
            self._copy, self._arrived = self._copy.clone(), None
        return self._arrived is None

    def array(self) -> Any:
        """A torch tensor's values, in its shape."""
        return self._copy.cpu().numpy()

    def read(self) -> list[float]:
        copy = self._copy
        if _is_jax_array(copy):  # reshaping it on its device would wait behind later steps
            copy = None if copy.is_deleted() else np.asarray(copy)
        values: list[float] = [nan] if copy is None else copy.reshape(-1).tolist()
        return values


def refuse_xla(device_type: str | None = None) -> None:
    """Libraries import torch_xla wherever it is installed, so a GPU outweighs the import."""
    imported = sys.modules.get("torch_xla") and not sys.modules["torch"].cuda.is_available()
    if imported or device_type == "xla":
        raise UsageError(
            "torch_xla runs a step after the loop has moved on, so timing in the loop is wrong: "
            "pass enabled=False, capture a profile, and run `stepscope steps` on it"
        )


def checked(name: str, value: Any) -> float | LateValue:
    """A count from the user, as a plain number or as one to read later."""
    is_array = is_tensor(value) or _is_jax_array(value)
    if is_array and prod(value.shape) == 1:
        return LateValue(value)
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, Real) and 0 <= float(value) < inf:
        return int(value) if isinstance(value, int) else float(value)
    shown = f"shape {tuple(value.shape)}" if is_array else repr(value)
    raise UsageError(
        f"{name} takes a number from 0 up, or a tensor of one element such as mask.sum(), "
        f"not {shown}"
    )
