"""XLA's CPU backend has no device plane: its operators run on the host's threads."""

import numpy as np
import polars as pl

from stepscope.readers.xplane import hlo, host
from stepscope.readers.xplane.plane import by_name
from stepscope.trace.schema import DEVICE, conform


def read_operators(events: host.HostEvents) -> dict[int, pl.DataFrame]:
    """The work of each of JAX's CPU devices."""
    operators = events.operators.rename({"thread": "stream", "hlo_module": "framework_name"})
    name = pl.col("name")
    traits = by_name(
        operators["name"],
        kind=hlo.work_kind(name, pl.lit(None, pl.String), name),
        controls=hlo.is_control_flow(name),
    )
    operators = hlo.holds_others(operators.with_columns(traits))
    operators = _extend_to_completion(operators, events.completions)
    # A loop may hand its whole body to other threads.
    operators = operators.with_columns(
        holds=pl.col("holds") | pl.col("controls"),
        category=pl.lit("hlo", pl.Categorical),
        device=pl.col("device_ordinal").fill_null(0),
    )
    calls = _jit_calls(events.threads)
    return {
        index: conform(hlo.flatten(_link(operators.filter(device=index), calls)), DEVICE)
        for index in operators["device"].unique().sort()
    }


def _extend_to_completion(operators: pl.DataFrame, completions: pl.DataFrame) -> pl.DataFrame:
    """An operator that spreads over the thread pool returns at once; "end: NAME" follows later."""
    ends = completions.group_by(_p="_c", _pt="_ct").agg(done=pl.col("end").max())
    joined = operators.join(ends, on=["_p", "_pt"], how="left")
    return joined.with_columns(end=pl.max_horizontal("end", "done")).drop("done", "_p", "_pt")


def _function(name: pl.Expr) -> pl.Expr:
    """What the call "PjitFunction(<lambda>)" and its program "jit__lambda" have in common."""
    bare = name.cast(pl.String).str.replace(host.JIT_CALL, "${1}")
    return bare.str.replace(r"^(?:jit[_(])+", "").str.replace_all(r"[\W_]", "")


def _jit_calls(events: pl.DataFrame) -> pl.DataFrame:
    inner = events.filter("is_jit_call", kind="operator")
    return inner.select("start", "row", function=_function(pl.col("name"))).sort("start")


def _link(operators: pl.DataFrame, calls: pl.DataFrame) -> pl.DataFrame:
    """Adds `correlation`. No id joins a run to its call, but a function's runs keep their order."""
    key = ["framework_name", "run_id"]
    runs = operators.group_by(key).agg(pl.col("start").min()).drop_nulls().sort("start")
    runs = runs.with_columns(function=_function(pl.col("framework_name")))
    linked = [runs.clear().with_columns(row=pl.lit(None, pl.Int64))]
    for (function,), own in runs.group_by("function"):
        own_calls = calls.filter(function=function)
        latest = np.searchsorted(own_calls["start"], own["start"], side="right") - 1
        order = np.arange(own.height)
        # The latest pairing in which no run precedes its call. The first may have none in the file.
        paired = order + (latest - order).min()
        linked.append(
            own.filter(paired >= 0).with_columns(own_calls["row"].gather(paired[paired >= 0]))
        )
    launches = pl.concat(linked).select(*key, correlation=host.correlation_of(pl.col("row")))
    return operators.join(launches, on=key, how="left")
