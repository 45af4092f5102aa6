"""Finds steps in a capture that has no markers, from the repeating sequence of its kernels."""

import re

import numpy as np
import polars as pl

from stepscope.trace.columns import in_categories, ints, named, of_kind
from stepscope.trace.intervals import NEVER, Ints
from stepscope.trace.links import launch_times
from stepscope.trace.schema import Trace
from stepscope.trace.vocabulary import BACKWARD_NODE, DEVICE_SYNCHRONIZE

# A model's layers repeat too. A step is longer than a layer, or holds what no layer does.
_LONGER_THAN_A_LAYER = 100  # kernels
_ONCE_A_STEP = re.compile(
    r"multi_tensor_apply|(^|[^h])adam|loss|Criterion|cross_entropy", re.IGNORECASE
)
_DRAINING = re.compile(rf"{DEVICE_SYNCHRONIZE.pattern}|block_until_ready")
_SLACK = 0.05  # by which the steps' numbers of kernels may differ
_REGULAR_SHARE = 0.75  # of the steps
_WARM_UP_SHARE = 0.2  # of the kernels
_MOST_TRIES = 40


def repeating_steps(trace: Trace) -> tuple[pl.DataFrame, bool] | None:
    """Finds each repeat's `start` and `end`, and says whether those are times of launches."""
    device = trace.device
    if device.is_empty():
        return _repeating_operators(trace.host)
    launched, returned = (launch_times(trace, column, -NEVER) for column in ("start", "end"))
    rows = np.flatnonzero(of_kind(device, "compute"))
    on_host = 2 * np.count_nonzero(launched[rows] > -NEVER) > len(rows)
    if on_host:
        rows = rows[launched[rows] > -NEVER]
        rows = rows[np.argsort(launched[rows], kind="stable")]
    else:
        launched, returned = ints(device, "start"), ints(device, "end")
    names = device["name"].to_physical().to_numpy()[rows].astype(np.int64)
    telling = (named(device, _ONCE_A_STEP) | in_categories(device, "graph"))[rows]
    waits = ints(trace.host, "start")[named(trace.host, _DRAINING) & on_host]
    bounds = _bounds(
        names, np.flatnonzero(telling), np.searchsorted(launched[rows], np.sort(waits))
    )
    if bounds is None:
        return None
    starts = launched[rows][bounds[:-1]]
    ends = launched[rows][bounds[1:-1]]
    if bounds[-1] < len(rows):
        ends = np.r_[ends, launched[rows][bounds[-1]]]
    else:  # no repeat follows the last, so only the others can show what lies between two
        ends = returned[rows][bounds[1:] - 1]
    if (np.diff(starts) <= 0).any():  # they are layers within one launch of a graph
        return None
    return pl.DataFrame({"start": starts, "end": ends}), bool(on_host)


def _repeating_operators(host: pl.DataFrame) -> tuple[pl.DataFrame, bool] | None:
    """With no device, a step is a repeat of the outermost operators that has a backward pass."""
    rows = host.select("name", "start").filter(
        of_kind(host, "operator") & (ints(host, "parent") < 0)
    )
    rows = rows.sort("start")
    telling = np.flatnonzero(named(rows, BACKWARD_NODE))
    names = rows["name"].to_physical().to_numpy().astype(np.int64)
    bounds = _bounds(names, telling, telling[:0]) if len(telling) else None
    if bounds is None or len(starts := ints(rows, "start")[bounds[bounds < len(rows)]]) < 3:
        return None
    return pl.DataFrame({"start": starts[:-1], "end": starts[1:]}), True


def _bounds(names: Ints, telling: Ints, drains: Ints) -> Ints | None:
    """The places in `names` at which repeats begin, and where the last one ends.

    `drains` are the places before which the host waited for the whole device.
    """
    for anchors in _anchors(names):
        lengths = np.diff(anchors)
        length = int(np.median(lengths))
        if np.array_equal(names[length:], names[:-length]) and len(names) >= 2 * length:
            anchors = np.arange(0, len(names) + 1, length)
        elif not _tile(names, anchors, length):
            continue
        has_telling = np.diff(np.searchsorted(telling, anchors)).astype(bool)
        if length > 1 and has_telling.mean() >= _REGULAR_SHARE:
            return anchors
        # What follows a model's last layer is new; what follows a step is the next one.
        goes_on = np.isin(names[anchors[-1] :], names[anchors[0] : anchors[-1]]).all()
        is_timed = length > 1 and np.isin(anchors[1:-1], drains).all() and len(anchors) > 3
        return anchors if goes_on and (length >= _LONGER_THAN_A_LAYER or is_timed) else None
    return None


def _tile(names: Ints, anchors: Ints, length: int) -> bool:
    regular = np.abs(np.diff(anchors) - length) <= _SLACK * length
    return bool(
        len(anchors) >= 3
        and regular.mean() >= _REGULAR_SHARE
        and anchors[0] <= 2 * length + _WARM_UP_SHARE * len(names)
        and len(names) - anchors[-1] <= (1 + _SLACK) * length
    )


def _anchors(names: Ints) -> list[Ints]:
    """The places of things that may come once a step, the rarest first.

    Such a thing is a kernel or, since all kernels may also run in each layer, a kernel at a
    certain distance from its last run.
    """
    order = np.argsort(names, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(names[order])) + 1)
    found = sorted((group for group in groups if len(group) > 1), key=_rarity)[:_MOST_TRIES]
    for group in found[:]:
        gaps = np.diff(group)
        values, counts = np.unique(gaps, return_counts=True)
        if len(values) > 1 and counts.max() > 1:
            found.append(group[1:][gaps == values[counts > 1][counts[counts > 1].argmin()]])
    return sorted(found, key=_rarity)


def _rarity(places: Ints) -> tuple[int, int]:
    return len(places), int(places[0])
