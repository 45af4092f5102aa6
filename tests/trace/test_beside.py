import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.loops import gpu_loop

import stepscope
from stepscope.trace import beside


def test_a_second_core_changes_no_result(tmp_path, monkeypatch):
    def answers():
        run = stepscope.load(path)
        return run.report(), run.events(0).rows(), run.sql("FROM device ORDER BY id").rows()

    path = gpu_loop(8).save(tmp_path / "trace.json")
    alone = answers()
    monkeypatch.setattr(beside, "_ROWS", range(10**6))
    assert answers() == alone


def test_the_other_threads_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        beside.side_by_side(200_000, int, lambda: 1 / 0)


def test_a_profile_of_several_devices_reads_the_same_in_pairs(traces, monkeypatch):
    def answers():
        run = stepscope.load(traces / "xplane/tpu-4-chips")
        return run.report(), [run.events(rank).rows() for rank in range(4)]

    alone = answers()
    monkeypatch.setattr(beside, "_ROWS", range(10**7))
    assert answers() == alone


def test_a_shared_property_is_worked_out_once_and_instances_do_not_wait_for_each_other():
    class Counter:
        calls = 0

        @beside.shared_property
        def value(self):
            self.calls += 1
            return both_inside.wait(timeout=60)

    both_inside, first, second = threading.Barrier(2), Counter(), Counter()
    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda each: each.value, [first, first, second, second]))
    assert sorted(values) == [0, 0, 1, 1]
    assert (first.calls, second.calls) == (1, 1)
