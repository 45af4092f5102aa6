"""`stepscope fit` in the terminal."""

from collections.abc import Iterator

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stepscope.analysis.job.memory import Overview
from stepscope.common.records.fit import Fit
from stepscope.common.text import amount, format_bytes, format_range
from stepscope.render.cells import UNKNOWN, duration, percent, plain
from stepscope.render.terminal.console import labelled
from stepscope.render.terminal.memory import owners_of_peak

_FITS = {True: "yes", False: "no", None: "perhaps"}


def fit_view(answers: list[Fit]) -> RenderableType:
    parts = _one(answers[0]) if len(answers) == 1 else _several(answers)
    return Group(Text(), *parts, Text(), plain(assumed(answers[0]), "dim"))


def assumed(fit: Fit) -> str:
    libraries = "the context and NCCL" if fit.gpus > 1 else "the context"
    overhead = format_bytes(fit.overhead_bytes)
    return (
        f"These figures are from a virtual GPU. They assume {overhead} for {libraries}, no "
        f"workspace for cuDNN, and no higher peak after the first {fit.steps} steps."
    )


def verdict(fit: Fit) -> str:
    where = f"{fit.gpus:,} × {fit.gpu}" if fit.gpus > 1 else f"one {fit.gpu}"
    least = "at least " if fit.is_lower_bound else ""
    tensors = f"{least}{format_bytes(fit.peak_allocated_bytes)} of {format_bytes(fit.device_bytes)}"
    if fit.fits is False:
        return f"It does not fit on {where}: its tensors alone need {tensors}."
    if fit.largest:
        number = f"{'at most ' if fit.is_lower_bound else ''}{fit.largest:,}"
        return f"The largest that fits on {where} is {number}, whose tensors take {tensors}."
    return f"It {'fits' if fit.fits else 'may fit'} on {where}, where its tensors take {tensors}."


def _one(fit: Fit) -> Iterator[RenderableType]:
    yield plain(verdict(fit), "bold")
    yield from caveats(fit)
    reserved, overhead = map(format_bytes, (fit.peak_reserved_bytes, fit.overhead_bytes))
    yield labelled("Memory", f"{reserved} reserved by torch at the peak, and {overhead} beside it")
    if time := fit.step_time_ms:
        yield labelled(
            "Step time", f"about {duration(time.estimate)} ({format_range(time.low, time.high)})"
        )
        parts = {"kernels": time.kernels, "collectives": time.collectives, "the host": time.host}
        each = ", ".join(f"{name} {duration(ms)}" for name, ms in parts.items() if ms)
        yield labelled("", f"{each}, which overlap")
    else:
        yield labelled("Step time", f"unknown: {fit.step_time_unknown}")
    if rates := [each for each in (rate(fit), fit.mfu and f"MFU {percent(fit.mfu)}") if each]:
        yield labelled("Throughput", ", ".join(rates))
    if fit.memory:
        memory = msgspec.convert(fit.memory, Overview)
        yield from owners_of_peak(memory)
        if not (fit.largest or fit.fits is None):
            yield from (Text(), plain(memory.conclusion, "bold"))


def caveats(fit: Fit) -> Iterator[Text]:
    if fit.limit:
        yield plain(f"The next number that was tried fails for another reason: {fit.limit}")
    for doubt in fit.doubts:
        yield Text("The figures are a lower bound: ", "yellow") + plain(f"{doubt}.")


def rate(fit: Fit) -> str | None:
    if fit.tokens_per_s:
        return f"{amount(fit.tokens_per_s)} tokens/s"
    return f"{amount(fit.samples_per_s)} samples/s" if fit.samples_per_s else None


def _several(answers: list[Fit]) -> Iterator[RenderableType]:
    searched = any(fit.largest for fit in answers)
    table = Table("GPU", "Fits", box=None, pad_edge=False)
    headings = ["Reserved", "Of", "Step", "Range", "Throughput", "MFU"]
    for heading in ["Largest", *headings] if searched else headings:
        table.add_column(heading, justify="right")
    for fit in answers:
        time = fit.step_time_ms if fit.fits is not False else None
        speed = [UNKNOWN] * 4
        if time:
            speed = [duration(time.estimate), format_range(time.low, time.high)]
            speed += [rate(fit) or UNKNOWN, percent(fit.mfu)]
        sizes = map(format_bytes, (fit.peak_reserved_bytes, fit.device_bytes))
        largest = [f"{fit.largest:,}" if fit.largest else UNKNOWN] if searched else []
        table.add_row(fit.gpu, _FITS[fit.fits], *largest, *sizes, *speed)
    yield table
    yield from {line.plain: line for fit in answers for line in caveats(fit)}.values()
