"""Short profiled runs of the Llama recipe on two gloo ranks."""

import os
import subprocess
import sys


def run_recipe(out, cause=None, rank="all", ms=0, window="14:22"):
    """Leaves meter logs and traces in `out`. A folder that is there already is reused."""
    if not out.exists():
        fault = (
            [f"--fault={cause}", f"--fault-rank={rank}", f"--fault-ms={ms:.0f}"] if cause else []
        )
        launcher = ["run", f"--out={out}", "--nproc=2", f"--steps={window}", "--no-report", "--"]
        recipe = ["-m", "stepscope.recipes.llama", "--device=cpu", "--steps=23", *fault]
        done = subprocess.run(
            [sys.executable, "-m", "stepscope", *launcher, *recipe],
            env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr[-2000:])
    return out


def traces_of(out):
    return sorted(out.glob("*.pt.trace.json.gz"))
