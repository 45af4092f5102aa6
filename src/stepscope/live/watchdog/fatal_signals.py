"""Has Python's fault handler note in the log that compiled code crashed, or that SIGTERM came.

It needs no GIL, and the signal then ends the process at once, as it would have. The handlers are
the script's if it wants them: an earlier one is left alone, and a later one wins.
"""

import ctypes
import faulthandler
import fcntl
import os
import resource
import signal
from contextlib import suppress

# The fault handler keeps this number for good, so it must never come to mean another file.
_descriptor: int | None = None
_file: tuple[int, int] | None = None  # that it is open on

_HIGH = 1000  # below the usual limit of 1,024
_SPARE = 24


def write_to(descriptor: int) -> None:
    global _descriptor, _file
    if _descriptor is not None:
        _point_at(descriptor)
        return
    _descriptor = high_copy(descriptor, above=16)  # where no later log's can land
    _file = identity(_descriptor)
    if not (handler_of(signal.SIGSEGV) or handler_of(signal.SIGABRT)):
        faulthandler.enable(_descriptor)
    if not handler_of(signal.SIGTERM) and os.getpid() != 1:  # a container's init outlives it
        faulthandler.register(signal.SIGTERM, _descriptor, all_threads=False, chain=True)


def let_go_of(file: tuple[int, int] | None) -> None:
    if file == _file:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            _point_at(nowhere.fileno())


def handler_of(number: int) -> int | None:
    """The address of the handler in force, even one set from C; None for the default action."""
    address: int | None = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
        ("PyOS_getsig", ctypes.pythonapi)
    )(number)
    return address


def _point_at(descriptor: int) -> None:
    global _file
    if _descriptor is not None and identity(_descriptor) in (None, _file):
        _file = identity(os.dup2(descriptor, _descriptor, inheritable=False))


def high_copy(descriptor: int, above: int = 0) -> int:
    """Copies a descriptor for a signal's handler, which writes to a number whatever that means now.

    A script may close every descriptor, as daemonising code does. The files that it opens next get
    the lowest free numbers, so ours are kept far above those.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    least = min(_HIGH, limit - _SPARE) if limit > _SPARE else _HIGH
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, least + above)


def identity(descriptor: int) -> tuple[int, int] | None:
    """Tells which file it is open on. None if it is closed."""
    with suppress(OSError):
        status = os.fstat(descriptor)
        return status.st_dev, status.st_ino
    return None
