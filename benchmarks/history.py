"""How often a planted change in the step time is found, live and by the report.

Simulated runs have nine kinds of noise. The live detector is fed each run a second at a time, as a
job feeds it, and the report reads its whole log. Exits with 1 if either finds under 95% of the
shifts within 5 steps, or finds one in over 1% of the healthy runs.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import side_by_side  # noqa: F401 (it puts the tests' writers on the path)
from support import step_logs

from stepscope.analysis.measure.history import read_history
from stepscope.common.shifts import ShiftDetector
from stepscope.readers import meter_log

STEPS = 600
NEAR = 5  # steps


def jitter(size: float) -> Callable[[np.random.Generator], np.ndarray]:
    return lambda random: random.lognormal(0, size, STEPS)


def spikes(random: np.random.Generator) -> np.ndarray:
    """One step in 20 takes up to five times as long."""
    return jitter(0.03)(random) * np.where(
        random.random(STEPS) < 0.05, random.uniform(1, 5, STEPS), 1
    )


def periodic(random: np.random.Generator) -> np.ndarray:
    """Logging or checkpoints, every 5 to 100 steps."""
    return jitter(0.03)(random) * np.where(np.arange(STEPS) % random.integers(5, 100), 1, 4)


def bursts(random: np.random.Generator) -> np.ndarray:
    """A neighbour slows four stretches of up to 15 steps by up to a half."""
    times = jitter(0.03)(random)
    for start in random.integers(0, STEPS, 4):
        times[start : start + random.integers(3, 16)] *= random.uniform(1.15, 1.5)
    return times


def wandering(random: np.random.Generator) -> np.ndarray:
    """The pace itself wanders by 3%, over some 20 steps."""
    memory = 0.95 ** np.arange(100)
    level = np.convolve(
        random.normal(0, 0.03, STEPS + 99), memory / np.linalg.norm(memory), "valid"
    )
    return jitter(0.03)(random) * np.exp(level)


def alternating(random: np.random.Generator) -> np.ndarray:
    """Every second step is twice as long, as in a GAN."""
    return jitter(0.03)(random) * (1 + np.arange(STEPS) % 2)


def slow_start(random: np.random.Generator) -> np.ndarray:
    """Until caches are warm, up to 30 steps take up to three times as long."""
    times = jitter(0.03)(random)
    times[: random.integers(5, 31)] *= random.uniform(1.2, 3)
    return times


NOISES = {
    "2% jitter": jitter(0.02),
    "5% jitter": jitter(0.05),
    "10% jitter": jitter(0.10),
    "spikes": spikes,
    "periodic": periodic,
    "bursts": bursts,
    "wandering": wandering,
    "alternating": alternating,
    "slow start": slow_start,
}


def planted(kind, random):
    """Returns the share that is added to each step, the step at which that begins, and a period."""
    steps, at, every = np.arange(STEPS), random.integers(60, STEPS - 250), random.integers(7, 100)
    size = 0.15 * (1 / 0.15) ** random.random()  # 15% to 100%, even in the logarithm
    extra = {
        "nothing": 0,
        "shift of 15%": (steps >= at) * 0.15,
        "shift": (steps >= at) * size,
        "drift": (steps - at).clip(0) / (STEPS - at) * 1.5 * size,
        "periodic": (steps % every == at % every) * (1.5 + size),
        "one_off": (steps == at) * (20 + size),
    }[kind]
    return extra, at, every


def live(times_ms):
    detector, found = ShiftDetector(), []
    new_second = np.flatnonzero(np.diff(times_ms.cumsum() // 1000)) + 1
    for steps in np.split(np.arange(STEPS), new_second):
        detector.add((int(step), times_ms[step] * 1e6) for step in steps)
        if shift := detector.check():
            found.append(shift.from_step)
    return found


def reported(times_ms):
    with TemporaryDirectory() as folder:
        path = step_logs.write(Path(folder), times_ms) / "meter_rank_0.jsonl"
        return read_history([meter_log.read(path)]).patterns


def trial(kind, noise, random):
    """Says whether each detector found what was planted; with nothing planted, any slowdown."""
    extra, at, every = planted(kind, random)
    times_ms = 10 ** random.uniform(1.2, 2.2) * NOISES[noise](random) * (1 + extra)  # 16 to 160
    patterns = reported(times_ms)
    if kind == "nothing":
        return Counter(live=bool(live(times_ms)), report=any(p.is_slowdown for p in patterns))
    own = [pattern for pattern in patterns if kind.startswith(pattern.kind)]
    if kind in ("drift", "periodic"):
        return Counter(report=any(p.every == every or kind == "drift" for p in own))
    found = Counter(report=any(abs(p.from_step - at) <= NEAR for p in own))
    if kind != "one_off":
        found["live"] = any(abs(step - at) <= NEAR for step in live(times_ms))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="of each change and noise")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random, runs, passed = np.random.default_rng(options.seed), options.runs, True
    for kind in ("nothing", "shift of 15%", "shift", "drift", "periodic", "one_off"):
        trials = {noise: [trial(kind, noise, random) for _ in range(runs)] for noise in NOISES}
        for detector in trials["spikes"][0]:
            counts = {noise: sum(each[detector] for each in own) for noise, own in trials.items()}
            share = sum(counts.values()) / (runs * len(NOISES))
            print(f"{kind}, {detector}: {sum(counts.values())} of {runs * len(NOISES)}; {counts}")
            passed &= share <= 0.01 if kind == "nothing" else share >= 0.95 or "shift" not in kind
    return passed


if __name__ == "__main__":
    sys.exit(not main())
