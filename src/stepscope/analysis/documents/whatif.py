"""The document of `whatif --json`."""

import polars as pl
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from stepscope.analysis.job.job import Job
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure.pass_table import PassReplay
from stepscope.analysis.model.ranks import missing_ranks
from stepscope.analysis.rank.remedies import REMEDIES, remedies_of
from stepscope.analysis.replay.changes import Change, gain_ms, pass_assumptions, workers_for
from stepscope.analysis.replay.engine import TRUSTED_ERROR, Replay
from stepscope.common.causes import CAUSES, REMOVABLE
from stepscope.common.errors import Notice, UsageError, gravest_first
from stepscope.common.text import format_ms, format_ranks, plural
from stepscope.trace.columns import of_kind

_NAMES_ON_THE_PATH = 10
_HIDDEN_WAITS = "the trace does not show all that the host and the device wait for"


class Accuracy(Struct, kw_only=True):
    """How well the unchanged replay fits, and on what it rests."""

    measured_ms: float
    replayed_ms: float
    error: float
    trusted: bool
    reason: str | None
    ranks: list[int]
    steps: list[int]
    assumptions: list[str]


class Scenario(Struct):
    remove: str
    predicted_ms: float
    gain_ms: float


class OnPath(Struct):
    name: str
    ms: float
    share: float


class WhatIf(Accuracy, kw_only=True):
    format_version: int = 1
    remove: list[str]
    scale: list[str]
    microbatches: int | None
    predicted_ms: float
    gain_ms: float
    step_ms: float  # the report's mean step; the replayed ones are a few, and were profiled
    has_steps: bool  # else the times are those of the whole capture
    scenarios: list[Scenario] | UnsetType = UNSET  # only if no change was asked for
    critical_path: dict[str, list[OnPath]] | UnsetType = UNSET  # likewise
    warnings: list[Notice]


def predict(loaded: LoadedJob, change: Change) -> WhatIf:
    """Moving work between ranks or micro-batches needs no events, so it takes in every rank."""
    job = loaded.job
    if change.within_ranks or not change:
        return _replayed(loaded, change)
    workers, gain = workers_for(job, change), gain_ms(job, change, {})
    replay, assumed = workers.replay, _absent(job, set(workers.ranks)) + pass_assumptions(change)
    fit = _accuracy(replay, workers.ranks, workers.steps, assumed, _HIDDEN_WAITS)
    saving = job.step_time.saving("imbalance", gain)
    return _document(job, fit, change, replay.replayed_ms - gain, saving)


def _document(job: Job, fit: Accuracy, change: Change, predicted: float, gain: float) -> WhatIf:
    return WhatIf(
        **asdict(fit),
        remove=list(change.remove),
        scale=[str(scale) for scale in change.scale],
        microbatches=change.microbatches,
        predicted_ms=predicted,
        gain_ms=gain,
        step_ms=job.step_time.real_ms,
        has_steps=job.has_markers,
        warnings=gravest_first([*job.mesh.notices, *job.notices]),
    )


