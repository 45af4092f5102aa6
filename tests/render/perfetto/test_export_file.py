import gzip
import json
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.gpu_traces import GpuTrace
from support.written import Written, synchronous_job, training

import stepscope
from stepscope.analysis.documents import export as exporting
from stepscope.api import Run
from stepscope.common.errors import InputError, UsageError
from stepscope.render.perfetto.layout import chrome_trace, find_lanes
from stepscope.store.loading import read_job
from stepscope.store.output import write_output

FORMAT_1 = Path(__file__).with_name("format_1.json")


def load(path, marker=None):
    return read_job([path], marker, tables=())


def export(loaded, path, steps=None, ranks=None, marker=None):
    plan = exporting.plan_export(loaded, steps, ranks, marker)
    write_output(path, chrome_trace(plan.exhibits), loaded.inputs, is_export=True)
    return plan


def steps_of(run, window=None):
    """Each rank's marker and steps, with their times and breakdowns to the nanosecond."""
    found = {}
    for rank in run.job.ranks:
        rows = rank.steps.drop("opens", "closes", "start", "end").to_dicts()
        if rows := [row for row in rows if window is None or row["step"] in window]:
            found[rank.number] = (rank.marker, rows)
    return found


def totals_of(run):
    captures = (capture for rank in run.job.ranks for capture in rank.windows)
    return [(c.identity.device, c.device_events, c.totals) for c in captures]


def valid_events(path):
    """The file's events, after checking what Perfetto needs of slices and arrows."""
    events = json.loads(path.read_text(), parse_float=Decimal)["traceEvents"]
    named = {(e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    assert len({tid for _, tid in named}) == len(named)
    tracks, arrows = defaultdict(list), defaultdict(dict)
    for event in events:
        if event["ph"] == "X":
            assert min(event["ts"], event["dur"]) >= 0
            tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        elif event["ph"] in "sf":
            assert arrows[event["id"]].setdefault(event["ph"], event) is event
    assert set(tracks) <= named
    for slices in tracks.values():
        assert_nested(sorted(slices, key=lambda times: times[0]))
    starts = {(*track, start) for track, slices in tracks.items() for start, _ in slices}
    for ends in arrows.values():
        assert ends["s"]["ts"] <= ends["f"]["ts"]
        assert {(end["pid"], end["tid"], end["ts"]) for end in ends.values()} <= starts
    return events


def assert_nested(slices):
    open_ends = []
    for start, end in slices:
        open_ends = [each for each in open_ends if each > start]
        assert all(end <= each for each in open_ends)
        open_ends.append(end)


def check_round_trip(source, folder, marker=None, whole=True):
    run, out = load(source, marker), folder / "out.json"
    if whole:
        assert export(run, out, marker=marker).steps is None
        valid_events(out)
        back = load(out)
        assert (steps_of(back), totals_of(back)) == (steps_of(run), totals_of(run))
    numbers = run.job.ranks[-1].steps["step"]
    window = range(numbers[len(numbers) // 2], numbers[len(numbers) // 2] + 1)
    export(run, out, window, marker=marker)
    assert steps_of(load(out, marker)) == steps_of(run, window) != {}


@pytest.mark.parametrize(
    "case",
    [
        "torch/cpu-only",
        "torch/kernels-missing",
        "torch/rocm-stub-step",
        "nsight/cuda-graphs",
        "xplane/tpu-training",
    ],
)
def test_real_profiles_read_back_the_same(traces, tmp_path, case):
    check_round_trip(traces / case, tmp_path)


def test_optimizer_markers_survive_a_cut_to_one_step(traces, tmp_path):
    check_round_trip(traces / "torch/optimizer-markers-only", tmp_path, whole=False)


@pytest.mark.parametrize("case", ["torch/sync-events", "xplane/tpu-training"])
def test_events_and_dependencies_read_back_the_same(traces, tmp_path, case):
    run = load(traces / case)
    export(run, tmp_path / "out.json")
    old, new = (
        each.fetch([(each.job.ranks[0].windows[0], None)])[0]
        for each in (run, load(tmp_path / "out.json"))
    )
    times = ("start", "end")
    assert new.device.drop(times).equals(old.device.drop(times))
    assert new.host.drop(times).equals(old.host.drop(times))
    assert new.marks.drop(times).equals(old.marks.drop(times))
    assert sorted(new.waits.rows(), key=str) == sorted(old.waits.rows(), key=str)
    assert len(old.waits) + len(old.marks) > 0


def test_a_given_marker_with_gaps_and_a_device_that_is_behind(tmp_path):
    trace = Written()
    for number in range(5):
        at = 50 * number
        trace.range(f"round {number}", at, 30).kernel(at + 5, 10 + 70 * number, 65)
    check_round_trip(trace.save(tmp_path / "in.json"), tmp_path, marker="^round")
    assert [row["time"] for row in steps_of(load(tmp_path / "out.json"))[0][1]] == [70_000_000]


def test_an_idle_stretch_keeps_its_cause_beyond_the_cut(tmp_path):
    """The work that ends it has no launch, so the host is not to blame."""
    trace = Written().steps(0, 100, 200, 300).kernel(1, 1, 9).kernel(101, 101, 9)
    check_round_trip(trace.work("late", 250, 9).save(tmp_path / "in.json"), tmp_path)
    assert steps_of(load(tmp_path / "out.json"))[0][1][0]["other"] == 90_000_000


def test_overlapping_slices_get_lanes_and_read_back_on_their_stream(tmp_path):
    trace = Written().steps(0, 100).range("a", 1, 10).range("b", 5, 10)
    trace.kernel(1, 10, 30, "first").kernel(2, 20, 30, "crossing").kernel(3, 22, 2, "inside")
    out = tmp_path / "out.json"
    export(load(trace.save(tmp_path / "in.json")), out)
    events = valid_events(out)
    assert len({event["tid"] for event in events if event.get("cat") == "kernel"}) == 3
    assert sum(event["ph"] == "f" for event in events) == 3
    back = stepscope.load(out).events(0)
    assert back.filter(side="device")["stream"].to_list() == [7, 7, 7]
    assert set(back.filter(side="host")["thread"]) == {1}


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 10))), st.booleans())
def test_no_lane_has_slices_that_cross(spans, may_nest):
    spans = sorted(((start, start + n) for start, n in spans), key=lambda s: (s[0], -s[1]))
    starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
    lanes = find_lanes(starts, ends, may_nest)
    for lane in set(lanes):
        own = lanes == lane
        assert_nested(zip(starts[own], ends[own], strict=True))
        assert may_nest or (starts[own][1:] >= ends[own][:-1]).all()


