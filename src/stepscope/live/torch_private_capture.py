"""The private torch names that capturing, regions and the autograd graph rely on."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler as _profiler
from torch.autograd.graph import Node

next_sequence_number = torch._C._autograd._get_sequence_nr
_session_class = _profiler.profile


def profiler_is_running() -> bool:
    """Whether a profiler is recording, on any thread."""
    return _profiler._is_profiler_enabled


def profiler_records_this_thread() -> bool:
    return torch._C._autograd._profiler_enabled()


def profiler_is_warming_up() -> bool:
    """No flag is set during a schedule's warm-up, so look for the session itself."""
    return any(
        type(session) is _session_class
        and getattr(session, "entered", False)
        and not session.profiling_start_time_ns
        for session in gc.get_referrers(_session_class)
    )


def open_user_range(name: str) -> object:
    """What `record_function` does, without its two trips through the dispatcher."""
    return torch._C._autograd._record_function_with_args_enter(name)


def close_user_range(handle: object) -> None:
    torch._C._autograd._record_function_with_args_exit(handle)  # type: ignore[arg-type]


def run_uncompiled(function: Callable[..., object], *, with_callees: bool) -> None:
    """Stops torch.compile from compiling `function` as a frame of its own; inlining still works.

    Unlike `torch.compiler.disable`, this breaks no graph, adds no call and imports nothing.
    """
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        action.SKIP, action.SKIP if with_callees else action.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)


def sequence_number(node: Node) -> int:
    """The value that `next_sequence_number` had, on its thread, when `node` was made."""
    return node._sequence_nr()


def wrap_backward(wrapper: Callable[..., object]) -> None:
    """Routes every backward pass through `wrapper(run, roots, *args, **kwargs)`."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = functools.partial(wrapper, autograd._engine_run_backward)


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It would trace a node's hooks instead of running them."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and bool(module.compiled_autograd_enabled)
