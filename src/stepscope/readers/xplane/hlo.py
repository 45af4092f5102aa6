"""What XLA's operators are, and which of them only hold others."""

import math
import re

import numpy as np
import polars as pl

from stepscope.trace.columns import ints, reordered
from stepscope.trace.nesting import nesting_order
from stepscope.trace.schema import WORK_KIND

# HLO's opcodes, and the JAX primitives after which newer versions name the operators.
_COLLECTIVE = (
    r"(?:ragged[-_])?all[-_](?:reduce|gather|to[-_]all)|reduce[-_]scatter|async-collective"
    r"|collective[-_](?:permute|broadcast)|psum|pmax|pmin|ppermute|send|recv"
)
_COPY = r"^(?:copy$|host |infeed|outfeed)|-(?:start|update|done)$"
_SAYS_LITTLE = r"^(?:async-|custom)"  # categories that leave it to the operator's name
_CONTROL_FLOW = r"^(?:while|call|closed_call|cond|conditional)(?:\.|$)"
_SHAPE = re.compile(r"\b([a-z]+\d\w*|pred)\[([0-9,]{0,200})\]")
_GROUPS = re.compile(r"replica_groups=(?:\{\{([0-9,]+)\}|\[\d+,(\d{1,9})\])")
_DTYPES = {
    "bf16": "BFloat16",
    "f16": "Half",
    "f32": "Float",
    "f64": "Double",
    "s8": "Char",
    "u8": "Byte",
    "s32": "Int",
    "s64": "Long",
    "pred": "Bool",
}
# TPU operators follow one another by about a nanosecond, in a loop or outside one.
_LEAST_GAP_NS = 20


def is_collective(name: pl.Expr) -> pl.Expr:
    return name.str.contains(rf"^(?:{_COLLECTIVE})(?:_invariant)?(?:$|[-. ])")


def is_control_flow(name: pl.Expr) -> pl.Expr:
    return name.str.contains(_CONTROL_FLOW)


def work_kind(name: pl.Expr, category: pl.Expr, text: pl.Expr) -> pl.Expr:
    """The wait in a `*-done` operator is for a collective or else for a transfer."""
    by_name = category.is_null() | category.str.contains(_SAYS_LITTLE)
    opcode = name.str.replace(r"\..*", "")
    is_wait = opcode.str.contains(r"-(?:start|update|done)$")
    communicates = (
        is_collective(category)
        | (by_name & is_collective(name))
        | (by_name & is_wait & text.str.contains(rf"%(?:{_COLLECTIVE})[-_.]"))
        | (category.str.starts_with("host ") & text.str.contains("megascale", literal=True))
    )
    return (
        pl.when(communicates)
        .then(pl.lit("communication", WORK_KIND))
        .when(category.str.contains(_COPY) | (by_name & is_wait))
        .then(pl.lit("copy", WORK_KIND))
        .otherwise(pl.lit("compute", WORK_KIND))
    )


def describe_collective(text: str) -> tuple[int | None, str | None, int | None]:
    """Elements, dtype and group size, from an operator's HLO text."""
    groups = _GROUPS.search(text)
    size = groups and (groups[1].count(",") + 1 if groups[1] else int(groups[2]))
    output, _, inputs = re.sub(r" [a-z-]+\(", "\0", text.partition(" = ")[2], count=1).partition(
        "\0"
    )
    sides = [_SHAPE.findall(side) for side in (output, inputs)]
    dtypes = {dtype for side in sides for dtype, _ in side}
    elements = max(
        sum(math.prod(map(int, re.findall(r"\d+", dims))) for _, dims in side) for side in sides
    )
    if len(dtypes) != 1 or elements >> 63:
        return None, None, size
    return elements, _DTYPES.get(dtypes.pop()), size


def holds_others(operators: pl.DataFrame) -> pl.DataFrame:
    """Adds `holds`: whether the next operator on the same stream lies inside this one.

    Of two with the same times, the outer is the one whose `controls` is true.
    """
    start, end = pl.col("start"), pl.col("end")
    # An operator that rounds to no time at all may touch its neighbour, but is not inside it.
    operators = operators.with_columns(instant=start == end)
    streams, starts, ends = (ints(operators, column) for column in ("stream", "start", "end"))
    controls = operators["controls"].fill_null(True).to_numpy()
    order = nesting_order(streams, starts, lambda rows: 2 * (starts - ends)[rows] - controls[rows])
    ordered = reordered(operators, order[np.argsort((starts == ends)[order], kind="stable")])
    same_stream = pl.col("stream").shift(-1) == pl.col("stream")
    holds = (
        same_stream
        & (end.shift(-1) <= end)
        & (start.shift(-1) < end)
        & ~pl.col("instant").shift(-1)
    )
    return ordered.with_columns(holds=holds.fill_null(False)).drop("instant")


def flatten(operators: pl.DataFrame) -> pl.DataFrame:
    """Replaces loops and calls by the time between their operators, so nothing counts twice."""
    leaves, holders = operators.filter(~pl.col("holds")), operators.filter("holds")
    if holders.is_empty():
        return leaves
    reached = pl.col("end").cum_max()
    outermost = holders.sort("start", "end", descending=[False, True]).filter(
        (pl.col("end") > reached.shift(1)).fill_null(True)
    )
    edges = pl.concat([outermost["start"], outermost["end"]])
    gaps = (
        pl.concat([leaves.select("start", "end"), pl.DataFrame({"start": edges, "end": edges})])
        .sort("start")
        .select(start=reached, end=pl.col("start").shift(-1))
        .filter(pl.col("end") - pl.col("start") >= _LEAST_GAP_NS)
    )
    own_time = (
        gaps.join_asof(
            outermost.drop("flops", "bytes", strict=False), on="start", suffix="_of_holder"
        )
        .filter(pl.col("end") <= pl.col("end_of_holder"))
        .drop("end_of_holder")
        .with_columns(name=pl.format("{} (between its operators)", "name").cast(pl.Categorical))
    )
    return pl.concat([leaves, own_time], how="diagonal")
