"""Joins a trace's tables. Each link is a column of row numbers in `host`, -1 for none.

host.parent    the event that encloses this one on its thread
host.forward   of a backward node: the forward operator that made it
device.launch  the api call that launched this work
"""

import re
from dataclasses import replace
from typing import cast

import numpy as np
import polars as pl

from stepscope.trace import vocabulary
from stepscope.trace.beside import side_by_side
from stepscope.trace.columns import (
    follow,
    ints,
    named,
    of_kind,
    once_a_table,
    reordered,
    rewrite,
)
from stepscope.trace.intervals import Intervals, Ints, Mask
from stepscope.trace.nesting import find_parents, innermost_of, nesting_order, outermost
from stepscope.trace.schema import WORK_KIND, Trace

_PROFILER_START = re.compile(r"profiler\.py\(\d+\): _?start_trace$")
_CUSTOM_NODE, _TORCH_OPERATOR = re.compile(r"CppNode<"), re.compile(r"^aten::")
_MOST_NESTED = 64  # operators within one
_LINE = re.compile(r"(?<=\.py)\(\d+\)(?=: )")


def link(trace: Trace, communication: re.Pattern[str] | None = None) -> Trace:
    """Sorts `host` by thread and time and `device` by time, and adds the links.

    It takes the columns out of the given `host` and `device`, so that neither is held twice.
    """
    host = reordered(trace.host, _nesting_order(trace.host))
    parents, linked = side_by_side(
        len(host),
        lambda: find_parents(*(ints(host, column) for column in ("thread", "start", "end"))),
        lambda: (_forward_rows(host), _launched(host, trace.device)),
    )
    forward, device = linked
    forward = _with_wrappers(host, parents, _with_custom_makers(host, forward))
    host = host.with_columns(parent=parents, forward=forward)
    host = _without_stale_lines(host, parents)
    device = device.with_columns(kind=_work_kinds(host, device, communication))
    return replace(trace, host=host, device=device)


def launch_times(trace: Trace, column: str, missing: int) -> Ints:
    """The `start` or `end` of each piece of device work's launch call."""
    return follow(ints(trace.host, column), ints(trace.device, "launch"), missing)


@once_a_table
def busy_time(device: pl.DataFrame) -> Intervals:
    return Intervals.of_rows(device)


def launching_operators(trace: Trace) -> Ints:
    """The innermost operator around each piece of device work's launch."""
    return _launching_operators(trace.host, trace.device)


@once_a_table
def called_operators(host: pl.DataFrame) -> Ints:
    """Returns each row's outermost operator. The autograd engine's wrappers are none."""
    operators = of_kind(host, "operator") & ~named(host, vocabulary.BACKWARD_NODE)
    return outermost(cast(Ints, ints(host, "parent").astype(np.int32)), operators)  # kept small


def blocking_calls(trace: Trace) -> Mask:
    """The api calls that return only once the device has caught up."""
    blocking = named(trace.host, vocabulary.SYNCHRONIZE) | named(
        trace.host, vocabulary.BLOCKING_COPY
    )
    # An "async" copy still blocks if it goes through pageable memory.
    pageable = ints(trace.device, "launch")[named(trace.device, vocabulary.PAGEABLE_COPY)]
    blocking[pageable[pageable >= 0]] = True
    return blocking & of_kind(trace.host, "api")


def _launched(host: pl.DataFrame, device: pl.DataFrame) -> pl.DataFrame:
    device = reordered(device, np.lexsort((ints(device, "end"), ints(device, "start"))))
    return device.with_columns(launch=_launch_rows(host, device))


def _nesting_order(host: pl.DataFrame) -> Ints:
    threads, starts, ends = (ints(host, column) for column in ("thread", "start", "end"))
    # Of events with equal times, a frame encloses a range, that an operator, and that a call.
    depths, kinds = np.array([2, 1, 0, 3]), host["kind"].to_physical().to_numpy()
    return nesting_order(
        threads, starts, lambda rows: depths[kinds[rows]] - 4 * (ends[rows] - starts[rows])
    )


def _without_stale_lines(host: pl.DataFrame, parents: Ints) -> pl.DataFrame:
    """A frame that was running when the profiler started keeps the line at which that happened."""
    frames = of_kind(host, "python")
    rows = np.flatnonzero(frames & named(host, _PROFILER_START)) if frames.any() else parents[:0]
    running: set[str] = set()
    while len(rows := np.unique(parents[rows])) and len(rows := rows[rows >= 0]):
        running.update(filter(vocabulary.USER_FRAME.search, host["name"][rows].drop_nulls()))
    if not running:
        return host
    names = rewrite(host["name"], lambda name: _LINE.sub("", name) if name in running else name)
    return host.with_columns(names)


