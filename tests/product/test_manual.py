"""The README's and the core pages' examples run, and the manual's links lead somewhere."""

import difflib
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from support.manual import examples
from support.paths import DOCS, ROOT
from support.written import training

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "section"),
    [
        ("report.md", None),
        ("cluster.md", None),
        ("tune.md", "Predict a gain"),
    ],
)
def test_examples_that_read_traces(cli, page, section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training().save(tmp_path / "traces/trace.json")
    blocks = examples(page, section=section)
    lines = "".join(examples(page, "sh", section)).splitlines()
    assert blocks or lines
    for example in blocks:
        exec(example, {})
    for line in lines:
        assert cli(*shlex.split(line)[1:]).stdout


@pytest.mark.parametrize(
    ("page", "folder"), [("profiles.md", "traces"), ("../README.md", "runs/a")]
)
def test_examples_that_record(page, folder, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    import stepscope

    monkeypatch.chdir(tmp_path)
    example = examples(page)[0]
    names = {}
    exec(example, names)
    if "meter" in names:
        names["meter"].close()
    (rank,) = stepscope.load(folder).report()["ranks"]
    assert len(rank["steps"]) >= 4  # with any that was slow enough to be left out as a warm-up


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_their_headings_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_is_current():
    written = runpy.run_path(str(DOCS / "make_reference.py"))["reference"]()
    page = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert page == written, "run: python docs/make_reference.py"


def test_the_reference_has_the_keys_that_are_really_written(tmp_path):
    run = training().load(tmp_path)
    report, diff = run.report(), run.diff(run)
    objects = [report, run.whatif(), diff, diff["breakdown"], *report["ranks"], *report["findings"]]
    page = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert report["findings"]
    assert [key for each in objects for key in each if f"`{key}`" not in page] == []


@pytest.mark.skipif(sys.platform != "linux", reason="tune needs Linux")
def test_a_script_reads_the_findings_and_hears_that_its_edit_is_wrong(tmp_path, monkeypatch, capfd):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    training().save(tmp_path / "runs/a/trace.json")
    script = examples("run.md")[0]
    Path("train.py").write_text(script)
    Path("edit.patch").write_text(_without_zero_grad(script))
    (example,) = examples("tune.md", section="From a script")

    exec(example, {})

    *findings, trial = capfd.readouterr().out.splitlines()
    assert any(line.startswith("input ") for line in findings)
    assert trial.startswith("False differs None")
    assert Path("train.py").read_text() == script


def _without_zero_grad(script):
    lines = script.splitlines(keepends=True)
    return "".join(difflib.unified_diff(lines, lines[:-1], "a/train.py", "b/train.py"))


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"(docs/{p.name})" not in PAGES[0].read_text()] == []
