"""Padding, rollouts and the machine, from logs whose right answers are worked out by hand."""

import numpy as np
import pytest
from support import step_logs
from support.step_logs import START_NS, append, steps_line
from support.written import Written

import stepscope
from stepscope.common.records.log_events import ActorWork, LoaderStart, LoaderUse, RolloutSetup
from stepscope.common.records.meter_log import DeviceLine, EndLine, EventLine, StartLine

STEPS = 40
MS = 10**6


def each(value):
    return [value] * STEPS


def write(folder, times=100, *, events=(), device=None, columns=(), rank=0, ranks=1, **parts):
    """`events` are the details, and the start and the length in milliseconds."""
    cores, how = parts.pop("cores", 8), parts.pop("how", "finished")
    line = steps_line(each(times) if np.isscalar(times) else times, **parts)
    for name, column in dict(columns).items():
        setattr(line, name, column)
    return append(
        folder,
        StartLine("a", rank=rank, world_size=ranks, start_ns=START_NS, cores=cores, pid=7 + rank),
        DeviceLine("a", device),
        line,
        *(EventLine("a", e.event, START_NS + at * MS, e, ms * MS, 0) for e, at, ms in events),
        EndLine("a", START_NS + sum(line.time_ns), how, error="ValueError"),
        rank=rank,
    )


def findings(folder):
    return {each["kind"]: each for each in stepscope.load(folder).report()["findings"]}


def test_padding_is_priced_by_what_steps_of_different_sizes_take(tmp_path):
    slots = np.random.default_rng(0).permutation(np.linspace(500, 1500, STEPS))
    write(tmp_path, 40 + slots / 10, tokens=each(400), columns={"token_slots": slots.tolist()})
    report = stepscope.load(tmp_path).report()
    (padding,) = report["findings"]

    assert report["meter"]["padding_fraction"] == pytest.approx(0.6)
    assert padding["details"]["packing_saves_ms"] == pytest.approx(60)
    assert (padding["fix_id"], padding["saving_ms"]) == ("group_by_length", pytest.approx(54))


def test_compiling_promises_less_where_the_batches_change_shape(tmp_path):
    trace, savings = Written().steps(0, 100), []
    for start in (0, 50):
        for place, name in enumerate(("aten::add", "aten::mul", "aten::add")):
            trace.operator(name, start + 10 * place, 10)
        trace.operator("aten::mm", start + 30, 20)
    for name, tokens in {"fixed": each(400), "varied": list(range(400, 400 + STEPS))}.items():
        (tmp_path / name).mkdir()
        trace.save(tmp_path / name / "trace.json")
        step_logs.write(tmp_path / name, each(100), tokens=tokens)
        savings.append(findings(tmp_path / name)["fusion"]["saving_ms"])

    assert savings == pytest.approx([40, 16], rel=0.01)


@pytest.mark.parametrize(("tokens", "fix"), [(400, "pad_to_longest"), (950, None)])
def test_batches_of_a_fixed_width_are_not_helped_by_grouping(tmp_path, tokens, fix):
    columns = {"token_slots": each(1000), "overhang_slots": each(950 - tokens)}
    found = findings(write(tmp_path, tokens=each(tokens), columns=columns))
    assert found.get("padding", {}).get("fix_id") == fix


@pytest.mark.parametrize(
    ("reward", "device", "fix", "saving"),
    [
        (10, None, "reuse_rollouts", 35),
        (10, "H100", "vllm", 40),
        (60, None, "parallel_rewards", 45),
    ],
)
def test_the_fix_for_a_rollout_goes_by_its_longest_part(tmp_path, reward, device, fix, saving):
    regions = {"rollout": each(70), "rollout/reward": each(reward)}
    write(tmp_path, regions=regions, device=device, events=[(RolloutSetup(False, 1), 0, 0)])
    (found,) = findings(tmp_path).values()

    parts = {"rollout": 70 - reward, "reward": reward, "update": 30}
    assert found["details"]["parts_ms"] == pytest.approx(parts)
    assert (found["fix_id"], found["saving_ms"]) == (fix, pytest.approx(saving))


def test_reusing_a_rollout_also_halves_the_wait_between_actors(tmp_path):
    events = [(ActorWork("rollout"), 100 * n, 70) for n in range(STEPS)]
    (found,) = findings(write(tmp_path, regions={"waiting": each(90)}, events=events)).values()
    assert (found["fix_id"], found["saving_ms"]) == ("reuse_rollouts", pytest.approx(45))


def test_a_trainers_wait_is_divided_by_what_other_actors_did(tmp_path):
    work = [("weight sync", 0, 10), ("rollout", 10, 30), ("rollout", 20, 30)]
    events = [(ActorWork(part), 100 * n + at, ms) for n in range(STEPS) for part, at, ms in work]
    (found,) = findings(write(tmp_path, regions={"waiting": each(55)}, events=events)).values()

    parts = {"rollout": 40, "weight sync": 10, "waiting": 5, "update": 45}
    assert found["details"]["parts_ms"] == pytest.approx(parts)
    assert (found["fix_id"], found["saving_ms"]) == ("overlap_rollouts", pytest.approx(40))


