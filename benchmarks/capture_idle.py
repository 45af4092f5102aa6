"""What `region` and `profile` cost while nothing is recorded. The target for each is 1 µs.

Run: python benchmarks/capture_idle.py
"""

import contextlib
import os
import tempfile
import timeit

import torch

import stepscope

TARGET_NS = 1000
ROUNDS, CALLS = 200, 1000


def plain(x):
    return x


def main():
    os.environ["RANK"] = "1"
    folder = tempfile.TemporaryDirectory()
    names = {
        "contextlib": contextlib,
        "torch": torch,
        "region": stepscope.region,
        "plain": plain,
        "too_early": stepscope.profile(folder.name, start=10**9)(plain),
        "other_rank": stepscope.profile(folder.name, ranks=[0])(plain),
    }
    statements = {
        "plain call": "plain(1)",
        "contextlib.nullcontext": "with contextlib.nullcontext(): pass",
        "record_function": "with torch.profiler.record_function('a'): pass",
        "region": "with region('a'): pass",
        "profile, before start": "too_early(1)",
        "profile, on another rank": "other_rank(1)",
    }
    timers = {label: timeit.Timer(code, globals=names) for label, code in statements.items()}
    # Turns are interleaved, so that a busy moment hits all alike.
    rounds = [{label: t.timeit(CALLS) for label, t in timers.items()} for _ in range(ROUNDS)]
    best = {label: min(times[label] for times in rounds) / CALLS * 1e9 for label in timers}
    for label, ns in best.items():
        line = f"{label:26}{ns:8,.0f} ns{ns / best['record_function']:8.3f} × record_function"
        if label.startswith(("region", "profile")):
            added = ns - (best["plain call"] if label.startswith("profile") else 0)
            line += f"  adds {added:,.0f} ns: target {'met' if added < TARGET_NS else 'MISSED'}"
        print(line)


if __name__ == "__main__":
    main()
