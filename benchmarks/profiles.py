"""Writes the large profiles that `reading` times. Each function takes the path to write."""

import itertools
import re
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import side_by_side  # noqa: F401 (it puts the tests' writers on the path)
from inputs import SHARED, tiled_trace
from support import xplane_files

EVENTS = 1_000_000  # of XPlane and Nsight files
COPIES = 12  # of five real steps
DEVICES, OPERATORS = 4, 2500
STEP_US = OPERATORS * 10 + 1000
CATEGORIES = ["convolution fusion", "loop fusion"] * 4 + ["copy-done", "all-reduce"]


def varied_batches(path):
    """Records a transformer with shapes and stacks. No two batches have the same shape."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 24)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.profiler.schedule(wait=0, warmup=2, active=20, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=True, with_stack=True) as profiler:
        for step in range(22):
            model(torch.randn(2 + step % 3, 7 + 5 * step, 32)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    profiler.export_chrome_trace(str(path))


def distinct_kernels(path):
    """The repeated trace, in which each kernel's function gets letters of its own."""
    words = map(bytes, itertools.product(b"bcfhjkqvwxyz", repeat=5))
    name = rb'"cat": "kernel", "name": "[^"]*?\w(?=["<(])'
    text = tiled_trace(COPIES).read_bytes()
    path.write_bytes(re.sub(name, lambda found: found[0] + b"_" + next(words), text))


def nsight(case, path):
    """A real export over and over. Each copy has kernel names, steps and shapes of its own."""
    shutil.copyfile(SHARED / "traces/nsight" / case / "report.sqlite", path)
    with closing(sqlite3.connect(path)) as database, database:
        database.create_function("renumbered", 2, _renumbered)
        listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        sizes = {
            table: database.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] or 0
            for (table,) in listed.fetchall()
            if re.match("CUPTI_ACTIVITY|NVTX_EVENTS", table)
        }
        calls = "SELECT max(end) - min(start) FROM CUPTI_ACTIVITY_KIND_RUNTIME"
        (span,) = database.execute(calls).fetchone()
        for copy in range(1, EVENTS // sum(sizes.values()) + 1):
            shifts = dict.fromkeys(["start", "end"], copy * span)
            shifts |= dict.fromkeys(["correlationId", "demangledName", "shortName"], copy * 10**6)
            changed = {column: f"{column} + {shift}" for column, shift in shifts.items()}
            changed["text"] = f"renumbered(text, {copy})"
            strings = f"id + {copy * 10**6}, replace(value, '<', '<{copy}, ')"
            database.execute(
                f"INSERT INTO StringIds SELECT {strings} FROM StringIds WHERE id < 1e6"
            )
            for table, size in sizes.items():
                columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
                values = ", ".join(changed.get(column, column) for column in columns)
                database.execute(f"INSERT INTO {table} SELECT {values} FROM {table} LIMIT {size}")


def _renumbered(text, copy):
    shifts = {"step_": 10, "seq = ": 10**6, "op_id = ": 10**6, "[[": 1}
    numbers = r"(step_|seq = |op_id = |\[\[)(\d+)"
    return text and re.sub(numbers, lambda n: f"{n[1]}{int(n[2]) + copy * shifts[n[1]]}", text)


def tpu(path):
    steps = -(-EVENTS // (DEVICES * OPERATORS))
    planes = [xplane_files.tpu(index) for index in range(DEVICES)]
    for plane in planes:
        for step in range(steps):
            begins = step * STEP_US
            plane.event("Steps", str(step), begins, STEP_US - 1000, group_id=step)
            plane.event("XLA Modules", "jit_step(7)", begins, STEP_US - 1000, run_id=step)
            for index in range(OPERATORS):
                category = CATEGORIES[index % len(CATEGORIES)]
                opcode, shape = category.split()[-1], f"bf16[8,{index + 1},4096]{{2,1,0:T(8,128)}}"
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
    xplane_files.write(path, *planes, xplane_files.Plane("/host:CPU"))


def xla_gpu(path):
    steps = -(-EVENTS // (2 * DEVICES * OPERATORS))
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
    xplane_files.write(path, host, *gpus)


def jax_cpu(path):
    """Records a chain of 300 layers, no two of which have the same shape."""
    import jax

    @jax.jit
    def train_step(weights):
        rows = weights[0]
        for layer in weights[1:]:
            rows = jax.numpy.tanh(rows @ layer)
        return rows

    weights = [jax.numpy.ones((size, size + 1)) for size in range(2, 303)]
    train_step(weights).block_until_ready()
    with TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for step in range(EVENTS // 1500):
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    train_step(weights).block_until_ready()
                time.sleep(0.005)
        shutil.move(next(Path(folder).rglob("*.xplane.pb")), path)
