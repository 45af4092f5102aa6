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
