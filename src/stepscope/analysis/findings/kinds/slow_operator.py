"""The `slow_operator` finding: large operators that run far below what their device can do."""

import re

import polars as pl
from msgspec import Struct

from stepscope.analysis.findings.finding import Finding, Fix, Shares
from stepscope.analysis.job.job import Job
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.rank.calls import KEYS, add_up
from stepscope.analysis.rank.roofline import in_steps, with_peaks
from stepscope.analysis.replay.changes import Change, Scale
from stepscope.common.causes import CAUSES, WORTHWHILE_SHARE
from stepscope.common.text import format_ms
from stepscope.trace.columns import Row

# Cautious shares of the paper figures that library kernels reach on large, aligned shapes.
_ATTAINABLE = {"matmul": 0.5, "convolution": 0.3}
_ATTAINABLE_BANDWIDTH = 0.6
_CALL_NS = 10_000  # to start and drain a kernel
_LARGE_NS = 50_000  # a call
_LARGE_SIZE = 256  # thinner matrices cannot fill a device, whatever the kernel
_SMALLEST_PADDED = 64
_SLOWER = {"unaligned": 1.4, "unknown": 2.5}  # times the attainable time
_VOCABULARY = 10_000  # a size from which it is likely to be one
_SHARED_SHARE = 0.25  # beyond this, other work on the device may be why it is slow
_XLA_MATMUL = re.compile(r"convolution|dot|gemm")
# `fix` is a key of `_FIXES`, and `factor` the attainable time over the measured one.
_DIAGNOSIS = {"reason": pl.String(), "fix": pl.String(), "factor": pl.Float64()}

_MESSAGES = {
    "unaligned": "Matmuls with sizes that tensor cores handle badly take {time}.",
    "unknown": "Large operators that run far below the device's limits take {time}.",
}
_FIXES = {
    "unaligned": Fix("pad_size", "Pad that size to a multiple of 64."),
    "vocabulary": Fix(
        "pad_vocabulary", "Pad that size to a multiple of 64, as is usual for a vocabulary."
    ),
    "xla": Fix(
        "bf16_aligned",
        "Use bf16 at the default matmul precision, and sizes that are multiples of 128.",
    ),
    "unknown": Fix(
        "time_alone",
        "Time those shapes alone. If they are quick there, check the device's clocks and who else "
        "uses it; if not, try autotuning or another precision.",
    ),
}


class SlowOperator(Struct):
    name: str
    shapes: str | None
    dtype: str | None
    ms: float
    flops_per_s: float


class Factor(Struct):
    operator: str
    factor: float


class SlowOperators(Struct):
    reason: str
    operators: list[SlowOperator]
    scales: list[Factor]


def find(job: Job) -> list[Finding]:
    if not job.timed_ranks:
        return []
    return find_slow_operators(job.table_parts("roofline"), mean_ms(job.steps, "time"))


def find_slow_operators(parts: pl.DataFrame, step_ms: float) -> list[Finding]:
    """`parts` are those of `table roofline`."""
    if parts.is_empty() or not step_ms:
        return []
    rows = with_peaks(in_steps(parts)).drop_nulls(["peak", "bandwidth"])
    # Judged over all ranks: an operator that is slow on one rank only makes a straggler.
    keys = [*KEYS, "device", "peak", "bandwidth"]
    shapes = add_up(rows, keys).filter(pl.col("ns") >= _LARGE_NS * pl.col("count"))
    slow = [row | found for row in shapes.iter_rows(named=True) if (found := _diagnose(row))]
    if not slow:
        return []
    schema = {**rows.select(keys).schema, **_DIAGNOSIS}
    rows = rows.join(pl.DataFrame(slow, schema=schema), on=keys, how="left", nulls_equal=True)
    findings = (_finding(reason, rows, step_ms) for reason in _MESSAGES)
    return [finding for finding in findings if finding]


