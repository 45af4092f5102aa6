"""Which of torch's operators do matmul-like work, and how much.

Causal attention counts in full, as is usual for MFU. Keys outside a query's window, blocks that a
block mask drops, and other sequences of a packed batch are no work of the model's.
"""

from collections.abc import Callable
from functools import partial
from itertools import cycle, pairwise
from math import prod
from typing import Any

import torch

from stepscope.common import flops
from stepscope.live.flops.estimate import OpFlops
from stepscope.live.meter.amounts import LateValue
from stepscope.live.torch_private.compiler import FlexLaunch

# Takes the positional arguments, all arguments by name, and the result.
Formula = Callable[[Any, dict[str, Any], Any], OpFlops]


def fused_attention(
    passes: int, heads_at: int, args: Any, named: dict[str, Any], result: Any
) -> OpFlops:
    """`heads_at` is -3 for (batch, heads, length, width), -2 for (batch, length, heads, width)."""
    if _first(named, "k_new", "qv", "q_v") is not None:
        raise NotImplementedError("FlashAttention's further keys and queries, for inference")
    query, key, value = (_first(named, name, name[0]).shape for name in ("query", "key", "value"))
    window, late = _keys_in_sight(named), []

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


def flex_attention(passes: int, args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    query, key, value = (each.shape for each in args[:3])
    count = prod(query[:-3]) * query[-2] * key[-2]
    whole = passes * flops.attention(count, query[-3], query[-1], value[-1])
    # BlockMask.as_tuple: for each row of blocks, how many are partly and how many wholly kept.
    mask = next(each for each in args if isinstance(each, tuple | list))
    kept_blocks = [kept for kept in (mask[2], mask[4]) if kept is not None]
    return _under_block_mask(whole, kept_blocks, -(-key[-2] // mask[-2]))


def compiled_flex_attention(launch: FlexLaunch) -> OpFlops:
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


def _keys_in_sight(named: dict[str, Any]) -> int | None:
    """How many keys a query sees at most. Each library words it in its own way."""
    size = named.get("attention_chunk") or named.get("window_size")
    if isinstance(size, int):
        return size if size > 0 else None
    sides = size or (named.get("window_size_left"), named.get("window_size_right"))
    left, right = (-1 if side is None else side for side in sides)
    return flops.window(left, right, bool(_first(named, "is_causal", "causal")))


def _first(named: dict[str, Any], *names: str) -> Any:
    return next((named[name] for name in names if named.get(name) is not None), None)


def _matmul(left: int, args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    a, b = args[left].shape, args[left + 1].shape
    # Attention written as batched matmuls has the length twice among its three sizes.
    square = len(a) == len(b) == 3 and len({a[1], a[2], b[2]}) < 3
    return OpFlops(flops.matmul(a, b), attention=square)


def _grouped_matmul(args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    left, right = args[0].shape, args[1].shape
    whole = flops.grouped_matmul(left, right)
    if named.get("offs") is None or not whole:
        return OpFlops(whole)
    # The offsets cut one dimension into groups. What lies past the last of them is not multiplied.
    size = left[0] if len(right) == 3 else right[0] if len(left) == 2 else right[1]
    ends = LateValue(named["offs"])
    return OpFlops(lambda: whole // size * int(min(size, ends.read()[-1])), late=(ends,))


def _many_matmuls(args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    return OpFlops(sum(flops.matmul(a.shape, b.shape) for a, b in zip(*args[:2], strict=True)))


def _all_gather_matmul(args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    """The left operand is only this rank's shard, so the results tell the size."""
    products = zip(args[1], result[1], strict=True)
    return OpFlops(sum(2 * product.numel() * right.shape[-2] for right, product in products))


def _linear(args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    """For weights that are packed or quantized, whose own shape says little."""
    return OpFlops(2 * args[0].numel() * result.shape[-1])


def _linear_backward(args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    return OpFlops(2 * args[0].numel() * args[1].shape[-1] * sum(named["output_mask"][:2]))


def _convolution(args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    return OpFlops(
        flops.convolution(args[0].shape, args[1].shape, result.shape, named["transposed"])
    )


def _convolution_backward(args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    gradient, source, weight = (each.shape for each in args[:3])
    one_pass = flops.convolution(source, weight, gradient, named["transposed"])
    return OpFlops(one_pass * sum(named["output_mask"][:2]))


def _recurrent(passes: int, args: Any, named: dict[str, Any], result: Any) -> OpFlops:
    weights = named.get("weight") or named.get("params") or args[1:3]
    if "output_mask" in named and not named["output_mask"][3]:  # frozen weights
        passes = 1
    source = named["input"].shape
    return OpFlops(passes * flops.recurrent(source, [weight.shape for weight in weights]))


def _table(*rows: tuple[Formula, str]) -> dict[str, Formula]:
    return {_qualified(name): formula for formula, names in rows for name in names.split()}


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


_SDPA = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]

FORMULAS = _table(
    (partial(_matmul, 0), "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2"),
    (partial(_matmul, 1), "addmm addmm_ addmv addmv_ _addmm_activation"),
    (partial(_matmul, 1), "baddbmm baddbmm_ addbmm addbmm_"),
    (_grouped_matmul, "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2"),
    (_grouped_matmul, "transformers::grouped_mm_fallback"),
    (partial(_matmul, 0), "symm_mem::fused_matmul_reduce_scatter symm_mem::_async_input_mm"),
    (partial(_matmul, 0), "symm_mem::fused_scaled_matmul_reduce_scatter"),
    (_all_gather_matmul, "symm_mem::fused_all_gather_matmul"),
    (_all_gather_matmul, "symm_mem::fused_all_gather_scaled_matmul"),
    (_many_matmuls, "_foreach_mm"),
    (_linear, "linear mkldnn_linear _weight_int8pack_mm _weight_int4pack_mm"),
    (_linear, "_weight_int4pack_mm_for_cpu mkl::_mkl_linear mkldnn::_linear_pointwise"),
    (_linear_backward, "linear_backward mkldnn_linear_backward"),
    (_convolution, "convolution _convolution convolution_overrideable"),
    (_convolution_backward, "convolution_backward convolution_backward_overrideable"),
    (partial(_recurrent, 1), "mkldnn_rnn_layer _cudnn_rnn miopen_rnn _lstm_mps"),
    (partial(_recurrent, 2), "mkldnn_rnn_layer_backward _cudnn_rnn_backward"),
    (partial(_recurrent, 2), "miopen_rnn_backward lstm_mps_backward"),
    (partial(fused_attention, 1, -3), " ".join(_SDPA)),
    (partial(fused_attention, 2, -3), " ".join(f"{name}_backward" for name in _SDPA)),
    (partial(fused_attention, 1, -3), "_scaled_dot_product_attention_math_for_mps"),
    (partial(fused_attention, 1, -3), "_cudnn_attention_forward"),
    (partial(flex_attention, 1), "higher_order::flex_attention"),
    (partial(fused_attention, 2, -3), "_cudnn_attention_backward"),
    (partial(flex_attention, 2), "higher_order::flex_attention_backward"),
    (partial(fused_attention, 1, -2), "_flash_attention_forward _efficient_attention_forward"),
    (partial(fused_attention, 2, -2), "_flash_attention_backward _efficient_attention_backward"),
    (partial(fused_attention, 1, -2), "torch_attn::_varlen_attn"),
    (partial(fused_attention, 2, -2), "torch_attn::_varlen_attn_backward"),
)


def formula_of(name: str) -> Formula | None:
    passes = flops.flash_attention_passes(name)
    return partial(fused_attention, passes, -2) if passes else FORMULAS.get(name)


# Under inference_mode these arrive whole, where autograd would have split them into the above.
COMPOSITES = frozenset(
    _qualified(name)
    for names in (
        "linear matmul linalg_matmul einsum tensordot linalg_multi_dot bilinear",
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d _convolution_mode",
        "scaled_dot_product_attention _scaled_dot_product_attention_math",
        "higher_order::inductor_compiled_code",  # how selective checkpointing sees compiled code
        "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    )
    for name in names.split()
)

# torch's own operators that hold matmuls, and have no formula here.
OPAQUE = frozenset(
    _qualified(name)
    for names in (
        "_transformer_encoder_layer_fwd _native_multi_head_attention _trilinear conv_tbc",
        "_euclidean_dist _sparse_addmm _cslt_sparse_mm _sparse_semi_structured_mm matmul_backward",
        "_sparse_semi_structured_addmm _sparse_semi_structured_linear inductor::_mm_plus_mm",
    )
    for name in names.split()
)

# Libraries of operators whose matmuls, if any, are all named above.
KNOWN_LIBRARIES = frozenset(
    {"aten", "prim", "prims", "profiler", "inductor", "fsdp", "_dtensor", "debugprims", "rngprims"}
    | {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "symm_mem"}
)

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


def dtype_of(operand: torch.Tensor, operator: str) -> str:
    """The arithmetic that an operator on `operand` uses, as the table of peaks names it."""
    name = str(operand.dtype).removeprefix("torch.")
    if name == "float32" and operand.is_cuda and _uses_tf32(operand, operator):
        return "tf32"
    return "fp8" if name.startswith("float8") else _DTYPES.get(name, name)


def _uses_tf32(operand: torch.Tensor, operator: str) -> bool:
    cudnn: Any = torch.backends.cudnn
    backend = torch.backends.cuda.matmul
    if "conv" in operator or "rnn" in operator:
        if torch.version.hip:  # cuDNN's setting is on by default there too, but MIOpen ignores it
            return False
        backend = cudnn.conv if "conv" in operator else cudnn.rnn
    capable = torch.cuda.get_device_capability(operand.device)[0] >= 8
    return bool(capable and backend.fp32_precision == "tf32")
