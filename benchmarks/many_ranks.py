"""`stepscope report --json` on 128 and on 1,024 ranks of 1 MB each.

Memory is the highest sum over the process and its workers. Exits with 1 if 1,024 ranks take 1 GB,
or over 10 times as long as 128.
"""

import contextlib
import json
import subprocess
import sys
import time
from tempfile import TemporaryFile

import psutil
from inputs import many_ranks


def resident_mb(process):
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_info().rss
    return total / 1e6


def report(count):
    command = [sys.executable, "-m", "stepscope", "report", many_ranks(count), "--json"]
    with TemporaryFile() as output:
        began, memory = time.perf_counter(), 0
        child = psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        while child.poll() is None:
            memory = max(memory, resident_mb(child))
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        output.seek(0)
        if child.returncode or len(json.load(output)["ranks"]) != count:
            sys.exit(f"the report of {count} ranks failed")
    print(f"{count:,} ranks: {seconds:.1f} s, {memory:.0f} MB", flush=True)
    return seconds, memory


if __name__ == "__main__":
    (few_seconds, _), (seconds, memory) = report(128), report(1024)
    print(f"8 times the ranks take {seconds / few_seconds:.1f} times as long")
    sys.exit(memory >= 1000 or seconds > 10 * few_seconds)
