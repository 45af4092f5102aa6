"""Replays a virtual GPU's step with real times for its kernels, its collectives and its host.

A kernel's time follows from its operator's FLOPs and bytes. The shares of the peaks are medians of
other people's measurements of single operators: those in ai-dynamo/aiconfigurator and
sitar-lab/NeuSight, and public traces. None is fitted to a whole step.
"""

import re
from math import hypot, prod
from typing import Any

import numpy as np

from stepscope.analysis.graph import Floats, NotReplayableError
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.rank.calls import find_calls
from stepscope.analysis.rank.costs import ITEM_BYTES, MEMORY_FAMILIES, Cost, Inputs, arithmetic
from stepscope.common import peaks
from stepscope.common.records.fit import GPUS_A_NODE, EstimatedTime
from stepscope.trace.columns import follow, ints, named, of_kind
from stepscope.trace.derived.collectives import collective_rows
from stepscope.trace.intervals import Ints
from stepscope.trace.kernels.classes import KERNEL_DTYPES, kernel_dtypes, multiplies
from stepscope.trace.nesting import innermost
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.vocabulary import GRAPH_LAUNCH

_KERNEL_NS = 3000  # to start and drain any kernel
_PCIE_BYTES_PER_NS = 25
# Of the bandwidth: kernels that stream whole vectors, and those that reduce or follow strides.
_STREAMING_SHARE, _OTHER_SHARE = 0.87, 0.65
_STREAMING = re.compile(r"vectorized_elementwise|multi_tensor|fused_dropout|^triton_poi|^Mem")
# These load one element at a time, so narrow ones take as long as floats.
_UNVECTORISED = re.compile(r"::(unrolled_)?elementwise_kernel|softmax_warp")
_NARROW_HEAD, _NARROW_HEAD_SHARE, _ATTENTION_SHARE = 64, 0.37, 0.48
_ATTENTION_BACKWARD = 1.25  # it computes the scores again
# Assumptions: cuDNN beside a matmul, and a 16-bit matmul with a size that is no multiple of 8.
_CONVOLUTION_SHARE, _UNALIGNED_SHARE = 0.6, 0.5
# They read or write only some of their first input.
_GATHERS = re.compile(r"::(index(_select)?|gather|take|embedding|nll_loss\w*)$")
_SCATTERS = re.compile(r"::(_index_put_impl|index_(add|copy|fill)|scatter\w*?)_?$")

_LAUNCH_NS = 4000  # what a real driver adds to the host's time for each launch
# NCCL's bus bandwidth as a share of the link's, and its latency, as aiconfigurator measured.
_LINK_SHARE, _COLLECTIVE_NS = 0.72, 15_000
# Assumptions: a hop of a ring, and each GPU's network card beside NVLink and beside PCIe.
_HOP_NS, _CARD_BYTES_PER_NS, _NVLINK_GB_PER_S = 2000, (12.5, 50), 100
# Factors on the kernels', the collectives' and the host's times, for the ends of the range. The
# high end was set from `benchmarks/fit_accuracy.py`: whole jobs run slower than single operators.
_LOW, _HIGH = (0.85, 0.85, 0.5), (1.5, 2, 1.5)


def _kernel_ns(trace: RankTrace, gpu: str) -> Floats:
    """A time for each row of `device`. Those of collectives are left to the caller."""
    host, device, rates = trace.host, trace.device, _Rates(gpu)
    parents, launches = ints(host, "parent"), ints(device, "launch")
    rows, signatures, costs = find_calls(host)
    cost_of = {row: costs[at] for row, at in zip(rows.tolist(), signatures.tolist(), strict=True)}
    calls = follow(innermost(parents, np.isin(np.arange(len(host)), rows)), launches)
    operators = follow(innermost(parents, of_kind(host, "operator")), launches)
    names = device["name"].to_list()
    is_heavy, dtypes = multiplies(device["name"]), kernel_dtypes(device["name"])
    is_kernel = device["bytes"].is_null().to_numpy()
    # The work is that of the call for a matmul's kernels, and of the innermost operator otherwise.
    owners = np.where(is_heavy & (calls >= 0), calls, operators)
    sharers = np.bincount(owners[is_kernel] + 1, minlength=len(host) + 1)[owners + 1]
    allocated = _allocated_bytes(trace, owners)
    recorded = ints(device, "end") - ints(device, "start")
    times = np.zeros(len(device))
    for at, (name, owner, size) in enumerate(
        zip(names, owners.tolist(), device["bytes"], strict=True)
    ):
        inputs, cost = cost_of.get(owner, (None, None))
        if size is not None:
            times[at] = rates.transfer_ns(name, size)
        elif "multi_tensor_apply" in name:  # the virtual GPU gave it the time of its bytes
            times[at] = recorded[at] / _STREAMING_SHARE
        elif inputs and cost and cost.family not in MEMORY_FAMILIES:
            times[at] = rates.arithmetic_ns(KERNEL_DTYPES[dtypes[at]], inputs, cost) / sharers[at]
        elif owner >= 0:
            operator = host.row(owner, named=True)
            times[at] = rates.traffic_ns(name, operator, allocated[at]) / sharers[at]
    return times + _KERNEL_NS


def _allocated_bytes(trace: RankTrace, operators: Ints) -> Ints:
    """What each operator allocated, which is nearly always its results."""
    events = trace.memory.filter("on_device").sort("time")
    totals = np.r_[0, np.maximum(ints(events, "bytes"), 0).cumsum()]
    first, last = (
        np.searchsorted(ints(events, "time"), follow(ints(trace.host, edge), operators))
        for edge in ("start", "end")
    )
    return np.asarray(totals[last] - totals[first])


