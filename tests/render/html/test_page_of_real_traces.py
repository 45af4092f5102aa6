"""A page for each kind of real input shows the numbers of its JSON, and has no dead link."""

import re

import pytest
from support.pages import timeline_data, totals_ms, write_page

import stepscope
from stepscope.analysis.documents.diff import compare
from stepscope.common.text import format_range
from stepscope.render.cells import duration, percent
from stepscope.render.html import diff_page

CASES = {
    "torch/dlrm-8-ranks": {"Ranks", "Timeline", "Regions", "Kernels", "Collectives", "What if"},
    "torch/h100-stacks-shapes": {"Plan", "Timeline", "Compute", "Kernels", "Memory", "Roofline"},
    "torch/kernels-missing": {"Timeline", "Operators", "Warnings"},
    "xplane/tpu-training": {"Steps", "Timeline", "Operators", "Roofline"},
    "nsight/slow-input": {"Steps", "Timeline", "Regions", "Kernels", "What if"},
}
# Follows the first link of each table and every finding's; gives those that selected no event.
DEAD_LINKS = """all(".finding a, tbody tr:first-of-type a").filter((link) => {
    if (link.hash !== "#timeline") return false;
    link.click();
    return !document.getElementById("timeline").timeline.selected;
}).map((link) => link.outerHTML)"""


@pytest.mark.parametrize("case", CASES)
def test_the_page_equals_the_json(case, traces, visit, tmp_path):
    run, report = write_page(traces / case, tmp_path / "page.html")
    tab, page = visit(tmp_path / "page.html"), (tmp_path / "page.html").read_text(encoding="utf-8")
    assert CASES[case] <= set(tab.texts("nav a"))
    assert tab.texts("h1") == [report["verdict"]]
    assert tab.texts("#step-time b") == [duration(report["step_time_ms"]["median"])]
    parts = [duration(ms) for ms in report["breakdown_ms"].values() if ms]
    assert tab.texts("#breakdown li b") == parts
    savings = [format_range(*f["saving_range_ms"]) for f in report["findings"] if f["saving_ms"]]
    assert re.findall(r"saves <b>(.*?)</b>", page) == savings
    assert tab.texts(".plan b") == [duration(step["predicted_ms"]) for step in report["plan"]]
    rows = {row.split()[0]: row for row in tab.texts("#scenarios tbody tr")}
    scenarios = run.whatif()["scenarios"] if rows else []
    gains = {each["remove"]: each["gain_ms"] for each in scenarios if each["remove"] in rows}
    assert all(f" {duration(gain)} (" in rows[cause] for cause, gain in gains.items())
    for finding in report["findings"]:
        if finding["saving_from"] == "replay" and finding["kind"] in gains:
            assert finding["saving_ms"] <= gains[finding["kind"]] + 1e-6
    if report["hfu"]:
        assert tab.texts("#mfu b") == [percent(report["hfu"])]
    for number, row in enumerate(run.table("kernels").head(3).iter_rows(named=True), 1):
        cells = tab.texts(f"#kernels tbody tr:nth-child({number}) td")
        assert cells[:3] == [row["short_name"], f"{row['count']:,}", duration(row["total_ms"])]
    assert tab.ask(DEAD_LINKS) == []
    timeline, texts = timeline_data(page)
    steps = {(rank["rank"], s["step"]): s for rank in report["ranks"] for s in rank["steps"]}
    for view in timeline["views"]:
        for span in view["spans"]:
            if (track := timeline["tracks"][span["track"]])["parts"]:
                listed = steps[track["rank"], view["step"]]["breakdown_ms"]
                assert totals_ms(track["parts"], span) == {p: ms for p, ms in listed.items() if ms}
    assert str(traces) not in page + "".join(texts)
    assert tab.ask("document.documentElement.scrollWidth") <= 1280


def test_the_diff_of_two_loaders_names_the_runs_and_counts_calls(traces, visit, tmp_path):
    cases = (traces / "torch" / f"resnet50-{pace}-input" for pace in ("slow", "fast"))
    jobs = [stepscope.load(case)._loaded for case in cases]
    (tmp_path / "diff.html").write_text(diff_page(*jobs, compare(*jobs)), encoding="utf-8")
    tab = visit(tmp_path / "diff.html")
    assert tab.driver.title.startswith("resnet50-slow-input → resnet50-fast-input")
    assert tab.find("#operators tr", "backward_weight").text.split()[-2:] == ["53", "53"]
    assert not [row for row in tab.texts("#regions tr") if "DataLoader" in row]
    assert "_SingleProcessDataLoaderIter" in tab.text("#host_operators .conclusion")
    tab.click("#host_operators a", "_SingleProcess")
    assert "_SingleProcess" in tab.text("#timeline-before .panel h3")
