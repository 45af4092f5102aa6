import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gpu_traces import GpuTrace

import stepscope
from stepscope.analysis.job import memory as overview
from stepscope.analysis.rank.memory.capture import followed
from stepscope.analysis.rank.memory.history import next_at_address
from stepscope.render.terminal.listings import table_view
from stepscope.store.loading import read_job
from stepscope.trace.schema import MEMORY, conform

MB = 10**6


def training(rank=0, held=1000 * MB, leaks=(0, 0, 0, 0), activation=300 * MB, totals=True):
    trace = GpuTrace(rank=rank, held=held)
    for number, leak in enumerate(leaks):
        with trace.step():
            with trace.span("block"), trace.operator("aten::linear"):
                with trace.operator("aten::empty"):
                    trace.memory(1, activation + number * MB, totals)
                trace.kernel("gemm", 500)
            with trace.span("head"), trace.operator("aten::softmax"):
                trace.memory(2, 50 * MB, totals)
            trace.memory(2, -50 * MB, totals)
            trace.memory(1, -activation - number * MB, totals)
            if leak:
                with trace.span("logging"), trace.operator("aten::clone"):
                    trace.memory(100 + number, leak, totals)
    return trace


def run_of(folder, *traces):
    return stepscope.load(trace.save(folder) for trace in traces)


def risks(run):
    return [finding for finding in run.report()["findings"] if finding["kind"] == "memory"]


def test_lists_what_is_alive_at_the_highest_peak_of_any_rank(tmp_path):
    run = run_of(tmp_path, training(0), training(1, activation=400 * MB))

    table = run.table("memory")

    assert table.select("operator", "region", "bytes").rows() == [
        ("(before the capture)", None, 1000 * MB),
        ("aten::linear", "block", 403 * MB),
        ("aten::softmax", "head", 50 * MB),
    ]
    caption = table.select(overview.CAPTION_COLUMNS).unique().to_dicts()
    assert [(c["rank"], c["step"], c["peak_allocated_bytes"]) for c in caption] == [
        (1, 4, 1453 * MB)
    ]
    peak = run.report()["memory"]
    assert (peak["operator"], peak["region"]) == ("aten::softmax", "head")
    assert peak["time_in_step_ms"] == pytest.approx(0.511)
    assert (peak["peak_reserved_bytes"], peak["growth_bytes_per_step"]) == (10**11, 0)
    assert risks(run) == []


def test_without_totals_the_peak_is_a_lower_bound(tmp_path):
    trace = training(totals=False)
    trace.memory(9, -5000 * MB, totals=False)  # of a block from before the capture

    table = run_of(tmp_path, trace).table("memory")

    assert table["bytes"].to_list() == [303 * MB, 50 * MB, None]
    assert table.select("peak_is_lower_bound", "matched_by").row(0) == (True, "size")
    assert "at least 353 MB allocated" in table_view(table, 0, 120).plain


def test_a_leak_is_blamed_on_its_operator(tmp_path):
    run = run_of(tmp_path, training(0), training(1, leaks=[20 * MB] * 4))

    [finding] = risks(run)

    assert (finding["kind"], finding["ranks"], finding["saving_ms"]) == ("memory", [1], None)
    assert finding["details"]["growth_bytes_per_step"] == 20 * MB
    assert finding["details"]["steps_left"] == (80_000 - 1413) // 20
    assert "aten::clone in logging" in finding["evidence"]


@pytest.mark.parametrize(
    "leaks",
    [(500 * MB, 0, 0, 0), (0, 0, 500 * MB, 0), (512,) * 4, (20 * MB,) * 2],
    ids=["optimizer state", "one jump", "kept scalars", "too few steps"],
)
def test_harmless_growth_is_no_finding(tmp_path, leaks):
    assert risks(run_of(tmp_path, training(leaks=leaks))) == []


def test_ever_longer_batches_that_outlive_their_step_are_no_leak(tmp_path):
    trace = GpuTrace()
    for number in range(1, 5):
        with trace.step():
            trace.kernel("gemm", 500)
            trace.memory(number, number * 100 * MB)
            trace.memory(number - 1, (1 - number) * 100 * MB)

    assert risks(run_of(tmp_path, trace)) == []


