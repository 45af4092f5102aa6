"""Keeping the tables of many ranks out of memory changes no answer."""

import errno

import pytest
from support.pipelines import Simulated
from support.written import synchronous_job

import stepscope
from stepscope.analysis import batches
from stepscope.analysis.model import discovery, instances
from stepscope.store import loading, passes

EVERY_COLLECTIVE = "SELECT * EXCLUDE instance FROM collectives ORDER BY ALL"


def answers(folder):
    run = stepscope.load(folder)
    tables = (run.table("collectives"), run.table("kernels"), run.sql(EVERY_COLLECTIVE))
    return run.report(), run.whatif(remove="communication"), [table.rows() for table in tables]


def in_small_batches(monkeypatch, rows):
    monkeypatch.setattr(batches, "BATCH_ROWS", rows)
    monkeypatch.setattr(passes, "MOST_HELD", 0)


@pytest.fixture
def straggling(tmp_path):
    delays = [[30 * (rank == 9) for rank in range(12)]] * 6
    return synchronous_job(tmp_path, delays, clocks={rank: 7 * rank for rank in range(12)})


def test_a_straggler_among_ranks_whose_clocks_differ(straggling, monkeypatch):
    expected = answers(straggling)
    in_small_batches(monkeypatch, 10)
    monkeypatch.setattr(instances, "_SAMPLE_ROWS", 40)
    assert answers(straggling) == expected
    sizes = [len(batch) for batch in loading.read_job([straggling]).job.matching.rows]
    assert sum(sizes) == 72
    assert max(sizes) <= 12


def test_a_pipeline_with_a_slow_worker(tmp_path, monkeypatch):
    def forward_ms(step, replica, stage, microbatch):
        return 190 if (replica, stage) == (1, 1) else 100

    Simulated(3, 4, replicas=2, forward_ms=forward_ms).load(tmp_path)
    expected = answers(tmp_path)
    in_small_batches(monkeypatch, 30)
    assert answers(tmp_path) == expected


def test_the_groups_of_collectives_that_name_none(tmp_path, monkeypatch):
    def forward_ms(step, replica, stage, microbatch):
        return 100 + 40 * replica

    Simulated(1, 4, replicas=3, tensor=2, forward_ms=forward_ms, grouped=False).write(tmp_path)
    expected, sizes, scores = answers(tmp_path), [], discovery._scores
    in_small_batches(monkeypatch, 30)
    monkeypatch.setattr(discovery, "_scores", lambda rows: sizes.append(len(rows)) or scores(rows))
    assert answers(tmp_path) == expected
    assert max(sizes) < sum(sizes) / 2
    query = "SELECT process_group, count(*) FROM collectives WHERE rank = 3 GROUP BY 1 ORDER BY 1"
    assert stepscope.load(tmp_path).sql(query).rows() == [("dp1", 3), ("tp2", 24)]


@pytest.mark.parametrize("case", ["torch/dlrm-8-ranks", "xplane/jax-8-gpus"])
def test_real_profiles(traces, case, monkeypatch):
    expected = answers(traces / case)
    in_small_batches(monkeypatch, 6)
    assert answers(traces / case) == expected


def test_a_full_disk_only_costs_memory(straggling, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = answers(straggling)
    in_small_batches(monkeypatch, 10)
    monkeypatch.setattr(batches, "TemporaryFile", full)
    assert answers(straggling) == expected
