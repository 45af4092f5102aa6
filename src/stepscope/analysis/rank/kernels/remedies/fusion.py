"""Recurring chains of kernels that each pass over memory to do very little."""

import re

import numpy as np

from stepscope.analysis.rank.kernels.job_setup import COMPILED_REGION
from stepscope.analysis.rank.kernels.remedies.attention import CPU_DROPOUT, find_attention
from stepscope.analysis.rank.kernels.remedies.remedy import Remedy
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