def _diagnose(row: Row) -> Row | None:
    """Returns the columns of `_DIAGNOSIS`, if the row's operator is slow."""
    # A TPU runs matmuls as convolutions, and names them so.
    is_xla = row["shapes"] is None and bool(_XLA_MATMUL.search(row["family"] or ""))
    family = "convolution" if is_xla else row["family"]
    if family not in _ATTAINABLE or row["bytes"] is None:
        return None

    def judged(reason: str, fix: str) -> Row | None:
        arithmetic = row["flops"] / (_ATTAINABLE[family] * row["peak"])
        traffic = row["bytes"] / (_ATTAINABLE_BANDWIDTH * row["bandwidth"])
        factor = (1e9 * max(arithmetic, traffic) + _CALL_NS * row["count"]) / row["ns"]
        is_slow = factor * _SLOWER[reason] <= 1
        return {"reason": reason, "fix": fix, "factor": factor} if is_slow else None

    if is_xla:
        return judged("unknown", "xla")
    # fp32 is the `precision` finding's.
    if family != "matmul" or row["is_plain_fp32"] or row["shared_ns"] > _SHARED_SHARE * row["ns"]:
        return None
    smallest = row["smallest"] or 0
    if row["unaligned"] and smallest >= _SMALLEST_PADDED and row["dtype"] != "fp32":
        return judged("unaligned", "vocabulary" if row["unaligned"] >= _VOCABULARY else "unaligned")
    return judged("unknown", "unknown") if smallest >= _LARGE_SIZE else None


def _finding(reason: str, rows: pl.DataFrame, step_ms: float) -> Finding | None:
    is_slow = pl.col("reason").eq_missing(reason)
    saved = (pl.col("step_ns") * (1 - pl.col("factor"))).round().cast(pl.Int64)
    rows = rows.with_columns(saved=pl.when(is_slow).then(saved).otherwise(0))
    worthwhile = WORTHWHILE_SHARE * step_ms * 1e6 * pl.col("rank_steps")
    rows = rows.filter(pl.col("saved").sum().over("rank") >= worthwhile)
    if rows.is_empty():
        return None
    ranks = rows.unique("rank").sort("rank")
    steps, slow = int(ranks["rank_steps"].sum()), rows.filter(is_slow)
    ms = int(slow["step_ns"].sum()) / steps / 1e6
    worst = add_up(slow, ["name", "shapes", "dtype", "unaligned", "peak", "fix"]).head(5).to_dicts()
    scales = rows.group_by(operator="name").agg(
        factor=1 - pl.col("saved").sum() / pl.col("step_ns").sum()
    )
    operators = [_operator(row, steps) for row in worst]
    factors = [Factor(*row) for row in scales.filter(pl.col("factor") < 1).sort("operator").rows()]
    per_step = "a step" if rows["has_markers"].any() else "in all"
    return Finding(
        kind="slow_operator",
        ranks=ranks["rank"].to_list(),
        saving_ms=int(slow["saved"].sum()) / steps / 1e6,
        message=_MESSAGES[reason].format(time=f"{format_ms(ms)} {per_step} ({ms / step_ms:.0%})"),
        evidence=[_evidence(reason, *each) for each in zip(operators[:2], worst, strict=False)],
        fix=_FIXES[worst[0]["fix"]],
        details=SlowOperators(reason, operators, factors),
        assumption="they reach the rate that library kernels do on large, aligned shapes",
        problem=CAUSES["compute"].problem,
        shares=Shares(0.2, 1, 1.1),
        cause="compute",
        change=Change(scale=tuple(Scale.of_operator(f.operator, f.factor) for f in factors)),
        names=tuple(operator.name for operator in operators[:2]),
    )


def _operator(row: Row, steps: int) -> SlowOperator:
    ms, rate = row["step_ns"] / steps / 1e6, row["flops"] / row["ns"] * 1e9
    return SlowOperator(row["name"], row["shapes"], row["dtype"], ms, rate)


def _evidence(reason: str, operator: SlowOperator, row: Row) -> str:
    rate = operator.flops_per_s
    text = f"{row['name']} {row['shapes'] or ''}".strip()
    text += f": {format_ms(operator.ms)} at {rate / 1e12:,.1f} TFLOP/s"
    text += f", {rate / row['peak']:.0%} of the peak"
    return f"{text}, with a size of {row['unaligned']}" if reason == "unaligned" else text
