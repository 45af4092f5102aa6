"""The `communication` finding: transfers between ranks with no compute beside them."""

from collections.abc import Iterator

import polars as pl
from msgspec.structs import replace

from stepscope.analysis.findings import lost_time
from stepscope.analysis.findings.finding import CHANGES_NUMERICS, Finding, Fix, Shares, Where
from stepscope.analysis.job.job import Job
from stepscope.analysis.model.matching import IS_COUNTED
from stepscope.analysis.model.ranks import missing_ranks
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.model.transfers import exposed_wait
from stepscope.analysis.rank.job_setup import Setup
from stepscope.common.axes import AXES
from stepscope.common.causes import CAUSES
from stepscope.common.text import format_ms

_SHARES = Shares(0.2, 0.5, 0.9)
_TRANSFER = pl.coalesce("transfer", pl.col("end") - pl.col("start"))
_OVERLAPPED_SHARE = 0.2  # of a collective's time
_LARGE_SHARE = 0.25  # of a step
_SMALL_COLLECTIVE_MS = 0.3
_SMALL_BYTES = 1 << 16  # the time of less is all latency
_METRIC_BYTES = 1 << 10
_FAR_SLOWER = 10  # times the median of collectives of the same kind and size
_OVERLAPPING = ("async_collectives", "overlap_optimizer", "ddp_buckets", "prefetch_parameters")
_FIND_THE_WAIT = Fix(
    "compare_ranks",
    "Those collectives wait for a rank, so their size does not matter: compare the ranks' "
    "timelines there, with stepscope export --ranks.",
    is_next_step=True,
)
_TRACE_ALL_RANKS = "Trace all ranks first, as this may be a wait for a late one."
_ASYNCHRONOUS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
_FOR_AXIS: dict[str | None, str] = {
    "tensor": (
        "Keep each tensor-parallel group within a node, and as small as fits the model; overlap "
        "the rest by async tensor parallelism, or Megatron's --tp-comm-overlap."
    ),
    "pipeline": (
        "Cut the model where activations are small, send them in 16 bits, or give neighbouring "
        "stages a faster link."
    ),
    "context": "Use a smaller context-parallel size if the sequence fits, and keep it in a node.",
    "expert": "Keep each expert-parallel group within a node, or overlap its all-to-alls.",
}


def find(job: Job) -> Iterator[Finding]:
    if loss := lost_time.traced(job, "communication"):
        yield _finding(job, loss)
    if job.timed_ranks and len(kinds := _by_kind(job, IS_COUNTED, _TRANSFER, len(job.steps))):
        fix = _fix(job, kinds, float(kinds["count"].sum()), float(kinds["ms"].sum()))
        yield from lost_time.latent(job, "communication", fix=fix, shares=_SHARES)


def _finding(job: Job, loss: lost_time.Loss) -> Finding:
    chosen = pl.col("rank").is_in(loss.ranks) & IS_COUNTED
    is_split = job.mesh.size("data") < job.mesh.world_size
    in_transfer = pl.col("exposed") - exposed_wait().fill_null(0)
    kinds = _by_kind(job, chosen, in_transfer, loss.steps)
    named = " and ".join(
        f"{kind}{f' on the {axis} axis' if is_split and axis in AXES else ''} ({format_ms(ms)})"
        for kind, axis, ms, *_ in kinds.head(2).rows()
    )
    count = float(kinds["count"].sum()) or loss.count
    evidence: list[str | Where] = [loss.times(count, "collective"), *filter(None, [named])]
    fix = _fix(job, kinds, count, loss.ms)
    slow_ms = _beyond_equals(job, chosen) / loss.steps / 1e6
    if slow_ms > loss.ms / 2 and fix.id != "gather_less_often":
        evidence.append(f"{format_ms(slow_ms)} is in a few that take far longer than their equals")
        fix = _FIND_THE_WAIT
    elif job.hides_late_ranks:
        evidence += ["may include waiting for ranks that have no trace here", *loss.where("range")]
        if missing_ranks(job.traced_ranks) and loss.ms > _LARGE_SHARE * loss.step_ms:
            fix = replace(fix, text=f"{_TRACE_ALL_RANKS} {fix.text}")
    else:
        evidence.append("waiting for late ranks is not counted")
    problem = CAUSES["communication"].problem
    return loss.finding(
        f"Communication with no compute beside it takes {loss.amount}.",
        evidence=evidence,
        fix=fix,
        assumption="the fix hides or spares about half of the transfers' time",
        problem="the network or late ranks" if job.hides_late_ranks else problem,
        shares=_SHARES,
        spares_the_host=False,
        floor_ms=loss.ms * (fix.id in _OVERLAPPING),
    )


def _beyond_equals(job: Job, chosen: pl.Expr) -> float:
    """Returns the exposed time of transfers that were far slower than others of their size."""
    usual = _TRANSFER.median().over("collective", "bytes", "group")
    beyond = pl.min_horizontal(_TRANSFER - usual, "exposed").filter(_FAR_SLOWER * usual < _TRANSFER)
    sized = chosen & pl.col("bytes").is_not_null()
    sums = job.matching.rows.collect(lambda rows: rows.filter(sized).select(ns=beyond.sum()))
    return float(sums["ns"].sum())


