"""Takes the time and the peak memory of a command."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
MOST_MB = 1000
sys.path.insert(0, str(ROOT / "tests"))  # the writers of inputs are the tests' own


class Measured(NamedTuple):
    seconds: float
    largest_mb: float  # the peak of the largest process
    output: str
    summed_mb: float  # the peak of all processes together, looked at ten times a second
    cpu_seconds: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.largest_mb:,.0f} MB ({self.summed_mb:,.0f} in all)"


def measure(command, cache="off", characters=-1):
    """Runs a command that must succeed. A child's peak memory starts from its parent's, so read
    only a few `characters` of a large output."""
    environment = {**os.environ, "STEPSCOPE_CACHE": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # else each run would compile anew
    with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
        began, ended = time.perf_counter(), threading.Event()
        child = psutil.Popen(command, stdout=output, stderr=errors, env=environment)
        with ThreadPoolExecutor(1) as watcher:
            peaks = watcher.submit(peak_memory, [child], ended)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - began
            ended.set()
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command[0]} failed:\n{errors.read()[-2000:]}")
        largest = usage.ru_maxrss * 1024 / 1e6
        summed, cpu_seconds = max(peaks.result(), largest), usage.ru_utime + usage.ru_stime
        return Measured(seconds, largest, output.read(characters), summed, cpu_seconds)


def peak_memory(processes, ended):
    """The highest sum of resident MB over the processes and their descendants."""
    peak = 0
    while not ended.wait(0.1):
        with suppress(psutil.NoSuchProcess):
            members = [each for one in processes for each in (one, *one.children(recursive=True))]
            peak = max(peak, sum(member.memory_info().rss for member in members))
    return peak / 1e6
