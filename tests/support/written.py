"""Small PyTorch traces with known answers. Times are in milliseconds."""

import json

import stepscope

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*, unsigned long, ncclWork*)"
EPOCH_US = 1_700_000_000_000_000
PROCESS = 4242


class Written:
    def __init__(self, rank=None, world_size=None, clock_ms=0, process=PROCESS):
        self.events, self.clock_ms, self.process = [], clock_ms, process
        self.properties = {"schemaVersion": 1}
        if rank is not None:
            self.properties["distributedInfo"] = {"rank": rank, "world_size": world_size}

    def add(self, category, name, start, length, thread=1, process=None, args=None):
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": self.process if process is None else process,
                "tid": thread,
                "ts": EPOCH_US + round((start + self.clock_ms) * 1000),
                "dur": round(length * 1000),
                "args": args or {},
            }
        )
        return self

    def operator(self, name, start, length, thread=1, args=None):
        return self.add("cpu_op", name, start, length, thread, args=args)

    def range(self, name, start, length, thread=1, args=None):
        return self.add("user_annotation", name, start, length, thread, args=args)

    def steps(self, *bounds, first=0):
        for number, (start, end) in enumerate(zip(bounds, bounds[1:], strict=False), first):  # noqa: RUF007
            self.range(f"ProfilerStep#{number}", start, end - start)
        return self

    def call(self, name, start, length=0, thread=1):
        """Returns the call's correlation id."""
        correlation = len(self.events) + 1
        self.add("cuda_runtime", name, start, length, thread, args={"correlation": correlation})
        return correlation

    def work(self, name, start, length, correlation=None, stream=7, device=0, args=None):
        self.properties["deviceProperties"] = [{"id": 0, "name": "NVIDIA H200"}]
        category = "gpu_memcpy" if name.startswith("Memcpy") else "kernel"
        args = {"correlation": correlation, "stream": stream, **(args or {})}
        return self.add(category, name, start, length, stream, device, args)

    def kernel(self, launch, start, length, name="gemm", thread=1, **options):
        """Work whose launch call returns at `launch`, the moment that it is made."""
        api = "cudaMemcpyAsync" if name.startswith("Memcpy") else "cudaLaunchKernel"
        return self.work(name, start, length, self.call(api, launch, 0, thread), **options)

    def document(self):
        return {**self.properties, "traceEvents": self.events}

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self.document(), indent=1))
        return path

    def load(self, folder, **options):
        return stepscope.load(self.save(folder / "trace.json"), **options)


def training(steps=4, first=0, **identity):
    """100 ms a step: 30 of input, 10 of host, 50 of compute, 10 of host."""
    trace = Written(**identity).steps(*range(0, 100 * steps + 1, 100), first=first)
    for at in range(0, 100 * steps, 100):
        trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at, 30)
        trace.operator("aten::mm", at + 35, 10)
    for at in range(0, 100 * steps, 100):  # Kineto writes the device's side last
        trace.kernel(at + 40, at + 40, 50)
    return trace


def synchronous_job(folder, delays, cause="input", clocks=None, metadata=None):
    """`delays[step][rank]` is spent on `cause`, before 50 ms of compute and a 10 ms all-reduce."""
    size = len(delays[0])
    for rank in range(size):
        trace, at = Written(rank, size, (clocks or {}).get(rank, 0), process=PROCESS + rank), 0
        for number, row in enumerate(delays):
            delay, end = row[rank], at + max(row) + 60
            launch = at if cause == "compute" else at + delay
            name = {"input": "data_load", "gc": "stepscope.gc", "host": "logging"}.get(cause)
            if name and delay:
                trace.range(name, at, delay)
            trace.kernel(launch, launch, at + delay + 50 - launch)
            arrival = at + delay + 50
            trace.kernel(launch + 1, arrival, end - arrival, ALL_REDUCE, stream=20, args=metadata)
            trace.call("cudaDeviceSynchronize", launch + 2, end - launch - 2)
            trace.range(f"ProfilerStep#{number}", at, end - at)
            at = end
        trace.save(folder / f"rank{rank}.json")
    return folder


def write_meter_log(folder, steps, rank=0, world_size=1, host="node", device=None):
    """One rank's log. `steps` and `device` are the fields of those lines."""
    start = {"stepscope_meter": 1, "rank": rank, "world_size": world_size, "replicas": 1}
    lines = {"start": {**start, "host": host}, "device": device, "steps": steps}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"meter_rank_{rank}.jsonl").open("w") as file:
        for kind, fields in lines.items():
            if fields:
                print(json.dumps({"kind": kind, **fields, "attempt": f"a{rank}"}), file=file)
    return folder


def step_times(report, rank=0):
    return [step["time_ms"] for step in report["ranks"][rank]["steps"]]


def kinds(entries):
    return [entry["kind"] for entry in entries]


def finding(report, kind):
    (found,) = (each for each in report["findings"] if each["kind"] == kind)
    return found


def figures(report):
    """A report without what depends on the file's name and state."""
    ranks = [{**rank, "source": None, "sources": None} for rank in report["ranks"]]
    return {**report, "ranks": ranks, "warnings": None}
