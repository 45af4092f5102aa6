"""The host's planes: threads, step annotations, launches and the allocator's events."""

import re
from collections.abc import Sequence

import polars as pl
from msgspec import Struct

from stepscope.readers.protos import decode
from stepscope.readers.xplane.plane import Plane, Stats, by_name
from stepscope.trace.columns import ints, named, reordered
from stepscope.trace.nesting import nesting_order
from stepscope.trace.schema import HOST_KIND, MARKS, conform

# A producer (_p, of type _pt) hands work to a consumer (_c, _ct) on another thread or a device.
CONSUMER: Stats = {"_c": pl.Int64, "_ct": pl.Int64}
_MEMORY_STATS: Stats = {
    **dict.fromkeys(["index_on_host", "addr", "allocation_bytes"], pl.Int64),
    **dict.fromkeys(["bytes_allocated", "bytes_reserved", "bytes_available"], pl.Int64),
    "allocator_name": pl.Categorical,
}
_CPU_STATS: Stats = {
    **dict.fromkeys(["run_id", "device_ordinal"], pl.Int64),
    **dict.fromkeys(["hlo_op", "hlo_module"], pl.Categorical),
}
_THREAD_STATS: Stats = {
    **CONSUMER,
    **dict.fromkeys(["_p", "_pt", "step_num", "correlation_id"], pl.Int64),
}
JIT_CALL = r"^PjitFunction\((.*)\)$"
_API = r"^(?:cu|cuda|hip)[A-Z]|^Mem(?:cpy|set)"
# The format does not tell the user's annotations from the runtime's own, so these patterns do.
_RUNTIME_THREAD = ("tf_", "pjrt", "tfrt", "py_xla", "EventFD", "futex", "Host Threads")
_RUNTIME_NAME = (
    r"::|^(?:Pjit|PjRt|PJRT_|Tfrt|Xla|Executor|Eager|TFE_|ParseArguments|Handle input|Wait for "
    r"|Allocate[A-Z]|MapDmaBuffer|DoEnqueue|Enqueue[A-Z]|FunctionRun|DevicePut|shard_arg"
    r"|ReadSyncFlag|(?:Acquire|Release) semaphore|RecordUsage|cpp_pjit|\w*Sync\w*Tensors"
    r"|TensorCollectionBarrier|ExtractIR|RunPostOrder|SetTensorData|CompleteCallbacks)"
)
_TPU_CALL = re.compile(r"(?i)tpu.*::Execute$")
_MOST_HANDOVERS = 8
_THREAD_POOL = 15  # the type of the links that every task of a thread pool leaves


class HostEvents(Struct, frozen=True):
    threads: pl.DataFrame  # what the threads did, with its `kind`; `row` identifies an event
    operators: pl.DataFrame  # those of XLA's CPU backend
    completions: pl.DataFrame  # when each of those ended
    allocations: pl.DataFrame


def read_host(planes: Sequence[Plane]) -> HostEvents:
    stats = {**_THREAD_STATS, **_MEMORY_STATS, **_CPU_STATS}
    pieces = [piece for plane in planes for piece in plane.pieces(stats, _sort_out)]
    threads, operators, completions, allocations = map(pl.concat, zip(*pieces, strict=True))
    lines = [line for plane in planes for line in plane.lines]
    runtime_threads = [line.id for line in lines if decode(line.name).startswith(_RUNTIME_THREAD)]
    ids, starts, ends = (ints(threads, column) for column in ("thread", "start", "end"))
    order = nesting_order(ids, starts, lambda rows: -ends[rows])
    threads = (
        reordered(_with_kinds(threads, runtime_threads), order)
        .with_columns(row=pl.int_range(pl.len()))
        .pipe(_mark_runtime_events)
        .pipe(_mark_jit_calls)
    )
    return HostEvents(threads, operators, completions, _describe_allocations(allocations))


