import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import to_builtins
from support.gpu_traces import A100, GpuTrace, table_parts

from stepscope.analysis.findings.kinds.slow_operator import find_slow_operators
from stepscope.analysis.rank import roofline
from stepscope.analysis.rank.costs import FORMULAS, Inputs
from stepscope.trace.kernels.classes import KERNEL_DTYPES, kernel_dtypes

CUBE = 2 * 4096**3  # 440 µs at an A100's bf16 peak
SGEMM = "ampere_sgemm_128x64_nn"
TF32 = "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x256_16x3_nn_align4>(Params)"
ALIGNED = "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_64x3_tn"
UNALIGNED = "void cutlass::Kernel<cutlass_75_tensorop_bf16_s1688gemm_bf16_256x128_tn_align1>(P)"


def steps_of(*matmuls, device=A100, rank=0, steps=2):
    trace = GpuTrace(device, rank)
    for _ in range(steps):
        with trace.step():
            for matmul in matmuls:
                with trace.operator("aten::linear", [[1, 1], [1, 1]]):
                    trace.matmul(*matmul)
            trace.kernel("elementwise", 1000)
    return trace


def parts_of(folder, *traces):
    return table_parts("roofline", *(trace.save(folder) for trace in traces))


def test_each_row_names_its_limit(tmp_path):
    trace = steps_of((4096, 4096, 4096, ALIGNED, 880), (8, 8192, 8192, ALIGNED, 100))

    square, thin = roofline.roofline_table(parts_of(tmp_path, trace)).to_dicts()

    assert (square["count"], square["flops"], square["bytes"]) == (2, 2 * CUBE, 12 * 4096**2)
    assert square["peak_share"] == square["limit_share"] == pytest.approx(CUBE / 880e-6 / 312e12)
    assert (square["limit"], thin["limit"]) == ("compute", "memory")
    assert thin["limit_share"] == pytest.approx(2 * 8192 * (8192 + 16) / 100e-6 / 2039e9)


def test_utilisation_sets_each_dtype_against_its_own_peak(tmp_path):
    work = [(4096, 4096, 4096, ALIGNED, 500)] * 2 + [(4096, 4096, 4096, TF32, 2000, "float")]
    parts = parts_of(tmp_path, steps_of(*work), steps_of(*work, rank=1, steps=3))

    usage = roofline.utilisation(parts, 4)

    assert (usage.flops_per_step, usage.dtype, usage.coverage) == (3 * CUBE, "bf16", 0.75)
    assert usage.share == pytest.approx((2 * CUBE / 312e12 + CUBE / 156e12) / 4e-3)
    assert roofline.utilisation(parts.reverse(), 4) == usage
    assert roofline.roofline_table(parts.reverse()).equals(roofline.roofline_table(parts))
    assert find_slow_operators(parts, 4) == []


def test_a_rate_above_the_peak_gets_no_share(tmp_path):
    parts = parts_of(tmp_path, steps_of((4096, 4096, 4096, "unheard_of", 1000, "float")))

    [row] = roofline.roofline_table(parts).to_dicts()

    assert (row["peak_share"], row["limit"]) == (None, None)
    assert "above the peak" in row["note"]
    assert roofline.utilisation(parts, 2).share is None
    assert find_slow_operators(parts, 2) == []


def test_calls_whose_kernels_are_not_all_in_the_file_are_left_out(tmp_path):
    trace = steps_of((4096, 4096, 4096, ALIGNED, 500))
    with trace.operator("aten::mm", [[4096, 4096], [4096, 4096]]):
        trace.kernel("prepare", 2)
        trace.kernel(ALIGNED, 500, recorded=False)
    with trace.operator("aten::mm", [[64, 64], [64, 64]]):
        trace.now += 50  # on CPU tensors

    assert roofline.roofline_table(parts_of(tmp_path, trace)).select(
        "count", "total_ms"
    ).rows() == [(2, 1)]


def test_many_shapes_are_pooled_without_losing_flops(tmp_path):
    trace = steps_of(*((rows, 8, 8, ALIGNED, 5) for rows in range(1, 601)), steps=1)

    table = roofline.roofline_table(parts_of(tmp_path, trace))

    assert (len(table), table["flops"].sum()) == (501, 2 * 64 * sum(range(601)))


def test_a_slow_shape_is_priced_and_a_small_one_is_not(tmp_path):
    work = (4096, 4096, 4096, ALIGNED, 7500), (4, 4, 4, ALIGNED, 500)
    parts = parts_of(tmp_path, steps_of(*work), steps_of(*work, rank=1))

    [finding] = find_slow_operators(parts, 9)

    attainable_ms = CUBE / 156e12 * 1000 + 0.01
    assert (finding.kind, finding.ranks) == ("slow_operator", [0, 1])
    assert finding.saving_ms == pytest.approx(7.5 - attainable_ms, rel=1e-4)
    assert to_builtins(finding.details.scales) == [
        {"operator": "aten::mm", "factor": pytest.approx((attainable_ms + 0.5) / 8, rel=1e-4)}
    ]
    assert find_slow_operators(parts, 250) == []  # under 3% of so long a step


