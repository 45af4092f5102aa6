"""A capture's calls of operators whose cost is known, timed and added up by shape."""

import re

import numpy as np
import polars as pl

from stepscope.analysis.rank.costs import (
    ITEM_BYTES,
    MEMORY_FAMILIES,
    OLD_GRADIENT,
    Cost,
    Inputs,
    arithmetic,
    costs_of,
    formula_of,
)
from stepscope.common import peaks
from stepscope.trace import vocabulary
from stepscope.trace.columns import Row, follow, ints, named, of_kind, per_name
from stepscope.trace.intervals import Intervals, Ints, Mask
from stepscope.trace.kernels.classes import KERNEL_DTYPES, kernel_dtypes
from stepscope.trace.nesting import find_parents, innermost, outermost, sum_into
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import Schema, conform

KEYS: Schema = {
    "name": pl.String(),
    "family": pl.String(),  # as in `Cost`, or an XLA operator's category
    "shapes": pl.String(),
    "dtype": pl.String(),
    "is_plain_fp32": pl.Boolean(),  # its kernels are known to use no tensor cores
    "unaligned": pl.Int64(),  # the largest size that tensor cores would want padded
    "smallest": pl.Int64(),  # of those sizes
    "call_flops": pl.Float64(),  # parts convolutions that differ only in their strides
}
AMOUNTS: Schema = {  # sums over the whole capture
    "count": pl.Int64(),
    "flops": pl.Float64(),
    "bytes": pl.Float64(),
    "ns": pl.Int64(),
    "shared_ns": pl.Int64(),  # beside other work on the device
    "step_flops": pl.Float64(),  # these two: of the calls in counted steps
    "step_ns": pl.Int64(),
}
_CAPTURE: Schema = {
    "device": pl.String(),
    "stated_peak": pl.Float64(),
    "bandwidth": pl.Float64(),
    "has_markers": pl.Boolean(),
    "steps": pl.Int64(),
    "compute_ns": pl.Int64(),  # all compute of the counted steps
}
PART: Schema = {**KEYS, **AMOUNTS, **_CAPTURE}
OTHER_SHAPES = "(other shapes)"
_NO_CALLS = pl.DataFrame(schema=PART)
_MOST_ROWS = 500
_ALIGNMENT_BYTES = 16
_SIGNATURE = ["name", "shapes", "dtypes", "arguments", "gradients"]
_TIMES = (
    pl.sum("ns", "shared_ns"),
    pl.len().alias("count"),
    pl.col("ns").filter("in_steps").sum().alias("step_ns"),
)
# An odd size does no harm on an axis that is not contiguous, and then these are chosen.
_ALIGNED_KERNEL = re.compile(r"align(8|16)|ldg8|nvjet|sm(9|1\d)\d_xmma")
_Costs = list[tuple[Inputs, Cost | None]]


def roofline_parts(trace: RankTrace) -> pl.DataFrame:
    if trace.device["flops"].count():
        rows = _xla_operators(trace)
    elif trace.host["shapes"].count() and len((found := find_calls(trace.host))[0]):
        rows = _torch_operators(trace, *found)
    else:
        return _NO_CALLS
    identity = trace.identity
    figures = {
        "device": identity.device,
        "stated_peak": identity.peak_flops,
        "bandwidth": identity.peak_bytes_per_s or peaks.peak_bytes_per_s(identity.device),
        "has_markers": trace.steps.marker is not None,
        "steps": len(trace.steps.counted),
        "compute_ns": _compute_ns(trace),
    }
    return _bounded(add_up(conform(rows, {**KEYS, **AMOUNTS}), list(KEYS))).with_columns(
        pl.lit(figures[name], dtype).alias(name) for name, dtype in _CAPTURE.items()
    )