def _sort_out(events: pl.DataFrame) -> tuple[pl.DataFrame, ...]:
    """Each use gets only its own rows and columns, which keeps large files small in memory."""
    events = events.rename({"line": "thread"})
    has_id = pl.col("correlation_id").is_not_null()
    is_operator = pl.col("name").eq_missing(pl.col("hlo_op")) & ~has_id
    is_completion = pl.col("name").cat.starts_with("end: ") & pl.col("_c").is_not_null()
    hands_over = (pl.col("_pt") != _THREAD_POOL).fill_null(False)
    matters = (
        (pl.col("end") > pl.col("start")) | has_id | pl.col("step_num").is_not_null() | hands_over
    )
    span = ["name", "thread", "start", "end"]
    return (
        events.filter(matters, ~is_operator, ~is_completion).select(
            *span, "display_name", *_THREAD_STATS
        ),
        events.filter(is_operator).select(*span, "_p", "_pt", *_CPU_STATS),
        events.filter(is_completion).select("end", *CONSUMER),
        events.drop_nulls("bytes_allocated").select(*span, *_MEMORY_STATS),
    )


def _with_kinds(events: pl.DataFrame, runtime_threads: list[int]) -> pl.DataFrame:
    name = pl.col("name")
    traits = by_name(
        events["name"],
        # A Python frame, "$train.py:12 step", is spelled as PyTorch's profiler does.
        plain=name.str.replace(r"^\$(\S+):(\d+) ", "${1}(${2}): ").str.strip_prefix("$"),
        is_frame=name.str.starts_with("$"),
        is_api=name.str.contains(_API),
        is_runtime=name.str.contains(_RUNTIME_NAME),
        is_jit_call=name.str.contains(JIT_CALL),
    )
    has_id = pl.col("correlation_id").is_not_null()
    is_runtime = (
        pl.col("is_runtime")
        | pl.col("thread").is_in(runtime_threads)
        | (pl.col("display_name") != "").fill_null(False)  # TensorFlow's operators have one
    )
    kind = (
        pl.when(has_id)
        .then(_kind("api"))
        .when("is_frame")
        .then(_kind("python"))
        .when(is_runtime & pl.col("step_num").is_null())
        .then(_kind("operator"))
        .otherwise(_kind("range"))
    )
    # On NVIDIA GPUs a launch is named after its kernel.
    launch = pl.lit("LaunchKernel", pl.Categorical)
    return events.with_columns(traits).with_columns(
        kind=kind,
        name=pl.when(has_id & ~pl.col("is_api")).then(launch).otherwise("plain"),
        correlation=pl.when(pl.col("correlation_id").is_first_distinct()).then("correlation_id"),
    )


def _mark_runtime_events(events: pl.DataFrame) -> pl.DataFrame:
    """Whatever lies inside the runtime's own events is its own too, such as compiler passes."""
    runtime_until = pl.when(kind="operator").then("end").otherwise(-1).cum_max().over("thread")
    inside = (pl.col("kind") == "range") & (pl.col("end") <= runtime_until)
    return events.with_columns(
        kind=pl.when(inside, pl.col("step_num").is_null()).then(_kind("operator")).otherwise("kind")
    )


def _mark_jit_calls(events: pl.DataFrame) -> pl.DataFrame:
    """JAX records each call of a jitted function twice. The outer one serves as a range."""
    calls = events.filter("is_jit_call")
    is_inner = pl.col("end") <= pl.col("end").cum_max().shift(1).over("thread", "name")
    outer = calls.filter(~is_inner.fill_null(False))["row"]
    is_outer = pl.col("row").is_in(outer.implode())
    return events.with_columns(kind=pl.when(is_outer).then(_kind("range")).otherwise("kind"))


def annotations(events: pl.DataFrame) -> pl.DataFrame:
    steps = events.drop_nulls("step_num").sort("start")
    return conform(steps.with_columns(kind=pl.lit("annotation"), step="step_num"), MARKS)


