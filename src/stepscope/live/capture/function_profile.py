"""`stepscope.profile`: a trace of each chosen call of one function or `with` block."""

import inspect
import itertools
import os
import re
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from math import inf
from pathlib import Path
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from stepscope.common import markers
from stepscope.common.errors import UsageError
from stepscope.live import stderr
from stepscope.live.capture import budget, trace_files
from stepscope.live.capture.torch_recording import TorchRecording
from stepscope.live.devices import host
from stepscope.live.log.files import require_writable
from stepscope.live.ranks import current_rank
from stepscope.live.torch_private import compiler
from stepscope.live.torch_private.distributed import rank_sources

Function = TypeVar("Function", bound=Callable[..., Any])


class _Calls:
    """What one process knows of the calls of one function or block."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.tracing = threading.Lock()
        self.tracing_thread: int | None = None
        self.left_out_with: object = None  # the `rank_sources` that gave a rank not asked for

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Calls, ()  # Ray sends a class to its actors by value, and each counts anew


# A `with` statement makes a new object each time that it runs, so its calls are kept here.
_blocks: dict[object, _Calls] = {}


class profile:
    """Traces a function or a `with` block, a file a call.

    The files are `{folder}/{name}_call{n}_rank_{rank}.pt.trace.json.gz`. Calls count from 0 in
    each process. A process with no rank has its host name and process id for `{rank}`.

    Args:
        folder: Where the traces go. It is created at the first call.
        name: By default the function's name; for a block, its function and line.
        start: The first call to trace.
        stop: The first call not to trace any more.
        every: Trace one call in this many, from `start` on.
        ranks: The ranks that trace. By default all; a process with no rank counts as rank 0.
        rank: This process's rank, or a function that gives it at each traced call. By default
            the process group's, else the launcher's.
        enabled: If false, nothing is traced and a decorated function is returned as it is.
        stacks: Record Python stacks.
        shapes: Record the shapes of operators' inputs.
        memory: Record allocations.
        wait: Return only once the file is complete, as Ray's actors and a Pool's workers do anyway.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = "traces",
        *,
        name: str | None = None,
        start: int = 0,
        stop: int | None = None,
        every: int = 1,
        ranks: Collection[int] | None = None,
        rank: int | Callable[[], int | None] | None = None,
        enabled: bool = True,
        stacks: bool = True,
        shapes: bool = False,
        memory: bool = False,
        wait: bool = False,
    ) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise UsageError('profile takes a folder, as in @stepscope.profile("traces")')
        if start < 0 or every < 1 or (stop is not None and stop <= start):
            raise UsageError(
                f"profile needs 0 <= start < stop and every >= 1, not {start=}, {stop=}, {every=}"
            )
        if ranks is not None and (isinstance(ranks, str) or not isinstance(ranks, Collection)):
            raise UsageError(f"ranks takes a list of numbers, such as [0], not {ranks!r}")
        self._folder, self._name, self._enabled, self._wait = folder, name, enabled, wait
        self._wanted = range(start, sys.maxsize if stop is None else stop, every)
        self._ranks, self._rank = ranks, rank
        self._recording = partial(TorchRecording, stacks=stacks, shapes=shapes, memory=memory)
        self._entered: list[AbstractContextManager[None] | None] = []

    def __call__(self, function: Function) -> Function:
        if not self._enabled:
            return function
        if isinstance(function, staticmethod | classmethod):
            return cast(Function, type(function)(self(function.__func__)))
        name = self._name or getattr(function, "__name__", type(function).__name__)
        if inspect.isclass(function) or _is_generator(function):
            raise UsageError(
                f"profile cannot decorate {name}, a class or a generator: decorate a method, or "
                "use a `with` block"
            )
        calls, wanted = _Calls(), self._wanted

        def profiled(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            call = next(calls.numbers)
            sources = calls.left_out_with
            if (sources and sources == rank_sources()) or (call not in wanted and call):
                return function(*args, **kwargs)
            if not (trace := self._trace_of(calls, name, call)):
                return function(*args, **kwargs)
            with trace:
                return function(*args, **kwargs)

        async def profiled_coroutine(*args: Any, **kwargs: Any) -> Any:
            call = next(calls.numbers)
            if (call not in wanted and call) or not (trace := self._trace_of(calls, name, call)):
                return await function(*args, **kwargs)
            with trace:
                return await function(*args, **kwargs)

        compiler.run_uncompiled(profiled, with_callees=False)
        wrapper = profiled_coroutine if inspect.iscoroutinefunction(function) else profiled
        return cast(Function, wraps(function)(wrapper))

    def __enter__(self) -> None:
        trace = None
        if self._enabled:
            name, place = self._name, None
            if name is None:
                caller = sys._getframe(1)
                name = f"{caller.f_code.co_name.strip('<>')}_line{caller.f_lineno}"
                place = caller.f_code.co_filename
            key = (self._folder, name, place)
            calls = _blocks.get(key) or _blocks.setdefault(key, _Calls())
            call = next(calls.numbers)
            if (call in self._wanted or not call) and (trace := self._trace_of(calls, name, call)):
                trace.__enter__()
        self._entered.append(trace)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if trace := self._entered.pop():
            trace.__exit__(None, None, None)

    def _trace_of(self, calls: _Calls, name: str, call: int) -> AbstractContextManager[None] | None:
        """What traces this call, if it is to be traced here."""
        if calls.left_out_with == rank_sources():
            return None
        given = self._rank() if callable(self._rank) else self._rank
        rank = current_rank() if given is None else int(given)
        if self._ranks is not None and (rank or 0) not in self._ranks:
            if not callable(self._rank):
                calls.left_out_with = rank_sources()
            return None
        folder = Path(self._folder).expanduser().absolute()
        require_writable(folder, "traces")  # at call 0 too, rather than hours later at `start`
        if call not in self._wanted:
            return None
        if calls.tracing.acquire(blocking=False):
            return self._traced(calls, folder, name, call, rank)
        if calls.tracing_thread != threading.get_ident():  # else it is part of the running trace
            message = f"stepscope: calls of {name} overlap, so only the earliest is traced"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None

    @contextmanager
    def _traced(
        self, calls: _Calls, folder: Path, name: str, call: int, rank: int | None
    ) -> Iterator[None]:
        who = f"{socket.gethostname()}-{os.getpid()}" if rank is None else rank
        stem = re.sub(r"^\.|[^\w.-]", "_", f"{name[:80]}_call{call}_rank_{who}")
        capture = self._recording(folder, budget.budget_bytes(is_asked=True), rank=rank)
        calls.tracing_thread = threading.get_ident()
        try:
            capture.warm_up()
            capture.start()
            marker = capture.open_range(f"{markers.CALL}{name}#{call}")
            try:
                yield
            finally:
                capture.close_range(marker)
                if capture.spent() == inf:  # a part of the call would be read as all of it
                    capture.abandon()
                    stderr.warn(
                        budget.overrun(f"call {call} of {name} is not traced: it", is_asked=True)
                    )
                else:
                    trace_files.store(capture.stop(), folder, stem, wait=self._wait)
                host.trim_heap()
        finally:
            calls.tracing.release()


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


for _function in (profile._trace_of, profile.__enter__, profile.__exit__):
    compiler.run_uncompiled(_function, with_callees=True)
compiler.run_uncompiled(inspect.unwrap(profile._traced), with_callees=True)
