"""From a command to a report, with real ranks."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support.paths import DOCS
from support.runs import assert_traced_steps_match_the_meter, metered_ms, one_thread_on_loopback
from support.slurm import free_ports

from stepscope.launch.nsight import remove_environment

PAGE = (DOCS / "run.md").read_text()
DOCUMENTED_SCRIPT = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(DOCUMENTED_SCRIPT)


def test_the_demo_finds_its_planted_fault_and_its_traces_agree_with_the_meter(cli):
    done = cli("demo", "--out=demo")

    report = assert_traced_steps_match_the_meter(Path("demo"), [0, 1], steps=range(15, 20))
    first = report["findings"][0]
    assert first["kind"] in ("straggler", "input")
    assert first["ranks"] == [1]
    assert re.search("input|loader", first["message"])
    for text in (done.stdout, Path("demo/report.txt").read_text()):
        assert report["verdict"][:40] in text
    assert "straggler" in Path("demo/report.html").read_text()
    assert "Plan, from" in done.stdout
    assert not re.search(r"\.cpp:\d+\]", done.stdout + done.stderr)  # the profiler's own log
    assert done.stdout.endswith("  patch -p1 < out/tuned.patch\n")
    subprocess.run("patch -p1 < out/tuned.patch", shell=True, cwd="demo/tune", check=True)
    assert "shuffle=True, num_workers=" in Path("demo/tune/train.py").read_text()


def test_without_torch_the_demo_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; from stepscope.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True)

    expected = "stepscope: the demo needs torch: pip install 'stepscope[torch]'\n"
    assert (done.returncode, done.stderr) == (2, expected)


def test_ranks_of_torchrun_share_a_folder_report_once_and_only_the_chosen_one_captures(nsys):
    """The script also ends inside the window, and the folder's name tests nsys's own patterns."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    options = ["--profiler=nsys", "--ranks=1", "--steps=17:25", "--out=100%h done"]
    done = subprocess.run(
        [*torchrun, "--no-python", sys.executable, "-m", "stepscope", "run", *options, "train.py"],
        env=one_thread_on_loopback(),
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert done.returncode == 0, done.stderr
    out = Path("100%h done")
    report = json.loads((out / "report.json").read_text())
    (traced,) = [rank for rank in report["ranks"] if rank["step_marker"]]
    assert traced["rank"] == 1
    assert [step["step"] for step in traced["steps"]] in ([17, 18, 19], [17, 18])
    assert len(metered_ms(out, 0)) == 20
    assert done.stdout.count(report["verdict"][:40]) == 1
    assert "ended after 20 logged steps, inside the window 17:25" in done.stderr


def test_a_script_that_fails_before_the_window_is_reported_on_as_far_as_it_ran(cli):
    Path("train.py").write_text(DOCUMENTED_SCRIPT + "raise SystemExit(3)")
    options = ["--out=out", "--steps=50:53"]
    done = cli("run", *options, "train.py", status=3, env=one_thread_on_loopback())

    assert "ended after 20 logged steps, before the window 50:53" in done.stderr
    report = json.loads(Path("out/report.json").read_text())
    assert [each["kind"] for each in report["findings"][:2]] == ["crash", "input"]


def test_the_page_is_written_with_nobody_reading_and_with_a_ranks_log_empty():
    Path("train.py").write_text(DOCUMENTED_SCRIPT + "open('out/meter_rank_1.jsonl', 'w')")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "stepscope", "run", "--out=out", "--stacks", "train.py"]
    done = subprocess.run(command, stdout=writer, stderr=writer, env=one_thread_on_loopback())
    os.close(writer)

    assert done.returncode == 0
    assert {path.suffix for path in Path("out").glob("report.*")} == {".txt", ".json", ".html"}


def test_removing_the_environment_keeps_every_name_that_an_event_uses():
    with closing(sqlite3.connect("export.sqlite")) as database:
        database.executescript("""
            CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
            CREATE TABLE NVTX_EVENTS (
                textId INTEGER -- REFERENCES StringIds(id) -- Registered string
            );
            CREATE TABLE META_DATA_CAPTURE (name TEXT, value TEXT);
            INSERT INTO StringIds VALUES (1, 'epoch=3'), (2, 'KEY=private'), (3, 'kernel');
            INSERT INTO NVTX_EVENTS VALUES (1), (NULL);
            INSERT INTO META_DATA_CAPTURE VALUES
                ('PROCESS_0:ENVIRONMENT_VARIABLE', 'RANK="3"'),
                ('PROCESS_0:ENVIRONMENT_VARIABLE', 'KEY="private"');
        """)

    remove_environment(Path("export.sqlite"))

    left = Path("export.sqlite").read_bytes()
    assert b"private" not in left
    assert all(kept in left for kept in (b"epoch=3", b"kernel", b'RANK="3"'))
