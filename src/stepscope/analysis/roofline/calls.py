"""Finds the calls whose cost is known, so that no FLOP is counted twice."""

from dataclasses import replace

import numpy as np
import polars as pl

from stepscope.analysis.roofline.costs import FORMULAS, OLD_GRADIENT, Cost, result_shapes
from stepscope.analysis.roofline.inputs import Inputs
from stepscope.trace.columns import follow, ints, named, of_kind, per_name
from stepscope.trace.intervals import Ints
from stepscope.trace.nesting import innermost, outermost, sum_into

_SIGNATURE = ["name", "shapes", "dtypes", "arguments", "gradients"]


def find_calls(host: pl.DataFrame) -> tuple[Ints, list[tuple[Inputs, Cost | None]]]:
    """For each host row that is such a call, an index into the list of costs; else -1."""
    signatures = np.full(len(host), -1)
    listed = of_kind(host, "operator") & per_name(host["name"], FORMULAS.__contains__, bool)
    rows = np.flatnonzero(listed & host["shapes"].is_not_null().to_numpy())
    if not len(rows):
        return signatures, []
    parents = ints(host, "parent")
    above = follow(innermost(parents, listed), parents)
    gradients = above[named(host, OLD_GRADIENT)]
    calls = host.select(_SIGNATURE[:-1])[rows].with_columns(
        gradients=sum_into(gradients, np.ones_like(gradients), len(host))[rows]
    )
    distinct = calls.unique(maintain_order=True)
    numbered = calls.join(
        distinct.with_row_index(), on=_SIGNATURE, nulls_equal=True, maintain_order="left"
    )
    signatures[rows] = numbered["index"].to_numpy()
    costs = _costs(distinct)
    known = np.array([cost is not None for _, cost in costs] + [False])[signatures]
    # Under autocast or DTensor an operator calls itself, and the inner call is the real one.
    names = host["name"].to_physical().to_numpy().astype(np.int64)
    known[above[rows][follow(names, above[rows]) == names[rows]]] = False
    # Otherwise the inner ones are how it is done, as a CPU's convolution is by matmuls.
    return np.where(outermost(parents, known) == np.arange(len(host)), signatures, -1), costs


def _costs(distinct: pl.DataFrame) -> list[tuple[Inputs, Cost | None]]:
    calls = [(name, Inputs.parse(*recorded)) for name, *recorded in distinct.iter_rows()]
    results = result_shapes(calls)
    costs = []
    for name, inputs in calls:
        result = results.get((inputs.shape(0), inputs.shape(1)), ()) if results else ()
        costs.append((inputs, FORMULAS[name](replace(inputs, result=result))))
    return costs
