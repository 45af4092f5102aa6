"""Traces as other vendors' profilers write them, and as people merge and join them."""

import gzip
import json

import pytest
from support.chunked import in_chunks, read_both_ways
from support.loops import gpu_loop, rows, warning
from support.written import ALL_REDUCE, EPOCH_US, Written, figures, finding, kinds

import stepscope
from stepscope.readers import kineto


def loaded(folder, document, name="trace.json"):
    (folder / name).write_text(json.dumps(document))
    return stepscope.load(folder / name)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return figures(gpu_loop().load(tmp_path_factory.mktemp("clean")).report())


def as_brackets(events, named):
    for event in events:
        end = {key: event[key] for key in ("pid", "tid", *["name"] * named)}
        yield {key: value for key, value in event.items() if key != "dur"} | {"ph": "B"}
        yield {**end, "ph": "E", "ts": event["ts"] + event["dur"]}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("by_time", [True, False])
def test_events_that_begin_and_end_a_span(tmp_path, clean, named, by_time):
    document = gpu_loop().document()
    events = list(as_brackets(document["traceEvents"], named))
    if by_time:
        events.sort(key=lambda event: event["ts"])
    report = loaded(tmp_path, {**document, "traceEvents": events}).report()
    assert (figures(report), report["warnings"]) == (clean, [])


def test_a_streams_wait_may_begin_and_end_too(tmp_path, clean):
    document = gpu_loop().document()
    wait = {"cat": "cuda_sync", "name": "Stream Sync", "pid": 0, "tid": 7, "ts": EPOCH_US, "dur": 1}
    events = [*document["traceEvents"], *as_brackets([wait | {"args": {"stream": 7}}], True)]
    report = loaded(tmp_path, {**document, "traceEvents": events}).report()
    assert (figures(report), report["warnings"]) == (clean, [])


def test_a_span_with_one_end_is_counted(tmp_path, clean):
    document = gpu_loop().document()
    events = [*as_brackets(document["traceEvents"][:5], True), *document["traceEvents"][5:]]
    events.insert(
        3, {"ph": "B", "cat": "cpu_op", "name": "x", "pid": 4242, "tid": 1, "ts": EPOCH_US}
    )
    report = loaded(tmp_path, {**document, "traceEvents": events}).report()
    assert (figures(report), kinds(report["warnings"])) == (clean, ["unpaired_events"])


def two_ranks():
    return [gpu_loop(rank=r, world_size=2, slow=0.24 * r, process=900 - r) for r in (0, 1)]


def merged(new_pid, first_id=0, by_time=False):
    ranks = two_ranks()
    events = []
    for rank, trace in enumerate(ranks):
        for event in trace.events:
            events.append({**event, "pid": new_pid(rank, event["pid"])})
            if "correlation" in event["args"]:
                event["args"]["correlation"] += first_id * rank
    events.sort(key=lambda event: event["ts"] * by_time)
    return {**ranks[0].document(), "traceEvents": events}


MERGES = {
    "labels": lambda: merged(lambda rank, pid: f"[TP0{rank}-DP00] {pid}", by_time=True),
    "one after the other": lambda: merged(lambda rank, pid: pid + 1000 * rank),
    "own ids": lambda: merged(lambda rank, pid: pid and 900 + rank, 5000, by_time=True),
}


@pytest.mark.parametrize("merge", MERGES)
def test_ranks_that_were_merged_into_one_file(tmp_path, merge):
    run = loaded(tmp_path, MERGES[merge]())
    report = run.report()
    assert finding(report, "straggler")["ranks"] == [1]
    assert [rank["device"] for rank in report["ranks"]] == ["NVIDIA H200"] * 2
    assert kinds(report["warnings"]) == ["merged_ranks"]
    matmuls = run.table("operators").filter(name="aten::mm")
    assert matmuls.select("count", "device_ms").row(0) == pytest.approx((80, 40 * (1.5 + 1.74)))


@pytest.mark.parametrize("new_pid", [lambda rank, pid: pid, lambda rank, pid: pid and 900])
def test_a_merge_that_cannot_be_undone_is_refused(tmp_path, new_pid):
    with pytest.raises(stepscope.InputError, match=r"merged.*the ranks' own traces"):
        loaded(tmp_path, merged(new_pid, by_time=True))


