"""Host time that is spent once: on CUDA's start, the profiler, first compiles and autotuning."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import polars as pl

from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask, disjoint
from stepscope.trace.kernels.classes import multiplies
from stepscope.trace.links import busy_time, called_operators, launch_times
from stepscope.trace.schema import Trace

COMPILING = re.compile(
    r" \(dynamo_timed\)$|^(dynamo|entire_frame_compile|entire_backward_compile|inductor_compile)$"
    r"|^(backend_compile(_and_load)?|PJRT_Client_Compile|XlaCompile\w*|\w+Compiler::Compile)$"
)
_PROFILER = re.compile(r"profiler[/\\]profiler\.py\(\d+\): (start|stop|step|__enter__|__exit__)$")
_STARTING = re.compile(r"^(cu|hip)Init|CtxRetain|CtxCreate|^ncclCommInit")
_LOADING = re.compile(
    rf"{_STARTING.pattern}|^(cu|hip)(Library|Module)Load|ProfilerStart|^ncclComm(Destroy|Finalize)"
)
_WAITING = re.compile(r"Synchronize|Memcpy")
_NOTABLE_NS = 1_000_000
_SLOW_FIRST_CALL_NS = 20_000_000
_MORE_KERNELS, _CANDIDATES = 1.3, 5
_FIRST_COMPILES = 2  # steps: torch.compile makes a shape dynamic once it has seen a second size


@dataclass(frozen=True)
class Startup:
    by_cause: dict[str, Intervals] = field(default_factory=dict)  # disjoint

    @property
    def time(self) -> Intervals:
        return Intervals.union(list(self.by_cause.values()))


def find_startup(trace: Trace, opens: Ints, closes: Ints) -> Startup:
    """`opens` and `closes` are the steps' times on the host."""
    host = trace.host
    rows = np.flatnonzero(ints(host, "end") - ints(host, "start") >= _NOTABLE_NS)
    long = host.select("name", "kind", "start", "end")[rows]
    compiling = Intervals.of_rows(long, named(long, COMPILING))
    found = {
        "compiling": compiling & Intervals.of([-NEVER], [_settled(compiling, opens, closes)]),
        "initialising": _initialising(trace, rows, long, len(opens) > 1),
        "autotuning": _autotuning(trace, opens, closes),
    }
    if (profiling := Intervals.of_rows(long, named(long, _PROFILER))).total:
        # It stops only once the device has caught up, which is no cost of its own.
        found["in the profiler"] = profiling - busy_time(trace.device)
    parts = zip(found, disjoint(*found.values()), strict=True)
    return Startup({cause: time for cause, time in parts if time.total})


def _settled(compiling: Intervals, opens: Ints, closes: Ints) -> int:
    """Until when compiling is for the first time."""
    if len(opens) < 2:
        return NEVER
    leading = int(np.argmin(np.r_[compiling.time_within(opens, closes) > 0, False]))
    return int(opens[leading if leading <= _FIRST_COMPILES and leading < len(opens) else 1])


def _autotuning(trace: Trace, opens: Ints, closes: Ints) -> Intervals:
    """Kernels that never run again, in a first step that runs far more than the others do."""
    device, time = trace.device, Intervals.of()
    bounds = np.searchsorted(ints(device, "start"), np.append(opens, closes[-1:]))
    usual = np.median(np.diff(bounds)[1:]) if len(opens) > 1 else np.inf
    for first, stop in pairwise(bounds[: min(_FIRST_COMPILES + 1, len(opens))].tolist()):
        if stop - first < _MORE_KERNELS * usual:
            break
        codes = device["name"].to_physical().to_numpy()
        tried = first + np.flatnonzero(~np.isin(codes[first:stop], codes[stop:]))
        if len(np.unique(codes[tried])) >= _CANDIDATES:
            time |= Intervals.of(ints(device, "start")[tried], ints(device, "end")[tried])
    return time


def _initialising(trace: Trace, rows: Ints, long: pl.DataFrame, has_steps: bool) -> Intervals:
    """Loading code, and first calls into the runtime that were slow though the device was idle."""
    host, device = trace.host, trace.device
    slow = named(long, _LOADING)
    calls = of_kind(long, "api") & ~named(long, _WAITING)
    if not (slow | calls).any():
        return Intervals.of()
    starts, ends = ints(long, "start"), ints(long, "end")
    idle = (ends - starts - busy_time(device).time_within(starts, ends)) * calls
    launches = ints(device, "launch")[of_kind(device, "compute")]
    firsts = device["name"].filter(of_kind(device, "compute")).is_first_distinct().to_numpy()
    slow |= np.isin(rows, launches[firsts]) & (idle >= _NOTABLE_NS)
    suspect = idle >= _SLOW_FIRST_CALL_NS
    if not (slow | suspect).any():
        return Intervals.of()
    operators = called_operators(host)[rows]
    in_first = _is_first_call(host, operators)
    first_launch = follow(ints(host, "start"), launches, NEVER).min(initial=NEVER)
    slow |= suspect & (in_first | (starts < first_launch))
    # The library does the rest of its setting up in the same operator, between these calls.
    whole = np.r_[rows[slow], operators[slow & in_first]]
    time = Intervals.of(ints(host, "start")[whole], ints(host, "end")[whole])
    # If the device starts within the capture, what comes before is the program's own set-up.
    starting = (named(long, _STARTING) | (slow & suspect)) & (starts < first_launch)
    if has_steps or not slow.any():
        return time
    # So is all that comes before the first matmul, such as making and uploading the model.
    first = launch_times(trace, "start", NEVER)[multiplies(device["name"])].min(initial=NEVER)
    is_cold = first < NEVER and (starts[slow] < first).any()
    ready = max(ends[starting].max(initial=-NEVER), first if is_cold else -NEVER)
    return time | Intervals.of([ints(host, "start").min()], [ready])


def _is_first_call(host: pl.DataFrame, operators: Ints) -> Mask:
    earliest = host.select(pl.col("start") == pl.col("start").min().over("name")).to_series()
    return np.asarray(np.append(earliest.to_numpy(), False)[operators])