def add_up(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Sums the amounts, largest time first. A sum with an unknown term is unknown."""
    sums = (pl.when(~pl.col(name).has_nulls()).then(pl.col(name).sum()) for name in AMOUNTS)
    # Sorted, so that floats are added in one order.
    totals = rows.sort(list(AMOUNTS)).group_by(keys).agg(sums)
    return totals.sort("ns", "flops", *keys, descending=[True, True] + [False] * len(keys))


def _bounded(rows: pl.DataFrame) -> pl.DataFrame:
    """Inputs of varying length make a shape a step, so the lightest are pooled."""
    if len(rows) <= _MOST_ROWS:
        return rows
    is_torch = pl.col("shapes").is_not_null()
    rest = rows.slice(_MOST_ROWS).with_columns(
        name=pl.when(is_torch).then("name").otherwise("family"), shapes=pl.lit(OTHER_SHAPES)
    )
    pooled = add_up(rest, ["name", "family", "shapes", "dtype", "is_plain_fp32"])
    return pl.concat([rows.head(_MOST_ROWS), pooled], how="diagonal")


def _compute_ns(trace: RankTrace) -> int | None:
    if len(trace.device):
        return int(_compute_times(trace.device)[trace.counted_work].sum())
    parts = trace.breakdown.parts
    return None if parts is None else (parts["compute"] & trace.steps.on_device).total


def _compute_times(device: pl.DataFrame) -> Ints:
    return (ints(device, "end") - ints(device, "start")) * of_kind(device, "compute")


def _shared_time(device: pl.DataFrame) -> Ints:
    """How long each piece of work, in order of start, runs beside another."""
    starts, ends = ints(device, "start"), ints(device, "end")
    crowded = Intervals.of(starts[1:], np.minimum(ends[1:], np.maximum.accumulate(ends)[:-1]))
    return crowded.time_within(starts, ends)


def _xla_operators(trace: RankTrace) -> pl.DataFrame:
    device, flops = trace.device, pl.col("flops").cast(pl.Float64)
    work = device.select("name", "flops", "bytes", family="category").with_columns(
        ns=_compute_times(device), in_steps=trace.counted_work, shared_ns=_shared_time(device)
    )
    work = work.filter(pl.col("ns") > 0, (flops > 0) | ((flops == 0) & (pl.col("bytes") > 0)))
    return work.group_by("name", "family").agg(
        *_TIMES,
        flops=flops.sum(),
        bytes=pl.col("bytes").cast(pl.Float64).sum().replace(0, None),
        step_flops=flops.filter("in_steps").sum(),
    )


def _torch_operators(trace: RankTrace, rows: Ints, signatures: Ints, costs: _Costs) -> pl.DataFrame:
    starts, ends, threads = (ints(trace.host, name)[rows] for name in ("start", "end", "thread"))
    calls = trace.host.select("name")[rows].with_columns(signature=signatures)
    in_steps = trace.steps.on_host.holds(starts)
    if len(trace.device):
        calls = calls.with_columns(**_kernels_by_call(trace, rows), in_steps=in_steps)
        calls = calls.filter(pl.col("ns") > 0)
    else:  # the training thread stands in for the device, so other threads are no part of a step
        in_steps &= threads == trace.steps.thread
        calls = calls.with_columns(
            ns=ends - starts, shared_ns=0, kernel_dtype=0, is_aligned=False, in_steps=in_steps
        )
    groups = calls.group_by("name", "signature", "kernel_dtype", "is_aligned")
    totals = groups.agg(*_TIMES, step_count=pl.sum("in_steps"))
    if trace.device_lost:
        totals = totals.with_columns(ns=None, step_ns=None)
    described = [_described(row, *costs[row["signature"]]) for row in totals.iter_rows(named=True)]
    return pl.DataFrame(described, schema={**KEYS, **AMOUNTS})


def _kernels_by_call(trace: RankTrace, rows: Ints) -> dict[str, Ints | Mask]:
    """Returns columns that describe the kernels of the calls in these host rows."""
    host, device = trace.host, trace.device
    call_of_row = np.full(len(host), -1)
    call_of_row[rows] = np.arange(len(rows))
    near = np.flatnonzero((call_of_row >= 0) | of_kind(host, "api"))
    numbers = call_of_row[near]
    call_of_row[near] = follow(numbers, innermost(parents_among(host, near), numbers >= 0))
    owners, times = follow(call_of_row, ints(device, "launch")), _compute_times(device)
    is_owned = (owners >= 0) & (times > 0)
    owners, times, work = owners[is_owned], times[is_owned], device.select("name").filter(is_owned)
    # A call with a kernel that ran after the capture ended would look too fast, so it gets no time.
    inside = host.select("name", "correlation")[near]
    answered = inside["correlation"].is_in(device["correlation"].implode()).fill_null(True)
    unanswered = near[named(inside, vocabulary.KERNEL_LAUNCH) & ~answered.to_numpy()]
    is_whole = ~np.isin(np.arange(len(rows)), call_of_row[unanswered])
    dtypes = np.zeros(len(rows), np.int64)
    np.maximum.at(dtypes, owners, kernel_dtypes(work["name"]).astype(np.int64))
    return {
        "ns": sum_into(owners, times, len(rows)) * is_whole,
        "shared_ns": sum_into(owners, _shared_time(device)[is_owned], len(rows)),
        "kernel_dtype": dtypes,
        "is_aligned": sum_into(owners, times * named(work, _ALIGNED_KERNEL), len(rows)) > 0,
    }


def _described(row: Row, inputs: Inputs, cost: Cost | None) -> Row:
    assert cost
    of_kernels = None if cost.family in MEMORY_FAMILIES else KERNEL_DTYPES[row["kernel_dtype"]]
    dtype = arithmetic(inputs.dtype(cost.operand), of_kernels)
    item_bytes = ITEM_BYTES.get(dtype or "")
    unaligned = [s for s in cost.sizes if item_bytes and s * item_bytes % _ALIGNMENT_BYTES]
    moved = cost.elements * item_bytes if item_bytes else None
    moved = cost.bytes if cost.family in MEMORY_FAMILIES else moved
    return row | {
        "family": cost.family,
        "shapes": " ".join("×".join(map(str, shape)) for shape in cost.shapes),
        "dtype": dtype,
        "is_plain_fp32": dtype == of_kernels == "fp32",
        "unaligned": None if row["is_aligned"] else max(unaligned, default=None),
        "smallest": min(cost.sizes, default=None),
        "call_flops": float(cost.flops),
        "flops": float(cost.flops * row["count"]),
        "bytes": float(moved * row["count"]) if moved else None,
        "step_flops": float(cost.flops * row["step_count"]),
    }


def find_calls(host: pl.DataFrame) -> tuple[Ints, Ints, _Costs]:
    """The calls' rows in `host`, each one's index into the costs, and the costs."""
    listed = per_name(host["name"], lambda n: bool(formula_of(n) or OLD_GRADIENT.search(n)), bool)
    rows = np.flatnonzero(
        listed & of_kind(host, "operator") & host["shapes"].is_not_null().to_numpy()
    )
    if not len(rows):
        return rows, rows, []
    calls, parents = host.select(_SIGNATURE[:-1])[rows], parents_among(host, rows)
    gradients = sum_into(parents, named(calls, OLD_GRADIENT).astype(np.int64), len(rows))
    calls = calls.with_columns(gradients=gradients)
    distinct = calls.unique(maintain_order=True)
    numbered = calls.join(
        distinct.with_row_index(), on=_SIGNATURE, nulls_equal=True, maintain_order="left"
    )
    signatures, costs = ints(numbered, "index"), costs_of(distinct.iter_rows())
    known = np.array([cost is not None for _, cost in costs])[signatures]
    # Under autocast or DTensor an operator calls itself, and the inner call is the real one.
    names = calls["name"].to_physical().to_numpy().astype(np.int64)
    known[parents[follow(names, parents) == names]] = False
    # Otherwise the inner ones are how it is done, as a CPU's convolution is by matmuls.
    counted = outermost(parents, known) == np.arange(len(rows))
    return rows[counted], signatures[counted], costs


def parents_among(host: pl.DataFrame, rows: Ints) -> Ints:
    """How these rows alone nest, which is far quicker than a walk through every stack frame."""
    return find_parents(*(ints(host, column)[rows] for column in ("thread", "start", "end")))
