"""The report's `meter`, from a job's logs."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any, cast

import polars as pl
from msgspec import Struct

from stepscope.analysis.model.mesh import Mesh
from stepscope.analysis.model.statistics import Times, to_ms
from stepscope.common.metrics import FIGURES, REDUCTIONS, Metric
from stepscope.trace.meter_schema import AMOUNT, REGION, MeterLog

_USUAL_AMOUNTS = ("samples", "tokens", "bytes")
_FLOPS = {"model_flops": "mfu", "hardware_flops": "hfu"}
_TIME = pl.col("time_ns").cast(pl.Float64)
_IS_TIMED = pl.col("excluded").is_null()


class MeteredRegion(Struct):
    name: str  # "outer/inner" for one inside another
    mean_ms: float  # in a timed step, with those in which it did not run
    share: float


def _regions(logs: list[MeterLog]) -> list[MeteredRegion]:
    """Means over the ranks that have the region, the longest first."""
    sums: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for log in (log for log in logs if log.regions):
        steps = log.steps
        is_timed = steps["excluded"].is_null()
        whole = float(steps["time_ns"].filter(is_timed).cast(pl.Float64).sum())
        for name in log.regions:
            if (times := steps[REGION + name].filter(is_timed)).count() and whole:
                sums[name].append((float(times.cast(pl.Float64).sum()), whole, len(times)))
    totals = {name: [sum(each) for each in zip(*rows, strict=True)] for name, rows in sums.items()}
    regions = [MeteredRegion(n, ns / count / 1e6, ns / of) for n, (ns, of, count) in totals.items()]
    return sorted(regions, key=lambda region: -region.mean_ms)


class _Figures(Struct, kw_only=True):
    """What is given of each rank, and of the job."""

    steps: int
    step_time_ms: Times
    profiled_step_time_ms: float | None
    device: str | None
    dtype: str | None
    peak_flops: float | None
    model_flops_per_step: float | None
    model_flops_per_s: float | None
    mfu: float | None
    hardware_flops_per_step: float | None
    hardware_flops_per_s: float | None
    hfu: float | None
    padding_fraction: float | None
    rates: dict[str, float | None]  # by amount; in the JSON, keys such as `tokens_per_s`
    metrics: dict[str, Any]  # by the keys of `FIGURES`, which the JSON has beside the others

    @property
    def input_wait_ms(self) -> float | None:
        return cast(float | None, self.metrics["input_wait_ms"])

    @property
    def gc_ms(self) -> float | None:
        return cast(float | None, self.metrics["gc_ms"])

    @property
    def peak_memory_bytes(self) -> int | None:
        return cast(int | None, self.metrics["peak_memory_bytes"])


class MeteredRank(_Figures, kw_only=True):
    rank: int
    source: str
    host: str | None
    device_memory_bytes: int | None
    attempts: int


class Pause(Struct):
    name: str
    count: int
    total_ms: float


class MeterSummary(_Figures, kw_only=True):
    amounts: list[str]
    mfu_unknown: str | None
    pauses: list[Pause]
    regions: list[MeteredRegion]
    ranks: list[MeteredRank]


def timed_steps(log: MeterLog, *columns: str) -> pl.DataFrame:
    """The steps that statistics use: no warm-up, and none slowed by counting or a profiler.

    Naming the columns spares a long log's others from being read.
    """
    steps = log.steps
    return (steps[columns] if columns else steps).filter(steps["excluded"].is_null())


def summarise(logs: list[MeterLog], mesh: Mesh | None = None) -> MeterSummary | None:
    """Rates are the job's sums. FLOPs, MFU and waits are for one rank, as means over ranks."""
    if not logs:
        return None
    amounts = _amounts(logs)
    ranks = [_summarise_rank(log, amounts) for log in logs]
    means = ["peak_flops", "padding_fraction"]
    for name, share in _FLOPS.items():
        means += [f"{name}_per_step", f"{name}_per_s", share]

    def known(key: str) -> list[Any]:
        return [value for rank in ranks if (value := getattr(rank, key)) is not None]

    def summed(name: str) -> float | None:
        shares = _shares(logs, mesh, name)
        pairs = zip((rank.rates[name] for rank in ranks), shares, strict=True)
        rates = [rate * share for rate, share in pairs if rate is not None]
        return sum(rates) if rates else None

    return MeterSummary(
        steps=max(known("steps")),
        step_time_ms=Times.of(_times(logs, _IS_TIMED)),
        profiled_step_time_ms=to_ms(_times(logs, pl.col("excluded") == "profiled").mean()),
        **{key: fmean(known(key)) if known(key) else None for key in means},
        rates={name: summed(name) for name in amounts},
        amounts=amounts,
        device=next(iter(known("device")), None),
        dtype=next(iter(known("dtype")), None),
        mfu_unknown=None if known("mfu") else _why_no_mfu(ranks, logs),
        metrics={key: _over_ranks(key, ranks) for key in FIGURES},
        pauses=_pauses(logs),
        regions=_regions(logs),
        ranks=ranks,
    )


