"""A call's recorded inputs, and the arithmetic that they and its kernels stand for."""

import re
from dataclasses import dataclass
from typing import Any, Self

import msgspec

Shape = tuple[int, ...]

ITEM_BYTES = {"fp64": 8, "fp32": 4, "tf32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}
ITEM_BYTES |= {"long int": 8, "long": 8, "int": 4, "bool": 1, "unsigned char": 1}
_DTYPES = {
    "double": "fp64",
    "float": "fp32",
    "c10::BFloat16": "bf16",
    "c10::Half": "fp16",
    "signed char": "int8",
}
# An odd size does no harm on an axis that is not contiguous, and then these are chosen.
ALIGNED_KERNEL = re.compile(r"align(8|16)|ldg8|nvjet|sm(9|1\d)\d_xmma")
_MOST_AXES = 8
_LARGEST_SIZE = 1 << 40


@dataclass(frozen=True)
class Inputs:
    """An input that is missing, empty or malformed reads as empty."""

    shapes: list[Any]
    dtypes: list[Any]
    arguments: list[Any]
    gradients: int = 0  # of an old backward convolution: how many its children compute
    result: Shape = ()  # of an old forward convolution

    @classmethod
    def parse(cls, shapes: str, dtypes: str | None, arguments: str | None, gradients: int) -> Self:
        return cls(_list(shapes), _list(dtypes), _list(arguments), gradients)

    def shape(self, index: int) -> Shape:
        sizes = self.shapes[index] if index < len(self.shapes) else None
        if not isinstance(sizes, list) or len(sizes) > _MOST_AXES:
            return ()
        is_sound = all(isinstance(size, int) and 0 < size < _LARGEST_SIZE for size in sizes)
        return tuple(sizes) if is_sound else ()

    def numbers(self, index: int) -> list[int]:
        """A scalar or list argument, such as "[2,2]" or "False"."""
        text = str(self.arguments[index]) if index < len(self.arguments) else ""
        words = re.findall(r"-?\d{1,9}|True|False", text)
        return [int(word == "True") if word.isalpha() else int(word) for word in words]

    def dtype(self, index: int) -> str | None:
        name = str(self.dtypes[index]) if index < len(self.dtypes) else ""
        return "fp8" if name.startswith("c10::Float8") else _DTYPES.get(name, name or None)


def arithmetic(recorded: str | None, of_kernels: str | None) -> str | None:
    """Tensors of fp32 look the same whether or not the kernel rounds them to tf32."""
    if recorded is None or (recorded == "fp32" and of_kernels == "tf32"):
        return of_kernels
    return recorded


def _list(text: str | None) -> list[Any]:
    try:
        return msgspec.json.decode(text or "[]", type=list[Any])
    except (msgspec.DecodeError, RecursionError):
        return []
