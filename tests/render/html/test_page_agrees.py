"""On each kind of page a finding opens the place that it names, and no section disagrees."""

import html
import re

import numpy as np
import pytest
from support import snapshots, step_logs
from support.dumps import Dumps
from support.gpu_traces import GpuTrace
from support.pages import chart_data, conclusions, opened_by, timeline_data, write_page
from support.pipelines import Simulated
from support.slowdowns import slowed
from support.written import Written, synchronous_job, training

import stepscope
from stepscope.analysis.documents.diff import compare
from stepscope.common.causes import CAUSES
from stepscope.common.records.log_events import Load, Save
from stepscope.common.records.meter_log import EndLine, EventLine, StartLine
from stepscope.common.text import format_range, format_ranks
from stepscope.render.html import diff_page

S = 10**9


def slow_loader(folder):
    """Metered, and traced by a profiler that started while line 68 of `train` ran."""
    step_logs.write(folder, [100] * 30, input=[30] * 30)
    trace = training(first=10)
    trace.add("python_function", "/home/someone/train.py(68): train", -1, 401)
    trace.add("python_function", "torch/profiler/profiler.py(342): start_trace", -0.9, 0.5)
    for at in range(0, 400, 100):
        trace.add("python_function", "train.py(21): fetch", at + 1, 28)
    trace.save(folder / "trace.json")


def many_short_calls(folder):
    """The host's time is in 40 calls of one function, each shorter than one stray operator."""
    trace = Written().steps(0, 100, 200)
    for at in (0, 100):
        for call in range(40):
            trace.add("python_function", "images.py(390): normalize", at + call, 1)
        trace.operator("aten::to", at + 41, 1.5).kernel(at + 45, at + 45, 55)
    folder.mkdir()
    trace.save(folder / "trace.json")


def hung(folder):
    synchronous_job(folder, [[0, 0, 40, 0]] * 4)
    Dumps(4).done().call([0, 2, 3]).save(folder)


def crashed(folder):
    """Rank 1 raises, though rank 2 is the one that the others wait for in the traced steps."""
    synchronous_job(folder, [[0, 0, 40, 0]] * 4)
    for rank in range(4):
        start = StartLine("a", rank=rank, world_size=4, start_ns=step_logs.START_NS, host="node")
        error = "ValueError" if rank == 1 else "DistBackendError"
        end = EndLine("a", step_logs.START_NS + (2 + (rank != 1)) * S, "exception", 9, error=error)
        step_logs.append(folder, start, step_logs.steps_line([100] * 10), end, rank=rank)


def out_of_memory(folder):
    snapshot = snapshots.training()
    snapshot.allocate(600 * snapshots.MB, snapshots.forward(10))
    snapshot.fail(100 * snapshots.MB, 10 * snapshots.MB)
    snapshot.save(folder / "snapshot.pickle")
    training().save(folder / "trace.json")


def pipeline(slow=()):
    def forward_ms(step, replica, stage, microbatch):
        return 150 if (replica, stage) == slow else 100

    return Simulated(2, 4, replicas=2 if slow else 1, forward_ms=forward_ms).write


# How to write it; the first finding, its ranks if it blames any, and the event that it opens.
PAGES = {
    "loader": (slow_loader, "input", None, "train.py(21): fetch"),
    "host": (many_short_calls, "host", None, "images.py(390): normalize"),
    "straggler": (
        lambda at: synchronous_job(at, [[0, 0, 40, 0]] * 4),
        "straggler",
        [2],
        "data_load",
    ),
    "hung": (hung, "hang", [1], None),
    "crashed": (crashed, "crash", [1], None),
    "out of memory": (out_of_memory, "memory", None, None),
    "slowed": (lambda at: slowed(at, "host"), "slowdown", [1], "train.py(30): log"),
    "pipeline": (pipeline(), "bubble", None, None),
    "slow worker": (pipeline((1, 1)), "imbalance", [3], None),
}


def page_of(source, tmp_path):
    _, report = write_page(source, tmp_path / "page.html")
    return (tmp_path / "page.html").read_text(encoding="utf-8"), report


