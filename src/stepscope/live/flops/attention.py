"""The FLOPs of attention kernels.

Causal attention counts in full, as is usual for MFU. Keys outside a query's window, blocks that a
block mask drops, and other sequences of a packed batch are no work of the model's.
"""

from collections.abc import Callable
from itertools import cycle, pairwise
from math import prod
from typing import Any

from stepscope.common import flops
from stepscope.live.flops.estimate import OpFlops
from stepscope.live.meter.amounts import LateValue
from stepscope.live.torch_private.flex_kernels import FlexLaunch


def fused(passes: int, heads_at: int, args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    """`heads_at` is -3 for (batch, heads, length, width), -2 for (batch, length, heads, width)."""
    if _first(named, "k_new", "qv", "q_v") is not None:
        raise NotImplementedError("FlashAttention's further keys and queries, for inference")
    query, key, value = (_first(named, name, name[0]).shape for name in ("query", "key", "value"))
    window, late = _window(named), []

    def lengths(side: str, shape: Any) -> Callable[[], list[float]]:
        # How much of a padded batch or a cache is in use. FlashAttention 3 also has "sequed".
        used = _first(named, f"seqused_{side}", f"sequed_{side}", f"seqlen_{side}")
        ends = _first(named, f"cum_seq_{side}", f"cu_seqlens_{side}", f"cu_seq_{side}")
        if used is None and (ends is None or not ends.numel()):
            return lambda: [shape[-5 - heads_at]] * prod(shape[:-3])
        late.append(copy := LateValue(ends if used is None else used))
        if used is not None:
            return copy.read
        return lambda: [stop - start for start, stop in pairwise(copy.read())]

    queries, keys = lengths("q", query), lengths("k", key)
    heads = query[-2 if late and len(query) == 3 else heads_at]

    def count() -> int:
        pairs = sum(int(q * min(k, window or k)) for q, k in zip(queries(), cycle(keys())))
        return passes * flops.attention(pairs, heads, query[-1], value[-1])

    return OpFlops(count, True, tuple(late))


def flex(passes: int, args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    query, key, value = (each.shape for each in args[:3])
    count = prod(query[:-3]) * query[-2] * key[-2]
    whole = passes * flops.attention(count, query[-3], query[-1], value[-1])
    # BlockMask.as_tuple: for each row of blocks, how many are partly and how many wholly kept.
    mask = next(each for each in args if isinstance(each, tuple | list))
    kept_blocks = [kept for kept in (mask[2], mask[4]) if kept is not None]
    return _under_block_mask(whole, kept_blocks, -(-key[-2] // mask[-2]))


def compiled_flex(launch: FlexLaunch) -> OpFlops:
    forward = flops.attention(launch.pairs, launch.heads, launch.key_width, launch.value_width)
    whole = 2 * forward if launch.is_backward else forward
    return _under_block_mask(whole, launch.kept_blocks, launch.blocks_a_row)


def _under_block_mask(whole: int, kept_blocks: list[Any], blocks_a_row: int) -> OpFlops:
    if not kept_blocks:
        return OpFlops(whole, True)
    late, blocks = tuple(map(LateValue, kept_blocks)), kept_blocks[0].numel() * blocks_a_row
    return OpFlops(
        lambda: int(whole * sum(sum(kept.read()) for kept in late)) // blocks, True, late
    )


def _window(named: dict[str, Any]) -> int | None:
    """How many keys a query sees at most. Each library words it in its own way."""
    size = named.get("attention_chunk") or named.get("window_size")
    if isinstance(size, int):
        return size if size > 0 else None
    sides = size or (named.get("window_size_left"), named.get("window_size_right"))
    left, right = (-1 if side is None else side for side in sides)
    return flops.window(left, right, bool(_first(named, "is_causal", "causal")))


def _first(named: dict[str, Any], *names: str) -> Any:
    return next((named[name] for name in names if named.get(name) is not None), None)
