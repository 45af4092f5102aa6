"""Where files are read: in this process, in local processes, or on the user's executor."""

import ctypes
import gc
import os
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from stepscope.common.errors import StepscopeError, UsageError

Result = TypeVar("Result")

_WORKER_BYTES = 200 << 20  # an idle worker, with its libraries
_BYTES_A_BYTE = 1.2  # of a file, while it is read and summarised
_WORTH_A_POOL_BYTES = 48 << 20
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_GLIBC_OPTIONS = {-8: 1, -3: 32 << 20, -1: 64 << 20}  # M_ARENA_MAX, M_MMAP_ and M_TRIM_THRESHOLD
_POLARS_OPTIONS = "narenas:1,thp:always,dirty_decay_ms:300,muzzy_decay_ms:0"
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def worker_count(unpacked_sizes: Sequence[int], cores: int, budget_bytes: int) -> int:
    """As many as there are cores, if the largest files fit in the budget together."""
    if sum(unpacked_sizes) < _WORTH_A_POOL_BYTES:
        return 1
    count = needed = 0
    for size in sorted(unpacked_sizes, reverse=True)[:cores]:
        needed += _WORKER_BYTES + int(size * _BYTES_A_BYTE)
        count += needed <= budget_bytes
    return max(count, 1)


def memory_budget() -> int:
    """Half of the machine's memory, or of the container's."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CGROUP_LIMITS):
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits) // 2


@contextmanager
def pool_for(
    unpacked_sizes: Iterable[int], own: Executor | None = None
) -> Iterator[Executor | None]:
    """The user's `own` executor, else local processes, or None if this one is quicker alone."""
    if own or len(sizes := list(unpacked_sizes)) < 2:
        yield own
        return
    # Unlike multiprocessing's, loky's workers neither fork Polars nor rerun the user's script.
    import loky

    cores = loky.cpu_count()
    if (count := worker_count(sizes, cores, memory_budget())) == 1:
        yield None
        return
    threads = {"POLARS_MAX_THREADS": str(cores // count), "OPENBLAS_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(
        count, initializer=_start_worker, initargs=(os.getpid(),), env=threads
    )
    try:
        yield pool
    except BrokenExecutor:
        raise StepscopeError("a process that read traces was killed, likely for memory") from None
    finally:
        pool.shutdown(kill_workers=True)


def tune_for_reading() -> None:
    """Sets up a process of our own, before it loads NumPy and Polars."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would only spin
    if _HAS_GLIBC:
        # A fresh page costs as much as the work on it, so pages are huge, and all threads reuse
        # what any of them freed. Polars still gives its own back soon, for NumPy to use.
        os.environ.setdefault("_RJEM_MALLOC_CONF", _POLARS_OPTIONS)
        for option, value in _GLIBC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_memory() -> None:
    """Gives back what NumPy has freed, before a library with an allocator of its own starts."""
    gc.collect()
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _start_worker(parent: int) -> None:
    gc.set_threshold(500_000)  # parsing makes many objects and no cycles
    tune_for_reading()

    def end_with_parent() -> None:  # which cannot stop its workers if it is killed
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise UsageError("--scheduler needs Dask: install stepscope's `dask` extra") from None
    try:
        client = Client(address, timeout=30, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"--scheduler {address}: no Dask scheduler there: {error}") from None
    with client:
        try:
            yield client.get_executor(pure=False)
        except KilledWorker:
            message = "Dask workers died again and again on one file; give them more memory"
            raise StepscopeError(message) from None


def is_open(executor: Executor) -> bool:
    """A run outlives the `with` block of the executor that it was loaded on."""
    try:
        executor.submit(int)
    except RuntimeError:
        return False
    return True


def run_all(
    executor: Executor | None,
    function: Callable[..., Result],
    calls: Sequence[tuple[Any, ...]],
    keep: Callable[[int, Result], Result] = lambda index, result: result,
) -> list[Result]:
    """Returns the calls' results in order. Each goes through `keep` as soon as it arrives."""
    if executor is None:
        return [keep(index, function(*call)) for index, call in enumerate(calls)]
    futures = {executor.submit(function, *call): index for index, call in enumerate(calls)}
    kept = {}
    for future in as_completed(futures):
        index = futures.pop(future)
        kept[index] = keep(index, future.result())
    return [kept[index] for index in range(len(calls))]
