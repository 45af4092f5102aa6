"""CUDA's caching allocator and streams, and what the processor can do."""

import threading
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import torch

from stepscope.live.torch_private import compiler

StreamKey = tuple[int, int, int]  # its id, its device's index and its device's type


def cpu_has_bf16() -> bool:
    """Whether the processor has instructions for it. Emulated, it is far slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def when_cuda_starts(call: Callable[[], None]) -> None:
    """Never starts CUDA itself, which would break a script that forks or picks its device later."""
    torch.cuda._lazy_call(call)


def call_before_out_of_memory(observer: Callable[[int, int, int, int], None]) -> None:
    """With the device, and the bytes that were asked for, that are allowed and that are free."""
    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]


def record_memory_history(most_events: int) -> None:
    """C++ frames would take seconds to name, and the stacks of releases tell nothing."""
    torch.cuda.memory._record_memory_history(
        context="alloc", stacks="python", max_entries=most_events
    )


def memory_snapshot() -> dict[str, Any]:
    content: dict[str, Any] = torch.cuda.memory._snapshot()
    return content


def addresses(tensor: torch.Tensor) -> Iterator[int]:
    """Of the blocks behind a tensor, which may wrap others, as a sharded or quantised one does."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        for name in flatten()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from addresses(inner)
    elif torch._C._has_storage(tensor) and not torch.nn.parameter.is_lazy(tensor):
        yield tensor.untyped_storage().data_ptr()


class _Entered(threading.local):
    """The streams that a thread has made current. torch keeps no list of them."""

    def __init__(self) -> None:
        self.keys: set[StreamKey] = set()


_entered = _Entered()


def take_entered_streams() -> set[StreamKey]:
    """Those that this thread made current since its last call."""
    keys, _entered.keys = _entered.keys, set()
    return keys


def key_of(stream: torch.Stream) -> StreamKey:
    return stream.stream_id, stream.device_index, stream.device_type


def stream_of(key: StreamKey) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


@cache
def watch_streams() -> None:
    """Covers `torch.cuda.stream`, both functions named `set_stream`, and `with stream`."""

    def note(owner: object, name: str, find_key: Callable[..., StreamKey]) -> None:
        enter = getattr(owner, name)

        @wraps(enter)
        def noted(*args: Any, **kwargs: Any) -> Any:
            _entered.keys.add(find_key(*args, **kwargs))
            return enter(*args, **kwargs)

        compiler.run_uncompiled(noted, with_callees=True)
        setattr(owner, name, noted)

    def of_parts(stream_id: int, device_index: int, device_type: int) -> StreamKey:
        return stream_id, device_index, device_type

    note(torch._C, "_cuda_setStream", of_parts)
    note(torch._C, "_accelerator_setStream", key_of)
    note(torch.cuda.Stream, "__enter__", key_of)
