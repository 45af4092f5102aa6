import json
from itertools import accumulate, pairwise

import pytest
from support import step_logs
from support.kernels import ADD, BF16_GEMM, MUL, SGEMM
from support.written import (
    EPOCH_US,
    Written,
    finding,
    kinds,
    synchronous_job,
    training,
    write_meter_log,
)

import stepscope
from stepscope.analysis.findings import pipeline
from stepscope.analysis.findings.finding import Finding, Fix, Place
from stepscope.analysis.replay.changes import Change


def layered(tmp_path):
    """40 ms of input, then 80 of fp32 matmul. The host's 50 ms of work hide beside that."""
    trace = Written().steps(0, 120, 240)
    for at in (0, 120):
        trace.range("data_load", at, 40).kernel(at + 40, at + 40, 80, SGEMM)
        trace.call("cudaStreamSynchronize", at + 90, 30)
    return trace.load(tmp_path)


def meter(folder, ms):
    starts = [EPOCH_US * 1000 + number * ms * 10**6 for number in range(20)]
    write_meter_log(folder, {"first": 0, "start_ns": starts, "time_ns": [ms * 10**6] * 20})


def test_each_fix_is_replayed_on_top_of_those_before_it(tmp_path):
    report = layered(tmp_path).report()
    assert kinds(report["findings"]) == ["input", "precision"]
    assert [(each["kind"], round(each["predicted_ms"])) for each in report["plan"]] == [
        ("input", 80),
        ("precision", 50),
        ("host", 30),  # the 4 workers need 30
    ]


def test_the_summary_the_plan_and_whatif_agree(tmp_path):
    run = layered(tmp_path)
    report = run.report()
    gains = {each["remove"]: each["gain_ms"] for each in run.whatif()["scenarios"]}
    assert all(gains[each["kind"]] == each["saving_ms"] for each in report["findings"])
    for count, step in enumerate(report["plan"][:2], 1):
        result = run.whatif(remove=kinds(report["plan"])[:count])
        assert result["predicted_ms"] == pytest.approx(step["predicted_ms"])


def test_they_agree_where_the_profiler_slowed_the_host(tmp_path):
    training().save(tmp_path / "trace.json")
    meter(tmp_path, 88)
    run = stepscope.load(tmp_path)
    report, result = run.report(), run.whatif(remove=["input", "host"])
    assert [(each["kind"], each["predicted_ms"]) for each in report["plan"]] == [("input", 58)]
    assert report["step_breakdown_ms"] == {**report["breakdown_ms"], "host": 8}
    assert result["step_ms"] - result["gain_ms"] == 50


def test_on_a_cpu_a_saving_is_a_share_of_the_unprofiled_step(tmp_path):
    trace = Written().steps(0, 100).operator("aten::mm", 0, 60)
    trace.range("Optimizer.step#AdamW.step", 60, 40).operator("aten::sqrt", 60, 40)
    trace.save(tmp_path / "trace.json")
    meter(tmp_path, 80)
    (step,) = stepscope.load(tmp_path).report()["plan"]
    assert step["predicted_ms"] == pytest.approx(0.8 * (60 + 0.35 * 40))


@pytest.mark.parametrize(("system_ms", "saving_ms"), [(42, 80 - 40), (2, 80 * 100 / 140)])
def test_page_faults_that_the_profiler_brings_are_no_saving(tmp_path, cli, system_ms, saving_ms):
    """A traced step is 40 ms longer: by faults in the work on the scores, or else all over."""
    trace = Written().steps(0, 140, first=10).operator("aten::bmm", 0, 45)
    trace.operator("aten::div", 45, 30).operator("aten::_softmax", 75, 10)
    trace.operator("aten::mul", 85, 25).operator("aten::bmm", 110, 30).save(tmp_path / "trace.json")

    def column(usual, profiled):
        return [profiled if step == 10 else usual for step in range(20)]

    steps = {
        "first": 0,
        "start_ns": [EPOCH_US * 1000 + (step - 10) * 10**8 for step in range(20)],
        "time_ns": column(10**8, 140 * 10**6),
        "system_ns": column(2 * 10**6, system_ms * 10**6),
        "excluded": column(None, "profiled"),
    }
    write_meter_log(tmp_path, steps)

    result = json.loads(cli("whatif", tmp_path, "--remove=attention", "--json").stdout)
    (first,) = json.loads(cli("report", tmp_path, "--json").stdout)["plan"]
    assert result["gain_ms"] == pytest.approx(saving_ms, abs=0.1)
    assert first["predicted_ms"] == pytest.approx(100 - saving_ms, abs=0.1)


