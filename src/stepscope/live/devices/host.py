"""This process's age, memory and cores, and its machine's. What is not known is None."""

import ctypes
import mmap
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

if sys.platform != "win32":
    import resource

_CONTROL_GROUPS = Path("/sys/fs/cgroup")


class _Group(NamedTuple):
    """A control group that limits this process's memory."""

    limit: int
    usage: Path
    cache_key: str  # its memory.stat has the reclaimable bytes under this name


def process_start_ns() -> int | None:
    """On the wall clock, to a hundredth of a second."""
    if sys.platform == "linux":
        with suppress(OSError):
            ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
            since_boot_ns = ticks * 10**9 // os.sysconf("SC_CLK_TCK")
            return _boot_ns() + since_boot_ns
    return None


@cache  # so that all meters of one process give the same start
def _boot_ns() -> int:
    assert sys.platform == "linux"
    return time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def resident_bytes() -> int | None:
    try:
        return int(_read("/proc/self/statm").split()[1]) * mmap.PAGESIZE
    except OSError:
        return None


def peak_resident_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


class _HeapUse(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)  # glibc's `mallinfo2`


def heap_bytes() -> int | None:
    """What `malloc` has handed out. Unlike the resident size, it shows the reuse of memory."""
    if describe := _of_glibc("mallinfo2"):
        describe.restype = _HeapUse
        counts = describe().counts
        return int(counts[4] + counts[7])  # mapped on their own, and in arenas
    return None


def trim_heap() -> None:
    """Gives freed memory back to the system."""
    if trim := _of_glibc("malloc_trim"):
        trim(0)


def _of_glibc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def memory_bytes() -> int | None:
    """What the machine has, or the least that a control group allows."""
    sizes = [group.limit for group in _limiting_groups()]
    with suppress(OSError):
        sizes.append(_entry(Path("/proc/meminfo"), "MemTotal:") * 1024)
    return min(sizes, default=None)


def available_bytes() -> int | None:
    """What this process and its neighbours can still take."""
    sizes = []
    with suppress(OSError):
        sizes.append(_entry(Path("/proc/meminfo"), "MemAvailable:") * 1024)
        for limit, usage, cache_key in _limiting_groups():
            reclaimable = _entry(usage.with_name("memory.stat"), cache_key)
            sizes.append(max(0, limit - int(usage.read_text()) + reclaimable))
    return min(sizes, default=None)


def core_wait_ns(task: int | str = "thread-self") -> int | None:
    """How long a thread has been ready to run with no core to run on."""
    try:
        return int(_read(f"/proc/{task}/schedstat").split()[1])
    except OSError:
        return None


def system_ns() -> int | None:
    """This thread's CPU time in the kernel."""
    if sys.platform != "linux":
        return None
    return round(1e9 * resource.getrusage(resource.RUSAGE_THREAD).ru_stime)


def throttled_ns() -> int | None:
    """How long the CPU quota has held this process's group back, summed over its cores."""
    if quota := _quota():
        with suppress(OSError):
            counts = dict(line.split() for line in _read(quota[1]).splitlines())
            return int(counts.get(b"throttled_time") or 1000 * int(counts[b"throttled_usec"]))
    return None


def cores() -> tuple[float | None, int | None]:
    """Returns how many cores this process can keep busy, and the first of those it may run on."""
    if sys.platform != "linux":
        return os.cpu_count(), None
    allowed, quota = os.sched_getaffinity(0), _quota()
    return min(len(allowed), quota[0] if quota else inf), min(allowed)


@cache
def _quota() -> tuple[float, str] | None:
    """Returns the tightest quota in cores, and its group's file of counters."""
    quotas = []
    for folder in _own_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # "max" is no limit, and nor is -1
                most, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                quotas += [(most / period, str(folder / "cpu.stat"))] if most > 0 else []
    return min(quotas, default=None)


def _read(path: str) -> bytes:
    """Takes a fraction of the time that `open` does."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 1024)
    finally:
        os.close(descriptor)


def _entry(table: Path, key: str) -> int:
    words = table.read_text().split()
    if key not in words:
        raise OSError(f"{table} has no {key}")
    return int(words[words.index(key) + 1])


@cache
def _limiting_groups() -> list[_Group]:
    groups = []
    for folder in _own_groups("memory"):
        for limit, usage, cache_key in (
            ("memory.max", "memory.current", "inactive_file"),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ):
            with suppress(OSError, ValueError):  # "max" is no limit
                groups.append(_Group(int((folder / limit).read_text()), folder / usage, cache_key))
    return [group for group in groups if group.limit < 2**53]


def _own_groups(controller: str) -> Iterator[Path]:
    """With their parents: Slurm limits the job's group, which holds the task's."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CONTROL_GROUPS / controllers / each for each in (own, *own.parents))