def test_a_peak_near_the_devices_size(tmp_path):
    run = run_of(tmp_path, training(0, held=60_000 * MB), training(1, held=76_000 * MB))

    [finding] = risks(run)

    assert finding["ranks"] == [1]
    assert "76.4 GB of the device's 80 GB (95%)" in finding["message"]


def test_no_events_give_empty_results(tmp_path):
    trace = GpuTrace()
    trace.kernel("gemm", 500)
    run = run_of(tmp_path, trace)

    assert run.table("memory").is_empty()
    assert (run.report()["memory"], risks(run)) == (None, [])


def test_a_long_capture_stays_small_and_keeps_its_peak(tmp_path):
    trace = GpuTrace()
    for number in range(3000):
        with trace.operator(f"custom::op{number % 300}"):
            trace.memory(number, 1000)
        if number == 1234:
            trace.memory(-5, 10**8)
            trace.memory(-5, -(10**8))
    loaded = read_job([trace.save(tmp_path)])

    curve, table = overview.curve(loaded.job), loaded.table("memory")

    assert len(curve) <= 1000 and curve["time_ms"].is_sorted()
    assert curve["allocated_bytes"].max() == table["bytes"].sum() == 10**8 + 1235 * 1000
    assert len(pickle.dumps(loaded.job.memory)) < 50_000


@settings(max_examples=40)
@given(st.lists(st.sampled_from([8, 16, -8, -16]), min_size=1, max_size=30))
def test_without_addresses_a_release_takes_the_newest_block_of_its_size(changes):
    alive = []
    for time, change in enumerate(changes):
        same = [earlier for earlier in alive if changes[earlier] == -change]
        if change > 0:
            alive.append(time)
        elif same:
            alive.remove(same[-1])
    events = pl.DataFrame({"time": np.arange(len(changes)), "bytes": changes, "on_device": True})

    events = followed(conform(events, MEMORY), has_totals=False)

    lasting = next_at_address(events["address"].to_numpy()) == len(events)
    assert events.filter(lasting, pl.col("bytes") > 0)["time"].to_list() == alive
    assert events["allocated"].tail(1).sum() == sum(changes[time] for time in alive)


@pytest.mark.parametrize(
    ("case", "allocated", "reserved", "earlier"),
    [
        ("torch/memory-events", 6_629_508_096, 12_782_141_440, 4_096_614_400),
        ("torch/h100-stacks-shapes", 2_088_508_416, 2_629_828_608, 984_742_400),
    ],
)
def test_real_traces(traces, case, allocated, reserved, earlier):
    run = stepscope.load(traces / case)

    table = run.table("memory")

    assert table.select("peak_allocated_bytes", "peak_reserved_bytes").row(0) == (
        allocated,
        reserved,
    )
    assert table.select("operator", "bytes").row(0) == ("(before the capture)", earlier)
    assert table["bytes"].sum() == allocated
    assert risks(run) == []


def test_batches_that_xla_has_queued_are_no_leak(traces):
    run = stepscope.load(traces / "xplane/tpu-training")

    assert run.report()["memory"]["peak_allocated_bytes"] == 9_065_960_960
    assert run.report()["memory"]["growth_bytes_per_step"] is None
    assert risks(run) == []


def test_the_hosts_memory_does_not_stand_for_a_gpus(tmp_path):
    trace = GpuTrace()
    trace.kernel("gemm", 500)
    trace.memory(1, 8, on_device=False)
    run = run_of(tmp_path, trace)

    assert run.report()["memory"] is None
    assert run.table("memory").select("memory", "bytes").row(0) == ("host", 8)


def test_the_peak_lies_inside_the_step_that_is_reported(traces):
    report = stepscope.load(traces / "torch/h100-stacks-shapes").report()

    assert 0 < report["memory"]["time_in_step_ms"] < report["step_time_ms"]["median"]