@pytest.mark.parametrize(
    "join",
    [b"".join, b"\n".join, lambda texts: b"".join(map(gzip.compress, texts))],
    ids=["cat", "lines", "cat of gzips"],
)
def test_traces_that_were_concatenated(tmp_path, join):
    path = tmp_path / "both.json"
    path.write_bytes(join([json.dumps(trace.document()).encode() for trace in two_ranks()]))
    report = stepscope.load(path).report()
    assert finding(report, "straggler")["ranks"] == [1]
    assert kinds(report["warnings"]) == ["concatenated"]
    assert read_both_ways(path, 2000) > 100
    with in_chunks(2000):
        found = kineto.read(path)
    assert [(each.identity.rank, len(each.device)) for each in found] == [(0, 45), (1, 45)]


@pytest.mark.parametrize(
    ("name", "args", "operator"),
    [
        ("oneccl_reduce_base<float, 2>", {}, "launch"),
        ("vendor_ring", {"Collective name": "allreduce"}, "launch"),
        ("vendor_ring", {}, "c10d::allreduce_"),
    ],
)
def test_a_collective_is_known_by_name_metadata_or_operator(tmp_path, name, args, operator):
    trace = gpu_loop(launch="urEnqueueKernelLaunch", sync="zeEventHostSynchronize")
    for event in trace.events:
        event["cat"] = event["cat"].replace("cuda_runtime", "xpu_runtime")
        if event["name"] == ALL_REDUCE:
            event.update(name=name, args=event["args"] | args)
        event["name"] = event["name"].replace("c10d::allreduce_", operator)
    run = trace.load(tmp_path)
    report = run.report()
    assert (report["breakdown_ms"]["communication"], report["warnings"]) == (2, [])
    assert run.whatif(remove="communication")["predicted_ms"] == pytest.approx(18, abs=0.05)
    if "oneccl" not in name:
        assert run.table("collectives")["collective"].to_list() == ["all_reduce"]


def test_an_ascend_trace(tmp_path):
    trace = Written().steps(0, 10, 20)

    def on_npu(name, at, length, launch=None, process=9, **args):
        trace.add("", name, at, length, 7, process, args)
        for ph, pid, tid, ms in (("s", 4242, 1, launch), ("f", process, 7, at)) if launch else ():
            place = {"pid": pid, "tid": tid, "ts": EPOCH_US + 1000 * ms}
            trace.events.append({"ph": ph, "cat": "async_npu", "id": at, **place})

    for at in (0, 10):
        trace.operator("aten::mm", at + 1, 0.5).operator("c10d::allreduce_", at + 2, 0.5)
        on_npu("aclnnMatmul", at + 1, 5, at + 1, **{"Task Type": "AI_CORE"})
        on_npu("EVENT_WAIT", at, 10, **{"Task Type": "EVENT_WAIT"})
        on_npu(f"hcom_allReduce__503_{at}_1", at + 6, 2, at + 2, process=10)
        on_npu("Computing", at + 1, 5, process=11)
    events = [{**event, "ts": f"{event['ts']}.000"} for event in trace.events]
    run = loaded(tmp_path, events, "trace_view.json")
    report = run.report()

    parts = {"compute": 5, "communication": 2, "copy": 0, "input": 0, "host": 3, "other": 0}
    assert (report["breakdown_ms"], report["ranks"][0]["device"]) == (parts, "Ascend NPU")
    assert run.table("operators").filter(name="aten::mm")["device_ms"].item() == 10
    assert [(each["kind"], each["count"]) for each in report["warnings"]] == [("unread_events", 2)]


def test_events_of_an_unknown_category_are_counted(tmp_path):
    trace = gpu_loop()
    for event in rows(trace, "kernel", "cuda_runtime"):
        event["cat"] = "dpu_task"
    assert "95 events" in warning(trace.load(tmp_path).report(), "unread_events")


def test_the_json_of_jax_points_to_its_xplane(tmp_path):
    trace = Written().add("", "train", 0, 20, args={"step_num": "0"})
    (tmp_path / "host.trace.json").write_text(json.dumps({"traceEvents": trace.events}))
    with pytest.raises(stepscope.InputError, match=r"JAX.*\.xplane\.pb"):
        stepscope.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("kernel.ncu-rep", b"NVR\0", r"Nsight Compute.*record with Nsight Systems"),
        ("run.PROF", b"\xfb\xa9\x03", r"cProfile.*torch\.profiler"),
        (
            "et.json",
            b'{"schema": "1.1.1-chakra", "nodes": []}',
            r"execution trace.*profiler's trace",
        ),
    ],
)
def test_another_tools_file_is_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(stepscope.InputError, match=message):
        stepscope.load(tmp_path / name)
