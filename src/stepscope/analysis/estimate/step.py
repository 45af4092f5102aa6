"""Replays a virtual GPU's step with real times for its kernels, its collectives and its host."""

import re

import numpy as np

from stepscope.analysis.estimate.kernels import kernel_ns
from stepscope.analysis.graph import Floats, NotReplayableError
from stepscope.analysis.loaded import LoadedJob
from stepscope.analysis.replay.engine import Replay
from stepscope.common import peaks
from stepscope.common.records.fit import GPUS_A_NODE, EstimatedTime
from stepscope.trace.columns import named
from stepscope.trace.derived.collectives import collective_rows
from stepscope.trace.rank_trace import RankTrace
from stepscope.trace.vocabulary import GRAPH_LAUNCH

_LAUNCH_NS = 4000  # what a real driver adds to the host's time for each launch
# NCCL's bus bandwidth as a share of the link's, and its latency, as aiconfigurator measured.
_LINK_SHARE, _COLLECTIVE_NS = 0.72, 15_000
# Assumptions: a hop of a ring, and each GPU's network card beside NVLink and beside PCIe.
_HOP_NS, _CARD_BYTES_PER_NS, _NVLINK_GB_PER_S = 2000, (12.5, 50), 100
# Factors on the kernels', the collectives' and the host's times, for the ends of the range. The
# high end was set from `benchmarks/fit_accuracy.py`: whole jobs run slower than single operators.
_LOW, _HIGH = (0.85, 0.85, 0.5), (1.5, 2, 1.5)


def estimate_step(loaded: LoadedJob, gpu: str, host_ms: float) -> EstimatedTime:
    """`host_ms` is what the host took for a step that was not traced."""
    if not loaded.job.traced_ranks:
        failures = (each.message for each in loaded.job.notices if each.kind == "capture_failed")
        raise NotReplayableError(next(failures, "the script ended before a step could be traced"))
    replay: Replay = loaded.thorough_replay
    model = replay.ranks[0].model
    trace = model.trace
    if named(trace.host, GRAPH_LAUNCH).any():
        raise NotReplayableError("CUDA graphs hide the shapes of their kernels")
    rows = collective_rows(trace)
    work = kernel_ns(trace, gpu)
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
        ranks = [
            int(rank) for rank in re.findall(r"\d+", listed or "")
        ]  # torch shortens long lists
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        on_node = min(members, -(-GPUS_A_NODE // stride))
        cards = on_node * _CARD_BYTES_PER_NS[link >= _NVLINK_GB_PER_S]
        rate = _LINK_SHARE * (link if on_node == members else min(link, cards))
        passes = (2 if kind == "all_reduce" else 1) * (members - 1)
        times.append(_COLLECTIVE_NS + passes * (_HOP_NS + (size or 0) / members / rate))
    return times
