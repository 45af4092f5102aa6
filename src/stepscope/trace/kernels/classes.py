"""What the names of operators and kernels say of their work. To know one more, add a pattern.

Of the patterns in a table, the first that is found holds.
"""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from stepscope.trace.columns import once_a_name, search
from stepscope.trace.intervals import Ints, Mask
from stepscope.trace.kernels.names import all_demangled, of_each, short_name

CLASSES = (
    "other",
    "matmul",
    "attention",
    "convolution",
    "normalization",
    "elementwise",
    "reduction",
    "layout",
    "embedding",
    "optimizer",
)
ARITHMETIC_CLASSES = ("matmul", "attention", "convolution")
# Of a call's several kernels, the one that is last here tells its arithmetic.
KERNEL_DTYPES = (None, "fp32", "fp64", "tf32", "fp16", "bf16", "fp8")

POINTWISE = (
    "abs|add|addcdiv|addcmul|bernoulli|bitwise_\\w+|ceil|clamp(_m..)?|copy|cos|div|elu|eq|erf|exp"
    "|expm1|fill|floor|ge|gelu|glu|gt|hardsigmoid|hardswish|hardtanh|le|leaky_relu|lerp|lgamma|log"
    "|log1p|logical_\\w+|lt|masked_fill|maximum|minimum|mish|mul|native_dropout|ne|neg|normal|pow"
    "|reciprocal|relu|round|rsqrt|rsub|sigmoid|sign|silu|sin|softplus|sqrt|sub|tanh|threshold"
    "|tri[lu]|uniform|where|zero"
)
NORMALIZING = (
    "(native|cudnn|miopen)_(batch|layer|group)_norm|_native_batch_norm_legit\\w*|_fused_rms_norm"
    "|_(log_|safe_|masked_)?softmax"
)
REDUCING = "sum|mean|a?max|a?min|argm..|var|std|var_mean|prod|all|any|(linalg_vector_)?norm"

# Whole names of the aten operators that do work, as opposed to those that only lead to one.
_ATEN = (
    ("optimizer", r"_fused_(adam|adamw|sgd|adagrad)"),
    ("attention", r"_scaled_dot_product_(?!attention)\w+|_(flash|efficient|cudnn)_attention\w*"),
    ("convolution", r"(_|cudnn_|miopen_|mkldnn_)?(depthwise_)?convolution\w*|_?conv_depthwise\w*"),
    ("matmul", r"b?mm|mv|dot|(b?add)b?m[mv]|_addmm_activation|_(int|scaled|grouped)_\w*mm\w*"),
    ("embedding", r"_?embedding\w*"),
    ("normalization", rf"{NORMALIZING}|batch_norm_\w+"),
    ("reduction", rf"{REDUCING}|logsumexp|cumsum|sort|topk|\w*_pool\dd\w*|nll_loss\w*|mse_loss"),
    ("layout", r"cat|roll|flip|gather|scatter\w*|index\w*|_index_put_impl|upsample\w+|\w+_pad\w+"),
    ("elementwise", rf"{POINTWISE}|_foreach_\w+"),
)
# Changes of memory format that cuDNN and MIOpen make round a convolution.
TRANSPOSE = re.compile(r"nchwToNhwc|nhwcToNchw|^batched_transpose_|^transpose_[NC]{2}HW2")
# Parts of a kernel's short name. Inductor lists the operators that it fused, so it comes first.
_KERNELS = (
    ("attention", r"^triton_tem_.*(attention|sdpa)|^triton_flex"),
    ("convolution", r"^triton_tem_.*conv"),
    ("matmul", r"^triton_(tem|b?mm)"),
    ("optimizer", r"^triton_for_|(^|[^h])adam|fused_?sgd|sgdfunctor|lamb(stage|_)|kOptimizer"),
    ("normalization", r"^triton_(red|per)_.*(norm|softmax|rsqrt)"),
    ("reduction", r"^triton_(red|per|spl)_"),
    ("elementwise", r"^triton_poi_|rotary|rope(?!rt)|act_and_mul"),
    ("layout", rf"{TRANSPOSE.pattern}|reshape_and_cache|CatArray"),
    ("embedding", r"embedding|indexSelect|indexing_backward"),
    ("attention", r"flash|fmha|attention|attn|sdpa|Batch(Prefill|Decode)|_mla|^mla|delta_rule"),
    ("attention", r"^bwd_kernel_(dq|dk_dv|fuse)"),
    ("embedding", r"compute_grad_weight|sum_and_scatter"),
    ("layout", r"tensorTransform|AddPadding"),
    ("convolution", r"conv(?!ert)|fprop|[dw]grad|[sh]\d*cudnn|winograd|^igemm_|im\d?d?2col|col2im"),
    ("convolution", r"^fft\dd_|pointwise_mult_and_sum_complex"),
    ("matmul", r"gemv|gemm(?!a\d*_?(rms|fused))|matmul|nvjet|Cijk_|^bmm_|splitK|marlin|machete"),
    ("matmul", r"fused_moe_kernel|^dot|_dot|_mm_|mul_mat"),
    ("normalization", r"(layer|rms|batch|group|instance)_?norm|^bn_|^ln_|softmax|Moments|GammaB"),
    ("reduction", r"reduce|pool|scan|sort|topk|argmax|loss|Criterion|cross_entropy|LpNorm"),
    ("layout", r"transpose|permute|gather|scatter|index_|^roll|upsample|concat|slice|_pad"),
    ("elementwise", r"elementwise|multi_tensor|dropout|silu|gelu|glu|quant|cvt_|cast|SubTensorOp"),
    ("elementwise", r"^(loop|wrapped)_|_fusion|Philox|distribution|BiasN[HC]"),
    ("elementwise", r"^EigenMetaKernel|^elemWise|_GPU_DT_|triu_tril|(lstm|gru)_cell|^scal_"),
)
# Parts of the whole name, for libraries that say it only in a namespace or a template argument.
_TEMPLATES = (
    ("attention", r"\bflash::|\bfmha::|Fmha|FlashAttn"),
    ("convolution", r"implicit_?gemm|\bconv::|cudnn::cnn::"),
    ("matmul", r"\bgemm::|GridwiseGemm|cublasGem"),
)
# XLA's own categories. A TPU runs matmuls as convolutions, and names them so.
_CATEGORIES = (
    ("matmul", r"convolution|dot|gemm|output fusion"),
    ("reduction", r"reduce|select-and-scatter|sort|input fusion"),
    ("layout", r"formatting|transpose|reshape|slice|concatenate|pad|gather|scatter|copy"),
    ("elementwise", r"loop fusion|elementwise|broadcast|rng|convert"),
)
# The dtype of the arithmetic. Results are often summed in fp32, so that comes last.
_DTYPES = (
    ("fp8", r"e4m3|e5m2|e2m1|nvjet_(sm\d+_)?[qr]|^Cijk_\w{9}_[FB]8"),
    ("bf16", r"bf16|bfloat16|nvjet_(sm\d+_)?t|^Cijk_\w{9}_B"),
    ("fp16", r"fp?16|half|hgemm|[hs]884|h1688|h16816|nvjet_(sm\d+_)?h|^Cijk_\w{9}_H"),
    ("tf32", r"tf32|tfloat32|xf32|tensorop_s[\dx]+(gemm|[fdw]\w+)|nvjet_(sm\d+_)?sss|_S_MX_"),
    ("fp64", r"dgemm|d884|f64f64|^Cijk_\w{9}_D"),
    ("fp32", r"sgemm|[g_]cgemm|scudnn|ffma|f32f32_f32f32|^Cijk_\w{9}_S|gtcx?\d?_n\w+_fp32"),
    ("fp32", r"^miopenSp3AsmConv\w*_fp32|fmha_cutlass\w_f32_"),
    ("fp32", r"(grad\w*_engine|gem[mv]\w*|winograd\w*|fft2d\w*)<float"),
)
_OFF_TENSOR_CORES = re.compile(
    r"sgemm|[g_]cgemm|scudnn|ffma|simt|gemv|gemmSN|gemmk1|grad\w*_engine|winograd(Forward|Wgrad)|fft2d"
    r"|naive_conv|Sp3AsmConv|conv_depthwise|conv2d_grouped_direct"
)
_ON_TENSOR_CORES = re.compile(
    r"tensorop|[wxhgu]mma|[hsi](884|1688|16816|8816)|nvjet|tf32|Sm(9|1\d)\d|_MI\d|xdl|gtcx|flash"
    r"|fmha|marlin|^triton_tem|^bmm_|_matmul_ogs|Mma|deep_gemm|^attn_fwd",
    re.IGNORECASE,
)


