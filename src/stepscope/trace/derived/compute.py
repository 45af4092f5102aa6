"""A capture's compute work with its classes: kernels, or with no device the operators."""

import re
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import polars as pl

from stepscope.trace import vocabulary
from stepscope.trace.columns import by_distinct, follow, ints, named, of_kind, search, take
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask
from stepscope.trace.kernels import classes as rules
from stepscope.trace.kernels.names import all_demangled
from stepscope.trace.nesting import find_parents
from stepscope.trace.schema import Identity, Trace

_OPTIMIZER_RANGE = re.compile(
    r"^Optimizer\.step#|(?i:^\W*(opt|optim|optimizer|adamw?)([ _.-]?(step|update|pass))?[\W\d_]*$)"
)
_FOREACH = re.compile(r"multi_tensor_apply_kernel(?!.*(Copy|LpNorm))")
_SQUARE_ROOT = re.compile(r"(^|[^r])sqrt_kernel")
_MANY_TENSORS = 8
_MOST_HOPS = 6  # from a launch up to its operator
_OPTIMIZER, _LAYOUT, _MATMUL = map(rules.CLASSES.index, ("optimizer", "layout", "matmul"))


@dataclass(frozen=True, eq=False)
class ComputeWork:
    """Arrays with an entry a piece of work, in the order of its stream or thread."""

    identity: Identity
    host: pl.DataFrame  # the trace's
    on_device: bool
    row: Ints  # in the trace's `device`; with no device, in its `host`
    name: pl.Series
    lane: Ints
    ns: Ints
    call: Ints  # the host row that launched it, or -1; with no device, its own
    operator: Ints  # the nearest host row round the call that a rule knows, or -1
    classes: Ints  # indices into `rules.CLASSES`

    @cached_property
    def issued(self) -> Ints:
        return follow(ints(self.host, "start"), self.call, -NEVER)

    @cached_property
    def operator_name(self) -> pl.Series:
        return take(self.host["name"], self.operator)

    def of_class(self, *names: str) -> Mask:
        return np.array([name in names for name in rules.CLASSES])[self.classes]

    def named(self, pattern: re.Pattern[str]) -> Mask:
        """The work in whose own demangled name the pattern is found."""
        return by_distinct(self.name, lambda names: search(all_demangled(names), pattern), bool)

    def of_operator(self, pattern: re.Pattern[str]) -> Mask:
        return by_distinct(self.operator_name, partial(search, pattern=pattern), bool)

    def issued_in(self, pattern: re.Pattern[str]) -> Mask:
        """The work that was launched while a host event of such a name was open."""
        return Intervals.of_rows(self.host, named(self.host, pattern)).holds(self.issued)


def compute_work(trace: Trace, thread: int | None, computing: Intervals) -> ComputeWork:
    """`thread` and `computing`, the breakdown's part, are needed where there is no device."""
    host = trace.host
    known = rules.operator_classes(host["name"])
    updating = optimizer_time(host)
    make = partial(ComputeWork, trace.identity, host, len(trace.device) > 0)
    if trace.device.is_empty():
        rows = np.flatnonzero((known > 0) & (ints(host, "thread") == thread))
        lanes, starts, ends = (ints(host, column)[rows] for column in ("thread", "start", "end"))
        ns = computing.time_within(starts, ends)
        kept = (find_parents(lanes, starts, ends) < 0) & (ns > 0)
        rows = rows[kept]
        classes = known[rows].astype(np.int64)
        classes[updating.holds(starts[kept]) & (classes != _MATMUL)] = _OPTIMIZER
        names = host["name"].gather(rows)
        return make(rows, names, lanes[kept], ns[kept], rows, rows, classes)
    rows = np.flatnonzero(of_kind(trace.device, "compute"))
    rows = rows[np.argsort(ints(trace.device, "stream")[rows], kind="stable")]
    work = trace.device.select("name", "category", "stream", "start", "end", "launch")[rows]
    calls = ints(work, "launch")
    operators = _known_operators(host, known, calls)
    classes = np.append(known, 0)[operators].astype(np.int64)
    for column, rule in (("category", rules.category_classes), ("name", rules.kernel_classes)):
        classes[classes == 0] = rule(work[column].filter(classes == 0))
    classes[named(work, rules.TRANSPOSE)] = _LAYOUT
    if updating.total:  # a matmul stays one, as in Muon or Shampoo
        updates = updating.holds(follow(ints(host, "start"), calls, -NEVER))
        classes[updates & (classes != _MATMUL)] = _OPTIMIZER
    else:  # little else works on lists of tensors
        classes[named(work, _FOREACH) | _updates_by_hand(work, classes)] = _OPTIMIZER
    ns = ints(work, "end") - ints(work, "start")
    return make(rows, work["name"], ints(work, "stream"), ns, calls, operators, classes)


def _updates_by_hand(work: pl.DataFrame, classes: Ints) -> Mask:
    """Long runs of nothing but elementwise work, with a square root for each tensor, as in Adam."""
    elementwise, roots = classes == rules.CLASSES.index("elementwise"), named(work, _SQUARE_ROOT)
    runs = np.cumsum(~elementwise)
    counts = np.bincount(runs[roots], minlength=len(runs) + 1)
    return np.asarray(elementwise & (counts[runs] >= _MANY_TENSORS))


def optimizer_time(host: pl.DataFrame) -> Intervals:
    rows = np.flatnonzero(named(host, _OPTIMIZER_RANGE))
    return Intervals.of(update_starts(host, rows), ints(host, "end")[rows])


def update_starts(host: pl.DataFrame, ranges: Ints) -> Ints:
    """When these optimizers begin to update. Given a closure, a range holds both passes first."""
    starts, ends = ints(host, "start")[ranges], ints(host, "end")[ranges]
    if not len(ranges):
        return starts
    passes = np.sort(ints(host, "end")[named(host, vocabulary.BACKWARD_NODE)])
    return np.maximum(starts, follow(passes, np.searchsorted(passes, ends) - 1, -NEVER))


def _known_operators(host: pl.DataFrame, known: Ints, calls: Ints) -> Ints:
    parents, found = ints(host, "parent"), calls.copy()
    climbing = np.flatnonzero(found >= 0)
    for _ in range(_MOST_HOPS):
        found[climbing] = parents[found[climbing]]
        climbing = climbing[(found[climbing] >= 0) & (known[found[climbing]] == 0)]
    found[climbing] = -1
    return found