def test_backward_work_is_labelled_by_its_forward_region(tmp_path):
    name, trace = 'att"n\\</script>', Written().steps(0, 100)
    trace.range(name, 0, 10).operator("aten::mm", 1, 5, args={"Sequence number": 3})
    node = {"Sequence number": 3, "Fwd thread id": 1}
    trace.operator("autograd::engine::evaluate_function: MmBackward0", 50, 5, 2, node)
    trace.kernel(2, 3, 5, "forward").kernel(51, 52, 9, "backward", thread=2)
    export(load(trace.save(tmp_path / "in.json")), tmp_path / "out.json")
    events = valid_events(tmp_path / "out.json")
    [args] = [event["args"] for event in events if event["name"] == "backward"]
    assert (args["region"], args["phase"]) == (name, "backward")
    regions = [(e["name"], e["dur"]) for e in events if e.get("cat") == "region"]
    assert regions == [(f"{name} (backward)", 5000), (name, 5000), (f"{name} (backward)", 9000)]


def test_memory_events_read_back(tmp_path):
    trace = GpuTrace()
    with trace.step(), trace.operator("aten::empty"):
        trace.memory(1, 4096)
        trace.kernel("fill", 5)
        trace.memory(1, -4096)
    run = trace.save(tmp_path)
    export(load(run), tmp_path / "out.json")
    counted = [e["args"] for e in valid_events(tmp_path / "out.json") if e["ph"] == "C"]
    assert [totals["allocated"] for totals in counted] == [4096, 0]
    before, after = (stepscope.load(path).table("memory") for path in (run, tmp_path / "out.json"))
    assert len(before) > 0
    assert after.equals(before)


