"""`stepscope report` beside XProf's overview page, on XPlane files of a million events.

The TPU and GPU files are synthetic, in the layout of real ones. The CPU file is recorded with JAX.
Exits with 1 if stepscope is slower or takes 1 GB.
"""

import subprocess
import sys
import time

from side_by_side import ROOT, compare, measure, parse_options
from support import xplane_files

XPROF = "xprof==2.24.4"
OVERVIEW = """
import sys
from xprof.convert.raw_to_tool_data import xspace_to_tool_data
data, _ = xspace_to_tool_data([sys.argv[1]], "overview_page", {})
assert data, "no overview"
"""
DEVICES, OPERATORS = 4, 2500
STEP_US = OPERATORS * 10 + 1000
CATEGORIES = ["convolution fusion", "loop fusion"] * 4 + ["copy-done", "all-reduce"]


def make_tpu(folder, events):
    steps = -(-events // (DEVICES * OPERATORS))
    planes = [xplane_files.tpu(index) for index in range(DEVICES)]
    shape = "bf16[8,2048,4096]{2,1,0:T(8,128)(2,1)}"
    for plane in planes:
        for step in range(steps):
            begins = step * STEP_US
            plane.event("Steps", str(step), begins, STEP_US - 1000, group_id=step)
            plane.event("XLA Modules", "jit_step(7)", begins, STEP_US - 1000, run_id=step)
            for index in range(OPERATORS):
                category = CATEGORIES[index % len(CATEGORIES)]
                opcode = category.split()[-1]
                shared = {
                    "hlo_category": category,
                    "program_id": 7,
                    "symbol_id": index + 1,
                    "flops": 10**9,
                    "bytes_accessed": 10**6,
                    "tf_op": f"jit(step)/layer_{index // 50}/dot_general:",
                }
                start = begins + index * 10
                plane.event(
                    "XLA Ops",
                    f"%{opcode}.{index} = {shape} {opcode}({shape} %input.{index})",
                    start,
                    9.999,
                    shared,
                    f"{opcode}.{index}",
                    device_offset_ps=start * 10**6,
                    device_duration_ps=9_999_000,
                )
    path = xplane_files.write(folder / "tpu.xplane.pb", *planes, xplane_files.Plane("/host:CPU"))
    return path, steps * DEVICES * (OPERATORS + 2), STEP_US / 1000


def make_gpu(folder, events):
    steps = -(-events // (2 * DEVICES * OPERATORS))
    host = xplane_files.Plane("/host:CPU")
    gpus = [xplane_files.Plane(f"/device:GPU:{index}") for index in range(DEVICES)]
    details = xplane_files.Ref("regs:32 static_shared:0 grid:128,1,1 block:256,1,1 occ_pct:50")
    correlation = 0
    for step in range(steps):
        host.event("python", "train", step * STEP_US, STEP_US - 500, _r=1, step_num=step)
        for device, gpu in enumerate(gpus):
            for index in range(OPERATORS):
                correlation += 1
                name, start = f"fusion_{index}", step * STEP_US + index * 10 + 1
                thread = f"py_xla_execute/{device}"
                host.event(thread, name, start, 3, correlation_id=correlation, device_id=device)
                gpu.event(
                    "Stream #13(Compute)",
                    name,
                    start + 5,
                    8,
                    correlation_id=correlation,
                    kernel_details=details,
                    hlo_op=xplane_files.Ref(f"fusion.{index}"),
                    hlo_module=xplane_files.Ref("jit_step"),
                    program_id=7,
                )
    path = xplane_files.write(folder / "gpu.xplane.pb", host, *gpus)
    return path, 2 * correlation + steps, STEP_US / 1000


def make_cpu(folder, events):
    import jax

    @jax.jit
    def train_step(weights):
        return jax.lax.fori_loop(0, 500, lambda _, w: jax.numpy.tanh(w @ w), weights)

    weights = train_step(jax.numpy.ones((16, 16))).block_until_ready()

    def record(steps, into):
        starts = []
        with jax.profiler.trace(into):
            for step in range(steps):
                starts.append(time.perf_counter())
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    train_step(weights).block_until_ready()
                time.sleep(0.005)
        (path,) = into.rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        count = sum(1 for plane in planes for line in plane.lines for _ in line.events)
        return path, count, (starts[-1] - starts[0]) / (steps - 1) * 1000

    per_step = record(10, folder / "trial")[1] / 10
    return record(int(1.02 * events / per_step) + 2, folder / "full")


def install_xprof():
    folder = ROOT / ".tools" / "xprof"
    python = folder / "bin" / "python"
    if not (folder / "bin" / "xprof").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", XPROF], check=True)
    return python


def main():
    options = parse_options(__doc__)
    python = install_xprof()
    met = [
        compare(label, make, "XProf", lambda path: measure([python, "-c", OVERVIEW, path]), options)
        for label, make in (("TPU", make_tpu), ("GPU", make_gpu), ("JAX on CPU", make_cpu))
    ]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
