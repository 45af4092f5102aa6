"""`stepscope capture`, and slowdowns that capture themselves."""

import json
import os
import stat
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from support.runs import one_thread_on_loopback

from stepscope import Meter, StepscopeError
from stepscope.common.records import capture_requests, meter_log
from stepscope.common.records.capture_requests import CaptureRequest
from stepscope.common.records.log_events import CaptureStatus, Slowdown
from stepscope.readers.meter_log import read
from stepscope.store.capturing import RunningJob

# Its meter reads a clock of its own, on which steps take 20 ms, and 40 ms from step 60 on.
SCRIPT = """
import os, time, torch, torch.distributed as dist
from stepscope.live.devices import clocks

now = time.perf_counter_ns()
clocks.now = lambda: now
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def fetch(step):
    global now
    now += 20_000_000 * (1 + (step >= 60))
    time.sleep(0.002 if step < 130 else 0.06)
    return torch.ones(2, 8)

for step in range(10_000):
    model(fetch(step)).sum().backward()
    optimizer.step()
    dist.all_reduce(stop := torch.tensor(float(os.path.exists("stop"))))
    if stop:
        break
dist.destroy_process_group()
"""


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def events(folder, kind, rank=0):
    path = folder / meter_log.file_name(rank)
    has_lines = path.exists() and path.read_bytes().count(b"\n")
    return [each.details for each in read(path).attempts[-1].events_of(kind)] if has_lines else []


def test_two_ranks_capture_the_same_steps_of_a_slowdown_and_of_a_request(cli, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "train.py").write_text(SCRIPT)
    options = ["--nproc=2", "--no-report", "--out=out"]
    job = subprocess.Popen(
        [sys.executable, "-m", "stepscope", "run", *options, "--", "train.py"],
        cwd=tmp_path,
        env=one_thread_on_loopback(),
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        wait_until(lambda: len(list(out.glob("*.gz"))) == 4 or job.poll() is not None)
        report = json.loads(cli("capture", out, "--steps=4", "--json").stdout)
    finally:
        (tmp_path / "stop").touch()
        said = job.communicate(timeout=300)[1]
    assert job.returncode == 0, said
    assert "since step 60 a step takes 40.0 ms, up from 20.0 ms" in said
    assert " ms/step" in said  # the progress line
    assert events(out, Slowdown) == [Slowdown(60, 20, 40)]
    written = [
        [(e.reason, e.first_step, e.stacks) for e in events(out, CaptureStatus, rank) if e.file]
        for rank in (0, 1)
    ]
    assert written[0] == written[1]
    (_, slowdown, request), _ = written
    assert (slowdown[::2], request[::2]) == (("slowdown", True), ("request", False))
    assert [rank["steps"][0]["step"] for rank in report["ranks"]] == [request[1]] * 2
    assert not (out / capture_requests.FOLDER).exists()
    assert "has ended" in cli("capture", out, status=2).stderr


@contextmanager
def training(folder, body=lambda: None, **options):
    """A metered loop on a thread, for as long as the block lasts."""
    done = threading.Event()

    def loop():
        meter = Meter(folder, log=False, flops=False, **options)
        while not done.is_set():
            with meter.step():
                torch.ones(2).sum()
                done.wait(0.02)
                body()
        meter.close()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        wait_until(lambda: any(folder.glob("*.jsonl")))
        yield
    finally:
        done.set()
        thread.join()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(meter_log, "BEAT_EVERY_S", 0.05)
    monkeypatch.setattr(capture_requests, "look_every_s", lambda _: 0.02)


def capture(folder, ranks=None, timeout_s=300):
    return RunningJob(folder, timeout_s, print).capture(2, ranks, stacks=False)


def test_a_request_that_comes_too_late_is_made_again(tmp_path, quick, monkeypatch):
    choose, margins = RunningJob._first_step, []

    def late_at_first(job, margin):
        margins.append(margin)
        return choose(job, margin) if margin > 1 else 0

    monkeypatch.setattr(RunningJob, "_first_step", late_at_first)
    with training(tmp_path):
        (trace,) = capture(tmp_path)
        with pytest.raises(StepscopeError, match=r"names rank 3; .* has rank 0 running"):
            capture(tmp_path, [3])
    assert (trace.exists(), margins[:2]) == (True, [1, 2])
    assert events(tmp_path, CaptureStatus)[0].state == "missed"


def test_a_hung_job_is_named_and_the_request_is_called_off(tmp_path, quick):
    going = threading.Event()
    going.set()
    with training(tmp_path, going.wait):
        wait_until(lambda: b'"steps"' in (tmp_path / "meter_rank_0.jsonl").read_bytes())
        going.clear()
        try:
            with pytest.raises(StepscopeError, match=r"may be hung|no sign of life"):
                capture(tmp_path, timeout_s=0.5)
        finally:
            going.set()
    assert not list(tmp_path.glob("*.gz"))
    assert not (tmp_path / capture_requests.FOLDER).exists()


@pytest.mark.filterwarnings("ignore:stepscope")
def test_a_job_that_cannot_be_profiled_says_why(tmp_path, quick):
    busy = pytest.raises(StepscopeError, match="no trace from rank 0: another profiler")
    with torch.profiler.profile(), training(tmp_path), busy:
        capture(tmp_path)


def test_a_killed_job_and_a_wrong_folder_get_a_clear_answer(tmp_path):
    with pytest.raises(StepscopeError, match="no such folder"):
        capture(tmp_path / "typo")
    with pytest.raises(StepscopeError, match="holds no meter log"):
        capture(tmp_path)
    beat = {"kind": "heartbeat", "attempt": "a", "at_ns": 1, "phase": "step", "step": 7}
    (tmp_path / "meter_rank_0.jsonl").write_text(json.dumps(beat) + "\n")
    with pytest.raises(StepscopeError, match="no sign of life from rank 0"):
        capture(tmp_path, timeout_s=0.01)


def test_only_those_who_can_write_the_folder_can_ask(tmp_path):
    tmp_path.chmod(0o750)
    usual = os.umask(0)
    try:
        name = capture_requests.post(tmp_path, CaptureRequest(5, 3))
    finally:
        os.umask(usual)
    requests = tmp_path / capture_requests.FOLDER
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (requests, requests / name)]
    assert modes == [0o750, 0o644]
    assert capture_requests.read(tmp_path, name) == CaptureRequest(5, 3)


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[" * 9999, b'{"first_step": 1, "steps": 1000000}', None]
)
def test_anything_else_among_the_requests_is_ignored(tmp_path, content):
    path = tmp_path / capture_requests.FOLDER / "odd"
    path.parent.mkdir()
    os.mkfifo(path) if content is None else path.write_bytes(content)
    assert capture_requests.read(tmp_path, "odd") is None


@pytest.mark.parametrize("ranks", [1, 64, 1024, 16384])
def test_all_ranks_together_look_at_most_256_times_a_second(ranks):
    assert ranks / capture_requests.look_every_s(ranks) <= 256
