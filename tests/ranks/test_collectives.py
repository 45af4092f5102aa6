import pytest
from support.written import ALL_REDUCE, Written, finding, kinds, synchronous_job

import stepscope

METADATA = {
    "Collective name": "allreduce",
    "In msg nelems": 25_000_000,
    "Out msg nelems": 25_000_000,
    "dtype": "Float",
    "Group size": 4,
    "Process Group Name": "0",
    "Process Group Ranks": "[0, 1, 2, 3]",
}
STEADY = [[0, 0, 30, 0]] * 4


def test_a_collective_splits_into_waiting_and_transfer(tmp_path):
    run = stepscope.load(synchronous_job(tmp_path, STEADY, metadata=METADATA))
    (row,) = run.table("collectives").to_dicts()
    assert (row["collective"], row["count"], row["bytes"]) == ("all_reduce", 16, 100_000_000)
    assert (row["wait_ms"], row["transfer_ms"], row["exposed_ms"]) == (360, 160, 520)
    assert (row["algorithm_gb_per_s"], row["bus_gb_per_s"]) == (10, 15)


@pytest.mark.parametrize("cause", ["input", "compute", "gc", "host"])
@pytest.mark.parametrize("clocks", [{}, {1: 50}, {2: -50}])
def test_the_straggler_and_its_cause_are_named_whatever_the_clocks(tmp_path, cause, clocks):
    report = stepscope.load(synchronous_job(tmp_path, STEADY, cause, clocks)).report()
    found = finding(report, "straggler")
    assert (found["ranks"], found["details"]["cause"]) == ([2], cause)
    assert (found["saving_ms"], found["details"]["pattern"]) == (pytest.approx(30, abs=2), "steady")
    assert [r["clock_offset_ms"] for r in report["ranks"]] == [-clocks.get(r, 0) for r in range(4)]
    assert finding(report, "communication")["details"]["lost_ms"] == 10  # without the waiting


def test_lateness_that_moves_around_blames_no_one_rank(tmp_path):
    delays = [[30 * (rank == step % 4) for rank in range(4)] for step in range(8)]
    found = finding(stepscope.load(synchronous_job(tmp_path, delays, "gc")).report(), "straggler")
    assert (found["details"]["pattern"], found["details"]["cause"]) == ("moving", "gc")
    assert (found["ranks"], found["saving_ms"]) == ([0, 1, 2, 3], pytest.approx(30))


def test_jitter_and_slowness_that_all_share_are_no_straggler(tmp_path):
    delays = [[30, 31, 30], [32, 30, 30], [30, 30, 31], [30, 32, 31]]
    report = stepscope.load(synchronous_job(tmp_path, delays)).report()
    assert kinds(report["findings"])[0] == "input"
    assert "straggler" not in kinds(report["findings"])


def test_a_missing_rank_does_not_hide_the_straggler(tmp_path):
    (synchronous_job(tmp_path, STEADY) / "rank0.json").unlink()
    report = stepscope.load(tmp_path).report()
    assert finding(report, "straggler")["ranks"] == [2]
    assert "no trace here" in finding(report, "communication")["evidence"]


def test_captures_that_start_at_different_collectives_are_matched_by_their_rhythm(tmp_path):
    ends = [20, 47, 70, 104, 125, 161, 190, 214, 250]
    for rank, (skipped, length) in enumerate([(0, 9), (3, 2)]):
        trace = Written(rank, 2, clock_ms=rank * 55)
        for end in ends[skipped:]:
            trace.kernel(end - length, end - length, length, ALL_REDUCE)
        trace.save(tmp_path / f"{rank}.json")
    (row,) = stepscope.load(tmp_path).table("collectives").to_dicts()
    assert (row["wait_ms"], row["transfer_ms"], row["unmatched"]) == (6 * 7, 12 * 2, 3)


def test_groups_are_matched_apart(tmp_path):
    for rank, (start, end) in enumerate([(0, 10), (8, 10), (50, 70), (65, 70)]):
        members = [0, 1] if rank < 2 else [2, 3]
        args = {**METADATA, "Process Group Name": "tp", "Process Group Ranks": str(members)}
        trace = Written(rank, 4).steps(0, 100)
        trace.kernel(0, start, end - start, ALL_REDUCE, args=args).save(tmp_path / f"{rank}.json")
    assert stepscope.load(tmp_path).table("collectives")["wait_ms"].sum() == 8 + 15


def test_a_lone_ranks_wait_is_unknown_rather_than_zero(tmp_path):
    run = stepscope.load(synchronous_job(tmp_path, STEADY) / "rank0.json")
    assert run.table("collectives").select("wait_ms", "transfer_ms").rows() == [(None, None)]
