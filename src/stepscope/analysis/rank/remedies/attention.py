"""Attention that is computed as a matmul, a softmax and a matmul, with its scores in memory."""

import re
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from stepscope.analysis.rank.remedies.remedy import Remedy
from stepscope.trace.columns import follow, ints
from stepscope.trace.derived.compute import ComputeWork
from stepscope.trace.intervals import NEVER, Intervals, Ints, Mask
from stepscope.trace.links import called_operators
from stepscope.trace.nesting import innermost_of, sum_into

_SOFTMAX = re.compile(r"softmax|exp_kernel|^aten::exp_?$", re.IGNORECASE)
_SOFTMAX_GRADIENT = re.compile(r"softmax\w*backward", re.IGNORECASE)
_EXPONENTIAL = re.compile(r"exp_kernel|^aten::exp_?$")
_SUM = re.compile(r"reduce_kernel|^aten::sum$")
# A softmax beside one of these is a loss's, a router's or a sampler's.
_NOT_ATTENTION = re.compile(
    r"log_?softmax|softmax_warp_\w+<[^>]*\d, true|loss|Criterion|log_kernel|^aten::log$|topk|sort"
    r"|argmax|multinomial|embedding",
    re.IGNORECASE,
)
_NOT_A_GRADIENT = re.compile(r"exp_kernel|pow|sqrt|norm|sigmoid|gelu|silu|log_|loss", re.I)
_UNBATCHED = re.compile(r"^aten::(add)?mm$")
_FALLBACK = re.compile(r"^aten::_scaled_dot_product_attention_math$")
CPU_DROPOUT = re.compile(r"^aten::bernoulli_?$")
_SECOND_PART = re.compile("splitKreduce")
_LEAST_FACTOR = 1 / 3
_ARITHMETIC_IN_SOFTMAX = 0.5  # on a CPU, with the scores in its cache
_OUT_OF_CACHE = 0.75  # the quicker matmul's time over the other's
_MOST_BETWEEN = 24  # pieces of work between the two matmuls
_MOST_FOR_GRADIENT = 5  # times the time of the softmax
_RECOMPUTE = 5 / 4  # a fused backward pass does five matmuls for four
_FOUND: WeakKeyDictionary[ComputeWork, tuple[Mask, Mask]] = WeakKeyDictionary()


def fuse_attention(work: ComputeWork) -> Remedy | None:
    forward, backward = find_attention(work)
    if not forward.any():
        return None
    chosen, matmuls = forward | backward, work.of_class("matmul")
    quickest = np.where(forward, _quicker(work, forward), _RECOMPUTE * _quicker(work, backward))
    factors = np.where(chosen, matmuls * quickest, 1.0)
    remains = "the matmuls" if work.on_device else "the matmuls and exponentials"
    if not work.on_device:
        # A CPU cannot hide the exponentials behind the matmuls. The more that writing the scores
        # slows a matmul, the more of the softmax's time is memory traffic instead.
        ratio = quickest[forward & matmuls].min()
        share = np.interp(ratio, [_OUT_OF_CACHE, 1], [0, _ARITHMETIC_IN_SOFTMAX])
        factors[chosen & work.named(_SOFTMAX)] = share
    variant = "fallback" if work.issued_in(_FALLBACK)[forward].any() else "by_hand"
    has_dropout = not work.on_device and work.named(CPU_DROPOUT)[forward].any()
    return Remedy(
        variant="cpu_dropout" if has_dropout else variant,
        assumption=f"fused, only {remains} remain, at the pace of work that writes no scores",
        chosen=chosen,
        factors=factors,
        unlaunched=chosen & ~matmuls,
        one_call=True,
    )


