"""Messages that are under way while their rank works on, with answers worked out by hand."""

import pytest
from support.pipelines import BACKWARD, SEND_RECV
from support.written import Written

import stepscope


def post(trace, name, at, peer):
    given = {"Input Dims": [[]] * 4, "Concrete Inputs": ["", "", str(peer), "0"]}
    trace.operator(f"c10d::{name}", at, 0.01, args=given)


def on_gloo(trace, name, start, waited_until, peer):
    post(trace, name, start, peer)
    trace.range(f"gloo:{name.rstrip('_')}", start + 0.005, waited_until - start - 0.005)


def test_on_gloo_only_the_wait_at_a_messages_end_is_communication(tmp_path):
    """The first message takes 2 ms. The second arrives while its receiver is busy."""
    first, second = (Written(rank, 2, process=rank + 1).steps(0, 200) for rank in (0, 1))
    first.operator("work", 0, 20).operator("work", 21, 19).operator("work", 41, 149)
    on_gloo(first, "send", 20, 190.1, 1)
    on_gloo(first, "send", 40, 190.2, 1)
    first.operator("work", 195, 5)
    on_gloo(second, "recv_", 0, 22, 0)
    on_gloo(second, "recv_", 23, 124.1, 0)
    second.operator("work", 24, 100).operator("work", 125, 75)
    for rank, trace in enumerate((first, second)):
        trace.save(tmp_path / f"rank{rank}.json")
    run = stepscope.load(tmp_path)
    parts = [rank["breakdown_ms"] for rank in run.report()["ranks"]]
    assert [each["compute"] for each in parts] == pytest.approx([193, 175])
    assert [each["communication"] for each in parts] == pytest.approx([0.2, 22.1], abs=0.05)
    (received,) = run.table("collectives").filter(collective="recv").iter_rows(named=True)
    assert (received["wait_ms"], received["transfer_ms"]) == pytest.approx((20 + 17, 2 + 2))


def test_a_send_that_lasts_while_its_rank_idles_need_not_have_held_it_up(tmp_path):
    """Sends on this rank run beside compute, so the one that happened not to binds nothing."""
    trace = Written(0, 2).steps(0, 200)
    for number, start in enumerate((10, 60)):
        trace.kernel(number + 0.1, start, 20)
        post(trace, "send", number + 0.2, 1)
        trace.kernel(number + 0.3, start + 20, 40, SEND_RECV, stream=20)
    trace.operator(BACKWARD, 3, 1).kernel(3.5, 120, 80)
    (window,) = trace.load(tmp_path)._loaded.job.ranks[0].windows
    assert window.collectives["needed"].to_list() == [130_000_000, 80_000_000]
