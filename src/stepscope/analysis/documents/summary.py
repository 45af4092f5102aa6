"""What a report opens with: what was measured, and its chief figures. Terminal and page draw it."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import UNSET
from msgspec.structs import asdict

from stepscope.analysis.documents.report import Report, StepsReport
from stepscope.common.markers import GENERATED
from stepscope.common.metrics import in_words
from stepscope.common.text import amount, format_bytes, format_ms, format_rate, plural

_WHOLE_COVERAGE = 0.995
_MOST_TRAINERS = 4
_LEAST_SHARE = 0.001


class Figure(NamedTuple):
    label: str
    value: str | None  # None where it is not known, and `detail` then says why
    unit: str = ""
    detail: str = ""
    line: str = ""  # all of it in a few words; empty if it is not worth a line of the terminal


class Summary(NamedTuple):
    rank_count: int
    scope: list[str]  # the ranks, devices and steps that were measured
    layout: str  # empty for plain data parallelism
    step_time: Figure
    throughput: Figure
    flops: Figure
    memory: Figure
    other_metrics: list[str]
    own_cost: str  # empty where stepscope took no capture
    notes: list[tuple[str, str]]  # further lines, each with its label


def summarise(report: StepsReport) -> Summary:
    meter, count = report.meter, report.step_time_ms.count
    is_metered = report.step_time_from == "meter"
    ranks = meter.ranks if meter and is_metered else report.ranks
    devices = sorted({rank.device for rank in (*ranks, *report.ranks) if rank.device})
    scope = [plural(len(ranks), "rank"), " and ".join(devices[:2])]
    in_all = " in all" if len(ranks) > 1 else ""
    if is_metered:
        scope.append(f"{plural(count, 'metered step')}{in_all}")
    elif marker := next((rank.step_marker for rank in report.ranks if rank.step_marker), None):
        scope.append(f"{plural(count, 'call' if report.function else 'step')}{in_all} by {marker}")
    told = ("input_wait_ms", "gc_ms", "peak_memory_bytes")  # by findings, and as a figure
    return Summary(
        len(ranks),
        [each for each in scope if each],
        _layout(report),
        _step_time(report),
        _throughput(report),
        _flops(report),
        _memory(report),
        in_words(meter.metrics, meter.step_time_ms.mean or 0, told) if meter else [],
        _own_cost(report),
        list(_notes(report)),
    )


def _own_cost(report: StepsReport) -> str:
    if not (isinstance(report, Report) and (cost := report.own_cost) and cost.captures):
        return ""
    memory = f" and {format_bytes(cost.memory_bytes)}" if cost.memory_bytes else ""
    time = format_ms((cost.stall_s + cost.slowed_s) * 1000)
    return f"stepscope took {time}{memory}, which the job's figures leave out"


def _notes(report: StepsReport) -> Iterator[tuple[str, str]]:
    if report.iteration:
        parts = report.iteration.parts_ms.items()
        yield "Iteration", ", ".join(f"{name} {format_ms(ms)}" for name, ms in parts)
    for each in report.trainers[-_MOST_TRAINERS:]:
        words = [plural(each.steps, "step")]
        if each.step_time_ms:
            words[0] += f" of {format_ms(each.step_time_ms)}"
            words += in_words({"input_wait_ms": each.input_wait_ms}, each.step_time_ms)
        if rate := each.tokens_per_s or each.samples_per_s:
            words.append(f"{format_rate(rate)} {'tokens' if each.tokens_per_s else 'samples'}/s")
        where = "this report" if each.is_reported else f"see --run {each.run}"
        yield f"Trainer {each.run}", f"{', '.join(words)} (process {each.pid}; {where})"


def _layout(report: StepsReport) -> str:
    sizes = asdict(report.layout) if report.layout else {}
    split = {axis: size for axis, size in sizes.items() if size not in (1, UNSET)}
    text = " × ".join(f"{axis} {size}" for axis, size in split.items())
    pipeline = report.pipeline if isinstance(report, Report) else None
    if pipeline and pipeline.bubble_fraction is not None:
        text += f"; {pipeline.schedule or 'a schedule'} of {pipeline.microbatches} micro-batches"
        text += f", bubble {pipeline.bubble_fraction:.0%}"
        text += f" (ideal {ideal:.0%})" if (ideal := pipeline.ideal_bubble_fraction) else ""
    return text if split.keys() - {"data"} else ""


def _step_time(report: StepsReport) -> Figure:
    times = report.step_time_ms
    label = "Captures" if report.step_time_from == "capture" else "Step time"
    label = "Call time" if report.function else label
    if not times.count:
        return Figure(label, None, detail="no complete step")
    median, mean, least, most = (
        format_ms(ms or 0) for ms in (times.median, times.mean, times.min, times.max)
    )
    if times.count == 1:
        return Figure(label.removesuffix("s"), median, detail="measured once, so no spread")
    spread = f"mean {mean}, from {least} to {most}"
    return Figure(label, median, "median", spread, f"median {median}, {spread}")


def _throughput(report: StepsReport) -> Figure:
    if not report.meter:
        return Figure("Throughput", None, detail="needs a meter log")
    rates = {"tokens": None, **report.meter.rates}
    if not (known := {unit: rate for unit, rate in rates.items() if rate}):
        return Figure("Throughput", None, detail="no batch was seen; a Meter takes tokens=")
    words = {
        unit: amount(rate, "B/s")
        if unit == "bytes"
        else f"{format_rate(rate)} {unit.replace('_', ' ')}/s"
        for unit, rate in known.items()
    }
    first, *others = known
    detail = ", ".join(words[unit] for unit in others[:2]) or "of the whole job"
    line = ", ".join(words[unit] for unit in ("tokens", GENERATED, "samples") if unit in words)
    if (padding := report.meter.padding_fraction or 0) >= 0.005:
        line, detail = (f"{text}, without {padding:.0%} padding" for text in (line, detail))
    return Figure("Throughput", format_rate(known[first]), f"{first}/s", detail, line)


def _flops(report: StepsReport) -> Figure:
    """Goes by the best source that there is: MFU, the meter's count, or the traced shapes."""
    meter, peak = report.meter, report.peak
    shares = {name: f"{s:.1%}" for name, s in (("MFU", report.mfu), ("HFU", report.hfu)) if s}
    if shares and peak:
        origin = ", ".join(filter(None, [peak.dtype, f"from {peak.source}"]))
        of_peak = f"of {amount(peak.flops, 'FLOP/s')} ({origin})"
        words, first = [f"{name} {share}" for name, share in shares.items()], next(iter(shares))
        line = f"{', '.join(words)} {of_peak}"
        return Figure(first, shares[first], "".join(words[1:]), of_peak, line)
    if meter and meter.model_flops_per_s:
        rate, why = amount(meter.model_flops_per_s, "FLOP/s"), "no known peak, so no MFU"
        return Figure("Model FLOPs", rate, "a rank", why, f"{rate} a rank; {why}")
    if meter and any(each.kind.endswith("flops_hidden") for each in report.warnings):
        line = "not all could be counted, so there is no MFU"
        return Figure("MFU", None, detail=meter.mfu_unknown or "", line=line)
    if isinstance(report, Report) and (counted := report.flop_utilisation):
        rate, is_partial = amount(counted.flops_per_s, "FLOP/s"), counted.coverage < _WHOLE_COVERAGE
        coverage = f"counted in {counted.coverage:.0%} of compute"
        share = f", {counted.share:.1%} of the peak" if counted.share else ""
        line = f"{'at least ' if is_partial else ''}{rate}{share} ({coverage})"
        if counted.peak_flops:
            coverage = f"of {amount(counted.peak_flops, 'FLOP/s')} ({counted.dtype}), {coverage}"
        value = f"{counted.share:.1%}" if (counted.share or 0) >= _LEAST_SHARE else rate
        return Figure("FLOP utilisation", value, "or more" if is_partial else "", coverage, line)
    why = (meter and meter.mfu_unknown) or "needs a meter log or --flops-per-step"
    return Figure("MFU", None, detail=why)


def _memory(report: StepsReport) -> Figure:
    """Takes the higher of the meter's peak and a recording's, which has a section of its own."""
    meter, recorded = report.meter, report.memory if isinstance(report, Report) else None
    metered = (meter and meter.peak_memory_bytes) or 0
    if recorded and recorded.peak_allocated_bytes > metered:
        peak, size = recorded.peak_allocated_bytes, recorded.device_memory_bytes
        unit = "or more" if recorded.peak_is_lower_bound else ""
        where = f"allocated on the {recorded.memory}"
    elif meter and metered:
        peak, size, unit = metered, meter.ranks[0].device_memory_bytes, ""
        where = "allocated on the device" if meter.device else "of the process"
    else:
        return Figure("Peak memory", None, detail="not recorded")
    detail = f"of {format_bytes(size)}, {where}" if size else where
    line = f"peak memory {format_bytes(peak)}" if metered else ""
    return Figure("Peak memory", format_bytes(peak), unit, detail, line)
