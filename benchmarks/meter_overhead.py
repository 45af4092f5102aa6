"""What a metered step costs beside Lightning's Throughput, and whether memory stays flat.

Run: python benchmarks/meter_overhead.py [--long-run STEPS]
"""

import argparse
import itertools
import os
import tempfile
import time
from contextlib import redirect_stderr
from pathlib import Path

import torch
from lightning.fabric.utilities.throughput import Throughput

import stepscope

STEPS = 5_000
ROUNDS = 30
BATCH = {name: torch.ones(8, 128).long() for name in ("input_ids", "attention_mask", "labels")}


def lightning(steps: int, folder: str) -> None:
    throughput = Throughput(available_flops=1e15)
    for step in range(1, steps + 1):
        throughput.update(
            time=time.perf_counter(),
            batches=step,
            samples=8 * step,
            lengths=1024 * step,
            flops=1e12,
        )
        throughput.compute()


def counts(steps: int, folder: str) -> None:
    meter = stepscope.Meter(folder)
    for _ in range(steps):
        with meter.step(tokens=1024):
            pass
    meter.close()


def batches(steps: int, folder: str) -> None:
    meter = stepscope.Meter(folder)
    for batch in meter.batches(itertools.repeat(BATCH, steps)):
        with meter.step(batch):
            pass
    meter.close()


def best_microseconds() -> dict[str, float]:
    """The loops take turns, so that a busy moment of the machine hits them alike."""
    best: dict[str, float] = {}
    for loop in [lightning, counts, batches] * ROUNDS:
        with tempfile.TemporaryDirectory() as folder:
            start = time.process_time()
            loop(STEPS, folder)
            cost = (time.process_time() - start) / STEPS * 1e6
        best[loop.__name__] = min(cost, best.get(loop.__name__, cost))
    return best


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def memory_over(steps: int) -> list[float]:
    """Resident memory after each tenth of the run."""
    sizes = []
    with tempfile.TemporaryDirectory() as folder:
        meter = stepscope.Meter(folder)
        for _ in range(10):
            for step in range(steps // 10):
                with meter.step(tokens=step):
                    pass
            sizes.append(resident_mb())
        meter.close()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long-run", type=int, default=10_000_000, metavar="STEPS")
    steps = parser.parse_args().long_run
    with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):
        cost = best_microseconds()
        sizes = memory_over(steps)
    peer = cost["lightning"]
    print(f"Lightning's Throughput, update and compute: {peer:.2f} µs a step")
    for name, what, target in (
        ("counts", "step(tokens=n)", 1),
        ("batches", "batches() and a three-tensor batch", 2.5),
    ):
        ratio = cost[name] / peer
        print(f"{what}, with log: {cost[name]:.2f} µs, {ratio:.2f} times that (target {target})")
    print(
        f"Memory over {steps:,} steps: {sizes[0]:.1f} MB after a tenth, {sizes[-1]:.1f} MB at last"
    )


if __name__ == "__main__":
    main()
