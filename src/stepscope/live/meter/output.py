"""Where a meter's figures go: the user's logger, or the terminal."""

import inspect
from collections.abc import Callable
from typing import Any

from stepscope.common.errors import UsageError
from stepscope.common.metrics import in_words
from stepscope.common.text import amount, format_ms, printable
from stepscope.live import stderr
from stepscope.live.meter.wandb_rows import WandbRows

PREFIX = "perf/"
_MOST_REGIONS = 4  # in a printed line
Known = dict[str, float]
Logger = Callable[[Known, int], None]


def logger_for(log: Any) -> Logger | None:
    """Adapts whatever `log=` was given to a function of the figures and the step count."""
    if log is None or log is False:
        return print_line if log is None else None
    if hasattr(log, "add_scalar"):

        def write_scalars(figures: Known, step: int) -> None:
            for name, value in figures.items():
                log.add_scalar(PREFIX + name, value, step)

        return write_scalars
    if not callable(log):
        raise UsageError(
            f"log takes a function of a dict, a TensorBoard writer or False, not {log!r}"
        )
    parameters = _parameters(log)
    if "commit" in parameters:
        log, parameters = WandbRows(log), []

    def call(figures: Known, step: int) -> None:
        named = {PREFIX + name: value for name, value in figures.items()}
        # MLflow files everything under step 0 unless told.
        log(named, **({"step": step} if "step" in parameters else {}))

    return call


def _parameters(log: Callable[..., object]) -> list[str]:
    """The names of those after the first."""
    try:
        return list(inspect.signature(log).parameters)[1:]
    except ValueError:  # a built-in with no signature
        return []


def print_line(figures: Known, step: int) -> None:
    stderr.say(format_line(figures, step))


def format_line(figures: Known, step: int) -> str:
    if "step_time_ms" not in figures:
        return f"step {step:,} | no timed step since the last line"
    time_ms = figures["step_time_ms"]
    parts = [f"step {step:,}", f"{format_ms(time_ms)}/step"]
    for key, value in figures.items():
        if key.endswith("_per_s") and key not in ("bytes_per_s", "hardware_flops_per_s"):
            name = "FLOP" if key == "model_flops_per_s" else printable(key.removesuffix("_per_s"))
            parts.append(f"{amount(value).replace(' ', '')} {name}/s")
    if figures.get("padding_fraction", 0) > 0.01:
        parts.append(f"padding {figures['padding_fraction']:.0%}")
    if "mfu" in figures:
        parts.append(f"MFU {100 * figures['mfu']:.3g}%")
        if figures.get("hfu", 0) > 1.005 * figures["mfu"]:
            parts.append(f"HFU {100 * figures['hfu']:.3g}%")
    outermost = (key for key in figures if key.startswith("region_") and "/" not in key)
    longest = sorted(outermost, key=lambda key: -figures[key])[:_MOST_REGIONS]
    regions = ((key, key.removeprefix("region_").removesuffix("_ms")) for key in longest)
    parts += in_words(figures, time_ms, but=["peak_memory_bytes"])
    parts += [
        f"{name} {figures[key] / time_ms:.0%}"
        for key, name in regions
        if figures[key] > 0.01 * time_ms > 0
    ]
    if "peak_memory_bytes" in figures:
        parts.append(f"peak {figures['peak_memory_bytes'] / 2**30:.2f} GiB")
    return " | ".join(parts)
