"""Gives every event its region and its phase. docs/meter.md describes regions."""

import re

import numpy as np
import polars as pl
from msgspec import Struct

from stepscope.common import markers
from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind, per_name, take
from stepscope.trace.derived.compute import update_starts
from stepscope.trace.derived.region_tree import RegionTree, per_pair, xla_phase, xla_scopes
from stepscope.trace.derived.steps import Steps
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask, places_of
from stepscope.trace.nesting import innermost, outermost
from stepscope.trace.schema import Trace

PHASES = ("forward", "backward", "recompute")
FORWARD, BACKWARD, RECOMPUTE = range(3)

MODULE_FRAME = re.compile(r"^nn\.Module: ")
_NO_REGION = re.compile(
    rf"^({re.escape(markers.PREFIX)}|ProfilerStep#|(?i:step|batch|iter|iteration)[ _#]*\d+$"
    r"|(nccl|gloo|mpi|ucc|xccl):|FSDP::|## Call CompiledFxGraph|Torch-Compiled Region"
    r"|TorchDynamo Cache Lookup|Pregraph bytecode|AOTDispatcher Runtime Wrapper|Python GC$)"
)
_LIBRARY_RANGE = re.compile(r"^(NCCL|cuBLAS|cuDNN|CCCL|CUB|cub::|thrust::|nccl|cublas)")
_OPTIMIZER = re.compile(r"^Optimizer\.step#")
_LIVE_BACKWARD = re.compile(f"{re.escape(markers.BACKWARD)}$")
_USERS_BACKWARD = re.compile(
    r"^(\w+[._ ])?(?<!forward.)(?<!fwd.)(backward|bwd|backprop)([ _-]?(pass|step))?[\d\W_]*$", re.I
)
_RECORDS_GRADIENTS = re.compile(r"^(aten::|CompiledFunction$)")
_VIEW_NODES = {"torch::autograd::CopySlices", "AsStridedBackward0"}
_MOST_NODES_PER_OPERATOR = 4
_ESCAPE = re.compile(r"<U\+(10[0-9A-F]{4}|[1-9A-F][0-9A-F]{4}|(?!D[89A-F])[0-9A-F]{4})>")


class Labels(Struct, frozen=True):
    """An entry for each row of a table. Regions are numbers in `tree`, -1 for none."""

    tree: RegionTree
    region: Ints  # whose work this is: for backward work, the region of its forward operator
    during: Ints  # the training thread's innermost region at the time, such as "backward"
    phase: Ints  # an index into PHASES, known outside regions too

    def frame(self) -> pl.DataFrame:
        """The columns `region`, a path such as "block/attention", and `phase`; null outside."""
        phases = pl.Series(PHASES, dtype=pl.Enum(PHASES))
        return pl.DataFrame(
            {
                "region": take(pl.Series(self.tree.paths(), dtype=pl.Categorical), self.region),
                "phase": take(phases, np.where(self.region >= 0, self.phase, -1)),
            }
        )

    def inside(self, pattern: re.Pattern[str]) -> Mask:
        """The rows that count towards a region in whose name or path the pattern is found."""
        tree = self.tree
        found = np.zeros(len(tree.names) + 1, bool)
        for number, (name, path) in enumerate(zip(tree.names, tree.paths(), strict=True)):
            matches = pattern.search(name) or pattern.search(path)
            found[number] = bool(matches) or found[tree.parents[number]]
        return np.asarray(found[self.region] | found[self.during])


class Attribution(Struct, frozen=True):
    events: pl.DataFrame  # the host's, as `_with_closures_apart` nests them
    host: Labels
    device: Labels
    is_anchor: Mask  # the host rows that are a region's own range or frame, or a backward node
    is_call: Mask  # those in which the program itself entered a region


def attribute(trace: Trace, steps: Steps) -> Attribution:
    """Labels the rows of a linked trace. `steps` tells which ranges are step markers."""
    events = _HostEvents(_with_closures_apart(trace.host), steps)
    host = events.labels()
    is_call = events.is_region & ~events.is_live & (host.phase != RECOMPUTE)
    is_anchor = events.is_region | events.is_node
    return Attribution(events.host, host, _device_labels(trace, host), is_anchor, is_call)


