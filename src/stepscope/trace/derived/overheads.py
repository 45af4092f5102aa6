"""Host time with a cause of its own, which is neither training's Python nor its launches."""

import re

import numpy as np
from msgspec import Struct

from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.derived.startup import COMPILING
from stepscope.trace.intervals import Intervals, Mask, disjoint
from stepscope.trace.links import launch_times
from stepscope.trace.nesting import innermost
from stepscope.trace.schema import Trace

ALLOCATING = re.compile(
    r"^(cuda|hip|cu)(Malloc|Free|Host(Alloc|Malloc|Free|Register|Unregister)|ExtMalloc"
    r"|Mem(Alloc|Free|HostAlloc|Create|Map|Unmap|Release|SetAccess))"
)
_REGION = re.compile(r"^Torch-Compiled Region")
_GLUE = re.compile(r"^(Torch-Compiled Region|TorchDynamo Cache|Pregraph bytecode|AOTDispatcher )")
_READ = re.compile("^Memcpy DtoH")
_SMALL_BYTES = 4096
_A_LOOP = 16  # reads in a row
_LONGEST_PAUSE_NS = 1_000_000  # between them; a longer one is other work


class Overheads(Struct, frozen=True):
    """The spans are disjoint."""

    startup: Intervals
    compiling: Intervals
    graph_breaks: Intervals  # guards and Python round the pieces of a compiled function
    allocating: Intervals
    read_loops: Intervals  # small reads from the device, with no other work between them
    breaks: Mask  # the host rows at which a compiled function resumes

    @property
    def time(self) -> Intervals:
        return Intervals.union(list(self.by_cause().values()))

    def by_cause(self) -> dict[str, Intervals]:
        return {
            "startup": self.startup,
            "compile": self.compiling | self.graph_breaks,
            "allocator": self.allocating,
            "sync": self.read_loops,
        }


def find_overheads(trace: Trace, startup: Intervals) -> Overheads:
    host = trace.host
    between, breaks = _graph_breaks(trace, named(host, _REGION))
    allocating = Intervals.of_rows(host, named(host, ALLOCATING) & of_kind(host, "api"))
    compiling = Intervals.of_rows(host, named(host, COMPILING))
    _, compiling, between, allocating, reads = disjoint(
        startup, compiling, between, allocating, _reads(trace)
    )
    return Overheads(startup, compiling, between, allocating, reads, breaks)


def _graph_breaks(trace: Trace, regions: Mask) -> tuple[Intervals, Mask]:
    """After a break, a function resumes in a compiled region that lies within its first."""
    if not regions.any():
        return Intervals.of(), regions
    host, parents = trace.host, ints(trace.host, "parent")
    around = follow(innermost(parents, regions), parents)
    resumed = regions & (around >= 0)
    if not resumed.any():
        return Intervals.of(), resumed
    broken = resumed.copy()
    broken[around[resumed]] = True
    working = (around >= 0) & of_kind(host, "operator", "api", "range") & ~named(host, _GLUE)
    return Intervals.of_rows(host, broken) - Intervals.of_rows(host, working), resumed


def _reads(trace: Trace) -> Intervals:
    device = trace.device
    small = named(device, _READ) & (ints(device, "bytes") <= _SMALL_BYTES)
    if np.count_nonzero(small) < _A_LOOP:
        return Intervals.of()
    small &= ints(device, "launch") >= 0
    starts, ends = launch_times(trace, "start", 0), launch_times(trace, "end", 0)
    # Each is launched only once the one before it is done.
    pauses = starts[1:] - ints(device, "end")[:-1]
    goes_on = small[1:] & small[:-1] & (pauses >= 0) & (pauses <= _LONGEST_PAUSE_NS)
    edges = np.flatnonzero(np.diff(np.r_[False, goes_on, False]))
    firsts, lasts = edges[::2], edges[1::2]
    long = lasts - firsts + 1 >= _A_LOOP
    return Intervals.of(ends[firsts[long]], ends[lasts[long]] + 1)
