import pytest
from support.loops import gpu_loop, rows, warning
from support.written import Written, kinds


def shifted(trace, by_us):
    for index, event in enumerate(rows(trace, "kernel", "gpu_memcpy")):
        event["ts"] += by_us(index)
    return trace


@pytest.mark.parametrize(("offset_us", "kind"), [(3000, "after_sync"), (-3000, "before_launch")])
def test_a_steady_offset_is_taken_out(tmp_path, offset_us, kind):
    whole = gpu_loop().load(tmp_path).report()
    report = shifted(gpu_loop(), lambda _: offset_us).load(tmp_path).report()
    assert report["step_time_ms"] == whole["step_time_ms"]
    assert report["breakdown_ms"] == pytest.approx(whole["breakdown_ms"], abs=0.01)
    assert kinds(report["warnings"]) == [kind]
    assert f"moved by {-offset_us / 1000:+.0f}." in warning(report, kind).replace("2.99", "3.")


def test_a_clock_that_drifts_gets_a_warning(tmp_path):
    report = shifted(gpu_loop(), lambda index: 50 * index).load(tmp_path).report()
    assert "clocks disagree" in warning(report, "after_sync")


def test_a_read_of_a_value_shows_a_late_clock_too(tmp_path):
    trace = Written().steps(0, 10, 20)
    for at in (0, 10):
        trace.kernel(at + 1, at + 1.01, 5, stream=8).operator("aten::item", at + 2, 4.1)
        trace.kernel(at + 2.01, at + 6.01, 0.01, "Memcpy DtoH (Device -> Pinned)")
        trace.call("cudaStreamSynchronize", at + 2.1, 3.93)
    report = shifted(trace, lambda _: 6000).load(tmp_path).report()
    assert [step["time_ms"] for step in report["ranks"][0]["steps"]] == [10, 10]
    assert kinds(report["warnings"]) == ["after_sync"]


def test_a_sync_need_not_wait_for_the_other_devices_of_its_process(tmp_path):
    trace = gpu_loop()
    for at in range(0, 100, 20):
        trace.kernel(at + 5.5, at + 5.6, 14, device=1)
    assert trace.load(tmp_path).report()["warnings"] == []


def test_a_late_clock_is_set_by_the_launches_where_the_only_sync_had_nothing_to_wait_for(tmp_path):
    def trace():
        written = Written().steps(0, 10, 20)
        for at in range(18):
            written.operator("aten::add", at, 0.5).kernel(at + 0.2, at + 0.205, 0.1)
        written.call("cudaDeviceSynchronize", 19, 0.01)
        return written

    whole = trace().load(tmp_path).report()
    report = shifted(trace(), lambda _: 5000).load(tmp_path).report()
    assert report["breakdown_ms"] == pytest.approx(whole["breakdown_ms"], abs=0.01)
    assert "moved by -5.000 ms" in warning(report, "after_sync")


@pytest.mark.parametrize("microseconds", [5e6, 2**32, 2**50])
@pytest.mark.parametrize(
    ("category", "index"),
    [("kernel", 11), ("user_annotation", 1), ("cpu_op", 11), ("cuda_runtime", 11)],
)
def test_one_absurd_duration_costs_only_its_step(tmp_path, category, index, microseconds):
    trace = gpu_loop()
    rows(trace, category)[index]["dur"] = microseconds
    report = trace.load(tmp_path).report()
    assert (report["step_time_ms"]["min"], report["step_time_ms"]["max"]) == (20, 20)
    assert report["step_time_ms"]["count"] >= 3
    assert report["breakdown_ms"]["compute"] == 12
    assert "absurd_times" in kinds(report["warnings"])


@pytest.mark.parametrize("category", ["cuda_runtime", "user_annotation"])
def test_one_absurdly_early_start_costs_only_its_step(tmp_path, category):
    trace = gpu_loop()
    event = rows(trace, category)[11 if category == "cuda_runtime" else 2]
    event["ts"], event["dur"] = event["ts"] - 17e6, event["dur"] + 17e6
    report = trace.load(tmp_path).report()
    assert (report["step_time_ms"]["min"], report["step_time_ms"]["max"]) == (20, 20)
    assert "absurd_times" in kinds(report["warnings"])


def test_a_slow_first_launch_is_real(tmp_path):
    trace = Written().steps(0, 9000, 9010).operator("aten::mm", 1, 8001)
    trace.work("gemm", 8002, 1, trace.call("cudaLaunchKernel", 1.5, 8000)).kernel(9001, 9001, 1)
    assert "absurd_times" not in kinds(trace.load(tmp_path).report()["warnings"])


def test_a_kernel_stamped_far_in_the_future(tmp_path):
    trace = gpu_loop()
    rows(trace, "kernel")[11]["ts"] += 10**12
    report = trace.load(tmp_path).report()
    assert (report["step_time_ms"]["count"], report["step_time_ms"]["mean"]) == (4, 20)


def test_a_long_last_kernel_and_the_wait_for_it_are_real(tmp_path):
    trace = Written().steps(0, 9000).kernel(1, 1, 1).kernel(2, 2, 8000)
    trace.call("cudaDeviceSynchronize", 3, 8000)
    report = trace.load(tmp_path).report()
    assert (report["breakdown_ms"]["compute"], report["warnings"]) == (8001, [])
