"""Findings from the replay of passes: a pipeline's `bubble`, and the `imbalance` of uneven work."""

from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from stepscope.analysis.findings.finding import USUAL_SHARES, Finding, Fix
from stepscope.analysis.findings.kinds.stalls import FREEZE
from stepscope.analysis.job.job import Job
from stepscope.analysis.measure import imbalance
from stepscope.analysis.measure.imbalance import (
    HEAVY_STAGE,
    JITTER,
    SEQUENCES,
    SLOW_WORKER,
    Imbalance,
    exchanged,
    is_routed_more,
)
from stepscope.analysis.measure.pass_table import PassTable
from stepscope.analysis.measure.pipeline import GPIPE, INTERLEAVED
from stepscope.analysis.measure.stragglers import culprits
from stepscope.analysis.model.statistics import mean_ms
from stepscope.analysis.replay.changes import Change, gain_ms
from stepscope.analysis.replay.engine import TRUSTED_ERROR
from stepscope.common.causes import CAUSES, WORTHWHILE_SHARE
from stepscope.common.text import format_ms, format_ranks

_MICROBATCHES_A_STAGE = 4  # the ideal bubble is then under a fifth
_NOTABLY_LONGER = 1.08

BATCHES, ROUTING = "uneven batches", "uneven routing"
_EVEN_BATCHES = Fix(
    "even_batches",
    "Give all ranks batches of equal cost: as many samples, and of like length.",
    "Evening them out",
)
_EVEN_ROUTING = Fix(
    "even_routing",
    "Balance the experts' load: strengthen the router's balancing loss or bias, cap each expert's "
    "capacity, or move busy experts to other ranks. Changes training.",
    "Balancing the experts",
)
_EVEN_WORK = "the same work is spread evenly over stages, replicas and micro-batches"
_NOTABLY_MORE = 1.15  # work than a typical rank's
_NOTABLE_EXCESS = 0.08  # healthy workers differ by a few percent
_NOTABLE_STALLS = 0.10  # of a step
_UNEVEN_COMPUTE = 0.05  # its standard deviation over a rank's steps, as a share of its mean


class Bubble(Struct):
    bubble_ms: float
    bubble_fraction: float
    ideal_fraction: float | None
    idle_ms: list[float]  # by stage
    advised_microbatches: int


def find_bubble(job: Job) -> Iterator[Finding]:
    if not (pipeline := job.pipeline):
        return
    workers, schedule = pipeline.workers, pipeline.schedule
    stages, now = workers.mesh.stages, workers.microbatches
    counts = [2 * max(now, 1)]
    while counts[-1] < _MICROBATCHES_A_STAGE * stages:
        counts.append(2 * counts[-1])
    gains = {
        count: pipeline.gain_ms(count, workers.replay.recorded_ns)
        for count in counts
        if schedule and schedule._replace(microbatches=count).is_possible
    }
    more = max(gains, key=gains.__getitem__, default=counts[0])
    shape = f"{stages} stages and {now} micro-batch{'' if now == 1 else 'es'}"
    fix = f"Cut the same batch into {more} micro-batches"
    if schedule and gains:
        saving, change = gains[more], Change(microbatches=more)
        evidence = [f"{schedule.name} with {shape} idles {schedule.ideal_bubble:.0%} at best"]
        if schedule.name != INTERLEAVED:
            fix += ", or interleave two stages on each rank, as ScheduleInterleaved1F1B does"
        fix += ". Schedule1F1B needs less memory than GPipe." if schedule.name == GPIPE else "."
    else:  # only the busiest stage's idle time can be won
        saving, change, fix = min(pipeline.idle_ms) / 2, None, f"{fix}."
        evidence = [f"{shape}, in a schedule whose ideal is not known"]
    if saving < WORTHWHILE_SHARE * workers.replay.measured_ms:
        return
    least, most = min(pipeline.idle_ms), max(pipeline.idle_ms)
    if most > _NOTABLY_LONGER * least:
        evidence.append(f"a stage waits for {format_ms(least)} to {format_ms(most)}")
    ideal = schedule.ideal_bubble if schedule else None
    yield Finding(
        kind="bubble",
        ranks=workers.ranks,
        saving_ms=saving,
        message=(
            f"Stages wait for each other for {format_ms(pipeline.bubble_ms)} a step "
            f"({pipeline.bubble_fraction:.0%})."
        ),
        evidence=evidence,
        fix=Fix("more_microbatches", fix),
        details=Bubble(pipeline.bubble_ms, pipeline.bubble_fraction, ideal, pipeline.idle_ms, more),
        saving_from=_saving_from(workers) if change else "estimate",
        assumption=f"with {more} micro-batches, a pass shrinks in proportion to its size",
        problem=CAUSES["bubble"].problem,
        cause="bubble",
        change=change,
    )


