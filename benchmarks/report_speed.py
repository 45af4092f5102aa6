"""Whole-process `stepscope report --json` beside Holistic Trace Analysis and `json.load`.

Exits with 1 if a target is missed. HTA is installed into .tools/hta on the first run.
"""

import argparse
import json
import subprocess
import sys

from inputs import ROOT, tiled_trace
from side_by_side import measure

STEPSCOPE = [sys.executable, "-m", "stepscope"]
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
HTA = """
import os, sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=os.path.dirname(sys.argv[1]))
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


def in_turns(copies, peer=None, turns=3):
    """The fastest run's seconds and the highest peak memory: stepscope's, then the peer's.

    A shared machine's speed drifts, so the peer runs between runs of stepscope.
    """
    path = tiled_trace(copies)
    report = [*STEPSCOPE, "report", path, "--json"]
    ours, theirs = [measure(report)], []
    for _ in range(turns):
        theirs += [measure([*peer, path])] if peer else []
        ours.append(measure(report))
    if (count := json.loads(ours[0][2])["step_time_ms"]["count"]) != 5 * copies:
        sys.exit(f"{copies} copies gave {count} steps")
    best = [(min(r[0] for r in runs), max(r[1] for r in runs)) for runs in (ours, theirs) if runs]
    figures = (f"{seconds:.2f} s, {memory:,.0f} MB" for seconds, memory in best)
    print(f"{path.stat().st_size / 1e6:,.0f} MB:", " beside ".join(figures))
    return best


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
    for copies, turns, speedup in () if options.no_hta else ((8, 4, 10), (32, 1, 25)):
        (seconds, _), (theirs, _) = in_turns(copies, [hta_python(), "-c", HTA], turns)
        target("times as fast as HTA", theirs / seconds, lambda r, least=speedup: r >= least)
    (seconds, memory), (parsing, _) = in_turns(32, [sys.executable, "-c", JSON_LOAD])
    target("share of json.load's time", seconds / parsing, lambda ratio: ratio <= 0.5)
    target("peak memory, MB", memory, lambda mb: mb < 700)
    if options.huge:
        ((huge_seconds, huge_memory),) = in_turns(320, turns=1)
        target("times the time, for 10 times the file", huge_seconds / seconds, lambda r: r <= 10)
        target("times the memory", huge_memory / memory, lambda ratio: ratio <= 10)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