def test_a_second_capture_and_a_profiled_function_stay_apart(tmp_path):
    training(2, rank=0).save(tmp_path / "in" / "a.json")
    training(2, first=10, rank=0, clock_ms=1000).save(tmp_path / "in" / "b.json")
    call = Written(0, clock_ms=2000).range("stepscope.call:evaluate#1", 0, 7)
    call.operator("aten::mm", 1, 5).save(tmp_path / "in" / "c.json")
    run = load(tmp_path / "in")
    export(run, tmp_path / "out.json")
    back = load(tmp_path / "out.json")
    assert steps_of(back) == steps_of(run)
    assert Run(back).steps()["functions"] == Run(run).steps()["functions"] != []
    assert "several_runs" not in [notice.kind for notice in back.job.notices]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return load(synchronous_job(folder, [[0, 0, 20]] * 6, clocks={1: 50}))


def test_chosen_ranks_and_steps_are_on_one_clock(job, tmp_path):
    export(job, tmp_path / "out.json", range(2, 4), [0, 1])
    ends = defaultdict(set)
    for event in valid_events(tmp_path / "out.json"):
        if event["name"].startswith("nccl"):
            ends[event["pid"]].add(event["ts"] + event["dur"])
    first, second = ends.values()
    assert first == second
    back = steps_of(load(tmp_path / "out.json"))
    assert back == {rank: steps_of(job, range(2, 4))[rank] for rank in (0, 1)}


def test_a_large_input_is_thinned_but_never_what_was_named(job, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "_SMALL_EVENTS", 15)
    monkeypatch.setattr(exporting, "_CHOSEN_EVENTS", 15)
    done = export(job, tmp_path / "out.json")
    assert (len(done.ranks), done.steps) == (2, range(3, 4))
    assert "steps 3:4" in done.notices[0].message
    named = export(job, tmp_path / "out.json", range(6), [0, 1, 2])
    assert (named.ranks, named.steps, named.notices) == ([0, 1, 2], range(6), [])


def test_a_choice_that_holds_nothing_says_what_there_is(job, tmp_path):
    with pytest.raises(UsageError, match="holds no step: the timed steps are 0-5"):
        export(job, tmp_path / "out.json", range(6, 10**30))
    with pytest.raises(UsageError, match="no trace of rank 7; the traced ranks are: 0-2"):
        export(job, tmp_path / "out.json", ranks=[7])
    assert not list(tmp_path.iterdir())


def test_the_command_packs_by_extension_and_spares_its_input(cli, tmp_path):
    source, out = training(first=10).save(tmp_path / "in.json"), tmp_path / "out.json.gz"
    assert "steps 11:13 of rank 0" in cli("export", source, "-o", out, "--steps", "11:13").stderr
    assert json.loads(gzip.decompress(out.read_bytes()))["stepscopeExport"] == 1
    assert [row["step"] for row in steps_of(load(out))[0][1]] == [11, 12]
    recorded = source.read_bytes()
    with pytest.raises(UsageError, match="never overwritten"):
        export(load(source), source)
    assert source.read_bytes() == recorded


def test_a_stored_export_of_format_1_still_reads():
    [rank] = stepscope.load(FORMAT_1).report()["ranks"]
    assert (rank["rank"], rank["step_marker"], rank["device"]) == (3, "round N", "NVIDIA H200")
    assert [(step["step"], step["time_ms"]) for step in rank["steps"]] == [(1, 100)]
    parts = {name: ms for name, ms in rank["breakdown_ms"].items() if ms}
    assert parts == {"compute": 40, "communication": 10, "input": 30, "host": 20}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"stepscopeExport":1', '"stepscopeExport":2', "format 2; upgrade stepscope"),
        ('"rank":3', '"rank":"three"', "damaged stepscope export"),
        ('"kind":"communication"', '"kind":5', "damaged stepscope export"),
        ("\n]}", "", "cut short"),
    ],
)
def test_a_damaged_export_is_an_error(tmp_path, old, new, cause):
    (tmp_path / "bad.json").write_text(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"bad.json: .*{cause}"):
        stepscope.load(tmp_path / "bad.json")
