"""Times `stepscope report` and a peer's command on one input, in turns."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

ROOT = Path(__file__).resolve().parents[1]
MOST_MB = 1000
sys.path.insert(0, str(ROOT / "tests"))  # the writers of inputs are the tests' own


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--events", type=int, default=1_000_000, help="at least this many")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    return parser.parse_args()


def measure(command):
    """Seconds, peak resident MB and the output of a command that must succeed."""
    with TemporaryFile("w+") as output, TemporaryFile("w+") as errors:
        began = time.perf_counter()
        child = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - began
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{command[0]} failed:\n{errors.read()[-2000:]}")
        return seconds, usage.ru_maxrss * 1024 / 1e6, output.read()


def compare(label, make, peer_name, run_peer, options):
    """Prints one line, and returns whether stepscope is as fast and stays under 1 GB.

    `make(folder, events)` returns a file, its number of events and its mean step time in ms.
    """
    with TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            path, events, step_ms = pool.submit(make, Path(folder), options.events).result()
        ours, theirs = [], []
        for _ in range(options.repeats):
            ours.append(measure([sys.executable, "-m", "stepscope", "report", path, "--json"]))
            with TemporaryDirectory() as fresh:  # peers leave caches in and beside their input
                theirs.append(run_peer(shutil.copy(path, fresh)))
        size = path.stat().st_size / 1e6
    reported = json.loads(ours[0][2])["step_time_ms"]["mean"]
    if abs(reported / step_ms - 1) > 0.02:
        sys.exit(f"{label}: stepscope gives {reported} ms a step, not {step_ms}")
    seconds, peer_seconds = (min(run[0] for run in runs) for runs in (ours, theirs))
    memory, peer_memory = (max(run[1] for run in runs) for runs in (ours, theirs))
    print(
        f"{label}, {events:,} events, {size:.0f} MB: stepscope {seconds:.1f} s, {memory:.0f} MB; "
        f"{peer_name} {peer_seconds:.1f} s, {peer_memory:.0f} MB; "
        f"{peer_seconds / seconds:.2f} times as fast",
        flush=True,
    )
    return seconds <= peer_seconds and memory < MOST_MB
