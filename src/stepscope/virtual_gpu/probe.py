"""Looks at the virtual GPU, and gives it work, from a process that runs on it."""

import ctypes
from functools import cache

import torch

from stepscope.virtual_gpu import LIBRARY, MOST_DEVICES

_COUNTS = ("calls", "launches", "syncs", "threads", "calls_after_fork", "teardowns", "selections")


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(LIBRARY)
    library.virtual_gpu_counts.restype = ctypes.POINTER(ctypes.c_long)
    return library


def counts() -> dict[str, int]:
    """`threads` made a call, `teardowns` are CUPTI's, and `selections` gave empty tensors."""
    return dict(zip(_COUNTS, _library().virtual_gpu_counts()[: len(_COUNTS)], strict=True))


def contexts() -> list[int]:
    return [device for device in range(MOST_DEVICES) if _library().virtual_gpu_has_context(device)]


def occupy(ms: float, device: int | None = None) -> None:
    """Launches a kernel of that length on the device's current stream."""
    with torch.cuda.device(device):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        torch.cuda.check_error(
            _library().virtual_gpu_occupy(stream, ctypes.c_long(round(ms * 1e6)))
        )


def throttle(share: float) -> None:
    """From now on this process's devices run at this share of their clock, as if too hot."""
    _library().virtual_gpu_throttle(ctypes.c_double(share))