def check_agreement(page, report):
    """Every rank that a section names is one that the summary blames, and so for the first fix."""
    said, findings = conclusions(page), report["findings"]
    blaming = ("hang", "crash", "straggler", "imbalance", "slowdown")
    blamed = [f for f in findings if f["kind"] in blaming]
    for section, text in said.items() if blamed else ():
        assert "No rank was found" not in text
        for rank in re.findall(r"\b[Rr]ank (\d+)", text.split(";")[0]):
            assert int(rank) in blamed[0]["ranks"], (section, text)
    failure = blamed[0]["kind"] if blamed and blamed[0]["kind"] in ("hang", "crash") else None
    if failure := "lack of memory" if "Memory ran out" in report["verdict"] else failure:
        assert all(
            said[each].startswith(f"Mend the {failure} first.") for each in ("plan", "whatif")
        )
    elif first := next((f for f in findings if f["saving_ms"]), None):
        assert not report["plan"] or report["plan"][0]["kind"] == first["kind"]
        if (text := said.get("whatif", "")).startswith("Without"):
            problem = CAUSES[first["kind"]].problem
            assert text.startswith(("Without the late ranks", f"Without {problem},"))
        elif text and "cannot be trusted" not in text:
            assert format_range(*first["saving_range_ms"]) in text
    for index, finding in enumerate(findings):
        places = [finding["details"].get(level) for level in ("line", "range", "operator", "work")]
        names = {each[0]["name"] for each in places if each}
        if names and (chain := opened_by(page, index)):
            is_work = "work_ms" in finding["details"]  # a kernel's name is shown demangled
            assert is_work or any(n.endswith(each) for n in names for each in chain), chain


@pytest.mark.parametrize("kind", PAGES)
def test_the_sections_agree_with_the_summary(kind, tmp_path):
    write, first, ranks, event = PAGES[kind]
    write(tmp_path / "run")
    page, report = page_of(tmp_path / "run", tmp_path)
    assert report["findings"][0]["kind"] == first
    assert ranks in (None, report["findings"][0]["ranks"])
    assert opened_by(page, 0)[:1] == ([event] if event else [])
    check_agreement(page, report)
    if ranks and first not in ("hang", "crash"):
        assert chart_data(page, "heat")[0]["highest"][0]["rank"] in ranks


@pytest.mark.parametrize("kind", ["straggler", "loader", "crashed", "out of memory"])
def test_a_diff_s_page_agrees_with_the_report_of_the_run_after(kind, tmp_path):
    write, _, ranks, event = PAGES[kind]
    write(tmp_path / "after")
    synchronous_job(tmp_path / "before", [[0] * 4] * 4)
    before, after = (stepscope.load(tmp_path / name)._loaded for name in ("before", "after"))
    diff = compare(before, after)
    page = diff_page(before, after, diff)
    assert html.escape(diff.verdict) in page
    assert opened_by(page, 0)[:1] == ([event] if event else [])
    named = re.findall(r"\b[Rr]ank (\d+)", conclusions(page)["timeline"])
    assert set(map(int, named)) == set(ranks or [])


@pytest.mark.parametrize(
    ("case", "event"),
    [
        ("torch/unfused-attention", "transformers/image_transforms.py(390): normalize"),
        ("torch/dlrm-8-ranks", "DistributedDataParallel.forward"),
        ("xplane/tpu-4-chips", "copy-done.2"),
    ],
)
def test_real_traces_agree_too(case, event, traces, tmp_path):
    page, report = page_of(traces / case, tmp_path)
    assert opened_by(page, 0)[0] == event
    check_agreement(page, report)
    if case.startswith("xplane"):
        assert "torch" not in " ".join(conclusions(page).values())


def test_a_frame_that_was_already_running_has_no_line(tmp_path):
    slow_loader(tmp_path / "run")
    page, _ = page_of(tmp_path / "run", tmp_path)
    assert opened_by(page, 0)[-1] == "train.py: train"


def test_a_straggler_s_marks_leave_out_collectives_in_which_it_waited(tmp_path):
    delays = [[0, 0, 40, 0]] * 5 + [[0, 0, 10, 20]]
    page, report = page_of(synchronous_job(tmp_path / "run", delays), tmp_path)
    assert report["findings"][0]["ranks"] == [2]
    [events] = [t["events"] for t in timeline_data(page)[0]["tracks"] if t["rank"] == 2]
    marked = [a - 1 for a, m in zip(events["awaited"], events["marks"], strict=True) if a and m & 1]
    assert marked == [2] * 5