def _with_closures_apart(host: pl.DataFrame) -> pl.DataFrame:
    """Lightning gives the optimizer a closure that runs both passes. Its range begins after it."""
    rows = np.flatnonzero(of_kind(host, "range") & named(host, _OPTIMIZER))
    starts, parents = ints(host, "start").copy(), ints(host, "parent").copy()
    updates = update_starts(host, rows)
    if (updates == starts[rows]).all():
        return host
    update = np.full(len(host) + 1, -NEVER)
    update[rows] = updates
    around = follow(outermost(parents, update[:-1] > starts), parents)
    in_closure = starts < update[around]
    leaves = in_closure & (parents == around)
    joins = ~in_closure & (follow(starts, parents, NEVER) < update[around])  # from a stack frame
    parents[joins], parents[leaves] = around[joins], parents[around[leaves]]
    starts[rows] = updates
    return host.with_columns(start=starts, parent=pl.Series(parents, dtype=host["parent"].dtype))


class _HostEvents:
    def __init__(self, host: pl.DataFrame, steps: Steps) -> None:
        self.host, self.steps, self.tree = host, steps, RegionTree()
        self.parents, self.starts, self.ends = (ints(host, c) for c in ("parent", "start", "end"))
        texts = self.texts = {"": 0}  # each distinct name, and its place in this dictionary
        self.text_of = per_name(host["name"], lambda t: texts.setdefault(t, len(texts)), np.int64)
        self.is_range = of_kind(host, "range")
        self.is_region = self.is_range & ~self._named(_NO_REGION) & ~self._step_markers()
        self.is_region |= of_kind(host, "python") & self._named(MODULE_FRAME)
        self.is_library = self._named(_LIBRARY_RANGE)
        self.is_wrapper = self._named(vocabulary.BACKWARD_NODE)
        self.is_backward = self.is_wrapper | host["backward"].fill_null(False).to_numpy()
        wrapped = np.append(self.is_wrapper, False)[self.parents]
        self.is_node = self.is_wrapper | (self.is_backward & ~wrapped)
        self.is_region &= ~self.is_backward
        # Regions and nodes are the anchors: every other row has the region of its anchor.
        self.anchor = innermost(self.parents, self.is_region | self.is_node)
        self.node = self._innermost_anchor(self.is_node)
        self.is_live = self.is_range & self._named(_LIVE_BACKWARD)
        self.in_backward = (self.node >= 0) | self._while_open(self.is_live)
        self.numbers = np.full(len(host), -1)

    def labels(self) -> Labels:
        outer = self.is_region & ~self.in_backward
        open_ranges = self._open_on_training_thread(outer)
        self._number_forward(np.flatnonzero(outer), open_ranges)
        self.tree.end_forward()
        self._number_backward(np.flatnonzero((self.is_region | self.is_node) & self.in_backward))
        region = follow(self.numbers, self.anchor)
        phase = np.where(self.in_backward, BACKWARD, FORWARD)
        reopened = self.is_region & self.in_backward & ~self.is_live
        reopened &= (self.numbers < self.tree.forward_count) & ~self.is_library
        if self.is_node.any():
            self._mark_recompute(reopened, region, phase)
        else:  # only the names of ranges tell
            phase[self._while_open(outer & self._named(_USERS_BACKWARD))] = BACKWARD
            phase[np.append(reopened, False)[innermost(self.parents, reopened | self.is_live)]] = (
                RECOMPUTE
            )
        during = follow(self.numbers, open_ranges)
        return Labels(self.tree, np.where(region >= 0, region, during), during, phase)

    def _named(self, pattern: re.Pattern[str]) -> Mask:
        return np.asarray(np.array([bool(pattern.search(t)) for t in self.texts])[self.text_of])

    def _innermost_anchor(self, chosen: Mask) -> Ints:
        """`innermost` for a choice of anchors, which are few."""
        rows = np.flatnonzero(self.is_region | self.is_node)
        found = np.full(len(chosen) + 1, -1)
        found[rows] = _innermost_among(rows, follow(self.anchor, self.parents[rows]), chosen)
        return found[self.anchor]

    def _step_markers(self) -> Mask:
        label = self.steps.marker
        if label is None or self.steps.function or label.startswith("Optimizer.step#"):
            return np.zeros(len(self.host), bool)
        pattern = re.sub("N$", r"(N|\\d+)", re.escape(label))
        return self._named(re.compile(f"^{pattern}$"))

    def _while_open(self, ranges: Mask) -> Mask:
        """The rows, of any thread, that start while one of these ranges is open."""
        if not ranges.any():
            return ranges
        return Intervals.of(self.starts[ranges], self.ends[ranges]).holds(self.starts)

    def _names(self, rows: Ints) -> tuple[Ints, list[str]]:
        """Returns each row's index into a list of region names."""
        indices: dict[str, int] = {}

        def index(text: str) -> int:
            name = MODULE_FRAME.sub("", text).removesuffix(markers.BACKWARD)
            name = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), name)
            return indices.setdefault(name, len(indices))

        return per_name(self.host["name"].gather(rows), index, np.int64), list(indices)

    def _number_forward(self, rows: Ints, open_ranges: Ints) -> None:
        """Numbers these regions, a level of nesting at a time."""
        codes, names = self._names(rows)
        above = follow(self.anchor, self.parents[rows])
        above[self.in_backward[above]] = -1
        # A library's range on another thread is part of what the training thread is doing.
        adopted = (above < 0) & self.is_library[rows] & (open_ranges[rows] != rows)
        above[adopted] = open_ranges[rows[adopted]]
        while len(rows):
            ready = (above < 0) | (self.numbers[above] >= 0)
            parents = np.where(above < 0, -1, self.numbers[above])[ready]
            self.numbers[rows[ready]] = per_pair(
                parents, codes[ready], lambda parent, code: self.tree.child(parent, names[code])
            )
            rows, codes, above = rows[~ready], codes[~ready], above[~ready]

    def _number_backward(self, rows: Ints) -> None:
        """A node takes its forward operator's region, and a range in it goes on from there."""
        codes, names = self._names(rows)
        codes[self.is_node[rows]] = -1
        sources = follow(self.anchor, self.parents[rows])
        sources[~self.in_backward[sources]] = -1
        makers = self._makers()[rows]
        sources = np.where(makers >= 0, follow(self.anchor, makers), sources)

        def number(cause: int, code: int) -> int:
            if code < 0:
                return cause
            place = self.tree.child if _LIBRARY_RANGE.match(names[code]) else self.tree.reopened
            return place(cause, names[code])

        waiting = np.zeros(len(self.host) + 1, bool)
        waiting[rows] = True
        while (ready := ~waiting[sources]).any():
            causes = np.where(sources < 0, -1, self.numbers[sources])[ready]
            self.numbers[rows[ready]] = per_pair(causes, codes[ready], number)
            waiting[rows[ready]] = False
            rows, codes, sources = rows[~ready], codes[~ready], sources[~ready]

    def _makers(self) -> Ints:
        """Each node's forward operator. Editing a view in place makes several nodes at once, and
        the operator records only the first one's number."""
        makers, sequences = ints(self.host, "forward").copy(), ints(self.host, "sequence")
        lost = np.flatnonzero(self.is_backward & (makers < 0) & (sequences >= 0))
        lost = lost[per_name(self.host["name"].gather(lost), _VIEW_NODES.__contains__, bool)]
        if len(lost):
            rows = np.flatnonzero((sequences >= 0) & ~self.is_backward)
            rows = rows[np.lexsort((self.starts[rows], sequences[rows]))]
            found = follow(rows, np.searchsorted(sequences[rows], sequences[lost]) - 1)
            fits = sequences[lost] - sequences[found] <= _MOST_NODES_PER_OPERATOR
            fits &= (found >= 0) & (self.starts[found] < self.starts[lost])
            makers[self.node[lost[fits]]] = found[fits]
        return makers

    def _mark_recompute(self, reopened: Mask, region: Ints, phase: Ints) -> None:
        """Marks, in each node that reruns a forward pass, all from its first to its last event."""
        operators = self._rerun_operators()
        if not len(operators):
            return
        first, last = np.full(len(region) + 1, NEVER), np.full(len(region) + 1, -NEVER)
        np.minimum.at(first, self.node[operators], self.starts[operators])
        np.maximum.at(last, self.node[operators], self.ends[operators])
        ranges = np.flatnonzero(reopened)
        ranges = ranges[self.starts[ranges] < last[self.node[ranges]]]
        np.minimum.at(first, self.node[ranges], self.starts[ranges])
        np.maximum.at(last, self.node[ranges], self.ends[ranges])
        rerun = (self.starts >= first[self.node]) & (self.ends <= last[self.node])
        rerun &= ~self.is_backward
        phase[rerun] = RECOMPUTE
        # What is rerun outside those ranges lies beside them, not in the node's own region.
        ranges = ranges[self.is_node[self.anchor[self.parents[ranges]]]]
        around = self.numbers.copy()
        around[self.node[ranges]] = np.array(self.tree.parents, np.int64)[self.numbers[ranges]]
        bare = np.flatnonzero(rerun & (self.anchor == self.node))
        region[bare] = around[self.node[bare]]

    def _rerun_operators(self) -> Ints:
        """Operators that record gradients in a node that itself does not.

        Only these carry a sequence number. Under `create_graph` a node's last operator has one too.
        """
        inside = np.flatnonzero(self.node >= 0)
        is_operator = of_kind(self.host, "operator") | self.is_backward
        rows = inside[(is_operator & (self.is_node | ~self.is_backward))[inside]]
        operators = np.full(len(self.host), -1)
        operators[inside] = _innermost_among(inside, self.parents[inside], is_operator)
        callers = follow(operators, self.parents[rows])
        direct = (callers >= 0) & self.is_backward[callers]
        rows, nodes = rows[direct], self.node[callers[direct]]
        numbered = (ints(self.host, "sequence")[rows] >= 0) & ~self.is_node[rows]
        last = np.full(len(self.host), -1)
        np.maximum.at(last, nodes, np.arange(len(rows)))
        # A custom Function is numbered even with gradients off, so alone it proves nothing.
        proven = np.zeros(len(self.host), bool)
        proven[nodes[numbered & self._named(_RECORDS_GRADIENTS)[rows]]] = True
        return np.asarray(rows[numbered & proven[nodes] & ~numbered[last[nodes]]])

    def _open_on_training_thread(self, outer: Mask) -> Ints:
        """Returns the innermost of these ranges on the training thread, for rows of any thread."""
        found = self._innermost_anchor(outer)
        threads = ints(self.host, "thread")
        users = np.flatnonzero(outer & ~self.is_library)
        if not len(users):
            return found
        thread = self.steps.thread
        if self.steps.marker is None or thread not in threads[users]:
            spans = {thread: users[own] for thread, own in places_of(threads[users])}
            thread = max(spans, key=lambda t: Intervals.of_rows(self.host, spans[t]).total)
        ranges, rows = users[threads[users] == thread], np.flatnonzero(threads != thread)
        ranges = ranges[np.argsort(self.starts[ranges], kind="stable")]
        latest = np.searchsorted(self.starts[ranges], self.starts[rows], side="right") - 1
        found[rows] = follow(ranges, latest)
        while len(rows := rows[(found[rows] >= 0) & (self.ends[found[rows]] <= self.starts[rows])]):
            found[rows] = follow(found, self.parents[found[rows]])
        return found


def _innermost_among(rows: Ints, parents: Ints, chosen: Mask) -> Ints:
    """`innermost` for some rows and their `parents`, looking no further than these rows."""
    places = np.full(len(chosen) + 1, -1)
    places[rows] = np.arange(len(rows))
    return follow(rows, innermost(places[parents], chosen[rows]))


def _device_labels(trace: Trace, host: Labels) -> Labels:
    """Work is labelled like its launch, unless the compiler recorded its scopes."""
    tree, launches = host.tree, ints(trace.device, "launch")

    def scope(name: str) -> int:
        number = -1
        for part in xla_scopes(name):
            number = tree.child(number, part)
        return number + 1

    names = trace.device["framework_name"]
    scopes = per_name(names, scope, np.int64) - 1
    phases = per_name(names, lambda name: PHASES.index(xla_phase(name)), np.int64)
    return Labels(
        tree,
        np.where(scopes >= 0, scopes, follow(host.region, launches)),
        follow(host.during, launches),
        np.maximum(phases, follow(host.phase, launches, FORWARD)),
    )