def _by_kind(job: Job, chosen: pl.Expr, ns: pl.Expr, step_count: int) -> pl.DataFrame:
    """The collectives by kind and axis, with their `ms` and `count` a step; the largest first."""
    whole = pl.col("end") - pl.col("start")
    sums = {"ns": ns.sum(), "count": pl.len(), "exposed": pl.sum("exposed"), "whole": whole.sum()}
    sums |= {"bytes": pl.sum("bytes"), "sized": pl.count("bytes")}
    kinds = job.matching.rows.sums("collective", "axis", where=chosen, **sums).select(
        "collective",
        "axis",
        ms=pl.col("ns") / step_count / 1e6,
        count=pl.col("count") / step_count,
        bytes=(pl.col("bytes") / pl.col("sized")).fill_nan(None),
        is_overlapped=(1 - pl.col("exposed") / pl.col("whole")).fill_nan(0) > _OVERLAPPED_SHARE,
    )
    return kinds.sort("ms", "collective", descending=[True, False])


def _fix(job: Job, kinds: pl.DataFrame, count: float, ms: float) -> Fix:
    """Goes by the costliest of `kinds`. `count` and `ms` are of all a step's collectives."""
    first = kinds.row(0, named=True) if len(kinds) else {}
    collective, axis = first.get("collective"), first.get("axis")
    size = first.get("bytes") or _SMALL_BYTES
    setup, compute_ms = job.setup, mean_ms(job.steps, "compute")
    if setup.serving:
        return Fix(
            "smaller_tensor_parallel",
            "Use a smaller tensor-parallel size if the model fits, or larger batches.",
        )
    is_small = size < _SMALL_BYTES
    if size < _METRIC_BYTES and collective in ("all_gather", "all_reduce"):
        return Fix(
            "gather_less_often",
            "These carry a few numbers each, as metrics do: sum them on each rank, and gather "
            "torch.stack(metrics) once, in the steps that log.",
            "Gathering metrics less often",
        )
    if axis in _FOR_AXIS and not is_small:
        return Fix(f"{axis}_traffic", _FOR_AXIS[axis])
    is_reduce = collective == "all_reduce" and not setup.xla
    if is_small or (count >= 50 and ms / count < _SMALL_COLLECTIVE_MS):
        if is_reduce and setup.trains and not (setup.ddp or setup.sharded):
            return Fix(
                "flatten_gradients",
                "Send fewer, larger messages: all-reduce torch.cat([g.flatten() for g in grads]) "
                "once, and not each gradient.",
            )
        return Fix(
            "larger_messages",
            "Send fewer, larger messages: join the small tensors with torch.cat, and send once.",
        )
    is_of_shards = collective in ("all_gather", "reduce_scatter")
    if setup.sharded and (is_of_shards or (is_reduce and setup.trains)):
        return _for_sharding(setup, reduces=collective != "all_gather" and setup.trains)
    if is_reduce and setup.ddp and ms > compute_ms:
        return Fix(
            "ddp_no_sync",
            "There is too little compute to hide it behind: accumulate gradients under "
            f"model.no_sync(), or send them in 16 bits with DDP's bf16_compress_hook. "
            f"{CHANGES_NUMERICS}",
        )
    if is_reduce and setup.ddp:
        return Fix(
            "ddp_buckets",
            "Lower DDP's bucket_cap_mb so that reducing starts earlier, or accumulate gradients "
            "under model.no_sync(), which enlarges the batch.",
        )
    if setup.xla:
        return Fix(
            "exchange_less", "Shard so that less is exchanged, or give each device a larger batch."
        )
    if ms > compute_ms:
        return Fix(
            "send_less",
            "There is too little compute to hide it behind: send fewer bytes, or less often.",
        )
    if first.get("is_overlapped"):
        return Fix(
            "send_less",
            "It runs beside compute already, but outlasts it: send fewer bytes, or wait later.",
        )
    if is_of_shards and axis == "data" and setup.trains and not setup.ddp:
        return Fix(
            "overlap_optimizer",
            "Overlap the sharded optimizer's traffic with the passes: in Megatron, "
            "--overlap-grad-reduce --overlap-param-gather; in DeepSpeed, overlap_comm.",
        )
    call = f"dist.{collective}" if collective in _ASYNCHRONOUS else "collective"
    return Fix(
        "async_collectives",
        f"Overlap it: {call}(..., async_op=True), and .wait() later.",
        "Overlapping it",
    )


def _for_sharding(setup: Setup, reduces: bool) -> Fix:
    """FSDP2, FSDP1 and DeepSpeed's ZeRO each have options of their own."""
    if setup.fsdp2:
        reduce = (
            "after model.set_requires_gradient_sync(False), or in 16 bits, with "
            "MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)"
        )
        keep = "use fully_shard(layer, reshard_after_forward=False)"
    elif setup.fsdp1:
        reduce = (
            "under model.no_sync(), or in 16 bits, with MixedPrecision(reduce_dtype=torch.bfloat16)"
        )
        keep = "pass sharding_strategy=ShardingStrategy.SHARD_GRAD_OP"
    else:
        reduce = 'by DeepSpeed\'s "gradient_accumulation_steps", or set "overlap_comm": true'
        keep = 'use ZeRO\'s "stage": 2'
    if reduces:
        text = f"Reduce gradients less often, by accumulating them {reduce}. {CHANGES_NUMERICS}"
        return Fix("reduce_less_often", text, "Reducing less often")
    text = f"If memory allows, gather the parameters once a step: {keep}. Or do more work a step."
    return Fix("prefetch_parameters", text, "Gathering once a step")
