"""Needless passes over memory: in chains of small kernels, the optimizer, and transposes."""

import re

import numpy as np

from stepscope.analysis.rank.job_setup import COMPILED_REGION
from stepscope.analysis.rank.remedies.attention import CPU_DROPOUT, find_attention
from stepscope.analysis.rank.remedies.remedy import Remedy, all_but_every
from stepscope.trace.derived.compute import ComputeWork
from stepscope.trace.kernels.classes import TRANSPOSE
from stepscope.trace.nesting import sum_into

# Torch's own eager kernels. A compiler cannot see into those of other libraries.
_EAGER = re.compile(r"^aten::|at::native|^(void )?(cudnn::)?bn_|softmax_warp|MIOpenBatchNorm")
_UNFUSABLE = re.compile(r"sort|topk|scan|cumsum|multi_tensor|_foreach_|pool|index_put", re.I)
# Work that lies outside the model, whatever is compiled.
_BOOKKEEPING = re.compile(r"AccumulateGrad|^Optimizer\.zero_grad#|reducer::|^FSDP::|clip_grad")
_KERNELS_FUSED = 3  # into one, on average
_A_LOOP = 32  # a chain this long recurs within itself

_FUSED = re.compile(r"(^|[^h])adam|sgd|adagrad|lamb(stage|_)|kOptimizer|^triton_", re.IGNORECASE)
_SQUARE_ROOT = re.compile("sqrt", re.IGNORECASE)
_DECAY = re.compile(r"mul_?$|MulFunctor|multiplies")
_FOREACH = re.compile("multi_tensor_apply|_foreach_")
# Tensors read and written by one fused pass, over those of the separate operations.
_ADAM_TRAFFIC, _MOMENTUM_TRAFFIC = 7 / 20, 5 / 8
_OPERATIONS = 8  # of Adam, for each tensor or list of them
_LARGE_SHARE = 0.2  # of the compute time


def fuse_chains(work: ComputeWork) -> Remedy | None:
    if not work.on_device and work.named(CPU_DROPOUT).any():
        return None  # compiled for a CPU, dropout takes longer than all that fusing saves
    fusable = work.of_class("elementwise", "normalization", "reduction", "layout")
    fusable &= work.named(_EAGER) & ~work.named(_UNFUSABLE) & ~work.named(TRANSPOSE)
    fusable &= ~work.issued_in(COMPILED_REGION) & ~work.issued_in(_BOOKKEEPING)
    fusable &= ~np.logical_or(*find_attention(work))
    if not fusable.any():
        return None
    opens = fusable & ~np.r_[False, fusable[:-1] & (np.diff(work.lane) == 0)]
    chains, count = np.where(fusable, np.cumsum(opens) - 1, -1), int(opens.sum())
    places = np.arange(len(chains)) - np.flatnonzero(opens)[chains]
    lengths = sum_into(chains, np.ones_like(chains), count)
    # Chains of the same kernels in the same order have the same sum.
    codes = work.name.to_physical().to_numpy().astype(np.int64) + 1
    _, kinds, repeats = np.unique(
        sum_into(chains, codes * codes * (2 * places + 7919), count), False, True, True
    )
    kept = (lengths > 1) & ((repeats[kinds] > 1) | (lengths >= _A_LOOP))
    chosen = fusable & kept[chains]
    if not chosen.any():
        return None
    totals, longest = sum_into(chains, work.ns, count), np.zeros(count, np.int64)
    np.maximum.at(longest, chains[fusable], work.ns[fusable])
    factors = np.maximum(longest / np.maximum(totals, 1), 1 / _KERNELS_FUSED)
    return Remedy(
        variant="eager",
        assumption="a chain shrinks to a third of its time and launches, or to its longest kernel",
        chosen=chosen,
        factors=np.where(chosen, factors[chains], 1.0),
        unlaunched=chosen & (places % _KERNELS_FUSED != 0),
        groups=np.where(chosen, kinds[chains], -1),
    )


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


def drop_transposes(work: ComputeWork) -> Remedy | None:
    chosen = work.named(TRANSPOSE)
    if not chosen.any() or not work.of_class("convolution").any():
        return None
    return Remedy(
        variant="cudnn" if "ToN" in work.name.filter(chosen)[0] else "miopen",
        assumption="the transposes go, and all else takes as long as before",
        chosen=chosen,
        factors=np.where(chosen, 0.0, 1.0),
        # The library launches them within the convolution's call, whose cost on the host stays.
        unlaunched=chosen & False,
    )
