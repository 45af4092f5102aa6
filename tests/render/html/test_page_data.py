"""What goes into the page, and how it is thinned. These need no browser."""

import itertools
import random
import re

import polars as pl
import pytest
from support.manual import examples
from support.pages import MS, chart_data, conclusions, timeline_data, totals_ms, write_meter_logs
from support.written import ALL_REDUCE, Written, kinds, synchronous_job, training

import stepscope
from stepscope.analysis.documents.diff import compare
from stepscope.render.html import diff_page
from stepscope.render.page.timeline import tracks


def diff_html(before, after):
    jobs = before._loaded, after._loaded
    return diff_page(*jobs, compare(*jobs))


def page_of(source):
    run = stepscope.load(source)
    return run.html()


def evidence_of(run, kind):
    """A finding's evidence, the ms that it shades on each rank, and the name of its event."""
    index = kinds(run.report()["findings"]).index(kind)
    timeline, texts = timeline_data(run.html())
    evidence = timeline["findings"][index]["evidence"]
    [view] = (view for view in timeline["views"] if view["key"] == evidence["view"])
    shaded, name = {}, None
    for span in view["spans"]:
        track = timeline["tracks"][span["track"]]
        if band := track["highlights"].get(str(index)):
            shaded[track["rank"]] = totals_ms(band, span).get("time")
        if track["rank"] == evidence["rank"]:
            name = texts[track["events"]["name"][evidence["event"]]]
            times = [(evidence[key] - span["zero"]) / MS for key in ("start", "end")]
    return {"step": view["step"], "times": times, "shaded": shaded, "event": name}


def test_the_timeline_has_the_breakdown_and_the_critical_path(tmp_path):
    timeline, _ = timeline_data(page_of(training().save(tmp_path / "trace.json")))
    [track], [span] = timeline["tracks"], timeline["typical"]["spans"]
    assert [view["step"] for view in timeline["views"]] == [0, 1, 2, 3]
    assert totals_ms(track["parts"], span) == {"compute": 50, "input": 30, "host": 20}
    # The host never waits for the device, so the whole path runs through it.
    paths = {
        lane["label"]: lane["path"] and totals_ms(lane["path"], span) for lane in track["lanes"]
    }
    assert paths == {"stream 7": None, "training thread": {"time": 100}}


def test_ranks_with_different_clocks_line_up(tmp_path):
    timeline, _ = timeline_data(page_of(synchronous_job(tmp_path, [[0, 20]] * 4, clocks={1: 5000})))
    spans = [(s["start"] - s["zero"], s["end"] - s["zero"]) for s in timeline["typical"]["spans"]]
    assert spans == [(0, 80 * MS)] * 2


def test_a_pause_in_one_step_is_shown_in_that_step(tmp_path):
    run = stepscope.load(synchronous_job(tmp_path, [[0], [0], [0], [90], [0], [0]], cause="gc"))
    found = {"step": 3, "times": [0, 90], "shaded": {0: 90}, "event": "stepscope.gc"}
    assert evidence_of(run, "gc") == found
    assert conclusions(run.html())["steps"] == (
        "Step 3 is the slowest: it takes 90.0 ms more than the median of 60.0 ms, mostly in host."
    )


def test_a_straggler_shades_its_lateness_and_the_others_waits(tmp_path):
    job = synchronous_job(tmp_path, [[0, 0, 40]] * 4, cause="compute")
    found = evidence_of(stepscope.load(job), "straggler")
    assert found["shaded"] == {0: 40, 1: 40, 2: 40}
    assert (found["times"], found["event"]) == ([50, 90], ALL_REDUCE)


def test_a_sync_shades_only_the_idle_time_that_it_causes(tmp_path):
    """The host gives up a lead of 20 ms, and the device is then idle for 30."""
    trace = Written().steps(0, 100, 200, 300)
    for at in (0, 100, 200):
        trace.kernel(at, at, 20).kernel(at + 50, at + 50, 50)
        trace.operator("aten::item", at, 20).call("cudaStreamSynchronize", at, 20)
    found = evidence_of(trace.load(tmp_path), "sync")
    assert (found["times"], found["shaded"]) == ([20, 40], {0: 20})
    assert found["event"] == "cudaStreamSynchronize"


