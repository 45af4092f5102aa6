"""Huawei Ascend: torch_npu's trace_view.json, whose device events have no category."""

from collections import Counter

import polars as pl

from stepscope.readers.kineto.groups import NPU_FLOWS, UNCATEGORISED

DEVICE_NAME = "Ascend NPU"
_COMPUTE = r"AI_?(VECTOR_?)?CORE|AI_?CPU|AI[CV]$|DSA"
_COPY = r"MEMCPY|MEMSET|DMA"
_NO_WORK = r"WAIT|RECORD|VALUE|PROFILING|MODEL_|COMMUNICATION"  # these order the streams
_COLLECTIVE = r"^hcom_([A-Za-z]+)_+\d"  # with no number, it is the host's call
_COLLECTIVE_TASK = r"^AivKernel$|AicpuKernel$"  # its time is also the collective's


def adopt(groups: dict[str, pl.DataFrame], unread: Counter[str]) -> bool:
    """Moves an NPU's work and its launches into the usual groups. False if there is no NPU."""
    events, flows = groups.pop(UNCATEGORISED, None), groups.pop(NPU_FLOWS, None)
    if events is None:
        return False
    if not events["task"].count():
        unread[""] += len(events)
        return False
    name, task = pl.col("name").cast(pl.String), pl.col("task").cast(pl.String).str.to_uppercase()
    events = events.with_columns(collective=name.str.extract(_COLLECTIVE))
    repeated = name.str.contains(_COLLECTIVE_TASK) & pl.col("collective").is_not_null().any()
    events = _with_launches(events, flows).with_columns(
        role=pl.when(pl.col("collective").is_not_null())
        .then(pl.lit("kernel"))
        .when(repeated | task.str.contains(_NO_WORK))
        .then(pl.lit("no work"))
        .when(task.str.contains(_COMPUTE))
        .then(pl.lit("kernel"))
        .when(task.str.contains(_COPY))
        .then(pl.lit("memcpy")),
        # Collectives are drawn as a process of their own, with streams numbered apart.
        thread=pl.col("thread") + pl.when(task.is_null()).then(1 << 16).otherwise(0),
        process=pl.lit(0, pl.Int64),
    )
    unread[""] += events["role"].null_count()
    work = (
        events.filter(pl.col("role").is_in(["kernel", "memcpy"]))
        .filter(pl.col("collective").is_null() | pl.struct("name", "start").is_first_distinct())
        .with_columns(
            name=pl.coalesce(pl.format("hcom_{}", "collective"), name).cast(pl.Categorical)
        )
    )
    groups.update({role: work.filter(role=role) for role in ("kernel", "memcpy")})
    if flows is not None:
        starts = flows.filter(phase="s").unique("flow", maintain_order=True)
        launches = starts.join(work.select("flow", "correlation").unique("flow"), on="flow")
        groups["api"] = launches.with_columns(
            name=pl.lit("LaunchKernel", pl.Categorical), end="start"
        )
    return True


def _with_launches(events: pl.DataFrame, flows: pl.DataFrame | None) -> pl.DataFrame:
    """A flow leads from the start of an operator to that of its work."""
    if flows is None:
        return events
    place = ["process", "thread", "start"]
    ends = flows.filter(phase="f").unique(place, maintain_order=True)
    ends = ends.select(*place, "flow", correlation=pl.col("flow").cast(pl.String).rank("dense"))
    return events.join(ends, on=place, how="left", maintain_order="left")