class _Rates:
    def __init__(self, gpu: str) -> None:
        self._gpu, self._hardware = peaks.find_hardware(gpu)
        self._bytes_per_ns = (peaks.peak_bytes_per_s(gpu) or 0) / 1e9

    def transfer_ns(self, name: str, size: int) -> float:
        if "HtoD" in name or "DtoH" in name:
            return size / _PCIE_BYTES_PER_NS
        return size * (1 + ("DtoD" in name)) / (_STREAMING_SHARE * self._bytes_per_ns)

    def traffic_ns(self, kernel: str, operator: dict[str, Any], allocated: int) -> float:
        name, inputs = operator["name"], Inputs.parse(operator["shapes"], operator["dtypes"], "", 0)
        widths = [ITEM_BYTES.get(inputs.dtype(at) or "", 4) for at in range(len(inputs.shapes))]
        read = [prod(inputs.shape(at) or (0,)) * width for at, width in enumerate(widths)] or [0]
        if _GATHERS.search(name) or name == "aten::cat":
            moved = 2 * allocated
        elif _SCATTERS.search(name):
            moved = 2 * sum(read[1:])
        else:
            rewrites = name.endswith("_") and not re.search("::(copy|fill|zero)_", name)
            moved = sum(read) + (allocated or read[0] * rewrites)
        if _UNVECTORISED.search(kernel):
            moved = moved * 4 // min(4, max(widths[:2], default=4))
        share = _STREAMING_SHARE if _STREAMING.search(kernel) else _OTHER_SHARE
        return moved / (share * self._bytes_per_ns)

    def arithmetic_ns(self, of_kernel: str | None, inputs: Inputs, cost: Cost) -> float:
        dtype = arithmetic(inputs.dtype(cost.operand), of_kernel) or "fp32"
        if dtype == "fp32" and cost.family == "convolution":
            dtype = "tf32"  # torch's default
        if not (peak := peaks.peak_flops(self._gpu, dtype)):
            dtype, peak = "fp32", peaks.peak_flops(self._gpu, "fp32") or 1
        flops, width = float(cost.flops), ITEM_BYTES[dtype]
        share = self._hardware.fp32_share if dtype == "fp32" else self._hardware.tensor_share
        if cost.family == "attention":
            flops *= (_ATTENTION_BACKWARD if cost.operand else 1) / (1 + _is_causal(inputs))
            is_narrow = cost.shapes[0][-1] <= _NARROW_HEAD
            if dtype != "fp32":
                share = min(share, _NARROW_HEAD_SHARE if is_narrow else _ATTENTION_SHARE)
        elif cost.family == "convolution":
            share *= _CONVOLUTION_SHARE
        elif width < 4 and any(size % 8 for size in cost.sizes):
            share *= _UNALIGNED_SHARE
        memory_ns = cost.elements * width / (_STREAMING_SHARE * self._bytes_per_ns)
        return hypot(flops / (share * peak) * 1e9, memory_ns)  # near the ridge, both limit it


def _is_causal(inputs: Inputs) -> bool:
    """In every signature, that is the first flag after the rate of dropout."""
    found = re.search(r"\d\.\d*(e-\d+)?;.*?(?<=;)(True|False)(;|$)", ";".join(inputs.arguments))
    return found is not None and found[2] == "True"


def estimate_step(loaded: LoadedJob, gpu: str, host_ms: float) -> EstimatedTime:
    """`host_ms` is what the host took for a step that was not traced."""
    if not loaded.job.traced_ranks:
        failures = (each.message for each in loaded.job.notices if each.kind == "capture_failed")
        raise NotReplayableError(next(failures, "the script ended before a step could be traced"))
    replay = loaded.thorough_replay
    model = replay.models[0]
    trace = model.trace
    if named(trace.host, GRAPH_LAUNCH).any():
        raise NotReplayableError("CUDA graphs hide the shapes of their kernels")
    rows = collective_rows(trace)
    work = _kernel_ns(trace, gpu)
    work[rows] = _collective_ns(trace, gpu)
    is_collective = np.isin(np.arange(len(work)), rows)
    steps = len(trace.steps.table)
    host_ms += _LAUNCH_NS * len(model.work.row) / steps / 1e6
    host_factor = host_ms / replay.retimed_ms(np.zeros(len(work)), 1)

    def step_ms(kernels: float, collectives: float, host: float) -> float:
        return replay.retimed_ms(
            work * np.where(is_collective, collectives, kernels), host_factor * host
        )

    def each_step_ms(chosen: Floats) -> float:
        return float(chosen[model.work.row].sum()) / steps / 1e6

    return EstimatedTime(
        low=step_ms(*_LOW),
        estimate=step_ms(1, 1, 1),
        high=step_ms(*_HIGH),
        kernels=each_step_ms(work * ~is_collective),
        collectives=each_step_ms(work * is_collective),
        host=host_ms,
    )


def _collective_ns(trace: RankTrace, gpu: str) -> list[float]:
    """Each runs on a ring, whose slowest link sets its pace."""
    link = peaks.find_hardware(gpu)[1].link_gb_per_s
    times = []
    for kind, size, members, listed in trace.collectives.select(
        "collective", "bytes", "group_size", "group_ranks"
    ).iter_rows():
        members = members or 1
        ranks = list(map(int, re.findall(r"\d+", listed or "")))  # torch shortens long lists
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        on_node = min(members, -(-GPUS_A_NODE // stride))
        cards = on_node * _CARD_BYTES_PER_NS[link >= _NVLINK_GB_PER_S]
        rate = _LINK_SHARE * (link if on_node == members else min(link, cards))
        passes = (2 if kind == "all_reduce" else 1) * (members - 1)
        times.append(_COLLECTIVE_NS + passes * (_HOP_NS + (size or 0) / members / rate))
    return times
