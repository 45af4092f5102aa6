"""A stretch's host and device events as one table, with all that the event panel tells.

The host's rows come first, so a host row keeps its number. -1 stands for no row.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from stepscope.analysis.job.job import Job
from stepscope.analysis.rank.kernels import unknown_calls
from stepscope.render.page.timeline.stretches import Stretch
from stepscope.trace import vocabulary
from stepscope.trace.columns import follow, ints, named, of_kind, rewrite, take
from stepscope.trace.derived.attribution import MODULE_FRAME, PHASES, Labels
from stepscope.trace.derived.collectives import collective_rows, communicates_on_device
from stepscope.trace.intervals import Ints
from stepscope.trace.kernels.classes import CLASSES
from stepscope.trace.kernels.names import demangled
from stepscope.trace.nesting import innermost
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.schema import conform

TEXTS = (
    *("kind", "short", "name", "class", "phase", "region"),
    *("collective", "shapes", "dtypes", "scope"),
)
NUMBERS = ("is_region", "bytes", "elements", "flops", "instance", "wait", "awaited")
_KINDS = pl.Series(
    ["operator", "range", "python", "api", "input", "communication"], dtype=pl.Categorical
)
_USED_WHOLE = ("name", "start", "end", "lane", "above", "forward")  # as arrays, in one piece
_SHAPES_SHOWN = 16
_TENSOR_TYPE = re.compile(r'"(c10::|[a-z])[^"]+"')  # the types of other inputs are capitalised


def arrivals(job: Job, ranks: list[int]) -> pl.DataFrame:
    """Their matched collectives: who was `awaited`, and how `late` a rank came after most."""
    by_arrival = pl.col("rank", "start").sort_by("start", "rank")
    middle = pl.col("start").list.get((pl.col("start").list.len() - 1) // 2)

    def of_batch(rows: pl.DataFrame) -> pl.DataFrame:
        order = rows.drop_nulls("instance").group_by("instance").agg(by_arrival)
        order = order.select("instance", awaited=pl.col("rank").list.last(), typical=middle)
        own = rows.filter(pl.col("rank").is_in(ranks)).join(order, on="instance")
        late = pl.col("start") - pl.col("typical")
        return own.select("rank", "start", "instance", "wait", "awaited", late=late)

    return job.matching.rows.collect(of_batch)


def event_table(job: Job, stretch: Stretch, matched: pl.DataFrame) -> pl.DataFrame:
    """`above` is the row that encloses or launched an event; `matched` is from `arrivals`."""
    trace = stretch.trace
    sides = _host(trace), _device(trace)
    schema = {**sides[0].schema, **sides[1].schema}
    events = pl.concat(conform(side, schema) for side in sides)
    events = events.with_columns(events.select(_USED_WHOLE).rechunk())
    work, classes = trace.compute, np.full(len(events), -1)
    classes[work_rows(trace)] = work.classes
    if not work.on_device and trace.breakdown.parts:
        classes[unknown_calls(trace)] = CLASSES.index("other")
    events = events.hstack([take(pl.Series("class", CLASSES, pl.Categorical), classes)])
    offset = job.matching.offsets.get(stretch.rank, 0)
    calls = trace.collectives.select(
        "collective", pl.col("start") + offset, size="bytes", elements="elements"
    ).join(
        matched.filter(rank=stretch.rank).unique("start"),
        on="start",
        how="left",
        maintain_order="left",
    )
    at = np.full(len(events), -1)
    if len(calls):
        at[collective_rows(trace) + len(trace.host) * communicates_on_device(trace)] = np.arange(
            len(calls)
        )
    # In the page's numbers, 0 stands for none.
    calls = calls.drop("rank", "start").with_columns(
        pl.col("instance", "awaited").cast(pl.Int32) + 1
    )
    return events.hstack([take(column, at) for column in calls])


def work_rows(trace: RankTrace) -> Ints:
    """The rows of the trace's compute work."""
    return trace.compute.row + len(trace.host) * trace.compute.on_device


def described(events: pl.DataFrame, short_names: Mapping[str, str]) -> pl.DataFrame:
    """Adds the texts as people read them. That is slow, so it is for the kept events alone."""
    work = events.select(pl.when("on_device").then("name")).to_series()
    return events.with_columns(
        bytes=pl.coalesce("size", "bytes"),
        name=pl.coalesce(rewrite(work, demangled), "name"),
        short=rewrite(work, short_names.__getitem__),
        shapes=rewrite(events["shapes"], _shapes),
        dtypes=rewrite(events["dtypes"], _dtypes),
    )


def _host(trace: RankTrace) -> pl.DataFrame:
    host, found = trace.host, trace.attribution
    is_frame, is_module = of_kind(host, "python"), named(host, MODULE_FRAME)
    is_of_kind = [
        of_kind(host, "operator"),
        of_kind(host, "range") | (is_frame & is_module),
        is_frame,
        of_kind(host, "api"),
        trace.input_rows,
        named(host, vocabulary.HOST_COLLECTIVE),
    ]
    kinds = np.select([*is_of_kind[4:], *is_of_kind[:4]], [4, 5, 0, 1, 2, 3])
    # The frames of torch and the standard library would bury the user's own.
    drawable = ~is_frame | is_module | named(host, vocabulary.USER_FRAME)
    parents = ints(host, "parent")
    return host.select(
        *("name", "start", "end", "shapes", "dtypes", "forward"),
        *_labels(found.host),
        kind=_KINDS.gather(kinds),
        lane=pl.col("thread").fill_null(0),
        on_device=False,
        drawable=drawable,
        above=follow(innermost(parents, drawable), parents),
        is_region=found.is_anchor & (kinds != 0),
    )


def _device(trace: RankTrace) -> pl.DataFrame:
    return trace.device.select(
        *("name", "start", "end", "bytes", "flops"),
        *_labels(trace.attribution.device),
        kind=pl.col("kind").cast(pl.Categorical),
        lane=pl.col("stream").fill_null(0),
        on_device=True,
        drawable=True,
        above=pl.col("launch").cast(pl.Int32),
        scope="framework_name",
    )


def _labels(labels: Labels) -> Iterator[pl.Series]:
    yield labels.frame()["region"]
    # All that is not known to be more passes for forward, the optimizer too.
    later = np.where(labels.phase > 0, labels.phase, -1)
    yield take(pl.Series("phase", PHASES, pl.Categorical), later)


def _shapes(recorded: str) -> str:
    """ "[[8,64],[],[[2],[3]]]" as "8×64 2 3"."""
    shapes = [sizes.replace(",", "×") for sizes in re.findall(r"\[([-\d,]+)\]", recorded)]
    more = len(shapes) - _SHAPES_SHOWN
    return " ".join(shapes[:_SHAPES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _dtypes(recorded: str) -> str:
    names = (name for name in recorded.strip("[]").split(",") if _TENSOR_TYPE.fullmatch(name))
    return ", ".join(dict.fromkeys(name.strip('"').removeprefix("c10::") for name in names))
