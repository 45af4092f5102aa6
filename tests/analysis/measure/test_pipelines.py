"""Simulated jobs, whose predictions are held against the simulation of the changed job."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.paths import ROOT
from support.pipelines import Simulated
from support.written import EPOCH_US, finding, kinds, synchronous_job, write_meter_log

import stepscope
from stepscope.analysis.measure.pipeline import GPIPE, INTERLEAVED, ONE_F_ONE_B, Schedule
from stepscope.render.page import pipeline as views

BENCHMARK = ROOT / "benchmarks" / "published_pipelines.py"


def near(ms):
    return pytest.approx(ms, rel=0.01)


def heavy_last_stage(step, replica, stage, microbatch):
    return 160 if stage == 2 else 70


def slow_worker(step, replica, stage, microbatch):
    return 190 if (replica, stage) == (1, 1) else 100


def lengths(step, replica, stage, microbatch):
    return random.Random(f"{step} {replica} {microbatch}").uniform(40, 160)


def evened(job):
    places = list(np.ndindex(job.replicas, job.stages, job.microbatches))
    means = [np.mean([job.forward_ms(step, *at) for at in places]) for step in range(job.steps)]
    return replace(job, forward_ms=lambda step, *place: means[step])


@pytest.mark.parametrize(("schedule", "name"), [("gpipe", GPIPE), ("1f1b", ONE_F_ONE_B)])
def test_equal_stages_lose_the_ideal_bubble_and_nothing_to_communication(tmp_path, schedule, name):
    job = Simulated(4, 4, schedule=schedule)
    run = job.load(tmp_path)
    report = run.report()
    assert report["pipeline"] == {
        "stages": 4,
        "microbatches": 4,
        "bubble_fraction": near(3 / 7),
        "ideal_bubble_fraction": 3 / 7,
        "schedule": name,
    }
    assert kinds(report["findings"]) == ["bubble"]
    assert "network" not in report["bound"]["message"]
    assert run.whatif(remove="communication")["predicted_ms"] == near(job.step_ms)
    assert finding(report, "bubble")["saving_ms"] == run.whatif(microbatches=16)["gain_ms"]


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_other_numbers_of_microbatches_are_predicted_for_unequal_stages(tmp_path, schedule):
    job = Simulated(3, 6, replicas=2, schedule=schedule, forward_ms=heavy_last_stage)
    run = job.load(tmp_path)
    for count in (3, 6, 24):
        scaled = lambda *place: heavy_last_stage(*place) * 6 / count  # noqa: B023, E731
        rerun = replace(job, microbatches=count, forward_ms=scaled)
        assert run.whatif(microbatches=count)["predicted_ms"] == near(rerun.step_ms)
    both = run.whatif(remove="imbalance", microbatches=12)
    rerun = replace(job, microbatches=12, forward_ms=lambda *place: 50)
    assert both["predicted_ms"] == near(rerun.step_ms)


@pytest.mark.parametrize(
    ("forward_ms", "cause", "ranks"),
    [
        (heavy_last_stage, "heavy stage", [6, 7, 8]),
        (slow_worker, "slow worker", [4]),
        (lengths, "uneven sequence lengths", list(range(9))),
    ],
)
def test_imbalance_is_told_apart_and_predicted(tmp_path, forward_ms, cause, ranks):
    job = Simulated(3, 6, replicas=3, forward_ms=forward_ms)
    run = job.load(tmp_path)
    report, predicted = run.report(), run.whatif(remove="imbalance")
    found = finding(report, "imbalance")
    assert (found["details"]["cause"], found["ranks"]) == (cause, ranks)
    assert not {"straggler", "communication"} & set(kinds(report["findings"]))
    assert predicted["predicted_ms"] == near(evened(job).step_ms)
    assert (predicted["trusted"], predicted["ranks"]) == (True, list(range(9)))
    assert found["saving_ms"] == pytest.approx(predicted["gain_ms"])


@pytest.mark.parametrize("microbatches", [1, 4])
def test_uneven_sequences_are_found_with_no_pipeline_too(tmp_path, microbatches):
    job = Simulated(1, microbatches, replicas=6, forward_ms=lengths)
    run = job.load(tmp_path)
    report = run.report()
    assert kinds(report["findings"])[0] == "imbalance"
    assert "straggler" not in kinds(report["findings"])
    assert run.whatif(remove="imbalance")["predicted_ms"] == near(evened(job).step_ms)


class Stalling(Simulated):
    """In each step, one forward pass of one rank stalls for 600 ms."""

    def program(self, rank, step):
        program = super().program(rank, step)
        if rank == (3 * step + 1) % self.size:
            at = [n for n, (kind, _) in enumerate(program) if kind == "forward"][6]
            program[at] = ("forward", program[at][1] + 600)
        return program


@pytest.mark.parametrize(
    ("forward_ms", "cause"),
    [(lengths, "uneven sequence lengths"), (lambda *place: 100, "random stalls")],
)
def test_stalls_are_told_from_uneven_lengths_and_do_not_hide_them(tmp_path, forward_ms, cause):
    report = Stalling(2, 6, replicas=3, steps=6, forward_ms=forward_ms).load(tmp_path).report()
    assert finding(report, "imbalance")["details"]["cause"] == cause


def test_a_wait_for_a_rank_that_is_not_replayed_is_no_transfer(tmp_path):
    """Each of the 20 ranks is the last in one step, and the replay takes eight."""
    delays = [[40 * (rank == step) for rank in range(20)] for step in range(20)]
    run = stepscope.load(synchronous_job(tmp_path, delays, "compute"))
    report = run.report()
    assert run.whatif(remove="communication")["gain_ms"] == near(10)
    assert finding(report, "communication")["details"]["lost_ms"] == near(10)
    assert finding(report, "straggler")["saving_ms"] == near(40)


@pytest.mark.parametrize(("tokens", "kind"), [(192, "imbalance"), (64, "straggler")])
def test_a_rank_that_is_given_more_is_priced_by_spreading_its_work(tmp_path, tokens, kind):
    job = Simulated(1, 1, replicas=2, forward_ms=lambda step, replica, *_: 100 + 200 * replica)
    for rank, count in enumerate((64, tokens)):
        starts = [EPOCH_US * 1000 + n * 903 * 10**6 for n in range(3)]
        steps = {"first": 0, "start_ns": starts, "time_ns": [903 * 10**6] * 3}
        write_meter_log(tmp_path, steps | {"amounts": {"tokens": [count] * 3}}, rank, 2)
    (found,) = job.load(tmp_path).report()["findings"]
    assert (found["kind"], found["ranks"]) == (kind, [1])
    assert found["saving_ms"] == near(300 if kind == "imbalance" else 600)


def test_a_change_on_one_stage_reaches_the_others_through_their_messages(tmp_path):
    job = Simulated(3, 4, forward_ms=heavy_last_stage)
    run = job.load(tmp_path)
    halved = replace(job, forward_ms=lambda *place: heavy_last_stage(*place) / 2)
    scale = "kernel:ward_gemm=0.5"
    assert run.whatif(scale=scale)["predicted_ms"] == pytest.approx(halved.step_ms, rel=0.02)
    both = run.whatif(scale=scale, remove="imbalance")
    assert both["predicted_ms"] == pytest.approx(evened(halved).step_ms, rel=0.02)
    assert run.whatif(remove="straggler")["gain_ms"] == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("clocks", [{}, {1: 700, 2: -40}])
def test_a_slow_link_is_parted_from_the_waits_whatever_the_clocks(tmp_path, clocks):
    job = Simulated(3, 4, transfer_ms=30, clocks=clocks)
    run = job.load(tmp_path)
    (row,) = run.table("collectives").iter_rows(named=True)
    assert row["transfer_ms"] == near(30 * row["count"])
    assert row["wait_ms"] == near(row["total_ms"] - row["transfer_ms"])
    assert "faster link" in finding(run.report(), "communication")["fix"]
    free = replace(job, transfer_ms=0).step_ms
    assert run.whatif(remove="communication")["predicted_ms"] == pytest.approx(free, rel=0.02)


def test_a_lost_message_leaves_the_others_matched(tmp_path):
    folder = Simulated(2, 4, schedule="gpipe").write(tmp_path)
    trace = json.loads((folder / "rank0.json").read_text())
    sends = [event for event in trace["traceEvents"] if event["name"] == "c10d::send"]
    trace["traceEvents"].remove(sends[5])
    (folder / "rank0.json").write_text(json.dumps(trace))
    (row,) = stepscope.load(folder).table("collectives").iter_rows(named=True)
    assert row["unmatched"] == 2
    assert row["transfer_ms"] == near(0.1 * (row["count"] - 2))


def test_a_straggler_is_set_against_its_own_stage(tmp_path):
    job = Simulated(3, 4, replicas=2, forward_ms=heavy_last_stage, input_ms={1: 400})
    found = finding(job.load(tmp_path).report(), "straggler")
    assert (found["ranks"], found["details"]["cause"]) == ([1], "input")


def test_the_page_gets_the_slowest_pipeline_and_every_workers_time(tmp_path):
    job = Simulated(2, 2, replicas=2, forward_ms=slow_worker).load(tmp_path)._loaded.job
    schedule, heat = views.drawn_schedule(job), views.heat_map(job)
    assert [(lane.rank, lane.microbatch) for lane in schedule.lanes] == [
        (1, [0, 1, 0, 1]),
        (3, [0, 0, 1, 1]),
    ]
    assert schedule.lanes[1].start_ms == pytest.approx([100, 290, 670, 860], abs=1)
    assert heat.ranks == [[0, 2], [1, 3]]
    assert np.array(heat.busy_ms) == near(np.array([[600, 600], [600, 1140]]))


@pytest.mark.parametrize(("name", "chunks"), [(GPIPE, 1), (ONE_F_ONE_B, 1), (INTERLEAVED, 3)])
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 2), (4, 4), (4, 12)])
def test_each_schedule_of_equal_stages_idles_for_its_ideal(name, chunks, stages, microbatches):
    schedule = Schedule(name, stages, microbatches, chunks)
    times = np.ones((stages, chunks, 2, 1)) * [[1], [2]]
    (took,) = schedule.duration(times, 0)
    assert 1 - 3 * chunks * microbatches / took == pytest.approx(schedule.ideal_bubble)


@pytest.mark.parametrize(
    "change", [{"remove": "imbalance"}, {"microbatches": 4}, {"microbatches": 0}]
)
def test_what_the_traces_cannot_predict_is_refused(tmp_path, change):
    run = stepscope.load(synchronous_job(tmp_path, [[0, 5]] * 2))
    with pytest.raises(stepscope.UsageError, match=r"--remove imbalance|--microbatches"):
        run.whatif(**change)


def test_a_published_job_gets_its_published_slowdown_and_cause(traces):
    command = [sys.executable, BENCHMARK, traces / "pipelines" / "slow-last-stage"]
    result = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    assert result["slowdown"] == pytest.approx(1.179, rel=0.05)
    assert (result["cause"], result["stages"]) == ("heavy stage", [3])
