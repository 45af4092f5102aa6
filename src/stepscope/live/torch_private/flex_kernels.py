"""The Triton kernels that Inductor generates for flex attention, which run no operator.

Their tensors' shapes say little: query, key and value are often one buffer. So the sizes are read
from the kernel's source, which states each as a number or in terms of the kernel's arguments.
"""

import functools
import operator
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest.mock import patch

MARK = "KV_NUM_BLKS"  # is in the source of these kernels alone
_LAUNCHING = "torch._inductor.runtime.triton_heuristics"
_ASSIGNMENT = re.compile(r"^ +([A-Z_]+) *(?:: *tl\.constexpr)? = (.+)$", re.M)
_NO_BLOCK_MASK = 1 << 30  # the size of the one block that then covers all


class FlexLaunch(NamedTuple):
    is_backward: bool
    query: Any  # the tensor, or the buffer that holds it
    pairs: int  # of a query and a key, masked or not
    heads: int
    key_width: int
    value_width: int
    kept_blocks: list[Any]  # tensors that count in each row of blocks those partly and wholly kept
    blocks_a_row: int


def watching(
    on_launch: Callable[[Callable[[], FlexLaunch]], None],
) -> AbstractContextManager[object]:
    """After each launch, `on_launch` gets a function that describes it, or raises if it cannot."""
    launcher = sys.modules[_LAUNCHING].CachingAutotuner
    run = launcher.run

    def watched_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(kernel, *args, **kwargs)
        if MARK in getattr(kernel.fn, "src", ""):
            on_launch(functools.partial(_describe, kernel, args))
        return result

    return patch.object(launcher, "run", watched_run)


def can_watch() -> bool:
    """Whether Inductor is loaded, as it is once `torch.compile` has been called."""
    return hasattr(sys.modules.get(_LAUNCHING), "CachingAutotuner")


def _describe(kernel: Any, args: tuple[Any, ...]) -> FlexLaunch:
    assigned = _assignments(kernel.fn.src)
    arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    sizes = _Sizes(assigned, arguments)
    masks = [MARK, f"FULL_{MARK}"] if sizes["HAS_FULL_BLOCKS"] else [MARK]
    block_size = sizes["SPARSE_KV_BLOCK_SIZE"]
    return FlexLaunch(
        is_backward="DELTA" in assigned,
        query=arguments[assigned["Q"]],
        pairs=sizes["ZQ" if "ZQ" in assigned else "Z"] * sizes["Q_LEN"] * sizes["KV_LEN"],
        heads=sizes["HQ"],
        key_width=sizes["QK_HEAD_DIM"],
        value_width=sizes["V_HEAD_DIM"],
        kept_blocks=[arguments[assigned[name]] for name in masks if block_size < _NO_BLOCK_MASK],
        blocks_a_row=-(-sizes["KV_LEN"] // block_size),
    )


@functools.cache
def _assignments(source: str) -> dict[str, str]:
    """What is first assigned to each name."""
    return dict(reversed(_ASSIGNMENT.findall(source)))


class _Sizes(dict[str, int]):
    """Works out a kernel's whole numbers by name, such as Q_LEN from "Q_LEN = 2*ks0"."""

    def __init__(self, assigned: dict[str, str], arguments: dict[str, Any]) -> None:
        super().__init__({name: each for name, each in arguments.items() if isinstance(each, int)})
        self._assigned = assigned

    def __missing__(self, name: str) -> int:
        expression = self._assigned[name].replace("triton_helpers.div_floor_integer", "floordiv")
        return int(eval(expression, {"__builtins__": {}, "floordiv": operator.floordiv}, self))
