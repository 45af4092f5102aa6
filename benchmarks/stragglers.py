"""How often the report names a planted straggler, and how often it accuses a healthy run.

Each run is judged whole, by its traces alone and by its meter logs alone. Exits with 1 if, judged
whole, under 95% of the faults are named or over 5% of the healthy runs have a straggler.
"""

import argparse
import itertools
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from recipe_runs import run_recipe, traces_of

import stepscope

SHARES = (0.15, 0.25, 0.5, 1.0)  # of a healthy step


def stragglers(out):
    """By what was read: the ranks and cause of each straggler finding."""
    inputs = {"whole": out, "traces": traces_of(out), "logs": sorted(out.glob("*.jsonl"))}
    return {
        view: [
            (finding["ranks"], finding["details"]["cause"])
            for finding in stepscope.load(paths).report()["findings"]
            if finding["kind"] == "straggler"
        ]
        for view, paths in inputs.items()
    }


def main(folder, count):
    named, accused = Counter(), Counter()
    faults = itertools.cycle(itertools.product(SHARES, ("input", "compute", "gc"), (0, 1)))
    for number, (share, cause, rank) in zip(range(count), faults, strict=False):
        healthy = run_recipe(folder / f"healthy-{number}")
        step_ms = stepscope.load(healthy).steps()["step_time_ms"]["median"]
        faulty = run_recipe(folder / f"faulty-{number}", cause, rank, share * step_ms)
        found, wrong = stragglers(faulty), stragglers(healthy)
        named.update(view for view in found if found[view] == [([rank], cause)])
        accused.update(view for view in wrong if wrong[view])
        print(f"{cause} on rank {rank}, {share:.0%} of {step_ms:.0f} ms: {found}", flush=True)
        if any(wrong.values()):
            print(f"  healthy run {number}: {wrong}", flush=True)
    for view in found:
        print(f"{view}: {named[view]} of {count} named, {accused[view]} of {count} healthy accused")
    return named["whole"] >= 0.95 * count and accused["whole"] <= 0.05 * count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="faulty ones, and as many healthy")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for next time")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        sys.exit(not main(options.keep or Path(scratch), options.runs))
