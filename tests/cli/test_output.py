"""Where a command's output goes, and what it leaves behind when it is stopped."""

import gzip
import json
import os
import signal
import stat
import subprocess
import sys

import pytest
from support.written import Written, training
from xopen import xopen

from stepscope import UsageError
from stepscope.store.output import write_output

COMMAND = [sys.executable, "-m", "stepscope"]


@pytest.fixture
def trace(tmp_path):
    return training().save(tmp_path / "trace.json")


@pytest.mark.parametrize(("limit", "form", "status"), [(500, ["--json"], 0), (10, [], 1)])
def test_the_gate_keeps_its_status_when_nobody_reads(tmp_path, trace, limit, form, status):
    slower = Written().steps(0, 200, 400, 600).save(tmp_path / "slower.json")
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, "diff", trace, slower, f"--fail-above={limit}", *form]
    with os.fdopen(writing) as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=pipe).returncode == status


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_an_error_and_no_failed_gate(trace):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [*COMMAND, "diff", trace, trace, "--json", "--fail-above=500"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr == "stepscope: standard output: cannot be written: No space left on device\n"


def test_a_page_on_standard_output_is_added_to_a_log(tmp_path, trace):
    log = tmp_path / "job.log"
    log.write_text("epoch 1\n")
    with log.open("a") as file:
        subprocess.run(
            [*COMMAND, "report", trace, "--html", "/dev/stdout"], stdout=file, check=True
        )
    before, _, after = log.read_text().partition("</html>")
    assert before.lower().startswith("epoch 1\n<!doctype html>")
    assert "A step takes" in after


def test_any_descriptor_keeps_its_place(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as file:
        file.write(b"a")
        write_output(tmp_path / f"/dev/fd/{file.fileno()}", [b"b"], [])
        file.write(b"c")
    assert (tmp_path / "log").read_text() == "abc"


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.json.zst", "a.xz", "cut.gz", "export"])
def test_no_profile_is_overwritten(tmp_path, name):
    path, document = tmp_path / name, training().document()
    with xopen(path, "w", threads=0) as file:
        json.dump({"stepscopeRanks": [], **document} if name == "export" else document, file)
    if name == "cut.gz":
        path.write_bytes(gzip.compress(json.dumps(document).encode())[:20])
    before = path.read_bytes()
    with pytest.raises(UsageError, match="is a profile"):
        write_output(path, [b"page"], [])
    assert path.read_bytes() == before


def test_a_private_page_stays_private(tmp_path):
    page = tmp_path / "page.html"
    page.touch(0o600)
    write_output(page, [b"new"], [])
    assert (page.read_text(), stat.S_IMODE(page.stat().st_mode)) == ("new", 0o600)


STALLED_REPORT = """
import time
from stepscope.cli.main import main
from stepscope.store import inputs, workers

def stall(pool, *_):
    if not pool:
        return []
    pool.submit(int).result()
    pool.submit(time.sleep, 600)
    print("reading", flush=True)
    time.sleep(600)

workers.worker_count, inputs.run_all = lambda *_: 2, stall
main()
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_workers_end_with_the_report(tmp_path, trace, number, status):
    training().save(tmp_path / "second.json")
    command = [sys.executable, "-c", STALLED_REPORT, "report", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as report:
        assert report.stdout.readline() == "reading\n"
        report.send_signal(number)
        report.communicate(timeout=120)  # the pipe stays open for as long as any worker lives
    assert report.returncode == status