def test_a_custom_function_s_forward_operator_is_no_stranger(tmp_path):
    trace, number = Written().steps(0, 100), {"Sequence number": 7, "Fwd thread id": 0}
    trace.operator("aten::to", 1, 1, args=number).operator("fbgemm::lookup", 3, 5)
    trace.operator("torch::autograd::CppNode<Lookup>", 50, 5, 2, number | {"Fwd thread id": 1})
    page, _ = page_of(trace.save(tmp_path / "trace.json"), tmp_path)
    timeline, texts = timeline_data(page)
    events = timeline["tracks"][0]["events"]
    makers = [texts[events["name"][at - by]] for at, by in enumerate(events["forward"]) if by]
    assert makers == ["fbgemm::lookup"]


def test_the_class_other_has_events_on_a_cpu(tmp_path):
    trace = Written().steps(0, 100).operator("aten::mm", 0, 40).operator("mine::sort", 50, 40)
    timeline, texts = timeline_data(page_of(trace.save(tmp_path / "trace.json"), tmp_path)[0])
    events = timeline["tracks"][0]["events"]
    classes = {
        texts[n]: texts[c] for n, c in zip(events["name"], events["class"], strict=True) if c
    }
    assert classes == {"aten::mm": "matmul", "mine::sort": "other"}


def test_a_slowed_run_says_which_figures_are_from_before(tmp_path):
    after = slowed(tmp_path / "after", "host")._loaded
    said = conclusions(page_of(tmp_path / "after", tmp_path)[0])
    assert "Undoing the slowdown restores 100.0 ms" in said["plan"]
    assert said["steps"].startswith("These steps are from before the slowdown at step 300.")
    step_logs.write(tmp_path / "before", [100] * 30, input=[30] * 30)
    training(first=10).save(tmp_path / "before" / "trace.json")
    before = stepscope.load(tmp_path / "before")._loaded
    diff = compare(before, after)
    assert diff.breakdown.after_ms == pytest.approx(diff.after.step_time_ms.mean)
    assert "the run after slowed down at step 300" in diff_page(before, after, diff)


def test_a_restart_from_a_checkpoint_names_its_step_and_why(tmp_path):
    """Both logs count from 0. The first attempt saves after step 80, and dies in step 100."""
    saved = step_logs.START_NS + int(8.1 * S)
    events = {
        "a": EventLine("", "save", saved, Save("last.pt"), S // 100, 81),
        "b": EventLine("", "load", saved + 12 * S, Load("last.pt", saved), 1, 0),
    }
    for attempt, at, count, how in (("a", 0, 100, "exception"), ("b", 20, 40, "finished")):
        start = step_logs.START_NS + at * S
        lines = [
            StartLine("", rank=0, world_size=1, start_ns=start, host="node"),
            step_logs.steps_line(np.full(count, 100), 0, start),
            events[attempt],
            EndLine("", start + count * S // 10, how, count, error="OSError" if not at else None),
        ]
        for line in lines:
            line.attempt = attempt
        step_logs.append(tmp_path / "run", *lines)
    page, report = page_of(tmp_path / "run", tmp_path)
    assert "The job restarted, at step 81." in page
    assert "OSError" in re.search(r'id="restart">.*', page)[0]
    assert report["findings"][0]["evidence"].startswith("the one checkpoint held training up")
    assert format_ranks([10, 10, 11, 11, 12, 12]) == "10-12"
    check_agreement(page, report)


def test_the_roofline_has_an_action_the_elementwise_operators_and_its_notes(tmp_path):
    trace = GpuTrace()
    with trace.step():
        trace.matmul(4096, 4096, 4096, "gemm", 100)  # far above an A100's peak
        with trace.operator("aten::relu", [[8192, 8192]]):
            trace.kernel("relu_kernel", 2000)
    page, _ = page_of(trace.save(tmp_path), tmp_path)
    assert "fuse it with its neighbours" in conclusions(page)["roofline"]
    assert "aten::relu" in re.search(r'id="movers".*?</table>', page, re.DOTALL)[0]
    assert "A dot is above the peak: a cheaper algorithm or dtype." in page
