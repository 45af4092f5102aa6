"""Arithmetic on 32-bit operands, whether or not it runs on tensor cores."""

import re

import numpy as np
from numpy.typing import NDArray

from stepscope.analysis.rank.remedies.remedy import Remedy
from stepscope.common import peaks
from stepscope.trace.derived.compute import ComputeWork, optimizer_time
from stepscope.trace.intervals import Mask
from stepscope.trace.kernels.classes import ARITHMETIC_CLASSES, KERNEL_DTYPES, kernel_dtypes

# Each is found in the name of such a device, or else in those of cuBLAS's kernels for it.
_NO_TENSOR_CORES = re.compile(r"\b(P100|P40?|K80|M60|GTX|TITAN Xp?)\b|^(maxwell|pascal|kepler)_")
_NO_BF16 = re.compile(r"V100|\bT4\b|RTX 20|TITAN (V|RTX)|Quadro RTX|^(cudnn_\w+_)?(volta|turing)_")
_MATRIX_VECTOR = re.compile("gemv")  # limited by memory, in any precision
# fp32 kernels come closer to their peak than those on tensor cores do.
_SHARE_OF_PEAKS_RATIO = 0.5
_LEAST_SPEEDUP, _UNKNOWN_SPEEDUP = 1.5, 2.0
# The speed-ups in 16 bits that reruns of public jobs showed.
_MOST_FOR_MATMULS, _MOST_FOR_CONVOLUTIONS, _MOST_IN_TF32 = 5.2, 3.0, 4.0
_TF32_MATMULS, _TF32_CONVOLUTIONS, _FUSED_ATTENTION = 2.2, 1.9, 5.0
_IN_USE = 0.25
_ENOUGH_IN_TF32 = 0.7  # of the saving in 16 bits, for the smaller change to be advised
_FIXED_NS = 4_000  # of a kernel: to start and drain it


def use_tensor_cores(work: ComputeWork) -> Remedy | None:
    device = work.identity.device or ""
    if not work.on_device or _runs_on(work, _NO_TENSOR_CORES):
        return None
    convolutions, attention = work.of_class("convolution"), work.of_class("attention")
    arithmetic = work.of_class(*ARITHMETIC_CLASSES) & ~work.named(_MATRIX_VECTOR)
    recorded = np.zeros(len(arithmetic), np.int8)
    recorded[arithmetic] = kernel_dtypes(work.name.filter(arithmetic))

    def runs_in(*dtypes: str) -> Mask:
        return np.isin(recorded, list(map(KERNEL_DTYPES.index, dtypes)))

    def saved(chosen: Mask, speedups: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.maximum(work.ns - _FIXED_NS, 0) * (1 - 1 / speedups) * chosen)

    plain, in_tf32 = runs_in("fp32"), runs_in("tf32")
    for family in (convolutions, work.of_class("matmul")):
        # Where TF32 is in real use, the library preferred fp32 for shapes that gain little.
        if work.ns[in_tf32 & family].sum() > _IN_USE * work.ns[plain & family].sum():
            in_tf32, plain = in_tf32 | (plain & family), plain & ~family
    dtype = "fp16" if _runs_on(work, _NO_BF16) else "bf16"
    chosen = (plain | in_tf32) & ~optimizer_time(work.host).holds(work.issued)  # autocast's reach
    most = np.where(convolutions, _MOST_FOR_CONVOLUTIONS, _MOST_FOR_MATMULS)
    speedups = np.select(
        [attention, in_tf32 & convolutions, in_tf32],
        [_FUSED_ATTENTION, _TF32_CONVOLUTIONS, _TF32_MATMULS],
        np.minimum(_speedup(device, dtype), most),
    )
    by_tf32 = np.minimum(_speedup(device, "tf32"), np.minimum(most, _MOST_IN_TF32))
    to_beat = _ENOUGH_IN_TF32 * saved(chosen, speedups).sum()
    if _gains_by_tf32(work, device) and saved(plain & ~attention, by_tf32).sum() > to_beat:
        dtype, chosen, speedups = "tf32", plain & ~attention, by_tf32
    if not chosen.any():
        return None
    is_mixed = work.ns[runs_in("bf16", "fp16", "fp8")].sum() > 0.1 * work.ns[chosen].sum()
    typical = np.average(speedups[chosen], weights=work.ns[chosen] + 1)
    variant = "outside_autocast" if is_mixed and dtype != "tf32" else dtype
    if dtype == "tf32" and 2 * work.ns[chosen & convolutions].sum() > work.ns[chosen].sum():
        variant = "tf32_convolutions"
    return Remedy(
        variant=variant,
        assumption=f"they run {typical:.2g} times as fast in {dtype}, and all else as before",
        chosen=chosen,
        factors=1 - saved(chosen, speedups) / np.maximum(work.ns, 1),
        unlaunched=chosen & False,
    )


def _speedup(device: str, dtype: str) -> float:
    """Returns how much faster a kernel that is off the tensor cores gets on them."""
    plain, faster = peaks.peak_flops(device, "fp32"), peaks.peak_flops(device, dtype)
    speedup = _SHARE_OF_PEAKS_RATIO * faster / plain if plain and faster else _UNKNOWN_SPEEDUP
    return max(speedup, _LEAST_SPEEDUP)


def _gains_by_tf32(work: ComputeWork, device: str) -> bool:
    plain, tf32 = peaks.peak_flops(device, "fp32"), peaks.peak_flops(device, "tf32")
    # ROCm needs more than torch's switch for TF32.
    is_possible = "Instinct" not in device and not _runs_on(work, _NO_BF16)
    return bool(is_possible and plain and tf32 and tf32 >= 4 * plain)


def _runs_on(work: ComputeWork, generation: re.Pattern[str]) -> bool:
    by_kernels = any(map(generation.match, work.name.unique()))
    return by_kernels or bool(generation.search(work.identity.device or ""))
