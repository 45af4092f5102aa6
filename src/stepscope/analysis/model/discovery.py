"""Finds a job's layout from its meter logs and traces, and matches its communication."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl

from stepscope.analysis import batches
from stepscope.analysis.batches import FrameBatches
from stepscope.analysis.model.matching import IS_COUNTED, Matching, in_batches, match
from stepscope.analysis.model.mesh import SHARED_BATCH, Mesh, Ranks
from stepscope.analysis.model.ranks import Rank, stack
from stepscope.analysis.model.transfers import find_chains, pair_messages
from stepscope.common.axes import axis_named
from stepscope.common.errors import Notice
from stepscope.common.records.log_events import Groups
from stepscope.trace.meter_schema import MeterLog
from stepscope.trace.schema import ProcessGroup

_Members = dict[tuple[int, str | None, str | None], Ranks | None]  # by `_GROUP`
_GROUP = ("rank", "group", "group_ranks")  # a rank's group, by its name and its list as recorded
_WHOLE_LIST = re.compile(r"\[\d{1,9}(, ?\d{1,9})*\]")  # NCCL cuts long ones short
_IS_MESSAGE = pl.col("messages").is_not_null() | pl.col("collective").is_in(["send", "recv"])
_LARGEST_WORLD = 1 << 20
_FEWEST_ACTIVATIONS = 1024  # elements: a smaller reduction is of a loss or a count
_UNSIZED_REDUCTIONS = 4  # in a pass, where sizes are not recorded
_STRAY_SHARE = 0.1  # of the messages, as at the edges of a capture
_UNMATCHED = (
    "sends and receives have no other end in these traces, so their time counts as waiting: trace "
    "all stages of a pipeline, with record_shapes=True"
)
_UNKNOWN = (
    "the job has process groups or messages whose purpose is not recorded, so it is taken as data "
    "parallel. If ranks share a batch, state how, as in --layout pipeline=4,data=2,tensor=8"
)

_IS_UNNAMED = pl.col("group").is_null() & pl.col("messages").is_null()
# Alike calls run in alike groups.
_CALL = pl.struct("collective", "shapes", "elements", "in_forward").hash()
_CLOCK_SLACK_NS = 1_000_000
_FIT_SLACK = 0.1


def discover(
    traced: Sequence[Rank], logs: Sequence[MeterLog], stated: dict[str, int] | None
) -> tuple[Mesh, Matching]:
    """What the user states counts first, then what the job said, then what its traces show."""
    by_rank = ((rank.number, stack(each.collectives for each in rank.windows)) for rank in traced)
    rows = FrameBatches(in_batches(by_rank))
    messages = rows.collect(lambda batch: batch.drop_nulls("messages"))
    numbers = {*(rank.number for rank in traced), *(log.rank for log in logs)}
    sizes = [rank.identity.world_size for rank in traced]
    sizes += [log.attempts[-1].world_size for log in logs]
    world_size = max(*filter(None, sizes), max(numbers, default=0) + 1, 1)
    if stated:
        mesh = Mesh.of_sizes(stated, world_size, numbers)
    else:
        mesh = Mesh(world_size, _declared(traced, logs))
    world = ProcessGroup("0", "", tuple(range(min(world_size, _LARGEST_WORLD))))
    listed = list(dict.fromkeys(group for rank in traced for group in rank.identity.groups))
    pipelines = [own["pipeline"] for own in mesh.groups.values() if "pipeline" in own]
    tried = [*pipelines, *(group.ranks for group in listed), world.ranks]
    pairs = pair_messages(messages, _in_families(tried))
    if not stated:
        mesh = _with_chains(mesh, find_chains(messages, pairs), messages, pairs)
    groups = [*listed, *_implied_groups(mesh, numbers), world]
    axes = {each.ranks: mesh.axis_of(each.ranks[0], each.ranks) for each in groups}
    rows = _with_groups(rows, groups, axes)
    used = rows.sums(*_GROUP, "group_size", messages=_IS_MESSAGE.sum())
    members = _members(used, listed, world)
    if not stated:
        mesh = _with_tensor_groups(mesh, traced, rows, members)
        mesh = _judged(mesh, traced, logs, used, listed)
    matching = match(_with_axes(rows, mesh, members, listed), messages, pairs)
    is_counted = IS_COUNTED & pl.col("messages").is_not_null()
    counted = matching.rows.collect(lambda batch: batch.filter(is_counted).select("wait"))
    if (alone := counted["wait"].null_count()) > _STRAY_SHARE * len(counted):
        notice = Notice("unmatched_messages", None, alone, _UNMATCHED)
        mesh = replace(mesh, notices=(*mesh.notices, notice))
    return mesh, matching


def _declared(traced: Sequence[Rank], logs: Sequence[MeterLog]) -> dict[int, dict[str, Ranks]]:
    named = [
        (rank.number, axis_named(group.description), group.ranks)
        for rank in traced
        for group in rank.identity.groups
    ]
    named += [
        (log.rank, axis, tuple(ranks))
        for log in logs
        for event in log.attempts[-1].events_of(Groups)
        for axis, ranks in event.details.ranks.items()
    ]
    found: dict[int, dict[str, Ranks]] = {}
    for rank, axis, ranks in named:
        if axis in SHARED_BATCH and rank in ranks:
            found.setdefault(rank, {})[axis] = ranks
    return found


def _added(mesh: Mesh, axis: str, groups: Sequence[Ranks]) -> Mesh:
    found = {rank: dict(own) for rank, own in mesh.groups.items()}
    for group in groups:
        for rank in group:
            found.setdefault(rank, {})[axis] = group
    return replace(mesh, groups=found)


def _with_chains(mesh: Mesh, chains: list[Ranks], rows: pl.DataFrame, pairs: pl.DataFrame) -> Mesh:
    """A chain is a whole pipeline only if next to none of its messages go to untraced ranks."""
    sent = int(rows["messages"].list.len().sum())
    if not chains or 2 * len(pairs) < (1 - _STRAY_SHARE) * sent or mesh.world_size % len(chains[0]):
        return mesh
    return _added(mesh, "pipeline", chains) if mesh.stages in (1, len(chains[0])) else mesh


def _implied_groups(mesh: Mesh, ranks: set[int]) -> list[ProcessGroup]:
    """Returns the groups that the layout needs, for traces that list none."""
    groups = [(axis, group) for own in mesh.groups.values() for axis, group in own.items()]
    copies: dict[tuple[int, int], list[int]] = {}
    for rank in sorted(ranks) if groups else ():
        place = mesh.stage(rank), mesh.group(rank, "tensor").index(rank)
        copies.setdefault(place, []).append(rank)
    groups += [("data", tuple(own)) for own in copies.values() if len(own) > 1]
    return [ProcessGroup(axis, axis, tuple(sorted(own))) for axis, own in dict.fromkeys(groups)]


def _members(used: pl.DataFrame, listed: list[ProcessGroup], world: ProcessGroup) -> _Members:
    by_name = {(group.name, rank): group.ranks for group in listed for rank in group.ranks}
    members: _Members = {}
    parsed: dict[str, Ranks] = {}
    for rank, name, text, size, _ in used.iter_rows():
        if text and text not in parsed and _WHOLE_LIST.fullmatch(text):
            parsed[text] = tuple(json.loads(text))
        whole = world.ranks if size == len(world.ranks) else None
        members[rank, name, text] = parsed.get(text) or by_name.get((name, rank)) or whole
    return members


def _with_tensor_groups(
    mesh: Mesh, traced: Sequence[Rank], rows: FrameBatches, members: _Members
) -> Mesh:
    """Only tensor parallelism adds up activations in the midst of every forward pass."""
    reduces = pl.col("collective").is_in(["all_reduce", "reduce_scatter"]) & pl.col("in_forward")
    large = pl.col("elements") >= _FEWEST_ACTIVATIONS
    weight = large.cast(pl.Float64).fill_null(1 / _UNSIZED_REDUCTIONS)
    counts = rows.sums(*_GROUP, where=reduces & IS_COUNTED, n=weight.sum())
    if counts.is_empty() or mesh.size("tensor") > 1:
        return mesh
    passes = {r.number: sum(len(own.filter(kind="forward")) for own in _passes(r)) for r in traced}
    groups = {
        group
        for rank, name, text, count in counts.iter_rows()
        if count >= passes[rank] and (group := members[rank, name, text])
        if mesh.axis_of(rank, group) == "data" and not _is_named(traced, group)
    }
    return _added(mesh, "tensor", list(groups)) if len(_in_families(groups)) == 1 else mesh


def _passes(rank: Rank) -> Iterator[pl.DataFrame]:
    return (passes for window in rank.windows if (passes := window.passes) is not None)


def _is_named(traced: Sequence[Rank], ranks: Ranks) -> bool:
    own = next((rank.identity.groups for rank in traced if rank.number in ranks), ())
    return any(group.ranks == ranks and axis_named(group.description) for group in own)


def _judged(
    mesh: Mesh,
    traced: Sequence[Rank],
    logs: Sequence[MeterLog],
    used: pl.DataFrame,
    listed: list[ProcessGroup],
) -> Mesh:
    """Whether a job in which no shared batch was found is known to be data parallel."""
    if mesh.size("data") < mesh.world_size or mesh.world_size == 1:
        return mesh
    if any(log.attempts[-1].replicas > 1 for log in logs):  # `sum_over` says how many, not how
        return replace(mesh, known=False)
    said = [event.details for log in logs for event in log.attempts[-1].events_of(Groups)]
    unnamed = {g.name for g in listed if len(g.ranks) < mesh.world_size}
    unnamed -= {g.name for g in listed if axis_named(g.description)}
    doubtful = any(each.unexplained for each in said) if said else unnamed & set(used["group"])
    if doubtful or used["messages"].sum():
        return replace(mesh, known=False, notices=(Notice("layout_unknown", None, 1, _UNKNOWN),))
    trains = any(len(passes) for rank in traced for passes in _passes(rank))
    return replace(mesh, known=bool(said) or trains)


def _with_axes(
    rows: FrameBatches, mesh: Mesh, members: _Members, listed: list[ProcessGroup]
) -> FrameBatches:
    experts = {group.name for group in listed if axis_named(group.description) == "expert"}
    is_plain = mesh.known and mesh.size("data") == mesh.world_size
    found = []
    for (rank, name, text), ranks in members.items():
        along = "expert" if name in experts else mesh.axis_of(rank, None if is_plain else ranks)
        found.append((rank, name, text, along))
    schema = {"rank": pl.Int64()} | dict.fromkeys((*_GROUP[1:], "axis"), pl.Categorical())
    axes = pl.DataFrame(found, schema, orient="row")
    between_stages = pl.col("messages").is_not_null() & pl.col("group").is_null()
    axis = pl.lit("pipeline" if mesh.stages > 1 else None, pl.Categorical)
    axis = pl.when(between_stages).then(axis).otherwise("axis")
    return rows.map(
        lambda batch: batch.join(
            axes, on=_GROUP, how="left", nulls_equal=True, maintain_order="left"
        ).with_columns(axis=axis)
    )


def _in_families(groups: Iterable[Ranks]) -> list[list[Ranks]]:
    """The groups along one axis of a grid have the same shape. The families keep their order."""
    families: dict[Ranks, list[Ranks]] = {}
    for group in dict.fromkeys(groups):
        families.setdefault(tuple(rank - group[0] for rank in group), []).append(group)
    return list(families.values())


def _with_groups(
    rows: FrameBatches, groups: Sequence[ProcessGroup], axes: Mapping[Ranks, str | None]
) -> FrameBatches:
    """Finds the process group of collectives that name none, as gloo's do not.

    Each kind of call gets the family of groups whose members were in it at the same time.
    Of several, it gets the one that explains the most of its time as waiting for a member.
    """
    if len(families := _in_families(group.ranks for group in groups)) < 2:
        return rows
    if not (calls := rows.map(_unnamed_calls)).height:
        return rows
    traced = set(rows.collect(lambda batch: batch.select("rank").unique())["rank"])
    names = {group.ranks: group.name for group in reversed(groups)}
    members = pl.DataFrame(
        [
            (rank, number, axes.get(ranks), names[ranks], listed, len(ranks), len(present))
            for number, family in enumerate(families)
            for ranks in family
            for listed, present in [(json.dumps(ranks), traced.intersection(ranks))]
            for rank in present
        ],
        {"rank": pl.Int64, "family": pl.Int64, "axis": pl.String}
        | {"name": pl.Categorical, "ranks": pl.Categorical, "size": pl.Int64, "traced": pl.Int64},
        orient="row",
    ).unique(["rank", "family"], keep="first")
    # The calls that may be one collective go into one batch.
    home = pl.struct("call", "step", "turn").hash() % (calls.height // batches.BATCH_ROWS + 1)
    calls = calls.map(lambda batch: batch.with_columns(home=home)).regrouped("home")
    chosen = members.join(_best_families(calls, members), on="family").select(
        "rank", "call", group="name", group_ranks="ranks", group_size="size"
    )

    def named(batch: pl.DataFrame) -> pl.DataFrame:
        found = batch.filter(_IS_UNNAMED).select("serial", "rank", call=_CALL)
        found = found.join(chosen, on=["rank", "call"]).drop("rank", "call")
        return batch.update(found, on="serial").sort("serial")

    return rows.map(named)


def _unnamed_calls(rows: pl.DataFrame) -> pl.DataFrame:
    """Of whole ranks. A `call` is a kind of them, and its `turn` counts those of a step."""
    calls = rows.filter(_IS_UNNAMED).sort("start")
    calls = calls.select(
        *("serial", "rank", "start", "end", "in_forward"),
        step=pl.coalesce("step", "counted_step"),
        call=_CALL,
    )
    return calls.with_columns(turn=pl.int_range(pl.len()).over("rank", "call", "step"))


def _scores(options: pl.DataFrame) -> pl.DataFrame:
    """Sums, which add up across batches."""
    meetings = options.group_by("call", "family", "ranks", "step", "turn").agg(
        pl.col("axis", "in_forward").first(),
        count=pl.len(),
        complete=pl.len() == pl.col("traced").first(),
        together=pl.col("end").min() - pl.col("start").max(),
    )
    fits = pl.col("complete") & (pl.col("together") > -_CLOCK_SLACK_NS)
    likely = pl.when("in_forward").then(pl.lit("tensor")).otherwise(pl.lit("data"))
    return meetings.group_by("call", "family").agg(
        fitting=pl.col("count").filter(fits).sum() + pl.col("count").filter("complete").sum(),
        ns=pl.col("together").filter(fits).clip(0).sum(),
        meetings=fits.sum(),
        likely=(pl.col("axis") == likely).sum(),
    )


def _best_families(calls: FrameBatches, members: pl.DataFrame) -> pl.DataFrame:
    scores = calls.collect(lambda batch: _scores(batch.join(members, on="rank")))
    scores = scores.group_by("call", "family").sum()
    scores = scores.join(calls.sums("call", len=pl.len()), on="call").with_columns(
        pl.col("likely") > 0, ns=(pl.col("ns") / pl.col("meetings")).fill_nan(0)
    )
    fit = pl.col("fitting") / pl.col("len") / 2
    scores = scores.filter(fit >= fit.max().over("call") - _FIT_SLACK)
    scores = scores.filter(pl.col("ns") <= 2 * pl.col("ns").min().over("call") + _CLOCK_SLACK_NS)
    ranked = scores.sort("likely", "family", descending=[True, False])
    return ranked.unique("call", keep="first").select("call", "family")