def _replayed(loaded: LoadedJob, change: Change) -> WhatIf:
    job, replay = loaded.job, loaded.thorough_replay
    for scale in change.scale:
        if not any(rank.matches(scale) for rank in replay.ranks):
            hint = "; with no device, scale an operator or a region" if not job.has_device else ""
            raise UsageError(
                f"--scale {scale}: no {scale.kind} with work in the replayed steps matches; "
                f"see `stepscope table {scale.kind}s`{hint * (scale.kind == 'kernel')}"
            )
    step, loader_ms = job.step_time, job.loader.pace_ms

    def gain(change: Change) -> float:
        saving = replay.saving_ms(change)
        return saving if "input" in change.remove else min(saving, max(step.real_ms - loader_ms, 0))

    def predicted(change: Change) -> float:
        """A gain on unprofiled steps that are slower than the replayed ones is too large here."""
        return max(replay.replayed_ms - gain(change), replay.predict(change))

    document = _document(job, accuracy(job, replay), change, predicted(change), gain(change))
    remedies = remedies_of(replay.models[0].trace) if {*change.remove} & {*REMEDIES} else {}
    assumed = [f"{kind}: {remedies[kind].assumption}" for kind in change.remove if kind in remedies]
    document.assumptions += assumed + pass_assumptions(change)
    if loader_ms and "input" not in change.remove:
        document.assumptions.append(f"the loader allows no step under {format_ms(loader_ms)}")
    if not change:
        causes = [c for c in REMOVABLE if CAUSES[c].usual or any(r.has(c) for r in replay.ranks)]
        causes += ["imbalance"] if job.pipeline else []
        changes = {cause: Change((cause,)) for cause in causes}
        scenarios = [Scenario(name, predicted(each), gain(each)) for name, each in changes.items()]
        document.scenarios = sorted(scenarios, key=lambda scenario: -scenario.gain_ms)
        path, keys = loaded.critical_path, ("part", "operator", "kernel")
        document.critical_path = {f"{key}s": _largest(path, key) for key in keys}
    return document


def accuracy(job: Job, replay: Replay) -> Accuracy:
    doubt = _HIDDEN_WAITS
    if replay.error < 0 and replay.unexplained_ms > abs(replay.error) * replay.measured_ms / 2:
        doubt = (
            f"work that was ready started {format_ms(replay.unexplained_ms)} late for no "
            "recorded reason (events may be missing, or another process shares the device)"
        )
    assumed = _assumptions(job, replay)
    return _accuracy(replay, replay.rank_numbers, replay.step_numbers, assumed, doubt)


def _accuracy(
    replay: Replay | PassReplay, ranks: list[int], steps: list[int], assumed: list[str], doubt: str
) -> Accuracy:
    """`doubt` is the likely reason, should the replay be far off."""
    error = abs(replay.error)
    reason = f"the unchanged replay is off by {error:.1%}, over {TRUSTED_ERROR:.0%}: {doubt}"
    return Accuracy(
        measured_ms=replay.measured_ms,
        replayed_ms=replay.replayed_ms,
        error=replay.error,
        trusted=error <= TRUSTED_ERROR,
        reason=None if error <= TRUSTED_ERROR else reason,
        ranks=ranks,
        steps=steps,
        assumptions=assumed,
    )


def _largest(path: pl.DataFrame, key: str) -> list[OnPath]:
    totals = path.drop_nulls(key).group_by(name=key).agg(pl.col("ms").sum())
    totals = totals.with_columns(share=pl.col("ms") / path["ms"].sum()).filter(pl.col("ms") > 0)
    largest = totals.sort("ms", "name", descending=[True, False]).head(_NAMES_ON_THE_PATH)
    return [OnPath(*row) for row in largest.rows()]


def _absent(job: Job, replayed: set[int]) -> list[str]:
    untraced = missing_ranks(job.traced_ranks)
    absent = sorted({*untraced, *(rank.number for rank in job.traced_ranks)} - replayed)
    waits = "counts as transfer time" if untraced else "stays as long as it was"
    assumption = (
        f"{plural(len(absent), 'rank')} ({format_ranks(absent)}) not replayed: assumed to "
        f"gain alike, and any wait for them {waits}"
    )
    return [assumption] if absent else []


def _assumptions(job: Job, replay: Replay) -> list[str]:
    replayed = set(replay.rank_numbers)
    assumptions = _absent(job, replayed)
    communicates = any(of_kind(model.work.table, "communication").any() for model in replay.models)
    if not assumptions and communicates and replay.joined_ranks != replayed:
        assumptions.append(
            "collectives were not matched with other ranks': any wait counts as transfer time"
        )
    if job.has_device and not all(batch["on_device"].all() for batch in job.matching.rows):
        assumptions.append("collectives that run on the host, as gloo's do, count as host time")
    if not replay.follows_host:
        assumptions.append(
            "the file does not show what the host waits for: each gap between work keeps its "
            "length, unless --remove closes it, and the host never becomes the bottleneck"
        )
    return assumptions
