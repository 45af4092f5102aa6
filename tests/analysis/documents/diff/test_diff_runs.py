import json
from itertools import accumulate

import pytest
from msgspec import convert
from rich.console import Console
from support.written import Written, kinds, write_meter_log

import stepscope
from stepscope.analysis.documents.diff import Diff
from stepscope.common.errors import InputError, UsageError
from stepscope.render.terminal.diff import comparison_view

LONG_NAME = "void at::native::softmax_forward<float, 4>(float*, int)"
NSIGHT_NAME = "void at::native::softmax_forward<float, (int)4>(T1 *, int)"


def write_trace(folder, times, ranks=1, kernels=(("gemm", 20),), wait=10):
    """Each step waits for input, runs its kernels in the region "block", and then idles."""
    bounds = [0, *accumulate(times)]
    for rank in range(ranks):
        trace = Written(rank, ranks, process=100 + rank).steps(*bounds)
        for at in bounds[:-1]:
            trace.range("data_load", at, wait).range("block", at + wait, 5)
            start = at + wait + 1
            for index, (name, length) in enumerate(kernels):
                trace.operator(f"aten::op{index}", at + wait + index * 0.2, 0.2)
                trace.kernel(at + wait + index * 0.2 + 0.1, start, length, name)
                start += length
        trace.kernel(-50, -50, 40, "warm_up")
        trace.save(folder / f"rank{rank}.json")
    return folder


def write_log(folder, times, wait=1, tokens=100, excluded=None):
    count = len(times)
    steps = {
        "first": 0,
        "start_ns": list(range(count)),
        "time_ns": [int(ms * 1e6) for ms in times],
        "input_ns": [int(wait * 1e6)] * count,
        "excluded": excluded or [None] * count,
        "amounts": {"tokens": [tokens] * count},
    }
    return write_meter_log(folder, steps)


def diff(before, after, limit=5):
    return stepscope.load(before).diff(stepscope.load(after), fail_above=limit)


def by_name(rows):
    return {row["name"]: row for row in rows}


def screen(document):
    console = Console(width=80)
    with console.capture() as captured:
        console.print(comparison_view(convert(document, Diff)))
    return captured.get()


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    return write_trace(tmp_path_factory.mktemp("steady"), [100] * 4)


@pytest.fixture(scope="module")
def slower(tmp_path_factory):
    return write_trace(tmp_path_factory.mktemp("slower"), [120] * 4, wait=30)


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ([100] * 30, [120] * 30, "failed"),
        ([100, 102, 98, 101], [110, 112, 108, 111], "failed"),
        ([100] * 4, [104] * 4, "passed"),
        ([100] * 4, [105] * 4, "passed"),
        ([100] * 4, [50] * 4, "passed"),
        ([80, 120, 90, 110], [90, 130, 100, 120], "undecided"),
        ([100] * 4, [200], "undecided"),
        ([100], [100], "passed"),
    ],
)
def test_the_gate_needs_a_slowdown_above_the_limit_and_the_noise(tmp_path, before, after, outcome):
    document = diff(write_log(tmp_path / "a", before), write_log(tmp_path / "b", after))
    assert document["gate"]["outcome"] == outcome
    is_single = min(len(before), len(after)) == 1
    assert (document["change"]["margin_ms"] is None) == is_single
    assert ("only one timed step" in str(document["change"]["noise_unknown"])) == is_single


def test_more_ranks_do_not_narrow_the_interval(tmp_path, steady):
    times = [90, 130, 100, 120]
    one, many = (diff(steady, write_trace(tmp_path / str(n), times, n)) for n in (1, 3))
    assert many["change"] == one["change"]
    assert one["change"]["margin_ms"] == pytest.approx(29.05, abs=0.01)
    assert (many["after"]["steps"], many["after"]["ranks"]) == (4, 3)
    assert kinds(many["warnings"]).count("different_ranks") == 1


def test_work_is_compared_per_step_with_new_and_vanished_names(tmp_path):
    before = write_trace(tmp_path / "a", [100] * 3, 1, [(LONG_NAME, 20), ("old", 5)])
    after = write_trace(tmp_path / "b", [130] * 5, 2, [(NSIGHT_NAME, 28), ("[b]\x1b[2J", 7)], 25)
    document = diff(before, after)
    kernels = [(r["name"], r["status"], r["before_ms"], r["after_ms"]) for r in document["kernels"]]
    assert kernels == [
        ("softmax_forward", "both", 20, 28),
        ("[b]\x1b[2J", "new", 0, 7),
        ("old", "vanished", 5, 0),
    ]
    operator = by_name(document["operators"])["aten::op0"]
    assert (operator["change_ms"], operator["before_calls"], operator["after_calls"]) == (8, 1, 1)
    assert by_name(document["regions"])["block"]["change_ms"] == pytest.approx(10)
    parts = {name: row["change_ms"] for name, row in document["breakdown"]["parts"].items()}
    assert (parts["input"], parts["compute"], parts["host"]) == (15, 10, 5)
    assert sum(parts.values()) == pytest.approx(document["change"]["ms"]) == 30
    assert r"new: [b]\x1b[2J" in screen(document)