@pytest.mark.parametrize(
    ("before", "after", "is_traced"),
    [(0, 40, True), (0, 40, False), (10, 60, True), (60, 90, True), (60, 90, False)],
)
def test_a_slowdown_in_the_loader_is_not_saved_twice(tmp_path, before, after, is_traced):
    """Once it is undone, a step has the earlier wait and 130 ms of compute."""
    waits, step = [before] * 100 + [after] * 200, before + 130
    if is_traced:
        trace = Written().steps(0, step, 2 * step, first=10)
        for at in (0, step):
            trace.range("data_load", at, before).operator("aten::mm", at + before, 100)
            update = at + before + 100
            trace.range("Optimizer.step#AdamW.step", update, 30).operator("aten::sqrt", update, 30)
        trace.save(tmp_path / "trace.json")
    times = [(ms + 130) * 10**6 for ms in waits]
    starts = accumulate(times[:-1], initial=EPOCH_US * 1000 - 10 * times[0])
    steps = {"start_ns": list(starts), "time_ns": times, "input_ns": [ms * 10**6 for ms in waits]}
    write_meter_log(tmp_path, {"first": 0, **steps})

    plan = stepscope.load(tmp_path).report()["plan"]
    gains = {b["kind"]: a["predicted_ms"] - b["predicted_ms"] for a, b in pairwise(plan)}
    assert (plan[0]["kind"], plan[0]["predicted_ms"]) == ("slowdown", pytest.approx(step))
    assert gains.get("input", 0) == pytest.approx(before)
    assert gains.get("optimizer", 0) == pytest.approx(0.65 * 30 * is_traced)


@pytest.mark.parametrize("cause", ["input", "gc"])
@pytest.mark.parametrize("waits", [[0, 40], [20, 60]])
def test_what_makes_a_rank_late_is_not_saved_twice(tmp_path, cause, waits):
    """With no wait left, a step has 50 ms of compute and 10 of communication."""
    synchronous_job(tmp_path, [waits] * 3, cause)
    time = (60 + max(waits)) * 10**6
    for rank, ms in enumerate(waits):
        steps = {"start_ns": [EPOCH_US * 1000 + time * number for number in range(20)]}
        steps |= {"first": 0, "time_ns": [time] * 20, f"{cause}_ns": [ms * 10**6] * 20}
        write_meter_log(tmp_path, steps, rank, 2, device={"name": "NVIDIA H200"})
    *_, before_last, last = stepscope.load(tmp_path).report()["plan"]
    assert (before_last["predicted_ms"], last["kind"]) == (pytest.approx(60), "communication")


@pytest.mark.parametrize(("gc_ms", "saving_ms"), [(0, 40), (25, 15), (40, None)])
def test_a_step_still_waits_for_what_holds_up_another_rank(tmp_path, gc_ms, saving_ms):
    """Ranks 0 and 1 wait 40 ms for input, while rank 2 collects garbage."""
    for rank, (wait, collects) in enumerate([(40, 0), (40, 0), (0, gc_ms)]):
        step_logs.write(tmp_path, [100] * 20, rank, 3, input=[wait] * 20, gc=[collects] * 20)
    report = stepscope.load(tmp_path).report()
    found = finding(report, "input")
    assert ("no one fix would save that" in report["verdict"]) == (saving_ms is None)
    assert (found["saving_ms"], found["details"]["lost_ms"]) == (pytest.approx(saving_ms), 40)


def test_a_gain_on_slower_unprofiled_steps_leaves_the_replayed_step_positive(tmp_path):
    trace = Written().steps(0, 100).operator("aten::mm", 0, 10).save(tmp_path / "trace.json")
    meter(trace.parent, 300)
    result = stepscope.load(tmp_path).whatif(remove="host", scale="operator:mm=0.5")
    assert 0 < result["predicted_ms"] <= result["replayed_ms"] - 5


def test_the_plan_asks_for_torch_compile_once(tmp_path):
    trace = Written().steps(0, 12)
    for index, name in enumerate([BF16_GEMM, ADD, MUL, ADD] * 30):
        trace.kernel(index / 10, index / 10, 0.03, name)
    report = trace.load(tmp_path).report()
    plan = report["plan"]
    assert (kinds(report["findings"]), kinds(plan)) == (["host"], ["host", "fusion"])
    assert ["model = torch.compile(" in each["fix"] for each in plan] == [True, False]
    assert [(each["fix_id"], each["finding"]) for each in plan] == [
        ("compile_with_graphs", 0),
        ("compiled_above", None),
    ]


def test_a_new_finder_alone_is_priced_planned_and_shown(tmp_path, monkeypatch):
    def find(job):
        yield Finding(
            kind="slow_gemm",
            ranks=[0],
            saving_ms=1,
            message="A kernel is slow.",
            evidence=["first; still first", "second"],
            fix=Fix("halve", "Halve it."),
            details=Place("gemm", 80, 1),
            problem="the slow kernel",
            change=Change.parse([], "kernel:gemm=0.75"),
        )

    monkeypatch.setattr(pipeline, "FINDERS", (find,))
    monkeypatch.setattr(pipeline, "EVENT_FINDERS", ())
    run = layered(tmp_path)
    report = run.report()
    (found,), (planned,) = report["findings"], report["plan"]
    assert (found["saving_ms"], found["saving_from"]) == (pytest.approx(20), "replay")
    assert (planned["fix_id"], planned["predicted_ms"]) == ("halve", pytest.approx(100))
    assert "the slow kernel" in report["verdict"]
    assert "first; still first" in run.html()
