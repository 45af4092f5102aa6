"""A capture keeps its budget whatever the steps do, and the training is as without it."""

import gzip
import json
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch

import stepscope
from stepscope import Meter
from stepscope.common.records import meter_log as records
from stepscope.common.records.log_events import CaptureStatus
from stepscope.common.records.run_settings import RunSettings
from stepscope.live.capture import budget, on_demand, trace_files
from stepscope.live.capture.budget import Footprint
from stepscope.live.capture.torch_recording import TorchRecording
from stepscope.live.devices import host
from stepscope.live.torch_private.profiler import operator_events
from stepscope.readers import meter_log

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="events are counted on Linux")
ALLOWED = 10_000  # operators
X = torch.ones(1)


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setenv(budget.VARIABLE, str(ALLOWED * budget.OPERATOR_BYTES / 1e9))


def operators(count):
    for _ in range(count):
        X.neg()


def train(folder, body, **options):
    """Returns the capture's last status, and how often each name is in its trace."""
    meter = Meter(folder, log=False, flops=False, profile_steps=range(2, 5), **options)
    for step in range(7):
        with meter.step():
            body(step, meter)
    meter.close()
    (event,) = meter_log.read(folder / "meter_rank_0.jsonl").attempts[0].events_of(CaptureStatus)
    traces = [json.loads(gzip.decompress(path.read_bytes())) for path in folder.glob("*.gz")]
    return event.details, Counter(e["name"] for trace in traces for e in trace["traceEvents"])


def traced_steps(folder):
    return [row["step"] for row in stepscope.load(folder).steps()["ranks"][0]["steps"]]


def test_torch_counts_the_operators_that_it_records():
    before = operator_events()
    with torch.profiler.profile():
        operators(5000)
    assert operator_events() - before == pytest.approx(5000, abs=512)


def test_a_window_ends_before_the_step_that_would_not_fit(tmp_path):
    with pytest.warns(UserWarning, match="the trace ends with step 3: .* STEPSCOPE_CAPTURE_GB"):
        status, names = train(tmp_path, lambda *_: operators(4000))
    assert (status.file, names["aten::neg"]) == ("steps_2-3_rank_0.pt.trace.json.gz", 8000)
    cost = stepscope.load(tmp_path).report()["own_cost"]
    assert (cost["captures"], cost["memory_bytes"]) == (1, status.memory_bytes)
    assert cost["stall_s"] > 0


def test_a_step_that_runs_away_is_cut_off_and_not_read_as_a_step(tmp_path):
    def body(step, _):
        for _ in range(100 if step == 4 else 1):
            operators(1000)
            time.sleep(0.01)

    with pytest.warns(UserWarning, match="the trace ends with step 3"):
        _, names = train(tmp_path, body)
    assert ALLOWED / 2 < names["aten::neg"] < 5 * ALLOWED
    assert traced_steps(tmp_path) == [2, 3]


def test_a_backward_pass_that_would_not_fit_is_never_recorded_and_gives_the_same(tmp_path):
    gradients, before = [], operator_events()

    def body(*_):
        value = weight = torch.ones(1, requires_grad=True)
        for _ in range(3000):
            value = value.sin()
        value.backward()
        gradients.append(weight.grad.item())

    with pytest.warns(UserWarning, match="no trace of steps 2-4: one step has too many events"):
        status, names = train(tmp_path, body)
    assert (status.state, names, len(set(gradients))) == ("failed", {}, 1)
    assert operator_events() - before < ALLOWED / 2


def test_python_calls_count_against_the_budget(tmp_path):
    def body(step, _):
        for _ in range(1_500_000 if step == 3 else 1):
            abs(1)

    with pytest.warns(UserWarning, match="the trace ends with step 2"):
        _, names = train(tmp_path, body, profile_stacks=True)
    assert names.total() < 750_000


def test_a_window_leaves_out_pauses(tmp_path):
    def body(_, meter):
        with meter.paused("eval"):
            operators(2 * ALLOWED)
        operators(10)

    _, names = train(tmp_path, body)
    assert (names["aten::neg"], names["stepscope.paused:eval"]) == (30, 3)
    assert names.total() < 2000


