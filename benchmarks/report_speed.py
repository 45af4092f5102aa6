"""Whole-process `stepscope report --json` beside Holistic Trace Analysis and `json.load`.

Exits with 1 if a target is missed. HTA is installed into .tools/hta on the first run.
"""

import argparse
import json
import subprocess
import sys
from functools import partial
from statistics import median

from inputs import ROOT, tiled_trace
from side_by_side import measure

STEPSCOPE = [sys.executable, "-m", "stepscope"]
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
"""


def hta_python():
    home = ROOT / ".tools" / "hta"
    if not home.exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "-q", "traceinsight"], check=True)
    return home / "bin/python"


def report(copies):
    run = measure([*STEPSCOPE, "report", tiled_trace(copies), "--json"])
    if (count := json.loads(run[2])["step_time_ms"]["count"]) != 5 * copies:
        sys.exit(f"{copies} copies gave {count} steps")
    return run


def in_turns(copies, other, turns=3):
    """The median seconds and the highest peak memory, of `report` and then of `other`.

    A shared machine's speed drifts, so `other` runs between runs of `report`.
    """
    ours, theirs = [report(copies), report(copies)], []
    for _ in range(turns):
        theirs.append(other())
        ours += [report(copies), report(copies)]
    both = [(median(r[0] for r in runs), max(r[1] for r in runs)) for runs in (ours, theirs)]
    figures = (f"{seconds:.2f} s, {memory:,.0f} MB" for seconds, memory in both)
    print(f"{tiled_trace(copies).stat().st_size / 1e6:,.0f} MB:", " beside ".join(figures))
    return both


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-hta", action="store_true", help="leave out HTA, which takes minutes")
    parser.add_argument("--huge", action="store_true", help="also read a 5 GB trace")
    options = parser.parse_args()
    met = []

    def target(label, value, holds):
        met.append(holds(value))
        print(f"  {label}: {value:.2f}{'' if met[-1] else '  MISSED'}", flush=True)

    target(
        "--help, s", min(measure([*STEPSCOPE, "--help"])[0] for _ in range(5)), lambda s: s < 0.3
    )
    for copies, turns, speedup in () if options.no_hta else ((8, 3, 10), (32, 1, 25)):
        hta = partial(measure, [hta_python(), "-c", HTA, tiled_trace(copies).parent])
        (seconds, _), (theirs, _) = in_turns(copies, hta, turns)
        target("times as fast as HTA", theirs / seconds, lambda r, least=speedup: r >= least)
    json_load = partial(measure, [sys.executable, "-c", JSON_LOAD, tiled_trace(32)])
    (seconds, memory), (parsing, _) = in_turns(32, json_load)
    target("share of json.load's time", seconds / parsing, lambda ratio: ratio <= 0.5)
    target("peak memory, MB", memory, lambda mb: mb < 700)
    if options.huge:
        (seconds, memory), (huge_seconds, huge_memory) = in_turns(32, partial(report, 320))
        target("times the time, for 10 times the file", huge_seconds / seconds, lambda r: r <= 10)
        target("times the memory", huge_memory / memory, lambda ratio: ratio <= 10)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
