"""The half of `make gpu-check` that needs a GPU. It loads nothing of stepscope's reading side.

It leaves a folder of a few megabytes for judge.py. A part that fails is noted, and the rest go on.
It needs only torch, msgspec, NumPy, isal, psutil and wrapt, and src/ on the PYTHONPATH.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import traceback
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import torch
from job import Job

import stepscope

TUNED = ("precision", "attention", "optimizer")
# Each fix, the fixes that the job has before it, and its batch. A small one shows the optimizer.
RERUNS = {
    "precision": (("attention", "optimizer"), 8),
    "attention": (("precision", "optimizer"), 8),
    "optimizer": (("precision", "attention"), 1),
    "fusion": (TUNED, 8),
}
WINDOW = range(10, 13)


def cuda_ms(step, steps, meter=None):
    """A mean step by a pair of events of our own, with the device idle at both ends."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(steps):
        with meter.step() if meter else nullcontext():
            step()
    torch.cuda.synchronize()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / steps


def rules(_):
    script = Path(__file__).with_name("rules.py")
    return json.loads(subprocess.check_output([sys.executable, script], timeout=120))


def clocks(options):
    """The meter's step beside CUDA's, whatever sets the pace."""
    job, small, side = Job(TUNED, options.layers), Job(TUNED, 1, 1, 64), torch.cuda.Stream()
    matrix, graph = torch.ones(4096, 4096, device="cuda"), torch.cuda.CUDAGraph()

    def multiply():
        for _ in range(4):
            matrix @ matrix

    def on_side_stream():
        with torch.cuda.stream(side):
            multiply()

    on_side_stream()
    with torch.cuda.graph(graph, stream=side):
        multiply()
    loops = {
        "device": job.step,
        "host": small.step,
        "stream": on_side_stream,
        "graph": graph.replay,
    }
    found = {}
    for name, step in loops.items():
        cuda_ms(step, 3)
        meter = stepscope.Meter(log=False, flops=False, warmup=0)
        cuda_ms(step, 2, meter)  # its own start
        with meter.paused():
            before = meter.summary()
        whole_ms = cuda_ms(step, options.steps, meter)
        after = meter.summary()
        meter.close()
        total = [each["step_time_ms"] * each["timed_steps"] for each in (before, after)]
        found[name] = {"cuda_ms": whole_ms, "meter_ms": (total[1] - total[0]) / options.steps}
    return found


def cost_of_metering(options):
    """Blocks of steps with and without a meter, in turns."""
    job, ratios = Job(TUNED, options.layers), []
    meter = stepscope.Meter(options.out / "metered", log=False)
    cuda_ms(job.step, 40, meter)  # past the steps in which it counts FLOPs most often
    for _ in range(9):
        with meter.paused():
            plain_ms = cuda_ms(job.step, options.steps)
        ratios.append(cuda_ms(job.step, options.steps, meter) / plain_ms)
    meter.close()
    return {"step_ms": plain_ms, "ratio": median(ratios)}


def cost_of_a_capture(options):
    """On a job that its launches bind. No other capture may come before it."""
    job = Job(TUNED, options.layers, 1, 64)
    cuda_ms(job.step, 10)
    before_ms, start = cuda_ms(job.step, options.steps), time.perf_counter()
    meter = stepscope.Meter(options.out / "captured", log=False, profile_steps=WINDOW)
    cuda_ms(job.step, WINDOW.stop + 1, meter)
    stall_s = time.perf_counter() - start - before_ms / 1000 * (WINDOW.stop + 1)
    attached_ms = cuda_ms(job.step, options.steps, meter)
    meter.summary()
    cuda_ms(job.step, 20, meter)  # in which the meter may tear CUPTI down
    meter.close()
    after_ms = cuda_ms(job.step, options.steps)
    return {
        "before_ms": before_ms,
        "attached_ms": attached_ms,
        "after_ms": after_ms,
        "stall_s": stall_s,
    }


def rerun(options, fix):
    fixes, batch = RERUNS[fix]
    job = Job(fixes, options.layers, batch)
    meter = stepscope.Meter(options.out / fix, log=False, profile_steps=WINDOW)
    cuda_ms(job.step, WINDOW.stop + options.steps, meter)
    meter.close()
    before_ms = cuda_ms(job.step, options.steps)
    job = Job((*fixes, fix), options.layers, batch)
    cuda_ms(job.step, 5)
    return {"before_ms": before_ms, "after_ms": cuda_ms(job.step, options.steps)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--steps", type=int, default=25, help="for each measurement")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if options.out.exists():
        parser.error(f"{options.out} exists")
    options.out.mkdir(parents=True)
    results = {
        "device": torch.cuda.get_device_name(),
        "is_virtual": "STEPSCOPE_GPU_NAME" in os.environ,
        "versions": {"torch": torch.__version__, "stepscope": stepscope.__version__},
        "failed": {},
    }
    parts = {part.__name__: part for part in (rules, cost_of_a_capture, clocks, cost_of_metering)}
    parts |= {fix: lambda options, fix=fix: rerun(options, fix) for fix in RERUNS}
    start = time.perf_counter()
    for name, part in parts.items():
        print(f"{time.perf_counter() - start:4.0f} s  {name}", flush=True)
        try:
            results[name] = part(options)
        except Exception:  # noqa: BLE001 (a GPU is too rare to stop at the first fault)
            results["failed"][name] = traceback.format_exc()
        results["seconds"] = time.perf_counter() - start
        (options.out / "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
