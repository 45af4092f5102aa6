import pytest
from support.loops import gpu_loop, rows
from support.written import Written, kinds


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