class UnevenWork(Struct):
    cause: str
    slowdown: float  # the replayed step over the balanced one
    stages: list[int]
    lost_ms: dict[str, float]  # by cause
    correlation: float | None


class _Account(NamedTuple):
    workers: pl.DataFrame  # the rows of those to blame
    subject: str
    evidence: str
    fix: Fix


def find_imbalance(job: Job) -> Iterator[Finding]:
    may_differ = job.pipeline or (job.mesh.stages == 1 and _may_vary_in_length(job))
    if not (may_differ and (workers := job.workers)):
        return
    if not (job.pipeline or imbalance.lengths_vary(*imbalance.variation(workers))):
        return
    found, step_ms = imbalance.find_imbalance(workers), workers.replay.replayed_ms
    described = {SEQUENCES: _sequences, SLOW_WORKER: _slow_worker, HEAVY_STAGE: _heavy_stage}
    if job.has_device and found.lost_ms.get(JITTER, 0) >= _NOTABLE_STALLS * step_ms:
        described[JITTER] = _stalls  # ranks that share CPU cores always stall
    notable = {c: ms for c, ms in found.lost_ms.items() if ms >= WORTHWHILE_SHARE * step_ms}
    for cause in sorted(notable.keys() & described, key=notable.__getitem__, reverse=True):
        if not (account := described[cause](found)):
            continue
        lost, evidence = step_ms - found.balanced_ms, [account.evidence]
        if len(notable) > 1:
            evidence.append(", ".join(f"{c} {format_ms(ms)}" for c, ms in notable.items()))
        stages = account.workers["stage"].unique().sort().to_list()
        slowdown = step_ms / found.balanced_ms
        finding = Finding(
            kind="imbalance",
            ranks=account.workers["rank"].to_list(),
            saving_ms=lost,
            message=_message(lost, step_ms, account.subject),
            evidence=evidence,
            fix=account.fix,
            details=UnevenWork(cause, slowdown, stages, found.lost_ms, found.correlation),
            saving_from=_saving_from(workers),
            assumption=_EVEN_WORK,
            problem=f"the {cause}",
            cause="imbalance",
            change=Change(("imbalance",)),
            topic=cause,
        )
        yield as_uneven_batches(finding, job) if cause == SLOW_WORKER else finding
        return


def _saving_from(workers: PassTable) -> str:
    """Says whether a saving that the replay of passes gives can be trusted as a replay."""
    return "replay" if abs(workers.replay.error) <= TRUSTED_ERROR else "estimate"


def _message(lost_ms: float, step_ms: float, subject: str) -> str:
    return f"Uneven work costs {format_ms(lost_ms)} a step ({lost_ms / step_ms:.0%}): {subject}."


def _may_vary_in_length(job: Job) -> bool:
    """With one batch a step, a CPU rank that loses its core looks like one with a long batch."""
    first = job.timed_ranks[0].timed[0].passes if job.timed_ranks else None
    if first is None or (first["microbatch"] > 0).any():
        return first is not None
    relative = pl.col("compute") / pl.col("compute").mean().over("rank")
    spread = job.steps.select(relative.std().fill_nan(None).fill_null(0)).item()
    return job.has_device and bool(spread >= _UNEVEN_COMPUTE)


def _worst(workers: pl.DataFrame, own: pl.Expr, usual: pl.Expr) -> pl.DataFrame:
    workers = workers.with_columns(own=own, usual=usual, over=(own / usual - 1).fill_nan(0))
    blamed = culprits(dict(workers.select("rank", "over").rows()), _NOTABLE_EXCESS)
    return workers.filter(pl.col("rank").is_in(blamed))


def _are(noun: str, numbers: pl.Series) -> str:
    distinct = numbers.unique().to_list()
    return f"{noun}s {format_ranks(distinct)} are" if distinct[1:] else f"{noun} {distinct[0]} is"


def _heavy_stage(found: Imbalance) -> _Account | None:
    typical = pl.col("peers_ms")
    heavy = _worst(found.workers, typical, typical.min())
    heavy = heavy.filter(typical > found.workers["peers_ms"].mean())
    others = found.workers.join(heavy, on="rank", how="anti")["peers_ms"]
    if heavy.is_empty():
        return None
    own_ms, others_ms = float(heavy["own"].sum()) / len(heavy), float(others.sum()) / len(others)
    fix = "Move layers from there to the lighter stages"
    if heavy["stage"].max() == found.workers["stage"].max():
        fix += "; the last stage also computes the output layer and the loss"
    if found.workers["replica"].n_unique() == 1:
        fix += ". If the layers are even, that stage's device is slow"
    evidence = f"its passes take {format_ms(own_ms)} a step, and the others' {format_ms(others_ms)}"
    subject = f"{_are('stage', heavy['stage'])} heavier than the others"
    return _Account(heavy, subject, evidence, Fix("move_layers", f"{fix}."))


