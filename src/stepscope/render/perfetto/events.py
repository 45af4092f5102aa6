"""Rows of the trace tables as Chrome trace events, under the names that PyTorch gives them."""

from decimal import Decimal

import msgspec
import polars as pl

from stepscope.trace.columns import DistinctTexts
from stepscope.trace.export_schema import WorkLabels

SEPARATOR = ",\n"  # of events
_HOST_CATEGORIES = {
    "operator": "cpu_op",
    "range": "user_annotation",
    "python": "python_function",
    "api": "cuda_runtime",
}
_WORK_CATEGORIES = {"memcpy": "gpu_memcpy", "memset": "gpu_memset", "graph": "gpu_graph"}
_LABELS = {"region": "region", "phase": "phase"}
_HOST_ARGS = {
    **_LABELS,
    "correlation": "correlation",
    "sequence": "Sequence number",
    "forward_thread": "Fwd thread id",
}
_HOST_LISTS = {"shapes": "Input Dims", "dtypes": "Input type", "arguments": "Concrete Inputs"}
_WORK_ARGS = {
    **_LABELS,
    "correlation": "correlation",
    "stream": "stream",
    "bytes": "bytes",
    "collective": "Collective name",
    "elements": "In msg nelems",
    "dtype": "dtype",
    "group": "Process Group Name",
    "group_size": "Group size",
    "group_ranks": "Process Group Ranks",
}
_WAIT_ARGS = {
    "correlation": "correlation",
    "stream": "stream",
    "on_stream": "wait_on_stream",
    "on_correlation": "wait_on_cuda_event_record_corr_id",
}
_MEMORY_ARGS = {
    "bytes": "Bytes",
    "address": "Addr",
    "allocated": "Total Allocated",
    "reserved": "Total Reserved",
}


def host_events(rows: pl.DataFrame) -> pl.Series:
    """Returns the JSON of each event, as the functions below do."""
    # PyTorch tells the backward side by this id, which other formats do not record.
    rows = rows.with_columns(pl.col("forward_thread").fill_null(pl.when("backward").then(1)))
    lists = [
        _text(f'"{key}":', pl.col(name).cast(pl.String).replace("", None))
        for name, key in _HOST_LISTS.items()
        if rows[name].count()
    ]
    category = pl.col("kind").replace_strict(_HOST_CATEGORIES, return_dtype=pl.String)
    return _slices(rows, category, _args(rows, _HOST_ARGS) + lists)


def work_events(rows: pl.DataFrame) -> pl.Series:
    labels = _args(rows, {name: name for name in WorkLabels.__struct_fields__})
    own = _text('"stepscope":{', _listed(labels), "}")
    category = pl.col("category").cast(pl.String).replace_strict(_WORK_CATEGORIES, default="kernel")
    return _slices(rows, category, [*_args(rows, _WORK_ARGS), own])


def wait_events(rows: pl.DataFrame) -> pl.Series:
    return _slices(rows, pl.lit("cuda_sync"), _args(rows, _WAIT_ARGS))


def derived_events(rows: pl.DataFrame, category: str) -> pl.Series:
    """Slices for people alone: no reader takes these categories for work."""
    shown = {name: name for name in rows.columns if name.endswith("_ms")}
    return _slices(rows, pl.lit(category), _args(rows, shown))


def memory_events(rows: pl.DataFrame) -> pl.Series:
    on_device, place = pl.col("on_device"), _place("time")
    args = _listed([*_args(rows, _MEMORY_ARGS), _text('"Device Type":', on_device.cast(pl.Int8))])
    instant = _text('{"ph":"i","s":"t","name":"[memory]"', *place, ',"args":{', args, "}}")
    name = pl.when(on_device).then(pl.lit("device")).otherwise(pl.lit("host"))
    totals = _listed(_args(rows, {"allocated": "allocated", "reserved": "reserved"}))
    counter = _text('{"ph":"C","name":"', name, ' bytes"', *place, ',"args":{', totals, "}}")
    return _pairs(rows, instant, pl.when(totals != "").then(counter))


def arrow_events(rows: pl.DataFrame) -> pl.Series:
    """Each end binds to the slice that is open on its track at its time."""
    arrow = ',"cat":"ac2g","name":"launch","id":', pl.col("id"), ',"bp":"e"'
    begins = _text('{"ph":"s"', *arrow, *_place("start", "_launch"), "}")
    return _pairs(rows, begins, _text('{"ph":"f"', *arrow, *_place("start"), "}"))


def _slices(rows: pl.DataFrame, category: pl.Expr, args: list[pl.Expr]) -> pl.Series:
    name = _json(rows["name"]).fill_null('""')
    length = _micros(pl.col("end") - pl.col("start"))
    head = '{"ph":"X","cat":"', category, '","name":', name, *_place("start"), ',"dur":', length
    return rows.select(_text(*head, ',"args":{', _listed(args), "}}")).to_series()


def _pairs(rows: pl.DataFrame, first: pl.Expr, second: pl.Expr) -> pl.Series:
    both = pl.concat_str(first, second, separator=SEPARATOR, ignore_nulls=True)
    return rows.select(both).to_series()


def _place(time: str, suffix: str = "") -> tuple[pl.Expr | str, ...]:
    pid, tid, ns = (pl.col(column + suffix) for column in ("pid", "tid", time))
    return ',"pid":', pid, ',"tid":', tid, ',"ts":', _micros(ns)


def _args(rows: pl.DataFrame, keys: dict[str, str]) -> list[pl.Expr]:
    """The members of a JSON object. Where a value is null, so is its member."""
    return [
        _json(rows[column], f'"{key}":') for column, key in keys.items() if rows[column].count()
    ]


def _json(column: pl.Series, before: str = "") -> pl.Expr:
    if column.dtype.is_numeric():
        return _text(before, pl.col(column.name))
    texts = DistinctTexts(column.cast(pl.Categorical) if column.dtype == pl.String else column)
    return pl.lit(texts.mapped(lambda text: before + msgspec.json.encode(text).decode(), pl.String))


def _listed(members: list[pl.Expr]) -> pl.Expr:
    return pl.concat_str(members, separator=",", ignore_nulls=True) if members else pl.lit("")


def _text(*pieces: pl.Expr | str) -> pl.Expr:
    return pl.concat_str(pl.lit(piece) if isinstance(piece, str) else piece for piece in pieces)


def _micros(ns: pl.Expr) -> pl.Expr:
    """As a decimal, because a float cannot hold hours to the nanosecond."""
    return ns * pl.lit(Decimal("0.001"))