Rules = list[tuple[int, re.Pattern[str]]]


def _compiled(
    rules: Iterable[tuple[str, str]], values: Sequence[object], form: str = "{}"
) -> Rules:
    return [(values.index(name), re.compile(form.format(rule), re.I)) for name, rule in rules]


_ATEN_RULES = _compiled(_ATEN, CLASSES, r"^aten::({})(_backward(_data)?)?_?$")
_KERNEL_RULES, _CATEGORY_RULES = _compiled(_KERNELS, CLASSES), _compiled(_CATEGORIES, CLASSES)
_TEMPLATE_RULES, _DTYPE_RULES = _compiled(_TEMPLATES, CLASSES), _compiled(_DTYPES, KERNEL_DTYPES)


def _first(rules: Rules, texts: pl.Series) -> Ints:
    """Returns for each text the value of the first rule that is found in it, or 0."""
    values = np.zeros(len(texts), np.int64)
    for value, pattern in rules:
        rows = np.flatnonzero(values == 0)
        values[rows[search(texts[rows], pattern)]] = value
    return values


@once_a_name
def operator_classes(names: pl.Series) -> Ints:
    """Indices into CLASSES, as from the two functions below; 0 for what no rule knows."""
    return _first(_ATEN_RULES, names)


@once_a_name
def category_classes(categories: pl.Series) -> Ints:
    return _first(_CATEGORY_RULES, categories)


@once_a_name
def kernel_classes(kernels: pl.Series) -> Ints:
    found = _first(_KERNEL_RULES, of_each(short_name, kernels))
    found[found == 0] = _first(_TEMPLATE_RULES, all_demangled(kernels.filter(found == 0)))
    return found


def multiplies(kernels: pl.Series) -> Mask:
    """The kernels whose names are those of a matmul, a convolution or attention."""
    return np.isin(CLASSES, ARITHMETIC_CLASSES).take(kernel_classes(kernels))


@once_a_name
def tensor_core_use(kernels: pl.Series) -> Ints:
    """Returns 1 where a matmul's kernel uses tensor cores, -1 if not, 0 if its name is silent."""
    is_off = np.array(search(all_demangled(kernels), _OFF_TENSOR_CORES))  # shortening is slow
    is_off[is_off] = search(of_each(short_name, kernels.filter(is_off)), _OFF_TENSOR_CORES)
    return np.where(is_off, -1, search(all_demangled(kernels), _ON_TENSOR_CORES))


@once_a_name
def kernel_dtypes(kernels: pl.Series) -> Ints:
    """Indices into KERNEL_DTYPES: in what a matmul's or a convolution's kernel multiplies."""
    return _first(_DTYPE_RULES, all_demangled(kernels)) * ~search(kernels, TRANSPOSE)