def find_launches(events: pl.DataFrame, runs: pl.DataFrame) -> pl.Series:
    """For each run of a program on a TPU, the row of the host call that started it, or null.

    The runtime hands a call from thread to thread before it reaches the device. This follows the
    hand-overs back, so that the run belongs to the step that asked for it.
    """
    link = ["_ct", "_c"]
    producers = (
        events.drop_nulls("_p")
        .sort("start")
        .unique(["_pt", "_p"], keep="first")
        .select("row", "thread", "start", "end", _ct="_pt", _c="_p")
    )
    consumers = (
        events.filter(pl.col("end") > pl.col("start"))
        .select("thread", "start", *link, until="end")
        .join(producers.select(*link, earlier="row", since="start"), on=link)
        .filter(pl.col("since") < pl.col("start"))
        .sort("start")
    )
    handovers = (
        producers.sort("start")
        .join_asof(consumers, on="start", by="thread", check_sortedness=False)
        .filter(pl.col("end") <= pl.col("until"))
    )
    rows = runs.join(producers, on=link, how="left", maintain_order="left")["row"]
    for _ in range(_MOST_HANDOVERS):
        rows = rows.replace(handovers["row"], handovers["earlier"])
    return rows


def calls_a_tpu(events: pl.DataFrame) -> bool:
    return bool(named(events, _TPU_CALL).any())


def lost_launches(events: pl.DataFrame, runs: pl.DataFrame) -> pl.Series:
    """The correlations of calls like those that started `runs`, but with no run of their own."""
    calls = events.select("name", "start", correlation=correlation_of(pl.col("row")))
    has_run = pl.col("correlation").is_in(runs["correlation"].implode())
    usual = calls.filter(has_run)["name"].mode().head(1)
    alike = calls.filter(pl.col("name").is_in(usual.implode()))
    # A call whose hand-overs could not be followed has a run, but under another name.
    others = calls.filter(has_run, ~pl.col("name").is_in(usual.implode()))["start"]
    order = alike.sort("start").with_row_index("place")
    explained = order["start"].search_sorted(others, side="right").cast(pl.Int64) - 1
    return order.filter(~has_run, ~pl.col("place").is_in(explained.implode()))["correlation"]


def correlation_of(row: pl.Expr) -> pl.Expr:
    """For a launch that has no id in the file. Those that the file has take 32 bits."""
    return row + (1 << 40)


def spans(events: pl.DataFrame, launched: pl.Series) -> pl.DataFrame:
    """The events that take time, as api calls where `launched` has their correlation."""
    own = correlation_of(pl.col("row"))
    is_launch = own.is_in(launched.implode())
    return events.with_columns(
        kind=pl.when(is_launch).then(_kind("api")).otherwise("kind"),
        correlation=pl.when(is_launch).then(own).otherwise("correlation"),
    ).filter((pl.col("end") > pl.col("start")) | (pl.col("kind") == "api"))


def _describe_allocations(events: pl.DataFrame) -> pl.DataFrame:
    """The allocator's events on devices, with `device` (its index) and `capacity`."""
    rows = events.sort("start")
    gpu = pl.col("allocator_name").cast(pl.String).str.extract(r"^GPU_([0-9]{1,6})_bfc$")
    size = pl.col("allocation_bytes")
    # A TPU holds `bytes_reserved` for its program's temporaries, beside what is allocated.
    held = pl.col("bytes_allocated") + pl.col("bytes_reserved").fill_null(0)
    on_tpu = pl.col("index_on_host").is_not_null()
    return rows.select(
        "thread",
        device=pl.coalesce("index_on_host", gpu.cast(pl.Int64)),
        time="start",
        on_device=True,
        address="addr",
        bytes=pl.when(name="MemoryDeallocation").then(-size).otherwise(size),
        allocated="bytes_allocated",
        reserved=pl.when(on_tpu).then(held),
        capacity=pl.when(on_tpu).then(held + pl.col("bytes_available")),
    ).drop_nulls("device")


def _kind(name: str) -> pl.Expr:
    return pl.lit(name, HOST_KIND)
