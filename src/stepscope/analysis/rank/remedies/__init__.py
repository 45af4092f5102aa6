"""Fixes to the compute work itself."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from stepscope.analysis.rank.job_setup import is_xla
from stepscope.analysis.rank.remedies.attention import fuse_attention
from stepscope.analysis.rank.remedies.precision import use_tensor_cores
from stepscope.analysis.rank.remedies.remedy import Remedy
from stepscope.analysis.rank.remedies.traffic import drop_transposes, fuse_chains, fuse_optimizer
from stepscope.trace.derived.compute import ComputeWork
from stepscope.trace.rank_trace import RankTrace

REMEDIES: dict[str, Callable[[ComputeWork], Remedy | None]] = {
    "precision": use_tensor_cores,
    "attention": fuse_attention,
    "fusion": fuse_chains,
    "optimizer": fuse_optimizer,
    "layout": drop_transposes,
}
_FOUND: WeakKeyDictionary[ComputeWork, dict[str, Remedy]] = WeakKeyDictionary()


def remedies_of(trace: RankTrace) -> dict[str, Remedy]:
    """Returns the remedies that apply, by kind. XLA chooses all but the precision itself."""
    work = trace.compute
    if work not in _FOUND:
        kinds = () if not len(work.row) else ("precision",) if is_xla(trace) else REMEDIES
        _FOUND[work] = {kind: remedy for kind in kinds if (remedy := REMEDIES[kind](work))}
    return _FOUND[work]
