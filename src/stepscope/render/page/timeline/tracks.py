"""A stretch as the page holds it: thinned, and in columns of numbers."""

from collections.abc import Collection, Iterator, Mapping
from typing import cast

import numpy as np
import polars as pl
from msgspec import Raw, Struct, json

from stepscope.render.page.timeline.events import NUMBERS, TEXTS, described
from stepscope.render.page.timeline.highlights import Highlight
from stepscope.render.page.timeline.stretches import Stretch
from stepscope.render.page.timeline.texts import Texts
from stepscope.trace.columns import follow, in_blocks, ints
from stepscope.trace.intervals import Intervals, Ints, Mask, distinct, places_of
from stepscope.trace.nesting import nesting_order

# For the whole page; its tracks share them.
_EVENTS = 150_000
_STRIP_CELLS = 48_000
_OTHER_CELLS = 6_000  # of each other band
_EDGES_A_CELL = 8
_LANES = 12  # of threads, and of streams
_EXAMPLES = 1000


class Band(Struct):
    """Consecutive cells, with each part's nanoseconds in each."""

    advance: list[int]  # from one edge of a cell to the next
    parts: dict[str, list[int]]


def band(parts: Mapping[str, Intervals], steps: tuple[Ints, Ints], cells: int) -> Band | None:
    """No cell reaches over the start or the end of one of `steps`. None if all is empty."""
    drawn = Intervals.of(*steps)
    span = drawn.starts[:1].sum(), drawn.ends[-1:].sum()
    edges = [edge for time in parts.values() for edge in (time.starts, time.ends)]
    edges = [edge[slice(*np.searchsorted(edge, span))] for edge in edges]
    stride = sum(map(len, edges)) // (_EDGES_A_CELL * max(cells, 1)) + 1  # spares sorting them all
    inner = distinct(np.concatenate([steps[0], *(edge[::stride] for edge in edges)]))
    inner = inner[drawn.holds(inner)]
    cuts = distinct(np.concatenate([*steps, inner[:: len(inner) // max(cells, 1) + 1]]))
    inside = drawn.holds(cuts[:-1])
    amounts = {part: time.time_within(cuts[:-1], cuts[1:]) * inside for part, time in parts.items()}
    filled = {part: each.tolist() for part, each in amounts.items() if each.any()}
    return Band(np.diff(cuts, prepend=steps[0][0]).tolist(), filled) if filled else None


class Lane(Struct):
    label: str
    on_device: bool
    path: Band | None
    left_out: Band | None  # work that is not drawn, so that its stream does not look idle


class Track(Struct):
    """Times are nanoseconds from the stretch's origin."""

    rank: int
    lanes: list[Lane]
    # By lane and start. `above` and `forward` lead so many rows back; bit N of `marks` is set
    # where finding N is about the event. A column of zeros is left out.
    events: dict[str, Raw]
    parts: Band | None
    path: Band | None
    highlights: dict[int, Band | None]  # by finding
    count: int  # of the events in its steps
    shown: int


def track(
    stretch: Stretch,
    events: pl.DataFrame,
    highlights: Mapping[int, Highlight],
    path: pl.DataFrame,
    featured: Collection[str],
    texts: Texts,
    share: float,
) -> tuple[Track, Ints]:
    """Returns the track, and each row's number in it or -1. `featured` steps keep more."""
    marks = np.zeros(len(events), np.int32)
    for index, each in highlights.items():
        marks[each.costs > 0] |= 1 << index
    lanes = _lanes(events, stretch.trace.steps.thread)
    places, sides = np.full(len(events), -1, np.int8), events["on_device"].to_numpy()
    for on_device, lane, place in lanes.rows():
        places[(ints(events, "lane") == lane) & (sides == on_device)] = place
    events = events.with_columns(marks=marks, place=places)
    in_steps = _in_steps(events, Intervals.of(*stretch.bounds))
    priorities = _priorities(events, in_steps, stretch, featured)
    kept = _best(np.where(places >= 0, priorities, np.inf), int(_EVENTS * share))
    rows, numbers = np.flatnonzero(kept), cast(Ints, np.full(len(events), -1, np.int32))
    starts, ends = ints(events, "start")[rows], ints(events, "end")[rows]
    rows = rows[nesting_order(places[rows].astype(np.int64), starts, lambda tied: -ends[tied])]
    shown, numbers[rows] = events[rows], np.arange(len(rows))
    cells, parts = int(_OTHER_CELLS * share), stretch.trace.breakdown.parts

    def timed(rows: pl.DataFrame, cells: int) -> Band | None:
        return band({"time": Intervals.of_rows(rows)}, stretch.bounds, cells) if len(rows) else None

    path = path.with_columns(on_device=(pl.col("side") == "work") & (len(stretch.trace.device) > 0))
    left_out = events.select("start", "end", "place").filter(in_steps & ~kept & sides)
    return Track(
        rank=stretch.rank,
        lanes=[
            Lane(
                _label(lane, on_device, stretch.trace.steps.thread),
                on_device,
                timed(path.filter(lane=lane, on_device=on_device), cells // 2),
                timed(left_out.filter(place=place), cells // 2),
            )
            for on_device, lane, place in lanes.rows()
        ],
        events=_columns(shown, numbers, stretch.origin, texts),
        parts=band(parts, stretch.bounds, int(_STRIP_CELLS * share)) if parts else None,
        path=timed(path, cells),
        highlights={
            index: band({"time": each.time}, stretch.bounds, cells)
            for index, each in highlights.items()
        },
        count=int(in_steps.sum()),
        shown=int((in_steps & kept).sum()),
    ), numbers


def _in_steps(events: pl.DataFrame, steps: Intervals) -> Mask:
    found = events["drawable"].to_numpy(writable=True)
    for rows in in_blocks(len(events)):
        starts, ends = ints(events[rows], "start"), ints(events[rows], "end")
        found[rows] &= steps.time_within(starts, np.maximum(ends, starts + 1)) > 0
    return found


def _lanes(events: pl.DataFrame, training: int | None) -> pl.DataFrame:
    """The streams and threads that do most, each with its `place` from the top."""
    is_training = ~pl.col("on_device") & pl.col("lane").eq_missing(training)
    busy = (pl.col("end") - pl.col("start")).cast(pl.Float64).sum()
    calls = (pl.col("kind") == "api").any()
    drawable = events.lazy().filter("drawable")  # lazy, so that only these columns are copied
    lanes = drawable.group_by("on_device", "lane").agg(busy=busy, calls=calls).collect()
    lanes = lanes.sort(is_training, "calls", "busy", "lane", descending=True)
    lanes = lanes.filter(pl.int_range(pl.len()).over("on_device") < _LANES)
    lanes = lanes.sort(~pl.col("on_device"), ~is_training, "lane")
    return lanes.select("on_device", "lane", place=pl.int_range(pl.len(), dtype=pl.Int8))


def _label(lane: int, on_device: bool, training: int | None) -> str:
    if lane == training and not on_device:
        return "training thread"
    number = str(lane) if abs(lane) < 10**7 else f"…{str(lane)[-6:]}"
    return f"{'stream' if on_device else 'thread'} {number}"


def _priorities(
    events: pl.DataFrame, in_steps: Mask, stretch: Stretch, featured: Collection[str]
) -> np.ndarray:
    """The lower, the sooner an event is kept: an example of each name, then each step's longest.

    What an event leads to, such as its launch and that one's operator, is kept as soon.
    """
    is_featured = stretch.steps["key"].is_in(list(featured)).to_numpy()
    weights = np.where(is_featured, max(len(is_featured) / 2, 1), 1)
    starts, rows = ints(events, "start"), np.flatnonzero(in_steps)
    rows = rows[np.argsort((starts - ints(events, "end"))[rows])]
    steps = (np.searchsorted(stretch.bounds[0], starts, "right") - 1).clip(0).astype(np.int32)
    kinds = events.select(2 * pl.col("on_device").cast(pl.Int8) + (pl.col("marks") > 0)).to_series()
    priorities = np.full(len(events), np.inf)
    groups = (4 * steps + kinds.to_numpy()).astype(np.min_scalar_type(4 * len(weights)))
    for group, places in places_of(groups[rows]):
        priorities[rows[places]] = np.arange(len(places)) / weights[group // 4]
    examples = rows[events["name"].gather(rows).is_first_distinct().to_numpy()][:_EXAMPLES]
    priorities[examples] = np.arange(1, len(examples) + 1) - _EXAMPLES
    links_of = ints(events, "above"), ints(events, "forward")
    while len(rows):
        is_sooner = np.zeros(len(events), bool)
        for links in links_of:
            for block in in_blocks(len(rows)):
                targets, values = links[rows[block]], priorities[rows[block]]
                sooner = (targets >= 0) & (values < priorities[targets])
                np.minimum.at(priorities, targets[sooner], values[sooner])
                is_sooner[targets[sooner]] = True
        rows = np.flatnonzero(is_sooner)
    return priorities


def _best(priorities: np.ndarray, most: int) -> Mask:
    limit = np.partition(priorities, most)[most] if len(priorities) > most else np.inf
    return np.asarray(priorities < limit)


def _columns(shown: pl.DataFrame, numbers: Ints, origin: int, texts: Texts) -> dict[str, Raw]:
    starts, lengths = ints(shown, "start"), ints(shown, "end") - ints(shown, "start")

    def columns() -> Iterator[tuple[str, Ints]]:
        yield "lane", ints(shown, "place")
        yield "advance", np.diff(starts, prepend=origin)
        for name in ("above", "forward"):
            targets = follow(numbers, ints(shown, name))
            yield name, np.where(targets >= 0, np.arange(len(shown)) - targets, 0)
        told, longest_first = described(shown, texts.short_names), np.argsort(-lengths)
        yield from ((n, ints(told, n, 0)) for n in (*NUMBERS, "marks") if told[n].count())
        yield from ((n, texts.numbers(told[n], longest_first)) for n in TEXTS if told[n].count())

    listed = {name: Raw(json.encode(each.tolist())) for name, each in columns() if each.any()}
    return listed | {"length": Raw(json.encode(lengths.tolist()))}
