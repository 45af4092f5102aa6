"""Slow steps and growing memory are tied to what the log says went on beside them."""

import pytest
from support import step_logs
from support.written import finding, write_meter_log

import stepscope
from stepscope.common.records.log_events import Compile, SavedInBackground, WorkersMemory


def report_of(folder, times, events):
    return stepscope.load(step_logs.write(folder, times, events=events)).report()


def test_steps_beside_a_save_in_flight_are_put_down_to_it(tmp_path):
    times = step_logs.noisy(400)
    times[100:140] += 200
    times[360:] += 200
    saves = [(139, 0, SavedInBackground(100)), (399, 0, SavedInBackground(360))]
    (found,) = report_of(tmp_path, times, saves)["findings"]
    assert (found["fix_id"], found["saving_ms"]) == ("save_in_a_process", pytest.approx(40, 0.05))


@pytest.mark.parametrize(("step", "is_cause"), [(200, True), (20, False)])
def test_a_slowdown_at_the_limit_of_recompiles_is_put_down_to_it(tmp_path, step, is_cause):
    times = step_logs.noisy(400)
    times[200:] += 50
    limit = Compile(function="block", compile_id="0/8", recompile=True, hit_limit=True)
    report = report_of(tmp_path, times, [(step, 1, limit)])
    assert ("block reached torch.compile's limit" in report["verdict"]) == is_cause


def test_the_workers_memory_can_grow_while_the_process_does_not(tmp_path):
    readings = [(step, 0, WorkersMemory(7, 10**8 + step * 4 * 10**6)) for step in range(0, 200, 10)]
    found = finding(report_of(tmp_path, [100] * 200, readings), "memory")
    assert found["message"].startswith("The loader workers' memory grows by 4 MB a step")


def test_reserved_memory_can_grow_while_the_allocated_does_not(tmp_path):
    steps = {"first": 0, "start_ns": list(range(0, 10**10, 10**8)), "time_ns": [10**8] * 100}
    steps |= {"allocated_bytes": [10**9] * 100, "peak_memory_bytes": [2 * 10**9] * 100}
    steps |= {"reserved_bytes": [2 * 10**9 + step * 2 * 10**7 for step in range(100)]}
    write_meter_log(tmp_path, steps, device={"name": "NVIDIA H200", "memory_bytes": 10**11})
    found = finding(stepscope.load(tmp_path).report(), "memory")
    assert found["message"] == "Reserved device memory grows by 20 MB a step."