def _over_ranks(key: str, ranks: list[MeteredRank]) -> float | None:
    known = [value for rank in ranks if (value := rank.metrics[key]) is not None]
    return REDUCTIONS[FIGURES[key].over_ranks](known) if known else None


def _over_steps(metric: Metric) -> pl.Expr:
    column = pl.col(metric.column)
    figure = column.max() if metric.over_steps == "max" else column.filter(_IS_TIMED).mean()
    return figure / metric.divisor if metric.divisor > 1 else figure


def _amounts(logs: list[MeterLog]) -> list[str]:
    return list(dict.fromkeys([*_USUAL_AMOUNTS, *(name for log in logs for name in log.amounts)]))


def _shares(logs: list[MeterLog], mesh: Mesh | None, amount: str) -> list[float]:
    """How much each log's rates add to the job's: ranks with the same batch count once."""
    repeats = Counter(log.rank for log in logs)
    batches = max(len(repeats) / logs[0].attempts[-1].replicas, 1)  # as `sum_over` has it
    if mesh and (mesh.stated or batches == len(repeats)):
        batches = len({mesh.replica(rank) for rank in repeats})
    share = 1.0
    if batches < len(repeats):  # stages in the middle of a pipeline may never see the batch
        column = AMOUNT + amount
        counting = {log.rank for log in logs if amount in log.amounts and log.steps[column].max()}
        share = batches / max(len(counting), batches)
    return [share / repeats[log.rank] for log in logs]


def _times(logs: list[MeterLog], which: pl.Expr) -> pl.Series:
    columns = (log.steps.select(pl.col("time_ns").filter(which)).to_series() for log in logs)
    return pl.concat(list(columns))


def _rate(amount: pl.Expr, time: pl.Expr = _TIME) -> pl.Expr:
    """Per second over the timed steps; null if none of them has the amount."""
    amount, seconds = amount.filter(_IS_TIMED), time.filter(_IS_TIMED).sum() / 1e9
    return pl.when(amount.count() > 0, seconds > 0).then(amount.sum() / seconds)


def _figures(log: MeterLog, amounts: list[str]) -> dict[str, pl.Expr]:
    figures = {key: _over_steps(metric) for key, metric in FIGURES.items()}
    for name in amounts:
        known = name in log.amounts
        figures[AMOUNT + name] = _rate(pl.col(AMOUNT + name)) if known else pl.lit(None, pl.Float64)
    slots = pl.col("token_slots")
    tokens = pl.col(AMOUNT + "tokens") if "tokens" in log.amounts else slots
    masked = _IS_TIMED & (slots > 0)
    filled = tokens.filter(masked).sum() / slots.filter(masked).sum()
    figures["padding_fraction"] = (1 - filled).clip(0).fill_nan(None)
    for name, share in _FLOPS.items():
        flops = pl.col(name)
        ideal_s = flops / pl.col("peak_flops")
        figures[f"{name}_per_step"] = flops.filter(_IS_TIMED).mean()
        figures[f"{name}_per_s"] = _rate(flops, pl.when(flops.is_not_null()).then(_TIME))
        figures[share] = _rate(ideal_s, pl.when(ideal_s.is_not_null()).then(_TIME))
    return figures


