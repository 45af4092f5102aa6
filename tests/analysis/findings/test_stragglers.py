"""Stragglers amid jitter, and what meter logs and traces of one run make of them together."""

import random
from itertools import product

import polars as pl
import pytest
from support.written import EPOCH_US, finding, kinds, synchronous_job, write_meter_log

import stepscope
from stepscope.analysis.measure.stragglers import ON_CPUS, find_stragglers, weigh
from stepscope.store.loading import read_job

MS = 1_000_000


def write_logs(folder, delays, cause):
    """The meter logs of a `synchronous_job` on CPUs."""
    for rank in range(len(delays[0])):
        steps = {
            "first": 100,
            "start_ns": [number * 1000 * MS for number in range(len(delays))],
            "time_ns": [(60 + max(row)) * MS for row in delays],
            "body_ns": [50 * MS] * len(delays),
            "input_ns": [row[rank] * MS * (cause == "input") for row in delays],
            "gc_ns": [row[rank] * MS * (cause == "gc") for row in delays],
            "cpu_ns": [(50 + row[rank] * (cause != "input")) * MS for row in delays],
        }
        write_meter_log(folder, steps, rank, len(delays[0]))
    return folder


def write_waits(folder, delays, profiled=(), device=None, timed_waits=True):
    """The logs of a `synchronous_job` whose first steps were `profiled`. No delay is CPU time."""
    rows = [*profiled, *delays]
    for rank in range(len(rows[0])):
        steps = {
            "first": 0,
            "start_ns": [EPOCH_US * 1000 + number * 100 * MS for number in range(len(rows))],
            "time_ns": [(60 + max(row)) * MS for row in rows],
            "cpu_ns": [50 * MS] * len(rows),
            "waited_ns": [(10 + (max(row) - row[rank]) * timed_waits) * MS for row in rows],
            "excluded": ["profiled"] * len(profiled) + [None] * len(delays),
        }
        write_meter_log(folder, steps, rank, len(rows[0]), device=device and {"name": device})
    return folder


def accused(findings):
    return [(f["ranks"], f["details"]["cause"]) for f in findings if f["kind"] == "straggler"]


@pytest.mark.parametrize("cause", ["input", "compute", "gc"])
def test_meter_logs_alone_name_the_rank_and_the_cause(tmp_path, cause):
    report = stepscope.load(write_logs(tmp_path, [[0, 30, 0]] * 10, cause)).report()
    assert accused(report["findings"]) == [([1], cause)]
    assert finding(report, "straggler")["saving_ms"] == pytest.approx(30)


@pytest.mark.parametrize(
    ("traced", "metered", "expected"),
    [
        ([[0, 0]] * 8, [[8, 0]] * 10, []),
        ([[8, 0]] * 8, [[0, 0]] * 10, []),
        ([[8, 0]] * 8, [[8, 0]] * 10, [([0], "compute")]),
        ([[12, 0]] * 8, [[4, 0]] * 10, [([0], "compute")]),
        ([[0, 0]] * 8, [[8, 0]] * 200, [([0], "compute")]),
    ],
)
def test_slow_compute_must_hold_over_traced_and_metered_steps(tmp_path, traced, metered, expected):
    write_logs(synchronous_job(tmp_path, traced, "compute"), metered, "compute")
    assert accused(stepscope.load(tmp_path).report()["findings"]) == expected


@pytest.mark.parametrize(("delay", "expected"), [(15, []), (30, [([0, 1], "compute")])])
def test_cores_that_take_turns_to_be_a_little_slower_are_no_uneven_work(tmp_path, delay, expected):
    report = stepscope.load(write_logs(tmp_path, [[delay, 0], [0, delay]] * 5, "compute")).report()
    assert accused(report["findings"]) == expected


def test_a_measured_wait_needs_no_second_witness(tmp_path):
    write_logs(synchronous_job(tmp_path, [[0, 0]] * 8), [[8, 0]] * 10, "input")
    assert accused(stepscope.load(tmp_path).report()["findings"]) == [([0], "input")]


def test_traces_of_some_ranks_do_not_clear_another(tmp_path):
    synchronous_job(tmp_path, [[0, 0, 0]] * 8, "compute").joinpath("rank2.json").unlink()
    report = stepscope.load(write_logs(tmp_path, [[0, 0, 8]] * 10, "compute")).report()
    assert kinds(report["findings"]).count("straggler") == 1
    assert finding(report, "straggler")["ranks"] == [2]


