import collections
import gzip
import pickle

import pytest
from support.snapshots import MB, block, forward, frames, save, segment, training

import stepscope
from stepscope.common.errors import InputError
from stepscope.readers import snapshot


def memory_of(*paths):
    return stepscope.load(*paths).report()["memory"]


@pytest.mark.parametrize(
    ("case", "peak", "reserved", "stranded"),
    [
        ("training-step", 9_103_544_320, 9_265_217_536, 260_914_688),
        ("mostly-cached", 13_923_997_700, 14_180_941_824, 1_029_776_896),
        ("old-format", None, 11_844_714_496, 4_554_752),
    ],
)
def test_real_snapshots(traces, case, peak, reserved, stranded):
    run = stepscope.load(traces / "snapshots" / case)
    report = run.report()
    memory, state = report["memory"], report["memory"]["allocator"]

    assert (None if memory["peak_is_lower_bound"] else memory["peak_allocated_bytes"]) == peak
    assert (state["reserved_bytes"], state["stranded_bytes"]) == (reserved, stranded)
    assert sum(state.values()) == 2 * reserved
    assert run.table("memory")["bytes"].sum() == memory["peak_allocated_bytes"]
    assert not report["warnings"] and not report["findings"]
    if peak:
        assert memory["line"] == "nn_utils.py:13 (log_softmax)"
        assert "that model.py:253 calls" in memory["conclusion"]


def test_keys_that_the_script_added_in_front_change_nothing(tmp_path):
    plain = memory_of(training().save(tmp_path / "snapshot.pickle"))
    noted = {"step": 40, "note": "before the loss", **training().content()}
    assert memory_of(save(tmp_path / "snapshot.pickle", noted)) == plain


def test_a_file_from_2023_and_the_segments_alone(tmp_path):
    uses = [{"real_size": 900, "frames": forward(7)}, {"real_size": 5, "frames": forward(8)}]
    blocks = [{"size": 1024, "state": "active_allocated", "history": uses}]
    segments = [segment(4096, *blocks, {"size": 512, "state": "inactive", "history": uses})]
    events = [
        {"action": action, "addr": 1, "size": 100, "frames": forward(9)}
        for action in ("alloc", "free")
    ]

    whole = memory_of(save(tmp_path / "a", {"segments": segments, "device_traces": [events]}))
    alone = memory_of(save(tmp_path / "b", segments))

    assert (whole["peak_allocated_bytes"], whole["time_ms"]) == (1000, None)
    assert (alone["peak_allocated_bytes"], alone["peak_is_lower_bound"]) == (900, True)
    assert alone["owners"][0]["line"] == "model.py:7 (forward)"
    assert alone["allocator"]["stranded_bytes"] == 512


@pytest.mark.parametrize("skipped", [None, "free_requested", "free_completed"])
def test_packed_files_and_skipped_actions_give_the_same(tmp_path, skipped):
    written = training()
    written.events = [event for event in written.events if event["action"] != skipped]
    (tmp_path / "file.gz").write_bytes(gzip.compress(pickle.dumps(written.content(), 2)))

    assert memory_of(tmp_path)["peak_allocated_bytes"] == 370 * MB


def test_a_block_is_in_use_until_its_release_completes(tmp_path):
    written = training(steps=0)
    first = written.allocate(10 * MB, forward(1))
    written.add("free_requested", addr=first, size=10 * MB)
    written.free(written.allocate(7 * MB, forward(2)))
    written.segments[first]["blocks"][0]["state"] = "active_pending_free"

    assert memory_of(written.save(tmp_path / "file"))["peak_allocated_bytes"] == 67 * MB


def test_each_device_is_read_and_the_rank_comes_from_the_name(tmp_path):
    segments = [segment(0, block(5)), segment(64, block(9), device=3)]
    path = save(tmp_path / "rank12_memory_snapshot.pickle", {"segments": segments})

    assert [(s.rank, s.device_index) for s in snapshot.read(path)] == [(12, 0), (12, 3)]
    assert memory_of(path)["device_index"] == 3


def test_cpp_frames_name_the_operator(tmp_path):
    native = [("??", 0, f"at::_ops::{name}::call(at::Tensor const&)") for name in ("mm", "matmul")]
    stack = frames(*native, ("D:\\work\\model.py", 3, "forward"))

    memory = memory_of(save(tmp_path / "file", [segment(0, block(8, stack))]))

    assert [memory["owners"][0][key] for key in ("operator", "line")] == [
        "aten::matmul",
        "model.py:3 (forward)",
    ]


def test_checkpoints_beside_a_snapshot_are_passed_over_unloaded(tmp_path, monkeypatch):
    path = training().save(tmp_path / "snapshot.pickle")
    save(tmp_path / "model.pickle", collections.OrderedDict(segments=[1.0] * 1000))
    save(tmp_path / "plain.pickle", {"device": "cuda", "weights": [1.0] * 1000})
    save(tmp_path / "audio.pickle", {"segments": [{"start": 0.5, "text": "a"}]})
    loaded = []
    monkeypatch.setattr(
        "stepscope.store.inputs.capped", lambda read, file: loaded.append(file) or read()
    )

    report = stepscope.load(tmp_path).report()

    assert loaded == [path]
    assert [(each["kind"], each["count"]) for each in report["warnings"]] == [("skipped_files", 3)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda c: c.update(extra=range(3)), "names 'builtins.range'"),
        (lambda c: c["device_traces"][0][5].update(size="big"), r"device_traces\[0\]\[5\].size"),
        (lambda c: c["device_traces"][0][5].update(size=1 << 70), r"\[5\].size"),
        (lambda c: c["device_traces"][0][5].update(frames=[3]), "a frame needs"),
        (lambda c: c["segments"][0].pop("blocks"), "missing required field `blocks`"),
        (lambda c: c.update(segments=[], device_traces=[[]]), "the snapshot is empty"),
    ],
)
def test_a_bad_snapshot_is_named_with_the_cause(tmp_path, change, cause):
    content = training().content()
    change(content)

    with pytest.raises(InputError, match=f"bad.pickle: .*{cause}"):
        stepscope.load(save(tmp_path / "bad.pickle", content))


def test_a_history_that_stopped_early_gives_a_warning(tmp_path):
    written = training()
    del written.segments[written.allocate(MB, forward(1))]

    [warning] = stepscope.load(written.save(tmp_path / "file")).report()["warnings"]

    assert (warning["kind"], warning["count"]) == ("memory_history_incomplete", 1)
