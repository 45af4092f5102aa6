"""Times every reading command and the Python interface against a plain `report`, and that against
other tools. Exits with 1 if an aim is missed.

The large inputs and the peers are kept under .tools, so only the first run waits for them.
"""

import argparse
import multiprocessing
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import profiles
from inputs import KEPT, ROOT, SHARED, gzipped, tiled_trace
from side_by_side import measure

STEPSCOPE = [sys.executable, "-m", "stepscope"]
LOAD = [
    sys.executable,
    "-c",
    "import sys, stepscope; run = stepscope.load('{in}'); eval(sys.argv[1])",
]
# Each label's command, and its aims for time and memory against `report`.
COMMANDS = {
    "report": ([*STEPSCOPE, "report", "{in}"], None, None),
    "report, filling the cache": ([*STEPSCOPE, "report", "{in}"], None, None),
    "report, from the cache": ([*STEPSCOPE, "report", "{in}"], None, None),
    "report --json": ([*STEPSCOPE, "report", "{in}", "--json"], None, None),
    "report --html": ([*STEPSCOPE, "report", "{in}", "--html", "{out}.html"], 1.4, 1.5),
    "steps": ([*STEPSCOPE, "steps", "{in}"], None, None),
    "table operators": ([*STEPSCOPE, "table", "operators", "{in}"], None, None),
    "whatif": ([*STEPSCOPE, "whatif", "{in}", "--remove", "input"], None, None),
    "diff": ([*STEPSCOPE, "diff", "{in}", "{in}"], None, None),
    "diff --html": ([*STEPSCOPE, "diff", "{in}", "{in}", "--html", "{out}.html"], 2.5, None),
    "export": ([*STEPSCOPE, "export", "{in}", "-o", "{out}.json"], 1.5, None),
    "sql, a sum": ([*STEPSCOPE, "sql", "SELECT sum(ms) FROM host", "{in}"], None, None),
    "sql, all rows": ([*STEPSCOPE, "sql", "FROM host", "{in}", "--json"], None, 1.5),
    "load().report()": ([*LOAD, "run.report()"], None, None),
    "load().events()": ([*LOAD, "run.events(run.steps()['ranks'][0]['rank'])"], None, None),
}
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_idle_time_breakdown(ranks=list(analysis.t.traces), visualize=False)
"""
XPROF = """
import glob, sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
assert xspace_to_tool_data(glob.glob(sys.argv[1] + "/*"), "overview_page", {})[0]
"""
NSYS_REPORTS = "cuda_gpu_kern_sum,cuda_api_sum,nvtx_gpu_proj_sum"


def in_own_environment(name, package, script, path):
    home = ROOT / ".tools" / name
    if not home.exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", package], check=True)
    return measure([home / "bin/python", "-c", script, path.parent])


def nsys_stats(path):
    run = measure(["nsys", "stats", "--format", "csv", "--report", NSYS_REPORTS, path])
    if not all(word in run.output for word in ("elementwise", "cudaLaunch", "PushPop")):
        sys.exit(f"nsys stats left out a summary:\n{run.output[-2000:]}")
    return run


PEERS = {
    "HTA": partial(in_own_environment, "hta", "traceinsight", HTA),
    "XProf": partial(in_own_environment, "xprof", "xprof==2.24.4", XPROF),
    "nsys stats": nsys_stats,
}


def real(case):
    return next((SHARED / "traces" / case).iterdir())


def made(name, write, *arguments):
    path = KEPT / name
    if not path.exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write, *arguments, unfinished := path.with_name(f".{name}")).result()
        unfinished.rename(path)
    return path


# Each label's file, its peer, and whether it gets all commands or only `report`.
INPUTS = {
    "torch small": (partial(real, "torch/h100-stacks-shapes"), None, True),
    "torch real": (partial(real, "torch/memory-events"), "HTA", True),
    "torch varied": (partial(made, "varied.json", profiles.varied_batches), None, True),
    "torch repeated": (partial(tiled_trace, profiles.COPIES), None, False),
    "torch gzipped": (lambda: gzipped(tiled_trace(profiles.COPIES)), None, False),
    "torch distinct": (partial(made, "distinct.json", profiles.distinct_kernels), "HTA", False),
    "xplane small": (partial(real, "xplane/tpu-4-chips"), "XProf", True),
    "xplane JAX": (partial(made, "cpu.xplane.pb", profiles.jax_cpu), "XProf", True),
    "xplane TPU": (partial(made, "tpu.xplane.pb", profiles.tpu), "XProf", False),
    "xplane GPU": (partial(made, "gpu.xplane.pb", profiles.xla_gpu), "XProf", False),
    "nsight small": (partial(real, "nsight/ten-steps"), "nsys stats", True),
    "nsight layers": (
        partial(made, "layers.sqlite", profiles.nsight, "ten-steps"),
        "nsys stats",
        True,
    ),
    "nsight operators": (
        partial(made, "operators.sqlite", profiles.nsight, "operator-ranges"),
        "nsys stats",
        False,
    ),
}
missed = []


def ratio(value, is_missed):
    missed.extend([value] if is_missed else [])
    return f"{value:5.2f}{' MISSED' if is_missed else '':7}"


def one_turn(path, labels, peer):
    with TemporaryDirectory() as folder:
        for label in labels:
            command = [
                word.replace("{in}", str(path)).replace("{out}", f"{folder}/out")
                for word in COMMANDS[label][0]
            ]
            yield label, measure(command, folder if "cache" in label else "off", characters=0)
    if peer:
        with TemporaryDirectory() as folder:  # peers leave caches in and beside their input
            yield peer, PEERS[peer](Path(shutil.copy(path, folder)))


def time_input(name, options):
    """Prints the input's rows, and returns the seconds of its `report`."""
    find, peer, gets_all = INPUTS[name]
    labels = [c for c in COMMANDS if c == "report" or (gets_all and re.search(options.commands, c))]
    peer = peer if peer and re.search(options.peers, peer) else None
    path, best = find(), {}
    for _ in range(options.turns):  # a shared machine's speed drifts, so they take turns
        for label, run in one_turn(path, labels, peer):
            run = run._replace(seconds=run.cpu_seconds) if options.cpu else run
            best[label] = min(best.get(label, run), run)
    print(f"{name}, {path.stat().st_size / 1e6:,.1f} MB")
    plain = best["report"]
    for label, run in best.items():
        time, memory = run.seconds / plain.seconds, run.largest_mb / plain.largest_mb
        _, most_time, most_memory = COMMANDS.get(label, (None, None, None))
        is_slow = time < 2 if label == peer else time > (most_time or time)
        print(
            f"  {label:26}{run.seconds:7.2f} s {ratio(time, is_slow)}"
            f"{run.largest_mb:7,.0f} MB {ratio(memory, memory > (most_memory or memory))}",
            flush=True,
        )
    return plain.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", default="", help=f"a pattern for: {', '.join(INPUTS)}")
    parser.add_argument("--commands", default="", help="a pattern for those beside `report`")
    parser.add_argument("--peers", default="XProf|nsys", help="a pattern; HTA takes minutes")
    parser.add_argument("--turns", type=int, default=2, help="the fastest counts")
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    options = parser.parse_args()
    times = {name: time_input(name, options) for name in INPUTS if re.search(options.inputs, name)}
    if {"torch distinct", "torch repeated"} <= set(times):
        slower = times["torch distinct"] / times["torch repeated"]
        print(f"Distinct kernel names against repeated ones: {ratio(slower, slower > 2)}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
