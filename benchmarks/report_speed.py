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


def report(copies, repeats=3):
    """The fastest run's seconds and the highest peak memory."""
    runs = [measure([*STEPSCOPE, "report", tiled_trace(copies), "--json"]) for _ in range(repeats)]
    if (count := json.loads(runs[0][2])["step_time_ms"]["count"]) != 5 * copies:
        sys.exit(f"{copies} copies gave {count} steps")
    seconds, memory = min(run[0] for run in runs), max(run[1] for run in runs)
    print(f"{tiled_trace(copies).stat().st_size / 1e6:,.0f} MB: {seconds:.2f} s, {memory:.0f} MB")
    return seconds, memory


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
    for copies, speedup in ((8, 10), (32, 25)):
        seconds, memory = report(copies)
        if not options.no_hta:
            theirs, their_memory, _ = measure([hta_python(), "-c", HTA, tiled_trace(copies).parent])
            label = f"times as fast as HTA ({theirs:.0f} s, {their_memory:.0f} MB)"
            target(label, theirs / seconds, lambda ratio, least=speedup: ratio >= least)
    parsing = min(measure([sys.executable, "-c", JSON_LOAD, tiled_trace(32)])[0] for _ in range(2))
    target(f"share of json.load's time ({parsing:.1f} s)", seconds / parsing, lambda r: r <= 0.5)
    target("peak memory, MB", memory, lambda mb: mb < 700)
    if options.huge:
        huge_seconds, huge_memory = report(320, repeats=1)
        target("times the time, for 10 times the file", huge_seconds / seconds, lambda r: r <= 10)
        target("times the memory", huge_memory / memory, lambda ratio: ratio <= 10)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
