"""Counts from real torch's recorded shapes, against torch's own counter and known formulas."""

import pytest
import torch
from support.gpu_traces import table_parts
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stepscope
from stepscope.analysis.findings.kinds.slow_operator import find_slow_operators
from stepscope.analysis.rank import roofline


@pytest.fixture
def record(tmp_path):
    def run(work):
        with profile(record_shapes=True) as profiler:
            work()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        return table_parts("roofline", tmp_path / "trace.json")

    return run


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


WORK = {
    "linear": lambda: nn.Linear(24, 40)(leaf(3, 5, 24)),
    "broadcast": lambda: leaf(2, 1, 40, 24) @ leaf(3, 24, 56),
    "einsum": lambda: torch.einsum("bij,jk->bik", leaf(2, 9, 24), leaf(24, 7)),
    "baddbmm": lambda: torch.baddbmm(leaf(4, 9, 7), leaf(4, 9, 24), leaf(4, 24, 7)),
    "first convolution": lambda: nn.Conv2d(3, 8, 3, 2, 1)(torch.randn(2, 3, 17, 12)),
    "dilated": lambda: nn.Conv1d(4, 6, 3, dilation=2, padding="same")(leaf(2, 4, 19)),
    "by matmuls": lambda: nn.Conv3d(2, 4, (1, 3, 2), (1, 2, 1)).double()(
        leaf(2, 2, 3, 7, 5).double()
    ),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1)(leaf(2, 4, 5, 7)),
    "recomputed": lambda: checkpoint(nn.Linear(24, 40), leaf(5, 24), use_reentrant=True),
}


@pytest.mark.parametrize("name", WORK)
def test_flops_agree_with_torchs_counter(record, name):
    def work():
        WORK[name]().sum().backward()

    with FlopCounterMode(display=False) as counter:
        work()

    assert roofline.roofline_table(record(work))["flops"].sum() == counter.get_total_flops() > 0


def test_grouped_convolution(record):
    table = roofline.roofline_table(
        record(lambda: nn.Conv2d(8, 12, 3, groups=4)(leaf(2, 8, 7, 7)).sum().backward())
    )

    forward = 2 * (2 * 12 * 5 * 5) * (2 * 3 * 3)
    assert dict(table.select("name", "flops").drop_nulls().rows()) == {
        "aten::convolution": forward,
        "aten::convolution_backward": 2 * forward,
    }


def test_attention_counts_in_full_with_shared_keys(record):
    query, key, value = leaf(2, 4, 16, 8), leaf(2, 2, 24, 8), leaf(2, 2, 24, 8)

    def work():
        output = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        output.sum().backward()

    forward = 4 * 2 * 4 * 16 * 24 * 8
    assert sorted(roofline.roofline_table(record(work))["flops"].drop_nulls()) == [
        forward,
        2 * forward,
    ]


def test_autocast_counts_once_in_the_dtype_that_ran(record):
    def work():
        with torch.autocast("cpu", torch.bfloat16):
            torch.mm(leaf(8, 16), leaf(16, 32))

    table = roofline.roofline_table(record(work))

    assert table.select("dtype", "count", "flops", "bytes").drop_nulls().rows() == [
        ("bf16", 1, 2 * 8 * 16 * 32, 2 * (8 * 16 + 16 * 32 + 8 * 32))
    ]


def test_a_cpu_has_rates_and_no_peak(record):
    matrix = torch.randn(256, 256)
    parts = record(lambda: matrix @ matrix)

    [row] = roofline.roofline_table(parts).to_dicts()
    usage = roofline.utilisation(parts, 100)

    assert row["flops_per_s"] == pytest.approx(2 * 256**3 / row["total_ms"] * 1000)
    assert (row["peak_share"], row["limit"], usage.share) == (None, None, None)
    assert usage.flops_per_step == 2 * 256**3 and 0 < usage.coverage <= 1
    assert roofline.utilisation(parts, 100, 1e9).share == pytest.approx(2 * 256**3 / 1e8)
    assert find_slow_operators(parts, row["total_ms"]) == []


def test_a_loaded_run_has_the_table(tmp_path):
    layer = nn.Linear(256, 512)
    with profile(record_shapes=True) as profiler:
        layer(torch.randn(64, 256)).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    table = stepscope.load(tmp_path / "trace.json").table("roofline")

    assert table["flops"].sum() == 2 * (2 * 64 * 256 * 512)