def test_another_ranks_jitter_does_not_make_a_steady_wait_for_input_move():
    rows = []
    for step, jitter in enumerate([0, 35, 0, 0, 0, 35, 0, 0]):  # of rank 1; rank 0 waits 15 ms
        for rank, wait, compute in ((0, 15, 0), (1, 0, jitter)):
            late = max(0, (15 - jitter) * (1 if rank == 0 else -1))
            times = {"time": 100, "late": late, "input": wait, "compute": compute}
            times |= dict.fromkeys(("gc", "host", "copy"), 0)
            rows.append({"rank": rank, "step": step, **{k: v * MS for k, v in times.items()}})
    (found,) = find_stragglers(pl.DataFrame(rows))
    assert (found.ranks, found.cause) == ([0], "input")


@pytest.mark.parametrize(("device", "cause"), [(None, "host"), ("NVIDIA H200", None)])
def test_logs_name_the_rank_that_waits_least(tmp_path, device, cause):
    report = stepscope.load(write_waits(tmp_path, [[0, 0, 30, 0]] * 10, device=device)).report()
    assert accused(report["findings"]) == [([2], cause)]
    assert finding(report, "straggler")["saving_ms"] == pytest.approx(30)


@pytest.mark.parametrize(
    ("metered", "timed_waits", "expected"),
    [
        pytest.param([[0, 20]] * 30, True, [([1], "host")], id="it lasts"),
        pytest.param([[0, 0]] * 30, True, [], id="it was chance"),
        pytest.param([[0, 0]] * 30, False, [([1], "host")], id="the meter missed the waits"),
        pytest.param([[0, 20]] * 30 + [[0, 0]] * 500, True, [([1], "host")], id="only for a time"),
    ],
)
def test_on_gpus_logs_clear_a_rank_only_of_what_they_see(tmp_path, metered, timed_waits, expected):
    traced = [[0, 20]] * 3
    synchronous_job(tmp_path, traced, "host")
    write_waits(tmp_path, metered, traced, "NVIDIA H200", timed_waits)
    assert accused(stepscope.load(tmp_path).report()["findings"]) == expected


def test_logs_with_only_cpu_time_do_not_clear_a_rank_that_blocks(tmp_path):
    write_logs(synchronous_job(tmp_path, [[0, 30]] * 3, "host"), [[0, 0]] * 30, "compute")
    assert accused(stepscope.load(tmp_path).report()["findings"]) == [([1], "host")]


@pytest.mark.parametrize("steps", [3, 8])
def test_scatter_is_seldom_taken_for_a_straggler_and_does_not_hide_one(steps):
    draw = random.Random(steps)

    def named(extra_ms):
        rows = []
        for step, rank in product(range(steps), range(2)):
            late = round(draw.gauss(extra_ms * rank, 6) * MS)
            times = dict.fromkeys(("input", "gc", "host", "copy"), 0) | {"time": 100 * MS}
            rows.append({"rank": rank, "step": step, "late": late, "compute": late, **times})
        return [found.ranks for found in find_stragglers(pl.DataFrame(rows))]

    assert sum(bool(named(0)) for _ in range(100)) <= 2
    assert sum(named(35) == [[1]] for _ in range(40)) >= 38


@pytest.mark.parametrize(
    ("compute", "host", "steps", "expected"),
    [
        (15, 10, 8, []),
        (15, 10, 40, [[1]]),
        (25, 0, 8, [[1]]),
        (0, 25, 8, [[1]]),
        (60, 40, 8, [[1]]),
    ],
)
def test_a_core_that_is_a_little_slower_for_a_moment_is_no_straggler(
    compute, host, steps, expected
):
    found = weigh(slower_second_rank(compute, host, steps), pl.DataFrame(), pl.DataFrame(), ON_CPUS)
    assert [each.ranks for each in found] == expected


@pytest.mark.parametrize(("extra_cpu_ms", "expected"), [(15, set()), (70, {1})])
def test_a_slower_core_does_not_excuse_twice_the_cpu_time(tmp_path, extra_cpu_ms, expected):
    """On a busy machine, a few traced steps can make uneven work look like a slower core."""
    job = read_job([write_logs(tmp_path, [[0, extra_cpu_ms]] * 20, "compute")]).job
    found = weigh(slower_second_rank(15, 10, 3), job.metered_steps, pl.DataFrame(), ON_CPUS)
    assert {rank for each in found for rank in each.ranks} == expected


def slower_second_rank(compute, host, steps):
    rows = []
    for step, rank in product(range(steps), range(2)):
        times = {"compute": 60 + compute * rank, "host": 40 + host * rank, "input": 0, "gc": 0}
        times |= {"copy": 0, "late": (compute + host) * rank, "time": 100 + compute + host}
        rows.append({"rank": rank, "step": step, **{name: ms * MS for name, ms in times.items()}})
    return pl.DataFrame(rows)