def test_a_huge_step_is_thinned_but_keeps_its_sums_and_long_events(tmp_path, monkeypatch):
    monkeypatch.setattr(tracks, "_EVENTS", 4000)
    count = 10_000
    trace = Written().steps(0, count / 100 + 50).range("the long one", 1, 40)
    for number in range(count):
        trace.kernel(50 + number / 100, 50 + number / 100, 0.004, f"kernel_{number % 900}")
    page = page_of(trace.save(tmp_path / "trace.json"))
    timeline, texts = timeline_data(page)
    [track], [span] = timeline["tracks"], timeline["typical"]["spans"]
    assert track["shown"] <= 4000 < track["count"] == 2 * count + 2
    assert f"Thinned: {track['shown']:,} of {track['count']:,} events" in page
    assert "Thinned: the largest 400 of 900 rows" in page
    assert totals_ms(track["parts"], span)["compute"] == 40
    events = pl.DataFrame(track["events"])
    assert {texts[name] for name in events["name"]} >= {"the long one", "kernel_899"}
    kernels = events.filter(lane=0)
    assert (kernels["above"] != 0).all()  # each has kept its launch
    left_out = totals_ms(track["lanes"][0]["left_out"], span)["time"]
    assert kernels["length"].sum() / MS + left_out == pytest.approx(40)


def test_names_that_do_not_pack_leave_the_page_under_5_mb(tmp_path):
    trace, chance = Written().steps(0, 2000), random.Random(0)
    for at in range(500):
        names = ("".join(map(chr, chance.choices(range(0x4E00, 0x9FFF), k=1200))) for _ in "abc")
        trace.range(next(names), at, 0.9).operator(next(names), at, 0.8)
        trace.kernel(at + 0.1, at + 0.1, 0.5, next(names))
    assert len(page_of(trace.save(tmp_path / "trace.json")).encode()) < 5e6


def test_each_section_opens_with_its_conclusion(tmp_path):
    trace = training()
    for at in range(0, 400, 100):
        trace.range("model", at + 31, 19).range("layer", at + 34, 12)
    page = page_of(trace.save(tmp_path / "trace.json"))
    found = conclusions(page)
    assert list(found) == re.findall(r'<section id="(\w+)"', page)[1:]
    assert found["steps"] == "No step stands out as slow: they take from 100.0 ms to 100.0 ms."
    assert found["timeline"].endswith("is 30.0 ms of waiting for input, at its start.")
    assert found["classes"].startswith("The largest class of compute is matmul, with 100%")
    assert found["regions"] == (
        "The largest region is model, with 50.0 ms a step. Most of that is in layer."
    )
    assert (
        found["kernels"] == "The largest share of the kernels' time, 100%, goes to gemm (4 runs)."
    )
    assert found["whatif"] == (
        "Without waiting for data, a step would take 70.0 ms in place of 100.0 ms. "
        "No other cause in the table costs more."
    )
    assert "from 100.0 ms to 70.0 ms, which is 30% less" in found["plan"]


def test_work_with_no_operator_or_class_is_not_named_as_the_conclusion(tmp_path):
    trace = Written().steps(0, 100, 200)
    for at in (0, 100):
        trace.operator("mine", at, 2).kernel(at + 1, at + 2, 20, "mystery")
        trace.kernel(at + 5, at + 25, 60, "riddle")
    found = conclusions(page_of(trace.save(tmp_path / "trace.json")))
    assert found["operators"] == (
        "The costliest operator is mine, with 25% of the device's time. "
        "Another 75% has no operator in the trace."
    )
    assert "classes" not in found


def test_a_capture_with_no_steps_is_not_called_a_step(tmp_path):
    trace = Written()
    for at in range(50):
        trace.operator("aten::add", at / 4, 0.2).kernel(at / 4 + 0.1, at / 4 + 0.1, 0.05, "add")
    page = page_of(trace.save(tmp_path / "trace.json"))
    shown = re.sub(r"<(script|style|select).*?</\1>|<[^>]*>", "", page, flags=re.DOTALL)
    assert "saves" in shown
    assert not re.search(r"\b(a|1|typical) step\b", shown)


def test_one_slow_rank_of_many_stays_visible(tmp_path):
    page = page_of(write_meter_logs(tmp_path, 130, 250, lambda rank, _: 30 if rank == 77 else 1))
    heat = chart_data(page, "heat")[0]
    cells = heat["cells"]
    assert (heat["measure"], len(heat["rows"]), len(heat["columns"])) == ("input", 44, 63)
    hot = {
        (row, rank)
        for row, rank, ms in zip(*map(cells.get, ("row", "rank", "ms")), strict=True)
        if ms == 30
    }
    assert hot == {(25, 77)}
    assert heat["rows"][25] == [75, 77]
    assert (heat["highest"][0], heat["median_ms"]) == ({"rank": 77, "ms": 30}, 1)
    assert "each row shows the highest of 3 ranks" in page


