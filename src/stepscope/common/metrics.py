"""What the meter measures in each step, besides its time, amounts, regions and FLOPs.

A row here is a column of the log and of SQL's `meter`. With a `key`, it is also a figure in
`summary()`, the printed line, `watch`, the report and the page. The meter measures it by putting a
number under the column's name into `StepRecord.metrics`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct

from stepscope.common.text import amount, format_ms

Reduction = Literal["mean", "sum", "max", "min"]
REDUCTIONS: dict[Reduction, Callable[[Sequence[float]], float]] = {
    "mean": fmean,
    "sum": sum,
    "max": max,
    "min": min,
}
_NOTABLE_SHARE = 0.01  # of a step


class Metric(Struct, frozen=True):
    column: str
    unit: str  # "ns" for a part of the step's time, "B", or another such as "J" or "Hz"
    label: str
    key: str | None = None  # of its figure; times are then in ms
    over_steps: Literal["mean", "max"] = "mean"  # a mean is over the timed steps that have it
    over_ranks: Reduction = "mean"
    absent: int | None = None  # what a step without it has, if others have it

    @property
    def is_whole(self) -> bool:
        """Whether the log holds it as a whole number."""
        return self.unit in ("ns", "B", "bits")

    @property
    def divisor(self) -> int:
        """What turns the log's unit into the figure's."""
        return 10**6 if self.unit == "ns" else 1

    @property
    def sql_name(self) -> str:
        return self.column.removesuffix("_ns") + "_ms" if self.unit == "ns" else self.column

    def format(self, figure: float) -> str:
        return format_ms(figure) if self.unit == "ns" else amount(figure, self.unit)


METRICS = [
    # On a GPU, only as far as the device sat idle.
    Metric("input_ns", "ns", "input", "input_wait_ms", absent=0),
    # Host time, some of which a GPU's queue may hide.
    Metric("gc_ns", "ns", "gc", "gc_ms"),
    Metric("cpu_ns", "ns", "CPU time of the training thread"),
    # These four are read in a sample of the steps.
    Metric("system_ns", "ns", "CPU time of the training thread in the kernel, as for page faults"),
    Metric("input_cpu_ns", "ns", "CPU time of the training thread inside the loader"),
    Metric("core_wait_ns", "ns", "waiting for a core", "core_wait_ms"),
    Metric("cpu_throttled_ns", "ns", "held back by the CPU quota", "cpu_throttled_ms"),
    Metric("body_ns", "ns", "host time in the step's block, without pauses"),
    # On a GPU, the device's wait.
    Metric("waited_ns", "ns", "waiting for other ranks", absent=0),
    Metric("peak_memory_bytes", "B", "peak memory", "peak_memory_bytes", "max", "max"),
    Metric("allocated_bytes", "B", "allocated on the device at the step's end"),
    Metric("reserved_bytes", "B", "held by the device's allocator at the step's end"),
    Metric("rss_bytes", "B", "the process's resident size"),
    # From NVML, as it was last read.
    Metric("gpu_clock_hz", "Hz", "GPU clock", "gpu_clock_hz", over_ranks="min"),
    Metric("gpu_max_clock_hz", "Hz", "the GPU's highest clock"),
    Metric("gpu_throttle_reasons", "bits", "NVML's reasons for a lower clock"),
    Metric("gpu_energy_j", "J", "GPU energy a step", "gpu_energy_j", over_ranks="sum"),
    Metric("token_slots", "tokens", "tokens with their padding, where a mask tells"),
    Metric("overhang_slots", "tokens", "padding beyond each batch's longest row"),
]
FIGURES = {metric.key: metric for metric in METRICS if metric.key}


def in_words(
    figures: Mapping[str, float | None], step_ms: float, but: Collection[str] = ()
) -> list[str]:
    """Describes each known figure, except those in `but` and times that are slight."""
    words = []
    for key, metric in FIGURES.items():
        if key in but or (value := figures.get(key)) is None:
            continue
        if metric.unit != "ns":
            words.append(f"{metric.label} {metric.format(value)}")
        elif value > _NOTABLE_SHARE * step_ms > 0:
            words.append(f"{metric.label} {value / step_ms:.0%}")
    return words