def test_a_profiled_call_that_does_not_fit_returns_as_ever_and_leaves_no_trace(tmp_path):
    @stepscope.profile(tmp_path, stacks=False, wait=True)
    def work(rounds):
        for _ in range(rounds):
            operators(1000)
            time.sleep(0.01)
        return rounds

    with pytest.warns(UserWarning, match="call 0 of work is not traced"):
        assert [work(60), work(1)] == [60, 1]
    assert [path.name[:10] for path in tmp_path.iterdir()] == ["work_call1"]


@pytest.mark.parametrize(("steps_given", "state"), [(False, "failed"), (True, "written")])
@pytest.mark.filterwarnings("ignore:stepscope")
def test_the_default_window_of_run_has_the_small_budget(tmp_path, monkeypatch, steps_given, state):
    window = {"profiler": "torch", "first_step": 2, "stop_step": 3, "ranks": None}
    run = RunSettings(out=str(tmp_path), steps_given=steps_given, **window)
    monkeypatch.setenv(*run.as_environment().popitem())
    monkeypatch.setattr(budget, "UNASKED_BYTES", 600 * budget.OPERATOR_BYTES)
    status, _ = train(tmp_path, lambda step, _: (operators(2000), time.sleep(0.5 * (step == 2))))
    assert status.state == state


def test_sampled_stacks_name_the_slow_function_in_few_events(tmp_path):
    def tokenize():
        until = time.monotonic() + 0.3
        while time.monotonic() < until:
            abs(1)

    switch_s, recording = (
        sys.getswitchinterval(),
        TorchRecording(tmp_path, stacks=True, sampled=True),
    )
    recording.warm_up()
    recording.start()
    marker = recording.open_range("stepscope.step#0")
    tokenize()
    operators(1)
    recording.close_range(marker)
    path = trace_files.move(recording.stop(), tmp_path, "a", None, recording.completed)

    query = "SELECT a.ms, b.name FROM host a JOIN host b ON a.parent = b.id WHERE a.name LIKE "
    ((ms, parent),) = stepscope.load(path).sql(query + "'%: tokenize'").rows()
    assert (ms > 100, parent) == (True, "stepscope.step#0")
    assert len(stepscope.load(path).events(0)) < 200
    assert sys.getswitchinterval() == switch_s


def test_the_peak_of_a_capture_is_not_the_job_s(monkeypatch):
    sizes, footprint = {"now": 300 << 20, "peak": 320 << 20}, Footprint()
    monkeypatch.setattr(host, "resident_bytes", lambda: sizes["now"])
    monkeypatch.setattr(host, "peak_resident_bytes", lambda: sizes["peak"])

    def peak_at(now):
        sizes.update(now=now << 20, peak=max(sizes["peak"], now << 20))
        return footprint.peak_bytes() >> 20

    footprint.begin()
    monkeypatch.setattr(host, "trim_heap", lambda: sizes.update(now=310 << 20))  # 10 MB are left
    assert (peak_at(700), footprint.end() >> 20) == (320, 400)
    assert [peak_at(now) for now in (310, 360, 310, 910, 310)] == [320, 350, 350, 900, 900]


def test_a_slowdown_is_captured_on_few_ranks_and_among_them_the_late_one(tmp_path):
    for rank in range(64):
        line = {"kind": "steps", "attempt": "a", "first": 0, "start_ns": [0], "time_ns": [9]}
        line["waited_ns"] = [0 if rank == 41 else 5]
        (tmp_path / records.file_name(rank)).write_text(json.dumps(line) + '\n{"kind": "hea')
    assert on_demand._suspects(tmp_path, 64) == [0, 1, 2, 41]
    assert on_demand._suspects(tmp_path, 2) == [0, 1]


FORKS = """
import os, sys, torch, stepscope
with stepscope.profile(sys.argv[1], enabled=sys.argv[2] == "on"):
    torch.ones(1)
if not (child := os.fork()):
    __import__("signal").alarm(20)
    __import__("atexit").register(print, "left")
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_child_that_is_forked_after_a_capture_exits_as_without_one(tmp_path):
    on, off = (
        subprocess.check_output([sys.executable, "-c", FORKS, tmp_path, mode], text=True)
        for mode in ("on", "off")
    )
    assert on == off == "left\n7\n"
