"""What uneven work costs, and whether it is a stage's, a worker's, the sequences' or a router's."""

import polars as pl
from msgspec import Struct

from stepscope.analysis.graph import Floats
from stepscope.analysis.measure.pass_table import PassTable
from stepscope.analysis.model.matching import IS_COUNTED, Matching

HEAVY_STAGE, SLOW_WORKER, SEQUENCES = "heavy stage", "slow worker", "uneven sequence lengths"
JITTER = "random stalls"
_CORRELATED = 0.8
_FEWEST_PAIRS = 8
_STALLED_SHARE = 0.05  # of the micro-batches
_NOTABLE_SPREAD = 0.05
_STANDARD_ERRORS = 4
_PASS = ("kind", "chunk")

_EXCHANGES = IS_COUNTED & (pl.col("collective") == "all_to_all")
_ALIKE, _MORE = 1.08, 1.15  # times a typical rank's
_DENSE_SHARE = 0.15  # of the time between all-to-alls


class Imbalance(Struct, frozen=True):
    balanced_ms: float
    lost_ms: dict[str, float]  # a step, by cause; they add up to the whole loss
    correlation: float | None  # of a micro-batch's forward and backward times
    spread: float  # the standard deviation of a worker's passes, over their mean
    workers: pl.DataFrame  # rank, stage, replica, and ms a step in passes: `ms`, and `peers_ms`


def evened(workers: PassTable, pass_ns: Floats) -> Floats:
    """Every forward pass of a step takes their mean time, and so does every backward pass."""
    passes = workers.passes.select("step", "kind", ns=pl.Series(pass_ns))
    return passes.select(pl.col("ns").mean().over("step", "kind")).to_series().to_numpy()


def variation(workers: PassTable) -> tuple[float | None, float]:
    """The `correlation` and the `spread`. A long sequence slows both passes, unlike jitter."""
    relative = pl.col("ns") / pl.col("ns").mean().over("rank", *_PASS)
    passes = workers.passes.with_columns(relative=relative.fill_nan(1))
    keys = ["rank", "step", "chunk", "microbatch"]
    pairs = passes.filter(kind="forward").join(passes.filter(kind="backward"), on=keys)
    if len(pairs) < _FEWEST_PAIRS:
        return None, 0
    if lengths_vary(*(of_all := _varying(pairs))):
        return of_all
    # A few stalls in one pass, as for a garbage collection, drown the rest.
    apart = (pl.col("relative") - pl.col("relative_right")).abs()
    return _varying(pairs.sort(apart).head(len(pairs) - int(_STALLED_SHARE * len(pairs))))


def _varying(pairs: pl.DataFrame) -> tuple[float | None, float]:
    both = pairs.select("relative", "relative_right")
    return both.select(pl.corr(*both.columns).fill_nan(None)).item(), float(both.to_numpy().std())


def lengths_vary(correlation: float | None, spread: float) -> bool:
    return (correlation or 0) >= _CORRELATED and spread >= _NOTABLE_SPREAD


def find_imbalance(workers: PassTable) -> Imbalance:
    """Evens out each worker's passes, then each stage's workers, and then the stages."""
    correlation, spread = variation(workers)
    by_length = lengths_vary(correlation, spread)
    typical = pl.col("own").quantile(0.5, "lower").over("stage", *_PASS)
    # A stall or two do not make a worker slow.
    own = pl.col("ns").mean() if by_length else pl.col("ns").median()
    passes = workers.passes.with_columns(own=own.over("rank", *_PASS))
    if by_length and workers.mesh.stages > 1:
        # Over a few steps a replica may draw longer sequences, which shows on all its stages.
        ratio = (pl.col("own") / pl.col("own").mean().over("stage", *_PASS)).fill_nan(1)
        passes = passes.with_columns(ratio=ratio)
        shared = pl.col("ratio").quantile(0.5, "lower").over("replica")
        passes = passes.with_columns(own=(pl.col("own") / shared).fill_nan(0))
    elif by_length:  # with no other stage to tell, a worker must differ by more than chance
        mean = pl.col("ns").mean().over(_PASS)
        chance = _STANDARD_ERRORS * spread * mean / pl.len().over("rank", *_PASS).sqrt()
        differs = (pl.col("own") - mean).abs() > chance
        passes = passes.with_columns(own=pl.when(differs).then("own").otherwise(mean))
    passes = passes.with_columns(peers=typical)
    replay = workers.replay
    steady, alike = (replay.step_ms(passes[name].to_numpy()) for name in ("own", "peers"))
    balanced = replay.step_ms(evened(workers, replay.recorded_ns))
    even_stages = replay.step_ms(evened(workers, passes["peers"].to_numpy()))
    lost = {
        SEQUENCES if by_length else JITTER: max(replay.replayed_ms - steady, 0),
        # What a slow worker does beyond its peers is spread out, not saved.
        SLOW_WORKER: max(steady - alike - (balanced - even_stages), 0),
        HEAVY_STAGE: max(alike - even_stages, 0),
    }
    share = max(replay.replayed_ms - balanced, 0) / (sum(lost.values()) or 1)
    per_step = 1e6 * len(workers.steps)
    by_rank = passes.group_by("rank", "stage", "replica").agg(
        ms=pl.sum("own") / per_step, peers_ms=pl.sum("peers") / per_step
    )
    lost = {cause: ms * share for cause, ms in lost.items()}
    return Imbalance(balanced, lost, correlation, spread, by_rank.sort("rank"))


def exchanged(matching: Matching) -> dict[int, float]:
    """Returns each rank's elements in all-to-alls."""
    sums = matching.rows.sums("rank", where=_EXCHANGES, elements=pl.sum("elements"))
    return dict(sums.filter(pl.col("elements") > 0).rows())


def is_routed_more(matching: Matching, ranks: list[int]) -> bool:
    """Such ranks exchange more, but between the expert layers they do as much as the others."""
    sizes = exchanged(matching)
    others = sorted(size for rank, size in sizes.items() if rank not in ranks)
    if not others or min(sizes.get(rank, 0) for rank in ranks) < _MORE * others[len(others) // 2]:
        return False
    rows = matching.rows.collect(
        lambda batch: batch.filter(_EXCHANGES).select("rank", "counted_step", "start", "end")
    )
    step, ns, is_own = ("rank", "counted_step"), pl.col("ns"), pl.col("rank").is_in(ranks)
    gaps = rows.sort("start").select(
        "rank",
        ns=(pl.col("start") - pl.col("end").shift()).over(step),
        place=pl.int_range(pl.len()).over(step),
    )
    gaps = gaps.group_by("place").agg(own=ns.filter(is_own).mean(), usual=ns.filter(~is_own).mean())
    dense = gaps.filter(pl.col("own") <= _ALIKE * pl.col("usual"))["usual"]
    return float(dense.sum()) >= _DENSE_SHARE * float(gaps["usual"].sum()) > 0
