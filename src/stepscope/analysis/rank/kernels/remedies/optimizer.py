"""An optimizer that passes over its tensors once for each operation, or that runs too often."""

import re

import numpy as np

from stepscope.analysis.rank.kernels.remedies.remedy import Remedy, all_but_every
from stepscope.trace.derived.compute import ComputeWork

_FUSED = re.compile(r"(^|[^h])adam|sgd|adagrad|lamb(stage|_)|kOptimizer|^triton_", re.IGNORECASE)
_SQUARE_ROOT = re.compile("sqrt", re.IGNORECASE)
_DECAY = re.compile(r"mul_?$|MulFunctor|multiplies")
_FOREACH = re.compile("multi_tensor_apply|_foreach_")
# Tensors read and written by one fused pass, over those of the separate operations.
_ADAM_TRAFFIC, _MOMENTUM_TRAFFIC = 7 / 20, 5 / 8
_OPERATIONS = 8  # of Adam, for each tensor or list of them
_LARGE_SHARE = 0.2  # of the compute time


def fuse_optimizer(work: ComputeWork) -> Remedy | None:
    chosen = work.of_class("optimizer")
    total = int(work.ns[chosen].sum())
    if not total:
        return None
    unfusable = chosen & work.named(_FUSED)
    if 2 * work.ns[unfusable].sum() > total:
        if total < _LARGE_SHARE * work.ns.sum():
            return None
        return Remedy(
            variant="large",
            assumption="it runs half as often for the same data",
            chosen=chosen,
            factors=np.where(chosen, 0.5, 1.0),
            unlaunched=chosen & ~all_but_every(2, chosen),
        )
    chosen &= ~unfusable
    traffic = 1.0
    if work.named(_SQUARE_ROOT)[chosen].any():
        traffic = _ADAM_TRAFFIC
    elif work.named(_DECAY)[chosen].any():
        traffic = _MOMENTUM_TRAFFIC
    in_lists = work.named(_FOREACH)[chosen].any()
    if in_lists and traffic == 1:  # plain SGD is one operation
        return None
    return Remedy(
        variant="foreach" if in_lists else "per_tensor",
        assumption=f"a fused step moves {traffic:.0%} of the bytes, in an eighth of the launches",
        chosen=chosen,
        factors=np.where(chosen, traffic, 1.0),
        unlaunched=all_but_every(_OPERATIONS, chosen),
    )
