"""`stepscope report --json` on many ranks, locally and on a Dask cluster of two workers.

The traces are synthetic: 3 steps of 32 layers, with tensor parallelism over 8 ranks and FSDP over
the rest, which makes 672 collectives a rank. One rank is slow, and the report must name it.
"""

import argparse
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
from inputs import KEPT
from isal import igzip
from side_by_side import measure, peak_memory

TENSOR, LAYERS, STEPS, SLOW_RANK = 8, 32, 3, 21
FORWARD = ["allgather", "allreduce", "allreduce"]
BACKWARD = ["allgather", "allreduce", "allreduce", "reduce_scatter"]
NODE = "autograd::engine::evaluate_function: MmBackward0"
KERNELS = {"allgather": "AllGather", "allreduce": "AllReduce", "reduce_scatter": "ReduceScatter"}


def groups_of(rank, count):
    first = rank - rank % TENSOR
    tensor = f"tp{rank // TENSOR}", "mesh_tp", list(range(first, first + TENSOR))
    return tensor, (f"dp{rank % TENSOR}", "mesh_dp", list(range(rank % TENSOR, count, TENSOR)))


def trace(rank, count):
    """A matmul of 500 µs, or 700 on the slow rank, comes before each collective.

    The host runs ahead and then waits. Were it always busy, a quicker GPU would gain nothing.
    """
    events, now, (tensor, data) = [], 0, groups_of(rank, count)

    def add(category, name, start, length, **args):
        place = {"pid": 0, "tid": 7} if category == "kernel" else {"pid": 100 + rank, "tid": 1}
        span = {"ts": 1e6 + start, "dur": length, "args": args}
        events.append({"ph": "X", "cat": category, "name": name, **place, **span})

    def launch(kernel, issued, start, length, **args):
        add("cuda_runtime", "cudaLaunchKernel", issued, 5, correlation=(number := len(events)))
        add("kernel", kernel, start, length, correlation=number, stream=7, **args)

    work, kinds = 700 if rank == SLOW_RANK else 500, FORWARD * LAYERS + BACKWARD * LAYERS
    for step in range(STEPS):
        add("user_annotation", f"ProfilerStep#{step}", now, 900 * len(kinds))
        forward, issuing = 30 * LAYERS * len(FORWARD), 30 * len(kinds)
        add("cpu_op", NODE, now + forward, issuing - forward)
        add("cuda_runtime", "cudaDeviceSynchronize", now + issuing, 900 * len(kinds) - issuing)
        for kind, issued in zip(kinds, range(now, now + issuing, 30), strict=True):
            name, _, ranks = tensor if kind == "allreduce" else data
            launch("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", issued + 1, now + 10, work)
            sizes = {"In msg nelems": 1 << 22, "Out msg nelems": 1 << 22, "dtype": "BFloat16"}
            group = {"Process Group Name": name, "Group size": len(ranks), "Collective name": kind}
            kernel = f"ncclDevKernel_{KERNELS[kind]}_RING_LL"
            launch(kernel, issued + 20, now + 10 + work, 890 - work, **sizes, **group)
            now += 900
    listed = [{"pg_name": n, "pg_desc": d, "ranks": ranks} for n, d, ranks in (tensor, data)]
    info = {"backend": "nccl", "rank": rank, "world_size": count, "pg_config": listed}
    return {"schemaVersion": 1, "distributedInfo": info, "traceEvents": events}


def traces(count):
    folder = KEPT / f"ranks-{count}"
    if not folder.exists():
        (partial := KEPT / f".ranks-{count}").mkdir(parents=True, exist_ok=True)
        for rank in range(count):
            text = json.dumps(trace(rank, count)).encode()
            (partial / f"rank-{rank}.json.gz").write_bytes(igzip.compress(text))
        partial.rename(folder)
    return folder


def report(count, *flags):
    run = measure([sys.executable, "-m", "stepscope", "report", traces(count), "--json", *flags])
    document = json.loads(run.output)
    named = [found["ranks"] for found in document["findings"] if found["kind"] == "straggler"]
    if len(document["ranks"]) != count or named != [[SLOW_RANK]]:
        sys.exit(f"{len(document['ranks'])} ranks, and the stragglers {named}")
    return run


def on_dask(count):
    from distributed import LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, ThreadPoolExecutor(1) as watcher:
        workers = [psutil.Process(worker.pid) for worker in cluster.workers.values()]
        memory = watcher.submit(peak_memory, workers, ended := threading.Event())
        try:
            run = report(count, "--scheduler", cluster.scheduler_address)
        finally:
            ended.set()
        return f"{run}, and {memory.result():,.0f} MB in the workers"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[128, 1024, 4096])
    parser.add_argument("--no-dask", action="store_true")
    options = parser.parse_args()
    for count in options.counts:
        print(f"{count:,} ranks: {report(count)}", flush=True)
        if not options.no_dask:
            print(f"{count:,} ranks on Dask: {on_dask(count)}", flush=True)
