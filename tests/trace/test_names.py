import polars as pl
import pytest

from stepscope import UsageError
from stepscope.common.text import format_ms, format_ranks, parse_ranks, parse_steps
from stepscope.trace.kernels.names import short_name
from stepscope.trace.vocabulary import communicates


@pytest.mark.parametrize(
    "name",
    [
        "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclDevComm*, unsigned long, ncclWork*)",
        "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)",
        "void rcclGenericKernel<2, false>(ncclDevKernelArgsStorage<4096ul>)",
        "void dpsk::ep::internode::dispatch<true, 8>(int4*, float*)",
        "void deep_ep::intranode::combine<__nv_bfloat16, 8, 768>(__nv_bfloat16*)",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(unsigned long)",
    ],
)
def test_communication_kernels_are_known_by_name(name):
    assert communicates(pl.Series([name], dtype=pl.Categorical))[0]


@pytest.mark.parametrize(
    "name",
    [
        "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float>>(ReduceOp<float>)",
        "triton_poi_fused_all_reduce_div_0",
        "void flash::softmax_kernel<flash::Allreduce<4>>(Params)",
        "void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)",
        "void at::native::vectorized_gather_kernel<16, long>(char*)",
    ],
)
def test_compute_that_only_sounds_like_communication_is_compute(name):
    assert not communicates(pl.Series([name], dtype=pl.Categorical))[0]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, "
            "at::native::MulFunctor<float> >, at::detail::Array<char*, 3> >(int, Array<char*, 3>)",
            "vectorized_elementwise_kernel<MulFunctor>",
        ),
        ("void (anonymous namespace)::softmax_warp<float, 9>(float*, int)", "softmax_warp"),
        ("ampere_sgemm_128x64_tn", "ampere_sgemm_128x64_tn"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
    ],
)
def test_names_are_shortened_for_people(name, short):
    assert short_name(name) == short


def test_durations_and_ranks_read_well():
    assert [format_ms(ms) for ms in (0, 0.0042, 1.234, 177.44, 13336)] == [
        "0 ms",
        "4.20 µs",
        "1.23 ms",
        "177.4 ms",
        "13.3 s",
    ]
    assert format_ranks(parse_ranks("8-15, 0,2")) == "0, 2, 8-15"
    assert parse_steps("10:13") == range(10, 13)


@pytest.mark.parametrize("text", ["", "3:3", "5-2", "a", "-1"])
@pytest.mark.parametrize("parse", [parse_steps, parse_ranks])
def test_bad_lists_name_their_flag(parse, text):
    with pytest.raises(UsageError, match=r"--(steps|ranks) takes"):
        parse(text)
