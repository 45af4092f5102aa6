"""The answers of `stepscope tune` and `stepscope fit` in the terminal."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stepscope.analysis.job.memory import Overview
from stepscope.common.records.fit import Fit
from stepscope.common.records.tuning import Trial, Tuning
from stepscope.common.text import amount, format_bytes, format_range, format_seconds, plural
from stepscope.render.cells import UNKNOWN, duration, percent, plain
from stepscope.render.terminal.console import labelled
from stepscope.render.terminal.report import owners_of_peak

_VAGUE = 10  # an interval that spans this factor, and includes 1, tells the reader nothing
ENDINGS = {
    "budget": "The budget ran out; a larger --budget would try more.",
    "interrupted": "Tuning was interrupted; this is the result so far.",
}

_FITS = {True: "yes", False: "no", None: "perhaps"}


def tuning_view(tuning: Tuning) -> RenderableType:
    return Group(*_trials(tuning.trials), *_notes(tuning), *_closing(tuning))


def trial_line(trial: Trial) -> str:
    fate = f"kept, at {interval(trial.speedup)}" if trial.kept else "left out"
    return f"{trial.name} is {fate}: {trial.reason}"


def interval(speedup: tuple[float, float] | None) -> str:
    if speedup and speedup[1] > _VAGUE * speedup[0] and speedup[0] < 1:
        return "too noisy"
    return f"{speedup[0]:.2f} to {speedup[1]:.2f}×" if speedup else UNKNOWN


def _trials(trials: list[Trial]) -> Iterator[RenderableType]:
    table = Table("Trial", box=None, pad_edge=False)
    for heading in ("Before", "After", "Predicted", "Speed-up"):
        table.add_column(heading, justify="right")
    table.add_column("Training")
    table.add_column("Kept")
    for trial in trials:
        times = map(duration, (trial.before_ms, trial.step_ms, trial.predicted_ms))
        kept = Text("yes", "green") if trial.kept else "no"
        table.add_row(trial.name, *times, interval(trial.speedup), trial.numerics, kept)
    if trials:
        yield from (table, Text())


def _costs(trial: Trial) -> str:
    costs = "It adds no start-up time."
    if trial.startup_s and trial.payback_steps:
        payback = plural(trial.payback_steps, "step")
        costs = f"It adds {format_seconds(trial.startup_s)} of start-up, paid back after {payback}."
    if trial.peak_memory_bytes and (added := trial.added_memory_bytes) is not None:
        change = f"{format_bytes(abs(added))} {'less' if added < 0 else 'more'}"
        costs += f" Peak memory is {format_bytes(trial.peak_memory_bytes)}, {change}."
    return costs


def note(trial: Trial) -> str:
    return f"{trial.change}. {_costs(trial)}" if trial.kept else f"Left out: {trial.reason}."


def _notes(tuning: Tuning) -> Iterator[Text]:
    for trial in tuning.trials:
        yield plain(f"{trial.name}: ", "bold") + plain(note(trial))
    if tuning.advice:
        yield Text("\nTo do by hand, and to prove with --patch", "bold")
    for advice in tuning.advice:
        worth = f"; it may save {duration(advice.saving_ms)}" if advice.saving_ms else ""
        yield plain(f"{advice.name} ({advice.reason}{worth}): {advice.fix}")
    if tuning.trials or tuning.advice:
        yield Text()


def outcome(tuning: Tuning) -> str:
    before, after, took = tuning.baseline_ms, tuning.tuned_ms, format_seconds(tuning.seconds)
    if tuning.patch and before and after:
        return f"A step takes {duration(after)}, down from {duration(before)}. Tuning took {took}."
    pace = f" A step takes {duration(before)}." if before else ""
    return f"No change was proved in {took}, so there is no patch.{pace}"


def _closing(tuning: Tuning) -> Iterator[Text]:
    if tuning.ended in ENDINGS:
        yield Text(ENDINGS[tuning.ended], "yellow")
    before, after = tuning.baseline_ms, tuning.tuned_ms
    if not (tuning.patch and before and after):
        yield Text(outcome(tuning), "bold")
        return
    path = Path(tuning.patch)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    yield Text(outcome(tuning))
    gain = f"{before / after:.2f} times as fast ({interval(tuning.speedup)})"
    yield Text(f"{gain}, with the same training. To apply it:", "bold")
    yield plain(f"  patch -p1 < {shlex.quote(str(path))}")


def fit_view(answers: list[Fit]) -> RenderableType:
    parts = _one_gpu(answers[0]) if len(answers) == 1 else _several_gpus(answers)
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


def _one_gpu(fit: Fit) -> Iterator[RenderableType]:
    yield plain(verdict(fit), "bold")
    yield from caveats(fit)
    reserved, overhead = map(format_bytes, (fit.peak_reserved_bytes, fit.overhead_bytes))
    yield labelled("Memory", f"{reserved} reserved by torch at the peak, and {overhead} beside it")
    if time := fit.step_time_ms:
        likely = format_range(time.low, time.high)
        yield labelled("Step time", f"about {duration(time.estimate)} ({likely})")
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


def _several_gpus(answers: list[Fit]) -> Iterator[RenderableType]:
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
