"""Names for parts of the forward pass. Readers extend each to the backward work that it causes."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from stepscope.common.errors import UsageError
from stepscope.live import nsys_ranges
from stepscope.live.capture.recording import recordable
from stepscope.live.meter import running
from stepscope.live.nsys_ranges import nvtx
from stepscope.live.regions import region_log
from stepscope.live.regions.region_log import log
from stepscope.live.torch_private import compiler, profiler
from stepscope.live.torch_private.autograd import next_sequence_number
from stepscope.live.torch_private.profiler import profiler_is_running

Function = TypeVar("Function", bound=Callable[..., Any])

# Noting a region's nodes for `graph` doubles its cost, so with no profiler it ends after a while.
_NOTED_USES = 4096
_MOST_NAMES = 10_000
_no_longer_noted: dict["Region", int] = {}  # with the sequence number at which noting ended


class Region:
    """What `region` returns. One object serves every use of a name, on any thread."""

    __slots__ = ("_entries", "_name", "_uses_to_note")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise UsageError('region takes a name, as in @stepscope.region("attention")')
        self._name = name
        self._uses_to_note = _NOTED_USES
        # By thread, for each time it is inside: the profiler's range, and whether NVTX has one.
        self._entries: dict[int, list[tuple[object | None, bool]]] = {}

    def __enter__(self) -> None:
        if is_dynamo_compiling():
            return
        if timer := running.regions:
            timer.enter(self._name)
        if self._uses_to_note:
            self._uses_to_note = max(self._uses_to_note - 1, 0)
            if not self._uses_to_note:
                _no_longer_noted[self] = next_sequence_number()
            self._open()
        elif profiler_is_running() or nsys_ranges.recording:
            self._open()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._entries:
            self._close()
        if not is_dynamo_compiling() and (timer := running.regions):
            timer.leave(self._name)

    def _open(self, *_: object) -> None:
        """Also a module's forward pre-hook, as `_close` is its forward hook."""
        if is_dynamo_compiling():
            return
        log.events.append((next_sequence_number(), self._name, True))
        handle = None
        if profiler_is_running():
            handle = profiler.open_user_range(recordable(self._name))
        if pushed := nsys_ranges.recording:
            region_log.name_backward_nodes()
            nvtx().push_range(self._name)
        self._entries.setdefault(get_ident(), []).append((handle, pushed))

    def _close(self, *_: object) -> None:
        if is_dynamo_compiling() or not (entries := self._entries.get(thread := get_ident())):
            return
        handle, pushed = entries.pop()
        if not entries:
            del self._entries[thread]
        if pushed:
            nvtx().pop_range()
        if handle is not None:
            profiler.close_user_range(handle)
        log.events.append((next_sequence_number(), self._name, False))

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
        compiler.run_uncompiled(in_region, with_callees=False)
        wrapper = await_in_region if inspect.iscoroutinefunction(function) else in_region
        return cast(Function, functools.wraps(function)(wrapper))


_by_name: dict[str, Region] = {}


def region(name: str) -> Region:
    """Names the forward work in a `with` block or a decorated function, and its backward work.

    Inside compiled code it does nothing: put it around the compiled call.
    """
    if is_dynamo_compiling():  # the only kind of block within which a graph may still break
        return contextlib.nullcontext()  # type: ignore[return-value]
    try:
        return _by_name[name]
    except KeyError:
        if len(_by_name) >= _MOST_NAMES:  # names such as f"batch {i}" never end
            _by_name.clear()
        return _by_name.setdefault(name, Region(name))


def resume_noting(newest: int) -> list[str]:
    """Has all regions note their nodes again. Names those that had ceased before node `newest`."""
    missed = []
    while _no_longer_noted:
        lapsed, number = _no_longer_noted.popitem()
        lapsed._uses_to_note = _NOTED_USES
        if number <= newest:
            missed.append(lapsed._name)
    return sorted(missed)


# Called from eager code below torch.compile, these must really run, or ranges would not pair up.
for _function in (region, Region.__enter__, Region.__exit__, Region._open, Region._close):
    compiler.run_uncompiled(_function, with_callees=True)
