"""Snapshots written by hand, with answers worked out by hand."""

import json

import pytest
from click.testing import CliRunner
from support.gpu_traces import GpuTrace
from support.snapshots import (
    BACKWARD,
    MB,
    OPTIMIZER,
    PARAMETER,
    TORCH,
    WrittenSnapshot,
    block,
    forward,
    frames,
    save,
    segment,
    training,
)

import stepscope
from stepscope.analysis.rank.memory.history import Phase
from stepscope.analysis.rank.memory.stacks import origins_of
from stepscope.cli.data import table
from stepscope.cli.reports import diff, report
from stepscope.common.records.watchdog_log import Frame
from stepscope.trace.snapshot_schema import Stack

MIB = 1 << 20


def report_of(*paths):
    return stepscope.load(*paths).report()


def printed(command, *arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    return " ".join(result.stdout.split())


def test_the_peak_its_time_and_what_is_alive_then(tmp_path):
    run = stepscope.load(training().save(tmp_path / "file"))
    memory = run.report()["memory"]

    assert run.table("memory").select("line", "kind", "backward", "blocks", "bytes").rows() == [
        ("model.py:10 (forward)", "activations", False, 3, 300 * MB),
        ("train.py:90 (<module>)", "parameters", False, 1, 50 * MB),
        (None, "temporaries", True, 1, 20 * MB),
    ]
    assert (memory["peak_allocated_bytes"], memory["peak_reserved_bytes"]) == (370 * MB, 370 * MB)
    # Two events for the parameter, 30 a step, and the peak is the eighth of the last step.
    assert (memory["step"], memory["time_ms"]) == (3, 2 + 3 * 30 + 8 - 1)
    assert memory["growth_bytes_per_step"] == 0


def test_blocks_from_before_the_history_are_told_by_the_gradients_sizes(tmp_path):
    written = WrittenSnapshot()
    for size in (50, 50, 50, 7):
        written.allocate(size * MB, [], recorded=False)
    written.step()
    written.step()

    kinds = report_of(written.save(tmp_path / "file"))["memory"]["kinds"]

    assert (kinds["parameters"], kinds["optimizer state"]) == (50 * MB, 100 * MB)
    assert kinds["unknown"] == 7 * MB


def test_only_free_memory_that_cannot_be_given_back_is_stranded(tmp_path):
    segments = [
        segment(0, block(3 * MIB), block(17 * MIB, free=True)),
        segment(1 << 30, block(40 * MIB, free=True)),
        segment(2 << 30, block(8 * MIB, free=True), segment_pool_id=(0, 1)),
        segment(3 << 30, block(5 * MIB), block(55 * MIB, free=True), is_expandable=True),
    ]

    state = report_of(save(tmp_path / "file", {"segments": segments}))["memory"]["allocator"]

    assert {name: size / MIB for name, size in state.items()} == {
        "reserved_bytes": 128,
        "in_use_bytes": 3 + 5,
        "cached_bytes": 40 + 40,  # the expandable segment has two whole pages free
        "stranded_bytes": 17 + 15,
        "private_pool_bytes": 8,
        "other_streams_bytes": 0,
    }


def test_a_leak_is_named_by_its_line(tmp_path):
    found = report_of(training(steps=6, leak=8 * MB).save(tmp_path / "file"))

    [finding] = found["findings"]
    assert finding["details"]["growth_bytes_per_step"] == 8 * MB
    assert "train.py:41 (log)" in finding["fix"] == found["memory"]["conclusion"]


def test_two_optimizers_that_take_turns_make_one_step(tmp_path):
    written = training(steps=0)
    for _ in range(5):
        for line in (1, 2):
            saved = written.allocate(30 * MB, forward(line))
            written.free(written.allocate(MB, BACKWARD), saved, written.allocate(MB, OPTIMIZER))
        written.allocate(4 * MB, forward(3))

    assert report_of(written.save(tmp_path / "file"))["memory"]["growth_bytes_per_step"] == 4 * MB


def failing(request, free, stranded=0, leak=0, **fields):
    written = training(leak=leak)
    written.allocate(600 * MB, forward(10))
    written.segments[1] = segment(1, block(512), block(stranded, free=True), **fields)
    written.fail(request, free)
    return written


@pytest.mark.parametrize(
    ("written", "size", "advice"),
    [
        (failing(100 * MB, 10 * MB, 200 * MB), None, "segments:True, which would free up to 200"),
        (failing(100 * MB, 10 * MB, 50 * MB), None, "Halve the batch"),
        (failing(10 * MB, 9 * MB, 5 * MB), None, "Halve the batch"),
        (failing(100 * MB, 99 * MB, 200 * MB, is_expandable=True), None, "Halve the batch"),
        (failing(100 * MB, 10 * MB), 2000 * MB, "Other processes or libraries hold 1.34 GB"),
        (failing(100 * MB, 900 * MB), None, "set_per_process_memory_fraction"),
        (failing(5000 * MB, 10 * MB), None, "larger than all the memory there is (660 MB)"),
        (failing(100 * MB, 10 * MB, leak=80 * MB), None, "train.py:41 (log)"),
        (failing(100 * MB, 10 * MB, leak=2 * MB), None, "Halve the batch"),
    ],
)
def test_a_failure_gets_the_fix_for_its_cause(tmp_path, written, size, advice):
    notes = {"device_sizes": {0: size}} if size else {}

    found = report_of(written.save(tmp_path / "file", stepscope=notes))

    assert found["verdict"].startswith("Memory ran out in step 4 of the history, at model.py:12")
    assert advice in found["memory"]["conclusion"] == found["findings"][0]["fix"]
    assert found["findings"][0]["details"]["risk"] == "out_of_memory"


def test_a_failure_that_the_script_survived_is_no_finding(tmp_path):
    written = training(steps=0)
    written.fail(900 * MB, 400 * MB)
    for _ in range(3):
        written.step()

    found = report_of(written.save(tmp_path / "file"))

    assert found["memory"]["out_of_memory"]["went_on"] and not found["findings"]
    assert found["memory"]["out_of_memory"]["allocated_bytes"] == 50 * MB


@pytest.mark.parametrize(
    ("size", "conclusion"),
    [
        (1200 * MB, "There is room: the peak leaves 830 MB, enough for a batch about 3.2 times"),
        (400 * MB, "Only 30 MB is left; to need less, "),
    ],
)
def test_a_trace_beside_the_snapshot_gives_the_devices_size(tmp_path, size, conclusion):
    trace = GpuTrace(memory=size)
    with trace.step():
        trace.kernel("gemm", 500)
    trace.save(tmp_path)
    training().save(tmp_path / "snapshot.pickle")

    found = report_of(tmp_path)

    assert found["step_time_ms"]["count"] == 1
    assert found["memory"]["conclusion"].startswith(conclusion)
    assert conclusion in printed(report, tmp_path)


def test_the_commands_on_snapshots_alone(tmp_path):
    before = training().save(tmp_path / "before")
    after = training(activations=90 * MB).save(tmp_path / "after")
    conclusion = report_of(before)["memory"]["conclusion"]

    assert printed(report, before, "--html", tmp_path / "page.html").endswith(conclusion)
    assert "model.py:10 (forward)" in (tmp_path / "page.html").read_text()
    assert printed(table, "memory", before).endswith(conclusion)
    assert printed(diff, before, after).startswith(
        "The peak of memory fell by 210 MB, from 370 MB to 160 MB. Most of that is in model.py:10"
    )
    change = json.loads(printed(diff, before, after, "--json"))["memory"]
    assert (change["change_bytes"], change["kinds"][0]["name"]) == (-210 * MB, "activations")


LIBRARY = "/env/lib/python3.12/site-packages/"
STEP = (f"{TORCH}optim/optimizer.py", 500, "wrapper")


@pytest.mark.parametrize(
    ("calls", "phase", "region"),
    [
        (
            [(f"{LIBRARY}transformers/llama.py", 5, "forward")],
            Phase.FORWARD,
            "llama.py:5 (forward)",
        ),
        ([(f"{LIBRARY}lightning/automatic.py", 5, "closure"), STEP], Phase.OTHER, None),
        ([(f"{LIBRARY}deepspeed/runtime/zero/stage3.py", 5, "step")], Phase.OPTIMIZER, None),
        ([(f"{TORCH}optim/lr_scheduler.py", 5, "get_lr")], Phase.OTHER, None),
        ([(f"{TORCH}x.py", 1, "f"), (f"{TORCH}ut.py", 5, "unpack_hook")], Phase.BACKWARD, None),
    ],
)
def test_what_a_stack_tells(calls, phase, region):
    stack = Stack(tuple(Frame(*call) for call in [*calls, ("/project/train.py", 9, "main")]))

    [origin] = origins_of([stack])

    assert (origin.phase, origin.region, origin.line) == (phase, region, "train.py:9 (main)")


def test_text_from_a_snapshot_cannot_drive_the_terminal(tmp_path):
    written = WrittenSnapshot()
    written.allocate(MB, PARAMETER)
    written.fail(MB, 0, frames(("/project/\x1b[2J[red].py", 1, "f")))

    assert "\\x1b[2J[red].py:1" in printed(report, written.save(tmp_path / "file"))


def test_blocks_that_await_a_stream_are_no_activations(tmp_path):
    snapshot, gathered = training(steps=0), []
    for _ in range(4):
        gathered.append(snapshot.allocate(100 * MB, forward(8)))
        snapshot.add("free_requested", addr=gathered[-1], size=100 * MB)
        saved = snapshot.allocate(10 * MB, forward(10))
    snapshot.free(snapshot.allocate(MB, BACKWARD), saved)
    for address in gathered:
        snapshot.add("free_completed", addr=address, size=100 * MB)
        del snapshot.segments[address]
    memory = report_of(snapshot.save(tmp_path / "snapshot.pickle"))["memory"]
    assert (memory["kinds"]["awaiting a stream"], memory["kinds"]["activations"]) == (400e6, 40e6)
    assert "record_stream" in memory["conclusion"] and "311 MB" in memory["conclusion"]


def failing(*segments):
    snapshot = training(steps=1)
    snapshot.segments |= {each["address"]: each for each in segments}
    snapshot.fail(400 * MB, 10 * MB)
    return snapshot


@pytest.mark.parametrize(("pools", "words"), [(3, "graph_pool_handle"), (1, "delete the graphs")])
def test_the_idle_pools_of_graphs_are_named(tmp_path, pools, words):
    idle = [segment(n, block(500 * MB, free=True), segment_pool_id=(n, 0)) for n in (1, 2, 3)]
    assert words in report_of(failing(*idle[:pools]).save(tmp_path / "s.pickle"))["verdict"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("roundup_power2_divisions:4", "=roundup_power2_divisions:4,expandable_segments:True"),
        ("expandable_segments:True", "=max_split_size_mb:128"),
    ],
)
def test_advice_heeds_the_allocators_settings(tmp_path, settings, words):
    split = [segment(n << 32, block(MB, forward(8)), block(300 * MB, free=True)) for n in (1, 2)]
    known = {"PYTORCH_CUDA_ALLOC_CONF": settings}
    path = failing(*split).save(tmp_path / "s.pickle", allocator_settings=known)
    assert words in report_of(path)["memory"]["conclusion"]


def test_another_streams_cache_is_named(tmp_path):
    snapshot = training()
    snapshot.segments[1] = segment(1, block(900 * MB, free=True), stream=7)
    memory = report_of(snapshot.save(tmp_path / "s.pickle"))["memory"]
    assert "other streams' caches keep 900 MB" in memory["conclusion"]


def test_reserved_memory_can_grow_while_what_is_in_use_does_not(tmp_path):
    snapshot = training(steps=0)
    for address in range(1, 8):
        snapshot.segments[address] = segment(address, block(40 * MB, free=True))
        snapshot.add("segment_alloc", addr=address, size=40 * MB)
        snapshot.step()
    (found,) = report_of(snapshot.save(tmp_path / "s.pickle"))["findings"]
    assert found["message"].startswith("Reserved device memory grows by 40 MB a step")