def _quicker(work: ComputeWork, chosen: Mask) -> NDArray[np.float64]:
    """Factors on the matmuls, which come in pairs of equal FLOPs. One of each writes scores."""
    factors = np.ones(len(chosen))
    matmuls = np.flatnonzero(chosen & work.of_class("matmul") & ~work.named(_SECOND_PART))
    pairs = matmuls[: len(matmuls) // 2 * 2].reshape(-1, 2)
    # Over all pairs, as the quicker of any two noisy times would be too quick.
    ns = np.maximum(work.ns[pairs].sum(axis=0), 1)
    factors[pairs] = np.maximum(ns.min() / ns, _LEAST_FACTOR)
    return factors


def find_attention(work: ComputeWork) -> tuple[Mask, Mask]:
    """The work of unfused attention's forward passes, and that of its backward passes."""
    if work not in _FOUND:  # two remedies ask
        _FOUND[work] = _find_attention(work)
    return _FOUND[work]


def _find_attention(work: ComputeWork) -> tuple[Mask, Mask]:
    is_matmul = work.of_class("matmul")
    matmuls = np.flatnonzero(is_matmul)
    first, last = matmuls[:-1], matmuls[1:]

    def between(marked: Mask) -> Mask:
        running = np.cumsum(marked & ~is_matmul)
        return np.asarray(running[last] > running[first])

    found = between(work.named(_SOFTMAX)) & (last - first <= _MOST_BETWEEN + 1)
    exponentiates, sums = between(work.named(_EXPONENTIAL)), between(work.named(_SUM))
    found &= ~exponentiates | sums
    foreign = work.of_class("attention", "optimizer", "embedding", "convolution")
    found &= ~between(work.named(_NOT_ATTENTION) | foreign)
    unbatched = work.of_operator(_UNBATCHED)
    found &= (work.lane[first] == work.lane[last]) & ~unbatched[first] & ~unbatched[last]
    is_gradient = found & between(work.named(_SOFTMAX_GRADIENT))
    opens, closes = first[found & ~is_gradient], last[found & ~is_gradient]
    forward = _spans(opens, closes, len(is_matmul))
    backward = _gradients_of(work, opens, closes)
    if not backward.any():  # two matmuls come before the softmax's gradient, and two after
        if (by_hand := found & exponentiates).any() and not is_gradient.any():
            is_gradient = sums & ~between(work.named(_NOT_A_GRADIENT) | foreign)
            is_gradient &= _as_large(work, first, last, by_hand)
        at = np.flatnonzero(is_gradient)
        before, after = np.maximum(at - 1, 0), np.minimum(at + 2, len(matmuls) - 1)
        backward = _spans(matmuls[before], matmuls[after], len(is_matmul))
    return forward, backward & ~forward


def _as_large(work: ComputeWork, first: Ints, last: Ints, softmaxes: Mask) -> Mask:
    """Returns the stretches between matmuls that pass over the scores as a softmax's gradient does.

    Autograd makes that of two or three times as much work as a hand-written softmax has.
    """
    running = np.r_[0, np.cumsum(work.ns)]
    ns, pieces = running[last] - running[first + 1], last - first
    ratio = ns / max(float(np.median(ns[softmaxes])), 1)
    is_longer = (pieces > np.median(pieces[softmaxes])) & (pieces <= _MOST_BETWEEN + 1)
    return np.asarray((ratio >= 1) & (ratio <= _MOST_FOR_GRADIENT) & is_longer)


def _spans(firsts: Ints, lasts: Ints, size: int) -> Mask:
    ones = np.ones_like(firsts)
    changes = sum_into(firsts, ones, size + 1) - sum_into(lasts + 1, ones, size + 1)
    return np.asarray(np.cumsum(changes)[:-1] > 0)


def _gradients_of(work: ComputeWork, firsts: Ints, lasts: Ints) -> Mask:
    """The work of the backward nodes that the operators from each first to each last one made."""
    host = work.host
    makers, starts = ints(host, "forward"), ints(host, "start")
    if not len(firsts) or makers.max(initial=-1) < 0:
        return np.zeros(len(work.row), bool)
    called = called_operators(host)
    opening, closing = (follow(called, work.call[places]) for places in (firsts, lasts))
    known = (opening >= 0) & (closing >= 0)
    # A compiled region is one operator, and one node, for much more than attention.
    known &= host["name"].gather(opening.clip(0)).cast(str).str.starts_with("aten::").to_numpy()
    spans = Intervals.of(starts[opening[known]], ints(host, "end")[closing[known]])
    nodes = innermost_of(work.call, ints(host, "parent"), makers >= 0)
    return spans.holds(follow(starts, follow(makers, nodes), -NEVER))