def _summarise_rank(log: MeterLog, amounts: list[str]) -> MeteredRank:
    last, figures = log.attempts[-1], log.steps.select(**_figures(log, amounts)).row(0, named=True)
    return MeteredRank(
        rank=log.rank,
        source=log.source,
        host=last.host,
        device=last.device,
        device_memory_bytes=last.memory_bytes,
        dtype=last.dtype,
        peak_flops=last.peak_flops,
        attempts=len(log.attempts),
        steps=len(log.steps),
        step_time_ms=Times.of(_times([log], _IS_TIMED)),
        profiled_step_time_ms=to_ms(_times([log], pl.col("excluded") == "profiled").mean()),
        rates={name: figures.pop(AMOUNT + name) for name in amounts},
        metrics={key: figures.pop(key) for key in FIGURES},
        **figures,
    )


def missing_flops(logs: list[MeterLog]) -> str | None:
    """Returns the meter's reason, if it knows that it could not count some of the FLOPs."""
    warnings = (warning for log in logs for each in log.attempts for warning in each.warnings)
    return next((each.message for each in warnings if each.topic == "flops_hidden"), None)


def _why_no_mfu(ranks: list[MeteredRank], logs: list[MeterLog]) -> str:
    first = ranks[0]
    if not any(rank.step_time_ms.count for rank in ranks):
        return "the meter timed no step"
    if first.model_flops_per_s is None:
        return missing_flops(logs) or "the meter counted no FLOPs; give --flops-per-step or flops="
    device = f"{first.device} in {first.dtype}" if first.device else "the CPU"
    return f"no peak is known for {device}; give --peak-flops or peak_flops="


def _pauses(logs: list[MeterLog]) -> list[Pause]:
    """By name, on the rank that paused longest."""
    sums = [pl.len().alias("count"), (_TIME.sum() / 1e6).alias("total_ms")]
    by_rank = pl.concat([log.pauses.group_by("name").agg(sums) for log in logs])
    longest_first = by_rank.sort("total_ms", "name", descending=[True, False])
    return [Pause(*row) for row in longest_first.filter(pl.col("name").is_first_distinct()).rows()]


def curves(
    logs: list[MeterLog], mesh: Mesh | None = None, points: int = 1000
) -> dict[str, list[Any]]:
    """Columns for a chart: `step`, and a figure for each stretch of steps that starts there.

    Each stretch also has its slowest step, so thinning hides no spike. Steps of a resumed run
    that would go back in number are moved to follow the earlier ones.
    """
    if not logs:
        return {}
    amounts = _amounts(logs)
    placed = [_placed(log.steps) for log in logs]
    first, last = min(each[0] for each in placed), max(each[-1] for each in placed)
    width = (last - first) // points + 1
    rates = [f"{name}_per_s" for name in amounts]
    over_ranks = dict.fromkeys(("step_time_ms", "model_flops_per_s", "mfu", "hfu"), "mean")
    over_ranks |= {"max_step_time_ms": "max"} | {key: m.over_ranks for key, m in FIGURES.items()}
    wanted, stretches = [*over_ranks, *rates], []
    shares = {name: _shares(logs, mesh, name) for name in amounts}
    for index, (log, places) in enumerate(zip(logs, placed, strict=True)):
        time_ms = _TIME.filter(_IS_TIMED) / 1e6
        figures = _figures(log, amounts)
        figures |= {"step_time_ms": time_ms.mean(), "max_step_time_ms": time_ms.max()}
        figures |= {f"{n}_per_s": figures[AMOUNT + n] * shares[n][index] for n in amounts}
        steps = log.steps.with_columns(step=(places - first) // width * width + first)
        stretches.append(steps.group_by("step").agg(figures[key].alias(key) for key in wanted))
    every = pl.concat(stretches).filter(pl.col("step_time_ms").is_not_null())
    # A stretch that some rank lacks has no sum.
    sums = [
        pl.when(pl.len() == len(logs), pl.col(name).count() > 0).then(pl.col(name).sum())
        for name in rates
    ]
    reduced = (
        pl.when(pl.count(key) > 0).then(getattr(pl.col(key), how)())
        for key, how in over_ranks.items()
    )
    table = every.group_by("step").agg(*reduced, *sums)
    return {each.name: each.to_list() for each in table.sort("step") if each.count()}


def _placed(steps: pl.DataFrame) -> pl.Series:
    back = (1 - pl.col("step").diff().fill_null(1)).clip(lower_bound=0)
    return steps.select(pl.col("step") + back.cum_sum()).to_series()
