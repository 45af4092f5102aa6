import json

import pytest
from support.pipelines import Simulated
from support.written import Written, finding, kinds, synchronous_job, write_meter_log

import stepscope
from stepscope.common.axes import axis_named


def sizes(data, tensor, pipeline):
    return {"data": data, "tensor": tensor, "pipeline": pipeline}


@pytest.mark.parametrize(
    ("description", "axis"),
    [
        ("mesh_dp_shard_cp", "data"),
        ("DATA_PARALLEL_GROUP_WITH_CP", "data"),
        ("mesh_tp", "tensor"),
        ("mesh_model", "tensor"),
        ("TENSOR_MODEL_PARALLEL_GROUP", "tensor"),
        ("PIPELINE_MODEL_PARALLEL_GROUP", "pipeline"),
        ("CONTEXT_PARALLEL_GROUP", "context"),
        ("EXPERT_MODEL_PARALLEL_GROUP", "expert"),
        ("MODEL_PARALLEL_GROUP", None),
        ("TENSOR_AND_DATA_PARALLEL_GROUP", None),
        ("EXPERT_TENSOR_PARALLEL_GROUP", None),
        ("mesh_dim_0", None),
    ],
)
def test_the_names_of_torchs_and_megatrons_groups_are_known(description, axis):
    assert axis_named(description) == axis


@pytest.mark.parametrize(
    ("named", "peers"), [(True, "arguments"), (False, "ranges"), (False, None)]
)
def test_three_axes_are_found_with_or_without_names_and_peers(tmp_path, named, peers):
    run = Simulated(2, 4, replicas=2, tensor=2, named=named, peers=peers, steps=2).load(tmp_path)
    assert run.steps()["layout"] == sizes(2, 2, 2)
    table = run.table("collectives")
    assert dict(table.select("axis", "count").group_by("axis").sum().rows()) == {
        "tensor": 8 * 2 * 8,
        "data": 8 * 2,
        "pipeline": 8 * 2 * 5,
    }
    assert table["unmatched"].sum() == 0


def test_communication_gets_the_advice_of_its_axis(tmp_path):
    report = Simulated(1, 1, replicas=2, tensor=2, tensor_ms=40).load(tmp_path).report()
    found = finding(report, "communication")
    assert "all_reduce on the tensor axis (80.0 ms)" in found["evidence"]
    assert "tensor-parallel group within a node" in found["fix"]


def test_one_stage_alone_tells_the_layout_and_blames_no_transfer(tmp_path):
    run = Simulated(4, 4, replicas=2, untraced=range(1, 8)).load(tmp_path)
    report = run.report()
    assert report["layout"] == sizes(2, 1, 4)
    assert report["pipeline"]["stages"] == 4
    assert report["pipeline"]["bubble_fraction"] is None
    assert "communication" not in kinds(report["findings"])
    assert "unmatched_messages" in kinds(report["warnings"])
    assert run.whatif(remove="communication")["gain_ms"] < 2
    with pytest.raises(stepscope.UsageError, match="all stages"):
        run.whatif(microbatches=8)


def test_a_layout_that_cannot_be_known_is_null_until_it_is_stated(tmp_path):
    folder = Simulated(4, 4, named=False, untraced=(2, 3)).write(tmp_path)
    report = stepscope.load(folder).report()
    assert report["layout"] is None
    assert "layout_unknown" in kinds(report["warnings"])
    stated = stepscope.load(folder, layout="pipeline=4").report()
    assert stated["layout"] == sizes(1, 1, 4)
    assert "layout_unknown" not in kinds(stated["warnings"])


def test_a_ring_of_messages_is_no_pipeline(tmp_path):
    for rank in range(3):
        trace = Written(rank, 3, process=rank + 1).steps(0, 100, 200)
        for at in (0, 100):
            for name, peer, start in (("send", rank + 1, 1), ("recv_", rank - 1, 2)):
                given = {"Input Dims": [[]] * 4, "Concrete Inputs": ["", "", str(peer % 3), "0"]}
                trace.operator(f"c10d::{name}", at + start, 0.5, args=given)
            trace.kernel(at + 3, at + 10 * rank + 3, 30 - 10 * rank, "ncclDevKernel_SendRecv()")
            trace.kernel(at + 4, at + 33, 60)
        trace.save(tmp_path / f"rank{rank}.json")
    run = stepscope.load(tmp_path)
    assert run.report()["pipeline"] is None
    assert run.table("collectives").select("wait_ms", "transfer_ms").row(0) == (60, 60)


@pytest.mark.parametrize("text", ["tensor=3", "data=2,tensor=4", "tensor", "tp=2,tensor=2", "x=2"])
def test_a_layout_that_does_not_fit_is_refused(tmp_path, text):
    folder = synchronous_job(tmp_path, [[0] * 4] * 2)
    with pytest.raises(stepscope.UsageError, match="--layout"):
        stepscope.load(folder, layout=text).steps()


def log_job(folder, tokens, groups=None, unexplained=False):
    """Steps of 100 ms. `tokens` has an entry a rank, and `groups` gives a rank's."""
    for rank, count in enumerate(tokens):
        steps = {"first": 0, "start_ns": [0, 10**8, 2 * 10**8], "time_ns": [10**8] * 3}
        steps |= {} if count is None else {"amounts": {"tokens": [count] * 3}}
        write_meter_log(folder, steps, rank, len(tokens))
        if groups:
            details = {"ranks": groups(rank), "unexplained": unexplained}
            event = {"kind": "event", "attempt": f"a{rank}", "name": "groups", "start_ns": 1}
            with (folder / f"meter_rank_{rank}.jsonl").open("a") as file:
                print(json.dumps(event | {"details": details}), file=file)
    return folder


@pytest.mark.parametrize("middle", [64, None, 0])
def test_a_batch_counts_once_whichever_stages_see_it(tmp_path, middle):
    tokens = [64, 64, middle, middle, 64, 64]
    folder = log_job(tmp_path, tokens, lambda rank: {"pipeline": list(range(rank % 2, 6, 2))})
    report = stepscope.load(folder).report()
    assert report["layout"] == sizes(2, 1, 3)
    assert report["meter"]["tokens_per_s"] == pytest.approx(2 * 640)


def test_context_parallel_ranks_share_their_batch(tmp_path):
    folder = log_job(tmp_path, [64] * 4, lambda rank: {"context": [rank & 2, rank | 1]})
    report = stepscope.load(folder).report()
    assert report["layout"] == sizes(2, 1, 1) | {"context": 2}
    assert report["meter"]["tokens_per_s"] == pytest.approx(2 * 640)


def test_unexplained_groups_are_told_of_and_a_stated_layout_mends_the_rate(tmp_path):
    folder = log_job(tmp_path, [64] * 4, lambda rank: {}, unexplained=True)
    assert "layout_unknown" in kinds(stepscope.load(folder).report()["warnings"])
    report = stepscope.load(folder, layout="tensor=2").report()
    assert report["layout"] == sizes(2, 2, 1)
    assert report["meter"]["tokens_per_s"] == pytest.approx(2 * 640)