@pytest.mark.parametrize(
    ("waits", "device", "fix"),
    [
        ({"core_wait": each(60)}, None, "free_cores"),
        ({"core_wait": each(20), "cpu_throttled": each(20)}, None, "raise_cpu_quota"),
        ({"core_wait": each(5)}, None, None),
        ({"core_wait": each(60)}, "H100", None),  # nothing shows that the GPU ran dry
    ],
)
def test_a_thread_without_a_core_is_named(tmp_path, waits, device, fix):
    found = findings(write(tmp_path, device=device, **waits)).get("cpu", {})
    assert found.get("fix_id") == fix
    assert not fix or found["saving_ms"] == pytest.approx(waits["core_wait"][0])


@pytest.mark.parametrize(("wait_ms", "has_host"), [(60, False), (42, True)])
def test_a_device_that_idles_for_a_starved_host_does_not_blame_its_code(
    tmp_path, wait_ms, has_host
):
    trace = Written().steps(0, 100, 200)
    for at in range(0, 200, 5):
        trace.kernel(at, at, 0.25)
    trace.save(tmp_path / "trace.json")
    step_logs.write(tmp_path, each(100), core_wait=each(wait_ms))
    found = findings(append(tmp_path, DeviceLine("a", "NVIDIA H200")))

    assert "cpu" in found and ("host" in found) == has_host


@pytest.mark.parametrize(
    ("bits", "clock", "lost"), [(0x20, 1.0, 50), (0x04, 1.0, 50), (0x04, 1.6, 0), (0x01, 0.3, 0)]
)
def test_a_gpu_is_throttled_only_for_a_reason_that_is_a_fault(tmp_path, bits, clock, lost):
    for rank, (reasons, ghz) in enumerate([(0, 2.0), (bits, clock)]):
        columns = {"gpu_clock_hz": each(ghz * 1e9), "gpu_max_clock_hz": each(2e9)}
        columns["gpu_throttle_reasons"] = each(reasons)
        write(tmp_path, device="H100", columns=columns, rank=rank, ranks=2)
    found = findings(tmp_path).get("throttle")

    assert bool(found) == bool(lost)
    assert not lost or (found["ranks"], found["saving_range_ms"][1] <= lost) == ([1], True)


@pytest.mark.parametrize(
    ("workers", "computing", "cores", "advice", "evidence"),
    [
        (0, 1, 1, "No core is free", "decoding"),
        (0, 1, 3, "num_workers=3", "decoding"),
        (0, 0.1, 1, "num_workers=4", "reading"),
        (4, 0.9, 4, "No core is free", "decoding"),
        (4, 0.9, 6, "num_workers=6", "decoding"),
        (4, 0.1, 2, "num_workers=8", "reading"),
    ],
)
def test_no_more_workers_are_advised_than_can_run(
    tmp_path, workers, computing, cores, advice, evidence
):
    events = [(LoaderStart(workers), 0, 0)]
    events += [(LoaderUse(1000, round(1000 * computing)), 0, 1)] if workers else []
    write(tmp_path, input=each(80), input_cpu=each(80 * computing), cores=cores, events=events)
    found = findings(tmp_path)["input"]

    assert advice in found["fix"]
    assert f"mostly {evidence}" in found["evidence"]


@pytest.mark.parametrize(
    ("ms", "tokens", "how", "outcome", "verdict"),
    [
        (70, 50, "finished", "failed", "Slower"),
        (150, 200, "finished", "passed", "Faster"),
        (100, 100, "exception", "failed", "The run after crashed"),
    ],
)
def test_the_gate_judges_throughput_and_fails_a_crash(tmp_path, ms, tokens, how, outcome, verdict):
    before = stepscope.load(write(tmp_path / "a", tokens=each(100)))
    after = stepscope.load(write(tmp_path / "b", ms, tokens=each(tokens), how=how))
    document = before.diff(after, fail_above=5)

    assert document["gate"]["outcome"] == outcome
    assert document["verdict"].startswith(verdict)


def test_the_gate_fails_a_run_that_crashed_before_any_timed_step(cli, tmp_path):
    write(tmp_path / "a")
    write(tmp_path / "b", [100], excluded={0: "warmup"}, how="exception")
    done = cli("diff", tmp_path / "a", tmp_path / "b", "--fail-above=5", status=1)
    assert "crashed" in done.stdout


def test_one_ranks_slow_loader_is_one_finding_though_the_others_wait_a_little(tmp_path):
    for rank, (loading, waited) in enumerate([(4, 76), (80, 0)]):
        write(tmp_path, input=each(loading), waited=each(waited), rank=rank, ranks=2)
    assert [(kind, f["ranks"]) for kind, f in findings(tmp_path).items()] == [("straggler", [1])]


def test_steps_that_are_grouped_by_length_are_not_called_uneven(tmp_path):
    slots = np.random.default_rng(0).lognormal(6, 0.8, STEPS)
    write(tmp_path / "a", slots / 4, tokens=slots, columns={"token_slots": slots.tolist()})
    write(tmp_path / "b", slots / 4)
    assert [list(findings(tmp_path / name)) for name in "ab"] == [[], ["uneven_steps"]]