def _forward_rows(host: pl.DataFrame) -> Ints:
    numbered = (
        host.select("thread", "start", "sequence", "backward", "forward_thread")
        .with_row_index("row")
        .filter(pl.col("sequence") >= 0)
        .with_columns(pl.col("backward").fill_null(False), pl.col("forward_thread").fill_null(0))
        .sort("start", "row")
    )
    makers = numbered.filter(~pl.col("backward")).select("sequence", "thread", "start", maker="row")
    nodes = numbered.filter("backward").select("row", "sequence", "start", "forward_thread")
    forward = cast(Ints, np.full(len(host), -1, np.int32))  # few rows have one, so keep it small
    if makers.is_empty() or nodes.is_empty():
        return forward
    # Each thread counts for itself. Torch's id of a thread stands for the one that fits it best.
    votes = nodes.join(makers.select("sequence", "thread").unique(), on="sequence")
    threads = votes.group_by("forward_thread").agg(pl.col("thread").mode().min())
    nodes = nodes.join(threads, on="forward_thread", maintain_order="left")
    for keys in (["sequence"], ["sequence", "thread"]):
        # Operators that make no node repeat the number, so the last one made this node.
        found = nodes.join_asof(makers, on="start", by=keys, check_sortedness=False)
        found = found.drop_nulls("maker")
        forward[found["row"].to_numpy()] = found["maker"].to_numpy()
        if len(found) == len(nodes) and makers["thread"].n_unique() == 1:
            break
    return forward


def _with_custom_makers(host: pl.DataFrame, forward: Ints) -> Ints:
    """A C++ function's operator has no number, so the last one that has it is a stranger.

    The maker is the first operator to begin after that one, if it is not torch's own.
    """
    nodes = np.flatnonzero(forward >= 0)
    nodes = nodes[named(host.select("name")[nodes], _CUSTOM_NODE)] if len(nodes) else nodes
    if not len(nodes):
        return forward
    nodes = nodes[named(host.select("name")[forward[nodes]], _TORCH_OPERATOR)]
    operators = np.flatnonzero(of_kind(host, "operator"))
    is_custom, ends = ~named(host, _TORCH_OPERATOR), ints(host, "end")
    starts, threads = ints(host, "start"), ints(host, "thread")
    for node, stranger in zip(nodes, forward[nodes], strict=True):
        later = operators[np.searchsorted(operators, stranger) :][:_MOST_NESTED]
        later = later[(starts[later] >= ends[stranger]) & (threads[later] == threads[stranger])]
        forward[node] = later[0] if len(later) and is_custom[later[0]] else -1
    return forward


def _with_wrappers(host: pl.DataFrame, parents: Ints, forward: Ints) -> Ints:
    """The engine's wrapper loses its number when a hook records anything."""
    linked = np.flatnonzero(forward >= 0)
    unnumbered = np.append(named(host, vocabulary.BACKWARD_NODE) & (forward < 0), False)
    linked = linked[unnumbered[parents[linked]]]
    forward[parents[linked]] = forward[linked]
    return forward


def _launch_rows(host: pl.DataFrame, device: pl.DataFrame) -> Ints:
    is_call = (host["correlation"] >= 0).fill_null(False) & pl.Series(of_kind(host, "api"))
    calls, ids = is_call.arg_true().to_numpy(), host["correlation"].filter(is_call).to_numpy()
    order, wanted = np.argsort(ids, kind="stable"), ints(device, "correlation")
    found = np.append(order, -1)[np.searchsorted(ids, wanted, sorter=order)]
    return follow(calls.astype(np.int64), np.where(follow(ids, found) == wanted, found, -1))


def _launching_operators(host: pl.DataFrame, device: pl.DataFrame) -> Ints:
    return innermost_of(ints(device, "launch"), ints(host, "parent"), of_kind(host, "operator"))


def _work_kinds(
    host: pl.DataFrame, device: pl.DataFrame, extra: re.Pattern[str] | None
) -> pl.Series:
    kernels = (device["category"] == "kernel").fill_null(True).to_numpy()
    known = vocabulary.communicates(device["name"]) > 0
    if len(device) and (backends := named(host, vocabulary.BACKEND_OPERATOR)).any():
        by_backend = np.append(backends, False)[_launching_operators(host, device)]
        known |= by_backend & ~named(device, vocabulary.TORCH_KERNEL)
    known &= kernels
    if extra:
        known |= named(device, extra)
    is_collective = pl.lit(pl.Series(known)) & (pl.col("kind") == "compute")
    kind = pl.when(is_collective).then(pl.lit("communication", WORK_KIND)).otherwise("kind")
    return device.select(kind).to_series()
