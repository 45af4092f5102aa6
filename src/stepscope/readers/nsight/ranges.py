"""NVTX ranges, among them those that PyTorch writes around each operator."""

import polars as pl

from stepscope.readers.nsight.export import NsightDatabase
from stepscope.trace.schema import HOST_KIND

_RANGE_TYPES = "eventType IN (59, 60, 70, 71)"  # push/pop and start/end, live or from NVTXT files
_DOMAIN_TYPE = "eventType = 75"
# PyTorch appends ", seq = 7, op_id = 9, sizes = [[8, 4], []], input_op_ids = [(3,0), (0,-1)]".
_DETAILS = r", (?:(?:stashed )?seq = \d|op_id = \d|sizes = \[).*"
_NODE = "autograd::engine::evaluate_function: "
_OPERATOR = (
    r"^(?:aten|autograd|torch|prims?|c10d|_c10d_functional|fsdp|inductor)::"
    r"|^(?:detach_?|record_param_comms)$"
)


def read_ranges(export: NsightDatabase, last_call_ns: int) -> pl.DataFrame:
    ranges = export.read_events(
        "NVTX_EVENTS",
        "globalTid",
        _RANGE_TYPES,
        lambda piece: _split_text(_with_text(export, piece)),
        start="start",
        end="end",
        domain="domainId",
        text="text",
        text_id="textId",
    )
    ranges = ranges.with_columns(end=pl.when(~_left_open(export, last_call_ns)).then("end"))
    ranges = export.keep_whole(ranges, "NVTX range")
    return _tell_domains_apart(export, _mark_operators(ranges))


def _left_open(export: NsightDatabase, last_call_ns: int) -> pl.Expr:
    """nsys stamps a range that is open at exit by the system's clock, not the session's."""
    clock = export.read("TARGET_INFO_SESSION_START_TIME", ns="systemClockNs")["ns"].drop_nulls()
    length = export.read("ANALYSIS_DETAILS", ns="duration")["ns"].drop_nulls()
    if clock.is_empty() or clock[0] <= 0:
        return pl.lit(False)
    # A session can outlast the time that the system had been up before it.
    is_late = pl.col("end") > last_call_ns + int(clock[0]) // 2
    return is_late & (pl.col("start") >= pl.lit(max(clock[0], *length, 0)))


def _with_text(export: NsightDatabase, rows: pl.DataFrame) -> pl.DataFrame:
    registered = export.look_up(rows["text_id"])
    return rows.with_columns(text=pl.coalesce("text", registered, pl.lit("(unnamed)")))


def _split_text(rows: pl.DataFrame) -> pl.DataFrame:
    text = pl.col("text")
    # Finding a match is many times faster than finding its groups.
    sizes = text.str.extract(r", sizes = \[[\[\]0-9, -]*\]", 0).str.strip_prefix(", sizes = ")
    sequence = text.str.extract(r"seq = [0-9]+", 0).str.strip_prefix("seq = ")
    return rows.with_columns(
        name=text.str.replace(_DETAILS, "").cast(pl.Categorical),
        sequence=sequence.cast(pl.Int64, strict=False),
        shapes=sizes.str.replace_all(" ", "", literal=True).cast(pl.Categorical),
        has_id=text.str.contains(", op_id = ", literal=True),
    ).drop("text", "text_id")


def _mark_operators(ranges: pl.DataFrame) -> pl.DataFrame:
    names = ranges["name"].unique().cast(pl.String)
    wrappers = names.filter(names.str.starts_with(_NODE))
    nodes = pl.concat(
        [wrappers.str.strip_prefix(_NODE), names.filter(names.str.contains(r"Backward\d*$"))]
    )

    def named(chosen: pl.Series) -> pl.Expr:
        return pl.col("name").is_in(chosen.cast(pl.Categorical).implode())

    # record_function's ranges get an op_id too, but have no namespace.
    is_operator = (
        pl.col("sequence").is_not_null()
        | named(names.filter(names.str.contains(_OPERATOR)))
        | (pl.col("has_id") & named(names.filter(names.str.contains(r"^\w+::"))))
    )
    kind = pl.when(is_operator).then(pl.lit("operator")).otherwise(pl.lit("range"))
    return ranges.with_columns(
        kind=kind.cast(HOST_KIND),
        backward=pl.when(pl.col("sequence").is_not_null()).then(named(nodes) | named(wrappers)),
    ).drop("has_id")


def _tell_domains_apart(export: NsightDatabase, ranges: pl.DataFrame) -> pl.DataFrame:
    """A name that several domains use becomes "domain:name", except in the default domain."""
    domains = export.read_events(
        "NVTX_EVENTS", "globalTid", _DOMAIN_TYPE, domain="domainId", text="text", text_id="textId"
    )
    key = ["process", "domain"]
    domains = _with_text(export, domains).unique(key).select(*key, "text")
    used = ranges.select(*key, "name").unique().join(domains, on=key, how="left")
    renamed = used.filter(pl.col("text").n_unique().over("name") > 1).select(
        *key, "name", full=pl.format("{}:{}", "text", "name").cast(pl.Categorical)
    )
    if renamed.is_empty():
        return ranges.drop("domain")
    ranges = ranges.join(renamed, on=[*key, "name"], how="left")
    return ranges.with_columns(name=pl.coalesce("full", "name")).drop("domain", "full")
