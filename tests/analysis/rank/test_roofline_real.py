import polars as pl
import pytest
from support.gpu_traces import table_parts

import stepscope
from stepscope.analysis.findings.kinds.slow_operator import find_slow_operators
from stepscope.analysis.rank import roofline


def test_a_healthy_transformer_on_an_h100(traces):
    parts = table_parts("roofline", traces / "torch/h100-stacks-shapes")

    table = roofline.roofline_table(parts)

    [attention] = table.filter(pl.col("name").str.contains("attention")).to_dicts()
    assert (attention["count"], attention["flops"]) == (24, 24 * 4 * 16 * 16 * 559**2 * 64)
    assert table.select("shapes", "dtype", "limit").row(0) == (
        "8944×1024 1024×2816",
        "bf16",
        "compute",
    )
    assert 0.55 < table["peak_share"][0] < 0.7
    assert find_slow_operators(parts, 35.2) == []


def test_a_trace_of_2021_with_no_strides(traces):
    parts = table_parts("roofline", traces / "torch/resnet50-fast-input")

    # ResNet-50 has 4.089 G multiply-adds an image; its first layer needs no input gradient.
    expected = 32 * 2 * (3 * 4.089e9 - 64 * 3 * 7 * 7 * 112 * 112)
    assert roofline.utilisation(parts, 141).flops_per_step == pytest.approx(expected, rel=1e-3)


def test_nsight_has_no_dtypes_but_its_kernels_tell(traces):
    parts = table_parts("roofline", traces / "nsight/operator-ranges")

    table = roofline.roofline_table(parts).drop_nulls("flops")

    assert (table["count"].sum(), set(table["dtype"])) == (327, {"fp32"})


def test_xla_operators_carry_their_own_counts(traces):
    parts = table_parts("roofline", traces / "xplane/tpu-training")

    usage = roofline.utilisation(parts, 20.6)

    assert usage.flops_per_step == 422_799_783_645
    assert usage.share == pytest.approx(422_799_783_645 / 0.0206 / 918e12)
    assert usage.coverage > 0.99
    assert roofline.roofline_table(parts).select("name", "limit").row(0) == (
        "select-and-scatter.1",
        "memory",
    )
    assert find_slow_operators(parts, 20.6) == []


def test_lost_device_events_leave_counts_without_rates(traces):
    run = stepscope.load(traces / "torch/kernels-missing")

    table = run.table("roofline").drop_nulls("flops")

    assert (table["count"].sum(), table["flops_per_s"].null_count()) == (41, len(table))
    assert run.report()["flop_utilisation"] is None