def _slow_worker(found: Imbalance) -> _Account | None:
    slow = _worst(found.workers, pl.col("ms"), pl.col("peers_ms"))
    if slow.is_empty():
        return None
    worst = slow.sort("over").row(-1, named=True)
    return _Account(
        slow,
        f"{_are('rank', slow['rank'])} slower than others that do the same work",
        f"the passes of rank {worst['rank']} (replica {worst['replica']}, stage {worst['stage']}) "
        f"take {format_ms(worst['own'])} a step, and its peers' {format_ms(worst['usual'])}",
        Fix(
            "check_device",
            "Check that device's clocks, temperature and other processes, or replace its node.",
        ),
    )


def _sequences(found: Imbalance) -> _Account:
    return _Account(
        found.workers,
        "micro-batches differ in size, as with uneven sequence lengths",
        f"a worker's passes vary by {found.spread:.0%}, and a micro-batch's forward and backward "
        f"times correlate at {found.correlation:.2f}",
        Fix(
            "pack_sequences",
            "Pack sequences so that all micro-batches cost alike: even out their tokens and, for "
            "attention, the sums of their squared lengths.",
        ),
    )


def _stalls(found: Imbalance) -> _Account:
    return _Account(
        found.workers,
        "single passes stall, and hold up the other stages",
        "a slow forward pass is not followed by a slow backward pass, so size is not the cause",
        Fix(FREEZE.id, f"Garbage collection is the usual cause. {FREEZE.text}"),
    )


def as_uneven_batches(finding: Finding, job: Job) -> Finding:
    """Restates the finding about a slow rank, if that rank is only given more work.

    Its work would go to the others, so the saving is less than its lateness.
    """
    is_routed = is_routed_more(job.matching, finding.ranks)
    unit, work = ("all-to-all traffic", exchanged(job.matching)) if is_routed else _work(job)
    peers = next((own for own in job.mesh.peers(work) if {*finding.ranks} < {*own}), None)
    if not peers:
        return finding
    usual = median_low(work[rank] for rank in peers if rank not in finding.ranks)
    ratio = min(work[rank] for rank in finding.ranks) / usual
    if ratio < _NOTABLY_MORE:
        return finding
    saving, change = (finding.saving_ms or 0) * (1 - len(finding.ranks) / len(peers)), None
    step_ms = mean_ms(job.metered_steps if finding.metered else job.steps, "time")
    origin = "estimate"
    if (workers := job.workers) and (job.pipeline or job.mesh.stages == 1) and not finding.metered:
        change, origin = Change(("imbalance",)), _saving_from(workers)
        saving, step_ms = gain_ms(job, change, {}), workers.replay.replayed_ms
    stages, who = [job.mesh.stage(peers[0])], format_ranks(finding.ranks)
    cause, fix, subject = BATCHES, _EVEN_BATCHES, f"rank {who} is given more than the others"
    if is_routed:
        cause, fix = ROUTING, _EVEN_ROUTING
        subject = f"the router sends rank {who} more tokens than the others"
    return replace(
        finding,
        kind="imbalance",
        saving_ms=saving,
        message=_message(saving, step_ms, subject),
        evidence=[f"{ratio:.2g} times the {unit} of a typical rank", *finding.evidence],
        fix=fix,
        details=UnevenWork(cause, step_ms / (step_ms - saving), stages, {cause: saving}, None),
        saving_from=origin,
        assumption=_EVEN_WORK,
        problem=cause,
        shares=USUAL_SHARES,
        spares_the_host=True,
        cause="imbalance",
        change=change,
        topic=cause,
    )


def _work(job: Job) -> tuple[str, dict[int, float]]:
    """The best measure of their work that all ranks have. Ranks take their steps together."""
    ranks = job.meter.ranks if job.meter else []
    measures = {"FLOPs": {each.rank: each.model_flops_per_s for each in ranks}}
    measures |= {unit: {r.rank: r.rates[unit] for r in ranks} for unit in ("tokens", "samples")}
    for unit, work in measures.items():
        if work and all(work.values()):
            return unit, {rank: amount or 0 for rank, amount in work.items()}
    if not job.timed_ranks:
        return "", {}
    counted = job.table_parts("roofline").filter("timed").group_by("rank")
    flops = counted.agg(pl.sum("step_flops")).filter(pl.col("step_flops") > 0)
    steps = {rank.number: max(len(rank.counted), 1) for rank in job.timed_ranks}
    return "FLOPs", {rank: total / steps[rank] for rank, total in flops.iter_rows()}