def test_without_a_device_operators_count_by_their_own_host_time(tmp_path):
    def run(name, inner):
        trace = Written().steps(0, 100, 200)
        for at in (0, 100):
            trace.operator("aten::linear", at, inner + 5).operator("aten::mm", at + 1, inner)
        return trace.operator("aten::mm", 300, 99).save(tmp_path / name)

    document = diff(run("a.json", 20), run("b.json", 50))
    changes = {row["name"]: row["change_ms"] for row in document["operators"]}
    assert changes == {"aten::mm": 30, "aten::linear": 0}
    assert (document["work_time_on"], document["kernels"]) == ("host", None)
    assert document["unknown"]["kernels"] == "neither run has device work"


def test_metered_steps_are_compared_where_both_runs_have_them(tmp_path, steady):
    skipped = ["warmup", "profiled", None, None]
    before = write_log(write_trace(tmp_path / "a", [100] * 4), [900, 100, 80, 80], excluded=skipped)
    after = write_log(write_trace(tmp_path / "b", [130] * 4), [82] * 3, tokens=200)
    document = diff(before, after)
    assert (document["change"]["ms"], document["breakdown"]["change_ms"]) == (2, 30)
    assert document["gate"]["outcome"] == "passed"
    assert "different_batches" in kinds(document["warnings"])
    traced = diff(before, steady)
    assert (traced["before"]["step_time_from"], traced["change"]["ms"]) == ("trace", 0)
    assert "profiled_and_unprofiled" not in kinds(traced["warnings"])


def test_a_log_against_a_trace_warns_and_splits_off_input(tmp_path, steady):
    document = diff(write_log(tmp_path / "a", [80] * 4, wait=4), steady)
    assert "profiled_and_unprofiled" in kinds(document["warnings"])
    parts = document["breakdown"]["parts"]
    assert (parts["input"]["change_ms"], parts["rest"]["change_ms"]) == (6, 14)
    assert document["unknown"]["kernels"] == "the run before has no traced steps"


def test_what_cannot_be_compared_is_an_error(tmp_path, steady):
    with pytest.raises(InputError, match=r"meter_rank_0\.jsonl: has no timed step"):
        diff(write_log(tmp_path, [5], excluded=["warmup"]), steady)
    for limit in (-1, float("nan")):
        with pytest.raises(UsageError, match="--fail-above"):
            diff(steady, steady, limit)


def test_the_command_exits_with_1_only_for_a_failed_gate(cli, tmp_path, steady, slower):
    page = tmp_path / "diff.html"
    failed = cli("diff", steady, slower, "--fail-above", 5, "--json", "--html", page, status=1)
    assert json.loads(failed.stdout)["change"]["share"] == pytest.approx(0.2)
    assert "Gate failed: 20.0% slower" in failed.stderr
    assert "Most of that is in input" in page.read_text()
    assert "Gate passed" in cli("diff", steady, steady, "--fail-above", 0).stdout


def test_the_gate_from_python(steady, slower):
    diff = stepscope.load(steady).diff(stepscope.load(slower), fail_above=5)
    assert (diff["change"]["ms"], diff["gate"]["outcome"]) == (20, "failed")


def test_resnets_gain_is_in_input(traces):
    slow, fast = (stepscope.load(traces / f"torch/resnet50-{s}-input") for s in ("slow", "fast"))
    document = slow.diff(fast, fail_above=5)
    parts = {name: row["change_ms"] for name, row in document["breakdown"]["parts"].items()}
    assert min(parts, key=parts.get) == "input"
    assert sum(parts.values()) == pytest.approx(document["change"]["ms"])
    assert document["verdict"].endswith("Most of that is in input.")
    assert len(screen(document).splitlines()) <= 28
    assert fast.diff(slow, fail_above=5)["gate"]["outcome"] == "failed"
    assert fast.diff(fast, fail_above=0)["gate"]["outcome"] == "passed"
    # Nsight spells template arguments differently, and the same kernels must still meet.
    across = fast.diff(stepscope.load(traces / "nsight/slow-input"))
    fill = by_name(across["kernels"])["vectorized_elementwise_kernel<FillFunctor>"]
    assert fill["status"] == "both"


def test_a_whole_capture_against_steps_gets_no_percentage(tmp_path):
    whole = Written().kernel(0, 0, 900).load(tmp_path / "whole")
    steps = (
        Written().steps(0, 100, 200).kernel(0, 0, 100).kernel(100, 100, 100).load(tmp_path / "b")
    )
    verdict = whole.diff(steps)["verdict"]
    assert verdict.startswith("Not comparable") and "%" not in verdict


def test_a_larger_batch_is_noted_from_the_uploads(tmp_path):
    def run(size):
        trace = Written().steps(0, 100, 200)
        for at in (0, 100):
            trace.kernel(at, at, 10, "Memcpy HtoD", args={"bytes": size}).kernel(at, at + 10, 90)
        return trace.load(tmp_path / str(size))

    assert "different_batches" in kinds(run(10**6).diff(run(8 * 10**6))["warnings"])
