"""The replay against what really happened: unchanged on real profiles, then with faults removed.

Prints Markdown tables, and exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

from inputs import SHARED
from recipe_runs import run_recipe, traces_of

import stepscope

FAULT_MS = 80
# The cause, the rank that has it, and the change that stands for its removal.
FAULTS = [
    ("input", "all", "input"),
    ("input", 1, "input"),
    ("compute", 1, "straggler"),
    ("gc", "all", "gc"),
    ("gc", 0, "gc"),
]


def unchanged():
    print("| Profile | Measured, ms | Replayed, ms | Error |\n| --- | ---: | ---: | ---: |")
    errors = []
    for case in sorted(
        path for kind in ("torch", "nsight") for path in SHARED.glob(f"traces/{kind}/*/")
    ):
        if (
            case.name == "capture-failed"
            or (run := stepscope.load(case)).steps()["step_time_from"] != "trace"
        ):
            continue
        result = run.whatif()
        errors.append(abs(result["error"]))
        times = f"{result['measured_ms']:.2f} | {result['replayed_ms']:.2f}"
        print(f"| {case.parent.name}/{case.name} | {times} | {result['error']:+.2%} |")
    print(f"\nMean error {fmean(errors):.2%}, worst {max(errors):.2%}\n")
    return fmean(errors) <= 0.02 and max(errors) <= 0.05


def compare(label, results, real_ms, tolerance):
    before, predicted = ([r[key] for r in results] for key in ("measured_ms", "predicted_ms"))
    error = median(predicted) / real_ms - 1
    spread = f" ({min(predicted):.0f}–{max(predicted):.0f})" if len(results) > 1 else ""
    times = f"{median(before):.1f} | {median(predicted):.1f}{spread} | {real_ms:.1f}"
    print(f"| {label} | {times} | {error:+.1%} |", flush=True)
    return abs(error) <= tolerance


def predictions(folder, rounds):
    print("| Change | Before, ms | Predicted, ms | Real, ms | Error |\n| --- |" + " ---: |" * 4)
    slow, fast = (
        stepscope.load(SHARED / f"traces/torch/resnet50-{n}-input") for n in ("slow", "fast")
    )
    real_ms = fast.steps()["step_time_ms"]["median"]
    met = [compare("ResNet-50 with loader workers", [slow.whatif(remove="input")], real_ms, 0.15)]
    # A shared machine's speed drifts by tens of percent, so runs take turns and medians count.
    results, healthy = {fault: [] for fault in FAULTS}, []
    for turn in range(rounds):
        for number, (cause, rank, change) in enumerate(FAULTS):
            faulty = run_recipe(folder / f"{cause}-{rank}-{turn}", cause, rank, FAULT_MS)
            results[cause, rank, change].append(stepscope.load(faulty).whatif(remove=change))
            if number % 2:
                traces = traces_of(run_recipe(folder / f"healthy-{turn}-{number}"))
                healthy.append(stepscope.load(traces).steps()["step_time_ms"]["mean"])
    for (cause, rank, change), found in results.items():
        label = f"Llama, {cause} fault on {'all ranks' if rank == 'all' else f'rank {rank}'}"
        met.append(compare(f"{label}, `--remove {change}`", found, median(healthy), 0.10))
    print(f"\n{len(healthy)} healthy runs took {min(healthy):.0f} to {max(healthy):.0f} ms a step")
    return all(met)


def limits():
    print("\n| Profile | Kernels scaled by | Before, ms | Predicted, ms |\n| --- |" + " ---: |" * 3)
    met = []
    for case, factor, holds in [
        ("launch-bound", 0.5, lambda before, after: after > 0.99 * before),
        ("host-runs-ahead", 0.5, lambda before, after: after < 0.65 * before),
        ("host-runs-ahead", 0.1, lambda before, after: after >= 28),
    ]:
        result = stepscope.load(SHARED / "traces/torch" / case).whatif(scale=f"kernel:.*={factor}")
        before, after = result["replayed_ms"], result["predicted_ms"]
        print(f"| {case} | {factor} | {before:.1f} | {after:.1f} |")
        met.append(holds(before, after))
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for next time")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each fault")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        sys.exit(
            not all(
                [unchanged(), predictions(options.keep or Path(scratch), options.rounds), limits()]
            )
        )