@pytest.mark.parametrize(
    ("name", "shapes", "passes"),
    [
        ("aten::add", [[4096, 4096], [4096, 4096]], 3),
        ("aten::add", [[4096, 1], [1, 4096]], 1),
        ("aten::gelu", [[4096, 4096]], 2),
        ("aten::copy_", [[4096, 4096], [4096, 4096]], 2),
        ("aten::native_layer_norm", [[4096, 4096], [], [4096], [4096]], 2),
        ("aten::sum", [[4096, 4096]], 1),
    ],
)
def test_light_operators_are_set_against_the_bandwidth(tmp_path, name, shapes, passes):
    trace = GpuTrace()
    with trace.step(), trace.operator(name, shapes):
        trace.kernel("elementwise_kernel", 100)

    [row] = roofline.roofline_table(parts_of(tmp_path, trace)).to_dicts()

    assert (row["flops"], row["limit"]) == (None, "memory")
    assert row["limit_share"] == pytest.approx(passes * 2 * 4096**2 / 100e-6 / 2039e9, rel=1e-3)


@pytest.mark.parametrize(
    ("device", "matmul", "reason", "words"),
    [
        (A100, (4096, 768, 50257, UNALIGNED, 3500), "unaligned", "50257"),
        (A100, (4095, 4096, 4096, ALIGNED, 5000), "unknown", "9% of the peak"),
    ],
)
def test_the_likely_reason(tmp_path, device, matmul, reason, words):
    [finding] = find_slow_operators(parts_of(tmp_path, steps_of(matmul, device=device)), 10)

    assert finding.details.reason == reason
    assert words in " ".join([*finding.evidence, finding.fix.text])


@pytest.mark.parametrize(
    ("device", "matmul"),
    [
        (A100, (4096, 768, 50257, UNALIGNED, 1500)),
        (A100, (4096, 4096, 4096, TF32, 1300, "float")),
        (A100, (4096, 4096, 4096, "unheard_of", 7500, "float")),
        (A100, (32, 10**6, 32, ALIGNED, 5000)),
        ("NVIDIA X9000", (4096, 4096, 4096, SGEMM, 7500, "float")),
    ],
    ids=["unaligned but quick", "tf32", "fp32 unproven", "thin", "unknown device"],
)
def test_no_finding(tmp_path, device, matmul):
    assert find_slow_operators(parts_of(tmp_path, steps_of(matmul, device=device)), 10) == []


def test_a_matmul_that_shares_the_device_is_not_blamed(tmp_path):
    trace = steps_of((4096, 4096, 4096, ALIGNED, 5000), steps=1)
    trace.add("kernel", "ncclDevKernel_AllGather", 1010, 4000, 0, 8, stream=8)

    assert find_slow_operators(parts_of(tmp_path, trace), 10) == []


def test_packed_attention_is_not_counted():
    tensors = [[1, 4096, 8, 64]] * 3
    formula = FORMULAS["aten::_efficient_attention_forward"]

    assert formula(Inputs(tensors, [], [])).flops == 4 * 4096**2 * 8 * 64
    assert formula(Inputs([*tensors, [], [9], [9]], [], [])) is None


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_ffma", "fp32"),
        ("sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize128x128x32", "tf32"),
        ("volta_fp16_sgemm_fp16_128x64_nn", "fp16"),
        ("cutlass_80_tensorop_s16816gemm_bf16_128x128_nn_align8", "bf16"),
        ("void cudnn::ops::nchwToNhwcKernel<__half, __half, float>()", None),
    ],
)
def test_a_kernels_name_tells_its_arithmetic(kernel, dtype):
    assert KERNEL_DTYPES[kernel_dtypes(pl.Series([kernel], dtype=pl.Categorical))[0]] == dtype


SHAPES = st.lists(st.integers(-1, 3), max_size=4) | st.sampled_from([None, "x", [[1]], [2] * 4])
ARGUMENTS = st.sampled_from(["", "0", "1", "True", "[0,1]", "[1,1,1]", "[-1]", None])


@settings(max_examples=150)
@given(st.lists(SHAPES, max_size=4), st.lists(ARGUMENTS, min_size=11, max_size=11))
def test_malformed_inputs_are_not_counted_or_cost_something(shapes, arguments):
    for formula in FORMULAS.values():
        cost = formula(Inputs(shapes, [], arguments))
        assert cost is None or cost.flops > 0


def test_operators_with_no_kernels_give_empty_results(tmp_path):
    trace = steps_of()
    with trace.operator("aten::mm", [[64, 64], [64, 64]]):
        trace.kernel(ALIGNED, 5, recorded=False)  # as while a CUDA graph is being captured
    parts = parts_of(tmp_path, trace, steps_of(rank=1))

    assert roofline.roofline_table(parts).is_empty()
    assert (roofline.utilisation(parts, 1), find_slow_operators(parts, 1)) == (None, [])
