"""The documents of `steps --json` and `report --json`. Their keys are public."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, replace

from stepscope.analysis.documents import entries
from stepscope.analysis.documents.verdict import Bound, Lead, WorkClass, find_bound, verdict
from stepscope.analysis.documents.whatif import Accuracy, accuracy
from stepscope.analysis.findings.finding import Finding
from stepscope.analysis.findings.pipeline import advise
from stepscope.analysis.findings.pricing import PlannedFix
from stepscope.analysis.job.job import Job
from stepscope.analysis.job.memory import Overview, overview
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.measure.actors import Iteration, Trainer
from stepscope.analysis.measure.change_causes import Recompile
from stepscope.analysis.measure.goodput import Goodput, OwnCost, own_cost
from stepscope.analysis.measure.hangs.state import Status
from stepscope.analysis.measure.history import Pattern
from stepscope.analysis.measure.meter import MeterSummary, missing_flops
from stepscope.analysis.model.statistics import UNEVEN_SHARE, PartsMs, Times, mean_breakdown
from stepscope.analysis.rank import kernels, roofline
from stepscope.common import flops, peaks
from stepscope.common.errors import Notice, UsageError, gravest_first
from stepscope.common.text import format_ms, format_ranks, require_positive

_LISTED_METER_STEPS = 100_000  # over all ranks
_NOTABLE_OFFSET_NS = 1_000_000


@dataclass(frozen=True)
class FlopOptions:
    """What the user says of one device."""

    flops_per_step: float | None = None
    peak_flops: float | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        require_positive("--flops-per-step", self.flops_per_step)
        require_positive("--peak-flops", self.peak_flops)
        if self.dtype not in (None, *peaks.DTYPES):
            known = ", ".join(peaks.DTYPES)
            raise UsageError(f"--dtype must be one of {known}, not {self.dtype!r}")


class Peak(Struct):
    flops: float
    dtype: str | None
    source: str


class Utilisation(Struct, kw_only=True):
    mfu: float | None
    hfu: float | None
    peak: Peak | None
    model_flops_per_step: float | None
    hardware_flops_per_step: float | None


class StepsReport(Utilisation, kw_only=True):
    format_version: int = 1
    step_time_ms: Times
    step_time_from: str  # "meter", "trace", or "capture" for a trace with no step markers
    profiler_overhead: float | None
    meter: MeterSummary | None
    iteration: Iteration | None
    trainers: list[Trainer]
    layout: entries.LayoutSizes | None
    function: str | None
    ranks: list[entries.RankEntry]
    functions: list[entries.FunctionEntry]
    history: list[Pattern]
    recompiles: list[Recompile]
    warnings: list[Notice]


class StepList(StepsReport, kw_only=True):
    metered_steps: list[entries.MeteredStep]


class Report(StepsReport, kw_only=True):
    verdict: str
    status: Status | None
    goodput: Goodput | None
    own_cost: OwnCost | None
    breakdown_ms: PartsMs  # of the traced steps
    step_breakdown_ms: PartsMs  # of the mean step that the report quotes
    memory: Overview | None
    flop_utilisation: roofline.FlopRate | None
    replay: Accuracy | None
    findings: list[Finding]
    plan: list[PlannedFix]
    pipeline: entries.PipelineSummary | None
    bound: Bound | None
    classes: list[WorkClass]
    tensor_core_share: float | None
    lead: Lead  # not in the JSON


def full_report(loaded: LoadedJob, options: FlopOptions) -> Report:
    job = loaded.job.training
    timing, (findings, plan, replay) = steps_report(job, options, with_parts=True), advise(loaded)
    flop_rate = on_cores = None
    classes = []
    if job.traced_ranks:
        parts = job.table_parts("classes")
        classes = [WorkClass(**row) for row in kernels.class_table(parts).iter_rows(named=True)]
        on_cores = kernels.tensor_core_share(parts)
        calls = job.table_parts("roofline")
        flop_rate = roofline.utilisation(calls, job.times.mean, options.peak_flops)
    bound = find_bound(job, classes)
    said, lead = verdict(job, findings, bound, replay)
    return Report(
        **asdict(timing),
        verdict=said,
        lead=lead,
        breakdown_ms=mean_breakdown(job.steps),
        step_breakdown_ms=job.breakdown,
        memory=overview(job),
        flop_utilisation=flop_rate,
        replay=accuracy(job, replay) if replay else None,
        plan=plan,
        pipeline=entries.pipeline_summary(job),
        bound=bound,
        classes=classes,
        tensor_core_share=on_cores,
        findings=findings,
        status=job.state.status,
        goodput=job.goodput,
        own_cost=own_cost(job.logs),
    )


def step_list(job: Job, options: FlopOptions, chosen: range | None = None) -> StepList:
    listed = entries.metered_steps(job.training.logs, chosen)
    return StepList(**asdict(steps_report(job, options)), metered_steps=listed)


def steps_report(job: Job, options: FlopOptions, with_parts: bool = False) -> StepsReport:
    job = job.training
    usage, notices = _utilisation(job, options)
    ranks = [entries.traced_entry(job, rank, with_parts) for rank in job.traced_ranks]
    if not ranks and job.logs:
        most = max(_LISTED_METER_STEPS // len(job.logs), 1)
        ranks = [entries.metered_entry(log, most, with_parts) for log in job.logs]
        if unlisted := sum(max(len(log.steps) - most, 0) for log in job.logs):
            message = f"`steps` lists each rank's last {most:,}; the statistics cover all"
            notices.append(Notice("steps_not_listed", None, unlisted, message))
    return StepsReport(
        **asdict(usage),
        step_time_ms=job.times,
        step_time_from=job.times_from,
        profiler_overhead=job.profiler_overhead,
        meter=job.meter,
        iteration=job.iteration,
        trainers=job.trainers,
        layout=entries.layout_sizes(job),
        function=job.function,
        ranks=ranks,
        functions=[entries.function_entry(*item, with_parts) for item in job.functions.items()],
        warnings=gravest_first([*_caveats(job), *notices, *job.mesh.notices, *job.notices]),
        history=job.history.patterns,
        recompiles=job.history.recompiles,
    )


def _utilisation(job: Job, options: FlopOptions) -> tuple[Utilisation, list[Notice]]:
    meter, step_ms = job.meter, job.times.mean
    profiled = cast(float | None, job.steps["flops"].mean()) if job.timed_ranks else None
    if missing_flops(job.logs):  # the profiler did not see them either
        profiled = None
    model = options.flops_per_step or (meter.model_flops_per_step if meter else None)
    hardware = (meter.hardware_flops_per_step if meter else None) or profiled
    devices = {rank.identity.device for rank in job.timed_ranks} - {None}
    device = (meter.device if meter else None) or (devices.pop() if len(devices) == 1 else None)
    peak = _peak(job, options, device) if model or hardware else None
    mfu, hfu = (
        flops.utilisation(amount / (step_ms / 1000), peak.flops)
        if amount and step_ms and peak
        else None
        for amount in (model, hardware)
    )
    notices = []
    # A CPU has no peak to look up, so its lack is news only to someone who asked for MFU.
    if (model or hardware) and not peak and (device or job.has_device or options.flops_per_step):
        name = repr(device) if device else "this device"
        message = f"no MFU or HFU: the peak of {name} is not known; give it with --peak-flops"
        notices.append(Notice("unknown_peak", None, 1, message))
    if max(mfu or 0, hfu or 0) > 1:
        message = "utilisation is above 100%: the FLOPs and the peak must be those of one device"
        notices.append(Notice("impossible_utilisation", None, 1, message))
    amounts = {"model_flops_per_step": model, "hardware_flops_per_step": hardware}
    return Utilisation(mfu=mfu, hfu=hfu, peak=peak, **amounts), notices


def _peak(job: Job, options: FlopOptions, device: str | None) -> Peak | None:
    if options.peak_flops:
        return Peak(options.peak_flops, options.dtype, "--peak-flops")
    dtype = options.dtype
    if dtype is None:
        if job.meter and job.meter.peak_flops:
            return Peak(job.meter.peak_flops, job.meter.dtype, "the meter")
        stated = {rank.identity.peak_flops for rank in job.timed_ranks}
        if len(stated) == 1 and (rate := stated.pop()):
            return Peak(rate, None, "the profile")
        dtype = job.meter.dtype if job.meter else None
    for candidate in [dtype] if dtype else ["bf16", "fp16"]:
        if rate := peaks.peak_flops(device, candidate):
            return Peak(rate, candidate, "the table" + "; dtype assumed, see --dtype" * (not dtype))
    return None


def _caveats(job: Job) -> Iterator[Notice]:
    times, overhead, offsets = job.times, job.profiler_overhead, job.matching.offsets
    if abs(times.skew) > UNEVEN_SHARE:
        median, mean = format_ms(times.median or 0), format_ms(times.mean or 0)
        message = f"steps are uneven: their median is {median} and their mean {mean}"
        yield Notice("uneven_steps", None, 1, message)
    if job.is_slowed_by_profiler:
        message = (
            f"profiled steps were {overhead:.0%} slower than the others; the step's parts and the "
            "savings leave that out"
        )
        yield Notice("profiler_overhead", None, 1, message)
    if moved := {rank: abs(ns) for rank, ns in offsets.items() if abs(ns) >= _NOTABLE_OFFSET_NS}:
        message = (
            f"moved the clock of rank {format_ranks(list(moved))} by up to "
            f"{format_ms(max(moved.values()) / 1e6)} to line up the collectives"
        )
        yield Notice("clocks_aligned", None, len(moved), message)


def as_plain(document: Struct) -> dict[str, Any]:
    if isinstance(document, Report):
        document = replace(document, findings=[each.public() for each in document.findings])
    plain: dict[str, Any] = to_builtins(document)
    plain.pop("lead", None)
    if meter := plain.get("meter"):
        for entry in (meter, *meter["ranks"]):
            entry |= {f"{name}_per_s": rate for name, rate in entry.pop("rates").items()}
            entry |= entry.pop("metrics")
    plain.update(plain.pop("metrics", {}))
    return plain
