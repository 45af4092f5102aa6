"""Keeps a trial off the network, where it could replace a checkpoint in a bucket or on a hub."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from pathlib import Path
from typing import Any

from wrapt import wrap_function_wrapper

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_OUTSIDE = "STEPSCOPE_OUTER_NETWORK"
_NAMESPACE = Path("/proc/self/ns/net")


def switches() -> dict[str, str]:
    """Ranks talk over loopback, and Hugging Face's libraries use their cache at once."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {**loopback, "HF_HUB_OFFLINE": "1", _OUTSIDE: str(_NAMESPACE.readlink())}


def enter() -> None:
    """Gives this process a network of its own, with only loopback, if the system allows it."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _UP_AND_RUNNING))


def install() -> None:
    """Refuses Python's own connections where it did not, as in a container."""
    if os.environ.get(_OUTSIDE) == str(_NAMESPACE.readlink()):
        for name in ("connect", "connect_ex"):  # an audit hook would slow the steps that are timed
            wrap_function_wrapper(socket.socket, name, _refuse)


def _refuse(connect: Any, own: socket.socket, args: Any, kwargs: Any) -> Any:
    if own.family in (socket.AF_INET, socket.AF_INET6):
        raise OSError(errno.ENETUNREACH, "Network is unreachable")
    return connect(*args, **kwargs)
