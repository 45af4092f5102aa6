"""What one call of an operator costs, from its recorded inputs.

Only operators that do the arithmetic are listed. Those that merely lead to one, as aten::linear
leads to aten::addmm, may be recorded before autocast has changed their dtypes.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import zip_longest
from math import prod
from operator import mul
from typing import Any, Self

import msgspec

from stepscope.common import flops
from stepscope.trace.kernels.classes import NORMALIZING, POINTWISE, REDUCING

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


@dataclass(frozen=True)
class Cost:
    family: str  # matmul, grouped, convolution, attention, or one of MEMORY_FAMILIES
    operand: int  # the input whose dtype is that of the arithmetic
    shapes: tuple[Shape, ...]  # of the operands
    flops: int
    elements: int  # each operand read once, and each result written once
    sizes: tuple[int, ...] = ()  # those that tensor cores want aligned
    bytes: int | None = None  # where the operands' dtypes may differ


Formula = Callable[[Inputs], Cost | None]
MEMORY_FAMILIES = ("elementwise", "normalization", "reduction")
_MEMORY_BOUND = re.compile(
    rf"aten::(?:(?P<elementwise>{POINTWISE})|(?P<normalization>{NORMALIZING})"
    rf"|(?P<reduction>{REDUCING}))(?:_backward(?:_data)?)?_?"
)
_WRITES_ONLY = re.compile(r"::(copy|fill|zero|normal|uniform|bernoulli)_$")  # its first input
_COMPARES = re.compile(r"::(eq|ne|[gl][te]|logical_\w+)$")


def _matmul(first: int, inputs: Inputs) -> Cost | None:
    left, right = inputs.shape(first), inputs.shape(first + 1)
    if not left or not right or left[-1] != right[-min(2, len(right))]:
        return None
    if "Float4" in (inputs.dtype(first) or ""):  # two numbers an element
        return None
    count = flops.matmul(left, right)
    elements = prod(left) + prod(right) + count // (2 * left[-1])
    elements += prod(inputs.shape(0)) if first else 0
    sizes = (*left[-2:], right[-1]) if len(right) > 1 else ()
    return Cost("matmul", first, (left, right), count, elements, sizes)


def _grouped_matmul(inputs: Inputs) -> Cost | None:
    left, right = inputs.shape(0), inputs.shape(1)
    if len(left) < 2 or len(right) < 2:
        return None
    # Two 2-D operands give a matrix for each group, and the third input has an entry a group.
    groups = prod(inputs.shape(2)[:1]) if len(left) == len(right) == 2 else 1
    count = flops.grouped_matmul(left, right)
    elements = prod(left) + prod(right) + groups * count // (2 * left[-1])
    return Cost("grouped", 0, (left, right), count, elements)


def _convolution_cost(
    tensors: tuple[Shape, Shape, Shape], transposed: bool, passes: int
) -> Cost | None:
    source, weight, result = tensors
    if not len(source) == len(weight) == len(result) >= 3 or min(result) < 1 or not passes:
        return None
    count = passes * flops.convolution(source, weight, result, transposed)
    # Each pass reads two of the three and writes the third; two passes share the gradient.
    elements = passes * (prod(source) + prod(weight)) + prod(result)
    groups = max((result if transposed else source)[1] // weight[1], 1)
    channels = (weight[0] // groups, weight[1])
    return Cost("convolution", 0, (source, weight), count, elements, channels)


def _convolution(inputs: Inputs) -> Cost | None:
    source, weight, transposed = inputs.shape(0), inputs.shape(1), inputs.numbers(6)
    axes, groups = len(source) - 2, inputs.numbers(8)
    # One number stands for all axes.
    settings = [(inputs.numbers(index) * axes)[:axes] for index in (3, 4, 5, 7)]
    is_recorded = all(settings) and transposed and groups
    if not is_recorded or len(weight) != len(source) or min(settings[0]) < 1:
        return None
    result = [source[0], weight[1] * groups[0] if transposed[0] else weight[0]]
    for size, kernel, stride, padding, dilation, extra in zip(
        source[2:], weight[2:], *settings, strict=True
    ):
        reach = dilation * (kernel - 1) + 1 - 2 * padding
        result.append(
            (size - 1) * stride + reach + extra if transposed[0] else (size - reach) // stride + 1
        )
    return _convolution_cost((source, weight, tuple(result)), bool(transposed[0]), 1)


def _convolution_backward(inputs: Inputs) -> Cost | None:
    transposed, wanted = inputs.numbers(7), inputs.numbers(10)
    if not transposed:
        return None
    tensors = inputs.shape(1), inputs.shape(2), inputs.shape(0)
    return _convolution_cost(tensors, bool(transposed[0]), sum(map(bool, wanted[:2])))


def _old_convolution(inputs: Inputs) -> Cost | None:
    """Old traces lack the strides, but the backward pass shows the result's shape."""
    source, weight = inputs.shape(0), inputs.shape(1)
    return _convolution_cost((source, weight, inputs.result), False, 1)


def _old_convolution_backward(inputs: Inputs) -> Cost | None:
    tensors = inputs.shape(0), inputs.shape(2), inputs.shape(1)
    return _convolution_cost(tensors, False, inputs.gradients)


