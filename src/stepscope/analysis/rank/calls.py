"""A capture's calls of operators whose cost is known, timed and added up by shape."""

from dataclasses import replace

import numpy as np
import polars as pl

from stepscope.analysis.rank.costs import (
    ALIGNED_KERNEL,
    ITEM_BYTES,
    MEMORY_FAMILIES,
    OLD_GRADIENT,
    Cost,
    Inputs,
    arithmetic,
    formula_of,
    result_shapes,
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


def roofline_parts(trace: RankTrace) -> pl.DataFrame:
    has_shapes = trace.host["shapes"].null_count() < len(trace.host)
    compute_ns: int | None
    if trace.device["flops"].null_count() < len(trace.device):
        rows, compute_ns = _xla_operators(trace)
    elif has_shapes and len((found := find_calls(trace.host))[0]):
        rows, compute_ns = _torch_operators(trace, *found)
    else:
        return _NO_CALLS
    identity = trace.identity
    figures = {
        "device": identity.device,
        "stated_peak": identity.peak_flops,
        "bandwidth": identity.peak_bytes_per_s or peaks.peak_bytes_per_s(identity.device),
        "has_markers": trace.steps.marker is not None,
        "steps": len(trace.steps.counted),
        "compute_ns": compute_ns,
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


def _compute_work(trace: RankTrace) -> tuple[Ints, Mask]:
    """Returns each piece of device work's compute time, and whether a counted step has it."""
    device = trace.device
    starts = ints(device, "start")
    return (ints(device, "end") - starts) * of_kind(device, "compute"), trace.counted_work


def _shared_time(device: pl.DataFrame) -> Ints:
    """How long each piece of work, in order of start, runs beside another."""
    starts, ends = ints(device, "start"), ints(device, "end")
    crowded = Intervals.of(starts[1:], np.minimum(ends[1:], np.maximum.accumulate(ends)[:-1]))
    return crowded.time_within(starts, ends)


def _xla_operators(trace: RankTrace) -> tuple[pl.DataFrame, int]:
    times, in_steps = _compute_work(trace)
    work = trace.device.select("name", "flops", "bytes", family="category").with_columns(
        ns=times, in_steps=in_steps, shared_ns=_shared_time(trace.device)
    )
    flops = pl.col("flops").cast(pl.Float64)
    rows = (
        work.filter(pl.col("ns") > 0, (flops > 0) | ((flops == 0) & (pl.col("bytes") > 0)))
        .group_by("name", "family")
        .agg(
            pl.col("ns", "shared_ns").sum(),
            count=pl.len(),
            flops=flops.sum(),
            bytes=pl.col("bytes").cast(pl.Float64).sum().replace(0, None),
            step_flops=flops.filter("in_steps").sum(),
            step_ns=pl.col("ns").filter("in_steps").sum(),
        )
    )
    return rows, int(times[in_steps].sum())


def _torch_operators(
    trace: RankTrace,
    rows: Ints,
    signatures: Ints,
    costs: list[tuple[Inputs, Cost | None]],
) -> tuple[pl.DataFrame, int | None]:
    calls = trace.host.select("name", "start", "end", "thread")[rows].with_columns(
        signature=signatures, in_steps=trace.steps.on_host.holds(ints(trace.host, "start")[rows])
    )
    compute_ns: int | None
    if len(trace.device):
        calls, compute_ns = _timed_on_device(trace, calls, rows)
    else:
        calls, compute_ns = _timed_on_host(trace, calls)
    totals = calls.group_by("name", "signature", "kernel_dtype", "is_aligned").agg(
        pl.col("ns", "shared_ns").sum(),
        count=pl.len(),
        step_count=pl.col("in_steps").sum(),
        step_ns=pl.col("ns").filter("in_steps").sum(),
    )
    if trace.device_lost:
        totals = totals.with_columns(ns=None, step_ns=None)
    described = [_described(row, *costs[row["signature"]]) for row in totals.iter_rows(named=True)]
    return pl.DataFrame(described, schema={**KEYS, **AMOUNTS}), compute_ns


def _timed_on_device(trace: RankTrace, calls: pl.DataFrame, rows: Ints) -> tuple[pl.DataFrame, int]:
    host, device = trace.host, trace.device
    call_of_row = np.full(len(host), -1)
    call_of_row[rows] = np.arange(len(rows))
    near = np.flatnonzero((call_of_row >= 0) | of_kind(host, "api"))
    numbers = call_of_row[near]
    call_of_row[near] = follow(numbers, innermost(parents_among(host, near), numbers >= 0))
    owners = follow(call_of_row, ints(device, "launch"))
    times, in_steps = _compute_work(trace)
    work = device.select("name").with_columns(owner=owners, ns=times, shared=_shared_time(device))
    work = work.filter((owners >= 0) & (times > 0))
    # A call with a kernel that ran after the capture ended would look too fast.
    inside = host.select("name", "correlation")[near]
    answered = inside["correlation"].is_in(device["correlation"].implode()).fill_null(True)
    unanswered = near[named(inside, vocabulary.KERNEL_LAUNCH) & ~answered.to_numpy()]
    is_whole = ~np.isin(np.arange(len(rows)), call_of_row[unanswered])
    calls = calls.hstack(_kernels_by_call(work, len(rows)))
    return calls.filter(pl.Series(is_whole), pl.col("ns") > 0), int(times[in_steps].sum())


def _kernels_by_call(work: pl.DataFrame, call_count: int) -> pl.DataFrame:
    owners, times = ints(work, "owner"), ints(work, "ns")
    dtypes = np.zeros(call_count, np.int64)
    np.maximum.at(dtypes, owners, kernel_dtypes(work["name"]).astype(np.int64))
    return pl.DataFrame(
        {
            "ns": sum_into(owners, times, call_count),
            "shared_ns": sum_into(owners, ints(work, "shared"), call_count),
            "kernel_dtype": dtypes,
            "is_aligned": sum_into(owners, times * named(work, ALIGNED_KERNEL), call_count) > 0,
        }
    )


def _timed_on_host(trace: RankTrace, calls: pl.DataFrame) -> tuple[pl.DataFrame, int | None]:
    calls = calls.with_columns(
        ns=pl.col("end") - pl.col("start"),
        shared_ns=0,
        kernel_dtype=0,
        is_aligned=False,
    )
    parts = trace.breakdown.parts
    if parts is None:
        return calls, None
    # The training thread stands in for the device, so other threads are no part of a step.
    in_steps = pl.col("in_steps") & (pl.col("thread") == trace.steps.thread)
    return calls.with_columns(in_steps=in_steps), (parts["compute"] & trace.steps.on_device).total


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


def find_calls(host: pl.DataFrame) -> tuple[Ints, Ints, list[tuple[Inputs, Cost | None]]]:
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
    signatures, costs = ints(numbered, "index"), _costs(distinct)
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


def _costs(distinct: pl.DataFrame) -> list[tuple[Inputs, Cost | None]]:
    calls = [(name, Inputs.parse(*recorded)) for name, *recorded in distinct.iter_rows()]
    results = result_shapes(calls)
    costs = []
    for name, inputs in calls:
        result = results.get((inputs.shape(0), inputs.shape(1)), ()) if results else ()
        formula = formula_of(name)
        costs.append((inputs, formula(replace(inputs, result=result)) if formula else None))
    return costs