def test_one_slow_step_of_many_stays_visible(tmp_path):
    bounds = list(itertools.accumulate([0] + [35 if step == 401 else 10 for step in range(1000)]))
    trace = Written().steps(*bounds)
    for at in bounds[:-1]:
        trace.operator("aten::mm", at, 8)
    page = page_of(trace.save(tmp_path / "trace.json"))
    [bars] = chart_data(page, "bars")
    assert len(bars["labels"]) == 125
    assert dict(zip(bars["labels"], bars["time_ms"], strict=True))[401] == 35
    assert "each bar is the slowest of 8 steps" in page


def test_a_long_meter_log_says_that_its_curves_are_thinned(tmp_path):
    page = page_of(write_meter_logs(tmp_path, 1, 5000, lambda _, step: 400 * (step == 3333)))
    slowest, mean = chart_data(page, "lines")[0]["lines"]
    assert (max(slowest["values"]), max(mean["values"])) == (500, 180)
    assert "Thinned: each point" in page


def test_the_page_names_no_folder_and_no_host(tmp_path):
    trace = training(rank=0, world_size=1)
    for at in range(0, 400, 100):
        trace.add("python_function", "/home/someone/work/train.py(12): main", at + 30, 70)
    trace.save(tmp_path / "run" / "first.json")
    trace.save(tmp_path / "run" / "second.json")
    (tmp_path / "run" / "broken.pt.trace.json.gz").write_bytes(b"\x1f\x8b not gzip")
    write_meter_logs(tmp_path / "run", 1, 10, lambda *_: 0)
    page = page_of(tmp_path / "run")
    assert "second.json: a copy of first.json" in page
    assert "broken.pt.trace.json.gz" in page
    _, texts = timeline_data(page)
    assert "train.py(12): main" in texts
    assert not re.search(f"{re.escape(str(tmp_path))}|someone|secret-node", page + "".join(texts))


@pytest.fixture(scope="module")
def unusual_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unusual")
    lost = Written().steps(0, 10, 20)
    lost.call("cudaLaunchKernel", 1)
    calls = Written().range("stepscope.call:update#1", 0, 10).operator("aten::mm", 1, 5)
    calls.save(folder / "function" / "trace.json")
    sources = {
        "ranges only": Written().range("setup", 0, 5).save(folder / "ranges.json"),
        "kernels only": Written().work("gemm", 0, 5).save(folder / "kernels.json"),
        "kernels lost": lost.save(folder / "lost.json"),
        "one metered step": write_meter_logs(folder / "short", 1, 1, lambda *_: 0),
        "a function beside a meter": write_meter_logs(folder / "function", 1, 9, lambda *_: 20),
    }
    return {name: stepscope.load(source) for name, source in sources.items()}


def test_sections_appear_only_where_there_are_data(unusual_runs):
    def sections(run):
        found = re.findall(r'<section id="(\w+)"', run.html())
        return set(found) - {"summary", "warnings"}

    assert {name: sections(run) for name, run in unusual_runs.items()} == {
        "ranges only": {"timeline", "regions"},
        "kernels only": {"timeline", "classes", "kernels", "whatif"},
        "kernels lost": {"steps", "timeline", "runtime"},
        "one metered step": set(),
        "a function beside a meter": {
            "plan",
            "meter",
            "timeline",
            "classes",
            "operators",
            "functions",
            "whatif",
        },
    }


def test_unlike_runs_can_be_compared(unusual_runs):
    runs = list(unusual_runs.values())
    for before, after in zip(runs, [*runs[1:], runs[0]], strict=True):
        diff = before.diff(after)
        assert f"<h1>{diff['verdict']}</h1>" in diff_html(before, after)


def test_the_manual_s_example_runs(tmp_path, monkeypatch):
    [example] = examples("report.md", section="From Python")
    training().save(tmp_path / "traces" / "trace.json")
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert "<h1>A step takes 100.0 ms" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_two_long_meter_logs_share_a_scale(tmp_path):
    before = stepscope.load(write_meter_logs(tmp_path / "old", 1, 2000, lambda *_: 50))
    after = stepscope.load(write_meter_logs(tmp_path / "new", 1, 20, lambda *_: 0))
    page = diff_html(before, after)
    assert [chart["most"] for chart in chart_data(page, "lines")] == [150, 150]
    assert "Thinned: each point" in page