def _attention(
    passes: int, heads_at: int, inputs: Inputs, window: int | None = None
) -> Cost | None:
    """`heads_at` is 1 for (batch, heads, length, width), 2 for (batch, length, heads, width)."""
    first = passes - 1  # backward, the output's gradient comes first
    query, key, value = (inputs.shape(first + index) for index in range(3))
    offsets = (3, 4, 5) if passes == 1 else (6, 7)
    is_packed = heads_at == 2 and any(len(inputs.shape(index)) == 1 for index in offsets)
    if is_packed or not len(query) == len(key) == len(value) == 4:
        return None  # the lengths of packed sequences are values, which no trace has
    keys = key[3 - heads_at]
    pairs = query[0] * query[3 - heads_at] * min(keys, window or keys)
    count = passes * flops.attention(pairs, query[heads_at], query[3], value[3])
    elements = passes * (prod(query) + prod(key) + prod(value) + prod(query[:3]) * value[3])
    return Cost("attention", first, (query, key, value), count, elements)


def _flash_attention(passes: int, inputs: Inputs) -> Cost | None:
    """In each of that library's operators, the window's sides follow the first flag, `causal`."""
    if "int" in inputs.dtypes:  # a tensor of lengths or of pages
        return None
    flag = next((at for at, text in enumerate(inputs.arguments) if text in ("True", "False")), -1)
    settings = [n for at in range(flag, flag + 3) if flag >= 0 for n in inputs.numbers(at)[:1]]
    if len(settings) < 3:
        return _attention(passes, 2, inputs)
    is_causal, left, right = settings
    return _attention(passes, 2, inputs, flops.window(left, right, bool(is_causal)))


def _traffic(family: str, name: str, inputs: Inputs) -> Cost | None:
    """Such an operator does so little arithmetic that only its bytes are counted."""
    places = [index for index in range(len(inputs.shapes)) if inputs.shape(index)]
    if not places:
        return None
    shapes = [inputs.shape(index) for index in places]
    widths = [ITEM_BYTES.get(inputs.dtype(index) or "", 0) for index in places]
    counts, written = [prod(shape) for shape in shapes], 0
    if family == "elementwise" and not _WRITES_ONLY.search(name):
        axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        written = prod(map(max, axes))
    elif family == "normalization":
        written = counts[0]
    width = 1 if _COMPARES.search(name) else widths[0] if name.endswith("_") else max(widths)
    moved = sum(map(mul, counts, widths)) + written * width if all(widths) else None
    return Cost(family, places[0], tuple(shapes[:2]), 0, sum(counts) + written, bytes=moved)


@lru_cache(maxsize=4096)
def formula_of(name: str) -> Formula | None:
    if name in FORMULAS:
        return FORMULAS[name]
    if passes := flops.flash_attention_passes(name):
        return partial(_flash_attention, passes)
    found = _MEMORY_BOUND.fullmatch(name)
    return partial(_traffic, found.lastgroup, name) if found and found.lastgroup else None


def _table(*rows: tuple[Formula, Iterable[str]]) -> dict[str, Formula]:
    return {n if "::" in n else f"aten::{n}": formula for formula, names in rows for n in names}


_FUSED = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
_FUSED += ["_scaled_dot_product_flash_attention_for_cpu"]
_FUSED += ["_scaled_dot_product_fused_attention_overrideable"]
_FLASH = ["_flash_attention", "_efficient_attention"]
OLD_CONVOLUTIONS = ("aten::cudnn_convolution", "aten::miopen_convolution")

FORMULAS = _table(
    (partial(_matmul, 0), ["mm", "bmm", "mv", "_int_mm", "_scaled_mm", "_scaled_mm_v2"]),
    (partial(_matmul, 1), ["addmm", "addmm_", "_addmm_activation", "addmv", "addmv_"]),
    (partial(_matmul, 1), ["baddbmm", "baddbmm_", "addbmm", "addbmm_"]),
    # The other fused operators of symm_mem wait for communication, and call those above.
    (partial(_matmul, 0), ["symm_mem::_async_input_mm"]),
    (_grouped_matmul, ["_grouped_mm"]),
    (_convolution, ["convolution", "_convolution"]),
    (_convolution_backward, ["convolution_backward"]),
    (_old_convolution, OLD_CONVOLUTIONS),
    (_old_convolution_backward, [f"{name}_backward" for name in OLD_CONVOLUTIONS]),
    (partial(_attention, 1, 1), _FUSED),
    (partial(_attention, 2, 1), [f"{name}_backward" for name in _FUSED]),
    (partial(_attention, 1, 2), [f"{name}_forward" for name in _FLASH]),
    (partial(_attention, 2, 2), [f"{name}_backward" for name in _FLASH]),
)
OLD_GRADIENT = re.compile(r"^aten::(cudnn|miopen)_convolution_backward_(input|weight)$")


def costs_of(recorded: Iterable[tuple[Any, ...]]) -> list[tuple[Inputs, Cost | None]]:
    """Takes each call as its name and the arguments of `Inputs.parse`."""
    calls = [(name, Inputs.parse(*inputs)) for name, *inputs in recorded]
    # For a convolution's source and weight, its result, where backward calls agree on one.
    results: dict[tuple[Shape, Shape], Shape] = {}
    for name, inputs in calls:
        if name.endswith("convolution_backward"):
            source, result = (1, 0) if name == "aten::convolution_backward" else (0, 1)
            key, shape = (inputs.shape(source), inputs.shape(2)), inputs.shape(result)
            results[key] = shape if results.get(key, shape) == shape else ()
    costs = []
    for name, inputs in calls:
        if name in OLD_CONVOLUTIONS:
            inputs = replace(inputs, result=results.get((inputs.shape(0), inputs.shape(1)), ()))
        costs.append((inputs, formula(inputs) if (formula := formula_of(name)) else None))
    return costs
