"""`table regions`: the tree of regions, with forward, backward and recompute time per step."""

from collections import defaultdict

import numpy as np
import polars as pl

from stepscope.trace.columns import follow, ints, of_kind
from stepscope.trace.derived.attribution import FORWARD, PHASES, Attribution, Labels
from stepscope.trace.intervals import Ints
from stepscope.trace.nesting import innermost, own_share
from stepscope.trace.rank_trace import RankTrace

UNCOVERED = "(no region)"
_OPENED_SHARE = 0.6  # of the time in all layers
_SEPARATOR = "\0"  # in a region's key, since its name may hold a slash
_PART = pl.Schema(
    {"key": pl.String(), "name": pl.String()}
    | dict.fromkeys(("steps", "calls", *PHASES), pl.Int64())
)


def region_parts(trace: RankTrace) -> pl.DataFrame:
    """Returns each region's nanoseconds in the counted steps, then those outside all regions."""
    found = trace.attribution
    tree = found.host.tree
    if len(trace.device):
        lengths = ints(trace.device, "end") - ints(trace.device, "start")
        totals = _add_up(found.device, lengths * trace.counted_work)
    else:
        totals = _host_totals(trace, found)
    entered = np.flatnonzero(found.is_call)
    entered = entered[trace.steps.on_host.holds(ints(trace.host, "start")[entered])]
    calls = np.bincount(found.host.region[entered], minlength=len(totals))
    shown = np.flatnonzero((tree.with_inner(calls) + totals.sum(axis=1))[:-1]).tolist()
    rows, keys = [*shown, -1], tree.paths(_SEPARATOR)
    columns: dict[str, object] = {
        "key": [*(keys[row] for row in shown), None],
        "name": [*(tree.names[row] for row in shown), UNCOVERED],
        "steps": [len(trace.steps.counted)] * len(rows),
        "calls": calls[rows],
    }
    for index, phase in enumerate(PHASES):
        columns[phase] = [None] * len(rows) if trace.device_lost else totals[rows, index]
    return pl.DataFrame(columns, schema=_PART)


def region_table(parts: pl.DataFrame) -> pl.DataFrame:
    """The mean step of all ranks. A region is followed by those inside it, the longest first."""
    if parts.is_empty():
        parts = _PART.to_frame()
    elif "timed" in parts.columns and parts["timed"].any():
        parts = parts.filter("timed")
    timed = parts.filter(pl.col("forward").is_not_null())
    parts = timed if len(timed) else parts
    step_count = parts.filter(pl.col("key").is_null())["steps"].sum() or None
    rows = parts.group_by("key", "name").agg(
        *((pl.col(phase).sum() / 1e6).alias(f"{phase}_ms") for phase in PHASES),
        calls=pl.when(pl.col("calls").sum() > 0).then(pl.col("calls").sum()),
    )
    times = [f"{phase}_ms" for phase in PHASES]
    rows = rows.with_columns(total_ms=pl.sum_horizontal(times)).select(
        "key",
        "name",
        pl.col(*times, "total_ms") / pl.lit(step_count if len(timed) else None, pl.Float64),
        calls_per_step=pl.col("calls") / pl.lit(step_count, pl.Float64),
    )
    order, depths = _tree_order(rows) if len(rows) > 1 else ([], [])
    return rows[order].select(
        pl.exclude("key"),
        path=pl.col("key").str.replace_all(_SEPARATOR, "/", literal=True).fill_null(UNCOVERED),
        depth=pl.Series(depths, dtype=pl.Int64),
    )


def _tree_order(rows: pl.DataFrame) -> tuple[list[int], list[int]]:
    """The rows' places, and their depths."""
    keys, names = rows["key"].to_list(), rows["name"].to_list()
    totals = rows["total_ms"].fill_null(0).to_list()
    inside = defaultdict(list)  # by the start that their keys share; the first to show is last
    longest_first = sorted(range(len(keys)), key=lambda r: (keys[r] is None, -totals[r], names[r]))
    for row in reversed(longest_first):
        inside[(keys[row] or "").removesuffix(names[row])].append(row)
    order, depths, waiting = [], [], [(row, 0) for row in inside.pop("")]
    while waiting:
        row, depth = waiting.pop()
        order.append(row)
        depths.append(depth)
        waiting += [(each, depth + 1) for each in inside.pop(f"{keys[row]}{_SEPARATOR}", ())]
    return order, depths


def _host_totals(trace: RankTrace, found: Attribution) -> Ints:
    """With no device, regions and nodes count by their length; the rest is uncovered."""
    host, labels = found.events, found.host
    parents, anchors = ints(host, "parent"), found.is_anchor
    on_thread = ints(host, "thread") == trace.steps.thread
    # Stack frames are left out, because a range starts and ends inside different ones.
    timed = (innermost(parents, anchors) >= 0) & (anchors | ~of_kind(host, "python"))
    timed |= of_kind(host, "range") & (labels.phase != FORWARD) & on_thread
    lengths = trace.steps.on_host.time_within(ints(host, "start"), ints(host, "end")) * timed
    own = own_share(follow(innermost(parents, timed), parents), lengths)
    totals = _add_up(labels, own)
    totals[-1, FORWARD] += max(trace.steps.on_host.total - own[on_thread].sum(), 0)
    return totals


def _add_up(labels: Labels, amounts: Ints) -> Ints:
    """A row a region, with all inside it, and a last one for no region; a column a phase."""
    tree = labels.tree
    columns = {"region": labels.region, "during": labels.during, "phase": labels.phase}
    sums = pl.DataFrame(columns | {"ns": amounts}).group_by(list(columns)).sum()
    totals = np.zeros((len(tree.names) + 1, len(PHASES)), np.int64)
    region, during, phase, ns = (ints(sums, column) for column in sums.columns)
    # An amount counts once in a region that holds both of its places.
    for places, sign in ((region, 1), (during, 1), (tree.meeting(region, during), -1)):
        np.add.at(totals, (places, phase), sign * ns * (places >= 0))
    np.add.at(totals[-1], phase, ns * (np.maximum(region, during) < 0))
    return tree.with_inner(totals)


def chief_layers(table: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows that split the time best, the longest first: large ones are opened up."""
    rows = table.filter(pl.col("name") != UNCOVERED, pl.col("backward_ms") > 0)
    whole = float(rows.filter(depth=0)["total_ms"].sum())
    shown, depth = rows.filter(depth=0), 0
    while len(large := shown.filter(pl.col("total_ms") > _OPENED_SHARE * whole, depth=depth)):
        depth += 1
        for path, ms in large.select("path", "total_ms").rows():
            inner = rows.filter(pl.col("path").str.starts_with(f"{path}/"), depth=depth)
            if inner["total_ms"].sum() > ms / 2:
                shown = pl.concat([shown.filter(pl.col("path") != path), inner])
    return shown.filter(pl.lit(len(rows) > 1)).sort("total_ms", descending=True)
