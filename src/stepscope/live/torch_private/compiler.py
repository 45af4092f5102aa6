"""torch.compile: Dynamo and Inductor. Nothing here imports torch or them, which takes seconds."""

import functools
import operator
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from stepscope.common.records.log_events import Compile

AUTOGRAD_CACHE = "TORCHINDUCTOR_AUTOGRAD_CACHE"
COMPILER_CONFIG = "torch._inductor.config"
COMPILER = "torch._inductor.compile_fx"  # imported when something is first compiled
_LONGEST_GUARD = 1000
_LIMIT = re.compile(r"(recompile|cache_size)[ _]limit")
_FLEX_MARK = "KV_NUM_BLKS"  # is in the source of flex attention's kernels alone
_LAUNCHING = "torch._inductor.runtime.triton_heuristics"
_ASSIGNMENT = re.compile(r"^ +([A-Z_]+) *(?:: *tl\.constexpr)? = (.+)$", re.M)
_NO_BLOCK_MASK = 1 << 30  # the size of the one block that then covers all
_OTHER_TEMPLATE = re.compile(r"micro_gemm|cutlass_fused|cutedsl_")
_TRITON_TEMPLATE = re.compile(r"def (triton_tem_\w+)\((.*)")


def release(version: str) -> tuple[int, ...]:
    """Major and minor. NGC's "2.10.0a0+b4e4ee8" is a 2.10, though it sorts before "2.10"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def has_compiled() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.output_codes.seen)


def mode_would_recompile() -> bool:
    """Compiled code's guards failed on every call under a mode: pytorch/pytorch#164992."""
    return has_compiled() and release(sys.modules["torch"].__version__) < (2, 10)


def inductor_generated_matmuls(besides_flex: bool) -> bool:
    """Whether compiled code in this process has matmul or attention kernels of its own."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    modules = cache.modules if cache else []
    paths = (each.__file__ for each in modules if hasattr(each, "call"))
    return any(_has_generated_matmul(path, besides_flex) for path in paths)


@functools.cache
def _has_generated_matmul(path: str, besides_flex: bool) -> bool:
    source = Path(path).read_text(errors="replace") if Path(path).exists() else ""
    templates = _TRITON_TEMPLATE.findall(source)
    if not templates:  # as on a CPU
        return bool(re.search(f"triton_tem_|flex_attention|{_OTHER_TEMPLATE.pattern}", source))
    # A C++ wrapper launches its kernels without `run`, which is where they are watched.
    is_seen = (_FLEX_MARK in args and f"{name}.run(" in source for name, args in templates)
    return not (besides_flex and all(is_seen)) or bool(_OTHER_TEMPLATE.search(source))


def run_uncompiled(function: Callable[..., object], *, with_callees: bool) -> None:
    """Stops torch.compile from compiling `function` as a frame of its own; inlining still works.

    Unlike `torch.compiler.disable`, this breaks no graph, adds no call and imports nothing.
    """
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        action.SKIP, action.SKIP if with_callees else action.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It would trace a node's hooks instead of running them."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled)


def compilations_after(instant_ns: int) -> list[tuple[int, int, Compile]]:
    """Returns the start, the end and the details of each. torch keeps only the last 64."""
    read = getattr(sys.modules.get("torch._dynamo.utils"), "get_compilation_metrics", list)
    found = []
    for record in read():
        if not record.start_time_us or (record.end_time_us or 0) * 1000 <= instant_ns:
            continue
        compile_id, guard = str(record.compile_id or ""), record.recompile_reason
        version = compile_id.rpartition("/")[2]
        details = Compile(
            function=record.co_name,
            file=record.co_filename,
            line=record.co_firstlineno,
            compile_id=compile_id or None,
            recompile=version.isdecimal() and int(version) > 0,
            guard=guard[:_LONGEST_GUARD] if guard else None,
            backward=record.is_forward is False,
            hit_limit=bool(_LIMIT.search(record.fail_reason or "")),
        )
        found.append((record.start_time_us * 1000, record.end_time_us * 1000, details))
    return sorted(found, key=lambda each: each[1])


def draw_as_eager(config: Any) -> None:
    """Compiled code otherwise has a random number generator of its own."""
    config.fallback_random = True


class FlexLaunch(NamedTuple):
    """A Triton kernel that Inductor generated for flex attention, which runs no operator.

    Its tensors' shapes say little: query, key and value are often one buffer. So the sizes are read
    from the kernel's source, which states each as a number or in terms of the kernel's arguments.
    """

    is_backward: bool
    query: Any  # the tensor, or the buffer that holds it
    pairs: int  # of a query and a key, masked or not
    heads: int
    key_width: int
    value_width: int
    kept_blocks: list[Any]  # tensors that count in each row of blocks those partly and wholly kept
    blocks_a_row: int


def watching_flex_kernels(
    on_launch: Callable[[Callable[[], FlexLaunch]], None],
) -> AbstractContextManager[object]:
    """After each launch, `on_launch` gets a function that describes it, or raises if it cannot."""
    from unittest.mock import patch  # it loads asyncio, which a meter with JAX alone can spare

    launcher = sys.modules[_LAUNCHING].CachingAutotuner
    run = launcher.run

    def watched_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(kernel, *args, **kwargs)
        if _FLEX_MARK in getattr(kernel.fn, "src", ""):
            on_launch(functools.partial(_describe_flex, kernel, args))
        return result

    return patch.object(launcher, "run", watched_run)


def has_inductor() -> bool:
    """Whether Inductor is loaded, as it is once `torch.compile` has been called."""
    return hasattr(sys.modules.get(_LAUNCHING), "CachingAutotuner")


def _describe_flex(kernel: Any, args: tuple[Any, ...]) -> FlexLaunch:
    assigned = _assignments(kernel.fn.src)
    arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    sizes = _Sizes(assigned, arguments)
    masks = [_FLEX_MARK, f"FULL_{_FLEX_MARK}"] if sizes["HAS_FULL_BLOCKS"] else [_FLEX_MARK]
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
