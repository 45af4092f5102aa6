import polars as pl
import pytest
from support.kernels import ADD, BF16_GEMM, FUSED_ADAM, SGEMM, SOFTMAX, busy
from support.written import Written

import stepscope
from stepscope.trace import columns
from stepscope.trace.kernels.classes import (
    CLASSES,
    KERNEL_DTYPES,
    category_classes,
    kernel_classes,
    kernel_dtypes,
    tensor_core_use,
)
from stepscope.trace.kernels.names import distinct_names, short_name

CUTLASS = (
    "void cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<cute::tuple<int, int>, "
    "cutlass::gemm::collective::CollectiveMma<cutlass::gemm::{}<{}> > > >(Params)"
)
FLASH_3 = (
    "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<"
    "flash::CollectiveMainloopFwdSm90<2> > > >(Params)"
)
TENSILE = "Cijk_Alik_Bljk_BBS_BH_Bias_HAS_SAV_UserArgs_MT256x256x64_MI16x16x1_SN_LDSB0_AFC1_{}_WGM8"
KNOWN = {
    "matmul": [
        SGEMM,
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT",
        CUTLASS.format("MainloopSm90TmaGmma", 4),
        TENSILE.format("GSU1"),
        "void ck::kernel_gemm_xdl_cshuffle_v3<ck::GridwiseGemm<float> >(Argument)",
        "void cublasLt::splitKreduce_kernel<32, 16, int, float>(Params)",
        "triton_tem_fused_addmm_3",
        "gemm_fusion_dot_7",
    ],
    "attention": [
        FLASH_3,
        "_ZN5flash16flash_fwd_kernelI6TraitsLb0EEEv6Params",
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16",
        "void ck_tile::kentry<256, 2, ck_tile::FmhaFwdKernel<float> >(Kargs)",
        "triton_tem_fused_flex_attention_0",
    ],
    "convolution": [
        "sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc",
        "void xmma_cudnn::gemm::kernel<xmma_cudnn::implicit_gemm::Kernel_traits<1> >(Params)",
        "igemm_bwd_gtcx3_nhwc_bf16_bx0_ex1",
    ],
    "normalization": [SOFTMAX, "triton_per_fused_native_layer_norm_1", "gemma_rmsnorm_kernel"],
    "elementwise": [ADD, "triton_poi_fused_add_gelu_2", "loop_add_fusion", "Mul_GPU_DT_HALF"],
    "reduction": ["void at::native::reduce_kernel<512, 1>(int)", "triton_red_fused_sum_0"],
    "layout": ["void cudnn::ops::nchwToNhwcKernel<float>(int)", "input_transpose_fusion"],
    "embedding": ["void at::native::indexSelectLargeIndex<float, long>(int)"],
    "optimizer": [FUSED_ADAM, "triton_for_fused_0"],
    "other": ["fast_hadamard_transform", "device_properties", "my_kernel"],
}


@pytest.fixture(params=[1000, 0], ids=["few", "many"])
def column(request, monkeypatch):
    """Makes a column of names. Many names are searched by another engine than a few."""
    monkeypatch.setattr(columns, "_MANY_TEXTS", request.param)
    return lambda *names: pl.Series(names, dtype=pl.Categorical)


@pytest.mark.parametrize("wanted", KNOWN)
def test_a_kernels_name_tells_its_class(column, wanted):
    assert {CLASSES[index] for index in kernel_classes(column(*KNOWN[wanted]))} == {wanted}


@pytest.mark.parametrize(
    ("name", "wanted", "dtype"),
    [
        ("miopenSp3AsmConv_v30_3_1_gfx9_fp32_f2x3_stride1", "convolution", "fp32"),
        ("void fft2d_r2c_32x32<float, false, 0u>(float2*)", "convolution", "fp32"),
        ("cutlass3x_sm100_tensorop_s256x256x8gemm_f32_f32_f32_f32_f32_256x256", "matmul", "tf32"),
        ("bwd_kernel_dk_dv", "attention", None),
        ("void tensorTransformGeneric<int, true>(int)", "layout", None),
    ],
)
def test_less_usual_kernels_are_known_with_their_arithmetic(column, name, wanted, dtype):
    assert CLASSES[kernel_classes(column(name))[0]] == wanted
    assert KERNEL_DTYPES[kernel_dtypes(column(name))[0]] == dtype


def test_xla_categories_tell_the_class(column):
    found = category_classes(column("convolution fusion", "loop fusion", "data formatting"))
    assert [CLASSES[index] for index in found] == ["matmul", "elementwise", "layout"]


def test_the_name_tells_whether_tensor_cores_are_used(column):
    names = (SGEMM, "cutlass_80_simt_sgemm_128x128_8x4_tn", BF16_GEMM, TENSILE, FLASH_3, "gemm")
    assert tensor_core_use(column(*names)).tolist() == [-1, -1, 1, 1, 1, 0]


def test_the_operator_counts_for_more_than_the_name(tmp_path):
    trace = Written().steps(0, 10).operator("aten::cudnn_convolution", 0, 1).kernel(0, 0, 6, SGEMM)
    run = trace.operator("aten::mm", 2, 1).kernel(2, 6, 4, "unheard_of").load(tmp_path)
    assert run.table("classes").select("name", "total_ms", "share").rows() == [
        ("convolution", 6, 0.6),
        ("matmul", 4, pytest.approx(0.4)),
    ]
    assert run.table("kernels")["operators"].to_list() == ["aten::cudnn_convolution", "aten::mm"]


def test_the_report_gives_the_share_on_tensor_cores_and_the_bound(tmp_path):
    report = busy([(SGEMM, 20), (BF16_GEMM, 60), (ADD, 20)]).load(tmp_path).report()
    assert report["tensor_core_share"] == 0.75
    assert (report["bound"]["by"], report["bound"]["shares"]["memory"]) == ("compute", 0.2)
    assert "bound by compute" in report["bound"]["message"]


def test_names_are_demangled_and_wrappers_seen_through():
    assert short_name(KNOWN["attention"][1]) == "flash_fwd_kernel"
    assert "FlashAttnFwdSm90" in short_name(FLASH_3)
    assert short_name("_Z_not_mangled") == "_Z_not_mangled"


def test_names_that_would_be_alike_are_short_and_say_how_they_differ():
    kernels = [CUTLASS.format(loop, stages) for loop in ("Tma", "CpAsync") for stages in (3, 4)]
    kernels += [TENSILE.format("GSU1"), TENSILE.format("GSU4")]
    names = distinct_names(kernels)
    assert len(set(names.values())) == 6
    assert max(map(len, names.values())) <= 70
    assert names[kernels[3]].endswith("GemmUniversal> [CpAsync, 4]")
    assert names[kernels[5]].endswith("… [GSU4]")


def test_the_reports_top_kernels_are_named_as_in_the_whole_table(tmp_path):
    wide, narrow = (ADD.replace("<4,", f"<{width},") for width in (8, 2))
    work = [(wide, 9), (SGEMM, 8), (SOFTMAX, 7), (FUSED_ADAM, 2), (narrow, 1)]
    run = stepscope.load(busy(work).save(tmp_path / "trace.json"))
    top = run._loaded.top_table()
    assert top["short_name"][0] == "vectorized_elementwise_kernel<CUDAFunctor_add> [8]"
    assert top.equals(run.table("kernels").head(3))
